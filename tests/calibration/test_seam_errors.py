"""Misalignment on painted ground, against offsets that are known."""

from functools import cache

import numpy as np
import pytest
from calibration.planted import rig_of
from calibration.yard import fisheye_car, knocked, photograph
from rigs import by_homography

from fastbev import Error, Rig, pose
from fastbev.calibration import measure_seams, seams

CORNER = Rig(fisheye_car(360)[name] for name in ("front", "left"))
TWINS = rig_of(a=((0, 0.3, 1.2), 0, 30), b=((0, -0.3, 1.2), 0, 30)).map(
    lambda c: c.resize(240, 180)
)


@cache
def yard():
    return photograph(CORNER, 0, boxes=12)


def painted(rig, paint, wall=None):
    """`paint` gives the grey at (x, y). A wall at that x is painted by (4 z, y)."""
    images = {}
    for camera in rig:
        pixels = np.stack(np.meshgrid(np.arange(camera.width), np.arange(camera.height)), -1)
        points, hit = camera.ground_points(pixels)
        x, y, eye = points[..., 0], points[..., 1], camera.ego_from_camera[:3, 3]
        grey = paint(x, y)
        if wall:
            share = wall / np.maximum(x, wall)
            grey = np.where(
                x > wall, paint(4 * eye[2] * (1 - share), eye[1] + (y - eye[1]) * share), 99
            )
        images[camera.name] = np.where(hit, grey, 200).astype(np.uint8)[..., None].repeat(3, 2)
    return images


def waves(x, y):
    ways = np.random.default_rng(0).normal(0, 20, (16, 2))
    return 120 + 7 * sum(np.sin(a * x + b * y + a) for a, b in ways)


def shifted(rig, x, y):
    return Rig([rig[0], rig[1].moved(pose((x, y, 0)))])


@pytest.mark.parametrize("offset", [(0, 0), (0.03, -0.02), (-0.3, 0.4)])
def test_a_known_shift_is_measured_despite_exposure_and_boxes(offset):
    images = yard() | {"left": (255 * (yard()["left"] / 255) ** 0.6 * 0.5).astype(np.uint8)}
    (seam,) = measure_seams(shifted(CORNER, *offset).map(by_homography), images)
    assert (seam.cameras, seam.reason, seam.lines_only) == (("front", "left"), None, False)
    assert seam.error == pytest.approx(np.hypot(*offset), abs=0.01)
    assert np.median(seam.offsets, axis=0) == pytest.approx(offset, abs=0.01)


def test_turned_cameras_give_the_true_offset_at_each_point():
    rough = knocked(CORNER, 3)
    (seam,) = measure_seams(rough, yard())
    a, b = (
        np.linalg.solve(r.ground_homography, t.ground_homography)
        for r, t in zip(rough, CORNER, strict=True)
    )
    there = np.c_[seam.points, np.ones(len(seam.points))] @ (b @ np.linalg.inv(a)).T
    true = there[:, :2] / there[:, 2:] - seam.points
    assert seam.error > 0.1
    assert np.percentile(np.hypot(*(seam.offsets - true).T), 90) < 0.02


def test_lines_give_only_the_offset_across_them():
    images = painted(TWINS, lambda x, y: 90 + 120 * np.exp(-(((x - 2) / 0.08) ** 2)))
    (seam,) = measure_seams(shifted(TWINS, 0.1, 0.2), images)
    assert seam.lines_only
    assert seam.error == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize(
    ("paint", "wall", "reason"),
    [
        (lambda x, y: 100 + np.random.default_rng(1).normal(0, 1, x.shape), None, seams.PLAIN),
        (lambda x, y: 120 + 60 * np.sin(12 * x) * np.sin(12 * y), None, seams.REPEATS),
        (waves, 1.6, seams.RAISED),
    ],
    ids=["plain", "tiles", "wall"],
)
def test_it_says_why_it_cannot_tell(paint, wall, reason):
    (seam,) = measure_seams(TWINS, painted(TWINS, paint, wall))
    assert (seam.error, seam.reason, len(seam.points)) == (None, reason, 0)


def test_unrelated_or_missing_images_give_no_number():
    (seam,) = measure_seams(CORNER, yard() | {"left": yard()["front"]})
    assert (seam.error, seam.reason) == (None, seams.UNLIKE)
    assert measure_seams(CORNER, yard() | {"left": None})[0].reason == seams.NO_IMAGE


def test_bad_images_are_refused():
    front = yard()["front"]
    for left, message in ((front[1:], "360 x 239 pixels"), (front / 255, "not a uint8 array")):
        with pytest.raises(Error, match=message):
            measure_seams(CORNER, {"front": front, "left": left})
    with pytest.raises(Error, match=r"expected \['front', 'left'\]"):
        measure_seams(CORNER, {"front": front})
