"""Loading and augmenting stored frames: their order, their images, and the reading processes.

The geometry follows each random change of the images and of the ego frame exactly.
"""

import contextlib
import functools
import io
import math
import mmap
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import PIL.ExifTags
import PIL.Image
import torch
import torch.utils.data
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, get_worker_info

from fastbev.data import Dataset, Frame
from fastbev.data.frame import ImageFiles
from fastbev.data.images import Image, image_bytes
from fastbev.errors import Error
from fastbev.geometry import Camera, Rig
from fastbev.geometry.checks import Bools, Floats, Integers
from fastbev.nn.preprocessing import image_of, scaled_height
from fastbev.ops import Calibration
from fastbev.ops.lenses import WINDOW, without
from fastbev.train.optimiser import Tensors
from fastbev.train.recipe import BevAugmentation, ImageAugmentation

_MID_GREY = 114  # the mean of ImageNet's bytes

_IMAGE_SIZE = slice(WINDOW.stop, WINDOW.stop + 2)  # in a Calibration's optics
_STAND_IN = 128  # pixels a side, enough for OpenCV's fixed-point coordinates
_HEIGHTS = 0.0, 1.0  # of the ground, and of what stands on it

_REDUCTIONS = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
}
_JPEG_START, _JPEG_SCAN, _JPEG_END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_SCAN_HEADER_BYTES = 14  # for three channels

_SMALL_SHM = (
    "/dev/shm has no room for the workers' batches: enlarge it (docker run --shm-size=8g), "
    "or lower machine.workers (0 needs none)"
)
_KILLED = (
    "a worker was killed, as happens when memory or /dev/shm runs out: lower machine.workers or "
    "machine.cache_megabytes, and run it again to resume"
)


class ImageChange(NamedTuple):
    """About the middle of a camera's crop. The default only fits the camera to the input."""

    zoom: float = 1.0
    shift: tuple[float, float] = (0.0, 0.0)
    flip: bool = False
    gain: float = 1.0
    rotation_deg: float = 0.0
    colour: tuple[float, float, float] = (0.0, 0.0, 0.0)  # more saturation, contrast and hue

    @staticmethod
    def draw(settings: ImageAugmentation, random: np.random.Generator) -> "ImageChange":
        across, down = random.uniform(-settings.shift, settings.shift, 2).tolist()
        turn, most = settings.rotation_deg, settings.colour
        return ImageChange(
            random.uniform(min(settings.zoom), max(settings.zoom)),
            (across, down),
            random.random() < settings.flip,
            1 + random.uniform(-settings.brightness, settings.brightness),
            random.uniform(-turn, turn) if turn else 0.0,
            tuple(random.uniform(-most, most, 3).tolist()) if most else (0.0, 0.0, 0.0),
        )

    def new_from_old_colour(self) -> Floats:
        """The 3x4 affine map of RGB bytes. The hue turns about the grey axis, in radians."""
        saturation, contrast, hue = self.colour
        grey, around = np.full((3, 3), 1 / 3), np.cross(np.eye(3), np.full(3, 3**-0.5))
        chroma = (1 + saturation) * (math.cos(hue) * (np.eye(3) - grey) + math.sin(hue) * around)
        matrix = np.c_[(1 + contrast) * (grey + chroma), np.full(3, -contrast * _MID_GREY)]
        return np.asarray(self.gain * matrix)

    def input_from_image(self, camera: Camera, top: int, width: int, height: int) -> Floats:
        """The 3x3 map of pixels. The crop starts at row `top` of the image scaled to `width`."""
        fit = scaling(width / camera.width, scaled_height(camera, width) / camera.height)
        fit[1, 2] -= top
        angle, middle = math.radians(self.rotation_deg), np.array([width - 1, height - 1]) / 2
        cos, sin, change = math.cos(angle), math.sin(angle), np.eye(3)
        change[:2, :2] = self.zoom * np.array([[cos, -sin], [sin, cos]])
        change[:2, 2] = middle - change[:2, :2] @ middle - np.multiply(self.shift, (width, height))
        if self.flip:
            change[0] = (0, 0, width - 1) - change[0]
        return change @ fit


def scaling(across: float, down: float) -> Floats:
    """The 3x3 map of pixels that scales an image, with its outer edges staying in place."""
    return np.array([[across, 0, (across - 1) / 2], [0, down, (down - 1) / 2], [0, 0, 1]])


