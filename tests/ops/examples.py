"""One lopsided call of each operator, beside its twin, for the tests that apply to them all."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch
from ops import plain
from ops.support import COMMON_LAYOUTS, TOLERANCES, as_float64, laid_out
from rigs import lopsided_rig

from fastbev import ops
from fastbev.geometry import Grid, pose
from fastbev.ops import twins

GEOMETRY = 1e-4  # the bound wherever float32 geometry is done on the device
RIG = lopsided_rig()
GRID = Grid(x=(-7.3, 14.3), y=(-6.1, 9.1), cell=0.8, heights=(-0.3, 0.85))
DEPTHS = (0.93, 1.71, 2.63, 4.17, 5.31, 7.93, 11.2)
Z_RANGE = (-1.5, 2.25)
MAP = (4, 9)


def signed(shape, dtype=torch.float32, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape)).to(dtype)


def whole(low, high, shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).integers(low, high, shape))


def lattice(low, high, shape, dtype=torch.float32, seed=0):
    """Positions whose pixel coordinates are exact in float32, so that ties fall as the twin's."""
    return (whole(round(low * 128), round(high * 128), shape, seed) / 128).to(dtype)


def motion(x=0.0, y=0.0, yaw=0.0, pitch=0.0, z=0.0):
    """The vehicle's new pose in its old frame."""
    turn = pose(yaw_deg=yaw, pitch_deg=pitch) @ pose(yaw_deg=0).T
    return pose((x, y, z), turn[:3, :3])


def assert_near(actual, expected, tolerance):
    """Holds the relative L2 error to the tolerance, and each element to nearly that."""
    actual, expected = as_float64(actual), as_float64(expected)
    assert actual.shape == expected.shape
    error = np.abs(actual - expected)
    assert np.square(error).sum() <= tolerance**2 * np.square(expected).sum()
    assert error.max(initial=0) <= 2 * tolerance * np.abs(expected).max(initial=0)


def placed(tensor, device, layout=None):
    """A copy on the device: dense, or in fenced memory with one of the layouts."""
    if layout is None:
        return tensor.to(device, copy=True)
    if tensor.is_floating_point() or tensor.dtype == torch.uint8:
        extra = (0,) * max(3 - tensor.ndim, 0)
        return laid_out(tensor[(None,) * len(extra)], layout, device)[extra]
    tensor = tensor.to(device)
    return tensor if layout in COMMON_LAYOUTS else torch.stack([tensor, ~tensor], -1)[..., 0]


@dataclass(frozen=True)
class Example:
    """The three forms take `learned`, which have gradients, and then `fixed`."""

    run: Callable
    twin: Callable
    plain: Callable
    learned: tuple
    fixed: tuple = ()
    clear: object = True  # the part of the result that rounding cannot settle another way
    least_tolerance: float = 0.0

    def arguments(self, device, layout=None):
        learned = [placed(tensor, device, layout).requires_grad_() for tensor in self.learned]
        return [*learned, *(placed(tensor, device, layout) for tensor in self.fixed)]

    @cached_property
    def exact(self):
        given = *self.learned, *self.fixed
        return [t.double() if t.is_floating_point() else t for t in given]

    @cached_property
    def expected(self):
        return self.twin(*(tensor.numpy() for tensor in self.exact))

    @cached_property
    def gradient(self):
        values = signed(self.expected.shape, self.learned[0].dtype, seed=9)
        return values * torch.as_tensor(self.clear)

    @cached_property
    def expected_gradients(self):
        count = len(self.learned)
        learned = [tensor.clone().requires_grad_() for tensor in self.exact[:count]]
        result = self.plain(*learned, *self.exact[count:])
        assert_near(as_float64(result) * self.clear, self.expected * self.clear, 1e-7)
        return torch.autograd.grad(result, learned, self.gradient.double())

    def both_ways(self, arguments, gradient, run=None):
        result = (run or self.run)(*arguments)
        return result, *torch.autograd.grad(result, arguments[: len(self.learned)], gradient)

    def check_result(self, result):
        dtype = self.learned[0].dtype
        assert str(result.dtype).removeprefix("torch.") == str(dtype).removeprefix("torch.")
        tolerance = max(TOLERANCES[dtype], self.least_tolerance)
        assert_near(as_float64(result) * self.clear, self.expected * self.clear, tolerance)

    def check(self, result, *gradients):
        self.check_result(result)
        for found, given, wanted in zip(
            gradients, self.learned, self.expected_gradients, strict=True
        ):
            assert found.dtype == given.dtype
            assert_near(found, wanted, max(TOLERANCES[given.dtype], self.least_tolerance))

    def exercise(self, device, layout=None, run=None):
        """Checks both passes, and that they leave their arguments alone."""
        arguments = self.arguments(device, layout)
        self.check(*self.both_ways(arguments, placed(self.gradient, device, layout), run))
        for used, given in zip(arguments, (*self.learned, *self.fixed), strict=True):
            assert torch.equal(used.cpu(), given)


