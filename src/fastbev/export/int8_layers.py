"""Holding the numbers of each INT8 layer in the graphs to the model's, bit for bit.

Verification must allow for flipped roundings, and a wrong scale in one layer can hide among those.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from onnx import NodeProto
from torch import Tensor, nn

from fastbev.compiler.layer import Layer, Quantiser
from fastbev.errors import Error
from fastbev.export.lint.graph import Graph, label, operand, read_model

_DEQUANTISE = "DequantizeLinear"
Pair = tuple[bytes, ...]  # the scales of a QuantizeLinear and of its DequantizeLinear


class _Layer(NamedTuple):
    weights: bytes  # rounded, in float32
    bias: bytes
    input_scale: Pair
    shortcut_scale: Pair


def require_same_layers(model: nn.Module, graphs: Mapping[str, bytes]) -> None:
    """`model` is in float32, and `graphs` are by the name of their stage."""
    wanted = [_of_unit(unit) for unit in model.modules() if isinstance(unit, Layer) and unit.int8]
    for stage, data in graphs.items():
        for node, found in _in_graph(Graph.of(read_model(data))):
            if found not in wanted:
                twin = next((each for each in wanted if each.weights == found.weights), None)
                part = next(k for k in found._fields if getattr(found, k) != getattr(twin, k, None))
                problem = f"differs from the model in its {part.replace('_', ' ')}"
                raise Error(f"stage {stage}: node {label(node)} {problem}")


def _of_unit(unit: Layer) -> _Layer:
    def pair(quantiser: Quantiser) -> Pair:
        return (_bytes(quantiser.scale),) * 2

    weights, bias = _bytes(unit.rounded_weight()), _bytes(unit.bias)
    return _Layer(
        weights, bias, pair(unit.source), pair(unit.shortcut) if unit.rounds_residual else ()
    )


def _bytes(tensor: Tensor | None) -> bytes:
    # Adding 0 turns a negative zero, which INT8 lacks, into the other.
    return b"" if tensor is None else (tensor.detach().cpu().numpy() + 0).tobytes()


def _in_graph(graph: Graph) -> Iterator[tuple[NodeProto, _Layer]]:
    def value(name: str) -> bytes:
        return (graph.values[name] + 0).tobytes() if name in graph.values else b""

    def pair(name: str) -> Pair:
        second = graph.written_by(name, _DEQUANTISE)
        first = None if second is None else graph.written_by(second.input[0], "QuantizeLinear")
        return tuple(value(node.input[1]) for node in (first, second) if node is not None)

    for node in graph.live:
        if node.op_type == "Conv" and graph.written_by(node.input[1], _DEQUANTISE):
            sums = (each for each in graph.readers[node.output[0]] if each.op_type == "Add")
            shortcut = tuple(scale for each in sums for name in each.input for scale in pair(name))
            weights, bias = value(node.input[1]), value(operand(node, 2))
            yield node, _Layer(weights, bias, pair(node.input[0]), shortcut)
