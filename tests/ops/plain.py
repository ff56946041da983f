"""The operators in plain PyTorch. In float64, their autograd is the oracle for gradients."""

import math

import torch
from torch.nn.functional import grid_sample

# On a pixel's centre the slope has two values. This picks the one to the right, as floor does.
PAST_THE_KINK = 1e-10


def splat_cells(features, depth, cells, grid_shape):
    (batch, _, channels), count = features.shape[:3], math.prod(grid_shape)
    cells = torch.where((cells >= 0) & (cells < count), cells, count).expand(depth.shape)
    cells = cells + (count + 1) * torch.arange(batch).view(-1, 1, 1, 1, 1)
    product = depth[..., None] * features.movedim(2, -1)[:, :, None]
    sums = features.new_zeros(batch * (count + 1), channels)
    sums = sums.index_add(0, cells.flatten(), product.flatten(0, 4))
    bev = sums.view(batch, count + 1, channels)[:, :count].unflatten(1, grid_shape)
    return bev.movedim(-1, 2).flatten(1, 2)


def project(features, taps, grid_shape):
    """By the twin's taps, for one rig."""
    cell, pixel, weight = map(torch.from_numpy, taps)
    rows = features.transpose(1, 2).flatten(2)
    bev = rows.new_zeros(*rows.shape[:2], math.prod(grid_shape))
    bev = bev.index_add(2, cell, rows[:, :, pixel] * weight)
    return bev.unflatten(2, grid_shape).transpose(1, 2).flatten(1, 2)


def resample(maps, positions, sampling="bilinear", outside="zeros", corners=False):
    return grid_sample(maps, positions, sampling, outside, corners)


def warp(bev, grid, now_from_before, sampling="bilinear"):
    points = torch.from_numpy(grid.points()[0] * (1, 1, 0))
    back = now_from_before.inverse()
    before = torch.einsum("bij,yxj->byxi", back[:, :2, :3], points) + back[:, None, None, :2, 3]
    low, high = torch.tensor([grid.x, grid.y], dtype=torch.float64).T
    xy = ((before - low) / (high - low) * 2 - 1).expand(len(bev), -1, -1, -1)
    return resample(bev, xy, sampling, "border") * (xy.abs() < 1).all(-1)[:, None]


def deform(values, levels, locations, weights):
    batch, _, heads, _ = values.shape
    total = 0
    for level, part in enumerate(values.split([h * w for h, w in levels], 1)):
        maps = part.permute(0, 2, 3, 1).flatten(0, 1).unflatten(2, levels[level])
        xy = locations[:, :, :, level].transpose(1, 2).flatten(0, 1) * 2 - 1 + PAST_THE_KINK
        weight = weights[:, :, :, level].transpose(1, 2).flatten(0, 1)
        total = total + (resample(maps, xy) * weight[:, None]).sum(-1)
    return total.unflatten(0, (batch, heads)).flatten(1, 2).transpose(1, 2)


def deform_cameras(values, levels, anchors, seen, offsets, weights):
    shifts = offsets / torch.tensor(levels).flip(1)[:, None]
    anchors = anchors[:, :, :, None, None, torch.arange(weights.shape[-1]) % anchors.shape[3]]
    each = [
        deform(values[:, n], levels, anchors[:, n] + shifts, weights) * seen[:, n, :, None]
        for n in range(values.shape[1])
    ]
    return sum(each) / seen.sum(1).clamp(min=1)[..., None]


def pool(rows, count, sum_of=None, row_of=None, weights=None, weight_of=None):
    terms = rows if row_of is None else rows[row_of]
    if weights is not None:
        terms = terms * (weights if weight_of is None else weights[weight_of])[:, None]
    if sum_of is None:
        return terms
    return rows.new_zeros(count, rows.shape[1]).index_add(0, sum_of, terms)
