"""Reading and writing RGB images, and label images."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev import files
from fastbev.data import display, image_files
from fastbev.errors import Error
from fastbev.geometry import Camera

Image = NDArray[np.uint8]

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".ppm", ".tif", ".tiff", ".webp")
READ_SUFFIXES = (*SUFFIXES, ".pgm")
LABEL_SUFFIXES = (".png", ".bmp", ".tif", ".tiff")
MAX_BYTES_PER_PIXEL = 8  # uncompressed 16-bit RGBA
MAX_METADATA_BYTES = 16 << 20
MAX_UNSIZED_BYTES = 256 << 20  # of a file whose camera is not known yet

_SENSOR_BITS = 8, 10, 12, 16  # not 14, which a dim 16-bit image would pass for
_WIDENING_FACTORS = 256, 257  # by which programs turn 8 bits into 16


class UnsuitableImage(Error):
    """A sound image that is not what was asked for, as the rest of its recording will not be."""


class WrongSize(UnsuitableImage):
    camera: str
    size: tuple[int, int]  # the image's width and height


def read_image(path: files.PathLike, camera: Camera, bits: int | None = None) -> Image:
    """A camera's (H, W, 3) RGB image, as a viewer shows it.

    `bits` is how many a 16-bit file uses. Without it, one that seems to use fewer is refused.
    """
    return as_image(image_bytes(path, camera), path, camera, bits)


def image_size(path: Path) -> tuple[int, int]:
    """Width and height, as a viewer shows it."""
    return declared_size(path, files.read_bytes(path, MAX_UNSIZED_BYTES))


def declared_size(subject: object, data: bytes) -> tuple[int, int]:
    return image_files.read_header(data, subject).shown_size


def image_bytes(path: files.PathLike, camera: Camera) -> bytes:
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
    """(H, W, 3) of 8 or 16 bits."""
    if isinstance(content, bytes):
        header = _header(content, subject, camera)
        stored = image_files.decode(content, header, subject)
        if stored.dtype not in (np.uint8, np.uint16):
            raise UnsuitableImage(f"{subject} holds {stored.dtype}: save it with 8 or 16 bits")
        return _upright(stored, header, camera)
    check_size(subject, camera, content.shape[1], len(content))
    pixels = np.atleast_3d(content)
    rgb = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, axis=2)
    return np.ascontiguousarray(rgb)


def bits_used(pixels: NDArray[Any], known: int = 0) -> int:
    """Sensors of 10 or 12 bits are often saved in 16 without scaling, and no header says so.

    `known` is what the camera's other images used. It stays 0 while they are all black.
    """
    needed = int(pixels.max()).bit_length()
    if needed <= known:
        return known
    bits = next(bits for bits in _SENSOR_BITS if bits >= needed)
    widened = bits < 16 and any(not (pixels % factor).any() for factor in _WIDENING_FACTORS)
    return 16 if widened else bits


def top_eight_bits(pixels: NDArray[Any], bits: int) -> Image:
    return np.asarray(np.minimum(pixels >> bits - 8, 255), np.uint8)


def as_labels(content: bytes | NDArray[Any], subject: object, camera: Camera) -> Image:
    """(H, W) class numbers: grey levels as they are, or a palette's indices."""
    if isinstance(content, bytes):
        if (header := _header(content, subject, camera)).lossy:
            raise UnsuitableImage(f"{subject} is lossy, which changes labels: save them as PNG")
        content = _upright(image_files.decode_levels(content, header, subject), header, camera)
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


def write_image(path: files.PathLike, image: Image) -> None:
    """Writes an RGB or (H, W) image whole or not at all, in the format that the suffix says."""
    check_image_name(path := Path(path))
    try:
        stored = image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
        encoded, data = cv2.imencode(path.suffix, stored)
    except cv2.error:  # how older releases refuse
        encoded = False
    if not encoded:
        raise Error(f"cannot store this picture as {path.suffix}: use .png")
    files.write_atomically(path, data.tobytes())


def orientation_for(
    subject: object, camera: Camera, width: int, height: int, orientation: int
) -> int:
    """The one that the file asks for, or none if the camera was calibrated on the stored sides."""
    shown = display.turned_size(width, height, orientation)
    if shown != (camera.width, camera.height) == (width, height):
        return 1
    check_size(subject, camera, *shown)
    return orientation


def _header(data: bytes, subject: object, camera: Camera) -> image_files.Header:
    """An image of the wrong size is refused here, before it is decoded."""
    header = image_files.read_header(data, subject)
    orientation_for(subject, camera, header.width, header.height, header.orientation)
    return header


def _upright(stored: NDArray[Any], header: image_files.Header, camera: Camera) -> NDArray[Any]:
    fits = header.shown_size == (camera.width, camera.height)
    return display.turned(stored, header.orientation if fits else 1)
