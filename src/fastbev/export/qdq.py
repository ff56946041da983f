"""Tidying a traced Q/DQ graph into the form that TensorRT's parser and fusions expect."""

from collections.abc import Hashable

import onnx
from onnx import numpy_helper

_SHARED = ("Constant", "Cast", "QuantizeLinear", "DequantizeLinear")


def tidy(model: onnx.ModelProto) -> None:
    """Scales are read straight from constants, a map is quantised once, and casts do something.

    A graph with no Q/DQ stays as it is.
    """
    graph = model.graph
    if all(node.op_type != "DequantizeLinear" for node in graph.node):
        return
    inferred = onnx.shape_inference.infer_shapes(model).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*inferred.input, *inferred.value_info)}
    results = {each.name for each in graph.output}
    same: dict[str, str] = {}
    first: dict[Hashable, str] = {}
    widened: dict[str, str] = {}  # float32 copies of float16 tensors
    for node in graph.node:
        node.input[:] = [same.get(name, name) for name in node.input]
        made = node.output[0]
        if made in results:
            continue
        if node.op_type == "Identity":
            same[made] = node.input[0]
        elif node.op_type == "Cast":
            source, to = widened.get(node.input[0], node.input[0]), node.attribute[0].i
            if types.get(source) == to:
                same[made] = source
            elif (types.get(source), to) == (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT):
                widened[made] = source
        if node.op_type in _SHARED and made not in same:
            key = node.op_type, *node.input, *(each.SerializeToString() for each in node.attribute)
            same[made] = first.setdefault(key, made)
    _drop_unused(graph, results)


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


def _drop_unused(graph: onnx.GraphProto, needed: set[str]) -> None:
    for index in reversed(range(len(graph.node))):
        if needed.intersection(graph.node[index].output):
            needed.update(graph.node[index].input)
        else:
            del graph.node[index]
