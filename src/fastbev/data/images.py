"""Reading and writing RGB and label images: Pillow reads a header, and OpenCV the pixels."""

import functools
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import (
    BmpImagePlugin,
    JpegImagePlugin,
    PngImagePlugin,
    PpmImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from fastbev import files
from fastbev.errors import Error
from fastbev.geometry import Camera

# OpenCV's codes, by EXIF orientation. From 5 on, rows and columns swap before that.
_FLIPS = {1: None, 2: 1, 3: -1, 4: 0, 5: None, 6: 1, 7: -1, 8: 0}
# Numbered as in ITU-T H.273.
_PQ, _HLG = HDR_TRANSFERS = 16, 18
_BT709, _DISPLAY_P3 = 1, 12

_REFERENCE_WHITE = 203.0  # nits, as in ITU-R BT.2408
_KNEE = 0.5  # of reference white, above which light is compressed
_BT709_FROM_BT2020 = np.array(
    [(1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)]
)
_BT709_FROM = {
    _BT709: np.eye(3),
    _DISPLAY_P3: np.array([(1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0982)]),
}

# PIL.Image.open would refuse a huge image before its size could be named.
_READERS = (
    JpegImagePlugin.JpegImageFile,
    PngImagePlugin.PngImageFile,
    TiffImagePlugin.TiffImageFile,
    WebPImagePlugin.WebPImageFile,
    BmpImagePlugin.BmpImageFile,
    PpmImagePlugin.PpmImageFile,
)
_WIDTH, _HEIGHT, _ORIENTATION = 256, 257, 274  # TIFF's tags, which EXIF shares
_MAX_SEARCHED_PIXELS = 1 << 26  # of a PNG that is decoded to reach the EXIF after its pixels
_PNG_COLOUR_TAGS = re.compile(rb"\x00{3}\x04cICP(.)(.)", re.DOTALL)  # which Pillow passes over
_PNG_GREY_STEPS = {"L;2": 85, "L;4": 17}

Image = NDArray[np.uint8]

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".ppm", ".tif", ".tiff", ".webp")
READ_SUFFIXES = (*SUFFIXES, ".pgm")
LABEL_SUFFIXES = (".png", ".bmp", ".tif", ".tiff")
MAX_BYTES_PER_PIXEL = 8  # uncompressed 16-bit RGBA
MAX_METADATA_BYTES = 16 << 20
MAX_UNSIZED_BYTES = 256 << 20  # of a file whose camera is not known yet

_SENSOR_BITS = 8, 10, 12, 16  # not 14, which a dim 16-bit image would pass for
_WIDENING_FACTORS = 256, 257  # by which programs turn 8 bits into 16


def turned_size(width: int, height: int, orientation: int) -> tuple[int, int]:
    return (height, width) if orientation >= 5 else (width, height)


