"""OpenCV's FileStorage, with the keys of its samples: one camera, or a stereo pair."""

import re
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from fastbev.calibration.importers import intrinsics
from fastbev.calibration.importers.answers import Answers, listed
from fastbev.calibration.importers.documents import Node, as_size
from fastbev.calibration.importers.drafts import Base, Contents, Draft, Kind, Mount, Size, fixed
from fastbev.errors import Error
from fastbev.geometry import Fisheye, Lens, Unified, inverse, pose
from fastbev.geometry.checks import Floats

_MATRIX = ("camera_matrix", "cameraMatrix", "CameraMat", "K", "M", "mtx")
_DISTORTION = ("distortion_coefficients", "dist_coeffs", "distCoeffs", "DistCoeff", "D", "dist")
_MODEL = ("distortion_model", "DistModel", "camera_model", "model")
_FISHEYE = re.compile(r"(?i)fisheye|equi|kannala")
_PAIR = ("camera1", "camera2")  # neither is said to be the left one


def recognises(document: Node) -> bool:
    keys = (*_MATRIX, *_numbered(_MATRIX, 1))
    return any(key in document for key in keys) or ("R" in document and "T" in document)


def read(document: Node, path: Path, answers: Answers) -> Contents:
    size = _size(document)
    if any(key in document for key in _MATRIX):
        lens = partial(_lens, document, answers, _MATRIX, _DISTORTION)
        name, why = document.text("camera_name"), unread_pose(document)
        return Contents([Draft(name, path, lens, size, lone=True, why_no_pose=why)])
    drafts = [Draft(name, path) for name in _PAIR]
    if document.get(*_numbered(_MATRIX, 1)):
        for number, draft in enumerate(drafts, 1):
            keys = _numbered(_MATRIX, number), _numbered(_DISTORTION, number)
            draft.lens, draft.size = partial(_lens, document, answers, *keys), size
    if "R" in document or "T" in document:
        base = Base(_PAIR[0], Kind.CAMERA, path)
        drafts[0].mount = fixed(base, np.eye(4))
        drafts[1].mount = Mount(base, partial(_first_from_second, document, path, answers))
    return Contents(drafts)


def unread_pose(document: Node) -> str:
    """Programs differ on which frames such keys join, and which way round."""
    pattern = r"(?i)extrinsic_?(rotation|translation)|.*extrinsic_?mat.*|[rt](vec)?|project_matrix"
    keys = [key for key, _ in document.entries() if re.fullmatch(pattern, key)]
    return f"{listed(keys)} cannot be used, with no frames stated" if keys else ""


def _numbered(keys: tuple[str, ...], number: int) -> tuple[str, ...]:
    return tuple(f"{key}{gap}{number}" for key in keys for gap in ("", "_"))


def _size(document: Node) -> Size | None:
    for prefix in ("image_", "image", ""):
        if f"{prefix}width" in document:
            return document.size(f"{prefix}width", f"{prefix}height")
    given = document.get("image_size", "imageSize", "resolution", "cameraResolution", "DIM")
    return as_size(given.place, *given.numbers(2)) if given else None


def _lens(
    document: Node, answers: Answers, matrix_keys: tuple[str, ...], keys: tuple[str, ...], name: str
) -> Lens:
    matrix = document.need(*matrix_keys).matrix(3, 3)
    distortion = document.need(*keys).numbers(4, 5, 8, 12, 14)
    if "xi" in document:  # cv2.omnidir
        values = tuple(document.need(*keys).numbers(4))
        return Unified(*intrinsics.focal_and_centre(matrix), values, xi=document.number("xi"))
    if "fisheye_model" in document:
        model = "fisheye" if document.number("fisheye_model") else "pinhole"
    elif any(_FISHEYE.search(document.text(key)) for key in _MODEL):
        model = "fisheye"
    else:
        model = answers.take("lens", name) if len(distortion) == 4 else "pinhole"
    if model is None:
        answers.ask(
            "four coefficients and no model are stated, so give the model: fisheye if "
            "cv2.fisheye calibrated it, and otherwise pinhole",
            "--lens MODEL",
            camera=name,
        )
    if model != "fisheye":
        return intrinsics.pinhole(matrix, distortion)
    if distortion[4:].any():
        raise Error(f"it is said to be a fisheye, but has {len(distortion)} coefficients, not 4")
    return Fisheye(*intrinsics.focal_and_centre(matrix), tuple(distortion[:4]))


def _first_from_second(document: Node, path: Path, answers: Answers) -> Floats:
    turn, shift = document.need("R").numbers(9, 3), document.need("T").numbers(3)
    unit = answers.take("unit")
    if unit is None:
        answers.ask(
            f"T in {path} is {np.linalg.norm(shift):.4g} long, in the unit of the calibration "
            "pattern, so give that unit: m, cm, mm or the side of a square in metres",
            "--unit UNIT",
        )
    rotation = turn.reshape(3, 3) if len(turn) == 9 else cv2.Rodrigues(turn)[0]
    return inverse(pose(shift * (unit or 1.0), rotation))
