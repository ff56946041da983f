"""Slips of convention in a pose, found by undoing each and seeing whether sense comes of it."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import cv2
import numpy as np

from fastbev.calibration.mounts import aim
from fastbev.geometry import Footprint, inverse, pose
from fastbev.geometry.checks import Floats

# Oddness is in points. One unusual thing, such as a camera on its side, stays below CLEAR_GAIN.
CLEAR_GAIN = 3.6
SENSIBLE, ORDINARY = 2.0, 1.0
TILTED = 0.35  # the sine of 20 degrees
LOWEST = 0.01  # metres above the ground

_OPTICAL = pose(yaw_deg=0)  # body_from_camera
_WORDS = {"front": (1, 0), "forward": (1, 0), "back": (-1, 0), "rear": (-1, 0)}
_WORDS |= {"left": (0, 1), "right": (0, -1)}


@dataclass(frozen=True)
class Slip:
    kind: str
    undo: Callable[[Floats], Floats]
    rarity: float  # points against it, where several would do
    cause: str
    remedy: str


def _reordered(given: Floats) -> Floats:
    """The quaternion's four numbers read as x, y, z, w."""
    turn = cv2.Rodrigues(np.ascontiguousarray(given[:3, :3]))[0].ravel()
    half = float(np.linalg.norm(turn)) / 2
    quaternion = (math.cos(half), *(turn * np.sinc(half / math.pi) / 2))
    return pose(given[:3, 3], quaternion_wxyz=np.roll(quaternion, 1))


def aimed(given: Floats, roll: float, pitch: float, yaw: float) -> Floats:
    return pose(given[:3, 3], roll_deg=roll, pitch_deg=pitch, yaw_deg=yaw)


def _pitch_negated(given: Floats) -> Floats:
    roll, pitch, yaw = aim(given)
    return aimed(given, roll, -pitch, yaw)


SLIPS = (
    Slip(
        "inverted_pose",
        inverse,
        0.0,
        "its pose is inverted",
        "Invert the pose. ego_from_camera takes points from the camera to the vehicle, so its "
        "translation is the camera's position; OpenCV's rvec and tvec go the other way.",
    ),
    Slip(
        "body_frame",
        lambda given: given @ _OPTICAL,
        0.0,
        "its pose is of a body frame (x forward, z up), not of the optical frame",
        "Give the pose of the optical frame (x right, y down, z forward; camera_optical_link in "
        "ROS), or give the body frame's angles as roll_deg, pitch_deg and yaw_deg.",
    ),
    Slip(
        "pitch_sign",
        _pitch_negated,
        0.3,
        "its pitch has the wrong sign",
        "Negate pitch_deg: a positive pitch looks down.",
    ),
    Slip(
        "inverted_rotation",
        lambda given: pose(given[:3, 3], given[:3, :3].T),
        0.6,
        "its rotation is inverted",
        "Transpose the rotation: its columns are the camera's axes in the vehicle's frame.",
    ),
    Slip(
        "quaternion_order",
        _reordered,
        0.7,
        "its quaternion is in the order x, y, z, w",
        "Move the last number of quaternion_wxyz to the front. ROS and SciPy put w last.",
    ),
    Slip(
        "inverted_body_frame",
        lambda given: inverse(given) @ _OPTICAL,
        0.8,
        "its pose is inverted, and is of a body frame (x forward, z up)",
        "Invert the pose, and give its angles as roll_deg, pitch_deg and yaw_deg.",
    ),
)


def find_slips(poses: Mapping[str, Floats], footprint: Footprint | None) -> dict[str, Slip]:
    """The slip that explains each odd pose. One that explains several cameras is preferred."""
    given = {name: oddness(name, placed, footprint) for name, placed in poses.items()}
    gains: dict[str, dict[Slip, float]] = {name: {} for name in poses}
    for name, placed in poses.items():
        for slip in SLIPS:
            if (left := oddness(name, slip.undo(placed), footprint)) < SENSIBLE:
                gains[name][slip] = given[name] - left
    clear = Counter(s for each in gains.values() for s, gain in each.items() if gain >= CLEAR_GAIN)
    # People convert all their cameras alike, and some poses hardly show a slip that others do.
    common = {}
    for slip in clear:
        shared = [each.get(slip, -math.inf) for each in gains.values()]
        if sum(shared) > 2 * CLEAR_GAIN and min(shared) > -0.5:
            common[slip] = sum(shared)
    found = {}
    for name, each in gains.items():
        merits = {
            slip: common.get(slip, gain) - slip.rarity + clear[slip] / len(poses)
            for slip, gain in each.items()
            if gain >= CLEAR_GAIN or slip in common
        }
        best = max(merits, key=merits.__getitem__, default=None)
        if best is not None and not np.allclose(best.undo(poses[name]), poses[name], 0, 1e-3):
            found[name] = best
    return found


def other_slips(name: str, given: Floats, footprint: Footprint | None, kind: str) -> list[Slip]:
    """Those that explain an odd pose about as well as `kind` does, by a different pose."""
    seen = [given, *(slip.undo(given) for slip in SLIPS if slip.kind == kind)]
    found = []
    for slip in SLIPS:
        meant = slip.undo(given)
        is_new = not any(np.allclose(meant, other, 0, 0.02) for other in seen)
        if is_new and oddness(name, meant, footprint) < ORDINARY:
            seen.append(meant)
            found.append(slip)
    return found


def oddness(name: str, ego_from_camera: Floats, footprint: Footprint | None) -> float:
    """How unlike a camera on a vehicle this is: 0 for an upright one that looks outwards."""
    right, down, ahead, (x, y, z) = ego_from_camera[:3].T
    points = 6.0 * (z < LOWEST) + 1.9 * (LOWEST <= z < 0.15 * abs(y))
    points += np.clip((-aim(ego_from_camera)[1] - 5) / 6, 0, 5)
    points += 3 * min(max(abs(right[2]), down[2]) / TILTED, 1)
    points += 1.9 * (y * ahead[1] < -0.25 * abs(z))  # it looks across the vehicle
    agreement = name_agreement(name, ego_from_camera)
    if agreement is not None:
        points += 1.2 * (agreement < 0.35) + 1.8 * (agreement < -0.5)
    if footprint is not None:
        (back, front), (low, high) = footprint.x, footprint.y
        points += 1.0 * (max(back - x, x - front, low - y, y - high) > 0.15 * (high - low))
    return float(points)


def named_direction(name: str) -> Floats:
    """The x and y that a name such as CAM_FRONT_LEFT or rearCamera suggests, each -1, 0 or 1."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    steps = [_WORDS.get(word.lower(), (0, 0)) for word in words]
    return np.asarray(np.sign(np.sum([(0.0, 0.0), *steps], axis=0)))


def name_agreement(name: str, ego_from_camera: Floats) -> float | None:
    """The cosine between the heading and the name's direction, where there are both."""
    named, heading = named_direction(name), ego_from_camera[:2, 2]
    if not named.any() or np.hypot(*heading) < TILTED:
        return None
    return float(named @ heading / (np.hypot(*named) * np.hypot(*heading)))
