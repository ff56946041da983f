"""Lens models: rays in the camera frame to pixels, and back.

A new model is one subclass of Lens, listed in LENSES.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.geometry.checks import Bools, Floats
from fastbev.geometry.limits import MAX_MAGNITUDE

_ROUND_TRIP_PIXELS = 1e-4  # a pixel has a ray if that ray projects back this near
_TABLE_SIZE = 4096  # of the table that gives Newton's method its start
_NEWTON_STEPS = 40
_CONVERGED = 1e-13


@dataclass(frozen=True)
class Lens(ABC):
    """Focal lengths and centre in pixels, and optionally the full cone that the lens sees."""

    fx: float
    fy: float
    cx: float
    cy: float
    distortion: tuple[float, ...] = ()
    fov_deg: float | None = None

    model: ClassVar[str]
    coefficients: ClassVar[tuple[str, ...]]  # the names of `distortion`; missing ones are 0

    def __post_init__(self) -> None:
        name = f"{self.model} distortion ({' '.join(self.coefficients)})"
        checks.assign(
            self,
            fx=checks.positive("fx", self.fx),
            fy=checks.positive("fy", self.fy),
            cx=checks.number("cx", self.cx),
            cy=checks.number("cy", self.cy),
            distortion=checks.numbers(name, self.distortion, len(self.coefficients)),
            fov_deg=None if self.fov_deg is None else checks.positive("fov_deg", self.fov_deg),
        )
        if self.fov_deg is not None and self.fov_deg > 360:
            raise Error(f"fov_deg is {self.fov_deg:g}, expected at most 360")

    @property
    def max_angle(self) -> float:
        """Radians from the axis at which the field of view ends or the distortion folds back."""
        return min(self._fold_angle, self._half_fov)

    def project(self, rays: ArrayLike) -> tuple[Floats, Bools]:
        """Rays (..., 3) of any length to pixels (..., 2) and valid (...). Invalid rays give 0."""
        x, y, z = np.moveaxis(checks.vectors("rays", rays, 3), -1, 0)
        with np.errstate(all="ignore"):
            # Zero and non-finite rays turn into NaN here, and so fail every comparison.
            length = np.maximum(np.maximum(np.abs(x), np.abs(y)), np.abs(z))
            x, y, z = x / length, y / length, z / length
            angle = np.arctan2(np.hypot(x, y), z)
            right, down, valid = self._distort(x, y, z, angle)
            u, v = self.cx + self.fx * right, self.cy + self.fy * down
            valid = valid & (angle < self._fold_angle) & (angle <= self._half_fov)
            valid = np.asarray(valid & np.isfinite(u) & np.isfinite(v))
        return np.where(valid[..., None], np.stack([u, v], axis=-1), 0.0), valid

    def rays(self, pixels: ArrayLike) -> tuple[Floats, Bools]:
        """Pixels (..., 2) to unit rays (..., 3) and valid (...). Invalid pixels give 0."""
        pixels = checks.vectors("pixels", pixels, 2)
        u, v = pixels.reshape(-1, 2).T
        with np.errstate(all="ignore"):
            rays = self._undistort((u - self.cx) / self.fx, (v - self.cy) / self.fy)
            back, valid = self.project(rays)
            valid &= np.hypot(back[:, 0] - u, back[:, 1] - v) <= _ROUND_TRIP_PIXELS
            valid &= np.hypot(u, v) <= MAX_MAGNITUDE
        shape = pixels.shape[:-1]
        return np.where(valid[:, None], rays, 0.0).reshape(*shape, 3), valid.reshape(shape)

    @property
    def _half_fov(self) -> float:
        return math.pi if self.fov_deg is None else math.radians(self.fov_deg) / 2

    @property
    def _all_coefficients(self) -> tuple[float, ...]:
        return self.distortion + (0.0,) * (len(self.coefficients) - len(self.distortion))

    @property
    @abstractmethod
    def _fold_angle(self) -> float:
        """The angle from the axis at which the model stops being one-to-one."""

    @abstractmethod
    def _distort(
        self, x: Floats, y: Floats, z: Floats, angle: Floats
    ) -> tuple[Floats, Floats, Bools]:
        """A ray's offset from the centre in focal lengths, and any further condition on it."""

    @abstractmethod
    def _undistort(self, right: Floats, down: Floats) -> Floats:
        """Unit rays (n, 3) for n offsets. Wrong ones are found by projecting them back."""