def draw_new_from_old(settings: BevAugmentation, random: np.random.Generator) -> Floats:
    """A 4x4 change of the ego frame: the two flips, a turn about z, a scale, and then a tilt."""
    angle = math.radians(random.uniform(-settings.rotation_deg, settings.rotation_deg))
    scale = random.uniform(min(settings.scale), max(settings.scale))
    chance = random.random()  # its later digits are a second draw, which shifts no other
    side = -1 if chance < settings.mirror else 1
    front = -1 if chance * 2**24 % 1 < settings.reverse else 1
    cos, sin = math.cos(angle), math.sin(angle)
    matrix = np.eye(4)
    matrix[:3, :3] = scale * np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]) * (front, side, 1)
    if settings.tilt_deg:
        axis = np.radians([*random.uniform(-settings.tilt_deg, settings.tilt_deg, 2), 0])
        matrix[:3, :3] = cv2.Rodrigues(axis)[0] @ matrix[:3, :3]
    return matrix


def flips_images(settings: BevAugmentation, new_from_old: Floats) -> bool:
    """An object's heading can be read from an image only if both are mirrored, or neither."""
    return settings.mirror_images and bool(np.linalg.det(new_from_old) < 0)


def changed_boxes(boxes: Tensor, new_from_old: Tensor) -> Tensor:
    """(B, K, 9) boxes after a (B, 4, 4) change, which may scale and mirror. They stay upright."""

    def turned(vectors: Tensor) -> Tensor:  # not a matrix product, which TF32 would round
        size = vectors.shape[-1]
        return (new_from_old[:, None, :size, :size] * vectors[..., None, :]).sum(-1)

    centres, sizes, yaw, velocities = boxes.tensor_split([3, 6, 7], -1)
    centres = turned(centres) + new_from_old[:, None, :3, 3]
    scale = new_from_old[:, 2:3, :3].norm(dim=2, keepdim=True)
    x, y = turned(torch.cat([yaw.cos(), yaw.sin()], -1)).chunk(2, -1)
    return torch.cat([centres, sizes * scale, y.atan2(x), turned(velocities)], -1)


def warp(
    image: Image, camera: Camera, input_from_image: Floats, change: ImageChange, out: Image
) -> None:
    """`image` is the camera's at any scale. What lies outside it is blank."""
    image_from_given = scaling(camera.width / image.shape[1], camera.height / len(image))
    cv2.warpAffine(image, (input_from_image @ image_from_given)[:2], out.shape[1::-1], out)
    if any(change.colour):
        cv2.transform(out, change.new_from_old_colour(), out)
    elif change.gain != 1:
        cv2.convertScaleAbs(out, out, change.gain)


def warped_calibration(
    cameras: Sequence[Camera],
    input_from_images: Floats,
    size: tuple[int, int],
    present: Bools,
    masked: bool,
) -> dict[str, NDArray[Any]]:
    """A Calibration's arrays, for (N, 3, 3) affine maps to an input of (width, height) `size`.

    A turned image needs `masked`, since a camera's window is upright.
    """
    unmasked = Rig(c if c.mask is None else replace(c, mask=None) for c in cameras)
    bare = without(Calibration.of(unmasked), ~present)
    assert bare.intrinsics is not None
    assert bare.optics is not None
    linear, shift = input_from_images[:, :2, :2], input_from_images[:, :2, 2:]
    intrinsics, optics = linear @ bare.intrinsics[0], np.array(bare.optics[0])
    intrinsics[..., 2:] += shift
    corners = linear @ optics[:, WINDOW][:, [[0, 2, 0, 2], [1, 1, 3, 3]]] + shift
    edges = np.stack([corners.min(2), corners.max(2)], 1).clip(-0.5, np.subtract(size, 0.5))
    optics[present, WINDOW], optics[:, _IMAGE_SIZE] = edges.reshape(-1, 4)[present], size
    arrays = {"intrinsics": intrinsics.astype(np.float32), "optics": optics}
    if masked:
        pairs = zip(cameras, input_from_images, strict=True)
        arrays["masks"] = np.stack([_mask(camera, matrix, size) for camera, matrix in pairs])
    return arrays


def lost_with(cameras: Sequence[Camera], present: Bools, points: Floats) -> Bools:
    """Which ground points (..., 2) only a camera that is not present would show."""
    lost = np.zeros(points.shape[:-1], bool)
    for height in _HEIGHTS if not present.all() else ():
        raised = np.concatenate([points, np.full_like(points[..., :1], height)], -1)
        seen = np.array([camera.project(raised)[1] for camera in cameras])
        lost |= seen[~present].any(0) & ~seen[present].any(0)
    return lost


