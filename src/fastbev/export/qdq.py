"""Q/DQ graphs for TensorRT 8."""

import onnx
from onnx import numpy_helper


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
