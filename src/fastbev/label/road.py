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
from fastbev.geometry.checks import Bools, Floats, Integers
from fastbev.label import terrain
from fastbev.label.ground import Ground
from fastbev.label.patches import Patches, RoadFrame, patches_of
from fastbev.label.terrain import CELL, Area, Plane

__all__ = ["Keyframes", "Road", "RoadFrame"]

# Lengths are in metres.
SPACING = 1.5  # between keyframes
LEAST_PATH = 10.0
REACH = 72.0  # of a camera: the corners of a map

_STRETCH_KEYFRAMES, _STRETCH_LENGTH = 48, 200.0  # the most
_APART = 1000.0  # what a jump counts as, so that nothing is gathered across it
_HALF_WIDTH = 0.9  # of the path
_OFF_PATH = 8.0  # most of what is further than this from the path is not road
_FAR = 25.0  # the path has few patches beyond this, so all are used
_SAMPLES = 1000
_DECAY = 3e-3  # of the classifier's weights
_EVEN_ODDS, _LOGITS = 0.3, 10.0  # on a scale from ground that is no road, 0, to the path, 1
_FADING = 5.0  # behind the road's edge, a ray grows likelier to have met something upright
_LEAST_TRUST = 0.1
_HIDDEN = 15.0  # and this far behind, it is taken to have
_GAP = 3.0
_VEHICLES = ("car", "truck", "bus", "trailer")
_SURE, _LIKELY = 0.7, 0.5  # the scores of labels that tell of the road, and of the ground's height
_CLEARANCE = 0.5  # of road around a vehicle
_MOST_FEET = 300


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
    `jumped` tells which poses do not follow from the one before.
    """

    def __init__(
        self,
        poses: ArrayLike,
        load: Callable[[int], RoadFrame],
        grid: Grid = MAP_GRID,
        jumped: Bools | None = None,
    ) -> None:
        given, keyframes = np.asarray(poses, np.float64), Keyframes()
        jumped = np.zeros(len(given), bool) if jumped is None else jumped
        self._keys = np.flatnonzero(jumped | [keyframes.takes(pose) for pose in given])
        self._poses, self._load, self._grid = terrain.levelled(given), load, grid
        steps = np.linalg.norm(np.diff(self._poses[self._keys, :2, 3], axis=0), axis=1)
        moved = steps[~jumped[self._keys[1:]]].sum()
        steps[jumped[self._keys[1:]]] = _APART
        self._driven = np.concatenate([[0], np.cumsum(steps)])
        self._starts = _stretches(self._driven)
        self._raster = lru_cache(8)(self._raster_of)
        self._mosaic = lru_cache(1)(self._mosaic_of)
        self.why_none: str | None = None
        if moved < LEAST_PATH:
            self.why_none = (
                "the road is learned from where the vehicle drove, and it moved "
                f"{moved:.0f} m of the {LEAST_PATH:.0f} m that this needs"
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
        return np.where(known > 0.5, road > 0.5, np.uint8(UNKNOWN))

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
        near = self._around(stretch, corner + _FAR)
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
        frames = [(self._load(index), self._poses[index]) for index in own.tolist()]
        off_path = terrain.distances(path, area)
        sums = np.zeros((*area.shape, 3), np.float32)
        sums[off_path <= _HALF_WIDTH] = len(own) * _weight(np.float32(0))
        for frame, pose in frames:
            _add_vehicles(sums, area, frame, pose)
        views = [view for frame, pose in frames for view in patches_of(frame, pose)]
        if views and (weights := _learned(views, area, off_path)) is not None:
            heights = terrain.heights(Ground(path, *_feet(frames)), area)
            for view in views:
                part, sampled, ranges = view.on_ground(
                    _evidence(view, weights), area, heights, REACH
                )
                sums[part.within(area)] += sampled * _weight(ranges)[..., None]
        return _Raster(area, sums)


def _stretches(driven: Floats) -> Integers:
    """The first keyframe of each stretch, and then the count. None spans a jump in the poses."""
    starts = []
    for run in np.split(np.arange(len(driven)), np.flatnonzero(np.diff(driven) > terrain.JUMP) + 1):
        steps = np.maximum(np.diff(driven[run]) / _STRETCH_LENGTH, 1 / _STRETCH_KEYFRAMES)
        progress = np.concatenate([[0], np.cumsum(steps)])
        even = np.linspace(0, progress[-1], max(math.ceil(progress[-1]), 1), endpoint=False)
        starts += run[np.searchsorted(progress, even)].tolist()
    return np.unique([*starts, len(driven)])


def _weight(ranges: Plane | np.float32) -> Plane:
    """Of a sighting. A patch's depth on the ground grows with the square of its range."""
    return np.asarray(100 / (ranges * ranges + 25))


def _feet(frames: Sequence[tuple[RoadFrame, Floats]]) -> tuple[Floats, Floats]:
    """Where each track touches the ground at its nearest, and the variance of that height."""
    rows = [np.zeros((0, 5))]
    for frame, pose in frames:
        if (labels := frame.labels) is None or labels.tracks is None or labels.scores is None:
            continue
        feet = labels.boxes[:, :3] - labels.boxes[:, 5:6] * (0, 0, 0.5)
        ranges = np.hypot(feet[:, 0], feet[:, 1])
        found = np.column_stack([ranges, labels.tracks, feet @ pose[:3, :3].T + pose[:3, 3]])
        rows.append(found[(labels.scores >= _LIKELY) & (ranges < REACH)])
    every = np.concatenate(rows)
    every = every[every[:, 0].argsort()]
    nearest = every[np.sort(np.unique(every[:, 1], return_index=True)[1])[:_MOST_FEET]]
    return nearest[:, 2:], (0.1 + 0.005 * nearest[:, 0]) ** 2


