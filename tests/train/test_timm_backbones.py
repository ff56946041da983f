import json
import sys
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

import fastbev
from fastbev.export import export_bundle
from fastbev.nn import quant
from fastbev.nn.checkpoint import save_model
from fastbev.nn.models import build_model, open_model
from fastbev.nn.presets import config_from
from fastbev.train.batches import Share, open_source
from fastbev.train.fitting import batches_for, fit
from fastbev.train.recipe import load_recipe


@pytest.mark.parametrize("name", ["test_efficientnet", "test_vit"])
@pytest.mark.slow
def test_it_trains_reopens_quantises_and_exports(name, small, recipe, tmp_path):
    save_file(timm.create_model(name).state_dict(), weights := tmp_path / "weights")
    backbone = {"name": name.upper(), "pretrained": str(weights)}
    settings, cpu = load_recipe(recipe(model=small | {"backbone": backbone}, steps=1)), "cpu"
    assert fit(settings, tmp_path / "run").finished
    weights.unlink()
    model = open_model(tmp_path / "run/model.safetensors")
    export_bundle(model, tmp_path / "float.bev")  # which verifies it

    source = open_source(settings.data, None, cpu)
    batches, rounded = batches_for(model, source, settings, cpu, Share()), quant.quantise(model)
    quant.calibrate(rounded, [batches.batch(batches[0])])
    assert any("backbone" in layer and unit.int8 for layer, unit in rounded.layers.items())
    save_model(rounded, tmp_path / "int8.safetensors")
    export_bundle(open_model(tmp_path / "int8.safetensors"), tmp_path / "int8.bev")
    bundle = fastbev.Bundle.open(tmp_path / "int8.bev")
    assert (bundle.precision, bundle.left_out) == ("int8", {})


@pytest.mark.parametrize("name", ["test_efficientnet", "test_convnext"])
def test_published_weights_are_loaded_whole_or_refused(name, small, tmp_path):
    published = timm.create_model(name).eval()
    save_file(published.state_dict(), path := tmp_path / "model.safetensors")
    config = config_from(small | {"backbone": {"name": name, "pretrained": str(tmp_path)}})
    images = torch.randn(1, 3, 32, 64)
    expected = published.forward_intermediates(images, intermediates_only=True)[-1]
    torch.testing.assert_close(build_model(config).eval().backbone(images)[-1], expected)
    save_file(dict(list(published.state_dict().items())[1:][:-9]), path)
    with pytest.raises(fastbev.Error, match="does not fit the backbone"):
        build_model(config)


def test_a_tag_names_the_weights_and_their_input_levels():
    config = config_from({"preset": "slim", "backbone": {"name": "tf_efficientnet_lite0.in1k"}})
    assert config.backbone.pretrained == "timm/tf_efficientnet_lite0.in1k"
    assert config.input.mean == config.input.std == (127.5,) * 3
    built_in = config_from({"backbone": {"name": "resnet50.a1_in1k"}}).backbone
    assert (built_in.name, built_in.pretrained) == ("resnet50", "timm/resnet50.a1_in1k")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet19", "the backbone is 'resnet19'"),
        ("resnet18.unheard_of", "the backbone is 'resnet18.unheard_of'"),
        ("local-dir:resnet18", "the backbone is 'local-dir:resnet18'"),
        ("vit_small_patch14_dinov2", "vit_small_patch14_dinov2 has maps at strides"),
        ("legacy_xception", "the backbone legacy_xception cannot be run"),
    ],
)
def test_what_would_fail_later_is_refused_by_name(name, message, small, recipe, refusal, tmp_path):
    path = recipe(model=small | {"backbone": {"name": name}})
    assert message in refusal("train", path, "-o", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_backbone_of_your_own_is_trained_slimmed_and_exported(run, small, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    own = "--backbone", "nn.deployable:OwnBackbone"
    recipe = {"model": small, "data": "simulator", "steps": 1, "batch": 1}
    Path("recipe.yaml").write_text(json.dumps(recipe))
    result = run("train", "recipe.yaml", "-o", "run", *own)
    assert result.status == 0, result.err
    assert "--backbone" in run("export", "run/model.safetensors", "-o", "own.bev").err
    assert run("export", "run/model.safetensors", "-o", "own.bev", *own).status == 0
    assert run("eval", "run/model.safetensors", "simulator", "--frames", "1", *own).status == 0
    settings = (
        "distil.steps=1 qat.steps=1 batch=1 frames=1 sample_batches=1 reuse_frames=0 resamples=2"
    )
    changes = [word for each in settings.split() for word in ("--set", each)]
    result = run("slim", "run/model.safetensors", "simulator", "-o", "slim", *own, *changes)
    assert result.status in (0, 1), result.err  # an untrained model cannot be judged
    assert b"backbone.halve" in fastbev.Bundle.open("slim/model.bev").entry("image.onnx")
