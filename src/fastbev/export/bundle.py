"""Writing a model as a bundle, which reaches its file only once it has been verified.

The numbers of each INT8 layer in the graphs are held to the model's, bit for bit.

Verification must allow for flipped roundings, and a wrong scale in one layer can hide among those.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from onnx import NodeProto
from torch import Tensor, nn

from fastbev.compiler import write_layers
from fastbev.compiler.program import Layer
from fastbev.compiler.stages import format_of, grid_keys, specs, stages_of, tensors_of
from fastbev.compiler.write_layers import no_layers
from fastbev.compiler.write_onnx import onnx_bytes
from fastbev.errors import Error
from fastbev.export.lint.graph import OnnxGraph, label, operand, read_model
from fastbev.export.references import Entries, decoded_noise, reference_frames, rig_keys
from fastbev.export.samples import Data, in_int8
from fastbev.export.targeted import bundle_for, require_suffix, verified
from fastbev.files import PathLike, write_atomically
from fastbev.geometry import Rig, checks
from fastbev.nn.checkpoint import mark
from fastbev.nn.deploy import Deployment, deploy, float32_copy, raw_rig, weights_digest
from fastbev.nn.engine import TorchEngine
from fastbev.nn.interface import Model
from fastbev.nn.layers import expect_type
from fastbev.nn.quant import Int8Model
from fastbev.nn.reuse import Reuse
from fastbev.ops.install import version
from fastbev.runtime import Bundle, NativeEngine, Verification

# Sound exports of the demo reach 2.6e-5 in float32, and 1.6e-2 in float16.
TOLERANCES = {"float32": 5e-4, "float16": 5e-2, "int8": 5e-2}

_DEQUANTISE = "DequantizeLinear"
Pair = tuple[bytes, ...]  # the scales of a QuantizeLinear and of its DequantizeLinear


def bundle_bytes(
    model: Model,
    precision: str | None = None,
    rig: Rig | None = None,
    *,
    any_rig: bool = False,
    device: torch.device | str = "cpu",
    references: bool = True,
    adapt: Reuse | None = None,
) -> bytes:
    """A bundle that nothing has verified yet, for `Bundle.from_bytes`.

    Its references are made on `device`, in float32. Without them it cannot be verified.
    `adapt` adds temporal reuse.
    """
    return bytes_of(deploy(model, rig, precision, any_rig, device), references, adapt)


def bytes_of(deployment: Deployment, references: bool = True, reuse: Reuse | None = None) -> bytes:
    if reuse is not None:
        expect_type("adapt", reuse, Reuse, "a Reuse")
        deployment = reuse.probed(deployment)
    program, entries = deployment.typed(deployment.program), Entries()
    stages = stages_of(program, entries.add)
    tensors = list(tensors_of(program).values())
    graphs = [step for step in program.steps if step.name in program.graphs]
    if reuse is not None:
        tiles, keys = reuse.tiles(deployment, entries.add)
        next(stage for stage in stages if stage["name"] == "heads").update(keys)
        graphs, tensors = [*graphs, tiles], [*tensors, *tiles.inputs, *tiles.outputs]
    entries |= {f"{graph.name}.onnx": onnx_bytes(graph) for graph in graphs}
    stages[0] |= _preprocessing(deployment)
    if decoding := deployment.decoding:
        stages.append({"name": "decode", "kind": "decode", **decoding})
    if deployment.model.history_seconds:
        stages.append({"name": "remember", "kind": "remember"})
    manifest = _manifest(deployment, entries)
    manifest |= {"tensors": specs(tensors), "stages": stages}
    if references:
        tolerance = TOLERANCES[deployment.precision]
        frames = reference_frames(deployment, entries, tolerance)
        manifest["verification"] = {"tolerance": tolerance, "frames": frames}
        if decoding:
            manifest["verification"]["decoded"] = decoded_noise(deployment, entries)
    if deployment.precision != "float32":  # tensor cores would round that
        layers = write_layers.layer_list(program)
        entries |= layers.entries
        manifest["layers"] = write_layers.KEYS
        if references:
            manifest["verification"]["layers"] = layers.checksums
    entries.record_nodes(manifest)
    return entries.zipped({"format": format_of(manifest)} | manifest)


def _preprocessing(deployment: Deployment) -> dict[str, Any]:
    model, rig, cropping = deployment.plain, deployment.rig, deployment.model.cropping
    settings: Any = model.get_submodule("preprocess").preprocessing
    keys = {"order": settings.order, "mean": list(settings.mean), "deviation": list(settings.std)}
    if model.lidar_position:  # a published BEVFormer takes whole images
        return keys | {"filter": "bilinear", "scale": settings.scale}
    tops = cropping.tops(rig)
    lowest = cropping.at_bottom and tops == [cropping.window.bottom(camera) for camera in rig]
    return keys | {"filter": "area"} | ({} if lowest else {"tops": tops})


def _manifest(deployment: Deployment, entries: Entries) -> dict[str, Any]:
    model, rigs = deployment.model, {"rig": deployment.rig}
    if not model.lidar_position:  # which records none
        alike = len(model.rig) == len(deployment.rig)
        rigs["trained_rig"] = model.rig if alike else model.input_rig(deployment.rig, any_rig=True)
    return {
        "precision": deployment.precision,
        "classes": list(model.classes),
        "map_classes": list(model.map_classes),
        **({"grid": grid_keys(model.grid)} if model.classes else {}),
        **{key: rig_keys(rig, key, entries) for key, rig in rigs.items()},
        "history_seconds": model.history_seconds,
        **({"outputs": deployment.named_outputs} if deployment.named_outputs else {}),
        "about": {
            "fastbev": version(),
            "torch": str(torch.__version__),
            "kind": model.config.kind,
            "weights": weights_digest(model),
            **mark(model),
            **({"int8_errors": errors} if (errors := getattr(model, "errors", None)) else {}),
            **({"lidar_position": model.lidar_position} if model.lidar_position else {}),
        },
    }


class _Layer(NamedTuple):
    weights: bytes  # rounded, in float32
    bias: bytes
    input_scale: Pair
    # A graph's may hold more, since it does not show whose a sum or a rounding is.
    shortcut_scale: set[Pair]
    result_scale: set[Pair]

    def missing_from(self, found: "_Layer") -> str | None:
        for key, own, other in zip(self._fields, self, found, strict=True):
            if not (own.issubset(other) if isinstance(own, set) else own == other):
                return key.replace("_", " ")
        return None


def require_same_layers(model: nn.Module, graphs: Mapping[str, bytes]) -> None:
    """`model` is in float32, and `graphs` are by the name of their stage."""
    wanted = [_of_unit(unit) for unit in model.modules() if isinstance(unit, Layer) and unit.int8]
    for stage, data in graphs.items():
        for node, found in _in_graph(OnnxGraph.of(read_model(data))):
            parts = [each.missing_from(found) for each in wanted if each.weights == found.weights]
            if all(parts):
                problem = f"differs from the model in its {parts[0] if parts else 'weights'}"
                raise Error(f"stage {stage}: node {label(node)} {problem}")


def _of_unit(unit: Layer) -> _Layer:
    source, shortcut, result = (
        (_bytes(each.scale),) * 2 for each in (unit.source, unit.shortcut, unit.result)
    )
    return _Layer(
        _bytes(unit.rounded_weight()),
        _bytes(unit.bias),
        source,
        {shortcut} if unit.rounds_residual else set(),
        {result} if unit.rounds_result else set(),
    )


def _bytes(tensor: Tensor | None) -> bytes:
    # Adding 0 turns a negative zero, which INT8 lacks, into the other.
    return b"" if tensor is None else (tensor.detach().cpu().numpy() + 0).tobytes()


def _in_graph(graph: OnnxGraph) -> Iterator[tuple[NodeProto, _Layer]]:
    def value(name: str) -> bytes:
        return (graph.values[name] + 0).tobytes() if name in graph.values else b""

    def pair(name: str) -> Pair:
        second = graph.written_by(name, _DEQUANTISE)
        first = None if second is None else graph.written_by(second.input[0], "QuantizeLinear")
        return tuple(value(node.input[1]) for node in (first, second) if node is not None)

    for node in graph.live:
        if node.op_type == "Conv" and graph.written_by(node.input[1], _DEQUANTISE):
            sums = (each for each in graph.readers[node.output[0]] if each.op_type == "Add")
            shortcut = {pair(name) for each in sums for name in each.input}
            made = [node.output[0]]
            for step in "Add", "Relu", "QuantizeLinear", _DEQUANTISE:
                made += [x.output[0] for n in made for x in graph.readers[n] if x.op_type == step]
            weights, bias = value(node.input[1]), value(operand(node, 2))
            yield node, _Layer(weights, bias, pair(node.input[0]), shortcut, {*map(pair, made)})


def export_bundle(
    model: Model,
    path: PathLike,
    precision: str | None = None,
    rig: Rig | None = None,
    *,
    any_rig: bool = False,
    adapt: Reuse | None = None,
    target: str | None = None,
    data: Data | None = None,
) -> Verification:
    """Writes the model for raw images of `rig`, by default its own, if every stage agrees with it.

    A rig unlike the one that the model was trained on is refused, unless `any_rig`.
    `precision` is by default float16, or int8 for an INT8 model. `adapt` is `bundle_bytes`'s.
    With `target`, the graphs must pass its lint, and take the form that it needs.
    With `data` and the precision int8, a float model is calibrated on that first.
    """
    require_suffix(path, "a bundle", ".bev")
    with checks.about(f"{path} was not written"):
        if data is not None:
            model = _calibrated(model, precision, data, rig, any_rig)
        deployment = deploy(model, rig, precision, any_rig)
        written = bytes_of(deployment, reuse=adapt)
        if deployment.precision == "int8":
            require_same_layers(deployment.model, Entries.unzipped(written)[1].graphs())
    if target is not None:
        written = bundle_for(written, target)
    with checks.about(f"{path} was not written"):
        bundle = Bundle.from_bytes(written)
        # ONNX Runtime's CPU provider works in float32, so it would miss an overflow.
        if bundle.precision != "float32" and not (half := bundle.verify(TorchEngine())).ok:
            # INT8 has no float32 form to fall back on.
            raise Error(half.message if bundle.precision == "int8" else _float16_problem(half))
        found = verified(bundle)
        if bundle.native_graphs and not (own := bundle.verify(NativeEngine())).ok:
            written = _without_layers(written, bundle, own)
    write_atomically(path, written)
    return found


def _without_layers(written: bytes, bundle: Bundle, found: Verification) -> bytes:
    """The ONNX graphs agree with the model, so the bundle is still good for other engines."""
    manifest, entries = Entries.unzipped(written)
    reason = f"at export, its layers differed from the model in stage {found.first_different}"
    entries |= no_layers([*bundle.native_graphs, *bundle.left_out], reason).entries
    del manifest["verification"]["layers"]
    return entries.zipped(manifest)


def _calibrated(
    model: Model, precision: str | None, data: Data, rig: Rig | None, any_rig: bool
) -> Model:
    if precision != "int8" or isinstance(model, Int8Model):
        raise Error("data only calibrates a float model for the precision int8: leave it out")
    model = float32_copy(model)
    if any_rig:
        model.take_every_camera()
    int8 = in_int8(model, data, raw_rig(model, rig, any_rig), any_rig)
    # INT8's references are the Program's, so only this holds the compiler to the model itself.
    verified(Bundle.from_bytes(bytes_of(deploy(model, rig, "float32", any_rig))))
    return int8


def _float16_problem(found: Verification) -> str:
    for stage, error in found.errors.items():
        if error is not None and not math.isfinite(error):
            return f"stage {stage} overflows float16: export in float32"
    return f"{found.message}; if float16 is too coarse for this model, export in float32"
