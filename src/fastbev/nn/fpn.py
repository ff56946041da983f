"""The feature pyramid network."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from fastbev.errors import Error


class FPN(nn.Module):
    """Maps from fine to coarse to as many of `width` channels, then `extra_levels` halvings."""

    def __init__(self, in_channels: Sequence[int], width: int, extra_levels: int = 0) -> None:
        super().__init__()
        strides = [1] * len(in_channels) + [2] * extra_levels
        self.laterals = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in in_channels)
        self.outputs = nn.ModuleList(nn.Conv2d(width, width, 3, s, padding=1) for s in strides)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        if len(maps) != len(self.laterals):
            raise Error(f"the FPN got {len(maps)} maps, expected {len(self.laterals)}")
        merged = [lateral(stage) for lateral, stage in zip(self.laterals, maps, strict=True)]
        for fine in reversed(range(len(merged) - 1)):
            enlarged = functional.interpolate(merged[fine + 1], merged[fine].shape[2:])
            merged[fine] = merged[fine] + enlarged
        levels: list[Tensor] = []
        for index, output in enumerate(self.outputs):
            levels.append(output(merged[index] if index < len(merged) else levels[-1]))
        return levels
