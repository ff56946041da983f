"""Empty inputs and indices out of range get a right result, and bad input one clear line."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ops.examples import DEPTHS, GRID, MAP, NAMES, RIG, WITH_OUT, assert_near, example, signed
from rigs import homography_rig

import fastbev
from fastbev import Calibration, Error, Grid, LivePlan, LiveSplatPlan, Plan, Rig, SplatPlan, ops
from fastbev.ops import twins

pytestmark = pytest.mark.usefixtures("one_torch_thread")

WILD = [-1, -(2**31), 2**31 - 1, 2**32, 2**32 + 1, -(2**32), 2**63 - 1]


def check_empty(chosen, arguments, shape):
    arguments = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in arguments]
    gradient = torch.ones(shape, device=arguments[0].device)
    result, *gradients = chosen.both_ways(arguments, gradient)
    assert result.shape == shape
    assert [each.shape for each in gradients] == [t.shape for t in arguments[: len(gradients)]]
    assert not any(each.any() for each in (result, *gradients))


@pytest.mark.parametrize("name", NAMES[:-1])
def test_an_empty_batch(device, name):
    chosen = example(name)
    arguments = [t[:0] if len(t) == 2 else t for t in chosen.arguments(device)]
    check_empty(chosen, arguments, (0, *chosen.expected.shape[1:]))


@pytest.mark.parametrize("name", NAMES)
def test_no_channels(device, name):
    chosen = example(name)
    data, *others = chosen.arguments(device)
    axis = -1 if name in ("deform", "deform_cameras", "pool") else -3
    shape = list(chosen.expected.shape)
    shape[axis] = 0
    check_empty(chosen, [data.narrow(axis, 0, 0), *others], tuple(shape))


@pytest.mark.parametrize("name", ["deform", "deform_cameras"])
def test_no_queries_and_no_points(device, name):
    chosen = example(name)
    values, locations, weights, *cameras = chosen.arguments(device)
    none = locations[:, :0], weights[:, :0], *(each[:, :, :0] for each in cameras)
    check_empty(chosen, [values, *none], (2, 0, 24))
    none = locations[..., :0, :], weights[..., :0], *cameras
    check_empty(chosen, [values, *none], (2, 19, 24))


def test_no_positions(device):
    maps, positions = example("resample").arguments(device)
    check_empty(example("resample"), [maps, positions[:, :0]], (2, 8, 0, 13))


def test_no_terms_no_rows_and_no_sums(device):
    chosen = example("pool")
    rows, weights, *indices = chosen.arguments(device)
    check_empty(chosen, [rows, weights, *(each[:0] for each in indices)], (37, 8))
    check_empty(chosen, [rows[:0], weights, *indices], (37, 8))
    check_empty(chosen, [rows, weights[:0], *indices], (37, 8))
    assert ops.pool(rows, np.int64(0), indices[0][:41], check=False).shape == (0, 8)


def test_a_plan_from_no_samples(device):
    plan = Plan.from_samples((1, 2, 2), (1, 2, 3), [], [], np.zeros((0, 2)), [])
    assert ops.project(torch.ones(1, 1, 1, 2, 2, device=device), plan).flatten().tolist() == [0] * 6


def test_cells_out_of_range_are_left_out(device):
    cells = torch.tensor([*WILD, 6, 5, 0]).view(1, 1, -1, 1, 1)
    features = torch.ones(2, 1, 1, 1, 1, device=device, requires_grad=True)
    depth = torch.ones(2, 1, 10, 1, 1, device=device, requires_grad=True)
    for bev in (
        ops.splat_cells(features, depth, cells.to(device), (1, 2, 3)),
        ops.splat(features, depth, SplatPlan(cells[0].to(device), (1, 2, 3))),
    ):
        by_features, by_depth = torch.autograd.grad(bev.sum(), (features, depth))
        assert bev.flatten().tolist() == [1, 0, 0, 0, 0, 1] * 2
        assert by_features.flatten().tolist() == [2, 2]
        assert by_depth.flatten().tolist() == ([0] * 8 + [1, 1]) * 2


@pytest.mark.parametrize(("which", "limit"), [(0, 37), (1, 41), (2, 90)])
def test_terms_out_of_range_are_refused_or_left_out(device, which, limit):
    chosen = example("pool")
    indices = [each.long() for each in chosen.fixed]
    indices[which][:8] = torch.tensor([*WILD, limit])
    spoilt = replace(chosen, fixed=tuple(indices))
    rows, weights, sum_of, row_of, weight_of = arguments = spoilt.arguments(device)
    rest = replace(chosen, fixed=tuple(each[8:] for each in indices))
    rest.check(*spoilt.both_ways(arguments, rest.gradient.to(device)))
    np.testing.assert_array_equal(spoilt.expected, rest.expected)
    with pytest.raises(Error, match="out of range for 41 rows, 90 weights and 37 sums"):
        ops.pool(rows, 37, sum_of, row_of, weights, weight_of)


def test_ordered_terms_may_run_out_of_range_at_both_ends(device):
    rows, sum_of = signed((7, 3)), torch.tensor([-9, -1, 0, 0, 2, 3, 2**31 - 1])
    sums = ops.pool(rows.to(device), 3, sum_of.to(device), ordered=True, check=False)
    assert_near(sums, twins.pool(rows.numpy(), 3, sum_of.numpy()), 1e-6)


def test_a_broken_promise_of_order(device):
    rows, sum_of = torch.ones(5, 2, device=device), torch.tensor([3, 0, 2, 0, 1], device=device)
    with pytest.raises(Error, match="not sorted"):
        ops.pool(rows, 4, sum_of, ordered=True)
    sums = ops.pool(rows, 4, sum_of, ordered=True, check=False)
    assert ((sums >= 0) & (sums <= 5)).all()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.int32, torch.int64], ids=str)
def test_data_of_another_type(device, name, dtype):
    data, *others = example(name).arguments(device)
    with pytest.raises(Error, match=f"has dtype .*{str(dtype).removeprefix('torch.')}, expected"):
        example(name).run(data.detach().to(dtype), *others)


@pytest.mark.parametrize("name", NAMES)
def test_numpy_data_beside_tensors(name):
    data, *others = example(name).arguments("cpu")
    with pytest.raises(Error, match="expected a NumPy array like the other arguments"):
        example(name).run(data.detach().numpy(), *others)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["splat", "splat_cells", "resample", "deform", "pool"])
def test_arguments_on_two_devices(name):
    data, *others = example(name).arguments("cpu")
    with pytest.raises(Error, match="is on the device cpu"):
        example(name).run(data.cuda(), *others)


@pytest.mark.parametrize("name", WITH_OUT)
def test_a_bad_out(device, name):
    chosen = example(name)
    arguments, good = chosen.arguments(device), torch.empty(chosen.expected.shape, device=device)
    with pytest.raises(Error, match="cannot carry a gradient"):
        chosen.run(*arguments, out=good)
    for out, cause in (
        (good[:, 1:], "has shape"),
        (good[0], "has shape"),
        (good.half(), "has dtype"),
        (good[:1].expand(good.shape), "overlap itself"),
        (good.cpu().numpy(), "expected a torch tensor"),
    ):
        with torch.no_grad(), pytest.raises(Error, match=cause):
            chosen.run(*arguments, out=out)


@pytest.mark.parametrize(
    ("name", "index", "cause"), [("warp", 1, "the motion"), ("deform_cameras", 3, "the anchors")]
)
def test_gradients_that_do_not_exist(name, index, cause):
    arguments = example(name).arguments("cpu")
    arguments[index].requires_grad_()
    with pytest.raises(Error, match=f"no gradient for {cause}"):
        example(name).run(*arguments).sum().backward()


@pytest.mark.parametrize("learned", [0, 1])
@pytest.mark.parametrize("name", ["splat", "nearest"])
def test_a_calibration_that_can_get_no_gradient(name, learned):
    arrays = [torch.eye(3)[None], torch.eye(4)[None]]
    arrays[learned].requires_grad_()
    calibration, features = Calibration.from_poses(*arrays, (4, 6)), torch.ones(1, 1, 2, 4, 6)
    if name == "splat":
        plan = LiveSplatPlan(calibration, GRID, [1, 2])
        result = ops.splat(features, torch.ones(1, 1, 2, 4, 6), plan)
    else:
        result = ops.project(features, LivePlan(calibration, GRID, "nearest"))
    with pytest.raises(Error, match=f"{name} .*no gradient for poses or intrinsics"):
        result.sum().backward()


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def changed(function, **defaults):
    return lambda **changes: lambda: function(**{**defaults, **changes})


def read_only(array):
    array.flags.writeable = False
    return array


CAMERAS, FEATURES, BEV = Calibration.of(RIG), ones(2, 5, 3, *MAP), ones(2, 3, 19, 27)
FLAT, INDICES = Calibration.of(homography_rig()), ones(4, dtype=np.int32)
PLAN, TALL = SplatPlan.build(RIG, GRID, MAP, DEPTHS), replace(GRID, heights=range(129))
POINTS = {"level_shapes": [(2, 3)], "weights": ones(1, 4, 2, 1, 3)}

splat = changed(ops.splat, features=FEATURES, depth=ones(2, 5, 7, *MAP), plan=PLAN)
cells = changed(
    ops.splat_cells,
    features=FEATURES,
    depth=FEATURES,
    cells=FEATURES.astype(np.int32),
    grid_shape=(1, 2, 3),
)
build = changed(SplatPlan.build, rig=RIG, grid=GRID, feature_shape=MAP, depths=DEPTHS)
live_splat = changed(LiveSplatPlan, calibration=CAMERAS, grid=GRID, depths=DEPTHS)
live = changed(LivePlan, calibration=CAMERAS, grid=GRID)
project = changed(ops.project, features=FEATURES, plan=LivePlan(CAMERAS, GRID))
poses = changed(
    Calibration.from_poses,
    intrinsics=np.tile(np.eye(3), (5, 1, 1)),
    ego_from_camera=np.tile(np.eye(4), (5, 1, 1)),
    image_shape=(4, 6),
)
warp = changed(ops.warp, bev=BEV, grid=GRID, now_from_before=np.eye(4))
resample = changed(ops.resample, maps=BEV, positions=ones(2, 3, 4, 2))
deform = changed(ops.deform, values=ones(1, 6, 2, 8), locations=ones(1, 4, 2, 1, 3, 2), **POINTS)
attend = changed(
    ops.deform_cameras,
    values=ones(1, 3, 6, 2, 8),
    anchors=ones(1, 3, 4, 1, 2),
    seen=ones(1, 3, 4, dtype=bool),
    offsets=ones(1, 4, 2, 1, 3, 2),
    **POINTS,
)
pool = changed(ops.pool, rows=ones(4, 2), count=3, sum_of=INDICES)
samples = changed(
    Plan.from_samples,
    maps_shape=(2, 3, 4),
    grid_shape=(1, 2, 3),
    cells=[0],
    cameras=[1],
    positions=[(1, 1)],
    weights=[1],
)

REFUSALS = [
    (splat(features=FEATURES[0]), "features has shape"),
    (splat(features=FEATURES[:, :4]), "features has shape"),
    (splat(features=FEATURES.tolist()), "features is a list"),
    (splat(features=FEATURES.astype(np.uint8)), "dtype uint8"),
    (splat(depth=ones(2, 5, 6, *MAP)), "depth has shape"),
    (splat(depth=ones(1, 5, 7, *MAP)), "depth has shape"),
    (splat(depth=ones(2, 5, 7, *MAP, dtype=int)), "depth has dtype"),
    (splat(plan=LivePlan(CAMERAS, GRID)), "expected a SplatPlan"),
    (splat(out=read_only(ones(2, 6, 19, 27))), "read-only"),
    (splat(plan=LiveSplatPlan(FLAT, GRID, DEPTHS)), "homography gives no depth"),
    (splat(plan=LiveSplatPlan(Calibration.of([RIG] * 3), GRID, DEPTHS)), "batch of 3"),
    (splat(plan=LiveSplatPlan(CAMERAS, TALL, DEPTHS)), "limit of 128"),
    (cells(cells=FEATURES), "cells has dtype"),
    (cells(cells=ones(3, 5, 3, *MAP, dtype=int)), "batch of 3"),
    (cells(grid_shape=(2, 3)), "grid_shape"),
    (cells(grid_shape=(1, 0, 3)), "grid_shape"),
    (cells(grid_shape=(1024, 32768, 32768)), "grid_shape"),
    (lambda: SplatPlan(ones(2, 3, 4, dtype=int), (1, 2, 3)), "cells has shape"),
    (lambda: SplatPlan(ones(1, 513, 1, 1, dtype=int), (1, 2, 3)), "513 depths"),
    (
        build(rig=homography_rig(), grid=replace(GRID, heights=(0,))),
        "'front'.*homography gives no depth",
    ),
    (build(rig=None), "expected a Rig"),
    (build(grid=replace(GRID, heights=(1, 0))), "rising heights"),
    (build(feature_shape=(0, 3)), "feature_shape"),
    (build(feature_shape=(32768, 32768)), "past the limit"),
    (build(depths=[]), "0 depths"),
    (build(depths=[1] * 513), "513 depths"),
    (build(depths=[1, 0]), "a depth is 0"),
    (build(depths=[np.nan]), "a depth is nan"),
    (build(depths=5), "list of numbers"),
    (build(z_range=(1, 1)), "z_range"),
    (build(z_range=(np.nan, 1)), "z_range"),
    (live_splat(calibration=RIG), "expected a Calibration"),
    (live_splat(grid=None), "expected a Grid"),
    (live_splat(depths=[-1]), "a depth is -1"),
    (live(calibration=RIG), "expected a Calibration"),
    (live(sampling="cubic"), "sampling is 'cubic'"),
    (live(overlap="blend"), "overlap is 'blend'"),
    (project(features=FEATURES[:, :4]), "4 cameras"),
    (project(features=FEATURES[..., :0]), "4 x 0"),
    (project(plan=PLAN), "expected a Plan or a LivePlan"),
    (project(plan=LivePlan(FLAT, GRID)), "height 0 only"),
    (project(plan=LivePlan(CAMERAS, TALL)), "limit of 128"),
    (project(plan=LivePlan(Calibration.of([RIG] * 3), GRID)), "batch of 3"),
    (project(plan=LivePlan(CAMERAS.with_intrinsics(ones(4, 2, 3)), GRID)), "intrinsics has shape"),
    (poses(intrinsics=ones(3, 3)), "intrinsics has shape"),
    (poses(ego_from_camera=ones(5, 3, 3)), "ego_from_camera has shape"),
    (poses(ego_from_camera=torch.ones(5, 4, 4).int()), "expected a floating type"),
    (poses(ego_from_camera="poses"), "expected numeric data"),
    (poses(image_shape=(0, 6)), "image_shape"),
    (poses(image_shape=(4, 6, 3)), "image_shape"),
    (poses(footprint=(1, 2)), "expected a Footprint"),
    (lambda: Calibration.of([]), "expected a Rig"),
    (lambda: Calibration.of([RIG, Rig(list(RIG)[:2])]), "same number of cameras"),
    (lambda: Calibration.from_projections(ones(5, 3, 3), (4, 6)), "pixel_from_ego has shape"),
    (lambda: Calibration.from_homographies(ones(5, 3, 4), (4, 6)), "pixel_from_ground has shape"),
    (lambda: Calibration.from_projections(ones(5, 3, 4), (4, 6)).with_poses(BEV), "their poses"),
    (warp(bev=BEV[..., 1:]), "bev has shape"),
    (warp(grid=(19, 27)), "expected a Grid"),
    (warp(now_from_before=np.eye(3)), "now_from_before has shape"),
    (warp(now_from_before=np.tile(np.eye(4), (3, 1, 1))), "batch of 3"),
    (warp(sampling="cubic"), "sampling is 'cubic'"),
    (warp(out=BEV), "overlaps"),
    (lambda: ops.newly_in_view(Grid((0, 1), (0, 1), 1), None), "expected numeric data"),
    (resample(positions=ones(1, 3, 4, 2)), "positions has shape"),
    (resample(positions=ones(2, 3, 4, 3)), "positions has shape"),
    (resample(positions=ones(2, 3, 4, 2, dtype=int)), "expected a floating type"),
    (resample(outside="reflection"), "outside is 'reflection'"),
    (resample(maps=BEV[:, :, :0]), "0 x 27"),
    (deform(level_shapes=[(2, 2)]), "4 pixels, but values has 6"),
    (deform(level_shapes=[(6, 0)]), "level_shapes"),
    (deform(level_shapes=(2, 3)), "level_shapes"),
    (deform(level_shapes=[(1, 3), (1, 3)]), "weights has shape"),
    (deform(locations=ones(1, 4, 2, 1, 2, 2)), "locations has shape"),
    (deform(values=ones(1, 6, 3, 8)), "weights has shape"),
    (
        deform(
            level_shapes=[(1, 1)] * 17,
            values=ones(1, 17, 1, 1),
            locations=ones(1, 1, 1, 17, 1, 2),
            weights=ones(1, 1, 1, 17, 1),
        ),
        "17 levels",
    ),
    (attend(seen=ones(1, 3, 4)), "seen has dtype"),
    (attend(seen=ones(1, 2, 4, dtype=bool)), "seen has shape"),
    (attend(anchors=ones(1, 3, 5, 1, 2)), "anchors has shape"),
    (attend(anchors=ones(1, 3, 4, 0, 2)), "no anchors"),
    (attend(offsets=ones(1, 4, 2, 1, 3, 3)), "offsets has shape"),
    (pool(count=-1), "count is -1"),
    (pool(count=2.0), "count is 2.0"),
    (pool(sum_of=None), "give sum_of, row_of or both"),
    (pool(sum_of=INDICES[:3]), "the number of rows is 4"),
    (pool(sum_of=None, row_of=INDICES), "count is 3"),
    (pool(row_of=INDICES[:3]), "row_of has shape"),
    (pool(sum_of=ones(4)), "sum_of has dtype"),
    (pool(weights=ones(3)), "the number of weights is 3"),
    (pool(weight_of=INDICES), "without weights"),
    (samples(cells=[6]), "cell"),
    (samples(cells=[0.5]), "fraction"),
    (samples(cameras=[2]), "camera"),
    (samples(positions=[(np.nan, 0)]), "finite"),
    (samples(weights=[1.5]), "weight"),
    (samples(weights=[1, 1]), "weights has shape"),
    (samples(maps_shape=(65, 3, 4)), "65"),
]


@pytest.mark.parametrize(("call", "cause"), REFUSALS, ids=[cause for _, cause in REFUSALS])
def test_bad_input_is_refused_in_one_line(call, cause):
    with pytest.raises(Error, match=cause) as caught:
        call()
    assert "\n" not in str(caught.value)


def test_a_sample_of_more_than_2_to_the_31_elements_is_refused():
    # Broadcast along the pixels, so that it takes no memory.
    values = np.broadcast_to(ones(1, 1, 1, 4), (1, 2**30, 1, 4))
    with pytest.raises(Error, match=r"limit of 2\^31"):
        ops.deform(values, [(2**15, 2**15)], ones(1, 1, 1, 1, 1, 2), ones(1, 1, 1, 1, 1))


@pytest.mark.parametrize(
    ("make", "columns"), [(Calibration.from_projections, 4), (Calibration.from_homographies, 3)]
)
def test_intrinsics_are_not_applied_twice(make, columns):
    calibration = make(np.ones((2, 3, columns)), np.array([90, 160]))
    assert calibration.image_shape == (90, 160)
    with pytest.raises(Error, match="hold their lenses"):
        calibration.with_intrinsics(np.ones((2, 3, 3)))


def test_planar_features_of_a_wrong_type_are_named():
    features = np.ones((1, len(RIG), len(DEPTHS), *MAP))
    with pytest.raises(Error, match="features has dtype float64"):
        ops.splat(features, features, LiveSplatPlan(Calibration.of(RIG), GRID, DEPTHS))


def test_transposed_numpy_matrices_are_refused():
    grid, pose = fastbev.Grid((0, 4), (0, 4), 1), fastbev.pose((2, 0, 1))
    intrinsics = np.array([[[500.0, 0, 320], [0, 500, 240], [0, 0, 1]]])
    for name, call in {
        "now_from_before": lambda: fastbev.warp(np.ones((1, 1, 4, 4), np.float32), grid, pose.T),
        "ego_from_camera": lambda: fastbev.Calibration.from_poses(intrinsics, pose.T[None], (4, 6)),
        "intrinsics": lambda: fastbev.Calibration.from_poses(
            intrinsics[0].T[None], pose[None], (4, 6)
        ),
    }.items():
        with pytest.raises(fastbev.Error, match=f"{name} has a last row .* transposed"):
            call()
