"""nuScenes's map masks: one grey PNG of a whole district, of up to 1.2 gigapixels."""

import struct
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev import files
from fastbev.data.frame import UNKNOWN, Segmentation
from fastbev.errors import Error
from fastbev.geometry.checks import Floats, Integers

RESOLUTION = 0.1  # metres to a pixel
MAX_SIDE = 65536
MAX_FILE_BYTES = 256 << 20

_TILE = 64  # pixels, and the rows that are decoded at once
_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_GREY = bytes([8, 0, 0, 0, 0])  # bit depth, colour type, compression, filter, interlace


class MapMask:
    """The world's (x, y) is at column 10 x and row H - 10 y, and white is drivable.

    The file is decoded on first use, and kept at one bit a pixel without its empty tiles.
    """

    classes: tuple[str, ...] = ("drivable",)

    def __init__(self, path: Path) -> None:
        self.path = path

    def at(self, points_in_world: Floats) -> Segmentation:
        """(P, 2) to (1, P)."""
        (height, width), slots, tiles = self._decoded
        column = np.rint(points_in_world[:, 0] / RESOLUTION)
        row = np.rint(height - points_in_world[:, 1] / RESOLUTION)
        inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
        i, j = row[inside].astype(np.int64), column[inside].astype(np.int64)
        packed = tiles[slots[i // _TILE, j // _TILE], i % _TILE, j % _TILE // 8]
        result = np.full((1, len(inside)), UNKNOWN, np.uint8)
        result[0, inside] = packed >> (7 - j % 8) & 1
        return result

    @cached_property
    def _decoded(self) -> tuple[tuple[int, int], Integers, NDArray[np.uint8]]:
        data = files.read_bytes(self.path, MAX_FILE_BYTES)
        if not _is_grey_png(data):
            raise Error(f"{self.path} is not a map mask: expected an 8-bit grey, uninterlaced PNG")
        width, height = struct.unpack_from(">II", data, 16)
        if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
            raise Error(f"{self.path} is {width} x {height}, expected 1 to {MAX_SIDE} a side")
        slots = np.zeros((-(-height // _TILE), -(-width // _TILE)), np.int64)
        kept, count = [np.zeros((1, _TILE, _TILE // 8), np.uint8)], 1
        try:
            for top, strip in _strips(data, width, height):
                bits = np.zeros((_TILE, slots.shape[1] * _TILE // 8), np.uint8)
                bits[: len(strip), : -(-width // 8)] = np.packbits(strip > 127, axis=1)
                tiles = bits.reshape(_TILE, -1, _TILE // 8).swapaxes(0, 1)
                used = np.flatnonzero(tiles.any(axis=(1, 2)))
                slots[top // _TILE, used] = count + np.arange(len(used))
                kept.append(tiles[used])
                count += len(used)
        except (ValueError, struct.error, zlib.error):
            raise Error(f"{self.path} is truncated or damaged") from None
        return (height, width), slots, np.concatenate(kept)


def is_map_mask(path: Path) -> bool:
    """Lyft's tables name a coloured picture in the mask's place."""
    return path.is_file() and _is_grey_png(files.read_bytes(path, MAX_FILE_BYTES))


def _is_grey_png(data: bytes) -> bool:
    return data.startswith(_SIGNATURE) and data[24:29] == _GREY


def _strips(data: bytes, width: int, height: int) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """The strips that are not all black, with their first rows.

    OpenCV refuses such a PNG whole, and Pillow takes a byte a pixel. So each strip is handed to
    OpenCV as a PNG of its own, under the row before it, to which PNG's filters refer.
    """
    inflater, rest = zlib.decompressobj(), b"".join(_image_chunks(data))
    above = np.zeros(width, np.uint8)
    for top in range(0, height, _TILE):
        rows = min(_TILE, height - top)
        filtered = inflater.decompress(rest, rows * (width + 1))
        rest = inflater.unconsumed_tail
        lines = np.frombuffer(filtered, np.uint8).reshape(rows, width + 1)
        if not (above.any() or lines[:, 1:].max()):
            continue
        strip = lines[:, 1:]
        if lines[:, 0].any():
            header = _chunk(b"IHDR", struct.pack(">II", width, rows + 1) + _GREY)
            body = _chunk(b"IDAT", zlib.compress(b"\0" + above.tobytes() + filtered, 0))
            png = np.frombuffer(_SIGNATURE + header + body + _chunk(b"IEND", b""), np.uint8)
            if (decoded := cv2.imdecode(png, cv2.IMREAD_UNCHANGED)) is None:
                raise ValueError
            strip = np.asarray(decoded[1:], np.uint8)
        above = strip[-1]
        yield top, strip


def _image_chunks(data: bytes) -> Iterator[bytes]:
    at, kind = len(_SIGNATURE), b""
    while kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", data, at)
        body = data[at + 8 : at + 8 + length]
        if data[at : at + length + 12] != _chunk(kind, body):
            raise ValueError
        if kind == b"IDAT":
            yield body
        at += length + 12


def _chunk(kind: bytes, body: bytes) -> bytes:
    checksum = zlib.crc32(body, zlib.crc32(kind))
    return b"".join([struct.pack(">I", len(body)), kind, body, struct.pack(">I", checksum)])
