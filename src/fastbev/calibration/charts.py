"""Finding the same patches of ground in two cameras."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev.calibration.nudges import nearest_pose
from fastbev.data.images import Image
from fastbev.geometry import Camera
from fastbev.geometry.checks import Bools, Floats, Integers

Grey = NDArray[np.float32]
Pyramid = list[Grey]

_LEVELS = 6
_LEAST_DIP = math.radians(5)  # below the horizon. Farther ground is too thin and seldom level.
_SURVEY_CELL = math.radians(1)
_HALF = 7  # cells each way from the middle of a patch
_MOST_PATCHES = 500  # of a pair, over all moments
_LEAST_PATCHES = 150  # of a moment, if there is room
_LEAST_CONTRAST = 0.6  # grey levels, as a standard deviation
_LEAST_CORRELATION = 0.6
_PEAKS = 3  # of a patch: tiles and chequers match in several places


@dataclass(frozen=True)
class Chart:
    """The ground as seen from a point, in stereographic projection about the vertical.

    A camera's error of one degree is about as large everywhere on it, where on a view from above
    it grows with the square of the distance. The horizon is the unit circle.
    """

    eye: Floats

    def ground(self, places: Floats) -> Floats:
        """Places (..., 2) to homogeneous ground points (..., 3)."""
        w = (1 - np.square(places).sum(-1, keepdims=True)) / self.eye[2]
        return np.concatenate([2 * places + self.eye[:2] * w, w], axis=-1)

    def places(self, ground: Floats) -> Floats:
        level, down = (
            ground[..., :2] - self.eye[:2] * ground[..., 2:],
            self.eye[2] * ground[..., 2:],
        )
        length = np.sqrt(np.square(level).sum(-1, keepdims=True) + down * down)
        return np.asarray(level / (length + down))


class Matches(NamedTuple):
    """Places on a chart that look alike in two cameras. A patch may have several."""

    patch: Integers  # (N,)
    first: Floats  # (N, 2)
    second: Floats  # (N, 2)
    sharpness: Floats  # (N, 2, 2): weights of at most 1 by direction, and 0 along an edge
    correlation: Floats  # (N,)
    cell: float


def pyramid(image: Image) -> Pyramid:
    levels = [np.asarray(cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGB2GRAY), np.float32)]
    while len(levels) < _LEVELS:
        levels.append(np.asarray(cv2.pyrDown(levels[-1]), np.float32))
    return levels


@dataclass(frozen=True)
class Overlap:
    """The part of a chart that two cameras see."""

    chart: Chart
    low: Floats
    high: Floats
    area: float

    @staticmethod
    def of(first: Camera, second: Camera) -> "Overlap | None":
        eyes = np.array([nearest_pose(camera)[:3, 3] for camera in (first, second)])
        if eyes[:, 2].min() <= 0:
            return None
        chart = Chart(eyes.mean(0))
        places = _lattice(np.full(2, -1.0), np.ones(2), _SURVEY_CELL)
        for camera in (first, second):
            places = places[_look(camera, chart, places)[1]]
        if len(places) < 10:
            return None
        return Overlap(chart, places.min(0), places.max(0), len(places) * _SURVEY_CELL**2)

    def match(
        self,
        cameras: tuple[Camera, Camera],
        moments: Sequence[tuple[Pyramid, Pyramid]],
        cell: float,
        reach: float,
    ) -> Matches:
        """Seeks patches of the first camera in the second, up to `reach` away on the chart."""
        radius = math.ceil(reach / cell) + 1
        margin = (radius + _HALF) * cell
        places = _lattice(self.low - margin, self.high + margin, cell)
        first, second = (_Sampler(camera, self.chart, places) for camera in cameras)
        room = first.whole & (cv2.dilate(second.whole.view(np.uint8), _square(radius // 2)) > 0)
        border = radius + _HALF
        room[:border] = room[-border:] = room[:, :border] = room[:, -border:] = False
        wanted = max(_MOST_PATCHES / len(moments), _LEAST_PATCHES)
        stride = max(round(math.sqrt(room.sum() / wanted)), _HALF // 2 + 1)
        centres = np.argwhere(room[::stride, ::stride]) * stride
        scores = np.concatenate(
            [
                _correlate(first(one), second(other), second.whole, centres, radius)
                for one, other in moments
            ]
        )
        patch, shift, sharpness, correlation = _peaks(scores)
        at = places[tuple(centres[patch % max(len(centres), 1)].T)]
        return Matches(patch, at, at + (shift - radius) * cell, sharpness, correlation, cell)


class _Sampler:
    """Draws a camera's images on a chart, each cell from the level as coarse as it is."""

    def __init__(self, camera: Camera, chart: Chart, places: Floats) -> None:
        pixels, seen = _look(camera, chart, places)
        self._pixels = np.where(seen[..., None], pixels, -1).astype(np.float32)
        inner = cv2.erode(seen.view(np.uint8), _square(1)) > 0
        down, across = (np.linalg.norm(d, axis=-1) for d in np.gradient(self._pixels, axis=(0, 1)))
        span = np.where(inner, np.maximum(down, across), 1)
        self._level = (np.log2(span.clip(1)) - 0.5).clip(0, _LEVELS - 1).astype(np.float32)
        self.whole: Bools = cv2.erode(seen.view(np.uint8), _square(_HALF + 1)) > 0

    def __call__(self, levels: Pyramid) -> Grey:
        view = np.zeros_like(self._level)
        for index, level in enumerate(levels[: math.ceil(self._level.max()) + 1]):
            u, v = cv2.split(self._pixels / 2**index)
            drawn = cv2.remap(level, u, v, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
            view += drawn * (1 - np.abs(self._level - index)).clip(0)
        return np.asarray(cv2.GaussianBlur(view, (0, 0), 0.7) - 128, np.float32)


def _square(radius: int) -> NDArray[np.uint8]:
    return np.ones((2 * radius + 1, 2 * radius + 1), np.uint8)


def _lattice(low: Floats, high: Floats, cell: float) -> Floats:
    axes = (np.arange(start, stop, cell) for start, stop in zip(low, high, strict=True))
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)


