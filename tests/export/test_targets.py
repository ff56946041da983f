"""fastbev's own models, exported for each target."""

import json

import pytest
import torch
from export import kinds
from ops.conftest import one_torch_thread  # noqa: F401

from fastbev import Error
from fastbev.cli import main
from fastbev.export import bundle_bytes, export_bundle, export_onnx, lint_bundle
from fastbev.export.lint import TARGETS, Unfit
from fastbev.export.targeted import bundle_for

pytestmark = pytest.mark.usefixtures("one_torch_thread")

JETPACKS = [name for name in TARGETS if name != "dla"]
RELU = {"decoder": {"activation": "relu"}}


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["export", *map(str, arguments)])
    return stopped.value.code, "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("kind", "precision"),
    [("conv", "float32"), ("reduced", "float16"), ("imported_like_small", "float16")],
)
def test_our_graphs_pass_for_the_oldest_and_newest_jetpack(kind, precision):
    model, rig = getattr(kinds, kind)()
    data = bundle_bytes(model, precision, rig, references=False)
    for target in JETPACKS[0], JETPACKS[-1]:
        assert lint_bundle(data, target).findings == ()


def test_a_float16_bundle_for_the_dla_verifies_and_names_what_the_gpu_runs(tmp_path):
    model, rig = kinds.conv(**RELU)
    path = tmp_path / "dla.bev"
    assert export_bundle(model, path, rig=rig, target="dla").ok
    report = lint_bundle(path.read_bytes(), "dla")
    assert report.ok
    on_gpu = {(each.graph, name) for each in report.on_gpu for name in each.nodes.values()}
    assert ("image", "Softmax") in on_gpu
    assert {name for graph, name in on_gpu if graph != "image"} == {"Transpose", "Cast"}
    assert bundle_for(path.read_bytes(), "dla") == path.read_bytes()


def test_findings_stop_the_command_and_keep_the_old_file(tmp_path, capsys):
    model, rig = kinds.conv()
    (source := tmp_path / "gelu.bev").write_bytes(bundle_bytes(model, "float16", rig))
    (output := tmp_path / "out.bev").write_bytes(b"old")
    status, text = command(capsys, source, "-o", output, "--target", "DLA")
    assert status == 1
    assert "heads, Erf" in text
    assert "decoder.activation: relu" in text
    status, text = command(capsys, source, "-o", output, "--target", "dla", "--json")
    (finding,) = json.loads(text)["findings"]
    assert (status, finding["graph"], finding["rule"]) == (1, "heads", "dla-operator")
    assert command(capsys, source, "-o", output)[0] == 2
    assert command(capsys, source, "-o", output, "--target", "xavier")[0] == 2
    assert output.read_bytes() == b"old"
    status, text = command(capsys, source, "-o", output, "--target", "6.2", "--json")
    assert (status, json.loads(text)["target"]) == (0, "jetpack-6.2")
    assert output.read_bytes() == source.read_bytes()


def test_the_single_graph_is_linted_too(tmp_path):
    model, rig = kinds.conv()
    path = tmp_path / "whole.onnx"
    assert export_onnx(model, path, rig=rig, target="5.1")
    old = path.read_bytes()
    with pytest.raises(Error, match="for the DLA, write a bundle"):
        export_onnx(model, path, rig=rig, target="dla")
    model.decoder.smooth.append(torch.nn.LayerNorm(model.grid.shape[2]))
    with pytest.raises(Unfit, match="whole, LayerNormalization"):
        export_onnx(model, path, rig=rig, target="5.1")
    assert path.read_bytes() == old


def test_the_dla_has_no_float32():
    model, rig = kinds.conv(**RELU)
    with pytest.raises(Error, match="no float32"):
        bundle_for(bundle_bytes(model, "float32", rig, references=False), "dla")
