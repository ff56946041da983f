"""Tidying a traced Q/DQ graph into the form that TensorRT's parser and fusions expect."""

from collections.abc import Hashable

import onnx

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


def _drop_unused(graph: onnx.GraphProto, needed: set[str]) -> None:
    for index in reversed(range(len(graph.node))):
        if needed.intersection(graph.node[index].output):
            needed.update(graph.node[index].input)
        else:
            del graph.node[index]
