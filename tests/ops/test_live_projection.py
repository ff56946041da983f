"""Projection with calibration in tensors: its geometry, and the gradients of its matrices."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from ops.examples import DEPTHS, GEOMETRY, GRID, MAP, RIG, assert_near, motion, placed, signed
from ops.support import COMMON_LAYOUTS, SAMPLINGS, as_float64
from rigs import FOOTPRINT, aimed, homography_rig, lopsided_grid, random_grid, random_rig, wide_rig

from fastbev import Calibration, Camera, LivePlan, LiveSplatPlan, Pinhole, Rig, ops
from fastbev.ops import twins

pytestmark = pytest.mark.usefixtures("one_torch_thread")

GROUND = replace(GRID, heights=(0,))
IMAGE = (90, 160)
PINHOLES = Rig(
    (
        Camera(str(yaw), 160, 90, Pinhole(83, 79, 77.3, 41.9), aimed((1, y, 1.6), yaw, 17, 3))
        for yaw, y in ((2, 0.1), (31, 0.5), (-24, -0.4))
    ),
    FOOTPRINT,
)


def check(calibration, rigs, grid, device, shape=MAP, sampling="bilinear", overlap="mean"):
    """Both passes and `seen`, with one rig for each sample."""
    plan, rule = LivePlan(calibration.to(device), grid, sampling, overlap), (sampling, overlap)
    features = signed((len(rigs), len(rigs[0]), 3, *shape)).to(device).requires_grad_()
    clear = np.array([~twins.ambiguous(rig, grid, shape, sampling) for rig in rigs])
    assert clear.mean() > 0.9
    bev, kept = ops.project(features, plan), clear.repeat(3, axis=1)
    gradient = signed(bev.shape, seed=1) * torch.from_numpy(kept)
    bev.backward(gradient.to(device))
    seen = np.broadcast_to(plan.seen.cpu().numpy(), clear.shape)
    assert not as_float64(bev)[~seen.repeat(3, axis=1)].any()
    for b, rig in enumerate(rigs):
        expected = twins.project(as_float64(features)[[b]], rig, grid, *rule)[0]
        assert_near(as_float64(bev)[b] * kept[b], expected * kept[b], GEOMETRY)
        back = twins.project_backward(as_float64(gradient)[[b]], rig, grid, shape, *rule)[0]
        assert_near(features.grad[b], back, GEOMETRY)
        weight = twins.samples(rig, grid, [shape] * len(rig), *rule).weight
        np.testing.assert_array_equal(seen[b] & clear[b], weight.any(axis=0) & clear[b])


@pytest.mark.parametrize("overlap", ["mean", "first", "last"])
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_lens_and_image_operation(device, sampling, overlap):
    check(Calibration.of(RIG), [RIG] * 2, lopsided_grid(), device, (13, 22), sampling, overlap)


def test_wide_lenses(device):
    check(Calibration.of(wide_rig()), [wide_rig()], lopsided_grid(), device, (13, 22))


def test_the_rigs_have_cells_that_three_cameras_see():
    for rig in RIG, PINHOLES:
        assert (twins.samples(rig, GRID, [MAP] * len(rig)).weight > 0).sum(axis=0).max() >= 3


def test_cameras_placed_by_homographies(device):
    check(Calibration.of(homography_rig()), [homography_rig()], GROUND, device)


@pytest.mark.parametrize("seed", range(10))
def test_a_different_random_rig_for_each_sample(device, seed):
    rng, flat = np.random.default_rng(seed), seed % 3 == 0
    cameras = 64 if seed == 1 else 4
    rigs = [Rig(random_rig(rng, cameras, flat), FOOTPRINT) for _ in range(2)]
    grid = random_grid(rng, (0,) if flat else (-0.4, 0, 1.1))
    check(Calibration.of(rigs), rigs, grid, device, (7, 10))


def augmented(seed):
    """Intrinsics and poses under a random affine map of each image and a scaled, mirrored world."""
    rng = np.random.default_rng(seed)
    world = motion(0.3, -0.2, rng.uniform(-20, 20)) @ np.diag([1.07, -1.07, 1.07, 1])
    images = np.eye(3) + rng.uniform(-1, 1, (3, 3, 3)) * [[0.1, 0.1, 5], [0.1, 0.1, 5], [0, 0, 0]]
    own = [[*twins.LiveCamera.of(camera).intrinsics, (0, 0, 1)] for camera in PINHOLES]
    return images @ own, world @ [camera.ego_from_camera for camera in PINHOLES]


def rig_of(cameras, ray_from_ego, intrinsics):
    return Rig(map(twins.LiveCamera.of, cameras, ray_from_ego, intrinsics))


def augmented_batch():
    intrinsics, poses = map(np.array, zip(*map(augmented, (1, 2)), strict=True))
    return intrinsics, poses, intrinsics @ np.linalg.inv(poses)[:, :, :3]


@pytest.mark.parametrize("form", ["poses", "projections", "4x4 projections", "homographies"])
def test_every_constructor_with_augmentation(device, form):
    intrinsics, poses, projections = augmented_batch()
    rigs = [rig_of(PINHOLES, np.linalg.inv(poses[b]), intrinsics[b]) for b in range(2)]
    square = np.concatenate([projections, poses[:, :, 3:]], axis=2)
    make, *arrays = {
        "poses": (Calibration.from_poses, intrinsics, poses),
        "projections": (Calibration.from_projections, projections * 3),
        "4x4 projections": (Calibration.from_projections, square),
        "homographies": (Calibration.from_homographies, projections[..., [0, 1, 3]] / 7),
    }[form]
    calibration = make(*(torch.tensor(a, device=device) for a in arrays), IMAGE, FOOTPRINT)
    check(calibration, rigs, GROUND if form == "homographies" else GRID, device)
    if form == "homographies":
        return
    cells = LiveSplatPlan(calibration, GRID, DEPTHS).cells(MAP).cpu().numpy()
    depths = np.divide(DEPTHS, 3 if form == "projections" else 1)  # in the matrix's own units
    for found, rig in zip(cells, rigs, strict=True):
        clear = ~twins.ambiguous_points(rig, GRID, MAP, depths)
        expected = twins.frustum_cells(rig, GRID, MAP, depths)
        np.testing.assert_array_equal(found[clear], expected[clear])


@pytest.mark.parametrize("shared", ["intrinsics", "poses"])
def test_one_array_may_serve_the_whole_batch(device, shared):
    intrinsics, poses, _ = augmented_batch()
    arrays = {"intrinsics": intrinsics, "poses": poses}
    arrays[shared][1] = arrays[shared][0]
    rigs = [rig_of(PINHOLES, np.linalg.inv(poses[b]), intrinsics[b]) for b in range(2)]
    arrays[shared] = arrays[shared][0]
    check(Calibration.from_poses(*arrays.values(), IMAGE, FOOTPRINT), rigs, GRID, device)


def test_a_numpy_calibration_serves_tensors_and_survives_pickling(device):
    features = signed((2, 5, 3, *MAP)).to(device)
    depth = signed((2, 5, len(DEPTHS), *MAP)).to(device)

    def results(calibration):
        plans = LivePlan(calibration, GRID), LiveSplatPlan(calibration, GRID, np.array(DEPTHS))
        lift, pooling = pickle.loads(pickle.dumps(plans))
        return ops.project(features, lift), ops.splat(features, depth, pooling)

    calibration = Calibration.of(RIG)
    assert all(map(torch.equal, results(calibration), results(calibration.to(device))))


def test_a_live_splat_plan_keeps_its_own_depths():
    depths = np.array(DEPTHS)
    plan = LiveSplatPlan(Calibration.of(RIG), GRID, depths)
    depths += 1
    assert plan.depths == DEPTHS


def differences(loss, array, step=1e-7):
    slopes = np.zeros(array.shape)
    for index in np.ndindex(array.shape):
        nudge = np.zeros(array.shape)
        nudge[index] = step * max(abs(array[index]), 1e-2)
        slopes[index] = (loss(array + nudge) - loss(array - nudge)) / (2 * nudge[index])
    return slopes


def smooth_gradient(rig, grid, channels):
    """0 in the cells where a sample is near a border or a pixel's centre, and so has a kink."""
    x, y, weight = twins.samples(rig, grid, [MAP] * len(rig))
    off_centre = np.abs(np.array([x, y]) - np.rint([x, y]))
    kinked = ((off_centre > 0) & (off_centre < 1e-3) & (weight > 0)).any(axis=(0, 1))
    smooth = ~(kinked | twins.ambiguous(rig, grid, MAP)).repeat(channels, axis=0)
    return signed((1, *smooth.shape), seed=1) * torch.from_numpy(smooth)


