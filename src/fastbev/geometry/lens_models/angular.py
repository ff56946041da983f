"""Lenses whose radius in the image is a polynomial in the angle from the axis."""

import math
from abc import abstractmethod
from functools import cached_property

import numpy as np

from fastbev.errors import Error
from fastbev.geometry.checks import Bools, Floats
from fastbev.geometry.lens_models.base import Lens, first_root

_TABLE_SIZE = 4096  # of the table that gives Newton's method its start


class _Angular(Lens):
    @abstractmethod
    def _radius(self, angle: Floats) -> Floats:
        """In focal lengths."""

    @abstractmethod
    def _slope(self, angle: Floats) -> Floats:
        """d radius / d angle."""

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
            step = (self._radius(angle) - radius) / self._slope(angle)
            angle = np.clip(angle - step, 0, table[-1])
        scale = np.where(radius > 0, np.sin(angle) / radius, 0.0)
        return np.stack([right * scale, down * scale, np.cos(angle)], axis=-1)


class Fisheye(_Angular):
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
        return min(math.sqrt(first_root(self._polynomials[1])), math.pi)

    def _radius(self, angle: Floats) -> Floats:
        return np.asarray(angle * np.polyval(self._polynomials[0], angle * angle))

    def _slope(self, angle: Floats) -> Floats:
        return np.asarray(np.polyval(self._polynomials[1], angle * angle))


class Polynomial(_Angular):
    """The radius in focal lengths is k1 t + k2 t^2 + ... at the angle t, as in WoodScape."""

    model = "polynomial"
    coefficients = ("k1", "k2", "k3", "k4", "k5", "k6", "k7", "k8")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._slope_on_axis <= 0:
            raise Error(
                f"polynomial distortion has k1 = {self._slope_on_axis:g}, expected a positive "
                "value: the radius is k1 t + k2 t^2 + ... at the angle t"
            )

    @property
    def _slope_on_axis(self) -> float:
        return self._all_coefficients[0]

    @cached_property
    def _polynomial(self) -> Floats:
        """The radius, in falling powers of the angle."""
        return np.array([*self.distortion[::-1], 0.0])

    @cached_property
    def _fold_angle(self) -> float:
        return min(first_root(np.polyder(self._polynomial) / self._slope_on_axis), math.pi)

    def _radius(self, angle: Floats) -> Floats:
        return np.asarray(np.polyval(self._polynomial, angle))

    def _slope(self, angle: Floats) -> Floats:
        return np.asarray(np.polyval(np.polyder(self._polynomial), angle))
