"""The height of the ground around a drive, as a Gaussian process."""

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from fastbev.geometry.checks import Floats

# Metres of height, and over what distance: hills, the camber of a road, and kerbs.
_RELIEF = ((2.0, 100.0), (0.25, 20.0), (0.06, 4.0))
_WHEELS = np.array([[2.5, 1, 0], [2.5, -1, 0], [-0.5, 1, 0], [-0.5, -1, 0]])
_WHEEL_NOISE = 0.02
_MAX_PLACES = 60


class Ground:
    """Known under the vehicle's wheels, and from `points` (K, 3) with these `variances`."""

    def __init__(
        self, world_from_ego: Floats, points: Floats | None = None, variances: Floats | None = None
    ) -> None:
        places = world_from_ego[:, :3, 3]
        driven = np.r_[0, np.cumsum(np.linalg.norm(np.diff(places, axis=0), axis=1))]
        _, chosen = np.unique(driven // max(3.0, driven[-1] / _MAX_PLACES), return_index=True)
        wheels = _WHEELS @ world_from_ego[chosen, :3, :3].swapaxes(1, 2) + places[chosen, None]
        known, noise = wheels.reshape(-1, 3), np.full(4 * len(chosen), _WHEEL_NOISE**2)
        if points is not None and variances is not None:
            known, noise = np.r_[known, points], np.r_[noise, variances]
        self._known, self._level = known, places[:, 2].mean()
        self._inverse = np.linalg.inv(_covariance(known, known) + np.diag(noise))
        self._weights = self._inverse @ (known[:, 2] - self._level)
        self._path = KDTree(places[:, :2])
        self._headings = np.arctan2(world_from_ego[:, 1, 0], world_from_ego[:, 0, 0])

    def at(self, places: Floats) -> tuple[Floats, Floats]:
        """The height at each place (K, 2), and its variance."""
        between = _covariance(places, self._known)
        explained = ((between @ self._inverse) * between).sum(1)
        variance = sum(height**2 for height, _ in _RELIEF) - explained
        return between @ self._weights + self._level, variance.clip(0) + _WHEEL_NOISE**2

    def heading(self, places: Floats) -> Floats:
        """Of the vehicle where it came nearest, which is how the street runs."""
        return np.asarray(self._headings[self._path.query(places[:, :2])[1]])


def _covariance(a: Floats, b: Floats) -> Floats:
    squares = cdist(a[:, :2], b[:, :2], "sqeuclidean")
    terms = (h**2 * np.exp(np.maximum(squares / (-2 * reach**2), -30)) for h, reach in _RELIEF)
    return np.asarray(sum(terms))
