import json
import pickle

import numpy as np
import pytest
from data.made import small_tables, write_tables
from numpy.testing import assert_allclose

from fastbev import Error
from fastbev.data import open_dataset


def test_keyframes_come_in_order_with_skew_velocities_and_can_data(tmp_path):
    write_tables(tmp_path / "v1.0-mini", small_tables())
    messages = [
        {
            "utime": 15 * 10**14 + t,
            "accel": [t, 0, 9.8],
            "rotation_rate": [0] * 3,
            "vel": [10, 0, 0],
        }
        for t in (10, 490_000, 510_000)
    ]
    write_tables(tmp_path / "can_bus", {"scene-1_pose": messages})
    data = pickle.loads(pickle.dumps(open_dataset(tmp_path)))  # as for a worker
    assert [frame.name for frame in data] == ["k0", "k1", "k2"]
    assert [frame.labels.observed[0] for frame in data] == [False, True, True]
    for index, frame in enumerate(data):
        assert_allclose(frame.rig["CAM_LEFT"].project((0, 10, 1.5))[0], (615, 360))
        box = (20 - 5 * index, 1 + 2 * index, 1, 4, 2, 1.5, np.pi, 0, 4)
        assert_allclose(frame.labels.boxes, [box], atol=1e-12)
    assert data[1].labels.attributes == ("vehicle.moving",)
    assert data[1].can_bus.tolist() == [490_000, 0, 9.8, 0, 0, 0, 10, 0, 0]
    with pytest.raises(Error, match=r"frame 'k1': cannot read .*left10.05.jpg"):
        data[1].images["CAM_LEFT"]


@pytest.mark.parametrize(
    ("table", "change", "cause"),
    [
        ("sample_annotation", {"size": [2, -4, 1]}, "positive sizes"),
        ("sample_annotation", {"translation": "here"}, "translation"),
        ("sample_annotation", {"instance_token": "x"}, "instance.json has no record .* 'x'"),
        ("instance", {"category_token": "t"}, "unknown class 'tram'"),
        ("ego_pose", {"rotation": [0, 0, 0, 0]}, "length 0"),
    ],
)
def test_a_bad_record_names_its_frame(tmp_path, table, change, cause):
    tables = small_tables()
    tables["category"].append({"token": "t", "name": "tram"})
    tables[table][0].update(change)
    write_tables(tmp_path / "v1", tables)
    with pytest.raises(Error, match=f"v1: frame 'k2': .*{cause}"):
        open_dataset(tmp_path, version="v1")[2]


@pytest.mark.parametrize("text", ["[{", "[" * 100_000, "[{}]", "7", json.dumps({"a": 1})], ids=len)
def test_a_bad_table_is_named(tmp_path, text):
    write_tables(tmp_path / "v1", small_tables())
    (tmp_path / "v1/sample_data.json").write_text(text)
    with pytest.raises(Error, match=r"sample_data\.json"):
        open_dataset(tmp_path / "v1")


def test_a_test_split_has_no_labels(tmp_path):
    write_tables(tmp_path / "v1", small_tables() | {"sample_annotation": []})
    assert open_dataset(tmp_path)[0].labels is None


def test_lyft(shared):
    data = open_dataset(shared / "data/lyft-tables")
    (frame,) = data
    assert (len(frame.rig), frame.stamp_ns, data.map_classes) == (7, 1556675185903083250, ())
    assert [data.classes[index] for index in frame.labels.classes] == ["car"] * 4
    assert frame.labels.observed.all()
    assert np.isnan(frame.labels.boxes[:, 7:]).all()
    assert_allclose(frame.labels.boxes[0, 3:6], (4.495, 2.046, 1.849))
    assert frame.rig["CAM_BACK"].project(frame.labels.boxes[0, :3])[1]
