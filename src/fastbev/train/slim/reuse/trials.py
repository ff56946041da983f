"""Running a recording with reuse, and comparing that with the same bundle without."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx

from fastbev.data import Labels
from fastbev.data.layouts import renumbering
from fastbev.evaluate import Found, HostPrediction, Truth
from fastbev.evaluate.scoring import prediction_of
from fastbev.geometry import Grid, poses
from fastbev.geometry.boxes import transform_boxes
from fastbev.geometry.checks import Floats
from fastbev.metrics import Interval
from fastbev.metrics.scores import ERROR_THRESHOLD, MOVING, mean
from fastbev.nn.reuse import Costs, ReuseSettings
from fastbev.ops import newly_in_view, warp
from fastbev.runtime import Bundle
from fastbev.train.slim import held_back
from fastbev.train.slim.held_back import Accuracy, Teaching, accuracy, relative_change
from fastbev.train.slim.reuse.recording import FeatureRecording, Replayed, Take

DETECTED = 0.3  # the least score of a box that counts
_MEMORY = 10  # frames for which a track that is out of sight keeps its number

Sightings = list[dict[int, Floats]]  # for each frame, by track: the world x and y of its box

STRETCH_FRAMES = 20
_LEAST_DRIVES = 4  # with fewer, intervals resample stretches of them
_RESAMPLES = 100
_SIMILARITY_PAIRS = 80
_SUMMED_AXES = {"Conv": slice(1, None), "MatMul": slice(-2, -1)}  # of the weights


class Jitter(NamedTuple):
    """Metres that a standing object's box moves in the world from one frame to the next."""

    rms: float
    mean: float
    pairs: int


class Appearance(NamedTuple):
    """Frames count from the start of the drive. None is never."""

    drive: str
    track: int
    without: int | None
    reusing: int | None

    @property
    def delay(self) -> float:
        first, second = (math.inf if n is None else n for n in (self.without, self.reusing))
        return second - first


def with_tracks(truths: Sequence[Truth]) -> list[Truth]:
    """Labels that have no tracks get them from the nearest box of their class a moment before."""
    tracked, numbers = list(truths), itertools.count()
    for frames in drives_of(truths):
        known: dict[int, tuple[int, int, Floats]] = {}  # the last frame, class and place
        for index in frames:
            labels = truths[index].labels
            if labels is None or labels.tracks is not None:
                continue
            known = {track: last for track, last in known.items() if index - last[0] <= _MEMORY}
            places = transform_boxes(labels.boxes, truths[index].world_from_ego)[:, :2]
            tracks = []
            for kind, place in zip(labels.classes, places, strict=True):
                gaps = [
                    (math.dist(place, where), track)
                    for track, (when, what, where) in known.items()
                    if when < index and what == kind
                ]
                gap, track = min(gaps, default=(math.inf, 0))
                tracks.append(track if gap < ERROR_THRESHOLD else next(numbers))
                known[tracks[-1]] = index, kind, place
            labels = replace(labels, tracks=np.array(tracks, np.int64))
            tracked[index] = truths[index]._replace(labels=labels)
    return tracked


def sightings(predictions: Sequence[HostPrediction], truths: Sequence[Truth]) -> Sightings:
    """The labels need tracks, and the classes of the predictions."""
    return [
        {} if truth.labels is None else _matched(prediction, truth.labels, truth.world_from_ego)
        for prediction, truth in zip(predictions, truths, strict=True)
    ]


def jitters(truths: Sequence[Truth], *runs: Sightings) -> list[Jitter]:
    """For each run, over the same objects and frames: those that every run found twice running."""
    moves = []
    for frames in drives_of(truths):
        for before, now in itertools.pairwise(frames):
            for track in _standing(truths[before]) & _standing(truths[now]):
                if all(track in run[before] and track in run[now] for run in runs):
                    moves.append([math.dist(run[before][track], run[now][track]) for run in runs])
    columns = np.reshape(moves, (len(moves), len(runs))).T
    return [Jitter(math.sqrt(mean(each**2)), float(mean(each)), len(each)) for each in columns]


