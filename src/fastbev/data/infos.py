"""mmdet3d's info files: the older layout (`infos`) and that of version 1.1 (`data_list`)."""

from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastbev.data import nuscenes
from fastbev.data.frame import NUSCENES_FLOATS, Frame, ImageFiles, Labels, LidarFile, Segmentation
from fastbev.data.maps import DriveMaps, maps_of_logs
from fastbev.data.reading import Record, frame_subject, load_pickle, reading
from fastbev.errors import Error
from fastbev.geometry import Camera, Pinhole, Rig, checks, inverse, pose, poses
from fastbev.geometry.boxes import from_old_mmdet3d, transform_boxes
from fastbev.geometry.checks import Floats

IMAGE_SIZE = (1600, 900)  # nuScenes's: info files do not state it
MAX_GAP_NS = 2_000_000_000  # with no scene token, a longer pause starts a new drive

_LONGER_THAN_WIDE = ("car", "truck", "bus", "bicycle", "motorcycle")
_NOT_CAMERAS = ("gt_boxes", "instances", "can_bus", "num_features")


class _Shot(NamedTuple):
    file: str
    lens: Pinhole
    lidar_from_camera: Floats  # between the two moments of capture, so with the skew in it
    mount: Floats | None  # ego_from_camera without the time skew


class _Entry(NamedTuple):
    """One frame of either layout. Boxes are in our convention, but in the lidar's frame."""

    name: str
    stamp_ns: int
    log: str
    scene: str | None
    world_from_ego: Floats
    ego_from_lidar: Floats
    shots: dict[str, _Shot]
    boxes: Floats | None
    categories: list[str]
    points: Any
    can_bus: Floats | None
    sweep: str  # the lidar's file
    floats: int  # a point
    negative_quaternion: bool = False  # 1.1 stores a matrix, which has lost the sign


