"""How far apart two cameras put the same piece of ground."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from fastbev.calibration import correlation, overlaps
from fastbev.calibration.correlation import Consensus, Field, Patches, place_patches, settle
from fastbev.calibration.mounts import Motions, along_the_ground, as_fired, positions
from fastbev.calibration.overlaps import Overlap, Pyramid, Sampler, find_overlaps, pyramid
from fastbev.data.images import Image
from fastbev.errors import Error
from fastbev.geometry import Rig
from fastbev.geometry.checks import Bools, Floats

CELLS_PER_HEIGHT = 25  # of the search; the measurement has twice as many
HALF_PATCH, REACH, MOST_PATCHES = 7, 20, 100
FINE_HALF_PATCH, FINE_REACH = 12, 7
MIN_MATCHES = 5
FAR_OFF = 0.25  # camera heights. A wide search finds more by chance, so it needs twice the matches.
MIN_AGREEING = 0.25  # of the patches that have texture
MAX_OBSTACLES = 2
STEEP = 0.9  # the cosine of a slope that is no longer ground
CORNER = 0.2  # the least weight that fixes a patch both ways
UPRIGHT = 0.2  # the sine of the angle by which an upright edge may miss its camera

NO_IMAGE = "an image is missing"
NARROW = "the overlap is too small"
PLAIN = "the ground has too little texture"
UNLIKE = "the images have too little in common there: plain or hidden ground, or a large error"
REPEATS = "several offsets fit equally well, as on a repeated pattern"
STREAKS = "there are only streaks towards the cameras, as upright things and far ground give"
RAISED = "what both cameras see there stands above the ground"
REFLECTED = "what matches lies far below the ground: a reflection, a slope or a wrong position"
MOVING = "the cameras fired at different times, and the vehicle's motion is not known"


@dataclass(frozen=True, eq=False)
class Seam:
    """One pair's misalignment: the median length of `offsets` in metres, or None and a `reason`.

    The second camera puts at `points + offsets` what the first puts at `points`, both (n, 2).
    `weights` (n, 2, 2) say in which directions each offset was measured: a line fixes only one.
    With `lines_only`, an offset along the lines would not show, and `error` is a lower bound.
    `degrees` is the same offset as the cameras see it from `distance` metres away.
    `area` is in square metres, and `texture` is the share of it that is not plain.
    """

    cameras: tuple[str, str]
    area: float
    centre: tuple[float, float]
    texture: float = 0.0
    error: float | None = None
    degrees: float | None = None
    distance: float | None = None
    reason: str | None = None
    lines_only: bool = False
    points: Floats = field(default_factory=lambda: np.empty((0, 2)), repr=False)
    offsets: Floats = field(default_factory=lambda: np.empty((0, 2)), repr=False)
    weights: Floats = field(default_factory=lambda: np.empty((0, 2, 2)), repr=False)


def measure_seams(
    rig: Rig, images: Mapping[str, Image | None], motions: Motions | None = None
) -> list[Seam]:
    """A Seam for each pair that shares ground nearby, from RGB images of one moment.

    `motions` give `ego_now_from_ego_then` for each camera that fired at another time.
    """
    require_sizes(rig, images)
    levels = {name: pyramid(image) for name, image in images.items() if image is not None}
    overlaps = find_overlaps(as_fired(rig, along_the_ground(rig, motions)))
    return [Gauge(overlap).measure(*map(levels.get, overlap.names)) for overlap in overlaps]


def require_sizes(rig: Rig, images: Mapping[str, Image | None]) -> None:
    """An RGB image of its own size, or None, for each camera."""
    require_images(rig, images)
    for camera in rig:
        image = images[camera.name]
        if image is not None and image.shape[:2] != (camera.height, camera.width):
            raise Error(
                f"the image of camera {camera.name!r} is {image.shape[1]} x {len(image)} pixels, "
                f"but its calibration is for {camera.width} x {camera.height}"
            )


def require_images(rig: Rig, images: Mapping[str, Image | None]) -> None:
    """An RGB image of any size, or None, for each camera."""
    if not isinstance(images, Mapping):
        raise Error(f"images is a {type(images).__name__}, expected a mapping from camera names")
    if set(images) != set(rig.names):
        raise Error(f"there are images for {list(images)}, expected {list(rig.names)}")
    for name, image in images.items():
        is_rgb = isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.size > 0
        if image is not None and not (is_rgb and image.shape[2:] == (3,)):
            raise Error(f"the image of camera {name!r} is not a uint8 array of shape (H, W, 3)")


class Gauge:
    """Measures one overlap: a wide search on a coarse lattice, then a narrow one on a fine."""

    def __init__(self, overlap: Overlap) -> None:
        self.overlap, self._cameras = overlap, (overlap.first, overlap.second)
        self._viewpoints = positions(self._cameras)
        self._cell = overlap.height / CELLS_PER_HEIGHT
        self._xy = overlap.lattice(self._cell, REACH)
        self._first = Sampler(overlap.first, overlaps.on_ground(self._xy))
        self._second = Sampler(overlap.second, overlaps.on_ground(self._xy))
        shared = self._first.seen & self._second.seen & overlap.within_reach(self._xy)
        self._centres = place_patches(shared, HALF_PATCH, MOST_PATCHES)
        inside = self._xy[shared] if shared.any() else overlap.low[None]
        self._blank = Seam(overlap.names, overlap.area, _middle(inside))

    def measure(self, first: Pyramid | None, second: Pyramid | None) -> Seam:
        """From the two images' pyramids."""
        if first is None or second is None:
            return replace(self._blank, reason=NO_IMAGE)
        if len(self._centres) < MIN_MATCHES:
            return replace(self._blank, reason=NARROW)
        one, other = self._first.detail(first), self._second.detail(second)
        count = min(
            int(correlation.textured(d, self._centres, HALF_PATCH).sum()) for d in (one, other)
        )
        seam = replace(self._blank, texture=count / len(self._centres))
        if count < MIN_MATCHES:
            return replace(seam, reason=PLAIN)
        patches = correlation.correlate(
            (one, self._first.seen), (other, self._second.seen), self._centres, HALF_PATCH, REACH
        )
        reason = UNLIKE
        for _ in range(MAX_OBSTACLES + 1):
            found = correlation.find_consensus(patches)
            if found is None or not _is_enough(found):
                break
            elsewhere = self._off_the_ground(patches, found)
            if found.repeats and elsewhere != RAISED:
                return replace(seam, reason=REPEATS)
            if elsewhere is None:
                refined = self._refined(seam, first, second, found.field)
                return refined or replace(seam, reason=reason)
            patches, reason = patches.only(~found.agreeing), elsewhere
        return replace(seam, reason=reason)

    def _off_the_ground(self, patches: Patches, found: Consensus) -> str | None:
        """Whether the matches' rays meet on something steep, such as a car's side, or mirrored."""
        here = self._xy[0, 0] + self._cell * patches.centres[found.agreeing]
        there = here + self._cell * found.shifts[found.agreeing]
        met, missed = overlaps.triangulate(self._viewpoints, here, there)
        if overlaps.is_reflection(self._viewpoints, met, missed):
            return REFLECTED
        is_raised = 0.08 < np.median(met[:, 2]) / self.overlap.height < 1
        if not is_raised or np.median(missed) > self._cell:
            return None
        along, _, normal = np.linalg.svd(met - met.mean(axis=0), full_matrices=False)[2]
        return RAISED if abs(normal[2]) < STEEP or np.hypot(*along[:2]) < STEEP else None

    def _points_at_a_camera(self, points: Floats, across: Floats) -> Bools:
        """Which lines do, as every upright edge does once it is laid on the ground."""
        away = points - self._viewpoints[:, None, :2]
        sines = np.abs((away * across).sum(axis=-1)) / np.linalg.norm(away, axis=-1)
        return np.asarray(sines.min(axis=0) < UPRIGHT)

    def _refined(self, seam: Seam, first: Pyramid, second: Pyramid, coarse: Field) -> Seam | None:
        """Undoes the coarse field, so that patches are no longer deformed, and matches again."""
        cell = self._cell / 2
        xy = self.overlap.lattice(cell, FINE_HALF_PATCH)

        def undone(points: Floats) -> Floats:
            return points + self._cell * coarse((points - self._xy[0, 0]) / self._cell)

        one = Sampler(self.overlap.first, overlaps.on_ground(xy))
        other = Sampler(self.overlap.second, overlaps.on_ground(undone(xy)))
        shared = one.seen & other.seen & self.overlap.within_reach(xy)
        patches = correlation.correlate(
            (one.detail(first), one.seen),
            (other.detail(second), other.seen),
            place_patches(shared, FINE_HALF_PATCH, 2 * MOST_PATCHES),
            FINE_HALF_PATCH,
            FINE_REACH,
        )
        if len(patches) < MIN_MATCHES:
            return None
        found = settle(patches, np.zeros((len(patches), 2)), radius=3)
        patches = patches.as_matched(found.shifts)
        found = settle(patches, np.zeros((len(patches), 2)), radius=3)
        if not _is_enough(found):
            return None
        points = xy[0, 0] + cell * patches.centres[found.agreeing]
        offsets = undone(points + cell * found.shifts[found.agreeing]) - points
        weights = patches.weights[found.agreeing]
        strengths, axes = np.linalg.eigh(weights)
        kept = strengths[:, 0] >= CORNER
        if lines_only := bool(kept.sum() < MIN_MATCHES):
            across = axes[..., 1]
            offsets = across * (offsets * across).sum(axis=-1, keepdims=True)
            kept = ~self._points_at_a_camera(points, across)
            if kept.sum() < max(MIN_MATCHES, len(kept) / 2):
                return replace(seam, reason=STREAKS)
        points, offsets, weights = points[kept], offsets[kept], weights[kept]
        error = float(np.median(np.hypot(*offsets.T)))
        if error > FAR_OFF * self.overlap.height and len(points) < 2 * MIN_MATCHES:
            return None
        ends = overlaps.on_ground(np.array([points, points + offsets]))
        here, there = np.stack([camera.rays_to(ends) for camera in self._cameras], axis=1)
        angles = np.arctan2(np.linalg.norm(np.cross(here, there), axis=-1), (here * there).sum(-1))
        return replace(
            seam,
            centre=_middle(points),
            error=error,
            degrees=float(np.median(np.degrees(angles))),
            distance=float(np.median(np.linalg.norm(here, axis=-1))),
            lines_only=lines_only,
            points=points,
            offsets=offsets,
            weights=weights,
        )


def _middle(points: Floats) -> tuple[float, float]:
    """One of the points, since their mean may lie on the vehicle."""
    x, y = points[np.linalg.norm(points - points.mean(axis=0), axis=-1).argmin()]
    return float(x), float(y)


def _is_enough(found: Consensus) -> bool:
    return bool(found.agreeing.sum() >= max(MIN_MATCHES, MIN_AGREEING * len(found.agreeing)))
