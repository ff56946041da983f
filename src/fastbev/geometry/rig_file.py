"""Reading and writing rig files and their masks. docs/rig-file.md describes the format."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from fastbev import files
from fastbev.errors import Error
from fastbev.geometry import checks, mask_file, plain_yaml, rig_schema
from fastbev.geometry.camera import Camera
from fastbev.geometry.checks import Floats
from fastbev.geometry.footprint import Footprint
from fastbev.geometry.lenses import lens_from_entry
from fastbev.geometry.limits import MAX_CAMERAS
from fastbev.geometry.poses import pose

MAX_FILE_BYTES = 256 << 10


class Contents(NamedTuple):
    cameras: list[Camera]
    footprint: Footprint | None
    mask_files: list[Path]


def read(path: files.PathLike) -> Contents:
    text, folder = files.read_text(path, MAX_FILE_BYTES), Path(path).parent
    with checks.about(str(path)):
        rig = rig_schema.validate(plain_yaml.parse(text))
        if not 1 <= len(rig.cameras) <= MAX_CAMERAS:  # before any mask is decoded
            raise Error(f"the rig has {len(rig.cameras)} cameras, expected 1 to {MAX_CAMERAS}")
        return Contents(
            [_camera(name, entry, folder) for name, entry in rig.cameras.items()],
            Footprint(**dict(rig.footprint)) if rig.footprint else None,
            [folder / entry.mask for entry in rig.cameras.values() if entry.mask],
        )


def write(path: files.PathLike, cameras: Sequence[Camera], footprint: Footprint | None) -> None:
    path = Path(path)
    document: dict[str, object] = {"format": rig_schema.FORMAT}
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


def _camera(name: str, entry: rig_schema.CameraEntry, folder: Path) -> Camera:
    with checks.about(f"camera {name!r}"):
        values = dict(entry)
        values["lens"] = lens_from_entry(dict(entry.lens))
        if entry.ego_from_camera is not None:
            values["ego_from_camera"] = _pose(entry.ego_from_camera)
        if entry.mask is not None:
            values["mask"] = mask_file.read(folder / entry.mask, (entry.width, entry.height))
    return Camera(name, **values)


def _pose(entry: rig_schema.PoseEntry) -> Floats:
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
        png = mask_file.encode(camera.mask)
        # Named by content, so that the rig file being replaced keeps its own masks until the end.
        entry["mask"] = name = f"{stem}-mask-{hashlib.sha256(png).hexdigest()[:12]}.png"
        masks[name] = png
    if any(camera.mirror):
        entry["mirror"] = list(camera.mirror)
    if any(camera.padding):
        entry["padding"] = list(camera.padding)
    return entry
