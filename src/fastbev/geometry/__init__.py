"""Lenses, cameras, rigs, grids and poses. docs/conventions.md defines the frames and pixels."""

from fastbev.geometry.builtin import builtin_rig
from fastbev.geometry.camera import Camera
from fastbev.geometry.footprint import Footprint
from fastbev.geometry.grid import Grid
from fastbev.geometry.lenses import Fisheye, Lens, Pinhole
from fastbev.geometry.poses import inverse, pose
from fastbev.geometry.rig import Rig

__all__ = [
    "Camera",
    "Fisheye",
    "Footprint",
    "Grid",
    "Lens",
    "Pinhole",
    "Rig",
    "builtin_rig",
    "inverse",
    "pose",
]
