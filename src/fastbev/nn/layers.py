"""Building blocks of the convolutional models. They keep maps channels-last."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastbev.errors import Error

# A residual branch starts small, so that a deep network begins as a shallow one.
_RESIDUAL_GAIN = 0.25


def conv(in_width: int, out_width: int, size: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    if groups < 1 or in_width % groups or out_width % groups:
        raise Error(f"groups is {groups}, which must divide the widths {in_width} and {out_width}")
    return nn.Conv2d(in_width, out_width, size, stride, size // 2, groups=groups, bias=False)


class ConvNorm(nn.Sequential):
    """Convolution, BatchNorm and, if `activate`, ReLU."""

    def __init__(
        self,
        in_width: int,
        out_width: int,
        size: int,
        stride: int = 1,
        groups: int = 1,
        activate: bool = True,
    ) -> None:
        super().__init__(conv(in_width, out_width, size, stride, groups), nn.BatchNorm2d(out_width))
        if activate:
            self.append(nn.ReLU(inplace=True))


class Residual(nn.Module):
    """A 3x3 convolution in `groups`, then an ungrouped one of `second_size`, added to the input."""

    def __init__(self, width: int, second_size: int, groups: int = 1) -> None:
        super().__init__()
        self.first = ConvNorm(width, width, 3, groups=groups)
        self.second, self.norm = conv(width, width, second_size), nn.BatchNorm2d(width)
        nn.init.constant_(self.norm.weight, _RESIDUAL_GAIN)

    def forward(self, maps: Tensor) -> Tensor:
        return torch.relu_(maps + self.norm(self.second(self.first(maps))))


class Predictor(nn.Conv2d):
    """A 1x1 convolution that starts near `bias`. Inside, it has a multiple of 8 outputs."""

    def __init__(self, in_width: int, biases: list[float]) -> None:
        super().__init__(in_width, len(biases) + -len(biases) % 8, 1)
        self.used = len(biases)
        nn.init.normal_(self.weight, std=0.01)
        self.bias = nn.Parameter(torch.tensor(biases + [0.0] * (-len(biases) % 8)))

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input)[:, : self.used]


class EnlargedSum(nn.Module):
    """A map plus one of half its size, rounded up, which is enlarged by nearest neighbours."""

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        with torch.autocast(coarse.device.type, enabled=False):  # which would work in float32
            enlarged: Tensor = functional.interpolate(coarse, fine.shape[2:])
        return fine + enlarged


def resized(maps: Tensor, shape: Sequence[int]) -> Tensor:
    """Maps (B, C, h, w) over the same ground in `shape` cells, bilinearly."""
    if tuple(map(int, maps.shape[2:])) == tuple(shape):
        return maps
    with torch.autocast(maps.device.type, enabled=False):  # which would work in float32
        result: Tensor = functional.interpolate(maps, tuple(shape), mode="bilinear")
    return result


def joined(*maps: Tensor) -> Tensor:
    """Maps (B or 1, C, h, w) side by side, in the type of the first."""
    first = maps[0]
    rows = [each.to(first.dtype).expand(len(first), -1, -1, -1).movedim(1, -1) for each in maps]
    return torch.cat(rows, dim=-1).movedim(-1, 1)


def normalised(
    weight: Tensor, norm: nn.BatchNorm2d, bias: Tensor | float = 0.0
) -> tuple[Tensor, Tensor]:
    """The float64 weight and bias of a convolution and its BatchNorm in one."""
    assert norm.running_mean is not None
    assert norm.running_var is not None
    gain = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
    shift = (bias - norm.running_mean.double()) * gain + norm.bias.double()
    return weight.double() * gain[:, None, None, None], shift


def channels_last(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)
