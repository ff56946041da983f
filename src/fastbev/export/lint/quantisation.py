"""The one form of Q/DQ that every TensorRT runs in INT8."""

from collections.abc import Iterator

import numpy as np
from onnx import NodeProto, TensorProto

from fastbev.export.lint.findings import Fault
from fastbev.export.lint.graph import CONVOLUTIONS, QDQ, Graph, attribute, operand, type_name

_INTEGER = ("ConvInteger", "MatMulInteger", "DynamicQuantizeLinear")
_DEQUANTISE = "DequantizeLinear"


def quantisation_faults(graph: Graph, node: NodeProto, precision: str | None) -> Iterator[Fault]:
    operator = node.op_type
    if operator in _INTEGER or operator.startswith("QLinear"):
        remedy = "put QuantizeLinear and DequantizeLinear round a float operator"
        yield Fault("integer-operator", f"TensorRT has no {operator}", remedy)
    elif operator in QDQ:
        yield from _number_faults(graph, node)
    elif operator in ("Add", "Sum", "Concat"):
        sources = (graph.written_by(name, _DEQUANTISE) for name in graph.variables(node))
        scales = (graph.values.get(each.input[1]) for each in sources if each is not None)
        found = sorted(
            {float(each.item()) for each in scales if each is not None and each.size == 1}
        )
        if len(found) > 1:
            problem = f"its inputs have the scales {', '.join(f'{each:.6g}' for each in found)}"
            yield Fault("shared-scale", problem, "give them one quantiser")
    elif operator in (*CONVOLUTIONS, "Gemm", "MatMul"):
        yield from _layer_faults(graph, node, precision)


def _number_faults(graph: Graph, node: NodeProto) -> Iterator[Fault]:
    source, scale = node.input[0], graph.values.get(node.input[1])
    zero = graph.values.get(operand(node, 2))
    if zero is None:
        yield Fault("zero-point", "it has no constant zero point", "write out an int8 zero")
    elif zero.dtype != np.int8:
        problem = f"it is in {type_name(graph.kind(node.input[2]))}"
        yield Fault("signed", problem, "quantise symmetrically, to int8")
    elif zero.any():
        yield Fault("zero-point", "the zero point is not 0", "quantise symmetrically")
    if scale is None:
        yield Fault("scale", "the scale is not a constant", "calibrate, and store the scale")
    elif not (np.isfinite(scale) & (scale > 0)).all():
        remedy = "give a channel that is all zero a small positive scale"
        yield Fault("scale", "a scale is not positive and finite", remedy)
    elif scale.size > 1 and source not in graph.values:
        problem = f"an activation has {scale.size} scales"
        yield Fault("activation-scale", problem, "quantise it per tensor")
    elif scale.size > 1 and attribute(node, "axis") is None:
        yield Fault("weight-scale", "`axis` is left out", "write out the output channels' axis")
    if node.op_type == _DEQUANTISE and graph.variables(node) and graph.written_by(source, "Cast"):
        problem = "its input was rounded by other operators, whose ties may not go to even"
        yield Fault("rounding", problem, "use QuantizeLinear")


def _layer_faults(graph: Graph, node: NodeProto, precision: str | None) -> Iterator[Fault]:
    if graph.written_by(operand(node, 2), _DEQUANTISE):
        yield Fault("bias", "the bias is quantised", "leave it in float")
    weight = graph.written_by(node.input[1], _DEQUANTISE)
    if weight is not None and weight.input[0] in graph.values:
        shape, scale = graph.values[weight.input[0]].shape, graph.values.get(weight.input[1])
        first = node.op_type == "Conv" or attribute(node, "transB")
        axis = 0 if first else len(shape) - 1 if node.op_type == "MatMul" else 1
        if scale is not None and len(shape) > 1 and shape[axis] > 1:
            written = attribute(weight, "axis", axis) % len(shape)
            if scale.size != shape[axis] or written != axis:
                problem = "its weights have no scale for each output channel"
                yield Fault("weight-scale", problem, f"quantise them along axis {axis}")
    elif precision in ("float16", "int8") and node.op_type in CONVOLUTIONS:
        kinds = set(map(graph.kind, graph.variables(node)))
        if TensorProto.FLOAT in kinds:
            problem = f"it is float32 in a graph for {precision}; TensorRT 11 has no flag for that"
            yield Fault("precision", problem, "cast it to float16 or quantise it, in the graph")
