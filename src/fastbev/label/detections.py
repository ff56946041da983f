"""The networks' pass over a drive. Each frame's output is a file, so a stopped run loses none."""

import io
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev import files
from fastbev.calibration.mounts import posed
from fastbev.data import Frame
from fastbev.data.drives import Drive
from fastbev.data.images import Image
from fastbev.data.recordings.threads import ahead
from fastbev.errors import Error
from fastbev.geometry import Camera, Rig
from fastbev.geometry.checks import Floats
from fastbev.label.detector import Detector, Rows
from fastbev.label.lidar import off_the_ground
from fastbev.label.looks import Look, RoadNetwork
from fastbev.label.networks import on_device
from fastbev.label.road import Keyframes

_THUMBNAIL_SIDE = 400
_FRAMES_AHEAD = 3

Arrays = dict[str, NDArray[Any]]


class Networks(NamedTuple):
    detector: Detector
    road: RoadNetwork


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

    def placed(self) -> tuple[int, Floats | None, Rig]:
        """Its stamp, its `world_from_ego` if that is known, and the cameras where they fired."""
        part = self._part("frame.")
        pairs = zip(self.mounted, part["cameras"], strict=True)
        rig = Rig(replace(camera, ego_from_camera=pose, mask=None) for camera, pose in pairs)
        return int(part["stamp"]), part.get("pose"), rig

    def boxes(self) -> dict[str, Rows]:
        """For the cameras that were not dropped."""
        return self._by_camera("boxes.")

    def look(self) -> Look:
        return self._part("look.")

    def lidar(self) -> NDArray[np.float32] | None:
        return self._part("lidar.").get("points")

    def problems(self) -> list[str]:
        return list(self._part("problems.")["text"])

    def thumbnails(self) -> Mapping[str, Image]:
        return _Encoded(self._by_camera("image."))


@dataclass(frozen=True, eq=False)
class _Encoded(Mapping[str, Image]):
    jpegs: Arrays

    def __getitem__(self, camera: str) -> Image:
        return np.asarray(cv2.imdecode(self.jpegs[camera], cv2.IMREAD_COLOR), np.uint8)

    def __contains__(self, camera: object) -> bool:
        return camera in self.jpegs

    def __iter__(self) -> Iterator[str]:
        return iter(self.jpegs)

    def __len__(self) -> int:
        return len(self.jpegs)


def thumbnail_size(camera: Camera) -> tuple[int, int]:
    factor = max(round(max(camera.width, camera.height) / _THUMBNAIL_SIDE), 1)
    return max(camera.width // factor, 1), max(camera.height // factor, 1)


def detect(
    drive: Drive, networks: Networks, lidar: bool, folder: Path, advance: Callable[[int], object]
) -> list[Detected]:
    """Runs the networks on each frame that has no file in `folder` yet."""
    folder.mkdir(parents=True, exist_ok=True)
    rig, keyframes, done = Rig(map(posed, drive.rig), drive.rig.footprint), Keyframes(), []
    pending: deque[tuple[Path, bool, Future[tuple[dict[str, Image], Arrays]]]] = deque()
    writing: Future[None] | None = None

    def run_networks() -> None:
        nonlocal writing
        path, is_key, reading = pending.popleft()
        images, arrays = reading.result()
        tensors = on_device(images, networks.detector.device)
        boxes = networks.detector(drive.rig, tensors)
        arrays |= {f"boxes.{rig.names.index(name)}": boxes[name] for name in images}
        if is_key:
            arrays |= {f"look.{k}": v for k, v in networks.road(drive.rig, tensors).items()}
        if writing:
            writing.result()
        writing = pool.submit(_write, path, arrays)
        advance(1)

    with ThreadPoolExecutor(_FRAMES_AHEAD + 1) as pool, closing(ahead(drive.frames())) as frames:
        for index, (frame, has_pose) in enumerate(frames):
            _check_cameras(frame, drive.rig)
            is_key = has_pose and keyframes.takes(frame.world_from_ego)
            done.append(Detected(folder / f"{index:06d}-{frame.stamp_ns}.npz", rig))
            if done[-1].path.exists():
                advance(1)
                continue
            pending.append((done[-1].path, is_key, pool.submit(_read, frame, has_pose, lidar)))
            if len(pending) > _FRAMES_AHEAD:
                run_networks()
        while pending:
            run_networks()
        if writing:
            writing.result()
    return done


def _check_cameras(frame: Frame, rig: Rig) -> None:
    def optics(cameras: Rig) -> list[object]:
        return [(each.name, each.width, each.height, each.lens) for each in cameras]

    if optics(frame.rig) != optics(rig):
        raise Error(
            f"frame {frame.name!r} has other cameras or lenses than the first of drive "
            f"{frame.drive!r}: start a new drive there"
        )


def _read(frame: Frame, has_pose: bool, lidar: bool) -> tuple[dict[str, Image], Arrays]:
    """An image or a sweep that cannot be read counts as dropped."""
    images, problems = {}, []
    arrays: Arrays = {
        "frame.stamp": np.array(frame.stamp_ns),
        "frame.cameras": np.array([posed(camera).ego_from_camera for camera in frame.rig]),
    }
    if has_pose:
        arrays["frame.pose"] = frame.world_from_ego
    for index, camera in enumerate(frame.rig):
        try:
            if camera.name in frame.images:
                images[camera.name] = image = frame.images[camera.name]
                small = cv2.resize(image, thumbnail_size(camera), interpolation=cv2.INTER_AREA)
                arrays[f"image.{index}"] = cv2.imencode(".jpg", small)[1]
        except Error as error:
            problems.append(str(error))
    try:
        if lidar and frame.lidar is not None:
            arrays["lidar.points"] = off_the_ground(frame.lidar())
    except Error as error:
        problems.append(str(error))
    return images, arrays | {"problems.text": np.array(problems, str)}


def _write(path: Path, arrays: Mapping[str, Any]) -> None:
    np.savez(data := io.BytesIO(), **arrays)
    files.write_atomically(path, data.getvalue())
