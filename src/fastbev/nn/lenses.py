"""The lens models in PyTorch. Nothing branches on a value, so a rig may mix them."""

import math

import torch
from torch import Tensor

from fastbev.geometry.lens_models.pinhole import RING_REACH
from fastbev.geometry.lenses import LENSES

# In a Calibration's optics, as fastbev_camera_optics writes them.
_MODEL, _COEFFICIENTS, _MAX_ANGLE, WINDOW = 0, slice(1, 9), 9, slice(11, 15)
_NUMBERS = {name: number for number, name in enumerate(LENSES)}
_UNDISTORTION_STEPS = 8
TINY = 1e-6


class Lenses:
    """Of optics (..., 17). A pinhole is a unified lens and a double sphere with xi = alpha = 0."""

    def __init__(self, optics: Tensor) -> None:
        model, self._k = optics[..., _MODEL], optics[..., _COEFFICIENTS].unbind(-1)
        k, double = self._k, model == _NUMBERS["double_sphere"]
        self._max_angle = optics[..., _MAX_ANGLE]
        self._pinhole, unified = model == _NUMBERS["pinhole"], model == _NUMBERS["unified"]
        self._fisheye = model == _NUMBERS["fisheye"]
        self._angular = self._fisheye | (model == _NUMBERS["polynomial"])
        self._xi, self._alpha = k[4] * unified + k[0] * double, k[1] * double
        self._opencv = [each * (self._pinhole | unified) for each in k[:4]]
        self._opencv += [each * self._pinhole for each in k[4:]]

    def project(self, x: Tensor, y: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Rays to the plane that the focal lengths scale, and where the lens is valid."""
        across = x.hypot(y).clamp(min=TINY)
        angle = across.atan2(z)
        z = z + self._xi * across.hypot(z)
        z = z + self._alpha * (across.hypot(z) - z)
        a, b = x / z.clamp(min=TINY), y / z.clamp(min=TINY)
        valid = (((z > TINY) & self._unfolded(a, b)) | self._angular) & (angle <= self._max_angle)
        factor, right, down = self._distortion(a, b)
        scale = angle * self._per_radian(angle) / across
        a = torch.where(self._angular, x * scale, a * factor + right)
        return a, torch.where(self._angular, y * scale, b * factor + down), valid

    def rays(self, a: Tensor, b: Tensor) -> Tensor:
        """(..., 3) at depth 1, by fixed-point iteration: close enough for targets and priors."""
        radius = a.hypot(b).clamp(min=TINY)
        x, y, angle = a, b, radius / torch.where(self._fisheye, 1, self._k[0])
        for _ in range(_UNDISTORTION_STEPS):
            factor, right, down = self._distortion(x, y)
            x, y = (a - right) / factor, (b - down) / factor
            angle = (radius / self._per_radian(angle)).clamp(0, math.pi)
        scale = angle.sin() / radius
        angular = torch.stack([a * scale, b * scale, angle.cos()], dim=-1)
        x, y = x.clamp(-100, 100), y.clamp(-100, 100)
        pinhole = torch.stack([x, y, torch.ones_like(x)], dim=-1)
        others = torch.where(self._angular[..., None], angular, self._onto_sphere(x, y))
        return torch.where(self._pinhole[..., None], pinhole, others)

    def _onto_sphere(self, x: Tensor, y: Tensor) -> Tensor:
        xi, alpha, s = self._xi, self._alpha, x * x + y * y
        divisor = alpha * (1 - (2 * alpha - 1) * s).clamp(min=0).sqrt() + 1 - alpha
        z = (1 - alpha * alpha * s) / divisor.clamp(min=TINY)
        square = s + z * z
        reach = (xi * z + (square - xi * xi * s).clamp(min=0).sqrt()) / square
        return torch.stack([reach * x, reach * y, reach * z - xi], dim=-1)

    def _distortion(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A pinhole's radial factor, and its tangential shifts."""
        k1, k2, p1, p2, k3, k4, k5, k6 = self._opencv
        s = x * x + y * y
        factor = (1 + s * (k1 + s * (k2 + s * k3))) / (1 + s * (k4 + s * (k5 + s * k6)))
        return factor, 2 * p1 * x * y + p2 * (s + 2 * x * x), 2 * p2 * x * y + p1 * (s + 2 * y * y)

    def _unfolded(self, x: Tensor, y: Tensor) -> Tensor:
        """Where a pinhole's distortion has a positive Jacobian, and is clear of a ring's pole."""
        k1, k2, p1, p2, k3, k4, k5, k6 = self._opencv
        s, factor = x * x + y * y, self._distortion(x, y)[0]
        rise, bottom = k1 + s * (2 * k2 + 3 * s * k3), 1 + s * (k4 + s * (k5 + s * k6))
        slope = (rise - factor * (k4 + s * (2 * k5 + 3 * s * k6))) / bottom
        in_ring = (4 * s * slope > factor) & ((factor * bottom).abs() < RING_REACH * s * rise.abs())
        xx = factor + 2 * x * x * slope + 2 * p1 * y + 6 * p2 * x
        yy = factor + 2 * y * y * slope + 2 * p2 * x + 6 * p1 * y
        return (xx > 0) & (xx * yy > 4 * (x * y * slope + p1 * x + p2 * y).square()) & ~in_ring

    def _per_radian(self, angle: Tensor) -> Tensor:
        """The radius over the angle, for a fisheye or a polynomial."""
        t, total = torch.where(self._fisheye, angle * angle, angle), self._k[-1]
        for coefficient in self._k[-2::-1]:
            total = coefficient + t * total
        return torch.where(self._fisheye, 1 + t * total, total)
