"""Reading and writing rig files and their masks. docs/rigs.md describes the format."""

import hashlib
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import yaml
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from fastbev import files
from fastbev.errors import Error
from fastbev.geometry import checks, plain_yaml
from fastbev.geometry.camera import Camera, Footprint
from fastbev.geometry.checks import MAX_CAMERAS, Bools, Floats
from fastbev.geometry.lenses import lens_from_entry
from fastbev.geometry.poses import pose

FORMAT = 1
MAX_FILE_BYTES, MAX_MASK_BYTES = 256 << 10, 256 << 20

_DARK = 0.25  # of a mask's brightest value

Two = Annotated[list[float], Field(min_length=2, max_length=2)]
Three = Annotated[list[float], Field(min_length=3, max_length=3)]
Four = Annotated[list[float], Field(min_length=4, max_length=4)]
Matrix = Annotated[list[Three], Field(min_length=3, max_length=3)]


class _Entry(BaseModel):
    """Keys and types. Values are checked by the classes that they go into."""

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


class ExtrinsicsEntry(_Entry):
    translation: Three
    rotation: Matrix | None = None
    quaternion_wxyz: Four | None = None
    roll_deg: float | None = None
    pitch_deg: float | None = None
    yaw_deg: float | None = None


class CameraEntry(_Entry):
    width: int
    height: int
    lens: LensEntry
    ego_from_camera: ExtrinsicsEntry | None = None
    ray_from_ground: Matrix | None = None
    mask: str | None = None
    mirror: Annotated[list[bool], Field(min_length=2, max_length=2)] = [False, False]
    padding: Four = [0.0, 0.0, 0.0, 0.0]


class FootprintEntry(_Entry):
    x: Two
    y: Two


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


def read_mask(path: Path, size: tuple[int, int] | None = None) -> Bools:
    """A painted mask, true where the world is visible. `size` is the camera's width and height."""
    import cv2

    data = np.frombuffer(files.read_bytes(path, MAX_MASK_BYTES), np.uint8)
    try:
        image = cv2.imdecode(data, cv2.IMREAD_UNCHANGED)
    except cv2.error:
        image = None
    if image is None:
        raise Error(f"the mask {path} is not a readable image")
    if image.ndim == 2:
        image = _with_transparency(image, data.tobytes())
    color, alpha = np.split(np.atleast_3d(image), [3], axis=2)
    brightness = color.max(axis=2)
    if not (opaque := (alpha >= alpha.max(initial=0) / 2).all(axis=2)).all():
        black = _DARK * alpha.max()
        if brightness.max() <= black:
            raise Error(f"the mask {path} is black on transparency: make what is visible white")
        if brightness[opaque].max() > black:  # or else it is black paint on an empty white layer
            brightness = brightness * opaque
    visible = _visible(brightness)
    if visible is None or (visible.all() and np.ptp(color, axis=(0, 1)).any()):
        raise Error(f"the mask {path} has no clearly hidden part: paint that part pure black")
    shown = _as_shown(visible, data.tobytes())
    return visible if shown.shape[::-1] != size == visible.shape[::-1] else shown


def _with_transparency(grey: NDArray[Any], data: bytes) -> NDArray[Any]:
    """OpenCV drops that of a grey TIFF, and a grey PNG's transparent level."""
    from PIL import Image

    with suppress(Exception):  # what only OpenCV reads has none
        picture = Image.open(io.BytesIO(data), formats=("PNG", "TIFF"))
        if picture.mode == "LA" or (picture.mode in ("1", "L") and "transparency" in picture.info):
            return np.array(picture.convert("RGBA"))
    return grey


def _as_shown(visible: Bools, data: bytes) -> Bools:
    """Turned by EXIF, as the camera's images are. OpenCV has done that for a TIFF."""
    from PIL import ExifTags, Image, ImageOps

    picture, key = Image.fromarray(visible), ExifTags.Base.Orientation
    with suppress(Exception):  # damaged metadata counts as none
        tags = Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP")).getexif()
        picture.getexif()[key] = tags[key]
    return np.array(ImageOps.exif_transpose(picture), np.uint8) > 0


