"""A graph in the form that the DLA needs: float16, no Q/DQ, and the scales apart.

But for float16's rounding, each rewrite into the DLA's layers keeps the function.
"""

import copy
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from fastbev.errors import Error
from fastbev.export.lint import Finding, Report, dla
from fastbev.export.lint.check import quantisation_faults
from fastbev.export.lint.dla import ACTIVATIONS, ELEMENTWISE
from fastbev.export.lint.graph import (
    CONVOLUTIONS,
    FLOATS,
    QDQ,
    OnnxGraph,
    Shape,
    Source,
    attribute,
    label,
    read_model,
)

# What takes a node's place and writes its outputs, or None to keep it.
Nodes = Sequence[NodeProto] | None
_HALF, _SINGLE = TensorProto.FLOAT16, TensorProto.FLOAT

HEADER = "TRT-100300-EntropyCalibration2"  # JetPack 6.2's TensorRT, and trtexec's calibrator
_LEVELS = 127
# Their results lie within their input's range, and clipping may come before them or after.
_KEEP_RANGE = ("Relu", "MaxPool", "Transpose", "Reshape", "Slice")


class ScaledGraph:
    """A graph that is being rewritten, whose INT8 scales follow their tensors.

    Every rewrite also folds the constants, and drops Identity and whatever is not read.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = copy.deepcopy(model)
        self.graph = OnnxGraph.of(self.model)
        if len(list(self.graph.with_inner())) > 1:
            raise Error("the graph has a loop or a branch, which the DLA cannot run: unroll it")
        self.scales: dict[str, float] = {}
        self._names = {*self.graph.types, *self.graph.writer}
        taken: set[str] = set()
        for node in self.graph.live:  # trtexec picks layers by name, in a list with : and ,
            if not node.name or node.name in taken or set(node.name) & set(":,*"):
                node.name = self.fresh(node.op_type)
            taken.add(node.name)
            self._names.add(node.name)

    def fresh(self, stem: str) -> str:
        name, number = stem, 0
        while name in self._names:
            name = f"{stem}_{(number := number + 1)}"
        self._names.add(name)
        return name

    def constant(self, stem: str, value: NDArray[Any]) -> str:
        self.graph.values[name := self.fresh(stem)] = value
        return name

    def node(self, operator: str, inputs: Sequence[str], output: str, **keys: Any) -> NodeProto:
        return helper.make_node(operator, inputs, [output], self.fresh(operator), **keys)

    def give_scale(self, name: str, scale: float) -> None:
        """A cache has one scale for a tensor. The largest clips nothing that another kept."""
        self.scales[name] = max(scale, self.scales.get(name, 0))

    def apply(self, rewrite: Callable[["ScaledGraph", NodeProto], Nodes]) -> None:
        graph = self.graph
        nodes = [new for node in graph.live for new in rewrite(self, node) or [node]]
        needed, kept = set(graph.outputs), []
        for node in reversed(self._without_identities(nodes)):
            if needed.intersection(node.output):
                needed.update(filter(None, node.input))
                kept.append(node)
        constants = sorted(needed.intersection(graph.values))
        proto = helper.make_graph(
            kept[::-1],
            graph.proto.name,
            [each for each in graph.proto.input if each.name in graph.inputs],
            graph.proto.output,
            [numpy_helper.from_array(graph.values[name], name) for name in constants],
        )
        self.model.graph.CopyFrom(proto)
        self.graph = OnnxGraph.of(self.model)
        self.scales = {name: scale for name, scale in self.scales.items() if name in needed}

    def _without_identities(self, nodes: list[NodeProto]) -> list[NodeProto]:
        graph, kept = self.graph, []
        same: dict[str, str] = {}
        public = {*graph.inputs, *graph.outputs}

        def final(name: str) -> str:
            while name in same:
                name = same[name]
            return name

        for node in nodes:
            if node.op_type != "Identity":
                kept.append(node)
            elif node.output[0] not in public:
                same[node.output[0]] = node.input[0]
            elif (source := final(node.input[0])) not in public and source not in graph.values:
                same[source] = node.output[0]
            else:
                kept.append(node)
        for node in kept:
            node.input[:], node.output[:] = [*map(final, node.input)], [*map(final, node.output)]
        for name, scale in list(self.scales.items()):
            self.give_scale(final(name), scale)
        return kept


def changed(node: NodeProto, inputs: Sequence[str], outputs: Sequence[str] = ()) -> NodeProto:
    """A copy that reads, and perhaps writes, other tensors."""
    result = copy.deepcopy(node)
    result.input[:], result.output[:] = inputs, outputs or node.output
    return result


def fit_layers(draft: ScaledGraph) -> None:
    draft.apply(_deconvolution)
    inside = _inside(draft.graph)
    draft.apply(lambda _, node: _product(draft, node) if node.name in inside else None)
    draft.apply(lambda _, node: _broadcast(draft, node) if node.name in inside else None)
    _to_float16(draft, _inside(draft.graph))
    draft.apply(_needless_cast)


def _inside(graph: OnnxGraph) -> set[str]:
    """The names of the body's nodes, and of the sums and activations that finish it."""
    tensors, names = dla.body(graph), set()
    for node in graph.live:
        narrows = node.op_type == "Cast" and attribute(node, "to") == _HALF
        finishes = narrows or node.op_type in (*ACTIVATIONS, *ELEMENTWISE)
        if node.output[0] in tensors or (finishes and tensors.issuperset(graph.variables(node))):
            tensors.update(node.output)
            names.add(node.name)
    return names


