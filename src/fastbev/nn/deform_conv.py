"""Modulated deformable convolution (DCNv2)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastbev.nn import grid_sampling
from fastbev.nn.backends import SamplingModule
from fastbev.nn.tensors import constant

TAPS = 9


class DeformConv(SamplingModule):
    """A 3x3 convolution, padded by 1 and with no bias, whose taps move and fade.

    `conv_offset` predicts (row, column) offsets for the nine taps, then their nine mask logits.
    """

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.stride = stride
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, 3, 3))
        self.conv_offset = nn.Conv2d(in_channels, 3 * TAPS, 3, stride, padding=1)
        nn.init.kaiming_normal_(self.weight, mode="fan_out", nonlinearity="relu")
        for parameter in self.conv_offset.parameters():
            nn.init.zeros_(parameter)

    def forward(self, maps: Tensor) -> Tensor:
        batch, channels, height, width = maps.shape
        predicted = self.conv_offset(maps).permute(0, 2, 3, 1)
        maps = maps.to(predicted.dtype)  # autocast's type, where it is on
        locations = self._locations(predicted[..., : 2 * TAPS], height, width)
        mask = predicted[..., 2 * TAPS :].float().sigmoid()
        if self.backend == "grid_sample":
            # Its planar result suits the weight as it is stored, with no transposing pass.
            grid = (2 * locations - 1).flatten(1, 2).transpose(1, 2).contiguous()
            taps = grid_sampling.sample(maps.contiguous(), grid)
            mask = mask.flatten(1, 2).transpose(1, 2).contiguous()
            taps = (taps * mask[:, None]).to(maps.dtype)
            kernel = self.weight.flatten(1).t().expand(batch, -1, -1)
            result = torch.bmm(taps.flatten(1, 2).transpose(1, 2), kernel)
        else:
            taps = self.deform(
                maps.permute(0, 2, 3, 1).reshape(batch, height * width, 1, channels),
                [(height, width)],
                locations.reshape(batch, -1, 1, 1, 1, 2),
                mask.reshape(batch, -1, 1, 1, 1),
            )
            kernel = self.weight.permute(0, 2, 3, 1).flatten(1)
            result = functional.linear(taps.reshape(batch, -1, TAPS * channels), kernel)
        return result.reshape(*predicted.shape[:3], -1).permute(0, 3, 1, 2)

    def _locations(self, offsets: Tensor, height: int, width: int) -> Tensor:
        """Offsets (B, h, w, 18) to (u, v) in 0..1 of the input, float32 (B, h, w, 9, 2)."""
        steps = torch.arange(TAPS, device=offsets.device)
        rows = torch.arange(0, height, self.stride, dtype=torch.float32, device=offsets.device)
        columns = torch.arange(0, width, self.stride, dtype=torch.float32, device=offsets.device)
        u = offsets[..., 1::2] + (columns[:, None] + (steps % 3 - 0.5))
        v = offsets[..., 0::2] + (rows[:, None, None] + (steps // 3 - 0.5))
        return torch.stack([u, v], dim=-1) / constant((width, height), offsets.device)
