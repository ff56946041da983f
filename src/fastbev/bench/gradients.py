"""Backward passes as forms. Their inputs are the forward pass's, and then its output's gradient."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from fastbev.bench.accuracy import Tolerance
from fastbev.bench.workload import Call, Form, as_is
from fastbev.nn.timing import on_capture_stream

Forward = Callable[..., Tensor]


def backward_form(method: str, label: str, forward: Forward, tolerance: Tolerance) -> Form:
    """Times autograd's pass alone, for the gradients of all inputs."""

    def bind(inputs: Sequence[Tensor]) -> Call:
        leaves = _leaves(inputs)
        with on_capture_stream(inputs[0].device):
            output = forward(*leaves)
        return partial(torch.autograd.grad, output, leaves, inputs[-1], retain_graph=True)

    return Form(method, label, bind, as_is, tolerance, both_passes=partial(both_passes, forward))


def both_passes(forward: Forward, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The output, and then the gradients."""
    leaves = _leaves(inputs)
    output = forward(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, inputs[-1])]


def _leaves(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().requires_grad_() for tensor in inputs[:-1]]
