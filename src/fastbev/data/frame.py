"""One moment of a drive, its lidar and its other ego frames, and what every data set offers."""

import bisect
import io
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastbev import files
from fastbev.data.images import Image, read_image
from fastbev.errors import Error
from fastbev.geometry import Rig, checks, inverse, pose, poses
from fastbev.geometry.boxes import BOX_VALUES, transform_boxes
from fastbev.geometry.checks import Bools, Floats, Integers

Points = NDArray[np.float32]  # (P, 3), finite
Lidar = Callable[[], Points]

MAX_SWEEP_BYTES = 256 << 20
NUSCENES_FLOATS = 5  # a point, in Lyft's files too

_PCD_HEADER_BYTES = 4096

UNKNOWN = 255  # in a segmentation label, beside 0 and 1

Segmentation = NDArray[np.uint8]

MAX_SKEW_NS = 500_000_000

# Any lidar further than this from the model's is another kind of mount, which it never saw.
MAX_DEGREES, MAX_METRES = 10, 0.5


@dataclass(frozen=True, eq=False)
class LidarFile:
    """A sweep that is read each time that it is called for, and not kept."""

    subject: str  # starts any message
    path: Path
    ego_from_lidar: Floats
    floats: int | None = None  # a point, in a file of bare float32

    def __call__(self) -> Points:
        with checks.about(self.subject):
            data = files.read_bytes(self.path, MAX_SWEEP_BYTES)
            with checks.about(str(self.path)):
                return in_ego(self._parse(data), self.ego_from_lidar)

    def _parse(self, data: bytes) -> NDArray[Any]:
        check_sweep_name(self.path, self.floats)
        if self.floats is None:
            return _PARSERS[self.path.suffix.lower()](data)
        if len(data) % (4 * self.floats):
            raise Error(f"{len(data)} bytes are not whole points of {self.floats} float32 each")
        return np.frombuffer(data, "<f4").reshape(-1, self.floats)


def check_sweep_name(path: Path, floats: int | None) -> None:
    described = path.suffix.lower() in _PARSERS
    if described and floats is not None:
        raise Error(f"{path.name} describes its own points, so it takes no floats")
    if not described and floats is None:
        raise Error(
            f"{path.name} is not .pcd or .npy: if it is bare float32, give the floats a point "
            "(4 in KITTI, 5 in nuScenes)"
        )


def in_ego(stored: NDArray[Any], ego_from_lidar: Floats) -> Points:
    """From rows that start with x, y and z, or records with those fields.

    Drivers mark a beam with no return by NaN or by the lidar's own origin. Those are left out.
    """
    if (names := stored.dtype.names) is not None:
        if not {"x", "y", "z"} <= set(names):
            raise Error(f"its fields are {checks.shown(list(names))}, expected x, y and z")
        stored = np.stack([stored[axis].ravel() for axis in "xyz"], axis=1)
    if stored.ndim < 2 or stored.shape[-1] < 3 or stored.dtype.kind != "f":
        raise Error(f"it holds {stored.dtype} {stored.shape}, expected floats (P, 3 or more)")
    with np.errstate(over="ignore", invalid="ignore"):
        points = stored[..., :3].reshape(-1, 3).astype(np.float64)
        moved: Points = (points @ ego_from_lidar[:3, :3].T + ego_from_lidar[:3, 3]).astype("f4")
    return np.asarray(moved[np.isfinite(moved).all(1) & points.any(1)])


def _npy(data: bytes) -> NDArray[Any]:
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except (ValueError, MemoryError) as error:
        raise Error(f"not a whole NumPy array of numbers: {error}") from None


def _pcd(data: bytes) -> NDArray[Any]:
    try:
        from pypcd4.pypcd4 import PointCloud
    except ImportError:
        raise Error("reading .pcd needs the pypcd4 package: pip install 'fastbev[label]'") from None
    if b"DATA ascii" in data[:_PCD_HEADER_BYTES]:  # pypcd4 takes only single spaces
        data = b"\n".join(b" ".join(line.split()) for line in data.splitlines())
    try:
        cloud = PointCloud.from_fileobj(io.BufferedReader(io.BytesIO(data)))
    except Exception:  # it passes on those of NumPy, pydantic, struct and lzf
        raise Error("it is damaged, or not a PCD file") from None
    points = np.atleast_1d(cloud.pc_data)
    if len(points) != cloud.metadata.points:
        raise Error(f"it holds {len(points)} of its {cloud.metadata.points} points")
    return points


_PARSERS = {".npy": _npy, ".pcd": _pcd}


