"""Small helpers for forward passes."""

from collections.abc import Sequence

import torch
from torch import Tensor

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
