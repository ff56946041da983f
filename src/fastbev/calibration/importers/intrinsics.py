"""Lenses from the camera matrices and coefficients that most formats share."""

from collections.abc import Sequence

import numpy as np

from fastbev.errors import Error
from fastbev.geometry import Pinhole, checks
from fastbev.geometry.checks import Floats

MAX_SKEW = 1e-6  # of the focal length


def focal_and_centre(matrix: Floats) -> tuple[float, float, float, float]:
    """fx, fy, cx and cy."""
    (fx, skew, cx), (zero, fy, cy), last = matrix.tolist()
    if not fx and not fy:
        raise Error("the camera matrix is zero: the camera has not been calibrated")
    if zero or last != [0, 0, 1]:
        hint = ": it seems transposed, as MATLAB's is" if last[0] and not cx else ""
        raise Error(f"the camera matrix is not of the form fx 0 cx, 0 fy cy, 0 0 1{hint}")
    if abs(skew) > MAX_SKEW * abs(fx):
        raise Error(
            f"the camera matrix has a skew of {skew:g}, which no lens here has: "
            "calibrate with the skew fixed, or set it to 0"
        )
    return fx, fy, cx, cy


def pinhole(matrix: Floats, distortion: Floats) -> Pinhole:
    kept, others = np.split(distortion, [len(Pinhole.coefficients)])
    if others.any():
        raise Error("the distortion has thin-prism or tilt terms: calibrate without them")
    return Pinhole(*focal_and_centre(matrix), tuple(kept))


def one_of(key: str, value: str, choices: Sequence[str]) -> str:
    """The choice that `value` is, in any letter case."""
    for choice in choices:
        if choice.lower() == value.lower():
            return choice
    found = checks.shown(value) if value else "missing"
    raise Error(f"{key} is {found}, expected one of {', '.join(choices)}")
