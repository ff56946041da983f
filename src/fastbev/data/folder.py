"""The plain folder's keys and types, and reading it. docs/data.md describes the format."""

import bisect
import itertools
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fastbev import files
from fastbev.data import frame
from fastbev.data.frame import UNKNOWN, Frame, ImageFiles, Labels, LidarFile, Segmentation
from fastbev.data.images import as_rgb, bits_used, image_bytes, top_eight_bits
from fastbev.data.reading import MAX_FILE_BYTES
from fastbev.errors import Error
from fastbev.geometry import Camera, Grid, Pinhole, Rig, checks, plain_yaml, pose, rig_file
from fastbev.geometry.checks import Floats
from fastbev.geometry.rig_file import Four, Matrix, Three, Two

FORMAT = 1
HEADER, FRAMES, RIG = "dataset.yaml", "frames.jsonl", "rig.yaml"
MAX_HEADER_BYTES = 256 << 10
MAX_LINE_BYTES = 4 << 20
UNKNOWN_GREY = 128  # in a map's picture

# Strict, because a time stamp that has been a float has lost its last digits.
_Whole = Annotated[int, Field(ge=0, lt=2**63, strict=True)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class GridEntry(_Strict):
    x: Two
    y: Two
    cell: float


class Header(_Strict):
    format: int
    simulated: bool = False
    model_labelled: bool = False
    image_bits: Annotated[int, Field(ge=8, le=16)] | None = None
    classes: list[str] = []
    map_classes: list[str] = []
    map_grid: GridEntry | None = None


class PoseEntry(_Strict):
    translation: Three
    quaternion_wxyz: Four | None = None
    rotation: Matrix | None = None

    def matrix(self, name: str) -> Floats:
        with checks.about(name):
            if self.rotation is None and self.quaternion_wxyz is None:
                raise Error("add quaternion_wxyz or rotation")
            return pose(self.translation, self.rotation, quaternion_wxyz=self.quaternion_wxyz)


class ImageEntry(_Strict):
    file: str
    stamp_ns: _Whole | None = None
    ego_from_camera: PoseEntry | None = None


class LidarEntry(_Strict):
    file: str
    floats: Annotated[int, Field(ge=3, le=64)] | None = None
    ego_from_lidar: PoseEntry | None = None
    stamp_ns: _Whole | None = None


def _file_entry(value: object) -> object:
    return {"file": value} if isinstance(value, str) else value


class BoxEntry(_Strict):
    centre: Three
    size: Three
    yaw: float

    def row(self, velocity: list[float] | None = None) -> list[float]:
        return [*self.centre, *self.size, self.yaw, *(velocity or (np.nan, np.nan))]


class ObjectEntry(BoxEntry):
    class_name: str = Field(alias="class")
    velocity: Two | None = None
    observed: bool = True
    track: _Whole | None = None
    attribute: str = ""
    score: Annotated[float, Field(ge=0, le=1)] | None = None


class FrameEntry(_Strict):
    name: str | None = None
    drive: str = "drive"
    stamp_ns: _Whole
    world_from_ego: PoseEntry
    rig: str = RIG
    images: dict[str, Annotated[ImageEntry | None, BeforeValidator(_file_entry)]]
    lidar: Annotated[LidarEntry | None, BeforeValidator(_file_entry)] = None
    ego_from_lidar: PoseEntry | None = None
    negative_quaternion: bool = False
    objects: list[ObjectEntry] | None = None
    bicycle_racks: list[BoxEntry] = []
    maps: dict[str, str] = {}
    can_bus: Annotated[list[float], Field(min_length=9, max_length=9)] | None = None


class _Named(BaseModel):
    name: str


def parse_header(document: Any) -> Header:
    if not isinstance(document, dict) or document.get("format") is None:
        raise Error(f"not the header of a data folder: expected 'format: {FORMAT}'")
    # The version comes first, because it explains any unknown keys.
    if str(document["format"]) != str(FORMAT):
        found = checks.shown(document["format"])
        raise Error(
            f"format is {found}, but this fastbev reads {FORMAT}: upgrade it if that is newer"
        )
    try:
        result = Header.model_validate({k: v for k, v in document.items() if v is not None})
    except ValidationError as error:
        raise Error(_describe(error)) from None
    for key, names in (("classes", result.classes), ("map_classes", result.map_classes)):
        if len(set(names)) != len(names) or not all(name.isprintable() for name in names):
            raise Error(f"{key} is {checks.shown(names)}, expected distinct, printable names")
    if result.map_classes and result.map_grid is None:
        raise Error("map_classes needs map_grid, the ground that each map's picture covers")
    return result


def parse_frame(line: str) -> FrameEntry:
    if len(line) > MAX_LINE_BYTES:
        raise Error(f"the line is longer than the limit of {MAX_LINE_BYTES} characters")
    try:
        return FrameEntry.model_validate_json(line)
    except ValidationError as error:
        cause = _describe(error)
    with suppress(ValidationError):
        cause = f"frame {_Named.model_validate_json(line).name!r}: {cause}"
    raise Error(cause)


def _describe(error: ValidationError) -> str:
    # A misspelt key is also a missing one, and the misspelling is the cause.
    first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    key = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first["loc"])[1:]
    match first["type"]:
        case "json_invalid":
            cause = first["ctx"]["error"].replace("line 1 ", "")
            return f"not valid JSON ({cause}): each frame is one object on one line"
        case "extra_forbidden":
            return f"unknown key {key!r}"
        case "missing":
            return f"missing key {key!r}"
    cause = first["msg"].replace("Input should", "it should")
    return f"{key or 'the line'} is {checks.shown(first['input'])}: {cause}"


