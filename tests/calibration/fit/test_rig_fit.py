import json
from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest
from calibration.yard import fisheye_car, knocked, photograph, tilt_errors, true_seam_errors
from numpy.testing import assert_allclose
from rigs import blotched_mask, by_homography

from fastbev import Error, data
from fastbev.calibration import GroundPoints, fit_rig, measure_seams
from fastbev.calibration.fit.matching import Exposures
from fastbev.calibration.fit.refinement import CHANCE, refine
from fastbev.calibration.overlaps import pyramid
from fastbev.data.recordings import read_moment
from fastbev.geometry import Rig, builtin_rig, pose

pytestmark = pytest.mark.filterwarnings("error")

CAR = fisheye_car(288)  # few pixels make it quicker, and no easier
CORNER = Rig([CAR["front"], CAR["left"]])
TILT = pose((0, 0, 0), cv2.Rodrigues(np.radians([0, 1.5, 0]))[0])


@cache
def yard(seed):
    return photograph(CAR, seed)


def positions(rig):
    return np.array([camera.ego_from_camera[:3, 3] for camera in rig])


def assert_fitted(rig, truth, reach=3.0):
    assert tilt_errors(rig, truth).max() < 0.2
    assert max(true_seam_errors(rig, truth, reach).values()) < 0.03


@pytest.mark.parametrize("seed", range(2))
def test_two_degrees_and_five_centimetres_are_undone(seed):
    rough = knocked(CAR, seed)
    assert max(true_seam_errors(rough, CAR).values()) > 0.2
    images = {name: pyramid(image) for name, image in yard(seed).items()}
    fit = refine(rough, [Exposures(images, {})], {})
    assert_fitted(fit.rig, CAR)
    # What overlaps cannot show stays: the ground neither moves nor shrinks.
    given, fitted = positions(rough), positions(fit.rig)
    assert_allclose(fitted.mean(0)[:2], given.mean(0)[:2], atol=0.005)
    assert np.ptp(fitted[:, 0]) == pytest.approx(np.ptp(given[:, 0]), rel=0.025)


def test_pinholes_with_narrow_overlaps_are_aligned():
    truth = builtin_rig().map(lambda camera: camera.resize(800, 450))
    truth = Rig(camera for camera in truth if "front" in camera.name)
    fit = fit_rig(knocked(truth, 0), photograph(truth, 0, boxes=0))
    assert max(true_seam_errors(fit.rig, truth, 10).values()) < 0.03
    # Thin overlaps hardly show the tilt of the whole rig, and the report must own to that.
    assert (tilt_errors(fit.rig, truth) < [2 * move.tilt_doubt_deg for move in fit.moves]).all()


def test_points_hold_the_rig_that_overlaps_refine():
    points = np.array([(0.5, 2, 0), (3.5, 2, 0), (3.5, 4, 0), (0.5, 4, 0), (2, 1.5, 0)])
    rough = knocked(CAR, 5).map(lambda camera: camera.moved(pose((0.08, 0, 0))))
    given = GroundPoints(CAR["left"].project(points)[0], points[:, :2])
    fit = fit_rig(rough, yard(0), {"left": given})
    assert_fitted(fit.rig, CAR)
    assert_allclose(positions(fit.rig), positions(CAR), atol=0.02)


def test_only_the_knocked_camera_moves():
    rough = CAR.map(lambda c: knocked(CAR, 1)["left"] if c.name == "left" else c)
    fit = fit_rig(rough, yard(0))
    assert [move.camera for move in fit.moves] == ["left"]
    assert all(fit.rig[name] == CAR[name] for name in ("front", "back", "right"))
    assert_fitted(fit.rig, CAR)
    worst = max(seam.after for seam in fit.seams)
    assert fit.ok
    assert fit.as_json()["seam_error"]["after"] == worst
    assert str(fit).splitlines()[0].endswith(f"-> {100 * worst:.1f} cm")


