"""The calibrations of data sets and simulators: KITTI, nuScenes, WoodScape and CARLA.

CARLA's `spawn_point`, as in the ROS bridge and its own ROS 2 examples, is right-handed like our
frames. The leaderboard's flat entries are in CARLA's left-handed frame: y right, positive pitch up.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fastbev.calibration.importers import documents, drafts
from fastbev.calibration.importers.documents import Item, as_size
from fastbev.calibration.importers.drafts import (
    EGO,
    Answers,
    Base,
    Contents,
    Draft,
    attempted,
    fixed,
    known,
    listed,
    typed,
)
from fastbev.calibration.mounts import aimed, mount, separation
from fastbev.data.frame import Frame, ImageFiles
from fastbev.data.images import image_size
from fastbev.data.infos import Infos
from fastbev.data.layouts import open_cameras
from fastbev.data.nuscenes import Tables
from fastbev.errors import Error
from fastbev.geometry import Lens, Pinhole, Polynomial, checks, inverse, pose, poses
from fastbev.geometry.checks import Floats

_VELODYNE = Base("the Velodyne", drafts.Kind.UPRIGHT, hint="KITTI's own is 1.73 m up")
_EXPORTED = Base("the points' frame", drafts.Kind.UPRIGHT, hint="in an export from Waymo it is 0")
_FIRST = Base(
    "camera 0", drafts.Kind.CAMERA, hint="or instead add calib_velo_to_cam.txt and --height M"
)
_KEY = re.compile(r"(?mi)^[ \t]*(P[0-3]|P_rect_\d\d|K_\d\d|calib_time)\b:?[ \t]+[-+.\d]")
_RAW_KEY = re.compile(r"(?i)calib_time|corner_dist|([SKDRT]|[SRP]_rect)_\d\d")

_INFO_SUFFIXES = (".pkl", ".pickle")
_TABLES = ("calibrated_sensor.json", "sensor.json", "sample.json", "sample_data.json")
_NOTABLE_METRES = 0.01

_DEFAULT_WIDTH, _DEFAULT_HEIGHT, _DEFAULT_FOV = 800, 600, 90
_NO_DISTORTION = {"lens_k": -1.0, "lens_kcube": 0.0}
_PLACE = ("x", "y", "z", "roll", "pitch", "yaw")
_WORLD = "the world"


def is_kitti(text: str, path: Path) -> bool:
    return path.suffix.lower() not in (".yaml", ".yml", ".xml", ".json") and bool(_KEY.search(text))


def read_kitti(text: str, path: Path, answers: Answers) -> Contents:
    """The object, tracking and odometry files, and those of the raw recordings."""
    documents.require_short(text)
    lines = (line.partition("#")[0].replace(":", " ", 1).split() for line in text.splitlines())
    document = Item(documents.unique([(words[0], words[1:]) for words in lines if words]))
    if "K_00" in document or "P_rect_00" in document:
        return _raw(document, path, answers)
    if "R" not in document:
        return _object(document, path)
    if "imu_to_velo" in path.name.lower():
        answers.note(f"{path} was not needed: the origin is on the ground under the Velodyne")
        return Contents()
    if "delta_f" not in document and "velo_to_cam" not in path.name.lower():
        raise Error("R and T may be the Velodyne's or the IMU's: keep KITTI's name for the file")
    first_from_velodyne = pose(document.need("T").numbers(3), document.need("R").matrix(3, 3))
    return Contents(links={_FIRST: drafts.Link(_VELODYNE, inverse(first_from_velodyne))})


def _object(document: Item, path: Path) -> Contents:
    def draft(number: str, node: Item) -> Draft:
        return _rectified(f"image_{number}", path, node, *_frame(document, path, number))

    found = [
        attempted(f"image_{key[1:]}", path, partial(draft, key[1:], node))
        for key, node in document.entries()
        if re.fullmatch(r"[Pp]\d", key) and node.numbers().any()  # exports pad with zeros
    ]
    return Contents(found)


def _frame(document: Item, path: Path, number: str) -> tuple[Base, Floats]:
    """The base, and base_from_rectified for the points that this camera's P takes."""
    if document.keys_like(r"Tr_velo_to_cam_\d"):
        base, given = _EXPORTED, document.need(f"Tr_velo_to_cam_{number}")
    elif "Tr" in document:  # the odometry set's is already rectified
        return _VELODYNE, inverse(_transform(document.need("Tr")))
    elif "Tr_velo_to_cam" in document or "Tr_velo_cam" in document:
        base, given = _VELODYNE, document.need("Tr_velo_to_cam", "Tr_velo_cam")
    elif others := document.keys_like("Tr_.*cam.*"):
        raise Error(f"{listed(others)}: not KITTI's, whose key is Tr_velo_to_cam")
    else:
        return Base("camera 0", drafts.Kind.CAMERA, path), np.eye(4)
    rectifying = pose(rotation=document.need("R0_rect", "R_rect").matrix(3, 3))
    return base, inverse(rectifying @ _transform(given))


