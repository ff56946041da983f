"""The ground that a rig sees, that two cameras share, and their images laid on it."""

import itertools
import math
from dataclasses import dataclass, field

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastbev.calibration.mounts import height_of, mount, positions
from fastbev.data.images import Image
from fastbev.geometry import Camera, Grid, Rig
from fastbev.geometry.checks import Bools, Floats

Singles = NDArray[np.float32]
Pyramid = list[Singles]

# Lengths are in camera heights, so that a toy and a lorry are treated alike.
FARTHEST = 12.0
NEAR_ENOUGH = 5.0  # farther ground counts only for a pair that shares little else
PROBE_STEP = 0.125
MIN_AREA = 0.25
MIN_HEIGHT = 0.01  # metres
DARK = 12.0  # grey levels added before the logarithm, which would magnify the noise in shadows
LEVELS = 6

DIRECTIONS = (
    "front",
    "front left",
    "left",
    "back left",
    "back",
    "back right",
    "right",
    "front right",
)
CELLS = 420  # along each side
# In camera heights.
MAPPED, SEARCHED = 7.0, 100.0

_SUNK = 1 / 3  # of the ground's parallax, which is missing at half a camera height below it
_LEAST_LOST = 0.12  # metres of it
_MISS = math.radians(0.5)


@dataclass(frozen=True, eq=False)
class Overlap:
    """Ground within `reach` metres of both cameras. `low` and `high` are its box's corners."""

    first: Camera
    second: Camera
    height: float
    reach: float
    area: float
    low: Floats
    high: Floats
    points: Floats  # (N, 2), spread evenly over it

    @property
    def names(self) -> tuple[str, str]:
        return self.first.name, self.second.name

    def lattice(self, cell: float, margin: int) -> Floats:
        """Points (X, Y, 2) over the box and `margin` cells around it."""
        x, y = (
            low + cell * np.arange(-margin, math.ceil((high - low) / cell) + margin + 1)
            for low, high in zip(self.low, self.high, strict=True)
        )
        return np.stack(np.meshgrid(x, y, indexing="ij"), axis=-1)

    def within_reach(self, xy: Floats) -> Bools:
        return _farther_range(self.first, self.second, xy) <= self.reach


def find_overlaps(rig: Rig) -> list[Overlap]:
    raised = [camera for camera in rig if height_of(camera) >= MIN_HEIGHT]
    found = itertools.starmap(_overlap, itertools.combinations(raised, 2))
    return [overlap for overlap in found if overlap is not None]


def on_ground(xy: Floats) -> Floats:
    return np.concatenate([xy, np.zeros_like(xy[..., :1])], axis=-1)


def pyramid(image: Image) -> Pyramid:
    """The `halvings` of an RGB image in grey."""
    return halvings(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))


def halvings(image: ArrayLike) -> Pyramid:
    """An image, and copies of it that are each half the size of the one before."""
    levels = [np.asarray(image, np.float32)]
    while len(levels) < LEVELS:
        levels.append(np.asarray(cv2.pyrDown(levels[-1]), np.float32))
    return levels


def read_levels(levels: Pyramid, pixels: Singles, level: Singles, seen: Bools | bool) -> Singles:
    """Each of the pixels (A, B, 2), from between the two levels that are nearest its own."""
    total = np.zeros(level.shape + levels[0].shape[2:], np.float32)
    for index, image in enumerate(levels[: math.ceil(level.max()) + 1]):
        share = np.maximum(1 - np.abs(level - index), 0) * seen
        if share.any():
            u, v = cv2.split(pixels / 2**index)
            found = cv2.remap(image, u, v, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
            total += (share.T * found.T).T
    return total


class Sampler:
    """Reads a camera's images at a lattice of points (A, B, 3), as blurred as its spacing needs."""

    def __init__(self, camera: Camera, points: Floats) -> None:
        pixels, seen = camera.project(points)
        self._pixels = pixels.clip(-1e4, 1e5).astype(np.float32)
        self.seen: Bools = cv2.erode(seen.astype(np.uint8), np.ones((3, 3), np.uint8)) > 0
        down, across = (np.asarray(np.gradient(self._pixels, axis=axis)) for axis in (0, 1))
        longest = np.maximum(np.hypot(*down.T), np.hypot(*across.T)).T
        area = np.abs(down[..., 0] * across[..., 1] - down[..., 1] * across[..., 0])
        # Between the long side of a cell's image, which would blur, and its mean, which aliases.
        step = np.sqrt(longest * np.sqrt(area))
        self._level = np.log2(np.maximum(step, 1)).clip(0, LEVELS - 1)

    def read(self, levels: Pyramid) -> Singles:
        """Grey or colour as the levels are, and 0 where unseen."""
        return read_levels(levels, self._pixels, self._level, self.seen)

    def detail(self, levels: Pyramid) -> Singles:
        """Local contrast in log brightness, which exposure and vignetting leave alone."""
        seen = self.seen.astype(np.float32)
        log = np.log(self.read(levels) + DARK) * seen
        fine, broad = (
            cv2.GaussianBlur(log, (0, 0), sigma) / (cv2.GaussianBlur(seen, (0, 0), sigma) + 1e-9)
            for sigma in (0.8, 3.0)
        )
        return np.asarray((fine - broad) * seen, np.float32)


def _overlap(first: Camera, second: Camera) -> Overlap | None:
    height = (height_of(first) + height_of(second)) / 2
    steps = height * np.arange(-FARTHEST, FARTHEST, PROBE_STEP)
    xy = mount(first)[:2, 3] + np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)
    xy = xy[_farther_range(first, second, xy) <= FARTHEST * height]
    for camera in (first, second):
        xy = xy[camera.project(on_ground(xy))[1]]
    if len(xy) * PROBE_STEP**2 < MIN_AREA:
        return None
    ranges = _farther_range(first, second, xy)
    reach = max(NEAR_ENOUGH * height, 2.2 * float(ranges.min()))
    xy, step = xy[ranges <= reach], PROBE_STEP * height
    low, high = xy.min(axis=0) - step, xy.max(axis=0) + step
    return Overlap(first, second, height, reach, len(xy) * step**2, low, high, xy)


