import copy

import pytest
import torch
from nn.deployable import RIG, VARIANTS, distance, model_of, second_frame
from torch import nn

from fastbev import Error, Rig
from fastbev.nn.checkpoint import save_model
from fastbev.nn.deploy import deploy, float32_copy, true_float32, weights_digest
from fastbev.nn.deploy.folding import folded
from fastbev.nn.deploy.units import Unit
from fastbev.nn.models import open_model
from fastbev.nn.resnet import ResNet, ResNetConfig


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_graph_gives_what_the_original_model_does(variant):
    model = model_of(variant)
    weights = copy.deepcopy(model.state_dict())
    deployment = deploy(model)
    expected = second_frame(model, deployment)
    assert {name: (t.dtype, t.shape) for name, t in expected.items()} == deployment.tensors
    for module, inputs, outputs in deployment.graphs.values():
        for name, found in zip(outputs, module(*(expected[n] for n in inputs)), strict=True):
            assert distance(found, expected[name]) < 1e-5, name
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("variant", ["both_views", "resnet"])
def test_every_convolution_is_a_unit_and_no_norm_is_left(variant):
    for graph in deploy(model_of(variant)).graphs.values():
        kinds = {type(module) for module in graph.module.modules()}
        assert Unit in kinds
        assert not kinds & {nn.Conv2d, nn.BatchNorm2d}


def test_bottlenecks_and_deformable_convolutions_fold():
    resnet = ResNet(ResNetConfig(depth=50, width=4, stages=(1, 2), deformable_stages=(2,)))
    images = torch.randn(2, 3, 32, 32)
    with torch.no_grad():
        resnet(3 * images + 1)  # moves the statistics
        for found, expected in zip(folded(resnet)(images), resnet.eval()(images), strict=True):
            assert distance(found, expected) < 1e-5


def test_geometry_and_results_stay_float32_in_a_float16_deployment():
    tensors = deploy(model_of(), precision="float16").tensors
    full = {name for name, spec in tensors.items() if spec.dtype == torch.float32}
    assert full == {"directions", "origins", "spacing", "maps", "segmentation"}


def test_cameras_are_put_in_the_models_order():
    assert deploy(model_of(), Rig(reversed(RIG))).rig == RIG


def test_bad_arguments_are_refused():
    with pytest.raises(Error, match="precision is 'int4', expected float16 or float32"):
        deploy(model_of(), precision="int4")
    with pytest.raises(Error, match="model is of type str"):
        float32_copy("demo")


def test_the_digest_follows_weights_and_settings_but_not_storage(tmp_path):
    model = model_of()
    save_model(model, tmp_path / "model")
    digest = weights_digest(model)
    assert weights_digest(open_model(tmp_path / "model")) == digest
    assert weights_digest(model.to(memory_format=torch.channels_last)) == digest
    assert weights_digest(model_of(seed=1)) != digest
    model.config = model.config.updated({"decoder": {"activation": "relu"}})
    assert weights_digest(model) != digest


def test_flags_are_restored(request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.allow_tf32 = True
    with true_float32(benchmark=True):
        assert torch.backends.cudnn.benchmark
        assert not torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cuda.matmul.allow_tf32
    assert not torch.backends.cudnn.benchmark


@pytest.mark.parametrize("marked", [False, True])
def test_the_simulator_mark_survives_opening_and_saving(tmp_path, marked):
    model = model_of()
    model.simulator_only = marked
    save_model(model, tmp_path / "first")
    save_model(open_model(tmp_path / "first").fold(), tmp_path / "second")
    assert open_model(tmp_path / "second").simulator_only == marked
