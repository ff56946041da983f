"""Boxes as networks predict them: x, y, z, the logarithms of the sizes, sin, cos, vx, vy."""

import math

import torch
from torch import Tensor

from fastbev.geometry import Grid
from fastbev.nn.interface import Targets

CODE_VALUES = 10
_MAX_LOG_SIZE = math.log(1000)


def encode(targets: Targets, grid: Grid, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Codes (B, K, 10), which of their values are known, and which objects (B, K) are learned."""
    boxes = targets.boxes.float()
    x, y, yaw = boxes[..., 0], boxes[..., 1], boxes[..., 6:7]
    codes = torch.cat(
        [boxes[..., :3], boxes[..., 3:6].log(), yaw.sin(), yaw.cos(), boxes[..., 7:]], dim=-1
    )
    inside = (x >= grid.x[0]) & (x < grid.x[1]) & (y >= grid.y[0]) & (y < grid.y[1])
    named, finite = (targets.classes >= 0) & (targets.classes < classes), codes.isfinite()
    learned = inside & named & targets.observed & finite[..., :8].all(-1)
    known = finite & learned[..., None]
    return torch.where(known, codes, 0), known, learned


def decode(codes: Tensor) -> Tensor:
    """(..., 10) to float32 boxes (..., 9), at most 1 km long."""
    codes = codes.float()
    sizes, yaw = codes[..., 3:6].clamp(max=_MAX_LOG_SIZE).exp(), codes[..., 6].atan2(codes[..., 7])
    return torch.cat([codes[..., :3], sizes, yaw[..., None], codes[..., 8:]], dim=-1)
