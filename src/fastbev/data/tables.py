"""A data set in nuScenes's JSON tables, as nuScenes and Lyft publish them."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from fastbev.data import nuscenes
from fastbev.data.frame import Frame, ImageFiles, Labels, Segmentation
from fastbev.data.lidar import NUSCENES_FLOATS, LidarFile
from fastbev.data.maps import DriveMaps, maps_by_prefix, maps_of_logs
from fastbev.data.reading import Record, frame_subject, read_json, reading
from fastbev.errors import Error
from fastbev.geometry import Camera, Rig, checks, inverse
from fastbev.geometry.checks import Floats

MAX_VELOCITY_SECONDS = 1.5  # between labels of one object; twice that across three, as the devkit


class _Table(dict[str, Record]):
    """Records by token."""

    def __init__(
        self, path: Path, keep: Callable[[Record], bool] | None = None, skipped: bool = False
    ) -> None:
        self.name = path.name
        change = (lambda record: record if keep(record) else None) if keep else None
        records = [] if skipped else read_json(path, change)
        with reading(str(path)):
            super().__init__((record["token"], record) for record in records if record is not None)

    def __missing__(self, token: str) -> Record:
        raise Error(f"{self.name} has no record with the token {checks.shown(token)}")


class Tables:
    """The keyframes of the tables in `folder`, whose file names are relative to `root`.

    With `cameras_only`, no label, map, CAN reading or other sensor is read, so none can fail.
    """

    def __init__(
        self, folder: Path, root: Path, maps: Mapping[str, Path], cameras_only: bool = False
    ) -> None:
        def labels(name: str) -> _Table:
            return _Table(folder / name, skipped=cameras_only)

        self._folder, self._root, self._cameras_only = folder, root, cameras_only
        self._samples = _Table(folder / "sample.json")
        self._sensors = _Table(folder / "sensor.json")
        self._calibrations = _Table(folder / "calibrated_sensor.json")
        self._instances = labels("instance.json")
        self._categories = labels("category.json")
        self._attributes = labels("attribute.json")
        self._annotations = labels("sample_annotation.json")
        self._tracks = {token: index for index, token in enumerate(self._instances)}
        # Five in six captures and poses belong to the sweeps between keyframes.
        captures = _Table(folder / "sample_data.json", lambda r: r.get("is_key_frame", True))
        with reading(str(folder / captures.name)):
            if cameras_only:
                for token in [token for token, each in captures.items() if self._is_stray(each)]:
                    del captures[token]
            self._captures = _by_sample(captures)
            wanted = {capture["ego_pose_token"] for capture in captures.values()}
        self._poses = _Table(folder / "ego_pose.json", lambda r: str(r.get("token")) in wanted)
        with reading(str(folder / self._annotations.name)):
            self._objects = _by_sample(self._annotations)
        with reading(str(folder / self._categories.name)):
            names = tuple(str(category["name"]) for category in self._categories.values())
        self.classes = (
            nuscenes.CLASSES if any(map(nuscenes.CLASS_OF_CATEGORY.get, names)) else names
        )

        scenes = _Table(folder / "scene.json")
        logs = {} if cameras_only else maps_of_logs(root, folder)
        with reading(str(folder)):
            self._frames = sorted(
                (
                    scenes[sample["scene_token"]]["name"],
                    nuscenes.nanoseconds(sample["timestamp"]),
                    t,
                )
                for t, sample in self._samples.items()
            )
            found = {
                s["name"]: logs[s["log_token"]] for s in scenes.values() if s["log_token"] in logs
            }
        self.drives = tuple(drive for drive, _, _ in self._frames)
        self._maps = DriveMaps(found | maps_by_prefix(self.drives, maps))
        self.map_classes = self._maps.classes
        self._can: dict[str, tuple[list[int], Floats]] = {}

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, index: int) -> Frame:
        drive, stamp_ns, token = self._frames[index]
        subject = frame_subject(self._folder, token)
        with reading(subject):
            world_from_ego = self._world_from_ego(token)
            rig, paths, mounts = self._cameras(token, inverse(world_from_ego))
            labels = self._labels(token, world_from_ego) if self._annotations else None
            images = ImageFiles(subject, rig, paths)
            frame = Frame(token, drive, stamp_ns, rig, world_from_ego, images, labels, None, mounts)
            if self._cameras_only:
                return frame
            sweep = self._sweep(token)
            return replace(
                frame,
                can_bus=self._can_bus(drive, stamp_ns),
                lidar=self._lidar(subject, sweep, inverse(world_from_ego)) if sweep else None,
                ego_from_lidar=self._mount(sweep) if sweep else None,
                negative_quaternion=self._ego_pose(token)["rotation"][0] < 0,
            )

    def segmentation(self, index: int, points_in_ego: ArrayLike) -> Segmentation:
        drive, _, token = self._frames[index]
        with reading(frame_subject(self._folder, token)):
            return self._maps.segmentation(drive, self._world_from_ego(token), points_in_ego)

    def rig_key(self, index: int) -> Hashable:
        keys = "calibrated_sensor_token", "width", "height"
        captures = self._captures.get(self._frames[index][2], [])
        return frozenset(tuple(str(capture.get(key)) for key in keys) for capture in captures)

    def _sensor(self, capture: Record) -> Record:
        return self._sensors[self._calibrations[capture["calibrated_sensor_token"]]["sensor_token"]]

    def _is_stray(self, capture: Record) -> bool:
        """No image, and of a sensor that the tables do not describe."""
        calibration = self._calibrations.get(capture["calibrated_sensor_token"], {})
        return not capture.get("width") and calibration.get("sensor_token") not in self._sensors

    def _mount(self, capture: Record) -> Floats:
        return nuscenes.placed(self._calibrations[capture["calibrated_sensor_token"]])

    def _world_from_ego(self, token: str) -> Floats:
        return nuscenes.placed(self._ego_pose(token))

    def _ego_pose(self, token: str) -> Record:
        """At the top lidar's capture, or else at the capture nearest to the keyframe's time."""
        if token not in self._captures:
            raise Error("sample_data.json has no keyframe capture for it")
        now = self._samples[token]["timestamp"]
        reference = min(
            self._captures[token],
            key=lambda c: (self._sensor(c)["channel"] != "LIDAR_TOP", abs(c["timestamp"] - now)),
        )
        return self._poses[reference["ego_pose_token"]]

    def _cameras(
        self, token: str, ego_from_world: Floats
    ) -> tuple[Rig, dict[str, Path], dict[str, Floats]]:
        sensed = [(self._sensor(capture), capture) for capture in self._captures[token]]
        shots = {s["channel"]: capture for s, capture in sensed if s["modality"] == "camera"}
        cameras, mounts = [], {}
        for name in sorted(shots, key=nuscenes.camera_order):
            shot = shots[name]
            calibration = self._calibrations[shot["calibrated_sensor_token"]]
            now_from_then = ego_from_world @ nuscenes.placed(self._poses[shot["ego_pose_token"]])
            lens = nuscenes.pinhole(calibration["camera_intrinsic"])
            mounts[name] = nuscenes.placed(calibration)
            placed = now_from_then @ mounts[name]
            cameras.append(Camera(name, shot["width"], shot["height"], lens, placed))
        return (
            Rig(cameras),
            {c.name: self._root / shots[c.name]["filename"] for c in cameras},
            mounts,
        )

    def _sweep(self, token: str) -> Record | None:
        """The top lidar's, or else the first."""
        sweeps = [c for c in self._captures[token] if self._sensor(c)["modality"] == "lidar"]
        return min(sweeps, key=lambda c: self._sensor(c)["channel"] != "LIDAR_TOP", default=None)

    def _lidar(self, subject: str, sweep: Record, ego_from_world: Floats) -> LidarFile | None:
        """None without its file, as where only cameras were got."""
        if not (path := self._root / sweep["filename"]).is_file():
            return None
        now_from_then = ego_from_world @ nuscenes.placed(self._poses[sweep["ego_pose_token"]])
        return LidarFile(subject, path, now_from_then @ self._mount(sweep), NUSCENES_FLOATS)

    def _labels(self, token: str, world_from_ego: Floats) -> Labels:
        objects = self._objects.get(token, [])
        instances = [self._instances[each["instance_token"]] for each in objects]
        categories = [self._categories[each["category_token"]]["name"] for each in instances]
        classes = nuscenes.class_indices(categories, self.classes)
        boxes = self._boxes(objects, world_from_ego)
        kept = [each for each, index in zip(objects, classes, strict=True) if index >= 0]
        return Labels(
            boxes[classes >= 0],
            classes[classes >= 0],
            # Lyft writes -1 where points were not counted.
            np.array([each["num_lidar_pts"] + each["num_radar_pts"] != 0 for each in kept]),
            np.array([self._tracks[each["instance_token"]] for each in kept]),
            tuple(self._attribute(each["attribute_tokens"]) for each in kept),
            boxes[np.array([name == nuscenes.BICYCLE_RACK for name in categories], bool)],
        )

    def _attribute(self, tokens: list[str]) -> str:
        return str(self._attributes[tokens[0]]["name"]) if len(tokens) == 1 else ""

    def _boxes(self, objects: list[Record], world_from_ego: Floats) -> Floats:
        def column(key: str, length: int) -> Floats:
            values = [each[key] for each in objects] or np.empty((0, length))
            return checks.finite(f"an annotation's {key}", values, (len(objects), length))

        centres = (column("translation", 3) - world_from_ego[:3, 3]) @ world_from_ego[:3, :3]
        w, x, y, z = column("rotation", 4).T
        # Inverting the level part, so that `transform_boxes` gives the world's values back exactly.
        to_ego = np.linalg.inv(world_from_ego[:2, :2]).T
        headings = np.stack([w * w + x * x - y * y - z * z, 2 * (x * y + w * z)], axis=1) @ to_ego
        yaws = np.arctan2(headings[:, 1], headings[:, 0])
        velocities = np.reshape([self._velocity(each) for each in objects], (-1, 2)) @ to_ego
        return np.column_stack([centres, column("size", 3)[:, [1, 0, 2]], yaws, velocities])

    def _velocity(self, annotation: Record) -> Floats:
        """In the world. A link may dangle, where the tables are part of a larger set."""
        first, last = (self._annotations.get(annotation[k], annotation) for k in ("prev", "next"))
        start, end = (self._samples[each["sample_token"]]["timestamp"] for each in (first, last))
        seconds, steps = (end - start) / 1e6, (first is not annotation) + (last is not annotation)
        if not 0 < seconds <= MAX_VELOCITY_SECONDS * steps:
            return np.full(2, np.nan)
        return np.asarray(np.subtract(last["translation"], first["translation"])[:2] / seconds)

    def _can_bus(self, drive: str, stamp_ns: int) -> Floats | None:
        """The last `pose` message of the CAN bus expansion that is not later than the frame."""
        if drive not in self._can:
            path = self._root / "can_bus" / f"{drive}_pose.json"
            messages = read_json(path) if path.is_file() else []
            with reading(str(path)):
                stamps = [nuscenes.nanoseconds(message["utime"]) for message in messages]
                values = [[*m["accel"], *m["rotation_rate"], *m["vel"]] for m in messages]
                self._can[drive] = stamps, checks.floats("a reading", values)
        stamps, readings = self._can[drive]
        return readings[max(bisect.bisect_right(stamps, stamp_ns) - 1, 0)] if stamps else None


def _by_sample(table: _Table) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for record in table.values():
        groups[record["sample_token"]].append(record)
    return dict(groups)
