"""`view` and `run` on recordings."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import cv2
import made_bags
import numpy as np
import pytest
import tiny_model
from made_recordings import MS, RIG, UNIX, flat, number_of, read_film, write_film, write_sequence

import fastbev
from fastbev.cli.streaming import unwinding_when_killed
from fastbev.cli.view import DRIVE
from fastbev.data import open_dataset
from fastbev.data.folder import HEADER
from fastbev.data.recordings import open_recording, recording
from fastbev.runtime.showing import TopViews

FRONT, BACK = RIG.names
VIEW = "view", "rig.yaml", "--x", -6, 6, "--y", -2.5, 2.6, "--cell", 0.1


def shown(picture):
    """The number of each camera's image, or None where it is hatched."""
    patches = picture[16:28, 20:32], picture[-28:-16, 20:32]
    return tuple(None if np.median(patch) < 60 else number_of(patch) for patch in patches)


@pytest.fixture
def drive(run):
    RIG.save("rig.yaml")
    for name, numbers in ((FRONT, [0, 1, 2, 4, 5]), (BACK, [0, 2, 4, 5])):
        write_sequence(Path("drive", name), numbers, lambda n: f"{UNIX + n * 50 * MS}.png")


def test_a_video_plays_in_true_time_and_hatches_what_was_dropped(run, drive, device):
    result = run(*VIEW, "drive", "-o", "top.mp4", "--json", "--device", device)
    report, (pictures, rate) = json.loads(result.out), read_film("top.mp4")
    assert list(map(shown, pictures)) == [(0, 0), (1, None), (2, 2), (None, None), (4, 4), (5, 5)]
    assert (result.status, result.err, rate, pictures[0].shape) == (0, "", 20, (120, 52, 3))
    assert (report["frames"], report["dropped"]) == (5, {FRONT: 0, BACK: 1})
    assert min(report[f"{stage}_ms"] for stage in ("decoding", "stitching", "encoding")) > 0


def test_images_are_named_by_their_stamps_and_replace_nothing(run, refusal, drive):
    result = run(*VIEW, "drive", "-o", "top", "--at", 0.05, "--frames", 2)
    assert f"unseen: {BACK} in 1 " in result.out
    assert sorted(os.listdir("top")) == [f"{UNIX + n * 50 * MS}.png" for n in (1, 2)]
    assert "new or empty folder" in refusal(*VIEW, "drive", "-o", "top")
    assert "one of the inputs" in refusal(*VIEW, "drive", "-o", f"drive/front/{UNIX}.png")
    assert run(*VIEW, "drive", "-o", "top.png", "--at", 0.2).status == 0
    assert shown(cv2.imread("top.png")) == (4, 4)


def test_an_unreadable_frame_is_unseen_and_fails_the_command(run, drive):
    os.truncate(path := f"drive/front/{UNIX}.png", 50)
    result = run(*VIEW, "drive", "-o", "top.mp4")
    assert (result.status, result.err) == (1, f"fastbev: {path} is truncated\n")
    assert list(map(shown, read_film("top.mp4")[0]))[:3] == [(None, 0), (1, None), (2, 2)]


def test_a_video_that_is_cut_after_the_picture_is_named(run):
    RIG.save("rig.yaml")
    for name in RIG.names:
        write_film(Path(f"{name}.avi"), [flat(number % 10) for number in range(200)])
    os.truncate("front.avi", os.path.getsize("front.avi") // 2)
    result = run(*VIEW, *(f"{name}.avi" for name in RIG.names), "-o", "top.png", "--at", 0.2)
    assert (result.status, shown(cv2.imread("top.png"))) == (0, (2, 2))
    assert "fastbev: front.avi is truncated\n" in result.err


def test_nothing_readable_keeps_the_older_output(refusal, drive):
    for path in Path("drive").glob("*/*"):
        os.truncate(path, 50)
    Path("top.mp4").write_text("old")
    assert "is truncated" in refusal(*VIEW, "drive", "-o", "top.mp4")
    assert Path("top.mp4").read_text() == "old"


def test_a_video_that_is_read_is_never_overwritten(refusal, drive):
    for name in RIG.names:
        write_film(Path(f"{name}.mp4"), [flat(0)])
    assert "one of the inputs" in refusal(*VIEW, ".", "-o", "front.mp4")


def test_a_signal_that_comes_twice_does_not_cut_the_cleaning_short():
    cleaned = []

    def work():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGHUP)
            cleaned.append(True)

    with pytest.raises(SystemExit), unwinding_when_killed():
        work()
    assert (cleaned, signal.getsignal(signal.SIGTERM)) == ([True], signal.SIG_DFL)


@pytest.mark.parametrize("name", ["top.mp4", "top"])
def test_a_signal_leaves_the_older_output_and_nothing_else(run, drive, monkeypatch, name):
    usual = TopViews.__call__

    def stitch(views, images):
        if len(images) == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return usual(views, images)

    monkeypatch.setattr(TopViews, "__call__", stitch)
    Path("top.mp4").write_text("old")
    assert run(*VIEW, "drive", "-o", name).status == 128 + signal.SIGTERM
    assert Path("top.mp4").read_text() == "old"
    assert sorted(os.listdir()) == ["drive", "rig.yaml", "top.mp4"]


def test_labels_come_out_unchanged(run, refusal, drive):
    assert run(*VIEW, "drive", "--labels", "-o", "top").status == 0
    labels = cv2.imread(f"top/{UNIX + 50 * MS}.png", cv2.IMREAD_UNCHANGED)
    assert (labels.shape, np.unique(labels).tolist()) == ((120, 51), [88, 255])
    assert (labels[60:] == 255).all()
    for name in ("top.mp4", "top.jpg"):
        assert "would change the labels" in refusal(*VIEW, "drive", "--labels", "-o", name)


