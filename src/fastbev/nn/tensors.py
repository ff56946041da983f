"""Small helpers for forward passes."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CellType, FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fastbev.errors import Error

T = TypeVar("T")


def constant(values: Sequence[float], device: torch.device) -> Tensor:
    """A float32 vector filled on the device.

    `torch.tensor` would wait for a copy from the host, and `Module.half` would round a buffer.
    """
    return torch.stack([torch.full((), v, dtype=torch.float32, device=device) for v in values])


def expect_shape(name: str, tensor: object, *shape: int | str) -> None:
    """Raises unless `tensor` has this shape. A string names an axis of any size but 0."""
    if not isinstance(tensor, Tensor):
        raise Error(f"{name} is of type {type(tensor).__name__}, expected a torch tensor")
    if tensor.ndim != len(shape) or not all(
        size > 0 if isinstance(wanted, str) else size == wanted
        for size, wanted in zip(tensor.shape, shape, strict=True)
    ):
        expected = ", ".join(map(str, shape))
        raise Error(f"{name} has shape {tuple(tensor.shape)}, expected ({expected})")


def planes(maps: Tensor) -> Tensor:
    """A view of a pipeline's (N, h, w, C) as PyTorch's (N, C, h, w)."""
    return maps.permute(0, 3, 1, 2)


def pixels(maps: Tensor) -> Tensor:
    """The inverse of `planes`."""
    return maps.permute(0, 2, 3, 1)


def copied(original: T) -> T:
    """A deep copy whose modules' hooks and lambdas act on the copy, and not on the original."""
    memo: dict[int, Any] = {}
    result = copy.deepcopy(original, memo)

    def moved(cell: CellType) -> CellType:
        known = cell != CellType() and id(cell.cell_contents) in memo
        return CellType(memo[id(cell.cell_contents)]) if known else cell

    for part in (each for each in memo.values() if isinstance(each, nn.Module)):
        tables: Any = vars(part), part._forward_hooks, part._forward_pre_hooks
        for table, key, old in [(t, *item) for t in tables for item in t.items()]:
            if isinstance(old, FunctionType) and old.__closure__:
                cells = tuple(map(moved, old.__closure__))
                new = FunctionType(old.__code__, old.__globals__, None, old.__defaults__, cells)
                new.__kwdefaults__, new.__dict__ = old.__kwdefaults__, old.__dict__
                table[key] = new
    return result


class Call(NamedTuple):
    arguments: tuple[Any, ...]
    result: Any
    times: int  # that the module has been called


@contextmanager
def recorded(modules: Mapping[str, nn.Module | None]) -> Iterator[dict[str, Call]]:
    """Gives the last call of each module that is not None, under the same name."""
    calls: dict[str, Call] = {}

    def record(name: str, _module: nn.Module, arguments: Any, result: Any) -> None:
        calls[name] = Call(arguments, result, calls[name].times + 1 if name in calls else 1)

    with ExitStack() as hooks:
        for name, module in modules.items():
            if module is not None:
                hooks.enter_context(module.register_forward_hook(partial(record, name)))
        yield calls
