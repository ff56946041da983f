"""Depth-weighted pooling, as in Lift-Splat-Shoot, its plan, and sums of rows by index.

It makes no depth-by-feature product. The sums are the sparse product of the peers' pooling kernels.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastbev import _native
from fastbev.errors import Error
from fastbev.geometry import Grid, Rig, checks
from fastbev.geometry.checks import MAX_CELLS, MAX_HEIGHTS, MAX_SIDE
from fastbev.ops import native, registry
from fastbev.ops.calibration import CAMERAS, Calibration, batch_of, described, require_calibration
from fastbev.ops.dispatch import dispatch
from fastbev.ops.native import (
    AnyArray,
    Array,
    describe,
    empty,
    has_unit_stride,
    is_capturing,
    is_eager,
    is_recording,
    is_tensor,
    require_array,
    stream_of,
)
from fastbev.ops.plan import map_shape, require_scene
from fastbev.ops.projection import BEV_AXES, FEATURE_AXES
from fastbev.ops.registry import operator

MAX_DEPTHS = 512
MAX_POINTS = 2**27
ANY_HEIGHT = (-math.inf, math.inf)

_SPLAT = "Tensor features, Tensor depth, Tensor? cells, str plan, SymInt[] grid"
DEPTH_AXES = ("B", "cameras", "D", "h", "w")

_TERMS = "Tensor rows, Tensor? weights, Tensor? sum_of, Tensor? row_of, Tensor? weight_of"


@dataclass(frozen=True, init=False)
class SplatPlan:
    """An immutable map from frustum points to cells, for `splat`.

    `cells` is (N, D, h, w): `(z * Y + y) * X + x` for each point, or -1.
    """

    if TYPE_CHECKING:  # as a field, a read-only array stops the compiler of PyTorch 2.6 and 2.7
        cells: NDArray[np.int32] = field(repr=False, compare=False)
    grid_shape: tuple[int, int, int]
    key: str = field(repr=False)
    handle: _native.SplatPlan = field(repr=False, compare=False)

    def __init__(self, cells: ArrayLike, grid_shape: Sequence[int]) -> None:
        """From cells that the caller worked out. Any that is out of range counts as -1."""
        shape = checked_grid_shape(grid_shape)
        given = cells.cpu().numpy() if is_tensor(cells) else np.asarray(cells)
        if given.ndim != 4:
            raise Error(f"cells has shape {given.shape}, expected (cameras, D, h, w)")
        given = native.as_indices("cells", given)
        kept = checks.read_only(np.where((given >= 0) & (given < math.prod(shape)), given, -1))
        handle = _native.SplatPlan.build(describe("cells", kept[None]), *shape)
        key = hashlib.sha256(repr((kept.shape, shape)).encode() + kept.tobytes()).hexdigest()[:32]
        checks.assign(
            self, cells=kept, grid_shape=shape, key=key, handle=registry.share(key, handle, kept)
        )

    @staticmethod
    def build(
        rig: Rig,
        grid: Grid,
        feature_shape: Sequence[int],
        depths: ArrayLike,
        z_range: Sequence[float] = ANY_HEIGHT,
    ) -> SplatPlan:
        """For points at `depths` metres along the ray through the centre of each feature pixel.

        Depth runs along a pinhole's optical axis, and along the ray itself for other lenses. A
        point within `z_range` goes to the nearest of the grid's heights, which must rise.
        """
        require_scene(rig, grid)
        frustum = _frustum(depths, z_range)
        shape = 1, len(rig), len(frustum) - 2, *map_shape(feature_shape)
        _require_point_count(shape)
        cells = np.empty(shape, np.int32)
        _native.rig_cells(rig, grid, frustum, describe("cells", cells))
        return SplatPlan(cells[0], grid.shape)

    @property
    def seen(self) -> NDArray[np.bool_]:
        """(Z, Y, X): whether any point falls in the cell."""
        seen = np.zeros(self.grid_shape, np.bool_)
        seen.flat[self.cells[self.cells >= 0]] = True
        return seen

    def __reduce__(self) -> tuple[Callable[..., SplatPlan], tuple[Any, ...]]:
        return SplatPlan, (self.cells, self.grid_shape)


@dataclass(frozen=True, eq=False)
class LiveSplatPlan:
    """Stands in for a SplatPlan, with the geometry done on the device on every call."""

    calibration: Calibration
    grid: Grid
    depths: Sequence[float]
    z_range: Sequence[float] = ANY_HEIGHT

    def __post_init__(self) -> None:
        require_calibration(self.calibration)
        native.grid_numbers(self.grid)
        # As plain numbers, an array of depths is read once and never by a call or a compiler.
        frustum = tuple(_frustum(self.depths, self.z_range))
        checks.assign(self, z_range=frustum[:2], depths=frustum[2:])

    def cells(self, feature_shape: Sequence[int]) -> AnyArray:
        """(B, N, D, h, w) int32, numbered as a SplatPlan's."""
        return self.cells_for(self.calibration.home, map_shape(feature_shape))

    def cells_for(self, data: AnyArray, feature_shape: Sequence[int]) -> AnyArray:
        cameras, frustum = self.calibration, [*self.z_range, *self.depths]
        # torch.jit.trace hands out sizes as tensors, and cannot record a list of those.
        shape = [int(side) if is_tensor(side) else side for side in feature_shape]
        arguments = *cameras.arguments(data), native.grid_numbers(self.grid), frustum, shape
        return cast(AnyArray, dispatch(live_cells, *arguments))


