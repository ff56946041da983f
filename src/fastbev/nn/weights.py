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
    with torch.device("meta"):
        model = build()
    wanted = model.state_dict()
    if missing := [name for name in wanted if name not in weights]:
        raise Error(f"it lacks {_some(missing)}")
    if extra := [name for name in weights if name not in wanted]:
        raise Error(f"the model has no place for {_some(extra)}")
    copies = {}
    for name, like in wanted.items():
        weight = weights[name]
        if weight.shape != like.shape:
            raise Error(f"{name} has shape {tuple(weight.shape)}, expected {tuple(like.shape)}")
        if like.is_floating_point() and not weight.is_floating_point():
            raise Error(f"{name} is {weight.dtype}, expected floating point")
        dtype = torch.float32 if like.is_floating_point() else like.dtype
        copies[name] = weight.detach().to(dtype, copy=True).contiguous()
        if not copies[name].isfinite().all():
            raise Error(f"{name} holds values that are not finite")
    model.load_state_dict(copies, assign=True)
    return model.eval()


def _some(names: Sequence[str]) -> str:
    first = names[0] if names[0].isprintable() else checks.shown(names[0])
    return first + (f" and {len(names) - 1} more" if len(names) > 1 else "")
