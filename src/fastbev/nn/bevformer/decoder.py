"""A BEV map to class logits and box codes, refined layer by layer."""

import math

import torch
from torch import Tensor, nn

from fastbev.nn.bevformer.attention import ObjectAttention, feedforward
from fastbev.nn.bevformer.config import BEVFormerConfig
from fastbev.nn.tensors import constant, expect_shape

CODE_VALUES = 10
_INITIAL_SCORE = 0.01
_EPSILON = 1e-5
_MAX_LOG_SIZE = math.log(1000)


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

    def forward(self, bev: Tensor, last_only: bool = False) -> tuple[Tensor, Tensor]:
        """(B, C, rows, columns) to the `logits` and `codes` of a Prediction, or of its answer."""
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
            if last_only and layer is not self.layers[-1]:
                continue
            logits.append(classifier(objects))
            codes.append(code)
            centres.append(centre)
        low, high = constant((*config.x, *config.y, *config.z), bev.device).view(3, 2).unbind(1)
        metres, code = low + torch.stack(centres) * (high - low), torch.stack(codes)
        parts = [metres[..., :2], code[..., 2:4], metres[..., 2:], code[..., 5:]]
        return torch.stack(logits).float(), torch.cat(parts, dim=-1)


def best_boxes(logits: Tensor, codes: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """One layer's (B, queries, ...) to the best rows (B, count, 9), scores and labels.

    The rows are the original's: old mmdet3d boxes in the lidar frame, here at most 1 km long. A
    query can appear once for each class.
    """
    classes = logits.shape[2]
    best, index = logits.float().flatten(1).topk(min(count, logits.shape[1] * classes))
    code = codes.float().take_along_dim((index // classes)[..., None], dim=1)
    x, y, _, _, z, _, sin, cos, vx, vy = code.unbind(-1)
    width, length, _, height = code[..., 2:6].clamp(max=_MAX_LOG_SIZE).exp().unbind(-1)
    columns = [x, y, z - height / 2, width, length, height, sin.atan2(cos), vx, vy]
    return torch.stack(columns, dim=-1), best.sigmoid(), index % classes


def _classifier(config: BEVFormerConfig) -> nn.Sequential:
    width = config.width
    last = nn.Linear(width, len(config.classes))
    nn.init.constant_(last.bias, math.log(_INITIAL_SCORE / (1 - _INITIAL_SCORE)))
    first, second = ([nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU()] for _ in range(2))
    return nn.Sequential(*first, *second, last)


def _regressor(width: int) -> nn.Sequential:
    first, second = ([nn.Linear(width, width), nn.ReLU()] for _ in range(2))
    return nn.Sequential(*first, *second, nn.Linear(width, CODE_VALUES))
