"""Tracing a module with `torch.export`, into a Program that has not been cut yet."""

import itertools
import linecache
import logging
import operator
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode

from fastbev.compiler import lowering
from fastbev.compiler.program import Given, Node, Origin, Port, Program, operator_name
from fastbev.compiler.values import Value, blank, coming_from, emit, identities, lowered, refusal
from fastbev.errors import Error

MAX_NODES = 200_000
_LIBRARIES = (
    str(Path(torch.__file__).parent),
    *(str(Path(__file__).parents[1] / part) for part in ("compiler", "ops")),
)
_OVERFLOWING = ("add", "sub", "rsub", "mul", "neg", "abs", "pow", "square", "matmul")
# The fastbev operators that `stages.cut` looks at.
CUT = (
    "project",
    "live_project",
    "live_cells",
    "splat_points",
    "pool_rows",
    "deform_values",
    "resample_maps",
    "warp_bev",
)


class Tracer:
    """What a function that is being traced asks for its inputs, and tells of its inner tensors."""

    def __init__(self) -> None:
        # Copies, since a tensor itself comes to stand for whatever later gives it back unchanged.
        self.marks: list[tuple[Tensor, str, Given | None]] = []

    def given(
        self,
        kind: str,
        key: str,
        shape: Sequence[int],
        dtype: torch.dtype = torch.float32,
        name: str = "",
    ) -> Tensor:
        """What a stage of that kind writes. The tensor's name is by default the key."""
        tensor = torch.empty(tuple(shape), dtype=dtype)
        self.marks.append((tensor.clone(), name or key, Given(kind, key)))
        return tensor

    def cut(self, name: str, maps: Tensor) -> None:
        """Maps (N, C, h, w) end a graph, so whatever reads them is in a later one."""
        self.marks.append((maps.clone(), name, None))


class _NotingLines(TorchFunctionMode):
    """PyTorch notes only the lines of `forward` methods, not of the functions that they call."""

    def __init__(self) -> None:
        super().__init__()
        self._noted: set[fx.Node] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, mode = func(*args, **(kwargs or {})), get_proxy_mode()
        nodes = reversed(mode.tracer.graph.nodes) if mode else ()
        for node in itertools.takewhile(lambda each: each not in self._noted, nodes):
            frames = ((f.f_code.co_filename, n) for f, n in traceback.walk_stack(sys._getframe()))
            node.meta["stack_trace"] = _own_line(frames)
            self._noted.add(node)
        return result


