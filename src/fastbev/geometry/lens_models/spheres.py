"""Lenses that put a ray on the unit sphere, and look at it from `xi` behind the centre."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.geometry.checks import Bools, Floats
from fastbev.geometry.lens_models.base import Lens
from fastbev.geometry.lens_models.pinhole import Pinhole


@dataclass(frozen=True)
class _Spherical(Lens):
    xi: float = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.assign(self, xi=checks.number("xi", self.xi))
        if self.xi <= -1:
            raise Error(f"xi is {self.xi:g}, expected more than -1")

    @property
    def _slope_on_axis(self) -> float:
        return 1 / (1 + self.xi)

    def _angle_before_shift(self, angle: float) -> float:
        """Of the ray that is seen at `angle` from behind the centre, or of the sphere's outline."""
        if self.xi * math.sin(min(angle, math.pi / 2)) >= 1:
            return math.acos(-1 / self.xi)
        return angle + math.asin(self.xi * math.sin(angle))


@dataclass(frozen=True)
class Unified(_Spherical):
    """Mei's model: OpenCV's omnidir module, and Kalibr's omni with or without radtan."""

    model = "unified"
    coefficients = ("k1", "k2", "p1", "p2")
    keywords = ("xi",)

    @cached_property
    def _pinhole(self) -> Pinhole:
        return Pinhole(1, 1, 0, 0, self.distortion)

    @cached_property
    def _fold_angle(self) -> float:
        return self._angle_before_shift(self._pinhole.max_angle)

    def _distort(
        self, x: Floats, y: Floats, z: Floats, angle: Floats
    ) -> tuple[Floats, Floats, Bools]:
        return self._pinhole._distort(x, y, z + self.xi * _length(x, y, z), angle)

    def _undistort(self, right: Floats, down: Floats) -> Floats:
        return _onto_sphere(self._pinhole._undistort(right, down), self.xi)


@dataclass(frozen=True)
class DoubleSphere(_Spherical):
    """The model of Usenko, Demmel and Cremers: Kalibr's and Basalt's ds."""

    distortion: tuple[float, ...] = field(default=(), kw_only=True)
    alpha: float = field(kw_only=True)

    model = "double_sphere"
    coefficients = ()
    keywords = ("xi", "alpha")

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.assign(self, alpha=checks.number("alpha", self.alpha))
        if not 0 <= self.alpha <= 1:
            raise Error(f"alpha is {self.alpha:g}, expected 0 to 1")

    @cached_property
    def _fold_angle(self) -> float:
        least, most = sorted([self.alpha, 1 - self.alpha])
        return self._angle_before_shift(math.acos(-least / most))

    def _distort(
        self, x: Floats, y: Floats, z: Floats, angle: Floats
    ) -> tuple[Floats, Floats, Bools]:
        z = z + self.xi * _length(x, y, z)
        depth = self.alpha * _length(x, y, z) + (1 - self.alpha) * z
        return x / depth, y / depth, depth > 0

    def _undistort(self, right: Floats, down: Floats) -> Floats:
        alpha, r2 = self.alpha, right * right + down * down
        z = (1 - alpha * alpha * r2) / (alpha * np.sqrt(1 - (2 * alpha - 1) * r2) + 1 - alpha)
        seen = np.stack([right, down, z], axis=-1) / _length(right, down, z)[:, None]
        return _onto_sphere(seen, self.xi)


def _length(x: Floats, y: Floats, z: Floats) -> Floats:
    return np.asarray(np.sqrt(x * x + y * y + z * z))


def _onto_sphere(seen: Floats, xi: float) -> Floats:
    """Where unit rays (n, 3) from `xi` behind the centre leave the unit sphere."""
    x, y, z = seen.T
    reach = xi * z + np.sqrt(1 - xi * xi * (x * x + y * y))
    return np.stack([reach * x, reach * y, reach * z - xi], axis=-1)
