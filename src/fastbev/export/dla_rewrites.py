"""Rewrites into the DLA's layers. But for float16's rounding, each keeps the function."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto

from fastbev.export.dla_draft import Draft, changed
from fastbev.export.lint import placement
from fastbev.export.lint.dla import ACTIVATIONS, ELEMENTWISE
from fastbev.export.lint.graph import FLOATS, Graph, Shape, attribute

Nodes = Sequence[NodeProto] | None
_HALF, _SINGLE = TensorProto.FLOAT16, TensorProto.FLOAT


def fit_layers(draft: Draft) -> None:
    draft.apply(_deconvolution)
    inside = _inside(draft.graph)
    draft.apply(lambda _, node: _product(draft, node) if node.name in inside else None)
    draft.apply(lambda _, node: _broadcast(draft, node) if node.name in inside else None)
    _to_float16(draft, _inside(draft.graph))
    draft.apply(_needless_cast)


def _inside(graph: Graph) -> set[str]:
    """The names of the body's nodes, and of the sums and activations that finish it."""
    tensors, names = placement.body(graph), set()
    for node in graph.live:
        narrows = node.op_type == "Cast" and attribute(node, "to") == _HALF
        finishes = narrows or node.op_type in (*ACTIVATIONS, *ELEMENTWISE)
        if node.output[0] in tensors or (finishes and tensors.issuperset(graph.variables(node))):
            tensors.update(node.output)
            names.add(node.name)
    return names


