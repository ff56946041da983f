"""Lenses from camera_info, places from tf, and motion."""

import cv2
import numpy as np
import pytest
from made_bags import (
    SECOND,
    START,
    camera_info,
    compressed,
    image,
    needs_rosbags,
    noise,
    odom,
    tf,
    write_bag,
)

from fastbev import Fisheye, Pinhole, pose
from fastbev.data.bags import odometry, read_calibration
from fastbev.errors import Error
from fastbev.geometry import inverse

pytestmark = needs_rosbags

D = (-0.2, 0.05, 0.001, -0.002)
MOUNT = pose((2, 0.1, 1), pitch_deg=20, yaw_deg=5)
KIT = pose((1, 0, 2), quaternion_wxyz=(0.6, 0, 0, 0.8))


def front(topic="/front/image_raw", shape=(48, 64, 3)):
    return image(noise(0, shape), topic=topic)


def calibration(folder, *entries, kind="ros1"):
    return read_calibration(write_bag(folder, entries, kind))


def placed(found, index=0, base="base_link"):
    return found.base_from_camera(found.cameras[index], base)


@pytest.mark.parametrize("kind", ["ros1", "sqlite3"])
def test_a_camera_is_placed_through_the_tree(tmp_path, kind):
    found = calibration(
        tmp_path,
        front(),
        image(noise(0, (4, 4)).astype(np.uint16), "16UC1", topic="/range/image"),
        camera_info(k=np.zeros(9), p=np.zeros(12)),
        camera_info(frame="/front"),
        tf("chassis", "base_link", pose((0, 0, -0.3))),
        tf("/chassis", "kit", KIT, "/tf"),
        tf("kit", "front", pose()),
        tf("kit", "front", MOUNT),
        kind=kind,
    )
    (camera,) = found.cameras
    assert (camera.name, camera.width, camera.height) == ("front", 64, 48)
    assert camera.lens == Pinhole(50, 52, 31, 24, D)
    assert np.allclose(placed(found), pose((0, 0, 0.3)) @ KIT @ MOUNT, atol=1e-12)


def test_equidistant_is_a_fisheye_and_images_are_not_needed(tmp_path):
    (camera,) = calibration(tmp_path, camera_info(distortion_model="equidistant")).cameras
    assert (camera.name, camera.lens) == ("front", Fisheye(50, 52, 31, 24, D))


def test_a_camera_that_was_recorded_as_video_still_has_its_lens(tmp_path):
    (camera,) = calibration(tmp_path, compressed(b"\0\0\0\1gabc", "h264"), camera_info()).cameras
    assert (camera.width, camera.lens) == (64, Pinhole(50, 52, 31, 24, D))


def test_binning_and_a_region_crop_and_then_average(tmp_path):
    roi = {"x_offset": 8, "y_offset": 4, "width": 40, "height": 32}
    info = camera_info(binning_x=2, binning_y=4, roi=roi)
    (camera,) = calibration(tmp_path, front(shape=(8, 20, 3)), info).cameras
    assert camera.lens == Pinhole(25, 13, 11.25, 4.625, D)


