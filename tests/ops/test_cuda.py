"""Streams, graphs and memory on a CUDA device."""

import pytest
import torch
from ops.support import COMMON_LAYOUTS, laid_out, lopsided_case, run_python

import fastbev

pytestmark = pytest.mark.gpu
common_layouts = pytest.mark.parametrize("layout", COMMON_LAYOUTS)

BUSY_CYCLES = 400_000_000  # about a quarter of a second


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("layout", COMMON_LAYOUTS)
def test_a_graph_replays_on_new_data(layout, warm):
    # A feature shape of its own, so that no earlier test has uploaded an equal plan.
    case = lopsided_case(feature_shape=(17 + warm, 23 + COMMON_LAYOUTS.index(layout)))
    plan = case.plan
    features = laid_out(case.features(16, torch.float16), layout, "cuda")
    out = torch.empty(case.bev_shape(features), dtype=torch.float16, device="cuda")
    if warm:
        fastbev.project(features, plan)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        bev = fastbev.project(features, plan)
        fastbev.project(features, plan, out=out)
    for seed in (1, 2):
        features.copy_(case.features(16, torch.float16, seed=seed))
        graph.replay()
        case.check(bev, features)
        case.check(out, features)


def test_a_plan_first_used_in_a_capture_works_before_the_graph_has_run():
    case = lopsided_case(feature_shape=(19, 27))
    plan, features = case.plan, case.features(8).cuda()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        fastbev.project(features, plan)
    case.check(fastbev.project(features, plan), features)


def test_a_plan_may_be_freed_during_a_capture(case):
    features = case.features(8).cuda()
    doomed, plan = lopsided_case("nearest", "last").plan, case.plan
    fastbev.project(features, doomed)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del doomed  # as the garbage collector may at any time
        bev = fastbev.project(features, plan)
    graph.replay()
    case.check(bev, features)


def test_capture_of_both_passes_as_the_first_use_in_a_process():
    script = """
        import torch
        import fastbev
        from ops.support import lopsided_case

        case = lopsided_case()
        plan, features = case.plan, case.features(8).cuda().requires_grad_()
        gradient = case.gradient(features).cuda()
        (torch.ones(1, device="cuda", requires_grad=True) * 2).sum().backward()  # starts autograd
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            bev = fastbev.project(features, plan)
            (back,) = torch.autograd.grad(bev, features, gradient)
        graph.replay()
        case.check(bev, features)
        case.check_backward(back, gradient)
        print("checked")
    """
    assert run_python(script) == "checked"


@common_layouts
def test_work_is_queued_on_the_current_stream_without_waiting(case, layout):
    source = laid_out(case.features(16), layout, "cuda")
    gradient = case.gradient(source).cuda()

    def run():
        features = (source * 2).requires_grad_()
        bev = fastbev.project(features, case.plan)
        return features, bev, torch.autograd.grad(bev, features, gradient)[0]

    torch.cuda.synchronize()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        run()  # uploads tables, loads kernels and fills the allocator, any of which may wait
        source.add_(1)
        torch.cuda._sleep(BUSY_CYCLES)
        asleep = side.record_event()
        features, bev, back = run()
        assert not asleep.query()
    side.synchronize()
    case.check(bev, features)
    case.check_backward(back, gradient)


def test_a_plan_first_used_on_a_busy_stream_is_ready_on_another():
    case = lopsided_case(feature_shape=(21, 29))
    plan, features = case.plan, case.features(8).cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        first = fastbev.project(features, plan)
    with torch.cuda.stream(torch.cuda.Stream()):
        second = fastbev.project(features, plan)
    torch.cuda.synchronize()
    case.check(first, features)
    case.check(second, features)


@pytest.mark.parametrize("layout", ["planar", "channels-last", "pitched planar"])
def test_a_frame_allocates_nothing_but_its_output(case, layout):
    def allocations():
        return torch.cuda.memory_stats()["allocation.all.allocated"]

    features = laid_out(case.features(16, torch.float16), layout, "cuda")
    out = fastbev.project(features, case.plan)
    before = allocations()
    fastbev.project(features, case.plan, out=out)
    assert allocations() == before
    fastbev.project(features, case.plan)
    assert allocations() == before + 1
