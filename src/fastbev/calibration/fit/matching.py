"""Finding the same ground in two cameras: patch by patch, and then by brightness itself.

In the second, `polish`, no patch has to be recognised, so texture that is hardly above the noise
counts too. The body may lean differently at each moment, and the result is its mean.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev.calibration.fit import solver
from fastbev.calibration.mounts import Motions, fired, mount, positions
from fastbev.calibration.overlaps import LEVELS, Pyramid, Singles, read_levels
from fastbev.geometry import Camera, Rig
from fastbev.geometry.checks import Bools, Floats, Integers

# Below the horizon. Farther ground is thin and seldom level, so it serves only for want of nearer.
_DIPS = math.radians(5), math.radians(2)
_AMPLE_AREA = math.radians(15) ** 2
_SURVEY_CELL = math.radians(1)
_CELLS = 25000  # in an overlap, at the finest
_FINEST, _COARSEST = math.radians(0.08), math.radians(0.3)
_HALF = 7  # cells each way from the middle of a patch
PATCH = 2 * _HALF + 1
_MOST_PATCHES = 500  # of a pair, over all moments
_LEAST_PATCHES = 150  # of a moment, if there is room
# Grey levels, as a standard deviation. Asphalt lies between the two, and so does noise.
_LEAST_CONTRAST, _BOLD_CONTRAST = 0.2, 0.6
_LEAST_CORRELATION = 0.6
_PEAKS = 3  # of a patch: tiles and chequers match in several places

# Each round's cells, as multiples of the finest. Near ground shows its blotches in coarse ones.
_ROUNDS = ((4, 2), (4, 2, 1), (4, 2, 1))
_TILE, _LEAST_SEEN = 12, 0.4  # cells a side, and the share of them that both cameras must see
_BROAD = 8.0  # cells, beyond which brightness is put down to exposure and vignetting
_SWAY = math.radians(0.3), math.radians(0.3), 0.005  # roll, pitch, and metres up
_SAMPLES = 2.0  # independent ones in a tile
_LEAST_MISS = 0.1  # cells by which even the crispest tile may be off


@dataclass(frozen=True)
class Stereographic:
    """The ground as seen from a point, in stereographic projection about the vertical.

    A camera's error of one degree is about as large everywhere on it, where on a view from above
    it grows with the square of the distance. The horizon is the unit circle.
    """

    viewpoint: Floats

    def ground(self, places: Floats) -> Floats:
        """Places (..., 2) to homogeneous ground points (..., 3)."""
        w = (1 - np.square(places).sum(-1, keepdims=True)) / self.viewpoint[2]
        return np.concatenate([2 * places + self.viewpoint[:2] * w, w], axis=-1)

    def places(self, ground: Floats) -> Floats:
        level = ground[..., :2] - self.viewpoint[:2] * ground[..., 2:]
        down = self.viewpoint[2] * ground[..., 2:]
        length = np.sqrt(np.square(level).sum(-1, keepdims=True) + down * down)
        return np.asarray(level / (length + down))

    def slopes(self, places: Floats, cameras: Sequence[Camera], deltas: Floats) -> Floats:
        """(N, 2, 16): how far on the second camera shows places (N, 2) of the first, per delta."""
        first, second = map(solver.homographies, cameras, map(solver.around, deltas))
        transfers = np.concatenate(
            [np.linalg.solve(first, first[:1]), np.linalg.solve(second[:1], second[1:])]
        )
        moved = self.places(self.ground(places) @ transfers.transpose(0, 2, 1))
        return np.asarray(np.moveaxis(moved[1:] - moved[0], 0, -1) / solver.STEP)


class Exposures(NamedTuple):
    """The images of one moment, and the motions of the cameras that fired at another time."""

    images: Mapping[str, Pyramid]
    motions: Motions

    def has(self, cameras: Sequence[Camera]) -> bool:
        return all(camera.name in self.images for camera in cameras)

    def fired(self, cameras: Iterable[Camera]) -> list[Camera]:
        return [fired(camera, self.motions) for camera in cameras]


class PatchMatches(NamedTuple):
    """Places on a chart that look alike in two cameras. A patch may have several."""

    patch: Integers  # (N,)
    moment: Integers  # (N,)
    first: Floats  # (N, 2)
    second: Floats  # (N, 2)
    sharpness: Floats  # (N, 2, 2): weights of at most 1 by direction, and 0 along an edge
    correlation: Floats  # (N,)
    bold: Bools  # (patches,): whether both cameras show clearly more than noise, matched or not
    cell: float
    reach: float


@dataclass(frozen=True)
class Shared:
    """The part of a chart that two cameras see."""

    chart: Stereographic
    low: Floats
    high: Floats
    area: float
    dip: float

    @staticmethod
    def of(first: Camera, second: Camera, slack: float = 0.0) -> "Shared | None":
        """With `slack`, also what the second would see if it were turned that far."""
        viewpoints = positions((first, second))
        if viewpoints[:, 2].min() <= 0:
            return None
        chart = Stereographic(viewpoints.mean(0))
        places = _lattice(np.full(2, -1.0), np.ones(2), _SURVEY_CELL)
        for dip in _DIPS:
            one, other = (_look(camera, chart, places, dip)[1] for camera in (first, second))
            area = (one & other).sum() * _SURVEY_CELL**2
            if area >= _AMPLE_AREA:
                break
        both = places[one & _grown(other, round(slack / _SURVEY_CELL))]
        return Shared(chart, both.min(0), both.max(0), area, dip) if len(both) >= 10 else None

    def cell(self, cameras: Sequence[Camera], coarseness: float) -> float:
        """No finer than the pixels, and not so coarse that a small overlap holds no patch."""
        pixel = 1 / min(min(camera.lens.pixels_per_radian) for camera in cameras)
        cell = coarseness * min(math.sqrt(self.area / _CELLS), _COARSEST)
        return max(cell, _FINEST, 0.7 * pixel)

    def match(
        self, cameras: Sequence[Camera], moments: Sequence[Exposures], cell: float, reach: float
    ) -> PatchMatches:
        """Seeks patches of the first camera in the second, up to `reach` away on the chart."""
        radius = math.ceil(reach / cell) + 1
        border = radius + _HALF
        places = _lattice(self.low - border * cell, self.high + border * cell, cell)
        wanted = max(_MOST_PATCHES / len(moments), _LEAST_PATCHES)
        view = cache(lambda camera: _View(*_look(camera, self.chart, places, self.dip)))
        found = []
        for index, moment in enumerate(moments):
            one, other = (moment.images[camera.name] for camera in cameras)
            first, second = map(view, moment.fired(cameras))
            room = first.whole & _grown(second.whole, radius)
            room[:border] = room[-border:] = room[:, :border] = room[:, -border:] = False
            stride = max(round(math.sqrt(room.sum() / wanted)), _HALF // 2 + 1)
            centres = np.argwhere(room[::stride, ::stride]) * stride
            scores, bold = _scores(first(one), second(other), second.whole, centres, radius)
            found.append((scores, bold, places[tuple(centres.T)], np.full(len(centres), index)))
        scores, bold, middles, when = map(np.concatenate, zip(*found, strict=True))
        patch, shift, sharpness, correlation = _peaks(scores)
        at = middles[patch]
        there = at + (shift - radius) * cell
        return PatchMatches(
            patch, when[patch], at, there, sharpness, correlation, bold, cell, reach
        )


class _View:
    """Draws a camera's images on a chart, each cell from the level as coarse as it is."""

    def __init__(self, pixels: Floats, seen: Bools) -> None:
        self._pixels = np.where(seen[..., None], pixels, -1).astype(np.float32)
        inner = ~_grown(~seen, 1)
        down, across = (np.linalg.norm(d, axis=-1) for d in np.gradient(self._pixels, axis=(0, 1)))
        span = np.where(inner, np.maximum(down, across), 1)
        self._level = (np.log2(span.clip(1)) - 0.5).clip(0, LEVELS - 1).astype(np.float32)
        self.whole = ~_grown(~seen, _HALF + 1)

    def __call__(self, levels: Pyramid) -> Singles:
        view = read_levels(levels, self._pixels, self._level, seen=True)
        return np.asarray(cv2.GaussianBlur(view, (0, 0), 0.7) - 128, np.float32)