@operator(f"{CAMERAS}, float[] frustum, SymInt[] feature_shape")
def live_cells(*arguments: Any, dry: bool = False) -> Any:
    *calibration, grid, frustum, feature_shape = arguments
    shape = batch_of(*calibration[:4]), calibration[0].shape[1], len(frustum) - 2, *feature_shape
    _require_point_count(shape)
    cells = native.new(calibration[0], shape, "int32")
    if not dry:
        out = describe("cells", cells)
        _native.live_cells(described(*calibration), grid, frustum, out, stream_of(cells))
    return cells


def checked_grid_shape(shape: Any) -> tuple[int, int, int]:
    limits = MAX_HEIGHTS, MAX_SIDE, MAX_SIDE
    if not (
        isinstance(shape, Sequence)
        and len(shape) == 3
        and all(
            isinstance(shape[i], (int, np.integer)) and 1 <= shape[i] <= limits[i] for i in range(3)
        )
        and int(shape[0]) * int(shape[1]) * int(shape[2]) <= MAX_CELLS
    ):
        raise Error(
            f"grid_shape is {checks.shown(shape)}, expected (Z, Y, X) of at most {limits} "
            f"and {MAX_CELLS} cells"
        )
    return int(shape[0]), int(shape[1]), int(shape[2])


def _require_point_count(shape: Sequence[int]) -> None:
    points = shape[1] * shape[2] * shape[3] * shape[4]
    if points > MAX_POINTS:
        raise Error(f"there are {points} points for each sample, past the limit of {MAX_POINTS}")


def _frustum(depths: Any, z_range: Any) -> list[float]:
    """z_min, z_max, then the depths. Plain Python, which torch.compile can follow."""
    bounds, listed = _numbers("z_range", z_range), _numbers("depths", depths)
    if len(bounds) != 2 or not bounds[0] < bounds[1]:
        raise Error(f"z_range is {checks.shown(z_range)}, expected a minimum below a maximum")
    if not 1 <= len(listed) <= MAX_DEPTHS:
        raise Error(f"there are {len(listed)} depths, expected 1 to the limit of {MAX_DEPTHS}")
    for depth in listed:
        if not 0 < depth < math.inf:
            raise Error(f"a depth is {depth:g}, expected a positive value")
    return bounds + listed