def matrix_slopes(rig, grid, features, gradient, overlap, changed, array):
    """Finite differences of the twin by each camera's matrix, which `changed` puts in place."""
    shares = twins.samples(rig, grid, [MAP] * len(rig), overlap=overlap).weight
    slopes = []
    for n, camera in enumerate(rig):
        maps = as_float64(features)[:, [n]]
        weights = as_float64(gradient) * shares[n].repeat(features.shape[2], axis=0)

        def loss(matrix, camera=camera, maps=maps, weights=weights):
            return (twins.project(maps, Rig([changed(camera, matrix)]), grid) * weights).sum()

        slopes.append(differences(loss, array[n]))
    return np.array(slopes)


def by_pose(camera, pose):
    return twins.LiveCamera.of(camera, np.linalg.inv([*pose, (0, 0, 0, 1)]))


def by_intrinsics(camera, intrinsics):
    return twins.LiveCamera.of(camera, intrinsics=intrinsics)


@pytest.mark.parametrize(("overlap", "dtype"), [("mean", torch.float32), ("last", torch.float16)])
def test_gradients_of_poses_and_intrinsics_through_every_lens(device, overlap, dtype):
    features, gradient = signed((1, 5, 2, *MAP), dtype), smooth_gradient(RIG, GRID, 2).to(dtype)
    poses = np.array([camera.ego_from_camera[:3] for camera in RIG])
    intrinsics = np.array([twins.LiveCamera.of(camera).intrinsics for camera in RIG])
    expected = [
        matrix_slopes(RIG, GRID, features, gradient, overlap, *pair)
        for pair in ((by_pose, poses), (by_intrinsics, intrinsics))
    ]
    for layout in COMMON_LAYOUTS:
        given = [torch.tensor(a, device=device, requires_grad=True) for a in (poses, intrinsics)]
        calibration = Calibration.of(RIG).with_poses(given[0]).with_intrinsics(given[1])
        plan = LivePlan(calibration, GRID, overlap=overlap)
        bev = ops.project(placed(features, device, layout), plan)
        bev.backward(placed(gradient, device, layout))
        for tensor, slopes in zip(given, expected, strict=True):
            for n in range(len(RIG)):
                assert_near(tensor.grad[n], slopes[n], GEOMETRY)