def _grown(cells: Bools, radius: int) -> Bools:
    square = np.ones((2 * radius + 1, 2 * radius + 1), np.uint8)
    return np.asarray(cv2.dilate(cells.view(np.uint8), square) > 0)


def _lattice(low: Floats, high: Floats, cell: float) -> Floats:
    axes = (np.arange(start, stop, cell) for start, stop in zip(low, high, strict=True))
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)


def _look(camera: Camera, chart: Stereographic, places: Floats, dip: float) -> tuple[Floats, Bools]:
    """The pixels that show places on a chart, and whether they show usable ground."""
    ground = chart.ground(places)
    viewpoint = mount(camera)[:3, 3]
    offset = np.linalg.norm(ground[..., :2] - viewpoint[:2] * ground[..., 2:], axis=-1)
    seen = np.asarray(offset * math.tan(dip) < viewpoint[2] * ground[..., 2])
    points = ground[seen] / ground[seen][:, 2:] * (1, 1, 0)
    pixels = np.zeros_like(places)
    pixels[seen], seen[seen.copy()] = camera.project(points)
    return pixels, seen


def _scores(
    first: Singles, second: Singles, whole: Bools, centres: Integers, radius: int
) -> tuple[Singles, Bools]:
    """Each patch's correlation at every shift, or else -1, and whether it is bold in both."""
    scores = np.full((len(centres), 2 * radius + 1, 2 * radius + 1), -1, np.float32)
    one, other = _contrast(first), _contrast(second)
    lively, usable = one > _LEAST_CONTRAST, whole & (other > _LEAST_CONTRAST)
    for score, at in zip(scores, centres.tolist(), strict=True):
        if lively[at[0], at[1]]:
            patch, area = _near(first, at, _HALF), _near(second, at, _HALF + radius)
            found = cv2.matchTemplate(area, patch, cv2.TM_CCOEFF_NORMED)
            np.copyto(score, found, where=_near(usable, at, radius))
    return scores, np.minimum(one, other)[tuple(centres.T)] > _BOLD_CONTRAST


