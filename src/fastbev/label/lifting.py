"""From a drive's detections to each frame's 3D boxes and road, and a video of them.

This needs no PyTorch, and can run in another process while the networks take the next drive.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from fastbev.calibration.bodywork import Bodywork
from fastbev.data import UNKNOWN, Labels
from fastbev.data.folder_writer import MAP_GRID
from fastbev.data.frame import Segmentation
from fastbev.data.recordings.threads import ahead
from fastbev.data.source import renumbering
from fastbev.data.video import write_video
from fastbev.geometry import Rig
from fastbev.label import road
from fastbev.label.classes import NAMES
from fastbev.label.detected import Detected
from fastbev.label.lidar import with_ranges
from fastbev.label.objects import Snapshot, label_objects
from fastbev.label.observations import observe
from fastbev.label.terrain import jumps
from fastbev.label.video import Painter
from fastbev.label.views import views_of

_NO_POSES = (
    "have no odometry, so each was labelled alone: its boxes are far less exact, and it has no "
    "tracks, velocities or road. If the cameras do not move, add --standing"
)
_JUMPS = "so the drive was solved in parts, and no track or road is carried from one to the next"
_NO_STREET = "looks so steeply down or up that it shows no street, so it was not used"
_SURE = 0.5  # the score from which a track is counted


def lift(
    frames: Sequence[Detected],
    classes: Sequence[str],
    simulated: bool,
    video: Path,
    advance: Callable[[int], object] | None = None,
) -> tuple[dict[str, int], list[str]]:
    """Leaves each frame's labels beside it. Gives the count of each class's tracks, and notes."""
    sure: set[tuple[int, int]] = set()

    def kept() -> Iterator[tuple[Detected, Labels, Segmentation]]:
        for frame, (labels, ground) in zip(frames, lifting, strict=True):
            frame.keep_labels(labels, ground)
            counted = labels.scoring(_SURE)
            assert counted.tracks is not None
            sure.update(zip(counted.classes.tolist(), counted.tracks.tolist(), strict=True))
            if advance:
                advance(1)
            yield frame, labels, ground

    with threadpool_limits(1, "blas"):  # the matrices are small, so threads would only wait
        lifting = _Lifting(frames, classes)
        painter = Painter(lifting.rig, classes, MAP_GRID, simulated)
        with (
            closing(ahead(kept())) as results,
            closing(ahead(painter(*each) for each in results)) as pictures,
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
        self.rig = self._masked_rig()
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

    def _masked_rig(self) -> Rig:
        bodywork = Bodywork(self._frames[0].mounted)
        for frame, pose in zip(self._frames, self._poses, strict=True):
            bodywork.add(frame.thumbnails(), pose)
        return bodywork.masked_rig()

    def _snapshot(self, frame: Detected, jumped: bool) -> Snapshot:
        found = observe(frame.fired(frame.mounted), self._views, frame.boxes(), self._classes)
        if (points := frame.lidar()) is not None:
            found = with_ranges(found, points)
        return Snapshot(*frame.placed(), found, jumped)

    def _labels_of(self, index: int) -> Labels:
        """The road looks both ways along the drive, so they are kept: about 10 kB a frame."""
        while len(self._labels) <= index:
            labels = next(self._coming)
            own = renumbering(NAMES, self._classes)[labels.classes]
            self._labels.append(replace(labels, classes=own))
        return self._labels[index]

    def _road_frame(self, place: int) -> road.RoadFrame:
        frame = self._frames[index := self._posed[place]]
        return road.RoadFrame(
            mounted=self.rig,
            rig=frame.fired(frame.mounted),
            look=frame.look(),
            boxes=frame.boxes(),
            labels=self._labels_of(index),
            classes=self._classes,
        )
