"""Angles typed in radians where degrees belong, which leave a camera facing almost forward."""

import math
from collections.abc import Mapping

import numpy as np

from fastbev.calibration.mounts import aim
from fastbev.calibration.slips import SENSIBLE, aimed, name_agreement, named_direction, oddness
from fastbev.geometry.checks import Floats

# In degrees.
LEAST_ANGLE, LEAST_TURN, BACKWARD = 0.02, 40, 150
WIDEST_STEREO = 0.8  # metres


def in_radians(poses: Mapping[str, Floats]) -> dict[str, Floats]:
    """The poses that were meant, where names, positions or round angles speak for them."""
    meant = {}
    for name, given in poses.items():
        angles = np.array(aim(given))
        turned = aimed(given, *np.degrees(angles))
        is_small = LEAST_ANGLE < np.abs(angles).max() < 2 * math.pi + 0.01
        if is_small and oddness(name, turned, None) < SENSIBLE:
            meant[name] = turned
    yaws = {name: yaw for name, turned in meant.items() if abs(yaw := aim(turned)[2]) >= LEAST_TURN}
    # A calibrated forward camera has small angles too, so the other reading must make more sense.
    outward = {
        name
        for name in yaws
        if _outwardness(meant[name], poses) > max(_outwardness(poses[name], poses), 0.5)
    }
    rounded = {name for name in outward if _is_round(meant[name])}
    fits = {name: name_agreement(name, poses[name]) or 0 for name in yaws}
    named = {n for n in yaws if (name_agreement(n, meant[n]) or 0) > max(fits[n], 0.2)}
    if len(named) == 1:  # a front left camera may well look ahead
        named = {name for name in named if fits[name] < 0.5 or name in rounded}
    # The cameras of a stereo pair are also called left and right, and are never quite parallel.
    telling = {
        name
        for name in named | {name for name in rounded if not named_direction(name).any()}
        if named_direction(name)[0] < 0 or len(rounded) > 1 or not _has_twin(name, poses)
    }
    telling |= {name for name in outward if _fills_a_gap(name, meant[name], poses)}
    ring = len(outward) >= 3 and any(abs(yaws[name]) > BACKWARD for name in outward)
    return meant if ring or len(telling) > 1 else {name: meant[name] for name in telling}


def maybe_in_radians(name: str, poses: Mapping[str, Floats]) -> Floats | None:
    """The pose that may be meant, where only the look of the numbers speaks for it.

    A roll of exactly 0 was typed, and people type 15 degrees or 0.26 radians, not 0.26 degrees.
    """
    angles = np.array(aim(poses[name]))
    if abs(angles[0]) > 1e-9 or _has_twin(name, poses):
        return None
    if any(np.abs(aim(other)).max() > 2 * math.pi + 0.01 for other in poses.values()):
        return None  # the rig's other angles are degrees
    as_meant = np.degrees(angles)
    is_round = _off(as_meant, 5) < 0.3 or (abs(angles[2]) < 1e-9 and 0 < angles[1] < 1)
    if np.abs(as_meant).max() < 2.5 or _off(angles, 0.5) < 1e-6 or not is_round:
        return None
    turned = aimed(poses[name], *as_meant)
    return turned if oddness(name, turned, None) < SENSIBLE else None


def _off(angles: Floats, step: float) -> float:
    """How far the worst is from a multiple of `step`."""
    return float(np.abs(angles - step * np.round(angles / step)).max())


def _is_round(turned: Floats) -> bool:
    angles = np.array(aim(turned))
    return _off(angles[2:], 5) < 0.2 and _off(angles[:2], 1) < 0.3


def _outwardness(placed: Floats, poses: Mapping[str, Floats]) -> float:
    """The cosine between a camera's heading and the way to it from the middle of the rig."""
    away = placed[:2, 3] - np.mean([given[:2, 3] for given in poses.values()], axis=0)
    heading = placed[:2, 2]
    return float(away @ heading / (np.hypot(*away) * np.hypot(*heading) + 1e-12))


def _fills_a_gap(name: str, turned: Floats, poses: Mapping[str, Floats]) -> bool:
    """Whether the other cameras look all round, except this way."""
    others = np.array([aim(given)[2] for other, given in poses.items() if other != name])
    apart = np.abs((others - aim(turned)[2] + 180) % 360 - 180)
    has_front = (np.abs(others) < LEAST_TURN).any()
    return bool(
        has_front and (np.abs(others) >= LEAST_TURN).sum() >= 2 and apart.min() >= LEAST_TURN
    )


def _has_twin(name: str, poses: Mapping[str, Floats]) -> bool:
    """Whether another camera is just beside this one, and looks the same way."""
    own = poses[name]
    return any(
        (np.abs(given[:3, 3] - own[:3, 3]) < (0.05, WIDEST_STEREO, 0.05)).all()
        and given[:3, 2] @ own[:3, 2] > 0.99
        for other, given in poses.items()
        if other != name
    )
