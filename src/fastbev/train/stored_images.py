"""Reading a data set's images at little more than the size at which a model needs them."""

import contextlib
import functools
import io
import math
import mmap
from pathlib import Path

import cv2
import numpy as np
import PIL.ExifTags
import PIL.Image

from fastbev.data import Frame
from fastbev.data.frame import ImageFiles
from fastbev.data.images import Image, image_bytes
from fastbev.errors import Error
from fastbev.geometry import Camera
from fastbev.nn.inputs import image_of

_REDUCTIONS = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
}
_JPEG_START, _JPEG_SCAN, _JPEG_END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_SCAN_HEADER_BYTES = 14  # for three channels


class StoredImages:
    """For an input `width` wide, which is enlarged by up to `zoom`.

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
        self._shapes = _shared(self._frames * cameras * 8).view(np.int32).reshape(-1, cameras, 2)
        self._pixels = _shared(self._frames * cameras * room).reshape(-1, cameras, room)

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


def _shared(size: int) -> Image:
    """Zeros that take no memory until they are written, and no room in /dev/shm."""
    try:
        return np.frombuffer(mmap.mmap(-1, max(size, 1)), np.uint8)[:size]
    except OSError as error:
        raise Error(f"{error.strerror}: lower machine.cache_megabytes") from None
