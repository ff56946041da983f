"""Marking what no camera sees, so that it cannot be taken for dark ground."""

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev.data.images import Image
from fastbev.geometry import Footprint, Grid

BACKGROUND = (30, 34, 42)
HATCH = (50, 56, 68)
BODY = (214, 219, 227)
ARROW = (70, 80, 98)
HATCH_PERIOD = 12  # pixels
CORNER = 0.22  # radius, as a share of the vehicle's shorter side
_SHIFT = 4  # bits of a pixel in OpenCV's coordinates


def mark_unseen(
    picture: Image, seen: NDArray[np.bool_], grid: Grid, footprint: Footprint | None
) -> Image:
    """A copy with unseen pixels hatched and the vehicle drawn. Seen pixels are never covered."""
    rows, columns = np.indices((HATCH_PERIOD, HATCH_PERIOD))
    tile = np.where((rows + columns)[..., None] % HATCH_PERIOD < 2, HATCH, BACKGROUND)
    growth = [(0, size) for size in seen.shape] + [(0, 0)]
    marks = np.pad(tile.astype(np.uint8), growth, "wrap")[: len(seen), : seen.shape[1]].copy()
    if footprint is not None:
        _draw_vehicle(marks, grid, footprint)
    np.copyto(marks, picture, where=seen[..., None])
    return marks


def _draw_vehicle(canvas: Image, grid: Grid, footprint: Footprint) -> None:
    def fill(outline: NDArray[np.float64], color: tuple[int, int, int]) -> None:
        pixels = ((grid.x[1], grid.y[1]) - outline)[:, ::-1] / grid.cell - 0.5
        fixed = np.rint(pixels * 2**_SHIFT).clip(-(2**30), 2**30).astype(np.int32)
        cv2.fillPoly(canvas, [fixed], color, cv2.LINE_AA, _SHIFT)

    centre = np.mean([footprint.x, footprint.y], axis=1)
    half = np.ptp([footprint.x, footprint.y], axis=1) / 2
    radius = 2 * CORNER * half.min()
    angles = (np.arange(64) + 0.5) * np.pi / 32
    around = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    fill(centre + np.sign(around) * (half - radius) + around * radius, BODY)
    arrow = np.array([(0.6, 0.0), (-0.5, 0.45), (-0.25, 0.0), (-0.5, -0.45)])
    fill(centre + arrow * half.min(), ARROW)
