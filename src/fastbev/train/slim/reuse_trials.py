"""Running a recording with reuse, and comparing that with the same bundle without."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx

from fastbev.data import Frame, Labels
from fastbev.data.source import renumbering
from fastbev.evaluate.bundles import prediction_of
from fastbev.evaluate.tally import Found, Prediction, Truth
from fastbev.geometry import Grid, poses
from fastbev.geometry.checks import Floats
from fastbev.metrics import Interval
from fastbev.metrics.scores import mean
from fastbev.nn.reuse import Costs, ReuseSettings
from fastbev.ops import newly_in_view, warp
from fastbev.runtime import Bundle, Result
from fastbev.train.slim import reuse_objects as objects
from fastbev.train.slim.accuracy import (
    Accuracy,
    Teaching,
    accuracy,
    relative_change,
    unlabelled_figures,
)
from fastbev.train.slim.reuse_recording import Recording, Run, Take

STRETCH_FRAMES = 20
_LEAST_DRIVES = 4  # with fewer, intervals resample stretches of them
_RESAMPLES = 100
_LIKENESS_PAIRS = 80
_SUMMED_AXES = {"Conv": slice(1, None), "MatMul": slice(-2, -1)}  # of the weights


@dataclass(frozen=True)
class Trial:
    settings: ReuseSettings
    shares: Floats  # for each frame, the multiply-adds that were run over the full graph's
    scores: dict[str, float]  # mAP and IoU
    changes: dict[str, Interval]  # in those, relative
    jitters: Sequence[objects.Jitter]  # without reuse, and with
    appearances: Sequence[objects.Appearance]

    @property
    def saving(self) -> float:
        return 1 - float(self.shares.mean())

    @property
    def delayed(self) -> list[objects.Appearance]:
        return [each for each in self.appearances if each.delay > 0]

    def loss(self, figure: str) -> float:
        """Relative. It is 0 for a figure that the model lacks, and NaN if it scores nothing."""
        return -self.changes[figure].value if figure in self.changes else 0.0


class Likeness(NamedTuple):
    """Of two consecutive BEV maps, over the cells that both cover."""

    speed: float  # m/s
    cosine: float
    difference: float  # its norm over the later map's
    aligned_cosine: float
    aligned_difference: float


class Baseline:
    """What a recording gave with reuse off. Where there are no labels, that is the truth."""

    def __init__(self, bundle: Bundle, recording: Recording) -> None:
        self.recording, self.costs, self._bundle = recording, exported_costs(bundle), bundle
        truths = [take.truth for take in recording.takes]
        drives = list(objects.drives_of(truths))
        self.by_stretches = len(drives) < _LEAST_DRIVES
        self._scored = list(_in_stretches(truths, drives)) if self.by_stretches else truths
        predictions = [prediction_of(take.result) for take in recording.takes]
        found = self._found(predictions)
        self.agreement = unlabelled_figures(bundle, recording.source, found)
        self._teaching = Teaching(bundle.grid, found, self.agreement)
        self.accuracy = self._accuracy(predictions)
        self._tracked = objects.with_tracks([self._relabelled(take) for take in recording.takes])
        self._sightings = objects.sightings(predictions, self._tracked)
        self.scores = self._scores(self.accuracy)

    def compare(self, settings: ReuseSettings, runs: Sequence[Run]) -> Trial:
        predictions, costs = [prediction_of(run.result) for run in runs], self.costs._asdict()
        executed = [sum(costs[name] * count for name, count in run.calls.items()) for run in runs]
        scored, sightings = (
            self._accuracy(predictions),
            objects.sightings(predictions, self._tracked),
        )
        return Trial(
            settings,
            np.array(executed) / self.costs.heads,
            self._scores(scored),
            {name: relative_change(figure, self.accuracy[name]) for name, figure in scored.items()},
            objects.jitters(self._tracked, self._sightings, sightings),
            objects.appearances(self._tracked, self._sightings, sightings),
        )

    def _scores(self, scored: Accuracy) -> dict[str, float]:
        """A few short drives may lack a class, which would count as 0 in mAP."""
        labels = [truth.labels for truth in self._tracked if truth.labels is not None]
        present = {self._bundle.classes[n] for each in labels for n in each.classes[each.observed]}
        scores = {name: figure["value"] for name, figure in scored.items()}
        if "mAP" not in self.agreement:
            scores["mAP"] = mean(ap for n, ap in scored["mAP"]["classes"].items() if n in present)
        return scores

    def _found(self, predictions: Sequence[Prediction]) -> list[Found]:
        return [(each, [truth]) for each, truth in zip(predictions, self._scored, strict=True)]

    def _accuracy(self, predictions: Sequence[Prediction]) -> Accuracy:
        found, source = self._found(predictions), self.recording.source
        return accuracy(self._bundle, found, source, _RESAMPLES, self._teaching)

    def _relabelled(self, take: Take) -> Truth:
        """In the bundle's classes."""
        labels = take.truth.labels
        if "mAP" in self.agreement:
            labels = _detected(take.result)
        elif labels is not None:
            numbers = renumbering(self.recording.source.classes, self._bundle.classes)
            rows = numbers[labels.classes] >= 0
            kept = labels.boxes[rows], numbers[labels.classes[rows]], labels.observed[rows]
            labels = Labels(*kept, None if labels.tracks is None else labels.tracks[rows])
        return take.truth._replace(labels=labels)


