"""Making a rig from other programs' calibration files. docs/rigs.md describes them."""

import gzip
import io
import os
import re
import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastbev import files
from fastbev.calibration.check.extrinsics import geometry_findings
from fastbev.calibration.importers import (
    assembly,
    calibrators,
    datasets,
    documents,
    file_storage,
    lists,
    ros,
)
from fastbev.calibration.importers.assembly import Optics, Placer, find_optics
from fastbev.calibration.importers.drafts import (
    Answers,
    Base,
    Contents,
    Draft,
    Link,
    Options,
    flag,
    listed,
)
from fastbev.data.bags import is_bag
from fastbev.data.images import READ_SUFFIXES, image_size
from fastbev.data.stream import Progress
from fastbev.errors import Error
from fastbev.files import PathLike
from fastbev.geometry import Camera, Footprint, Pinhole, Rig, checks
from fastbev.geometry.checks import MAX_CAMERAS

if TYPE_CHECKING:
    from typing_extensions import Unpack

MAX_FILE_BYTES = 32 << 20  # OpenCV may store every corner, and a topic's dump repeats its message

_UNKNOWN = (
    "not a known calibration: expected ROS camera_info, Kalibr, OpenCV, CamOdoCal, KITTI, "
    "nuScenes, Autoware, CARLA, WoodScape, URDF, a bag, a rig file, or a list of cameras with "
    "keys or columns such as name, fx, fy, cx, cy, x, y, z, roll, pitch and yaw"
)
_SUFFIXES = (".yaml", ".yml", ".json")
_KNOWN_WORDS = re.compile(r"(?i)distortion_model:|camera_matrix:|\[image\]")

# OpenCV comes after ROS, which took its keys.
_READERS = (
    (calibrators.is_camodocal, calibrators.read_camodocal),
    (ros.is_camera_info, ros.read_camera_info),
    (calibrators.is_opencv, calibrators.read_opencv),
    (datasets.is_carla, datasets.read_carla),
    (datasets.is_woodscape, datasets.read_woodscape),
    (lists.is_list, lists.read_list),
    (calibrators.is_kalibr, calibrators.read_kalibr),
    (ros.is_autoware, ros.read_autoware),
)

Files = PathLike | Sequence[PathLike]

_NOTABLE_SHARE = 0.002


def read_file(path: Path, answers: Answers) -> Contents:
    if datasets.is_nuscenes(path):
        return datasets.read_nuscenes(path, answers)
    if is_bag(path):
        return ros.read_bag(path, answers)
    if path.is_dir():
        raise Error(f"{path} is a folder, but not a bag or nuScenes tables: give the files in it")
    data = files.read_bytes(path, MAX_FILE_BYTES)
    with checks.about(str(path)):
        text = _text(data)
        if ros.is_urdf(text, path):
            return ros.read_urdf(text, path, answers)
        if table := lists.table_in(text, path):
            return lists.read_list(table, path, answers)
        if datasets.is_kitti(text, path) and not file_storage.recognises(text):
            return datasets.read_kitti(text, path, answers)
        document = _document(text, path)
        for recognises, read_document in _READERS:
            if recognises(document):
                return read_document(document, path, answers)
        if not lists.is_rig_file(document):
            raise Error(_UNKNOWN)
    return lists.read_rig_file(path)


def _text(data: bytes) -> str:
    if data.startswith(b"\x1f\x8b"):  # as OpenCV writes a name that ends in .gz
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_FILE_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise Error(f"its compression is damaged: {error}") from None
        if len(data) > MAX_FILE_BYTES:
            raise Error(f"unpacked, it is larger than the limit of {MAX_FILE_BYTES} bytes")
    text = files.decoded(data, errors="replace")  # OpenCV writes the date in the local encoding
    if "\0" in text:
        raise Error(_UNKNOWN)
    return text


def _document(text: str, path: Path) -> documents.Item:
    """Only a file that is meant to be in a known syntax is blamed for breaking it."""
    try:
        return documents.parse(text, path)
    except Error:
        meant = path.suffix.lower() in _SUFFIXES or _KNOWN_WORDS.search(text)
        if meant or file_storage.recognises(text) or not text.strip():
            raise
        raise Error(_UNKNOWN) from None


class Imported(NamedTuple):
    rig: Rig
    notes: list[str]  # what was left out, fitted or derived, and what looks wrong
    inputs: list[Path]
    damage: str | None  # of a bag that was read as far as it goes


def import_rig(files: Files, **options: "Unpack[Options]") -> Rig:
    """The rig that calibration files describe. A file may be given as `NAME=FILE`.

    The options are those of `fastbev rig import`, as in `pose=(1.7, 0, 1.5, 0, 10, 0)` or
    `pose={"front": ...}`. The Error for an incomplete calibration names all that are needed.
    """
    imported = read_calibration(files, options)
    if imported.damage:
        warnings.warn(imported.damage, stacklevel=2)
    return imported.rig