def test_a_seam_that_was_not_aligned_is_named_and_fails_the_command(run, tmp_path):
    images = yard(0) | {"left": yard(0)["left"].copy()}
    images["left"][:, CAR["left"].width // 2 :] = 110  # all that it shares with the front camera
    (rough := knocked(CAR, 0)).save("rig.yaml")
    for name, image in images.items():
        data.write_image(tmp_path / f"{name}.png", image)
    result = run("rig", "fit", "rig.yaml", ".", "-o", "out.yaml")
    assert result.status == 1
    assert result.out.splitlines()[0].endswith("-> not measurable")
    assert "The seam of front and left was not aligned, and may be far off" in result.out
    assert "The seam of front and right" not in result.out
    before, after = (true_seam_errors(rig, CAR) for rig in (rough, Rig.load("out.yaml")))
    assert all(after[pair] < before[pair] / 2 for pair in before)


def test_a_ring_of_thin_overlaps_that_one_obstacle_opens_is_refused():
    truth = builtin_rig().map(lambda camera: camera.resize(480, 270))
    images = photograph(truth, 0, boxes=0)
    images["front"][:, :240] = images["back"][:, :240]
    with pytest.raises(Error, match=r"cannot be confirmed.*'front' and 'front_left'.*hidden"):
        fit_rig(knocked(truth, 0), images)


@pytest.mark.parametrize("is_rough", [False, True])
def test_a_mirrored_ceiling_is_not_taken_for_the_ground(is_rough):
    truth = Rig(builtin_rig()[name].resize(480, 270) for name in ("front", "front_left"))
    floor = photograph(truth, 0, contrast=8, boxes=0)
    ceiling = photograph(truth.map(lambda c: c.moved(pose((0, 0, 2.6)))), 1, boxes=0)
    images = {name: floor[name] // 2 + ceiling[name] // 2 for name in truth.names}
    with pytest.raises(Error, match="far below the ground: a reflection"):
        fit_rig(knocked(truth, 0) if is_rough else truth, images)
    assert measure_seams(truth, images)[0].error is None


def test_a_road_that_falls_away_does_not_tilt_a_sound_rig():
    truth = Rig(c.resize(480, 270) for c in builtin_rig() if "front" in c.name)
    images = photograph(truth.map(lambda c: c.moved(TILT)), 0, boxes=0)
    with pytest.raises(Error, match="a slope, camber or kerbs would look the same"):
        fit_rig(truth, images)


def test_a_whole_ring_that_is_tilted_is_set_level():
    rough = CAR.map(lambda camera: camera.moved(TILT))
    assert_fitted(fit_rig(rough, yard(0)).rig, CAR)


def test_lamps_that_match_by_chance_fail_on_held_back_ground():
    corner, reasons = Rig(fisheye_car(480)[name] for name in CORNER.names), []
    for seed in range(3):
        rng, lamps = np.random.default_rng(seed), np.zeros((600, 600), np.float32)
        for x, y in rng.integers(0, 600, (120, 2)):
            lamps[y : y + 12, x : x + 3] = 1
        lamps, images = cv2.GaussianBlur(lamps, (0, 0), 1.5), {}
        for camera in corner:
            pixels = np.mgrid[: camera.width, : camera.height].T
            points, hit = camera.moved(pose((0, 0, 3))).ground_points(pixels)
            at = (10 * points[..., :2] + 300).astype(np.float32)
            lit = hit * cv2.remap(lamps, at, None, cv2.INTER_LINEAR)
            grey = 100 + 150 * lit + rng.normal(0, 1, hit.shape)
            images[camera.name] = pyramid(grey.astype(np.uint8)[..., None].repeat(3, 2))
        refinement = refine(corner, [Exposures(images, {})], {})
        assert refinement.rig == corner
        reasons += refinement.unused.values()
    assert CHANCE in reasons


def test_a_recording_is_fitted_and_the_rest_of_the_rig_survives(run, tmp_path):
    rough = knocked(CAR, 3).map(lambda c: by_homography(c) if c.name == "left" else c)
    rough = rough.map(lambda c: replace(c, mask=blotched_mask(c.width, c.height)))
    rough.save("rig.yaml")
    for name in CAR.names:
        (tmp_path / "drive" / name).mkdir(parents=True)
        for frame in range(2):
            # The first moment alone shows nothing, and the back camera never does.
            image = yard(1)[name] * np.uint8(frame and name != "back")
            data.write_image(tmp_path / "drive" / name / f"{frame}.png", image)
    report = json.loads(run(*["rig", "fit", "rig.yaml", "drive", "-o", "out.yaml", "--json"]).out)
    assert report["moments"] == 2
    assert "near the given rig" in report["notes"][0]
    assert (report["ok"], list(report["left_alone"])) == (False, ["back"])
    assert "too little texture" in report["left_alone"]["back"]
    fitted = Rig.load("out.yaml")
    assert fitted["back"] == rough["back"]
    for old, new in zip(rough, fitted, strict=True):
        assert (
            replace(new, ego_from_camera=old.ego_from_camera, ray_from_ground=old.ray_from_ground)
            == old
        )
    assert fitted["left"].ego_from_camera is None
    errors = true_seam_errors(fitted, CAR)
    assert max(errors["front", "left"], errors["front", "right"]) < 0.03


def test_the_real_car_gets_better_seams_and_keeps_its_ground(run, shared):
    folder = shared / "data/fisheye-car"
    report = json.loads(
        run("rig", "fit", folder / "rig.yaml", folder, "-o", "o.yaml", "--json").out
    )
    assert len(report["seams"]) == 4
    assert all(seam["after"] < seam["before"] for seam in report["seams"])
    assert report["seam_error"]["after"] < 0.4 * report["seam_error"]["before"]
    corners = np.array([(5, 3, 0), (5, -3, 0), (-5, 3, 0), (-5, -3, 0)])  # of the pattern
    for old, new in zip(Rig.load(folder / "rig.yaml"), Rig.load("o.yaml"), strict=True):
        pixels, seen = old.project(corners)
        assert_allclose(new.ground_points(pixels[seen])[0], corners[seen], atol=0.12)


def test_the_real_car_needs_no_footprint_or_field_of_view(shared):
    folder = shared / "data/fisheye-car"
    rig = Rig.load(folder / "rig.yaml")
    bare = Rig(replace(c, footprint=None, lens=replace(c.lens, fov_deg=None)) for c in rig)
    fit = fit_rig(bare, read_moment(rig, [folder]).images)
    assert fit.ok
    assert fit.worst[1] < 0.015
    assert fit.rig.footprint is None
    assert all(camera.mask is None for camera in fit.rig)


@pytest.mark.parametrize(
    ("width", "contrast", "words"),
    [
        (288, 0, ["too little texture"]),
        (480, 2, ["cannot be confirmed", "too little texture", "camera 'front' was left out"]),
    ],
)
def test_plain_or_very_faint_ground_is_refused(run, tmp_path, width, contrast, words):
    car = fisheye_car(width)
    knocked(car, 0).save("rig.yaml")
    for name, image in photograph(car, 0, contrast).items():
        data.write_image(tmp_path / f"{name}.png", image)
    result = run(*["rig", "fit", "rig.yaml", ".", "-o", "out.yaml"])
    assert result.status
    assert all(each in result.err for each in words), result.err
    assert not (tmp_path / "out.yaml").exists()


def test_a_right_rig_is_kept_and_an_unused_camera_is_named():
    images = {"front": yard(0)["front"], "left": yard(0)["left"], "back": None}
    with pytest.raises(Error, match=r"not better.*camera 'back' was left out.*image is missing"):
        fit_rig(Rig([*CORNER, CAR["back"]]), images)


def test_images_of_different_places_are_refused():
    images = {"front": yard(0)["front"], "left": yard(1)["left"]}
    with pytest.raises(Error, match="no overlap shows the same ground"):
        fit_rig(CORNER, images)


def test_what_cannot_be_fitted_is_named():
    with pytest.raises(Error, match="nothing to fit to"):
        fit_rig(CAR)
    with pytest.raises(Error, match="no two cameras see the same ground"):
        fit_rig(Rig([CAR["front"]]), {"front": yard(0)["front"]})
    with pytest.raises(Error, match="its calibration is for 960 x 640"):
        fit_rig(fisheye_car(), yard(0))
    with pytest.raises(Error, match="a mapping for each moment"):
        fit_rig(CAR, [yard(0)] * 2, motions={"left": np.eye(4)})
    with pytest.raises(Error, match="a motion for 'top'"):
        fit_rig(CAR, yard(0), motions={"top": np.eye(4)})
