"""A top view is to scale, whatever the lens."""

import numpy as np
import pytest
from rigs import aimed, lopsided_rig, wide_rig

from fastbev import Camera, Grid, Rig

CAMERAS = {c.lens.model: c for c in [*lopsided_rig(), *wide_rig()] if c.name != "roof"}
GRID = Grid(x=(0, 2), y=(0, 3), cell=0.02)
SQUARE = np.array([(0.4, 1.4), (1.2, 2.2)])


@pytest.mark.parametrize("model", CAMERAS)
def test_a_square_metre_measures_one_within_a_cell(render, model):
    # A wide lens is turned away, until the square's far corner is over 90 degrees off its axis.
    placed = aimed((-0.6, 0.9, 1.3), 25 if model == "pinhole" else -80, 40, 3)
    sample = CAMERAS[model].resize(640, 480)
    camera = Camera("one", 640, 480, sample.lens, placed)
    assert model == "pinhole" or camera.rays_to([0.4, 2.2, 0])[2] < -0.01
    points, hit = camera.ground_points(np.mgrid[:640, :480].T)
    white = hit & ((SQUARE[:, 0] <= points[..., :2]) & (points[..., :2] < SQUARE[:, 1])).all(-1)
    image = np.repeat(white[..., None], 3, axis=2).astype(np.uint8) * 255
    rows, columns = np.nonzero(render(Rig([camera]), GRID, {"one": image})[..., 0] > 127)
    # Forward is up and left is left.
    top, left, cells = 30, 40, 50
    edges = rows.min(), columns.min(), np.ptp(rows) + 1, np.ptp(columns) + 1
    assert edges == pytest.approx((top, left, cells, cells), abs=1)
    assert len(rows) * GRID.cell**2 == pytest.approx(1, abs=0.02)
