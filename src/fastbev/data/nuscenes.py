"""nuScenes's names and official splits (Motional), and its JSON tables, which Lyft uses too."""

import bisect
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastbev.data.frame import NUSCENES_FLOATS, Frame, ImageFiles, Labels, LidarFile, Segmentation
from fastbev.data.maps import DriveMaps, maps_of_logs
from fastbev.data.reading import Record, frame_subject, read_json, reading
from fastbev.errors import Error
from fastbev.geometry import Camera, Pinhole, Rig, checks, inverse, pose, poses
from fastbev.geometry.checks import Floats

CLASSES = (
    "car",
    "truck",
    "construction_vehicle",
    "bus",
    "trailer",
    "barrier",
    "motorcycle",
    "bicycle",
    "pedestrian",
    "traffic_cone",
)
CAMERAS = (
    "CAM_FRONT",
    "CAM_FRONT_RIGHT",
    "CAM_FRONT_LEFT",
    "CAM_BACK",
    "CAM_BACK_LEFT",
    "CAM_BACK_RIGHT",
)
LIDAR_POSITION = (0.94, 0.0, 1.84)  # in the ego frame, to within 5 cm on each car
BICYCLE_RACK = "static_object.bicycle_rack"

# None marks a category that the detection benchmark leaves out.
CLASS_OF_CATEGORY = {
    "vehicle.car": "car",
    "vehicle.truck": "truck",
    "vehicle.construction": "construction_vehicle",
    "vehicle.bus.bendy": "bus",
    "vehicle.bus.rigid": "bus",
    "vehicle.trailer": "trailer",
    "movable_object.barrier": "barrier",
    "vehicle.motorcycle": "motorcycle",
    "vehicle.bicycle": "bicycle",
    "human.pedestrian.adult": "pedestrian",
    "human.pedestrian.child": "pedestrian",
    "human.pedestrian.construction_worker": "pedestrian",
    "human.pedestrian.police_officer": "pedestrian",
    "movable_object.trafficcone": "traffic_cone",
    "animal": None,
    "human.pedestrian.personal_mobility": None,
    "human.pedestrian.stroller": None,
    "human.pedestrian.wheelchair": None,
    "movable_object.debris": None,
    "movable_object.pushable_pullable": None,
    "vehicle.emergency.ambulance": None,
    "vehicle.emergency.police": None,
    BICYCLE_RACK: None,
}

_SCENES = {
    "train_detect": (
        "1-2 41-76 161-168 170-176 190-196 199-200 202-204 206-214 254-264 283-306 315-318 321 "
        "323-324 347-375 382 420-439 457-459 461-465 467-469 471-472 474-480 566 568 570-578 580 "
        "582-583 665-679 681 683-689 739-741 744 746-747 749-752 757-765 767-769 868-873 875-878 "
        "880 882-903 945 947 949 952-953 955-961 975-984 988-991 1011-1025 1074-1102 1104-1105"
    ),
    "train_track": (
        "4-11 19-34 120-135 138-139 149-152 154-155 157-160 177-185 187-188 218-220 222 224-253 "
        "328 376-381 383-386 388-403 405-408 410-419 440-456 499-502 504-515 517-518 525-539 "
        "541-546 584-600 639-664 695-698 700-701 703-719 726-728 730-731 733-738 786-787 789-792 "
        "803-806 808-813 815-817 819-822 847-856 858 860-866 992 994-1010 1044-1058 1106-1110"
    ),
    "val": (
        "3 12-18 35-36 38-39 92-110 221 268-278 329-332 344-346 519-524 552-565 625-627 629-630 "
        "632-638 770-771 775 777-778 780-784 794-800 802 904-917 919-931 962-963 966-969 971-972 "
        "1059-1073"
    ),
    "test": (
        "77-91 111-119 140 142-148 265-266 279-282 307-314 333-343 481-498 547-551 601-604 "
        "606-624 827-831 833-842 844-846 932-933 935-943 1026-1043"
    ),
    "mini_train": "61 553 655 757 796 1077 1094 1100",
    "mini_val": "103 916",
}
_SCENES["train"] = f"{_SCENES['train_detect']} {_SCENES['train_track']}"

