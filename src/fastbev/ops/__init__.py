"""Plans and the operators that use them."""

from fastbev.ops.calibration import Calibration
from fastbev.ops.deformable import deform, deform_cameras
from fastbev.ops.image import Image
from fastbev.ops.live import LivePlan
from fastbev.ops.plan import Plan
from fastbev.ops.pooling import pool
from fastbev.ops.projection import project, project_backward
from fastbev.ops.resampling import resample
from fastbev.ops.splat_plan import LiveSplatPlan, SplatPlan
from fastbev.ops.splatting import splat, splat_cells
from fastbev.ops.stages import Decoded, Fit, class_map, decode, preprocess
from fastbev.ops.warping import newly_in_view, warp

__all__ = [
    "Calibration",
    "Decoded",
    "Fit",
    "Image",
    "LivePlan",
    "LiveSplatPlan",
    "Plan",
    "SplatPlan",
    "class_map",
    "decode",
    "deform",
    "deform_cameras",
    "newly_in_view",
    "pool",
    "preprocess",
    "project",
    "project_backward",
    "resample",
    "splat",
    "splat_cells",
    "warp",
]
