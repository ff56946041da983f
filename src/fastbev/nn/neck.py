"""A backbone's four maps, merged into the ones that the view transforms read."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastbev.nn.layers import ConvNorm, conv, enlarged


class Neck(nn.Module):
    """Gives `width` channels at stride 8, then `fine_width` at stride 4 or the same map again."""

    def __init__(self, in_widths: Sequence[int], width: int, fine_width: int = 0) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(ConvNorm(w, width, 1, activate=False) for w in in_widths[1:])
        self.merge = ConvNorm(width, width, 3)
        self.detail = _Detail(in_widths[0], width, fine_width) if fine_width else None

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        levels = [lateral(each) for lateral, each in zip(self.laterals, maps[1:], strict=True)]
        merged = levels[-1]
        for level in reversed(levels[:-1]):
            merged = level + enlarged(merged, level)
        merged = self.merge(merged)
        return merged, merged if self.detail is None else self.detail(maps[0], merged)


class _Detail(nn.Module):
    """Each coarse pixel predicts its four fine ones, to which the backbone's detail is added."""

    def __init__(self, fine_width: int, coarse_width: int, width: int) -> None:
        super().__init__()
        self.lateral, self.quarters = conv(fine_width, width, 1), conv(coarse_width, 4 * width, 1)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        quarters = self.quarters(coarse).movedim(1, -1).unflatten(-1, (2, -1)).transpose(2, 3)
        spread = quarters.reshape(len(fine), *fine.shape[2:], -1).movedim(-1, 1)
        return torch.relu_(self.norm(self.lateral(fine) + spread))
