"""Native plans by key, since a torch operator can take a string but not an object."""

import weakref
from typing import Any, TypeVar, cast

from fastbev import _native
from fastbev.errors import Error

Handle = TypeVar("Handle", _native.Plan, _native.SplatPlan)

_alive: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_kept: dict[str, Any] = {}


def share(key: str, plan: Handle) -> Handle:
    """The one native plan that serves everything with the content that `key` stands for."""
    return cast(Handle, _alive.setdefault(key, plan))


def find(key: str) -> Any:
    plan = _alive.get(key)
    if plan is None:
        raise Error(
            f"no plan has the key {key!r}: build or load the Plan that this graph was made with"
        )
    return plan


def keep(key: str) -> None:
    """Holds a plan until the process ends, for graphs that use it but cannot own it."""
    _kept[key] = find(key)