@pytest.mark.parametrize("ending", ["image_raw", "image_rect_color"])
@pytest.mark.parametrize("shared", [True, False])
def test_a_stereo_pair_agrees_with_opencv(tmp_path, ending, shared):
    k, d = np.array([[50.0, 0, 31], [0, 52, 24], [0, 0, 1]]), np.array(D)
    right_from_left = pose((-0.3, 0.01, 0.02), cv2.Rodrigues(np.array([0.02, -0.05, 0.03]))[0])
    turn, shift = right_from_left[:3, :3].copy(), right_from_left[:3, 3:].copy()
    r1, r2, p1, p2, *_ = cv2.stereoRectify(k, d, k, d, (64, 48), turn, shift)
    found = calibration(
        tmp_path,
        *(front(f"/{side}/{ending}") for side in ("left", "right")),
        camera_info("/left/camera_info", "left", r=r1, p=p1),
        camera_info("/right/camera_info", "left" if shared else "right", r=r2, p=p2),
        tf("base_link", "left", MOUNT),
        tf("left", "right", inverse(right_from_left)),
    )
    point_in_left = np.array([0.2, -0.1, 2.0, 1.0])
    for index, (r, p, from_left) in enumerate([(r1, p1, np.eye(4)), (r2, p2, right_from_left)]):
        ray = (from_left @ point_in_left)[:3]
        if ending == "image_raw":
            expected = cv2.projectPoints(ray[None], np.zeros(3), np.zeros(3), k, d)[0].ravel()
        else:
            expected = (p[:, :3] @ r @ ray)[:2] / (r @ ray)[2]
        seen = inverse(placed(found, index)) @ MOUNT @ point_in_left
        assert np.allclose(found.cameras[index].lens.project(seen[:3])[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("infos", "cause"),
    [
        ([camera_info("/other/camera_info", "other")], "no camera_info"),
        ([camera_info(k=np.zeros(9), p=np.zeros(12))], "not calibrated"),
        ([camera_info(width=128, height=96)], "for 128 x 96 pixels, but /front/image_raw has 64"),
        ([camera_info(distortion_model="omni")], "'omni' is not read"),
        ([camera_info(), camera_info(d=[0.1])], "changes"),
        ([camera_info(d=[np.nan])] * 2, "distortion"),
    ],
)
def test_a_lens_that_is_not_known_says_why(tmp_path, infos, cause):
    (camera,) = calibration(tmp_path, front(), *infos).cameras
    assert camera.lens is None
    assert cause in camera.problem


@pytest.mark.parametrize(
    ("links", "cause"),
    [
        ([], "no /tf or /tf_static"),
        ([tf("car", "front", MOUNT)], "no frame 'base_link'; it has car, front"),
        ([tf("kit", "front", MOUNT), tf("map", "base_link", KIT)], "does not join"),
        ([tf("base_link", "front", one, "/tf") for one in (MOUNT, KIT)], "'front' moves"),
        ([tf(parent, "front", MOUNT, "/tf") for parent in ("base_link", "kit")], "two parents"),
        ([tf("base_link", "front", MOUNT), tf("front", "base_link", MOUNT)], "loop"),
    ],
)
def test_a_place_that_is_not_known_says_why(tmp_path, links, cause):
    with pytest.raises(Error, match=cause):
        placed(calibration(tmp_path, front(), camera_info(), *links))


def at(index):
    """Far from the origin, where float32 would be a quarter of a metre out."""
    return pose((5e5, 4e6 + index * 0.01, 0), quaternion_wxyz=(0.8, 0, 0, 0.6))


def assert_poses(source, expected):
    stamps, found = zip(*source(), strict=True)
    assert stamps == tuple(START + index * SECOND for index in range(len(expected)))
    assert np.allclose(found, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("kind", ["ros1", "mcap"])
def test_odometry_comes_in_order(tmp_path, kind):
    path = write_bag(tmp_path, [odom(at(i), START + i * SECOND) for i in (0, 1, 1, 0, 2)], kind)
    assert_poses(odometry(path), [at(0), at(1), at(2)])


def test_odometry_of_another_frame_is_moved_when_asked(tmp_path):
    path = write_bag(tmp_path, [odom(at(0) @ KIT, child="imu"), tf("base_link", "imu", KIT)])
    with pytest.raises(Error, match="follows the frame 'imu'"):
        odometry(path)
    assert_poses(odometry(path, "/odom:base_link"), [at(0)])


def test_tf_gives_motion(tmp_path):
    moves = [tf("odom", "base_link", at(i), "/tf", START + i * SECOND) for i in range(3)]
    path = write_bag(tmp_path, [*moves, tf("map", "odom", KIT)])
    assert_poses(odometry(path), [at(i) for i in range(3)])
    assert_poses(odometry(path, "map:base_link"), [KIT @ at(i) for i in range(3)])
    with pytest.raises(Error, match="fixed"):
        odometry(path, "map:odom")


def test_odometry_is_never_guessed(tmp_path):
    assert odometry(write_bag(tmp_path, [front()], name="still")) is None
    path = write_bag(tmp_path, [odom(at(0)), odom(at(1), topic="/wheels")])
    with pytest.raises(Error, match="/odom, /wheels: choose"):
        odometry(path)
    with pytest.raises(Error, match="no odometry topic '/gps'"):
        odometry(path, "/gps")
    assert_poses(odometry(path, "wheels"), [at(1)])
