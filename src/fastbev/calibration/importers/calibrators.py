"""The files of calibration programs: OpenCV's samples, CamOdoCal (and VINS), and Kalibr."""

import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from fastbev.calibration.importers import drafts
from fastbev.calibration.importers.documents import Item
from fastbev.calibration.importers.drafts import Answers, Base, Contents, Draft, Kind, Mount, Size
from fastbev.calibration.mounts import separation
from fastbev.errors import Error
from fastbev.geometry import DoubleSphere, Fisheye, Lens, Pinhole, Polynomial, Unified
from fastbev.geometry.checks import Floats
from fastbev.geometry.poses import inverse, pose, rigid

_MATRIX = ("camera_matrix", "cameraMatrix", "CameraMat", "K", "M", "mtx")
_DISTORTION = ("distortion_coefficients", "dist_coeffs", "distCoeffs", "DistCoeff", "D", "dist")
_MODEL = ("distortion_model", "DistModel", "camera_model", "model")
_FISHEYE = re.compile(r"(?i)fisheye|equi|kannala")
_PAIR = ("camera1", "camera2")  # neither is said to be the left one

MAX_FIT_PIXELS = 0.25  # between Scaramuzza's model and the polynomial lens fitted to it

_KEYS = ("image_width", "projection_parameters", "poly_parameters")
_CAMODOCAL_DISTORTIONS = {
    "PINHOLE": Pinhole.coefficients[:4],
    "PINHOLE_FULL": Pinhole.coefficients,
    "MEI": Pinhole.coefficients[:4],
}

# Kalibr derives one kind of pose from the other, so they differ only by rounding.
MAX_DEGREES, MAX_METRES = 0.1, 0.002

_NAME = re.compile(r"(?i)cam\d+")
_KALIBR_DISTORTIONS = {
    "pinhole": ("radtan", "equidistant", "equi", "none"),
    "omni": ("radtan", "none"),
    "ds": ("none",),
    "eucm": ("none",),
}


def is_opencv(document: Item) -> bool:
    keys = (*_MATRIX, *_numbered(_MATRIX, 1))
    return any(key in document for key in keys) or ("R" in document and "T" in document)


def read_opencv(document: Item, path: Path, answers: Answers) -> Contents:
    """FileStorage, with the keys of the samples: one camera, or a stereo pair."""
    size = _size(document)
    if any(key in document for key in _MATRIX):
        lens = partial(_opencv_lens, document, answers, _MATRIX, _DISTORTION)
        return _lone_camera(document, path, lens, size)
    first, second = pair = [Draft(name, path) for name in _PAIR]
    if document.get(*_numbered(_MATRIX, 1)):
        for number, draft in enumerate(pair, 1):
            keys = _numbered(_MATRIX, number), _numbered(_DISTORTION, number)
            draft.lens, draft.size = partial(_opencv_lens, document, answers, *keys), size
    if "R" in document or "T" in document:
        base = Base(_PAIR[0], Kind.CAMERA, path)
        first.mount = drafts.fixed(base, np.eye(4))
        second.mount = Mount(base, partial(_first_from_second, document, path, answers))
    return Contents(pair)


def _lone_camera(
    document: Item, path: Path, lens: Callable[[str], Lens], size: Size | None
) -> Contents:
    """With no pose, since programs differ on which frames its keys join, and which way round."""
    pattern = r"extrinsic_?(rotation|translation)|.*extrinsic_?mat.*|[rt](vec)?|project_matrix"
    name, keys = document.text("camera_name"), document.keys_like(pattern)
    why = f"{drafts.listed(keys)} cannot be used, with no frames stated" if keys else ""
    return Contents([Draft(name, path, lens, size, lone=True, why_no_pose=why)])


def _numbered(keys: tuple[str, ...], number: int) -> tuple[str, ...]:
    return tuple(f"{key}{gap}{number}" for key in keys for gap in ("", "_"))


def _size(document: Item) -> Size | None:
    for prefix in ("image_", "image", ""):
        if f"{prefix}width" in document:
            return document.size(f"{prefix}width", f"{prefix}height")
    given = document.get("image_size", "imageSize", "resolution", "cameraResolution", "DIM")
    return given.as_size() if given else None


def _opencv_lens(
    document: Item, answers: Answers, matrix_keys: tuple[str, ...], keys: tuple[str, ...], name: str
) -> Lens:
    matrix = document.need(*matrix_keys).matrix(3, 3)
    distortion = document.need(*keys).numbers(4, 5, 8, 12, 14)
    if "xi" in document:  # cv2.omnidir
        values = tuple(document.need(*keys).numbers(4))
        return Unified(*drafts.focal_and_centre(matrix), values, xi=document.number("xi"))
    if "fisheye_model" in document:
        model = "fisheye" if document.number("fisheye_model") else "pinhole"
    elif any(_FISHEYE.search(document.text(key)) for key in _MODEL):
        model = "fisheye"
    else:
        model = answers.lens_model(name) if len(distortion) == 4 else "pinhole"
    if model != "fisheye":
        return drafts.pinhole(matrix, distortion)
    if distortion[4:].any():
        raise Error(f"it is said to be a fisheye, but has {len(distortion)} coefficients, not 4")
    return Fisheye(*drafts.focal_and_centre(matrix), tuple(distortion[:4]))


