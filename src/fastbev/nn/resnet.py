"""ResNet backbones, under the usual parameter names so that published weights load."""

from typing import Literal

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn
from torch.nn import functional

from fastbev import ops
from fastbev.nn import backends
from fastbev.nn.backends import SamplingModule
from fastbev.nn.layers import constant, conv
from fastbev.nn.settings import Settings

TAPS = 9

Stage = Literal[1, 2, 3, 4]

_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}


class DeformConv(SamplingModule):
    """DCNv2: a 3x3 convolution, padded by 1 and with no bias, whose taps move and fade.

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
            taps = backends.sample(maps.contiguous(), grid)
            mask = mask.flatten(1, 2).transpose(1, 2).contiguous()
            taps = (taps * mask[:, None]).to(maps.dtype)
            kernel = self.weight.flatten(1).t().expand(batch, -1, -1)
            result = torch.bmm(taps.flatten(1, 2).transpose(1, 2), kernel)
        else:
            taps = ops.deform(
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


class ResNetConfig(Settings):
    depth: Literal[18, 34, 50, 101] = 18
    width: int = Field(default=64, ge=1, le=512)  # of the stem; each later stage doubles it
    # The stages to return. Stage s has stride 2 ** (s + 1), and later ones are not built.
    stages: tuple[Stage, ...] = (1, 2, 3, 4)
    deformable_stages: tuple[Stage, ...] = ()  # where each block's conv2 is DCNv2
    stride_on_1x1: bool = False  # bottlenecks only; true for weights that came from Caffe

    @field_validator("stages")
    @classmethod
    def _rising(cls, stages: tuple[Stage, ...]) -> tuple[Stage, ...]:
        if not stages or list(stages) != sorted(set(stages)):
            raise ValueError(f"got {stages}, expected at least one stage, in rising order")
        return stages


class Block(nn.Module):
    """A basic block or, from depth 50, a bottleneck, whose third convolution widens the result."""

    def __init__(self, config: ResNetConfig, stage: int, channels: int, stride: int) -> None:
        super().__init__()
        self.bottleneck, width = config.depth >= 50, config.width << (stage - 1)
        self.channels = 4 * width if self.bottleneck else width
        first, second = (1, stride) if self.bottleneck and not config.stride_on_1x1 else (stride, 1)
        self.conv1 = _conv(channels, width, first, 1 if self.bottleneck else 3)
        self.bn1 = nn.BatchNorm2d(width)
        conv2 = DeformConv if stage in config.deformable_stages else _conv
        self.conv2, self.bn2 = conv2(width, width, second), nn.BatchNorm2d(width)
        if self.bottleneck:
            self.conv3, self.bn3 = _conv(width, 4 * width, size=1), nn.BatchNorm2d(4 * width)
        self.downsample: nn.Module = nn.Identity()
        if stride != 1 or channels != self.channels:
            shortcut = _conv(channels, self.channels, stride, size=1)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(self.channels))

    def forward(self, maps: Tensor) -> Tensor:
        inner = self.bn2(self.conv2(self.bn1(self.conv1(maps)).relu_()))
        if self.bottleneck:
            inner = self.bn3(self.conv3(inner.relu_()))
        return torch.relu_(inner + self.downsample(maps))


class ResNet(nn.Module):
    """Images (B, 3, H, W) to one map for each of `config.stages`, with `channels` channels."""

    def __init__(self, config: ResNetConfig) -> None:
        super().__init__()
        self.config = config
        self.conv1, self.bn1 = _conv(3, config.width, 2, size=7), nn.BatchNorm2d(config.width)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        channels, produced = config.width, []
        for stage, count in enumerate(_BLOCKS[config.depth][: config.stages[-1]], start=1):
            blocks = nn.Sequential()
            for stride in [1 if stage == 1 else 2] + [1] * (count - 1):
                blocks.append(block := Block(config, stage, channels, stride))
                channels = block.channels
            self.add_module(f"layer{stage}", blocks)
            produced.append(channels)
        self.channels = tuple(produced[stage - 1] for stage in config.stages)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.maxpool(self.bn1(self.conv1(images)).relu_())
        results = []
        for stage in range(1, self.config.stages[-1] + 1):
            maps = getattr(self, f"layer{stage}")(maps)
            if stage in self.config.stages:
                results.append(maps)
        return results


def _conv(in_channels: int, out_channels: int, stride: int = 1, size: int = 3) -> nn.Conv2d:
    layer = conv(in_channels, out_channels, size, stride)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer
