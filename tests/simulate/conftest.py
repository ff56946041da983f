import json

import pytest

from fastbev.geometry import builtin_rig
from fastbev.simulate import Simulator


@pytest.fixture(scope="session")
def small_rig():
    return builtin_rig().map(lambda camera: camera.resize(64, 36))


@pytest.fixture(scope="session")
def simulator(small_rig):
    return Simulator(small_rig)


@pytest.fixture
def log():
    """The ego vehicle drives north at 4 m/s, and a car crosses ahead of it, eastwards at 2 m/s."""
    frames = [
        {
            "stamp_ns": 10**18 + index * 500_000_000,
            "ego": [5000.0, 9000 + 2.0 * index, 1.5707963],
            "objects": [
                [7, "regular_vehicle", 4998.0 + index, 9020.0, 4.5, 1.8, 1.5, 0.0],
                [8, "regular_vehicle", 4998.1 + index, 9020.0, 4.4, 1.8, 1.5, 0.0],
                [9, "bicycle", 5003.0, 9010.0, 1.7, 0.5, 1.0, 0.0],
            ],
        }
        for index in range(3)
    ]
    return {
        "object_fields": ["track", "category", "x", "y", "length", "width", "height", "yaw"],
        "ego_fields": ["x", "y", "yaw"],
        "frames": frames,
        "drivable": [[[4994, 8950], [5004, 8950], [5004, 9050], [4994, 9050]]],
        "lane_marks": [{"kind": "dashed_white", "points": [[4998, 8950], [4998, 9050]]}],
        "crossings": [[[4994, 9012], [5004, 9012], [5004, 9015], [4994, 9015]]],
    }


@pytest.fixture
def saved(tmp_path):
    def saved(log):
        (tmp_path / "log.json").write_text(json.dumps(log))
        return tmp_path / "log.json"

    return saved
