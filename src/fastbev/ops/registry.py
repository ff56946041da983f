"""What torch operators refer to by name: kernel functions, and native plans.

Kernel functions are listed here without torch, and `torch_gradients` registers the list. A plan
has a key, since an operator can take a string but not an object.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from fastbev import _native
from fastbev.errors import Error

Handle = TypeVar("Handle", _native.Plan, _native.SplatPlan)


class Operator(NamedTuple):
    name: str
    kernel: Callable[..., Any]
    arguments: str
    returns: str
    into: str  # the arguments before `out` of the operator NAME_into, if there is one


OPERATORS: list[Operator] = []

_alive: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_cells: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_kept: dict[str, Any] = {}


def operator(
    arguments: str, returns: str = "Tensor", into: str = "", name: str = ""
) -> Callable[[Callable[..., Any]], Operator]:
    """Lists a kernel function under this schema, and by default under its own name."""

    def listed(kernel: Callable[..., Any]) -> Operator:
        OPERATORS.append(Operator(name or kernel.__name__, kernel, arguments, returns, into))
        return OPERATORS[-1]

    return listed


def share(key: str, plan: Handle, cells: Any = None) -> Handle:
    """The one native plan that serves everything with the content that `key` stands for."""
    plan = cast(Handle, _alive.setdefault(key, plan))
    _cells.setdefault(plan, cells)
    return plan


def find(key: str) -> Any:
    plan = _alive.get(key)
    if plan is None:
        raise Error(
            f"no plan has the key {key!r}: build or load the Plan that this graph was made with"
        )
    return plan


def cells(key: str) -> Any:
    """Those of a SplatPlan."""
    return _cells[find(key)]


def keep(key: str) -> None:
    """Holds a plan until the process ends, for graphs that use it but cannot own it."""
    _kept[key] = find(key)
