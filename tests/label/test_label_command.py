"""`fastbev label` from end to end, with tiny random networks on the demo's simulated drive."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from tiny_networks import tiny_detector, tiny_road_network

import fastbev
from fastbev.data import UNKNOWN, Selection, is_model_labelled, open_dataset, write_folder
from fastbev.data.drives import drives_of
from fastbev.data.video import write_video
from fastbev.label import labelling
from fastbev.label.labelling import label
from fastbev.label.networks import Detector2D

DEMO = Path(fastbev.__file__).parent / "demo" / "drive"
FRAMES = 6


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("networks")
    return {
        "detector": tiny_detector(folder / "detector"),
        "road_network": tiny_road_network(folder / "road"),
    }


@pytest.fixture
def options(networks):
    return ["--detector", networks["detector"], "--road-network", networks["road_network"]]


@pytest.fixture
def data(tmp_path):
    """Two drives."""
    write_folder(tmp_path / "data", Selection(open_dataset(DEMO), range(0, 4 * FRAMES, 2)))
    path = tmp_path / "data" / "frames.jsonl"
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    named = (line | {"drive": "a/[b]" if i < FRAMES else "c"} for i, line in enumerate(lines))
    path.write_text("\n".join(map(json.dumps, named)))
    return path.parent


def contents(folder):
    files = [folder / "frames.jsonl", *sorted(folder.rglob("*.png"))]
    return [path.read_bytes() for path in files]


def test_it_writes_a_marked_folder_that_links_the_images(run, data, options, device):
    result = run("label", data, "-o", "out", *options, "--device", device)
    assert result.status == 0, result.err
    assert "a/[b]: detecting 6 frames" in result.err
    labels, source = open_dataset("out"), open_dataset(data)
    assert is_model_labelled(labels)
    assert labels.simulated
    assert (labels.classes, labels.map_classes) == (
        ("car", "truck", "bicycle", "pedestrian"),
        ("drivable",),
    )
    assert len(labels) == len(source)
    assert not list(Path("out").rglob("*.jpg"))
    assert not Path("out/unfinished").exists()
    for index in (0, -1):
        assert labels[index].rig == source[index].rig
        assert np.array_equal(labels[index].images["back"], source[index].images["back"])
    assert sum(len(labels[index].labels) for index in range(len(labels)))
    for video in ("0-a__b_", "1-c"):
        assert cv2.VideoCapture(f"out/videos/{video}.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == FRAMES


def test_the_sources_own_labels_make_no_difference(data, networks, tmp_path):
    label(open_dataset(data, drives=["c"]), tmp_path / "with", **networks)
    lines = [json.loads(line) for line in (data / "frames.jsonl").read_text().splitlines()]
    bare = ({k: v for k, v in line.items() if k not in ("objects", "maps")} for line in lines)
    (data / "frames.jsonl").write_text("\n".join(map(json.dumps, bare)))
    shutil.rmtree(data / "maps")
    label(open_dataset(data, drives=["c"]), tmp_path / "without", **networks)
    assert contents(tmp_path / "with") == contents(tmp_path / "without")


def test_a_stopped_run_goes_on_without_repeating_the_networks(
    data, networks, tmp_path, monkeypatch
):
    label(open_dataset(data), tmp_path / "whole", **networks)
    calls, detect = [], Detector2D.__call__

    def counted(self, *arguments):
        calls.append(1)
        if len(calls) == FRAMES + 4:
            raise KeyboardInterrupt
        return detect(self, *arguments)

    monkeypatch.setattr(Detector2D, "__call__", counted)
    with pytest.raises(KeyboardInterrupt):
        label(open_dataset(data), tmp_path / "stopped", **networks)
    with pytest.raises(fastbev.Error, match="not a data set"):
        open_dataset(tmp_path / "stopped")
    (tmp_path / "stopped").rename(tmp_path / "moved")
    for _ in range(2):
        label(open_dataset(data), tmp_path / "moved", **networks)
    assert len(calls) == 2 * FRAMES + 1  # the interrupted frame is the only one done twice
    assert contents(tmp_path / "moved") == contents(tmp_path / "whole")


@pytest.mark.slow
def test_two_processes_give_what_one_does(data, networks, options, tmp_path):
    label(open_dataset(data), tmp_path / "one", **networks)
    command = [sys.executable, "-m", "fastbev", "label", data, "-o", tmp_path / "two", *options]
    result = subprocess.run([*command, "--devices", "2", "--json"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert [each["drive"] for each in json.loads(result.stdout)["drives"]] == ["a/[b]", "c"]
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


def test_a_damaged_or_missing_image_is_a_dropped_camera(run, data, options):
    paths = open_dataset(data)[FRAMES + 2].images.paths
    paths["front"].write_bytes(paths["front"].read_bytes()[:300])
    paths["back"].unlink()
    result = run("label", data, "--drive", "c", "-o", "out", *options)
    assert result.status == 0, result.err
    assert "dropped, and so unseen: front in 1, back in 1" in result.out
    assert paths["front"].name in result.err
    assert len(open_dataset("out")[2].images) == 4


def test_images_with_no_odometry_are_labelled_frame_by_frame(run, data, options):
    rig = open_dataset(data)[0].mounted_rig
    sources = [f"{name}={data / 'images' / f'{i}-{name}'}" for i, name in enumerate(rig.names)]
    arguments = "label", *sources, "--rig", data / "rig.yaml", "--frames", 3, *options
    result = run(*arguments, "-o", "out")
    assert result.status == 0, result.err
    assert "3 of 3 frames have no odometry" in result.err
    labels = open_dataset("out")
    assert len({labels[index].drive for index in range(3)}) == 3
    assert np.isnan(labels[0].labels.boxes[:, 7:]).all()
    assert (labels.segmentation(0, [(5, 0)]) == UNKNOWN).all()
    assert not list(Path("out").rglob("*.jpg"))

    result = run(*arguments, "-o", "standing", "--standing", "--rate", 5)
    assert "odometry" not in result.err
    assert "road" in result.err
    assert [each.stamp_ns for each in open_dataset("standing")] == [0, 2 * 10**8, 4 * 10**8]


def test_a_bag_is_labelled_with_its_odometry(run, options):
    assert run("sample-bag", "-o", "drive.bag", "--frames", 4).status == 0
    assert run("rig", "import", "drive.bag", "--height", 0.3, "-o", "rig.yaml").status == 0
    result = run("label", "drive.bag", "--rig", "rig.yaml", "-o", "out", *options)
    assert result.status == 0, result.err
    labels = open_dataset("out")
    assert not np.allclose(labels[0].world_from_ego, labels[3].world_from_ego)
    assert len(list(Path("out").rglob("*.jpg"))) == 4 * len(labels[0].rig)


def test_a_detector_that_finds_nothing_says_so(run, data, networks, options, monkeypatch):
    nothing = np.zeros((0, 7), np.float32)
    monkeypatch.setattr(
        Detector2D, "__call__", lambda _, rig, images: dict.fromkeys(images, nothing)
    )
    result = run("label", data, "--drive", "c", "-o", "out", *options)
    assert (result.status, "no object was found" in result.err) == (0, True)
    assert len(open_dataset("out")[0].labels) == 0


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--detector", "./absent"], "cannot load the detector './absent'"),
        (["--lidar"], "has no lidar"),
        (["--standing"], "has its own rigs, poses and stamps"),
    ],
)
def test_a_refusal_leaves_nothing_behind(run, data, options, more, message):
    result = run("label", data, "-o", "out", *options, *more)
    assert (result.status, message in result.err) == (2, True), result.err
    assert not Path("out").exists()


def test_it_keeps_out_of_a_folder_that_holds_something_else(run, data, options):
    before = contents(data)
    assert "is not empty" in run("label", data, "-o", data, *options).err
    assert contents(data) == before
    assert run("label", data, "--drive", "c", "--frames", 2, "-o", "out", *options).status == 0
    assert "other drives, frames or cameras" in run("label", data, "-o", "out", *options).err


def edit(data, change):
    lines = [json.loads(line) for line in (data / "frames.jsonl").read_text().splitlines()]
    change(lines)
    (data / "frames.jsonl").write_text("\n".join(map(json.dumps, lines)))


def test_a_resume_with_another_rate_mask_or_path_is_refused(run, data, options):
    arguments = "label", data, "--drive", "c", "-o", "out", *options
    assert "detecting 3 frames" in run(*arguments, "--rate", 2).err
    assert len(open_dataset("out")) == 3
    assert "other drives" in run(*arguments, "--rate", 1).err

    rig = fastbev.Rig.load(data / "rig.yaml")
    rig.map(lambda c: replace(c, mask=np.tri(c.height, c.width, dtype=bool))).save(
        data / "rig.yaml"
    )
    assert "other drives" in run(*arguments, "--rate", 2).err
    rig.save(data / "rig.yaml")
    assert run(*arguments, "--rate", 2).status == 0
    edit(data, lambda lines: lines[FRAMES]["world_from_ego"].update(translation=[1, 2, 3]))
    assert "other drives" in run(*arguments, "--rate", 2).err


def test_another_video_of_the_same_length_is_no_resume(run, data, options):
    frames = open_dataset(data)
    fastbev.Rig([frames[0].mounted_rig["front"]]).save("rig.yaml")
    for name in ("front", "back"):
        write_video(Path(f"{name}.mp4"), [frames[i].images[name] for i in range(2)], 10)
    arguments = "--rig", "rig.yaml", "-o", "out", *options
    assert run("label", "front=front.mp4", *arguments).status == 0
    assert "other drives" in run("label", "front=back.mp4", *arguments).err


def test_a_drive_that_cannot_be_labelled_is_refused_before_any_other_is(run, data, options):
    for index in range(FRAMES, 2 * FRAMES):
        for path in open_dataset(data)[index].images.paths.values():
            path.unlink()
    assert "drive 'c' has none of its images" in run("label", data, "-o", "out", *options).err
    fastbev.Rig.load(data / "rig.yaml").map(lambda c: c.resize(64, 36)).save(data / "small.yaml")
    edit(data, lambda lines: lines[-1].update(rig="small.yaml"))
    assert "start a new drive there" in run("label", data, "-o", "out", *options).err
    assert not Path("out").exists()


def test_drives_keep_the_names_that_they_are_given(data, networks, tmp_path):
    drive = drives_of(open_dataset(data))[0].thinned(most=1)
    label([replace(drive, name=name) for name in "xy"], tmp_path / "out", **networks)
    assert [frame.drive for frame in open_dataset(tmp_path / "out")] == ["x", "y"]


def test_a_jump_in_the_odometry_is_named(run, data, options):
    def jump(lines):
        for line in lines[-3:]:
            line["world_from_ego"]["translation"][1] += 9

    edit(data, jump)
    result = run("label", data, "--drive", "c", "-o", "out", *options)
    assert "the odometry jumps at 1 of 6 frames, first at frame 3" in result.err


def test_frames_with_an_empty_sweep_or_none_are_counted(run, data, options):
    (data / "empty.bin").touch()
    edit(data, lambda lines: lines[FRAMES].update(lidar={"file": "empty.bin", "floats": 4}))
    result = run("label", data, "--drive", "c", "--frames", 2, "--lidar", "-o", "out", *options)
    assert (result.status, "2 of 2 frames have no lidar points" in result.err) == (0, True)


def test_a_solver_that_dies_is_named_and_loses_nothing(run, data, options, monkeypatch):
    lift, parent = labelling.lift, os.getpid()
    arguments = "label", data, "--frames", 2, "-o", "out", *options
    with monkeypatch.context() as patch:
        patch.setattr(
            labelling, "lift", lambda *a: lift(*a) if os.getpid() == parent else os._exit(9)
        )
        result = run(*arguments)
    assert (result.status, "solves the drives died" in result.err) == (2, True)
    assert len(list(Path("out/unfinished/0").glob("*.npz"))) == 2
    assert run(*arguments).status == 0


def test_a_busy_solver_ends_when_its_parent_is_killed():
    program = """
