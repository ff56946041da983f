"""Reading and writing RGB images, and label images."""

import struct
import zlib
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev import files
from fastbev.data import image_headers
from fastbev.errors import Error
from fastbev.geometry import Camera

Image = NDArray[np.uint8]

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".ppm", ".tif", ".tiff", ".webp")
READ_SUFFIXES = (*SUFFIXES, ".pgm")
LABEL_SUFFIXES = (".png", ".bmp", ".tif", ".tiff")
MAX_BYTES_PER_PIXEL = 8  # uncompressed 16-bit RGBA
MAX_METADATA_BYTES = 16 << 20
MAX_UNSIZED_BYTES = 256 << 20  # of a file whose camera is not known yet

# By EXIF orientation, the steps through the rows and columns of the transposed image.
_TURNS = {5: (1, 1), 6: (1, -1), 7: (-1, -1), 8: (-1, 1)}
_PNG_GREY, _PNG_PALETTE = 0, 3
_SENSOR_BITS = 8, 10, 12, 16  # not 14, which a dim 16-bit image would pass for
_WIDENING_FACTORS = 256, 257  # by which programs turn 8 bits into 16


class UnsuitableImage(Error):
    """A sound image that is not what was asked for, as the rest of its recording will not be."""


class WrongSize(UnsuitableImage):
    camera: str
    size: tuple[int, int]  # the image's width and height


def read_image(path: Path, camera: Camera, bits: int | None = None) -> Image:
    """A camera's (H, W, 3) RGB image. It is turned as EXIF says only if it fits no other way.

    `bits` is how many a 16-bit file uses. Without it, one that seems to use fewer is refused.
    """
    return as_image(image_bytes(path, camera), path, camera, bits)


def image_size(path: Path) -> tuple[int, int]:
    """Width and height as stored."""
    return declared_size(path, files.read_bytes(path, MAX_UNSIZED_BYTES))


def declared_size(subject: object, data: bytes) -> tuple[int, int]:
    return image_headers.read_header(data, subject)[:2]


def image_bytes(path: Path, camera: Camera) -> bytes:
    limit = camera.width * camera.height * MAX_BYTES_PER_PIXEL + MAX_METADATA_BYTES
    return files.read_bytes(path, limit)


def as_image(
    content: bytes | NDArray[Any], subject: object, camera: Camera, bits: int | None = None
) -> Image:
    """8-bit RGB from a file's bytes, or from grey, RGB or RGBA pixels of 8 or 16 bits."""
    rgb = as_rgb(content, subject, camera)
    if rgb.itemsize == 1:
        return rgb
    if bits is None:
        # A guess from each image alone would make a drive flicker.
        if (used := bits_used(rgb)) and used < 16:
            raise UnsuitableImage(
                f"{subject} uses only {used} of its 16 bits: give the sensor's as image_bits in "
                "a plain folder's dataset.yaml (16 if it is just dark), or save it with 8"
            )
        bits = 16
    if not 8 <= bits <= 16:
        raise Error(f"bits is {bits}, expected 8 to 16")
    if int(rgb.max()) >> bits:
        raise UnsuitableImage(f"{subject} holds {rgb.max()}, which needs more than {bits} bits")
    return top_eight_bits(rgb, bits)


def as_rgb(content: bytes | NDArray[Any], subject: object, camera: Camera) -> NDArray[Any]:
    """(H, W, 3) of 8 or 16 bits, as stored."""
    if isinstance(content, bytes):
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
        stored = _decode(content, subject, camera, flags)
        if stored.dtype not in (np.uint8, np.uint16):
            raise UnsuitableImage(f"{subject} holds {stored.dtype}: save it with 8 or 16 bits")
        return cv2.cvtColor(stored, cv2.COLOR_BGR2RGB)
    check_size(subject, camera, content.shape[1], len(content))
    pixels = np.atleast_3d(content)
    rgb = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, axis=2)
    return np.ascontiguousarray(rgb)