def _mask(camera: Camera, input_from_image: Floats, size: tuple[int, int]) -> Image:
    if camera.mask is None:  # a small one, stretched over the window
        left, top, right, bottom = camera.window
        shown = np.ones((_STAND_IN, _STAND_IN), np.uint8)
        image_from_mask = scaling((right - left) / _STAND_IN, (bottom - top) / _STAND_IN)
        image_from_mask[:2, 2] += left + 0.5, top + 0.5
    else:
        shown, image_from_mask = camera.mask.view(np.uint8), np.eye(3)
        if any(camera.padding):
            shown = camera.shows(np.indices(shown.shape)[::-1].transpose(1, 2, 0)).view(np.uint8)
    matrix = (input_from_image @ image_from_mask)[:2]
    return np.asarray(cv2.warpAffine(shown, matrix, size, flags=cv2.INTER_NEAREST), np.uint8)


def repeat_factors(dataset: Dataset, classes: Integers, power: float) -> Floats:
    """For each frame, the share of frames that show its rarest class, to the minus `power`.

    This is the repeat factor sampling of LVIS (Gupta et al., 2019), where the power is 0.5.
    `classes` takes the data's classes to the model's, or to -1.
    """
    shown = np.zeros((len(dataset), classes.max() + 2), bool)  # the last column is for -1
    for index, row in enumerate(shown):
        if (labels := dataset[index].labels) is not None:
            row[classes[labels.classes[labels.observed]]] = True
    rarity = len(shown) / shown.sum(0).clip(min=1)
    return np.asarray((shown * rarity)[:, :-1].max(1, initial=1) ** power)


class FrameOrder:
    """Shuffled passes of `count` frames: each frame once, or in proportion to its weight."""

    def __init__(self, count: int, seed: int, weights: Floats | None = None) -> None:
        self._count, self._seed, self._weights = count, seed, weights
        self._epoch, self._frames = -1, np.arange(count)

    def __getitem__(self, place: int) -> int:
        epoch, offset = divmod(place, self._count)
        if epoch != self._epoch:
            random = np.random.default_rng([self._seed, epoch, 1])
            self._epoch, self._frames = epoch, random.permutation(self._count)
            if self._weights is not None:
                # Evenly spaced draws give every frame its due to within one.
                ends = np.cumsum(self._weights) * (self._count / self._weights.sum())
                self._frames = np.searchsorted(ends[:-1], self._frames + random.random(), "right")
        return int(self._frames[offset])


