"""Bundles of precision int8: the form of their graphs, their engines, and their verification."""

import copy
import functools
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from export.outsiders import RIG, SIZE, SimpleBEV
from export.test_sabotage import blamed
from nn.int8 import batch_for, calibrated, float_model, reuse_for
from nn.small import small_model
from onnx import numpy_helper
from ops.conftest import one_torch_thread  # noqa: F401

from fastbev import Bundle, Error
from fastbev.compiler import write_onnx
from fastbev.compiler.program import Given, Layer, Node, Port, Subgraph
from fastbev.compiler.write_onnx import onnx_bytes
from fastbev.export import bundle_bytes, export_bundle, export_module, export_onnx
from fastbev.export.bundle import require_same_layers
from fastbev.export.references import Entries
from fastbev.export.targeted import with_float_weights
from fastbev.nn.bevformer.wrappers import SlimImportedBEVFormer, SlimImportedConfig
from fastbev.nn.checkpoint import save_model
from fastbev.nn.deploy import float32_copy
from fastbev.nn.engine import TorchEngine
from fastbev.nn.models import open_model
from fastbev.nn.quant import calibrate, quantise
from fastbev.runtime import NativeEngine, OnnxEngine

pytestmark = pytest.mark.usefixtures("one_torch_thread")


def raw_rig(model):
    return model.rig.map(lambda camera: camera.resize(288, 96))


@functools.cache
def exported(kind):
    model = calibrated(kind, share=0.1)
    return bundle_bytes(model, rig=raw_rig(model))


@pytest.mark.parametrize("kind", ["conv", "coarse", "reduced"])
def test_onnx_runtime_agrees(kind):
    bundle = Bundle.from_bytes(exported(kind))
    found = bundle.verify()
    assert found.ok, found.message
    assert bundle.precision == "int8"
    graphs = Entries.unzipped(exported(kind))[1].graphs()
    require_same_layers(float32_copy(calibrated(kind, share=0.1)), graphs)


@pytest.mark.parametrize("kind", ["conv", "reduced"])
def test_pytorch_runs_the_bundle_from_the_models_file(tmp_path, device, kind):
    save_model(calibrated(kind, share=0.1), tmp_path / "int8.safetensors")
    engine = TorchEngine(open_model(tmp_path / "int8.safetensors"), search_seconds=0)
    found = Bundle.from_bytes(exported(kind)).verify(engine, device, cuda_graph=device == "cuda")
    assert found.ok, found.message


def test_a_bundle_with_reuse_is_written_and_its_tiles_agree(tmp_path):
    model = calibrated("conv", share=0.1)
    assert export_bundle(model, tmp_path / "a.bev", rig=model.rig, adapt=reuse_for(model)).ok
    assert b"QuantizeLinear" in Bundle.open(tmp_path / "a.bev").entry("tiles.onnx")


def test_an_imported_bevformer_with_slim_heads_is_written(tmp_path):
    settings = dict(small_model(encoder_layers=1).config) | {"kind": "slim_bevformer"}
    model = SlimImportedBEVFormer(SlimImportedConfig(**settings, decoder={"width": 16}, cells=13))
    model.rig = model.rig.map(lambda camera: camera.resize(200, 120))
    quantised = quantise(model.eval())
    calibrate(quantised, [batch_for(model)])
    save_model(quantised, tmp_path / "int8.safetensors")
    opened = open_model(tmp_path / "int8.safetensors")
    assert export_bundle(opened, tmp_path / "a.bev", rig=model.rig).ok


def test_the_graph_rounds_as_the_module_does():
    layer, values = (
        Layer("one", torch.ones(1, 1, 1, 1), None, [(1, 1), (0, 0), (1, 1)], 1),
        torch.tensor([[[[0.25, 0.75, 1.25, 100, -100]]]]),
    )
    layer.source.scale.fill_(0.5), layer.choose(True)
    x = Node(Given("preprocess", "x"), (), values.shape, torch.float32, name="x")
    y = Node(Port(False), (Node(layer, (x,), x.shape, x.dtype),), x.shape, x.dtype, name="y")
    session = onnxruntime.InferenceSession(
        onnx_bytes(Subgraph("rounding", [y], lambda node: node is x))
    )
    assert (session.run(None, {"x": values.numpy()})[0] / 0.5).ravel().tolist() == [
        0,
        2,
        2,
        127,
        -128,
    ]