def _raw(document: Item, path: Path, answers: Answers) -> Contents:
    if strays := [key for key, _ in document.entries() if not _RAW_KEY.fullmatch(key)]:
        answers.note(f"{path}: {listed(strays)} ignored, being no part of a raw calibration")
    numbers = sorted({key[-2:] for key in document.keys_like(r"(K|P_rect)_\d\d")})
    raw, rectified = (document.need(f"{key}_{numbers[0]}").as_size() for key in ("S", "S_rect"))
    shown = [size == rectified for size in (raw, rectified) if size in answers.image_sizes]
    kind = answers.take("images")
    if kind is None and len(shown) != 1:
        answers.ask(
            f"{path} describes two kinds of image, so give the kind: raw for those of {raw[0]} x "
            f"{raw[1]} pixels, or rectified for those of {rectified[0]} x {rectified[1]}",
            "--images KIND",
        )

    def draft(number: str) -> Draft:
        name = f"image_{number}"
        if kind == "rectified" or (kind is None and shown == [True]):
            unrectifying = pose(rotation=document.need("R_rect_00").matrix(3, 3).T)
            found = _rectified(name, path, document.need(f"P_rect_{number}"), _FIRST, unrectifying)
            return replace(found, size=document.need(f"S_rect_{number}").as_size())
        size, matrix, distortion, turn, shift = (document.need(f"{k}_{number}") for k in "SKDRT")
        lens = drafts.pinhole(matrix.matrix(3, 3), distortion.numbers(5))
        mount = fixed(_FIRST, inverse(pose(shift.numbers(3), turn.matrix(3, 3))))
        return Draft(name, path, known(lens), size.as_size(), mount)

    return Contents([attempted(f"image_{n}", path, partial(draft, n)) for n in numbers])


def _rectified(name: str, path: Path, node: Item, base: Base, base_from_first: Floats) -> Draft:
    """P is K [I t], where t takes the first rectified camera's points to this one."""
    projection = node.matrix(3, 4)
    with checks.about(node.place):
        lens = drafts.pinhole(projection[:, :3], np.zeros(0))
    shift = np.linalg.solve(projection[:, :3], projection[:, 3])
    return Draft(name, path, known(lens), mount=fixed(base, base_from_first @ pose(-shift)))


def _transform(node: Item) -> Floats:
    matrix = node.matrix(3, 4)
    with checks.about(node.place):
        return pose(matrix[:, 3], matrix[:, :3])


def is_nuscenes(path: Path) -> bool:
    if path.is_dir():
        return any(any(path.glob(name)) for name in ("sample.json", "*/sample.json", "*.pkl"))
    return path.suffix.lower() in _INFO_SUFFIXES or path.name in _TABLES


