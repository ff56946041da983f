"""Lens models: rays in the camera frame to pixels, and back.

A new model is one subclass of Lens, listed in LENSES.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.geometry.checks import MAX_MAGNITUDE, Bools, Floats

_ROUND_TRIP_PIXELS = 1e-4  # a pixel has a ray if that ray projects back this near

_NEWTON_STEPS = 40
_CONVERGED = 1e-13

# Calibration often leaves a pole beside a zero, which cancel but for a thin ring. These say how far
# from the zero the ring and its pole may be, as a share of the squared radius.
RING_REACH, _RING_POLE = 0.2, 0.005

_TABLE_SIZE = 4096  # of the table that gives Newton's method its start

_Offset = tuple[Floats, Floats, Bools]  # right and down in focal lengths, and where that holds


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
    def _distort(self, x: Floats, y: Floats, z: Floats, angle: Floats) -> _Offset:
        """A ray's offset from the centre in focal lengths, and any further condition on it."""

    @abstractmethod
    def _undistort(self, right: Floats, down: Floats) -> Floats:
        """Unit rays (n, 3) for n offsets. Wrong ones are found by projecting them back."""


def _positive_roots(polynomial: Floats) -> list[float]:
    """In rising order. Powers fall, and the constant term is 1."""
    # Solving for the reciprocal keeps a tiny leading coefficient from spoiling the roots.
    roots = np.roots(polynomial[::-1])
    real = roots.real[(np.abs(roots.imag) <= 1e-7 * np.abs(roots)) & (roots.real > 0)]
    return sorted(1 / float(root) for root in real)


def _first_root(polynomial: Floats) -> float:
    return min(_positive_roots(polynomial), default=math.inf)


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
        folds = [
            r2
            for r2 in _positive_roots(slope)
            if not (_near_root(top, r2, RING_REACH) and _near_root(bottom, r2, RING_REACH))
        ]
        poles = [r2 for r2 in _positive_roots(bottom) if not _near_root(top, r2, _RING_POLE)]
        return math.atan(math.sqrt(min(folds + poles, default=math.inf)))

    def _distort(self, x: Floats, y: Floats, z: Floats, angle: Floats) -> _Offset:
        if not any(self.distortion):
            return x / z, y / z, z > 0
        (right, down, *_), sound = self._with_jacobian(x / z, y / z)
        return right, down, (z > 0) & sound

    def _with_jacobian(self, x: Floats, y: Floats) -> tuple[Floats, Bools]:
        """Stacks the distorted point and the entries xx, xy, yy of its symmetric Jacobian.

        The flag is false where the image folds, or stretches towards a ring's pole.
        """
        p1, p2 = self._all_coefficients[2:4]
        top, bottom = self._radial_polynomials
        r2 = x * x + y * y
        divisor = np.polyval(bottom, r2)
        radial = np.polyval(top, r2) / divisor
        slope = np.polyval(np.polyder(top), r2) - radial * np.polyval(np.polyder(bottom), r2)
        slope = 2 * slope / divisor
        state = np.stack(
            [
                x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x),
                y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y),
                radial + slope * x * x + 2 * p1 * y + 6 * p2 * x,
                slope * x * y + 2 * p1 * x + 2 * p2 * y,
                radial + slope * y * y + 6 * p1 * y + 2 * p2 * x,
            ]
        )
        xx, xy, yy = state[2:]
        in_ring = (2 * r2 * slope > radial) & _near_root(top, r2, RING_REACH)
        return state, (xx > 0) & (xx * yy > xy * xy) & ~in_ring

    def _undistort(self, right: Floats, down: Floats) -> Floats:
        x, y = self._solve(right, down) if any(self.distortion) else (right, down)
        length = np.sqrt(x * x + y * y + 1)
        return np.stack([x / length, y / length, 1 / length], axis=-1)

    def _solve(self, right: Floats, down: Floats) -> tuple[Floats, Floats]:
        """Newton's method from the centre. A step is halved until it stays inside the fold."""
        x, y, step = np.zeros_like(right), np.zeros_like(down), np.ones_like(right)
        fold_radius = math.tan(self._fold_angle)
        state, _ = self._with_jacobian(x, y)
        left = np.arange(right.size)
        for _ in range(_NEWTON_STEPS):
            miss = np.hypot(right[left] - state[0, left], down[left] - state[1, left])
            left, miss = left[miss > _CONVERGED], miss[miss > _CONVERGED]
            at_x, at_y, xx, xy, yy = state[:, left]
            miss_x, miss_y = right[left] - at_x, down[left] - at_y
            scale = step[left] / (xx * yy - xy * xy)
            new_x = x[left] + scale * (yy * miss_x - xy * miss_y)
            new_y = y[left] + scale * (xx * miss_y - xy * miss_x)
            new_state, good = self._with_jacobian(new_x, new_y)
            good &= np.hypot(new_x, new_y) < fold_radius
            good &= np.hypot(right[left] - new_state[0], down[left] - new_state[1]) < miss
            taken = left[good]
            x[taken], y[taken], state[:, taken] = new_x[good], new_y[good], new_state[:, good]
            step[left] = np.where(good, 1.0, step[left] / 2)
        return x, y


def _near_root(polynomial: Floats, r2: Floats | float, share: float) -> Bools:
    """Whether a step of Newton's method from r2 is shorter than that share of it."""
    value, slope = np.polyval(polynomial, r2), np.polyval(np.polyder(polynomial), r2)
    return np.asarray(np.abs(value) < share * r2 * np.abs(slope))


class _Angular(Lens):
    """A lens whose radius in the image is a polynomial in the angle from the axis."""

    @abstractmethod
    def _radius(self, angle: Floats) -> Floats:
        """In focal lengths."""

    @abstractmethod
    def _slope(self, angle: Floats) -> Floats:
        """d radius / d angle."""

    def _distort(self, x: Floats, y: Floats, z: Floats, angle: Floats) -> _Offset:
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
        return min(math.sqrt(_first_root(self._polynomials[1])), math.pi)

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
        return min(_first_root(np.polyder(self._polynomial) / self._slope_on_axis), math.pi)

    def _radius(self, angle: Floats) -> Floats:
        return np.asarray(np.polyval(self._polynomial, angle))

    def _slope(self, angle: Floats) -> Floats:
        return np.asarray(np.polyval(np.polyder(self._polynomial), angle))


@dataclass(frozen=True)
class _Spherical(Lens):
    """A lens that puts a ray on the unit sphere, and looks at it from `xi` behind the centre."""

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

    def _distort(self, x: Floats, y: Floats, z: Floats, angle: Floats) -> _Offset:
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

    def _distort(self, x: Floats, y: Floats, z: Floats, angle: Floats) -> _Offset:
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


# In the order of the C API's enum.
LENSES: dict[str, type[Lens]] = {
    lens.model: lens for lens in (Pinhole, Fisheye, Unified, DoubleSphere, Polynomial)
}
_KEYWORDS = dict.fromkeys(name for lens in LENSES.values() for name in lens.keywords)


def lens_from_entry(entry: Mapping[str, Any]) -> Lens:
    """From a rig file's keys: `model`, then the lens's fields. None stands for a missing one."""
    values = {name: value for name, value in entry.items() if value is not None}
    model = values.pop("model")
    kind = LENSES.get(model.lower())
    if kind is None:
        raise Error(f"lens.model is {checks.shown(model)}, expected one of {', '.join(LENSES)}")
    for name in _KEYWORDS:
        if (name in values) != (name in kind.keywords):
            raise Error(f"a {kind.model} lens {'has no' if name in values else 'needs'} {name}")
    return kind(**values)
