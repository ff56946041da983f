"""The few modules that a folded network is made of. An engine or a quantiser swaps them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastbev.nn.layers import channels_last


class Unit(nn.Conv2d):
    """A convolution, plus an optional residual, then ReLU if `relu`. It is padded as `like` is."""

    def __init__(
        self, like: nn.Conv2d, weight: Tensor, bias: Tensor | None, relu: bool = False
    ) -> None:
        super().__init__(like.groups, like.groups, 1, groups=like.groups, device="meta")
        self.out_channels, self.in_channels = len(weight), weight.shape[1] * like.groups
        self.kernel_size, self.stride = like.kernel_size, like.stride
        self.padding, self.dilation, self.relu = like.padding, like.dilation, relu
        self.weight = _frozen(channels_last(weight))
        self.bias = None if bias is None else _frozen(bias)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return finished(super().forward(input), residual, self.relu)


class Shifted(nn.Module):
    """Any other convolution, with the bias, residual and ReLU of a unit."""

    def __init__(self, conv: nn.Module, bias: Tensor) -> None:
        super().__init__()
        self.conv, self.bias = conv, _frozen(bias[:, None, None])

    def forward(self, maps: Tensor, residual: Tensor | None = None) -> Tensor:
        return finished(self.conv(maps) + self.bias, residual, relu=True)


class Block(nn.Module):
    """A residual block, whose last unit adds the shortcut."""

    def __init__(
        self, body: Sequence[nn.Module], last: nn.Module, shortcut: Unit | None = None
    ) -> None:
        super().__init__()
        self.body, self.last = nn.Sequential(*body), last
        self.shortcut = nn.Identity() if shortcut is None else shortcut

    def forward(self, maps: Tensor) -> Tensor:
        result: Tensor = self.last(self.body(maps), self.shortcut(maps))
        return result


class Summed(nn.Module):
    """A convolution of maps side by side, as one unit for each, so that they are never joined.

    `weights` are the parts of the whole's weight, in the order in which the maps are given.
    """

    def __init__(self, whole: Unit, weights: Sequence[Tensor]) -> None:
        super().__init__()
        *first, last = weights
        self.units = nn.ModuleList(Unit(whole, weight, None) for weight in first)
        self.units.append(Unit(whole, last, whole.bias, whole.relu))

    def forward(self, *maps: Tensor, total: Tensor | None = None) -> Tensor:
        for unit, each in zip(self.units, maps, strict=True):
            total = unit(each, total)
        assert total is not None
        return total


class Fixed(nn.Module):
    """A unit's result for a constant map. That is smaller to store, and an engine works it out."""

    maps: Tensor

    def __init__(self, unit: Unit, maps: Tensor) -> None:
        super().__init__()
        self.unit = unit
        self.register_buffer("maps", maps)

    def forward(self) -> Tensor:
        result: Tensor = self.unit(self.maps)
        return result


class DoubledSum(nn.Module):
    """`layers.EnlargedSum` with a whole factor, which is all that some accelerators take."""

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        doubled: Tensor = functional.interpolate(coarse, scale_factor=2.0)
        rows, columns = map(int, fine.shape[2:])
        return fine + (doubled[:, :, :rows, :columns] if rows % 2 or columns % 2 else doubled)


def finished(maps: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    """What a unit does after its convolution, in place."""
    if residual is not None:
        maps = maps.add_(residual)
    return maps.relu_() if relu else maps


def _frozen(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values.detach().to(torch.float32, copy=True), requires_grad=False)
