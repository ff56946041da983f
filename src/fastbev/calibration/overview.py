"""A rig in figures that can be held against the vehicle: each camera's place, aim and view."""

from dataclasses import dataclass

import numpy as np

from fastbev.calibration.mounts import aim, mount
from fastbev.geometry import Camera


@dataclass(frozen=True)
class Overview:
    name: str
    width: int
    height: int
    lens: str
    position: tuple[float, ...]  # x, y and z in metres
    roll_pitch_yaw_deg: tuple[float, ...]
    fov_deg: tuple[float, ...]  # across and down, through the lens's centre

    @staticmethod
    def of(camera: Camera) -> "Overview":
        placed = mount(camera)
        return Overview(
            camera.name,
            camera.width,
            camera.height,
            camera.lens.model,
            tuple(placed[:3, 3].tolist()),
            aim(placed),
            (_span(camera, 0), _span(camera, 1)),
        )


def _span(camera: Camera, axis: int) -> float:
    steps = np.linspace(camera.window[axis], camera.window[axis + 2], 2049)
    pixels = np.tile((camera.lens.cx, camera.lens.cy), (len(steps), 1))
    pixels[:, axis] = steps
    rays, valid = camera.lens.rays(pixels)
    angles = np.degrees(np.arctan2(rays[valid, axis], rays[valid, 2]))
    return float(np.ptp(angles)) if valid.any() else 0.0
