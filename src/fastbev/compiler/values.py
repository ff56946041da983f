"""Tensors that stand for nodes, so that plain PyTorch code builds and rewrites a Program.

Whatever is done to constants alone is simply computed, which folds it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from fastbev.compiler.program import Node, Origin, Program, flat, mapped, operator_name
from fastbev.errors import Error

# By an ATen operator's name: how it is written in the few that a Program holds. See lowering.py.
RULES: dict[str, Callable[..., Any]] = {}

_origin = ContextVar("origin", default=Origin())  # noqa: B039
_made: ContextVar[dict[object, Node] | None] = ContextVar("made", default=None)


class Value(Tensor):
    node: Node
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, node: Node) -> "Value":
        value: Value = Tensor._make_wrapper_subclass(cls, node.shape, dtype=node.dtype)
        value.node = node
        return value

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Value({self.node.kind}, {self.node.shape}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op._schema.is_mutable and (not isinstance(args[0], Value) or args[0]._is_view()):
            raise RuntimeError(f"{op} writes into memory that has another name")
        result = lowered(op, args, kwargs or {})
        if op._schema.is_mutable:
            args[0].node = result.node
            return args[0]
        if isinstance(result, tuple):
            return result
        return mapped(lambda each: value_of(node_of(each)), [result])[0]  # never the input itself


def value_of(argument: Any) -> Any:
    return Value(argument) if isinstance(argument, Node) else argument


def node_of(argument: Any) -> Any:
    return argument.node if isinstance(argument, Value) else argument


@contextmanager
def coming_from(origin: Origin, made: dict[object, Node] | None = None) -> Iterator[None]:
    """Nodes that are made within have this origin. With `made`, equal ones are made only once."""
    tokens = _origin.set(origin), _made.set(made)
    try:
        yield
    finally:
        _origin.reset(tokens[0])
        _made.reset(tokens[1])


def emit(op: Any, *args: Any, like: Any = None, name: str = "") -> Any:
    """A node of `op`, with the shape and type of `like`, or else of what it gives."""
    if like is None and not any(isinstance(each, Value) for each in flat(args)):
        return op(*args)
    made, args = _made.get(), mapped(node_of, args)
    key = op, name, identities(args)
    if made is not None and key in made:
        return Value(made[key])
    like = op(*mapped(_meta, args)) if like is None else like
    node = Node(op, args, tuple(like.shape), like.dtype, _origin.get(), name)
    if made is not None:
        made[key] = node
    return Value(node)


def blank(shape: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def lowered(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What an ATen operator gives, changing nothing. One with no rule is kept, for `refuse`."""
    name = operator_name(op)
    if op._schema.is_mutable and name.endswith("_") and hasattr(torch.ops.aten, name[:-1]):
        if any(isinstance(each, Value) for each in flat(args)):
            return getattr(torch.ops.aten, name[:-1])(*args, **kwargs).to(args[0].dtype)
        args = args[0].clone(), *args[1:]
    if not any(isinstance(each, Value) for each in flat([*args, *kwargs.values()])):
        if torch.Tag.nondeterministic_seeded in op.tags and name not in RULES:
            raise refusal(name, _origin.get(), "it is random")
        return op(*args, **kwargs)
    for attempt in RULES.get(name), op.decompose, decomposition_table.get(op):
        if attempt is not None and (result := attempt(*args, **kwargs)) is not NotImplemented:
            return result
    return kept(op, *args, **kwargs)


def kept(op: Any, *args: Any, **kwargs: Any) -> Any:
    """As a node that no writer knows, which does no harm unless an output needs it."""
    like = op(
        *mapped(_meta, args), **dict(zip(kwargs, mapped(_meta, kwargs.values()), strict=True))
    )
    unknown = Unknown(operator_name(op))
    args = tuple(each for each in flat([*args, *kwargs.values()]) if isinstance(each, Value))
    if isinstance(like, Tensor):
        return emit(unknown, *args, like=like)
    return [emit(Unknown(unknown.name), *args, like=each) for each in like]


class Unknown:
    def __init__(self, name: str) -> None:
        self.name = name


def refusal(name: str, origin: Origin, reason: str = "") -> Error:
    where = f", at {origin.line}" if origin.line else ""
    return Error(f"the operator {name} cannot be exported{f' ({reason})' if reason else ''}{where}")


def rebuilt(program: Program, rule: Callable[..., Any]) -> Program:
    """Another Program. `rule` takes each node and its new arguments, and gives its new value."""
    new: dict[Node, Any] = {}
    for node in dict.fromkeys([*program.given.values(), *program.nodes]):
        args = mapped(lambda each: new[each] if isinstance(each, Node) else each, node.args)
        with coming_from(node.origin):
            new[node] = node_of(rule(node, *mapped(value_of, args)))
    given = {name: new[node] for name, node in program.given.items() if isinstance(new[node], Node)}
    outputs = {name: new[node] for name, node in program.outputs.items()}
    return replace(program, outputs=outputs, given=given)


def again(node: Node, *args: Any) -> Any:
    """The node with arguments of the same shapes and types, for a rule that changes nothing."""
    constant = isinstance(node.op, torch._ops.OpOverload) and not any(
        isinstance(each, Value) for each in flat(args)
    )
    return emit(node.op, *args, like=None if constant else node, name=node.name)


def _meta(argument: Any) -> Any:
    return (
        blank(argument.shape, argument.dtype) if isinstance(argument, Tensor | Node) else argument
    )


def identities(args: Iterable[Any]) -> tuple[Any, ...]:
    """Equal for arguments that are sure to be the same."""

    def one(each: Any) -> Any:
        if isinstance(each, Tensor):
            return ("at", id(each)) if each.ndim else (each.dtype, repr(each.item()))
        return each if isinstance(each, Node) else repr(each)

    return tuple(
        tuple(map(one, a)) if isinstance(a, list) else one(a) for a in mapped(node_of, args)
    )