@pytest.mark.parametrize("name", ["image", "encoder", "heads"])
def test_the_graphs_have_the_form_that_tensorrt_fuses(name):
    model = onnx.load_from_string(Bundle.from_bytes(exported("conv")).entry(f"{name}.onnx"))
    onnx.checker.check_model(model, full_check=True)
    nodes = model.graph.node
    makers = {node.output[0]: node for node in nodes}
    constants = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    for node in (node for node in nodes if node.op_type == "Constant"):
        constants[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)

    def made_by(node):
        return [makers[each].op_type if each in makers else None for each in node.input]

    for node in nodes:
        if node.op_type.endswith("Linear"):
            scale, zero = (constants[each] for each in node.input[1:])
            assert (scale.dtype, zero.dtype, scale.shape) == (np.float32, np.int8, zero.shape)
            assert (scale > 0).all()
            assert not zero.any()
            if node.input[0] in constants:
                assert constants[node.input[0]].dtype == np.int8
                assert [(each.name, each.i) for each in node.attribute] == [("axis", 0)]
            else:
                assert scale.ndim == 0
        elif node.op_type == "Conv" and node.input[1] in constants:
            assert constants[node.input[1]].dtype == np.float16
        elif node.op_type == "Conv":
            assert made_by(node)[:2] == ["DequantizeLinear"] * 2
        elif node.op_type == "Add" and {"Conv", "DequantizeLinear"} <= {*made_by(node)}:
            assert made_by(node) == ["Conv", "DequantizeLinear"]
    quantised = [node.input[0] for node in nodes if node.op_type == "QuantizeLinear"]
    assert len(quantised) == len(set(quantised)) > 0


@pytest.mark.parametrize(
    ("stage", "change"),
    [
        ("preprocess", lambda keys: keys.update(filter="bilinear", scale=1 / 3)),
        ("recall", lambda keys: keys.pop("grid")),
        ("project", lambda keys: keys["grid"].update(x0=keys["grid"]["x0"] + 0.5)),
        ("splat", lambda keys: keys["grid"].update(y0=keys["grid"]["y0"] + 0.5)),
        ("decode", lambda keys: keys.update(upsample=False)),
    ],
)
def test_a_wrong_setting_is_blamed_on_its_stage(stage, change):
    assert blamed(exported("conv"), lambda stages, _: change(stages[stage])) == stage


@pytest.mark.parametrize("stage", ["image", "encoder", "heads"])
def test_a_wrong_scale_is_blamed_on_its_graph(stage):
    def double(_, entries):
        model = onnx.load_from_string(entries[f"{stage}.onnx"])
        *_, node = (n for n in model.graph.node if n.attribute and "Linear" in n.op_type)
        scales = next(each for each in model.graph.initializer if each.name == node.input[1])
        scales.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scales) * 2, scales.name))
        entries[f"{stage}.onnx"] = model.SerializeToString()

    assert blamed(exported("conv"), double) == stage


@pytest.mark.parametrize("engine", [OnnxEngine, NativeEngine])
@pytest.mark.parametrize(("kind", "place"), [("DequantizeLinear", 0), ("QuantizeLinear", 1)])
def test_one_last_bit_of_a_graphs_weight_or_scale_fails_by_name(engine, kind, place):
    manifest, entries = Entries.unzipped(exported("conv"))
    model = onnx.load_from_string(entries["encoder.onnx"])
    stored = {each.name: each for each in model.graph.initializer}
    *_, node = (n for n in model.graph.node if n.op_type == kind and n.input[place] in stored)
    data = stored[node.input[place]].raw_data
    model.graph.initializer.add().CopyFrom(stored[node.input[place]])
    model.graph.initializer[-1].raw_data = bytes([data[0] ^ 1]) + data[1:]
    node.input[place] = model.graph.initializer[-1].name = "edited"
    entries["encoder.onnx"] = model.SerializeToString()
    found = Bundle.from_bytes(entries.zipped(manifest)).verify(engine())
    assert found.first_different == "encoder"
    assert f"the node {node.name} of the ONNX graph encoder has other weights" in found.message


