"""Each operator in plain PyTorch, of which ONNX makes standard operators that TensorRT takes.

A function has its operator's name and arguments. Geometry and sums are float32.
Sums by index use no scatter that adds: TensorRT has one only from version 10, as a plugin,
and TensorRT for RTX has none.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fastbev.errors import Error
from fastbev.geometry.checks import Integers
from fastbev.ops import registry
from fastbev.ops.lenses import CameraBatch, applied, inverse
from fastbev.ops.native import grid_shape
from fastbev.ops.twins.sampling import Taps
from fastbev.ops.twins.splatting import ON_EDGE_METRES

_EXACT = 2**24  # float32 counts this far, and older TensorRT has no CumSum of integers
_RADIX = 16
_FILTERS = "nonzero", "nonzero_numpy", "argwhere", "masked_select", "_unique2", "unique_dim"

_PLAN_HEADER = 64
_OFF_THE_MAP = 4.0  # as a position, on a map of any size


def constant(values: Any, like: Tensor) -> Tensor:
    narrow = np.ascontiguousarray(values, np.float32 if values.dtype.kind == "f" else np.int32)
    return torch.from_numpy(narrow).to(like.device)


def within(index: Tensor, count: Any) -> Tensor:
    """With `count` in place of whatever is out of range."""
    return torch.where((index >= 0) & (index < count), index.long(), count)


def fixed_sums(
    rows: Tensor,
    count: int,
    sum_of: Integers,
    row_of: Integers,
    weight: Any,
    weights: Tensor | None = None,
) -> Tensor:
    """(B, R, C) rows to (B, count, C). A term's `weight` is a number, or its place in `weights`.

    Each sum gathers its own terms. Their number runs from none to thousands, so sums are put in
    buckets whose lists are padded to a power of two.
    """
    order, counts = np.argsort(sum_of, kind="stable"), np.bincount(sum_of, minlength=count)
    starts = counts.cumsum() - counts
    lengths = np.where(counts > 0, 2 ** np.ceil(np.log2(counts.clip(1))), 0).astype(int)
    sums, places = [torch.zeros_like(rows[:, :1])], np.zeros(count, int)
    rows = torch.cat([sums[0], rows], dim=1)  # padding reads the row of zeros
    for length in np.unique(lengths[lengths > 0]).tolist():
        chosen, steps = np.flatnonzero(lengths == length), np.arange(length)
        last = counts[chosen, None] - 1
        terms = order[starts[chosen, None] + np.minimum(steps, last)]
        index = constant(np.where(steps <= last, row_of[terms] + 1, 0).ravel(), rows)
        factors = constant(weight[terms].ravel(), rows)
        factors = factors if weights is None else weights.index_select(1, factors)
        products = rows.index_select(1, index) * factors[..., None]
        sums.append(products.reshape(rows.shape[0], len(chosen), length, -1).sum(2))
        places[chosen] = places.max() + 1 + np.arange(len(chosen))
    return torch.cat(sums, dim=1).index_select(1, constant(places, rows))


def sums_at(terms: Tensor, sum_of: Tensor, count: int, ordered: bool = False) -> Tensor:
    """(B, T, C) terms, added up at (B or 1, T) into (B, count, C).

    They are sorted, and each sum is read where its run ends. That needs a known number of terms.
    """
    sum_of, length = within(sum_of, count), terms.shape[1]
    if _varies(length) or not 0 < int(length) < _EXACT or count >= _EXACT:
        sums = terms.new_zeros(terms.shape[0], count + 1, terms.shape[2])
        return sums.scatter_add(1, sum_of[..., None].expand_as(terms), terms)[:, :count]
    length = int(length)  # a traced size is a tensor on the CPU, wherever the terms are
    size, batch = 1 << length.bit_length(), sum_of.shape[0]
    keys = torch.cat([sum_of.float(), terms.new_full((batch, size - length), count)], dim=1)
    order = places = torch.arange(size, device=terms.device).float().expand(batch, size)
    for digit in range(0 if ordered else (count.bit_length() + 3) // 4):
        to = _ranks((keys / _RADIX**digit).floor(), size)
        keys, order = keys.scatter(1, to, keys), places.scatter(1, to, order)
    running = _running_sums(_rows(terms, order.long().clamp(max=length - 1)), keys[..., None], size)
    last = keys != torch.cat([keys[:, 1:], keys[:, :1] * 0 - 1], dim=1)
    ends = keys.new_full((batch, max(count + 1, size)), -1)  # TensorRT wants it no shorter
    ends = ends.scatter(1, torch.where(last, keys, float(count)).long(), places)[:, :count]
    return torch.where(ends[..., None] >= 0, _rows(running, ends.clamp(min=0).long()), 0.0)


def _varies(length: Any) -> bool:
    """torch.jit.trace does not say, but its graph shows whether values have chosen any rows."""
    if not isinstance(length, Tensor):
        return not isinstance(length, int)
    find = torch._C._get_tracing_state().graph().findAllNodes  # type: ignore[attr-defined]
    indices = [i.type() for node in find("aten::index") for i in node.inputsAt(1).node().inputs()]
    return (
        any(find(f"aten::{name}") for name in _FILTERS)
        or any(node.inputsSize() == 1 for node in find("aten::where"))
        or any(i.kind() == "TensorType" and i.scalarType() not in ("Long", "Int") for i in indices)
    )


def _rows(rows: Tensor, index: Tensor) -> Tensor:
    """(B, R, C) at (B or 1, I)."""
    index = index + torch.arange(rows.shape[0], device=rows.device)[:, None] * rows.shape[1]
    return rows.flatten(0, 1).index_select(0, index.flatten()).reshape(*index.shape, -1)


def _ranks(keys: Tensor, size: int) -> Tensor:
    """Where each of (B, size) goes in a stable sort by its last digit."""
    digits = torch.arange(_RADIX, device=keys.device).float()[:, None]
    chosen = ((keys - (keys / _RADIX).floor() * _RADIX)[:, None] == digits).float()
    # In two short sums, since TensorRT before 10.8 makes a loop of each.
    across = chosen.reshape(keys.shape[0], 4 << size.bit_length() // 2, -1).cumsum(2)
    totals = across[..., -1:]
    counted = (across + (totals.cumsum(1) - totals)).reshape(-1, _RADIX, size)
    return ((counted * chosen).sum(1) - 1).long()


def _running_sums(terms: Tensor, keys: Tensor, size: int) -> Tensor:
    """Along axis 1, within each run of equal keys, by halving a `size` that is a power of two."""
    if size == 1:
        return terms
    even, odd, of_even, of_odd = terms[:, ::2], terms[:, 1::2], keys[:, ::2], keys[:, 1::2]
    odd = _running_sums(odd + torch.where(of_even == of_odd, even, 0.0), of_odd, size // 2)
    if size > 2:
        carried = torch.where(of_even[:, 1:] == of_odd[:, :-1], odd[:, :-1], 0.0)
        even = torch.cat([even[:, :1], even[:, 1:] + carried], dim=1)
    return torch.stack([even, odd], dim=2).flatten(1, 2)


def project(features: Tensor, plan: str) -> Tensor:
    handle = registry.find(plan)
    _require_maps("features", features, handle.cameras, *handle.feature_shape)
    return project_taps(features, _taps(handle), handle.grid_shape)


def project_taps(features: Tensor, taps: Taps, grid: Sequence[int]) -> Tensor:
    sums = fixed_sums(_pixel_rows(features), math.prod(grid), *taps)
    return _like(_bev(sums, grid), features)


def project_backward(gradient: Tensor, plan: str, channels_last: bool) -> Tensor:
    handle = registry.find(plan)
    (cell, pixel, weight), maps = _taps(handle), (handle.cameras, *handle.feature_shape)
    layers = gradient.reshape(gradient.shape[0], handle.grid_shape[0], -1, *gradient.shape[2:])
    _require_maps("bev_gradient", layers, *handle.grid_shape)
    sums = fixed_sums(_pixel_rows(layers), math.prod(maps), pixel, cell, weight)
    return _like(sums, gradient).reshape(gradient.shape[0], *maps, -1).permute(0, 1, 4, 2, 3)


def splat_points(
    features: Tensor, depth: Tensor, cells: Tensor | None, plan: str, grid: Sequence[int]
) -> Tensor:
    rows, count = _pixel_rows(features), math.prod(grid)
    weights = depth.permute(0, 1, 3, 4, 2).float()
    shape = registry.cells(plan).shape if cells is None else cells.shape[1:]
    cameras, depths, h, w = map(int, shape)
    _require_maps("features", features, cameras, h, w)
    _require_maps("depth", depth.transpose(1, 2), depths, h, w)
    if cells is None:
        fixed = np.moveaxis(registry.cells(plan), 1, -1)
        points = np.flatnonzero(fixed >= 0)
        terms = fixed.ravel()[points], points // depths, points
        sums = fixed_sums(rows, count, *terms, weights.flatten(1))
    else:
        products = (weights.flatten(1, 3)[..., None] * rows[:, :, None]).flatten(1, 2)
        sums = sums_at(products, cells.permute(0, 1, 3, 4, 2).flatten(1), count)
    return _like(_bev(sums, grid), features)


def pool_rows(rows: Tensor, *arguments: Any) -> Tensor:
    weights, sum_of, row_of, weight_of, count, ordered, _ = arguments
    terms = _taken(rows.float(), row_of)
    if weights is not None:
        terms = terms * _taken(weights.float()[:, None], weight_of)
    if sum_of is not None:
        terms = sums_at(terms[None], sum_of[None], count, ordered)[0]
    return _like(terms, rows)


def resample_maps(maps: Tensor, xy: Tensor, rule: Sequence[int]) -> Tensor:
    sampled = _sampled(maps, xy, *map(bool, rule))
    if rule[1]:
        x, y = (xy[:, None].float().abs() < math.inf).unbind(-1)
        sampled = torch.where(x & y, sampled, 0.0)
    return _like(sampled, maps)


def deform_values(values: Tensor, *arguments: Any) -> Tensor:
    locations, weights, levels, anchors, seen = arguments
    (batch, cameras, _, heads, channels), points = values.shape, int(weights.shape[-1])
    planes = values.permute(0, 1, 3, 4, 2).flatten(0, 2)
    # Below, the axes are (B, N, M, Q, P).
    locations, weights = (each.float().transpose(1, 2)[:, None] for each in (locations, weights))
    if anchors is not None:
        anchor_of = np.arange(points) % int(anchors.shape[3])
        anchors = anchors.float().index_select(3, constant(anchor_of, values))[:, :, None]
    start, parts = 0, []
    for level, (h, w) in enumerate(zip(levels[::2], levels[1::2], strict=True)):
        at = locations.select(4, level)
        if anchors is not None:
            at = anchors + at / constant(np.array([w, h], float), values)
        maps = planes[..., start : start + h * w].reshape(-1, channels, h, w)
        sampled = _sampled(maps, (2 * at - 1).flatten(0, 2))
        sampled = sampled.reshape(batch, cameras, heads, channels, -1, points)
        parts.append((sampled * weights.select(4, level)[:, :, :, None]).sum(-1))
        start += h * w
    total = sum(parts[1:], parts[0]).flatten(2, 3)
    if seen is not None:
        total = _mean(total, seen.float()[:, :, None] > 0)[:, None]
    return _like(total[:, 0].transpose(1, 2), values)


def warp_bev(bev: Tensor, motion: Tensor, grid: Sequence[float], sampling: int) -> Tensor:
    x, y, inside = _before(motion, grid)
    moved = _read(bev, x, y, grid_shape(grid)[1:], bool(sampling))
    return _like(torch.where(inside[:, None], moved, 0.0), bev)


def warp_seen(motion: Tensor, grid: Sequence[float]) -> Tensor:
    return _before(motion, grid)[2][:, None].to(torch.int32)


def live_project(features: Tensor, *plan: Any) -> Tensor:
    cameras, grid, sampling, overlap = CameraBatch(*plan[:6]), *plan[6:]
    (batch, count, channels, h, w), (heights, rows, columns) = features.shape, grid_shape(grid)
    u, v, seen = _sight(cameras, grid)
    if overlap:
        votes, others = seen.float(), seen.float().cumsum(1)
        seen = seen & (others == (1 if overlap == 1 else votes.sum(1, keepdim=True)))
    x, y = (u + 0.5) * (int(w) / cameras.width) - 0.5, (v + 0.5) * (int(h) / cameras.height) - 0.5
    x, y = (each.expand(batch, -1, -1, -1).flatten(0, 1) for each in (x, y))
    sampled = _read(features.flatten(0, 1), x, y, (int(h), int(w)), bool(sampling))
    layers = _mean(sampled.reshape(batch, count, channels, heights, -1), seen[:, :, None])
    return _like(layers.transpose(1, 2).reshape(batch, -1, rows, columns), features)


def live_seen(*plan: Any) -> Tensor:
    seen = _sight(CameraBatch(*plan[:6]), plan[6])[2].float().sum(1) > 0
    return seen.to(torch.int32).reshape(-1, *grid_shape(plan[6]))


def live_cells(*arguments: Any) -> Tensor:
    cameras, grid, (low, high, *depths), shape = CameraBatch(*arguments[:6]), *arguments[6:]
    origins, steps, shown = cameras.exact_rays(shape)
    along = constant(np.array(depths), origins)[:, None, None, None]
    x, y, z = (origins[:, :, None] + along * steps[:, :, None] + ON_EDGE_METRES).unbind(-1)
    _, rows, columns = grid_shape(grid)
    column, row = (x - grid[0]) / grid[2], (y - grid[1]) / grid[2]
    kept = shown[:, :, None] & (column >= 0) & (column < columns) & (row >= 0) & (row < rows)
    kept = kept & (z >= low) & (z < high) & cameras.in_the_open(x, y)
    kept = kept & cameras.in_the_open(x - 2 * ON_EDGE_METRES, y - 2 * ON_EDGE_METRES)
    cells = row.to(torch.int32) * columns + column.to(torch.int32)
    for below, above in pairwise(grid[5:]):
        cells = cells + (2 * z >= below + above).to(torch.int32) * (rows * columns)
    return torch.where(kept, cells, torch.full_like(cells, -1))


def splat_depth(depth: Tensor, *calibration: Any) -> Tensor:
    return depth


STANDARD: dict[str, Callable[..., Tensor]] = {
    each.name: globals()[each.name] for each in registry.OPERATORS if each.name in globals()
}


def _require_maps(name: str, maps: Tensor, *expected: int) -> None:
    """Constant indices would read maps of another shape without complaint."""
    if (found := tuple(int(maps.shape[at]) for at in (1, 3, 4))) != expected:
        raise Error(f"{name} has layers, rows and columns of {found}, but its plan {expected}")


def _like(result: Tensor, data: Tensor) -> Tensor:
    return (result if data.is_floating_point() else result.round()).to(data.dtype)


def _taps(plan: Any) -> Taps:
    """From the table in a plan's file, which native/src/geometry/format.cpp lays out."""
    data, (h, w), count = plan.to_bytes(), plan.feature_shape, math.prod(plan.grid_shape)
    starts = np.frombuffer(data, "u4", count + 1, _PLAN_HEADER)
    samples = np.frombuffer(data, "u4, f4, f4, f4", offset=_PLAN_HEADER + starts.nbytes)
    line, column = np.divmod(samples["f0"].astype(int), 1 << (w - 1).bit_length())
    camera, row = np.divmod(line, 1 << (h - 1).bit_length())
    right, down = (np.stack([1 - samples[key], samples[key]]) for key in ("f1", "f2"))
    weight = down[:, None] * right * samples["f3"]
    below, right, sample = np.nonzero(weight)
    pixel = ((camera * h + row) * w + column)[sample] + below * w + right
    return Taps(np.arange(count).repeat(np.diff(starts))[sample], pixel, weight[weight != 0])


