import math

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose
from rigs import RATIONAL

from fastbev import Error
from fastbev.geometry import DoubleSphere, Fisheye, Pinhole, Polynomial, Unified
from fastbev.geometry.lenses import lens_from_entry

pytestmark = pytest.mark.filterwarnings("error")

LENSES = {
    "plain": Pinhole(500, 480, 640.3, 355.1),
    "narrowed": Pinhole(500, 480, 640.3, 355.1, fov_deg=70),
    "folding": Pinhole(500, 480, 640.3, 355.1, (-0.3,)),
    "pincushion": Pinhole(500, 480, 640.3, 355.1, (0.2, 0.05)),
    "tangential": Pinhole(500, 480, 640.3, 355.1, (-0.28, 0.07, 0.01, -0.02, -0.007)),
    "rational": Pinhole(500, 480, 640.3, 355.1, RATIONAL),
    "pole": Pinhole(500, 480, 640.3, 355.1, (0, 0, 0, 0, 0, -0.25)),
    "equidistant": Fisheye(300, 310, 633.0, 641.5),
    "fisheye": Fisheye(302, 320, 496.6, 331.2, (-0.044, 0.022, -0.026, 0.008), fov_deg=200),
    "folding fisheye": Fisheye(303, 322, 486.5, 323.9, (-0.036, -0.02, 0.026, -0.0097)),
    "unified": Unified(610, 622, 640.3, 355.1, (-0.21, 0.04, 0.002, -0.003), xi=0.85),
    "outlined unified": Unified(1336.3, 1335.8, 716.9, 705.8, (0.017, 1.65, 4e-4, -6e-4), xi=2.21),
    "folding unified": Unified(600, 610, 640.3, 355.1, (-1 / 9,), xi=1),
    "double sphere": DoubleSphere(350, 340, 640.3, 355.1, xi=-0.2, alpha=0.6),
    "open double sphere": DoubleSphere(350, 340, 640.3, 355.1, xi=0.3, alpha=0.4),
    "outlined double sphere": DoubleSphere(350, 340, 640.3, 355.1, xi=2, alpha=1),
    "polynomial": Polynomial(1, 1, 643.4, 479.4, (339.7, -32.0, 48.3, -7.2), fov_deg=200),
    "folding polynomial": Polynomial(300, 310, 640.3, 355.1, (1, -0.25)),
}


@pytest.fixture(params=LENSES)
def lens(request):
    return LENSES[request.param]


def rays_at(angles):
    around = np.random.default_rng(0).uniform(0, 2 * np.pi, len(angles))
    sideways = np.sin(angles)
    return np.stack([sideways * np.cos(around), sideways * np.sin(around), np.cos(angles)], axis=-1)


def test_fisheye_sees_beyond_90_degrees():
    pixel, valid = Fisheye(300, 300, 640, 640).project([0.984808, 0, -0.173648])
    assert valid
    assert_allclose(pixel, [1163.599, 640], atol=1e-3)


def test_pinhole_stops_where_distortion_folds_back():
    pixels, valid = Pinhole(500, 500, 640, 360, (-0.3,)).project([[1.8, 0, 1], [0.5, 0, 1]])
    assert valid.tolist() == [False, True]
    assert_allclose(pixels[1], [871.25, 360])


def test_pinhole_stays_invalid_where_distortion_unfolds_again():
    lens = Pinhole(500, 500, 640, 360, (-0.5, 0.1))  # the slope is negative for 1 < r * r < 2
    assert lens.project([[0.99, 0, 1], [1.2, 0, 1], [1.6, 0, 1]])[1].tolist() == [1, 0, 0]


def test_tangential_distortion_folds_on_one_side():
    lens = Pinhole(500, 500, 640, 360, (0, 0, 0, 0.1))  # d x' / d x = 1 + 0.6 x
    assert lens.project([[-1.6, 0, 1], [-1.7, 0, 1], [9, 0, 1]])[1].tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("name", "angle"),
    [
        ("plain", math.pi / 2),
        ("narrowed", math.radians(35)),
        ("folding", math.atan(math.sqrt(1 / 0.9))),
        ("pole", math.atan(2)),
        ("equidistant", math.pi),
        ("fisheye", math.radians(100)),
        ("unified", math.acos(-0.85)),
        ("outlined unified", math.acos(-1 / 2.21)),
        ("folding unified", math.radians(120)),
        ("outlined double sphere", math.radians(120)),
        ("folding polynomial", 2),
    ],
)
def test_max_angle(name, angle):
    assert LENSES[name].max_angle == pytest.approx(angle, abs=1e-12)
    assert LENSES[name].project(rays_at([angle - 1e-6]))[1].all()