def _near(array: NDArray[Any], at: list[int], half: int) -> NDArray[Any]:
    return array[at[0] - half : at[0] + half + 1, at[1] - half : at[1] + half + 1]


def _contrast(view: Singles) -> Singles:
    """What a patch holds beyond an even slope of brightness."""
    detail = view - cv2.GaussianBlur(view, (0, 0), 2)
    return np.asarray(np.sqrt(cv2.blur(detail * detail, (2 * _HALF - 3,) * 2).clip(0)), np.float32)


def _peaks(scores: Singles) -> tuple[Integers, Floats, Floats, Floats]:
    """The best few peaks of each patch: the patch, their places, sharpness and heights."""
    count, side, _ = scores.shape
    # One tall image will do, since the rims, where patches adjoin, cannot be peaks.
    tall, near = scores.reshape(-1, side), np.ones((3, 3), np.uint8)
    is_peak = tall > _LEAST_CORRELATION
    if count:
        is_peak &= (tall >= cv2.dilate(tall, near)) & (cv2.erode(tall, near) > -1)
    patch, row, column = np.nonzero(is_peak.reshape(scores.shape)[:, 1:-1, 1:-1])
    heights = scores[patch, row + 1, column + 1]
    order = np.lexsort((-heights, patch))
    best = np.searchsorted(patch, patch)
    kept = (np.arange(len(patch)) - best < _PEAKS) & (heights[order] > heights[order][best] - 0.1)
    patch, row, column = patch[order[kept]], row[order[kept]], column[order[kept]]
    z = np.array([scores[patch, row + i, column + j] for i, j in np.ndindex(3, 3)], np.float64)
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


