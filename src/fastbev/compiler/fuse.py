"""A Program's graphs as the native engine's layers, in the terms of engine/layers.hpp."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fastbev.compiler import places
from fastbev.compiler.elementwise import REDUCTIONS, elementwise
from fastbev.compiler.epilogue import Fused, fused
from fastbev.compiler.fold import leading_to_exact
from fastbev.compiler.places import Encoding, Layout, Offsets, Storage, UnsupportedError
from fastbev.compiler.program import (
    HISTORY,
    PROBE,
    VIEWS,
    Node,
    Program,
    Subgraph,
    Varies,
    gives_levels,
    levels,
    readers,
)
from fastbev.compiler.simplify import is_native, simplified

_HALF, _SINGLE = Encoding(torch.float16), Encoding(torch.float32)
_ALIGNMENT, _STEM_CHANNELS, _MOST_OUTPUTS = 16, 4, 3
_MOST_TERMS, _MOST_WINDOW = 2**17 - 1, 1024
_DEEPEST = 60  # operators in a row within one Elementwise layer
_REFUSAL = "the native engine does not take"


@dataclass(eq=False)
class NativeLayer:
    name: str
    keys: dict[str, Any]  # as in the list, but with Buffers and arrays in place
    outputs: list[Storage] = field(default_factory=list)


@dataclass
class _Stored:
    """A value in memory, in as many forms as its readers want."""

    layout: Layout
    unrounded: Encoding
    make: Callable[[Storage], None] | None  # has a layer fill one more buffer
    buffers: list[Storage] = field(default_factory=list)

    def can_give(self, form: Encoding) -> bool:
        """An input has the one form, and so has a result that its layer rounds."""
        fixed = self.make is None or self.unrounded.dtype == torch.int8
        return form == self.unrounded or not fixed


def native_layers(program: Program) -> tuple[dict[str, list[NativeLayer]], dict[str, str]]:
    """The layers of each graph of a typed Program, and why any other graph has none."""
    program, left_out = simplified(program), dict[str, str]()
    exact = leading_to_exact(program)
    # Whole pixels must be multiples of 16 bytes in every form.
    unit = _ALIGNMENT // (1 if any(layer.int8 for layer in program.layers.values()) else 2)
    graphs = [step for step in program.steps if step.name in program.graphs]
    for graph in graphs:
        if node := next((each for each in graph.nodes if not is_native(each)), None):
            left_out[graph.name] = f"{_REFUSAL} its {node.kind} of shape {node.shape}"
    while True:
        graphs = [graph for graph in graphs if graph.name not in left_out]
        tensors, layers = _tensors(program, graphs), {}
        for graph in graphs:
            try:
                layers[graph.name] = _Builder(graph, tensors, exact, unit).layers
            except UnsupportedError as error:  # which changes the forms of the tensors around it
                left_out[graph.name] = f"{_REFUSAL} {error}"
        if len(layers) == len(graphs):
            return layers, left_out


def _form_read(layer: Any, place: int) -> Encoding | None:
    """Of a Layer's input or its residual, if that is rounded."""
    if not layer.int8 or (place and not layer.rounds_residual):
        return None
    return Encoding(torch.int8, float((layer.shortcut if place else layer.source).scale))


def _form_given(x: Any) -> Encoding | None:
    return Encoding(torch.int8, float(x.op.result.scale)) if gives_levels(x) else None


def _pads_with_zeros(node: Any) -> bool:
    """Only around the map, so that a convolution's window can do it."""
    if not isinstance(node, Node) or node.kind != "pad":
        return False
    return not node.args[3] and len(node.args[1]) <= 4 and min(node.args[1]) >= 0


