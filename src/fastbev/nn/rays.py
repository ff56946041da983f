"""A Calibration's geometry in PyTorch: pixels to rays, and points to pixels.

There are no matrix products here, since autocast and TF32 would round them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastbev.errors import Error
from fastbev.ops.calibration import BY_HOMOGRAPHY, BY_POSE, Calibration

# In a Calibration's optics, as fastbev_camera_optics writes them.
_MODEL, _COEFFICIENTS, _MAX_ANGLE, _WINDOW = 0, slice(1, 9), 9, slice(11, 15)
_UNDISTORTION_STEPS = 8
_TINY = 1e-6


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
        rays = _undistorted(x, y, optics[:, :, None, None])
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
    valid = z > _TINY
    a, b = x / z.clamp(min=_TINY), y / z.clamp(min=_TINY)
    if optics is not None:
        lens = optics[:, :, None, None]
        fisheye, across = lens[..., _MODEL] != 0, x.hypot(y).clamp(min=_TINY)
        angle = across.atan2(z)
        valid = ((valid & _unfolded(a, b, lens)) | fisheye) & (angle <= lens[..., _MAX_ANGLE])
        factor, right, down = _distortion(a, b, lens)
        scale = angle * _fisheye_factor(angle, lens) / across
        a = torch.where(fisheye, x * scale, a * factor + right)
        b = torch.where(fisheye, y * scale, b * factor + down)
    pixels = torch.stack([a, b], dim=-1)
    if intrinsics is not None:
        pixels = _applied(intrinsics, pixels)
    valid = valid & pixels.isfinite().all(-1)
    pixels, (height, width) = _finite(pixels), calibration.image_shape
    u, v = pixels.unbind(-1)
    hidden = torch.zeros_like(valid)
    if optics is not None:
        left, top, right, bottom = optics[:, :, None, None, _WINDOW].unbind(-1)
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


def _distortion(x: Tensor, y: Tensor, lens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A pinhole's radial factor, and its tangential shifts."""
    k1, k2, p1, p2, k3, k4, k5, k6 = lens[..., _COEFFICIENTS].unbind(-1)
    s = x * x + y * y
    factor = (1 + s * (k1 + s * (k2 + s * k3))) / (1 + s * (k4 + s * (k5 + s * k6)))
    return factor, 2 * p1 * x * y + p2 * (s + 2 * x * x), 2 * p2 * x * y + p1 * (s + 2 * y * y)


def _unfolded(x: Tensor, y: Tensor, lens: Tensor) -> Tensor:
    """Where a pinhole's distortion, tangential terms included, has a positive Jacobian."""
    k1, k2, p1, p2, k3, k4, k5, k6 = lens[..., _COEFFICIENTS].unbind(-1)
    s, factor = x * x + y * y, _distortion(x, y, lens)[0]
    slope = k1 + s * (2 * k2 + 3 * s * k3) - factor * (k4 + s * (2 * k5 + 3 * s * k6))
    slope = slope / (1 + s * (k4 + s * (k5 + s * k6)))
    xx = factor + 2 * x * x * slope + 2 * p1 * y + 6 * p2 * x
    yy = factor + 2 * y * y * slope + 2 * p2 * x + 6 * p1 * y
    return (xx > 0) & (xx * yy > 4 * (x * y * slope + p1 * x + p2 * y).square())


def _fisheye_factor(angle: Tensor, lens: Tensor) -> Tensor:
    k1, k2, k3, k4 = lens[..., _COEFFICIENTS].unbind(-1)[:4]
    s = angle * angle
    return 1 + s * (k1 + s * (k2 + s * (k3 + s * k4)))


def _undistorted(a: Tensor, b: Tensor, lens: Tensor) -> Tensor:
    """By fixed-point iteration, which is close enough for targets and priors."""
    radius = a.hypot(b).clamp(min=_TINY)
    x, y, angle = a, b, radius
    for _ in range(_UNDISTORTION_STEPS):
        factor, right, down = _distortion(x, y, lens)
        x, y = (a - right) / factor, (b - down) / factor
        angle = (radius / _fisheye_factor(angle, lens)).clamp(0, math.pi)
    scale = angle.sin() / radius
    fisheye = torch.stack([a * scale, b * scale, angle.cos()], dim=-1)
    pinhole = torch.stack([x, y, torch.ones_like(x)], dim=-1).clamp(-100, 100)
    return torch.where(lens[..., _MODEL, None] != 0, fisheye, pinhole)


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 0, 0)