class _Tiles(NamedTuple):
    """After a shift s in cells, a tile's `unlike` changes by s . bend . s - 2 pull . s."""

    unlike: Floats  # (N,): twice what its correlation lacks of 1
    pull: Floats  # (N, 2)
    bend: Floats  # (N, 2, 2)
    jacobian: Floats  # (N, 2, unknowns)


def polish(
    rig: Rig,
    state: Floats,
    moments: Sequence[Exposures],
    pairs: Sequence[tuple[int, int]],
    prior: Floats,
) -> tuple[Floats, Floats]:
    """Better deltas (cameras, 8), and their covariance. `prior` is the inverse of that before."""
    leanings, sways = _leanings(rig, len(moments)), np.tile(_SWAY, len(moments))
    unknowns, held = np.pad(state.ravel(), (0, len(sways))), np.pad(prior, (0, len(sways)))
    held[state.size :, state.size :] = np.diag(sways**-2.0)
    cameras, normal = list(map(solver.perturbed, rig, state)), held
    overlaps = {(a, b): Shared.of(cameras[a], cameras[b]) for a, b in pairs}
    for coarsenesses in _ROUNDS:
        tiles = [
            _tiles(overlap, (rig[a], rig[b]), moment, leaning[[a, b]], unknowns, cell)
            for (a, b), overlap in overlaps.items()
            for moment, leaning in zip(moments, leanings, strict=True)
            if overlap is not None and moment.has((rig[a], rig[b]))
            for cell in {overlap.cell((rig[a], rig[b]), each) for each in coarsenesses}
        ]
        if tiles:
            joined = _Tiles(*map(np.concatenate, zip(*tiles, strict=True)))
            unknowns, normal = _solve(joined, held, unknowns)
    mean = unknowns[: state.size]
    # The more the body swayed, the less its mean over a few moments says of it at rest.
    swayed = (leanings @ unknowns).reshape(len(moments), -1) - mean
    scatter = swayed.T @ swayed / max(len(moments) * (len(moments) - 1), 1)
    return mean.reshape(state.shape), np.linalg.inv(normal)[: state.size, : state.size] + scatter


def _leanings(rig: Rig, count: int) -> Floats:
    """(moments, cameras, 8, unknowns): the cameras' own deltas, plus a sway whose mean is none."""
    sway = np.zeros((len(rig), solver.SIZE, 3))
    sway[:, [0, 1, 5], [0, 1, 2]] = 1
    sway[:, 3:6, :2] = -solver.cross_matrices(positions(rig))[..., :2]
    own = np.tile(np.eye(len(rig) * solver.SIZE), (count, 1))
    swayed = np.kron(np.eye(count) - 1 / count, sway.reshape(-1, 3))
    return np.hstack([own, swayed]).reshape(count, len(rig), solver.SIZE, -1)