def appearances(
    truths: Sequence[Truth], without: Sightings, reusing: Sightings
) -> list[Appearance]:
    """Every object that either run finds, but not in its drive's first frame."""
    found = []
    for frames in drives_of(truths):
        firsts = [
            {track: index - frames.start for index in reversed(frames) for track in run[index]}
            for run in (without, reusing)
        ]
        found += [
            Appearance(truths[frames.start].drive, track, *(each.get(track) for each in firsts))
            for track in sorted(firsts[0].keys() | firsts[1].keys())
            if any(each.get(track) != 0 for each in firsts)
        ]
    return found


def drives_of(truths: Sequence[Truth]) -> Iterator[range]:
    for _, group in itertools.groupby(range(len(truths)), lambda index: truths[index].drive):
        indices = list(group)
        yield range(indices[0], indices[-1] + 1)


def _matched(
    prediction: HostPrediction, labels: Labels, world_from_ego: Floats
) -> dict[int, Floats]:
    """As the scores match them: the best box first, to the nearest free label of its class."""
    assert labels.tracks is not None
    kept = prediction.scores[0] >= DETECTED
    boxes, found = prediction.boxes[0, kept], {}
    gaps = np.linalg.norm(boxes[:, None, :2] - labels.boxes[:, :2], axis=-1)
    gaps[prediction.classes[0, kept, None] != labels.classes] = np.inf
    for row, box in zip(gaps, transform_boxes(boxes, world_from_ego), strict=True):
        if row.min(initial=np.inf) < ERROR_THRESHOLD:
            found[int(labels.tracks[nearest := row.argmin()])] = box[:2]
            gaps[:, nearest] = np.inf
    return found


def _standing(truth: Truth) -> set[int]:
    if truth.labels is None or truth.labels.tracks is None:
        return set()
    speeds = np.linalg.norm(truth.labels.boxes[:, 7:], axis=1)
    return set(truth.labels.tracks[speeds < MOVING].tolist())


@dataclass(frozen=True)
class Trial:
    settings: ReuseSettings
    shares: Floats  # for each frame, the multiply-adds that were run over the full graph's
    scores: dict[str, float]  # mAP and IoU
    changes: dict[str, Interval]  # in those, relative
    jitters: Sequence[Jitter]  # without reuse, and with
    appearances: Sequence[Appearance]

    @property
    def saving(self) -> float:
        return 1 - float(self.shares.mean())

    @property
    def delayed(self) -> list[Appearance]:
        return [each for each in self.appearances if each.delay > 0]

    def loss(self, figure: str) -> float:
        """Relative. It is 0 for a figure that the model lacks, and NaN if it scores nothing."""
        return -self.changes[figure].value if figure in self.changes else 0.0


class Similarity(NamedTuple):
    """Of two consecutive BEV maps, over the cells that both cover."""

    speed: float  # m/s
    cosine: float
    difference: float  # its norm over the later map's
    aligned_cosine: float
    aligned_difference: float


