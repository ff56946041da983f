"""Gains and feathering."""

import cv2
import numpy as np
import pytest
from painted_road import photograph_road

from fastbev import Grid, Rig, SurroundView, builtin_rig
from fastbev.data import read_image
from fastbev.ops import twins

RIG = builtin_rig().map(lambda camera: camera.resize(320, 180))
GRID = Grid(x=(-13, 15), y=(-12, 11), cell=0.1)
GREY = {name: np.full((180, 320, 3), 140, np.uint8) for name in RIG.names}


@pytest.fixture(scope="module")
def road():
    return {camera.name: photograph_road(camera) for camera in RIG}


@pytest.fixture(scope="module")
def seen():
    return SurroundView(RIG, GRID).seen


def scaled(image, gains):
    return np.rint(image * np.array(gains)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("gains", [(0.6, 0.6, 0.6), (1.25, 1.0, 0.75)], ids=["dark", "tinted"])
def test_gains_even_out_one_odd_camera(render, seen, gains):
    images = GREY | {"front_left": scaled(GREY["front_left"], gains)}
    assert np.ptp(render(RIG, GRID, images, balance=False)[seen], axis=0).max() >= 35
    balanced = render(RIG, GRID, images)[seen]
    assert np.ptp(balanced, axis=0).max() <= 3
    assert np.abs(balanced.mean(axis=0) - 140).max() < 14


def test_gains_restore_a_darkened_view_of_a_road(render, road, seen):
    images = road | {"back": scaled(road["back"], 0.6)}
    true = render(RIG, GRID, road, balance=False)[seen]
    ratio = (render(RIG, GRID, images)[seen] / true)[true < 200]  # highlights are bent to white
    assert np.ptp(np.percentile(ratio, [1, 99])) < 0.05


def test_gains_leave_equal_cameras_alone(render, road):
    np.testing.assert_array_equal(render(RIG, GRID, GREY), render(RIG, GRID, GREY, balance=False))
    change = render(RIG, GRID, road).astype(int) - render(RIG, GRID, road, balance=False)
    assert np.abs(change).max() <= 3


@pytest.mark.parametrize("levels", [(0, 0), (0, 10), (255, 255)], ids=["black", "noisy", "dazzled"])
def test_a_covered_camera_does_not_wreck_the_others(render, seen, levels):
    blind = np.random.default_rng(0).integers(*levels, (180, 320, 3), np.uint8, endpoint=True)
    elsewhere = seen & ~SurroundView(RIG, GRID).seen_by(["front"])
    picture = render(RIG, GRID, GREY | {"front": blind})
    assert np.abs(picture[elsewhere].astype(int) - 140).max() <= 2


def test_gains_still_work_around_a_dropped_camera(render):
    images = GREY | {"front": None, "back": scaled(GREY["back"], 0.6)}
    remaining = SurroundView(RIG, GRID).seen_by(set(RIG.names) - {"front"})
    assert np.ptp(render(RIG, GRID, images)[remaining]) <= 4


@pytest.mark.parametrize("gains", [(0.5, 0.5, 0.5), (1.2, 1.3, 1.6)], ids=["dark", "blue"])
def test_gains_keep_highlights_apart_and_white_white(render, gains):
    def straight_behind(level):
        odd = scaled(GREY["back"], gains)
        odd[:, 140:180] = level  # far from any seam
        return render(RIG, GRID, GREY | {"back": odd})[-20, 120].astype(int)

    levels = np.array([straight_behind(level) for level in (180, 210, 240, 255)])
    assert (np.diff(levels, axis=0) > 0).all()
    assert (levels[-1] == 255).all()


def test_seams_are_feathered(render):
    images = GREY | {"front_left": scaled(GREY["front_left"], 0.3)}
    across_the_seam = render(RIG, GRID, images, balance=False)[5, :120, 0].astype(int)
    assert (across_the_seam[0], across_the_seam[-1]) == (42, 140)
    assert np.abs(np.diff(across_the_seam)).max() < 20


def test_no_bumper_shows_beside_the_fisheye_car(render, shared):
    folder = shared / "data/fisheye-car"
    rig, beside = Rig.load(folder / "rig.yaml"), Grid(x=(-2.0, -1.6), y=(1.2, 1.6), cell=0.05)
    images = {name: np.full((640, 960, 3), 255 * (name == "back"), np.uint8) for name in rig.names}
    assert render(rig, beside, images, balance=False).max() < 26


def test_the_fisheye_car_ghosts_less_than_a_mean(render, shared):
    folder = shared / "data/fisheye-car"
    rig, grid = Rig.load(folder / "rig.yaml"), Grid(x=(-5, 5), y=(-3, 3), cell=0.02)
    images = {camera.name: read_image(folder / f"{camera.name}.png", camera) for camera in rig}
    features = np.stack(list(images.values())).transpose(0, 3, 1, 2)[None]
    mean = twins.project(features, rig, grid)[0].T[::-1, ::-1]
    overlap = sum(camera.project(grid.points())[1] for camera in rig)[0].T[::-1, ::-1] > 1

    def half_tones(picture):
        """The pattern is black and white, so a doubled edge shows as grey."""
        grey = cv2.cvtColor(picture.astype(np.float32), cv2.COLOR_RGB2GRAY)[overlap]
        black, white = np.percentile(grey, [10, 90])
        return np.mean(np.abs((grey - black) / (white - black) - 0.5) < 0.2)

    assert half_tones(render(rig, grid, images)) < 0.75 * half_tones(mean)
