"""Where a camera is and how it is aimed, however the rig places it."""

import math
from dataclasses import replace

import numpy as np

from fastbev.geometry import Camera, Rig
from fastbev.geometry.checks import Floats


def mount(camera: Camera) -> Floats:
    """`ego_from_camera`, or the pose that comes nearest to the camera's `ray_from_ground`."""
    if camera.ego_from_camera is not None:
        return camera.ego_from_camera
    first, second, origin = camera.ground_homography.T
    left, _, right = np.linalg.svd(np.stack([first, second, np.cross(first, second)]))
    result = np.eye(4)
    result[:3, :3] = left @ right
    result[:3, 3] = -result[:3, :3] @ origin
    return result


def placed(camera: Camera, ego_from_camera: Floats) -> Camera:
    return replace(camera, ego_from_camera=ego_from_camera, ray_from_ground=None)


def posed(camera: Camera) -> Camera:
    """A camera placed by a ground homography gets the nearest pose, since objects have height."""
    return placed(camera, mount(camera)) if camera.ego_from_camera is None else camera


def placed_as(rig: Rig, other: Rig) -> Rig:
    """The rig, with its own lenses, masks and footprint, and each camera where `other` has it."""
    return rig.map(
        lambda camera: replace(
            camera,
            ego_from_camera=other[camera.name].ego_from_camera,
            ray_from_ground=other[camera.name].ray_from_ground,
        )
    )


def height_of(camera: Camera) -> float:
    return float(mount(camera)[2, 3])


def aim(ego_from_camera: Floats) -> tuple[float, float, float]:
    """Roll, pitch and yaw in degrees, as `pose` takes them."""
    right, down, ahead = ego_from_camera[:3, :3].T
    level = math.hypot(ahead[0], ahead[1])
    if level < 1e-9:  # straight down or up, where roll and yaw are one turn
        roll, yaw = 0.0, math.atan2(right[0], -right[1])
    else:
        roll, yaw = math.atan2(-right[2], -down[2]), math.atan2(ahead[1], ahead[0])
    return math.degrees(roll), math.degrees(math.atan2(-ahead[2], level)), math.degrees(yaw)


def separation(first: Floats, second: Floats) -> tuple[float, float]:
    """Degrees and metres between two poses."""
    chord = np.linalg.norm(first[:3, :3] - second[:3, :3]) / np.sqrt(8)
    metres = np.linalg.norm(first[:3, 3] - second[:3, 3])
    return float(np.degrees(2 * np.arcsin(min(chord, 1.0)))), float(metres)
