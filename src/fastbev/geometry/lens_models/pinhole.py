"""The pinhole lens and its distortion."""

import math
from functools import cached_property

import numpy as np

from fastbev.geometry.checks import Bools, Floats
from fastbev.geometry.lens_models.base import Lens, positive_roots

_NEWTON_STEPS = 40
_CONVERGED = 1e-13

# Calibration often leaves a pole beside a zero, which cancel but for a thin ring. These say how far
# from the zero the ring and its pole may be, as a share of the squared radius.
RING_REACH, _RING_POLE = 0.2, 0.005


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
            for r2 in positive_roots(slope)
            if not (_near_root(top, r2, RING_REACH) and _near_root(bottom, r2, RING_REACH))
        ]
        poles = [r2 for r2 in positive_roots(bottom) if not _near_root(top, r2, _RING_POLE)]
        return math.atan(math.sqrt(min(folds + poles, default=math.inf)))

    def _distort(
        self, x: Floats, y: Floats, z: Floats, angle: Floats
    ) -> tuple[Floats, Floats, Bools]:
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
