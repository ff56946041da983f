"""The operator under autograd, autocast and PyTorch's compilers."""

import copy
import gc
from functools import partial

import pytest
import torch
from ops.support import COMMON_LAYOUTS, FLOATS, Case, laid_out, lopsided_case, run_python
from rigs import lopsided_rig

import fastbev
import fastbev.ops.torch_ops
from fastbev.geometry import Grid

common_layouts = pytest.mark.parametrize("layout", COMMON_LAYOUTS)


class Lift(torch.nn.Module):
    """The exact scalings give a compiler something to fuse on both sides of the operator."""

    def __init__(self, plan):
        super().__init__()
        self.plan = plan

    def forward(self, features):
        return fastbev.project(features * 2, self.plan) * 0.5


def leaf(values, layout, device):
    # Dense and at the start of its storage, as the output of a network is.
    return laid_out(values, layout, device).clone().requires_grad_()


def check_both_ways(function, case, features):
    bev, gradient = function(features), case.gradient(features)
    case.check(bev, features)
    case.check_backward(torch.autograd.grad(bev, features, gradient.to(bev.device))[0], gradient)


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


@common_layouts
@pytest.mark.parametrize(("channels", "dtype"), [(1, torch.float32), (8, torch.float16)])
def test_opcheck(device, case, channels, dtype, layout):
    features = leaf(case.features(channels, dtype), layout, device)
    results = torch.library.opcheck(torch.ops.fastbev.project.default, (features, case.plan.key))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore:Input #")
@pytest.mark.parametrize("sampling", ["bilinear", "nearest"])
def test_gradients_match_finite_differences(device, sampling):
    grid = Grid((-4, 8), (-4, 5), 3, (0, 0.5))
    case = Case(lopsided_rig(), grid, (2, 3), sampling, "blend")
    features = leaf(case.features(2, batch=1), "planar", device)
    # The operator is linear, so a large step is exact and float32 is enough.
    limits = {"eps": 0.5, "atol": 1e-5, "rtol": 1e-4}
    assert torch.autograd.gradcheck(Lift(case.plan), features, **limits)


def test_the_backward_is_differentiable(device, case):
    features = leaf(case.features(3), "planar", device)
    gradient = leaf(case.gradient(features), "planar", device)
    bev = fastbev.project(features, case.plan)
    (back,) = torch.autograd.grad(bev, features, gradient, create_graph=True)
    case.check(torch.autograd.grad(back, gradient, features.detach())[0], features)


@common_layouts
def test_the_broadcast_gradient_of_a_sum(device, case, layout):
    features = leaf(case.features(8), layout, device)
    fastbev.project(features, case.plan).sum().backward()
    case.check_backward(features.grad, torch.ones(case.bev_shape(features)))


def test_the_graph_keeps_its_plan_alive(device):
    features = leaf(lopsided_case(feature_shape=(4, 9)).features(2), "planar", device)
    bev = fastbev.project(features, lopsided_case(feature_shape=(4, 9)).plan)
    gc.collect()
    bev.sum().backward()
    lopsided_case(feature_shape=(4, 9)).check_backward(features.grad, torch.ones(bev.shape))


def test_out_is_allowed_where_no_gradient_is_recorded(device, case):
    features = leaf(case.features(3), "planar", device)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            out = torch.empty(case.bev_shape(features), device=device)
            case.check(fastbev.project(features, case.plan, out=out), features)


