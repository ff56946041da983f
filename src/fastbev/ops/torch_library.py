"""Registration of `torch.ops.fastbev` operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from fastbev.errors import Error

_library = torch.library.Library("fastbev", "FRAGMENT")  # type: ignore[no-untyped-call]


def operator(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    remember: Callable[..., None] | None = None,
    gradient: Callable[..., Any] | None = None,
) -> None:
    """Defines an operator for every device. `torch.library.custom_op` costs more on each call."""
    name = f"fastbev::{schema.partition('(')[0]}"
    torch.library.define(
        name, schema[schema.index("(") :], lib=_library, tags=(torch.Tag.pt2_compliant_tag,)
    )
    torch.library.impl(name, "default", run, lib=_library)
    torch.library.register_fake(name, fake, lib=_library)
    if gradient is not None:
        torch.library.register_autograd(name, gradient, setup_context=remember, lib=_library)


def require_no_gradient(*tensors: torch.Tensor) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise Error("out= cannot carry a gradient: leave it out, or use torch.no_grad()")


def require_no_tangent(tensor: torch.Tensor) -> None:
    # torch.library has no forward-mode rules, and silently takes the derivative to be zero.
    if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
        raise Error("forward-mode derivatives (jvp) are not supported: use the backward pass")
