"""Rigid transforms as 4x4 float64 matrices. `a_from_b` takes points in b to a."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.geometry.checks import Floats

TOLERANCE = 1e-3  # a rotation or quaternion this near to proper is normalised

# Anything nearer than this is left alone, so that saving and loading changes no bit.
ROUNDING = 1e-14

# The body frame has x along the optical axis and z up.
_BODY_FROM_CAMERA = np.array([[0.0, 0.0, 1.0], [-1.0, 0.0, 0.0], [0.0, -1.0, 0.0]])


def pose(
    translation: ArrayLike = (0.0, 0.0, 0.0),
    rotation: ArrayLike | None = None,
    *,
    quaternion_wxyz: ArrayLike | None = None,
    roll_deg: float | None = None,
    pitch_deg: float | None = None,
    yaw_deg: float | None = None,
) -> Floats:
    """A transform from a translation in metres and at most one form of rotation.

    A 3x3 `rotation` or a quaternion is used as it is, and with no rotation the result is a plain
    shift. Angles aim a camera, so the result is an `ego_from_camera`: `yaw_deg=0` looks forward
    and level, positive yaw looks left and positive pitch looks down.
    """
    angles = {"roll_deg": roll_deg, "pitch_deg": pitch_deg, "yaw_deg": yaw_deg}
    aimed = any(angle is not None for angle in angles.values())
    if aimed + (rotation is not None) + (quaternion_wxyz is not None) > 1:
        raise Error("give only one of rotation, quaternion_wxyz and roll_deg, pitch_deg, yaw_deg")
    result = np.eye(4)
    result[:3, 3] = checks.finite("translation", translation, (3,))
    if rotation is not None:
        result[:3, :3] = _proper(checks.finite("rotation", rotation, (3, 3)))
    elif quaternion_wxyz is not None:
        result[:3, :3] = _from_quaternion(checks.finite("quaternion_wxyz", quaternion_wxyz, (4,)))
    elif aimed:
        roll, pitch, yaw = (0.0 if a is None else checks.number(n, a) for n, a in angles.items())
        result[:3, :3] = _turn(2, yaw) @ _turn(1, pitch) @ _turn(0, roll) @ _BODY_FROM_CAMERA
    return result


def inverse(a_from_b: ArrayLike) -> Floats:
    """`b_from_a`."""
    transform = rigid("the transform", a_from_b)
    result = np.eye(4)
    result[:3, :3] = transform[:3, :3].T
    result[:3, 3] = -transform[:3, :3].T @ transform[:3, 3]
    return result


def rigid(name: str, transform: ArrayLike) -> Floats:
    """A checked copy of a 4x4 transform, with its rotation normalised."""
    matrix = checks.finite(name, transform, (4, 4))
    with checks.about(name):
        if np.abs(matrix[3] - (0, 0, 0, 1)).max() > 1e-6:
            raise Error(f"the last row is {checks.shown(matrix[3])}, expected [0, 0, 0, 1]")
        return pose(matrix[:3, 3], matrix[:3, :3])


def normalised(quaternion: ArrayLike) -> Floats:
    """For a format whose own tools take a quaternion of any length."""
    values = checks.finite("the quaternion", quaternion, (4,))
    if (length := np.linalg.norm(values)) < TOLERANCE:
        raise Error(f"the quaternion has length {length:g}, so it is no rotation")
    return values if abs(length - 1) <= TOLERANCE else values / length


def _proper(rotation: Floats) -> Floats:
    left, scales, right = np.linalg.svd(rotation)
    worst = scales[np.abs(scales - 1).argmax()]
    if abs(worst - 1) > TOLERANCE:
        raise Error(f"the rotation scales an axis by {worst:.6g}, expected 1 within {TOLERANCE:g}")
    if np.linalg.det(rotation) < 0:
        raise Error("the rotation is a reflection: its determinant is -1, expected 1")
    return rotation if abs(worst - 1) <= ROUNDING else np.asarray(left @ right)


def _from_quaternion(quaternion: Floats) -> Floats:
    length = np.linalg.norm(quaternion)
    if abs(length - 1) > TOLERANCE:
        raise Error(f"quaternion_wxyz has length {length:.6g}, expected 1 within {TOLERANCE:g}")
    w, x, y, z = quaternion / length
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.asarray(np.eye(3) + 2 * w * cross + 2 * cross @ cross)


def _turn(axis: int, degrees: float) -> Floats:
    sin, cos = math.sin(math.radians(degrees)), math.cos(math.radians(degrees))
    i, j = (axis + 1) % 3, (axis + 2) % 3
    result = np.eye(3)
    result[i, i], result[i, j], result[j, i], result[j, j] = cos, -sin, sin, cos
    return result
