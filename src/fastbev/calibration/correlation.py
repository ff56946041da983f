"""Correlating patches of two pictures, and the one smooth field of shifts that most agree on.

Two views of a plane differ by a homography. A single patch of a repeated pattern fits in many
places, and one on a car fits in a wrong place, but neither persuades the others.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from fastbev.calibration.overlaps import Singles
from fastbev.geometry.checks import Bools, Floats, Integers

MIN_CONTRAST = 0.008  # in log brightness: about one grey level of a mid grey
MIN_SEEN = 0.6  # of a patch
SHARP = 0.07  # the least by which a corner's score falls within three cells
UNSEEN = -2.0  # the score of a shift that leaves the second picture

MIN_SCORE = 0.55  # the correlation of a match
PEAKS = 4  # tried for each patch
GUESSES = 1500
POLISHED = 6
MAX_STRAIN = 0.45  # past this, patches would be too deformed to match
RIVAL_SHARE = 0.9
RIVAL_DISTANCE = 3.0  # cells

Field = Callable[[Floats], Floats]  # cells of the lattice to shifts: a homography, to first order


@dataclass(frozen=True, eq=False)
class Patches:
    """The patches that have texture. Lengths are in cells."""

    centres: Integers  # (n, 2)
    scores: Singles  # (n, 2 reach + 1, 2 reach + 1): the correlation at each shift
    weights: Floats  # (n, 2, 2): the identity for a corner; a line fixes only one direction

    def __len__(self) -> int:
        return len(self.centres)

    @property
    def reach(self) -> int:
        return int(self.scores.shape[1]) // 2

    def only(self, kept: Bools) -> "Patches":
        return Patches(self.centres[kept], self.scores[kept], self.weights[kept])

    def as_matched(self, shifts: Floats) -> "Patches":
        """Makes lines of the corners that match as well a little way off: they were noise."""
        steps = np.argwhere(np.ones((9, 9))) - 4
        ring = steps[np.abs(steps).max(axis=-1) >= 3, None]
        peaks, scores = self.peaks_near(shifts, 1)
        is_sharp = scores - self.scores_at(np.rint(peaks) + ring).max(axis=0) >= SHARP
        across = np.linalg.eigh(self.weights)[1][..., 1:]
        lines = across @ across.swapaxes(1, 2)
        return replace(self, weights=np.where(is_sharp[:, None, None], self.weights, lines))

    def scores_at(self, shifts: Floats | Integers) -> Floats:
        """(..., n) for shifts (..., n, 2)."""
        at = np.rint(shifts).astype(np.int64)
        rows, columns = np.moveaxis(at.clip(-self.reach, self.reach) + self.reach, -1, 0)
        found = self.scores[np.arange(len(self)), rows, columns]
        return np.where(np.abs(at).max(axis=-1) <= self.reach, found, UNSEEN)

    def peaks_near(self, shifts: Floats, radius: int) -> tuple[Floats, Floats]:
        """Each patch's best shift (n, 2) around the given one, between cells, and its score."""
        steps = np.arange(-radius, radius + 1)
        around = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 1, 2)
        tried = np.rint(shifts) + around
        # Along a line every shift is as good, so the nearest is taken.
        best = (self.scores_at(tried) - 0.004 * (around**2).sum(axis=-1)).argmax(axis=0)
        peaks = tried[best, np.arange(len(self))]
        near = np.stack(np.meshgrid([-1, 0, 1], [-1, 0, 1], indexing="ij"), axis=-1)
        s = self.scores_at(peaks + near[:, :, None])
        slope = np.stack([s[2, 1] - s[0, 1], s[1, 2] - s[1, 0]], axis=-1) / 2
        twist = (s[0, 2] + s[2, 0] - s[0, 0] - s[2, 2]) / 4
        bend = [[2 * s[1, 1] - s[0, 1] - s[2, 1], twist], [twist, 2 * s[1, 1] - s[1, 0] - s[1, 2]]]
        inverse = np.linalg.pinv(np.transpose(bend, (2, 0, 1)), 0.1, hermitian=True)
        step = np.einsum("nij,nj->ni", inverse, slope)
        is_peak = (s.min(axis=(0, 1)) > UNSEEN) & (np.abs(step).max(axis=-1) <= 1)
        return peaks + step.clip(-1, 1), np.where(is_peak, s[1, 1], 0.0)


