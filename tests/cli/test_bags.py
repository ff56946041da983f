"""The commands on bags that are long, or were cut short."""

import os
from contextlib import contextmanager

import cv2
import pytest
from made_bags import SECOND, START, camera_info, image, needs_rosbags, noise, tf, write_bag

from fastbev import Rig, pose
from fastbev.calibration import RigFit, import_rig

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


@pytest.fixture
def long_bag(run, tmp_path, monkeypatch):
    """Its rig is in rig.yaml. A fit leaves that as it is, since noise cannot be aligned."""
    entries = [camera_info(), tf("base_footprint", "front", pose((0, 0, 1.5), pitch_deg=50))]
    entries += [image(noise(i), stamp=START + i * SECOND // 10) for i in range(100)]
    path = write_bag(tmp_path, entries)
    rig = import_rig(path)
    rig.save("rig.yaml")
    fit = RigFit(rig, [], [], [], {}, [])
    monkeypatch.setattr("fastbev.cli.rig.fit_rig", lambda *_: fit)
    return path


READING_A_PART = [
    "rig check rig.yaml BAG --at 0.5",
    "rig fit rig.yaml BAG --at 0.5 --at 1 -o fitted.yaml",
    "view rig.yaml BAG --at 0.5 --cell 0.1 -o top.png",
    "view rig.yaml BAG --frames 3 --cell 0.1 -o top.mp4",
]


@pytest.mark.parametrize("command", [*READING_A_PART, "rig import BAG -o again.yaml"])
def test_the_first_pass_shows_progress(run, long_bag, monkeypatch, command):
    steps = {}

    @contextmanager
    def bar(label, total):
        yield steps.setdefault(label, []).append

    monkeypatch.setattr("fastbev.cli.options.progress_bar", bar)
    unread = long_bag.rename("unread.bag")  # the last bag's pass is remembered
    result = run(*command.replace("BAG", str(unread)).split())
    assert result.status == 0
    assert 80 < sum(steps["reading the bag"]) <= 100
    assert "cut short" not in result.out + result.err


@pytest.mark.parametrize("command", READING_A_PART)
def test_a_cut_after_the_moments_that_are_read_is_a_note(run, long_bag, command):
    os.truncate(long_bag, long_bag.stat().st_size * 3 // 4)
    result = run(*command.replace("BAG", long_bag.name).split())
    assert (result.status, (result.out + result.err).count("drive.bag is cut short")) == (0, 1)


def test_a_cut_that_is_reached_is_named_once(run, long_bag):
    os.truncate(long_bag, long_bag.stat().st_size * 3 // 4)
    result = run("view", "rig.yaml", long_bag, "--cell", 0.1, "-o", "top.mp4")
    assert (result.status, result.err.count("cut short")) == (1, 1)


def test_the_sample_replaces_nothing(run, tmp_path):
    (tmp_path / "drive.bag").write_text("mine")
    result = run("sample-bag")
    assert (result.status, "exists" in result.err) == (2, True)
    assert (tmp_path / "drive.bag").read_text() == "mine"