def _deconvolution(draft: ScaledGraph, node: NodeProto) -> Nodes:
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
    graph: OnnxGraph, chain: list[NodeProto], given: Shape, factor: int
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
                moved = np.moveaxis(moved.reshape(batch, size, size, -1, rows, columns), 3, 1)
            moved = moved.reshape(batch, -1, size, size, rows, columns).transpose(0, 1, 4, 2, 5, 3)
        elif step.op_type == "Transpose":
            moved = moved.transpose(attribute(step, "perm"))
        moved = moved.reshape(shape)
    channels: NDArray[np.int64] = moved[0, :, :factor, :factor] // math.prod(given[2:])
    if channels.max() >= given[1]:
        return None
    expected = first[:, channels].transpose(0, 1, 4, 2, 5, 3).reshape(moved.shape)
    return channels if np.array_equal(moved, expected) else None


def _product(draft: ScaledGraph, node: NodeProto) -> Nodes:
    """A division by a constant."""
    divisor = draft.graph.values.get(node.input[1]) if node.op_type == "Div" else None
    if divisor is None or divisor.dtype.kind != "f" or not (abs(divisor) > 2**-14).all():
        return None
    factor = draft.constant(node.input[1], np.asarray(1 / divisor, divisor.dtype))
    product = changed(node, [node.input[0], factor])
    product.op_type = "Mul"
    return [product]


def _broadcast(draft: ScaledGraph, node: NodeProto) -> Nodes:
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


def _to_float16(draft: ScaledGraph, inside: set[str]) -> None:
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

    def rewrite(draft: ScaledGraph, node: NodeProto) -> Nodes:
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


def _needless_cast(draft: ScaledGraph, node: NodeProto) -> Nodes:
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


def take_scales(draft: ScaledGraph, node: NodeProto) -> Nodes:
    """A rewrite. The weights' own Q/DQ are constants, which fold into rounded weights."""
    if node.op_type not in QDQ:
        return None
    graph, source = draft.graph, node.input[0]
    scale = float(graph.values[node.input[1]].item())
    if node.op_type == "QuantizeLinear":
        readers = graph.readers[node.output[0]]
        if node.output[0] in graph.outputs or any(each.op_type not in QDQ for each in readers):
            raise Error(f"node {node.name!r} must be read by DequantizeLinear alone")
        draft.give_scale(source, scale)
    else:
        first = graph.written_by(source, "QuantizeLinear")
        if first is None or graph.values[first.input[1]].item() != scale:
            raise Error(f"node {node.name!r} must follow a QuantizeLinear of the same scale")
    return [draft.node("Identity", [source], node.output[0])]


def complete_scales(draft: ScaledGraph) -> None:
    """A layer runs in INT8 only if all its tensors have scales, so those that follow are added."""
    graph, scales = draft.graph, draft.scales
    count = -1
    while count != (count := len(scales)):
        for node in reversed(graph.live):
            missing = [name for name in graph.variables(node) if name not in scales]
            scale = scales.get(node.output[0])
            if scale is None or not all(map(graph.read_once, missing)):
                continue
            if node.op_type in (*_KEEP_RANGE, "Concat"):
                scales |= dict.fromkeys(missing, scale)
            elif node.op_type == "Add" and len(missing) == 1:
                scales[missing[0]] = _term_scale(draft, node, missing[0])
        for node in graph.live:
            if node.op_type in (*_KEEP_RANGE, "Resize") and node.input[0] in scales:
                scales.setdefault(node.output[0], scales[node.input[0]])


