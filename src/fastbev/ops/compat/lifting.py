"""The voxel lifts of Fast-BEV and Simple-BEV, PyTorch's `grid_sample`, and mmcv's attention.

An exported graph gets their geometry in plain PyTorch, around fastbev's own operators.
"""

from collections.abc import Sequence
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from fastbev import _native
from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.ops.compat.arguments import (
    below,
    on_host,
    plain_sizes,
    require_fixed,
    require_tensor,
    sizes,
)
from fastbev.ops.native import is_eager, is_recording, weighing
from fastbev.ops.peer_kernels import LAST, MEAN, SIMPLE_BEV
from fastbev.ops.plan import Plan, Sampling, choice, map_shape
from fastbev.ops.resampling import Outside, deform, deform_cameras
from fastbev.ops.splatting import pool
from fastbev.ops.torch_ops import call, recorded

SIMPLE_BEV_EPSILON = 1e-6


def fast_bev_backproject(
    features: Tensor, points: Tensor, projection: Tensor, mean: bool = False
) -> Tensor:
    """Fast-BEV's `backproject_inplace`: features (N, C, h, w) at points (3, X, Y, Z), through
    (N, 3, 4) projections to feature pixels, as a channels-last (C, X, Y, Z).

    The nearest pixel is taken, with ties going to the even one. The last camera that sees a voxel
    wins, or with `mean` they are averaged.
    """
    require_tensor("features", features, "cameras", "C", "h", "w")
    cameras = features.shape[0]
    require_tensor("points", points, 3, "X", "Y", "Z", like=features)
    require_tensor("projection", projection, cameras, 3, 4, like=features)
    if cameras == 0:
        raise Error("features has no cameras, expected at least one")
    require_fixed("fast_bev_backproject", points=points, projection=projection)
    if is_recording():
        return recorded(_backproject, features, points, projection, mean)
    rule = MEAN if mean else LAST
    return _lift(features[None], points.movedim(0, 3), projection[None], rule).squeeze(0)


def _lift(features: Tensor, points: Tensor, projection: Tensor, rule: int) -> Tensor:
    return call("lift", (features, points.float(), projection.float(), rule), None)  # type: ignore[no-any-return]


def _backproject(features: Tensor, points: Tensor, projection: Tensor, mean: bool) -> Tensor:
    cameras, channels, height, width = plain_sizes(features.shape)
    projected = _project(projection, points.flatten(1))
    xy = (projected[:, :2] / projected[:, 2:]).round_()
    valid = below(xy, 1, (width, height)) & (projected[:, 2] > 0)
    x, y = xy.int().unbind(1)
    camera = torch.arange(cameras, dtype=torch.int32, device=features.device)[:, None]
    pixels = x.add(y.add(camera, alpha=height), alpha=width).where(valid, -1)
    rows, count = features.movedim(1, 3).flatten(0, 2), plain_sizes(pixels.shape)[1]
    # Unchecked, pooling drops the terms of pixel -1.
    if mean:
        voxels = torch.arange(count, dtype=torch.int32, device=features.device)
        voxels, shares = voxels[:, None].expand(-1, cameras).flatten(), 1 / valid.sum(0).clamp(1)
        volume = pool(rows, count, voxels, pixels.T.flatten(), shares, voxels, True, check=False)
    else:
        volume = pool(rows, count, row_of=pixels.amax(0), check=False)
    return volume.view(*points.shape[1:], channels).movedim(3, 0)


def simple_bev_lift(features: Tensor, points: Tensor, projection: Tensor) -> Tensor:
    """Simple-BEV's `unproject_image_to_mem` and its mean over cameras: features (B, N, C, h, w) at
    points (Z, Y, X, 3), through (B, N, 3 or 4, 4) projections to feature pixels, as a channels-last
    (B, C, Z, Y, X).

    Pixel x is sampled at `x * w / (w - 1) - 0.5`, and each channel's mean counts the cameras whose
    sample is not zero.
    """
    require_tensor("features", features, "B", "cameras", "C", "h", "w")
    batch, cameras = features.shape[:2]
    require_tensor("points", points, "Z", "Y", "X", 3, like=features)
    require_tensor("projection", projection, batch, cameras, "3 or 4", 4, like=features)
    if projection.shape[2] not in (3, 4):
        raise Error(f"projection has {projection.shape[2]} rows, expected 3 or 4")
    require_fixed("simple_bev_lift", points=points, projection=projection)
    if is_recording():
        return recorded(_lift_each_camera, features, points, projection[:, :, :3])
    return _lift(features, points, projection[:, :, :3], SIMPLE_BEV)


def _lift_each_camera(features: Tensor, points: Tensor, projection: Tensor) -> Tensor:
    batch, (cameras, channels, height, width) = features.shape[0], plain_sizes(features.shape[1:])
    x, y, depth = _project(projection, points.flatten(0, 2).T).unbind(2)
    divisor = depth.clamp(SIMPLE_BEV_EPSILON)
    x, y = x / divisor, y / divisor
    valid = (depth > 0) & (x > -0.5) & (x < width - 0.5) & (y > -0.5) & (y < height - 0.5)
    positions = torch.stack([x / (width - 1), y / (height - 1)], dim=-1).flatten(0, 1)
    point = positions.shape[0], positions.shape[1], 1, 1, 1
    samples = deform_cameras(
        features.movedim(2, 4).contiguous().flatten(0, 1).flatten(1, 2)[:, None, :, None],
        [[height, width]],
        positions[:, None, :, None],
        valid.flatten(0, 1)[:, None],
        positions.new_zeros(*point, 2),
        positions.new_ones(point),
    ).view(batch, cameras, -1, channels)
    counted = samples != 0
    total = samples.float().where(counted, 0.0).sum(1)
    volume = (total / (SIMPLE_BEV_EPSILON + counted.float().sum(1))).to(samples.dtype)
    return volume.view(batch, *points.shape[:3], channels).movedim(4, 1)


