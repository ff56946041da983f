"""Fake quantisation, calibration, the choice of layers, and the INT8 model's file."""

import copy
import re

import pytest
import safetensors
import safetensors.torch
import torch
from nn import toy
from nn.int8 import KINDS, batch_for, calibrated, float_model, outputs_of

from fastbev import Bundle, Error
from fastbev.compiler.program import Quantiser
from fastbev.nn.checkpoint import save_model
from fastbev.nn.deploy import float32_copy, weights_digest
from fastbev.nn.models import build_model, open_model
from fastbev.nn.quant import calibrate, keep_in_float, quantise, sensitivity
from fastbev.nn.quant import model as stored
from fastbev.nn.timing import Meters, profile_model
from fastbev.train.batches import Objective
from fastbev.train.optimiser import GraphedStep, Optimiser
from fastbev.train.recipe import OptimiserSettings


def miss(model, other):
    found, wanted = (outputs_of(each).heads["codes"] for each in (model, other))
    return ((found - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("trained", [False, True])
def test_ties_go_to_even_and_the_ends_saturate(device, dtype, trained):
    quantiser = Quantiser(device)
    quantiser.scale.fill_(0.5)
    values = torch.tensor([0.25, 0.75, 1.25, 100, -100], dtype=dtype, device=device)
    rounded = quantiser(values.requires_grad_(trained))
    assert (rounded / 0.5).tolist() == [0, 2, 2, 127, -128]
    if trained:
        rounded.sum().backward()
        assert values.grad.tolist() == [1, 1, 1, 0, 0]


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_the_float_model_until_calibrated_and_then_near_it(kind):
    model = float_model(kind)
    model.decoder.mask.data = model.decoder.mask.data.half().float()  # as INT8 keeps it
    quantised = quantise(model)
    for name, found in outputs_of(quantised).heads.items():
        torch.testing.assert_close(found, outputs_of(model).heads[name], rtol=1e-3, atol=1e-3)
    with pytest.raises(Error, match="calibrate it first"):
        save_model(quantised, "never.safetensors")
    calibrate(quantised, [batch_for(model)])
    assert 1e-3 < miss(quantised, model) < 0.1


def test_samples_of_a_batch_do_not_mix():
    model = calibrated("conv")
    images, calibration = toy.inputs(model)
    with torch.no_grad():
        both, swapped = (model(each, calibration).bev for each in (images, images.flip(0)))
    torch.testing.assert_close(both, swapped.flip(0))
    assert not torch.allclose(both, swapped)


def test_layers_that_read_one_map_share_its_scale_and_dead_channels_have_one():
    model = float_model("conv")
    model.decoder.detection[0].weight.data[3] = 0
    quantised = quantise(model)
    calibrate(quantised, [batch_for(model)])
    first, last = (quantised.layers[f"encoder.fuse.1.{name}"] for name in ("first.0", "second"))
    assert first.source.scale == last.shortcut.scale != last.source.scale
    assert (quantised.layers["decoder.detection.0"].scales > 0).all()
    assert outputs_of(quantised).heads["codes"].isfinite().all()


def test_the_layer_that_hurts_most_is_found_and_left_in_float():
    model, quantised = float_model("conv"), calibrated("conv")
    quantised.layers["encoder.out.0"].source.scale *= 30
    before, errors = miss(quantised, model), sensitivity(quantised, [batch_for(model)])
    assert next(iter(errors)) == "encoder.out.0"
    assert sum(errors.values()) == pytest.approx(1)
    assert "encoder.out.0" in keep_in_float(quantised, errors)
    assert 0 < quantised.float_share() <= 0.15
    assert miss(quantised, model) < before / 3
    assert keep_in_float(quantised, errors, 0) == quantised.float_layers == []


def test_the_layers_of_a_resnet_take_the_numbers_that_a_released_file_has_for_them():
    """0.1.0 named a ResNet's parts otherwise."""
    model, tensors = calibrated("resnet"), {}
    renames = {
        r"^conv1$": "stem.0",
        r"^layer(.)": lambda found: f"stages.{int(found[1]) - 1}",
        "conv1$": "body.0",
        "conv2$": "last",
        "downsample.0$": "shortcut",
    }
    backbone = {n: layer for n, layer in model.layers.items() if n.startswith("backbone.")}
    for name, layer in backbone.items():
        name = name.removeprefix("backbone.")
        for pattern, change in renames.items():
            name = re.sub(pattern, change, name)
        state = layer.state_dict() | {"chosen": torch.ones(())}
        tensors |= {f"backbone.{name}.{key}": each.clone() for key, each in state.items()}
    for layer in backbone.values():
        blank = copy.deepcopy(layer)
        blank.set_weights(torch.ones_like(layer.weight), torch.zeros_like(layer.bias))
        stored._restore(blank, tensors)
        assert torch.equal(blank.rounded_weight(), layer.rounded_weight()), layer.name
        assert torch.equal(blank.bias, layer.bias), layer.name


def test_a_block_is_in_one_precision():
    quantised = calibrated("resnet")
    block = {f"backbone.layer2.0.{name}" for name in ("conv1", "conv2", "downsample.0")}
    assert set(keep_in_float(quantised, {"backbone.layer2.0.conv1": 1.0}, 0.5)) == block
    separable = ["decoder.smooth.0", "decoder.smooth.1.0"]
    assert keep_in_float(quantised, {separable[1]: 1.0}, 0.5) == separable == quantised.float_layers


def test_a_released_file_opens_saves_in_todays_format_and_is_known_to_its_bundle(shared, tmp_path):
    released = open_model(shared / "released/int8.safetensors")
    digest = Bundle.open(shared / "released/int8-reuse.bev").manifest["about"]["weights"]
    save_model(released, tmp_path / "int8.safetensors")
    again = open_model(tmp_path / "int8.safetensors")
    torch.testing.assert_close(again.state_dict(), released.state_dict(), rtol=0, atol=0)
    assert weights_digest(released) == digest
    released.layers["encoder.out.0"].bias.data += 1
    assert weights_digest(released) != digest


@pytest.mark.parametrize("kind", ["conv", "reduced"])
def test_a_batch_is_trained_in_mixed_precision(kind):
    model = calibrated(kind, share=0.1).train()
    losses = [Objective(model, bfloat16)(batch_for(model))["total"] for bfloat16 in (False, True)]
    losses[1].backward()
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=0.05)
    assert all(layer.weight.grad.isfinite().all() for layer in model.layers.values())


@pytest.mark.parametrize("kind", ["conv", "reduced"])
def test_every_step_runs_on_the_device_and_training_is_captured(device, kind):
    model = float_model(kind).to(device, memory_format=torch.channels_last)
    quantised, batch = quantise(model), batch_for(model, device)
    calibrate(quantised, [batch])
    keep_in_float(quantised, sensitivity(quantised, [batch]))
    objective = Objective(quantised.train(), bfloat16=device == "cuda")
    optimiser = Optimiser(objective, OptimiserSettings(rate=1e-3, warm_up=0))
    optimiser.schedule(0)
    first = next(iter(quantised.layers.values())).weight
    start = first.detach().clone()

    def step(_):
        loss = objective(batch)["total"]
        optimiser.step(loss)
        return {"total": loss.detach()}

    replay = GraphedStep(step, torch.device(device), graph=True)
    losses = [replay({"unused": torch.zeros(1)})["total"].item() for _ in range(6)]
    assert losses[-1] < losses[0]
    assert not optimiser.skipped
    assert not torch.equal(first, start)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_holds_int8_weights_and_opens_as_the_same_model(tmp_path, kind):
    model, path = calibrated(kind, share=0.1), tmp_path / "int8.safetensors"
    model.simulator_only = True
    save_model(model, path)
    opened, stored = open_model(path), safetensors.torch.load_file(path)
    for name, unit in model.layers.items():
        assert stored[f"units.{name.replace('.', '/')}.weight"].dtype == (
            torch.int8 if unit.int8 else torch.float16
        )
    assert opened.float_layers == model.float_layers != []
    assert opened.simulator_only
    assert weights_digest(float32_copy(opened)) == weights_digest(float32_copy(model))
    assert miss(opened, model.fold()) < 1e-2


def test_a_state_restores_the_scales_and_the_choice_of_layers():
    model, fresh = calibrated("conv", share=0.1), quantise(float_model("conv"))
    fresh.load_state_dict(model.state_dict())
    assert miss(fresh, model) == 0


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("source.scale", torch.zeros_like, "scale that is not positive"),
        ("scales", lambda scales: scales[1:], "expected floating point"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, name, change, words):
    path, name = tmp_path / "int8.safetensors", f"units.decoder/detection/0.{name}"
    save_model(calibrated("conv"), path)
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = copy.deepcopy(safetensors.torch.load_file(path))
    safetensors.torch.save_file(tensors | {name: change(tensors[name]).clone()}, path, metadata)
    with pytest.raises(Error, match=words):
        open_model(path)


@pytest.mark.parametrize("kind", ["conv", "reduced"])
def test_it_is_profiled(kind):
    meters = Meters(lambda _: 1.0, lambda _: 0)
    found, plain = (profile_model(m, meters) for m in (calibrated(kind), float_model(kind)))
    assert "heads" in [stage.name for stage in found.stages]
    assert found.total.multiply_adds == pytest.approx(plain.total.multiply_adds, rel=0.05)


def test_bad_arguments_are_refused():
    model = calibrated("conv")
    for call, words in [
        (lambda: quantise(build_model(toy.REDUCED)), "no INT8 form"),
        (lambda: quantise(model), "no INT8 form"),
        (lambda: calibrate(float_model("conv"), []), "expected one from quantise"),
        (lambda: calibrate(model, []), "no batches"),
        (lambda: keep_in_float(model, {"nose": 1.0}), "no layer 'nose'"),
        (lambda: keep_in_float(model, {}, 1), "share is 1"),
    ]:
        with pytest.raises(Error, match=words):
            call()
