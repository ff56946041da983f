"""A bundle's graphs, held to a target and rewritten for TensorRT 8's Q/DQ or for the DLA."""

from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from fastbev.errors import Error
from fastbev.export.dla import as_cached, dla_form
from fastbev.export.lint import Report, Target, lint
from fastbev.export.references import GRAPH, MOST_ALLOWED, Entries
from fastbev.files import PathLike, protect_inputs, write_atomically
from fastbev.geometry import checks
from fastbev.runtime import Bundle, Verification

_MARGIN = 1.5  # for a DLA, which also rounds the weights again


def with_float_weights(graph: bytes) -> bytes:
    """The same arithmetic for TensorRT 8, which takes no INT8 constants.

    Each weight is stored in float32, and gets a QuantizeLinear that gives its integers back.
    """
    model = onnx.load_from_string(graph)
    nodes, stored = model.graph.node, {each.name: each for each in model.graph.initializer}
    for index, node in reversed(list(enumerate(nodes))):
        if node.op_type != "DequantizeLinear" or node.input[0] not in stored:
            continue
        name, scales, zeros = node.input
        weight = numpy_helper.to_array(stored[name]).T * numpy_helper.to_array(stored[scales])
        made = node.input[0] = f"{node.output[0]}/integers"
        model.graph.initializer.append(numpy_helper.from_array(weight.T, f"{made}/float"))
        inputs = [f"{made}/float", scales, zeros]
        nodes.insert(index, onnx.helper.make_node("QuantizeLinear", inputs, [made], made, axis=0))
    used = {name for node in nodes for name in node.input}
    for name in [name for name in stored if name not in used]:
        model.graph.initializer.remove(stored[name])
    return bytes(model.SerializeToString(deterministic=True))


def lint_bundle(data: bytes, target: str) -> Report:
    """Holds a bundle to a target's rules. Of every graph in a bundle's bytes, as they are."""
    manifest, entries = _opened(data)
    report, precision = Report(Target.named(target).name), manifest["precision"]
    for name, graph in entries.graphs().items():
        report += lint(graph, target, name=name, precision=precision, gpu_fallback=True)
    return report


def bundle_for(data: bytes, target: str) -> bytes:
    """The bundle in the target's form, which for a JetPack is mostly as it is. Raises Unfit."""
    wanted = Target.named(target)
    manifest, entries = _opened(data)
    if not wanted.dla:
        if manifest["precision"] == "int8" and wanted.tensorrt < (10, 0):
            for name, graph in entries.graphs().items():
                entries[name + GRAPH] = with_float_weights(graph)
            entries.record_nodes(manifest)
            data = entries.zipped(manifest)
        lint_bundle(data, target).require_ok()
        return data
    if manifest["precision"] == "float32":
        raise Error("the DLA has no float32: export in float16 or int8")
    stand_ins, layers = {}, {}
    for name, graph in entries.graphs().items():
        form = dla_form(graph, name=name)
        entries[name + GRAPH] = form.model.SerializeToString(deterministic=True)
        if form.scales:
            entries[f"{name}.cache"] = form.cache.encode()
            entries[f"{name}.precisions"] = form.layer_precisions.encode()
            stand_ins[name + GRAPH] = as_cached(form.model, form.cache).SerializeToString()
            layers[name] = {"int8": len(form.int8_layers), "float16": len(form.float16_layers)}
    manifest.get("verification", {}).pop("nodes", None)  # the stand-ins have others
    about = manifest.get("about")
    manifest["about"] = {"dla_layers": layers} | (about if isinstance(about, dict) else {})
    lint_bundle(entries.zipped(manifest), target).require_ok()
    if stand_ins and "verification" in manifest:
        rounded = Entries(entries | stand_ins)
        _widen_allowances(manifest, [entries, rounded])
        if not (found := Bundle.from_bytes(rounded.zipped(manifest)).verify()).ok:
            raise Error(f"rounded by the calibration cache's scales, {found.message}")
    entries.record_nodes(manifest)
    return entries.zipped(manifest)


def _widen_allowances(manifest: dict[str, Any], forms: list[Entries]) -> None:
    """The DLA rounds more tensors than the model did, and other engines then round none.

    So tensors inside the network get the room that both need. The heads' results get no more.
    """
    found = [Bundle.from_bytes(form.zipped(manifest)).verify() for form in forms]
    decode: Any = next((stage for stage in manifest["stages"] if stage["kind"] == "decode"), {})
    results = {decode.get("maps"), decode.get("segmentation")}
    results.update(manifest.get("outputs", {}).values())
    for stage in manifest["stages"]:
        needed = _MARGIN * max((each.errors[stage["name"]] or 0) / each.tolerance for each in found)
        if not needed > 1 or stage["kind"] == "preprocess":
            continue
        written = {*stage.get("outputs", ()), stage.get("output")} - results
        for frame in manifest["verification"]["frames"]:
            allowed = frame.setdefault("allowances", {})
            for name in filter(written.__contains__, frame["sketches"]):
                allowed[name] = round(min(needed * allowed.get(name, 1), MOST_ALLOWED), 1)


def convert_bundle(source: PathLike, path: PathLike, target: str) -> Verification:
    """Writes an existing bundle, with any reuse, in the target's form, if that still verifies."""
    require_suffix(path, "a bundle", ".bev")
    protect_inputs(path, [source])
    Bundle.open(source)  # whose errors name the file
    data = bundle_for(Path(source).read_bytes(), target)
    with checks.about(f"{path} was not written"):
        found = verified(Bundle.from_bytes(data))
    write_atomically(path, data)
    return found


def verified(bundle: Bundle) -> Verification:
    if not (found := bundle.verify()).ok:
        raise Error(found.message)
    return found


def require_suffix(path: PathLike, kind: str, suffix: str) -> None:
    """This also keeps a checkpoint from being replaced."""
    if Path(path).suffix.lower() != suffix:
        raise Error(f"cannot write {path}: {kind}'s name ends in {suffix}")


def _opened(data: bytes) -> tuple[dict[str, Any], Entries]:
    Bundle.from_bytes(data)  # which refuses a damaged or oversized one
    return Entries.unzipped(data)