import os, time
from fastbev.label.lifting import solvers
pool, _ = solvers(1)
print(pool.submit(abs, -1).result(), flush=True)
pool.submit(time.sleep, 40)
time.sleep(0.3)
os.kill(os.getpid(), 9)
"""
    # The pipes stay open for as long as any of its processes lives.
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=30)
    assert (result.returncode, result.stdout) == (-9, b"1\n")


def test_eval_scores_a_folder_of_labels(run, data):
    shutil.copytree(data, "labels")
    same = json.loads(run("eval", "labels", data, "--drive", "c", "--json").out)
    assert (same["frames"], same["IoU"]["drivable"]) == (FRAMES, 1)
    assert same["AP"]["car"] == pytest.approx(1)

    lines = [json.loads(line) for line in Path("labels/frames.jsonl").read_text().splitlines()]
    for line in lines:
        line["maps"] = {}
        for each in line["objects"]:
            each["centre"][1] += 0.7
    Path("labels/frames.jsonl").write_text("\n".join(map(json.dumps, lines[FRAMES + 1 :])))
    moved = json.loads(run("eval", "labels", data, "--json").out)
    assert (moved["frames"], moved["IoU"]["drivable"]) == (FRAMES - 1, 0)
    assert moved["errors_by_class"]["car"]["translation"] == pytest.approx(0.7, abs=0.01)
    assert "no frame of the labels" in run("eval", "labels", data, "--drive", "a/[b]").err


def test_views_are_written_beside_the_folder_or_from_a_finished_one(run, data, options):
    pytest.importorskip("mcap_ros2")
    from viewer_files import frames_of

    result = run("label", data, "-o", "out.mcap", "--images", "--frames", 2, *options)
    assert result.status == 0, result.err
    labels, frames = open_dataset("out-labels"), frames_of(Path("out.mcap"))
    assert len(frames) == len(labels) == 4
    for index, frame in enumerate(frames):
        assert frame.tracks == labels[index].labels.scoring(0.4).tracks.tolist()
        np.testing.assert_allclose(frame.world_from_ego, labels[index].world_from_ego, atol=1e-9)
        assert frame.cameras["back"].image is not None
        assert "Model-labelled" in frame.topics["/fastbev/markers"].markers[-1].text
    again = "label", data, "--frames", 2, *options, "-o", "out-labels", "-o"
    assert "detecting" not in run(*again, "out-labels/last.png").err
    assert cv2.imread("out-labels/last.png").any()
    for taken in (next(data.rglob("*.jpg")), next(Path("out-labels/drives").rglob("*.png"))):
        before = taken.read_bytes()
        assert "one of the inputs" in run(*again, taken).err
        assert taken.read_bytes() == before
