"""The polygons and lines of nuScenes's map expansion."""

from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev.data.frame import UNKNOWN, Segmentation
from fastbev.data.reading import Record, read_json, reading
from fastbev.geometry import checks
from fastbev.geometry.checks import Floats

LAYERS = {
    "drivable": ("drivable_area",),
    "crossing": ("ped_crossing",),
    "divider": ("road_divider", "lane_divider"),
    "walkway": ("walkway",),
    "stop_line": ("stop_line",),
    "carpark": ("carpark_area",),
}
RESOLUTION = 0.1  # metres to a pixel, as the shapes are drawn
LINE_WIDTH = 0.5  # metres
MAX_EXTENT = 1e5  # metres

_TILE = 512  # pixels
_CACHED_TILES = 64
_SHIFT = 4  # bits of a pixel in OpenCV's coordinates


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