@dataclass(frozen=True)
class Sizes:
    channels: int = 8
    dtype: torch.dtype = torch.float32
    weight_dtype: torch.dtype | None = None  # of depths, weights and positions
    batch: int = 2
    map: tuple = MAP

    def data(self, *shape):
        return signed(shape, self.dtype)

    def weights(self, *shape):
        return signed(shape, self.weight_dtype or self.dtype, seed=1)

    def positions(self, low, high, *shape, seed=2):
        return lattice(low, high, (*shape, 2), self.weight_dtype or self.dtype, seed)

    def features(self):
        return self.data(self.batch, len(RIG), self.channels, *self.map)


CALIBRATION = ops.Calibration.of(RIG)
_ARRAYS = "matrices", "intrinsics", "optics", "masks"
_CAMERAS = tuple(torch.from_numpy(getattr(CALIBRATION, name)) for name in _ARRAYS)
_SETTINGS = CALIBRATION.image_shape, CALIBRATION.footprint


def _calibration(matrices, *others):
    return ops.Calibration(0, matrices, *_SETTINGS, *others)


def splat_by_plan(cells, grid_shape, features, depth):
    plan, tensor = ops.SplatPlan(cells, grid_shape), torch.as_tensor(cells)[None]
    return Example(
        lambda f, d, **out: ops.splat(f, d, plan, **out),
        lambda f, d: twins.splat_cells(f, d, tensor.numpy(), grid_shape),
        lambda f, d: plain.splat_cells(f, d, tensor, grid_shape),
        (features, depth),
    )


def _splat(sizes):
    cells = twins.frustum_cells(RIG, GRID, sizes.map, DEPTHS, Z_RANGE)
    depth = sizes.weights(sizes.batch, *cells.shape)
    return splat_by_plan(cells, GRID.shape, sizes.features(), depth)


def _live_splat(sizes):
    assert not twins.ambiguous_points(RIG, GRID, sizes.map, DEPTHS, Z_RANGE).any()
    fixed = _splat(sizes)

    def run(features, depth, *cameras, **out):
        plan = ops.LiveSplatPlan(_calibration(*cameras), GRID, DEPTHS, Z_RANGE)
        return ops.splat(features, depth, plan, **out)

    return Example(
        run,
        lambda f, d, *_: twins.splat(f, d, RIG, GRID, DEPTHS, Z_RANGE),
        lambda f, d, *_: fixed.plain(f, d),
        fixed.learned,
        _CAMERAS,
    )


def _splat_cells(sizes):
    shape, grid = (sizes.batch, len(RIG), 3, *sizes.map), (2, 7, 11)
    forms = (lambda *a, m=module: m.splat_cells(*a, grid) for module in (ops, twins, plain))
    cells = whole(-20, 180, shape).int()
    return Example(*forms, (sizes.features(), sizes.weights(*shape)), (cells,))


def _live_project(sizes, sampling="bilinear"):
    def run(features, *cameras, **out):
        return ops.project(features, ops.LivePlan(_calibration(*cameras), GRID, sampling), **out)

    return Example(
        run,
        lambda f, *_: twins.project(f, RIG, GRID, sampling),
        lambda f, *_: plain.project(f, twins.taps(RIG, GRID, sizes.map, sampling), GRID.shape),
        (sizes.features(),),
        _CAMERAS,
        ~twins.ambiguous(RIG, GRID, sizes.map, sampling).repeat(sizes.channels, axis=0),
        GEOMETRY,
    )


