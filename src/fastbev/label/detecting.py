"""The networks' pass over a drive. Each frame's output is a file, so a stopped run loses none."""

import io
import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from functools import cache, lru_cache
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastbev import files
from fastbev.calibration.mounts import posed
from fastbev.data import Frame
from fastbev.data.drives import Drive
from fastbev.data.frame import read_images
from fastbev.data.images import Image
from fastbev.data.recordings.recording import ahead
from fastbev.errors import Error
from fastbev.files import PathLike
from fastbev.geometry import Rig
from fastbev.label.lifting import Arrays, Detected, thumbnail_size
from fastbev.label.networks import Detector2D, Images, Input, PretrainedNetwork, on_device
from fastbev.label.road import Keyframes, Look, patch_views
from fastbev.label.tracks import off_the_ground

DEFAULT_ROAD_NETWORK = "facebook/dinov2-small"
COMPONENTS = 64

_ALIKE = 0.15  # views whose sizes differ by less than this share take one size, and one batch
_ITERATIONS = 3

_READERS = 4
FRAMES_IN_FLIGHT = 2  # on a GPU, which works on one while the host launches the next


class RoadNetwork:
    """What a frame looks like: patch features, small enough to keep on disk.

    DINOv2, or a `transformers` vision transformer like it, by hub name or folder.
    """

    def __init__(
        self, name: PathLike = DEFAULT_ROAD_NETWORK, device: torch.device | str = "cpu"
    ) -> None:
        self._network = network = PretrainedNetwork("road network", "AutoModel", name, device)
        self.device = network.device
        if not network.model.config.model_type.startswith(("dinov2", "dinov3_vit")):
            kind = network.model.config.model_type
            raise Error(f"{network.subject} is a {kind} model, expected a DINOv2 or DINOv3 ViT")
        _compressed(torch.eye(2, device=self.device))  # threads race to load PyTorch's QR
        self._inputs = lru_cache(1)(self._inputs_for)

    def __call__(self, rig: Rig, images: Images) -> Look:
        """The look of a frame of the mounted rig. A camera with no image has no codes."""
        cameras = {i: own for i, own in enumerate(self._inputs(rig)) if rig[i].name in images}
        inputs = [each for views in cameras.values() for each in views]
        if not inputs:
            return {}
        patch = self._network.model.config.patch_size
        features: dict[int, Tensor] = {}
        for chosen, output in self._network.run(images, inputs):
            rows, columns = (side // patch for side in inputs[chosen[0]].shown.shape)
            tokens = output["last_hidden_state"][:, -rows * columns :].float()
            tokens = torch.nn.functional.normalize(tokens, dim=-1)
            features.update(zip(chosen, tokens, strict=True))
        mean, basis, codes = _compressed(torch.cat([features[i] for i in range(len(inputs))]))
        if not np.isfinite(basis).all():
            raise Error(f"{self._network.subject} gives numbers that are not finite")
        look: dict[str, NDArray[np.generic]] = {"mean": mean, "basis": basis}
        for index, views in cameras.items():
            if views:
                shape = (len(views), *(side // patch for side in views[0].shown.shape))
                own, codes = np.split(codes, [math.prod(shape)])
                look[f"codes_{index}"] = own.reshape(*shape, -1)
        return look

    def _inputs_for(self, rig: Rig) -> list[list[Input]]:
        patch, inputs = self._network.model.config.patch_size, []
        shapes: list[tuple[int, int]] = []
        for camera in rig:
            views = patch_views(camera)
            if views:
                shapes.append(own := (views[0].camera.height, views[0].camera.width))
                shapes[-1] = next(s for s in shapes if np.allclose(s, own, rtol=_ALIKE))
                views = patch_views(camera, shapes[-1])
            sizes = [(view.camera.width * patch, view.camera.height * patch) for view in views]
            pairs = zip(views, sizes, strict=True)
            inputs.append([Input.plan(camera, view, size, self.device) for view, size in pairs])
        return inputs


def _compressed(
    features: Tensor,
) -> tuple[NDArray[np.float16], NDArray[np.float32], NDArray[np.int8]]:
    """By the frame's own principal components, so that no frame depends on another."""
    mean = features.mean(dim=0)
    centred = features - mean
    covariance = centred.T @ centred
    # Subspace iteration is much quicker than a whole eigendecomposition.
    basis = torch.eye(len(mean), min(COMPONENTS, len(mean)), device=features.device)
    for _ in range(_ITERATIONS):
        basis = torch.linalg.qr(covariance @ basis).Q
    codes = centred @ basis
    steps = codes.abs().amax(dim=0).clamp(min=1e-12) / 127
    return (
        mean.half().cpu().numpy(),
        (basis * steps).T.cpu().numpy(),
        (codes / steps).round().to(torch.int8).cpu().numpy(),
    )


class Networks(NamedTuple):
    detector: Detector2D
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
            arrays: dict[str, Any] = running.result()
            np.savez(data := io.BytesIO(), **arrays)
            files.write_atomically(path, data.getvalue())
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
    images, problems = read_images(frame, frame.rig.names)
    arrays: Arrays = {
        "frame.stamp": np.array(frame.stamp_ns),
        "frame.cameras": np.array([posed(camera).ego_from_camera for camera in frame.rig]),
    }
    if has_pose:
        arrays["frame.pose"] = frame.world_from_ego
    for index, camera in enumerate(frame.rig):
        if (image := images.get(camera.name)) is not None:
            small = cv2.resize(image, thumbnail_size(camera), interpolation=cv2.INTER_AREA)
            arrays[f"image.{index}"] = cv2.imencode(".jpg", small)[1]
    try:
        if lidar and frame.lidar is not None:
            arrays["lidar.points"] = off_the_ground(frame.lidar())
    except Error as error:
        problems.append(str(error))
    return images, arrays | {"problems.text": np.array(problems, str)}
