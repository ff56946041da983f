"""Where the road is, learned from where the vehicle drove and gathered over the drive.

A drive is cut into stretches. Each gets its own classifier of patches, since light and surface
change, and adds what it saw to a raster of the ground. A frame's map is cut from the sum of the
rasters near it along the path.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from fastbev.data.folder_writer import MAP_GRID
from fastbev.data.frame import UNKNOWN, Segmentation
from fastbev.geometry import Grid
from fastbev.geometry.checks import Bools, Floats
from fastbev.label import terrain
from fastbev.label.patches import Patches, RoadFrame, patches_of
from fastbev.label.terrain import CELL, Area, Plane

__all__ = ["NO_POSES", "Keyframes", "Road", "RoadFrame"]

NO_POSES = "the road is learned from where the vehicle drove, and the recording has no poses"

# Lengths are in metres.
SPACING = 1.5  # between keyframes
LEAST_PATH = 10.0
REACH = 72.0  # of a camera: the corners of a map

_STRETCH_KEYFRAMES, _STRETCH_LENGTH = 48, 200.0  # the most
_HALF_WIDTH = 0.9  # of the path
_NEAR = 25.0  # within this, the plane that the vehicle stands on is the ground
_OFF_PATH = 8.0  # most of what is further than this from the path is not road
_HIDDEN = 15.0  # this far behind the road's edge, a ray is taken to have met something upright
_VEHICLES = ("car", "truck", "bus", "trailer")
_CLEARANCE = 0.5  # of road around a vehicle
_SAMPLES = 1000
_DECAY = 3e-3  # of the classifier's weights
_ROUNDS = 1
T0, SHARP, HI, LO, TW, POWER, BEHIND, VW, CAR, BLUR, THR, FILL, DEC = (
    0.35,
    10,
    0.6,
    0.25,
    15,
    3,
    0.1,
    1,
    1,
    1,
    0.5,
    3,
    5,
)


class Keyframes:
    """Tells which of a drive's frames, given in order, the road is learned from."""

    def __init__(self) -> None:
        self._place: Floats | None = None

    def takes(self, world_from_ego: Floats) -> bool:
        place = world_from_ego[:3, 3]
        if self._place is not None and np.linalg.norm(place - self._place) < SPACING:
            return False
        self._place = place.copy()
        return True


class _Raster(NamedTuple):
    area: Area
    # (Y, X, 3) weights of the evidence: for road, in all, and from a clear line of sight
    sums: Plane


class Road:
    """The maps of one drive, from its `world_from_ego` (N, 4, 4).

    `load(index)` is called for keyframes alone, and once each if maps are asked for in order.
    """

    def __init__(
        self, poses: ArrayLike, load: Callable[[int], RoadFrame], grid: Grid = MAP_GRID
    ) -> None:
        given, keyframes = np.asarray(poses, np.float64), Keyframes()
        self._keys = np.flatnonzero([keyframes.takes(pose) for pose in given])
        self._poses, self._load, self._grid = terrain.levelled(given), load, grid
        steps = np.linalg.norm(np.diff(self._poses[self._keys, :2, 3], axis=0), axis=1)
        self._driven = np.concatenate([[0], np.cumsum(steps)])
        self._starts = _stretches(self._driven)
        self._raster = lru_cache(8)(self._raster_of)
        self._mosaic = lru_cache(1)(self._mosaic_of)
        self.why_none: str | None = None
        if self._driven[-1] < LEAST_PATH:
            self.why_none = (
                "the road is learned from where the vehicle drove, and it moved "
                f"{self._driven[-1]:.0f} m of the {LEAST_PATH:.0f} m that this needs"
            )

    def map(self, index: int) -> Segmentation:
        """(Y, X) on the grid in that frame's ego frame: 1 for road, 0 for none, or UNKNOWN."""
        _, rows, columns = self._grid.shape
        if self.why_none:
            return np.full((rows, columns), UNKNOWN, np.uint8)
        key = np.searchsorted(self._keys, index, "right") - 1
        area, planes = self._mosaic(int(np.searchsorted(self._starts, key, "right")) - 1)
        pose, cell = self._poses[index], self._grid.cell
        first = np.array([self._grid.x[0], self._grid.y[0]]) + cell / 2
        origin = area.cells(pose[:2, :2] @ first + pose[:2, 3])
        cells = np.column_stack([pose[:2, :2] * cell / CELL, origin])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        road, known = (cv2.warpAffine(each, cells, (columns, rows), flags=flags) for each in planes)
        return np.where(known > 0.5, road > THR, np.uint8(UNKNOWN))

    def _around(self, stretch: int, distance: float) -> slice:
        """The keyframes of a stretch, and those within a distance of it along the path."""
        first, last = self._driven[self._starts[stretch : stretch + 2] - (0, 1)]
        start = np.searchsorted(self._driven, first - distance)
        return slice(int(start), int(np.searchsorted(self._driven, last + distance, "right")))

    def _mosaic_of(self, stretch: int) -> tuple[Area, tuple[Plane, Plane]]:
        """The chance of road and whether it is known, around a stretch."""
        corner = math.hypot(max(map(abs, self._grid.x)), max(map(abs, self._grid.y)))
        own = self._keys[self._starts[stretch] : self._starts[stretch + 1]]
        area = Area.around(self._poses[own, :2, 3], corner + SPACING)
        near = self._around(stretch, corner + _NEAR)
        first, last = np.searchsorted(self._starts, (near.start, near.stop - 1), "right") - 1
        sums = np.zeros((*area.shape, 3), np.float32)
        for other in map(self._raster, range(first, last + 1)):
            both = area & other.area
            sums[both.within(area)] += other.sums[both.within(other.area)]
        return area, _decided(sums)

    def _raster_of(self, stretch: int) -> _Raster:
        own = self._keys[self._starts[stretch] : self._starts[stretch + 1]]
        path = self._poses[self._keys[self._around(stretch, REACH)]]
        area = Area.around(self._poses[own, :2, 3], REACH)
        heights, off_path = terrain.heights(path, area), terrain.distances(path, area)
        sums = np.zeros((*area.shape, 3), np.float32)
        sums[off_path <= _HALF_WIDTH] = 10 * _weight(np.float32(0))
        views = []
        for index in own.tolist():
            frame = self._load(index)
            views += patches_of(frame, self._poses[index])
            _add_vehicles(sums, area, frame, self._poses[index])
        if (weights := _learned(views, area, heights, off_path, sums)) is not None:
            sums += _gathered(views, weights, area, heights, REACH)
        return _Raster(area, sums)