def _tiles(
    overlap: Shared,
    given: tuple[Camera, Camera],
    moment: Exposures,
    leaning: Floats,
    unknowns: Floats,
    cell: float,
) -> _Tiles:
    state = leaning @ unknowns
    cameras = moment.fired(map(solver.perturbed, given, state))
    places = _lattice(overlap.low - _SURVEY_CELL, overlap.high + _SURVEY_CELL, cell)
    looks = [_look(camera, overlap.chart, places, overlap.dip) for camera in cameras]
    views = [_View(*look)(moment.images[c.name]) for look, c in zip(looks, cameras, strict=True)]
    seen = ~_grown(~(looks[0][1] & looks[1][1]), 3)
    kept = _cut(seen[None]).mean((1, 2)) > _LEAST_SEEN
    inside = _cut(seen[None])[kept].astype(np.float32)
    one, other = (_normalised(_cut(_detail(view, seen))[kept], inside) for view in views)
    mean = (one + other) / 2
    layers = [one[:, :1] - other[:, :1], one[:, 1:3], other[:, 1:3], mean[:, [0, 3, 4, 5]]]
    rows = np.concatenate(layers, axis=1)
    sums = (rows @ rows.swapaxes(1, 2)).astype(np.float64)
    # One camera sees a line more blurred than the other, and half of it then seems shifted. So
    # what contrast and the second derivatives can explain says nothing of a shift.
    blur = np.linalg.solve(sums[:, 5:, 5:] + 1e-4 * np.eye(4), sums[:, 5:, :5])
    left = sums[:, :5, :5] - sums[:, :5, 5:] @ blur
    # The cameras' noises are unrelated, so the product of their slopes holds only the ground's.
    values, axes = np.linalg.eigh((left[:, 1:3, 3:] + left[:, 3:, 1:3]) / 2)
    edges = np.square(mean[:, 1:3]).sum(1, keepdims=True) + 1e-12 * inside
    middles = (_cut(np.moveaxis(places, -1, 0))[kept] * edges).sum(2) / edges.sum(2)
    slopes = overlap.chart.slopes(middles, moment.fired(given), state)
    return _Tiles(
        sums[:, 0, 0],
        (left[:, 0, 1:3] + left[:, 0, 3:]) / 2,
        axes * values.clip(0)[:, None] @ axes.swapaxes(1, 2),
        slopes / cell @ np.concatenate(leaning),
    )


def _detail(view: Singles, seen: Bools) -> Singles:
    """(6, rows, columns): local contrast, with its first and second derivatives."""
    mask = seen.astype(np.float32)
    total, share = (cv2.GaussianBlur(each, (0, 0), _BROAD) for each in (view * mask, mask))
    detail = view - total / (share + 1e-9)
    down, across = np.gradient(detail)
    return np.stack([detail, down, across, *np.gradient(down), np.gradient(across, axis=1)])


def _cut(layers: NDArray[Any]) -> NDArray[Any]:
    """(C, rows, columns) to (tiles, C, cells)."""
    padded = np.pad(layers, [(0, 0), *((0, -side % _TILE) for side in layers.shape[1:])])
    tiles = padded.reshape(len(layers), padded.shape[1] // _TILE, _TILE, -1, _TILE)
    return tiles.transpose(1, 3, 0, 2, 4).reshape(-1, len(layers), _TILE**2)


def _normalised(tiles: Singles, inside: Singles) -> Singles:
    """Without the offset and the gain of each tile's contrast."""
    tiles = inside * (tiles - tiles @ inside.swapaxes(1, 2) / inside.sum(2, keepdims=True))
    return np.asarray(tiles / (np.linalg.norm(tiles[:, :1], axis=2, keepdims=True) + 0.01))


def _solve(tiles: _Tiles, prior: Floats, unknowns: Floats) -> tuple[Floats, Floats]:
    """A tile weighs by how alike it becomes, which leaves little to things above the ground."""
    rows = tiles.jacobian.reshape(-1, len(unknowns))
    bent = (tiles.bend @ tiles.jacobian).reshape(rows.shape)
    least = _LEAST_MISS**2 * np.einsum("nii->n", tiles.bend) + 1e-3
    step = np.zeros_like(unknowns)
    for _ in range(5):
        gains = (rows @ step * (2 * tiles.pull.ravel() - bent @ step)).reshape(-1, 2).sum(1)
        unlike = np.maximum(tiles.unlike - gains, tiles.unlike / 4)
        weights = np.repeat(_SAMPLES * (1 - unlike / 2).clip(0) ** 2 / (unlike + least), 2)
        normal = prior + rows.T * weights @ bent
        pull = rows.T @ (weights * tiles.pull.ravel()) - prior @ unknowns
        step += np.linalg.solve(normal, pull - normal @ step)
    return unknowns + step, normal
