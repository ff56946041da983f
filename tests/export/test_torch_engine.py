import math

import numpy as np
import pytest
import torch
from nn.deployable import model_of

from fastbev import Bundle, Error, Pipeline
from fastbev.export import bundle_bytes
from fastbev.nn.engine import TorchEngine


@pytest.fixture(scope="module", params=["float32", "float16"])
def bundle(request):
    return Bundle.from_bytes(bundle_bytes(model_of(), request.param))


def test_every_stage_agrees(bundle, device):
    engine = TorchEngine(search_seconds=0.2)
    found = bundle.verify(engine, device)
    assert found.ok, found.message
    assert set(engine.choices) >= (set() if device == "cpu" else {"image", "encoder", "heads"})
    for choices in engine.choices.values():
        assert all(math.isfinite(times[form]) for form, times in choices.values())
    assert not torch.backends.cudnn.benchmark


def test_other_weights_of_the_same_shapes_are_refused(bundle):
    with pytest.raises(Error, match="the bundle was not exported from this model"):
        Pipeline.load(bundle, engine=TorchEngine(model_of(seed=1)))


def test_the_engine_keeps_its_own_weights(bundle):
    engine = TorchEngine(model := model_of())
    model.encoder.out[0].weight.data.zero_()
    assert bundle.verify(engine).ok


@pytest.mark.gpu
def test_every_stage_agrees_in_the_pipelines_own_cuda_graph(bundle):
    found = bundle.verify(TorchEngine(model_of(), search_seconds=0), "cuda", cuda_graph=True)
    assert found.ok, found.message


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_frames_allocate_nothing_and_keep_their_memory_to_themselves(bundle, cuda_graph):
    engine, images = TorchEngine(model_of(), search_seconds=0), bundle.reference_images()
    with Pipeline.load(bundle, "cuda", engine=engine, cuda_graph=cuda_graph) as pipeline:
        first = np.array(pipeline.step(images, np.eye(4), 0).scores)
        pipeline.reset()
        torch.cuda.empty_cache()
        others = [torch.full((4096,), 7.0, device="cuda") for _ in range(256)]
        torch.cuda.synchronize()
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        again = pipeline.step(images, np.eye(4), 0).scores
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
        np.testing.assert_allclose(again, first, atol=1e-2)
        assert (torch.stack(others) == 7).all()


@pytest.mark.gpu
def test_a_pipeline_outlives_another_on_its_stream(bundle):
    engine, images = TorchEngine(model_of(), search_seconds=0), bundle.reference_images()
    stream = torch.cuda.Stream()
    first = Pipeline.load(bundle, "cuda", engine=engine, stream=stream.cuda_stream)
    with Pipeline.load(bundle, "cuda", engine=engine, stream=stream.cuda_stream) as second:
        expected = first.step(images, np.eye(4), 0).scores
        first.close()
        del first
        torch.cuda.empty_cache()
        np.testing.assert_allclose(second.step(images, np.eye(4), 0).scores, expected, atol=1e-2)