def exported_costs(bundle: Bundle) -> Costs:
    """Of the convolutions and matrix products in the very graphs that an engine runs."""

    def counted(name: str) -> int:
        model = onnx.load_from_string(bundle.entry(f"{name}.onnx"))
        graph = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True).graph
        shapes = {each.name: list(each.dims) for each in graph.initializer} | {
            each.name: [size.dim_value for size in each.type.tensor_type.shape.dim]
            for each in (*graph.value_info, *graph.output)
        }
        return sum(
            math.prod(shapes[node.output[0]] + shapes[node.input[1]][_SUMMED_AXES[node.op_type]])
            for node in graph.node
            if node.op_type in _SUMMED_AXES
        )

    return Costs(*map(counted, Costs._fields))


def speeds(recording: Recording) -> Floats:
    """Of the vehicle, in m/s, since the frame before. NaN where there is none."""
    pairs = itertools.pairwise(recording.takes)
    return np.array([math.nan, *(_speed(before.frame, now.frame) for before, now in pairs)])


def likeness(recording: Recording, grid: Grid) -> list[Likeness]:
    """For some pairs of frames, evenly spread."""
    takes, moving, found = recording.takes, speeds(recording), []
    usable = np.flatnonzero(np.isfinite(moving))
    for index in usable[:: max(len(usable) // _LIKENESS_PAIRS, 1)]:
        pair = takes[index - 1], takes[index]
        before, now = (take.bev().astype(np.float32) for take in pair)
        motion = poses.inverse(pair[1].frame.world_from_ego) @ pair[0].frame.world_from_ego
        aligned = np.moveaxis(warp(np.moveaxis(before, -1, 0)[None], grid, motion)[0], 0, -1)
        both = ~np.asarray(newly_in_view(grid, motion), bool).reshape(now.shape[:2])
        figures = *_alike(before[both], now[both]), *_alike(aligned[both], now[both])
        found.append(Likeness(float(moving[index]), *figures))
    return found


def _speed(before: Frame, now: Frame) -> float:
    seconds = (now.stamp_ns - before.stamp_ns) / 1e9
    if before.drive != now.drive or seconds <= 0:
        return math.nan
    return math.dist(before.world_from_ego[:2, 3], now.world_from_ego[:2, 3]) / seconds


def _alike(before: Floats, now: Floats) -> tuple[float, float]:
    old, new, gap = (
        max(float(np.linalg.norm(each)), 1e-12) for each in (before, now, now - before)
    )
    return float(np.vdot(before, now)) / (old * new), gap / new


def _in_stretches(truths: Sequence[Truth], drives: Sequence[range]) -> Iterator[Truth]:
    for frames in drives:
        for number, index in enumerate(frames):
            yield truths[index]._replace(drive=f"{frames.start}+{number // STRETCH_FRAMES}")


def _detected(result: Result) -> Labels:
    rows = result.scores >= objects.DETECTED
    kinds = result.labels[rows].astype(np.int64)
    return Labels(result.boxes[rows].astype(np.float64), kinds, np.ones(len(kinds), bool))
