import json
from collections import Counter

import made_bundles as made
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tiny_model import RIG, frame

import fastbev
from fastbev import Bundle, Calibration, Error, Pipeline, Plan, ops
from fastbev.nn.engine import TorchEngine
from fastbev.runtime import OnnxEngine, driving
from fastbev.runtime.driving import Driver

LANES = 'lanes "é"'
BUNDLE = Bundle.from_bytes(made.bundle_bytes())
FORWARD = {c.name: fastbev.pose((3, 0, 0)) @ c.ego_from_camera for c in RIG}


def expected_of(images, rig):
    """By NumPy and the operators, from the preprocessed images."""
    given, features = made.CONSTANTS, images.transpose(0, 3, 1, 2)[None]
    cells = made.FIRST_CELLS + int(rig[RIG.names[0]].ego_from_camera[0, 3])
    splatted, pooled = np.zeros((71, 3)), np.zeros((6, 3))
    points = images[:, None] * given["depth"].transpose(0, 3, 1, 2)[..., None]
    np.add.at(splatted, cells, points)
    rows = images.reshape(-1, 3)
    np.add.at(pooled, given["sum_of"], rows[given["row_of"]] * given["gains"][:, None])
    sampling = given["anchors"], given["seen"] > 0, given["locations"], given["weights"]
    plans = {"stored": (made.INPUT_RIG, "bilinear"), "nearest": (rig, "nearest")}
    return {
        LANES: splatted[:70].reshape(2, 5, 7, 3).transpose(1, 2, 0, 3).reshape(1, 5, 7, 6),
        "pooled": pooled[:5],
        "deformed": ops.deform_cameras(rows.reshape(1, 2, -1, 1, 3), [(18, 32)], *sampling),
        "seen": given["seen"],
    } | {
        name: ops.project(features, Plan.build(own, made.GRID, (18, 32), how)).transpose(0, 2, 3, 1)
        for name, (own, how) in plans.items()
    }


@pytest.mark.parametrize("captured", [False, True])
def test_outputs_follow_the_images_and_the_calibration(device, captured):
    engine = TorchEngine(search_seconds=0) if captured or device == "cuda" else None
    graphs = captured and device == "cuda"
    with Pipeline(BUNDLE, device, engine=engine, cuda_graph=graphs) as pipeline:
        before, motion = np.zeros((5, 3)), np.eye(4)
        for index, moved in enumerate([False, True, True, False]):
            result = pipeline.step(*frame(index), ego_from_camera=FORWARD if moved else None)
            rig = made.INPUT_RIG.map(lambda c, m=moved: c.moved(fastbev.pose((3 * m, 0, 0))))
            expected = expected_of(pipeline.tensor("images"), rig)
            expected |= {"before": before, "motion": motion[None]}
            assert {n: (v.dtype.name, v.shape) for n, v in result.outputs.items()} == BUNDLE.outputs
            for name, values in result.outputs.items():
                assert_allclose(values, expected[name], atol=2e-4, err_msg=name)
            before, motion = expected["pooled"], fastbev.pose((-2, 0, 0))
            calibration = Calibration.of(rig)
            assert_allclose(pipeline.tensor("poses"), calibration.matrices, atol=1e-6)
            assert_allclose(pipeline.tensor("intrinsics"), calibration.intrinsics, rtol=1e-6)
            assert_allclose(pipeline.tensor("optics"), calibration.optics, rtol=1e-6)
        assert (result.boxes.shape, result.segmentation.shape) == ((0, 9), (0, 0, 0))


def test_a_calibration_graph_runs_only_when_the_cameras_change():
    runs = Counter()

    class Counting(OnnxEngine):
        def load(self, graph):
            run = super().load(graph)
            return lambda: (runs.update([graph.name]), run())

    with Pipeline(BUNDLE, engine=Counting()) as pipeline:

        def runs_geometry(images, *rest, **options):
            runs.clear()
            pipeline.step(images, *rest, **options)
            assert runs["image"] == 1
            return runs["geometry"]

        assert not runs_geometry(*frame(0))
        assert runs_geometry(*frame(1), ego_from_camera=FORWARD)
        assert not runs_geometry(*frame(2), ego_from_camera=FORWARD)
        assert runs_geometry(*frame(3))
        pipeline.set_rig(RIG.map(lambda camera: camera.moved(fastbev.pose((0.01, 0, 0)))))
        assert [runs_geometry(*frame(index)) for index in (4, 5)] == [1, 0]
        images, *rest = frame(6)
        assert runs_geometry(images | {"back_left": None}, *rest)
        assert np.isnan(pipeline.tensor("poses")[0]).all((1, 2)).tolist() == [False, True]


