"""Choosing a picture's extent and cell from its rig."""

import math

import numpy as np

from fastbev.errors import Error
from fastbev.geometry import Camera, Grid, Rig, checks
from fastbev.geometry.checks import Floats

Interval = tuple[float, float]

LONGEST_SIDE = 1200  # pixels
# Ground is worth showing until one pixel stretches over this much of the camera's height.
STRETCH_LIMIT = 1 / 6
PROBES = 96  # along each side of an image


def fit_grid(
    rig: Rig, x: Interval | None = None, y: Interval | None = None, cell: float | None = None
) -> Grid:
    """A grid with what is given, and with the rest chosen to show the ground that is seen well.

    Without a cell, a given extent grows by less than one cell where it must.
    """
    x = None if x is None else checks.interval("x", x)
    y = None if y is None else checks.interval("y", y)
    wanted_x, wanted_y = (x, y) if x and y else _well_seen_extent(rig)
    wanted_x, wanted_y = x or wanted_x, y or wanted_y
    if cell is not None:
        cell = checks.positive("cell", cell)
        return Grid(x or _whole_cells(wanted_x, cell), y or _whole_cells(wanted_y, cell), cell)
    cell = _round_up(max(high - low for low, high in (wanted_x, wanted_y)) / LONGEST_SIDE)
    return Grid(_whole_cells(wanted_x, cell), _whole_cells(wanted_y, cell), cell)


def _well_seen_extent(rig: Rig) -> tuple[Interval, Interval]:
    points = np.concatenate([_well_seen_ground(camera) for camera in rig])
    if not len(points):
        raise Error("no camera sees the ground: check the rig's poses")
    if rig.footprint is not None:
        points = np.concatenate([points, np.transpose([rig.footprint.x, rig.footprint.y])])
    step = _round_up(float(np.ptp(points, axis=0).max()) / 50)
    low, high = np.floor(points.min(axis=0) / step), np.floor(points.max(axis=0) / step) + 1
    return (low[0] * step, high[0] * step), (low[1] * step, high[1] * step)


def _well_seen_ground(camera: Camera) -> Floats:
    columns, rows = (np.linspace(0, size - 1, PROBES) for size in (camera.width, camera.height))
    points, hit = camera.ground_points(np.stack(np.meshgrid(columns, rows), axis=-1))
    points = points[hit]
    distance = np.linalg.norm(camera.rays_to(points), axis=-1)
    # Three rays to the corners of a unit triangle on the ground enclose the camera's height.
    height = abs(np.linalg.det(camera.rays_to([[0, 0, 0], [1, 0, 0], [0, 1, 0]])))
    # A pixel stretches over distance^2 / (height * focal length).
    reach = height * math.sqrt(STRETCH_LIMIT * camera.lens.pixels_per_radian[1])
    return points[distance <= max(reach, 2 * distance.min(initial=math.inf)), :2]


def _whole_cells(extent: Interval, cell: float) -> Interval:
    low, high = map(float, extent)  # NumPy would warn of an overflow that Grid then refuses
    return low, low + max(float(np.ceil((high - low) / cell - 1e-6)), 1) * cell


def _round_up(value: float) -> float:
    """The next of 1, 2, 2.5 and 5 times a power of ten."""
    power = math.floor(math.log10(max(value, 1e-9)))
    steps = (float(f"{digits}e{power}") for digits in (1, 2, 2.5, 5, 10))
    return next(step for step in steps if step >= value)
