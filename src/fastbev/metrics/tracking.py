"""nuScenes's tracking scores, AMOTA and identity switches. docs/accuracy.md defines them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastbev.data.frame import Labels, checked_indices
from fastbev.errors import Error
from fastbev.geometry import poses
from fastbev.geometry.checks import Floats, Integers
from fastbev.metrics.evaluation import Detections, scored_rows
from fastbev.metrics.scores import ERROR_THRESHOLD, MIN_RECALL, Rule, for_json, mean, rules_for

_RECALLS = np.linspace(MIN_RECALL, 1, 40).round(12)


class TrackingScores(NamedTuple):
    """AMOTA and identity switches.

    By class. Both are NaN with no labels, and switches also where recall stays under 10%.
    """

    amota: dict[str, float]
    switches: dict[str, float]

    def as_dict(self) -> dict[str, Any]:
        """With None for NaN."""
        counts = [count for count in self.switches.values() if not math.isnan(count)]
        figures = {
            "AMOTA": mean(self.amota.values()),
            "identity_switches": sum(counts) if counts else math.nan,
            "AMOTA_by_class": self.amota,
            "identity_switches_by_class": self.switches,
        }
        return for_json(figures)


class _Boxes(NamedTuple):
    tracks: Integers
    classes: Integers
    values: Floats  # x and y in the world, and the score


class _Frame(NamedTuple):
    stamp_ns: int
    found: _Boxes
    true: _Boxes


_Pair = tuple[int, int, float, float]  # an object, a track near enough to match, the gap, the score


class TrackingEvaluation:
    """Gathers frames with `add`, each drive's in time order, and gives their `scores`."""

    def __init__(self, classes: Sequence[str], rules: Mapping[str, Rule] | None = None) -> None:
        self.classes, self._rules = tuple(classes), rules_for(classes, rules)
        self._drives: defaultdict[Hashable, list[_Frame]] = defaultdict(list)

    @property
    def frames(self) -> int:
        return sum(map(len, self._drives.values()))

    def add(
        self,
        drive: Hashable,
        stamp_ns: int,
        world_from_ego: ArrayLike,
        detections: Detections,
        tracks: ArrayLike,
        labels: Labels,
    ) -> None:
        """`tracks` has an id for each detection, and the labels must have theirs."""
        if labels.tracks is None:
            raise Error("the labels have no tracks")
        if (frames := self._drives.get(drive)) and stamp_ns <= frames[-1].stamp_ns:
            raise Error(f"the stamps of drive {drive!r} do not rise")
        pose = poses.rigid("world_from_ego", world_from_ego)
        ids = checked_indices("tracks", tracks, len(detections))
        sides: list[tuple[Detections | Labels, Integers, Floats]] = [
            (detections, ids, detections.scores),
            (labels, labels.tracks, np.ones(len(labels))),
        ]
        kept = []
        for (side, numbers, scores), (rows, level) in zip(
            sides, scored_rows(detections, labels, self._rules, pose), strict=True
        ):
            tracked = np.array([rule.tracked for rule in self._rules], bool)[side.classes[rows]]
            rows, places = rows[tracked], level[tracked, :2] + pose[:2, 3]
            if len(np.unique(numbers[rows])) < len(rows):
                raise Error(f"two of the frame's {type(side).__name__.lower()} have one track")
            values = np.column_stack([places, scores[rows]])
            kept.append(_Boxes(numbers[rows], side.classes[rows], values))
        self._drives[drive].append(_Frame(int(stamp_ns), *kept))

    def scores(self) -> TrackingScores:
        if not self._drives:
            raise Error("there are no frames to score")
        drives = []
        for frames in self._drives.values():
            stamps, found, true = zip(*frames, strict=True)
            drives.append(list(zip(_whole(found, stamps), _whole(true, stamps), strict=True)))
        scores = TrackingScores({}, {})
        for index, (name, rule) in enumerate(zip(self.classes, self._rules, strict=True)):
            if rule.tracked:
                scores.amota[name], scores.switches[name] = _class_scores(drives, index)
        return scores


