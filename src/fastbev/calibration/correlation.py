"""Correlating small squares of one picture with another picture of the same lattice."""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np

from fastbev.calibration.overlaps import Singles
from fastbev.geometry.checks import Bools, Floats, Integers

MIN_CONTRAST = 0.008  # in log brightness: about one grey level of a mid grey
MIN_SEEN = 0.6  # of a patch
SHARP = 0.07  # the least by which a corner's score falls within three cells
UNSEEN = -2.0  # the score of a shift that leaves the second picture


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