def test_fisheye_stops_where_distortion_folds_back():
    assert Fisheye(1, 1, 0, 0, (-1 / 12,)).max_angle == pytest.approx(2)
    assert Fisheye(1, 1, 0, 0, (-1 / 12, 0, 0, 1e-300)).max_angle == pytest.approx(2)


def test_nothing_is_valid_past_max_angle(lens):
    angles = np.linspace(min(lens.max_angle + 1e-9, np.pi), np.pi, 500)
    assert not lens.project(rays_at(angles))[1].any()


@pytest.mark.parametrize("name", [name for name in LENSES if "double" in name])
def test_a_double_sphere_is_valid_just_while_its_radius_grows(name):
    lens, angles = LENSES[name], np.linspace(0, np.pi, 20_000)
    z = lens.xi + np.cos(angles)
    radii = np.sin(angles) / (lens.alpha * np.hypot(np.sin(angles), z) + (1 - lens.alpha) * z)
    assert lens.max_angle == pytest.approx(angles[radii.argmax()], abs=2e-4)
    pixels, valid = lens.project(np.stack([np.sin(angles), 0 * z, np.cos(angles)], axis=-1))
    assert_allclose(pixels[valid, 0], lens.cx + lens.fx * radii[angles < lens.max_angle])


def test_a_polynomial_by_hand():
    pixel, valid = LENSES["folding polynomial"].project([0, -math.sin(1.8), math.cos(1.8)])
    assert valid
    assert_allclose(pixel, [640.3, 355.1 - 310 * 0.99])


# From cv2.omnidir.projectPoints, which only OpenCV's contrib build has.
OMNIDIR = {
    "unified": [
        [705.22914006, 322.00122478],
        [257.15474804, 615.55502374],
        [881.56829137, 982.95923716],
    ],
    "outlined unified": [
        [798.76439367, 664.88374536],
        [266.58157541, 1005.89995339],
        [980.3445771, 1364.76188465],
    ],
}


@pytest.mark.parametrize("name", OMNIDIR)
def test_unified_agrees_with_opencv(name):
    pixels, _ = LENSES[name].project([[0.2, -0.1, 1], [-3, 2, 1], [2, 5, -1]])
    assert_allclose(pixels, OMNIDIR[name], rtol=0, atol=1e-7)


def test_pixels_per_radian_is_the_slope_on_the_axis(lens):
    pixel, _ = lens.project([1e-7, 1e-7, 1])
    assert_allclose((pixel - (lens.cx, lens.cy)) / 1e-7, lens.pixels_per_radian, rtol=1e-5)


def test_both_stored_forms_give_the_lens_back(lens):
    assert lens_from_entry(lens.entry()) == lens
    focal, centre = (lens.fx, lens.fy), (lens.cx, lens.cy)
    back = lens.of_parameters(focal, centre, lens.parameters, lens.fov_deg)
    assert back.parameters == lens.parameters
    assert_allclose(back.project([1, 2, 9])[0], lens.project([1, 2, 9])[0])


@pytest.mark.parametrize("name", [n for n in LENSES if LENSES[n].model in ("pinhole", "fisheye")])
def test_agrees_with_opencv_where_both_are_valid(name):
    lens = LENSES[name]
    rays = rays_at(np.linspace(0, min(lens.max_angle * 0.9, 1.3), 500))
    matrix = np.array([[lens.fx, 0, lens.cx], [0, lens.fy, lens.cy], [0, 0, 1]])
    distortion = np.zeros(len(lens.coefficients))
    distortion[: len(lens.distortion)] = lens.distortion
    opencv = cv2.fisheye if lens.model == "fisheye" else cv2
    expected = opencv.projectPoints(rays[None], np.zeros(3), np.zeros(3), matrix, distortion)[0]
    pixels, valid = lens.project(rays)
    assert valid.mean() > 0.95
    assert_allclose(pixels[valid], expected.reshape(-1, 2)[valid], rtol=1e-9, atol=1e-7)


def test_rays_undo_project(lens):
    rays = rays_at(np.linspace(0, min(lens.max_angle * 0.99, 3), 3000))
    pixels, valid = lens.project(rays)
    valid &= np.abs(pixels).max(axis=-1) < 20_000
    back, found = lens.rays(pixels[valid])
    assert valid.mean() > 0.7
    assert found.all()
    assert_allclose(back, rays[valid], atol=1e-7)


def test_pixels_outside_the_image_circle_have_no_ray():
    assert not LENSES["folding"].rays([1100, 355])[1]
    assert not LENSES["narrowed"].rays([1100, 355])[1]
    assert not LENSES["equidistant"].rays([1600, 641])[1]


