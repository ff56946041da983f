"""KITTI's calibration: the object, tracking and odometry files, and those of the raw recordings."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fastbev.calibration.importers import documents, intrinsics
from fastbev.calibration.importers.answers import Answers, listed
from fastbev.calibration.importers.documents import Node
from fastbev.calibration.importers.drafts import (
    Base,
    Contents,
    Draft,
    Kind,
    Link,
    Size,
    attempted,
    fixed,
    known,
)
from fastbev.errors import Error
from fastbev.geometry import checks, inverse, pose
from fastbev.geometry.checks import Floats

_VELODYNE = Base("the Velodyne", Kind.UPRIGHT, hint="KITTI's own is 1.73 m up")
_EXPORTED = Base("the points' frame", Kind.UPRIGHT, hint="in an export from Waymo it is 0")
_FIRST = Base("camera 0", Kind.CAMERA, hint="or instead add calib_velo_to_cam.txt and --height M")
_KEY = re.compile(r"(?mi)^[ \t]*(P[0-3]|P_rect_\d\d|K_\d\d|calib_time)\b:?[ \t]+[-+.\d]")
_RAW_KEY = re.compile(r"(?i)calib_time|corner_dist|([SKDRT]|[SRP]_rect)_\d\d")


def recognises(text: str, path: Path) -> bool:
    return path.suffix.lower() not in (".yaml", ".yml", ".xml", ".json") and bool(_KEY.search(text))


def read(text: str, path: Path, answers: Answers) -> Contents:
    documents.require_short(text)
    lines = (line.partition("#")[0].replace(":", " ", 1).split() for line in text.splitlines())
    document = Node(documents.unique([(words[0], words[1:]) for words in lines if words]))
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
    return Contents(links={_FIRST: Link(_VELODYNE, inverse(first_from_velodyne))})


def _object(document: Node, path: Path) -> Contents:
    def draft(number: str, node: Node) -> Draft:
        return _rectified(f"image_{number}", path, node, *_frame(document, path, number))

    drafts = [
        attempted(f"image_{key[1:]}", path, partial(draft, key[1:], node))
        for key, node in document.entries()
        if re.fullmatch(r"[Pp]\d", key) and node.numbers().any()  # exports pad with zeros
    ]
    return Contents(drafts)


def _frame(document: Node, path: Path, number: str) -> tuple[Base, Floats]:
    """The base, and base_from_rectified for the points that this camera's P takes."""
    keys = [key for key, _ in document.entries()]
    if any(re.fullmatch(r"(?i)Tr_velo_to_cam_\d", key) for key in keys):
        base, given = _EXPORTED, document.need(f"Tr_velo_to_cam_{number}")
    elif "Tr" in document:  # the odometry set's is already rectified
        return _VELODYNE, inverse(_transform(document.need("Tr")))
    elif "Tr_velo_to_cam" in document or "Tr_velo_cam" in document:
        base, given = _VELODYNE, document.need("Tr_velo_to_cam", "Tr_velo_cam")
    elif others := [key for key in keys if re.fullmatch(r"(?i)Tr_.*cam.*", key)]:
        raise Error(f"{listed(others)}: not KITTI's, whose key is Tr_velo_to_cam")
    else:
        return Base("camera 0", Kind.CAMERA, path), np.eye(4)
    rectifying = pose(rotation=document.need("R0_rect", "R_rect").matrix(3, 3))
    return base, inverse(rectifying @ _transform(given))


def _raw(document: Node, path: Path, answers: Answers) -> Contents:
    keys = [key for key, _ in document.entries()]
    if strays := [key for key in keys if not _RAW_KEY.fullmatch(key)]:
        answers.note(f"{path}: {listed(strays)} ignored, being no part of a raw calibration")
    numbers = sorted({key[-2:] for key in keys if re.fullmatch(r"(?i)(K|P_rect)_\d\d", key)})
    raw, rectified = (_size(document.need(f"{key}_{numbers[0]}")) for key in ("S", "S_rect"))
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
            return replace(found, size=_size(document.need(f"S_rect_{number}")))
        size, matrix, distortion, turn, shift = (document.need(f"{k}_{number}") for k in "SKDRT")
        lens = intrinsics.pinhole(matrix.matrix(3, 3), distortion.numbers(5))
        mount = fixed(_FIRST, inverse(pose(shift.numbers(3), turn.matrix(3, 3))))
        return Draft(name, path, known(lens), _size(size), mount)

    return Contents([attempted(f"image_{n}", path, partial(draft, n)) for n in numbers])


def _rectified(name: str, path: Path, node: Node, base: Base, base_from_first: Floats) -> Draft:
    """P is K [I t], where t takes the first rectified camera's points to this one."""
    projection = node.matrix(3, 4)
    with checks.about(node.place):
        lens = intrinsics.pinhole(projection[:, :3], np.zeros(0))
    shift = np.linalg.solve(projection[:, :3], projection[:, 3])
    return Draft(name, path, known(lens), mount=fixed(base, base_from_first @ pose(-shift)))


def _transform(node: Node) -> Floats:
    matrix = node.matrix(3, 4)
    with checks.about(node.place):
        return pose(matrix[:, 3], matrix[:, :3])


def _size(node: Node) -> Size:
    return documents.as_size(node.place, *node.numbers(2))