def _tensors(program: Program, graphs: Sequence[Subgraph]) -> dict[str, Storage]:
    """The manifest's. One is INT8 if all its readers take the same levels.

    The probe has no say: the heads' rounded features tell it as well what has changed.
    """
    users = readers(program.nodes)
    native = {node for graph in graphs for node in graph.nodes}
    probing = {node for graph in graphs if graph.name == PROBE for node in graph.nodes}

    def forms(x: Node) -> set[Encoding | None]:
        found = set[Encoding | None]()
        for user in set(users[x]) - probing:
            if user in native and user.kind == "Layer":
                found |= {_form_read(user.op, n) for n, each in enumerate(user.args) if each is x}
            elif user in native and (
                places.is_move(user) or user.kind in ("max_pool2d", "cat") or _pads_with_zeros(user)
            ):
                found |= forms(user)
            elif user.kind == "Stage" and user.op.kind in VIEWS and user.args[0] is x:
                found.add(_form_given(places.origin(x.args[0])))
            else:
                found.add(None)
        return found

    tensors = {}
    for name, node in program.tensors.items():
        source = node.op.kind if node.kind in ("Given", "Stage") else ""
        stem = source == "preprocess" and node.shape[-1] == 3 and native.issuperset(users[node])
        free = node in native and node not in program.outputs.values()
        free |= stem or source in VIEWS or (source == "recall" and node.op.key == "output")
        wanted = forms(node) if free else set()
        form = (wanted.pop() if len(wanted) == 1 else None) or Encoding(node.dtype)
        elements = math.prod(node.shape)
        tensors[name] = Storage(form, elements // 3 * _STEM_CHANNELS if stem else elements, name)
    history, recalled = program.outputs.get(HISTORY), tensors.get("recalled")
    if history in native and recalled and history and not users[history]:
        tensors[history.name].form = recalled.form
    return tensors


class _Builder:
    def __init__(
        self, graph: Subgraph, tensors: Mapping[str, Storage], exact: set[Node], unit: int
    ) -> None:
        self.layers: list[NativeLayer] = []
        self._exact, self._unit, self._users = exact, unit, readers(graph.nodes)
        self._fused, self._copies = fused(graph), dict[object, _Stored]()
        self._stored: dict[Node, _Stored] = {}
        for node in graph.inputs:
            buffer, layout = tensors[node.name], Layout.dense(node.shape)
            layout = layout._replace(width=buffer.elements // math.prod(node.shape[:-1]))
            self._stored[node] = _Stored(layout, buffer.form, None, [buffer])
        self.kept = {*graph.inputs, *self._fused, *self._shared(graph)}
        self._inner = cache(self._inner_axis)
        for node in graph.nodes:  # in order, so that no recursion is deep
            self._inner(node)
            if node.kind == "Port":
                self._port(node, tensors[node.name])
            elif node in self.kept:
                self._store(node)

    def unrounded(self, node: Node) -> tuple[Storage, Layout]:
        stored = self._store(node)
        return self._buffer(stored, stored.unrounded), stored.layout

    # Which values are kept, and how.

    def _shared(self, graph: Subgraph) -> set[Node]:
        """Pooled maps, and what more than one layer would otherwise compute."""
        within = {node for layer in self._fused.values() for node in layer.nodes}
        layers, depths, kept = defaultdict[Node, set[Node]](set), defaultdict[Node, int](int), set()
        for node in reversed(graph.nodes):
            computes = not places.is_move(node) and not _pads_with_zeros(node)
            if node.kind == "max_pool2d" or (
                computes
                and node not in within
                and (len(layers[node]) > 1 or depths[node] > _DEEPEST)
            ):
                kept.add(node)
            starts = node in kept or node in within or node.kind == "Port"
            for each in node.inputs:
                layers[each] |= {node} if starts else layers[node]
                depths[each] = max(depths[each], 1 if starts else depths[node] + computes)
        return kept

    def _inner_axis(self, x: Any) -> int:
        """The axis along which its values most likely lie side by side."""
        last = len(x.shape) - 1
        if x in self._fused or x.kind == "max_pool2d":
            return self._fused[x].inner if x in self._fused else 1
        if x.name or not x.inputs or last < 1:
            return last
        given = max(x.inputs, key=lambda each: math.prod(each.shape))
        axis = self._inner(given)
        if x.kind == "permute":
            return int(x.args[1].index(axis))
        if x.kind == "reshape" and given.shape:
            ends = [math.prod(x.shape[: n + 1]) for n in range(last + 1)]
            end = math.prod(given.shape[: axis + 1])
            return next(n for n, each in enumerate(ends) if each >= end)
        if not given.shape or (x.kind in REDUCTIONS and not x.args[2]):
            return last
        return min(max(axis + last + 1 - len(given.shape), 0), last)

    def _store(self, node: Node) -> _Stored:
        if node not in self._stored:
            self.kept.add(node)
            if node in self._fused:
                self._stored[node] = self._convolution(self._fused[node])
            elif node.kind == "max_pool2d":
                self._stored[node] = self._max_pool(node)
            else:
                layout = Layout.dense(node.shape, self._inner(node))
                self._stored[node] = self._elementwise(node, layout, keeps=True)
        return self._stored[node]

    def _unrounded_form(self, x: Any) -> Encoding:
        """Results and geometry stay float32."""
        if isinstance(x, Tensor) or x.dtype == torch.float16:
            return Encoding(x.dtype)
        exact = x.varies <= Varies.CALIBRATION or (x in self._exact and x.kind != "Layer")
        return _SINGLE if exact else _HALF

    def _buffer(self, stored: _Stored, form: Encoding) -> Storage:
        if found := next((each for each in stored.buffers if each.form == form), None):
            return found
        assert stored.make is not None
        stored.buffers.append(buffer := Storage(form, stored.layout.elements))
        stored.make(buffer)
        return buffer

    def _written(self, name: str, keys: dict[str, Any], layout: Layout, form: Encoding) -> _Stored:
        self.layers.append(layer := NativeLayer(name, keys))

        def make(buffer: Storage) -> None:
            nonlocal layer
            if len(layer.outputs) == _MOST_OUTPUTS:
                self.layers.append(layer := replace(layer, outputs=[]))
            layer.outputs.append(buffer)

        return _Stored(layout, form, make)

    def _port(self, node: Node, buffer: Storage) -> None:
        layout = Layout.dense(node.shape)
        base = places.origin(node.args[0])
        stored = self._store(base) if base in self.kept else None
        direct = stored and stored.make and stored.can_give(buffer.form)
        direct = stored and direct and self._lies_as(node.args[0], layout, stored.layout)
        if not direct or (base.kind == "max_pool2d" and buffer.form == _SINGLE):
            stored = self._elementwise(node.args[0], layout, name=node.name)
        assert stored is not None
        assert stored.make is not None
        stored.make(buffer)
        # A pipeline moves the history, so no layer reads that.
        stored.buffers += [buffer] if buffer.tensor != HISTORY else []

    def _lies_as(self, x: Any, layout: Layout, stored: Layout) -> bool:
        """Whether `x` in a layout is the very buffer of the value that it is moved from."""
        rank = len(layout.sizes) + 1
        found = Offsets.of(places.located(x, layout.everywhere(), rank)[1], stored.strides, rank)
        wanted = Offsets.of(layout.everywhere(), layout.strides, rank)
        return layout.elements == stored.elements and not found.tables and found == wanted

    # Sources.

    def _padded(self, channels: int) -> int:
        return -(-channels // self._unit) * self._unit

    def _source(
        self, x: Any, layout: Layout, form: Encoding | None, any_width: bool = False
    ) -> dict[str, Any]:
        """`x` in that layout, or with `any_width` as wide as it is. The form None is unrounded."""
        rank, base = len(layout.sizes) + 1, places.origin(x)
        index = places.broadcast(layout.everywhere(), x.shape, rank)
        if isinstance(base, Tensor):
            values = places.picked(*places.located(x, index, rank), rank)[..., 0]
            return _constant_source(torch.tensor(values), layout, form or self._unrounded_form(x))
        if base in self.kept:
            stored = self._store(base)
            own = layout._replace(width=stored.layout.width) if any_width else layout
            step = _ALIGNMENT // (form or stored.unrounded).dtype.itemsize
            narrow = any_width and own.width == _STEM_CHANNELS
            if (
                x.shape == layout.shape
                and own.width >= layout.shape[layout.inner]
                and (narrow or not own.width % step)
                and self._lies_as(x, own, stored.layout)
            ):
                return self._read(base, stored, form, own, {})
            offsets = Offsets.of(places.located(x, index, rank)[1], stored.layout.strides, rank)
            if tables := _tables(offsets, layout, step, stored.layout.elements):
                return self._read(base, stored, form, layout, tables)
        while isinstance(x, Node) and places.is_cast(x):
            x = x.args[0]
        if (x, layout) not in self._copies:
            self._copies[x, layout] = self._elementwise(x, layout)
        buffer = self._buffer(self._copies[x, layout], form or self._unrounded_form(x))
        return {"buffer": buffer, "shape": layout.as_maps}

    def _read(
        self,
        base: Node,
        stored: _Stored,
        form: Encoding | None,
        layout: Layout,
        tables: dict[str, Any],
    ) -> dict[str, Any]:
        form = form or stored.unrounded
        if not stored.can_give(form):
            if (base, "cast") not in self._copies:
                self._copies[base, "cast"] = self._cast(base, stored)
            stored = self._copies[base, "cast"]
        return {"buffer": self._buffer(stored, form), "shape": layout.as_maps, **tables}

    def _cast(self, node: Node, stored: _Stored) -> _Stored:
        layout = stored.layout
        if (
            layout.width * stored.unrounded.dtype.itemsize % _ALIGNMENT
            or layout.width > _MOST_TERMS
        ):
            return self._elementwise(node, layout)
        addend = _addend(
            {"buffer": self._buffer(stored, stored.unrounded), "shape": layout.as_maps}
        )
        keys = {"kind": "convolution", "shape": layout.as_maps, "addends": [addend]}
        return self._written(f"{node.name}/cast", keys, layout, stored.unrounded)

    # Layers.

    def _elementwise(self, x: Any, layout: Layout, keeps: bool = False, name: str = "") -> _Stored:
        keys = {"kind": "elementwise", **elementwise(x, layout, self, keeps)}
        form = Encoding(x.dtype if x.dtype.is_floating_point else torch.int32)
        return self._written(name or _name(x), keys, layout, form)

    def _max_pool(self, node: Node) -> _Stored:
        """Rounding comes first, so there is a layer for each form."""
        x, width = node.args[0], self._padded(node.shape[1])
        layout, window = Layout(node.shape, 1, width), _window(*node.args[1:5])

        def make(buffer: Storage) -> None:
            source = self._source(x, Layout(tuple(x.shape), 1, width), buffer.form)
            keys = {"kind": "max_pool", "shape": layout.as_maps, "input": source, "window": window}
            self.layers.append(NativeLayer(_name(node), keys, [buffer]))

        return _Stored(layout, _HALF, make)

    def _groups(self, layer: Any) -> int:
        """With as many more as make whole pixels of both its sides."""
        sides = (channels // layer.groups for channels in (layer.in_channels, layer.out_channels))
        step = self._unit // math.gcd(self._unit, *sides)
        return int(-(-layer.groups // step) * step)

    def _width(self, layer: Fused) -> int:
        """As a grouped reader wants it, or else a tensor that is the only reader."""
        x, channels = layer.last, layer.last.shape[layer.inner]
        while len(self._users[x]) == 1 and places.is_move(self._users[x][0]):
            x = self._users[x][0]
        for user in self._users[x]:
            if user.kind == "Layer" and user.op.groups > 1 and user.op.in_channels == channels:
                return int(self._groups(user.op) * channels // user.op.groups)
            if user.kind == "Port" and len(self._users[x]) == 1 and not layer.addends:
                own = Layout.dense(layer.last.shape, layer.inner)
                if self._lies_as(x, Layout.dense(x.shape), own):
                    return channels
        return self._padded(channels)

    def _convolution(self, layer: Fused) -> _Stored:
        first, keys = layer.first, dict[str, Any]()
        width = self._width(layer) if first.kind != "add" else self._padded(first.shape[1])
        if first.kind != "add":
            keys, width = self._products(layer, width)
        layout = Layout(first.shape, layer.inner, width)
        forms = [
            _form_read(first.op, 1) if first.kind == "Layer" and first.args[1:] else None,
            None,
        ]
        addends = zip(layer.addends, forms, strict=False)
        keys |= {
            "addends": [_addend(self._source(x, layout, form)) for x, form in addends] or None,
            "range": None if layer.is_unclamped else torch.tensor([layer.low, layer.high]).float(),
            "table": layer.table,
            "mask": layer.mask,
        }
        keys = {"kind": "convolution", "shape": layout.as_maps, **keys}
        form = _form_given(first) or self._unrounded_form(layer.last)
        return self._written(_name(first), keys, layout, form)

    def _products(self, layer: Fused, width: int) -> tuple[dict[str, Any], int]:
        """The keys of its input and weights, and its own width, which groups may change."""
        x, op = layer.first.args[0], layer.first.op
        if layer.first.kind == "matmul":
            weight, groups, form = layer.first.args[1].T[:, :, None, None], 1, None
            gain, bias, window = torch.ones(()), torch.zeros(()), [[1, 1], [1, 1], [0, 0], [1, 1]]
        else:
            form, groups, window = _form_read(op, 0), op.groups, [op.kernel_size, *op.window]
            weight = op.weight_levels() if form else op.weight.detach()
            gain = op.scales.cpu() * form.scale if form else torch.ones(())
            bias = torch.zeros(()) if op.bias is None else op.bias.detach().float().cpu()
            inside = x
            while isinstance(inside, Node) and places.is_cast(inside):
                inside = inside.args[0]
            if _pads_with_zeros(inside):
                x, sides = inside.args[0], [*inside.args[1], 0, 0]
                window[2] = [window[2][0] + sides[2], window[2][1] + sides[0]]
        channels = x.shape[layer.inner]
        step = _ALIGNMENT // (form or _HALF).dtype.itemsize
        wanted = _STEM_CHANNELS if channels <= _STEM_CHANNELS else -(-channels // step) * step
        if groups > 1:
            groups = self._groups(op)
            wanted, width = groups * weight.shape[1], groups * len(weight) // op.groups
        layout = Layout(tuple(x.shape), layer.inner, wanted)
        source = self._source(x, layout, form or _HALF, any_width=groups == 1)
        spare, more = width - len(weight), source["shape"][3] // groups - weight.shape[1]
        gain, bias = (gain * layer.gain).expand(len(weight)), bias * layer.gain + layer.shift
        weight = functional.pad(weight.permute(0, 2, 3, 1), [0, more, 0, 0, 0, 0, 0, spare])
        if weight[0].numel() > _MOST_TERMS:
            raise UnsupportedError(f"a sum of {weight[0].numel()} products")
        if not all(each.isfinite().all() for each in (weight.half(), gain, bias)):
            raise UnsupportedError(f"the weights of {_name(layer.first)}, which overflow")
        return {
            "input": source,
            "window": _window(*window),
            "groups": groups,
            "weights": weight.to((form or _HALF).dtype),
            "multipliers": functional.pad(gain, [0, spare]),
            "biases": functional.pad(bias.expand(len(gain)), [0, spare]),
        }, width


def _name(x: Any) -> str:
    if isinstance(x, Tensor):
        return "constant"
    return str(x.op.name if x.kind == "Layer" else x.name or f"{x.origin.module}/{x.kind}")


def _window(*pairs: Sequence[int]) -> dict[str, list[int]]:
    if (most := max(map(max, pairs))) > _MOST_WINDOW:
        raise UnsupportedError(f"a window of {most} pixels")
    return dict(zip(("size", "stride", "padding", "dilation"), map(list, pairs), strict=True))


def _addend(source: dict[str, Any]) -> dict[str, Any]:
    form = source["buffer"].form
    return source | ({"scale": torch.tensor([form.scale])} if form.dtype == torch.int8 else {})


def _constant_source(values: Tensor, layout: Layout, form: Encoding) -> dict[str, Any]:
    channels = layout.shape[layout.inner]
    values = functional.pad(
        values.expand(*layout.sizes[:-1], channels), [0, layout.width - channels]
    )
    data = levels(values, torch.tensor(form.scale)) if form.dtype == torch.int8 else values
    return {
        "buffer": Storage(form, data.numel(), data=data.to(form.dtype)),
        "shape": layout.as_maps,
    }


def _tables(offsets: Offsets, layout: Layout, step: int, elements: int) -> dict[str, Any] | None:
    """A Source's rows and columns, if its channels lie side by side from a multiple of `step`."""
    *sizes, width = layout.sizes
    dense = offsets.strides[-2] == 1 or layout.shape[layout.inner] == 1
    if not dense or width % step or any(table.shape[-2] > 1 for table in offsets.tables):
        return None
    axes = np.indices([*sizes, 1, 1], np.int64, sparse=True)
    starts: Any = sum(map(np.multiply, axes, offsets.strides)) + sum(offsets.tables) + offsets.start
    starts = starts.reshape(-1, layout.as_maps[2])
    rows, columns = starts.min(1), starts[0] - starts[0].min()
    fits = (starts == rows[:, None] + columns).all() and not (starts % step).any()
    if not fits or starts.max() + width > elements:
        return None
    return {"rows": rows.astype(np.int32), "columns": columns.astype(np.int32)}
