"""A graph as ONNX, in opset 17 and with fixed shapes. The same graph gives the same bytes."""

import hashlib
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from fastbev.compiler.program import Node, Quantiser, Subgraph, gives_levels, readers
from fastbev.compiler.tile import zeroes_off_grid
from fastbev.compiler.values import refusal

OPSET = 17
_IR_VERSION = 8  # the one that came with the opset
# Operators whose arguments are all tensors, by ATen's name.
_SAME = (
    "Abs Neg Exp Log Sqrt Sin Cos Atan Tanh Sigmoid Relu Erf Floor Ceil Round Reciprocal Sign "
    "IsNaN Add Sub Mul Div Pow Where MatMul"
)
_PLAIN = {name.lower(): name for name in _SAME.split()} | {
    "maximum": "Max", "minimum": "Min", "remainder": "Mod", "floor_divide": "Div", "eq": "Equal",
    "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual",
    "logical_and": "And", "logical_or": "Or", "logical_xor": "Xor", "logical_not": "Not",
}  # fmt: skip
_REDUCTIONS = {"mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin"}
# Rounding before one of these gives the same as rounding after it.
_KEEP_LEVELS = ("max_pool2d", "upsample_nearest2d", "permute", "reshape", "slice")


def onnx_bytes(graph: Subgraph, properties: dict[str, str] | None = None) -> bytes:
    writer = _Writer(graph)
    ports = [[_described(node) for node in nodes] for nodes in (graph.inputs, graph.outputs)]
    body = helper.make_graph(writer.nodes, graph.name, ports[0], ports[1], writer.constants)
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(
        body, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="fastbev"
    )
    helper.set_model_props(model, properties or {})
    return bytes(model.SerializeToString(deterministic=True))


def node_checksums(graph: bytes) -> dict[str, int]:
    """Of the weights and scales of each node of an INT8 layer, as `verify` works them out."""
    body = onnx.load_from_string(graph).graph
    constants = {x.name: zlib.crc32(x.raw_data).to_bytes(4, "little") for x in body.initializer}
    return {
        node.name: zlib.crc32(b"".join(constants.get(each, b"") for each in node.input))
        for node in body.node
        if node.name and node.op_type in ("Conv", "QuantizeLinear", "DequantizeLinear")
    }


def _type(dtype: torch.dtype) -> int:
    return int(helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=dtype).numpy().dtype))


def _described(node: Node) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(node.name, _type(node.dtype), node.shape)