def read_calibration(files: Files, options: Options, progress: Progress | None = None) -> Imported:
    answers = Answers(options, progress)
    arguments = [files] if isinstance(files, str | os.PathLike) else files
    named = list(dict.fromkeys(map(_name_and_path, arguments)))
    paths = [path for _, path in named]
    for option in ("lenses_from", "poses_from"):
        for wanted in answers.peek(option) or ():
            if os.path.realpath(wanted) not in map(os.path.realpath, paths):
                raise Error(f"{flag(option)} {wanted} is not among the files")
    images = {path: image_size(path) for path in paths if path.suffix.lower() in READ_SUFFIXES}
    answers.image_sizes = set(images.values())
    read = [(path, _read(name, path, answers)) for name, path in named if path not in images]
    drafts = [draft for _, contents in read for draft in contents.drafts]
    if not drafts:
        raise _no_cameras(read)
    cameras = assembly.select(assembly.group(drafts, answers), answers)
    if len(cameras) > MAX_CAMERAS:
        raise Error(f"there are {len(cameras)} cameras: choose up to {MAX_CAMERAS} with --camera")
    for draft in (draft for same in cameras.values() for draft in same if draft.problem):
        raise Error(draft.problem)
    answers.match_cameras(list(cameras))
    optics = find_optics(cameras, images, answers)
    # The advice for a camera with no lens is to drop it, so its pose must not be asked for too.
    placer = Placer({name: cameras[name] for name in optics or cameras}, _links(read), answers)
    footprint = answers.take("footprint") or _footprint(read, answers)
    answers.finish()
    rig = Rig((_camera(name, optics[name], cameras[name], placer) for name in cameras), footprint)
    for camera in rig:
        if share := _share_without_rays(camera):
            answers.note(
                f"{camera.name}: its distortion folds back or has a pole inside the image, so "
                f"{share:.1%} of the pixels are unseen: calibrate it with fewer coefficients"
            )
    for finding in geometry_findings(rig):
        gist = finding.problem.partition(". ")[0]  # `rig check` gives the rest
        answers.note(f"check {listed(finding.cameras or ['the rig'])}: {gist}")
    companions = [path for _, contents in read for path in contents.companions]
    damage = next((contents.damage for _, contents in read if contents.damage), None)
    return Imported(rig, answers.notes, paths + companions, damage)


def _share_without_rays(camera: Camera) -> float:
    """Of a pinhole's pixels. Other lenses are expected to end short of the corners."""
    lens = camera.lens
    if not isinstance(lens, Pinhole) or lens.fov_deg or not any(lens.distortion):
        return 0.0
    left, top, right, bottom = camera.window
    pixels = np.meshgrid(np.linspace(left, right, 64), np.linspace(top, bottom, 48))
    share = float((~lens.rays(np.stack(pixels, axis=-1))[1]).mean())
    return share if share >= _NOTABLE_SHARE else 0.0


def _name_and_path(argument: PathLike) -> tuple[str, Path]:
    name, equals, rest = os.fspath(argument).partition("=")
    if os.path.exists(argument):
        return "", Path(argument)
    if equals and os.path.exists(path := os.path.expanduser(rest)):  # a shell may leave this ~
        return name, Path(path)
    raise Error(f"{argument}: no such file or folder")


def _read(name: str, path: Path, answers: Answers) -> Contents:
    """The NAME of NAME=FILE names a file's only camera, and starts the names of several."""
    contents = read_file(path, answers)
    for draft in contents.drafts if name else ():
        draft.name = name if len(contents.drafts) == 1 else f"{name}_{draft.name}"
        draft.lone = False
    if any("\N{REPLACEMENT CHARACTER}" in draft.name for draft in contents.drafts):
        raise Error(f"{path}: a camera's name is not UTF-8 text: save the file as UTF-8")
    return contents


def _no_cameras(read: Sequence[tuple[Path, Contents]]) -> Error:
    if not read:
        return Error("there is no calibration among the files: an image gives only its size")
    links = [child.name for _, contents in read for child in contents.links]
    remedy = f"add the file that has the cameras on {listed(links[:8], 'or')}" if links else ""
    return Error(f"there is no camera in {listed(path for path, _ in read)}: {remedy}".strip(": "))


def _links(read: Sequence[tuple[Path, Contents]]) -> dict[Base, Link]:
    links: dict[Base, Link] = {}
    sources: dict[Base, Path] = {}
    for path, contents in read:
        for child, link in contents.links.items():
            first, source = links.setdefault(child, link), sources.setdefault(child, path)
            if first.parent != link.parent or not np.array_equal(first[1], link[1]):
                problem = f"{source} and {path} place {child.name} differently: give one of them"
                links[child] = first._replace(problem=first.problem or link.problem or problem)
    return links


def _footprint(read: Sequence[tuple[Path, Contents]], answers: Answers) -> Footprint | None:
    found: Mapping[Footprint, Path] = {c.footprint: path for path, c in read if c.footprint}
    if len(found) > 1:
        question = f"{listed(found.values())} give different footprints"
        answers.ask(question, "--footprint XMIN XMAX YMIN YMAX")
    return next(iter(found), None)


def _camera(name: str, optics: Optics, drafts: Sequence[Draft], placer: Placer) -> Camera:
    draft, lens, size = optics
    assert size is not None
    if name in placer.poses:
        camera = Camera(name, *size, lens, placer.poses[name] @ draft.turn)
    else:
        homography = draft.turn[:3, :3].T @ placer.homographies[name]
        camera = Camera(name, *size, lens, ray_from_ground=homography)
    if draft.whole:
        camera = replace(camera, mirror=draft.whole.mirror, padding=draft.whole.padding)
    masks = [d.whole.mask for d in (draft, *drafts) if d.whole and d.whole.mask is not None]
    return replace(camera, mask=masks[0]) if masks else camera