def read_nuscenes(path: Path, answers: Answers) -> Contents:
    """Tables and mmdet3d's info files, which hold a calibration for every frame."""
    dataset = open_cameras(path.parent if path.name in _TABLES else path)
    is_info = isinstance(dataset, Infos)
    index = answers.take("frame")
    if index is None and is_info and len(dataset) == 1 and not answers.has("drive"):
        index = 0  # such a file comes with its images, and only these poses fit them
    if index is None:
        frame = _first_of_drive(dataset, path, answers)
        rig = frame.mounted_rig
        remedy = "left out: --frame N gives the poses for one frame's images"
    else:
        frame = dataset[checks.whole("--frame", index, 0, len(dataset) - 1)]
        rig, remedy = frame.rig, f"included: {typed('drive', frame.drive)} gives the fixed mounts"
    found, motion = [], 0.0
    for camera, mounted, moved in zip(rig, frame.mounted_rig, frame.rig, strict=True):
        motion = max(motion, separation(mount(mounted), mount(moved))[1])
        size = _size_of_image(frame, camera.name) if is_info else (camera.width, camera.height)
        found.append(Draft(camera.name, path, known(camera.lens), size, fixed(EGO, mount(camera))))
    if motion > _NOTABLE_METRES:
        answers.note(f"the vehicle moves up to {motion:.2f} m between exposures, which is {remedy}")
    return Contents(found)


def _first_of_drive(dataset: Infos | Tables, path: Path, answers: Answers) -> Frame:
    starts: dict[str, int] = {}
    for index, drive in enumerate(dataset.drives):
        starts.setdefault(drive, index)
    examples = listed(list(starts)[:4], "or")
    if (drive := answers.take("drive")) is not None:
        if drive not in starts:
            raise Error(f"{path} has no drive {drive!r}: it has, for example, {examples}")
        return dataset[starts[drive]]
    first = dataset[0]
    if any(dataset[index].mounted_rig != first.mounted_rig for index in starts.values()):
        answers.ask(
            f"the {len(starts)} drives of {path} differ in calibration, so choose one, "
            f"such as {examples}",
            "--drive NAME",
        )
    return first


def _size_of_image(frame: Frame, camera: str) -> tuple[int, int] | None:
    """An info file states none."""
    assert isinstance(frame.images, ImageFiles)
    path = frame.images.paths[camera]
    return image_size(path) if path.is_file() else None


def is_woodscape(document: Item) -> bool:
    return "cx_offset" in (document.get("intrinsic") or Item({}))


def read_woodscape(document: Item, path: Path, answers: Answers) -> Contents:
    """One camera a file, posed from the ground under the rear axle."""
    given = document.need("intrinsic")
    given.one_of("model", ["radial_poly"])
    width, height = given.size("width", "height")
    aspect, across, down = given.pick("aspect_ratio", "cx_offset", "cy_offset")
    keys = Polynomial.coefficients
    order = checks.whole("poly_order", round(given.number("poly_order")), 1, len(keys))
    terms = tuple(given.pick(*keys[:order]))
    lens = Polynomial(1.0, aspect, (width - 1) / 2 + across, (height - 1) / 2 + down, terms)
    draft = Draft(document.text("name"), path, known(lens), (width, height), lone=True)
    if placed := document.get("extrinsic"):
        x, y, z, w = placed.need("quaternion").numbers(4)
        position = placed.need("translation").numbers(3)
        draft.mount = fixed(EGO, pose(position, quaternion_wxyz=poses.normalised((w, x, y, z))))
    return Contents([draft])


def is_carla(document: Item) -> bool:
    return any(_type(entry).startswith(("sensor.", "vehicle.")) for entry in _children(document))


