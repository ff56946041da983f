"""The area that the vehicle itself covers."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fastbev.geometry import checks
from fastbev.geometry.checks import Bools


@dataclass(frozen=True)
class Footprint:
    """A closed rectangle, (min, max) metres in the ego frame, that hides points at every height."""

    x: tuple[float, float]
    y: tuple[float, float]

    def __post_init__(self) -> None:
        with checks.about("footprint"):
            checks.assign(self, x=checks.interval("x", self.x), y=checks.interval("y", self.y))

    def contains(self, xy: ArrayLike) -> Bools:
        """Whether each of the points (..., 2) is inside or on the edge."""
        x, y = np.moveaxis(checks.vectors("xy", xy, 2), -1, 0)
        return np.asarray((self.x[0] <= x) & (x <= self.x[1]) & (self.y[0] <= y) & (y <= self.y[1]))
