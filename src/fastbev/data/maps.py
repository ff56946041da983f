"""Segmentation labels from nuScenes's maps: its masks, and its expansion's polygons and lines."""

import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastbev import files
from fastbev.data.frame import UNKNOWN, Segmentation
from fastbev.data.reading import Record, read_json, reading
from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.geometry.checks import Floats, Integers

RESOLUTION = 0.1  # metres to a pixel
MAX_SIDE = 65536
MAX_MASK_BYTES = 256 << 20

_MASK_TILE = 64  # pixels, and the rows that are decoded at once
_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_GREY = bytes([8, 0, 0, 0, 0])  # bit depth, colour type, compression, filter, interlace

LAYERS = {
    "drivable": ("drivable_area",),
    "crossing": ("ped_crossing",),
    "divider": ("road_divider", "lane_divider"),
    "walkway": ("walkway",),
    "stop_line": ("stop_line",),
    "carpark": ("carpark_area",),
}
LINE_WIDTH = 0.5  # metres
MAX_EXTENT = 1e5  # metres

_TILE = 512  # pixels
_CACHED_TILES = 64
_SHIFT = 4  # bits of a pixel in OpenCV's coordinates


class MapMask:
    """One grey PNG of a whole district, of up to 1.2 gigapixels.

    The world's (x, y) is at column 10 x and row H - 10 y, and white is drivable.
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
        packed = tiles[slots[i // _MASK_TILE, j // _MASK_TILE], i % _MASK_TILE, j % _MASK_TILE // 8]
        result = np.full((1, len(inside)), UNKNOWN, np.uint8)
        result[0, inside] = packed >> (7 - j % 8) & 1
        return result

    @cached_property
    def _decoded(self) -> tuple[tuple[int, int], Integers, NDArray[np.uint8]]:
        data = files.read_bytes(self.path, MAX_MASK_BYTES)
        if not _is_grey_png(data):
            raise Error(f"{self.path} is not a map mask: expected an 8-bit grey, uninterlaced PNG")
        width, height = struct.unpack_from(">II", data, 16)
        if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
            raise Error(f"{self.path} is {width} x {height}, expected 1 to {MAX_SIDE} a side")
        slots = np.zeros((-(-height // _MASK_TILE), -(-width // _MASK_TILE)), np.int64)
        kept, count = [np.zeros((1, _MASK_TILE, _MASK_TILE // 8), np.uint8)], 1
        try:
            for top, strip in _strips(data, width, height):
                bits = np.zeros((_MASK_TILE, slots.shape[1] * _MASK_TILE // 8), np.uint8)
                bits[: len(strip), : -(-width // 8)] = np.packbits(strip > 127, axis=1)
                tiles = bits.reshape(_MASK_TILE, -1, _MASK_TILE // 8).swapaxes(0, 1)
                used = np.flatnonzero(tiles.any(axis=(1, 2)))
                slots[top // _MASK_TILE, used] = count + np.arange(len(used))
                kept.append(tiles[used])
                count += len(used)
        except (ValueError, struct.error, zlib.error):
            raise Error(f"{self.path} is truncated or damaged") from None
        return (height, width), slots, np.concatenate(kept)


def _is_grey_png(data: bytes) -> bool:
    return data.startswith(_SIGNATURE) and data[24:29] == _GREY


def _strips(data: bytes, width: int, height: int) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """The strips that are not all black, with their first rows.

    OpenCV refuses such a PNG whole, and Pillow takes a byte a pixel. So each strip is handed to
    OpenCV as a PNG of its own, under the row before it, to which PNG's filters refer.
    """
    inflater, rest = zlib.decompressobj(), b"".join(_image_chunks(data))
    above = np.zeros(width, np.uint8)
    for top in range(0, height, _MASK_TILE):
        rows = min(_MASK_TILE, height - top)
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


class _Shape(NamedTuple):
    layer: int
    filled: bool
    paths: list[Floats]  # in metres: a line, or a polygon's outline and holes


class MapPolygons:
    """The file is read on first use, and drawn tile by tile where it is asked about."""

    classes: tuple[str, ...] = tuple(LAYERS)

    def __init__(self, path: Path) -> None:
        self.path = path
        self._tiles: dict[tuple[int, int], NDArray[np.uint8]] = {}

    def at(self, points_in_world: Floats) -> Segmentation:
        """(P, 2) to (S, P)."""
        inside = ((points_in_world >= 0) & (points_in_world <= self._contents[0])).all(1)
        pixels = np.rint(points_in_world[inside] / RESOLUTION).astype(np.int64)
        (across, down), (columns, rows) = np.divmod(pixels.T, _TILE)
        keys = across << 32 | down
        bits = np.empty(len(keys), np.uint8)
        for key in np.unique(keys).tolist():
            here = keys == key
            bits[here] = self._tile(*divmod(key, 1 << 32))[rows[here], columns[here]]
        result = np.full((len(LAYERS), len(points_in_world)), UNKNOWN, np.uint8)
        result[:, inside] = bits >> np.arange(len(LAYERS))[:, None] & 1
        return result

    def _tile(self, across: int, down: int) -> NDArray[np.uint8]:
        """One bit for each layer."""
        if (known := self._tiles.get((across, down))) is not None:
            return known
        _, shapes, bounds = self._contents
        low = np.array([across, down]) * _TILE * RESOLUTION
        high = low + _TILE * RESOLUTION
        near = ((bounds[:, 0] < high + LINE_WIDTH) & (bounds[:, 1] > low - LINE_WIDTH)).all(1)
        layers = np.zeros((len(LAYERS), _TILE, _TILE), np.uint8)
        for layer, filled, paths in (shapes[index] for index in np.flatnonzero(near)):
            fixed = [np.rint((p - low) / RESOLUTION * 2**_SHIFT).astype(np.int32) for p in paths]
            if filled:
                cv2.fillPoly(layers[layer], fixed, (1 << layer,), cv2.LINE_8, _SHIFT)
            else:
                width = round(LINE_WIDTH / RESOLUTION) - 1  # OpenCV draws a pixel more
                cv2.polylines(layers[layer], fixed, False, (1 << layer,), width, cv2.LINE_8, _SHIFT)
        if len(self._tiles) >= _CACHED_TILES:
            self._tiles.clear()
        tile = self._tiles[across, down] = np.asarray(np.bitwise_or.reduce(layers))
        return tile

    @cached_property
    def _contents(self) -> tuple[Floats, list[_Shape], Floats]:
        """The map's extent, its shapes, and their lower and upper corners."""
        document = read_json(self.path)
        with reading(str(self.path)):
            extent = checks.finite("canvas_edge", document["canvas_edge"], (2,), MAX_EXTENT)
            shapes = _shapes(document)
        bounds = [(shape.paths[0].min(0), shape.paths[0].max(0)) for shape in shapes]
        return extent, shapes, np.reshape(bounds, (-1, 2, 2))