def warp_by(motions, grid, bev, sampling="bilinear"):
    motions = np.asarray(motions, np.float32)
    return Example(
        lambda b, m, **out: ops.warp(b, grid, m, sampling, **out),
        lambda b, m: twins.warp(b, grid, m, sampling),
        lambda b, m: plain.warp(b, grid, m, sampling),
        (bev,),
        (torch.from_numpy(motions),),
        ~twins.ambiguous_warp(grid, motions, sampling)[:, None],
        GEOMETRY,
    )


def _warp(sizes, sampling="bilinear"):
    rows, columns = sizes.map
    grid = Grid((-1.3, -1.3 + 0.7 * columns), (-0.4, -0.4 + 0.7 * rows), 0.7)
    motions = [motion(0.21 - 0.13 * b, 0.11, 3 - 7 * b, 2, 0.1) for b in range(sizes.batch)]
    return warp_by(motions, grid, sizes.data(sizes.batch, sizes.channels, *sizes.map), sampling)


def _resample(sizes, **rule):
    forms = (lambda *a, m=module: m.resample(*a, **rule) for module in (ops, twins, plain))
    maps = sizes.data(sizes.batch, sizes.channels, *sizes.map)
    return Example(*forms, (maps, sizes.positions(-1.4, 1.4, sizes.batch, 11, 13)))


def _levels(sizes):
    levels = [sizes.map, (3, 2), (1, 4)]
    return levels, sum(h * w for h, w in levels)


def _deform(sizes, heads=3, points=5):
    (levels, pixels), shape = _levels(sizes), (sizes.batch, 19, heads, 3, points)
    values = sizes.data(sizes.batch, pixels, heads, sizes.channels)
    forms = (lambda v, *a, m=module: m.deform(v, levels, *a) for module in (ops, twins, plain))
    return Example(*forms, (values, sizes.positions(-0.3, 1.3, *shape), sizes.weights(*shape)))


def _deform_cameras(sizes, heads=3, points=5, anchors=2, cameras=4):
    (levels, pixels), shape = _levels(sizes), (sizes.batch, 19, heads, 3, points)
    values = sizes.data(sizes.batch, cameras, pixels, heads, sizes.channels)
    seen = whole(0, 5, (sizes.batch, cameras, 19)) < 2
    seen[:, :, 0], seen[:, :, 1] = False, True
    forms = (
        lambda v, o, w, a, s, m=module: m.deform_cameras(v, levels, a, s, o, w)
        for module in (ops, twins, plain)
    )
    learned = values, sizes.positions(-2, 2, *shape), sizes.weights(*shape)
    return Example(
        *forms, learned, (sizes.positions(-0.1, 1.1, *seen.shape, anchors, seed=3), seen)
    )


def _pool(sizes):
    forms = (
        lambda r, w, s, i, j: ops.pool(r, 37, s, i, w, j, check=False),
        *(lambda r, w, s, i, j, m=module: m.pool(r, 37, s, i, w, j) for module in (twins, plain)),
    )
    indices = tuple(whole(0, high, (300,), high).int() for high in (33, 41, 90))
    return Example(*forms, (sizes.data(41, sizes.channels), sizes.weights(90)), indices)


BUILDERS = {
    "splat": _splat,
    "live splat": _live_splat,
    "splat_cells": _splat_cells,
    "live project": _live_project,
    "warp": _warp,
    "resample": _resample,
    "deform": _deform,
    "deform_cameras": _deform_cameras,
    "pool": _pool,
}
NAMES = list(BUILDERS)
WITH_OUT = ["splat", "live splat", "live project", "warp"]
UNWEIGHTED = ["live project", "warp"]


@cache
def example(name, **settings):
    """Settings are fields of Sizes, or the builder's own."""
    sizes = {key: settings.pop(key) for key in list(settings) if hasattr(Sizes, key)}
    return BUILDERS[name](replace(Sizes(), **sizes), **settings)
