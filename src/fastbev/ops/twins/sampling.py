"""Which pixels feed which cell, and by how much."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastbev.errors import Error
from fastbev.geometry import Camera, Grid, Rig
from fastbev.geometry.camera import nearest
from fastbev.geometry.checks import Bools, Floats, Integers
from fastbev.ops.twins.blend import blend_weight

SAMPLINGS = ("bilinear", "nearest")
OVERLAPS = ("mean", "first", "last", "blend")
AMBIGUOUS_PIXELS = 1e-3
AMBIGUOUS_METRES = 1e-9  # from the footprint's edge, where pixels mean nothing


class Samples(NamedTuple):
    """Each (N, Z, Y, X). Coordinates are in the camera's map, clamped to it, whole for nearest."""

    x: Floats
    y: Floats
    weight: Floats  # sums to 1 over the cameras of a seen cell; 0 where a camera is not used


class Taps(NamedTuple):
    """The projection as a sparse matrix. Entries with the same cell and pixel add up."""

    cell: Integers  # (z * Y + i) * X + j
    pixel: Integers  # (n * h + row) * w + column
    weight: Floats


def samples(
    rig: Rig,
    grid: Grid,
    map_shapes: Sequence[tuple[int, int]],
    sampling: str = "bilinear",
    overlap: str = "mean",
) -> Samples:
    """Where each camera's map, of its (h, w) in `map_shapes`, is read for each cell."""
    if sampling not in SAMPLINGS:
        raise Error(f"sampling is {sampling!r}, expected one of {', '.join(SAMPLINGS)}")
    if overlap not in OVERLAPS:
        raise Error(f"overlap is {overlap!r}, expected one of {', '.join(OVERLAPS)}")
    if len(map_shapes) != len(rig):
        raise Error(f"got {len(map_shapes)} map shapes for {len(rig)} cameras")
    points = grid.points()
    x, y, weight = np.zeros((3, len(rig), *grid.shape))
    for n, (camera, (h, w)) in enumerate(zip(rig, map_shapes, strict=True)):
        pixels, seen = camera.project(points)
        column, row = _in_map(camera, pixels[seen], h, w).T
        x[n][seen] = nearest(column, w) if sampling == "nearest" else column.clip(0, w - 1)
        y[n][seen] = nearest(row, h) if sampling == "nearest" else row.clip(0, h - 1)
        weight[n][seen] = (
            blend_weight(camera, points[seen], pixels[seen]) if overlap == "blend" else 1
        )
    if overlap == "first":
        weight *= weight.cumsum(axis=0) == 1
    if overlap == "last":
        weight *= weight.cumsum(axis=0) == weight.sum(axis=0)
    total = weight.sum(axis=0)
    return Samples(x, y, weight / np.where(total > 0, total, 1))


def camera_taps(x: Floats, y: Floats, weight: Floats, w: int) -> Taps:
    """The taps of one camera's samples, with pixels counted from the start of its own map."""
    cell = np.flatnonzero(weight)
    x, y, weight = x.ravel()[cell], y.ravel()[cell], weight.ravel()[cell]
    left, top = x.astype(np.int64), y.astype(np.int64)
    parts = []
    for row, column in itertools.product((top, top + 1), (left, left + 1)):
        share = (1 - np.abs(y - row)) * (1 - np.abs(x - column))
        used = share > 0  # which leaves out whatever lies past the edge
        parts.append((cell[used], (row * w + column)[used], (weight * share)[used]))
    return Taps(*map(np.concatenate, zip(*parts, strict=True)))


def taps(
    rig: Rig,
    grid: Grid,
    feature_shape: tuple[int, int],
    sampling: str = "bilinear",
    overlap: str = "mean",
) -> Taps:
    """Every tap of non-zero weight, sorted by cell and then by pixel."""
    h, w = feature_shape
    x, y, weight = samples(rig, grid, [(h, w)] * len(rig), sampling, overlap)
    parts = [camera_taps(x[n], y[n], weight[n], w) for n in range(len(rig))]
    cell = np.concatenate([part.cell for part in parts])
    pixel = np.concatenate([part.pixel + n * h * w for n, part in enumerate(parts)])
    order = np.lexsort((pixel, cell))
    return Taps(cell[order], pixel[order], np.concatenate([part.weight for part in parts])[order])


def ambiguous(
    rig: Rig, grid: Grid, feature_shape: tuple[int, int], sampling: str = "bilinear"
) -> Bools:
    """(Z, Y, X): cells so near a tie or a border that rounding may settle them either way."""
    points = grid.points()
    result = np.zeros(grid.shape, bool)
    for camera in rig:
        pixels, seen = camera.project(points)
        rays = camera.rays_to(points)
        angle = np.arctan2(np.hypot(rays[..., 0], rays[..., 1]), rays[..., 2])
        focal = min(camera.lens.pixels_per_radian)
        at_rim = np.abs(angle - camera.lens.max_angle) * focal < AMBIGUOUS_PIXELS
        # An undistorted pinhole's rim is infinitely far outside its image.
        result |= at_rim & (camera.lens.model != "pinhole" or camera.lens.max_angle < np.pi / 2)

        projected = camera.lens.project(rays)[1]
        nudges = itertools.product((-AMBIGUOUS_PIXELS, AMBIGUOUS_PIXELS), repeat=2)
        shown = np.array([camera.shows(pixels[projected] + nudge) for nudge in nudges])
        result[projected] |= shown.any(axis=0) != shown.all(axis=0)

        if sampling == "nearest":
            from_tie = np.abs(_in_map(camera, pixels[seen], *feature_shape) % 1 - 0.5)
            result[seen] |= (from_tie < AMBIGUOUS_PIXELS).any(axis=-1)
    if rig.footprint is not None:
        nudges = itertools.product((-AMBIGUOUS_METRES, AMBIGUOUS_METRES), repeat=2)
        inside = np.array([rig.footprint.contains(points[0, ..., :2] + nudge) for nudge in nudges])
        result |= inside.any(axis=0) != inside.all(axis=0)
    return result


def _in_map(camera: Camera, pixels: Floats, h: int, w: int) -> Floats:
    return np.asarray((pixels + 0.5) * np.array([w / camera.width, h / camera.height]) - 0.5)
