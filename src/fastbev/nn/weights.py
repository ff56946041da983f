"""Building a model round weights from a file."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.geometry import checks

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def with_weights(build: Callable[[], AnyModule], weights: Mapping[str, Tensor]) -> AnyModule:
    """The model, in evaluation mode, with float32 copies of exactly the weights that it needs.

    Nothing is allocated until the shapes agree, so a file cannot ask for more than it holds.
    """
    model = fitting(build, weights)
    copies = {}
    for name, like in model.state_dict().items():
        copies[name] = weights[name].detach().to(_dtype(like), copy=True).contiguous()
    model.load_state_dict(copies, assign=True)
    return model.eval()


def fitting(build: Callable[[], AnyModule], weights: Mapping[str, Tensor]) -> AnyModule:
    """The model on the meta device. Raises unless the weights are finite and exactly its own."""
    with torch.device("meta"):
        model = build()
    require_fit(model.state_dict(), weights)
    return model


def require_fit(wanted: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    if missing := [name for name in wanted if name not in weights]:
        raise Error(f"it lacks {_some(missing)}")
    if extra := [name for name in weights if name not in wanted]:
        raise Error(f"the model has no place for {_some(extra)}")
    for name, like in wanted.items():
        weight = weights[name]
        if weight.shape != like.shape:
            raise Error(f"{name} has shape {tuple(weight.shape)}, expected {tuple(like.shape)}")
        if like.is_floating_point() and not weight.is_floating_point():
            raise Error(f"{name} is {weight.dtype}, expected floating point")
        # The extremes show any NaN or infinity, with no mask of the weight's size.
        if not all(each.isfinite() for each in weight.detach().to(_dtype(like)).aminmax()):
            raise Error(f"{name} holds values that are not finite")


def _dtype(like: Tensor) -> torch.dtype:
    return torch.float32 if like.is_floating_point() else like.dtype


def _some(names: Sequence[str]) -> str:
    first = names[0] if names[0].isprintable() else checks.shown(names[0])
    return first + (f" and {len(names) - 1} more" if len(names) > 1 else "")