def _stretches(driven: Floats) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
    """The first keyframe of each stretch, and then the count. None spans a jump in the poses."""
    starts = []
    for run in np.split(np.arange(len(driven)), np.flatnonzero(np.diff(driven) > terrain.JUMP) + 1):
        steps = np.maximum(np.diff(driven[run]) / _STRETCH_LENGTH, 1 / _STRETCH_KEYFRAMES)
        progress = np.concatenate([[0], np.cumsum(steps)])
        even = np.linspace(0, progress[-1], max(math.ceil(progress[-1]), 1), endpoint=False)
        starts += run[np.searchsorted(progress, even)].tolist()
    return np.unique([*starts, len(driven)])


def _weight(ranges: Plane | np.float32) -> Plane:
    """Of a sighting: the ground that a patch covers grows with the cube of its range."""
    squares = ranges * ranges / 100 + 0.25
    return np.asarray(squares ** (-POWER / 2))


def _add_vehicles(sums: Plane, area: Area, frame: RoadFrame, pose: Floats) -> None:
    """A vehicle hides the ground that it stands on, and that is nearly always road."""
    if (labels := frame.labels) is None:
        return
    scores = np.ones(len(labels)) if labels.scores is None else labels.scores
    for box, kind, score in zip(labels.boxes.tolist(), labels.classes, scores, strict=True):
        x, y, _, length, width, _, yaw = box[:7]
        if frame.classes[kind] not in _VEHICLES or math.hypot(x, y) > REACH:
            continue
        size = length + 2 * _CLEARANCE, width + 2 * _CLEARANCE
        corners = cv2.boxPoints(((x, y), size, math.degrees(yaw))) @ pose[:2, :2].T + pose[:2, 3]
        part = Area.around(corners, 0) & area
        if min(part.shape):
            under = np.zeros(part.shape, np.float32)
            weight = CAR * float(score * _weight(np.float32(math.hypot(x, y))))
            cv2.fillConvexPoly(under, (part.cells(corners) * 8).astype(np.int32), [weight], shift=3)
            sums[part.within(area)] += under[..., None]


