"""Accuracy on the held-back frames: against labels, or else as agreement with the teacher."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastbev.data import UNKNOWN, Labels
from fastbev.data.frame import Segmentation
from fastbev.data.source import Source, among
from fastbev.evaluate.tally import Found, Prediction, Predictor, Truth, tally
from fastbev.geometry import Grid
from fastbev.metrics import Evaluation, Scores
from fastbev.metrics.bootstrap import CONFIDENCE, Interval

FIGURES = "mAP", "IoU"
LEAST_TEACHER_SCORE = 0.3  # from which a teacher's box stands in for a label

# By figure: its "value", the bootstrap's "samples", and its value for each of the "classes".
Accuracy = dict[str, dict[str, Any]]


class Teaching(NamedTuple):
    """What the teacher found, and the figures for which that is the truth."""

    grid: Grid
    found: Sequence[Found]
    figures: Sequence[str]


def unlabelled_figures(teacher: Predictor, source: Source, found: Sequence[Found]) -> list[str]:
    """Those that the held-back frames have no truth for."""
    truths = [truth for _, some in found for truth in some]
    layers = [i for i, name in enumerate(source.map_classes) if among([name], teacher.map_classes)]
    wanted = [i for i, name in enumerate(source.classes) if among([name], teacher.classes)]
    boxes = any(t.labels is not None and np.isin(t.labels.classes, wanted).any() for t in truths)
    maps = any((each[layers] != UNKNOWN).any() for t in truths for each in t.maps.values())
    return ["mAP"] * (not boxes) + ["IoU"] * bool(teacher.map_classes and not maps)


def accuracy(
    model: Predictor,
    found: Sequence[Found],
    source: Source,
    resamples: int,
    teaching: Teaching | None = None,
) -> Accuracy:
    """Every call resamples the same drives alike, so that any two results can be paired."""
    taught = teaching.figures if teaching else ()
    result: Accuracy = {}
    if labelled := [name for name in FIGURES if name not in taught]:
        boxless = ((each, [t._replace(labels=None) for t in truths]) for each, truths in found)
        classes = among(model.classes, source.classes)
        scored = tally(model, found if "mAP" in labelled else boxless, source, classes)
        result |= _resampled(scored.evaluation, labelled, resamples, agreement=False)
    if teaching and taught:
        said = {(truth.drive, truth.subject): truth for truth in _said(teaching, model.grid)}
        paired = ((each, [said[t.drive, t.subject] for t in truths]) for each, truths in found)
        own = Source(source.name, None, False, model.classes, model.map_classes)
        result |= _resampled(
            tally(model, paired, own).evaluation, taught, resamples, agreement=True
        )
    return {name: result[name] for name in FIGURES if name in result}


def relative_change(ours: Mapping[str, Any], reference: Mapping[str, Any]) -> Interval:
    """Of one figure, with its paired interval. It is NaN if the reference scores nothing."""
    pairs = zip(ours["samples"], reference["samples"], strict=True)
    changes = [new / old - 1 for new, old in pairs if old and new is not None]
    tails = (1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2
    low, high = np.quantile(changes, tails).tolist() if changes else (math.nan, math.nan)
    known = reference["value"] and ours["value"] is not None
    return Interval(ours["value"] / reference["value"] - 1 if known else math.nan, low, high)


def _resampled(
    evaluation: Evaluation, names: Sequence[str], resamples: int, agreement: bool
) -> Accuracy:
    def figure(scores: Scores, name: str) -> float | None:
        # A class that the teacher never finds is no disagreement.
        ap = scores.mean_ap_of_present if agreement else scores.mean_ap
        value = ap if name == "mAP" else scores.mean_iou
        return None if math.isnan(value) else round(value, 6)

    drives = sorted(evaluation.frame_counts, key=str)
    count = len(drives)
    # The legacy generator is the one whose numbers no release of NumPy will change.
    draws = np.random.RandomState(0).randint(count, size=(resamples * (count > 1), count))
    repeats = (np.bincount(draw, minlength=count).tolist() for draw in draws)
    samples = [evaluation.scores(dict(zip(drives, each, strict=True))) for each in repeats]
    scores = evaluation.scores()
    return {
        name: {
            "value": figure(scores, name),
            "samples": [figure(sample, name) for sample in samples],
            "classes": scores.as_dict()["AP" if name == "mAP" else "IoU"],
            "frames": scores.frames,
            "drives": scores.drives,
        }
        for name in names
        if name == "mAP" or evaluation.map_classes
    }


def _said(teaching: Teaching, grid: Grid) -> Iterator[Truth]:
    for prediction, truths in teaching.found:
        for index, truth in enumerate(truths):
            marked = _on_grid(prediction.segmentation[index], teaching.grid, grid)
            yield truth._replace(labels=_sure(prediction, index), maps={grid: marked})


def _sure(prediction: Prediction, index: int) -> Labels:
    rows = prediction.scores[index] >= LEAST_TEACHER_SCORE
    boxes = prediction.boxes[index, rows].astype(np.float64)
    return Labels(boxes, prediction.classes[index, rows], np.ones(len(boxes), bool))


def _on_grid(layers: np.typing.NDArray[np.bool_], old: Grid, new: Grid) -> Segmentation:
    """From the nearest cell. A student's grid covers the same ground as its teacher's."""
    rows, columns = (
        ((np.arange(after) + 0.5) * before / after).astype(np.int64)
        for before, after in zip(old.shape[1:], new.shape[1:], strict=True)
    )
    return layers[:, rows][..., columns].astype(np.uint8) if len(layers) else layers.view(np.uint8)