def _look(camera: Camera, chart: Chart, places: Floats) -> tuple[Floats, Bools]:
    """The pixels that show places on a chart, and whether they show usable ground."""
    ground = chart.ground(places)
    eye = nearest_pose(camera)[:3, 3]
    offset = np.linalg.norm(ground[..., :2] - eye[:2] * ground[..., 2:], axis=-1)
    seen = np.asarray(offset * math.tan(_LEAST_DIP) < eye[2] * ground[..., 2])
    points = ground[seen] / ground[seen][:, 2:] * (1, 1, 0)
    pixels = np.zeros_like(places)
    pixels[seen], seen[seen.copy()] = camera.project(points)
    return pixels, seen


def _correlate(first: Grey, second: Grey, whole: Bools, centres: Integers, radius: int) -> Grey:
    """Each patch's correlation at every shift, which no gain or offset changes, or else -1."""
    scores = np.full((len(centres), 2 * radius + 1, 2 * radius + 1), -1, np.float32)
    lively, usable = _lively(first), whole & _lively(second)
    for score, (row, column) in zip(scores, centres.tolist(), strict=True):
        if lively[row, column]:
            patch, area, allowed = (
                array[row - half : row + half + 1, column - half : column + half + 1]
                for array, half in ((first, _HALF), (second, _HALF + radius), (usable, radius))
            )
            np.copyto(score, cv2.matchTemplate(area, patch, cv2.TM_CCOEFF_NORMED), where=allowed)
    return scores


def _lively(view: Grey) -> Bools:
    """Where a patch holds more than an even slope of brightness."""
    detail = view - cv2.GaussianBlur(view, (0, 0), 2)
    return np.asarray(cv2.blur(detail * detail, (2 * _HALF - 3,) * 2) > _LEAST_CONTRAST**2)


def _peaks(scores: Grey) -> tuple[Integers, Floats, Floats, Floats]:
    """The best few peaks of each patch: the patch, their places, sharpness and heights."""
    side = scores.shape[1] - 2
    around = np.stack([scores[:, i : i + side, j : j + side] for i in range(3) for j in range(3)])
    heights = np.where((around[4] >= around.max(0)) & (around.min(0) > -1), around[4], -1)
    heights = heights.reshape(len(scores), side * side)
    best = np.argsort(-heights, axis=1)[:, :_PEAKS]
    heights = np.take_along_axis(heights, best, axis=1)
    patch, rank = np.nonzero(heights > np.maximum(heights[:, :1] - 0.1, _LEAST_CORRELATION))
    row, column = np.divmod(best[patch, rank], side)
    z = around[:, patch, row, column].astype(np.float64)
    slope = np.stack([z[7] - z[1], z[5] - z[3]], axis=-1) / 2
    twist = (z[2] + z[6] - z[0] - z[8]) / 4
    bend = np.stack([2 * z[4] - z[1] - z[7], twist, twist, 2 * z[4] - z[3] - z[5]], axis=-1)
    values, axes = np.linalg.eigh(bend.reshape(-1, 2, 2))
    # Sampling alone bends the ridge of a straight edge a little.
    values = np.where(values > 0.15 * values[:, 1:], values, 0).clip(0)
    along = np.einsum("nji,nj->ni", axes, slope) / np.where(values > 0, values, np.inf)
    places = np.stack([row, column], axis=-1) + 1 + np.einsum("nij,nj->ni", axes, along.clip(-1, 1))
    weights = values / (values + (1.02 - z[4])[:, None])
    return patch, places, (axes * weights[:, None]) @ axes.transpose(0, 2, 1), z[4]
