"""A target's rules, on every node: what each TensorRT parses, and its form of Q/DQ."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from onnx import NodeProto, TensorProto

from fastbev.compiler.write_onnx import OPSET
from fastbev.errors import Error
from fastbev.export.lint import dla
from fastbev.export.lint.graph import (
    CONVOLUTIONS,
    FLOATS,
    QDQ,
    STANDARD,
    Fallback,
    Fault,
    Finding,
    OnnxGraph,
    Report,
    Source,
    Target,
    attribute,
    label,
    operand,
    read_model,
    type_name,
)
from fastbev.geometry import checks

_INTEGER = ("ConvInteger", "MatMulInteger", "DynamicQuantizeLinear")
_DEQUANTISE = "DequantizeLinear"

_NEVER = (99, 0)
_OPERATORS_FROM = {
    name: version
    for version, names in {
        (8, 6): "GroupNormalization IsInf LayerNormalization",
        (10, 3): "CastLike Hardmax Mish",
        (10, 16): """Attention BlackmanWindow DeformConv HammingWindow HannWindow RMSNormalization
            RotaryEmbedding STFT""",
        _NEVER: """AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
            CenterCropPad Col2Im Compress ConcatFromSequence DFT Det ImageDecoder MaxRoiPool
            MaxUnpool MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional
            OptionalGetElement OptionalHasElement RegexFullMatch SequenceAt SequenceConstruct
            SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap
            SoftmaxCrossEntropyLoss SplitToSequence StringConcat StringNormalizer StringSplit
            TfIdfVectorizer Unique""",
    }.items()
    for name in names.split()
}
_INSTEAD = {
    "LayerNormalization": "write it with ReduceMean, Sub, Sqrt and Div, in float32",
    "AffineGrid": "store the grid's points, and move them with Mul and Add",
    "DeformConv": "sample with GridSample, then convolve",
}
_TYPES_FROM = {
    **dict.fromkeys(
        ["float32", "float16", "double", "int8", "uint8", "int32", "int64", "bool"], (8, 5)
    ),
    **dict.fromkeys(["bfloat16", "float8e4m3fn", "int4"], (10, 3)),
    "float4e2m1": (10, 16),
}
_CENTRES = [
    "half_pixel",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "asymmetric",
    "align_corners",
]
_MOST_K = 3839
_WIDEST_POSE = 4

RULES = (
    "opset", "operator", "type", "gelu", "grid-sample", "top-k", "scatter", "resize", "pad",
    "pooling", "geometry", "precision", "integer-operator", "signed", "zero-point", "scale",
    "activation-scale", "weight-scale", "int8-weights", "bias", "shared-scale", "rounding",
    "dla-static", "dla-qdq", "dla-operator", "dla-type", "dla-rank", "dla-size", "dla-kernel",
    "dla-stride", "dla-padding", "dla-deconvolution", "dla-pooling", "dla-resize", "dla-concat",
    "dla-batch", "dla-broadcast", "dla-clip",
)  # fmt: skip


def quantisation_faults(
    graph: OnnxGraph, node: NodeProto, precision: str | None
) -> Iterator[Fault]:
    """Against the one form of Q/DQ that every TensorRT runs in INT8."""
    operator = node.op_type
    if operator in _INTEGER or operator.startswith("QLinear"):
        remedy = "put QuantizeLinear and DequantizeLinear round a float operator"
        yield Fault("integer-operator", f"TensorRT has no {operator}", remedy)
    elif operator in QDQ:
        yield from _number_faults(graph, node)
    elif operator in ("Add", "Sum", "Concat"):
        sources = (graph.written_by(name, _DEQUANTISE) for name in graph.variables(node))
        scales = (graph.values.get(each.input[1]) for each in sources if each is not None)
        found = sorted({float(s.item()) for s in scales if s is not None and s.size == 1})
        if len(found) > 1:
            problem = f"its inputs have the scales {', '.join(f'{each:.6g}' for each in found)}"
            yield Fault("shared-scale", problem, "give them one quantiser")
    elif operator in (*CONVOLUTIONS, "Gemm", "MatMul"):
        yield from _layer_faults(graph, node, precision)


def _number_faults(graph: OnnxGraph, node: NodeProto) -> Iterator[Fault]:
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


def _layer_faults(graph: OnnxGraph, node: NodeProto, precision: str | None) -> Iterator[Fault]:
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


def _boundary_faults(graph: OnnxGraph, name: str, role: str, target: Target) -> Iterator[Fault]:
    """Of an input or output."""
    kind = graph.kind(name)
    if kind == TensorProto.DOUBLE or (kind == TensorProto.INT64 and target.tensorrt < (10, 0)):
        problem = f"{target.version} would bind {type_name(kind)} as a narrower type"
        yield Fault("type", problem, "use float32 or int32")
    else:
        yield from _type_faults(kind, target)
    if target.dla and role == "input" and graph.fixed_shape(name) is None:
        yield Fault("dla-static", "its shape is open", "export with fixed shapes")


def tensorrt_faults(graph: OnnxGraph, node: NodeProto, target: Target) -> Iterator[Fault]:
    operator = node.op_type
    if node.domain not in STANDARD:
        problem = f"its domain {node.domain!r} needs a plugin"
        yield Fault("operator", problem, "write it in standard operators")
        return
    if target.tensorrt < _OPERATORS_FROM.get(operator, (0, 0)):
        remedy = _INSTEAD.get(operator, "write it in other operators")
        yield Fault("operator", f"{target.version} has no {operator}", remedy)
    for name in node.output:
        if name not in graph.outputs:
            yield from _type_faults(graph.kind(name), target)
    reads_bytes = any(graph.kind(name) == TensorProto.UINT8 for name in graph.variables(node))
    if reads_bytes and operator not in ("Cast", "Identity", *QDQ):
        yield Fault("type", "TensorRT does no work in uint8", "cast it to a float first")
    whole = graph.kind(operand(node, 0)) in (TensorProto.INT32, TensorProto.INT64)
    if whole and operator in ("ArgMax", "ArgMin", "TopK") and target.tensorrt < (8, 6):
        yield Fault("type", f"{target.version} ranks only floats", "cast it to a float first")
    yield from _attribute_faults(graph, node, target)


def _type_faults(kind: int, target: Target) -> Iterator[Fault]:
    if kind and target.tensorrt < _TYPES_FROM.get(type_name(kind), _NEVER):
        problem = f"{target.version} has no {type_name(kind)}"
        yield Fault("type", problem, "use float16, float32 or int32")


def _attribute_faults(graph: OnnxGraph, node: NodeProto, target: Target) -> Iterator[Fault]:
    old = target.tensorrt < (10, 0)
    match node.op_type:
        case "Gelu":
            yield Fault("gelu", "opset 17 has no Gelu", "write it with Erf")
        case "DequantizeLinear" if old and node.input[0] in graph.values:
            if not graph.written_by(node.input[0], *QDQ):
                remedy = "store float weights, and put QuantizeLinear before DequantizeLinear"
                yield Fault("int8-weights", f"{target.version} may refuse stored INT8", remedy)
        case "GridSample":
            yield from _grid_sample_faults(graph, node)
        case "TopK" if len(node.input) > 1:
            if (k := graph.values.get(node.input[1])) is None:
                yield Fault("top-k", "K is not a constant", "fix K, and mask the spare results")
            elif k.max(initial=0) > _MOST_K:
                yield Fault("top-k", f"K is {k.max()}", f"keep at most {_MOST_K}")
        case "ScatterND" | "ScatterElements":
            reduction = attribute(node, "reduction", "none")
            if reduction != "none" and (old or node.op_type == "ScatterND"):
                problem = f"{target.version} cannot scatter with the reduction {reduction!r}"
                yield Fault("scatter", problem, "let each result Gather its terms, and sum them")
        case "Resize":
            yield from _resize_faults(node)
        case "Pad" if old and attribute(node, "mode") == "wrap":
            yield Fault("pad", f"{target.version} cannot wrap", "Slice the edges and Concat them")
        case "MaxPool" | "AveragePool" | "LpPool":
            if max(attribute(node, "dilations", ()), default=1) > 1:
                yield Fault("pooling", "the window is dilated", "pool strided slices instead")
            if any(node.output[1:]):
                yield Fault("pooling", "TensorRT gives no indices", "leave that output out")
        case "MatMul" | "Gemm" | "Einsum" if _moves_points(graph, node):
            problem = "a float32 product with a matrix of a pose's size is rounded by TF32"
            yield Fault("geometry", problem, "write it with Mul and Add")


def _grid_sample_faults(graph: OnnxGraph, node: NodeProto) -> Iterator[Fault]:
    if graph.opset >= 20 and (mode := attribute(node, "mode", "linear")) != "nearest":
        problem = f"the mode {mode!r} of opset {graph.opset} may silently run as nearest"
        yield Fault("grid-sample", problem, "export in opset 17")
    if (shape := graph.shape(node.input[0])) is not None and len(shape) != 4:
        problem = f"the input has rank {len(shape)}, expected 4"
        yield Fault("grid-sample", problem, "fold the depth into the batch or the channels")
    for kind in map(graph.kind, node.input):
        if kind and kind not in FLOATS:
            yield Fault("grid-sample", f"it reads {type_name(kind)}", "cast to float16 or float32")


def _resize_faults(node: NodeProto) -> Iterator[Fault]:
    if attribute(node, "antialias"):
        yield Fault("resize", "TensorRT has no antialias", "blur with a Conv or AveragePool first")
    if (mode := attribute(node, "mode", "nearest")) not in ("nearest", "linear"):
        yield Fault("resize", f"the mode is {mode!r}", "use nearest or linear")
    if (centres := attribute(node, "coordinate_transformation_mode", _CENTRES[0])) not in _CENTRES:
        yield Fault("resize", f"the coordinates are {centres!r}", "use half_pixel")


def _moves_points(graph: OnnxGraph, node: NodeProto) -> bool:
    """Nothing marks geometry, so it is told by a factor of 2x2 to 4x4."""
    if graph.kind(node.input[0]) != TensorProto.FLOAT or not graph.variables(node):
        return False
    sides = [(graph.shape(name) or ())[-2:] for name in node.input[:2]]
    return any(len(each) == 2 and min(each) >= 2 and max(each) <= _WIDEST_POSE for each in sides)


def lint(
    graph: Source,
    target: str,
    *,
    name: str = "graph",
    precision: str | None = None,
    gpu_fallback: bool = False,
) -> Report:
    """Every finding in a graph: a path, its bytes or a ModelProto. `name` is what they call it.

    `precision` is the one that it is meant to run in. With `gpu_fallback`, what the DLA cannot
    run is a finding only at or between convolutions. Elsewhere it is listed in `on_gpu`.
    """
    wanted = Target.named(target)
    if precision not in (None, "float32", "float16", "int8"):
        raise Error(f"precision is {checks.shown(precision)}, expected float32, float16 or int8")
    whole = OnnxGraph.of(read_model(graph))
    findings = []
    if whole.opset != OPSET:
        problem, remedy = f"the opset is {whole.opset}", f"export in opset {OPSET}"
        findings.append(Finding(name, "", "", "opset", problem, remedy))
    for role, tensors in ("input", whole.inputs), ("output", whole.outputs):
        for tensor in tensors:
            found = _boundary_faults(whole, tensor, role, wanted)
            findings += (Finding(name, tensor, role, *fault) for fault in found)
    faults: list[tuple[NodeProto, Fault]] = []
    for part in whole.with_inner():
        for node in part.proto.node:
            faults += ((node, fault) for fault in _node_faults(part, node, wanted, precision))
    on_gpu: dict[str, dict[str, str]] = defaultdict(dict)
    if wanted.dla:
        faults += _placed(whole, gpu_fallback, on_gpu)
    findings += (Finding(name, label(node), node.op_type, *fault) for node, fault in faults)
    fallbacks = tuple(Fallback(name, reason, nodes) for reason, nodes in on_gpu.items())
    return Report(wanted.name, tuple(dict.fromkeys(findings)), fallbacks)


def _node_faults(
    graph: OnnxGraph, node: NodeProto, target: Target, precision: str | None
) -> Iterator[Fault]:
    yield from tensorrt_faults(graph, node, target)
    if target.dla and node.op_type in QDQ:
        remedy = "move the scales into a calibration cache, as dla_form does"
        yield Fault("dla-qdq", "the DLA takes no Q/DQ nodes", remedy)
    else:
        yield from quantisation_faults(graph, node, precision)


def _placed(
    graph: OnnxGraph, gpu_fallback: bool, on_gpu: dict[str, dict[str, str]]
) -> Iterator[tuple[NodeProto, Fault]]:
    """Gives the faults of nodes that must be on the DLA, and adds the others to `on_gpu`."""
    body, boundary = dla.body(graph), dla.boundary(graph)
    for node in graph.live:
        if node.op_type in QDQ:
            continue
        faults = list(dla.dla_faults(graph, node))
        if gpu_fallback and not body:
            reason = "the whole graph, which has no convolution"
        elif boundary.intersection(node.output):
            reason = "the layout and type of inputs and outputs"
        elif faults and gpu_fallback and not body.intersection(node.output):
            reason = "what is not between two convolutions"
        else:
            yield from ((node, fault) for fault in faults)
            continue
        on_gpu[reason][label(node)] = node.op_type
