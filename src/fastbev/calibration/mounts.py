"""Where a camera is, how it is aimed, and where it was when it fired."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from fastbev.errors import Error
from fastbev.geometry import Camera, Rig, checks, pose, poses
from fastbev.geometry.checks import Floats

# Cameras seldom fire together.
# By camera, `ego_now_from_ego_then` of its exposure. One that is not named fired at the moment.
Motions = Mapping[str, Floats]

BODY_FROM_CAMERA = pose(yaw_deg=0)  # a body frame has x along the optical axis, and z up
MOST_RADIANS = 2 * math.pi + 0.01  # a larger angle is in degrees

_STILL = 2e-4  # metres and radians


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
    return Rig(
        replace(own, ego_from_camera=its.ego_from_camera, ray_from_ground=its.ray_from_ground)
        for own, its in zip(rig, other, strict=True)
    )


def positions(cameras: Iterable[Camera]) -> Floats:
    """(cameras, 3)."""
    return np.array([mount(camera)[:3, 3] for camera in cameras])


def height_of(camera: Camera) -> float:
    return float(mount(camera)[2, 3])


def aimed(x: float, y: float, z: float, roll: float, pitch: float, yaw: float) -> Floats:
    """The pose of a camera, from metres and degrees."""
    return pose((x, y, z), roll_deg=roll, pitch_deg=pitch, yaw_deg=yaw)


def aim(ego_from_camera: Floats) -> tuple[float, float, float]:
    """Roll, pitch and yaw in degrees, as `pose` takes them."""
    right, down, ahead = ego_from_camera[:3, :3].T
    level = math.hypot(ahead[0], ahead[1])
    if level < 1e-9:  # straight down or up, where roll and yaw are one turn
        roll, yaw = 0.0, math.atan2(right[0], -right[1])
    else:
        roll, yaw = math.atan2(-right[2], -down[2]), math.atan2(ahead[1], ahead[0])
    return math.degrees(roll), math.degrees(math.atan2(-ahead[2], level)), math.degrees(yaw)


def is_upright(ego_from_camera: Floats) -> bool:
    """Whether it is aimed as most cameras on vehicles are, and as misread axes seldom leave one."""
    roll, pitch, _ = aim(ego_from_camera)
    return abs(roll) <= 45 and -30 <= pitch <= 65


def separation(first: Floats, second: Floats) -> tuple[float, float]:
    """Degrees and metres between two poses."""
    chord = np.linalg.norm(first[:3, :3] - second[:3, :3]) / np.sqrt(8)
    metres = np.linalg.norm(first[:3, 3] - second[:3, 3])
    return float(np.degrees(2 * np.arcsin(min(chord, 1.0)))), float(metres)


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


def span_deg(camera: Camera, axis: int) -> float:
    """The field of view across (0) or down (1), through the lens's centre."""
    steps = np.linspace(camera.window[axis], camera.window[axis + 2], 2049)
    pixels = np.tile((camera.lens.cx, camera.lens.cy), (len(steps), 1))
    pixels[:, axis] = steps
    rays, valid = camera.lens.rays(pixels)
    angles = np.degrees(np.arctan2(rays[valid, axis], rays[valid, 2]))
    return float(np.ptp(angles)) if valid.any() else 0.0
