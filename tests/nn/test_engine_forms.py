import itertools
import math

import pytest
import torch
from nn.deployable import distance, model_of, second_frame
from torch import nn

from fastbev.nn.deploy import deploy
from fastbev.nn.deploy.units import Unit
from fastbev.nn.engine import tuning
from fastbev.nn.engine.forms import sum_forms, unit_forms
from fastbev.nn.layers import EnlargedSum, channels_last


def maps_of(*shape, device):
    return channels_last(torch.randn(*shape, device=device))


@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "stride", "groups", "form"),
    [
        (3, 16, 7, 2, 1, "space to depth, plain"),
        (3, 16, 5, 2, 1, "space to depth, plain"),
        (3, 16, 3, 2, 1, "4 inputs, plain"),
        (16, 24, 3, 2, 4, "dense, plain"),
        (16, 8, 1, 1, 4, "dense, matrix"),
        (16, 8, 1, 2, 1, "matrix"),
        (16, 5, 1, 1, 1, "padded outputs, matrix"),
    ],
)
def test_every_form_of_a_unit_agrees(device, inputs, outputs, size, stride, groups, form):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, device=device)
    maps = maps_of(2, inputs, 6, 10, device=device)
    for bias, relu, adds in itertools.product((conv.bias, None), (False, True), (False, True)):
        unit = Unit(conv, conv.weight, bias, relu)
        arguments = [maps, maps_of(*conv(maps).shape, device=device)][: 1 + adds]
        forms, expected = unit_forms(unit, maps), unit(*arguments)
        assert form in forms
        assert ("fused" in forms) == (relu and device == "cuda")
        for name, run in forms.items():
            assert distance(run(*arguments), expected) < 1e-5, name


@pytest.mark.parametrize("shape", [(6, 10), (5, 10), (75, 19)])
def test_every_form_of_a_sum_agrees(device, shape):
    fine = maps_of(2, 8, *shape, device=device)
    coarse = maps_of(2, 8, *((side + 1) // 2 for side in shape), device=device)
    for name, run in sum_forms(fine, coarse).items():
        assert torch.equal(run(fine, coarse), EnlargedSum()(fine, coarse)), name


@pytest.mark.parametrize("variant", ["both_views", "custom"])
def test_a_tuned_graph_keeps_its_results_and_writes_them_in_place(variant):
    model = model_of(variant)
    deployment = deploy(model)
    expected, clock = second_frame(model, deployment), itertools.count(0, -1)
    for name, (module, inputs, outputs) in deployment.graphs.items():
        buffers = deployment.blanks(outputs)
        tuning.work_out_constants(module)
        choices = tuning.tune(module, deployment.blanks(inputs), buffers, lambda _: next(clock), 0)
        assert any(choice.form != "plain" for choice in choices.values())
        assert "backbone.halve" not in choices  # it meets three shapes
        results = module(*(expected[each] for each in inputs))
        for output, result, buffer in zip(outputs, results, buffers, strict=True):
            assert distance(result, expected[output]) < 1e-5, output
            assert name != "encoder" or result.data_ptr() == buffer.data_ptr()


def test_a_form_that_raises_or_disagrees_is_never_chosen(monkeypatch):
    def forms(unit, *_):
        return {"wrong": lambda maps: 1.01 * unit(maps), "raises": torch.linalg.inv, "sound": unit}

    monkeypatch.setattr(tuning, "unit_forms", forms)
    module, inputs, outputs = (deployment := deploy(model_of("bare"))).graphs["heads"]
    blanks = deployment.blanks(inputs), deployment.blanks(outputs)
    for choice in tuning.tune(module, *blanks, lambda _: 1.0, 0).values():
        assert choice == ("sound", {"wrong": math.inf, "raises": math.inf, "sound": 1.0})
