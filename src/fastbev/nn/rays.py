"""A Calibration's geometry in PyTorch: pixels to rays, and points to pixels.

There are no matrix products here, since autocast and TF32 would round them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastbev.errors import Error
from fastbev.nn.lenses import TINY, WINDOW, Lenses
from fastbev.ops.calibration import BY_HOMOGRAPHY, BY_POSE, Calibration


class Rays(NamedTuple):
    """In the ego frame. A point at a splat's depth d is `origins + d * directions`."""

    origins: Tensor  # (B, N, 1, 1, 3)
    directions: Tensor  # (B, N, h, w, 3)
    spacing: Tensor  # (B, N, 1, 1): the metres between neighbouring rays at depth 1


def feature_rays(
    calibration: Calibration, shape: tuple[int, int], like: Tensor, ideal: bool = False
) -> Rays:
    """Through the pixels of (h, w) maps. `ideal` promises pinholes with no distortion.

    Pixels that have no ray, and cameras that see nothing, get finite values of no meaning.
    """
    matrices, intrinsics, optics, _ = _arrays(calibration, like)
    ego_from_ray = matrices if calibration.placement == BY_POSE else _inverse(matrices)
    (rows, columns), (height, width) = shape, calibration.image_shape
    u = (torch.arange(columns, device=like.device) + 0.5) * (width / columns) - 0.5
    v = (torch.arange(rows, device=like.device) + 0.5) * (height / rows) - 0.5
    x, y = u.expand(1, 1, rows, -1), v[:, None].expand(1, 1, -1, columns)
    if intrinsics is not None:
        a, b, cx, c, d, cy = intrinsics.flatten(2)[:, :, None, None].unbind(-1)
        determinant = a * d - b * c
        x, y = (d * (x - cx) - b * (y - cy)), (a * (y - cy) - c * (x - cx))
        x, y = x / determinant, y / determinant
    if optics is None or ideal:
        rays = torch.stack([x, y, torch.ones_like(x)], dim=-1)
    else:
        rays = Lenses(optics[:, :, None, None]).rays(x, y)
    ego_from_ray = ego_from_ray[:, :, None, None]
    directions = _finite((ego_from_ray[..., :3] * rays[..., None, :]).sum(-1))
    row, column = max(rows // 2, 1), columns // 2
    middle = directions[:, :, row - 1 : row + 1, column : column + 1]
    spacing = (middle[:, :, -1:] - middle[:, :, :1]).square().sum(-1).sqrt().clamp(min=1e-4)
    return Rays(_finite(ego_from_ray[..., 3]), directions, spacing)


def project_points(calibration: Calibration, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Ego points (Q, A, 3) to pixels (B, N, Q, A, 2), and two flags (B, N, Q, A).

    The first is where the lens is valid. The second is where a mask or padding hides the pixel.
    """
    matrices, intrinsics, optics, masks = _arrays(calibration, points)
    ray_from_ego = _inverse(matrices) if calibration.placement == BY_POSE else matrices
    x, y, z = _applied(ray_from_ego, points).unbind(-1)
    if optics is None:
        a, b, valid = x / z.clamp(min=TINY), y / z.clamp(min=TINY), z > TINY
    else:
        a, b, valid = Lenses(optics[:, :, None, None]).project(x, y, z)
    pixels = torch.stack([a, b], dim=-1)
    if intrinsics is not None:
        pixels = _applied(intrinsics, pixels)
    valid = valid & pixels.isfinite().all(-1)
    pixels, (height, width) = _finite(pixels), calibration.image_shape
    u, v = pixels.unbind(-1)
    hidden = torch.zeros_like(valid)
    if optics is not None:
        left, top, right, bottom = optics[:, :, None, None, WINDOW].unbind(-1)
        hidden = (u < left) | (u >= right) | (v < top) | (v >= bottom)
    if masks is not None:
        index = (v + 0.5).clamp(0, height - 1).long() * width + (u + 0.5).clamp(0, width - 1).long()
        shown = masks.flatten(2).take_along_dim(index.flatten(2), dim=2)
        hidden = hidden | (torch.unflatten(shown, 2, points.shape[:2]) == 0)
    return pixels, valid, hidden & (u < width - 0.5) & (v < height - 0.5)


def _arrays(
    calibration: Calibration, like: Tensor
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    if calibration.placement == BY_HOMOGRAPHY:
        raise Error("the cameras are placed by homographies, but this model needs their poses")
    matrices, intrinsics, optics, masks = calibration.arguments(like)[:4]
    return matrices, intrinsics, optics, masks


def _applied(affine: Tensor, points: Tensor) -> Tensor:
    affine = affine[:, :, None, None]
    return (affine[..., :-1] * points[..., None, :]).sum(-1) + affine[..., -1]


def _inverse(affine: Tensor) -> Tensor:
    """Of (..., 3, 4) maps, which may scale and mirror."""
    columns = affine[..., :3].mT
    adjugate = torch.linalg.cross(columns.roll(-1, -2), columns.roll(-2, -2))
    linear = adjugate / (adjugate[..., :1, :] * columns[..., :1, :]).sum(-1, keepdim=True)
    return torch.cat([linear, -(linear * affine[..., None, :, 3]).sum(-1, keepdim=True)], dim=-1)


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 0, 0)
