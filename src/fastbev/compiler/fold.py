"""Making Layers, which take in what follows a convolution, and choosing what is float16."""

import copy
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastbev.compiler.lowering import cast
from fastbev.compiler.program import VIEWS, Layer, Node, Program, Varies, flat, mapped, readers
from fastbev.compiler.stages import MOVES
from fastbev.compiler.values import (
    Value,
    again,
    blank,
    coming_from,
    emit,
    node_of,
    rebuilt,
    value_of,
)
from fastbev.errors import Error

_MOST_PARTS = 3  # of a convolution of joined maps; a DenseNet's would make a layer for each pair

_HALF, _SINGLE = torch.float16, torch.float32
_PRODUCTS = ("Layer", "convolution", "matmul")
# Their range or their rounding would hurt.
_EXACT = ("exp", "log", "sqrt", "pow", "reciprocal", "sin", "cos", "atan", "floor", "ceil", "round")
_SUMS = ("sum", "mean", "cumsum", "softmax", "grid_sampler_2d")


def folded(program: Program) -> Program:
    """What it does depends on shapes and never on values, so a model's layers keep their names."""
    names = Counter[str]()

    def as_layer(node: Node, *args: Any) -> Any:
        if (
            node.kind != "convolution"
            or len(node.shape) != 4
            or args[6]
            or node.inputs != [node.args[0]]
        ):
            return again(node, *args)
        names[name := node.origin.module or "conv"] += 1
        name += f"@{names[name]}" if names[name] > 1 else ""
        with coming_from(node.origin._replace(weights=frozenset())):
            return emit(Layer(name, args[1], args[2], args[3:6], args[8]), args[0], like=node)

    program = rebuilt(program, as_layer)
    for rule in (_Folder.affine, _Folder.split, _Folder.finish):
        program = _Folder(program).applied(rule)
    return program


def narrowed_before_views(program: Program) -> Program:
    """In a cut float Program, 1x1 layers go before `project` or `splat` where that is cheaper.

    Both are linear, so that is exact, if the bias stays behind. With several heights each would
    need its own channels in the cameras' maps, which are then wider than the view was.
    """
    users = readers(program.nodes)

    def moves(node: Node) -> bool:
        planes: Any = node.args[0] if node.kind == "Layer" else None
        view = planes.args[0] if isinstance(planes, Node) and planes.kind == "permute" else None
        if view is None or view.kind != "Stage" or view.op.kind not in VIEWS:
            return False
        layer, port = node.op, view.args[0]
        pixels, cells = math.prod(port.shape[:-1]), math.prod(view.shape[:-1])
        return bool(
            (layer.kernel_size, layer.stride, layer.padding) == ((1, 1), (1, 1), (0, 0))
            and node.args[0].args[1] == [0, 3, 1, 2]
            and port.shape[-1] == view.shape[-1]
            and port.inputs
            and all(len(users[each]) == 1 for each in (planes, view, port))
            and pixels <= cells  # so there are no more products
            and pixels * layer.out_channels < cells * (layer.in_channels - layer.out_channels)
        )

    def rule(node: Node, *args: Any) -> Any:
        if not moves(node):
            return again(node, *args)
        layer, view = node.op, args[0].node.args[0]
        (port, *others), width = view.args, layer.out_channels
        maps = value_of(port.args[0]).movedim(-1, 1)
        first = Layer(layer.name, layer.weight, None, layer.window, layer.groups)
        maps = emit(first, maps, like=blank((len(maps), width, *maps.shape[2:]), maps.dtype))
        maps = emit(port.op, maps := maps.movedim(1, -1), like=maps, name=port.name)
        like = blank((*view.shape[:-1], width), view.dtype)
        result = emit(view.op, maps, *others, like=like, name=view.name).movedim(-1, 1)
        result = sum(args[1:], result if layer.bias is None else result + layer.bias[:, None, None])
        return result.relu() if layer.relu else result

    return rebuilt(program, rule) if any(map(moves, program.nodes)) else program


