import json

import pytest
import safetensors.torch
import torch
from nn.small import CONFIG, small_model, two_samples
from torch.testing import assert_close

import fastbev
from fastbev.nn.checkpoint import load_model, save_model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_a_model_comes_back_whole_and_outlives_its_file(path, device):
    model = small_model(device, revision="rev2023", pivot=(2, 3))
    save_model(model, path)
    loaded = load_model(path)
    path.write_bytes(b"")
    assert loaded.config == model.config
    assert all(parameter.requires_grad for parameter in loaded.parameters())
    inputs = two_samples(device)
    assert_close(loaded.to(device)(*inputs), model(*inputs), rtol=1e-4, atol=2e-4)


def test_a_compiled_half_precision_model_loads_as_plain_float32(path):
    model = small_model().half()
    save_model(torch.compile(model, backend="eager"), path)
    assert_close(load_model(path).state_dict(), model.float().state_dict(), rtol=0, atol=0)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(fastbev.Error, match="No space left"):
        save_model(small_model(), path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_a_part_of_a_model_is_not_saved(path):
    with pytest.raises(fastbev.Error, match="cannot save this ResNet"):
        save_model(small_model().backbone, path)
    with pytest.raises(fastbev.Error, match="cannot save this Encoder"):
        save_model(small_model().encoder, path)


def header(format=1, **changes):
    return json.dumps({"format": format, "config": CONFIG.model_dump(mode="json") | changes})


@pytest.mark.parametrize(
    ("text", "weights", "message"),
    [
        (header(format=2), {}, "its format is 2, but this fastbev reads 1"),
        (header(kind="petr"), {}, "its kind is 'petr', expected bevformer"),
        (header(colour=1), {}, "unknown setting colour"),
        (header(rows=2048, columns=2048, width=12288), {}, "has shape"),
        (header(encoder_layers=3), {}, "it lacks encoder.layers.2"),
        (header(encoder_layers=1), {}, "no place for encoder.layers.1"),
        (header(), {"decoder.queries": torch.full((11, 48), torch.nan)}, "not finite"),
        (header(), {"decoder.queries": torch.ones(11, 48).int()}, "expected floating point"),
        ("[", {}, "no fastbev configuration"),
        ("[]", {}, "no fastbev configuration"),
        (None, {}, "no fastbev configuration"),
    ],
    ids=range(11),
)
def test_a_file_that_is_not_right_is_refused(path, text, weights, message):
    tensors = {name: t.contiguous() for name, t in (small_model().state_dict() | weights).items()}
    safetensors.torch.save_file(tensors, path, text and {"fastbev": text})
    with pytest.raises(fastbev.Error, match=f"^{path}: .*{message}"):
        load_model(path)


def test_a_missing_truncated_or_foreign_file_is_refused(path):
    with pytest.raises(fastbev.Error, match="No such file"):
        load_model(path)
    save_model(small_model(), path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(fastbev.Error, match="is damaged"):
        load_model(path)
    torch.save({"weight": torch.ones(3)}, path)
    with pytest.raises(fastbev.Error, match="fastbev import"):
        load_model(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: model.decoder.queries.data[3, 5:6].fill_(torch.nan), "not finite"),
        (lambda model: model.decoder.queries.data[3, 5:6].fill_(-torch.inf), "not finite"),
        (lambda model: model.add_module("extra", torch.nn.Linear(2, 2)), "no place for extra"),
        (lambda model: model.decoder.layers.pop(1), "it lacks decoder.layers.1"),
    ],
)
def test_a_model_that_would_not_load_leaves_the_old_file(path, spoil, message):
    path.write_bytes(b"old")
    spoil(model := small_model())
    with pytest.raises(fastbev.Error, match=f"was not written.*{message}"):
        save_model(model, path)
    assert path.read_bytes() == b"old"
