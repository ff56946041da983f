"""From a drive's detections to each frame's 3D boxes and road."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastbev.calibration.bodywork import Bodywork
from fastbev.data import Labels
from fastbev.data.frame import Segmentation
from fastbev.data.source import renumbering
from fastbev.geometry import Rig
from fastbev.label import road
from fastbev.label.classes import NAMES
from fastbev.label.detections import Detected
from fastbev.label.lidar import with_ranges
from fastbev.label.objects import Snapshot, label_objects
from fastbev.label.observations import observe
from fastbev.label.views import views_of

NO_POSES = (
    "have no odometry, so each was labelled alone: its boxes are far less exact, and it has no "
    "tracks, velocities or road. If the cameras do not move, add --standing"
)


class Lifted(NamedTuple):
    labels: Labels
    road: Segmentation | None  # (Y, X) on the plain folder's map grid


class Lifting:
    """Finds the vehicle's body at once, and the labels as they are iterated over."""

    def __init__(self, frames: Sequence[Detected], classes: Sequence[str]) -> None:
        self._frames, self._classes = frames, classes
        self._poses = [frame.placed()[1] for frame in frames]
        self._posed = [index for index, pose in enumerate(self._poses) if pose is not None]
        self.rig = self._masked_rig()
        self._views = {camera.name: views_of(camera) for camera in self.rig}
        self._coming = label_objects(map(self._snapshot, frames))
        self._labels: list[Labels] = []
        self.notes: list[str] = []
        if without := len(frames) - len(self._posed):
            self.notes.append(f"{without} of {len(frames)} frames {NO_POSES}")

    def __iter__(self) -> Iterator[Lifted]:
        ground = None
        if self._posed:
            ground = road.Road(np.array([self._poses[i] for i in self._posed]), self._road_frame)
            self.notes += filter(None, [ground.why_none])
        places = {index: place for place, index in enumerate(self._posed)}
        for index in range(len(self._frames)):
            known = ground is not None and not ground.why_none and index in places
            yield Lifted(self._labels_of(index), ground.map(places[index]) if known else None)

    def _masked_rig(self) -> Rig:
        bodywork = Bodywork(self._frames[0].mounted)
        for frame, pose in zip(self._frames, self._poses, strict=True):
            bodywork.add(frame.thumbnails(), pose)
        return bodywork.masked_rig()

    def _snapshot(self, frame: Detected) -> Snapshot:
        stamp_ns, world_from_ego, rig = frame.placed()
        found = observe(rig, self._views, frame.boxes(), self._classes)
        if (points := frame.lidar()) is not None:
            found = with_ranges(found, points)
        return Snapshot(stamp_ns, world_from_ego, found)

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
            rig=frame.placed()[2],
            look=frame.look(),
            boxes=frame.boxes(),
            labels=self._labels_of(index),
            classes=self._classes,
        )
