"""What every lens model has."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.geometry.checks import Bools, Floats
from fastbev.geometry.limits import MAX_MAGNITUDE

_ROUND_TRIP_PIXELS = 1e-4  # a pixel has a ray if that ray projects back this near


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
    keywords: ClassVar[tuple[str, ...]] = ()  # the names of the fields that this model adds

    def __post_init__(self) -> None:
        name = f"{self.model} distortion ({' '.join(self.coefficients) or 'it has none'})"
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

    @property
    def pixels_per_radian(self) -> tuple[float, float]:
        """Across and down, on the axis. Only a pinhole's and a fisheye's are fx and fy."""
        return self.fx * self._slope_on_axis, self.fy * self._slope_on_axis

    @property
    def parameters(self) -> tuple[float, ...]:
        """`distortion` as the C API and models keep it: any keywords follow all coefficients."""
        if not self.keywords:
            return self.distortion
        return self._all_coefficients + tuple(getattr(self, name) for name in self.keywords)

    @classmethod
    def of_parameters(
        cls,
        focal: Sequence[float],
        centre: Sequence[float],
        parameters: Sequence[float],
        fov_deg: float | None,
    ) -> "Lens":
        """Undoes `parameters`. Those left off the end are 0."""
        start, end = len(cls.coefficients), len(cls.coefficients) + len(cls.keywords)
        keywords = dict.fromkeys(cls.keywords, 0.0)
        keywords.update(zip(cls.keywords, parameters[start:end], strict=False))
        (fx, fy), (cx, cy), distortion = focal, centre, (*parameters[:start], *parameters[end:])
        return cls(fx, fy, cx, cy, distortion=distortion, fov_deg=fov_deg, **keywords)

    def entry(self) -> dict[str, Any]:
        """The lens as a rig file has it, which `lens_from_entry` undoes."""
        names = "model", "fx", "fy", "cx", "cy", *self.keywords
        entry = {name: getattr(self, name) for name in names}
        if self.distortion:
            entry["distortion"] = list(self.distortion)
        if self.fov_deg is not None:
            entry["fov_deg"] = self.fov_deg
        return entry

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
    def _slope_on_axis(self) -> float:
        """Focal lengths per radian."""
        return 1.0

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


def positive_roots(polynomial: Floats) -> list[float]:
    """In rising order. Powers fall, and the constant term is 1."""
    # Solving for the reciprocal keeps a tiny leading coefficient from spoiling the roots.
    roots = np.roots(polynomial[::-1])
    real = roots.real[(np.abs(roots.imag) <= 1e-7 * np.abs(roots)) & (roots.real > 0)]
    return sorted(1 / float(root) for root in real)


def first_root(polynomial: Floats) -> float:
    return min(positive_roots(polynomial), default=math.inf)
