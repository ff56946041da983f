"""Cameras in, bird's-eye view out."""

from importlib import import_module
from typing import TYPE_CHECKING

from fastbev.errors import Error
from fastbev.geometry import Camera, Fisheye, Footprint, Grid, Pinhole, Rig, builtin_rig, pose
from fastbev.ops import (
    Calibration,
    LivePlan,
    LiveSplatPlan,
    Plan,
    SplatPlan,
    deform,
    deform_cameras,
    newly_in_view,
    project,
    splat,
    warp,
)
from fastbev.ops.install import backends, include_path, library_path, version
from fastbev.runtime import SurroundView

if TYPE_CHECKING:
    from fastbev import compat as compat
else:

    def __getattr__(name: str) -> object:
        if name == "compat":  # on first use, because it imports torch
            return import_module("fastbev.compat")
        raise AttributeError(f"module 'fastbev' has no attribute {name!r}")


__version__ = version()

__all__ = [
    "Calibration",
    "Camera",
    "Error",
    "Fisheye",
    "Footprint",
    "Grid",
    "LivePlan",
    "LiveSplatPlan",
    "Pinhole",
    "Plan",
    "Rig",
    "SplatPlan",
    "SurroundView",
    "backends",
    "builtin_rig",
    "deform",
    "deform_cameras",
    "include_path",
    "library_path",
    "newly_in_view",
    "pose",
    "project",
    "splat",
    "warp",
]
