"""Sound rigs of several kinds, and the mistakes that people make in them."""

from dataclasses import replace

import cv2
import numpy as np
from calibration.yard import fisheye_car
from rigs import aimed

from fastbev.calibration.mounts import aim, mount, placed
from fastbev.geometry import Camera, Footprint, Pinhole, Rig, builtin_rig, inverse, pose

LENS = Pinhole(260, 262, 243, 178)


def rig_of(footprint=None, **mounts):
    return Rig((Camera(n, 480, 360, LENS, aimed(*m)) for n, m in mounts.items()), footprint)


def sound_rigs():
    return {
        "builtin": builtin_rig(),
        "fisheyes": fisheye_car(480),
        "one camera": rig_of(dash=((1.9, 0.1, 1.3), 1.5, 4, -0.8)),
        "robot": rig_of(
            Footprint((-0.15, 0.2), (-0.12, 0.12)),
            a=((0.2, 0.0, 0.16), 0, 25),
            b=((0.1, 0.12, 0.16), 60, 25),
            c=((0.1, -0.12, 0.16), -60, 25),
        ),
        "downward": rig_of(belly=((0.3, 0.1, 0.6), 20, 90)),
        "past the vertical": rig_of(belly=((0.3, 0.1, 2.0), 0, 100)),
        "stereo": rig_of(left=((1, 0.27, 1.6), 1.3, 0.4), right=((1, -0.27, 1.6), -1.57, 0.2)),
        "lorry": rig_of(
            Footprint((-9, 5), (-1.3, 1.3)),
            front=((5, 0, 3.4), 0, 40),
            left_mirror=((4.5, 1.5, 2.6), 165, 20),
            right_mirror=((4.5, -1.5, 2.6), -165, 20),
            rear=((-9, 0, 0.6), 180, 10),
        ),
        "masts": rig_of(north=((9, 6, 6), -140, 30), south=((-9, -6, 6), 40, 30)),
    }


def _w_last(given):
    turn = cv2.Rodrigues(given[:3, :3].copy())[0].ravel()
    angle = np.linalg.norm(turn)
    xyzw = (*(turn / angle * np.sin(angle / 2)), np.cos(angle / 2))
    return pose(given[:3, 3], quaternion_wxyz=xyzw)


def _angles(change):
    def changed(given):
        roll, pitch, yaw = change(*aim(given))
        return aimed(given[:3, 3], yaw, pitch, roll)

    return changed


_BODY = inverse(pose(yaw_deg=0))
POSE_MISTAKES = {
    "inverted_pose": inverse,
    "body_frame": lambda given: given @ _BODY,
    "inverted_body_frame": lambda given: inverse(given @ _BODY),
    "inverted_rotation": lambda given: pose(given[:3, 3], given[:3, :3].T),
    "quaternion_order": _w_last,
    "units mm": lambda given: pose(1000 * given[:3, 3], given[:3, :3]),
    "units cm": lambda given: pose(100 * given[:3, 3], given[:3, :3]),
    "under_ground": lambda given: pose((0, 0, -1.2 * given[2, 3])) @ given,
    "radians": _angles(lambda *angles: np.radians(angles)),
    "pitch_sign": _angles(lambda roll, pitch, yaw: (roll, -pitch, yaw)),
    "upside_down": _angles(lambda roll, pitch, yaw: (roll + 180, pitch, yaw)),
}


def plant(rig, mistake, names):
    change = POSE_MISTAKES[mistake]
    return rig.map(lambda c: placed(c, change(mount(c))) if c.name in names else c)


def anonymous(rig):
    """With names that say nothing of where the cameras look."""
    return Rig(replace(camera, name=f"cam{index}") for index, camera in enumerate(rig))
