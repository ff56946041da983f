"""Where the vehicle was when each camera fired, since cameras seldom fire together."""

import math
from collections.abc import Mapping

import numpy as np

from fastbev.errors import Error
from fastbev.geometry import Camera, Rig, checks, pose, poses
from fastbev.geometry.checks import Floats

# By camera, `ego_now_from_ego_then` of its exposure. One that is not named fired at the moment.
Motions = Mapping[str, Floats]

_STILL = 2e-4  # metres and radians


def along_the_ground(rig: Rig, motions: Motions | None) -> dict[str, Floats]:
    """Without height and tilt, where odometry gives more noise than motion in so short a time."""
    if not isinstance(motions, Mapping | None):
        raise Error(f"motions is {checks.shown(motions)}, expected a mapping from camera names")
    flat = {}
    for name, given in (motions or {}).items():
        if name not in rig.names:
            raise Error(f"there is a motion for {name!r}, expected one of {list(rig.names)}")
        motion = poses.rigid(f"the motion of {name!r}", given)
        (x, y), half = motion[:2, 3], math.atan2(motion[1, 0], motion[0, 0]) / 2
        if np.abs([x, y, 2 * half]).max() > _STILL:
            flat[name] = pose((x, y, 0), quaternion_wxyz=(math.cos(half), 0, 0, math.sin(half)))
    return flat


def fired(camera: Camera, motions: Motions) -> Camera:
    return camera.moved(motions[camera.name]) if camera.name in motions else camera


def as_fired(rig: Rig, motions: Motions) -> Rig:
    return rig.map(lambda camera: fired(camera, motions))