class StoredImages:
    """Reads a data set's images at little more than the size at which a model needs them.

    For an input `width` wide, which is enlarged by up to `zoom`.
    The first frames that fit in `cache_bytes` are decoded once, into memory that forked workers
    share. `sample` sets the room for each image.
    """

    def __init__(
        self, sample: Frame, frames: int, width: int, zoom: float, cache_bytes: int
    ) -> None:
        self._width, self._zoom, cameras = width, max(zoom, 1.0), len(sample.rig)
        sizes = [size for c in sample.rig for size in (self._size(c), self._reduced_size(c))]
        room = 3 * max(math.prod(size) for size in sizes if size)
        self._frames = min(frames, cache_bytes // (cameras * room))
        self._shapes = (
            _shared_zeros(self._frames * cameras * 8).view(np.int32).reshape(-1, cameras, 2)
        )
        self._pixels = _shared_zeros(self._frames * cameras * room).reshape(-1, cameras, room)

    def read(self, index: int, frame: Frame, name: str) -> Image:
        """The whole image of the frame at `index`, scaled down. It must not be changed."""
        slot = index, frame.rig.names.index(name)
        if index >= self._frames or slot[1] >= self._shapes.shape[1]:
            return self._decoded(frame, name)
        height, width = self._shapes[slot].tolist()
        if height and width:
            kept: Image = self._pixels[slot][: height * width * 3].reshape(height, width, 3)
            return kept
        image = self._decoded(frame, name)
        if image.size <= self._pixels.shape[2]:
            # Two workers may both get here, but they write the same bytes, and the shape last.
            self._pixels[slot][: image.size] = image.ravel()
            self._shapes[slot] = image.shape[:2]
        return image

    def _decoded(self, frame: Frame, name: str) -> Image:
        camera, image = frame.rig[name], None
        if isinstance(frame.images, ImageFiles) and (size := self._reduced_size(camera)):
            image = _reduced_jpeg(frame.images.paths[name], camera, camera.width // size[0])
        if image is None:
            image = image_of(camera, frame.images)
        elif image.shape[1] < 2 * self._width:  # from which a bilinear warp skips no pixel
            return image
        return np.asarray(cv2.resize(image, self._size(camera), interpolation=cv2.INTER_AREA))

    def _size(self, camera: Camera) -> tuple[int, int]:
        width = max(min(round(self._width * self._zoom), camera.width), self._width)
        return width, max(round(camera.height * width / camera.width), 1)

    def _reduced_size(self, camera: Camera) -> tuple[int, int] | None:
        """The least that a JPEG decodes to directly, with no part of a pixel at an edge."""
        for factor in _REDUCTIONS:
            whole = math.gcd(camera.width, camera.height) % factor == 0
            if whole and camera.width // factor >= self._width:
                return camera.width // factor, camera.height // factor
        return None


def _reduced_jpeg(path: Path, camera: Camera, factor: int) -> Image | None:
    """None for all but a plain, upright JPEG. The usual reader knows the rest, and their faults."""
    if path.suffix.lower() not in (".jpg", ".jpeg"):
        return None
    with contextlib.suppress(Error, OSError, PIL.Image.DecompressionBombError, cv2.error):
        data = image_bytes(path, camera)
        if not (data.startswith(_JPEG_START) and data.rstrip(b"\0").endswith(_JPEG_END)):
            return None
        # A camera's files mostly begin alike, and parsing that takes a tenth of the decoding.
        header = data[: data.rfind(_JPEG_SCAN) + _SCAN_HEADER_BYTES]
        if _upright_size(header) != (camera.width, camera.height):
            return None
        flags = _REDUCTIONS[factor] | cv2.IMREAD_IGNORE_ORIENTATION
        if (image := cv2.imdecode(np.frombuffer(data, np.uint8), flags)) is not None:
            return np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2RGB, image), np.uint8)
    return None


@functools.lru_cache(32)
def _upright_size(header: bytes) -> tuple[int, int] | None:
    with PIL.Image.open(io.BytesIO(header)) as image:
        upright = image.getexif().get(PIL.ExifTags.Base.Orientation, 1) == 1
        return image.size if upright and image.mode == "RGB" else None


def _shared_zeros(size: int) -> Image:
    """Zeros that take no memory until they are written, and no room in /dev/shm."""
    try:
        return np.frombuffer(mmap.mmap(-1, max(size, 1)), np.uint8)[:size]
    except OSError as error:
        raise Error(f"{error.strerror}: lower machine.cache_megabytes") from None


@contextlib.contextmanager
def from_workers(
    batches: torch.utils.data.Dataset[Tensors | Error], steps: range, count: int
) -> Iterator[Iterator[Tensors | Error]]:
    """The processes that read batches. They outlast a signal to the job, and never hang it.

    Forked workers share a cache, and take a data set that cannot be pickled.
    """
    forked: Any = {"multiprocessing_context": "fork", "worker_init_fn": _ignore_stops}
    try:
        draws: Any = iter(DataLoader(batches, None, sampler=steps, num_workers=count, **forked))
    except OSError as error:  # even the queues' semaphores live in /dev/shm
        raise Error(f"cannot start the workers ({error.strerror}). If {_SMALL_SHM}") from None
    try:
        yield draws
    except (ConnectionError, EOFError, FileNotFoundError) as error:
        if "in DataLoader worker" in str(error):  # the data set's own
            raise
        raise Error(_KILLED) from None  # with batches of its own still in the queue
    finally:
        draws._shutdown_workers()


def shared(draw: Tensors) -> Tensors | Error:
    """In a worker, moves a draw to shared memory. A failure in the queue's thread would hang."""
    try:
        for tensor in draw.values() if get_worker_info() else ():
            tensor.share_memory_()  # type: ignore[no-untyped-call]
    except RuntimeError:
        return Error(_SMALL_SHM)
    return draw


@contextlib.contextmanager
def naming_killed_workers() -> Iterator[None]:
    """PyTorch raises for them from a signal handler, and so anywhere in a step."""
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker"):
            raise
        raise Error(_KILLED) from None


def _ignore_stops(worker: int) -> None:
    """A scheduler signals every process of a job. The trainer saves, and then ends its workers."""

    def obey_the_trainer() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != trainer:
            pass
        os._exit(0)

    trainer = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    threading.Thread(target=obey_the_trainer, daemon=True).start()
