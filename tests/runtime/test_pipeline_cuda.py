"""A pipeline on a GPU, with the PyTorch engine."""

import numpy as np
import pytest
import tiny_model
import torch
from runtime.pipelines import same
from tiny_model import RIG, frame

import fastbev
from fastbev import Image, Pipeline
from fastbev.nn.engine import TorchEngine

pytestmark = pytest.mark.gpu

NUDGED = RIG.map(lambda camera: camera.moved(fastbev.pose((0.05, -0.04, 0.03))))


@pytest.fixture
def device():
    return "cuda"


def assert_alike(pipeline, other):
    for name in ("images", "projected", "splatted", "bev", "maps"):
        ours, theirs = pipeline.tensor(name), other.tensor(name)
        assert np.linalg.norm(ours - theirs) <= 1e-2 * np.linalg.norm(theirs), name


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_it_verifies(bundle, cuda_graph):
    found = bundle.verify(
        TorchEngine(tiny_model.model(), search_seconds=0), "cuda", cuda_graph=cuda_graph
    )
    assert found.ok, found


def test_nv12_on_the_device_is_read_after_torch_has_written_it(bundle, load):
    pipeline, on_host = load(device_images=True), Pipeline.load(bundle)
    planes = np.random.default_rng(0).integers(16, 236, (2, 135, 160), np.uint8)
    source, late = torch.tensor(planes).cuda(), torch.zeros(planes.shape, dtype=torch.uint8).cuda()
    _, *when = frame(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        late.copy_(source)
        result = pipeline.step({n: Image(late[i], "nv12") for i, n in enumerate(RIG.names)}, *when)
    on_host.step({n: Image(planes[i], "nv12") for i, n in enumerate(RIG.names)}, *when)
    assert result.status == "ok"
    assert_alike(pipeline, on_host)


def test_a_cuda_graph_equals_plain_launches_through_every_change(bundle, load):
    captured = load(cuda_graph=True, stream=torch.cuda.Stream())
    pipelines = captured, load(), Pipeline.load(bundle)
    for index in range(8):
        images, *when = frame(index)
        if index == 3:
            del images["front"]
        if index == 6:
            for pipeline in pipelines:
                pipeline.set_rig(NUDGED)
        replayed, plain, on_host = (pipeline.step(images, *when) for pipeline in pipelines)
        assert same(replayed, plain), index
        assert (replayed.events, replayed.history_age) == (on_host.events, on_host.history_age)
        np.testing.assert_array_equal(replayed.sight, on_host.sight)
        assert_alike(captured, pipelines[2])
