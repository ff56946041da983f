"""What a Convolution layer takes in after its sums: gains, addends, a clamp, a table, a mask."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastbev.compiler.elementwise import POINTWISE
from fastbev.compiler.places import is_cast, origin
from fastbev.compiler.program import Node, Subgraph, Varies, gives_levels, mapped, ordered, readers
from fastbev.compiler.simplify import is_linear

_MOST_ADDENDS, _SEGMENTS, _PER_UNIT = 2, 1024, 32
_HALF_ROUNDING, _HALF_MOST = 2.0**-11, 65504.0


@dataclass
class Fused:
    """A Layer, a linear layer or a sum of maps, and all that follows it in the same layer."""

    nodes: list[Node]
    inner: int  # the axis of the channels
    addends: list[Any]
    gain: Tensor = field(default_factory=lambda: torch.ones(()))
    shift: Tensor = field(default_factory=lambda: torch.zeros(()))
    low: float = -math.inf
    high: float = math.inf
    table: Tensor | None = None
    mask: Tensor | None = None

    @property
    def first(self) -> Node:
        return self.nodes[0]

    @property
    def last(self) -> Node:
        return self.nodes[-1]

    @property
    def is_unclamped(self) -> bool:
        return (self.low, self.high) == (-math.inf, math.inf)


def fused(graph: Subgraph) -> dict[Node, Fused]:
    """By the last node of each."""
    users, found, taken = readers(graph.nodes), dict[Node, Fused](), set[Node]()

    def is_map(x: Any, like: Node) -> bool:
        base = origin(x)
        stored = isinstance(base, Node) and (
            base in found or base.kind == "max_pool2d" or base.name
        )
        return bool(stored) and x.shape == like.shape

    for node in (each for each in graph.nodes if each not in taken):
        if node.kind == "Layer":
            layer = Fused([node], 1, list(node.args[1:]), low=0 if node.op.relu else -math.inf)
        elif is_linear(node):
            layer = Fused([node], len(node.shape) - 1, [])
        elif (
            node.kind == "add"
            and len(node.shape) == 4
            and node.dtype.is_floating_point
            and node.varies > Varies.CALIBRATION
            and all(is_map(x, node) for x in node.args)
            and any(getattr(found.get(origin(x)), "inner", 0) == 1 for x in node.args)
        ):
            layer = Fused([node], 1, list(node.args))
        else:
            continue
        while absorbed := _absorbed(layer, users, taken):
            taken.update(absorbed)
            layer.nodes += absorbed
        found[layer.last] = layer
    return found


def _absorbed(layer: Fused, users: Mapping[Node, list[Node]], taken: set[Node]) -> list[Node]:
    """The next nodes that it takes in, if any."""
    run = [layer.last]
    while len(users[run[-1]]) == 1 and (len(run) == 1 or is_cast(run[-1])):
        run += users[run[-1]]
    node = run[-1]
    if layer.mask is not None or gives_levels(layer.first):
        return []
    is_free = run[1:] and node not in taken and node.shape == layer.last.shape
    if is_free and _takes(layer, run[-2], node):
        return run[1:]
    if layer.table is None:
        for chain in _chains(layer.last, users):
            if not taken.intersection(chain[1:]) and (table := _table(chain)) is not None:
                layer.table = table
                return chain[1:]
    return []


def _takes(layer: Fused, x: Node, node: Node) -> bool:
    """Takes in a node that reads `x`, if it is one of the steps that a layer has."""
    linear = layer.is_unclamped and layer.table is None
    if node.kind in ("relu", "clamp"):
        low, high = (0, None) if node.kind == "relu" else node.args[1:]
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        if fits := layer.table is None and max(layer.low, low) <= min(layer.high, high):
            layer.low, layer.high = max(layer.low, low), min(layer.high, high)
        return fits
    if node.kind not in ("add", "mul"):
        return False
    other = node.args[node.args[0] is x]
    shape = (*[1] * len(x.shape), *other.shape)[-len(x.shape) :]
    constant = isinstance(other, Tensor) and bool(other.isfinite().all())
    folds = not layer.addends or (node.kind == "add" != layer.first.kind)
    if constant and linear and folds and other.numel() == shape[layer.inner]:
        numbers = other.flatten().float().cpu()
        if node.kind == "mul":
            layer.gain = layer.gain * numbers
        layer.shift = layer.shift * numbers if node.kind == "mul" else layer.shift + numbers
    elif node.kind == "add":
        whole = shape[layer.inner] == x.shape[layer.inner] and node.varies == x.varies
        if not (linear and whole and len(layer.addends) < _MOST_ADDENDS):
            return False
        layer.addends.append(other)
    elif constant and layer.inner == 1 and len(shape) == 4 and shape[:2] == (1, 1) != shape[2:]:
        layer.mask = other.reshape(shape[2:]).expand(x.shape[2:]).float()
    else:
        return False
    return True


def _chains(x: Node, users: Mapping[Node, list[Node]]) -> list[list[Node]]:
    """Functions of `x` alone, whose steps nothing else reads. The longest comes first."""
    members = [x]
    for member in members:
        for node in users[member]:
            operands = (each for each in node.args if isinstance(each, Node | Tensor))
            if (
                node.kind in POINTWISE
                and node.shape == x.shape
                and node not in members
                and all(n.numel() == 1 if isinstance(n, Tensor) else n in members for n in operands)
            ):
                members.append(node)
    ends = (n for n in reversed(members[1:]) if n.dtype.is_floating_point and not is_cast(n))
    chains = (ordered([end], lambda node: node is x) for end in ends)
    return [each for each in chains if all({*users[n]} <= {*each} for n in each[:-1])]


def _table(chain: list[Node]) -> Tensor | None:
    """The slope and offset of each segment, if they are as near as float16 would be."""

    def function(x: Tensor) -> Tensor:
        values = {chain[0]: x}
        for node in chain[1:]:
            args = mapped(lambda a: values[a] if isinstance(a, Node) else _double(a), node.args)
            values[node] = node.op(*args)
        return values[chain[-1]]

    half = _SEGMENTS // 2
    knots = torch.arange(-half, half + 1, dtype=torch.float64) / _PER_UNIT
    knots[0], knots[-1] = -(2.0**24), 2.0**24  # the last segments go on for ever
    heights = function(knots)
    slopes = heights.diff() / knots.diff()
    near = torch.arange(_SEGMENTS) + (knots[:-1] < 0)
    table = torch.stack([slopes, heights[near] - slopes * knots[near]], 1).float()
    far = torch.logspace(4, math.log2(_HALF_MOST), 256, 2, dtype=torch.float64)
    x = torch.cat([torch.arange(-8 * half, 8 * half).double() / (8 * _PER_UNIT), far, -far])
    lines = table[(x * _PER_UNIT + half).clamp(0, _SEGMENTS - 1).long()]
    wanted = function(x)
    usual = wanted[x.abs() <= 2].abs().max().clamp(max=1) / 2
    errors = (x * lines[:, 0] + lines[:, 1] - wanted).abs()
    fits = (errors <= _HALF_ROUNDING * wanted.abs().clamp(min=usual)).all()
    return table if fits and table.isfinite().all() and wanted.isfinite().all() else None


def _double(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        argument = argument.reshape(()).cpu()
        return argument.double() if argument.is_floating_point() else argument
    return torch.float64 if argument in (torch.float16, torch.float32) else argument