@pytest.mark.parametrize("flat", [False, True], ids=["projections", "homographies"])
def test_gradients_of_projections_and_homographies(device, flat):
    grid, columns = (GROUND, [0, 1, 3]) if flat else (GRID, [0, 1, 2, 3])
    matrices = augmented_batch()[2][0][..., columns]

    def changed(camera, matrix):
        return twins.LiveCamera.of(camera, matrix @ np.eye(4)[columns], np.eye(3))

    rig = Rig(map(changed, PINHOLES, matrices))
    features, gradient = signed((1, 3, 2, *MAP)), smooth_gradient(rig, grid, 2)
    given = torch.tensor(matrices, device=device, requires_grad=True)
    make = Calibration.from_homographies if flat else Calibration.from_projections
    plan = LivePlan(make(given, IMAGE, FOOTPRINT), grid)
    ops.project(features.to(device), plan).backward(gradient.to(device))
    expected = matrix_slopes(rig, grid, features, gradient, "mean", changed, matrices)
    for row in range(3):  # the last is a hundred times the others
        assert_near(given.grad[:, row], expected[:, row], GEOMETRY)


def calibration_gradients(features, gradient, intrinsics, poses):
    given = [torch.tensor(a, device=features.device).requires_grad_() for a in (intrinsics, poses)]
    bev = ops.project(features, LivePlan(Calibration.from_poses(*given, IMAGE), GRID))
    return torch.autograd.grad(bev, given, gradient)


