"""For each rule of the lint, graphs that break it at the node `y`, and twins that do not."""

from typing import NamedTuple

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper


def graph(body, inputs="float16[2,4,8,8] x", opset=17, **constants):
    """Its output is whatever `y` turns out to be. `w` is a tuple for float16 ones of that shape."""
    header = f'<ir_version: 8, opset_import: ["": {opset}, "own": 1]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => (float y) {{ {body} }}")
    for name, value in constants.items():
        array = np.ones(value, np.float16) if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    model.graph.output[0].ClearField("type")
    found = onnx.shape_inference.infer_shapes(model).graph
    kind = next((v.type for v in (*found.value_info, *found.output) if v.name == "y"), None)
    if kind is None or not kind.tensor_type.HasField("shape"):
        kind = model.graph.input[0].type
    model.graph.output[0].type.CopyFrom(kind)
    return model


class Case(NamedTuple):
    rule: str
    target: str
    broken: onnx.ModelProto
    twin: onnx.ModelProto
    node: str = "y"
    twin_target: str | None = None


def _filled(rule, target, text, broken, twin, node="y", **keys):
    """The twins differ by what stands for @ in the body and inputs, or by their constants."""

    def made(change):
        if isinstance(change, dict):
            return graph(text, **keys | change)
        filled = {k: v.replace("@", change) if isinstance(v, str) else v for k, v in keys.items()}
        return graph(text.replace("@", change), **filled)

    return Case(rule, target, made(broken), made(twin), node)


def _newer(rule, old, new, model, node="y"):
    return Case(rule, old, model, model, node, new)


F32, I8 = np.float32, np.int8
_SINGLE = "float[2,4,8,8] x"
_QDQ = "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"
_INT8 = {"inputs": _SINGLE, "s": F32(0.5), "z": I8(0)}
_WEIGHT = {
    "inputs": _SINGLE,
    "k": np.ones((4, 4, 1, 1), I8),
    "s": np.ones(4, F32),
    "z": np.zeros(4, I8),
}
_CONV = "w = DequantizeLinear <axis = 0> (k, s, z) y = Conv(x, w)"
_JOINED = """q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)
    r = QuantizeLinear(x, t, z) b = DequantizeLinear(r, t, z) y = """
_SAMPLE = "y = GridSample(x, at)"
_GRIDS = "float[1,2,8,8] x, float[1,3,3,2] at"
_TOP = {"inputs": "float[1,8000] x"}
_TWICE = np.array([1, 1, 2, 2], F32)
_SCATTER = "float[4,4] x, int32[2,1] i, float[2,4] more"
_BRANCH = """y = If <then_branch = a () => (float[4] u) { u = @(x) },
    else_branch = b () => (float[4] v) { v = Relu(x) }> (c)"""

