"""The keys and types of a rig file. Values are checked by the classes that they go into."""

import re
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from fastbev.errors import Error
from fastbev.geometry import checks

FORMAT = 1

_Two = Annotated[list[float], Field(min_length=2, max_length=2)]
_Three = Annotated[list[float], Field(min_length=3, max_length=3)]
_Four = Annotated[list[float], Field(min_length=4, max_length=4)]
_Matrix = Annotated[list[_Three], Field(min_length=3, max_length=3)]


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class LensEntry(_Entry):
    model: str
    fx: float
    fy: float
    cx: float
    cy: float
    xi: float | None = None
    alpha: float | None = None
    distortion: list[float] | None = None
    fov_deg: float | None = None

    @field_validator("distortion", mode="before")
    @classmethod
    def _has_no_decimal_commas(cls, values: object) -> object:
        # Other lists have a fixed length, which gives a decimal comma away.
        text = ",".join(map(str, values)) if isinstance(values, list) else ""
        if "." not in text and re.search(r"(^|,)-0,[1-9]|,0\d", text):
            raise ValueError("it should have decimal points, since a comma starts the next number")
        return values


class PoseEntry(_Entry):
    translation: _Three
    rotation: _Matrix | None = None
    quaternion_wxyz: _Four | None = None
    roll_deg: float | None = None
    pitch_deg: float | None = None
    yaw_deg: float | None = None


class CameraEntry(_Entry):
    width: int
    height: int
    lens: LensEntry
    ego_from_camera: PoseEntry | None = None
    ray_from_ground: _Matrix | None = None
    mask: str | None = None
    mirror: Annotated[list[bool], Field(min_length=2, max_length=2)] = [False, False]
    padding: _Four = [0.0, 0.0, 0.0, 0.0]


class FootprintEntry(_Entry):
    x: _Two
    y: _Two


class RigEntry(_Entry):
    format: int
    footprint: FootprintEntry | None = None
    cameras: dict[str, CameraEntry]


class _Version(BaseModel):
    format: int


def validate(document: object) -> RigEntry:
    if not isinstance(document, dict) or not document.keys() & RigEntry.model_fields.keys():
        raise Error("not a rig file: expected the keys 'format' and 'cameras'")
    try:
        # The version comes first, because it explains any unknown keys.
        version = _Version.model_validate(document).format
        if version > FORMAT:
            raise Error(f"format {version} is newer than this fastbev reads ({FORMAT}): upgrade it")
        if version != FORMAT:
            raise Error(f"format is {version}, expected {FORMAT}")
        return RigEntry.model_validate(document)
    except ValidationError as error:
        raise Error(_describe(error)) from None


def _describe(error: ValidationError) -> str:
    # A misspelt key is also a missing one, and the misspelling is the cause.
    first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    place, subject = list(first["loc"]), ""
    if place[0] == "cameras" and len(place) > 1:
        place, subject = place[2:], f"camera {place[1]!r}: "
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)[1:]
    value = "empty" if first["input"] is None else checks.shown(first["input"])
    match first["type"]:
        case "extra_forbidden":
            return f"{subject}unknown key {key!r}"
        case "missing":
            return f"{subject}missing key {key!r}"
        case "too_short" | "too_long":
            counts = first["ctx"]
            expected = counts.get("min_length") or counts["max_length"]
            return f"{subject}{key} has {len(first['input'])} values, expected {expected}"
        case "model_type" | "dict_type":
            return f"{subject}{key or 'the entry'} is {value}, expected keys and values"
        case "value_error":
            return f"{subject}{key} is {value}: {first['ctx']['error']}"
    return f"{subject}{key} is {value}: {first['msg'].replace('Input should', 'it should')}"