@dataclass(frozen=True, eq=False)
class Labels:
    """The objects of one frame. Only a velocity may be NaN, which means that it is not known."""

    boxes: Floats  # (K, 9) in the ego frame, with velocities over the ground
    classes: Integers  # (K,) indices into the data set's classes
    observed: Bools  # (K,) false with no lidar points or no visible pixels: not scored
    tracks: Integers | None = None  # (K,) the same for one object throughout a drive
    attributes: tuple[str, ...] | None = None  # such as "vehicle.parked", or ""
    bicycle_racks: Floats | None = None  # (R, 9) boxes in which two-wheelers are not scored
    scores: Floats | None = None  # (K,) from 0 to 1, where a model made the labels

    def __post_init__(self) -> None:
        boxes = checked_boxes("boxes", self.boxes)
        count = len(boxes)
        checks.assign(
            self,
            boxes=boxes,
            classes=checked_indices("classes", self.classes, count),
            observed=checked_indices("observed", self.observed, count).astype(bool),
        )
        if self.tracks is not None:
            checks.assign(self, tracks=checked_indices("tracks", self.tracks, count))
        if self.attributes is not None:
            checks.assign(self, attributes=checked_attributes(self.attributes, count))
        if self.bicycle_racks is not None:
            checks.assign(self, bicycle_racks=checked_boxes("bicycle_racks", self.bicycle_racks))
        if self.scores is not None:
            checks.assign(self, scores=checks.finite("scores", self.scores, (count,)))

    def __len__(self) -> int:
        return len(self.boxes)

    def scoring(self, least: float) -> "Labels":
        """Those with at least that score. Labels with no scores count as sure."""
        return self if self.scores is None else self.subset(np.flatnonzero(self.scores >= least))

    def subset(self, rows: Integers) -> "Labels":
        return replace(
            self,
            boxes=self.boxes[rows],
            classes=self.classes[rows],
            observed=self.observed[rows],
            tracks=None if self.tracks is None else self.tracks[rows],
            attributes=self.attributes and tuple(self.attributes[i] for i in rows),
            scores=None if self.scores is None else self.scores[rows],
        )


@dataclass(frozen=True, eq=False)
class Frame:
    """The images of one moment, with their poses and any labels.

    `rig` is posed in the ego frame at `stamp_ns`, so the cameras' time skew is already in it.
    """

    name: str
    drive: str
    stamp_ns: int
    rig: Rig
    world_from_ego: Floats
    images: Mapping[str, Image]  # RGB, by camera; a dropped camera has none
    labels: Labels | None = None
    # (9,) in the ego frame: acceleration with gravity, rotation rate and velocity, in SI units.
    can_bus: Floats | None = None
    ego_from_mounts: Mapping[str, Floats] | None = None  # by camera, where skew has moved them
    lidar: Lidar | None = None  # reads (P, 3) finite float32 points in the ego frame
    # A published BEVFormer reads these two: the top lidar's mount, even without its points, and
    # whether w is negative in the quaternion that the data gives for `world_from_ego`.
    ego_from_lidar: Floats | None = None
    negative_quaternion: bool = False

    @property
    def mounted_rig(self) -> Rig:
        """The cameras where they sit on the vehicle, which is what a model is held to."""
        mounts = self.ego_from_mounts or {}
        return self.rig.map(
            lambda c: replace(c, ego_from_camera=mounts[c.name]) if c.name in mounts else c
        )

    def __post_init__(self) -> None:
        checks.assign(self, world_from_ego=poses.rigid("world_from_ego", self.world_from_ego))
        if self.ego_from_lidar is not None:
            checks.assign(self, ego_from_lidar=poses.rigid("ego_from_lidar", self.ego_from_lidar))
        if self.can_bus is not None:
            checks.assign(self, can_bus=checks.finite("can_bus", self.can_bus, (9,)))


class Dataset(Protocol):
    """Frames in drive and time order."""

    @property
    def classes(self) -> tuple[str, ...]: ...

    @property
    def map_classes(self) -> tuple[str, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Frame: ...

    def segmentation(self, index: int, points_in_ego: ArrayLike) -> Segmentation:
        """Ground points (..., 2) to (S, ...) of 0, 1 or UNKNOWN, one layer for each map class."""
        ...


def is_simulated(dataset: Dataset) -> bool:
    """A data set of rendered images says so with the optional member `simulated`."""
    return bool(getattr(dataset, "simulated", False))


def is_model_labelled(dataset: Dataset) -> bool:
    """A data set whose labels a model made says so with the optional member `model_labelled`."""
    return bool(getattr(dataset, "model_labelled", False))


@dataclass(frozen=True, eq=False)
class ImageFiles(Mapping[str, Image]):
    """A frame's images, each read from its file when it is asked for, and not kept."""

    subject: str  # starts any message
    rig: Rig
    paths: Mapping[str, Path]
    bits: int | None = None  # that 16-bit files use

    def __getitem__(self, camera: str) -> Image:
        with checks.about(self.subject):
            return read_image(self.paths[camera], self.rig[camera], self.bits)

    def __contains__(self, camera: object) -> bool:
        return camera in self.paths

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)


class LoadedImages(dict[str, Image]):
    """A frame's images in memory, with the files of those that `read_image` would give again."""

    def __init__(self, images: Mapping[str, Image], paths: Mapping[str, Path]) -> None:
        super().__init__(images)
        self.paths = paths


def paths_of(frame: Frame) -> Mapping[str, Path]:
    """Of those images that are files."""
    return frame.images.paths if isinstance(frame.images, ImageFiles | LoadedImages) else {}