def _add_vehicles(sums: Plane, area: Area, frame: RoadFrame, pose: Floats) -> None:
    """A vehicle hides the ground that it stands on, and that is nearly always road."""
    if (labels := frame.labels) is None:
        return
    scores = np.ones(len(labels)) if labels.scores is None else labels.scores
    for box, kind, score in zip(labels.boxes.tolist(), labels.classes, scores, strict=True):
        x, y, _, length, width, _, yaw = box[:7]
        if score < _SURE or frame.classes[kind] not in _VEHICLES or math.hypot(x, y) > REACH:
            continue
        size = length + 2 * _CLEARANCE, width + 2 * _CLEARANCE
        corners = cv2.boxPoints(((x, y), size, math.degrees(yaw))) @ pose[:2, :2].T + pose[:2, 3]
        part = Area.around(corners, 0) & area
        if min(part.shape):
            under = np.zeros(part.shape, np.float32)
            weight = float(score * _weight(np.float32(math.hypot(x, y))))
            cv2.fillConvexPoly(under, (part.cells(corners) * 8).astype(np.int32), [weight], shift=3)
            sums[part.within(area)] += under[..., None]


def _learned(views: Sequence[Patches], area: Area, off_path: Plane) -> Plane | None:
    """A linear classifier of road, or None where the cameras never showed the path."""
    rng = np.random.default_rng(0)

    def some(masks: Sequence[Bools]) -> Plane:
        indices = [np.flatnonzero(mask) for mask in masks]
        share = _SAMPLES / max(sum(map(len, indices)), 1)
        chosen = (each[rng.random(len(each)) < share] for each in indices)
        return np.concatenate([v.features(each) for v, each in zip(views, chosen, strict=True)])

    offs = [view.under(off_path, area, np.inf) for view in views]
    grounds = [view.open & (view.range < REACH) for view in views]
    # Most of the path's patches are near, and most others far: the classifier must not learn that.
    thinned = [rng.random(view.range.shape) < (view.range / _FAR) ** 2 for view in views]
    triples = zip(grounds, offs, thinned, strict=True)
    driven = some([ground & (off <= _HALF_WIDTH) & kept for ground, off, kept in triples])
    away = some([ground & (off > _OFF_PATH) for ground, off in zip(grounds, offs, strict=True)])
    above = some([view.shown & (view.rise > 0.01) for view in views])
    if min(len(driven), len(above) + len(away)) < 10:
        return None
    weights = _logistic(driven, np.concatenate([above, away]))
    # Much of what is away from the path may be road, so the regression's own odds are too low.
    # The scale starts on the ground, because the sky differs from any ground more than kerbs do.
    high = np.median(driven @ weights[:-1])
    low = np.quantile((away if len(away) else above) @ weights[:-1], 0.25)
    if high <= low:
        return None
    weights[-1] = -(low + _EVEN_ODDS * (high - low))
    return np.asarray(weights * _LOGITS / (high - low), np.float32)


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


def _evidence(view: Patches, weights: Plane) -> Plane:
    """Each patch's part in a raster's sums. Road lies on the ground, but all else may hide it."""
    chance = expit(view.logits(weights))
    depth = -np.diff(view.range, axis=0, append=view.range[-1:])

    def behind(share: Plane | Bools) -> Plane:
        """Metres of ground up to each patch, counting that share of each, and all of an object."""
        crossed = depth * view.shown * np.where(view.open, share, np.float32(1))
        return np.cumsum(crossed[::-1], axis=0)[::-1]

    trust = np.exp(-behind(np.maximum(1 - 2 * chance, 0)).clip(max=REACH) / _FADING)
    weight = view.open * np.maximum(trust.clip(_LEAST_TRUST), chance)
    clear = view.open & (behind(chance < 0.5) < _HIDDEN)
    return np.dstack([weight * chance, weight, clear]).astype(np.float32)


def _decided(sums: Plane) -> tuple[Plane, Plane]:
    """The chance of road, and 1 where it is known. Small gaps take after what is around them."""

    def blurred(plane: Plane, metres: float) -> Plane:
        return np.asarray(cv2.GaussianBlur(plane, (0, 0), metres / CELL), np.float32)

    # Saturating the weights keeps the path, which outweighs all else, from spreading.
    road, weight = (sums[..., channel] / (sums[..., 1] + 1) for channel in (0, 1))
    road, weight = (blurred(each, CELL) + blurred(each, _GAP) / 1000 for each in (road, weight))
    chance = road / (weight + 1e-12)
    faint = _weight(np.float32(REACH))
    clear = sums[..., 2] > np.maximum(faint, sums[..., 1] / 2)
    clear |= (sums[..., 1] > faint * _LEAST_TRUST) & (chance > 0.5)
    known = clear | (blurred(clear.astype(np.float32), _GAP) > 0.5)
    return chance.astype(np.float32), known.astype(np.float32)
