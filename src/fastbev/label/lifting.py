"""From a drive's detections to each frame's 3D boxes and road, and a video of them.

This needs no PyTorch, and can run in another process while the networks take the next drive.
"""

import itertools
import os
import threading
import time
from collections import Counter, UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import loky
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from fastbev.calibration.bodywork import Bodywork
from fastbev.data import UNKNOWN, Frame, Labels
from fastbev.data.folder_writer import MAP_GRID
from fastbev.data.frame import Segmentation
from fastbev.data.images import Image
from fastbev.data.layouts import renumbering
from fastbev.data.recordings.recording import ahead
from fastbev.data.video import write_video
from fastbev.draw.boxes import Findings, draw_frame
from fastbev.geometry import Camera, Rig, inverse
from fastbev.geometry.boxes import transform_boxes
from fastbev.geometry.checks import Floats, Integers
from fastbev.label import classes, road
from fastbev.label.classes import NAMES
from fastbev.label.observations import Observations, observe, views_of
from fastbev.label.smoothing import HEIGHT, LENGTH, SPEED, YAW, Track
from fastbev.label.terrain import jumps, levelled
from fastbev.label.tracks import STANDING_REACH, collisions, find_tracks, with_ranges, within_reach

_THUMBNAIL_SIDE = 400
_LABEL_PARTS = "boxes", "classes", "observed", "tracks", "scores"

Arrays = dict[str, NDArray[Any]]
_Result = tuple["Detected", Labels, Segmentation]

LEAST_SCORE = 0.05
FURTHEST = 75.0  # metres
MOST_OBJECTS = 256  # in a frame
_WINDOW = 30.0, 300  # the most seconds and frames that a window labels
_MARGIN = 5.0, 50  # that it looks at on either side
_LONGEST_PAUSE = 3.0  # seconds

SHOWN_SCORE = 0.4
_CAPTION = f"Model-labelled, from a score of {SHOWN_SCORE}. Black ground is unknown."
_TOP_SIZE = 640, 640
_SEEN, _UNSEEN = 150, 0  # grey levels of the ground

_NO_POSES = (
    "have no odometry, so each was labelled alone: its boxes are far less exact, and it has no "
    "tracks, velocities or road. If the cameras do not move, add --standing"
)
_JUMPS = "so the drive was solved in parts, and no track or road is carried from one to the next"
_NO_STREET = "looks so steeply down or up that it shows no street, so it was not used"
_SURE = 0.5  # the score from which a track is counted

_MOST_WORKERS = 3


@dataclass(frozen=True)
class Detected:
    """One frame's file. Each part is read when it is asked for."""

    path: Path
    mounted: Rig

    def _part(self, prefix: str) -> Arrays:
        with np.load(self.path) as file:
            return {k.removeprefix(prefix): file[k] for k in file.files if k.startswith(prefix)}

    def _by_camera(self, prefix: str) -> Arrays:
        return {self.mounted.names[int(k)]: v for k, v in self._part(prefix).items()}

    def placed(self) -> tuple[int, Floats | None]:
        """Its stamp, and its `world_from_ego` if that is known."""
        return int(self._frame["stamp"]), self._frame.get("pose")

    def fired(self, rig: Rig) -> Rig:
        """The drive's cameras, at any size, where they were when they fired."""
        pairs = zip(rig, self._frame["cameras"], strict=True)
        return Rig(replace(camera, ego_from_camera=pose) for camera, pose in pairs)

    @cached_property
    def _frame(self) -> Arrays:
        return self._part("frame.")

    def boxes(self) -> Arrays:
        """For the cameras that were not dropped."""
        return self._by_camera("boxes.")

    def look(self) -> Arrays:
        return self._part("look.")

    def lidar(self) -> NDArray[np.float32] | None:
        return self._part("lidar.").get("points")

    def problems(self) -> list[str]:
        return list(self._part("problems.")["text"])

    def keep_labels(self, labels: Labels, road: Segmentation) -> None:
        parts = {name: getattr(labels, name) for name in _LABEL_PARTS}
        np.savez(self.path.with_suffix(".labels.npz"), road=road, **parts)

    def labels(self) -> tuple[Labels, Segmentation]:
        """What `keep_labels` was given."""
        with np.load(self.path.with_suffix(".labels.npz")) as file:
            return Labels(**{name: file[name] for name in _LABEL_PARTS}), file["road"]

    def thumbnails(self) -> Mapping[str, Image]:
        return _Jpegs(self._by_camera("image."))


