import json

import numpy as np
import pytest
import torch

from fastbev import Error
from fastbev.simulate import SimulatedDrives, Simulator, TrafficLog, kinds


def test_a_log_is_replayed_in_the_ego_frame(log, saved, small_rig, device):
    simulator = Simulator(small_rig, device, traffic=TrafficLog.load(saved(log)))
    clips = simulator.clips([0], [[0.25]])
    assert clips.classes[0, 0, :2].tolist() == [kinds.CAR, -1]  # no double, and no bicycle
    assert clips.observed[0, 0, 0]
    wanted = [19, 1.5, 0.75, 4.5, 1.8, 1.5, -np.pi / 2, 0, -2]
    np.testing.assert_allclose(clips.boxes[0, 0, 0].cpu(), wanted, atol=1e-4)
    np.testing.assert_allclose(clips.world_from_ego[0, 0, :2, 3].cpu(), (5000, 9001), atol=1e-5)
    points = torch.tensor([[[0, 5.8], [0, 6.2], [0, -3.8], [0, -4.2], [12, 0], [300, 0]]])
    assert clips.segmentation(0, points)[0].tolist() == [[1, 0, 1, 0, 1, 255], [0, 0, 0, 0, 1, 255]]


def test_columns_are_read_by_name(log, saved):
    usual = TrafficLog.load(saved(log))
    for fields in (log["object_fields"], log["ego_fields"]):
        fields.reverse()
    for frame in log["frames"]:
        for row in (frame["ego"], *frame["objects"]):
            row.reverse()
    reversed_log = TrafficLog.load(saved(log))
    np.testing.assert_array_equal(reversed_log.things, usual.things)
    np.testing.assert_array_equal(reversed_log.ego, usual.ego)


def test_an_empty_street_is_a_log_too(log, saved, small_rig):
    for frame in log["frames"]:
        frame["objects"] = []
    drives = SimulatedDrives(Simulator(small_rig, traffic=TrafficLog.load(saved(log))))
    assert (len(drives), len(drives[-1].labels), drives[-1].stamp_ns) == (3, 0, 10**18 + 10**9)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("frames", 1, "objects", 2, 1), "tram", "frame 1, object 2: unknown category 'tram'"),
        (("frames", 1, "objects", 0, 4), -1, "frame 1, object 0: length is -1"),
        (("frames", 2, "objects", 0, 2), float("nan"), "frame 2, object 0: x is nan"),
        (("frames", 0, "objects", 1, 0), 7, "track 7 is in the frame twice"),
        (("frames", 0, "objects", 1), [1, "car"], "it has 2 values"),
        (("frames", 2, "stamp_ns"), 5, "frame 2: stamp_ns"),
        (("frames", 2, "ego", 0), 1e6, "split the log"),
        (("ego_fields", 2), "heading", "ego_fields is"),
        (("drivable",), [], "drivable"),
        (("format",), 2, "format"),
        (("crosings",), [], "crosings"),
    ],
)
def test_a_bad_log_is_refused_by_file_and_frame(log, saved, path, value, message):
    part = log
    for key in path[:-1]:
        part = part[key]
    part[path[-1]] = value
    with pytest.raises(Error, match=rf"log\.json: .*{message}"):
        TrafficLog.load(saved(log))


def test_deep_nesting_is_refused(tmp_path):
    (tmp_path / "log.json").write_text("[" * 100_000)
    with pytest.raises(Error, match="recursion limit"):
        TrafficLog.load(tmp_path / "log.json")


def test_the_real_log_keeps_its_cars_and_its_road(shared, small_rig):
    path = shared / "data/av2-traffic/log.json"
    log, raw = TrafficLog.load(path), json.loads(path.read_text())["frames"]
    assert not (log.kinds == kinds.CYCLIST).any()
    assert log.present.sum() < sum(len(frame["objects"]) for frame in raw)
    drives = SimulatedDrives(Simulator(small_rig, traffic=log))
    frame = drives[10]
    (source,) = (each for each in raw if each["stamp_ns"] == frame.stamp_ns)
    cars = frame.labels.boxes[frame.labels.classes == kinds.CAR]
    in_world = cars[:, :2] @ frame.world_from_ego[:2, :2].T + frame.world_from_ego[:2, 3]
    logged = np.array([row[2:4] for row in source["objects"] if row[1] == "regular_vehicle"])
    gaps = np.linalg.norm(in_world[:, None] - logged, axis=-1)
    assert gaps.min(1).max() < 0.01
    assert gaps.min(0)[np.linalg.norm(logged - source["ego"][:2], axis=-1) < 70].max() < 1
    assert drives.segmentation(10, cars[:, :2])[0].mean() > 0.8