class _Writer:
    def __init__(self, graph: Subgraph) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._names = {node: node.name for node in graph.inputs}
        self._written: dict[object, str] = {}
        early = _early_roundings(graph)
        for self._node in graph.nodes:
            node = self._node
            self._names[node] = self._write(node, *node.args)
            if node in early:
                self._names[node] = self._rounded(self._names[node], early[node])

    def _write(self, node: Node, *args: Any) -> str:
        add, x, rank = self._add, args[0], len(node.shape)
        match node.kind:
            case "Port":
                return self._port(node)
            case "Layer":
                return self._layer(node.op, *args)
            case kind if kind in _PLAIN:
                return add(_PLAIN[kind], *args)
            case kind if kind in _REDUCTIONS:
                return add(_REDUCTIONS[kind], x, axes=args[1], keepdims=int(args[2]))
            case "sum":
                return add("ReduceSum", x, args[1], keepdims=int(args[2]))
            case "argmax" | "argmin":
                return add(f"Arg{node.kind[3:].title()}", x, axis=args[1], keepdims=int(args[2]))
            case "cumsum":
                return add("CumSum", x, torch.tensor(args[1]))
            case "top_places":
                name = add("TopK", x, [args[1]], axis=args[2], largest=int(args[3]))
                self.nodes[-1].output.insert(0, f"{name}/values")
                return name
            case "softmax":
                return add("Softmax", x, axis=args[1])
            case "hardsigmoid":
                return add("HardSigmoid", x, alpha=1 / 6)
            case "leaky_relu":
                return add("LeakyRelu", x, alpha=float(args[1]))
            case "clamp":
                limits = (
                    each if each is None else torch.tensor(each).to(node.dtype) for each in args[1:]
                )
                return add("Clip", x, *limits)
            case "to":
                return add("Cast", x, to=_type(node.dtype))
            case "reshape" | "expand":
                return add(node.kind.title(), x, node.shape)
            case "permute":
                return add("Transpose", x, perm=args[1])
            case "slice":
                return add("Slice", x, [args[2]], [args[3]], [args[1]], [args[4]])
            case "flip":
                back = [-1] * len(args[1])
                return add("Slice", x, back, [-1 - node.shape[n] for n in args[1]], args[1], back)
            case "cat":
                return add("Concat", *x, axis=args[1])
            case "pad":
                sides = [0] * (2 * rank - len(args[1])) + args[1][::-1]
                value = None if args[3] is None else torch.tensor(args[3]).to(node.dtype)
                return add(
                    "Pad",
                    x,
                    sides[1::2] + sides[::2],
                    value,
                    mode=args[2].replace("replicate", "edge"),
                )
            case "index_select" | "gather":
                return add(
                    "Gather" if node.kind != "gather" else "GatherElements",
                    x,
                    args[2],
                    axis=args[1],
                )
            case "convolution":
                keys = _window(args[1].shape[2:], *args[3:6]) | {"group": args[8]}
                if args[6]:
                    return add("ConvTranspose", *args[:3], output_padding=args[7], **keys)
                return add("Conv", *args[:3], **keys)
            case "max_pool2d":
                return add("MaxPool", x, ceil_mode=int(args[5]), **_window(*args[1:5]))
            case "avg_pool2d":
                return add(
                    "AveragePool",
                    x,
                    ceil_mode=int(args[4]),
                    count_include_pad=int(args[5]),
                    **_window(*args[1:4]),
                )
            case "upsample_nearest2d" | "upsample_bilinear2d" | "upsample_bicubic2d":
                return self._resize(node, x, *args[2:])
            case "grid_sampler_2d":
                mode, outside = (
                    ("bilinear", "nearest", "bicubic")[args[2]],
                    ("zeros", "border", "reflection")[args[3]],
                )
                return add(
                    "GridSample",
                    x,
                    args[1],
                    mode=mode,
                    padding_mode=outside,
                    align_corners=int(args[4]),
                )
        raise refusal(node.kind, node.origin)

    def _port(self, node: Node) -> str:
        """The last node writes it, if nothing else can come to read that under its old name."""
        source = self._name(node.args[0])
        if (
            not self.nodes
            or self.nodes[-1].output[-1] != source
            or source in (n.name for n in self._names)
        ):
            self.nodes.append(helper.make_node("Identity", [source], [node.name], node.name))
            return node.name
        self.nodes[-1].output[-1] = node.name
        for names in (self._names, self._written):
            names.update({key: node.name for key, name in names.items() if name == source})  # type: ignore[misc]
        return node.name

    def _layer(self, layer: Any, x: Any, *residual: Any) -> str:
        weight = layer.weight
        if layer.int8:
            x, zeros = self._rounded(x, layer.source), torch.zeros(len(weight), dtype=torch.int8)
            weight = self._add(
                "DequantizeLinear",
                layer.weight_levels().to(torch.int8),
                layer.scales,
                zeros,
                axis=0,
            )
            if residual and layer.rounds_residual:
                residual = (self._rounded(residual[0], layer.shortcut),)
        result = self._add(
            "Conv",
            x,
            weight,
            layer.bias,
            group=layer.groups,
            **_window(layer.kernel_size, *layer.window),
        )
        result = self._add("Add", result, *residual) if residual else result
        result = self._add("Relu", result) if layer.relu else result
        return self._rounded(result, layer.result) if layer.gives_levels else result

    def _rounded(self, x: Any, quantiser: Quantiser) -> str:
        if gives_levels(x) and x.op.result.scale == quantiser.scale:
            return self._name(x)
        levels = quantiser.scale, torch.zeros((), dtype=torch.int8)
        return self._add("DequantizeLinear", self._add("QuantizeLinear", x, *levels), *levels)

    def _resize(self, node: Node, x: Any, corners: bool = False, *scales: float | None) -> str:
        keys = {
            "mode": "cubic" if "cubic" in node.kind else "linear",
            "coordinate_transformation_mode": "align_corners" if corners else "half_pixel",
        }
        if "nearest" in node.kind:
            keys = {
                "mode": "nearest",
                "coordinate_transformation_mode": "asymmetric",
                "nearest_mode": "floor",
            }
        factors = [made / given for made, given in zip(node.shape, x.shape, strict=True)]
        if all(factor.is_integer() for factor in factors) and not any(scales):
            return self._add("Resize", x, None, torch.tensor(factors), **keys)
        if scales and all(scales) and not corners:
            return self._add("Resize", x, None, torch.tensor([1.0, 1.0, *scales]), **keys)
        return self._add("Resize", x, None, None, node.shape, **keys)

    def _add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """A node that is there already is not written again, so a map is cast or rounded once."""
        names = [self._name(each) for each in inputs]
        while not names[-1]:
            names.pop()
        key = operator, *names, repr(attributes)
        if key not in self._written:
            layer = self._node.op.name if self._node.kind == "Layer" else self._node.origin.module
            name = self._written[key] = f"/{layer}/{operator}_{len(self.nodes)}".replace(
                ":", "_"
            ).replace("//", "/")
            self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return self._written[key]

    def _name(self, value: Any) -> str:
        if value is None or isinstance(value, str | Node):
            return self._names[value] if isinstance(value, Node) else value or ""
        if not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=torch.int64)
        if 0 in value.stride() and value.numel() > 1:  # it would be stored once for each place
            least = value[tuple(slice(None if step else 1) for step in value.stride())]
            if least.shape != value.shape:
                return self._add("Expand", least, tuple(value.shape))
        array = np.asarray(value.detach().cpu().numpy(), order="C")
        key = array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in self._written:
            self._written[key] = f"/constant_{len(self.constants)}"
            self.constants.append(numpy_helper.from_array(array, self._written[key]))
        return self._written[key]