def test_a_doubled_scale_of_an_elementwise_layer_fails_by_name(tmp_path):
    torch.manual_seed(0)
    export_module(SimpleBEV(), tmp_path / "a.bev", RIG, SIZE, "int8", "simulator")
    manifest, entries = Entries.unzipped((tmp_path / "a.bev").read_bytes())
    listed = json.loads(entries["layers.json"])
    others = (each for each in listed["layers"] if each["kind"] == "elementwise")
    layer = next(each for each in others if "inverse_scale" in each["outputs"][0])
    place, arrays = layer["outputs"][0]["inverse_scale"], entries["layers.bin"]
    entries["layers.bin"] += (np.frombuffer(arrays, np.float32, 1, place[0]) / 2).tobytes()
    place[0] = len(arrays)
    entries["layers.json"] = json.dumps(listed).encode()
    found = Bundle.from_bytes(entries.zipped(manifest)).verify()
    assert f"the layer {layer['name']} has other weights" in found.message


def test_each_layer_of_the_graphs_is_held_to_the_models():
    model = float32_copy(calibrated("conv", share=0.1))
    graphs = Entries.unzipped(exported("conv"))[1].graphs()
    require_same_layers(model, graphs)
    unit = next(
        each
        for each in model.layers.values()
        if each.int8 and each.rounds_residual and each.bias is not None
    )
    parts = {"shortcut scale": unit.shortcut.scale, "input scale": unit.source.scale}
    for part, tensor in (parts | {"bias": unit.bias, "weights": unit.weight}).items():
        tensor.mul_(1.02).add_(1e-6)
        with pytest.raises(Error, match=f"differs from the model in its {part}"):
            require_same_layers(model, graphs)


def test_a_doubled_scale_in_the_first_layer_is_never_written(tmp_path, monkeypatch):
    def doubled(writer, x, quantiser):
        (quantiser := copy.deepcopy(quantiser)).scale.mul_(1 if writer.constants else 2)
        return rounded(writer, x, quantiser)

    model, rounded = calibrated("conv"), write_onnx._Writer._rounded
    monkeypatch.setattr(write_onnx._Writer, "_rounded", doubled)
    with pytest.raises(Error, match=r"not written: stage \w+: .* input scale"):
        export_bundle(model, tmp_path / "a.bev", rig=model.rig)
    assert not list(tmp_path.iterdir())


def test_the_form_for_tensorrt_8_has_no_int8_weights_and_the_same_results():
    graph = Bundle.from_bytes(exported("conv")).entry("heads.onnx")
    older, bev = with_float_weights(graph), np.random.default_rng(0).random((1, 18, 24, 32))
    weights = [each for each in onnx.load_from_string(older).graph.initializer if each.dims[1:]]
    assert onnx.TensorProto.INT8 not in [each.data_type for each in weights]
    feed = {"bev": bev.astype(np.float16)}
    found, wanted = (onnxruntime.InferenceSession(g).run(None, feed)[0] for g in (older, graph))
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_precisions_and_forms_that_a_model_lacks_are_refused(tmp_path):
    with pytest.raises(Error, match="an INT8 model needs int8"):
        bundle_bytes(calibrated("conv"), "float32")
    with pytest.raises(Error, match="needs an INT8 model"):
        bundle_bytes(float_model("conv"), "int8")
    with pytest.raises(Error, match="not written as one graph"):
        export_onnx(calibrated("conv"), tmp_path / "whole.onnx")
