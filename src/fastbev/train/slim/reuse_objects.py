"""What reuse does to single objects: how their boxes shake, and when they are first found."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastbev.data import Labels
from fastbev.evaluate.tally import Prediction, Truth
from fastbev.geometry.boxes import transform_boxes
from fastbev.geometry.checks import Floats
from fastbev.metrics.rules import ERROR_THRESHOLD, MOVING
from fastbev.metrics.scores import mean

DETECTED = 0.3  # the least score of a box that counts
_MEMORY = 10  # frames for which a track that is out of sight keeps its number

Sightings = list[dict[int, Floats]]  # for each frame, by track: the world x and y of its box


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
                gap, track = min(
                    (
                        (math.dist(place, where), track)
                        for track, (when, what, where) in known.items()
                        if when < index and what == kind
                    ),
                    default=(math.inf, 0),
                )
                tracks.append(track if gap < ERROR_THRESHOLD else next(numbers))
                known[tracks[-1]] = index, kind, place
            labels = replace(labels, tracks=np.array(tracks, np.int64))
            tracked[index] = truths[index]._replace(labels=labels)
    return tracked


def sightings(predictions: Sequence[Prediction], truths: Sequence[Truth]) -> Sightings:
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


def _matched(prediction: Prediction, labels: Labels, world_from_ego: Floats) -> dict[int, Floats]:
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
