"""Reading and writing RGB images."""

import struct
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev import files
from fastbev.errors import Error
from fastbev.geometry import Camera

Image = NDArray[np.uint8]

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".ppm", ".tif", ".tiff", ".webp")
MAX_BYTES_PER_PIXEL = 8  # uncompressed 16-bit RGBA
MAX_METADATA_BYTES = 16 << 20

_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
_JPEG_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def read_image(path: Path, camera: Camera) -> Image:
    """A camera's (H, W, 3) RGB image, as stored: calibration knows nothing of EXIF rotation."""
    limit = camera.width * camera.height * MAX_BYTES_PER_PIXEL + MAX_METADATA_BYTES
    data = files.read_bytes(path, limit)
    if declared := _declared_size(path, data):
        _check_size(path, camera, *declared)
    try:
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
        image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        image = None
    if image is None:
        raise Error(f"{path} is not a readable image: it is damaged, or of another format")
    _check_size(path, camera, image.shape[1], image.shape[0])
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2RGB), np.uint8)


def could_be_from(path: Path, camera: Camera) -> bool:
    """Whether this is an image of the camera's size."""
    try:
        return path.is_file() and read_image(path, camera).size > 0
    except Error:
        return False


def check_image_name(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise Error(f"{path} is not the name of an image: end it in .png or .jpg")


def write_image(path: Path, image: Image) -> None:
    """Writes an RGB image whole or not at all, in the format that the name's suffix says."""
    check_image_name(path)
    try:
        encoded, data = cv2.imencode(path.suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    except cv2.error:  # how older releases refuse
        encoded = False
    if not encoded:
        raise Error(f"cannot store this picture as {path.suffix}: use .png")
    files.write_atomically(path, data.tobytes())


def _check_size(path: Path, camera: Camera, width: int, height: int) -> None:
    if (width, height) != (camera.width, camera.height):
        raise Error(
            f"{path} is {width} x {height} pixels, but camera {camera.name!r} is calibrated for "
            f"{camera.width} x {camera.height}"
        )


def _declared_size(path: Path, data: bytes) -> tuple[int, int] | None:
    """Width and height of a whole PNG or JPEG, so that a huge one is refused before decoding."""
    if data.startswith(_PNG):
        if data.find(b"IEND\xaeB`\x82", 24) < 0:
            raise Error(f"{path} is truncated")
        return struct.unpack_from(">II", data, 16)
    if data.startswith(_JPEG):
        # Segment by segment, to step over a thumbnail's own markers.
        at = 2
        while at + 9 <= len(data) and data[at] == 0xFF and data[at + 1] not in _JPEG_FRAME_MARKERS:
            at += 1 if data[at + 1] == 0xFF else 2 + int.from_bytes(data[at + 2 : at + 4], "big")
        # Some OpenCV releases would fill what is missing with grey.
        if data.find(b"\xff\xd9", at + 9) < 0:
            raise Error(f"{path} is truncated")
        if data[at] == 0xFF:
            height, width = struct.unpack_from(">HH", data, at + 5)
            return width, height
    return None
