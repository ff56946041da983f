"""The ground that two cameras share, and their images laid on it."""

import itertools
import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastbev.calibration.mounts import height_of, mount
from fastbev.data.images import Image
from fastbev.geometry import Camera, Rig
from fastbev.geometry.checks import Bools, Floats

Singles = NDArray[np.float32]

# Lengths are in camera heights, so that a toy and a lorry are treated alike.
FARTHEST = 12.0
NEAR_ENOUGH = 5.0  # farther ground counts only for a pair that shares little else
PROBE_STEP = 0.125
MIN_AREA = 0.25
MIN_HEIGHT = 0.01  # metres
DARK = 12.0  # grey levels added before the logarithm, which would magnify the noise in shadows
LEVELS = 6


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


def pyramid(image: Image) -> list[Singles]:
    """The `halvings` of an RGB image in grey."""
    return halvings(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))


def halvings(image: ArrayLike) -> list[Singles]:
    """An image, and copies of it that are each half the size of the one before."""
    levels = [np.asarray(image, np.float32)]
    while len(levels) < LEVELS:
        levels.append(np.asarray(cv2.pyrDown(levels[-1]), np.float32))
    return levels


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

    def read(self, levels: list[Singles]) -> Singles:
        """Grey or colour as the levels are, and 0 where unseen."""
        total = np.zeros(self.seen.shape + levels[0].shape[2:], np.float32)
        for index, level in enumerate(levels):
            share = np.maximum(1 - np.abs(self._level - index), 0) * self.seen
            if share.any():
                u, v = np.moveaxis(self._pixels / 2**index, -1, 0)
                found = cv2.remap(level, u, v, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
                total += (share.T * found.T).T
        return total

    def detail(self, levels: list[Singles]) -> Singles:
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
