"""BEVFormer's transformer: deformable attention, the encoder with its history, and the decoder.

The last BEV map is aligned with this frame by turning it, and then sampling it with a shift.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastbev import ops
from fastbev.errors import Error
from fastbev.nn import backends
from fastbev.nn.backends import LevelShapes, SamplingModule, rows_at
from fastbev.nn.bevformer.config import HEADING, LENGTH, MOVE, TURN, BEVFormerConfig
from fastbev.nn.bevformer.queries import Anchors, best_codes, cell_centres
from fastbev.nn.detection import CODE_VALUES, MAX_LOG_SIZE
from fastbev.nn.layers import constant, expect_shape

_INITIAL_SCORE = 0.01
_EPSILON = 1e-5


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
        deform = backends.deform if self.backend == "grid_sample" else ops.deform
        sampled = deform(self._values(maps), [self.grid_shape] * count, locations, weights)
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
        if self.backend == "grid_sample":
            rebatch = anchors.rebatch or backends.Rebatch.of(anchors.seen)
            sampled = backends.deform_cameras(
                values, level_shapes, anchors.positions, rebatch, offsets, weights, anchors.listed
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


def without_motion(can_bus: Tensor) -> Tensor:
    """(B, 18) as on a first frame."""
    entry = torch.arange(LENGTH, device=can_bus.device)
    return torch.where((entry < MOVE.stop) | (entry == TURN), 0, can_bus)


def ego_shift(config: BEVFormerConfig, can_bus: Tensor) -> Tensor:
    """The motion to the right and forward (B, 2), as fractions of the grid."""
    x, y, _ = can_bus[:, MOVE].unbind(-1)
    sin, cos = can_bus[:, HEADING].sin(), can_bus[:, HEADING].cos()
    right = (x * sin - y * cos) / (config.x[1] - config.x[0])
    forward = (x * cos + y * sin) / (config.y[1] - config.y[0])
    return torch.stack([right, forward], dim=-1)


def rotation_source(config: BEVFormerConfig, can_bus: Tensor) -> Tensor:
    """The old cell that each cell (B, Q) is copied from, or -1 for none."""
    cell_x = (config.x[1] - config.x[0]) / config.columns
    cell_y = (config.y[1] - config.y[0]) / config.rows
    pivot_x, pivot_y = config.pivot or (-config.x[0] / cell_x, -config.y[0] / cell_y)
    degrees = can_bus[:, TURN, None, None]
    # Wrapped first, since float32 radians near 2 pi are coarse enough to pick other cells.
    turn = (degrees - 360 * (degrees / 360).round()) * (math.pi / 180)
    sin, cos = turn.sin(), turn.cos()
    x = torch.arange(config.columns, dtype=torch.float32, device=turn.device) + (0.5 - pivot_x)
    y = torch.arange(config.rows, dtype=torch.float32, device=turn.device) + (0.5 - pivot_y)
    column = (x * cos - y[:, None] * sin * (cell_y / cell_x) + pivot_x).floor()
    row = (x * sin * (cell_x / cell_y) + y[:, None] * cos + pivot_y).floor()
    inside = (column >= 0) & (column < config.columns) & (row >= 0) & (row < config.rows)
    return torch.where(inside, row.long() * config.columns + column.long(), -1).flatten(1)


def rotated(config: BEVFormerConfig, history: Tensor, can_bus: Tensor) -> Tensor:
    """History (B, Q, C) turned by nearest neighbour, with zeros where it has nothing."""
    source = rotation_source(config, can_bus)
    return torch.where(source[..., None] >= 0, rows_at(history, source.clamp(min=0)), 0)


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


class DecoderLayer(nn.Module):
    def __init__(self, config: BEVFormerConfig) -> None:
        super().__init__()
        self.self_attention = nn.MultiheadAttention(
            config.width, config.heads, config.dropout, batch_first=True
        )
        self.cross_attention = ObjectAttention(config)
        self.feedforward = feedforward(config)
        self.norms = nn.ModuleList(nn.LayerNorm(config.width) for _ in range(3))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, objects: Tensor, position: Tensor, bev: Tensor, reference: Tensor) -> Tensor:
        placed = objects + position
        attended, _ = self.self_attention(placed, placed, objects, need_weights=False)
        objects = self.norms[0](objects + self.dropout(attended))
        attended = self.cross_attention(objects + position, bev, reference)
        objects = self.norms[1](objects + self.dropout(attended))
        result: Tensor = self.norms[2](objects + self.dropout(self.feedforward(objects)))
        return result


class Decoder(nn.Module):
    def __init__(self, config: BEVFormerConfig) -> None:
        super().__init__()
        self.config = config
        # Each row is a query's position, then its content.
        self.queries = nn.Parameter(torch.randn(config.queries, 2 * config.width))
        self.reference_points = nn.Linear(config.width, 3)
        nn.init.xavier_uniform_(self.reference_points.weight)
        layers = range(config.decoder_layers)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in layers)
        self.classifiers = nn.ModuleList(_classifier(config) for _ in layers)
        self.regressors = nn.ModuleList(_regressor(config.width) for _ in layers)

    def forward(self, bev: Tensor) -> tuple[Tensor, Tensor]:
        """(B, C, rows, columns) to the `logits` and `codes` of a Prediction."""
        config = self.config
        expect_shape("bev", bev, "B", config.width, config.rows, config.columns)
        bev = bev.flatten(2).transpose(1, 2)
        position, objects = self.queries.expand(len(bev), -1, -1).chunk(2, dim=-1)
        reference = self.reference_points(position).float().sigmoid()
        logits, codes, centres = [], [], []
        for layer, classifier, regressor in zip(
            self.layers, self.classifiers, self.regressors, strict=True
        ):
            objects = layer(objects, position, bev, reference[..., :2])
            code = regressor(objects).float()
            step = torch.cat([code[..., :2], code[..., 4:5]], dim=-1)
            centre = (reference.logit(_EPSILON) + step).sigmoid()
            # As in the original, a layer's loss does not move the centres of the layers before.
            reference = centre.detach()
            logits.append(classifier(objects))
            codes.append(code)
            centres.append(centre)
        low, high = constant((*config.x, *config.y, *config.z), bev.device).view(3, 2).unbind(1)
        metres, code = low + torch.stack(centres) * (high - low), torch.stack(codes)
        parts = [metres[..., :2], code[..., 2:4], metres[..., 2:], code[..., 5:]]
        return torch.stack(logits).float(), torch.cat(parts, dim=-1)


def best_boxes(logits: Tensor, codes: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """One layer's (B, queries, ...) to the best rows (B, count, 9), scores and labels.

    The rows are the original's: old mmdet3d boxes in the lidar frame, here at most 1 km long.
    """
    code, scores, labels = best_codes(logits.float(), codes.float(), count)
    x, y, _, _, z, _, sin, cos, vx, vy = code.unbind(-1)
    width, length, _, height = code[..., 2:6].clamp(max=MAX_LOG_SIZE).exp().unbind(-1)
    columns = [x, y, z - height / 2, width, length, height, sin.atan2(cos), vx, vy]
    return torch.stack(columns, dim=-1), scores, labels


def _classifier(config: BEVFormerConfig) -> nn.Sequential:
    width = config.width
    last = nn.Linear(width, len(config.classes))
    nn.init.constant_(last.bias, math.log(_INITIAL_SCORE / (1 - _INITIAL_SCORE)))
    first, second = ([nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU()] for _ in range(2))
    return nn.Sequential(*first, *second, last)


def _regressor(width: int) -> nn.Sequential:
    first, second = ([nn.Linear(width, width), nn.ReLU()] for _ in range(2))
    return nn.Sequential(*first, *second, nn.Linear(width, CODE_VALUES))
