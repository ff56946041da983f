"""What is known of each class before any image is seen: its size, outline and way of moving."""

from typing import NamedTuple

import numpy as np

VEHICLE, CYCLE, PERSON, FIXTURE = range(4)  # a track's observations are all of one family


class Prior(NamedTuple):
    family: int
    size: tuple[float, float, float]  # length, width and height, in metres
    spread: tuple[float, float, float]  # their standard deviations
    roof: tuple[float, float] = (0.95, 0.9)  # the share of the length and width at the top
    base: tuple[float, float] = (0.7, 0.95)  # and where it touches the ground
    roundness: float = 1.1  # of its plan: 1 is a rectangle and 2 an ellipse


PRIORS = {
    "car": Prior(VEHICLE, (4.5, 1.85, 1.58), (0.35, 0.1, 0.15), (0.45, 0.7), roundness=1.25),
    "truck": Prior(VEHICLE, (6.0, 2.15, 2.4), (1.3, 0.25, 0.55), (0.7, 0.85)),
    "bus": Prior(VEHICLE, (11.0, 2.6, 3.3), (1.8, 0.15, 0.45)),
    "trailer": Prior(VEHICLE, (11.0, 2.6, 3.7), (3.0, 0.2, 0.6)),
    "construction_vehicle": Prior(VEHICLE, (6.5, 2.7, 3.1), (2.0, 0.5, 0.7), (0.5, 0.7)),
    "motorcycle": Prior(CYCLE, (2.0, 0.75, 1.35), (0.2, 0.12, 0.25), (0.3, 0.5), (0.7, 0.2), 1.6),
    "bicycle": Prior(CYCLE, (1.7, 0.55, 1.3), (0.12, 0.1, 0.3), (0.3, 0.5), (0.65, 0.1), 1.6),
    "pedestrian": Prior(PERSON, (0.65, 0.6, 1.72), (0.12, 0.1, 0.1), (0.3, 0.3), (0.7, 0.5), 2),
    "traffic_cone": Prior(FIXTURE, (0.4, 0.4, 0.75), (0.08, 0.08, 0.2), (0.1, 0.1), (1, 1), 2),
    "barrier": Prior(FIXTURE, (0.5, 2.3, 1.0), (0.15, 0.6, 0.15), (0.4, 1), (1, 1)),
}
NAMES = tuple(PRIORS)
FAMILY, SIZE, SPREAD, ROOF, BASE, ROUNDNESS = map(np.array, zip(*PRIORS.values(), strict=True))

# By family.
STANDING_SHARE = np.array([0.65, 0.7, 0.3, 1 - 1e-9])
SPEED = np.array([8.0, 4.0, 1.1, 0.1])  # m/s: the root mean square, of those that move
TOP_SPEED = np.array([40.0, 40.0, 1.1, 0.1])  # up to which a faster one is no surprise
ACCELERATION = np.array([1.3, 0.8, 0.25, 0.1])  # the change of speed in one second
TURNING = np.array([0.12, 0.2, 0.25, 0.1])  # radians: the change of heading in one second
