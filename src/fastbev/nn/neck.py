"""A backbone's four maps, merged into the ones that the view transforms read."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastbev.nn.layers import ConvNorm, EnlargedSum, Residual, conv


class Neck(nn.Module):
    """Gives `width` channels at stride 8, then `fine_width` at stride 4 or the same map again."""

    def __init__(
        self, in_widths: Sequence[int], width: int, fine_width: int = 0, blocks: int = 0
    ) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(ConvNorm(w, width, 1, activate=False) for w in in_widths[1:])
        self.sums = nn.ModuleList(EnlargedSum() for _ in in_widths[2:])
        self.merge = ConvNorm(width, width, 3)
        self.blocks = nn.Sequential(*(Residual(width, 3) for _ in range(blocks)))
        self.detail = Detail(in_widths[0], width, fine_width) if fine_width else None

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        levels = [lateral(each) for lateral, each in zip(self.laterals, maps[1:], strict=True)]
        merged = levels[-1]
        for level, add in zip(reversed(levels[:-1]), self.sums, strict=True):
            merged = add(level, merged)
        merged = self.blocks(self.merge(merged))
        return merged, merged if self.detail is None else self.detail(maps[0], merged)


class Detail(nn.Module):
    """Each coarse pixel predicts its four fine ones, to which the backbone's detail is added."""

    def __init__(self, fine_width: int, coarse_width: int, width: int) -> None:
        super().__init__()
        self.lateral, self.quarters = conv(fine_width, width, 1), conv(coarse_width, 4 * width, 1)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        return torch.relu_(self.norm(self.lateral(fine) + spread(self.quarters(coarse))))


def spread(quarters: Tensor) -> Tensor:
    """(B, 4 * C, h, w) to (B, C, 2 * h, 2 * w)."""
    batch, _, rows, columns = quarters.shape
    halves = quarters.permute(0, 2, 3, 1).reshape(batch, rows, columns, 2, -1).transpose(2, 3)
    return halves.reshape(batch, 2 * rows, 2 * columns, -1).permute(0, 3, 1, 2)