CASES = [
    _filled("opset", "7.2", "y = Relu(x)", {"opset": 18}, {}, node=""),
    _newer("operator", "5.1", "6.0", graph("y = LayerNormalization(x, w)", w=(8,))),
    _newer("operator", "6.0", "6.2", graph("y = Hardmax(x)")),
    _filled("operator", "7.2", "y = @Relu(x)", "own.", ""),
    _filled("operator", "7.2", _BRANCH, "Unique", "Abs", "u", inputs="float[4] x, bool c"),
    Case(
        "operator",
        "7.2",
        graph("y = AffineGrid(x, s)", "float[1,2,3] x", 20, s=[1, 1, 4, 4]),
        graph("y = Add(x, x)"),
    ),
    _newer("type", "6.0", "6.2", graph("y = Abs(x)", "int64[4] x"), "x"),
    _newer("type", "6.0", "6.2", graph("y = Abs(x)", "bfloat16[4] x"), "x"),
    _newer("type", "5.1", "6.0", graph("a = ArgMax(x) y = Cast <to = 6> (a)", "int32[4] x"), "a"),
    _filled("type", "7.2", "y = Abs(x)", "double", "float", "x", inputs="@[4] x"),
    _filled("type", "7.2", "a = Cast <to = @> (x) y = Cast <to = 1> (a)", "5", "6", "a"),
    _filled("type", "7.2", "y = @", "Add(x, x)", "Cast <to = 1> (x)", inputs="uint8[4] x"),
    Case("gelu", "7.2", graph("y = Gelu(x)", opset=20), graph("y = Erf(x)")),
    _filled("grid-sample", "6.2", _SAMPLE, {"opset": 20}, {}, inputs=_GRIDS),
    _filled(
        "grid-sample",
        "6.2",
        _SAMPLE,
        {"inputs": "float[1,2,8,8,8] x, float[1,3,3,3,3] at"},
        {"inputs": _GRIDS},
    ),
    _filled(
        "grid-sample", "6.2", _SAMPLE, "int32", "float", inputs="@[1,2,8,8] x, float[1,3,3,2] at"
    ),
    _filled("top-k", "6.2", "y, i = TopK(x, k)", {"k": [3840]}, {"k": [3839]}, **_TOP),
    _filled(
        "top-k",
        "6.2",
        "y, i = TopK(x, k)",
        {"inputs": "float[1,9] x, int64[1] k"},
        {"k": [3]},
        **_TOP,
    ),
    _filled(
        "scatter",
        "7.2",
        'at = Cast <to = 7> (i) y = ScatterND <reduction = "@"> (x, at, more)',
        "add",
        "none",
        inputs=_SCATTER,
    ),
    _newer(
        "scatter",
        "6.0",
        "6.2",
        graph('y = ScatterElements <reduction = "add"> (x, i, x)', "float[4] x, int32[4] i"),
    ),
    Case(
        "resize",
        "7.2",
        graph("y = Resize <antialias = 1> (x, , s)", opset=18, s=_TWICE),
        graph("y = Resize(x, , s)", s=_TWICE),
    ),
    _filled("resize", "7.2", 'y = Resize <mode = "@"> (x, , s)', "cubic", "linear", s=_TWICE),
    _filled("pad", "6.0", 'y = Pad <mode = "@"> (x, p)', "wrap", "edge", p=[0, 0, 1, 1] * 2),
    _filled(
        "pooling", "7.2", "y = MaxPool <kernel_shape = [2, 2], dilations = [1, @]> (x)", "2", "1"
    ),
    _filled("pooling", "7.2", "y@ = MaxPool <kernel_shape = [2, 2]> (x)", ", i", ""),
    _filled(
        "geometry", "6.2", "y = MatMul(x, m)", "4", "16", inputs="float[900,@] x, float[@,@] m"
    ),
    _filled(
        "precision",
        "7.2",
        "y = Conv(x, w)",
        {"inputs": _SINGLE, "w": np.ones((4, 4, 1, 1), F32)},
        {"w": (4, 4, 1, 1)},
    ),
    Case(
        "integer-operator",
        "7.2",
        graph("y = ConvInteger(x, k)", "int8[1,4,8,8] x", k=_WEIGHT["k"]),
        graph(_CONV, **_WEIGHT),
    ),
    _newer("int8-weights", "6.0", "6.2", graph(_CONV, **_WEIGHT), "w"),
    _filled("signed", "6.2", _QDQ, {"z": np.uint8(0)}, {}, **_INT8),
    _filled("zero-point", "6.2", _QDQ, {"z": I8(3)}, {}, **_INT8),
    _filled("zero-point", "6.2", _QDQ.replace(", z", "@"), "", ", z", **_INT8),
    _filled("scale", "6.2", _CONV, {"s": np.array([1, 0, 1, 1], F32)}, {}, "w", **_WEIGHT),
    _filled("scale", "6.2", _QDQ, {"s": F32("nan")}, {}, **_INT8),
    _filled(
        "scale",
        "6.2",
        "t = ReduceMax <keepdims = 0> (@) " + _QDQ.replace("s,", "t,"),
        "x",
        "s",
        **_INT8,
    ),
    _filled("activation-scale", "6.2", _QDQ, {"s": _WEIGHT["s"], "z": _WEIGHT["z"]}, {}, **_INT8),
    _filled(
        "weight-scale", "6.2", _CONV.replace("<axis = 0>", "@"), "", "<axis = 0>", "w", **_WEIGHT
    ),
    _filled("weight-scale", "6.2", _CONV.replace("0", "@"), "1", "0", **_WEIGHT),
    _filled("weight-scale", "6.2", _CONV, _INT8, {}, **_WEIGHT),
    _filled(
        "bias",
        "6.2",
        "b = DequantizeLinear <axis = 0> (z, s, z) " + _CONV.replace("w)", "w, @)"),
        "b",
        "s",
        **_WEIGHT,
    ),
    _filled(
        "shared-scale", "6.2", _JOINED + "Add(a, b)", {"t": F32(0.25)}, {"t": F32(0.5)}, **_INT8
    ),
    _filled(
        "shared-scale",
        "6.2",
        _JOINED + "Concat <axis = 1> (a, b)",
        {"t": F32(1)},
        {"t": F32(0.5)},
        **_INT8,
    ),
    _filled(
        "rounding",
        "6.2",
        "a = Floor(x) q = @ y = DequantizeLinear(q, s, z)",
        "Cast <to = 3> (a)",
        "QuantizeLinear(a, s, z)",
        **_INT8,
    ),
    _filled("dla-static", "dla", "y = Relu(x)", "n", "2", "x", inputs="float16[@,4,8,8] x"),
    _filled("dla-static", "dla", "y = Conv(x, @)", "x", "w", w=(2, 4, 8, 8)),
    _newer("dla-qdq", "dla", "5.1", graph(_QDQ, **_INT8)),
    _filled("dla-operator", "dla", "y = @(x)", "Erf", "Tanh"),
    _newer("dla-operator", "dla", "5.1", graph("y = Gather <axis = 1> (x, i)", i=[1, 0])),
    _newer("dla-operator", "dla", "5.1", graph(_SAMPLE, _GRIDS)),
    _newer("dla-operator", "dla", "5.1", graph("y, i = TopK(x, k)", k=[2])),
    _newer("dla-operator", "dla", "6.0", graph("y = LayerNormalization(x, w)", w=(8,))),
    _filled("dla-type", "dla", "y = Relu(x)", {"inputs": _SINGLE}, {}),
    _filled("dla-rank", "dla", "y = Reshape(x, s)", {"s": [2, 4, 8, 2, 4]}, {"s": [2, 4, 16, 4]}),
    _filled("dla-size", "dla", "y = Relu(x)", "8193", "8192", inputs="float16[1,@,1,1] x"),
    _filled("dla-size", "dla", "y = Relu(x)", "4097", "4096", inputs="float16[@,1,1,1] x"),
    _filled(
        "dla-kernel",
        "dla",
        "y = Conv(x, w)",
        {"w": (1, 1, 1, 33)},
        {"w": (1, 1, 1, 32)},
        inputs="float16[1,1,4,40] x",
    ),
    _filled(
        "dla-kernel", "dla", "y = Conv <dilations = [1, @]> (x, w)", "33", "32", w=(4, 4, 1, 1)
    ),
    _filled("dla-stride", "dla", "y = Conv <strides = [1, @]> (x, w)", "9", "8", w=(4, 4, 1, 1)),
    _filled(
        "dla-padding", "dla", "y = Conv <pads = [0, 0, 0, @]> (x, w)", "3", "2", w=(4, 4, 5, 3)
    ),
    _filled(
        "dla-deconvolution",
        "dla",
        "y = ConvTranspose <pads = [@, 0, 0, 0]> (x, w)",
        "1",
        "0",
        w=(4, 4, 2, 2),
    ),
    _filled(
        "dla-deconvolution", "dla", "y = ConvTranspose <group = @> (x, w)", "2", "1", w=(4, 4, 2, 2)
    ),
    _filled(
        "dla-pooling",
        "dla",
        "y = MaxPool <kernel_shape = [@, 2]> (x)",
        "9",
        "8",
        inputs="float16[1,1,20,20] x",
    ),
    _filled(
        "dla-resize",
        "dla",
        'y = Resize <mode = "linear"> (x, , s)',
        {"s": F32([1, 1, 5, 4])},
        {"s": F32([1, 1, 4, 4])},
    ),
    _filled(
        "dla-resize",
        "dla",
        "y = Resize(x, , s)",
        {"s": F32([1, 1, 2, 1.5])},
        {"s": F32([1, 1, 2, 32])},
    ),
    _filled(
        "dla-resize",
        "dla",
        'y = Resize <mode = "linear", coordinate_transformation_mode = "@"> (x, , s)',
        "align_corners",
        "half_pixel",
        s=_TWICE,
    ),
    _filled("dla-concat", "dla", "y = Concat <axis = @> (x, x)", "2", "-3"),
    _filled("dla-batch", "dla", "y = Slice(x, a, b, c)", {"c": [0]}, {"c": [2]}, a=[0], b=[1]),
    _filled(
        "dla-batch",
        "dla",
        "a = Relu(x) t = Transpose <perm = [@, 3]> (a) y = Relu(t)",
        "1, 0, 2",
        "0, 2, 1",
        "t",
    ),
    _filled("dla-broadcast", "dla", "y = Mul(x, w)", {"w": (8, 8)}, {"w": (4, 1, 1)}),
    _filled(
        "dla-clip",
        "dla",
        "y = Clip(x, a, b)",
        {"a": np.float16(-1)},
        {"a": np.float16(0)},
        b=np.float16(6),
    ),
]
