"""The rewritten INT8 graphs against the originals, at the levels at which x86 could saturate.

`valgrind --tool=none python THIS_FILE` runs it on a processor with AVX2 and no VNNI.
"""

import itertools

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from fastbev import _native

# Channels in and out, groups, the window, and other attributes.
LAYERS = [
    (32, 32, 1, (3, 3), {"pads": [1, 1, 1, 1]}),
    (16, 24, 1, (3, 2), {"pads": [2, 0, 1, 1], "strides": [2, 3], "dilations": [2, 1]}),
    (32, 16, 1, (1, 1), {"strides": [2, 2]}),
    (32, 24, 4, (3, 3), {"pads": [1, 1, 1, 1]}),
    (32, 32, 32, (3, 3), {}),
    (3, 16, 1, (3, 3), {"pads": [1, 1, 1, 1], "strides": [2, 2]}),
    (3, 16, 1, (7, 7), {"pads": [3, 3, 3, 3], "strides": [2, 2]}),
    (2, 8, 1, (3, 5), {"pads": [0, 2, 1, 2]}),
    (3, 16, 1, (4, 4), {"strides": [4, 4]}),
]


def layer(inputs, outputs, groups, window, attributes, signed, ending):
    """A graph, and an input. Scales are powers of two, so that float32 is exact too."""
    random, nodes, constants = np.random.default_rng(0), [], []

    def add(operator, *given, **keys):
        for each in given:
            if not isinstance(each, str):
                constants.append(numpy_helper.from_array(np.asarray(each), f"c{len(constants)}"))
            keys.setdefault("inputs", []).append(
                each if isinstance(each, str) else constants[-1].name
            )
        nodes.append(helper.make_node(operator, outputs=[f"n{len(nodes)}"], **keys))
        return nodes[-1].output[0]

    def rounded(name, scale):
        levels = np.float32(scale), np.int8(0)
        return add("DequantizeLinear", add("QuantizeLinear", name, *levels), *levels)

    x = add("Cast", "x", to=1)
    x = rounded(x if signed else add("Relu", x), 1)
    weights = random.choice(np.int8([-128, 127, 127, 90]), (outputs, inputs // groups, *window))
    scales = (2.0 ** random.integers(-3, 0, outputs)).astype(np.float32)
    bias = random.integers(-9999, 9999, outputs).astype(np.float32) * scales
    weight = add("DequantizeLinear", weights, scales, np.zeros(outputs, np.int8), axis=0)
    y = add("Conv", x, weight, bias, group=groups, **attributes)
    y = add("Relu", y) if "relu" in ending else y
    y = rounded(y, 2 ** np.floor(np.log2(8 * weights[0].size))) if "levels" in ending else y
    image = random.choice(np.float16([-300, -50.5, 0.5, 1.5, 127, 300, 300]), (2, inputs, 9, 12))
    ports = [helper.make_tensor_value_info("x", 10, image.shape)]
    graph = helper.make_graph(
        nodes, "g", ports, [helper.make_empty_tensor_value_info(y)], constants
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString(), image


def result(graph, image):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return onnxruntime.InferenceSession(graph, options).run(None, {"x": image})[0]


def test_integer_kernels_give_the_same_bits():
    endings = "float", "levels", "relu levels"
    for shape, signed, ending in itertools.product(LAYERS, (False, True), endings):
        graph, image = layer(*shape, signed, ending)
        rewritten, expected = _native.with_integer_kernels(graph), result(graph, image)
        operators = {node.op_type for node in onnx.load_from_string(rewritten).graph.node}
        if ending != "float" or (shape[0] > 3 and shape[2] == 1):
            assert ("MatMulIntegerToFloat" if ending == "float" else "QLinearConv") in operators
            assert "Conv" not in operators
        assert len(np.unique(expected)) > 30
        np.testing.assert_array_equal(result(rewritten, image), expected, str((shape, ending)))


def test_bytes_that_are_no_int8_graph_stay_as_they_are():
    graph = layer(*LAYERS[0], True, "float")[0]
    for data in (b"", b"\xff" * 20, graph[:-9], graph.replace(b"Dequantize", b"Unquantize")):
        assert _native.with_integer_kernels(data) == data


if __name__ == "__main__":
    test_integer_kernels_give_the_same_bits()