def test_each_frame_in_flight_keeps_its_own_outputs():
    with Pipeline(BUNDLE) as pipeline:
        expected = [pipeline.step(*frame(index)).outputs[LANES] for index in range(2)]
        pipeline.reset()
        for index in range(2):
            pipeline.submit(*frame(index))
        for lanes in expected:
            assert_array_equal(pipeline.collect().outputs[LANES], lanes)
    assert not np.array_equal(*expected)


def test_an_output_that_is_not_finite_fails_its_frame_and_no_later_one(device):
    manifest, entries = made.parts()
    manifest["outputs"]["cameras"] = "poses"
    images, *rest = frame(0)
    engine = TorchEngine(search_seconds=0) if device == "cuda" else None
    with Pipeline(Bundle.from_bytes(entries.zipped(manifest)), device, engine=engine) as pipeline:
        with pytest.raises(Error, match="not finite in cameras"):
            pipeline.step(images | {"back_left": None}, *rest)
        for index in 1, 2:  # the second has the failed frame's memory
            assert np.isfinite(pipeline.step(*frame(index)).outputs["cameras"]).all()


def test_lines_hold_the_exact_outputs_and_claim_no_boxes(tmp_path):
    images, pose, stamp = frame(0)
    given = fastbev.data.Frame(
        name="a", drive="d", stamp_ns=stamp, rig=RIG, images=images, world_from_ego=pose
    )
    (step,) = Driver(BUNDLE).through([(given, True)])
    driving.write_lines(path := tmp_path / "out.jsonl", [step], BUNDLE)
    line = json.loads(path.read_text())
    assert "boxes" not in line
    for name, values in step.result.outputs.items():
        assert_array_equal(np.array(line["outputs"][name], values.dtype), values, strict=True)
    with pytest.raises(Error, match="gives no boxes or map, only lanes"):
        _ = BUNDLE.grid


@pytest.mark.parametrize(
    ("place", "key", "value", "words"),
    [
        (None, "outputs", {}, "must decode if there are no outputs"),
        (None, "outputs", {"a": "absent"}, "absent, which is not a float32 or int32 tensor"),
        (None, "outputs", {"a\n": "pooled"}, "printable"),
        (None, "outputs", {str(n): "pooled" for n in range(65)}, "64"),
        (None, "classes", ["car"], "grid"),
        (None, "map_classes", ["road"], "need classes"),
        ("image", "when", "calibration", "the input images changes with every frame"),
        ("calibration", "optics", "intrinsics", "written twice"),
        ("recall", "motion", "poses", r"expected float32 \(1, 4, 4\)"),
        ("splat", "cells", "seen", r"expected int32 \(2, 4, 18, 32\)"),
        ("splat", "heights", 3, r"\(1, any, any, 9\)"),
        ("deform", "levels", [[18, 31]], "558 pixels, but the values have 576"),
        ("deform", "seen", None, "seen"),
        ("pool", "row_of", "seen", r"expected int32 \(50\)"),
        ("pool", "weights", "sum_of", "expected float32"),
        ("project", "overlap", "blend", "overlap"),
        ("planned", "plan", "image.onnx", "plan"),
        ("planned", "input", "depth", r"\(1, 5, 7, 4\)"),
    ],
)
def test_a_wrong_manifest_is_refused_when_it_opens(place, key, value, words):
    manifest, entries = made.parts()
    next((stage for stage in manifest["stages"] if stage["name"] == place), manifest)[key] = value
    with pytest.raises(Error, match=words):
        Bundle.from_bytes(entries.zipped(manifest))