class _Folder:
    def __init__(self, program: Program) -> None:
        self._program, self._uses = program, dict[Node, int]()

    def applied(self, rule: Any) -> Program:
        counts = Counter(each for node in self._program.nodes for each in node.inputs)

        def counted(node: Node, *args: Any) -> Any:
            value = rule(self, node, *mapped(node_of, args))
            value = again(node, *args) if value is None else value_of(value)
            self._uses[value.node] = counts[node]
            return value

        return rebuilt(self._program, counted)

    def affine(self, node: Node, *args: Any) -> Any:
        """Gains and shifts of whole channels, such as BatchNorm's, and unread channels."""
        if node.kind == "slice" and self._open(x := args[0]) and args[1] == x.op.groups == 1:
            layer, kept = x.op, slice(*args[2:])
            layer.set_weights(layer.weight[kept], None if layer.bias is None else layer.bias[kept])
            return Node(layer, x.args, node.shape, node.dtype, x.origin)
        if node.kind not in ("mul", "add") or len(node.inputs) != 1 or len(node.shape) != 4:
            return None
        x, constant = args if isinstance(args[0], Node) else args[::-1]
        shape = (1, 1, 1, 1, *constant.shape)[-4:]
        if x.shape != node.shape or (shape[0], *shape[2:]) != (1, 1, 1):
            return None
        numbers = constant.flatten().expand(node.shape[1])
        found = list(self._terms(x, torch.arange(len(numbers))[:, None, None].expand(x.shape)))
        terms = [term for term in found if term is not None]
        if node.kind == "add" and terms:
            layer, own = terms[0][0], numbers[terms[0][1]]
            layer.set_weights(layer.weight, own if layer.bias is None else layer.bias + own)
            return x
        if node.kind == "add" or len(terms) < len(found):
            return None
        for layer, channels in terms:
            own, bias = numbers[channels], layer.bias
            layer.set_weights(
                layer.weight * own[:, None, None, None], None if bias is None else bias * own
            )
        return x

    def split(self, node: Node, *args: Any) -> Any:
        """A convolution of joined maps becomes a sum, whose terms have ranges of their own.

        A term that changes less often than the others comes first, and is computed less often.
        """
        if node.kind != "Layer" or node.op.groups > 1 or self._uses.get(joined := args[0]) != 1:
            return None
        axes = [0, 1, 2, 3]
        if joined.kind == "permute":
            joined, axes = joined.args
        if (
            joined.kind != "cat"
            or joined.args[1] != axes[1]
            or self._uses.get(joined) != 1
            or len(joined.args[0]) > _MOST_PARTS
        ):
            return None
        layer, parts = node.op, [value_of(part).permute(axes) for part in joined.args[0]]
        weights, total = layer.weight.split([part.shape[1] for part in parts], 1), ()
        order = sorted(
            range(len(parts)), key=lambda n: getattr(node_of(parts[n]), "varies", Varies.NEVER)
        )
        with coming_from(node.origin._replace(weights=joined.origin.weights)):
            for n in order:
                bias = layer.bias if n == order[-1] else None
                term = Layer(f"{layer.name}:{n}", weights[n], bias, layer.window, 1)
                total = (emit(term, parts[n], *total, like=node),)  # type: ignore[assignment]
        return total[0]  # type: ignore[misc]

    def finish(self, node: Node, *args: Any) -> Any:
        """A residual, and then ReLU."""
        if node.kind == "relu" and args[0].kind == "Layer" and self._uses.get(args[0]) == 1:
            args[0].op.relu = True
            return args[0]
        if node.kind == "add" and [each.shape for each in node.inputs] == [node.shape] * 2:
            for x, other in (args, args[::-1]):
                if self._open(x) and x.varies == node.varies:
                    return Node(x.op, (*x.args, other), x.shape, x.dtype, x.origin)
        return None

    def _open(self, x: Any) -> bool:
        """Whether it is a bare convolution, which nothing else reads."""
        return (
            isinstance(x, Node)
            and x.kind == "Layer"
            and self._uses.get(x) == 1
            and len(x.args) == 1
            and not x.op.relu
        )

    def _terms(self, x: Any, channels: Tensor) -> Iterator[tuple[Layer, Tensor] | None]:
        """The layers that `x` is the sum of, with the final channel of each of their outputs.

        `channels` has that of each element of `x`. Any other term is None.
        """
        if not isinstance(x, Node) or self._uses.get(x) != 1 or x.shape != channels.shape:
            yield None
        elif x.kind == "add":
            for term in x.args:
                yield from self._terms(term, channels)
        elif x.kind == "reshape":
            yield from self._terms(x.args[0], channels.reshape(x.args[0].shape))
        elif x.kind == "permute":
            yield from self._terms(
                x.args[0], channels.movedim(list(range(channels.ndim)), x.args[1])
            )
        elif self._open(x) and (
            not any(channels.stride(axis) for axis in (0, 2, 3))
            or (channels == channels[:1, :, :1, :1]).all()
        ):
            yield x.op, channels[0, :, 0, 0]
        else:
            yield None


