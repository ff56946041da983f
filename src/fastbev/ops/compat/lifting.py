"""The voxel lifts of Fast-BEV and Simple-BEV."""

import torch
from torch import Tensor

from fastbev.errors import Error
from fastbev.ops.compat.arguments import below, plain_sizes, require_fixed, require_tensor
from fastbev.ops.deformable import deform_cameras
from fastbev.ops.native import is_recording
from fastbev.ops.pooling import pool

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
    cameras, channels, height, width = plain_sizes(features.shape)
    require_tensor("points", points, 3, "X", "Y", "Z", like=features)
    require_tensor("projection", projection, cameras, 3, 4, like=features)
    if cameras == 0:
        raise Error("features has no cameras, expected at least one")
    require_fixed("fast_bev_backproject", points=points, projection=projection)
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
    sample is not zero. It waits for the device once, to learn how much the cameras overlap.
    """
    require_tensor("features", features, "B", "cameras", "C", "h", "w")
    batch, cameras, channels, height, width = features.shape
    require_tensor("points", points, "Z", "Y", "X", 3, like=features)
    require_tensor("projection", projection, batch, cameras, "3 or 4", 4, like=features)
    if projection.shape[2] not in (3, 4):
        raise Error(f"projection has {projection.shape[2]} rows, expected 3 or 4")
    require_fixed("simple_bev_lift", points=points, projection=projection)
    x, y, depth = _project(projection[:, :, :3], points.flatten(0, 2).T).unbind(2)
    divisor = depth.clamp(SIMPLE_BEV_EPSILON)
    x, y = x / divisor, y / divisor
    valid = (depth > 0) & (x > -0.5) & (x < width - 0.5) & (y > -0.5) & (y < height - 0.5)
    positions = torch.stack([x / (width - 1), y / (height - 1)], dim=-1)
    maps = features.movedim(2, 4).contiguous()

    if is_recording():  # a graph cannot wait, so each camera is a sample of its own
        maps, positions, valid = (each.flatten(0, 1)[:, None] for each in (maps, positions, valid))
        volume = _mean(_sample(maps, positions, valid, 1).view(batch, cameras, -1, channels))
    else:
        # This is right wherever at most one camera sees the voxel, which is nearly everywhere.
        volume = _sample(maps, positions, valid, 1 / (1 + SIMPLE_BEV_EPSILON))
        if volume.requires_grad:
            volume = volume.where(volume != 0, 0)  # a sample of 0 passes no gradient
        if volume.numel():
            _average_overlaps(volume, maps, positions, valid)
    return volume.view(batch, *points.shape[:3], channels).movedim(4, 1)


def _average_overlaps(volume: Tensor, maps: Tensor, positions: Tensor, valid: Tensor) -> None:
    """Rewrites the voxels of (B, V, C) that several cameras see, from each camera's own sample."""
    counts = valid.sum(1)
    shared = counts > 1
    longest, most = torch.stack([shared.sum(1).max(), counts.max()]).tolist()
    if longest == 0:
        return
    # A sample with fewer shared voxels fills its list with others, which come out as they were.
    voxels = shared.byte().argsort(dim=1, descending=True, stable=True)[:, :longest]
    valid = valid.take_along_dim(voxels[:, None], 2)
    positions = positions.take_along_dim(voxels[:, None, :, None], 2)
    turns = torch.arange(1, most + 1, device=valid.device)[:, None]
    chosen = ((valid.cumsum(1) * valid)[:, :, None] == turns).flatten(2)
    samples = _sample(maps, positions.repeat(1, 1, most, 1), chosen, 1)
    batch = torch.arange(len(maps), device=valid.device)[:, None]
    volume[batch, voxels] = _mean(samples.view(len(maps), most, longest, -1))


def _mean(samples: Tensor) -> Tensor:
    """Along axis 1, of those that are not zero."""
    counted = samples != 0
    total = samples.float().where(counted, 0.0).sum(1)
    return (total / (SIMPLE_BEV_EPSILON + counted.float().sum(1))).to(samples.dtype)


def _sample(maps: Tensor, positions: Tensor, seen: Tensor, weight: float) -> Tensor:
    """(B, Q, C): (B, N, h, w, C) maps at (B, N, Q, 2), over the cameras that see each query."""
    point = seen.shape[0], seen.shape[2], 1, 1, 1
    return deform_cameras(
        maps.flatten(2, 3)[:, :, :, None],
        [plain_sizes(maps.shape[2:4])],
        positions[:, :, :, None],
        seen,
        positions.new_zeros(*point, 2),
        positions.new_full(point, weight),
    )


def _project(matrices: Tensor, points: Tensor) -> Tensor:
    """(..., 3, 4) by (3, V) in float32. Not a matrix product, which TF32 and autocast round."""
    *columns, projected = matrices.float()[..., None].unbind(-2)
    for column, coordinate in zip(columns, points.float(), strict=True):
        projected = projected.addcmul(column, coordinate)
    return projected