def _pixel_rows(maps: Tensor) -> Tensor:
    """(B, N, C, h, w) as (B, N * h * w, C)."""
    return maps.float().permute(0, 1, 3, 4, 2).flatten(1, 3)


def _bev(sums: Tensor, grid: Sequence[int]) -> Tensor:
    """(B, Z * Y * X, C) as (B, Z * C, Y, X)."""
    return sums.reshape(sums.shape[0], *grid, -1).permute(0, 1, 4, 2, 3).flatten(1, 2)


def _taken(rows: Tensor, index: Tensor | None) -> Tensor:
    if index is None:
        return rows
    padded = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    return padded.index_select(0, within(index, rows.shape[0]))


def _sampled(
    maps: Tensor, xy: Tensor, nearest: bool = False, border: bool = False, corners: bool = False
) -> Tensor:
    """Runtimes differ in what they make of positions that are huge or not finite."""
    xy = xy.float()
    xy = torch.where(xy.abs() < math.inf, xy, _OFF_THE_MAP).clamp(-_OFF_THE_MAP, _OFF_THE_MAP)
    rules = "nearest" if nearest else "bilinear", "border" if border else "zeros"
    return functional.grid_sample(maps.float(), xy, *rules, corners)


def _read(maps: Tensor, x: Tensor, y: Tensor, shape: Sequence[int], nearest: bool) -> Tensor:
    """(B, C, h, w) maps at pixels (B or 1, Y, X), with the edge repeated and ties rounded up."""
    x, y = ((each + 0.5).floor() if nearest else each for each in (x, y))
    xy = torch.stack([(2 * x + 1) / shape[1] - 1, (2 * y + 1) / shape[0] - 1], dim=-1)
    return _sampled(maps, xy.expand(maps.shape[0], -1, -1, -1), nearest, border=True)


