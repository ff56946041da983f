"""The networks' pass over a drive. Each frame's output is a file, so a stopped run loses none."""

import io
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from threading import Event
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

_READERS = 4
FRAMES_IN_FLIGHT = 2  # on a GPU, which works on one while the host launches the next


class Networks(NamedTuple):
    detector: Detector
    road: RoadNetwork


def detect(
    drive: Drive, networks: Networks, lidar: bool, folder: Path, advance: Callable[[int], object]
) -> list[Detected]:
    """Runs the networks on each frame that has no file in `folder` yet."""
    folder.mkdir(parents=True, exist_ok=True)
    rig, keyframes, done = Rig(map(posed, drive.rig), drive.rig.footprint), Keyframes(), []
    in_flight = 1 if str(networks.detector.device) == "cpu" else FRAMES_IN_FLIGHT
    readers, runners = ThreadPoolExecutor(_READERS), _runners(in_flight)
    pending: deque[tuple[Path, Future[Arrays]]] = deque()
    failed = Event()

    def run(reading: Future[tuple[dict[str, Image], Arrays]], is_key: bool) -> Arrays:
        if failed.is_set():  # on an earlier frame, whose error ends the pass
            raise CancelledError
        try:
            images, arrays = reading.result()
            tensors = on_device(images, networks.detector.device)
            boxes = networks.detector(drive.rig, tensors)
            look = networks.road(drive.rig, tensors) if is_key else {}
        except BaseException:
            failed.set()
            raise
        arrays |= {f"boxes.{rig.names.index(name)}": boxes[name] for name in images}
        arrays |= {f"look.{key}": value for key, value in look.items()}
        return arrays

    def write_until(left: int) -> None:
        while pending and (len(pending) > left or pending[0][1].done()):
            path, running = pending.popleft()
            _write(path, running.result())
            advance(1)

    with ExitStack() as stack:
        stack.callback(readers.shutdown, cancel_futures=True)
        stack.callback(lambda: wait([each for _, each in pending if not each.cancel()]))
        frames = stack.enter_context(closing(ahead(drive.frames())))
        for index, (frame, has_pose) in enumerate(frames):
            is_key = has_pose and keyframes.takes(frame.world_from_ego)
            done.append(Detected(folder / f"{index:06d}-{frame.stamp_ns}.npz", rig))
            if done[-1].path.exists():
                advance(1)
                continue
            reading = readers.submit(_read, frame, has_pose, lidar)
            pending.append((done[-1].path, runners.submit(run, reading, is_key)))
            write_until(_READERS + in_flight)
        write_until(0)
    return done


@cache
def _runners(count: int) -> ThreadPoolExecutor:
    """They outlive a drive, because each new thread has cuDNN plan every convolution again."""
    return ThreadPoolExecutor(count)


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