def _numbers(name: str, values: Any) -> list[float]:
    try:
        return [float(v) for v in (values.tolist() if hasattr(values, "tolist") else values)]
    except (TypeError, ValueError):
        raise Error(f"{name} is {checks.shown(values)}, expected a list of numbers") from None


def splat(
    features: Array, depth: Array, plan: SplatPlan | LiveSplatPlan, out: Array | None = None
) -> Array:
    """Sums (B, N, C, h, w) features, weighted by (B, N, D, h, w) depth, into (B, Z * C, Y, X).

    The result is channels-last if the features are, which is also the fast layout. With torch it
    is differentiable by features and depth, unless `out` is given.
    """
    if out is None and isinstance(plan, SplatPlan) and is_eager():
        bev: Array | None = _native.splat_eagerly(plan.handle, features, depth, plan.grid_shape)
        if bev is not None:
            return bev
    require_array("features", features, FEATURE_AXES)
    if isinstance(plan, LiveSplatPlan) and is_recording():
        plan = _fixed_for_onnx(plan, features)
    if isinstance(plan, SplatPlan):
        return cast(Array, _splat(features, depth, None, plan.key, plan.grid_shape, out))
    if not isinstance(plan, LiveSplatPlan):
        raise Error(f"plan is a {type(plan).__name__}, expected a SplatPlan or a LiveSplatPlan")
    cells = plan.cells_for(features, features.shape[3:])
    if is_tensor(features):
        require_array("depth", depth, DEPTH_AXES, like=features)
        depth = _refusing_gradients(depth, plan.calibration.matrices, plan.calibration.intrinsics)
    return cast(Array, _splat(features, depth, cells, "", plan.grid.shape, out))


def splat_cells(features: Array, depth: Array, cells: Array, grid_shape: Sequence[int]) -> Array:
    """`splat` to (B or 1, N, D, h, w) cells, `(z * Y + y) * X + x`. Any out of range is dropped."""
    require_array("features", features, FEATURE_AXES)
    require_array("cells", cells, DEPTH_AXES, like=features)
    indices, shape = native.as_indices("cells", cells), checked_grid_shape(grid_shape)
    return cast(Array, _splat(features, depth, indices, "", shape, None))


def _fixed_for_onnx(plan: LiveSplatPlan, features: Any) -> SplatPlan | LiveSplatPlan:
    """One rig in NumPy is a constant of the graph, so its cells can be too."""
    import torch

    cameras = plan.calibration
    if is_tensor(cameras.home) or cameras.batch != 1 or not torch.onnx.is_in_onnx_export():
        return plan
    return SplatPlan(plan.cells([int(side) for side in features.shape[3:]])[0], plan.grid.shape)


def _refusing_gradients(depth: Any, *calibration: Any) -> Any:
    """`depth`, with a backward pass that raises if the calibration is being learned."""
    import torch

    tensors = [each if is_tensor(each) else None for each in calibration]
    learned = any(each is not None and each.requires_grad for each in tensors)
    # A trace must be the same with and without gradients.
    tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return dispatch(splat_depth, depth, *tensors) if learned or tracing else depth


@operator("Tensor depth, Tensor? matrices, Tensor? intrinsics")
def splat_depth(depth: Any, *calibration: Any, dry: bool = False) -> Any:
    return depth.clone()


def _splat(features: Any, depth: Any, cells: Any, key: str, grid: Sequence[int], out: Any) -> Any:
    require_array("depth", depth, DEPTH_AXES, like=features)
    if out is not None:
        require_array("out", out, BEV_AXES, like=features)
    weights = native.weighing("depth", depth, features)
    return dispatch(splat_points, features, weights, cells, key, list(grid), out=out)


def _described(cells: Any, key: str, grid: list[int]) -> tuple[Any, ...]:
    return registry.find(key) if key else None, native.optional("cells", cells), grid[0]