def turned(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    pixels = cv2.transpose(pixels) if orientation >= 5 else pixels
    return pixels if (flip := _FLIPS[orientation]) is None else cv2.flip(pixels, flip)


def tone_mapped(rgb: NDArray[Any], transfer: int, primaries: int) -> NDArray[np.uint8]:
    """16-bit PQ or HLG as 8-bit BT.709. Highlights are compressed and never clipped."""
    light_of_level, level_of_root = _tables(transfer)
    light = cv2.transform(light_of_level.take(rgb), _BT709_FROM.get(primaries, _BT709_FROM_BT2020))
    # The root spends the table's entries on the shadows.
    root = np.sqrt(np.clip(light, 0, 1, out=light), out=light)
    root *= len(level_of_root) - 1
    return level_of_root.take(root.astype(np.uint16))


@functools.cache
def _tables(transfer: int) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
    """From a level to its share of the peak light, and from that share's root to 8 bits."""
    signal = np.linspace(0, 1, 1 << 16)
    if transfer == _PQ:
        peak, power = 10_000.0, signal ** (1 / 78.84375)
        light = (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** 6.277395
    else:
        peak, bright = 1000.0, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, bright) ** 1.2
    white = signal**2 * peak / _REFERENCE_WHITE
    # Reinhard's extended curve, which takes the peak to 1.
    over = np.maximum(white - _KNEE, 0) / (1 - _KNEE)
    compressed = over * (1 + over / over[-1] ** 2) / (1 + over)
    shown = np.minimum(white, _KNEE) + (1 - _KNEE) * compressed
    return light.astype(np.float32), np.rint(255 * shown ** (1 / 2.4)).astype(np.uint8)


class ImageHeader(NamedTuple):
    format: str
    width: int  # as stored
    height: int
    orientation: int  # EXIF's, from 1 to 8
    lossy: bool
    primaries: int = 0  # as in ITU-T H.273, where the file says
    transfer: int = 0

    def orientation_for(self, subject: object, camera: Camera) -> int:
        """An image of the wrong size is refused here, before it is decoded."""
        return orientation_for(subject, camera, self.width, self.height, self.orientation)


def read_header(data: bytes, subject: object) -> ImageHeader:
    image, start = _opened(data, subject)
    kind, (width, height), lossy, tags = str(image.format), image.size, False, (0, 0)
    # Some OpenCV releases would fill what is missing with grey.
    if (end := {"JPEG": b"\xff\xd9", "PNG": b"IEND"}.get(kind)) and data.rfind(end, start) < 0:
        raise Error(f"{subject} is truncated")
    if kind == "TIFF":
        width, height = image.tag_v2[_WIDTH], image.tag_v2[_HEIGHT]
        lossy = "jpeg" in image.info["compression"]
    elif kind == "PNG" and (found := _PNG_COLOUR_TAGS.search(data, 0, start)):
        tags = ord(found[1]), ord(found[2])
    lossy |= kind == "JPEG" or (kind == "WEBP" and b"VP8L" not in data)
    return ImageHeader(kind, width, height, _orientation(image, data), lossy, *tags)


def decode_pixels(data: bytes, header: ImageHeader, subject: object) -> NDArray[Any]:
    """(H, W, 3) RGB as stored, in the file's own type."""
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    bgr = _by_opencv(data, header, subject, flags)
    if bgr.dtype not in (np.uint8, np.uint16):
        return bgr[..., ::-1]
    rgb = cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
    if header.transfer in HDR_TRANSFERS:
        deep = rgb if rgb.itemsize == 2 else rgb * np.uint16(257)
        return tone_mapped(deep, header.transfer, header.primaries)
    return rgb


def decode_levels(data: bytes, header: ImageHeader, subject: object) -> NDArray[Any]:
    """The stored numbers, with the indices of a PNG's palette and not their colours."""
    image, _ = _opened(data, subject)
    if header.format != "PNG" or image.mode not in ("1", "L", "P"):
        return _by_opencv(data, header, subject, cv2.IMREAD_UNCHANGED)
    step = _PNG_GREY_STEPS.get(image.tile[0][3], 1)
    try:
        return np.asarray(np.asarray(image).astype(np.uint8) // step)
    except (OSError, SyntaxError, ValueError):
        raise _unreadable(subject) from None


def _opened(data: bytes, subject: object) -> tuple[Any, int]:
    """Also how far the header reaches."""
    for reader in _READERS:
        try:
            if reader is not WebPImagePlugin.WebPImageFile or data[8:12] == b"WEBP":
                return reader(file := io.BytesIO(data)), file.tell()
        except PIL.Image.DecompressionBombError:  # from Pillow 13, for JPEG and WebP
            most = 2 * (PIL.Image.MAX_IMAGE_PIXELS or 0)
            raise Error(f"{subject} has more than the limit of {most:,} pixels") from None
        except Exception:  # its readers raise many kinds on a damaged header
            continue
    raise _unreadable(subject)


def _orientation(image: Any, data: bytes) -> int:
    """Damaged metadata does no harm to the pixels, so it counts as none."""
    with suppress(Exception):
        tags = image.tag_v2 if image.format == "TIFF" else PIL.Image.Exif()
        late = image.format == "PNG" and "exif" not in image.info and b"eXIf" in data
        if late and image.width * image.height <= _MAX_SEARCHED_PIXELS:
            image.load()
        if "exif" in image.info:
            tags.load(image.info["exif"])
        if tags.get(_ORIENTATION) in _FLIPS:
            return int(tags[_ORIENTATION])
    return 1


def _by_opencv(data: bytes, header: ImageHeader, subject: object, flags: int) -> NDArray[Any]:
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        pixels = None
    if pixels is not None and header.format == "TIFF":  # which it turns whatever it is told
        pixels = turned(pixels, {6: 8, 8: 6}.get(header.orientation, header.orientation))
    if pixels is None or pixels.shape[:2] != (header.height, header.width):
        raise _unreadable(subject)
    return pixels


def _unreadable(subject: object) -> Error:
    return Error(f"{subject} is not a readable image: it is damaged, or of another format")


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
    header = read_header(data, subject)
    return turned_size(header.width, header.height, header.orientation)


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
        header = read_header(content, subject)
        orientation = header.orientation_for(subject, camera)
        stored = decode_pixels(content, header, subject)
        if stored.dtype not in (np.uint8, np.uint16):
            raise UnsuitableImage(f"{subject} holds {stored.dtype}: save it with 8 or 16 bits")
        return turned(stored, orientation)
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
        header = read_header(content, subject)
        orientation = header.orientation_for(subject, camera)
        if header.lossy:
            raise UnsuitableImage(f"{subject} is lossy, which changes labels: save them as PNG")
        content = turned(decode_levels(content, header, subject), orientation)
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
    files.write_atomically(path, encoded(image, path.suffix, "this picture"))


def encoded(image: Image, suffix: str, subject: str, options: Sequence[int] = ()) -> bytes:
    with suppress(cv2.error):  # how older releases refuse
        stored = image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
        succeeded, data = cv2.imencode(suffix, stored, options)
        if succeeded:
            return data.tobytes()
    raise Error(f"cannot store {subject} as {suffix}: use .png")


def orientation_for(
    subject: object, camera: Camera, width: int, height: int, orientation: int
) -> int:
    """The one that the file asks for, or none if the camera was calibrated on the stored sides."""
    shown = turned_size(width, height, orientation)
    if shown != (camera.width, camera.height) == (width, height):
        return 1
    check_size(subject, camera, *shown)
    return orientation