class Baseline:
    """What a recording gave with reuse off. Where there are no labels, that is the truth."""

    def __init__(self, bundle: Bundle, recording: FeatureRecording) -> None:
        self.recording, self.costs, self._bundle = recording, exported_costs(bundle), bundle
        truths = [take.truth for take in recording.takes]
        drives = list(drives_of(truths))
        self.by_stretches = len(drives) < _LEAST_DRIVES
        if self.by_stretches:
            names = (f"{d.start}+{n // STRETCH_FRAMES}" for d in drives for n in range(len(d)))
            truths = [t._replace(drive=name) for t, name in zip(truths, names, strict=True)]
        self._scored = truths
        predictions = [prediction_of(take.result) for take in recording.takes]
        found = self._found(predictions)
        self.agreement = held_back.unlabelled_figures(bundle, recording.source, found)
        self._teaching = Teaching(bundle.grid, found, self.agreement)
        self.accuracy = self._accuracy(predictions)
        self._tracked = with_tracks([self._relabelled(take) for take in recording.takes])
        self._sightings = sightings(predictions, self._tracked)
        self.scores = self._scores(self.accuracy)

    def compare(self, settings: ReuseSettings, runs: Sequence[Replayed]) -> Trial:
        predictions, costs = [prediction_of(run.result) for run in runs], self.costs._asdict()
        executed = [sum(costs[name] * count for name, count in run.calls.items()) for run in runs]
        scored, seen = self._accuracy(predictions), sightings(predictions, self._tracked)
        return Trial(
            settings,
            np.array(executed) / self.costs.heads,
            self._scores(scored),
            {name: relative_change(figure, self.accuracy[name]) for name, figure in scored.items()},
            jitters(self._tracked, self._sightings, seen),
            appearances(self._tracked, self._sightings, seen),
        )

    def _scores(self, scored: Accuracy) -> dict[str, float]:
        """A few short drives may lack a class, which would count as 0 in mAP."""
        labels = [truth.labels for truth in self._tracked if truth.labels is not None]
        present = {self._bundle.classes[n] for each in labels for n in each.classes[each.observed]}
        scores = {name: figure["value"] for name, figure in scored.items()}
        if "mAP" not in self.agreement:
            scores["mAP"] = mean(ap for n, ap in scored["mAP"]["classes"].items() if n in present)
        return scores

    def _found(self, predictions: Sequence[HostPrediction]) -> list[Found]:
        return [(each, [truth]) for each, truth in zip(predictions, self._scored, strict=True)]

    def _accuracy(self, predictions: Sequence[HostPrediction]) -> Accuracy:
        found, source = self._found(predictions), self.recording.source
        return accuracy(self._bundle, found, source, _RESAMPLES, self._teaching)

    def _relabelled(self, take: Take) -> Truth:
        """In the bundle's classes."""
        labels = take.truth.labels
        if "mAP" in self.agreement:
            labels = held_back.sure_labels(prediction_of(take.result), 0)
        elif labels is not None:
            numbers = renumbering(self.recording.source.classes, self._bundle.classes)
            labels = labels.subset(np.flatnonzero(numbers[labels.classes] >= 0))
            labels = replace(labels, classes=numbers[labels.classes])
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


def speeds(recording: FeatureRecording) -> Floats:
    """Of the vehicle, in m/s, since the frame before. NaN where there is none."""
    found = [math.nan]
    for before, now in itertools.pairwise(take.frame for take in recording.takes):
        seconds = (now.stamp_ns - before.stamp_ns) / 1e9
        metres = math.dist(before.world_from_ego[:2, 3], now.world_from_ego[:2, 3])
        found.append(metres / seconds if before.drive == now.drive and seconds > 0 else math.nan)
    return np.array(found)


def similarity(recording: FeatureRecording, grid: Grid) -> list[Similarity]:
    """For some pairs of frames, evenly spread."""
    takes, moving, found = recording.takes, speeds(recording), []
    usable = np.flatnonzero(np.isfinite(moving))
    for index in usable[:: max(len(usable) // _SIMILARITY_PAIRS, 1)]:
        pair = takes[index - 1], takes[index]
        before, now = (take.bev().astype(np.float32) for take in pair)
        motion = poses.inverse(pair[1].frame.world_from_ego) @ pair[0].frame.world_from_ego
        aligned = np.moveaxis(warp(np.moveaxis(before, -1, 0)[None], grid, motion)[0], 0, -1)
        both = ~np.asarray(newly_in_view(grid, motion), bool).reshape(now.shape[:2])
        figures = *_alike(before[both], now[both]), *_alike(aligned[both], now[both])
        found.append(Similarity(float(moving[index]), *figures))
    return found


def _alike(before: Floats, now: Floats) -> tuple[float, float]:
    old, new, gap = (max(float(np.linalg.norm(x)), 1e-12) for x in (before, now, now - before))
    return float(np.vdot(before, now)) / (old * new), gap / new