def _whole(frames: Sequence[_Boxes], stamps_ns: Sequence[int]) -> list[_Boxes]:
    """Each track with its mean score, and with a box in every frame from its first to its last."""
    sightings = defaultdict(list)
    for index, boxes in enumerate(frames):
        for row, track in enumerate(boxes.tracks.tolist()):
            sightings[track].append((index, row))
    frames = [boxes._replace(values=boxes.values.copy()) for boxes in frames]
    added: list[list[tuple[int, int, Floats]]] = [[] for _ in frames]
    for track, seen in sightings.items():
        score = np.mean([frames[index].values[row, 2] for index, row in seen])
        for index, row in seen:
            frames[index].values[row, 2] = score
        for (first, a), (last, b) in itertools.pairwise(seen):
            for index in range(first + 1, last):
                # The devkit weighs the further end the more, and published scores rest on that.
                share = (stamps_ns[last] - stamps_ns[index]) / (stamps_ns[last] - stamps_ns[first])
                values = (1 - share) * frames[first].values[a] + share * frames[last].values[b]
                added[index].append((track, frames[last].classes[b], values))
    return [
        _Boxes._make(map(np.concatenate, zip(boxes, zip(*more, strict=True), strict=True)))
        if more
        else boxes
        for boxes, more in zip(frames, added, strict=True)
    ]


def _class_scores(drives: list[list[tuple[_Boxes, _Boxes]]], kind: int) -> tuple[float, float]:
    frames = [frame for drive in drives for frame in drive]
    label_count = sum(int((true.classes == kind).sum()) for _, true in frames)
    if not label_count:
        return math.nan, math.nan
    all_scores = np.concatenate([found.values[found.classes == kind, 2] for found, _ in frames])
    pairs = [[_near(found, true, kind) for found, true in drive] for drive in drives]
    ranked = np.sort(_follow(pairs, -math.inf)[0])[::-1]
    recalls = np.arange(1, len(ranked) + 1) / label_count
    if not (reached := _RECALLS[recalls.max(initial=0) >= _RECALLS]).size:
        return 0.0, math.nan
    total, fewest_errors = 0.0, (math.inf, 0)
    for least, repeats in zip(
        *np.unique(np.interp(reached, recalls, ranked), return_counts=True), strict=True
    ):
        hits, switches = _follow(pairs, float(least))
        false = int((all_scores >= least).sum()) - len(hits) - switches
        total += int(repeats) * max(1 - false / len(hits), 0) if hits else 0
        # Switches are counted at the best MOTA, and of equals at the highest recall.
        if (errors := min(label_count - len(hits) + false, label_count)) < fewest_errors[0]:
            fewest_errors = errors, switches
    return total / len(_RECALLS), fewest_errors[1]


def _near(found: _Boxes, true: _Boxes, kind: int) -> list[_Pair]:
    """A frame's pairs of one class, label by label."""
    boxes, labels = (np.flatnonzero(side.classes == kind) for side in (found, true))
    gaps = np.linalg.norm(true.values[labels, None, :2] - found.values[boxes, :2], axis=-1)
    rows, columns = np.nonzero(gaps < ERROR_THRESHOLD)
    objects, tracks = true.tracks[labels[rows]], found.tracks[boxes[columns]]
    scores = found.values[boxes[columns], 2]
    fields = objects, tracks, gaps[rows, columns], scores
    return list(zip(*(field.tolist() for field in fields), strict=True))


def _follow(drives: list[list[list[_Pair]]], least: float) -> tuple[list[float], int]:
    """CLEAR MOT: the scores of the matches that are no switch, and the number of switches."""
    hits, switches = [], 0
    for frames in drives:
        last: dict[int, int] = {}  # by object, the track that it had
        for pairs in frames:
            held, taken, rest = set(), set(), []
            for pair in pairs:
                thing, track, _, score = pair
                if score < least:
                    continue
                if last.get(thing) == track and track not in taken:
                    held.add(thing)
                    taken.add(track)
                    hits.append(score)
                else:
                    rest.append(pair)
            free = [pair for pair in rest if pair[0] not in held and pair[1] not in taken]
            for thing, track, _, score in _assigned(free) if len(free) > 1 else free:
                if last.get(thing, track) == track:
                    hits.append(score)
                else:
                    switches += 1
                last[thing] = track
    return hits, switches


def _assigned(pairs: list[_Pair]) -> list[_Pair]:
    """As many as can be had with no object or track twice, and of those the nearest in sum."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    rows: dict[int, int] = {}
    columns: dict[int, int] = {}
    cells = {
        (rows.setdefault(pair[0], len(rows)), columns.setdefault(pair[1], len(columns))): pair
        for pair in pairs
    }
    costs = np.full((len(rows), len(columns)), ERROR_THRESHOLD * (len(rows) + 1))
    for cell, pair in cells.items():
        costs[cell] = pair[2]
    chosen = zip(*linear_sum_assignment(costs), strict=True)
    return [cells[cell] for cell in chosen if cell in cells]
