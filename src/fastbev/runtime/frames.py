"""A frame's Python values as libfastbev takes them, and NumPy images through a CUDA device.

Only what a program gets wrong is refused here. What a sensor gets wrong, such as an image's size or
a NaN, is left to the pipeline, which makes the best of the frame.
"""

from __future__ import annotations

import ctypes
import math
import operator
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastbev import _native
from fastbev.errors import Error
from fastbev.geometry import Rig, checks
from fastbev.geometry.checks import Floats
from fastbev.ops.native import DTYPES, HOST, stream_of
from fastbev.ops.stages import Described, Image

Images = Mapping[str, Any]
Poses = Mapping[str, Any] | ArrayLike

_CAN_VALUES = 9
_LAST_ROW = [0, 0, 0, 1]


def described(
    images: Images, rig: Rig, device: int
) -> tuple[list[Described | None], list[Image], int | None]:
    """In the rig's order; what keeps them alive; and torch's stream, if any is on the device."""
    require_cameras(images, names := rig.names)
    result: list[Described | None] = [None] * len(names)
    owners, on_device = [], None
    for name, given in images.items():
        if given is None or 0 in getattr(given, "shape", ()):
            continue
        try:
            image = given if isinstance(given, Image) else Image(given)
        except Error as error:
            raise Error(f"camera {name!r}: {error}") from None
        result[names.index(name)] = image.described
        owners.append(image)
        if image.described.device == device != HOST:
            on_device = image.data
    return result, owners, None if on_device is None else stream_of(on_device)


def stamp(stamp_ns: int) -> int:
    try:
        whole = operator.index(stamp_ns)
    except TypeError:
        whole = None
    if whole is None or not -(2**63) <= whole < 2**63:
        raise Error(f"stamp_ns is {checks.shown(stamp_ns)}, expected a 64-bit integer")
    return whole


def transform(name: str, value: ArrayLike) -> Floats:
    """(3, 4), from that or (4, 4)."""
    matrix = checks.floats(name, value)
    if matrix.shape not in ((4, 4), (3, 4)):
        raise Error(f"{name} has shape {matrix.shape}, expected (4, 4)")
    if len(matrix) == 4 and matrix[3].tolist() != _LAST_ROW:
        if not np.isfinite(matrix[3]).all():
            return np.full((3, 4), np.nan)
        if np.abs(matrix[3] - _LAST_ROW).max() > 1e-6 and matrix[:3, :3].any():
            raise Error(
                f"the last row of {name} is {checks.shown(matrix[3])}, expected {_LAST_ROW}"
            )
    return np.ascontiguousarray(matrix[:3])


def camera_poses(poses: Poses, rig: Rig) -> Floats:
    """(N, 3, 4). A camera that a mapping leaves out is where the rig has it."""
    each: Any
    if isinstance(poses, Mapping):
        require_cameras(poses, rig.names)
        each = [poses.get(camera.name, camera.ego_from_camera) for camera in rig]
    elif (each := checks.floats("ego_from_camera", poses)).shape[:-2] != (len(rig),):
        raise Error(f"ego_from_camera has shape {each.shape}, expected ({len(rig)}, 4, 4)")
    return np.array([transform("ego_from_camera", pose) for pose in each])


def readings(can: ArrayLike) -> Floats:
    values = checks.floats("can", can)
    if values.shape != (_CAN_VALUES,):
        raise Error(f"can has shape {values.shape}, expected ({_CAN_VALUES},)")
    return np.ascontiguousarray(values)


def require_cameras(images: object, names: tuple[str, ...]) -> None:
    if not isinstance(images, Mapping):
        raise Error(f"images is a {type(images).__name__}, expected a mapping from camera names")
    for name in images:
        if name not in names:
            raise Error(f"the rig has no camera {checks.shown(name)}: it has {', '.join(names)}")


def pinned_array(device: int, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    return _view(_native.Memory(device, math.prod(shape), True), shape)


def _view(memory: _native.Memory, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    storage = (ctypes.c_uint8 * math.prod(shape)).from_address(memory.address)
    vars(storage)["owner"] = memory  # so that it lasts as long as any view
    return np.frombuffer(memoryview(storage), np.uint8).reshape(shape)


class _Mirror:
    """An image in pinned memory, and its twin on the device."""

    def __init__(self, device: int, shape: tuple[int, ...]) -> None:
        self.size = math.prod(shape)
        self.pinned = _native.Memory(device, self.size, True)
        self.remote = _native.Memory(device, self.size, False)
        self.array = _view(self.pinned, shape)
        self.tensor = (self.remote.address, DTYPES["uint8"], device, shape, self.array.strides)


class Staging:
    def __init__(
        self, device: int, images: Sequence[tuple[int, int, int]], picture: tuple[int, int, int]
    ) -> None:
        self._device, self._stream = device, _native.Stream(device)
        self._images = [_Mirror(device, shape) for shape in images]
        self._picture = _Mirror(device, picture)
        self._lock = threading.Lock()

    def render(self, view: _native.View, images: Sequence[Any], out: NDArray[np.uint8]) -> None:
        """Each is None, or else all are arrays or all are Images."""
        target, numbered = (self._picture.tensor, self._stream.address), list(enumerate(images))
        with self._lock:
            if any(isinstance(image, Image) for image in images):
                view.render_images([i and self._upload_image(n, i) for n, i in numbered], *target)
            else:
                view.render([i if i is None else self._upload(n, i) for n, i in numbered], *target)
            self._stream.copy(self._picture.pinned, self._picture.remote, self._picture.size)
            self._stream.synchronize()
            np.copyto(out, self._picture.array)

    def _upload_image(self, camera: int, image: Image) -> Described:
        chroma = [] if image.chroma is None else [image.chroma.reshape(-1, image.width)]
        address = self._upload(camera, image.data, *chroma)[0]
        return image.described._replace(
            data=address, chroma=0, pitch=0, chroma_pitch=0, device=self._device
        )

    def _upload(self, camera: int, *planes: NDArray[np.uint8]) -> _native.Tensor:
        shape = (sum(map(len, planes)), *planes[0].shape[1:])
        if self._images[camera].array.shape != shape:
            self._images[camera] = _Mirror(self._device, shape)
        mirror = self._images[camera]
        np.concatenate(planes, out=mirror.array)
        self._stream.copy(mirror.remote, mirror.pinned, mirror.size)
        return mirror.tensor