def support(scores: Floats) -> Floats:
    """From 0 for a correlation that chance gives, to 1."""
    return np.asarray(((scores - 0.4) / 0.6).clip(0, 1) ** 2)


def textured(detail: Singles, centres: Integers, half: int) -> Bools:
    """Whether each patch has more than noise in it."""
    power = cv2.blur(detail**2, (2 * half + 1,) * 2)
    return np.asarray(power[centres[:, 0], centres[:, 1]] > MIN_CONTRAST**2)


def place_patches(shared: Bools, half: int, most: int) -> Integers:
    """The centres (n, 2) of about `most` patches at most, spread over what both cameras see."""
    inside = cv2.blur(shared.astype(np.float32), (2 * half + 1,) * 2) >= MIN_SEEN
    stride = max(half, math.ceil(math.sqrt(inside.sum() / most)))
    return np.argwhere(inside[::stride, ::stride]) * stride


def correlate(
    first: tuple[Singles, Bools],
    second: tuple[Singles, Bools],
    centres: Integers,
    half: int,
    reach: int,
) -> Patches:
    """Each picture is its detail, which is 0 where unseen, and where it is seen."""
    margin = half + reach
    one, one_seen, other, other_seen = (
        np.pad(layer.astype(np.float32), margin) for layer in (*first, *second)
    )
    kept, scores, weights = [], [], []
    for row, column in centres + margin:
        patch = np.s_[row - half : row + half + 1, column - half : column + half + 1]
        window = np.s_[row - margin : row + margin + 1, column - margin : column + margin + 1]
        detail, seen = one[patch], one_seen[patch]
        floor = MIN_CONTRAST**2 * seen.sum()
        if (detail**2).sum() <= floor:
            continue
        product, own, theirs, count = (
            cv2.matchTemplate(large, small, cv2.TM_CCORR)
            for large, small in (
                (other[window], detail),
                (other_seen[window], detail**2),
                (other[window] ** 2, seen),
                (other_seen[window], seen),
            )
        )
        score = product / np.sqrt(np.maximum(own, floor) * np.maximum(theirs, floor))
        scores.append(np.where(count >= MIN_SEEN * seen.sum(), score, UNSEEN))
        weights.append(_directions(detail, seen))
        kept.append((row - margin, column - margin))
    return Patches(
        np.array(kept, np.int64).reshape(-1, 2),
        np.array(scores, np.float32).reshape(-1, 2 * reach + 1, 2 * reach + 1),
        np.array(weights).reshape(-1, 2, 2),
    )


def _directions(detail: Singles, seen: Singles) -> Floats:
    inner = cv2.erode(seen, np.ones((3, 3), np.uint8))
    slopes = (np.array(np.gradient(detail)) * inner).reshape(2, -1).astype(np.float64)
    strengths, axes = np.linalg.eigh(slopes @ slopes.T)
    # Noise and jagged edges give even a straight line a little strength along itself.
    lesser = np.clip((strengths[0] / (strengths[1] + 1e-12) - 0.08) / 0.25, 0, 1)
    return np.asarray(axes * (lesser, 1.0) @ axes.T)


@dataclass(frozen=True, eq=False)
class Consensus:
    field: Field
    shifts: Floats  # (n, 2), of every patch
    agreeing: Bools
    support: float
    repeats: bool = False  # a quite different field fits as well


def find_consensus(patches: Patches) -> Consensus | None:
    guesses = _guesses(patches)
    if not len(guesses):
        return None
    square = np.ones((3, 3), np.uint8)
    spread = np.array([cv2.dilate(scores, square) for scores in patches.scores], np.float32)
    merit = support(replace(patches, scores=spread).scores_at(guesses)).sum(axis=-1)
    # Of equally good fields the least is taken, which matters along lines.
    merit *= 1 - 0.1 * np.linalg.norm(guesses, axis=-1).mean(axis=-1) / patches.reach
    found: list[Consensus] = []
    while len(found) < POLISHED and merit.max() > 0:
        guess = guesses[merit.argmax()]
        found.append(settle(patches, guess))
        merit[_distance(patches, guesses - guess).mean(axis=-1) < RIVAL_DISTANCE] = 0
    if not found:
        return None
    best = max(found, key=lambda one: one.support)
    return replace(best, repeats=any(_rivals(patches, best, other) for other in found))


