"""A convolution with all that an engine fuses into it, in floating point or symmetric INT8."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

LOWEST, HIGHEST = -128, 127
_LEAST_SCALE = 1e-7  # for a tensor or a channel that is all zeros


def scale_for(limit: Tensor) -> Tensor:
    """The scale at which `limit` is the largest value that fits."""
    return (limit.float() / HIGHEST).clamp(min=_LEAST_SCALE)


def levels(values: Tensor, scale: Tensor, lowest: int = LOWEST) -> Tensor:
    """ONNX's QuantizeLinear, in float32. Ties go to the even integer."""
    return (values.float() / scale).round_().clamp_(lowest, HIGHEST)


class Quantiser(nn.Module):
    """Rounds a map with one scale. The gradient passes straight through, unless it was clipped."""

    scale: Tensor

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones((), device=device))

    def forward(self, maps: Tensor) -> Tensor:
        if maps.requires_grad or maps.dtype == torch.bfloat16:
            # One kernel each way, which reads the scale on the device. It multiplies by the
            # scale's reciprocal, so a near tie may fall otherwise than in an engine.
            scale = self.scale.float()[None]  # with no axis it could be read as a host's number
            zero = torch.zeros_like(scale, dtype=torch.int32)
            return torch.fake_quantize_per_tensor_affine(maps, scale, zero, LOWEST, HIGHEST)
        return levels(maps, self.scale).mul_(self.scale).to(maps.dtype)


class Layer(nn.Conv2d):
    """A convolution, plus an optional residual, then ReLU if `relu`.

    With `int8` it rounds its input and its weights, and with `rounds_residual` that too. Its own
    result is added unrounded, so that convolution, sum and ReLU make one kernel.
    """

    scales: Tensor  # of the weights, for each output
    chosen: Tensor  # the two flags as they are stored; reading them would wait for the device

    def __init__(
        self, name: str, weight: Tensor, bias: Tensor | None, window: Sequence[Any], groups: int
    ) -> None:
        """`window` is the stride, the padding and the dilation."""
        stride, padding, dilation = map(tuple, window)
        size: Any = tuple(weight.shape[2:])
        super().__init__(groups, groups, size, stride, padding, dilation, groups, device="meta")
        self.name, self.relu, self.int8, self.rounds_residual = name, False, False, False
        self.source, self.shortcut = Quantiser(weight.device), Quantiser(weight.device)
        self.register_buffer("chosen", torch.zeros(2, device=weight.device))
        self.set_weights(weight, bias)

    @property
    def window(self) -> tuple[Any, Any, Any]:
        return self.stride, self.padding, self.dilation

    def set_weights(self, weight: Tensor, bias: Tensor | None) -> None:
        self.out_channels, self.in_channels = len(weight), weight.shape[1] * self.groups
        self.weight = nn.Parameter(weight.clone(memory_format=torch.channels_last), False)
        self.bias = None if bias is None else nn.Parameter(bias.clone(), False)
        self.register_buffer("scales", torch.ones(len(weight), device=weight.device))

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.int8:
            input = self.source(input)
            if residual is not None and self.rounds_residual:
                residual = self.shortcut(residual)
        operands: list[Any] = [input, self._weight(), self.bias]
        dtype = self.weight.dtype
        if mixed := torch.is_autocast_enabled(input.device.type):
            wide = None
        else:  # few processors have float16 arithmetic, and a GPU also sums in float32
            wide = torch.float32 if input.is_cpu else dtype
        operands = [each if each is None or mixed else each.to(wide) for each in operands]
        maps = functional.conv2d(operands[0], operands[1], operands[2], *self.window, self.groups)
        maps = maps if mixed else maps.to(dtype)
        if residual is not None:
            maps = maps + residual.to(maps.dtype)
        return maps.relu_() if self.relu else maps

    def choose(self, int8: bool, rounds_residual: bool = True) -> None:
        self.int8, self.rounds_residual = int8, rounds_residual
        self.chosen.copy_(torch.tensor([int8, rounds_residual]))

    def fit_scales(self) -> None:
        self.scales.copy_(scale_for(self.weight.detach().abs().amax((1, 2, 3))))

    def weight_levels(self) -> Tensor:
        return levels(self.weight.detach(), self.scales[:, None, None, None], -HIGHEST)

    def rounded_weight(self) -> Tensor:
        return self.weight_levels().mul_(self.scales[:, None, None, None]).to(self.weight.dtype)

    def _weight(self) -> Tensor:
        if not self.int8:
            return self.weight
        if self.weight.requires_grad and torch.is_grad_enabled():
            return self.rounded_weight() + (self.weight - self.weight.detach())
        return self.rounded_weight()

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self.int8, self.rounds_residual = map(bool, self.chosen.tolist())
