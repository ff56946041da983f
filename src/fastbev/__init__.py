"""Cameras in, bird's-eye view out."""

from fastbev.errors import Error
from fastbev.geometry import Camera, Fisheye, Footprint, Grid, Pinhole, Rig, builtin_rig, pose
from fastbev.ops import Plan, project
from fastbev.ops.install import backends, include_path, library_path, version
from fastbev.runtime import SurroundView

__version__ = version()

__all__ = [
    "Camera",
    "Error",
    "Fisheye",
    "Footprint",
    "Grid",
    "Pinhole",
    "Plan",
    "Rig",
    "SurroundView",
    "backends",
    "builtin_rig",
    "include_path",
    "library_path",
    "pose",
    "project",
]