def _first_from_second(document: Item, path: Path, answers: Answers) -> Floats:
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


def is_camodocal(document: Item) -> bool:
    return "model_type" in document and any(key in document for key in _KEYS)


def read_camodocal(document: Item, path: Path, answers: Answers) -> Contents:
    size = document.size("image_width", "image_height")
    return _lone_camera(document, path, partial(_camodocal_lens, document, size, answers), size)


def _camodocal_lens(document: Item, size: Size, answers: Answers, name: str) -> Lens:
    model = document.one_of("model_type", (*_CAMODOCAL_DISTORTIONS, "KANNALA_BRANDT", "SCARAMUZZA"))
    if model == "SCARAMUZZA":
        lens, miss = _scaramuzza(document, size)
        answers.note(f"{name}: a polynomial lens follows Scaramuzza's within {miss:.2g} pixels")
        return lens
    projection = document.need("projection_parameters")
    if model == "KANNALA_BRANDT":
        fx, fy, cx, cy, *rest = projection.pick("mu", "mv", "u0", "v0", "k2", "k3", "k4", "k5")
        return Fisheye(fx, fy, cx, cy, tuple(rest))
    given = document.need("distortion_parameters")
    used = _CAMODOCAL_DISTORTIONS[model]
    for key in Pinhole.coefficients[len(used) :]:
        if given.number(key, 0):
            raise Error(f"{given.place} has {key}, which is no part of the model {model}")
    distortion = tuple(given.pick(*used))
    if model == "MEI":
        fx, fy, cx, cy = projection.pick("gamma1", "gamma2", "u0", "v0")
        xi = document.need("mirror_parameters").number("xi")
        return Unified(fx, fy, cx, cy, distortion, xi=xi)
    fx, fy, cx, cy = projection.pick("fx", "fy", "cx", "cy")
    return Pinhole(fx, fy, cx, cy, distortion)


def _scaramuzza(document: Item, size: Size) -> tuple[Lens, float]:
    """The fitted lens, and its largest error in pixels.

    The fit is to the calibrated polynomial: the file's inverse one is itself a fit to that.
    """
    depth = document.need("poly_parameters").pick("p0", "p1", "p2", "p3", "p4")
    c, d, e, cx, cy = document.need("affine_parameters").pick("ac", "ad", "ae", "cx", "cy")
    if depth[0] >= 0:
        raise Error(f"poly_parameters.p0 is {depth[0]:g}, expected a negative value")
    across, down = max(cx, size[0] - cx), max(cy, size[1] - cy)
    # The corners of a round image are dark, and nothing held the polynomial in check there.
    for reach in (math.hypot(across, down), max(across, down), min(across, down)):
        radii = np.linspace(0, reach, 512)
        angles = np.arctan2(radii, -np.polyval(depth[::-1], radii))
        powers = angles[:, None] ** np.arange(1, len(Polynomial.coefficients) + 1)
        terms = np.linalg.lstsq(powers, radii, rcond=None)[0]
        miss = np.abs(powers @ terms - radii).max() + reach * max(abs(d), abs(e))
        if miss <= MAX_FIT_PIXELS:
            cone = 2 * math.degrees(angles[-1])
            return Polynomial(c * terms[0], terms[0], cx, cy, terms / terms[0], cone), float(miss)
    raise Error(
        f"no lens here follows this SCARAMUZZA model within {MAX_FIT_PIXELS} pixels (the nearest "
        f"is {miss:.2g} off): calibrate it as KANNALA_BRANDT or MEI"
    )


def is_kalibr(document: Item) -> bool:
    """Basalt and others have `intrinsics` too."""
    return any(
        ("intrinsics" in entry and "camera_model" in entry)
        or (_NAME.fullmatch(name) and ("intrinsics" in entry or "camera_model" in entry))
        for name, entry in document.entries()
    )


def read_kalibr(document: Item, path: Path, answers: Answers) -> Contents:
    """A camchain, with or without an IMU."""
    cameras = {
        name: entry
        for name, entry in document.entries()
        if "intrinsics" in entry or "camera_model" in entry or _NAME.fullmatch(name)
    }
    chain = _Chain(cameras, path, answers)
    mounts = chain.mounts()

    def draft(name: str) -> Draft:
        if name in chain.problems:
            raise chain.problems[name]
        size = cameras[name].need("resolution").as_size()
        return Draft(name, path, partial(_kalibr_lens, cameras[name]), size, mounts.get(name))

    return Contents([drafts.attempted(name, path, partial(draft, name)) for name in cameras])


