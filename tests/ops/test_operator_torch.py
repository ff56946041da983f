"""The operators under autocast, PyTorch's compilers and CUDA graphs."""

import gc
from dataclasses import replace

import numpy as np
import pytest
import torch
from ops.examples import DEPTHS, GRID, MAP, NAMES, RIG, WITH_OUT, example, signed, splat_by_plan
from ops.support import run_python
from torch.utils._python_dispatch import TorchDispatchMode

from fastbev import Calibration, Error, LivePlan, LiveSplatPlan, ops

pytestmark = pytest.mark.usefixtures("one_torch_thread")
every_operator = pytest.mark.parametrize("name", NAMES)

BUSY_CYCLES = 400_000_000  # about a quarter of a second


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def learned_calibration(features, intrinsics, poses):
    """Everything that can be made inside a model's forward pass."""
    calibration = Calibration.from_poses(intrinsics, poses, (180, 320), RIG.footprint)
    plan = LivePlan(calibration, GRID)
    lifted = ops.project(features, plan) * plan.seen.repeat_interleave(features.shape[2], 1)
    held = calibration.with_poses(poses.detach()).with_intrinsics(intrinsics.detach())
    pooled = ops.splat(features, features, LiveSplatPlan(held, GRID, DEPTHS[:3]))
    return (lifted + pooled) * ops.newly_in_view(GRID, poses[0, 0].detach())


def calibration_arguments(device):
    own = Calibration.of(RIG)
    poses = np.array([[camera.ego_from_camera for camera in RIG]], np.float32)
    given = signed((2, 5, 3, *MAP)), torch.tensor(own.intrinsics), torch.tensor(poses)
    return [tensor.to(device).requires_grad_() for tensor in given]


def both_ways(function, arguments):
    result = function(*arguments)
    return result, *torch.autograd.grad(result.square().sum(), arguments)


