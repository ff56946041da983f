"""Maps read at given positions: by an array, by ego motion, and by deformable attention."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastbev.geometry import Grid
from fastbev.geometry.checks import Bools, Floats
from fastbev.ops.twins.sampling import AMBIGUOUS_PIXELS


def resample(
    maps: ArrayLike,
    positions: ArrayLike,
    sampling: str = "bilinear",
    outside: str = "zeros",
    corners: bool = False,
) -> Floats:
    """Maps (B, C, h, w) at positions (B, Y, X, 2) from -1 to 1, as (B, C, Y, X)."""
    maps, positions = np.asarray(maps, np.float64), np.asarray(positions, np.float64)
    size = np.array(maps.shape[:1:-1])
    across = np.where(np.isfinite(positions), (positions + 1) / 2, np.nan)
    xy = across * (size - 1) if corners else across * size - 0.5
    if outside == "border":
        xy = xy.clip(0, size - 1)
    return _read_batch(maps, np.rint(xy) if sampling == "nearest" else xy)


def warp(
    bev: ArrayLike, grid: Grid, now_from_before: ArrayLike, sampling: str = "bilinear"
) -> Floats:
    """An earlier BEV (B, C, Y, X) in the ego frame of now. The motion is 4x4 or (B, 4, 4)."""
    bev = np.asarray(bev, np.float64)
    xy = _in_cells(grid, _before(grid, now_from_before))
    xy = np.floor(xy + 0.5) if sampling == "nearest" else xy
    xy = xy.clip(0, np.array(bev.shape[:1:-1]) - 1)
    xy[newly_in_view(grid, now_from_before)] = np.nan
    return _read_batch(bev, np.broadcast_to(xy, (len(bev), *grid.shape[1:], 2)))


def newly_in_view(grid: Grid, now_from_before: ArrayLike) -> Bools:
    """(Y, X) or (B, Y, X): the cells whose centres were off the grid before."""
    return ~grid.cell_of(_before(grid, now_from_before))[2]


def ambiguous_warp(grid: Grid, now_from_before: ArrayLike, sampling: str = "bilinear") -> Bools:
    """(Y, X) or (B, Y, X): cells so near a tie or the border that rounding may settle them."""
    edges = _in_cells(grid, _before(grid, now_from_before)) + 0.5
    if sampling == "nearest":
        distance = np.abs(edges - np.rint(edges))
    else:
        distance = np.minimum(np.abs(edges), np.abs(edges - grid.shape[:0:-1]))
    return np.asarray((distance < AMBIGUOUS_PIXELS).any(axis=-1))


def deform(
    values: ArrayLike,
    level_shapes: Sequence[Sequence[int]],
    locations: ArrayLike,
    weights: ArrayLike,
) -> Floats:
    """Values (B, S, M, C) at locations (B, Q, M, L, P, 2), summed by weight into (B, Q, M * C)."""
    values, weights = np.asarray(values, np.float64), np.asarray(weights, np.float64)
    locations = np.asarray(locations, np.float64)
    (batch, _, heads, channels), queries = values.shape, weights.shape[1]
    starts = np.cumsum([0, *(h * w for h, w in level_shapes)])
    result = np.zeros((batch, queries, heads, channels))
    for b, m, level in np.ndindex(batch, heads, len(level_shapes)):
        h, w = level_shapes[level]
        image = values[b, starts[level] : starts[level + 1], m].reshape(h, w, channels)
        read = _read(image, locations[b, :, m, level] * (w, h) - 0.5)
        result[b, :, m] += np.einsum("qp,qpc->qc", weights[b, :, m, level], read)
    return result.reshape(batch, queries, heads * channels)


def deform_cameras(
    values: ArrayLike,
    level_shapes: Sequence[Sequence[int]],
    anchors: ArrayLike,
    seen: ArrayLike,
    offsets: ArrayLike,
    weights: ArrayLike,
) -> Floats:
    """The mean of `deform` on values (B, N, S, M, C) over the cameras that see each query."""
    values, anchors, seen = np.asarray(values), np.asarray(anchors), np.asarray(seen, bool)
    weights = np.asarray(weights)
    shifts = np.asarray(offsets, np.float64) / np.array(level_shapes)[:, None, ::-1]
    anchor_of = np.arange(weights.shape[-1]) % anchors.shape[3]
    total = np.zeros((*weights.shape[:2], values.shape[3] * values.shape[4]))
    for b, n in np.ndindex(*seen.shape[:2]):
        q = seen[b, n]
        locations = anchors[b, n, q][:, None, None, anchor_of] + shifts[b, q]
        one = deform(values[None, b, n], level_shapes, locations[None], weights[b, q][None])
        total[b, q] += one[0]
    return np.asarray(total / seen.sum(axis=1).clip(1)[..., None])


def _read(image: Floats, xy: Floats) -> Floats:
    """An image (h, w, C) at pixels (..., 2): bilinear, and 0 outside or where not finite."""
    h, w, channels = image.shape
    x, y = np.moveaxis(np.where(np.isfinite(xy), xy, -2).clip(-2, max(h, w) + 1), -1, 0)
    left, top = np.floor(x).astype(np.int64), np.floor(y).astype(np.int64)
    result = np.zeros((*x.shape, channels))
    for row, column in itertools.product((top, top + 1), (left, left + 1)):
        share = (1 - np.abs(y - row)) * (1 - np.abs(x - column))
        used = (share > 0) & (row >= 0) & (row < h) & (column >= 0) & (column < w)
        result[used] += share[used, None] * image[row[used], column[used]]
    return result


def _read_batch(maps: Floats, xy: Floats) -> Floats:
    result = np.zeros((*maps.shape[:2], *xy.shape[1:3]))
    for b in range(len(maps)):
        result[b] = _read(maps[b].transpose(1, 2, 0), xy[b]).transpose(2, 0, 1)
    return result


def _before(grid: Grid, now_from_before: ArrayLike) -> Floats:
    """(..., Y, X, 2): where each cell's centre, on the ground, lay in the earlier ego frame."""
    ground = grid.points()[0] * (1, 1, 0)
    back = np.linalg.inv(np.asarray(now_from_before, np.float64))
    turned = np.einsum("...ij,yxj->...yxi", back[..., :2, :3], ground)
    return np.asarray(turned + back[..., None, None, :2, 3])


def _in_cells(grid: Grid, xy: Floats) -> Floats:
    return np.asarray((xy - (grid.x[0], grid.y[0])) / grid.cell - 0.5)
