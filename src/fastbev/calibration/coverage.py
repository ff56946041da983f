"""What ground a rig sees, and where it is blind."""

import math
from dataclasses import dataclass, field

import numpy as np

from fastbev.calibration.mounts import mount
from fastbev.calibration.overlaps import on_ground
from fastbev.geometry import Grid, Rig
from fastbev.geometry.checks import Bools, Floats

DIRECTIONS = (
    "front",
    "front left",
    "left",
    "back left",
    "back",
    "back right",
    "right",
    "front right",
)
CELLS = 420  # along each side
# In camera heights.
MAPPED, SEARCHED = 7.0, 100.0


@dataclass(frozen=True, eq=False)
class Coverage:
    """Shares are of the grid's ground outside the footprint. `views` is (cameras, Y, X).

    `blind` is the metres from the footprint's edge to the first ground that is seen, or None if
    there is none, along lines from `centre`. Without a footprint it is measured from `centre`.
    """

    grid: Grid
    centre: tuple[float, float]
    seen: float
    seen_twice: float
    blind: dict[str, float | None]
    views: Bools = field(repr=False)


def measure_coverage(rig: Rig) -> Coverage:
    """Over a square around the vehicle that suits the cameras' height."""
    positions = np.array([mount(camera)[:3, 3] for camera in rig])
    height = max(float(np.median(np.abs(positions[:, 2]))), 0.05)
    if rig.footprint is None:
        centre, half = np.median(positions[:, :2], axis=0), np.zeros(2)
    else:
        sides = np.array([rig.footprint.x, rig.footprint.y])
        centre, half = sides.mean(axis=1), np.ptp(sides, axis=1) / 2
    steps = height * np.expm1(np.linspace(0, math.log1p(SEARCHED), 2000))
    ways = np.array([(math.cos(a), math.sin(a)) for a in np.arange(8) * math.pi / 4])
    edges = (half / np.maximum(np.abs(ways), 1e-12)).min(axis=1) if half.any() else np.zeros(8)
    ranges = edges[:, None] + steps
    seen = _views(rig, centre + ranges[..., None] * ways[:, None]).max(axis=0)
    blind = {
        direction: float(steps[max(row.argmax() - 1, 0)]) if row.any() else None
        for direction, row in zip(DIRECTIONS, seen, strict=True)
    }
    reach = MAPPED * height + half.max()
    if seen.any():  # a long lens starts far off, and a camera that looks down ends near
        reach = max(reach, 1.5 * ranges[seen].min())
        if seen[:, 1].all():
            reach = min(reach, 1.5 * ranges[seen].max())
    grid = _square(centre, float(reach))
    xy = grid.points()[0, ..., :2]
    views = _views(rig, xy)
    counts = views.sum(axis=0)
    if rig.footprint is not None:
        counts = counts[~rig.footprint.contains(xy)]
    shares = (float((counts >= least).sum() / max(counts.size, 1)) for least in (1, 2))
    return Coverage(
        grid, (float(centre[0]), float(centre[1])), next(shares), next(shares), blind, views
    )


def _views(rig: Rig, xy: Floats) -> Bools:
    points = on_ground(xy)
    return np.array([camera.project(points)[1] for camera in rig])


def _square(centre: Floats, reach: float) -> Grid:
    unit = 10.0 ** math.floor(math.log10(reach / 2))
    half = math.ceil(reach / unit) * unit
    x, y = np.round(centre / unit) * unit
    return Grid((x - half, x + half), (y - half, y + half), 2 * half / CELLS)