def _window(size: Sequence[int], stride: Any, padding: Any, dilation: Any = None) -> dict[str, Any]:
    keys = {"kernel_shape": list(size), "strides": list(stride), "pads": 2 * list(padding)}
    return keys | ({} if dilation is None else {"dilations": list(dilation)})


def _early_roundings(graph: Subgraph) -> dict[Node, Quantiser]:
    """The INT8 layers whose result is only ever read rounded, but pooled or moved first.

    Rounding it at once changes nothing, and lets an engine keep INT8 from layer to layer.
    """
    users, wanted = readers(graph.nodes), dict[Node, Any]()

    def reads_as(user: Node, node: Node) -> Any:
        if user.kind != "Layer":
            return wanted.get(user) if user.kind in _KEEP_LEVELS or zeroes_off_grid(user) else None
        first = user.args[0] is node
        return (
            (user.op.source if first else user.op.shortcut)
            if user.op.int8 and (first or user.op.rounds_residual)
            else None
        )

    for node in reversed(graph.nodes):
        found = [reads_as(user, node) for user in users[node]]
        if found and all(each is not None and each.scale == found[0].scale for each in found):
            wanted[node] = found[0]
    return {
        node: each
        for node, each in wanted.items()
        if node.kind == "Layer"
        and node.op.int8
        and not node.op.rounds_result
        and all(user.kind != "Layer" for user in users[node])
    }
