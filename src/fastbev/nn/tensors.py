"""Small helpers for forward passes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastbev.errors import Error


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