class _Jpegs(UserDict[str, Any]):
    """Each is decoded when it is asked for."""

    def __getitem__(self, camera: str) -> Image:
        return np.asarray(cv2.imdecode(self.data[camera], cv2.IMREAD_COLOR), np.uint8)


def thumbnail_size(camera: Camera) -> tuple[int, int]:
    factor = max(round(max(camera.width, camera.height) / _THUMBNAIL_SIDE), 1)
    return max(camera.width // factor, 1), max(camera.height // factor, 1)


class ObservedFrame(NamedTuple):
    stamp_ns: int
    world_from_ego: Floats | None
    found: Observations  # in the ego frame
    jumped: bool = False  # its pose does not follow from the last one's


def label_objects(snapshots: Iterable[ObservedFrame]) -> Iterator[Labels]:
    """A drive's labels, frame by frame, from its tracks. Long drives are solved in windows.

    Classes index `classes.NAMES`. A frame with no pose is solved alone, with no velocities.
    """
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


def _windows(
    snapshots: Iterable[ObservedFrame],
) -> Iterator[tuple[Sequence[ObservedFrame], int, int]]:
    """Each window, and the first frame and the end of those that it labels."""

    def spans(limit: tuple[float, int], start: int, end: int) -> bool:
        return (
            end - start >= limit[1] or held[end].stamp_ns - held[start].stamp_ns >= limit[0] * 1e9
        )

    held: list[ObservedFrame] = []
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
    seen_once = [number for number, track in tracks.items() if track.frames[0] == track.frames[-1]]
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
        boxes[np.isin(own[:, 10], seen_once), 7:] = np.nan
        kinds, numbers = own[:, 9:11].astype(np.int64).T
        yield Labels(
            boxes.round(3), kinds, np.ones(len(own), bool), numbers, scores=own[:, 8].round(4)
        )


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


def _pictures(
    results: Iterable[_Result], masked: Rig, classes: Sequence[str], simulated: bool
) -> Iterator[Image]:
    """To judge labels by: the boxes in each camera, and the boxes and road from above.

    The vehicle's body, which the rig's masks hide, is tinted.
    """
    small = masked.map(lambda camera: camera.resize(*thumbnail_size(camera)))
    caption = "Simulated images. " * simulated + _CAPTION
    for found, labels, ground in results:
        rig, images = found.fired(small), dict(found.thumbnails())
        for camera in rig:
            image = images.setdefault(camera.name, np.zeros((camera.height, camera.width, 3), "u1"))
            if camera.mask is not None:
                image[..., 1] //= np.where(camera.mask, np.uint8(1), np.uint8(2))
        grey = np.where(ground == UNKNOWN, np.uint8(_UNSEEN), np.uint8(_SEEN)).T[::-1, ::-1]
        top = np.asarray(cv2.cvtColor(cv2.resize(grey, _TOP_SIZE), cv2.COLOR_GRAY2RGB), np.uint8)
        shown = labels.scoring(SHOWN_SCORE)
        findings = Findings(shown.boxes, shown.classes, classes, (ground == 1)[None])
        yield draw_frame(Frame("", "", 0, rig, np.eye(4), images), top, MAP_GRID, findings, caption)


def lift(
    frames: Sequence[Detected],
    classes: Sequence[str],
    simulated: bool,
    video: Path,
    advance: Callable[[int], object] = lambda done: None,
) -> tuple[dict[str, int], list[str]]:
    """Leaves each frame's labels beside it. Gives the count of each class's tracks, and notes."""
    sure: set[tuple[int, int]] = set()

    def kept() -> Iterator[_Result]:
        for frame, (labels, ground) in zip(frames, lifting, strict=True):
            frame.keep_labels(labels, ground)
            counted = labels.scoring(_SURE)
            assert counted.tracks is not None
            sure.update(zip(counted.classes.tolist(), counted.tracks.tolist(), strict=True))
            advance(1)
            yield frame, labels, ground

    with threadpool_limits(1, "blas"):  # the matrices are small, so threads would only wait
        lifting = _Lifting(frames, classes)
        with (
            closing(ahead(kept())) as results,
            closing(ahead(_pictures(results, lifting.rig, classes, simulated))) as pictures,
        ):
            write_video(video, pictures, _rate(frames))
    counts = Counter(kind for kind, _ in sure)
    return {classes[kind]: counts[kind] for kind in sorted(counts)}, lifting.notes


def _rate(frames: Sequence[Detected]) -> float:
    stamps = [frame.placed()[0] for frame in frames[:20]]
    return float(np.clip(1e9 / np.median(np.diff(stamps)), 0.5, 120)) if len(stamps) > 1 else 1.0


class _Lifting:
    """Finds the vehicle's body at once, and the labels as they are iterated over."""

    def __init__(self, frames: Sequence[Detected], classes: Sequence[str]) -> None:
        self._frames, self._classes = frames, classes
        self._poses = [frame.placed()[1] for frame in frames]
        self._posed = [index for index, pose in enumerate(self._poses) if pose is not None]
        self._path = np.array([self._poses[index] for index in self._posed])
        stamps = np.array([frames[index].placed()[0] for index in self._posed])
        self._jumped = np.zeros(len(frames), bool)
        self._jumped[self._posed] = jumps((stamps - stamps[:1]) / 1e9, self._path)
        bodywork = Bodywork(frames[0].mounted)
        for frame, pose in zip(frames, self._poses, strict=True):
            bodywork.add(frame.thumbnails(), pose)
        self.rig = bodywork.masked_rig()
        self._views = {camera.name: views_of(camera) for camera in self.rig}
        self._coming = label_objects(map(self._snapshot, frames, self._jumped))
        self._labels: list[Labels] = []
        self.notes = [f"camera {n!r} {_NO_STREET}" for n, own in self._views.items() if not own]
        if (where := np.flatnonzero(self._jumped)).size:
            self.notes.append(
                f"the odometry jumps at {where.size} of {len(frames)} frames, first at frame "
                f"{where[0]}, {_JUMPS}"
            )
        if without := len(frames) - len(self._posed):
            self.notes.append(f"{without} of {len(frames)} frames {_NO_POSES}")

    def __iter__(self) -> Iterator[tuple[Labels, Segmentation]]:
        places = {index: place for place, index in enumerate(self._posed)}
        if places:
            ground = road.Road(self._path, self._road_frame, jumped=self._jumped[self._posed])
            self.notes += filter(None, [ground.why_none])
        unknown = np.full(MAP_GRID.shape[1:], UNKNOWN, np.uint8)
        for index in range(len(self._frames)):
            yield self._labels_of(index), ground.map(places[index]) if index in places else unknown

    def _snapshot(self, frame: Detected, jumped: bool) -> ObservedFrame:
        found = observe(frame.fired(frame.mounted), self._views, frame.boxes(), self._classes)
        if (points := frame.lidar()) is not None:
            found = with_ranges(found, points)
        return ObservedFrame(*frame.placed(), found, jumped)

    def _labels_of(self, index: int) -> Labels:
        """The road looks both ways along the drive, so they are kept: about 10 kB a frame."""
        while len(self._labels) <= index:
            labels = next(self._coming)
            own = renumbering(NAMES, self._classes)[labels.classes]
            self._labels.append(replace(labels, classes=own))
        return self._labels[index]

    def _road_frame(self, place: int) -> road.RoadFrame:
        frame = self._frames[index := self._posed[place]]
        fired, labels = frame.fired(frame.mounted), self._labels_of(index)
        return road.RoadFrame(self.rig, fired, frame.look(), frame.boxes(), labels, self._classes)


def solvers(processes: int) -> tuple[loky.ProcessPoolExecutor, int]:
    """A pool for one of this machine's `processes`, and its size."""
    size = min(max(loky.cpu_count() // (4 * processes), 1), _MOST_WORKERS)
    return loky.ProcessPoolExecutor(size, initializer=end_with, initargs=(os.getpid(),)), size


def end_with(parent: int) -> None:
    """Ends this process once its parent is killed, or it would write into the next run's files."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
