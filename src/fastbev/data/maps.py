"""Segmentation labels from a map of the world."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from fastbev.data.frame import UNKNOWN, Segmentation
from fastbev.data.map_mask import MapMask, is_map_mask
from fastbev.data.map_polygons import MapPolygons
from fastbev.data.reading import read_json, reading
from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.geometry.checks import Floats


class DriveMaps:
    """The map of each drive that has one. A class that a drive's map lacks is unknown there."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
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
    with reading(str(tables / "map.json")):
        usable = [record for record in records if is_map_mask(root / record["filename"])]
        found = {
            log: root / record["filename"] for record in usable for log in record["log_tokens"]
        }
    with reading(str(tables / "log.json")):
        for log in logs:
            if (polygons := root / "maps" / "expansion" / f"{log['location']}.json").is_file():
                found[log["token"]] = polygons
            if log["token"] in found:
                found[log["logfile"]] = found[log["token"]]
    return found


def maps_by_prefix(drives: Iterable[str], maps: Mapping[str, Path]) -> dict[str, Path]:
    """The user's maps, each for the drives whose names start with its key. The longest wins."""
    names, found = sorted(set(drives)), {}
    for prefix in sorted(maps, key=len):
        chosen = [name for name in names if name.startswith(prefix)]
        if not chosen:
            raise Error(f"no drive's name starts with {prefix!r}: they are {checks.shown(names)}")
        found.update(dict.fromkeys(chosen, maps[prefix]))
    return found


def _open(path: Path) -> MapMask | MapPolygons:
    if not path.is_file():
        raise Error(f"there is no map at {path}")
    return MapPolygons(path) if path.suffix.lower() == ".json" else MapMask(path)
