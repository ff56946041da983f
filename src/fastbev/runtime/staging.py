"""NumPy images through a CUDA device, without torch."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fastbev import _native
from fastbev.ops.native import DTYPES


def pinned_array(device: int, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    return _view(_native.Memory(device, math.prod(shape), True), shape)


def _view(memory: _native.Memory, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    storage = (ctypes.c_uint8 * math.prod(shape)).from_address(memory.address)
    vars(storage)["owner"] = memory  # so that it lasts as long as any view
    return np.frombuffer(memoryview(storage), np.uint8).reshape(shape)


class _Mirror:
    """An image in pinned memory, and its twin on the device."""

    def __init__(self, device: int, shape: tuple[int, int, int]) -> None:
        self.size = math.prod(shape)
        self.pinned = _native.Memory(device, self.size, True)
        self.remote = _native.Memory(device, self.size, False)
        self.array = _view(self.pinned, shape)
        self.tensor = (self.remote.address, DTYPES["uint8"], device, shape, self.array.strides)


class Staging:
    def __init__(
        self, device: int, images: Sequence[tuple[int, int, int]], picture: tuple[int, int, int]
    ) -> None:
        self._stream = _native.Stream(device)
        self._images = [_Mirror(device, shape) for shape in images]
        self._picture = _Mirror(device, picture)
        self._lock = threading.Lock()

    def render(
        self, view: _native.View, images: Sequence[NDArray[np.uint8] | None], out: NDArray[np.uint8]
    ) -> None:
        with self._lock:
            tensors = [
                None if image is None else self._upload(image, mirror)
                for image, mirror in zip(images, self._images, strict=True)
            ]
            view.render(tensors, self._picture.tensor, self._stream.address)
            self._stream.copy(self._picture.pinned, self._picture.remote, self._picture.size)
            self._stream.synchronize()
            np.copyto(out, self._picture.array)

    def _upload(self, image: NDArray[np.uint8], mirror: _Mirror) -> _native.Tensor:
        np.copyto(mirror.array, image)
        self._stream.copy(mirror.remote, mirror.pinned, mirror.size)
        return mirror.tensor
