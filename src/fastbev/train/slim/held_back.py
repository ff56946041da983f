"""The frames that judge every step, and each model's accuracy and cost on them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from fastbev.data import UNKNOWN, Labels
from fastbev.data.frame import Segmentation
from fastbev.data.layouts import Source, among
from fastbev.evaluate import Found, HostPrediction, Predictor, Truth, tally
from fastbev.evaluate.models import Compiled, Scene, Viewer, simulated_scenes
from fastbev.evaluate.scoring import on_stored, over_the_cores, predictions
from fastbev.geometry import Grid
from fastbev.metrics import Evaluation, Scores
from fastbev.metrics.report import CONFIDENCE, Interval
from fastbev.nn.interface import Model
from fastbev.runtime import Bundle
from fastbev.train.optimiser import placed
from fastbev.train.slim.cost import cost
from fastbev.train.slim.data import Part
from fastbev.train.slim.folder import RunFolder
from fastbev.train.slim.settings import SlimSettings

FIGURES = "mAP", "IoU"
LEAST_TEACHER_SCORE = 0.3  # from which a teacher's box stands in for a label

# By figure: its "value", the bootstrap's "samples", and its value for each of the "classes".
Accuracy = dict[str, dict[str, Any]]

MAX_KEPT_BYTES = 3 << 30

TEACHER = "teacher"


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
    """Against labels, or else as agreement with the teacher.

    Every call resamples the same drives alike, so that any two results can be paired.
    """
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
        scored = tally(model, paired, own)
        result |= _resampled(scored.evaluation, taught, resamples, agreement=True)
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
            yield truth._replace(labels=sure_labels(prediction, index), maps={grid: marked})


def sure_labels(prediction: HostPrediction, index: int) -> Labels:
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


class Rendered:
    """The scoring seeds' frames, kept on the host for every step and run that shares this object.

    Only the latest rig's are kept, and none that would pass `MAX_KEPT_BYTES`.
    """

    def __init__(self) -> None:
        self._key: tuple[Viewer, int] | None = None
        self._grids: list[Grid] = []
        self._scenes: list[Scene] = []

    def scenes(
        self,
        viewer: Viewer,
        device: torch.device,
        frames: int,
        grids: Sequence[Grid],
        compiled: Compiled | None = None,
    ) -> Iterable[Scene]:
        """With maps on all of `grids`. `device` renders any that are not at hand."""
        if self._key == (viewer, frames) and set(grids) <= set(self._grids):
            return self._scenes
        grids = list(dict.fromkeys(grids))
        scenes = simulated_scenes(viewer, device, frames, grids, compiled)
        if frames * sum(3 * c.width * c.height for c in viewer.rig) > MAX_KEPT_BYTES:
            return scenes
        self._key, self._scenes = None, []
        self._scenes = [(moment.to(torch.device("cpu")), truths) for moment, truths in scenes]
        self._key, self._grids = (viewer, frames), grids
        return self._scenes


@dataclass
class HeldBack:
    """Stored frames are read again for each model, so that any number of them fit."""

    part: Part
    frames: int  # of the simulator
    device: torch.device
    any_rig: bool
    compiled: Compiled | None
    rendered: Rendered

    def found_by(self, subject: Model | Bundle) -> list[Found]:
        """A model runs folded on the device, and a bundle on ONNX Runtime and the CPU."""
        part, device = self.part, "cpu"
        if not isinstance(subject, Bundle):
            device = str(self.device)
            subject = placed(subject.fold(), self.device)
        elif part.source.dataset is not None:
            drives = (part.chosen(drive).source for drive in part.drives)
            jobs = (partial(on_stored, subject, each, any_rig=self.any_rig) for each in drives)
            return list(over_the_cores(jobs))
        render = partial(
            self.rendered.scenes, device=self.device, frames=self.frames, compiled=self.compiled
        )
        return list(predictions(subject, part.source, device, any_rig=self.any_rig, render=render))


class Judge:
    """Writes the records `NAME.cost` and `NAME.accuracy`, unless they are there.

    A model's predictions wait for `start_counting`, since a busy thread would slow the eager
    passes and timings that follow, but hardly a training step that is replayed.
    """

    def __init__(
        self, teacher: Model, held_back: HeldBack, folder: RunFolder, settings: SlimSettings
    ) -> None:
        self._teacher, self._held_back, self._source = teacher, held_back, held_back.part.source
        self._folder, self._settings = folder, settings
        self._waiting: dict[str, Callable[[], None]] = {}
        self._counting: dict[str, Future[None]] = {}
        self._thread = ThreadPoolExecutor(1)

    @property
    def agreement(self) -> Sequence[str]:
        """The figures that are agreement with the teacher, for want of labels."""
        if not self._folder.has("truth"):
            figures = unlabelled_figures(self._teacher, self._source, self._by_teacher)
            self._folder.write("truth", {"agreement": figures})
        return list(self._folder.read("truth")["agreement"])

    def measure(self, name: str, model: Callable[[], Model]) -> None:
        if not self._folder.has(f"{name}.cost"):
            self._wait()
            measured = cost(model(), self._held_back.device, self._settings.batch)
            self._folder.write(f"{name}.cost", asdict(measured))

    def score(self, name: str, opened: Callable[[], Model | Bundle]) -> None:
        if name in self._waiting | self._counting or self._folder.has(f"{name}.accuracy"):
            return
        model, agreement = opened(), self.agreement
        teaching = Teaching(self._teacher.grid, self._by_teacher, agreement) if agreement else None
        found = self._by_teacher if name == TEACHER else self._held_back.found_by(model)
        count = partial(accuracy, model, found, self._source, self._settings.resamples, teaching)
        self._waiting[name] = lambda: self._folder.write(f"{name}.accuracy", count())

    def start_counting(self) -> None:
        self._counting |= {name: self._thread.submit(job) for name, job in self._waiting.items()}
        self._waiting.clear()

    def finish(self) -> None:
        self.start_counting()
        self._wait()

    def abandon(self) -> None:
        """Leaves no thread that would write in the folder."""
        for future in self._counting.values():
            future.cancel()
        self._thread.submit(self._counting.clear).result()

    @cached_property
    def _by_teacher(self) -> list[Found]:
        return self._held_back.found_by(self._teacher)

    def _wait(self) -> None:
        while self._counting:
            self._counting.pop(next(iter(self._counting))).result()
