"""An imported BEVFormer gets from real nuScenes records what its authors' loader gives it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from nn.small import small_model
from numpy.testing import assert_allclose
from pyquaternion import Quaternion

from fastbev import Grid, Rig, pose
from fastbev.data import FolderWriter, Selection, open_dataset, reading
from fastbev.data.frame import ego_from_level
from fastbev.data.layouts import Source
from fastbev.evaluate.models import Follower, moment_of
from fastbev.export import bundle_bytes
from fastbev.nn.bevformer import Anchors, CanData, Detector
from fastbev.nn.bevformer.wrappers import ImportedBEVFormer
from fastbev.nn.layers import recorded
from fastbev.nn.preprocessing import Preprocessing
from fastbev.runtime import Bundle
from fastbev.runtime.bundle import _lidar_position
from fastbev.runtime.driving import Driver
from fastbev.train.batches import Share, run_on
from fastbev.train.recipe import Recipe
from fastbev.train.slim.pca import in_ego
from fastbev.train.stored_batches import DatasetBatches

CPU = torch.device("cpu")
RANGE = (-51.2, 51.2)


@pytest.fixture(scope="module")
def path(shared):
    return shared / "data/nuscenes-drives/nuscenes_infos_val.pkl"


@pytest.fixture(scope="module")
def drive(path):
    """Two frames from Boston, where the lidar is tilted most and w is negative."""
    return Selection(open_dataset(path), [0, 1], None, None)


@pytest.fixture(scope="module")
def model():
    sizes = {"x": RANGE, "y": RANGE, "rows": 12, "columns": 12}
    network = small_model(cameras=6, preprocessing=Preprocessing(scale=0.06), **sizes)
    return ImportedBEVFormer(network).eval()


@pytest.fixture(scope="module")
def expected(model, drive):
    """By `Detector`, which is held to the authors' recorded outputs."""
    found, state = [], None
    for frame in drive:
        detector = Detector(model.network, frame.rig, frame.ego_from_lidar)
        can = CanData(quaternion_sign=-1)
        boxes, state = detector.step(dict(frame.images), frame.world_from_ego, state, can)
        found.append(boxes)
    return found


def assert_same_boxes(boxes, scores, expected):
    assert_allclose(scores, expected.scores, atol=1e-3)
    assert_allclose(boxes, expected.boxes, atol=0.02, rtol=5e-3)


def test_the_encoder_gets_each_records_anchors_and_quaternion(model, path):
    records = {record["token"]: record for record in reading.load_pickle(path)["infos"]}
    dataset, config = open_dataset(path), model.config
    assert sum(frame.negative_quaternion for frame in dataset) == 62
    for frame in dataset[0], dataset[40]:  # two cars, and both signs
        record, matrices = records[frame.name], []
        for camera in record["cams"].values():
            placed = pose(camera["sensor2lidar_translation"], camera["sensor2lidar_rotation"])
            scaled = np.diag([0.06, 0.06, 1]) @ camera["cam_intrinsic"]
            matrices.append(scaled @ np.linalg.inv(placed)[:3])
        with recorded({"encoder": model.network.encoder}) as calls:
            Follower(model)(moment_of(model, frame, CPU))
        _, anchors, can_bus, *_ = calls["encoder"].arguments
        theirs = Anchors.from_matrices(config, torch.tensor(np.array([matrices])), (64, 96))
        assert torch.equal(anchors.seen, theirs.seen)
        inside = ((theirs.positions - 0.5).abs() < 0.5).all(-1)
        assert_allclose(anchors.positions[inside], theirs.positions[inside], atol=1e-4)
        quaternion = np.zeros(4)
        quaternion[:] = Quaternion(record["ego2global_rotation"])  # NumPy takes it for a scalar
        assert_allclose(can_bus[0, 3:7], quaternion, atol=1e-6)


def test_scoring_a_checkpoint(model, drive, expected):
    follower = Follower(model)
    for frame, wanted in zip(drive, expected, strict=True):
        found = follower(moment_of(model, frame, CPU))
        assert_same_boxes(found.boxes[0], found.scores[0], wanted)


def test_running_a_bundle(model, drive, expected):
    rig = Rig(drive[0].mounted_rig)
    bundle = Bundle.from_bytes(bundle_bytes(model, "float32", rig, references=False))
    assert bundle.lidar_position == model.lidar_position
    for step, wanted in zip(Driver(bundle).along(drive), expected, strict=True):
        assert_same_boxes(step.result.boxes, step.result.scores, wanted)


@torch.no_grad()
def test_teaching(model, drive, expected):
    recipe = Recipe(steps=1, batch=2, augmentation={"without_history": 0})
    rig = model.input_rig(drive[0].mounted_rig)
    batches = DatasetBatches(model, Source.of("drive", drive), drive, recipe, Share(), False, rig)
    draw = batches[0]
    batch = batches.batch(draw)._replace(ego_from_level=draw["ego_from_level"])
    found = in_ego(model.decode(run_on(batch, model)), batch)
    for place, index in enumerate(batch.has_history.tolist()):
        assert_same_boxes(found.boxes[place], found.scores[place], expected[index])


def test_another_kind_of_lidar_is_not_the_models(model, drive):
    frame = drive[0]
    assert ego_from_level(frame, model.lidar_position) is not None
    assert ego_from_level(frame, (0, 0, 0)) is None
    assert ego_from_level(replace(frame, ego_from_lidar=pose((1, 0, 1.8))), (1, 0, 1.8)) is None


def test_a_plain_folder_keeps_both(drive, tmp_path):
    frame = replace(drive[0], lidar=None, labels=None)
    FolderWriter(tmp_path / "copy", classes=[], link_images=True).add(frame)
    copy = open_dataset(tmp_path / "copy")[0]
    assert copy.negative_quaternion
    assert_allclose(copy.ego_from_lidar, frame.ego_from_lidar, atol=1e-6)


def test_a_bundle_of_0_1_0_is_known_by_its_grid(model):
    manifest = {"tensors": {"can_bus": {}}}
    assert _lidar_position(manifest, model.grid) == model.lidar_position
    assert _lidar_position(manifest, Grid(RANGE, RANGE, 0.8)) is None
    assert _lidar_position({"tensors": {}}, model.grid) is None