class Pinhole(Lens):
    """OpenCV's standard model, with radial, tangential and rational distortion."""

    model = "pinhole"
    coefficients = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")

    @cached_property
    def _radial_polynomials(self) -> tuple[Floats, Floats]:
        """The numerator and denominator of the radial factor, in falling powers of r squared."""
        k1, k2, _, _, k3, k4, k5, k6 = self._all_coefficients
        return np.array([k3, k2, k1, 1.0]), np.array([k6, k5, k4, 1.0])

    @cached_property
    def _fold_angle(self) -> float:
        top, bottom = self._radial_polynomials
        twice_power = np.array([6, 4, 2, 0])
        # The numerator of d/dr [r top / bottom].
        slope = np.convolve(top * (twice_power + 1), bottom)
        slope = slope - np.convolve(top, bottom * twice_power)
        return math.atan(math.sqrt(min(_first_root(slope), _first_root(bottom))))

    def _distort(
        self, x: Floats, y: Floats, z: Floats, angle: Floats
    ) -> tuple[Floats, Floats, Bools]:
        if not any(self.distortion):
            return x / z, y / z, z > 0
        right, down, xx, xy, yy = self._with_jacobian(x / z, y / z)
        return right, down, (z > 0) & (xx > 0) & (xx * yy > xy * xy)

    def _with_jacobian(self, x: Floats, y: Floats) -> Floats:
        """Stacks the distorted point and the entries xx, xy, yy of its symmetric Jacobian."""
        p1, p2 = self._all_coefficients[2:4]
        top, bottom = self._radial_polynomials
        r2 = x * x + y * y
        divisor = np.polyval(bottom, r2)
        radial = np.polyval(top, r2) / divisor
        slope = np.polyval(np.polyder(top), r2) - radial * np.polyval(np.polyder(bottom), r2)
        slope = 2 * slope / divisor
        return np.stack(
            [
                x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x),
                y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y),
                radial + slope * x * x + 2 * p1 * y + 6 * p2 * x,
                slope * x * y + 2 * p1 * x + 2 * p2 * y,
                radial + slope * y * y + 6 * p1 * y + 2 * p2 * x,
            ]
        )

    def _undistort(self, right: Floats, down: Floats) -> Floats:
        x, y = self._solve(right, down) if any(self.distortion) else (right, down)
        length = np.sqrt(x * x + y * y + 1)
        return np.stack([x / length, y / length, 1 / length], axis=-1)

    def _solve(self, right: Floats, down: Floats) -> tuple[Floats, Floats]:
        """Newton's method from the centre. A step is halved until it stays inside the fold."""
        x, y, step = np.zeros_like(right), np.zeros_like(down), np.ones_like(right)
        fold_radius = math.tan(self._fold_angle)
        state = self._with_jacobian(x, y)
        left = np.arange(right.size)
        for _ in range(_NEWTON_STEPS):
            miss = np.hypot(right[left] - state[0, left], down[left] - state[1, left])
            left, miss = left[miss > _CONVERGED], miss[miss > _CONVERGED]
            at_x, at_y, xx, xy, yy = state[:, left]
            miss_x, miss_y = right[left] - at_x, down[left] - at_y
            scale = step[left] / (xx * yy - xy * xy)
            new_x = x[left] + scale * (yy * miss_x - xy * miss_y)
            new_y = y[left] + scale * (xx * miss_y - xy * miss_x)
            at_x, at_y, xx, xy, yy = new_state = self._with_jacobian(new_x, new_y)
            good = (np.hypot(new_x, new_y) < fold_radius) & (xx > 0) & (xx * yy > xy * xy)
            good &= np.hypot(right[left] - at_x, down[left] - at_y) < miss
            taken = left[good]
            x[taken], y[taken], state[:, taken] = new_x[good], new_y[good], new_state[:, good]
            step[left] = np.where(good, 1.0, step[left] / 2)
        return x, y


class Fisheye(Lens):
    """The Kannala-Brandt model, as in OpenCV's fisheye module but right beyond 90 degrees."""

    model = "fisheye"
    coefficients = ("k1", "k2", "k3", "k4")

    @cached_property
    def _polynomials(self) -> tuple[Floats, Floats]:
        """radius / angle and d radius / d angle, in falling powers of the angle squared."""
        factor = np.array([*self._all_coefficients[::-1], 1.0])
        return factor, factor * np.array([9, 7, 5, 3, 1])

    @cached_property
    def _fold_angle(self) -> float:
        return min(math.sqrt(_first_root(self._polynomials[1])), math.pi)

    def _radius(self, angle: Floats) -> Floats:
        return np.asarray(angle * np.polyval(self._polynomials[0], angle * angle))

    def _distort(
        self, x: Floats, y: Floats, z: Floats, angle: Floats
    ) -> tuple[Floats, Floats, Bools]:
        sideways = np.hypot(x, y)
        scale = np.where(sideways > 0, self._radius(angle) / sideways, 0.0)
        return x * scale, y * scale, np.isfinite(scale)

    def _undistort(self, right: Floats, down: Floats) -> Floats:
        radius = np.hypot(right, down)
        table = np.linspace(0, self._fold_angle * (1 - 1e-9), _TABLE_SIZE)
        angle = np.interp(radius, self._radius(table), table)
        for _ in range(4):
            slope = np.polyval(self._polynomials[1], angle * angle)
            angle = np.clip(angle - (self._radius(angle) - radius) / slope, 0, table[-1])
        scale = np.where(radius > 0, np.sin(angle) / radius, 0.0)
        return np.stack([right * scale, down * scale, np.cos(angle)], axis=-1)


LENSES: dict[str, type[Lens]] = {lens.model: lens for lens in (Pinhole, Fisheye)}


def _first_root(polynomial: Floats) -> float:
    """The least positive root, or infinity. Powers fall, and the constant term is 1."""
    # Solving for the reciprocal keeps a tiny leading coefficient from spoiling the roots.
    roots = np.roots(polynomial[::-1])
    real = roots.real[(np.abs(roots.imag) <= 1e-7 * np.abs(roots)) & (roots.real > 0)]
    return 1 / float(real.max()) if real.size else math.inf
