"""Each fault gives a status and a message, and leaves the next good frame right."""

import numpy as np
import pytest
import torch
from runtime.pipelines import Hooked, same
from tiny_model import STEP_NS, frame

import fastbev
from fastbev import Error, Pipeline
from fastbev.nn.engine import TorchEngine


def after(pipeline, *indices):
    return [pipeline.step(*frame(index)) for index in indices][-1]


@pytest.mark.parametrize(
    ("instead", "why"),
    [
        ({}, "is missing"),
        ({"front": None}, "is missing"),
        ({"front": np.zeros((0, 0, 3), np.uint8)}, "is missing"),
        ({"front": np.zeros((45, 80, 3), np.uint8)}, "is 80 x 45, expected 160 x 90"),
    ],
)
def test_a_lost_camera_is_marked_on_the_ground(load, instead, why):
    pipeline = load()
    whole, (images, *when) = after(pipeline, 0), frame(1)
    result = pipeline.step({"back_left": images["back_left"]} | instead, *when)
    assert (result.status, result.events, result.cameras) == (
        "degraded",
        ("camera_lost",),
        ("back_left",),
    )
    assert result.message == f"the image of camera front {why}"
    grid = pipeline.bundle.grid
    ahead = grid.cell_of((15, 1))[:2]
    assert (whole.seen[ahead], whole.lost.any(), result.lost[ahead]) == (True, False, True)
    np.testing.assert_array_equal(result.seen | result.lost, whole.seen)
    assert (result.segmentation[:, result.lost] == 255).all()
    rows, columns, inside = grid.cell_of(result.boxes[:, :2])
    assert not (result.lost[rows, columns] & inside).any()
    assert same(after(pipeline, 2), after(load(), 2))


def test_a_nan_pose_has_no_history_and_leaves_none(load):
    pipeline, (images, _, stamp) = load(), frame(1)
    after(pipeline, 0)
    result = pipeline.step(images, np.full((4, 4), np.nan), stamp)
    assert (result.status, result.events) == ("degraded", ("bad_pose", "no_history"))
    assert "world_from_ego" in result.message
    assert same(result, after(load(), 1))
    assert same(after(pipeline, 2), after(load(), 2))


@pytest.mark.parametrize(
    ("event", "steps", "metres"),
    [("time_gap", 9, 0), ("time_backward", -2, 0), ("pose_jump", 0, 500)],
)
def test_a_break_drops_the_history(load, event, steps, metres):
    pipeline, (images, pose, stamp) = load(), frame(1)
    after(pipeline, 0)
    result = pipeline.step(images, fastbev.pose((metres, 0, 0)) @ pose, stamp + steps * STEP_NS)
    assert (result.status, result.events, result.history_age) == ("ok", (event, "no_history"), 0)
    assert same(result, after(load(), 1))


def test_nan_readings_and_camera_poses_degrade(load):
    result = load().step(
        *frame(0), can=[np.nan] * 9, ego_from_camera={"front": np.full((4, 4), np.nan)}
    )
    assert result.events == ("camera_lost", "bad_can", "no_history")
    assert result.cameras == ("back_left",)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"images": {}}, "no image can be used"),
        ({"images": []}, "expected a mapping"),
        ({"images": {"frnot": None}}, "no camera 'frnot'"),
        ({"images": {"front": np.zeros((90, 160, 3))}}, "camera 'front': .* expected uint8"),
        ({"world_from_ego": np.eye(3)}, r"expected \(4, 4\)"),
        ({"world_from_ego": fastbev.pose((1, 2, 0)).T}, "last row"),
        ({"stamp_ns": 0.5}, "64-bit integer"),
        ({"stamp_ns": 2**63}, "64-bit integer"),
        ({"can": [1, 2]}, r"expected \(9,\)"),
        ({"ego_from_camera": np.eye(4)}, r"expected \(2, 4, 4\)"),
    ],
)
def test_an_unusable_frame_raises_and_changes_nothing(bundle, change, why):
    pipeline = Pipeline.load(bundle)
    after(pipeline, 0)
    arguments = dict(zip(("images", "world_from_ego", "stamp_ns"), frame(1), strict=True))
    with pytest.raises(Error, match=why):
        pipeline.step(**arguments | change)
    assert after(pipeline, 1).history_age == 0.5


@pytest.mark.parametrize("raised", [RuntimeError("out\nof luck"), KeyboardInterrupt()])
def test_an_engine_that_raises(bundle, raised):
    def fail(_):
        raise raised

    engine = Hooked()
    pipeline, harmless = Pipeline.load(bundle, engine=engine), engine.hook
    after(pipeline, 0)
    engine.hook = fail
    with pytest.raises((Error, KeyboardInterrupt)) as caught:
        after(pipeline, 1)
    if isinstance(raised, KeyboardInterrupt):
        assert caught.value is raised
    else:
        assert str(caught.value).endswith("run the graph heads: RuntimeError: out of luck")
        assert caught.value.__cause__ is raised
    engine.hook = harmless
    assert same(after(pipeline, 1), after(Pipeline.load(bundle, engine=Hooked()), 0, 1))


def test_an_engine_that_gives_nan(bundle):
    engine = Hooked()
    pipeline, harmless = Pipeline.load(bundle, engine=engine), engine.hook
    engine.hook = lambda graph: graph.outputs["maps"].numpy().fill(np.nan)
    with pytest.raises(Error, match="not finite"):
        after(pipeline, 0)
    engine.hook = harmless
    assert same(after(pipeline, 1), after(Pipeline.load(bundle, engine=Hooked()), 1))


def test_one_logit_of_the_map_that_is_not_finite_loses_one_frame(bundle, device):
    class Spoiling(TorchEngine):
        logit = 0.0

        def load(self, graph):
            run, buffer = super().load(graph), graph.outputs.get("segmentation")
            if buffer is None:
                return run
            values = torch.as_tensor(buffer.numpy() if device == "cpu" else buffer, device=device)
            return lambda: (run(), values.view(-1)[-1:].fill_(self.logit))

    engine, stream = Spoiling(search_seconds=0), torch.cuda.Stream() if device == "cuda" else None
    pipeline = Pipeline(bundle, device, engine=engine, stream=stream, cuda_graph=False)
    with pipeline, torch.cuda.stream(stream):
        engine.logit = np.inf
        with pytest.raises(Error, match="not finite"):
            after(pipeline, 0)
        engine.logit = 0.0
        assert after(pipeline, 1, 2).status == "ok"


def test_an_engine_that_cannot_load(bundle):
    class Unable:
        def load(self, graph):
            raise MemoryError("no room")

    with pytest.raises(Error, match="could not load the graph geometry: MemoryError: no room"):
        Pipeline.load(bundle, engine=Unable())
    with pytest.raises(Error, match=r"expected an object with load\(graph\)"):
        Pipeline.load(bundle, engine="onnx")


def test_verification_names_the_stage_that_an_engine_gets_wrong(bundle):
    engine = Hooked()
    assert bundle.verify(engine).ok
    engine.hook = lambda graph: graph.outputs["segmentation"].numpy().fill(1)
    found = bundle.verify(engine)
    assert (found.ok, found.first_different) == (False, "heads")
    assert found.errors["encoder"] <= found.tolerance < found.errors["heads"]


def test_names_and_shapes_of_the_wrong_type_are_refused(bundle):
    with Pipeline.load(bundle) as pipeline:
        for call in (pipeline.tensor, pipeline.pinned, pipeline.bundle.entry):
            with pytest.raises(Error, match="is 3, expected"):
                call(3)
