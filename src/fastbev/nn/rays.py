"""A Calibration's geometry in PyTorch: pixels to rays, and points to pixels."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.ops.calibration import BY_HOMOGRAPHY, Calibration
from fastbev.ops.lenses import Cameras, Lenses, pixel_centres


class Rays(NamedTuple):
    """In the ego frame. A point at a splat's depth d is `origins + d * directions`."""

    origins: Tensor  # (B, N, 1, 1, 3)
    directions: Tensor  # (B, N, h, w, 3)
    spacing: Tensor  # (B, N, 1, 1): the metres between neighbouring rays at depth 1


class FeatureRays(nn.Module):
    """`ideal_lenses` promises pinholes with no distortion, unless a calibration knows better."""

    def __init__(self, ideal_lenses: bool = False) -> None:
        super().__init__()
        self.ideal_lenses = ideal_lenses

    def forward(self, calibration: Calibration, shape: tuple[int, int], like: Tensor) -> Rays:
        return feature_rays(
            calibration, shape, like, self.ideal_lenses and not calibration.distorted
        )


def feature_rays(
    calibration: Calibration, shape: tuple[int, int], like: Tensor, ideal: bool = False
) -> Rays:
    """Through the pixels of (h, w) maps. `ideal` promises pinholes with no distortion.

    Pixels that have no ray, and cameras that see nothing, get finite values of no meaning.
    """
    cameras, (rows, columns) = _cameras(calibration, like), shape
    x, y = cameras.plane(*pixel_centres(shape, *calibration.image_shape, like))
    if cameras.optics is None or ideal:
        rays = torch.stack([x, y, torch.ones_like(x)], dim=-1)
    else:
        rays = Lenses(cameras.optics).rays(x, y)
    origins, directions = map(_finite, cameras.in_ego(rays))
    row, column = max(rows // 2, 1), columns // 2
    middle = directions[:, :, row - 1 : row + 1, column : column + 1]
    spacing = (middle[:, :, -1:] - middle[:, :, :1]).square().sum(-1).sqrt().clamp(min=1e-4)
    return Rays(origins, directions, spacing)


def project_points(calibration: Calibration, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Ego points (Q, A, 3) to pixels (B, N, Q, A, 2), and two flags (B, N, Q, A).

    The first is where the lens is valid. The second is where a mask or padding hides the pixel.
    """
    cameras = _cameras(calibration, points)
    pixels, valid = cameras.project(points)
    valid = valid & pixels.isfinite().all(-1)
    pixels, (height, width) = _finite(pixels), calibration.image_shape
    u, v = pixels.unbind(-1)
    return pixels, valid, cameras.hides(u, v) & (u < width - 0.5) & (v < height - 0.5)


def _cameras(calibration: Calibration, like: Tensor) -> Cameras:
    if calibration.placement == BY_HOMOGRAPHY:
        raise Error("the cameras are placed by homographies, but this model needs their poses")
    return Cameras(*calibration.arguments(like))


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 0, 0)
