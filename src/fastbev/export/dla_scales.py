"""From Q/DQ nodes to the scales of a TensorRT calibration cache, and back."""

import struct
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import NodeProto, TensorProto

from fastbev.errors import Error
from fastbev.export.dla_draft import Draft, changed
from fastbev.export.lint.graph import QDQ

HEADER = "TRT-100300-EntropyCalibration2"  # JetPack 6.2's TensorRT, and trtexec's calibrator
_LEVELS = 127
# Their results lie within their input's range, and clipping may come before them or after.
_KEEP_RANGE = ("Relu", "MaxPool", "Transpose", "Reshape", "Slice")


def take_scales(draft: Draft, node: NodeProto) -> Sequence[NodeProto] | None:
    """A rewrite. The weights' own Q/DQ are constants, which fold into rounded weights."""
    if node.op_type not in QDQ:
        return None
    graph, source = draft.graph, node.input[0]
    scale = float(graph.values[node.input[1]].item())
    if node.op_type == "QuantizeLinear":
        readers = graph.readers[node.output[0]]
        if node.output[0] in graph.outputs or any(each.op_type not in QDQ for each in readers):
            raise Error(f"node {node.name!r} must be read by DequantizeLinear alone")
        draft.give_scale(source, scale)
    else:
        first = graph.written_by(source, "QuantizeLinear")
        if first is None or graph.values[first.input[1]].item() != scale:
            raise Error(f"node {node.name!r} must follow a QuantizeLinear of the same scale")
    return [draft.node("Identity", [source], node.output[0])]


def complete_scales(draft: Draft) -> None:
    """A layer runs in INT8 only if all its tensors have scales, so those that follow are added."""
    graph, scales = draft.graph, draft.scales

    def keeps_range(node: NodeProto) -> bool:
        return node.op_type in _KEEP_RANGE or node.op_type == "Resize"

    count = -1
    while count != (count := len(scales)):
        for node in reversed(graph.live):
            missing = [name for name in graph.variables(node) if name not in scales]
            scale = scales.get(node.output[0])
            if scale is None or not all(map(graph.read_once, missing)):
                continue
            if node.op_type in (*_KEEP_RANGE, "Concat"):
                scales |= dict.fromkeys(missing, scale)
            elif node.op_type == "Add" and len(missing) == 1:
                scales[missing[0]] = _term_scale(draft, node, missing[0])
        for node in filter(keeps_range, graph.live):
            if node.input[0] in scales:
                scales.setdefault(node.output[0], scales[node.input[0]])


def _term_scale(draft: Draft, add: NodeProto, term: str) -> float:
    """The finest at which a term is clipped only where its sum would be too."""
    graph, total = draft.graph, draft.scales[add.output[0]]
    other = next(name for name in add.input if name != term)
    if other in graph.values:
        return total + float(abs(graph.values[other]).max()) / _LEVELS
    source = other
    while (step := graph.written_by(source, "MaxPool", "Resize", "Slice")) is not None:
        source = step.input[0]
    readers = graph.readers[add.output[0]]
    rectified = graph.read_once(add.output[0]) and readers[0].op_type == "Relu"
    if rectified and graph.written_by(source, "Relu"):
        return max(total, draft.scales[other])
    return total + draft.scales[other]


def cache_text(scales: Mapping[str, float]) -> str:
    """Each scale is a float32's bits in hexadecimal."""
    if bad := [name for name in scales if not name.isprintable()]:
        raise Error(f"the tensor {bad[0]!r} cannot be named in a calibration cache: rename it")
    lines = (f"{name}: {struct.pack('>f', scale).hex()}" for name, scale in scales.items())
    return "\n".join([HEADER, *lines, ""])


def as_cached(model: onnx.ModelProto, cache: str) -> onnx.ModelProto:
    """The graph with every tensor in `cache` rounded to INT8, to stand in for the DLA."""
    pairs = (line.rpartition(": ") for line in cache.splitlines()[1:])
    scales = {name: struct.unpack(">f", bytes.fromhex(bits))[0] for name, _, bits in pairs}
    draft = Draft(model)

    def rounded(source: str, name: str, result: str) -> list[NodeProto]:
        scale, low, high = (
            draft.constant("level", np.array(value, np.float32))
            for value in (scales[name], -_LEVELS - 1, _LEVELS)
        )
        nodes = [draft.node("Cast", [source], draft.fresh(name), to=TensorProto.FLOAT)]
        for operator, *others in ("Div", scale), ("Round",), ("Clip", low, high), ("Mul", scale):
            nodes.append(draft.node(operator, [*nodes[-1].output, *others], draft.fresh(name)))
        return [*nodes, draft.node("Cast", nodes[-1].output, result, to=draft.graph.kind(name))]

    def rewrite(draft: Draft, node: NodeProto) -> list[NodeProto]:
        given = {n: draft.fresh(n) for n in node.input if n in scales and n in draft.graph.inputs}
        made = {name: draft.fresh(name) for name in node.output if name in scales}
        inputs, outputs = (
            [given.get(n, n) for n in node.input],
            [made.get(n, n) for n in node.output],
        )
        return [
            *(each for name in given for each in rounded(name, name, given[name])),
            changed(node, inputs, outputs),
            *(each for name in made for each in rounded(made[name], name, name)),
        ]

    draft.apply(rewrite)
    return draft.model
