"""BEVFormer's three kinds of deformable attention, and its feed-forward block."""

import math

import torch
from torch import Tensor, nn

from fastbev import ops
from fastbev.nn import grid_sampling
from fastbev.nn.backends import SamplingModule
from fastbev.nn.bevformer.anchors import Anchors
from fastbev.nn.bevformer.config import BEVFormerConfig
from fastbev.nn.grid_sampling import LevelShapes
from fastbev.nn.tensors import constant


class _Attention(SamplingModule):
    def __init__(self, config: BEVFormerConfig, query_width: int, levels: int, points: int) -> None:
        super().__init__()
        self.grid_shape = (config.rows, config.columns)
        self.taps = (config.heads, levels, points)
        self.sampling_offsets = nn.Linear(query_width, 2 * math.prod(self.taps))
        self.attention_weights = nn.Linear(query_width, math.prod(self.taps))
        self.value_proj = nn.Linear(config.width, config.width)
        self.output_proj = nn.Linear(config.width, config.width)
        for projection in (self.value_proj, self.output_proj):
            nn.init.xavier_uniform_(projection.weight)
            nn.init.zeros_(projection.bias)
        for parameter in (self.sampling_offsets.weight, *self.attention_weights.parameters()):
            nn.init.zeros_(parameter)
        # Each head starts by looking along a direction of its own, a pixel further for each point.
        angles = torch.arange(config.heads) * (math.tau / config.heads)
        directions = torch.stack([angles.cos(), angles.sin()], dim=-1)[:, None, None]
        with torch.no_grad():
            rays = directions * torch.arange(1, points + 1)[:, None]
            self.sampling_offsets.bias.view(*self.taps, 2).copy_(rays)

    def _values(self, maps: Tensor) -> Tensor:
        values: Tensor = self.value_proj(maps).reshape(*maps.shape[:-1], self.taps[0], -1)
        return values

    def _offsets(self, queries: Tensor) -> Tensor:
        offsets: Tensor = self.sampling_offsets(queries).reshape(*queries.shape[:2], *self.taps, 2)
        return offsets

    def _weights(self, queries: Tensor, among: int) -> Tensor:
        """(B, Q, M, L, P) in float32, with each run of `among` summing to 1."""
        logits: Tensor = self.attention_weights(queries).reshape(*queries.shape[:2], -1, among)
        return logits.softmax(-1, dtype=torch.float32).reshape(*queries.shape[:2], *self.taps)

    def _read_bev(self, maps: Tensor, queries: Tensor, reference: Tensor) -> Tensor:
        """The mean over maps (B, L * cells, C) of samples round reference (B, Q, L, 2)."""
        _, count, points = self.taps
        cell = constant([1 / size for size in self.grid_shape[::-1]], queries.device)
        locations = torch.addcmul(reference[:, :, None, :, None], self._offsets(queries), cell)
        weights = self._weights(queries, points)
        sampled = self.deform(self._values(maps), [self.grid_shape] * count, locations, weights)
        result: Tensor = self.output_proj(sampled if count == 1 else sampled / count)
        return result


class TemporalAttention(_Attention):
    """Each cell reads two BEV maps: the history and the present."""

    def __init__(self, config: BEVFormerConfig) -> None:
        super().__init__(config, 2 * config.width, 2, config.temporal_points)

    def forward(self, queries: Tensor, maps: Tensor, reference: Tensor) -> Tensor:
        """queries (B, Q, C), maps (B, 2, Q, C), reference (B, Q, 2, 2) in 0..1 of the grid."""
        return self._read_bev(maps.flatten(1, 2), torch.cat([maps[:, 0], queries], -1), reference)


class SpatialAttention(_Attention):
    """Each cell reads the cameras that see it, round its anchors."""

    def __init__(self, config: BEVFormerConfig) -> None:
        super().__init__(config, config.width, config.levels, config.spatial_points)

    def forward(
        self,
        queries: Tensor,
        features: Tensor,
        level_shapes: LevelShapes,
        anchors: Anchors,
    ) -> Tensor:
        """queries (B, Q, C), features (B, N, the pixels of every level, C)."""
        values, offsets = self._values(features), self._offsets(queries)
        weights = self._weights(queries, self.taps[1] * self.taps[2])
        if (listed := anchors.listed) is not None:
            sampled = grid_sampling.deform_listed(values, level_shapes, listed, offsets, weights)
        elif self.backend == "grid_sample":
            rebatch = anchors.rebatch or grid_sampling.Rebatch.of(anchors.seen)
            sampled = grid_sampling.deform_cameras(
                values, level_shapes, anchors.positions, rebatch, offsets, weights
            )
        else:
            sampled = ops.deform_cameras(
                values, level_shapes, anchors.positions, anchors.seen, offsets, weights
            )
        result: Tensor = self.output_proj(sampled)
        return result


class ObjectAttention(_Attention):
    """Each object query reads the BEV map round its reference point."""

    def __init__(self, config: BEVFormerConfig) -> None:
        super().__init__(config, config.width, 1, config.decoder_points)

    def forward(self, queries: Tensor, bev: Tensor, reference: Tensor) -> Tensor:
        """queries (B, Q, C), bev (B, cells, C), reference (B, Q, 2) in 0..1 of the grid."""
        return self._read_bev(bev, queries, reference[:, :, None])


def feedforward(config: BEVFormerConfig) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(config.width, config.feedforward_width),
        nn.ReLU(inplace=True),
        nn.Dropout(config.dropout),
        nn.Linear(config.feedforward_width, config.width),
    )
