"""How well a 3D box explains an observation, and how that changes with the box."""

import numpy as np

from fastbev.geometry.checks import Floats, Integers
from fastbev.label import classes
from fastbev.label.observations import BOTTOM, NEAR, TOP, Observations

# A state is the middle of the box's base, its heading, its size and its speed along the heading.
X, Y, Z, YAW, LENGTH, WIDTH, HEIGHT, SPEED = range(8)

POSE_NOISE = 0.002  # radians, of calibration, timing and odometry; opposite edges share it
LIDAR_NOISE = 0.15  # metres
_OUTLIERS, _OUTLIER_SCALE = 0.1, 4.0


class Reprojection:
    """Observations, each of an object of that class and counting by its weight."""

    def __init__(self, found: Observations, kinds: Integers, weights: Floats) -> None:
        self._normals, self._origin, self._weights = found.normals, found.origin, weights[:, None]
        self._power = classes.ROUNDNESS[kinds, None]
        self._shares = np.full((2, len(found), 5), 0.5)  # of length and width, at each plane
        self._shares[..., TOP] *= classes.ROOF[kinds].T
        self._shares[..., BOTTOM] *= classes.BASE[kinds].T
        self._measured = np.c_[np.ones((len(found), 4)), ~np.isnan(found.lidar_range)]
        self._lidar = np.nan_to_num(found.lidar_range)
        ones = np.ones((len(found), 1))
        self._noise = np.c_[found.noise**2 + POSE_NOISE**2, LIDAR_NOISE**2 * ones]
        self._hidden = np.c_[found.hidden, found.hidden.max(1).clip(0.2, 0.7)]
        size = classes.SIZE[kinds]
        self._depth = np.c_[np.tile(np.c_[size[:, 0] / 2, size[:, 2] / 3], 2), size[:, 0] / 3]
        self._near = np.c_[np.tile(0.6 * found.extent + 2 * POSE_NOISE, 2), size[:, 0] / 2]
        self._depth[:, :4] *= np.where(found.hidden == 1, 2, 1)

    def errors(self, states: Floats) -> tuple[Floats, Floats, Floats]:
        """How far each box sticks out beyond each plane (K, 5), its derivatives, and the range.

        That is in radians for the edges of the 2D box, and in metres for the lidar's.
        """
        nx, ny, nz = np.moveaxis(self._normals, 2, 0)
        cos, sin = np.cos(states[:, YAW, None]), np.sin(states[:, YAW, None])
        along, across = nx * cos + ny * sin, ny * cos - nx * sin
        a = abs(along) * self._shares[0] * states[:, LENGTH, None] + 1e-9
        b = abs(across) * self._shares[1] * states[:, WIDTH, None] + 1e-9
        powers = a**self._power, b**self._power
        reach = (powers[0] + powers[1]) ** (1 / self._power)
        by_a = reach * powers[0] / (powers[0] + powers[1])  # a times the derivative by a
        by_b, rise = reach - by_a, nz.clip(0)
        offset = states[:, :3] - self._origin
        error = (self._normals @ offset[..., None])[..., 0] + reach + rise * states[:, HEIGHT, None]
        error[:, NEAR] += self._lidar

        slopes = np.empty((len(states), 5, 7))
        slopes[..., :3], slopes[..., HEIGHT] = self._normals, rise
        slopes[..., LENGTH] = by_a / states[:, LENGTH, None]
        slopes[..., WIDTH] = by_b / states[:, WIDTH, None]
        slopes[..., YAW] = along * across * (by_a / (along**2 + 1e-9) - by_b / (across**2 + 1e-9))
        ranges = np.hypot(offset[:, :1], offset[:, 1:2]).clip(1)
        error[:, :4] /= ranges
        slopes[:, :4, :2] -= error[:, :4, None] * (offset[:, :2] / ranges)[:, None]
        slopes[:, :4] /= ranges[..., None]
        return error, slopes, ranges

    def linearised(self, states: Floats) -> tuple[Floats, Floats, Floats]:
        """Each negative log likelihood, with its gradient (K, 7) and Gauss-Newton Hessian."""
        error, slopes, ranges = self.errors(states)
        costs, weights = self._robust(error, ranges, self._noise)
        # Take the shared pose error out of each edge, and then out of each pair as a whole.
        weights[:, :4] /= 1 - (weights[:, :4] * POSE_NOISE**2).clip(0, 0.99)
        rows = np.concatenate([slopes, error[..., None]], 2)
        weighted = rows * weights[..., None]
        shift = weighted[:, :2] - weighted[:, 2:4]
        give = 1 / (POSE_NOISE**-2 + weights[:, :2] + weights[:, 2:4])
        left = np.concatenate([weighted, -shift * give[..., None]], 1) * self._weights[..., None]
        both = left.swapaxes(1, 2) @ np.concatenate([rows, shift], 1)
        return (costs * self._weights).sum(1), both[:, :7, 7], both[:, :7, :7]

    def agreement(self, states: Floats, covariances: Floats) -> Floats:
        """The log odds that each observation is of that box, and not of one that is merely near."""
        error, slopes, ranges = self.errors(states)
        noise = self._noise + ((slopes @ covariances[:, :7, :7]) * slopes).sum(2)
        by_chance = np.log(self._near / np.sqrt(noise)) * self._measured
        return np.asarray((by_chance - self._robust(error, ranges, noise)[0]).sum(1))

    def _robust(self, error: Floats, ranges: Floats, noise: Floats) -> tuple[Floats, Floats]:
        """An edge is where it seems, or is hidden so that the object goes on, or is wrong."""
        depth = self._depth.copy()
        depth[:, :4] /= ranges
        wide = noise + depth**2
        plain, wrong = 1 / noise, 1 / (_OUTLIER_SCALE**2 * noise)
        beyond = np.where(error > 0, 1 / wide, plain)
        half = -0.5 * error**2
        parts = (
            (1 - self._hidden) * np.exp(half * plain),
            self._hidden * 2 / (1 + np.sqrt(wide * plain)) * np.exp(half * beyond),
            _OUTLIERS / _OUTLIER_SCALE / (1 - 2 * half * wrong) * (1 - 0.8 * self._hidden),
        )
        total = parts[0] + parts[1] + parts[2]
        tail = 2 * wrong / (1 - 2 * half * wrong)
        weights = (parts[0] * plain + parts[1] * beyond + parts[2] * tail) / total
        return -np.log(total) * self._measured, weights * self._measured