def _learned(
    views: Sequence[Patches], area: Area, heights: Plane, off_path: Plane, given: Plane
) -> Plane | None:
    """A linear classifier of road, or None where the cameras never showed the path."""
    rng = np.random.default_rng(0)

    def some(masks: Sequence[Bools], count: int = _SAMPLES) -> Plane:
        indices = [np.flatnonzero(mask) for mask in masks]
        share = count / max(sum(map(len, indices)), 1)
        chosen = (each[rng.random(len(each)) < share] for each in indices)
        return np.concatenate([v.features(each) for v, each in zip(views, chosen, strict=True)])

    if not views:
        return None
    pairs = [(v, v.under(off_path, area, np.inf)) for v in views]
    driven = some([v.open & (v.range < _NEAR) & (off <= _HALF_WIDTH) for v, off in pairs])
    above = some([v.shown & (v.rise > 0.01) for v in views])
    away = some([v.open & (v.range < REACH) & (off > _OFF_PATH) for v, off in pairs])
    if min(len(driven), len(above) + len(away)) < 10:
        return None
    weights = _logistic(driven, np.concatenate([above, away]))
    high, low = (np.median(x @ weights[:-1]) for x in (driven, above if len(above) else away))
    if high <= low:
        return None
    weights[-1] = -(low + T0 * (high - low))
    weights *= SHARP / (high - low)
    for _ in range(_ROUNDS):
        sums = given + _gathered(views, weights, area, heights, _NEAR)
        chance = np.where(sums[..., 1] > 0.05, sums[..., 0] / (sums[..., 1] + 1e-9), np.nan)
        pairs = [(v, v.under(chance, area, np.nan)) for v in views]
        road = some([v.open & (v.range < TW) & (p > HI) for v, p in pairs], 2 * _SAMPLES)
        rest = some([v.open & (v.range < _NEAR) & (p < LO) for v, p in pairs], 2 * _SAMPLES)
        weights = _logistic(
            np.concatenate([driven, road]), np.concatenate([above, away[:10], rest])
        )
    return weights


def _logistic(positives: Plane, negatives: Plane) -> Plane:
    """Weights and bias of a logistic regression with balanced classes, by Newton's method."""
    features = np.pad(np.concatenate([positives, negatives]), ((0, 0), (0, 1)), constant_values=1)
    wanted = np.arange(len(features)) < len(positives)
    shares = np.where(wanted, 0.5 / len(positives), 0.5 / len(negatives)).astype(np.float32)
    weights = np.zeros(features.shape[1], np.float32)
    for _ in range(4):
        chances = expit(features @ weights)
        scaled = features * np.sqrt(shares * chances * (1 - chances))[:, None]
        hessian = scaled.T @ scaled + _DECAY * np.eye(len(weights))
        gradient = features.T @ (shares * (chances - wanted)) + _DECAY * weights
        weights -= np.linalg.solve(hessian, gradient).astype(np.float32)
    return weights


def _gathered(
    views: Sequence[Patches], weights: Plane, area: Area, heights: Plane, reach: float
) -> Plane:
    """A raster's sums. A patch of road is on the ground, but any other may hide the ground."""
    sums = np.zeros((*area.shape, 3), np.float32)
    for view in views:
        chance = expit(view.logits(weights))
        depth = -np.diff(view.range, axis=0, append=view.range[-1:])
        crossed = depth * view.shown * np.where(view.open, np.maximum(1 - 2 * chance, 0), 1)
        crossed = np.cumsum(crossed[::-1], axis=0)[::-1]
        weight = view.open * np.maximum(
            np.maximum(np.exp(-crossed.clip(0, 99) / DEC), BEHIND), VW * chance
        )
        clear = view.open & ((crossed < _HIDDEN) | (chance > 0.5))
        image = np.dstack([weight * chance, weight, clear]).astype(np.float32)
        part, sampled, ranges = view.on_ground(image, area, heights, reach)
        sums[part.within(area)] += sampled * _weight(ranges)[..., None]
    return sums


def _decided(sums: Plane) -> tuple[Plane, Plane]:
    """The chance of road, and 1 where it is known. Small gaps take after what is around them."""
    seen = (sums[..., 1] > _weight(np.float32(REACH)) / 10).astype(np.float32)
    chance = seen * sums[..., 0] / (sums[..., 1] + 1e-12)
    if BLUR:
        a, b = (cv2.GaussianBlur(each, (0, 0), BLUR) for each in (chance, seen))
        chance = seen * a / (b + 1e-9)
    around, share = (cv2.GaussianBlur(each, (0, 0), FILL / CELL) for each in (chance, seen))
    chance = np.where(seen, chance, around / (share + 1e-9))
    clear = (sums[..., 2] > _weight(np.float32(REACH))) | (seen > 0) & (chance > THR)
    known = clear | (cv2.GaussianBlur(clear.astype(np.float32), (0, 0), FILL / CELL) > 0.5)
    return chance, known.astype(np.float32)