def _deconvolution(draft: Draft, node: NodeProto) -> Nodes:
    """A 1x1 convolution whose channels are then spread over blocks of pixels."""
    graph, chain, source = draft.graph, [], node.output[0]
    moves = "Transpose", "Reshape", "DepthToSpace", "Cast"
    while (step := graph.written_by(source, *moves)) is not None:
        chain.append(step)
        source = step.input[0]
    conv = graph.written_by(source, "Conv")
    given, made = graph.fixed_shape(source), graph.fixed_shape(node.output[0])
    if conv is None or given is None or made is None or not len(given) == len(made) == 4:
        return None
    factor, weight = made[2] // given[2], graph.values.get(conv.input[1])
    if factor < 2 or made != (given[0], given[1] // factor**2, *(s * factor for s in given[2:])):
        return None
    plain = attribute(conv, "group", 1) == 1 and not any(conv.input[2:])
    if weight is None or weight.shape[2:] != (1, 1) or not plain:
        return None
    if (graph.shape(conv.input[0]) or ())[2:] != given[2:] or any(attribute(conv, "pads", ())):
        return None
    if (channels := _spread_channels(graph, chain[::-1], given, factor)) is None:
        return None
    name = draft.constant(conv.input[1], weight[channels, :, 0, 0].transpose(3, 0, 1, 2))
    spread, sides = draft.fresh(source), [factor, factor]
    inputs = [conv.input[0], name]
    merged = draft.node("ConvTranspose", inputs, spread, kernel_shape=sides, strides=sides)
    merged.name = conv.name if graph.read_once(source) else merged.name
    return merged, draft.node("Cast", [spread], node.output[0], to=graph.kind(node.output[0]))


def _spread_channels(
    graph: Graph, chain: list[NodeProto], given: Shape, factor: int
) -> NDArray[np.int64] | None:
    """Which channel each (channel, row, column) of a block comes from, if all blocks agree."""
    first = moved = np.arange(math.prod(given)).reshape(given)
    for step in chain:
        if (shape := graph.fixed_shape(step.output[0])) is None:
            return None
        if step.op_type == "Cast" and attribute(step, "to") not in FLOATS:
            return None
        if step.op_type == "DepthToSpace":
            (batch, _, rows, columns), size = moved.shape, attribute(step, "blocksize")
            if attribute(step, "mode", "DCR") == "DCR":
                moved = moved.reshape(batch, size, size, -1, rows, columns).transpose(
                    0, 3, 1, 2, 4, 5
                )
            moved = moved.reshape(batch, -1, size, size, rows, columns).transpose(0, 1, 4, 2, 5, 3)
        elif step.op_type == "Transpose":
            moved = moved.transpose(attribute(step, "perm"))
        moved = moved.reshape(shape)
    channels: NDArray[np.int64] = moved[0, :, :factor, :factor] // math.prod(given[2:])
    if channels.max() >= given[1]:
        return None
    expected = first[:, channels].transpose(0, 1, 4, 2, 5, 3).reshape(moved.shape)
    return channels if np.array_equal(moved, expected) else None


def _product(draft: Draft, node: NodeProto) -> Nodes:
    """A division by a constant."""
    divisor = draft.graph.values.get(node.input[1]) if node.op_type == "Div" else None
    if divisor is None or divisor.dtype.kind != "f" or not (abs(divisor) > 2**-14).all():
        return None
    factor = draft.constant(node.input[1], np.asarray(1 / divisor, divisor.dtype))
    product = changed(node, [node.input[0], factor])
    product.op_type = "Mul"
    return [product]


def _broadcast(draft: Draft, node: NodeProto) -> Nodes:
    """The DLA cannot share a plane, such as the spatial mask, among the channels."""
    graph = draft.graph
    made = graph.fixed_shape(node.output[0]) if node.op_type in ELEMENTWISE else None
    if made is None or len(made) != 4:
        return None
    before, inputs = [], list(node.input)
    for index, name in enumerate(inputs):
        shape = (1, 1, 1, 1, *(graph.shape(name) or ()))[-4:]
        if shape[1:] == made[1:] or shape[2:] == (1, 1):
            continue
        if name in graph.values:
            value = np.broadcast_to(graph.values[name], (shape[0], *made[1:]))
            inputs[index] = draft.constant(name, value)
        elif graph.shape(name) == (made[0], 1, *made[2:]) and graph.kind(name) in FLOATS:
            dtype = np.float16 if graph.kind(name) == _HALF else np.float32
            ones = draft.constant("ones", np.ones((made[1], 1, 1, 1), dtype))
            inputs[index] = draft.fresh(name)
            before.append(draft.node("Conv", [name, ones], inputs[index], kernel_shape=[1, 1]))
    return [*before, changed(node, inputs)]


def _to_float16(draft: Draft, inside: set[str]) -> None:
    """Each float32 tensor there gets a float16 twin. Casts that nothing reads are then dropped."""
    graph, twins = draft.graph, dict[str, str]()

    def twin(name: str) -> str:
        if graph.kind(name) == _SINGLE and name not in twins:
            if name in graph.values:
                twins[name] = draft.constant(name, graph.values[name].astype(np.float16))
            else:
                twins[name] = draft.fresh(name)
            if name in draft.scales:
                draft.give_scale(twins[name], draft.scales[name])
        return twins.get(name, name)

    def rewrite(draft: Draft, node: NodeProto) -> Nodes:
        if node.name not in inside:
            return None
        count = 1 if node.op_type == "Resize" else len(node.input)  # its factors are float32
        entering = [name for name in dict.fromkeys(graph.variables(node)) if name not in twins]
        inputs = [*map(twin, node.input[:count]), *node.input[count:]]
        new = changed(node, inputs, [*map(twin, node.output)])
        if node.op_type == "Cast" and attribute(node, "to") == _SINGLE:
            new = draft.node("Cast", inputs, new.output[0], to=_HALF)
        return [
            *(draft.node("Cast", [n], twins[n], to=_HALF) for n in entering if n in twins),
            new,
            *(draft.node("Cast", [twins[n]], n, to=_SINGLE) for n in node.output if n in twins),
        ]

    draft.apply(rewrite)


def _needless_cast(draft: Draft, node: NodeProto) -> Nodes:
    """To the type that a tensor has, or had before it was widened."""
    if node.op_type != "Cast":
        return None
    graph, source, wanted = draft.graph, node.input[0], attribute(node, "to")
    while graph.kind(source) != wanted:
        earlier = graph.written_by(source, "Cast")
        if earlier is None or graph.kind(source) != _SINGLE or wanted != _HALF:
            return None
        source = earlier.input[0]
    return [draft.node("Identity", [source], node.output[0])]
