"""Between BEVFormer's own frames and the ego frame: anchors in, losses and boxes out."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastbev.geometry import Grid
from fastbev.nn import box_codes
from fastbev.nn.bevformer.anchors import Anchors, anchor_points
from fastbev.nn.bevformer.config import BEVFormerConfig
from fastbev.nn.interface import Targets, check_targets
from fastbev.nn.matching import assign
from fastbev.nn.rays import project_points
from fastbev.nn.tensors import constant
from fastbev.ops import Calibration

_FAR_OUTSIDE = 1e4  # image widths
# The original's weights.
_ALPHA, _CLASS_WEIGHT, _BOX_WEIGHT, _VELOCITY_WEIGHT = 0.25, 2.0, 0.25, 0.2


class LiveAnchors(nn.Module):
    """`Anchors.from_rigs` for a Calibration, done on the device on every call."""

    def __init__(self, config: BEVFormerConfig) -> None:
        super().__init__()
        self.config = config

    def forward(self, calibration: Calibration, device: torch.device) -> Anchors:
        config = self.config
        pixels, valid, hidden = project_points(calibration, points_in_ego(config, device))
        height, width = config.preprocessing.input_shape([calibration.image_shape])
        scale = config.preprocessing.scale
        positions = pixels * constant((scale / width, scale / height), device)
        positions = torch.where(valid[..., None], positions, _FAR_OUTSIDE)
        visible = ((positions > 0) & (positions < 1)).all(-1) & ~hidden
        return Anchors(
            positions.clamp(-_FAR_OUTSIDE, _FAR_OUTSIDE), visible.any(-1), (height, width)
        )


def points_in_ego(config: BEVFormerConfig, device: torch.device) -> Tensor:
    """The anchors (Q, A, 3) of every cell."""
    right, forward, up = anchor_points(config, device).unbind(-1)
    return torch.stack([forward, -right, up], -1) + constant(config.lidar_position, device)


def codes_in_ego(config: BEVFormerConfig, codes: Tensor) -> Tensor:
    """A Prediction's codes as those of `box_codes`."""
    x, y, width, length, z, height, sin, cos, vx, vy = codes.unbind(-1)
    at_x, at_y, at_z = config.lidar_position
    parts = [at_x + y, at_y - x, at_z + z, length, width, height, sin, -cos, vy, -vx]
    return torch.stack(parts, dim=-1)


def in_grid_layout(bev: Tensor) -> Tensor:
    return bev.flip(-1).transpose(-1, -2).contiguous(memory_format=torch.channels_last)


def in_model_layout(bev: Tensor) -> Tensor:
    return bev.transpose(-1, -2).flip(-1)


def query_losses(logits: Tensor, codes: Tensor, grid: Grid, targets: Targets) -> dict[str, Tensor]:
    """Focal and L1 losses, summed over the layers of (L, B, Q, ...), each matched by itself."""
    layers, batch, queries, kinds = logits.shape
    check_targets(targets, batch)
    wanted, known, learned = box_codes.encode(targets, grid, kinds)
    classes = torch.where(learned, targets.classes, 0).long().expand(layers, -1, -1)
    if_object = _ALPHA * functional.softplus(-logits) * (-logits).sigmoid().square()
    if_nothing = (1 - _ALPHA) * functional.softplus(logits) * logits.sigmoid().square()
    # (L, B, K, Q): what it adds to the class loss that the query answers for the object.
    class_costs = (if_object - if_nothing).mT.gather(
        2, classes[..., None].expand(-1, -1, -1, queries)
    )
    with torch.no_grad():
        distances = (codes[:, :, None, :, :8] - wanted[:, :, None, :8]).abs().sum(-1)
        costs = _CLASS_WEIGHT * class_costs + _BOX_WEIGHT * distances
        chosen = assign(costs.flatten(0, 1), learned.repeat(layers, 1)).view(layers, batch, -1, 1)
    matched, chosen, count = chosen >= 0, chosen.clamp(min=0), learned.sum().clamp(min=1)
    focal = if_nothing.sum() + (class_costs.gather(3, chosen) * matched).sum()
    found = codes.gather(2, chosen.expand(-1, -1, -1, box_codes.CODE_VALUES))
    misses = (found - wanted).abs() * (known & matched)
    return {
        "class": _CLASS_WEIGHT * focal / count,
        "box": _BOX_WEIGHT * misses[..., :8].sum() / count,
        "velocity": _BOX_WEIGHT * _VELOCITY_WEIGHT * misses[..., 8:].sum() / count,
    }


@torch.no_grad()
def best_queries(logits: Tensor, codes: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The last layer's best boxes, scores and classes. Nothing is suppressed."""
    _, _, queries, kinds = logits.shape
    best, index = logits[-1].flatten(1).topk(min(count, queries * kinds))
    boxes = box_codes.decode(codes[-1].take_along_dim((index // kinds)[..., None], dim=1))
    return boxes, best.sigmoid(), index % kinds