def _visible(brightness: NDArray[Any]) -> Bools | None:
    """None for a photograph whose paint cannot be told from its shadows."""
    white = float(brightness.max())
    dark, light = brightness <= _DARK * white, brightness >= 0.9 * white
    if light.mean() > max(0.75 * (~dark).mean(), 0.02):  # two flat tones, and the edges between
        return np.asarray(brightness > white / 2)
    values, counts = np.unique(brightness[dark], return_counts=True)
    return np.asarray(brightness > 0) if values.size and values[counts.argmax()] == 0 else None


class RigFile(NamedTuple):
    cameras: list[Camera]
    footprint: Footprint | None
    mask_files: list[Path]


def read(path: files.PathLike) -> RigFile:
    text, folder = files.read_text(path, MAX_FILE_BYTES), Path(path).parent
    with checks.about(str(path)):
        rig = validate(plain_yaml.parse(text))
        if not 1 <= len(rig.cameras) <= MAX_CAMERAS:  # before any mask is decoded
            raise Error(f"the rig has {len(rig.cameras)} cameras, expected 1 to {MAX_CAMERAS}")
        return RigFile(
            [_camera(name, entry, folder) for name, entry in rig.cameras.items()],
            Footprint(**dict(rig.footprint)) if rig.footprint else None,
            [folder / entry.mask for entry in rig.cameras.values() if entry.mask],
        )


def write(path: files.PathLike, cameras: Sequence[Camera], footprint: Footprint | None) -> None:
    path = Path(path)
    document: dict[str, object] = {"format": FORMAT}
    if footprint is not None:
        document["footprint"] = {"x": list(footprint.x), "y": list(footprint.y)}
    masks: dict[str, bytes] = {}
    document["cameras"] = {camera.name: _entry(camera, path.stem, masks) for camera in cameras}
    text = yaml.safe_dump(document, sort_keys=False, default_flow_style=None, allow_unicode=True)
    created = [path.parent / name for name in masks if not (path.parent / name).exists()]
    try:
        for name, png in masks.items():
            files.write_atomically(path.parent / name, png)
        files.write_atomically(path, text.encode())
    except Error:
        for mask_path in filter(Path.exists, created):
            mask_path.unlink()
        raise


def _camera(name: str, entry: CameraEntry, folder: Path) -> Camera:
    with checks.about(f"camera {name!r}"):
        values = dict(entry)
        values["lens"] = lens_from_entry(dict(entry.lens))
        if entry.ego_from_camera is not None:
            values["ego_from_camera"] = _pose(entry.ego_from_camera)
        if entry.mask is not None:
            values["mask"] = read_mask(folder / entry.mask, (entry.width, entry.height))
    return Camera(name, **values)


def _pose(entry: ExtrinsicsEntry) -> Floats:
    values = entry.model_dump(exclude_none=True)
    with checks.about("ego_from_camera"):
        if len(values) == 1:  # no rotation would be a camera that looks straight up
            raise Error("add quaternion_wxyz, rotation, or roll_deg, pitch_deg and yaw_deg")
        return pose(**values)


def _entry(camera: Camera, stem: str, masks: dict[str, bytes]) -> dict[str, object]:
    """A camera's part of the document. Its mask, if any, is added to `masks`."""
    lens = camera.lens.entry()
    entry: dict[str, object] = {"width": camera.width, "height": camera.height, "lens": lens}
    if camera.ego_from_camera is not None:
        entry["ego_from_camera"] = {
            "translation": camera.ego_from_camera[:3, 3].tolist(),
            "rotation": camera.ego_from_camera[:3, :3].tolist(),
        }
    if camera.ray_from_ground is not None:
        entry["ray_from_ground"] = camera.ray_from_ground.tolist()
    if camera.mask is not None:
        import cv2

        png = cv2.imencode(".png", camera.mask.astype(np.uint8) * 255)[1].tobytes()
        # Named by content, so that the rig file being replaced keeps its own masks until the end.
        entry["mask"] = name = f"{stem}-mask-{hashlib.sha256(png).hexdigest()[:12]}.png"
        masks[name] = png
    if any(camera.mirror):
        entry["mirror"] = list(camera.mirror)
    if any(camera.padding):
        entry["padding"] = list(camera.padding)
    return entry