class Infos:
    """`other_classes` are accepted in the older layout, which does not list its classes.

    With `cameras_only`, no label, map or CAN reading is read, so none can be at fault.
    """

    def __init__(
        self,
        path: Path,
        root: Path,
        maps: Mapping[str, Path],
        image_size: tuple[int, int],
        other_classes: Sequence[str],
        cameras_only: bool = False,
    ) -> None:
        self._path, self._root, self._image_size = path, root, image_size
        document = load_pickle(path)
        if not isinstance(document, dict) or not document.keys() & {"infos", "data_list"}:
            raise Error(f"{path} is not an mmdet3d info file: it has no 'infos' or 'data_list'")
        self._is_old = "infos" in document
        with reading(str(path)):
            header = document.get("metadata" if self._is_old else "metainfo", {})
            records = list(document["infos" if self._is_old else "data_list"])
            if cameras_only:
                header = {}
                records = [{k: v for k, v in r.items() if k not in _NOT_CAMERAS} for r in records]
            self._names = _class_names(header)
            self._width_first = self._is_old and _stores_width_first(records)
            tables = root / str(header.get("version"))
        listed = tuple(other_classes if self._is_old else self._names.values())
        others = tuple(name for name in listed if name not in nuscenes.CLASSES)
        self.classes = listed if others and not self._is_old else nuscenes.CLASSES + others

        self._entries, self.drives = _in_drives([self._entry(*each) for each in enumerate(records)])
        logs = maps_of_logs(root, tables) if (tables / "log.json").is_file() else {}
        pairs = zip(self.drives, self._entries, strict=True)
        found = {drive: logs[entry.log] for drive, entry in pairs if entry.log in logs}
        self._maps = DriveMaps(self.drives, found, maps)
        self.map_classes = self._maps.classes

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Frame:
        entry = self._entries[index]
        subject = frame_subject(self._path, entry.name)
        with reading(subject):
            shots = {k: entry.shots[k] for k in sorted(entry.shots, key=nuscenes.camera_order)}
            rig = Rig(
                Camera(name, *self._image_size, lens, entry.ego_from_lidar @ lidar_from_camera)
                for name, (_, lens, lidar_from_camera, _) in shots.items()
            )
            paths = {name: self._find(name, shot.file) for name, shot in shots.items()}
            return Frame(
                entry.name,
                self.drives[index],
                entry.stamp_ns,
                rig,
                entry.world_from_ego,
                ImageFiles(subject, rig, paths),
                self._labels(entry),
                entry.can_bus,
                {name: shot.mount for name, shot in shots.items() if shot.mount is not None},
                self._lidar(subject, entry),
                entry.ego_from_lidar,
                entry.negative_quaternion,
            )

    def segmentation(self, index: int, points_in_ego: ArrayLike) -> Segmentation:
        world_from_ego = self._entries[index].world_from_ego
        return self._maps.segmentation(self.drives[index], world_from_ego, points_in_ego)

    def rig_key(self, index: int) -> Hashable:
        return frozenset(
            (name, lens, (lidar_from_camera if mount is None else mount).tobytes())
            for name, (_, lens, lidar_from_camera, mount) in self._entries[index].shots.items()
        )

    def _entry(self, index: int, record: Record) -> _Entry:
        name = record.get("token", index) if isinstance(record, dict) else index
        with reading(frame_subject(self._path, name)):
            if self._is_old:
                return _old_entry(record, self._width_first)
            return _new_entry(record, self._names)

    def _labels(self, entry: _Entry) -> Labels | None:
        if entry.boxes is None:
            return None
        boxes = transform_boxes(entry.boxes, entry.ego_from_lidar)
        classes = nuscenes.class_indices(entry.categories, self.classes)
        racks = np.array([name == nuscenes.BICYCLE_RACK for name in entry.categories], bool)
        kept, observed = classes >= 0, np.asarray(entry.points) != 0
        return Labels(boxes[kept], classes[kept], observed[kept], bicycle_racks=boxes[racks])

    def _lidar(self, subject: str, entry: _Entry) -> LidarFile | None:
        """None without its file, since many download the cameras alone."""
        path = self._find("LIDAR_TOP", entry.sweep)
        path = path if path.is_file() else self._root / "lidar" / path.name  # as Lyft has it
        floats = checks.whole("the floats of a lidar point", entry.floats, 3, 64)
        return LidarFile(subject, path, entry.ego_from_lidar, floats) if path.is_file() else None

    def _find(self, sensor: str, stored: str) -> Path:
        """The stored path is a bare name in 1.1, and from its maker's own folder before that."""
        name = PureWindowsPath(stored).name
        places = [self._root / "samples" / sensor / name, self._root / stored, self._root / name]
        return next(filter(Path.is_file, places), places[0])


def _class_names(header: Record) -> dict[int, str]:
    """By index. The converter lists every category that it leaves out too, with the index -1."""
    if "categories" not in header:
        return dict(enumerate(header.get("classes") or header.get("CLASSES") or ()))
    return {index: name for name, index in header["categories"].items() if index >= 0}


def _old_entry(record: Record, width_first: bool) -> _Entry:
    shots = {
        name: _Shot(
            str(camera["data_path"]),
            nuscenes.pinhole(camera["cam_intrinsic"]),
            pose(camera["sensor2lidar_translation"], camera["sensor2lidar_rotation"]),
            nuscenes.placed(camera, "sensor2ego_") if "sensor2ego_rotation" in camera else None,
        )
        for name, camera in record["cams"].items()
    }
    boxes, categories, points = None, [], None
    if "gt_boxes" in record:
        categories = [str(name) for name in record["gt_names"]]
        boxes = _rows(record["gt_boxes"], record.get("gt_velocity"), len(categories))
        if width_first:
            boxes[:, 2] -= boxes[:, 5] / 2  # info files hold the centre, unlike a model's rows
            boxes = from_old_mmdet3d(boxes)
        points = np.asarray(np.add(record["num_lidar_pts"], record["num_radar_pts"]))
    return _Entry(
        str(record["token"]),
        nuscenes.nanoseconds(record["timestamp"]),
        _log(record["lidar_path"]),
        record.get("scene_token"),
        nuscenes.placed(record, "ego2global_"),
        nuscenes.placed(record, "lidar2ego_"),
        shots,
        boxes,
        categories,
        points,
        _can_bus(record),
        str(record["lidar_path"]),
        record.get("num_features", NUSCENES_FLOATS),
        bool(record["ego2global_rotation"][0] < 0),
    )


