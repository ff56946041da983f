"""CamOdoCal's camera files, which the VINS family uses too."""

import math
from functools import partial
from pathlib import Path

import numpy as np

from fastbev.calibration.importers.answers import Answers
from fastbev.calibration.importers.documents import Node
from fastbev.calibration.importers.drafts import Contents, Draft, Size
from fastbev.calibration.importers.intrinsics import one_of
from fastbev.calibration.importers.opencv import unread_pose
from fastbev.errors import Error
from fastbev.geometry import Fisheye, Lens, Pinhole, Polynomial, Unified

MAX_FIT_PIXELS = 0.25  # between Scaramuzza's model and the polynomial lens fitted to it

_KEYS = ("image_width", "projection_parameters", "poly_parameters")
_DISTORTIONS = {
    "PINHOLE": Pinhole.coefficients[:4],
    "PINHOLE_FULL": Pinhole.coefficients,
    "MEI": Pinhole.coefficients[:4],
}


def recognises(document: Node) -> bool:
    return "model_type" in document and any(key in document for key in _KEYS)


def read(document: Node, path: Path, answers: Answers) -> Contents:
    size = document.size("image_width", "image_height")
    lens = partial(_lens, document, size, answers)
    name, why = document.text("camera_name"), unread_pose(document)
    return Contents([Draft(name, path, lens, size, lone=True, why_no_pose=why)])


def _lens(document: Node, size: Size, answers: Answers, name: str) -> Lens:
    models = (*_DISTORTIONS, "KANNALA_BRANDT", "SCARAMUZZA")
    model = one_of("model_type", document.text("model_type"), models)
    if model == "SCARAMUZZA":
        lens, miss = _scaramuzza(document, size)
        answers.note(f"{name}: a polynomial lens follows Scaramuzza's within {miss:.2g} pixels")
        return lens
    projection = document.need("projection_parameters")
    if model == "KANNALA_BRANDT":
        fx, fy, cx, cy, *rest = projection.pick("mu", "mv", "u0", "v0", "k2", "k3", "k4", "k5")
        return Fisheye(fx, fy, cx, cy, tuple(rest))
    given = document.need("distortion_parameters")
    used = _DISTORTIONS[model]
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


def _scaramuzza(document: Node, size: Size) -> tuple[Lens, float]:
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