def _term_scale(draft: ScaledGraph, add: NodeProto, term: str) -> float:
    """The finest at which a term is clipped only where its sum would be too."""
    graph, total = draft.graph, draft.scales[add.output[0]]
    other = next(name for name in add.input if name != term)
    if other in graph.values:
        return total + float(abs(graph.values[other]).max()) / _LEVELS
    source = other
    while (step := graph.written_by(source, "MaxPool", "Resize", "Slice")) is not None:
        source = step.input[0]
    readers = graph.readers[add.output[0]]
    rectified = graph.read_once(add.output[0]) and readers[0].op_type == "Relu"
    if rectified and graph.written_by(source, "Relu"):
        return max(total, draft.scales[other])
    return total + draft.scales[other]


def cache_text(scales: Mapping[str, float]) -> str:
    """Each scale is a float32's bits in hexadecimal."""
    if bad := [name for name in scales if not name.isprintable()]:
        raise Error(f"the tensor {bad[0]!r} cannot be named in a calibration cache: rename it")
    lines = (f"{name}: {struct.pack('>f', scale).hex()}" for name, scale in scales.items())
    return "\n".join([HEADER, *lines, ""])


def as_cached(model: onnx.ModelProto, cache: str) -> onnx.ModelProto:
    """The graph with every tensor in `cache` rounded to INT8, to stand in for the DLA."""
    pairs = (line.rpartition(": ") for line in cache.splitlines()[1:])
    scales = {name: struct.unpack(">f", bytes.fromhex(bits))[0] for name, _, bits in pairs}
    draft = ScaledGraph(model)

    def rounded(source: str, name: str, result: str) -> list[NodeProto]:
        scale, low, high = (
            draft.constant("level", np.array(value, np.float32))
            for value in (scales[name], -_LEVELS - 1, _LEVELS)
        )
        nodes = [draft.node("Cast", [source], draft.fresh(name), to=TensorProto.FLOAT)]
        for operator, *others in ("Div", scale), ("Round",), ("Clip", low, high), ("Mul", scale):
            nodes.append(draft.node(operator, [*nodes[-1].output, *others], draft.fresh(name)))
        return [*nodes, draft.node("Cast", nodes[-1].output, result, to=draft.graph.kind(name))]

    def rewrite(draft: ScaledGraph, node: NodeProto) -> list[NodeProto]:
        given = {n: draft.fresh(n) for n in node.input if n in scales and n in draft.graph.inputs}
        made = {name: draft.fresh(name) for name in node.output if name in scales}
        inputs = [given.get(name, name) for name in node.input]
        outputs = [made.get(name, name) for name in node.output]
        return [
            *(each for name in given for each in rounded(name, name, given[name])),
            changed(node, inputs, outputs),
            *(each for name in made for each in rounded(made[name], name, name)),
        ]

    draft.apply(rewrite)
    return draft.model


@dataclass(frozen=True)
class DlaForm:
    model: onnx.ModelProto
    scales: dict[str, float]  # by tensor; empty unless the graph had Q/DQ
    int8_layers: tuple[str, ...]
    float16_layers: tuple[str, ...]  # the other convolutions

    @property
    def cache(self) -> str:
        """For trtexec's `--calib`."""
        return cache_text(self.scales)

    @property
    def layer_precisions(self) -> str:
        """For trtexec's `--layerPrecisions`."""
        return ",".join(f"{name}:fp16" for name in self.float16_layers)


def dla_form(graph: Source, *, name: str = "graph") -> DlaForm:
    """Rewrites what can be. `lint(form.model, "dla")` finds what is left.

    Raises Unfit for Q/DQ nodes that a cache cannot express.
    """
    draft = ScaledGraph(read_model(graph))
    findings = (
        Finding(name, label(node), node.op_type, *fault)
        for node in draft.graph.proto.node
        if node.op_type in QDQ
        for fault in quantisation_faults(draft.graph, node, None)
    )
    Report("dla", tuple(findings)).require_ok()
    quantised = {
        node.name
        for node in draft.graph.live
        if node.op_type in CONVOLUTIONS and draft.graph.written_by(node.input[1], *QDQ)
    }
    draft.apply(take_scales)
    fit_layers(draft)
    complete_scales(draft)
    layers = [node for node in draft.graph.live if node.op_type in CONVOLUTIONS]
    scaled = {n.name for n in layers if {n.input[0], n.output[0]} <= draft.scales.keys()}
    int8 = tuple(node.name for node in layers if node.name in quantised & scaled)
    others = tuple(node.name for node in layers if node.name not in int8)
    return DlaForm(draft.model, draft.scales, int8, others)