def bits_used(pixels: NDArray[Any], known: int = 0) -> int:
    """Sensors of 10 or 12 bits are often saved in 16 without scaling, and no header says so.

    `known` is what the camera's earlier images used. It stays 0 while they are all black.
    """
    needed = int(pixels.max()).bit_length()
    if needed <= known:
        return known
    bits = next(bits for bits in _SENSOR_BITS if bits >= needed)
    widened = bits < 16 and any(not (pixels % factor).any() for factor in _WIDENING_FACTORS)
    return 16 if widened else bits


def top_eight_bits(pixels: NDArray[Any], bits: int) -> Image:
    return np.asarray(pixels >> bits - 8, np.uint8)


def as_labels(content: bytes | NDArray[Any], subject: object, camera: Camera) -> Image:
    """(H, W) class numbers: grey levels as they are, or a palette's indices."""
    if isinstance(content, bytes):
        if image_headers.read_header(content, subject).lossy:
            raise UnsuitableImage(f"{subject} is lossy, which changes labels: save them as PNG")
        data, step = _with_plain_levels(content)
        content = _decode(data, subject, camera, cv2.IMREAD_UNCHANGED) // step
    check_size(subject, camera, content.shape[1], len(content))
    channels = np.atleast_3d(content)
    labels = channels[..., 0]
    if channels.shape[2] >= 3 and (channels[..., 1:3] != channels[..., :1]).any():
        raise UnsuitableImage(f"{subject} is in colour: labels are grey levels or a palette PNG")
    if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() > 255:
        raise UnsuitableImage(f"{subject} holds labels that are not whole numbers from 0 to 255")
    return np.ascontiguousarray(labels, np.uint8)


def could_be_from(path: Path, camera: Camera) -> bool:
    """Whether this is an image of the camera's size."""
    try:
        return path.is_file() and read_image(path, camera, bits=16).size > 0
    except Error:
        return False


def check_image_name(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise Error(f"{path} is not the name of an image: end it in .png or .jpg")


def check_size(subject: object, camera: Camera, width: int, height: int) -> None:
    if (width, height) != (camera.width, camera.height):
        error = WrongSize(
            f"{subject} is {width} x {height} pixels, but camera {camera.name!r} is calibrated "
            f"for {camera.width} x {camera.height}"
        )
        error.camera, error.size = camera.name, (width, height)
        raise error


def write_image(path: Path, image: Image) -> None:
    """Writes an RGB or (H, W) image whole or not at all, in the format that the suffix says."""
    check_image_name(path)
    try:
        stored = image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
        encoded, data = cv2.imencode(path.suffix, stored)
    except cv2.error:  # how older releases refuse
        encoded = False
    if not encoded:
        raise Error(f"cannot store this picture as {path.suffix}: use .png")
    files.write_atomically(path, data.tobytes())


def _decode(data: bytes, subject: object, camera: Camera, flags: int) -> NDArray[Any]:
    width, height, orientation, _ = image_headers.read_header(data, subject)
    turned = orientation in _TURNS and camera.width == height != width == camera.height
    if not turned:
        check_size(subject, camera, width, height)
    try:
        image = cv2.imdecode(np.frombuffer(image_headers.as_stored(data), np.uint8), flags)
    except cv2.error:
        image = None
    if image is None or image.shape[:2] != (height, width):
        raise image_headers.unreadable(subject)
    if not turned:
        return image
    rows, columns = _TURNS[orientation]
    return np.ascontiguousarray(image.swapaxes(0, 1)[::rows, ::columns])


def _with_plain_levels(data: bytes) -> tuple[bytes, int]:
    """A PNG that decodes to its stored numbers times a step. OpenCV cannot give the indices."""
    if not data.startswith(image_headers.PNG):
        return data, 1
    depth, colours = struct.unpack_from("BB", data, 24)
    if colours == _PNG_GREY and depth in (1, 2, 4):
        return data, 255 // (2**depth - 1)
    for kind, start, end in image_headers.png_chunks(data):
        if kind == b"PLTE" and colours == _PNG_PALETTE:
            greys = np.arange(2 ** min(depth, 8), dtype=np.uint8).repeat(3).tobytes()
            chunk = struct.pack(">I", len(greys)) + kind + greys
            chunk += struct.pack(">I", zlib.crc32(kind + greys))
            return data[: start - 8] + chunk + data[end + 4 :], 1
    return data, 1
