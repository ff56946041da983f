"""The commands on bags that were cut short."""

import os

import cv2
import pytest
from made_bags import SECOND, START, camera_info, image, needs_rosbags, noise, tf, write_bag

from fastbev import Rig, pose

pytestmark = needs_rosbags


@pytest.mark.parametrize("kind", ["ros1-lz4", "sqlite3", "mcap"])
def test_a_cut_bag_is_imported_and_viewed_and_the_status_says_so(run, tmp_path, kind):
    entries = [camera_info(), tf("base_footprint", "front", pose((0, 0, 1.5), pitch_deg=50))]
    entries += [image(noise(i), stamp=START + i * SECOND // 10) for i in range(20)]
    path = write_bag(tmp_path, entries, kind)
    part = path if path.is_file() else next(path.glob("drive*"))
    os.truncate(part, part.stat().st_size * 3 // 4)
    imported = run("rig", "import", path, "-o", "rig.yaml")
    viewed = run("view", "rig.yaml", path, "-o", "top.mp4", "--cell", "0.1")
    for result in (imported, viewed):
        assert result.status != 0
        assert "cut short" in result.err
    assert list(Rig.load("rig.yaml").names) == ["front"]
    assert 12 <= cv2.VideoCapture("top.mp4").get(cv2.CAP_PROP_FRAME_COUNT) <= 15


def test_the_sample_replaces_nothing(run, tmp_path):
    (tmp_path / "drive.bag").write_text("mine")
    result = run("sample-bag")
    assert (result.status, "exists" in result.err) == (2, True)
    assert (tmp_path / "drive.bag").read_text() == "mine"
