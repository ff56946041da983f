"""A drive's labels, frame by frame, from its tracks. Long drives are solved in windows."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastbev.data import Labels
from fastbev.geometry import inverse
from fastbev.geometry.boxes import transform_boxes
from fastbev.geometry.checks import Floats, Integers
from fastbev.label import classes
from fastbev.label.hypotheses import Track
from fastbev.label.observations import Observations
from fastbev.label.reprojection import HEIGHT, LENGTH, SPEED, YAW
from fastbev.label.terrain import levelled
from fastbev.label.tracks import STANDING_REACH, collisions, find_tracks, within_reach

LEAST_SCORE = 0.05
FURTHEST = 75.0  # metres
MOST_OBJECTS = 256  # in a frame
_WINDOW = 30.0, 300  # the most seconds and frames that a window labels
_MARGIN = 5.0, 50  # that it looks at on either side
_LONGEST_PAUSE = 3.0  # seconds


class Snapshot(NamedTuple):
    stamp_ns: int
    world_from_ego: Floats | None
    found: Observations  # in the ego frame
    jumped: bool = False  # its pose does not follow from the last one's


def label_objects(snapshots: Iterable[Snapshot]) -> Iterator[Labels]:
    """Classes index `classes.NAMES`. A frame with no pose is solved alone, with no velocities."""
    numbers = itertools.count()
    earlier: dict[tuple[int, int], int] = {}  # the track of each observation in the last window
    for window, first, end in _windows(snapshots):
        times = np.array([(each.stamp_ns - window[0].stamp_ns) / 1e9 for each in window])
        poses = np.array(
            [np.eye(4) if s.world_from_ego is None else s.world_from_ego for s in window]
        )
        poses = levelled(poses)
        found = Observations.joined([s.found.moved(poses[i], i) for i, s in enumerate(window)])
        tracks = sorted(find_tracks(found, times, poses), key=lambda track: -track.evidence)

        places = np.arange(len(found)) - np.searchsorted(found.frame, found.frame)
        keys = [(window[i].stamp_ns, k) for i, k in zip(found.frame, places.tolist(), strict=True)]
        ids: dict[int, Track] = {}
        for track in tracks:
            votes = Counter(earlier[keys[row]] for row in track.rows if keys[row] in earlier)
            free = (number for number, _ in votes.most_common() if number not in ids)
            ids[next(itertools.chain(free, numbers))] = track
        earlier = {keys[row]: number for number, track in ids.items() for row in track.rows}
        yield from _labels(ids, times, poses, range(first, end))


def _windows(snapshots: Iterable[Snapshot]) -> Iterator[tuple[Sequence[Snapshot], int, int]]:
    """Each window, and the first frame and the end of those that it labels."""

    def spans(limit: tuple[float, int], start: int, end: int) -> bool:
        return (
            end - start >= limit[1] or held[end].stamp_ns - held[start].stamp_ns >= limit[0] * 1e9
        )

    held: list[Snapshot] = []
    first, end = 0, None
    for each in snapshots:
        if held and (
            each.jumped
            or each.world_from_ego is None
            or held[-1].world_from_ego is None
            or each.stamp_ns - held[-1].stamp_ns > _LONGEST_PAUSE * 1e9
        ):
            yield held, first, len(held)
            held, first, end = [], 0, None
        held.append(each)
        if end is None and spans(_WINDOW, first, len(held) - 1):
            end = len(held) - 1
        if end is not None and spans(_MARGIN, end, len(held) - 1):
            yield held, first, end
            start = next((i for i in range(end, -1, -1) if spans(_MARGIN, i, end)), 0)
            held, first, end = held[start:], end - start, None
    if held:
        yield held, first, len(held)


def _labels(
    tracks: dict[int, Track], times: Floats, poses: Floats, wanted: range
) -> Iterator[Labels]:
    rows = [_rows(number, track, times) for number, track in tracks.items()]
    table = np.concatenate([np.zeros((0, 12)), *rows])
    table = table[np.lexsort((-table[:, 8], table[:, 11]))]
    ends = np.searchsorted(table[:, 11], np.arange(len(times) + 1))
    for frame in wanted:
        own = table[ends[frame] : ends[frame + 1]]
        own = own[np.hypot(*(own[:, :2] - poses[frame, :2, 3]).T) < FURTHEST]
        own = _without_collisions(own, poses[frame])[:MOST_OBJECTS]
        # A box cannot tell front from back, but most things move forwards.
        yaw, speed = own[:, YAW] + np.pi * (own[:, SPEED] < -0.5), own[:, SPEED]
        velocity = speed[:, None] * np.c_[np.cos(own[:, YAW]), np.sin(own[:, YAW])]
        boxes = np.c_[own[:, :3], own[:, LENGTH : HEIGHT + 1], yaw, velocity]
        boxes[:, 2] += boxes[:, 5] / 2
        boxes = transform_boxes(boxes, inverse(poses[frame]))
        boxes[np.isin(own[:, 10], _seen_once(tracks)), 7:] = np.nan
        kinds, numbers = own[:, 9:11].astype(np.int64).T
        yield Labels(
            boxes.round(3), kinds, np.ones(len(own), bool), numbers, scores=own[:, 8].round(4)
        )


def _seen_once(tracks: dict[int, Track]) -> list[int]:
    return [number for number, track in tracks.items() if track.frames[0] == track.frames[-1]]


def _rows(number: int, track: Track, times: Floats) -> Floats:
    """The state, score, class, number and frame, wherever the track is likely to be."""
    frames: Integers = within_reach(track, times)
    states, covariances = track.at(frames, times)
    seen, now = times[track.frames], times[frames]
    unseen = abs(now[:, None] - seen).min(1)
    beyond = np.maximum(seen[0] - now, now - seen[-1]).clip(0)
    # What has stood for long is likely to have stood a little longer.
    patience = min(seen[-1] - seen[0], STANDING_REACH) + 0.3 if track.stands else 0.4
    there = np.exp(-beyond / patience) * (0.85 + 0.15 * np.exp(-unseen))
    # A frame that is solved alone gives an object few chances to be seen.
    evidence = (track.evidence * max(4 / len(times), 1)) ** 1.5
    real = evidence / (evidence + 3)
    placed = 1 / (1 + (covariances[:, 0, 0] + covariances[:, 1, 1]) / 2)
    scores = there * real * np.sqrt(placed)
    table = np.c_[states, scores, np.tile([track.kind, number], (len(frames), 1)), frames]
    return np.asarray(table[scores >= LEAST_SCORE])


def _without_collisions(rows: Floats, world_from_ego: Floats) -> Floats:
    """NMS from above, of rows with falling scores. The vehicle itself comes first."""
    family = classes.FAMILY[rows[:, 9].astype(np.int64)]
    hits = collisions(rows[:, None], rows) & (family[:, None] == family)
    own = np.array([*world_from_ego[:3, 3], 0, 1, 1])
    kept = ~collisions(rows, own) | (family != classes.VEHICLE)
    for row in range(len(rows)):
        if kept[row]:
            kept[row + 1 :] &= ~hits[row, row + 1 :]
    return np.asarray(rows[kept])