def read_images(frame: Frame, cameras: Sequence[str]) -> tuple[dict[str, Image], list[str]]:
    """Those that can be read, and what is wrong with each of the others."""
    images, problems = {}, []
    for name in (name for name in cameras if name in frame.images):
        try:
            images[name] = frame.images[name]
        except Error as error:
            problems.append(str(error))
    return images, problems


def without_cameras(frame: Frame, dropped: Collection[str]) -> Frame:
    """The frame without their images. The other images stay the files that they are."""
    images, kept = frame.images, [name for name in frame.images if name not in dropped]
    if isinstance(images, ImageFiles):
        return replace(frame, images=replace(images, paths={n: images.paths[n] for n in kept}))
    paths = paths_of(frame)
    return replace(frame, images=LoadedImages({name: images[name] for name in kept}, paths))


def checked_boxes(name: str, value: ArrayLike) -> Floats:
    boxes = checks.floats(name, value)
    if boxes.shape == (0,):
        boxes = boxes.reshape(0, BOX_VALUES)
    if boxes.ndim != 2 or boxes.shape[1] != BOX_VALUES:
        raise Error(f"{name} has shape {boxes.shape}, expected (K, {BOX_VALUES})")
    usable = np.isfinite(boxes[:, :7]).all(1) & ~np.isinf(boxes[:, 7:]).any(1)
    usable &= (boxes[:, 3:6] > 0).all(1)
    if not usable.all():
        row = int(usable.argmin())
        values = ", ".join(f"{number:g}" for number in boxes[row])
        raise Error(f"{name}[{row}] is [{values}], expected finite numbers and positive sizes")
    return boxes


def checked_indices(name: str, value: ArrayLike, count: int) -> Integers:
    array = np.asarray(value)
    if array.shape != (count,) or (count and (array.dtype.kind not in "biu" or array.min() < 0)):
        raise Error(f"{name} is {checks.shown(value)}, expected {count} whole numbers from 0 up")
    return array.astype(np.int64)


def checked_attributes(attributes: Sequence[str], count: int) -> tuple[str, ...]:
    if len(attributes) != count or not all(isinstance(name, str) for name in attributes):
        raise Error(f"attributes is {checks.shown(attributes)}, expected {count} names")
    return tuple(attributes)


def now_from_then(stamps: Sequence[int], poses: Sequence[Floats], now: int, then_ns: int) -> Floats:
    """The ego frame at `then_ns` in that of frame `now`, at a steady speed and rate of turn.

    `stamps` rise, and `poses` are their `world_from_ego`.
    """
    skew = then_ns - stamps[now]
    if abs(skew) > MAX_SKEW_NS:
        raise Error(
            f"it is {skew / 1e9:.3g} s from its frame, past the limit of {MAX_SKEW_NS / 1e9} s"
        )
    if not skew:
        return np.eye(4)
    if len(stamps) < 2:
        raise Error("a drive of one frame shows no motion: give ego_from_camera, not stamp_ns")
    after = min(max(bisect.bisect_left(stamps, then_ns), 1), len(stamps) - 1)
    share = (then_ns - stamps[after - 1]) / (stamps[after] - stamps[after - 1])
    step = inverse(poses[after - 1]) @ poses[after]
    turn = cv2.Rodrigues(step[:3, :3].copy())[0]
    part = pose(share * step[:3, 3], cv2.Rodrigues(share * turn)[0])
    return np.asarray(inverse(poses[now]) @ poses[after - 1] @ part)


def level_lidar(position: Sequence[float]) -> Floats:
    """`ego_from_lidar` with x right, y forward and z up."""
    return pose(position, np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]]))


def ego_from_level(frame: Frame, lidar_position: Sequence[float] | None) -> Floats | None:
    """The ego frame as a published BEVFormer has it: that of a level lidar at a fixed place.

    Such a model learned in the frame of nuScenes's real lidar, which is tilted by a degree or three
    and differs from car to car. So its cameras go into that frame, and its boxes come back out.
    None unless the model has a lidar's position, and the frame has a lidar like that one.
    """
    if lidar_position is None or frame.ego_from_lidar is None:
        return None
    change = frame.ego_from_lidar @ inverse(level_lidar(lidar_position))
    turned = (np.trace(change[:3, :3]) - 1) / 2 < math.cos(math.radians(MAX_DEGREES))
    moved = math.dist(frame.ego_from_lidar[:3, 3], lidar_position) > MAX_METRES
    return None if turned or moved else change


def levelled(frame: Frame, ego_from_level: Floats | None) -> Frame:
    """With its cameras and boxes in the level frame. The model reads the vehicle's own pose."""
    if ego_from_level is None:
        return frame
    change, labels = inverse(ego_from_level), frame.labels
    if labels is not None:
        labels = replace(labels, boxes=transform_boxes(labels.boxes, change))
    return replace(frame, rig=frame.rig.map(lambda camera: camera.moved(change)), labels=labels)
