"""Image features and the last BEV map to this frame's BEV map."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.nn.backends import SamplingModule
from fastbev.nn.bevformer.anchors import Anchors, cell_centres
from fastbev.nn.bevformer.attention import SpatialAttention, TemporalAttention, feedforward
from fastbev.nn.bevformer.can_bus import LENGTH
from fastbev.nn.bevformer.config import BEVFormerConfig
from fastbev.nn.bevformer.history import ego_shift, rotated, without_motion
from fastbev.nn.grid_sampling import LevelShapes
from fastbev.nn.tensors import expect_shape


class EncoderLayer(nn.Module):
    def __init__(self, config: BEVFormerConfig) -> None:
        super().__init__()
        self.temporal = TemporalAttention(config)
        self.spatial = SpatialAttention(config)
        self.feedforward = feedforward(config)
        self.norms = nn.ModuleList(nn.LayerNorm(config.width) for _ in range(3))
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self,
        bev: Tensor,
        position: Tensor,
        maps: Tensor,
        reference: Tensor,
        features: Tensor,
        level_shapes: LevelShapes,
        anchors: Anchors,
    ) -> Tensor:
        bev = self.norms[0](bev + self.dropout(self.temporal(bev + position, maps, reference)))
        bev = self.norms[1](bev + self.dropout(self.spatial(bev, features, level_shapes, anchors)))
        result: Tensor = self.norms[2](bev + self.dropout(self.feedforward(bev)))
        return result


class Encoder(SamplingModule):
    def __init__(self, config: BEVFormerConfig) -> None:
        super().__init__()
        self.config = config
        width, half = config.width, config.width // 2
        self.queries = nn.Parameter(torch.randn(config.rows * config.columns, width))
        self.row_embedding = nn.Parameter(torch.rand(config.rows, half))
        self.column_embedding = nn.Parameter(torch.rand(config.columns, half))
        self.camera_embedding = nn.Parameter(torch.randn(config.cameras, width))
        self.level_embedding = nn.Parameter(torch.randn(config.levels, width))
        self.can_bus_mlp = nn.Sequential(
            nn.Linear(LENGTH, half), nn.ReLU(), nn.Linear(half, width), nn.ReLU()
        )
        self.can_bus_norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))

    def forward(
        self,
        levels: Sequence[Tensor],
        anchors: Anchors,
        can_bus: Tensor,
        history: Tensor | None = None,
        has_history: Tensor | None = None,
    ) -> Tensor:
        """Levels (B, N, C, h, w) to (B, C, rows, columns). See `BEVFormer.forward` for the rest."""
        self._check(levels, anchors, can_bus, history, has_history)
        if self.backend == "grid_sample":
            anchors = anchors.rebatched()
        anchors = anchors._replace(
            positions=anchors.positions.expand(len(can_bus), -1, -1, -1, -1),
            seen=anchors.seen.expand(len(can_bus), -1, -1),
        )
        config, batch = self.config, len(levels[0])
        can_bus = can_bus.float()
        if history is None:
            can_bus = without_motion(can_bus)
        elif has_history is not None:
            can_bus = torch.where(has_history[:, None], can_bus, without_motion(can_bus))
        motion = self.can_bus_norm(self.can_bus_mlp(can_bus.to(self.queries.dtype)))
        bev: Tensor = self.queries + motion[:, None]

        remembered = None
        if history is not None:
            past = rotated(config, history.flatten(2).transpose(1, 2).to(bev.dtype), can_bus)
            remembered = torch.stack([past, bev], dim=1)
        centres = cell_centres(config, bev.device).expand(batch, -1, -1)
        shifted = centres + ego_shift(config, can_bus)[:, None]
        reference = torch.stack([shifted, shifted if config.revision == "rev2022" else centres], 2)

        position, features = self.position(), self._embedded(levels)
        level_shapes = [(level.shape[3], level.shape[4]) for level in levels]
        for layer in self.layers:
            # With a history every layer reads the same two maps; without, its own input twice.
            maps = bev[:, None].expand(-1, 2, -1, -1) if remembered is None else remembered
            if remembered is not None and has_history is not None:
                maps = torch.where(has_history[:, None, None, None], maps, bev[:, None])
            bev = layer(bev, position, maps, reference, features, level_shapes, anchors)
        return bev.transpose(1, 2).reshape(batch, config.width, config.rows, config.columns)

    def position(self) -> Tensor:
        """The positional encoding (Q, C)."""
        columns = self.column_embedding.expand(self.config.rows, -1, -1)
        rows = self.row_embedding[:, None].expand(-1, self.config.columns, -1)
        return torch.cat([columns, rows], dim=-1).flatten(0, 1)

    def _embedded(self, levels: Sequence[Tensor]) -> Tensor:
        embeddings = self.level_embedding[:, None, None] + self.camera_embedding[:, None]
        maps = [level.flatten(3).transpose(2, 3).to(embeddings.dtype) for level in levels]
        return torch.cat([level + embeddings[index] for index, level in enumerate(maps)], dim=2)

    def _check(
        self,
        levels: Sequence[Tensor],
        anchors: Anchors,
        can_bus: Tensor,
        history: Tensor | None,
        has_history: Tensor | None,
    ) -> None:
        config, cells = self.config, self.config.rows * self.config.columns
        if len(levels) != config.levels:
            raise Error(f"got {len(levels)} levels of features, expected {config.levels}")
        batch = len(levels[0])
        for index, level in enumerate(levels):
            expect_shape(f"level {index}", level, batch, config.cameras, config.width, "h", "w")
        views = (1 if len(anchors.seen) == 1 else batch, config.cameras, cells)
        expect_shape("anchors.positions", anchors.positions, *views, config.anchors, 2)
        expect_shape("anchors.seen", anchors.seen, *views)
        expect_shape("can_bus", can_bus, batch, LENGTH)
        for name, tensor in (("anchors.positions", anchors.positions), ("can_bus", can_bus)):
            if tensor.dtype not in (torch.float32, torch.float64):
                raise Error(f"{name} is {tensor.dtype}, but geometry needs float32")
        if history is not None:
            expect_shape("history", history, batch, config.width, config.rows, config.columns)
        if has_history is not None:
            expect_shape("has_history", has_history, batch)
            if has_history.dtype != torch.bool:
                raise Error(f"has_history is {has_history.dtype}, expected torch.bool")
        given = {"anchors": anchors.positions, "can_bus": can_bus, "history": history}
        for name, value in (given | {"has_history": has_history, "level 0": levels[0]}).items():
            if value is not None and value.device != self.queries.device:
                raise Error(f"{name} is on {value.device}, but the model on {self.queries.device}")