def read_carla(document: Item, path: Path, answers: Answers) -> Contents:
    """A sensor list, in metres and degrees."""
    owners: dict[str, list[Draft]] = {}
    for owner, entry in _cameras(document, _WORLD if "objects" in document else "the vehicle"):
        make = partial(_draft, entry, owner, path, answers)
        draft = attempted(entry.text("id") or entry.place, path, make)
        draft.optional = not _type(entry).startswith("sensor.camera.rgb")
        owners.setdefault(owner, []).append(draft)
    chosen = answers.take("vehicle")
    if chosen is None and len(owners) > 1:
        answers.ask(f"{path} has cameras on {listed(owners)}: choose one", "--vehicle ID")
    elif chosen is not None and chosen not in owners:
        raise Error(f"it has no cameras on {chosen!r}, only on {listed(owners or ['nothing'])}")
    return Contents(owners[chosen] if chosen else next(iter(owners.values()), []))


def _draft(entry: Item, owner: str, path: Path, answers: Answers) -> Draft:
    if not (name := entry.text("id")):
        raise Error(f"missing key '{entry.place}.id'")
    settings = entry.get("attributes") or entry
    width = settings.number("width", settings.number("image_size_x", _DEFAULT_WIDTH))
    height = settings.number("height", settings.number("image_size_y", _DEFAULT_HEIGHT))
    size = as_size(entry.place, width, height)
    base = Base("the map's origin", drafts.Kind.SENSOR, path) if owner == _WORLD else EGO
    mount = drafts.Mount(base, partial(_pose, entry, path, answers))
    return Draft(name, path, partial(_lens, entry, settings, size, answers), size, mount)


def _type(entry: Item) -> str:
    return entry.text("type").lower()


def _children(node: Item) -> list[Item]:
    return (node.get("objects", "sensors") or node).items()


def _cameras(node: Item, owner: str) -> Iterator[tuple[str, Item]]:
    for entry in _children(node):
        if _type(entry).startswith("sensor.camera."):
            yield owner, entry
        elif _type(entry).startswith("vehicle."):
            yield from _cameras(entry, entry.text("id") or entry.place)


def _lens(entry: Item, settings: Item, size: drafts.Size, answers: Answers, name: str) -> Lens:
    bent = [key for key, plain in _NO_DISTORTION.items() if settings.number(key, plain) != plain]
    if bent or "fisheye" in _type(entry) or "wide_angle" in _type(entry):
        cause = f"sets {bent[0]}" if bent else f"is a {_type(entry)}"
        raise Error(f"{name} {cause}, whose distortion no lens here reproduces")
    fov = settings.number("fov", _DEFAULT_FOV)
    if not 0 < fov < 180:
        raise Error(f"{settings.place}.fov is {fov:g}, expected degrees between 0 and 180")
    width, height = size
    if "fov" not in settings:
        answers.note(f"{name} has no fov, so it has CARLA's default of {fov:g} degrees")
    if "width" not in settings and "image_size_x" not in settings:
        answers.note(f"{name} has no image_size_x, so it has CARLA's default of {width} pixels")
    focal = width / 2 / math.tan(math.radians(fov) / 2)
    return Pinhole(focal, focal, (width - 1) / 2, (height - 1) / 2)


def _pose(entry: Item, path: Path, answers: Answers) -> Floats:
    if point := entry.get("spawn_point"):
        return aimed(*point.pick(*_PLACE[:3]), *(point.number(key, 0) for key in _PLACE[3:]))
    if "x" not in entry:
        raise Error(f"missing key '{entry.place}.spawn_point'")
    right = np.array([*entry.pick(*_PLACE[:3]), *(entry.number(key, 0) for key in _PLACE[3:])])
    left = right * (1, -1, 1, 1, -1, -1)
    handed = "left" if "width" in entry else answers.take("handed")
    if handed is None and not np.array_equal(left, right):
        answers.ask(
            f"{path} is neither a ROS bridge's list nor the leaderboard's, so give the hand: left "
            "if y points right as in CARLA, or right if y points left as in ROS",
            "--handed HAND",
        )
    return aimed(*(left if handed == "left" else right))
