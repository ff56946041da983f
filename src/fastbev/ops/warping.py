"""A bird's-eye view carried along by ego motion."""

from __future__ import annotations

from typing import Any, cast

from fastbev import _native
from fastbev.errors import Error
from fastbev.geometry import Grid, checks
from fastbev.ops import calls
from fastbev.ops.dispatch import dispatch
from fastbev.ops.native import (
    Array,
    describe,
    empty,
    has_unit_stride,
    is_tensor,
    require_array,
)
from fastbev.ops.plan import Sampling, choice
from fastbev.ops.registry import operator

_MOTION = "Tensor motion, float[] grid, int sampling"
AXES = ("B", "C", "Y", "X")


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
    require_array("bev", bev, AXES)
    if out is not None:
        require_array("out", out, AXES, like=bev)
    numbers = calls.grid_numbers(grid)
    calls.require_shape("bev", bev, AXES, (*bev.shape[:2], *grid.shape[1:]))
    motion = calls.beside("now_from_before", _motion(now_from_before), bev)
    mode = choice("sampling", sampling, Sampling)
    return cast(Array, dispatch(warp_bev, bev, motion, numbers, mode, out=out))


def newly_in_view(grid: Grid, now_from_before: Any) -> Any:
    """(Y, X) or (B, Y, X) bool, where the motion is: cells that were off the grid before."""
    motion = _motion(now_from_before)
    new = dispatch(warp_seen, motion, calls.grid_numbers(grid))[:, 0] == 0
    single = (now_from_before if is_tensor(now_from_before) else _floats(now_from_before)).ndim == 2
    return new[0] if single else new


def _floats(value: Any) -> Any:
    return checks.floats("now_from_before", value)


def _motion(value: Any) -> Any:
    matrix: Any = value if is_tensor(value) else _floats(value)
    if matrix.ndim not in (2, 3) or tuple(matrix.shape[-2:]) != (4, 4):
        raise Error(
            f"now_from_before has shape {tuple(matrix.shape)}, expected (4, 4) or (B, 4, 4)"
        )
    calls.require_last_row("now_from_before", matrix)
    return calls.converted(matrix.reshape(-1, 4, 4), "float32")[:, :3]


@operator(f"Tensor bev, {_MOTION}", into=f"Tensor bev, {_MOTION}")
def warp_bev(
    bev: Any, motion: Any, grid: list[float], sampling: int, out: Any = None, dry: bool = False
) -> Any:
    if out is None:
        out = empty(bev, bev.shape, 1 if has_unit_stride(bev, 1) else -1)
    if not dry:
        calls.launch(_native.warp, (describe("motion", motion), grid, sampling), {"bev": bev}, out)
    return out


@operator("Tensor motion, float[] grid")
def warp_seen(motion: Any, grid: list[float], dry: bool = False) -> Any:
    seen = calls.new(motion, (motion.shape[0], 1, *calls.grid_shape(grid)[1:]), "uint8")
    if not dry:
        calls.launch(_native.warp_seen, (describe("motion", motion), grid, 0), {}, seen)
    return seen


@operator(f"Tensor gradient, {_MOTION}")
def warp_backward(
    gradient: Any, motion: Any, grid: list[float], sampling: int, dry: bool = False
) -> Any:
    out = empty(gradient, gradient.shape, 1)
    if not dry:
        description = describe("motion", motion), grid, sampling
        inputs = {"the gradient": calls.as_rows(gradient, 1)}
        calls.launch_with_workspace(_native.warp_backward, description, inputs, out)
    return out
