"""How far a score would move on other drives. Frames of one drive are too alike to resample."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.metrics.evaluation import Evaluation

CONFIDENCE = 0.95
MAX_RESAMPLES = 100_000


class Interval(NamedTuple):
    """A score and its 95% percentile interval. The ends are NaN with a single drive."""

    value: float
    low: float
    high: float


def intervals(evaluation: Evaluation, resamples: int = 200, seed: int = 0) -> dict[str, Interval]:
    """An interval for each of `Scores.figures`, such as "mAP" and "IoU/drivable"."""
    drives = list(evaluation.frame_counts)
    return _resample(lambda repeats: evaluation.scores(repeats).figures(), drives, resamples, seed)


def differences(
    first: Evaluation, second: Evaluation, resamples: int = 200, seed: int = 0
) -> dict[str, Interval]:
    """The same for `first` minus `second`, with both scored on the same choice of drives."""
    if first.frame_counts != second.frame_counts:
        raise Error("a paired interval needs two evaluations of the same drives and frames")

    def difference(repeats: Mapping[Hashable, int]) -> dict[str, float]:
        ours, theirs = first.scores(repeats).figures(), second.scores(repeats).figures()
        return {name: ours[name] - theirs[name] for name in ours if name in theirs}

    return _resample(difference, list(first.frame_counts), resamples, seed)


def _resample(
    figures: Callable[[Mapping[Hashable, int]], dict[str, float]],
    drives: Sequence[Hashable],
    resamples: int,
    seed: int,
) -> dict[str, Interval]:
    resamples = checks.whole("resamples", resamples, 2, MAX_RESAMPLES)
    values = figures(dict.fromkeys(drives, 1))
    chances = np.full(len(drives), 1 / len(drives))
    draws = np.random.default_rng(seed).multinomial(len(drives), chances, resamples).tolist()
    samples = [figures(dict(zip(drives, draw, strict=True))) for draw in draws if len(drives) > 1]
    tails = (1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2
    result = {}
    for name, value in values.items():
        known = [sample[name] for sample in samples if not math.isnan(sample[name])]
        low, high = np.quantile(known, tails).tolist() if known else (math.nan, math.nan)
        result[name] = Interval(value, low, high)
    return result
