"""Units that round what they read, with Q/DQ where TensorRT fuses it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastbev.nn.deploy.units import Block, Fixed, Summed, Unit, finished
from fastbev.nn.quant.rounding import (
    HIGHEST,
    Quantiser,
    exported_weight,
    exporting,
    levels,
    scale_for,
)


class Int8Unit(Unit):
    """A unit in INT8 if `int8`, and otherwise in floating point.

    It rounds its input and its weights, and with `rounds_residual` the shortcut. Its own result is
    added unrounded, so that convolution, sum and ReLU make one kernel.
    """

    scales: Tensor  # of the weights, for each output
    chosen: Tensor  # `int8` as it is stored; reading it would wait for the device
    integers: Tensor | None  # once deployed

    def __init__(self, unit: Unit, rounds_residual: bool = False) -> None:
        super().__init__(unit, unit.weight, unit.bias, unit.relu)
        device = unit.weight.device
        self.source = Quantiser(device)
        self.shortcut = Quantiser(device) if rounds_residual else None
        self.register_buffer("scales", torch.ones(self.out_channels, device=device))
        self.register_buffer("chosen", torch.zeros((), device=device))
        self.register_buffer("integers", None)
        self.int8, self.deployed = False, False

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.deployed:  # opset 17 quantises float32 alone, so that is what lies between units
            input = _as(input, self.weight.dtype)
            residual = None if residual is None else _as(residual, self.weight.dtype)
        if self.int8:
            input = self.source(input)
            if residual is not None and self.shortcut is not None:
                residual = self.shortcut(residual)
        settings: Any = self.stride, self.padding, self.dilation, self.groups
        maps = functional.conv2d(input, self._weight(), self.bias, *settings)
        maps = finished(maps, residual, self.relu)
        return _as(maps, torch.float32) if self.deployed else maps

    def choose(self, int8: bool) -> None:
        self.int8 = int8
        self.chosen.fill_(int8)

    def fit_scales(self) -> None:
        self.scales.copy_(scale_for(self.weight.detach().abs().amax((1, 2, 3))))

    def weight_levels(self) -> Tensor:
        return levels(self.weight.detach(), self.scales[:, None, None, None], -HIGHEST)

    def rounded_weight(self) -> Tensor:
        return self.weight_levels().mul_(self.scales[:, None, None, None]).to(self.weight.dtype)

    def deploy(self) -> None:
        """Gives the weights the types that they have in a graph."""
        if self.int8:
            self.integers = self.weight_levels().to(torch.int8).contiguous()
            self.weight.data = self.rounded_weight()
        else:
            self.half()
        self.deployed = True

    def _weight(self) -> Tensor:
        if self.integers is not None and exporting():
            return exported_weight(self.integers, self.scales)
        if self.deployed or not self.int8:
            return self.weight
        if self.weight.requires_grad and torch.is_grad_enabled():
            return self.rounded_weight() + (self.weight - self.weight.detach())
        return self.rounded_weight()

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self.int8 = bool(self.chosen)


class Joined(nn.Module):
    """A `Summed` as one convolution again, for maps that can share a scale."""

    def __init__(self, summed: Summed) -> None:
        super().__init__()
        parts = [unit for unit in summed.units if isinstance(unit, Unit)]
        weight = torch.cat([unit.weight for unit in parts], dim=1)
        self.unit = Unit(parts[-1], weight, parts[-1].bias, parts[-1].relu)

    def forward(self, *maps: Tensor, total: Tensor | None = None) -> Tensor:
        whole = torch.cat([_as(each, maps[-1].dtype) for each in maps], dim=1)
        result: Tensor = self.unit(whole, total)
        return result


def swap_units(module: nn.Module) -> None:
    for name, child in module.named_children():
        if type(child) is Unit:
            setattr(module, name, Int8Unit(child, isinstance(module, Block) and name == "last"))
        else:
            swap_units(child)


def quantisable(module: nn.Module) -> dict[str, Int8Unit]:
    """By name. Units of constants are left out, since an engine works those out once."""
    constant = {part.unit for part in module.modules() if isinstance(part, Fixed)}
    named = module.named_modules()
    return {n: unit for n, unit in named if isinstance(unit, Int8Unit) and unit not in constant}


def _as(maps: Tensor, dtype: torch.dtype) -> Tensor:
    """The tracer would record even a cast that does nothing."""
    return maps if maps.dtype == dtype else maps.to(dtype)
