"""Known values for faults that are common in BEV software."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ops.support import COMMON_LAYOUTS, DTYPES, FLOATS, OVERLAPS, SAMPLINGS, laid_out, lopsided_case
from rigs import aimed, by_homography, flatbed_camera, level_camera, one_cell

import fastbev
from fastbev.geometry import Camera, Fisheye, Footprint, Grid, Rig, pose
from fastbev.ops import twins

common_layouts = pytest.mark.parametrize("layout", COMMON_LAYOUTS)


def sample(image, x, y, device, sampling="bilinear"):
    height, width = image.shape
    rig = Rig([flatbed_camera(width, height)])
    plan = fastbev.Plan.build(rig, one_cell(x, y), (height, width), sampling=sampling)
    return fastbev.project(image[None, None, None].to(device), plan).item()


def planned_pixel(camera, point, device):
    """Where a plan reads for a point, found by projecting a map of coordinates. None if unseen."""
    grid = replace(one_cell(*point[:2]), heights=point[2:])
    plan = fastbev.Plan.build(Rig([camera]), grid, (camera.height, camera.width))
    v, u = np.indices((camera.height, camera.width), np.float32)
    bev = fastbev.project(torch.from_numpy(np.stack([u, v]))[None, None].to(device), plan)
    return pytest.approx(bev.ravel().tolist(), abs=1e-3) if plan.seen.item() else None


def test_a_fisheye_sees_beyond_90_degrees(device):
    camera = Camera("a", 1280, 1280, Fisheye(300, 300, 640, 640), aimed((0, 0, 1), 0, 0))
    assert planned_pixel(camera, (-0.173648, -0.984808, 1), device) == [1163.599, 640]


def test_distortion_that_folds_back_is_unseen(device):
    camera = level_camera(distortion=(-0.3,))
    assert planned_pixel(camera, (1, -1.8, 1.5), device) is None
    assert planned_pixel(camera, (1, -0.5, 1.5), device) == [871.25, 360]


@pytest.mark.parametrize("scale", [None, 1, -7])
def test_ground_behind_the_camera_is_unseen(device, scale):
    camera = by_homography(level_camera(), scale) if scale else level_camera()
    assert planned_pixel(camera, (10, 0, 0), device) == [640, 435]
    assert planned_pixel(camera, (-10, 0, 0), device) is None


def test_resizing_and_cropping_reach_the_plan(device):
    camera = flatbed_camera(1920, 1080).resize(960, 540).crop(128, 200, 704, 256)
    assert planned_pixel(camera, (960, 540, 0), device) == [351.75, 69.75]


def test_a_late_camera_reaches_the_plan(device):
    left = replace(level_camera(), ego_from_camera=aimed((0, 0, 1.5), 90, 0))
    assert planned_pixel(left.moved(pose((0.5, 0, 0))), (0, 10, 1.5), device) == [615, 360]


def test_a_raised_camera_never_gets_the_old_table(device):
    assert planned_pixel(level_camera(1.5), (10, 0, 0), device) == [640, 435]
    assert planned_pixel(level_camera(2.0), (10, 0, 0), device) == [640, 460]


def test_borders_are_half_open_and_the_footprint_is_closed():
    rig = Rig([flatbed_camera(6, 4)], Footprint((1.5, 2.5), (0.5, 1.5)))
    plan = fastbev.Plan.build(rig, Grid((-2, 6), (-2, 4), 1), (4, 6))
    expected = np.zeros((6, 8), bool)
    expected[1:5, 1:7] = True
    expected[2:4, 3:5] = False
    assert np.array_equal(plan.seen[0], expected)


@pytest.mark.parametrize(("x", "expected"), [(0.01, 10), (0.0001, 0.1), (0.9999, 999.9)])
def test_fractions_are_not_fixed_point(device, x, expected):
    assert sample(torch.tensor([[0.0, 1000.0]]), x, 0, device) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_coordinates_are_not_half_precision(device, dtype):
    image = torch.zeros(1, 1920, dtype=dtype)
    image[0, 1501] = 100
    assert sample(image, 1500.3, 0, device) == pytest.approx(30, abs=1e-4)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("shape", [(192, 352), (3, 32768), (32768, 3)])
def test_indices_are_not_16_bits(device, shape, sampling):
    image = torch.arange(shape[0] * shape[1], dtype=torch.float32).reshape(shape)
    row, column = divmod(67_583, shape[1])
    assert sample(image, column, row, device, sampling) == 67_583
    assert sample(image, shape[1] - 1, shape[0] - 1, device, sampling) == image.numel() - 1


def spread(values, axis):
    """A copy with one axis stretched over more than 2^31 elements, most of them never touched."""
    size, rest = values.shape[axis], values.select(axis, 0).contiguous()
    stride = (2**31 // (size - 1) // 64 + 1) * 64
    strides = [*rest.stride()[:axis], stride, *rest.stride()[axis:]]
    memory = values.new_empty(stride * (size - 1) + rest.numel())
    return memory.as_strided(values.shape, strides).copy_(values)


@pytest.mark.parametrize("axis", range(5))
def test_tensors_that_span_more_than_2_to_the_31_elements(device, case, axis):
    dtype = torch.uint8 if device == "cpu" else torch.float16
    features = case.features(8, dtype).to(device)
    bev = fastbev.project(spread(features, axis), case.plan)
    case.check(bev, features)
    out = spread(torch.ones_like(bev), min(axis, 3))
    case.check(fastbev.project(features, case.plan, out=out), features)


def test_nearest_sends_ties_up(device):
    row = torch.tensor([[10.0, 11.0, 12.0, 13.0]])
    assert [sample(row, x, 0, device, "nearest") for x in (-0.5, 0.5, 1.5)] == [10, 11, 12]


@common_layouts
def test_uint8_rounds_ties_to_even(device, layout):
    plan = fastbev.Plan.build(Rig([flatbed_camera(2, 1)]), one_cell(0.5, 0), (1, 2))
    low = torch.arange(255)
    features = torch.stack([low, low + 1], dim=-1).to(torch.uint8).reshape(1, 1, 255, 1, 2)
    bev = fastbev.project(laid_out(features, layout, device), plan)
    assert bev.ravel().tolist() == (low + low % 2).tolist()


@common_layouts
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_nan_far_from_every_sample_stays_out(device, sampling, layout):
    case = lopsided_case(sampling, feature_shape=(60, 80))
    read = torch.zeros(5 * 60 * 80)
    read[twins.taps(case.rig, case.grid, (60, 80)).pixel] = 1
    near = torch.nn.functional.max_pool2d(read.reshape(5, 1, 60, 80), 3, 1, 1) > 0
    assert not near[0, 0, 0, 0]  # the pixel that an unseen cell is likeliest to read by mistake
    for dtype in FLOATS:
        features = case.features(8, dtype, batch=1)
        poisoned = laid_out(features.masked_fill(~near, float("nan")), layout, device)
        case.check(fastbev.project(poisoned, case.plan), features)


@common_layouts
def test_nan_gradients_of_unseen_cells_stay_out(device, case, layout):
    features = laid_out(case.features(8), layout, device).detach().requires_grad_()
    gradient = case.gradient(features)
    unseen = torch.from_numpy(~case.plan.seen.repeat(8, axis=0))
    poisoned = laid_out(gradient.masked_fill(unseen, float("nan")), layout, device)
    fastbev.project(features, case.plan).backward(poisoned)
    case.check_backward(features.grad, gradient)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("overlap", "both"), [("mean", 150), ("first", 100), ("last", 200)])
def test_views_that_overlap_in_part(device, overlap, both, dtype):
    rig = Rig([flatbed_camera(2, 1, "a"), flatbed_camera(3, 1, "b", left=1).crop(0, 0, 2, 1)])
    plan = fastbev.Plan.build(rig, Grid((-0.5, 3.5), (-0.5, 0.5), 1), (1, 1), overlap=overlap)
    features = torch.tensor([100, 200], dtype=dtype, device=device).reshape(1, 2, 1, 1, 1)
    assert fastbev.project(features, plan).ravel().tolist() == [100, both, 200, 0]
    assert plan.seen.ravel().tolist() == [True, True, True, False]
    features[0, 0] = 0  # black is a colour, and not a sign that a camera sees nothing
    assert fastbev.project(features, plan)[0, 0, 0, 1] == 2 * (both - 100)


@common_layouts
@pytest.mark.parametrize("overlap", OVERLAPS)
def test_a_constant_map_gives_that_constant(device, overlap, layout):
    plan = lopsided_case(overlap=overlap).plan
    seen = torch.from_numpy(plan.seen.repeat(8, axis=0))
    for dtype, value in ((torch.uint8, 255), (torch.float16, 65504), (torch.bfloat16, -3)):
        features = laid_out(torch.full((1, 5, 8, 13, 22), value, dtype=dtype), layout, device)
        assert torch.equal(fastbev.project(features, plan)[0].cpu().float(), seen * float(value))


@common_layouts
def test_batch_items_and_rigs_do_not_leak(device, case, layout):
    other = replace(case, rig=Rig(reversed(case.rig)))
    features = case.features(8)
    for chosen in (case, other, case):
        pair, swapped, first = (
            fastbev.project(laid_out(batch, layout, device), chosen.plan)
            for batch in (features, features.flip(0), features[:1])
        )
        chosen.check(pair, features)
        assert torch.equal(swapped, pair.flip(0))
        assert torch.equal(first, pair[:1])


@common_layouts
@pytest.mark.parametrize("cells", [3, 3000])
def test_gradients_sum_in_the_same_order_every_time(device, cells, layout):
    grid = Grid((-0.5, cells - 0.5), (-0.5, 0.5), 1)
    plan = fastbev.Plan.build(Rig([flatbed_camera(cells, 1)]), grid, (1, 1))
    features = laid_out(torch.ones(1, 1, 8, 1, 1), layout, device).detach().requires_grad_()
    gradient = laid_out(torch.tensor([1e8, 1, -1e8]).repeat(1, 8, 1, cells // 3), layout, device)
    bev = fastbev.project(features, plan)
    runs = [torch.autograd.grad(bev, features, gradient, retain_graph=True)[0] for _ in range(100)]
    assert len(torch.stack(runs).view(torch.int32).cpu().unique(dim=0)) == 1
