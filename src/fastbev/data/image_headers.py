"""What an image file says of itself, so that a huge one is refused before it is decoded."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from fastbev.errors import Error

PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_GAP = rb"(?:\s|#[^\r\n]*[\r\n])+"
_PNM = re.compile(rb"P[1-6]" + _GAP + rb"(\d{1,9})" + _GAP + rb"(\d{1,9})\s")
_WIDTH, _HEIGHT, _COMPRESSION, _ORIENTATION = 256, 257, 259, 274  # TIFF's tags, which EXIF shares
_TIFF_NUMBERS = {3: "H", 4: "I", 16: "Q"}
_TIFF_JPEG = (6, 7)


class Header(NamedTuple):
    width: int
    height: int
    orientation: int = 1  # EXIF's: 1 is upright, and 5 to 8 swap the sides
    lossy: bool = False


class _Tag(NamedTuple):
    value: int
    at: int
    layout: str


def read_header(data: bytes, subject: object) -> Header:
    try:
        if data.startswith(PNG):
            return _png(data, subject)
        if data.startswith(_JPEG):
            return _jpeg(data, subject)
        if data.startswith(_TIFF):
            tags = {number: tag.value for number, tag in _tags(data).items()}
            lossy = tags.get(_COMPRESSION) in _TIFF_JPEG
            return Header(tags[_WIDTH], tags[_HEIGHT], _orientation(data), lossy)
        if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
            return _webp(data)
        if data.startswith(b"BM"):
            oldest = data[14] == 12
            width, height = struct.unpack_from("<HH" if oldest else "<ii", data, 18)
            return Header(width, abs(height))
        if found := _PNM.match(data, 0, 1 << 16):
            return Header(int(found[1]), int(found[2]))
    except (struct.error, LookupError, OverflowError):
        pass
    raise unreadable(subject)


def unreadable(subject: object) -> Error:
    return Error(f"{subject} is not a readable image: it is damaged, or of another format")


def as_stored(data: bytes) -> bytes:
    """A TIFF without its orientation, which OpenCV would apply whatever it is told."""
    if not data.startswith(_TIFF) or (tag := _tags(data).get(_ORIENTATION)) is None:
        return data
    upright = struct.pack(tag.layout, 1)
    return data[: tag.at] + upright + data[tag.at + len(upright) :]


def png_chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """The kind of each chunk, and where its contents start and end."""
    at = len(PNG)
    while at + 12 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, at)
        yield kind, at + 8, at + 8 + size
        at += size + 12


def _png(data: bytes, subject: object) -> Header:
    if data.rfind(b"IEND\xaeB`\x82", 24) < 0:
        raise Error(f"{subject} is truncated")
    exif = next((data[start:end] for kind, start, end in png_chunks(data) if kind == b"eXIf"), b"")
    width, height = struct.unpack_from(">II", data, 16)
    return Header(width, height, _orientation(exif))


def _jpeg(data: bytes, subject: object) -> Header:
    # Segment by segment, to step over a thumbnail's own markers. Stray bytes are passed, as
    # decoders pass them.
    at, exif = 2, b""
    while 0 <= at <= len(data) - 9 and data[at + 1] not in _JPEG_FRAME_MARKERS:
        padding = data[at + 1] in (0, 0xFF)
        end = at + (1 if padding else 2 + int.from_bytes(data[at + 2 : at + 4], "big"))
        if data[at + 1] == 0xE1 and data.startswith(b"Exif", at + 4):
            exif = data[at + 4 : end]
        at = data.find(b"\xff", end)
    # Some OpenCV releases would fill what is missing with grey.
    if at < 0 or data.find(b"\xff\xd9", at + 9) < 0:
        raise Error(f"{subject} is truncated")
    height, width = struct.unpack_from(">HH", data, at + 5)
    return Header(width, height, _orientation(exif), lossy=True)


def _webp(data: bytes) -> Header:
    chunks, at = {}, 12
    while at + 8 <= len(data):
        kind, size = struct.unpack_from("<4sI", data, at)
        chunks[kind] = data[at + 8 : at + 8 + (size if kind == b"EXIF" else 10)]
        at += 8 + size + size % 2
    if canvas := chunks.get(b"VP8X"):
        width, height = (1 + int.from_bytes(canvas[i : i + 3], "little") for i in (4, 7))
    elif b"VP8L" in chunks:
        (bits,) = struct.unpack_from("<I", chunks[b"VP8L"], 1)
        width, height = 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
    else:
        width, height = (side & 0x3FFF for side in struct.unpack_from("<HH", chunks[b"VP8 "], 6))
    return Header(width, height, _orientation(chunks.get(b"EXIF", b"")), b"VP8L" not in chunks)


def _orientation(exif: bytes) -> int:
    """Damaged metadata does no harm to the pixels, so it counts as none."""
    try:
        value = _tags(exif.removeprefix(b"Exif\0\0"))[_ORIENTATION].value
    except (struct.error, LookupError, OverflowError):
        return 1
    return value if 1 <= value <= 8 else 1


def _tags(data: bytes) -> dict[int, _Tag]:
    """The whole numbers in a TIFF's first directory."""
    order = "<" if data.startswith(b"II") else ">"
    big = data.startswith(_TIFF[2:])
    word, counter = ("Q", "Q") if big else ("I", "H")
    size = struct.calcsize(order + word)
    (start,) = struct.unpack_from(order + word, data, size)
    (count,) = struct.unpack_from(order + counter, data, start)
    tags: dict[int, _Tag] = {}
    for index in range(min(count, 1 << 16)):
        at = start + struct.calcsize(order + counter) + index * (4 + 2 * size)
        number, kind = struct.unpack_from(order + "HH", data, at)
        if kind in _TIFF_NUMBERS:
            layout, at = order + _TIFF_NUMBERS[kind], at + 4 + size
            tags.setdefault(number, _Tag(struct.unpack_from(layout, data, at)[0], at, layout))
    return tags
