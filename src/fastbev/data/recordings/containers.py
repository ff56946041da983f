"""Whether a video file is whole, which its decoder does not say.

Counting frames cannot tell: a sound file has fewer than it declares if its rate varies.
"""

import os
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

_MP4_STARTS = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip")
_MATROSKA = b"\x1a\x45\xdf\xa3"
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_TRANSPORT_PACKETS = {0: 188, 4: 192}  # by the place of the first sync byte
_PROGRAM_PACK = b"\0\0\1\xba"
_PROGRAM_TAIL = 1 << 18
_MAX_PARTS = 1 << 20
_OVERHANG = 1.0  # seconds by which a file's sound or last frame may last on


class Container(NamedTuple):
    cut: bool = False
    seconds: float | None = None  # of the shortest track, after any edits
    overhang: float = _OVERHANG  # how far the declared length may pass the last frame


def inspect(file: BinaryIO) -> Container:
    size = os.fstat(file.fileno()).st_size
    start = _read(file, 0, 200)
    try:
        if start[4:8] in _MP4_STARTS:
            return _mp4(file, size)
        if start.startswith(b"RIFF"):
            return Container(_avi_is_cut(file, size))
        if start.startswith(_MATROSKA):
            return Container(_matroska_is_cut(file, size))
        if start.startswith(_PROGRAM_PACK):
            tail = _read(file, max(size - _PROGRAM_TAIL, 0), _PROGRAM_TAIL)
            return Container(_program_is_cut(tail))
    except (struct.error, IndexError):
        return Container(cut=True)
    for sync, packet in _TRANSPORT_PACKETS.items():
        if start[sync::packet] == b"GG":
            return Container(size % packet != 0 or _read(file, size - packet + sync, 1) != b"G")
    return Container()


def _read(file: BinaryIO, at: int, count: int) -> bytes:
    return os.pread(file.fileno(), count, at)


def _mp4(file: BinaryIO, size: int) -> Container:
    cut, scale, lengths = False, 0, []
    for kind, start, end in _boxes(file, 0, size):
        # Some cameras append notes of their own, which look like a box of any length.
        cut |= end > size and kind in (b"mdat", b"moov", b"moof")
        for part, inside, stop in _boxes(file, start, min(end, size)) if kind == b"moov" else ():
            if part == b"mvhd":
                scale = _field(file, inside, ">12xI", ">20xI")
            for leaf, at, _ in _boxes(file, inside, min(stop, size)) if part == b"trak" else ():
                if leaf == b"tkhd":
                    lengths.append(_field(file, at, ">20xI", ">28xQ"))
    return Container(cut, min(lengths) / scale if lengths and scale else None, 0)


def _field(file: BinaryIO, at: int, narrow: str, wide: str) -> int:
    """A number whose place depends on its box's version."""
    data = _read(file, at, 36)
    return int(struct.unpack_from(wide if data[0] else narrow, data)[0])


def _boxes(file: BinaryIO, at: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    for _ in range(_MAX_PARTS):
        if at + 8 > end:
            return
        data = _read(file, at, 16)
        (size, kind), head = struct.unpack_from(">I4s", data), 8
        if size == 1:
            (size,), head = struct.unpack_from(">Q", data, 8), 16
        stop = at + max(size, head) if size else end
        yield kind, at + head, stop
        at = stop


def _avi_is_cut(file: BinaryIO, size: int) -> bool:
    at = end = 0
    for _ in range(_MAX_PARTS):
        data = _read(file, at, 8)
        if at >= end and not data.startswith(b"RIFF"):
            break
        kind, length = struct.unpack("<4sI", data)
        if kind == b"RIFF":
            at, end = at + 12, at + 8 + length
        else:
            at += 8 + length + length % 2
        if end > size or not any(kind) or (kind == b"RIFF" and not length):  # or never finished
            return True
    return False


def _program_is_cut(tail: bytes) -> bool:
    """Whether the last packet of an MPEG program stream is longer than what is there."""
    at = max(tail.rfind(_PROGRAM_PACK), 0)
    while tail.startswith(b"\0\0\1", at) and (kind := tail[at + 3]) >= _PROGRAM_PACK[3]:
        if kind != _PROGRAM_PACK[3]:
            at += 6 + struct.unpack_from(">H", tail, at + 4)[0]
        else:
            at += 14 + tail[at + 13] % 8 if tail[at + 4] >> 6 == 1 else 12  # MPEG-2, or 1
    return at > len(tail)


def _matroska_is_cut(file: BinaryIO, size: int) -> bool:
    """The segment is entered, as is an element of unknown length, which a live recorder writes."""
    at, end = 0, size
    for _ in range(_MAX_PARTS):
        if at >= end or end > size:
            return max(at, end) > size
        if not (data := _read(file, at, 16))[0]:  # space that was never filled
            return True
        name = 9 - data[0].bit_length()
        width = 9 - data[name].bit_length()
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(data[name : name + width], "big") & unknown
        at += name + width
        if length != unknown and data.startswith(_MATROSKA_SEGMENT):
            end = at + length
        elif length != unknown:
            at += length
    return False
