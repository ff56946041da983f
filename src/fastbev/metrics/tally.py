"""Scoring a model's predictions against data whose classes may differ from its own."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fastbev.data import UNKNOWN, Frame, Labels
from fastbev.data.frame import Segmentation
from fastbev.data.source import Source, among, renumbering, require_among
from fastbev.errors import Error
from fastbev.geometry import Grid, checks
from fastbev.geometry.checks import Floats, Integers
from fastbev.metrics.evaluation import Evaluation
from fastbev.metrics.matching import Detections
from fastbev.metrics.rules import MAX_DETECTIONS


class Predictor(Protocol):
    """A model or a bundle."""

    classes: tuple[str, ...]
    map_classes: tuple[str, ...]
    grid: Grid


class Prediction(NamedTuple):
    """Of a batch of frames, with scores falling. A row with a score of 0 holds no object."""

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    classes: Integers
    segmentation: NDArray[np.bool_]
    had_history: bool


class Truth(NamedTuple):
    """Of one frame, in the classes of its source."""

    subject: str
    drive: str
    world_from_ego: Floats
    labels: Labels | None
    maps: Mapping[Grid, Segmentation]


@dataclass(frozen=True)
class Scored:
    evaluation: Evaluation
    frames_with_history: int


class Tally:
    """Adds predictions to an Evaluation, matching the model's classes to the data's by name."""

    def __init__(self, model: Predictor, source: Source, classes: Sequence[str] = ()) -> None:
        require_among(classes, model.classes, "the model")
        require_among(classes, source.classes, source.name)
        # In the data's order, and as the model spells them.
        known = (model.classes[i] for i in renumbering(source.classes, model.classes) if i >= 0)
        scored = among(list(dict.fromkeys(known)), classes or model.classes)
        layers = among(model.map_classes, source.map_classes)
        self.evaluation = Evaluation(scored, layers)
        self._anything_labelled, self._with_history, self._source = False, 0, source.name
        self._grid, self._names, self._chosen = model.grid, source.classes, bool(classes)
        self._from_model = renumbering(model.classes, scored)
        self._from_data = renumbering(source.classes, scored)
        self._model_layers = [model.map_classes.index(name) for name in layers]
        self._data_layers = renumbering(layers, source.map_classes)[:-1].tolist()

    def add(self, prediction: Prediction, truths: Iterable[Truth]) -> None:
        for index, truth in enumerate(truths):
            classes = self._from_model[prediction.classes[index]]
            scores = prediction.scores[index]
            rows = np.flatnonzero((scores != 0) & (classes >= 0))[:MAX_DETECTIONS]
            true_map = truth.maps[self._grid][self._data_layers] if self._data_layers else None
            has_map = true_map is not None and bool((true_map != UNKNOWN).any())
            self._anything_labelled |= truth.labels is not None or has_map
            self._with_history += prediction.had_history
            with checks.about(truth.subject):
                self.evaluation.add(
                    truth.drive,
                    Detections(prediction.boxes[index, rows], scores[rows], classes[rows]),
                    None if truth.labels is None else self._renumbered(truth.labels),
                    prediction.segmentation[index, self._model_layers],
                    true_map,
                    world_from_ego=truth.world_from_ego,
                )

    def scored(self) -> Scored:
        if not self._anything_labelled:
            raise Error(f"{self._source} has no labels or maps to score the model against")
        return Scored(self.evaluation, self._with_history)

    def _renumbered(self, labels: Labels) -> Labels:
        classes = self._from_data[labels.classes]
        if np.array_equal(classes, labels.classes):
            return labels
        if (classes < 0).any() and not self._chosen:
            name = self._names[labels.classes[classes.argmin()]]
            raise Error(
                f"the model does not know the class {name!r}: choose some with --class, "
                "or give it one of the model's names with --rename"
            )
        rows = np.flatnonzero(classes >= 0)
        attributes = labels.attributes and tuple(labels.attributes[row] for row in rows)
        kept = labels.boxes[rows], classes[rows], labels.observed[rows]
        return Labels(*kept, attributes=attributes or None, bicycle_racks=labels.bicycle_racks)


def stored_truth(model: Predictor, source: Source, index: int, frame: Frame) -> Truth:
    """Of the frame at that index of the source's data set."""
    maps = {}
    if source.dataset is not None and among(model.map_classes, source.map_classes):
        maps[model.grid] = source.dataset.segmentation(index, model.grid.points()[0, ..., :2])
    return Truth(source.subject(frame.name), frame.drive, frame.world_from_ego, frame.labels, maps)