def _kalibr_lens(entry: Item, _: str) -> Lens:
    model = entry.one_of("camera_model", _KALIBR_DISTORTIONS)
    distortion = entry.one_of("distortion_model", _KALIBR_DISTORTIONS[model])
    coefficients: tuple[float, ...] = ()
    if distortion != "none":
        coefficients = tuple(entry.need("distortion_coeffs").numbers(4))
    elif (given := entry.get("distortion_coeffs")) and given.numbers().any():
        raise Error(f"{given.place} is not zero, but distortion_model is none")
    values = entry.need("intrinsics")
    if model == "pinhole":
        fx, fy, cx, cy = values.numbers(4)
        return (Fisheye if distortion.startswith("equi") else Pinhole)(fx, fy, cx, cy, coefficients)
    if model == "omni":
        xi, fx, fy, cx, cy = values.numbers(5)
        return Unified(fx, fy, cx, cy, coefficients, xi=xi)
    first, second, fx, fy, cx, cy = values.numbers(6)
    if model == "ds":
        return DoubleSphere(fx, fy, cx, cy, xi=first, alpha=second)
    if second != 1:
        raise Error(
            f"{entry.place} is an eucm lens with beta {second:g}, and only beta 1 converts "
            "exactly: calibrate it as ds-none or omni-radtan"
        )
    return DoubleSphere(fx, fy, cx, cy, xi=0.0, alpha=first)


class _Chain:
    """Poses may be given from the IMU, from the camera before, or both ways."""

    def __init__(self, cameras: dict[str, Item], path: Path, answers: Answers) -> None:
        self._path, self._answers = path, answers
        self._direct: dict[str, Floats] = {}  # imu_from_camera
        self._chained: dict[str, tuple[str, Floats]] = {}  # the chain's first, first_from_camera
        self.problems: dict[str, Error] = {}  # raised only if the camera is kept
        # By number, since a file that was saved again may list cam10 before cam2.
        names = sorted(cameras, key=lambda name: (len(name), name.lower()))
        for before, name in zip([None, *names], names, strict=False):
            self._chained[name] = name, np.eye(4)
            try:
                self._add(name, cameras[name], before)
            except Error as error:
                self.problems[name] = error

    def _add(self, name: str, entry: Item, before: str | None) -> None:
        if given := entry.get("T_cam_imu"):
            self._direct[name] = inverse(_transform(given))
        elif given := entry.get("T_imu_cam"):  # OpenVINS's spelling
            self._direct[name] = _transform(given)
        if before and _follows(before, name) and (step := entry.get("T_cn_cnm1")):
            first, first_from_before = self._chained[before]
            self._chained[name] = first, first_from_before @ inverse(_transform(step))

    def mounts(self) -> dict[str, Mount]:
        imu = Base("the IMU", Kind.SENSOR, self._path)
        firsts = [first for first, _ in self._chained.values()]
        mounts = {}
        for name, (first, first_from_camera) in self._chained.items():
            if name in self._direct or first in self._direct:
                mounts[name] = Mount(imu, partial(self._imu_from, name))
            elif firsts.count(first) > 1:
                mounts[name] = Mount(Base(first, Kind.CAMERA, self._path), first_from_camera.copy)
        return mounts

    def _along_chain(self, name: str) -> Floats | None:
        first, first_from_camera = self._chained[name]
        return self._direct[first] @ first_from_camera if first in self._direct else None

    def _imu_from(self, name: str) -> Floats:
        both = {n: chained for n in self._direct if (chained := self._along_chain(n)) is not None}
        gaps = {n: separation(self._direct[n], chained) for n, chained in both.items()}
        wrong = {
            n: f"{degrees:.1f} degrees and {metres:.3f} m for {n}"
            for n, (degrees, metres) in gaps.items()
            if degrees > MAX_DEGREES or metres > MAX_METRES
        }
        trusted = self._answers.take("trust") if wrong else "T_cam_imu"
        if trusted is None and (name in wrong or name not in self._direct):
            self._answers.ask(
                f"{self._path} contradicts itself: T_cam_imu and T_cn_cnm1 disagree by "
                f"{', '.join(wrong.values())}. If you know which is right, name that key",
                "--trust KEY",
            )
        chained = self._along_chain(name)
        if chained is not None and (trusted == "T_cn_cnm1" or name not in self._direct):
            return chained
        return self._direct[name]


def _follows(before: str, name: str) -> bool:
    """False where a camera was deleted from the file, which breaks the chain."""
    first, second = (re.search(r"\d{1,9}$", each) for each in (before, name))
    return bool(first and second and int(second[0]) == int(first[0]) + 1)


def _transform(node: Item) -> Floats:
    return rigid(node.place, node.matrix(4, 4))