@pytest.mark.parametrize("channels", [1, 9, 64, 81, 1100])
def test_matrix_gradients_add_up_over_samples_and_channels_and_repeat(device, channels):
    features = placed(signed((2, 3, channels, *MAP)), device, "channels-last")
    gradient = placed(signed((2, 2 * channels, 19, 27), seed=1), device, "channels-last")
    arrays = augmented(1)
    whole = calibration_gradients(features, gradient, *arrays)
    assert all(map(torch.equal, whole, calibration_gradients(features, gradient, *arrays)))

    # The same sum, with each channel of each sample as a sample with its own calibration.
    singles = features.transpose(1, 2).flatten(0, 1)[:, :, None]
    gradients = gradient.unflatten(1, (2, channels)).transpose(1, 2).flatten(0, 1)
    repeated = (np.repeat(array[None], 2 * channels, axis=0) for array in arrays)
    for total, each in zip(
        whole, calibration_gradients(singles, gradients, *repeated), strict=True
    ):
        assert total.any()
        assert_near(total, each.sum(0), GEOMETRY)


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38, 0.0])
@pytest.mark.parametrize("spoilt", [0, 1], ids=["intrinsics", "pose"])
def test_a_camera_with_an_unusable_matrix_sees_nothing(device, spoilt, value):
    arrays = augmented(1)
    arrays[spoilt][1, :-1] = value
    others = [array[[0, 2]] for array in arrays]
    features, gradient = signed((1, 3, 2, *MAP)).to(device), signed((1, 4, 19, 27)).to(device)
    broken, without = (Calibration.from_poses(*a, IMAGE).to(device) for a in (arrays, others))
    assert torch.equal(
        ops.project(features, LivePlan(broken, GRID)),
        ops.project(features[:, [0, 2]], LivePlan(without, GRID)),
    )
    assert (LiveSplatPlan(broken, GRID, DEPTHS).cells(MAP)[0, 1] == -1).all()
    for found in calibration_gradients(features, gradient, *arrays):
        assert found.isfinite().all()
        assert not found[1].any()


def test_a_plan_from_the_twins_samples_projects_as_the_twin(device, tmp_path):
    x, y, weight = twins.samples(RIG, GRID, [MAP] * 5, overlap="blend")
    used = weight > 0
    cameras, cells = used.reshape(5, -1).nonzero()
    positions = np.stack([x[used], y[used]], axis=-1)
    plan = ops.Plan.from_samples((5, *MAP), GRID.shape, cells, cameras, positions, weight[used])
    plan.save(tmp_path / "own.plan")
    assert ops.Plan.load(tmp_path / "own.plan") == pickle.loads(pickle.dumps(plan)) == plan
    np.testing.assert_array_equal(plan.seen, used.any(axis=0))
    features, gradient = signed((2, 5, 9, *MAP)), signed((2, 18, 19, 27), seed=1)
    expected = twins.project(features.numpy(), RIG, GRID, overlap="blend")
    assert_near(ops.project(features.to(device), plan), expected, 1e-5)
    expected = twins.project_backward(gradient.numpy(), RIG, GRID, MAP, overlap="blend")
    assert_near(ops.project_backward(gradient.to(device), plan), expected, 1e-5)


@pytest.mark.parametrize(("sampling", "inner"), [("bilinear", 14), ("nearest", 10)])
def test_samples_are_clamped_and_add_up(device, sampling, inner):
    positions = [(0.4, 0), (-5, 9), (77, -1), (2, 0)]
    samples = [0, 1, 3, 3], [0] * 4, positions, [1, 1, 0.5, 0.25]
    plan = ops.Plan.from_samples((1, 1, 3), (1, 1, 4), *samples, sampling)
    features = torch.tensor([10.0, 20, 40], device=device).view(1, 1, 1, 1, 3)
    assert ops.project(features, plan).flatten().tolist() == pytest.approx([inner, 10, 0, 30])