def test_a_data_folder_is_viewed(run):
    rig = fastbev.data.open_dataset(DRIVE)[0].mounted_rig
    rig.save("rig.yaml")
    assert run("view", "rig.yaml", DRIVE, "--cell", 0.5, "--frames", 3, "-o", "top.mp4").status == 0
    pictures, rate = read_film("top.mp4")
    assert (len(pictures), rate) == (3, 8)


def test_ten_times_the_length_takes_the_same_memory():
    script = Path(__file__).parents[2] / "scripts/measure_recording.py"
    command = [sys.executable, script, "--frames", "15", "--shrink", "4", "--json"]
    short, long = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    assert (short["frames"], long["frames"]) == (15, 150)
    assert long["peak_mib"] < short["peak_mib"] + 10  # keeping the pictures alone would take 25


@pytest.fixture
def bag(run):
    """Three frames at 6 m/s, in which the second camera fires 50 ms late."""
    Path("model.bev").write_bytes(tiny_model.bundle_bytes())

    def write(odometry=True):
        entries = []
        for index in range(3):
            stamp, (front, other) = UNIX + index * 500 * MS, tiny_model.frame(index)[0].values()
            entries += [made_bags.odom(fastbev.pose((3 * index, 0, 0)), stamp)] * odometry
            entries.append(made_bags.image(front, stamp=stamp, time=stamp))
            late = stamp + 50 * MS
            entries.append(made_bags.image(other, topic="/cam1/image", stamp=late, time=late))
        return "run", "model.bev", made_bags.write_bag(Path(), entries), "back_left=/cam1/image"

    return write


def records(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_run_follows_a_bag_s_odometry(run, refusal, bag):
    command = bag()
    assert "/front/image_raw, /cam1/image" in refusal(*command[:-1], "-o", "out.jsonl")
    assert run(*command, "-o", "out.jsonl", "--min-score", 0).status == 0
    assert [record["history_age"] for record in records()] == [0, 0.5, 0.5]
    front, other = tiny_model.RIG
    fired = [front.ego_from_camera, other.moved(fastbev.pose((0.3, 0, 0))).ego_from_camera]
    with fastbev.Pipeline.load("model.bev") as pipeline:
        for index, record in enumerate(records()):
            motion = fastbev.pose((3 * index, 0, 0)), UNIX + index * 500 * MS
            found = pipeline.step(
                tiny_model.frame(index)[0], *motion, ego_from_camera=np.array(fired)
            )
            np.testing.assert_allclose([b["box"] for b in record["boxes"]], found.boxes, atol=1e-3)
    assert run(*command, "-o", "out.mp4").status == 0
    pictures, rate = read_film("out.mp4")
    assert (len(pictures), rate) == (3, 2)


def test_run_without_poses_has_no_history_unless_it_stands(run, refusal, bag):
    command = *bag(odometry=False), "-o"
    assert "3 frames have no odometry" in run(*command, "out.jsonl").err
    assert [record["events"] for record in records()] == [["no_history", "no_odometry"]] * 3
    assert "world frame" in refusal(*command, "out.json")
    tiny_model.RIG.save("rig.yaml")
    assert run(*command, "out.jsonl", "--standing", "--rig", "rig.yaml").err == ""
    assert [record["history_age"] for record in records()] == [0, 0.5, 0.5]


def test_run_writes_what_a_truncated_bag_holds(run, bag):
    command = bag()
    os.truncate(command[2], os.path.getsize(command[2]) * 3 // 4)
    result = run(*command, "-o", "out.jsonl")
    assert result.status == 1
    assert "drive.bag is cut short" in result.err
    assert [record["status"] for record in records()][:2] == ["ok", "ok"]


@made_bags.needs_rosbags
@pytest.mark.parametrize("kind", ["ros1-lz4", "sqlite3", "mcap"])
def test_a_bag_s_first_pass_shows_progress_and_a_clock_that_differs(tmp_path, kind):
    entries = [
        made_bags.image(made_bags.noise(n), topic=f"/{name}/image", stamp=time - late, time=time)
        for n, time in enumerate(range(UNIX, UNIX + 3000 * MS, 100 * MS))
        for name, late in ((FRONT, 0), (BACK, 2000 * MS))
    ]
    shares = []
    path = made_bags.write_bag(tmp_path, entries, kind)
    [note] = open_recording(RIG, path, progress=shares.append).notes
    assert f"/{BACK}/image is stamped 2.00 s before" in note
    assert shares == sorted(shares)
    assert (shares[0], 0.7 < shares[-1] <= 1) == (0, True)


def test_the_way_to_a_late_start_can_be_interrupted(run, drive, monkeypatch):
    passed = []

    def endless(*_):
        for number in range(100_000):
            passed.append(number)
            if number == 10:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            yield number, {}

    monkeypatch.setattr(recording, "pair", endless)
    assert run(*VIEW, "drive", "-o", "top.mp4", "--at", 1000).status == 128 + signal.SIGTERM
    assert len(passed) < 10_000


def test_a_data_set_s_image_is_not_overwritten_through_its_header(run, refusal):
    shutil.copytree(DRIVE, "data")
    open_dataset("data")[0].rig.save("rig.yaml")
    image = open_dataset("data")[0].images.paths["front"]
    assert "one of the inputs" in refusal("view", "rig.yaml", f"data/{HEADER}", "-o", image)