def _shapes(document: Record) -> list[_Shape]:
    nodes = {node["token"]: (node["x"], node["y"]) for node in document["node"]}
    lines = {line["token"]: [line["node_tokens"]] for line in document["line"]}
    polygons = {
        polygon["token"]: [
            polygon["exterior_node_tokens"],
            *(hole["node_tokens"] for hole in polygon["holes"]),
        ]
        for polygon in document["polygon"]
    }

    def path(tokens: list[str]) -> Floats:
        return checks.finite("a node", [nodes[t] for t in tokens], (len(tokens), 2), MAX_EXTENT)

    def outlines(record: Record) -> list[list[list[str]]]:
        if "line_token" in record:
            return [lines[record["line_token"]]]
        tokens = record.get("polygon_tokens", None)
        return [polygons[t] for t in ([record["polygon_token"]] if tokens is None else tokens) if t]

    return [
        _Shape(layer, "line_token" not in record, [path(ring) for ring in rings if ring])
        for layer, tables in enumerate(LAYERS.values())
        for table in tables
        for record in document[table]
        for rings in outlines(record)
        if rings[0]
    ]


class DriveMaps:
    """The map of each drive that has one. A class that a drive's map lacks is unknown there.

    The user's maps are each for the drives whose names start with its key. The longest wins.
    """

    def __init__(
        self, drives: Iterable[str], found: Mapping[str, Path], users: Mapping[str, Path]
    ) -> None:
        names, paths = sorted(set(drives)), dict(found)
        for prefix in sorted(users, key=len):
            if not (chosen := [name for name in names if name.startswith(prefix)]):
                listed = checks.shown(names)
                raise Error(f"no drive's name starts with {prefix!r}: they are {listed}")
            paths.update(dict.fromkeys(chosen, users[prefix]))
        opened = {path: _open(path) for path in sorted(set(paths.values()))}
        self._maps = {drive: opened[path] for drive, path in paths.items()}
        self.classes = max((world.classes for world in opened.values()), key=len, default=())

    def segmentation(
        self, drive: str, world_from_ego: Floats, points_in_ego: ArrayLike
    ) -> Segmentation:
        points = checks.vectors("points_in_ego", points_in_ego, 2)
        result = np.full((len(self.classes), points.size // 2), UNKNOWN, np.uint8)
        if world := self._maps.get(drive):
            with np.errstate(all="ignore"):
                moved = points.reshape(-1, 2) @ world_from_ego[:2, :2].T + world_from_ego[:2, 3]
                result[[self.classes.index(name) for name in world.classes]] = world.at(moved)
        return result.reshape(len(self.classes), *points.shape[:-1])


def maps_of_logs(root: Path, tables: Path) -> dict[str, Path]:
    """By log token and by log file: the map expansion if it is there, or else the mask."""
    logs, records = read_json(tables / "log.json"), read_json(tables / "map.json")
    found: dict[str, Path] = {}
    with reading(str(tables / "map.json")):
        for record in records:
            mask = root / record["filename"]
            # Lyft's tables name a coloured picture in the mask's place.
            if mask.is_file() and _is_grey_png(files.read_bytes(mask, MAX_MASK_BYTES)):
                found.update(dict.fromkeys(record["log_tokens"], mask))
    with reading(str(tables / "log.json")):
        for log in logs:
            if (polygons := root / "maps" / "expansion" / f"{log['location']}.json").is_file():
                found[log["token"]] = polygons
            if log["token"] in found:
                found[log["logfile"]] = found[log["token"]]
    return found


def _open(path: Path) -> MapMask | MapPolygons:
    if not path.is_file():
        raise Error(f"there is no map at {path}")
    return MapPolygons(path) if path.suffix.lower() == ".json" else MapMask(path)