def test_the_length_of_a_ray_does_not_matter(lens):
    pixels, valid = lens.project(np.outer([1, 1e-300, 1e300], [0.2, -0.1, 1]))
    assert valid.all()
    assert_allclose(pixels, pixels[[0, 0, 0]])


def test_non_finite_and_zero_input_is_invalid(lens):
    nan, inf = np.nan, np.inf
    pixels, valid = lens.project([[0, 0, 0], [nan, 0, 1], [0, 0, inf], [inf, inf, 1], [0, 0, -1]])
    assert not valid.any()
    assert not pixels.any()
    rays, valid = lens.rays([[nan, 0], [0, inf], [3e38, 0], [1e308, -1e308]])
    assert not valid.any()
    assert not rays.any()


@pytest.mark.parametrize("shape", [(), (0,), (2, 1, 3)])
def test_leading_axes_are_kept(lens, shape):
    pixels, valid = lens.project(np.broadcast_to([0, 0, 1], (*shape, 3)))
    rays, found = lens.rays(pixels)
    assert (pixels.shape, rays.shape) == ((*shape, 2), (*shape, 3))
    assert valid.shape == found.shape == shape
    assert (pixels == (lens.cx, lens.cy)).all()


def test_distortion_may_be_an_opencv_row():
    assert Pinhole(1, 1, 0, 0, np.array([[0.5, 0.25, 0, 0]])).distortion == (0.5, 0.25, 0, 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pinhole(-410, 1, 0, 0), "fx is -410, expected a positive"),
        (lambda: Pinhole(1, 0, 0, 0), "fy is 0"),
        (lambda: Pinhole(1, 1, np.nan, 0), "cx is nan"),
        (lambda: Pinhole(1, 1, 0, "3"), "cy is '3'"),
        (lambda: Pinhole(1, 1, 0, 0, [0] * 12), "12 values, expected at most 8"),
        (lambda: Fisheye(1, 1, 0, 0, [0] * 5), "k1 k2 k3 k4.* 5 values"),
        (lambda: Fisheye(1, 1, 0, 0, [np.inf]), "holds inf"),
        (lambda: Fisheye(1, 1, 0, 0, fov_deg=0), "fov_deg is 0"),
        (lambda: Fisheye(1, 1, 0, 0, fov_deg=361), "fov_deg is 361"),
        (lambda: Unified(1, 1, 0, 0, xi=-1), "xi is -1, expected more"),
        (lambda: DoubleSphere(1, 1, 0, 0, xi=0, alpha=1.2), "alpha is 1.2"),
        (lambda: DoubleSphere(1, 1, 0, 0, xi=0, alpha=0, distortion=[1]), "it has none"),
        (lambda: Polynomial(1, 1, 0, 0, (0, 300)), "k1 = 0, expected a positive"),
        (lambda: lens_from_entry({"model": "unified"}), "a unified lens needs xi"),
        (lambda: lens_from_entry({"model": "Pinhole", "xi": 1}), "a pinhole lens has no xi"),
        (lambda: Fisheye(1, 1, 0, 0).project([1, 2]), r"shape \(2,\), expected \(..., 3\)"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(Error, match=message):
        make()


@pytest.mark.parametrize(
    "distortion",
    [
        (-3.099, 0.3, 0, 0, 0, -3, 0, 0),  # the radius runs to infinity at the ring
        (-3.101, 0.3, 0, 0, 0, -3, 0, 0),  # it folds
        (-3, 0, 0, 0, 0, -3, 0, 0),  # the two cancel exactly
        (-11.2001, 26.2, 1e-3, -1e-3, -4.8, -11, 24, 0),  # two rings
    ],
)
def test_a_pole_beside_a_zero_costs_only_a_thin_ring(distortion):
    lens = Pinhole(900, 900, 640, 360, distortion)
    rays = rays_at(np.linspace(0, 0.7, 4000))
    matrix = np.array([[900.0, 0, 640], [0, 900, 360], [0, 0, 1]])
    expected = cv2.projectPoints(rays, np.zeros(3), np.zeros(3), matrix, np.array(distortion, "d"))
    pixels, valid = lens.project(rays)
    assert valid.mean() > 0.96
    assert_allclose(pixels[valid], expected[0][valid, 0], atol=1e-6)
    back, found = lens.rays(pixels[valid])
    assert found.mean() > 0.98
    assert_allclose(back[found], rays[valid][found], atol=1e-6)


def test_no_outer_pixel_gets_a_ray_from_beside_a_pole():
    lens = Pinhole(900, 900, 640, 360, (-2.9, 0, 0, 0, 0, -3))  # too far apart for a ring
    assert lens.max_angle == pytest.approx(math.radians(30))
    assert lens.rays([(1000, 360), (1279, 719)])[1].tolist() == [True, False]