def in_float16(program: Program) -> Program:
    """Products are float16, and so is the simple arithmetic between them.

    Geometry stays float32, as does all that leads from a product to a result or to a position.
    INT8 layers take and give float32, which is all that opset 17 quantises.
    """
    exact = leading_to_exact(program)

    def rule(node: Node, *args: Any) -> Any:
        if node.kind == "Given":
            dtype = _HALF if node.op.key == "output" else node.dtype
            return emit(node.op, like=blank(node.shape, dtype), name=node.name)
        floats = [
            each for each in flat(args) if isinstance(each, Tensor) and each.is_floating_point()
        ]
        if not floats or node.kind == "to":
            return cast(*args) if node.kind == "to" else again(node, *args)
        op, dtype = node.op, _dtype(node, floats, node in exact)
        if node.kind != "Stage":
            args = mapped(
                lambda x: cast(x, dtype) if any(x is each for each in floats) else x, args
            )
        if node.kind == "Layer" and dtype == _HALF:
            op = copy.deepcopy(op).half()
        weights = [*flat(args), *(op.parameters() if node.kind == "Layer" else ())]
        if node.kind in _PRODUCTS and not all(map(_fits, weights)):
            raise Error(
                f"a folded weight overflows float16 in {node.origin.module}: export in float32"
            )
        like = blank(node.shape, dtype if node.dtype.is_floating_point else node.dtype)
        result = emit(op, *args, like=like, name=node.name)
        return cast(result, _HALF) if _normalises(node) else result

    return rebuilt(program, rule)


def _dtype(node: Node, floats: list[Tensor], exact: bool) -> torch.dtype:
    if node.kind == "Port" and node.op.rounded is not None:
        return _HALF if node.op.rounded else _SINGLE
    if node.kind in ("Port", "Stage", *MOVES):
        return floats[0].dtype
    if node.kind == "Layer":
        return _SINGLE if node.op.int8 else _HALF
    if node.kind in _PRODUCTS:
        return _HALF if node.varies > Varies.CALIBRATION else _SINGLE
    divides = node.kind == "div" and isinstance(floats[1], Value)
    variables = [each.dtype for each in floats if isinstance(each, Value)]
    if exact or divides or node.kind in _EXACT + _SUMS or set(variables) != {_HALF}:
        return _SINGLE
    return _HALF if all(isinstance(each, Value) or _survives(each) for each in floats) else _SINGLE


def leading_to_exact(program: Program) -> set[Node]:
    found = set[Any]()
    for node in reversed(program.nodes):
        if node.kind == "Port":
            passes = node.op.rounded is False or (node.op.rounded is None and node in found)
        else:
            passes = node.kind == "to" and not node.dtype.is_floating_point
            passes |= node in found and node.kind not in (*_PRODUCTS, "Stage", "grid_sampler_2d")
        found.update(node.inputs if passes else ())
        if node.kind == "grid_sampler_2d" and isinstance(node.args[1], Node):
            found.add(node.args[1])
    return found


def _normalises(node: Node) -> bool:
    """Whether it divides by a deviation, as LayerNorm does, so that its result fits float16."""
    below: Any = node.args[-1]
    for kind in ("sqrt", "add", "mean"):
        if node.kind != "div" or getattr(below, "kind", "") != kind:
            return False
        below = below.args[0]
    return node.varies > Varies.CALIBRATION


def _fits(weight: Any) -> bool:
    return (
        isinstance(weight, Value) or not isinstance(weight, Tensor) or bool(weight.isfinite().all())
    )


def _survives(constant: Tensor) -> bool:
    """Neither an overflow, nor a small number such as an epsilon that would lose its digits."""
    largest = constant.abs().max()
    return bool(largest == 0 or 1e-4 < largest < 6e4)
