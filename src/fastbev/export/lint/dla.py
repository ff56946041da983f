"""The layers that an Orin's DLA runs through TensorRT, their limits, and which belong on it."""

from collections.abc import Iterator

from onnx import NodeProto, TensorProto

from fastbev.export.lint.graph import (
    CONVOLUTIONS,
    Fault,
    OnnxGraph,
    Shape,
    attribute,
    operand,
    type_name,
)

ELEMENTWISE = ("Add", "Sub", "Mul", "Max", "Min", "Sum")
ACTIVATIONS = ("Relu", "LeakyRelu", "PRelu", "Sigmoid", "Tanh", "Clip")

_OTHERS = (
    "Abs", "AveragePool", "BatchNormalization", "Concat", "Identity", "LRN", "MaxPool", "Reshape",
    "Resize", "Slice", "Softmax", "Split", "Transpose",
)  # fmt: skip
_RELU = "use ReLU: in a fastbev model, set `decoder.activation: relu`, then train or slim again"
_INSTEAD = {
    "Erf": _RELU,
    "Gelu": _RELU,
    "Div": "multiply by the reciprocal of a constant, as dla_form does",
    "Cast": "keep one type between convolutions, as dla_form does",
    "LayerNormalization": "use BatchNorm, which folds into a convolution",
    "GridSample": "sample between graphs, in a bundle, and use no deformable convolutions",
    "Gather": "gather between graphs, as a bundle does, or use Slice",
    "TopK": "decode after the graph, as a bundle does",
}
_MOST_BATCH, _MOST_SIDE = 4096, 8192
_MOST_FACTOR = {"nearest": 32, "linear": 4}
_NEAREST = {
    ("asymmetric", "floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
}


def body(graph: OnnxGraph) -> set[str]:
    """The first outputs of the convolutions, and of the nodes on a path from one to another."""
    after: set[str] = set()
    for node in graph.live:
        if node.op_type in CONVOLUTIONS or after.intersection(node.input):
            after.update(filter(None, node.output))
    before: set[str] = set()
    found = set()
    for node in reversed(graph.live):
        if node.op_type in CONVOLUTIONS or before.intersection(node.output):
            before.update(graph.variables(node))
            found |= after.intersection(node.output[:1])
    return found


def boundary(graph: OnnxGraph) -> set[str]:
    """The outputs of the transposes and casts that follow an input, or lead only to an output."""
    layout = [node for node in graph.live if node.op_type in ("Transpose", "Cast")]
    entering, leaving = set(graph.inputs), set[str]()
    for node in layout:
        if node.input[0] in entering:
            entering.add(node.output[0])
    for node in reversed(layout):
        if all(reader.output[0] in leaving for reader in graph.readers[node.output[0]]):
            leaving.add(node.output[0])
    return entering - set(graph.inputs) | leaving


def dla_faults(graph: OnnxGraph, node: NodeProto) -> Iterator[Fault]:
    """Why the DLA cannot run a live node."""
    operator = node.op_type
    if operator not in (*CONVOLUTIONS, *ELEMENTWISE, *ACTIVATIONS, *_OTHERS):
        remedy = _INSTEAD.get(operator, "write it with convolutions, or move it out of the graph")
        yield Fault("dla-operator", f"the DLA has no {operator}", remedy)
        return
    if faults := list(_tensor_faults(graph, node)):
        yield faults[0]
        if any(fault.rule in ("dla-static", "dla-rank") for fault in faults):
            return
    given, made = graph.shape(node.input[0]) or (), graph.shape(node.output[0]) or ()
    if operator in ELEMENTWISE:
        yield from _broadcast_faults(graph, node, made)
    elif operator != "Concat" and graph.variables(node) != [node.input[0]]:
        problem = "its weights or settings are not constant"
        yield Fault("dla-static", problem, "store them in the graph")
    elif operator in CONVOLUTIONS:
        yield from _convolution_faults(graph, node)
    elif operator in ("MaxPool", "AveragePool"):
        limits = {"kernel_shape": 8, "strides": 16, "pads": 7}
        yield from _past(node, "dla-pooling", limits, "pool in several smaller steps")
    elif operator == "Resize":
        yield from _resize_faults(node, given, made)
    elif operator == "Concat" and attribute(node, "axis") % 4 != 1:
        problem = f"it joins along axis {attribute(node, 'axis')}"
        yield Fault("dla-concat", problem, "join along the channels, axis 1")
    elif operator in ("Slice", "Split", "Reshape", "Transpose"):
        if given[0] != made[0] or (operator == "Transpose" and attribute(node, "perm", [3])[0]):
            yield Fault("dla-batch", "it cuts or moves the batch", "leave axis 0 as it is")
    elif operator == "Clip":
        low, high = (graph.values.get(operand(node, index)) for index in (1, 2))
        if low is None or high is None or low != 0 or not 1 <= high <= 127:
            problem = "the DLA clips only from 0 to a limit between 1 and 127"
            yield Fault("dla-clip", problem, "use Max and Min")


def _tensor_faults(graph: OnnxGraph, node: NodeProto) -> Iterator[Fault]:
    for name in filter(None, (*graph.variables(node), *node.output)):
        shape, kind = graph.fixed_shape(name), graph.kind(name)
        if shape is None:
            yield Fault("dla-static", f"{name!r} has no fixed shape", "export with fixed shapes")
        elif len(shape) != 4:
            problem = f"{name!r} has rank {len(shape)}"
            yield Fault("dla-rank", problem, "keep maps as (N, C, H, W)")
        elif shape[0] > _MOST_BATCH or max(shape[1:]) > _MOST_SIDE:
            remedy = f"keep the batch to {_MOST_BATCH}, and other sizes to {_MOST_SIDE}"
            yield Fault("dla-size", f"{name!r} has the shape {shape}", remedy)
        elif kind != TensorProto.FLOAT16:
            remedy = "export in float16, or in int8 with a calibration cache"
            yield Fault("dla-type", f"{name!r} is {type_name(kind)}", remedy)


def _broadcast_faults(graph: OnnxGraph, node: NodeProto, made: Shape) -> Iterator[Fault]:
    for name in node.input:
        shape = (1, 1, 1, 1, *(graph.shape(name) or ()))[-4:]
        shared = shape[0] != made[0] and name not in graph.values
        if shared or shape[1:] not in (made[1:], (made[1], 1, 1), (1, 1, 1)):
            problem = f"it broadcasts {shape} to {made}"
            remedy = "give it a value for each element, each channel or each sample"
            yield Fault("dla-broadcast", problem, remedy)


def _convolution_faults(graph: OnnxGraph, node: NodeProto) -> Iterator[Fault]:
    kernel, pads = graph.values[node.input[1]].shape[2:], attribute(node, "pads", [0] * 4)
    if max(kernel) > 32:
        yield Fault("dla-kernel", f"the kernel is {kernel}, past 32", "stack smaller kernels")
    if node.op_type == "ConvTranspose":
        limits = {"strides": 32, "dilations": 1, "group": 1, "pads": 0, "output_padding": 0}
        yield from _past(node, "dla-deconvolution", limits, "Resize, then convolve")
        return
    yield from _past(node, "dla-stride", {"strides": 8}, "stride in several steps")
    yield from _past(node, "dla-kernel", {"dilations": 32}, "stack smaller dilations")
    dilations = attribute(node, "dilations", (1, 1))
    reaches = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    if any(pad >= min(reach, 32) for pad, reach in zip(pads, reaches * 2, strict=True)):
        remedy = "pad by less than the kernel's reach, and by at most 31"
        yield Fault("dla-padding", f"the padding is {pads}", remedy)


def _past(node: NodeProto, rule: str, limits: dict[str, int], remedy: str) -> Iterator[Fault]:
    for name, limit in limits.items():
        value = attribute(node, name, 0)
        if (max(value) if isinstance(value, list) else value) > limit:
            yield Fault(rule, f"`{name}` is {value}, past {limit}", remedy)


def _resize_faults(node: NodeProto, given: Shape, made: Shape) -> Iterator[Fault]:
    mode = attribute(node, "mode", "nearest")
    most = _MOST_FACTOR.get(mode, 1)
    sides = zip(given[2:], made[2:], strict=True)
    if given[:2] != made[:2] or not all(b in range(a, a * most + 1, a or 1) for a, b in sides):
        remedy = f"enlarge the rows and columns by a whole factor of 1 to {most}, then Slice"
        yield Fault("dla-resize", f"it resizes {given} to {made}", remedy)
    centres = attribute(node, "coordinate_transformation_mode", "half_pixel")
    centres = centres.removeprefix("pytorch_")
    rounding = attribute(node, "nearest_mode", "round_prefer_floor")
    if (centres, rounding) not in _NEAREST if mode == "nearest" else centres != "half_pixel":
        remedy = "use half_pixel (align_corners=False), or for nearest, asymmetric with floor"
        yield Fault("dla-resize", f"{mode} has {centres!r} coordinates", remedy)
