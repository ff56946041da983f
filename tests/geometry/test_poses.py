import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastbev import Error
from fastbev.geometry import Camera, Pinhole, inverse, pose


def camera_with(rotation):
    matrix = np.eye(4)
    matrix[:3, :3] = rotation
    return Camera("left", 8, 6, Pinhole(5, 5, 4, 3), matrix)


def test_euler_order():
    assert_allclose(pose(yaw_deg=90, pitch_deg=30)[:3, 2], [0, 0.866, -0.5], atol=1e-4)


def test_roll_turns_about_the_optical_axis():
    rolled = pose(yaw_deg=90, pitch_deg=30, roll_deg=90)
    assert_allclose(rolled[:3, 2], [0, 0.866, -0.5], atol=1e-4)
    assert_allclose(rolled[:3, 0], [0, -0.5, -0.866], atol=1e-4)  # the image's right points down


def test_a_level_camera_has_the_documented_quaternion():
    assert_allclose(pose(yaw_deg=0), pose(quaternion_wxyz=[0.5, -0.5, 0.5, -0.5]), atol=1e-15)


def test_quaternions_agree_with_opencv():
    vector = np.array([0.3, -1.1, 0.7])
    angle = np.linalg.norm(vector)
    quaternion = [np.cos(angle / 2), *(np.sin(angle / 2) * vector / angle)]
    assert_allclose(pose(quaternion_wxyz=quaternion)[:3, :3], cv2.Rodrigues(vector)[0], atol=1e-14)


def test_no_rotation_is_a_plain_shift():
    assert (pose((1, 2, 3)) @ [10, 20, 30, 1]).tolist() == [11, 22, 33, 1]


def test_large_world_coordinates_keep_small_steps():
    before, after = (pose((x, -3e5, 0), yaw_deg=31) for x in (4_000_000.0, 4_000_000.1))
    assert np.linalg.norm((inverse(before) @ after)[:3, 3]) == pytest.approx(0.1, abs=1e-8)


def test_inverse():
    a_from_b = pose((1, -2, 3), roll_deg=10, pitch_deg=20, yaw_deg=30)
    assert_allclose(inverse(a_from_b) @ a_from_b, np.eye(4), atol=1e-14)


@pytest.mark.parametrize(("scale", "cause"), [(0.813, "0.813"), (-1, "reflection"), (0, "by 0")])
def test_an_improper_rotation_is_refused_naming_the_camera(scale, cause):
    with pytest.raises(Error, match=f"camera 'left': ego_from_camera: .*{cause}"):
        camera_with(np.diag([1, 1, scale]))


def test_rounded_calibration_is_accepted_and_normalised():
    exact = pose(roll_deg=3, pitch_deg=17, yaw_deg=-52)[:3, :3]
    from_matrix = camera_with(exact.round(4)).ego_from_camera[:3, :3]
    from_quaternion = pose(quaternion_wxyz=[0.2063, -0.2024, 0.6823, -0.6715])[:3, :3]
    assert_allclose(from_matrix, exact, atol=1e-4)
    for rotation in (from_matrix, from_quaternion):
        assert_allclose(rotation @ rotation.T, np.eye(3), atol=1e-14)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pose(quaternion_wxyz=[1, 1, 1, 1]), "has length 2"),
        (lambda: pose(rotation=np.eye(3), yaw_deg=0), "only one of"),
        (lambda: pose((0, np.nan, 0)), "translation holds nan"),
        (lambda: pose((0, 0)), r"translation has shape \(2,\)"),
        (lambda: pose(yaw_deg=np.inf), "yaw_deg is inf"),
        (lambda: inverse(pose((1, 2, 3)).T), r"last row is \[1.0, 2.0, 3.0, 1.0\]"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(Error, match=message):
        make()