@operator(_SPLAT, into=_SPLAT)
def splat_points(
    features: Any,
    depth: Any,
    cells: Any,
    key: str,
    grid: list[int],
    out: Any = None,
    dry: bool = False,
) -> Any:
    batch, _, channels, _, _ = features.shape
    shape = batch, grid[0] * channels, grid[1], grid[2]
    if out is None:
        out = empty(features, shape, 1 if has_unit_stride(features, 2) else -1)
    else:
        native.require_shape("out", out, BEV_AXES, shape)
    if not dry:
        _native.splat(_described(cells, key, grid), features, depth, out)
    return out


@operator(f"Tensor gradient, {_SPLAT}", native.PAIR)
def splat_backward(gradient: Any, features: Any, depth: Any, *plan: Any, dry: bool = False) -> Any:
    by_features = empty(features, features.shape, 2)
    by_depth = empty(depth, depth.shape, 2 if has_unit_stride(depth, 2) else -1)
    if not dry:
        _native.splat_backward(_described(*plan), features, depth, gradient, by_features, by_depth)
    return by_features, by_depth


def pool(
    rows: Array,
    count: int,
    sum_of: Array | None = None,
    row_of: Array | None = None,
    weights: Array | None = None,
    weight_of: Array | None = None,
    ordered: bool = False,
    check: bool = True,
) -> Array:
    """(R, C) rows to (count, C): term i adds `weights[weight_of[i]] * rows[row_of[i]]` to row
    `sum_of[i]`. Indices that are left out are i itself. Differentiable by rows and weights.

    `ordered` promises that `sum_of` never falls, which saves a sort. `check` waits for the device
    and refuses a broken promise or an index out of range. Without it, and while a CUDA graph is
    captured, a term out of range is dropped and a broken promise gives wrong sums.
    """
    require_array("rows", rows, ("R", "C"))
    require_count(count)
    sums, sources = _indices("sum_of", sum_of, rows), _indices("row_of", row_of, rows)
    places = _indices("weight_of", weight_of, rows)
    if sums is None and sources is None:
        raise Error("give sum_of, row_of or both")
    terms = (sources if sums is None else sums).shape[0]
    _require_one_each("count", count, sums, terms)
    _require_one_each("the number of rows", rows.shape[0], sources, terms)
    if weights is not None:
        require_array("weights", weights, ("W",), like=rows)
        _require_one_each("the number of weights", weights.shape[0], places, terms)
        weights = native.weighing("weights", weights, rows)
    arguments = rows, weights, sums, sources, places, count, bool(ordered), bool(check)
    return cast(Array, dispatch(pool_rows, *arguments))


def require_count(count: object) -> None:
    if not (isinstance(count, (int, np.integer)) and 0 <= count < 2**31):
        raise Error(f"count is {checks.shown(count)}, expected a whole number below 2^31")


def _indices(name: str, array: Any, rows: Any) -> Any:
    if array is None:
        return None
    require_array(name, array, ("terms",), like=rows)
    return native.as_indices(name, array)


def _require_one_each(name: str, size: int, indices: Any, terms: int) -> None:
    if indices is None and size != terms:
        raise Error(f"{name} is {size}, but without indices it must be that of the terms, {terms}")


@operator(f"{_TERMS}, SymInt count, bool ordered, bool check")
def pool_rows(rows: Any, *arguments: Any, dry: bool = False) -> Any:
    *terms, count, ordered, check = arguments
    out = empty(rows, (count, rows.shape[1]))
    if dry:
        return out
    faults = native.new(rows, (1,), "int32") if check and not is_capturing(rows) else None
    _native.pool(tuple(terms), ordered, rows, out, native.optional("faults", faults))
    if faults is not None and (found := faults.item()):
        weights = None if terms[0] is None else len(terms[0])
        raise Error(native.fault_text(found, len(rows), weights, count))
    return out


@operator(f"Tensor gradient, {_TERMS}")
def pool_dots(gradient: Any, rows: Any, *terms: Any, dry: bool = False) -> Any:
    out = native.new(rows, (terms[2] if terms[1] is None else terms[1]).shape, "float32")
    if not dry:
        _native.pool_dots(terms, rows, gradient, out)
    return out
