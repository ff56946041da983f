"""Checks and conversions that the drop-ins share."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.ops.native import require_array


def require_tensor(name: str, value: object, *axes: int | str, like: Tensor | None = None) -> None:
    """A name stands for an axis of any size."""
    if not isinstance(value, Tensor):
        raise Error(f"{name} is a {type(value).__name__}, expected a torch tensor")
    if value.ndim != len(axes) or any(
        size != axis
        for size, axis in zip(value.shape, axes, strict=True)
        if not isinstance(axis, str)
    ):
        expected = ", ".join(map(str, axes))
        raise Error(f"{name} has shape {tuple(value.shape)}, expected ({expected})")
    require_array(name, value, ("",) * len(axes), like)


def require_fixed(function: str, **geometry: Tensor) -> None:
    """Geometry that is being learned would otherwise stay where it was, with no sign."""
    for name, value in geometry.items():
        if torch.is_grad_enabled() and value.requires_grad:
            raise Error(f"{function} has no gradient for {name}: detach it")


def on_host(value: Any) -> Any:
    """Sizes come as numbers, lists or tensors. Reading one from a GPU waits for it."""
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        return value.tolist()
    return [on_host(each) for each in value] if isinstance(value, (list, tuple)) else value


def sizes(name: str, value: Any, count: int) -> list[int]:
    listed = on_host(value)
    if not (
        isinstance(listed, list)
        and len(listed) == count
        and all(isinstance(size, (int, torch.SymInt)) and size >= 0 for size in listed)
    ):
        raise Error(f"{name} is {checks.shown(listed)}, expected {count} whole numbers from 0 up")
    return listed


def below(indices: Tensor, axis: int, limits: Sequence[int]) -> Tensor:
    """Whether all entries along `axis` are from 0 up to their limits. NaN is not."""
    # One at a time: reducing so short an axis is slow, and a tensor of limits needs an upload.
    entries = indices.unbind(axis)
    inside = reduce(torch.minimum, entries) >= 0
    for index, limit in zip(entries, limits, strict=True):
        inside &= index < limit
    return inside
