"""The keys and types of the plain folder's files. docs/data.md describes them."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fastbev.errors import Error
from fastbev.geometry import checks, pose
from fastbev.geometry.checks import Floats

FORMAT = 1
HEADER, FRAMES, RIG = "dataset.yaml", "frames.jsonl", "rig.yaml"
MAX_HEADER_BYTES = 256 << 10
MAX_LINE_BYTES = 4 << 20
UNKNOWN_GREY = 128  # in a map's picture

_Two = Annotated[list[float], Field(min_length=2, max_length=2)]
_Three = Annotated[list[float], Field(min_length=3, max_length=3)]
_Four = Annotated[list[float], Field(min_length=4, max_length=4)]
# Strict, because a time stamp that has been a float has lost its last digits.
_Whole = Annotated[int, Field(ge=0, lt=2**63, strict=True)]


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class GridEntry(_Entry):
    x: _Two
    y: _Two
    cell: float


class Header(_Entry):
    format: int
    simulated: bool = False
    model_labelled: bool = False
    image_bits: Annotated[int, Field(ge=8, le=16)] | None = None
    classes: list[str] = []
    map_classes: list[str] = []
    map_grid: GridEntry | None = None


class PoseEntry(_Entry):
    translation: _Three
    quaternion_wxyz: _Four | None = None
    rotation: Annotated[list[_Three], Field(min_length=3, max_length=3)] | None = None

    def matrix(self, name: str) -> Floats:
        with checks.about(name):
            if self.rotation is None and self.quaternion_wxyz is None:
                raise Error("add quaternion_wxyz or rotation")
            return pose(self.translation, self.rotation, quaternion_wxyz=self.quaternion_wxyz)


class ImageEntry(_Entry):
    file: str
    stamp_ns: _Whole | None = None
    ego_from_camera: PoseEntry | None = None


class LidarEntry(_Entry):
    file: str
    floats: Annotated[int, Field(ge=3, le=64)] | None = None
    ego_from_lidar: PoseEntry | None = None
    stamp_ns: _Whole | None = None


def _file_entry(value: object) -> object:
    return {"file": value} if isinstance(value, str) else value


class BoxEntry(_Entry):
    centre: _Three
    size: _Three
    yaw: float

    def row(self) -> list[float]:
        return [*self.centre, *self.size, self.yaw, float("nan"), float("nan")]


class ObjectEntry(BoxEntry):
    class_name: str = Field(alias="class")
    velocity: _Two | None = None
    observed: bool = True
    track: _Whole | None = None
    attribute: str = ""
    score: Annotated[float, Field(ge=0, le=1)] | None = None

    def row(self) -> list[float]:
        row = super().row()
        return row if self.velocity is None else row[:7] + self.velocity


class FrameEntry(_Entry):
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


def header(document: Any) -> Header:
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


def frame(line: str) -> FrameEntry:
    if len(line) > MAX_LINE_BYTES:
        raise Error(f"the line is longer than the limit of {MAX_LINE_BYTES} characters")
    try:
        return FrameEntry.model_validate_json(line)
    except ValidationError as error:
        raise Error(_frame_named_in(line) + _describe(error)) from None


def _frame_named_in(line: str) -> str:
    try:
        return f"frame {_Named.model_validate_json(line).name!r}: "
    except ValidationError:
        return ""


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
