import gc
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import tiny_model
import torch
from runtime.pipelines import Hooked, same
from tiny_model import RIG, frame

import fastbev
from fastbev import Bundle, Error, Image, Pipeline
from fastbev.data import Frame
from fastbev.evaluate.models import Follower, moment_of
from fastbev.runtime import OnnxEngine

NUDGED = RIG.map(lambda camera: camera.moved(fastbev.pose((0.05, -0.04, 0.03))))


def test_a_bundle_describes_its_model(bundle):
    model = tiny_model.model()
    assert (bundle.classes, bundle.map_classes) == (model.classes, model.map_classes)
    assert (bundle.rig, bundle.trained_rig, bundle.grid) == (RIG, model.rig, model.grid)
    assert (bundle.precision, bundle.history_seconds) == ("float32", 0.5)
    assert bundle.reference_images()["front"].std() > 10
    with pytest.raises(Error, match="absent"):
        bundle.entry("absent.bin")
    with pytest.raises(Error, match="null character"):
        Bundle.open("demo\0.bev")


@pytest.mark.parametrize("fired", [RIG, NUDGED], ids=["mounted", "moved"])
def test_it_finds_what_the_model_finds(bundle, fired):
    pipeline, model = Pipeline.load(bundle), tiny_model.model()
    follower, poses = Follower(model), {camera.name: camera.ego_from_camera for camera in fired}
    for index in range(3):
        images, pose, stamp = frame(index)
        stored = Frame("", "", stamp, fired, pose, images)
        expected = follower(moment_of(model, stored, torch.device("cpu")))
        result = pipeline.step(images, pose, stamp, ego_from_camera=poses)
        assert (result.status, result.stamp_ns, result.history_age) == (
            "ok",
            stamp,
            0.5 * (index > 0),
        )
        np.testing.assert_allclose(result.scores[:3], expected.scores[0, :3], rtol=1e-3)
        assert (result.segmentation != expected.segmentation[0]).mean() < 0.01


def test_reset_gives_a_fresh_pipeline_and_results_keep_their_arrays(load):
    pipeline = load()
    first = pipeline.step(*frame(1))
    boxes = first.boxes.copy()
    pipeline.reset()
    pipeline.step(*frame(0))
    assert not same(pipeline.step(*frame(1)), first)
    pipeline.reset()
    assert same(pipeline.step(*frame(1)), first)
    pipeline.step(*frame(2))
    pipeline.close()
    np.testing.assert_array_equal(first.boxes, boxes)


def test_images_of_any_kind_and_cameras_in_any_order(load):
    images, *when = frame(0)
    expected = load().step(images, *when)
    pitched = np.zeros((90, 200, 3), np.uint8)
    pitched[:, :160] = images["front"][..., ::-1]
    mixed = {
        "front": Image(pitched[:, :160], "bgr"),
        "back_left": torch.tensor(images["back_left"]),
    }
    rig = fastbev.Rig([replace(RIG[0], name="spare"), *reversed(RIG)])
    result = load(rig=rig).step(mixed, *when)
    assert same(result, expected)
    assert result.cameras == ("back_left", "front")


def test_set_rig(load):
    pipeline, other = load(), load(rig=NUDGED)
    pipeline.step(*frame(0)), other.step(*frame(0))
    expected = other.tensor("projected")
    assert not np.allclose(pipeline.tensor("projected"), expected, atol=1e-4)
    pipeline.set_rig(NUDGED)
    with pytest.raises(Error, match="not the model's rig: camera front has moved"):
        pipeline.set_rig(RIG.map(lambda camera: camera.moved(fastbev.pose((1, 0, 0)))))
    assert pipeline.rig == NUDGED
    pipeline.step(*frame(0))
    np.testing.assert_allclose(pipeline.tensor("projected"), expected, atol=1e-4)


def test_two_frames_in_flight_keep_their_images_alive(load):
    plain, pipeline = load(), load(timers=True)
    held = []
    for index in range(2):
        images, *when = frame(index)
        pinned = {name: pipeline.pinned(image.shape) for name, image in images.items()}
        for name, image in images.items():
            pinned[name][:] = image
        pipeline.submit(pinned, *when)
        held.append(weakref.ref(pinned.pop("front")))
    with pytest.raises(Error, match="collect one first"):
        pipeline.submit(*frame(2))
    for index in range(2):
        assert held[index]() is not None
        result = pipeline.collect()
        assert held[index]() is None
        assert same(result, plain.step(*frame(index)))
    assert tuple(result.milliseconds) == pipeline.bundle.stages
    assert result.milliseconds["image"] > 0
    with pytest.raises(Error, match="no frame is in flight"):
        pipeline.collect()


def test_two_pipelines_in_two_threads(load):
    def drive(pipeline, start):
        return [pipeline.step(*frame(index)) for index in range(start, start + 8)]

    alone = [*drive(load(), 0), *drive(load(), 20)]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(drive, (load(), load()), (0, 20))
    assert all(map(same, alone, first + second))


def test_a_second_thread_and_a_closed_pipeline_are_refused(bundle):
    engine, refusals = Hooked(), []
    with Pipeline.load(bundle, engine=engine) as pipeline, ThreadPoolExecutor(1) as pool:
        calls = pipeline.reset, pipeline.close, lambda: pipeline.step(*frame(1))
        engine.hook = lambda _: refusals.extend(pool.submit(call).exception() for call in calls)
        assert pipeline.step(*frame(0)).status == "ok"
    assert ["in use by another call" in str(error) for error in refusals] == [True] * 3
    pipeline.close()
    with pytest.raises(Error, match="is closed"):
        pipeline.step(*frame(1))
    with pytest.raises(Error, match="cannot be copied"):
        pickle.dumps(pipeline)


def test_a_pipeline_is_freed_at_once_and_a_cycle_by_the_collector(bundle):
    gc.disable()
    try:
        engine = Hooked()
        pipeline = Pipeline.load(bundle, engine=engine)
        pipeline.submit(*frame(0))
        gone = weakref.ref(pipeline), weakref.ref(engine)
        del pipeline, engine
        assert [each() for each in gone] == [None, None]
    finally:
        gc.enable()
    engine = Hooked()
    engine.pipeline = Pipeline.load(bundle, engine=engine)
    gone = weakref.ref(engine)
    del engine
    gc.collect()
    assert gone() is None


def test_steps_leave_no_python_memory_behind(bundle):
    pipeline, (images, pose, _) = Pipeline.load(bundle, engine=OnnxEngine(1), timers=True), frame(0)

    def blocks_after(stamps):
        for stamp in stamps:
            pipeline.step(images, pose, stamp)
        gc.collect()
        return sys.getallocatedblocks()

    warm = blocks_after(range(50))
    assert blocks_after(range(50, 1050)) - warm < 700  # caches fill, but not by a block a step


def test_onnx_runtime_says_what_ran_and_takes_the_thread_count(bundle):
    engine = Pipeline.load(bundle).engine
    graphs = "geometry", "image", "encoder", "heads"
    assert engine.providers == dict.fromkeys(graphs, "CPUExecutionProvider")
    code = (
        "import sys, fastbev\n"
        "print(fastbev.runtime.OnnxEngine().threads, {'torch', 'onnxruntime'} & set(sys.modules))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"FASTBEV_THREADS": "3"}
    )
    assert printed == b"3 set()\n"


def test_onnx_runtime_without_cuda_says_what_to_do(bundle, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(Error, match="install onnxruntime-gpu"):
        OnnxEngine().load(fastbev.runtime.Graph("image", b"", {}, {}, "cuda:0", 1, bundle))