def settle(patches: Patches, shifts: Floats, radius: int = 2) -> Consensus:
    """Moves a guess (n, 2) onto the peaks near it."""
    centres = patches.centres.astype(np.float64)
    for _ in range(4):
        peaks, scores = patches.peaks_near(shifts, radius)
        trust = support(scores) / (1 + _distance(patches, peaks - shifts) ** 2)
        field = fit_field(centres, peaks, patches.weights * trust[:, None, None])
        # A patch that found nothing follows the others.
        shifts = field(centres)
    peaks, scores = patches.peaks_near(shifts, radius)
    agreeing = (scores >= MIN_SCORE) & (_distance(patches, peaks - shifts) <= 0.75 * radius)
    shifts = shifts + np.einsum("nij,nj->ni", patches.weights, peaks - shifts)
    return Consensus(field, shifts, agreeing, float(support(scores)[agreeing].sum()))


def fit_field(cells: Floats, shifts: Floats, weights: Floats) -> Field:
    """Least squares, with what the weights (n, 2, 2) leave open kept at 0."""
    origin, span = cells.mean(axis=0), float(np.ptp(cells, axis=0).max()) / 2 + 1
    basis = _basis((cells - origin) / span)
    normal = np.einsum("nia,nij,njb->ab", basis, weights, basis)
    wanted = np.einsum("nia,nij,nj->a", basis, weights, shifts)
    damping = 1e-9 + 2e-4 * weights.trace(axis1=1, axis2=2).sum() * np.array([2] * 2 + [1] * 6)
    terms = np.linalg.solve(normal + np.diag(damping), wanted)
    return lambda at: _basis((at - origin) / span) @ terms


def _basis(xy: Floats) -> Floats:
    x, y = np.moveaxis(xy, -1, 0)
    one, zero = np.ones_like(x), np.zeros_like(x)
    along_x = np.stack([one, zero, x, y, zero, zero, x * x, x * y], axis=-1)
    along_y = np.stack([zero, one, zero, zero, x, y, x * y, y * y], axis=-1)
    return np.stack([along_x, along_y], axis=-2)


def _distance(patches: Patches, shifts: Floats) -> Floats:
    """The lengths of shifts (..., n, 2), leaving out what runs along a line."""
    (xx, xy), (_, yy) = patches.weights.transpose(1, 2, 0)
    x, y = np.moveaxis(shifts, -1, 0)
    return np.asarray(np.sqrt(np.abs(xx * x * x + 2 * xy * x * y + yy * y * y)))


def _guesses(patches: Patches) -> Floats:
    """Fields (k, n, 2): each peak as a plain shift, and affine ones through three peaks."""
    owners, peaks = [], []
    for index, scores in enumerate(patches.scores):
        is_peak = (scores >= MIN_SCORE) & (scores == cv2.dilate(scores, np.ones((5, 5), np.uint8)))
        at = np.argwhere(is_peak) - patches.reach
        order = np.argsort(0.002 * np.hypot(*at.T) - scores[is_peak], kind="stable")[:PEAKS]
        owners += [index] * len(order)
        peaks += list(at[order])
    if not peaks:
        return np.empty((0, len(patches), 2))
    shifts = np.array(peaks, np.float64)
    places = np.column_stack([patches.centres, np.ones(len(patches))])
    triples = np.random.default_rng(0).integers(len(shifts), size=(8 * GUESSES, 3))
    corners = places[np.array(owners)[triples]]
    wide = np.abs(np.linalg.det(corners)) > 1
    affine = np.linalg.solve(corners[wide], shifts[triples[wide]])
    affine = affine[np.abs(affine[:, :2]).max(axis=(1, 2), initial=0) <= MAX_STRAIN][:GUESSES]
    plain = np.unique(np.vstack([shifts, (0, 0)]), axis=0)[:, None].repeat(len(patches), axis=1)
    return np.concatenate([plain, places @ affine])


def _rivals(patches: Patches, best: Consensus, other: Consensus) -> bool:
    """Compared where both are in view, since the larger shift loses patches at the edge."""
    judged = best.agreeing & (patches.scores_at(other.shifts) > UNSEEN)
    if 2 * judged.sum() <= best.agreeing.sum():
        return False
    apart = np.median(_distance(patches, other.shifts - best.shifts)[judged])
    ours, theirs = (support(patches.scores_at(one.shifts))[judged].sum() for one in (best, other))
    return bool(apart >= RIVAL_DISTANCE and theirs >= RIVAL_SHARE * ours)