MAX_VELOCITY_SECONDS = 1.5  # between labels of one object; twice that across three, as the devkit


def class_indices(categories: list[str], classes: tuple[str, ...]) -> checks.Integers:
    """-1 for a category that is left out."""
    indices = []
    for category in categories:
        name = category if category in classes else CLASS_OF_CATEGORY.get(category, category)
        if name is not None and name not in classes:
            raise Error(f"unknown class {checks.shown(name)}: expected one of {', '.join(classes)}")
        indices.append(-1 if name is None else classes.index(name))
    return np.array(indices, np.int64)


def camera_order(name: str) -> tuple[int, str]:
    return CAMERAS.index(name) if name in CAMERAS else len(CAMERAS), name


def pinhole(matrix: Any) -> Pinhole:
    intrinsics = checks.finite("the camera matrix", matrix, (3, 3))
    return Pinhole(intrinsics[0, 0], intrinsics[1, 1], intrinsics[0, 2], intrinsics[1, 2])


def placed(record: dict[str, Any], prefix: str = "") -> Floats:
    quaternion = poses.normalised(record[f"{prefix}rotation"])  # as the devkit does
    return pose(record[f"{prefix}translation"], quaternion_wxyz=quaternion)


def nanoseconds(microseconds: float) -> int:
    """Lyft's have a fraction, and a float cannot hold their product with 1000."""
    whole = math.floor(microseconds)
    return whole * 1000 + round((microseconds - whole) * 1000)


def scenes_of(split: str) -> set[str]:
    """The names of its scenes, or none if this is not the name of a split."""
    spans = (span.split("-") for span in _SCENES.get(split.lower().replace("-", "_"), "").split())
    return {f"scene-{n:04}" for span in spans for n in range(int(span[0]), int(span[-1]) + 1)}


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

    def by_sample(self) -> dict[str, list[Record]]:
        groups: dict[str, list[Record]] = {}
        for record in self.values():
            groups.setdefault(record["sample_token"], []).append(record)
        return groups


