"""How far a model agrees with the labels of the held-back frames, in figures and in plots."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fastbev.adapt.frames import SURE
from fastbev.data import UNKNOWN
from fastbev.data.source import Source
from fastbev.draw.boxes import draw_legend, draw_top_view
from fastbev.evaluate.tally import Found, Predictor, Truth, tally
from fastbev.metrics import Scores
from fastbev.train.slim.folder import Record
from fastbev.train.slim.plots import save

_SHOWN_FRAMES = 3
_SIDE = 500  # pixels of a top view


def agreement(model: Predictor, found: Sequence[Found], source: Source) -> Scores:
    """The usual scores, with the sure labels standing in for the truth."""
    sure = ((prediction, [*map(_sure, truths)]) for prediction, truths in found)
    return tally(model, sure, source).evaluation.scores()


def figures_of(scores: Record) -> dict[str, float]:
    """Those of `Scores.as_dict` that the held-back frames have labels for."""
    boxes = {f"AP {name}": ap for name, ap in scores["AP"].items() if scores["labels"].get(name)}
    maps = {f"IoU {name}": iou for name, iou in scores["IoU"].items()}
    return {name: value for name, value in (boxes | maps).items() if value is not None}


def plot_steps(steps: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """`steps` holds the figures of each, by its title."""
    names = list(next(iter(steps.values())))
    figure = Figure((9, 3.6), dpi=110, layout="constrained")
    axes, width = figure.add_subplot(), 0.8 / len(steps)
    for index, (title, figures) in enumerate(steps.items()):
        places = np.arange(len(names)) + (index + 0.5) * width - 0.4
        bars = axes.bar(places, [figures.get(name, 0) for name in names], width, label=title)
        axes.bar_label(bars, fmt="%.2f", fontsize=7)
    axes.set_xticks(range(len(names)), names, parse_math=False)
    axes.set(ylabel="Agreement with the labels", ylim=(0, 1.05))
    figure.legend(loc="outside lower center", ncols=3, fontsize=8)
    save(figure, path)


def plot_frames(model: Predictor, found: Sequence[Found], path: Path) -> None:
    """Some frames from above: the labels in one row, and the model in the other."""
    chosen = np.unique(np.linspace(0, len(found) - 1, _SHOWN_FRAMES).round().astype(int))
    figure = Figure((4 * len(chosen) + 0.3, 8), dpi=110, layout="constrained")
    panels = figure.subplots(2, len(chosen), squeeze=False)
    for column, (prediction, (truth,)) in enumerate(found[index] for index in chosen):
        labels, sure = _sure(truth).labels, prediction.scores[0] >= SURE
        assert labels is not None
        labels = labels.subset(np.flatnonzero(labels.observed))
        road, blank = truth.maps.get(model.grid), draw_top_view(model.grid, size=_SIDE)
        if road is not None:
            unknown = draw_top_view(model.grid, segmentation=road == UNKNOWN, size=_SIDE) != blank
            blank, road = np.where(unknown.any(-1, keepdims=True), np.uint8(0), blank), road == 1
        above = draw_top_view(model.grid, labels.boxes, labels.classes, road, background=blank)
        boxes, classes = prediction.boxes[0, sure], prediction.classes[0, sure]
        below = draw_top_view(model.grid, boxes, classes, prediction.segmentation[0], size=_SIDE)
        pictures = draw_legend(above, model.classes), below
        for axes, picture, name in zip(
            panels[:, column], pictures, ("Labels", "Model"), strict=True
        ):
            axes.imshow(picture)
            axes.set(xticks=[], yticks=[], ylabel="" if column else name)
    save(figure, path)


def _sure(truth: Truth) -> Truth:
    if (labels := truth.labels) is None or labels.scores is None:
        return truth
    return truth._replace(
        labels=replace(labels, observed=labels.observed & (labels.scores >= SURE))
    )
