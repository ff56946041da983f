"""The networks' pass over a drive. Each frame's output is a file, so a stopped run loses none."""

import io
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from fastbev import files
from fastbev.calibration.mounts import posed
from fastbev.data import Frame
from fastbev.data.drives import Drive
from fastbev.data.images import Image
from fastbev.data.recordings.threads import ahead
from fastbev.errors import Error
from fastbev.geometry import Rig
from fastbev.label.detected import Arrays, Detected, thumbnail_size
from fastbev.label.detector import Detector
from fastbev.label.lidar import off_the_ground
from fastbev.label.looks import RoadNetwork
from fastbev.label.networks import on_device
from fastbev.label.road import Keyframes

_FRAMES_AHEAD = 3


class Networks(NamedTuple):
    detector: Detector
    road: RoadNetwork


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
