"""ROS camera_info: a calibrator's file, or a message as `rostopic` or `ros2 topic` echoes it."""

import re
from pathlib import Path

from fastbev.calibration.importers import intrinsics
from fastbev.calibration.importers.answers import Answers
from fastbev.calibration.importers.documents import Node, as_size
from fastbev.calibration.importers.drafts import Contents, Draft
from fastbev.data.bags.camera_info import CameraInfo
from fastbev.geometry import inverse

# Some drivers pad a fisheye's four with a zero.
_COUNTS = {"plumb_bob": (0, 4, 5, 8), "rational_polynomial": (8, 12, 14), "equidistant": (4, 5)}
_MATRIX = ("camera_matrix", "K")


def recognises(document: Node) -> bool:
    return "distortion_model" in document and any(key in document for key in _MATRIX)


def read(document: Node, path: Path, answers: Answers) -> Contents:
    header = document.get("header")
    name = camera_of_frame(header.text("frame_id")) if header else document.text("camera_name")
    draft = Draft(name, path, lone=True)
    if not document.need(*_MATRIX).numbers(9).any():
        draft.why_no_lens = f"{path} is all zeros, so the camera was not calibrated"
        return Contents([draft])
    info, rectified = _info(document), answers.take("images") == "rectified"
    draft.lens, draft.size = lambda _: info.lens(rectified), info.image_size
    if rectified:
        draft.turn = inverse(info.rectified_from_camera)
    return Contents([draft])


def camera_of_frame(frame: str) -> str:
    """`camera0` for `camera0/camera_optical_link`, and `front` for `front_optical_frame`."""
    return re.sub(r"(?i)(/camera)?(_optical)?(_link|_frame)?(_optical)?$", "", frame).strip("/")


def _info(document: Node) -> CameraInfo:
    def optional(count: int, *keys: str) -> tuple[float, ...]:
        given = document.get(*keys)
        return tuple(given.numbers(count)) if given else (0.0,) * count

    prefix = "image_" if "image_width" in document else ""
    size = document.size(f"{prefix}width", f"{prefix}height")
    matrix = document.need(*_MATRIX).matrix(3, 3)
    intrinsics.focal_and_centre(matrix)
    model = document.text("distortion_model")
    distortion = document.need("distortion_coefficients", "D")
    roi = document.get("roi") or Node({})
    left, top, *part = (
        round(roi.number(k, 0)) for k in ("x_offset", "y_offset", "width", "height")
    )
    return CameraInfo(
        frame="",
        size=size,
        model=model,
        d=tuple(distortion.numbers(*_COUNTS.get(model.lower(), ()))),
        k=tuple(matrix.ravel()),
        r=optional(9, "rectification_matrix", "R"),
        p=optional(12, "projection_matrix", "P"),
        binning=as_size("binning", *(document.number(f"binning_{a}", 0) or 1 for a in "xy")),
        roi=(left, top, *as_size("roi", part[0] or size[0], part[1] or size[1])),
    )
