"""The operators, attributes and types that each version of TensorRT's ONNX parser takes."""

from collections.abc import Iterator

from onnx import NodeProto, TensorProto

from fastbev.export.lint.findings import Fault
from fastbev.export.lint.graph import FLOATS, QDQ, STANDARD, Graph, attribute, operand, type_name
from fastbev.export.lint.targets import Target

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


def boundary_faults(graph: Graph, name: str, target: Target) -> Iterator[Fault]:
    """Of an input or output."""
    kind = graph.kind(name)
    if kind == TensorProto.DOUBLE or (kind == TensorProto.INT64 and target.tensorrt < (10, 0)):
        problem = f"{target.version} would bind {type_name(kind)} as a narrower type"
        yield Fault("type", problem, "use float32 or int32")
    else:
        yield from _type_faults(kind, target)


def tensorrt_faults(graph: Graph, node: NodeProto, target: Target) -> Iterator[Fault]:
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


def _attribute_faults(graph: Graph, node: NodeProto, target: Target) -> Iterator[Fault]:
    old = target.tensorrt < (10, 0)
    match node.op_type:
        case "Gelu":
            yield Fault("gelu", "opset 17 has no Gelu", "write it with Erf")
        case "DequantizeLinear" if old and _stores_int8(graph, node):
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


def _stores_int8(graph: Graph, node: NodeProto) -> bool:
    return node.input[0] in graph.values and not graph.written_by(node.input[0], *QDQ)


def _grid_sample_faults(graph: Graph, node: NodeProto) -> Iterator[Fault]:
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


def _moves_points(graph: Graph, node: NodeProto) -> bool:
    """Nothing marks geometry, so it is told by a factor of 2x2 to 4x4."""
    if graph.kind(node.input[0]) != TensorProto.FLOAT or not graph.variables(node):
        return False
    sides = [(graph.shape(name) or ())[-2:] for name in node.input[:2]]
    return any(len(each) == 2 and min(each) >= 2 and max(each) <= _WIDEST_POSE for each in sides)
