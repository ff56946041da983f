"""Sampling maps at given positions: from an array, by ego motion, or deformably."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, cast

import numpy as np

from fastbev import _native
from fastbev.errors import Error
from fastbev.geometry import Grid, checks
from fastbev.geometry.checks import MAX_SIDE
from fastbev.ops import native
from fastbev.ops.dispatch import dispatch
from fastbev.ops.native import (
    Array,
    describe,
    empty,
    has_unit_stride,
    is_eager,
    is_recording,
    is_tensor,
    require_array,
)
from fastbev.ops.plan import Sampling, choice
from fastbev.ops.registry import operator

_POSITIONS = "Tensor xy, int[] rule"
Outside = Literal["zeros", "border"]
POSITION_AXES = ("B", "Y", "X", "2")

_MOTION = "Tensor motion, float[] grid, int sampling"
AXES = ("B", "C", "Y", "X")

_POINTS = "Tensor locations, Tensor weights, SymInt[] levels, Tensor? anchors, Tensor? seen"
POINT_AXES = ("B", "Q", "M", "L", "P")


def resample(
    maps: Array,
    positions: Array,
    sampling: Sampling = "bilinear",
    outside: Outside = "zeros",
    corners: bool = False,
) -> Array:
    """(B, C, h, w) maps at (B, Y, X, 2) positions, as (B, C, Y, X). Differentiable by both.

    Positions are (x, y) from -1 to 1 between the map's edges, or with `corners` between the centres
    of its outer pixels. One that is not finite gives 0.
    """
    require_array("the input", maps, ("B", "C", "h", "w"))
    require_array("the positions", positions, POSITION_AXES, like=maps)
    shape = maps.shape[0], *positions.shape[1:3], 2
    native.require_shape("the positions", positions, POSITION_AXES, shape)
    rule = [
        choice("sampling", sampling, Sampling),
        choice("outside", outside, Outside),
        int(corners),
    ]
    xy = native.weighing("the positions", positions, maps)
    return cast(Array, dispatch(resample_maps, maps, xy, rule))


@operator(f"Tensor maps, {_POSITIONS}")
def resample_maps(maps: Any, xy: Any, rule: list[int], dry: bool = False) -> Any:
    # A map of one pixel has both layouts, and torch takes it as planar.
    (batch, channels, h, w), (_, rows, columns, _) = maps.shape, xy.shape
    innermost = 1 if has_unit_stride(maps, 1) and h * w > 1 else -1
    out = empty(maps, (batch, channels, rows, columns), innermost)
    if not dry:
        _native.resample((xy, rule), maps, out)
    return out


@operator(f"{native.FOR_SHAPE}, {_POSITIONS}")
def resample_backward(gradient: Any, shape: list[int], *positions: Any, dry: bool = False) -> Any:
    out = empty(gradient, shape, 1)
    if not dry:
        _native.resample_backward(positions, gradient, out)
    return out


@operator(f"Tensor gradient, Tensor maps, {_POSITIONS}")
def resample_positions_backward(
    gradient: Any, maps: Any, xy: Any, rule: list[int], dry: bool = False
) -> Any:
    out = native.new(xy, xy.shape, "float32")
    if not dry:
        _native.resample_positions_backward((xy, rule), maps, gradient, out)
    return out


def warp(
    bev: Array,
    grid: Grid,
    now_from_before: Any,
    sampling: Sampling = "bilinear",
    out: Array | None = None,
) -> Array:
    """An earlier (B, C, Y, X) view, as it lies in the ego frame of now.

    `now_from_before` is 4x4 or (B, 4, 4). Cells that are `newly_in_view` are 0. With torch it is
    differentiable by `bev`, unless `out` is given.
    """
    numbers, mode = native.grid_numbers(grid), choice("sampling", sampling, Sampling)
    if out is None and is_eager():
        moved: Array | None = _native.warp_eagerly(bev, now_from_before, numbers, mode)
        if moved is not None:
            return moved
    require_array("bev", bev, AXES)
    if out is not None:
        require_array("out", out, AXES, like=bev)
    batch, channels, _, _ = bev.shape
    native.require_shape("bev", bev, AXES, (batch, channels, int(numbers[3]), int(numbers[4])))
    motion = native.moved_to("now_from_before", _motion(now_from_before), bev)
    return cast(Array, dispatch(warp_bev, bev, motion, numbers, mode, out=out))


def newly_in_view(grid: Grid, now_from_before: Any) -> Any:
    """(Y, X) or (B, Y, X) bool, where the motion is: cells that were off the grid before."""
    if not is_tensor(now_from_before):
        now_from_before = checks.floats("now_from_before", now_from_before)
    motion = _motion(now_from_before)
    motion = motion[None] if motion.ndim == 2 else motion
    new = dispatch(warp_seen, motion, native.grid_numbers(grid))[:, 0] == 0
    return new[0] if now_from_before.ndim == 2 else new


def _motion(value: Any) -> Any:
    """Whole float32 matrices, or in a graph the (B, 3, 4) that its standard form takes."""
    matrix: Any = value if is_tensor(value) else checks.floats("now_from_before", value)
    shape = matrix.shape
    if len(shape) not in (2, 3) or shape[-1] != 4 or shape[-2] != 4:
        raise Error(f"now_from_before has shape {tuple(shape)}, expected (4, 4) or (B, 4, 4)")
    native.require_last_row("now_from_before", matrix)
    if is_recording():
        return native.converted(matrix.reshape(-1, 4, 4), "float32")[:, :3]
    return native.converted(matrix, "float32")


@operator(f"Tensor bev, {_MOTION}", into=f"Tensor bev, {_MOTION}")
def warp_bev(
    bev: Any, motion: Any, grid: list[float], sampling: int, out: Any = None, dry: bool = False
) -> Any:
    if out is None:
        out = empty(bev, bev.shape, 1 if has_unit_stride(bev, 1) else -1)
    if not dry:
        _native.warp((motion, grid, sampling), bev, out)
    return out


@operator("Tensor motion, float[] grid")
def warp_seen(motion: Any, grid: list[float], dry: bool = False) -> Any:
    seen = native.new(motion, (motion.shape[0], 1, *native.grid_shape(grid)[1:]), "uint8")
    if not dry:
        _native.warp_seen((motion, grid, 0), seen)
    return seen


@operator(f"Tensor gradient, {_MOTION}")
def warp_backward(gradient: Any, *motion: Any, dry: bool = False) -> Any:
    out = empty(gradient, gradient.shape, 1)
    if not dry:
        _native.warp_backward(motion, gradient, out)
    return out


def deform(
    values: Array, level_shapes: Sequence[Sequence[int]], locations: Array, weights: Array
) -> Array:
    """Multi-scale deformable attention, as (B, Q, M * C). Differentiable by all three arrays.

    `values` is (B, S, M, C): M heads, and the levels' (h, w) pixels one after another, row by row.
    `locations` is (B, Q, M, L, P, 2), as (u, v) from 0 to 1 between a level's edges, and `weights`
    (B, Q, M, L, P). Outside a level, and at a location that is not finite, values are 0.
    """
    require_array("values", values, ("B", "S", "M", "C"))
    points = _points(values, level_shapes, "locations", locations, weights)
    return cast(Array, dispatch(deform_values, values[:, None], *points, None, None))


def deform_cameras(
    values: Array,
    level_shapes: Sequence[Sequence[int]],
    anchors: Array,
    seen: Array,
    offsets: Array,
    weights: Array,
) -> Array:
    """BEVFormer's spatial cross-attention: the mean of `deform` over the cameras that see a query.

    `values` is (B, N, S, M, C), `anchors` (B, N, Q, A, 2) from 0 to 1, and `seen` (B, N, Q) bool.
    Point p lies at anchor p mod A plus its entry in `offsets` (B, Q, M, L, P, 2), which is in its
    level's pixels. A query that no camera sees is 0. The anchors take no gradient.
    """
    require_array("values", values, ("B", "cameras", "S", "M", "C"))
    require_array("anchors", anchors, ("B", "cameras", "Q", "A", "2"), like=values)
    require_array("seen", seen, ("B", "cameras", "Q"), like=values)
    if str(seen.dtype).removeprefix("torch.") not in ("bool", "uint8"):
        raise Error(f"seen has dtype {seen.dtype}, expected bool")
    points = _points(values, level_shapes, "offsets", offsets, weights)
    cameras = native.weighing("anchors", anchors, values), seen
    return cast(Array, dispatch(deform_values, values, *points, *cameras))


def _points(
    values: Any, level_shapes: Any, name: str, locations: Any, weights: Any
) -> tuple[Any, Any, list[int]]:
    require_array(name, locations, (*POINT_AXES, "2"), like=values)
    require_array("weights", weights, POINT_AXES, like=values)
    levels = _levels(level_shapes)
    shape = values.shape[0], weights.shape[1], values.shape[-2], len(levels) // 2, weights.shape[4]
    native.require_shape("weights", weights, POINT_AXES, shape)
    native.require_shape(name, locations, (*POINT_AXES, "2"), (*shape, 2))
    locations = native.weighing(name, locations, values)
    return locations, native.weighing("weights", weights, values), levels


def _levels(shapes: Any) -> list[int]:
    listed = shapes.tolist() if hasattr(shapes, "tolist") else shapes
    if not (
        isinstance(listed, Sequence)
        and all(isinstance(shape, Sequence) and len(shape) == 2 for shape in listed)
        and all(isinstance(n, (int, np.integer)) and 1 <= n <= MAX_SIDE for s in listed for n in s)
    ):
        raise Error(
            f"level_shapes is {checks.shown(listed)}, expected pairs (h, w) of 1 to {MAX_SIDE}"
        )
    return [int(side) if isinstance(side, np.integer) else side for s in listed for side in s]


# `points` below is locations, weights, the levels' sides, anchors and seen.


def _described(points: tuple[Any, ...]) -> tuple[Any, ...]:
    locations, weights, sides, anchors, seen = points
    levels, start = [], 0
    for height, width in zip(sides[::2], sides[1::2], strict=True):
        levels.append((height, width, min(start, 2**31 - 1)))
        start += height * width
    if seen is not None:
        seen = seen.view(native.dtype_of(seen, "uint8"))
    cameras = native.optional("anchors", anchors), native.optional("seen", seen)
    return levels, describe("locations", locations), describe("weights", weights), *cameras


def _by_head(merged: Any, shape: Sequence[int]) -> Any:
    return merged.reshape(*merged.shape[:2], *shape[3:])


@operator(f"Tensor values, {_POINTS}")
def deform_values(values: Any, *points: Any, dry: bool = False) -> Any:
    out = empty(values, (*points[1].shape[:2], values.shape[3] * values.shape[4]))
    if not dry:
        _native.deform(_described(points), values, _by_head(out, values.shape))
    return out


@operator(f"{native.FOR_SHAPE}, {_POINTS}")
def deform_backward(gradient: Any, shape: list[int], *points: Any, dry: bool = False) -> Any:
    out = empty(gradient, shape)
    if not dry:
        _native.deform_backward(_described(points), _by_head(gradient, shape), out)
    return out


@operator(f"Tensor gradient, Tensor values, {_POINTS}", native.PAIR)
def deform_points_backward(
    gradient: Any, values: Any, *points: Any, dry: bool = False
) -> tuple[Any, Any]:
    results = empty(points[0], points[0].shape), empty(points[1], points[1].shape)
    if not dry:
        by_head = _by_head(gradient, values.shape)
        _native.deform_points_backward(_described(points), values, by_head, *results)
    return results
