"""The one smooth field of shifts that most patches agree on.

Two views of a plane differ by a homography. A single patch of a repeated pattern fits in many
places, and one on a car fits in a wrong place, but neither persuades the others.
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from fastbev.calibration.correlation import UNSEEN, Patches, support
from fastbev.geometry.checks import Bools, Floats

MIN_SCORE = 0.55  # the correlation of a match
PEAKS = 4  # tried for each patch
GUESSES = 1500
POLISHED = 6
MAX_STRAIN = 0.45  # past this, patches would be too deformed to match
RIVAL_SHARE = 0.9
RIVAL_DISTANCE = 3.0  # cells


@dataclass(frozen=True, eq=False)
class Field:
    """Shifts over the lattice, in cells: a homography, to first order."""

    origin: Floats
    span: float
    terms: Floats

    def __call__(self, cells: Floats) -> Floats:
        return np.asarray(_basis((cells - self.origin) / self.span) @ self.terms)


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
    return Field(origin, span, np.linalg.solve(normal + np.diag(damping), wanted))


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