def _project(matrices: Tensor, points: Tensor) -> Tensor:
    """(..., 3, 4) by (3, V) in float32. Not a matrix product, which TF32 and autocast round."""
    *columns, projected = matrices.float()[..., None].unbind(-2)
    for column, coordinate in zip(columns, points.float(), strict=True):
        projected = projected.addcmul(column, coordinate)
    return projected


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """`torch.nn.functional.grid_sample` in two dimensions, bilinear or nearest, with zero or border
    padding. A position that is not finite gives 0, and channels-last input stays channels-last."""
    sampling = choice("mode", mode, Sampling)
    outside = choice("padding_mode", padding_mode, Outside)
    rule = [sampling, outside, 1 if align_corners else 0]
    if is_eager() and (sampled := _native.grid_sample_eagerly(input, grid, rule)) is not None:
        return sampled
    if isinstance(input, Tensor) and input.ndim == 5:
        raise Error("input has 5 dimensions, but only (B, C, h, w) maps are sampled, not volumes")
    require_tensor("input", input, "B", "C", "h", "w")
    require_tensor("grid", grid, input.shape[0], "Y", "X", 2, like=input)
    if not input.is_floating_point():
        raise Error(f"input has dtype {input.dtype}, expected a floating type")
    narrow = input.dtype != torch.float32 and (input.is_cpu or input.dtype != grid.dtype)
    if narrow and torch.is_autocast_enabled(input.device.type):
        input = input.to(torch.promote_types(input.dtype, torch.float32))  # as torch's own does
    arguments = input, weighing("the positions", grid, input), rule
    return call("resample_maps", arguments, None)  # type: ignore[no-any-return]


def grid_sample_plan(
    grid: Tensor,
    input_shape: Sequence[int],
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Plan:
    """A fixed (N, Y, X, 2) grid over (h, w) maps, as a Plan with a height for each of N maps.

    `project` then takes (B, N, C, h, w) to (B, N * C, Y, X), which is `grid_sample` of each sample.
    """
    require_tensor("grid", grid, "N", "Y", "X", 2)
    sampling = get_args(Sampling)[choice("mode", mode, Sampling)]
    choice("padding_mode", padding_mode, Outside)
    height, width = map_shape(input_shape, "input_shape")
    size, corners = np.array([width, height], np.float32), np.float32(bool(align_corners))
    xy = grid.detach().to("cpu", torch.float32).numpy().reshape(-1, 2)
    with np.errstate(over="ignore", invalid="ignore"):
        # In float32 and in the kernel's order, so that ties fall the same way.
        pixels = (xy + 1) * ((size - corners) / 2) - (1 - corners) / 2
    if padding_mode == "border":
        pixels = pixels.clip(0, size - 1)
    if sampling == "nearest":
        pixels = np.rint(pixels)
    # Within a pixel of the map, zero padding only fades the edge.
    weights = np.minimum(1 + pixels, size - pixels).clip(0, 1).prod(axis=1)
    cells = np.flatnonzero((weights > 0) & np.isfinite(xy).all(axis=1))
    maps, rows, columns, _ = grid.shape
    samples = cells, cells // max(rows * columns, 1), pixels[cells], weights[cells]
    return Plan.from_samples((maps, height, width), (maps, rows, columns), *samples, sampling)


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    level_start_index: Tensor | Sequence[int] | None,
    locations: Tensor,
    weights: Tensor,
    im2col_step: object = None,
) -> Tensor:
    """`MultiScaleDeformableAttnFunction.apply`: value (B, S, M, C), locations (B, Q, M, L, P, 2)
    and weights (B, Q, M, L, P) give (B, Q, M * C). `im2col_step` has no effect."""
    require_tensor("value", value, "B", "S", "M", "C")
    listed = on_host(spatial_shapes)
    if not (isinstance(listed, list) and listed):
        raise Error(f"spatial_shapes is {checks.shown(listed)}, expected pairs (h, w)")
    shapes = [sizes("a level of spatial_shapes", shape, 2) for shape in listed]
    areas = [height * width for height, width in shapes]
    packed = [sum(areas[:level]) for level in range(len(areas))]
    if level_start_index is not None:
        starts = sizes("level_start_index", level_start_index, len(shapes))
        if starts != packed or sum(areas) != value.shape[1]:
            levels = [_level(value, *span) for span in zip(starts, areas, strict=True)]
            value = torch.cat(levels, dim=1)
    return deform(value, shapes, locations, weights)


def _level(value: Tensor, start: int, area: int) -> Tensor:
    if start + area > value.shape[1]:
        raise Error(f"a level of {area} pixels starts at {start}, but value has {value.shape[1]}")
    return value[:, start : start + area]
