"""Aligning the last BEV map with this frame: it is turned, and then sampled with a shift."""

import math

import torch
from torch import Tensor

from fastbev.nn.bevformer.can_bus import HEADING, LENGTH, MOVE, TURN
from fastbev.nn.bevformer.config import BEVFormerConfig
from fastbev.nn.grid_sampling import rows_at


def without_motion(can_bus: Tensor) -> Tensor:
    """(B, 18) as on a first frame."""
    entry = torch.arange(LENGTH, device=can_bus.device)
    return torch.where((entry < MOVE.stop) | (entry == TURN), 0, can_bus)


def ego_shift(config: BEVFormerConfig, can_bus: Tensor) -> Tensor:
    """The motion to the right and forward (B, 2), as fractions of the grid."""
    x, y, _ = can_bus[:, MOVE].unbind(-1)
    sin, cos = can_bus[:, HEADING].sin(), can_bus[:, HEADING].cos()
    right = (x * sin - y * cos) / (config.x[1] - config.x[0])
    forward = (x * cos + y * sin) / (config.y[1] - config.y[0])
    return torch.stack([right, forward], dim=-1)


def rotation_source(config: BEVFormerConfig, can_bus: Tensor) -> Tensor:
    """The old cell that each cell (B, Q) is copied from, or -1 for none."""
    cell_x = (config.x[1] - config.x[0]) / config.columns
    cell_y = (config.y[1] - config.y[0]) / config.rows
    pivot_x, pivot_y = config.pivot or (-config.x[0] / cell_x, -config.y[0] / cell_y)
    degrees = can_bus[:, TURN, None, None]
    # Wrapped first, since float32 radians near 2 pi are coarse enough to pick other cells.
    turn = (degrees - 360 * (degrees / 360).round()) * (math.pi / 180)
    sin, cos = turn.sin(), turn.cos()
    x = torch.arange(config.columns, dtype=torch.float32, device=turn.device) + (0.5 - pivot_x)
    y = torch.arange(config.rows, dtype=torch.float32, device=turn.device) + (0.5 - pivot_y)
    column = (x * cos - y[:, None] * sin * (cell_y / cell_x) + pivot_x).floor()
    row = (x * sin * (cell_x / cell_y) + y[:, None] * cos + pivot_y).floor()
    inside = (column >= 0) & (column < config.columns) & (row >= 0) & (row < config.rows)
    return torch.where(inside, row.long() * config.columns + column.long(), -1).flatten(1)


def rotated(config: BEVFormerConfig, history: Tensor, can_bus: Tensor) -> Tensor:
    """History (B, Q, C) turned by nearest neighbour, with zeros where it has nothing."""
    source = rotation_source(config, can_bus)
    return torch.where(source[..., None] >= 0, rows_at(history, source.clamp(min=0)), 0)