def _new_entry(record: Record, names: Mapping[int, str]) -> _Entry:
    shots = {
        name: _Shot(
            str(camera["img_path"]),
            nuscenes.pinhole(camera["cam2img"]),
            inverse(camera["lidar2cam"]),
            poses.rigid("cam2ego", camera["cam2ego"]) if "cam2ego" in camera else None,
        )
        for name, camera in record["images"].items()
    }
    objects = [each for each in record.get("instances", []) if each["bbox_label_3d"] != -1]
    for each in objects:
        if each["bbox_label_3d"] not in names:
            raise Error(f"unknown class {checks.shown(each['bbox_label_3d'])}: not in metainfo")
    velocities = [each.get("velocity", (np.nan, np.nan)) for each in objects]
    boxes = _rows([each["bbox_3d"] for each in objects], velocities, len(objects))
    return _Entry(
        str(record["token"]),
        nuscenes.nanoseconds(round(float(record["timestamp"]) * 1e6)),
        _log(record["lidar_points"]["lidar_path"]),
        record.get("scene_token"),
        poses.rigid("ego2global", record["ego2global"]),
        poses.rigid("lidar2ego", record["lidar_points"]["lidar2ego"]),
        shots,
        boxes if "instances" in record else None,
        [names[each["bbox_label_3d"]] for each in objects],
        [each.get("num_lidar_pts", -1) + each.get("num_radar_pts", 0) for each in objects],
        _can_bus(record),
        str(record["lidar_points"]["lidar_path"]),
        record["lidar_points"].get("num_pts_feats", NUSCENES_FLOATS),
    )


def _rows(boxes: Any, velocities: Any, count: int) -> Floats:
    rows = np.full((count, 9), np.nan)
    if count or len(boxes):
        rows[:, :7] = checks.finite("the array of boxes", boxes, (count, 7))
        if velocities is not None:
            rows[:, 7:] = checks.floats("velocity", velocities).reshape(count, 2)
    return rows


def _can_bus(record: Record) -> Floats | None:
    """BEVFormer's converter adds 18 numbers, of which these are readings."""
    return checks.finite("can_bus", record["can_bus"], (18,))[7:16] if "can_bus" in record else None


def _log(lidar_path: str) -> str:
    log, separator, _ = PureWindowsPath(lidar_path).name.partition("__")
    return log if separator else "drive"


def _stores_width_first(records: list[Record]) -> bool:
    """mmdet3d 1.0 changed to length, width and the plain yaw, and left no mark but the shapes."""
    votes = 0
    for record in records:
        for box, name in zip(record.get("gt_boxes", ()), record.get("gt_names", ()), strict=False):
            if name in _LONGER_THAN_WIDE:
                votes += 1 if box[3] < box[4] else -1
    return votes >= 0


def _in_drives(entries: list[_Entry]) -> tuple[list[_Entry], tuple[str, ...]]:
    """In drive and time order, with each one's drive: its log's name and a count."""
    entries = sorted(entries, key=lambda entry: (entry.log, entry.stamp_ns))
    drives, count = [], 0
    for before, entry in zip([None, *entries], entries, strict=False):
        if before is None or before.log != entry.log:
            count = 1
        elif before.scene != entry.scene or entry.stamp_ns - before.stamp_ns > MAX_GAP_NS:
            count += 1
        drives.append(f"{entry.log}-{count}")
    return entries, tuple(drives)
