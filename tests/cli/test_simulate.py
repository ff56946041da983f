import json

import numpy as np
import pytest

from fastbev.data import open_dataset
from fastbev.geometry import builtin_rig
from fastbev.simulate import SimulatedDrives, Simulator


def test_the_folder_reads_back_as_the_drives(run):
    options = ("--seed", 4, "--frames", 3, "--rate", 0.2, "--width", 64, "--json")
    result = run("simulate", "-o", "drives", *options)
    assert (result.status, json.loads(result.out)["frames"]) == (0, 3)
    stored = open_dataset("drives")
    rig = builtin_rig().map(lambda camera: camera.resize(64, 36))
    made = SimulatedDrives(Simulator(rig), (4, 5), rate=0.2)
    assert [stored[i].drive for i in range(3)] == ["seed-4", "seed-4", "seed-5"]
    got, wanted = stored[1], made[1]
    assert got.stamp_ns == 5 * 10**9
    np.testing.assert_allclose(got.labels.boxes, wanted.labels.boxes, atol=1e-6)
    np.testing.assert_array_equal(got.labels.observed, wanted.labels.observed)
    np.testing.assert_allclose(got.rig[3].ego_from_camera, wanted.rig[3].ego_from_camera, atol=1e-9)
    assert np.abs(got.images["back"].astype(int) - wanted.images["back"]).mean() < 6
    points = np.stack(np.meshgrid(*[np.arange(-30.0, 30)] * 2), -1)
    for index in (1, 2):
        assert (
            stored.segmentation(index, points) != made.segmentation(index, points)
        ).mean() < 1e-3


def test_it_writes_over_nothing(refusal, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "is not empty" in refusal("simulate", "-o", ".", "--width", 32)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("options", "message"),
    [(("--traffic", "none.json"), "cannot read none.json"), (("--rate", 0), "rate is 0")],
)
def test_bad_options_are_refused(refusal, tmp_path, options, message):
    assert message in refusal("simulate", "-o", "drives", "--width", 32, *options)
    assert not (tmp_path / "drives").exists()
