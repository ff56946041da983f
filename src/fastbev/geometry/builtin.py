"""A rig for demonstrations, benchmarks and tests."""

from fastbev.geometry.camera import Camera
from fastbev.geometry.footprint import Footprint
from fastbev.geometry.lenses import Pinhole
from fastbev.geometry.poses import pose
from fastbev.geometry.rig import Rig

# Name, position in metres, yaw in degrees and focal length in pixels.
_CAMERAS = (
    ("front", (1.7, 0.0, 1.5), 0, 1260),
    ("front_right", (1.55, -0.5, 1.5), -55, 1260),
    ("front_left", (1.55, 0.5, 1.5), 55, 1260),
    ("back", (0.0, 0.0, 1.6), 180, 810),
    ("back_left", (1.05, 0.5, 1.6), 110, 1260),
    ("back_right", (1.05, -0.5, 1.6), -110, 1260),
)


def builtin_rig() -> Rig:
    """Six level 1600 x 900 cameras on a car, placed as in nuScenes with rounded figures."""
    cameras = (
        Camera(name, 1600, 900, Pinhole(focal, focal, 815, 490), pose(position, yaw_deg=yaw))
        for name, position, yaw, focal in _CAMERAS
    )
    return Rig(cameras, Footprint(x=(-1.0, 3.5), y=(-0.9, 0.9)))
