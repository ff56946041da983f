"""The kernels against the float64 twin, forward and backward."""

import numpy as np
import pytest
import torch
from ops.support import (
    COMMON_LAYOUTS,
    DTYPES,
    FLOATS,
    LAYOUTS,
    OVERLAPS,
    SAMPLINGS,
    Case,
    laid_out,
    lopsided_case,
    noise,
)
from rigs import (
    blind_rig,
    homography_rig,
    lopsided_grid,
    one_cell,
    random_grid,
    random_rig,
    wide_rig,
)

import fastbev
from fastbev.geometry import Grid, Rig, builtin_rig

common_layouts = pytest.mark.parametrize("layout", COMMON_LAYOUTS)


@common_layouts
@pytest.mark.parametrize("overlap", OVERLAPS)
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_rules(device, sampling, overlap, layout):
    case = lopsided_case(sampling, overlap)
    for dtype in DTYPES:
        case.exercise(case.features(16, dtype, batch=1), device, layout)


@common_layouts
@pytest.mark.parametrize("channels", [1, 3, 7, 8, 9, 64, 81, 264])
def test_every_channel_is_right(device, channels, layout):
    case = Case(homography_rig(), lopsided_grid((0,)), (9, 14))
    for dtype in DTYPES:
        case.exercise(case.features(channels, dtype, batch=1), device, layout)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(device, case, layout, dtype):
    # With 16 channels, only the layout can rule out wide loads and stores.
    features = case.features(16, dtype)
    case.exercise(features, device, layout, "channels-last")
    case.exercise(features, device, "planar" if "planar" in layout else "channels-last", layout)


@pytest.mark.parametrize("seed", range(150))
def test_random_cases(device, seed):
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    flat = rng.random() < 0.4
    rig = random_rig(rng, pick([1, 2, 3, 6, 11]), homographies=flat)
    grid = random_grid(rng, (0,) if flat else rng.uniform(-1, 1.5, pick([1, 2, 5])))
    feature_shape = (pick([1, 2, 5, 16, 37]), pick([1, 2, 3, 24, 61]))
    case = Case(rig, grid, feature_shape, pick(SAMPLINGS), pick(OVERLAPS))
    channels = pick([1, 2, 3, 4, 8, 12, 17, 24, 32, 40, 65, 128])
    features = case.features(channels, pick(DTYPES), pick([1, 2, 3]), seed)
    layouts = [*LAYOUTS, *COMMON_LAYOUTS * 4]
    case.exercise(features, device, pick(layouts), pick(layouts))


@pytest.mark.parametrize("overlap", OVERLAPS)
def test_wide_lenses(device, overlap):
    case = Case(wide_rig(), lopsided_grid(), (13, 22), "bilinear", overlap)
    case.exercise(case.features(3, batch=1), device, "planar")


EDGES = {
    "one pixel": lambda: lopsided_case(feature_shape=(1, 1)),
    "one row": lambda: lopsided_case(feature_shape=(1, 19)),
    "one column": lambda: lopsided_case(feature_shape=(19, 1)),
    "one cell": lambda: Case(builtin_rig(), one_cell(9, 4), (5, 8)),
    "nothing seen": lambda: Case(blind_rig(), lopsided_grid(), (5, 8)),
    "64 cameras": lambda: Case(random_rig(np.random.default_rng(0), 64), lopsided_grid(), (5, 8)),
    "1024 heights": lambda: Case(
        builtin_rig(), Grid((8, 11), (3, 5), 1, np.linspace(-3, 5, 1024)), (5, 8)
    ),
}


@common_layouts
@pytest.mark.parametrize("edge", EDGES)
def test_edge_cases(device, edge, layout):
    case = EDGES[edge]()
    for channels, dtype in ((3, torch.float32), (8, torch.float16), (3, torch.uint8)):
        case.exercise(case.features(channels, dtype, batch=1), device, layout)


@common_layouts
def test_an_empty_batch(device, case, layout):
    case.exercise(case.features(8, batch=0), device, layout)


def test_a_batch_larger_than_a_cuda_grid_axis(device):
    case = Case(Rig([builtin_rig()["front"]]), one_cell(9, 1), (2, 3))
    features = case.features(1, batch=70_001).to(device).requires_grad_()
    bev = fastbev.project(features, case.plan)
    bev.sum().backward()
    case.check(bev, features)
    assert torch.allclose(features.grad.sum((1, 2, 3, 4)).cpu(), torch.ones(70_001))


@common_layouts
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_real_rig_with_signed_data(device, shared, dtype, layout):
    rig = Rig.load(shared / "data/nuscenes-frame/rig.yaml")
    case = Case(rig, Grid((-50, 50), (-50, 50), 0.5), (56, 100))
    case.exercise((case.features(8, batch=1) - 0.5).to(dtype), device, layout)


def test_a_real_fisheye_rig_at_full_resolution(device, shared):
    rig = Rig.load(shared / "data/fisheye-car/rig.yaml")
    case = Case(rig, Grid((-8, 8), (-6, 6), 0.1), (640, 960), overlap="blend")
    case.exercise(case.features(1, batch=1), device, "planar")


@common_layouts
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_result_follows_the_input(device, case, dtype, layout):
    features = laid_out(case.features(8, dtype), layout, device)
    bev = fastbev.project(features, case.plan)
    assert bev.device == features.device
    assert (bev if layout == "planar" else bev.permute(0, 2, 3, 1)).is_contiguous()
    case.check(bev, features)


@pytest.mark.parametrize("axis", range(5))
def test_broadcast_features(device, case, axis):
    features = case.features(8).to(device)
    features = features.narrow(axis, 0, 1).expand(features.shape)
    case.check(fastbev.project(features, case.plan), features)


def test_cameras_outermost_in_memory(device, case):
    features = noise((5, 2, 13, 22, 8)).to(device).permute(1, 0, 4, 2, 3)
    case.check(fastbev.project(features, case.plan), features)