class Tables:
    """The keyframes of the tables in `folder`, whose file names are relative to `root`.

    With `cameras_only`, no label, map, CAN reading or other sensor is read, so none can fail.
    """

    def __init__(
        self, folder: Path, root: Path, maps: Mapping[str, Path], cameras_only: bool = False
    ) -> None:
        self._folder, self._root, self._cameras_only = folder, root, cameras_only
        self._samples = _Table(folder / "sample.json")
        self._sensors = _Table(folder / "sensor.json")
        self._calibrations = _Table(folder / "calibrated_sensor.json")
        self._instances = _Table(folder / "instance.json", skipped=cameras_only)
        self._categories = _Table(folder / "category.json", skipped=cameras_only)
        self._attributes = _Table(folder / "attribute.json", skipped=cameras_only)
        self._annotations = _Table(folder / "sample_annotation.json", skipped=cameras_only)
        self._tracks = {token: index for index, token in enumerate(self._instances)}
        # Five in six captures and poses belong to the sweeps between keyframes.
        captures = _Table(folder / "sample_data.json", lambda r: r.get("is_key_frame", True))
        with reading(str(folder / captures.name)):
            if cameras_only:
                for token in [token for token, each in captures.items() if self._is_stray(each)]:
                    del captures[token]
            self._captures = captures.by_sample()
            wanted = {capture["ego_pose_token"] for capture in captures.values()}
        self._poses = _Table(folder / "ego_pose.json", lambda r: str(r.get("token")) in wanted)
        with reading(str(folder / self._annotations.name)):
            self._objects = self._annotations.by_sample()
        with reading(str(folder / self._categories.name)):
            names = tuple(str(category["name"]) for category in self._categories.values())
        self.classes = CLASSES if any(map(CLASS_OF_CATEGORY.get, names)) else names

        scenes = _Table(folder / "scene.json")
        logs = {} if cameras_only else maps_of_logs(root, folder)
        with reading(str(folder)):
            self._frames = sorted(
                (
                    scenes[sample["scene_token"]]["name"],
                    nanoseconds(sample["timestamp"]),
                    t,
                )
                for t, sample in self._samples.items()
            )
            found = {
                s["name"]: logs[s["log_token"]] for s in scenes.values() if s["log_token"] in logs
            }
        self.drives = tuple(drive for drive, _, _ in self._frames)
        self._maps = DriveMaps(self.drives, found, maps)
        self.map_classes = self._maps.classes
        self._can: dict[str, tuple[list[int], Floats]] = {}

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, index: int) -> Frame:
        drive, stamp_ns, token = self._frames[index]
        subject = frame_subject(self._folder, token)
        with reading(subject):
            ego_pose = self._ego_pose(token)
            world_from_ego = placed(ego_pose)
            ego_from_world = inverse(world_from_ego)
            rig, paths, mounts = self._cameras(token, ego_from_world)
            labels = self._labels(token, world_from_ego) if self._annotations else None
            images = ImageFiles(subject, rig, paths)
            frame = Frame(token, drive, stamp_ns, rig, world_from_ego, images, labels, None, mounts)
            if self._cameras_only:
                return frame
            sweep = self._sweep(token)
            return replace(
                frame,
                can_bus=self._can_bus(drive, stamp_ns),
                lidar=self._lidar(subject, sweep, ego_from_world) if sweep else None,
                ego_from_lidar=self._mount(sweep) if sweep else None,
                negative_quaternion=ego_pose["rotation"][0] < 0,
            )

    def segmentation(self, index: int, points_in_ego: ArrayLike) -> Segmentation:
        drive, _, token = self._frames[index]
        with reading(frame_subject(self._folder, token)):
            return self._maps.segmentation(drive, placed(self._ego_pose(token)), points_in_ego)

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
        return placed(self._calibrations[capture["calibrated_sensor_token"]])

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
        cameras, paths, mounts = [], {}, {}
        for name in sorted(shots, key=camera_order):
            shot = shots[name]
            calibration = self._calibrations[shot["calibrated_sensor_token"]]
            now_from_then = ego_from_world @ placed(self._poses[shot["ego_pose_token"]])
            lens = pinhole(calibration["camera_intrinsic"])
            paths[name], mounts[name] = self._root / shot["filename"], placed(calibration)
            fired = now_from_then @ mounts[name]
            cameras.append(Camera(name, shot["width"], shot["height"], lens, fired))
        return Rig(cameras), paths, mounts

    def _sweep(self, token: str) -> Record | None:
        """The top lidar's, or else the first."""
        sweeps = [c for c in self._captures[token] if self._sensor(c)["modality"] == "lidar"]
        return min(sweeps, key=lambda c: self._sensor(c)["channel"] != "LIDAR_TOP", default=None)

    def _lidar(self, subject: str, sweep: Record, ego_from_world: Floats) -> LidarFile | None:
        """None without its file, as where only cameras were got."""
        if not (path := self._root / sweep["filename"]).is_file():
            return None
        now_from_then = ego_from_world @ placed(self._poses[sweep["ego_pose_token"]])
        return LidarFile(subject, path, now_from_then @ self._mount(sweep), NUSCENES_FLOATS)

    def _labels(self, token: str, world_from_ego: Floats) -> Labels:
        objects = self._objects.get(token, [])
        instances = [self._instances[each["instance_token"]] for each in objects]
        categories = [self._categories[each["category_token"]]["name"] for each in instances]
        classes = class_indices(categories, self.classes)
        boxes = self._boxes(objects, world_from_ego)
        kept = [each for each, index in zip(objects, classes, strict=True) if index >= 0]
        return Labels(
            boxes[classes >= 0],
            classes[classes >= 0],
            # Lyft writes -1 where points were not counted.
            np.array([each["num_lidar_pts"] + each["num_radar_pts"] != 0 for each in kept]),
            np.array([self._tracks[each["instance_token"]] for each in kept]),
            tuple(self._attribute(each["attribute_tokens"]) for each in kept),
            boxes[np.array([name == BICYCLE_RACK for name in categories], bool)],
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
                stamps = [nanoseconds(message["utime"]) for message in messages]
                values = [[*m["accel"], *m["rotation_rate"], *m["vel"]] for m in messages]
                self._can[drive] = stamps, checks.floats("a reading", values)
        stamps, readings = self._can[drive]
        return readings[max(bisect.bisect_right(stamps, stamp_ns) - 1, 0)] if stamps else None
