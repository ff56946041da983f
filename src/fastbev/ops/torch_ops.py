"""Calls to the operators of `torch.ops.fastbev`. Importing this registers them."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastbev.errors import Error
from fastbev.ops import registry
from fastbev.ops.native import is_recording
from fastbev.ops.standard import STANDARD
from fastbev.ops.torch_gradients import REGISTERED


def call(name: str, arguments: tuple[Any, ...], out: Tensor | None) -> Any:
    learned = out is not None and out.requires_grad
    for each in arguments:
        if isinstance(each, Tensor):
            learned = learned or each.requires_grad
            # torch.library has no forward-mode rules, and silently takes the derivative to be 0.
            if forward_ad.unpack_dual(each).tangent is not None:  # type: ignore[no-untyped-call]
                raise Error(
                    "forward-mode derivatives (jvp) are not supported: use the backward pass"
                )
    if is_recording():
        if torch.onnx.is_in_onnx_export():
            return _for_onnx(name, arguments, out)
        for each in arguments:
            if isinstance(each, str) and each:
                registry.keep(each)
    if out is None:
        return REGISTERED[name](*arguments)
    if learned and torch.is_grad_enabled():
        raise Error("out= cannot carry a gradient: leave it out, or use torch.no_grad()")
    REGISTERED[name + "_into"](*arguments, out)
    return out


def _for_onnx(name: str, arguments: tuple[Any, ...], out: Tensor | None) -> Tensor:
    if out is not None:
        raise Error(f"{name} cannot be exported to ONNX with out=: use its result")
    return STANDARD[name](*arguments)
