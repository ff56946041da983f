import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from rigs import aimed, by_homography, flatbed_camera, level_camera, lopsided_rig

from fastbev import Error
from fastbev.geometry import Camera, Footprint, Grid, Pinhole, pose

pytestmark = pytest.mark.filterwarnings("error")

GROUND = Grid((-9.03, 14.97), (-8.01, 9.99), 0.1).points()[0]


@pytest.fixture(params=lopsided_rig().names)
def camera(request):
    return lopsided_rig()[request.param]


def assert_same_view(camera, pixels, visible):
    actual, seen = camera.project(GROUND)
    assert visible.any()
    assert_array_equal(seen, visible)
    assert_allclose(actual[visible], pixels[visible], atol=1e-8)


@pytest.mark.parametrize("scale", [None, 1, -1, 1e-200, -1e200])
def test_ground_behind_the_camera_is_unseen(scale):
    camera = level_camera() if scale is None else by_homography(level_camera(), scale)
    pixels, visible = camera.project([[10, 0, 0], [-10, 0, 0]])
    assert visible.tolist() == [True, False]
    assert_allclose(pixels[0], [640, 435])


def test_the_image_is_half_open():
    u = [-0.5 - 2**-20, -0.5, 7.5 - 2**-20, 7.5]
    assert flatbed_camera(8, 9).project([[x, 1, 0] for x in u])[1].tolist() == [0, 1, 1, 0]
    assert flatbed_camera(9, 8).project([[1, y, 0] for y in u])[1].tolist() == [0, 1, 1, 0]


def test_the_mask_is_read_at_the_nearest_pixel_with_ties_going_up():
    camera = replace(flatbed_camera(4, 1), mask=[[True, True, False, True]])
    assert camera.project([[x, 0, 0] for x in (1.49, 1.5, 2.49, 2.5)])[1].tolist() == [1, 0, 0, 1]
    assert camera.project([1, 0, 0])[1]


def test_the_footprint_is_closed_and_hides_every_height():
    camera = replace(flatbed_camera(9, 9), footprint=Footprint((2, 4), (1, 2)))
    points = [[2, 1, 0], [4, 2, 0], [3, 1.5, 40], [4.01, 2, 0], [1.5, 3, 0]]
    assert camera.project(points)[1].tolist() == [0, 0, 0, 1, 1]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38, 1e308])
def test_non_finite_points_are_unseen(camera, value):
    points = [[value, 0, 0], [5, value, 0], [value, value, 0]]
    for placed in (camera, by_homography(camera)):
        pixels, visible = placed.project(points)
        assert not visible.any()
        assert np.isfinite(pixels).all()
        assert not placed.ground_points([[value, 50], [50, value]])[1].any()


def test_halving_an_image_moves_the_centre_by_half_a_pixel():
    camera = Camera("a", 1600, 900, Pinhole(1000, 1000, 800, 450), aimed((0, 0, 1), 0, 0))
    assert camera.resize(800, 450).lens == Pinhole(500, 500, 399.75, 224.75)


def test_a_crop_is_part_of_the_geometry():
    camera = flatbed_camera(1920, 1080).resize(960, 540).crop(128, 200, 704, 256)
    assert camera.project([960, 540, 0])[0].tolist() == [351.75, 69.75]


def test_resize_maps_pixels(camera):
    pixels, visible = camera.project(GROUND)
    resized = camera.resize(camera.width * 2, camera.height * 3)
    assert_same_view(resized, (pixels + 0.5) * (2, 3) - 0.5, visible)


def test_crop_maps_pixels(camera):
    pixels, visible = camera.project(GROUND)
    pixels -= (3, 21)
    size = np.array([camera.width - 20, camera.height - 30])
    inside = ((pixels >= -0.5) & (pixels < size - 0.5)).all(axis=-1)
    assert_same_view(camera.crop(3, 21, *size), pixels, visible & inside)


def test_padding_is_unseen(camera):
    pixels, visible = camera.project(GROUND)
    padded = camera.pad(30, 11, 5, 40)
    assert (padded.width, padded.height) == (camera.width + 35, camera.height + 51)
    assert_same_view(padded, np.add(pixels, (30, 11)), visible)
    assert_same_view(padded.crop(30, 11, camera.width, camera.height), pixels, visible)


@pytest.mark.parametrize("axes", [(True, False), (False, True), (True, True)])
def test_flip_maps_pixels_and_keeps_the_pose(camera, axes):
    pixels, visible = camera.project(GROUND)
    flipped = camera.flip(*axes)
    last = np.array([camera.width, camera.height]) - 1
    assert_same_view(flipped, np.where(axes, last - pixels, pixels), visible)
    assert_same_view(flipped.flip(*axes), pixels, visible)
    assert_array_equal(flipped.ego_from_camera, camera.ego_from_camera)


