"""Depth-weighted pooling, and weighted sums of rows by index."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastbev.geometry import Grid, Rig
from fastbev.geometry.checks import Bools, Floats, Integers
from fastbev.ops.twins.live import LiveCamera

ANY_HEIGHT = (-math.inf, math.inf)
ON_EDGE_METRES = 5e-5  # a point this near an edge is on it, however the arithmetic rounds
TIE_METRES = 4e-5  # about five float32 steps at 100 m
TIE_PIXELS = 1e-3


def frustum_cells(
    rig: Rig,
    grid: Grid,
    feature_shape: Sequence[int],
    depths: ArrayLike,
    z_range: Sequence[float] = ANY_HEIGHT,
) -> Integers:
    """(N, D, h, w): `(z * Y + y) * X + x` for each depth along each pixel's ray, or -1."""
    points, shown = _frustum(rig, feature_shape, depths, (0, 0))
    return np.where(shown, _cells_of(points, rig, grid, z_range), -1)


def ambiguous_points(
    rig: Rig,
    grid: Grid,
    feature_shape: Sequence[int],
    depths: ArrayLike,
    z_range: Sequence[float] = ANY_HEIGHT,
) -> Bools:
    """(N, D, h, w): points so near an edge that rounding may settle their cell either way."""
    points, shown = _frustum(rig, feature_shape, depths, (0, 0))
    cells = _cells_of(points, rig, grid, z_range)
    result = np.zeros(cells.shape, bool)
    for nudge in itertools.product((-TIE_METRES, TIE_METRES), repeat=3):
        result |= shown & (_cells_of(points + nudge, rig, grid, z_range) != cells)
    for nudge in itertools.product((-TIE_PIXELS, TIE_PIXELS), repeat=2):
        result |= _frustum(rig, feature_shape, [1.0], nudge)[1] != shown
    return result


def splat(
    features: ArrayLike,
    depth: ArrayLike,
    rig: Rig,
    grid: Grid,
    depths: ArrayLike,
    z_range: Sequence[float] = ANY_HEIGHT,
) -> Floats:
    """Features (B, N, C, h, w), weighted by depth (B, N, D, h, w), to a BEV (B, Z * C, Y, X)."""
    cells = frustum_cells(rig, grid, np.shape(features)[3:], depths, z_range)
    return splat_cells(features, depth, cells[None], grid.shape)


def splat_cells(
    features: ArrayLike, depth: ArrayLike, cells: ArrayLike, grid_shape: Sequence[int]
) -> Floats:
    """`splat` to given cells (B or 1, N, D, h, w). One that is out of range is left out."""
    features, depth = np.asarray(features, np.float64), np.asarray(depth, np.float64)
    cells = np.broadcast_to(cells, depth.shape)
    (batch, _, channels), (heights, rows, columns) = features.shape[:3], grid_shape
    count = heights * rows * columns
    bev = np.zeros((batch, heights, channels, rows, columns))
    for b in range(batch):
        kept = (cells[b] >= 0) & (cells[b] < count)
        cell = cells[b][kept]
        for c in range(channels):
            terms = (depth[b] * features[b, :, c, None])[kept]
            bev[b, :, c] = np.bincount(cell, terms, count).reshape(grid_shape)
    return bev.reshape(batch, heights * channels, rows, columns)


def pool(
    rows: ArrayLike,
    count: int,
    sum_of: ArrayLike | None = None,
    row_of: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    weight_of: ArrayLike | None = None,
) -> Floats:
    """Term i adds `weights[weight_of[i]] * rows[row_of[i]]` to row `sum_of[i]` of (count, C)."""
    rows = np.asarray(rows, np.float64)
    own = np.arange(len(np.asarray(row_of if sum_of is None else sum_of)))
    weights = np.ones(len(own)) if weights is None else np.asarray(weights, np.float64)
    indices = np.array([own if each is None else each for each in (sum_of, row_of, weight_of)])
    limits = np.array([[count], [len(rows)], [len(weights)]])
    kept = ((indices >= 0) & (indices < limits)).all(axis=0)
    to, row, weight = indices[:, kept]
    sums = np.zeros((count, rows.shape[1]))
    np.add.at(sums, to, weights[weight, None] * rows[row])
    return sums


def _frustum(
    rig: Rig, feature_shape: Sequence[int], depths: ArrayLike, nudge: Sequence[float]
) -> tuple[Floats, Bools]:
    """Ego points (N, D, h, w, 3), and whether each pixel (N, 1, h, w) shows the world."""
    h, w = feature_shape
    centres = np.stack(np.meshgrid(np.arange(w), np.arange(h)), axis=-1) + 0.5
    points, shown = [], []
    for camera in map(LiveCamera.of, rig):
        pixels = centres * (camera.width, camera.height) / (w, h) - 0.5 + nudge
        along, valid = camera.unproject(pixels, np.asarray(depths, np.float64))
        points.append(along)
        shown.append(valid & camera.shows(pixels))
    return np.array(points), np.array(shown)[:, None]


def _cells_of(points: Floats, rig: Rig, grid: Grid, z_range: Sequence[float]) -> Integers:
    raised, heights = points + ON_EDGE_METRES, np.array(grid.heights)
    xy, z = raised[..., :2], raised[..., 2]
    row, column, inside = grid.cell_of(xy)
    layer = np.searchsorted((heights[:-1] + heights[1:]) / 2, z, side="right")
    kept = inside & (z_range[0] <= z) & (z < z_range[1])
    if rig.footprint is not None:
        kept &= ~rig.footprint.contains(xy) & ~rig.footprint.contains(xy - 2 * ON_EDGE_METRES)
    return np.where(kept, np.ravel_multi_index((layer, row, column), grid.shape), -1)