def _farther_range(first: Camera, second: Camera, xy: Floats) -> Floats:
    one, other = (np.hypot(*(xy - mount(camera)[:2, 3]).T).T for camera in (first, second))
    return np.asarray(np.maximum(one, other))


@dataclass(frozen=True, eq=False)
class Coverage:
    """Shares are of the grid's ground outside the footprint. `views` is (cameras, Y, X).

    `blind` is the metres from the footprint's edge to the first ground that is seen, or None if
    there is none, along lines from `centre`. Without a footprint it is measured from `centre`.
    """

    grid: Grid
    centre: tuple[float, float]
    seen: float
    seen_twice: float
    blind: dict[str, float | None]
    views: Bools = field(repr=False)


def measure_coverage(rig: Rig) -> Coverage:
    """Over a square around the vehicle that suits the cameras' height."""
    places = positions(rig)
    height = max(float(np.median(np.abs(places[:, 2]))), 0.05)
    if rig.footprint is None:
        centre, half = np.median(places[:, :2], axis=0), np.zeros(2)
    else:
        sides = np.array([rig.footprint.x, rig.footprint.y])
        centre, half = sides.mean(axis=1), np.ptp(sides, axis=1) / 2
    steps = height * np.expm1(np.linspace(0, math.log1p(SEARCHED), 2000))
    ways = np.array([(math.cos(a), math.sin(a)) for a in np.arange(8) * math.pi / 4])
    edges = (half / np.maximum(np.abs(ways), 1e-12)).min(axis=1) if half.any() else np.zeros(8)
    ranges = edges[:, None] + steps
    seen = _views(rig, centre + ranges[..., None] * ways[:, None]).max(axis=0)
    blind = {
        direction: float(steps[max(row.argmax() - 1, 0)]) if row.any() else None
        for direction, row in zip(DIRECTIONS, seen, strict=True)
    }
    reach = MAPPED * height + half.max()
    if seen.any():  # a long lens starts far off, and a camera that looks down ends near
        reach = max(reach, 1.5 * ranges[seen].min())
        if seen[:, 1].all():
            reach = min(reach, 1.5 * ranges[seen].max())
    grid = _square(centre, float(reach))
    xy = grid.points()[0, ..., :2]
    views = _views(rig, xy)
    counts = views.sum(axis=0)
    if rig.footprint is not None:
        counts = counts[~rig.footprint.contains(xy)]
    once, twice = (float((counts >= least).sum() / max(counts.size, 1)) for least in (1, 2))
    return Coverage(grid, (float(centre[0]), float(centre[1])), once, twice, blind, views)


def _views(rig: Rig, xy: Floats) -> Bools:
    points = on_ground(xy)
    return np.array([camera.project(points)[1] for camera in rig])


def _square(centre: Floats, reach: float) -> Grid:
    unit = 10.0 ** math.floor(math.log10(reach / 2))
    half = math.ceil(reach / unit) * unit
    x, y = np.round(centre / unit) * unit
    return Grid((x - half, x + half), (y - half, y + half), 2 * half / CELLS)


def triangulate(viewpoints: Floats, here: Floats, there: Floats) -> tuple[Floats, Floats]:
    """Tells the ground from things above it or mirrored in it.

    Where rays from two `viewpoints` through ground points (N, 2) meet, and their miss in m.
    """
    one, other = viewpoints
    rays = np.stack([on_ground(here) - one, other - on_ground(there)], axis=-1)
    lengths = np.linalg.pinv(rays) @ (other - one)
    met = one + rays[..., 0] * lengths[:, :1]
    return met, np.linalg.norm(other - rays[..., 1] * lengths[:, 1:] - met, axis=-1)


def is_reflection(viewpoints: Floats, met: Floats, missed: Floats) -> bool:
    """Whether rays meet on a level surface far below the ground, as a mirrored ceiling is.

    A camera's wrong heading sinks the ground too, but ever deeper with the distance.
    """
    viewpoint = viewpoints.mean(axis=0)
    kept = viewpoint[2] / (viewpoint[2] - met[:, 2])  # the parallax, as a share of the ground's
    ranges = np.abs(kept) * np.linalg.norm((met - viewpoint)[:, :2], axis=1)
    halves = np.array_split(np.argsort(ranges), 2)
    (near, far), (lost_near, lost_far) = (
        [np.median(v[h]) for h in halves] for v in (ranges, 1 - kept)
    )
    return bool(
        is_sunk(math.dist(*viewpoints), min(lost_near, lost_far))
        and lost_far < lost_near * math.sqrt(far / near)
        and np.median(missed / np.linalg.norm(met - viewpoint, axis=1)) < _MISS
    )


def is_sunk(baseline: float, lost: float) -> bool:
    """Whether the share of the ground's parallax that is `lost` is more than a rough rig's."""
    return bool(lost > _SUNK and lost * baseline > _LEAST_LOST)
