"""A log's road layout as a raster of signed distances."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import grid_sample

from fastbev.geometry.checks import Floats
from fastbev.simulate.scene import Surface
from fastbev.simulate.streets import LINE
from fastbev.simulate.traffic_log import TrafficLog

_MARGIN = 100.0  # metres around the route
_FINEST_CELL, _MOST_CELLS = 0.1, 4000
_REACH = 1.5  # metres from a mark within which the distance to it is kept

Raster = NDArray[np.float32]


class Survey(NamedTuple):
    """The same ground for every drive. Cell (i, j) is centred at `corner + cell * (j, i)`."""

    distances: Tensor  # (1, 4, rows, columns), in a Surface's order
    corner: tuple[float, float]
    cell: float

    def of(self, drives: Tensor) -> "Survey":
        return self

    def known(self, x: Tensor, y: Tensor) -> Tensor:
        return (self._spots(x, y).abs() <= 1).all(-1)

    def surface(self, x: Tensor, y: Tensor) -> Surface:
        spots = self._spots(x, y).view(1, 1, -1, 2)
        values = grid_sample(self.distances, spots, padding_mode="border", align_corners=True)
        return Surface(*values.view(4, *x.shape).unbind())

    def _spots(self, x: Tensor, y: Tensor) -> Tensor:
        rows, columns = self.distances.shape[2:]
        u, v = (x - self.corner[0]) / (columns - 1), (y - self.corner[1]) / (rows - 1)
        return torch.stack([u, v], -1) * (2 / self.cell) - 1


def survey(log: TrafficLog) -> Survey:
    corner = log.ego[:, :2].min(0) - _MARGIN
    extent = log.ego[:, :2].max(0) + _MARGIN - corner
    cell = max(_FINEST_CELL, float(extent.max()) / _MOST_CELLS)
    columns, rows = np.ceil(extent / cell).astype(int) + 1
    layers = np.full((4, rows, columns), 1000, np.float32)
    for layer, polygons in zip(layers, (log.drivable, log.crossings), strict=False):
        layer[:] = cell * _to_polygons([(each - corner) / cell for each in polygons], layer)
    strokes = [
        (3 if "yellow" in kind else 2, LINE, ends)
        for kind, points in log.marks
        for ends in _dashes(points, "dashed" in kind, corner, extent)
    ]
    for layer_index, radius, ends in strokes:
        _stroke(layers[layer_index], (ends - corner) / cell, radius, cell)
    for polygon in log.crossings:
        _stripe(layers, (polygon - corner) / cell, cell)
    return Survey(torch.from_numpy(layers)[None], (float(corner[0]), float(corner[1])), cell)


def _to_polygons(polygons: Sequence[Floats], like: Raster) -> Raster:
    inside = np.zeros(like.shape, np.uint8)
    for polygon in polygons:  # one call would leave a hole where two overlap
        cv2.fillPoly(
            inside, [(polygon.clip(-1e6, 1e6) * 16).round().astype(np.int32)], (1,), shift=4
        )
    outward, inward = (cv2.distanceTransform(m, cv2.DIST_L2, 5) for m in (1 - inside, inside))
    signed = np.where(inside, 0.5 - inward, outward - 0.5).clip(-1e4, 1e4)
    return np.asarray(cv2.GaussianBlur(signed, (0, 0), 1.2), np.float32)


def _dashes(points: Floats, dashed: bool, corner: Floats, extent: Floats) -> Iterator[Floats]:
    """The ends (2, 2) of pieces at most 3 m long, of which a dashed line has every third."""
    travelled = 0.0
    for start, end in pairwise(points):
        length = float(np.hypot(*(end - start)))
        nearby = (np.maximum(start, end) > corner) & (np.minimum(start, end) < corner + extent)
        if nearby.all() and 0 < length < 10_000:
            first = int(travelled // 3)
            for piece in range(first, int((travelled + length) // 3) + 1):
                if piece % 3 == 0 or not dashed:
                    share = ((3 * np.array([piece, piece + 1]) - travelled) / length).clip(0, 1)
                    yield start + share[:, None] * (end - start)
        travelled += length


def _window(layer: Raster, points: Floats, cell: float) -> tuple[tuple[slice, slice], Floats]:
    """The cells around points, and their coordinates (rows, columns, 2)."""
    size = layer.shape[::-1]
    left, top = (points.min(0) - _REACH / cell).clip(0, size).astype(int)
    right, bottom = (points.max(0) + _REACH / cell).clip(0, size).astype(int)
    spots = np.stack(np.meshgrid(np.arange(left, right), np.arange(top, bottom)), -1)
    return (slice(top, bottom), slice(left, right)), spots.astype(np.float64)


def _stroke(layer: Raster, ends: Floats, radius: float, cell: float) -> None:
    window, spots = _window(layer, ends, cell)
    way, offset = ends[1] - ends[0], spots - ends[0]
    share = (offset @ way / max(way @ way, 1e-9)).clip(0, 1)
    distance = cell * np.linalg.norm(offset - share[..., None] * way, axis=-1) - radius
    layer[window] = np.minimum(layer[window], distance)


def _stripe(layers: Raster, polygon: Floats, cell: float) -> None:
    window, spots = _window(layers[2], polygon, cell)
    sides = np.roll(polygon, 1, 0) - polygon
    longest = sides[np.hypot(*sides.T).argmax()]
    along = cell * spots @ longest / max(float(np.hypot(*longest)), 1e-9)
    outline = _to_polygons([polygon - spots[0, 0]], layers[2][window]) if spots.size else 0.0
    stripes = np.maximum(np.abs(along - along.round()) - 0.25, cell * outline)
    layers[2][window] = np.minimum(layers[2][window], stripes)
