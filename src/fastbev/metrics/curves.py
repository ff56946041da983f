"""Precision and errors against recall, sampled and averaged as nuscenes-devkit does."""

import numpy as np

from fastbev.geometry.checks import Bools, Floats
from fastbev.metrics.rules import MIN_PRECISION, MIN_RECALL

RECALLS = np.linspace(0, 1, 101)
_FIRST = round(100 * MIN_RECALL) + 1


def precision_curve(hits: Bools, label_count: int) -> Floats:
    """The precision at each of RECALLS, for detections with the best first."""
    if not hits.any():
        return np.zeros_like(RECALLS)
    found = np.cumsum(hits, dtype=np.float64)
    precision = found / np.arange(1, len(hits) + 1)
    return np.asarray(np.interp(RECALLS, found / label_count, precision, right=0))


def average_precision(precision: Floats) -> float:
    return float(np.maximum(precision[_FIRST:] - MIN_PRECISION, 0).mean() / (1 - MIN_PRECISION))


def mean_errors(hits: Bools, scores: Floats, errors: Floats, label_count: int) -> Floats:
    """For each column of the hits' `errors`, its running mean averaged over the recalls reached.

    It is 1 where recall stays below MIN_RECALL, or where no hit has a value.
    """
    result = np.ones(errors.shape[1])
    if not hits.any():
        return result
    cutoffs = np.interp(RECALLS, np.cumsum(hits) / label_count, scores, right=0)
    cutoffs = np.trim_zeros(cutoffs[_FIRST:], "b")
    for index, column in enumerate(errors.T):
        known = np.cumsum(~np.isnan(column))
        if len(cutoffs) and known[-1]:
            running = np.nancumsum(column) / np.maximum(known, 1)
            result[index] = np.interp(cutoffs[::-1], scores[hits][::-1], running[::-1]).mean()
    return result