def test_autograd_notices_that_out_overwrote_a_saved_tensor(device, case):
    features = case.features(3).to(device)
    out = fastbev.project(features, case.plan)
    loss = (out * torch.ones(1, device=device, requires_grad=True)).sum()
    fastbev.project(features + 1, case.plan, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@common_layouts
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_same_bits_on_every_run(device, case, dtype, layout):
    features = leaf(case.features(24, dtype), layout, device)
    gradient = laid_out(case.gradient(features), layout, device)

    def run():
        bev = fastbev.project(features, case.plan)
        return bev, torch.autograd.grad(bev, features, gradient)[0]

    first = run()
    assert all(all(map(torch.equal, first, run())) for _ in range(10))


@pytest.mark.parametrize("lowered", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_autocast_leaves_the_type_alone(device, case, dtype, lowered):
    def project(features):
        with torch.autocast(device, lowered):
            return fastbev.project(features, case.plan)

    check_both_ways(project, case, leaf(case.features(8, dtype), "channels-last", device))


@common_layouts
def test_compile(device, case, layout):
    compiled = torch.compile(Lift(case.plan), fullgraph=True)
    check_both_ways(compiled, case, leaf(case.features(8), layout, device))


@common_layouts
def test_compile_with_changing_shapes_and_plans(device, case, layout):
    compiled = torch.compile(fastbev.project, fullgraph=True, backend="aot_eager")
    other = lopsided_case("nearest", "first")
    for chosen, batch, channels in ((case, 2, 8), (case, 3, 5), (other, 3, 5), (case, 4, 7)):
        features = leaf(chosen.features(channels, batch=batch), layout, device)
        check_both_ways(lambda x, plan=chosen.plan: compiled(x, plan), chosen, features)


def test_compile_with_out(device, case):
    features = case.features(3).to(device)
    out = torch.full(case.bev_shape(features), float("nan"), device=device)
    torch.compile(fastbev.project, fullgraph=True, backend="aot_eager")(features, case.plan, out)
    case.check(out, features)


@pytest.mark.parametrize("imports", ["fastbev, torch", "torch, fastbev"])
def test_compile_as_the_first_use_in_a_process(device, imports):
    script = f"""
        import {imports}
        from rigs import lopsided_grid, lopsided_rig

        plan = fastbev.Plan.build(lopsided_rig(), lopsided_grid(), (4, 6))
        run = torch.compile(lambda x: fastbev.project(x, plan), fullgraph=True, backend="aot_eager")
        features = torch.ones(1, 5, 1, 4, 6, device="{device}", requires_grad=True)
        bev = run(features)
        bev.sum().backward()
        print(plan.seen.sum(), round(bev.sum().item()), round(features.grad.sum().item()))
    """
    seen, forward, backward = run_python(script).split()
    assert seen == forward == backward != "0"


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*deprecated")
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_trace(device, case, needs_gradient):
    example = case.features(4).to(device).requires_grad_(needs_gradient)
    traced = torch.jit.trace(Lift(case.plan), example)
    check_both_ways(traced, case, leaf(case.features(4, batch=3, seed=5), "planar", device))


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, case, strict):
    example, shapes = case.features(4).to(device), ({0: torch.export.Dim("batch", max=64)},)
    program = torch.export.export(Lift(case.plan), (example,), dynamic_shapes=shapes, strict=strict)
    assert "fastbev.project" in program.graph_module.code
    features = case.features(4, batch=3, seed=5).to(device)
    case.check(program.module()(features), features)


def test_a_copy_of_a_module_outlives_the_original(device):
    module = copy.deepcopy(Lift(lopsided_case(feature_shape=(3, 8)).plan))
    gc.collect()
    features = torch.ones(1, 5, 1, 3, 8, device=device, requires_grad=True)
    assert module(features).sum().item() == pytest.approx(module.plan.seen.sum())


def test_meta_tensors_give_the_shape(case):
    features = case.features(4).to("meta")
    assert fastbev.project(features, case.plan).shape == case.bev_shape(features)


def test_forward_mode_is_refused_and_not_silently_zero(case):
    features = case.features(3).float()
    bev = fastbev.project(features, case.plan)
    for function, value in (fastbev.project, features), (fastbev.ops.project_backward, bev):
        with pytest.raises(fastbev.Error, match="forward-mode"):
            torch.func.jvp(partial(function, plan=case.plan), (value,), (value,))