class _Root(nn.Module):
    def __init__(self, module: nn.Module, call: Callable[[], tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.module, self.call = module, call

    def forward(self) -> tuple[Tensor, ...]:
        return self.call()


def capture(module: nn.Module, call: Callable[[Tracer], Mapping[str, Tensor]]) -> Program:
    """`call` runs the module, which is on the CPU and in evaluation mode, and gives the outputs."""
    tracer, names = Tracer(), list[str]()

    def traced() -> tuple[Tensor, ...]:
        with _NotingLines():
            outputs = call(tracer)
        names.extend(outputs)
        return *outputs.values(), *(tensor for tensor, _, _ in tracer.marks)

    with (
        tracing(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        exported = torch.export.export(_Root(module, traced), (), strict=False)
        if len(exported.graph.nodes) > MAX_NODES:
            raise Error(f"the module has more operators than the limit of {MAX_NODES}")
        if _writes_to_shared(exported.graph_module, True):
            exported = exported.run_decompositions({})
        reader = _Reader(exported, len(names), tracer)
    outputs = dict(zip(names, reader.results, strict=False))
    ports = {n: emit(Port(False), x, like=x).node for n, x in outputs.items()}
    return Program(ports, reader.given, {})


@contextmanager
def tracing() -> Iterator[None]:
    """Turns PyTorch's pages on what it cannot trace into a line that names the module's own."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Error:
        raise
    except Exception as error:  # a stranger's module may raise anything
        frames = traceback.extract_tb(error.__traceback__)
        line = _own_line((each.filename, each.lineno or 0) for each in reversed(frames))
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
        if "DataDependent" in type(error).__name__ or "data-dependent" in reason:
            reason = "a shape or a branch depends on a tensor's values"
        raise Error(
            f"the module cannot be traced ({reason}){f', at {line}' if line else ''}"
        ) from error
    finally:
        logging.disable(level)


class _Reader:
    """Goes through an exported graph with Values for its inputs."""

    def __init__(self, exported: Any, count: int, tracer: Tracer) -> None:
        self.given: dict[str, Node] = {}
        self._made: dict[object, Node] = {}
        self._weights: dict[fx.Node, frozenset[str]] = {}
        self._same: dict[object, Any] = {}
        marked = list(exported.graph.nodes)[-1].args[0][count:]
        self._marks = dict(zip(map(_original, marked), tracer.marks, strict=True))
        state, inputs = exported.state_dict | exported.constants, []
        for node, spec in zip(
            exported.graph.nodes, exported.graph_signature.input_specs, strict=False
        ):
            inputs.append(state[spec.target].detach())
            self._weights[node] = frozenset([spec.target.removeprefix("module.")])
        self.results = self._read(exported.graph_module, inputs)[:count]

    def _read(self, module: fx.GraphModule, inputs: Iterable[Any]) -> Any:
        values, given = dict[fx.Node, Any](), iter(inputs)
        for node in self._live(module.graph):
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                values[node] = getattr(module, str(node.target))
            elif node.op == "output":
                return fx.map_arg(node.args[0], values.__getitem__)
            else:
                own = frozenset().union(*(self._weights.get(n, ()) for n in node.all_input_nodes))
                with coming_from(origin := _origin(node, own), self._made):
                    values[node] = self._value(node, values, origin)
                if not isinstance(values[node], Value):
                    self._weights[node] = own

    def _value(self, node: fx.Node, values: dict[fx.Node, Any], origin: Origin) -> Any:
        like, name, given = self._marks.get(node, (None, "", None))
        if given is not None:
            self.given[name] = emit(given, like=blank(like.shape, like.dtype), name=name).node  # type: ignore[union-attr]
            return Value(self.given[name])
        args: Any
        kwargs: Any
        value: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        op: Any = node.target
        kind = operator_name(op)
        if op is operator.getitem:
            value = op(*args)
        elif kind in ("wrap_with_autocast", "wrap_with_set_grad_enabled"):
            first = next(n for n, each in enumerate(args) if isinstance(each, fx.GraphModule))
            for inner, outer in zip(args[first].graph.nodes, node.args[first + 1 :], strict=False):
                self._weights[inner] = self._weights.get(outer, frozenset())  # type: ignore[arg-type]
            value = self._read(args[first], args[first + 1 :])
        elif not isinstance(op, torch._ops.OpOverload):
            raise refusal(kind, origin)
        elif op.namespace == "fastbev" and kind in (*CUT, "live_seen", "warp_seen"):
            value = emit(op, *args)
        elif (key := (op, identities(args), identities(kwargs.values()), *kwargs)) in self._same:
            value = self._same[key][0]  # so a part that is called twice on one input runs once
        else:
            try:
                value = _wrapped(node, lowered(op, args, dict(kwargs)))
                self._same[key] = value, args, kwargs  # which keeps the constants' ids theirs
            except (RuntimeError, TypeError) as error:
                varying = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {
                    *op.tags
                }
                raise refusal(
                    kind, origin, "it depends on a tensor's values" if varying else ""
                ) from error
        if not name:
            return value
        pixels = value.movedim(1, -1)
        return emit(Port(True), pixels, like=pixels, name=name).movedim(-1, 1)

    @staticmethod
    def _live(graph: fx.Graph) -> list[fx.Node]:
        """Assertions and whatever else no output needs are left out."""
        live = set()
        for node in reversed(graph.nodes):
            if node.op in ("output", "placeholder") or node in live:
                live |= {node, *node.all_input_nodes}
        return [node for node in graph.nodes if node in live]


def _wrapped(node: fx.Node, value: Any) -> Any:
    """Small integers are held in int32, where they would not overflow as they do in the module."""
    dtype: Any = getattr(node.meta.get("val"), "dtype", None)
    if not isinstance(value, Value) or dtype not in lowering.SMALL:
        return value
    read = {getattr(each.meta.get("val"), "dtype", dtype) for each in node.all_input_nodes}
    if operator_name(node.target).strip("_") not in _OVERFLOWING and read <= {dtype, torch.bool}:
        return value
    limits = torch.iinfo(dtype)
    return (value - limits.min) % 2**limits.bits + limits.min


def _original(copy: Any) -> fx.Node:
    node: Any = copy.args[0]
    while (
        operator_name(node.target) in ("to", "contiguous")
        and node.meta["val"].dtype == node.args[0].meta["val"].dtype
    ):
        node = node.args[0]
    return node  # type: ignore[no-any-return]


def _writes_to_shared(module: fx.GraphModule, outermost: bool) -> bool:
    """Whether an operator works in place on memory that is read later under another name."""
    nodes = list(module.graph.nodes)
    places, memory, last_read = (
        {n: k for k, n in enumerate(nodes)},
        dict[Any, Any](),
        dict[Any, int](),
    )
    shared = any(
        _writes_to_shared(each, False)
        for each in module.children()
        if isinstance(each, fx.GraphModule)
    )
    for node in nodes:
        schema, name = getattr(node.target, "_schema", None), operator_name(node.target)
        views = (
            name == "getitem"
            or "dropout" in name
            or (schema and any(r.alias_info for r in schema.returns))
        )
        root = memory[node] = (
            memory.get(node.args[0], node) if views and isinstance(node.args[0], fx.Node) else node
        )
        if schema is not None and schema.is_mutable:
            if root.op == "placeholder" and outermost:
                raise refusal(name, _origin(node), "it changes the module's state: use `history`")
            plain = name.endswith("_") and not node.kwargs.get("out")
            shared |= not plain or root.op == "placeholder" or last_read.get(root, 0) > places[node]
        last_read[root] = max([last_read.get(root, 0), *(places[user] for user in node.users)])
    return shared


def _origin(node: fx.Node, weights: frozenset[str] = frozenset()) -> Origin:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    path = paths[-1] if paths else ""
    line = node.meta.get("stack_trace") or ""
    return Origin(line, path.removeprefix("module").removeprefix("."), weights)


def _own_line(frames: Iterable[tuple[str, int]]) -> str:
    """The first, from the innermost out, that is in no library of ours or of PyTorch's."""
    for file, number in frames:
        if not file.startswith(_LIBRARIES) and "contextlib" not in file:
            return f"{file}:{number}: {linecache.getline(file, number).strip()}"
    return ""
