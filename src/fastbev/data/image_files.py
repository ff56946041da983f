"""An image file's bytes as pixels: Pillow reads the header, and OpenCV, for 16 bits, the rest."""

import io
import re
from contextlib import suppress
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

from fastbev.data import display
from fastbev.errors import Error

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


class Header(NamedTuple):
    format: str
    width: int  # as stored
    height: int
    orientation: int  # EXIF's, from 1 to 8
    lossy: bool
    primaries: int = 0  # as in ITU-T H.273, where the file says
    transfer: int = 0

    @property
    def shown_size(self) -> tuple[int, int]:
        return display.turned_size(self.width, self.height, self.orientation)


def read_header(data: bytes, subject: object) -> Header:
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
    return Header(kind, width, height, _orientation(image, data), lossy, *tags)


def decode(data: bytes, header: Header, subject: object) -> NDArray[Any]:
    """(H, W, 3) RGB as stored, in the file's own type."""
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    bgr = _by_opencv(data, header, subject, flags)
    if bgr.dtype not in (np.uint8, np.uint16):
        return bgr[..., ::-1]
    rgb = cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
    if header.transfer in display.HDR_TRANSFERS:
        deep = rgb if rgb.itemsize == 2 else rgb * np.uint16(257)
        return display.tone_mapped(deep, header.transfer, header.primaries)
    return rgb


def decode_levels(data: bytes, header: Header, subject: object) -> NDArray[Any]:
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
        # Its readers raise many kinds of exception on a damaged header.
        with suppress(Exception):
            if reader is not WebPImagePlugin.WebPImageFile or data[8:12] == b"WEBP":
                return reader(file := io.BytesIO(data)), file.tell()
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
        if tags.get(_ORIENTATION) in display.ORIENTATIONS:
            return int(tags[_ORIENTATION])
    return 1


def _by_opencv(data: bytes, header: Header, subject: object, flags: int) -> NDArray[Any]:
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        pixels = None
    if pixels is not None and header.format == "TIFF":  # which it turns whatever it is told
        pixels = display.turned(pixels, {6: 8, 8: 6}.get(header.orientation, header.orientation))
    if pixels is None or pixels.shape[:2] != (header.height, header.width):
        raise _unreadable(subject)
    return pixels


def _unreadable(subject: object) -> Error:
    return Error(f"{subject} is not a readable image: it is damaged, or of another format")