def _mean(samples: Tensor, seen: Tensor) -> Tensor:
    """Over the cameras, on axis 1, that see each."""
    return torch.where(seen, samples, 0.0).sum(1) / seen.float().sum(1).clamp(min=1.0)


def _centres(grid: Sequence[float], heights: Sequence[float], like: Tensor) -> Tensor:
    """(Z, Y * X, 3), from one constant for each axis."""
    _, rows, columns = grid_shape(grid)
    x, y = (grid[at] + (np.arange(n) + 0.5) * grid[2] for at, n in enumerate((columns, rows)))
    axes = x, y[:, None], np.array(heights, float)[:, None, None]
    spread = [constant(each, like).expand(len(heights), rows, columns) for each in axes]
    return torch.stack(spread, dim=-1).flatten(1, 2)


def _before(motion: Tensor, grid: Sequence[float]) -> tuple[Tensor, Tensor, Tensor]:
    """(B, Y, X): each cell's column and row before the motion, and whether that is on the grid."""
    _, rows, columns = grid_shape(grid)
    then = applied(inverse(motion)[:, None], _centres(grid, [0], motion))
    x, y = ((then[..., at].reshape(-1, rows, columns) - grid[at]) / grid[2] for at in (0, 1))
    return x - 0.5, y - 0.5, (x >= 0) & (x < columns) & (y >= 0) & (y < rows)


def _sight(cameras: CameraBatch, grid: Sequence[float]) -> tuple[Tensor, Tensor, Tensor]:
    """(B, N, Z, Y * X): each cell's pixel, and whether the camera sees it there."""
    points = _centres(grid, grid[5:], cameras.matrices)
    pixels, valid = cameras.project(points)
    u, v = pixels.unbind(-1)
    return u, v, valid & cameras.shows(u, v) & cameras.in_the_open(points[..., 0], points[..., 1])