class _Line(NamedTuple):
    drive: str
    stamp_ns: int
    number: int
    name: str
    rig: str
    world_from_ego: Floats
    text: str  # parsed again on use, because its objects take many times the memory


class Folder:
    """Every line is checked on opening. Images and maps are read when they are asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        text = files.read_text(path / HEADER, MAX_HEADER_BYTES)
        with checks.about(str(path / HEADER)):
            header = parse_header(plain_yaml.parse(text))
            self._grid = Grid(**dict(header.map_grid)) if header.map_grid else None
        self.classes, self.map_classes = tuple(header.classes), tuple(header.map_classes)
        self.simulated, self._image_bits = header.simulated, header.image_bits
        self.model_labelled = header.model_labelled
        self._rigs: dict[str, Rig] = {}

        texts = files.read_text(path / FRAMES, MAX_FILE_BYTES).split("\n")
        lines = [self._line(n, text) for n, text in enumerate(texts, 1) if text.strip()]
        ranks = {drive: i for i, drive in enumerate(dict.fromkeys(line.drive for line in lines))}
        self._lines = sorted(lines, key=lambda line: (ranks[line.drive], line.stamp_ns))
        self.drives = tuple(line.drive for line in self._lines)
        self._motion: dict[str, tuple[list[int], list[Floats]]] = {d: ([], []) for d in ranks}
        for line in self._lines:
            self._motion[line.drive][0].append(line.stamp_ns)
            self._motion[line.drive][1].append(line.world_from_ego)
        for before, line in itertools.pairwise(self._lines):
            if (before.drive, before.stamp_ns) == (line.drive, line.stamp_ns):
                raise Error(f"{self._subject(line)}: line {before.number} has the same stamp_ns")

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Frame:
        line = self._lines[index]
        entry, subject, mounted = parse_frame(line.text), self._subject(line), self._rigs[line.rig]
        with checks.about(subject):
            rig = mounted.map(lambda camera: self._posed(camera, entry.images[camera.name], line))
            lidar = self._lidar(entry.lidar, line) if entry.lidar else None
            mount = entry.ego_from_lidar or (entry.lidar and entry.lidar.ego_from_lidar)
            ego_from_lidar = mount.matrix("ego_from_lidar") if mount else None
        w, *_ = entry.world_from_ego.quaternion_wxyz or [0]
        paths = {
            name: self._path / image.file for name in rig.names if (image := entry.images[name])
        }
        return Frame(
            line.name,
            line.drive,
            line.stamp_ns,
            rig,
            line.world_from_ego,
            ImageFiles(subject, rig, paths, self._image_bits),
            self._labels(entry),
            None if entry.can_bus is None else np.array(entry.can_bus),
            {c.name: c.ego_from_camera for c in mounted if c.ego_from_camera is not None},
            lidar,
            ego_from_lidar,
            entry.negative_quaternion or w < 0,
        )

    def segmentation(self, index: int, points_in_ego: ArrayLike) -> Segmentation:
        points, line = checks.vectors("points_in_ego", points_in_ego, 2), self._lines[index]
        result = np.full((len(self.map_classes), *points.shape[:-1]), UNKNOWN, np.uint8)
        if self._grid is None:
            return result
        rows, columns, inside = self._grid.cell_of(points)
        _, width, height = self._grid.shape
        sized = Camera("map_grid", width, height, Pinhole(1, 1, 0, 0), np.eye(4))
        for name, file in parse_frame(line.text).maps.items():
            with checks.about(self._subject(line)):
                path = self._path / file
                picture = as_rgb(image_bytes(path, sized), path, sized)[..., 0]
                if picture.itemsize == 2:
                    picture = top_eight_bits(picture, bits_used(picture) or 16)
                if picture.max() == 1:
                    raise Error(f"{path} holds 0 and 1: make the class white (255)")
            grey = picture[::-1, ::-1].T[rows, columns]
            known = inside & ((grey < 64) | (grey >= 192))
            result[self.map_classes.index(name)] = np.where(known, grey >= 192, np.uint8(UNKNOWN))
        return result

    def rig_key(self, index: int) -> str:
        return self._lines[index].rig

    def named_files(self) -> Iterator[Path]:
        yield from (self._path / name for name in (HEADER, FRAMES, *self._rigs))
        for name in self._rigs:
            yield from rig_file.read(self._path / name)[2]
        for entry in (parse_frame(line.text) for line in self._lines):
            sensed = [each.file for each in (*entry.images.values(), entry.lidar) if each]
            yield from (self._path / name for name in (*sensed, *entry.maps.values()))

    def _subject(self, line: _Line) -> str:
        return f"{self._path / FRAMES}: line {line.number}: frame {line.name!r}"

    def _line(self, number: int, text: str) -> _Line:
        with checks.about(f"{self._path / FRAMES}: line {number}"):
            entry = parse_frame(text)
            name = f"{entry.drive}-{entry.stamp_ns}" if entry.name is None else entry.name
            with checks.about(f"frame {name!r}"):
                if entry.rig not in self._rigs:
                    self._rigs[entry.rig] = Rig.load(self._path / entry.rig)
                if set(entry.images) != set(cameras := self._rigs[entry.rig].names):
                    found = list(entry.images)
                    raise Error(f"it has images for {found}, but {entry.rig} has {list(cameras)}")
                for layer in entry.maps:
                    _index_of(layer, self.map_classes, "map_classes")
                self._labels(entry)
                if entry.lidar:
                    frame.check_sweep_name(Path(entry.lidar.file), entry.lidar.floats)
                world_from_ego = entry.world_from_ego.matrix("world_from_ego")
        return _Line(entry.drive, entry.stamp_ns, number, name, entry.rig, world_from_ego, text)

    def _posed(self, camera: Camera, image: ImageEntry | None, line: _Line) -> Camera:
        if image is None:
            return camera
        with checks.about(f"the image of {camera.name!r}"):
            if image.ego_from_camera is not None:
                if image.stamp_ns is not None:
                    raise Error("give only one of stamp_ns and ego_from_camera")
                placed = image.ego_from_camera.matrix("ego_from_camera")
                return replace(camera, ego_from_camera=placed, ray_from_ground=None)
            if image.stamp_ns is None:
                return camera
            return camera.moved(self._now_from_then(line, image.stamp_ns))

    def _lidar(self, entry: LidarEntry, line: _Line) -> LidarFile:
        with checks.about("the lidar"):
            mount = entry.ego_from_lidar
            placed = np.eye(4) if mount is None else mount.matrix("ego_from_lidar")
            if entry.stamp_ns is not None:
                placed = self._now_from_then(line, entry.stamp_ns) @ placed
        return LidarFile(self._subject(line), self._path / entry.file, placed, entry.floats)

    def _now_from_then(self, line: _Line, then_ns: int) -> Floats:
        stamps, poses = self._motion[line.drive]
        now = bisect.bisect_left(stamps, line.stamp_ns)
        return frame.now_from_then(stamps, poses, now, then_ns)

    def _labels(self, entry: FrameEntry) -> Labels | None:
        if (objects := entry.objects) is None:
            return None
        tracks = [each.track for each in objects if each.track is not None]
        if 0 < len(tracks) < len(objects):
            raise Error("give a track to every object of the frame, or to none")
        scores = [each.score for each in objects if each.score is not None]
        if 0 < len(scores) < len(objects):
            raise Error("give a score to every object of the frame, or to none")
        attributes = tuple(each.attribute for each in objects)
        return Labels(
            np.array([each.row(each.velocity) for each in objects]),
            np.array([_index_of(each.class_name, self.classes, "classes") for each in objects]),
            np.array([each.observed for each in objects]),
            np.array(tracks) if len(tracks) == len(objects) else None,
            attributes if any(attributes) else None,
            np.array([rack.row() for rack in entry.bicycle_racks]) if entry.bicycle_racks else None,
            np.array(scores) if scores else None,
        )


def _index_of(name: str, names: tuple[str, ...], key: str) -> int:
    if name in names:
        return names.index(name)
    wanted, *known = (unicodedata.normalize("NFC", each) for each in (name, *names))
    if wanted not in known:
        raise Error(f"unknown class {checks.shown(name)}: {HEADER} has {key} {list(names)}")
    return known.index(wanted)
