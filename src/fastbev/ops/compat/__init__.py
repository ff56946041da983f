"""Drop-ins for other projects' view transforms, quirks included. Needs PyTorch."""

from fastbev.ops.compat.attention import ms_deform_attn
from fastbev.ops.compat.lift_splat import lss_plan, lss_pool
from fastbev.ops.compat.lifting import fast_bev_backproject, simple_bev_lift
from fastbev.ops.compat.pooling import bev_pool, bev_pool_v2
from fastbev.ops.compat.sampling import grid_sample, grid_sample_plan

__all__ = [
    "bev_pool",
    "bev_pool_v2",
    "fast_bev_backproject",
    "grid_sample",
    "grid_sample_plan",
    "lss_plan",
    "lss_pool",
    "ms_deform_attn",
    "simple_bev_lift",
]
