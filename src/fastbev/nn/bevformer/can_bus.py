"""The 18 numbers that tell BEVFormer how the vehicle moves, in the layout it was trained on."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fastbev.errors import Error
from fastbev.geometry import checks, poses
from fastbev.geometry.checks import Floats

LENGTH = 18
MOVE = slice(0, 3)  # metres along the world's axes since the last frame
HEADING = 16  # radians in [0, 2 pi)
TURN = 17  # degrees since the last frame, not wrapped


@dataclass(frozen=True)
class CanData:
    """Readings in the ego frame, as in nuScenes's `pose` message. Zeros stand for no data.

    Acceleration includes gravity. `quaternion_sign` is the sign of w in the data set's ego pose,
    which the model sees but a rotation matrix does not determine.
    """

    acceleration: ArrayLike = (0.0, 0.0, 0.0)  # m/s^2
    rotation_rate: ArrayLike = (0.0, 0.0, 0.0)  # rad/s
    velocity: ArrayLike = (0.0, 0.0, 0.0)  # m/s
    quaternion_sign: int = 1


def can_bus_vector(
    world_from_ego: ArrayLike,
    world_from_previous_ego: ArrayLike | None = None,
    can: CanData | None = None,
) -> Floats:
    """The model's `can_bus` input. Differences are taken here, in float64."""
    can = CanData() if can is None else can
    if not isinstance(can, CanData):
        raise Error(f"can is {checks.shown(can)}, expected a CanData")
    if can.quaternion_sign not in (1, -1):
        raise Error(f"quaternion_sign is {checks.shown(can.quaternion_sign)}, expected 1 or -1")
    now = poses.rigid("world_from_ego", world_from_ego)
    vector = np.zeros(LENGTH)
    # The original's loader meant to store the quaternion, but stores w four times.
    vector[3:7] = can.quaternion_sign * math.sqrt(max(np.trace(now), 0)) / 2
    for start, name in ((7, "acceleration"), (10, "rotation_rate"), (13, "velocity")):
        vector[start : start + 3] = checks.finite(name, getattr(can, name), (3,), limit=1e3)
    vector[HEADING] = _heading(now)
    if world_from_previous_ego is not None:
        before = poses.rigid("world_from_previous_ego", world_from_previous_ego)
        vector[MOVE] = now[:3, 3] - before[:3, 3]
        vector[TURN] = math.degrees(_heading(now) - _heading(before))
    return vector


def _heading(world_from_ego: Floats) -> float:
    return math.atan2(world_from_ego[1, 0], world_from_ego[0, 0]) % math.tau
