"""Native plans by key, since a torch operator can take a string but not an object."""

import weakref

from fastbev import _native
from fastbev.errors import Error

_alive: weakref.WeakValueDictionary[str, _native.Plan] = weakref.WeakValueDictionary()
_kept: dict[str, _native.Plan] = {}


def share(plan: _native.Plan) -> tuple[str, _native.Plan]:
    """The plan's key, and the one native plan that serves everything with that content."""
    key = f"{plan.checksum:016x}"
    return key, _alive.setdefault(key, plan)


def find(key: str) -> _native.Plan:
    plan = _alive.get(key)
    if plan is None:
        raise Error(
            f"no plan has the key {key!r}: build or load the Plan that this graph was made with"
        )
    return plan


def keep(key: str) -> None:
    """Holds a plan until the process ends, for graphs that use it but cannot own it."""
    _kept[key] = find(key)