class Calls(TorchDispatchMode):
    """The first call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.first = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fastbev":
            self.first.setdefault(operator, args)
        return operator(*args, **kwargs or {})


def test_opcheck(device):
    with Calls() as calls:
        for name in NAMES:
            chosen = example(name)
            arguments = chosen.arguments(device)
            chosen.both_ways(arguments, chosen.gradient.to(device))
            if name in WITH_OUT:
                with torch.no_grad():
                    chosen.run(*arguments, out=chosen.gradient.to(device, copy=True))
        both_ways(learned_calibration, calibration_arguments(device))
    assert len(calls.first) == 21
    for operator, arguments in calls.first.items():
        forward = not any(word in str(operator) for word in ("backward", "dots", "into"))
        leaves = [
            each.detach().requires_grad_(forward and each.requires_grad)
            if isinstance(each, torch.Tensor)
            else each
            for each in arguments
        ]
        assert set(torch.library.opcheck(operator, tuple(leaves)).values()) == {"SUCCESS"}


def test_all_in_one_compiled_graph(device):
    chosen = [example(name, channels=32, dtype=torch.float16) for name in NAMES]
    runs, arguments = [each.run for each in chosen], [each.arguments(device) for each in chosen]

    @torch.compile(fullgraph=True)
    def run(arguments):
        return [function(*given) for function, given in zip(runs, arguments, strict=True)]

    results = run(arguments)
    torch.autograd.backward(results, [each.gradient.to(device) for each in chosen])
    for each, result, given in zip(chosen, results, arguments, strict=True):
        each.check(result, *(tensor.grad for tensor in given[: len(each.learned)]))


def test_calibration_made_and_learned_inside_a_compiled_function(device):
    compiled = torch.compile(learned_calibration, fullgraph=True, backend="aot_eager")
    arguments = calibration_arguments(device)
    expected = both_ways(learned_calibration, arguments)
    assert all(each.any() for each in expected)
    torch.testing.assert_close(both_ways(compiled, arguments), expected)


@pytest.mark.filterwarnings("error:To copy construct")
@pytest.mark.parametrize("on_device", [False, True])
def test_plans_made_outside_a_compiled_function(device, on_device):
    calibration = Calibration.of(RIG).to(device) if on_device else Calibration.of(RIG)
    plans = LivePlan(calibration, GRID), LiveSplatPlan(calibration, GRID, np.arange(1.1, 4))
    features = signed((2, 5, 3, *MAP)).to(device)

    def run(features, lift, pooling):
        cells = pooling.cells(MAP) if on_device else features
        return ops.project(features, lift), ops.splat(features, features, pooling), cells

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(features, *plans), run(features, *plans)))


@every_operator
def test_compile_with_changing_shapes(name):
    compiled = torch.compile(example(name).run, fullgraph=True, backend="eager")
    example(name).exercise("cpu", run=compiled)
    example(name, batch=3, channels=5).exercise("cpu", run=compiled)


@pytest.mark.parametrize("name", WITH_OUT)
def test_compile_with_out(device, name):
    chosen = example(name)
    out = torch.full(chosen.expected.shape, torch.nan, device=device)
    compiled = torch.compile(chosen.run, fullgraph=True, backend="aot_eager")
    compiled(*(tensor.detach() for tensor in chosen.arguments(device)), out=out)
    chosen.check_result(out)


def test_compile_as_the_first_use_in_a_process():
    script = """
        import fastbev, torch

        grid, still = fastbev.Grid((0, 3), (0, 2), 1), torch.eye(4)
        options = {"fullgraph": True, "backend": "eager"}
        run = torch.compile(lambda bev: fastbev.warp(bev, grid, still), **options)
        print(run(torch.ones(1, 1, 2, 3)).sum().item())
    """
    assert run_python(script) == "6.0"


@every_operator
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*deprecated")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_trace(device, name):
    chosen = example(name)
    others = [tensor.detach().flip(0) for tensor in chosen.arguments(device)]
    traced = torch.jit.trace(lambda *given: chosen.run(*given), tuple(others))
    chosen.exercise(device, run=traced)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*deprecated")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_follows_the_batch_of_its_calibration():
    arguments = calibration_arguments("cpu")
    traced = torch.jit.trace(learned_calibration, tuple(arguments))
    arguments[2] = torch.cat([arguments[2], arguments[2].roll(1, 1)])
    assert torch.equal(traced(*arguments), learned_calibration(*arguments))


@every_operator
def test_export(name):
    chosen = example(name)

    class Model(torch.nn.Module):
        def forward(self, *given):
            return chosen.run(*given)

    arguments = tuple(tensor.detach() for tensor in chosen.arguments("cpu"))
    chosen.check_result(torch.export.export(Model(), arguments).module()(*arguments))


@every_operator
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_autocast_leaves_data_and_geometry_alone(device, name, dtype):
    with torch.autocast(device, torch.bfloat16):
        example(name, dtype=dtype, weight_dtype=torch.float32).exercise(device)


@every_operator
def test_meta_tensors_give_the_shape(name):
    chosen = example(name)
    assert chosen.run(*chosen.arguments("meta")).shape == chosen.expected.shape


@every_operator
def test_derivatives_that_do_not_exist_are_refused_and_not_silently_zero(name):
    chosen = example(name)
    data, *others = chosen.arguments("cpu")
    with pytest.raises(Error, match="forward-mode"):
        torch.func.jvp(lambda x: chosen.run(x, *others), (data.detach(),), (data.detach(),))
    result = chosen.run(data, *others).square().sum()
    slopes = torch.autograd.grad(result, [data, *others][: len(chosen.learned)], create_graph=True)
    with pytest.raises(Error, match="no second derivatives"):
        sum(slope.sum() for slope in slopes).backward()


def test_the_graph_keeps_its_splat_plan_alive(device):
    depth = torch.ones(1, 1, 3, 1, 1, device=device, requires_grad=True)
    bev = ops.splat(
        depth[:, :, :1].detach(), depth, ops.SplatPlan([[[[0]], [[9]], [[1]]]], (1, 1, 2))
    )
    gc.collect()
    bev.sum().backward()
    assert depth.grad.flatten().tolist() == [1, 0, 1]


@pytest.mark.parametrize("name", WITH_OUT)
def test_autograd_notices_that_out_overwrote_a_saved_tensor(name):
    chosen = example(name)
    arguments = [tensor.detach() for tensor in chosen.arguments("cpu")]
    out = chosen.run(*arguments)
    loss = (out * torch.ones(1, requires_grad=True)).sum()
    chosen.run(*arguments, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def replay_on_new_data(chosen, warm=True):
    arguments, gradient = chosen.arguments("cuda", "channels-last"), chosen.gradient.cuda()
    if warm:
        chosen.both_ways(chosen.arguments("cuda", "channels-last"), gradient)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = chosen.both_ways(arguments, gradient)
    graph.replay()
    chosen.check(*results)
    changed = replace(
        chosen,
        learned=tuple(tensor.flip(0) for tensor in chosen.learned),
        fixed=tuple(tensor.flip(0) for tensor in chosen.fixed),
        clear=np.flip(chosen.clear, 0).copy() if np.ndim(chosen.clear) == 4 else chosen.clear,
    )
    with torch.no_grad():
        news = *changed.learned, *changed.fixed, changed.gradient
        for tensor, new in zip((*arguments, gradient), news, strict=True):
            tensor.copy_(new)
    graph.replay()
    changed.check(*results)


@pytest.mark.gpu
@every_operator
def test_a_graph_of_both_passes_replays_on_new_data(name):
    replay_on_new_data(example(name, channels=32, dtype=torch.float16))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_splat_plan_may_be_first_used_in_a_capture(dtype):
    example("splat", channels=32, dtype=dtype).exercise("cuda")  # starts autograd
    cells = np.random.default_rng(dtype.itemsize).integers(-5, 35, (2, 6, 4, 5))
    learned = signed((2, 2, 32, 4, 5), dtype), signed((2, *cells.shape), dtype, 1)
    replay_on_new_data(splat_by_plan(cells, (1, 5, 7), *learned), warm=False)


@pytest.mark.gpu
def test_a_graph_follows_calibration_that_changes_in_place():
    arguments = calibration_arguments("cuda")
    both_ways(learned_calibration, calibration_arguments("cuda"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = both_ways(learned_calibration, arguments)
    with torch.no_grad():
        arguments[2][..., :3, 3] += 0.3
    graph.replay()
    moved = [tensor.detach().clone().requires_grad_() for tensor in arguments]
    torch.testing.assert_close(results, both_ways(learned_calibration, moved))


@pytest.mark.gpu
def test_a_checked_pool_can_be_captured():
    rows, sum_of = torch.ones(3, 1, device="cuda"), torch.tensor([0, 7, 0], device="cuda")
    ops.pool(rows, 2, sum_of, check=False)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sums = ops.pool(rows, 2, sum_of)
    graph.replay()
    assert sums.flatten().tolist() == [2, 0]


def without_waiting(run, data):
    """What `run` gives on a busy side stream, whose last job is to restore the sign of `data`."""
    torch.cuda.synchronize()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        data.detach().neg_()
        run()  # uploads tables, loads kernels and fills the allocator, any of which may wait
        torch.cuda._sleep(BUSY_CYCLES)
        asleep = side.record_event()
        data.detach().neg_()
        results = run()
        assert not asleep.query()
    side.synchronize()
    return results


@pytest.mark.gpu
@every_operator
def test_work_is_queued_on_the_current_stream_without_waiting(name):
    chosen = example(name, channels=32, dtype=torch.float16)
    given = chosen.arguments("cuda", "channels-last"), chosen.gradient.cuda()
    chosen.check(*without_waiting(lambda: chosen.both_ways(*given), given[0][0]))


@pytest.mark.gpu
def test_learning_a_calibration_does_not_wait_either():
    given = calibration_arguments("cuda")
    results = without_waiting(lambda: both_ways(learned_calibration, given), given[0])
    expected = both_ways(learned_calibration, calibration_arguments("cuda"))
    torch.testing.assert_close(results, expected)