@pytest.mark.parametrize("scale", [1, -250.0, 1e-4])
def test_a_homography_of_any_scale_sees_what_the_pose_sees(camera, scale):
    flat = by_homography(camera, scale)
    assert_same_view(flat, *camera.project(GROUND))
    assert_allclose(flat.rays_to(GROUND), camera.rays_to(GROUND), atol=1e-12)


def test_a_homography_refuses_other_heights():
    with pytest.raises(Error, match=r"camera 'level': .*height 0 only, not 0\.5"):
        by_homography(level_camera()).project([[9, 0, 0], [9, 0, 0.5]])


def test_ground_points_undo_project(camera):
    pixels, visible = camera.project(GROUND)
    for placed in (camera, by_homography(camera, -2)):
        points, hit = placed.ground_points(pixels[visible])
        assert hit.all()
        assert_allclose(points, GROUND[visible], atol=1e-5)


def test_the_sky_and_the_horizon_have_no_ground_point():
    points, hit = level_camera().ground_points([[640, 435], [640, 360], [640, 285], [640, 720]])
    assert hit.tolist() == [True, False, False, False]
    assert_allclose(points, [[10, 0, 0], *[[0, 0, 0]] * 3], atol=1e-12)
    assert not level_camera(height=0).ground_points([640, 435])[1]


@pytest.mark.parametrize("place", [lambda camera: camera, by_homography])
def test_a_camera_that_fires_late_is_moved_by_the_vehicle(place):
    left = place(replace(level_camera(), ego_from_camera=aimed((0, 0, 1.5), 90, 0)))
    frame_from_exposure = pose((10 * 0.05, 0, 0))
    assert left.moved(frame_from_exposure).project([0, 10, 0])[0][0] == pytest.approx(615)


def test_a_camera_copies_its_arrays_and_never_changes():
    placed, mask = aimed((0, 0, 1), 0, 0), np.ones((3, 4), bool)
    camera = Camera("a", 4, 3, Pinhole(2, 2, 1, 1), placed, mask=mask)
    placed[2, 3], mask[:] = 7, False
    for copy in (camera, pickle.loads(pickle.dumps(camera))):
        assert copy == camera != camera.flip()
        assert copy.ego_from_camera[2, 3] == 1
        assert copy.mask.all()
        assert not copy.mask.flags.writeable
        assert not copy.ego_from_camera.flags.writeable
    with pytest.raises(AttributeError):
        camera.width = 5


def test_project_leaves_its_argument_alone(camera):
    points = GROUND.copy()
    assert_array_equal(camera.project(points)[0], camera.project(points)[0])
    assert_array_equal(points, GROUND)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: replace(c, width=0), "width is 0"),
        (lambda c: replace(c, height=32769), "height is 32769, expected .* to 32768"),
        (lambda c: replace(c, width=12.5), "width is 12.5"),
        (lambda c: replace(c, lens=np.eye(3)), "expected a Lens"),
        (lambda c: replace(c, ego_from_camera=None), "exactly one of"),
        (lambda c: replace(c, ray_from_ground=np.eye(3)), "exactly one of"),
        (lambda c: replace(c, ego_from_camera=np.eye(4)[:3]), r"shape \(3, 4\)"),
        (lambda c: by_homography(c, 0), "singular"),
        (lambda c: by_homography(c.moved(pose((0, 0, -1.5)))), "singular"),
        (lambda c: by_homography(c).moved(pose((0, 0, 1))), "along the ground"),
        (lambda c: replace(c, mask=np.ones((1280, 720), bool)), "720 x 1280 .* 1280 x 720"),
        (lambda c: replace(c, mask=np.ones((720, 1280))), "mask is float64"),
        (lambda c: replace(c, mirror=True), "mirror is True"),
        (lambda c: replace(c, padding=(0, -1, 0, 0)), "negative"),
        (lambda c: replace(c, padding=(640, 0, 640, 0)), "leaves nothing"),
        (lambda c: replace(c, footprint=(0, 1)), "expected a Footprint"),
        (lambda c: c.resize(0, 5), "resize: width is 0"),
        (lambda c: c.crop(1000, 0, 300, 10), "crop of a 1280 x 720 image: width is 300"),
        (lambda c: c.pad(top=-1), "pad: top is -1"),
        (lambda c: c.project([[1, 2]]), r"shape \(1, 2\)"),
        (lambda c: c.project([[1, 2, 3], [1]]), "expected numeric"),
    ],
)
def test_bad_input_names_the_camera_and_the_value(change, message):
    with pytest.raises(Error, match=f"^camera 'level': .*{message}") as caught:
        change(level_camera())
    assert "\n" not in str(caught.value)
