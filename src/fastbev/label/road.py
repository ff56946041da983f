"""Where the road is, learned from where the vehicle drove and gathered over the drive.

A drive is cut into stretches. Each gets its own classifier of patches, since light and surface
change, and adds what it saw to a raster of the ground. A frame's map is cut from the sum of the
rasters near it along the path.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit

from fastbev.calibration.mounts import mount
from fastbev.data.folder_writer import MAP_GRID
from fastbev.data.frame import UNKNOWN, Labels, Segmentation
from fastbev.geometry import Camera, Rig
from fastbev.geometry.checks import MAX_CAMERAS, Bools, Floats, Integers
from fastbev.label import terrain
from fastbev.label.observations import Rows, View, horizon_row, views_of, whole_views
from fastbev.label.terrain import CELL, Area, GroundHeight, Plane

PATCHES_PER_RADIAN = 36.0

_UP, _DOWN = 0.15, 0.7  # how far the views reach from the horizon, as tangents
_LEAST_PATCH = 7  # pixels of the real image
_BOX_SCORE = 0.5

# Arrays by name, as `np.savez` takes and `np.load` gives them. A patch's features are
# `mean + codes @ basis`, and `codes_<camera's index>` is (views, rows, columns, components) int8.
Look = Mapping[str, NDArray[np.generic]]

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


@dataclass(frozen=True)
class RoadFrame:
    """What the road is learned from. `boxes` and `look` are as the networks gave them."""

    mounted: Rig  # with the vehicle's body masked
    rig: Rig  # where the cameras were when they fired
    look: Look
    boxes: Mapping[str, Rows] = field(default_factory=dict)
    labels: Labels | None = None
    classes: Sequence[str] = ()  # that the labels index


class _Layout(NamedTuple):
    view: View
    rays: Plane  # (rows, columns, 3)
    shown: Bools
    from_detector: Floats  # (V, 3, 3) homographies from the pixels of the detector's views


class GroundPatches:
    """One view of one keyframe. Every array is (rows, columns, ...)."""

    def __init__(
        self, layout: _Layout, pose: Floats, placed: Floats, boxes: Rows, *features: NDArray[Any]
    ) -> None:
        self._codes, self._mean, self._basis = features
        self._lens = layout.view.camera.lens
        ego_from_view = placed[:3, :3] @ layout.view.camera_from_view
        self._world_from_view = (pose[:3, :3] @ ego_from_view).astype(np.float32)
        self._centre = (pose @ placed)[:3, 3]
        self.shown = layout.shown
        self.open = layout.shown & ~_boxed(layout, boxes)  # shows no object either
        self.rise = layout.rays @ ego_from_view[2].astype(np.float32)  # the sine of its elevation
        # To the plane that the vehicle stands on, which is the ground nearby.
        self.range = np.float32(placed[2, 3]) / np.maximum(-self.rise, 1e-3)
        self._bearings = layout.rays @ self._world_from_view[:2].T

    def under(self, raster: Plane, area: Area, outside: float) -> Plane:
        """The raster where each patch meets the ground."""
        offsets = self.range[..., None] * self._bearings
        return area.sample(raster, offsets + self._centre[:2].astype(np.float32), outside)

    def features(self, indices: NDArray[np.intp]) -> Plane:
        """(K, channels) of the patches at those flat indices."""
        codes = self._codes.reshape(self.shown.size, -1)[indices]
        return np.asarray(self._mean + codes @ self._basis, np.float32)

    def logits(self, weights: Plane) -> Plane:
        """Of a linear classifier, whose last weight is its bias."""
        offset = self._mean @ weights[:-1] + weights[-1]
        return np.asarray(self._codes @ (self._basis @ weights[:-1]) + offset, np.float32)

    def on_ground(self, image: Plane, area: Area, heights: Plane) -> tuple[Area, Plane, Plane]:
        """The cells in reach, an image of the patches sampled at them, and their ranges."""
        rim = self._bearings[[0, -1]].reshape(-1, 2)
        rim = np.concatenate([REACH * rim / np.hypot(*rim.T)[:, None], [(0, 0)]])
        part = Area.around(self._centre[:2] + rim, 1) & area
        x, y = ((a - c).astype(np.float32) for a, c in zip(part.axes(), self._centre, strict=False))
        z = heights[part.within(area)] - np.float32(self._centre[2])
        right, down, ahead = (x * a + y * b + z * c for a, b, c in self._world_from_view.T)
        ranges = np.sqrt(x * x + y * y)
        scale, lens = 1 / np.maximum(ahead, 1e-3), self._lens
        u = np.where((ranges < REACH) & (ahead > 0), right * scale * lens.fx + lens.cx, -2)
        sampled = cv2.remap(image, u, down * scale * lens.fy + lens.cy, cv2.INTER_LINEAR)
        return part, np.asarray(sampled, np.float32), ranges


def patch_views(camera: Camera, shape: tuple[int, int] | None = None) -> list[View]:
    """The ground and a strip above the horizon, with a pixel to each of (rows, columns) patches."""
    views = []
    for view in whole_views(camera):
        whole, lens = view.camera, view.camera.lens
        horizon = horizon_row(whole, lens.cx)
        top = max(round(horizon - _UP * lens.fy), 0)
        height = min(round(horizon + _DOWN * lens.fy), whole.height) - top
        if height > 0:
            density = min(PATCHES_PER_RADIAN, max(camera.lens.pixels_per_radian) / _LEAST_PATCH)
            shape = shape or (
                math.ceil(height / lens.fy * density),
                math.ceil(whole.width / lens.fx * density),
            )
            patches = whole.crop(0, top, whole.width, height).resize(*shape[::-1])
            views.append(replace(view, camera=patches))
    return views


def patches_of(frame: RoadFrame, world_from_ego: Floats) -> list[GroundPatches]:
    """For each view of each camera that had an image."""
    result, look = [], frame.look
    for index, camera in enumerate(frame.mounted):
        if (codes := look.get(f"codes_{index}")) is None:
            continue
        layouts = _layouts(camera, codes.shape[1:3])
        placed = mount(frame.rig[camera.name])
        boxes = frame.boxes.get(camera.name, np.zeros((0, 7), np.float32))
        result += [
            GroundPatches(layout, world_from_ego, placed, boxes, own, look["mean"], look["basis"])
            for layout, own in zip(layouts, codes, strict=True)
        ]
    return result


@lru_cache(MAX_CAMERAS)
def _layouts(camera: Camera, shape: tuple[int, int]) -> list[_Layout]:
    to_rays = [v.camera_from_view @ np.linalg.inv(_intrinsics(v)) for v in views_of(camera)]
    layouts = []
    for view in patch_views(camera, shape):
        own = view.camera
        pixels = np.stack(np.meshgrid(np.arange(own.width), np.arange(own.height)), axis=-1)
        homographies = _intrinsics(view) @ view.camera_from_view.T @ np.array(to_rays)
        rays = own.lens.rays(pixels)[0].astype(np.float32)
        layouts.append(_Layout(view, rays, own.shows(pixels), homographies))
    return layouts


def _intrinsics(view: View) -> Floats:
    lens = view.camera.lens
    return np.array([[lens.fx, 0, lens.cx], [0, lens.fy, lens.cy], [0, 0, 1]])


def _boxed(layout: _Layout, boxes: Rows) -> Bools:
    boxes = boxes[boxes[:, 2] >= _BOX_SCORE]
    corners = np.ones((len(boxes), 3, 4))
    corners[:, :2] = boxes[:, [[3, 5, 5, 3], [4, 4, 6, 6]]]
    corners = layout.from_detector[boxes[:, 0].astype(np.int64)] @ corners
    corners = corners[(corners[:, 2] > 0.05).all(axis=1)]
    pixels = corners[:, :2] / corners[:, 2:]
    edges = np.ceil(np.concatenate([pixels.min(axis=2), pixels.max(axis=2)], axis=1))
    boxed = np.zeros_like(layout.shown)
    for left, top, right, bottom in edges.clip(0).astype(np.int64).tolist():
        boxed[top:bottom, left:right] = True
    return boxed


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


class Road:
    """The maps of one drive, from its `world_from_ego` (N, 4, 4).

    `load(index)` is called for keyframes alone, and once each if maps are asked for in order.
    `jumped` tells which poses do not follow from the one before.
    """

    def __init__(
        self, poses: ArrayLike, load: Callable[[int], RoadFrame], jumped: Bools | None = None
    ) -> None:
        given, keyframes = np.asarray(poses, np.float64), Keyframes()
        jumped = np.zeros(len(given), bool) if jumped is None else jumped
        self._keys = np.flatnonzero(jumped | [keyframes.takes(pose) for pose in given])
        self._poses, self._load = terrain.levelled(given), load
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
        """(Y, X) on MAP_GRID in that frame's ego frame: 1 for road, 0 for none, or UNKNOWN."""
        _, rows, columns = MAP_GRID.shape
        if self.why_none:
            return np.full((rows, columns), UNKNOWN, np.uint8)
        key = np.searchsorted(self._keys, index, "right") - 1
        area, planes = self._mosaic(int(np.searchsorted(self._starts, key, "right")) - 1)
        pose, cell = self._poses[index], MAP_GRID.cell
        first = np.array([MAP_GRID.x[0], MAP_GRID.y[0]]) + cell / 2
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
        corner = math.hypot(max(map(abs, MAP_GRID.x)), max(map(abs, MAP_GRID.y)))
        own = self._keys[self._starts[stretch] : self._starts[stretch + 1]]
        area = Area.around(self._poses[own, :2, 3], corner + SPACING)
        near = self._around(stretch, corner + _FAR)
        first, last = np.searchsorted(self._starts, (near.start, near.stop - 1), "right") - 1
        sums = np.zeros((*area.shape, 3), np.float32)
        for other, theirs in map(self._raster, range(first, last + 1)):
            both = area & other
            sums[both.within(area)] += theirs[both.within(other)]
        return area, _decided(sums)

    def _raster_of(self, stretch: int) -> tuple[Area, Plane]:
        """(Y, X, 3) weights of the evidence: for road, in all, and from a clear line of sight."""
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
            heights = terrain.heights(GroundHeight(path, *_feet(frames)), area)
            for view in views:
                part, sampled, ranges = view.on_ground(_evidence(view, weights), area, heights)
                sums[part.within(area)] += sampled * _weight(ranges)[..., None]
        return area, sums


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


def _learned(views: Sequence[GroundPatches], area: Area, off_path: Plane) -> Plane | None:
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


def _evidence(view: GroundPatches, weights: Plane) -> Plane:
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
