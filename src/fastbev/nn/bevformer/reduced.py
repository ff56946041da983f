"""BEVFormer's encoder and decoder on any backbone, with a map head, to be trained afresh."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastbev.nn.backbones import Normalise, make_backbone
from fastbev.nn.bev_encoder import aligned
from fastbev.nn.bevformer import can_bus, queries
from fastbev.nn.bevformer.config import BEVFormerConfig
from fastbev.nn.bevformer.decoder import Decoder
from fastbev.nn.bevformer.encoder import Encoder
from fastbev.nn.config import ReducedBEVFormerConfig
from fastbev.nn.fpn import FPN
from fastbev.nn.interface import Decoded, Outputs, Targets, TrainableModel, check_frame
from fastbev.nn.layers import ConvNorm, channels_last
from fastbev.nn.resnet import ResNetConfig
from fastbev.nn.segmentation import SegmentationHead, segmentation_loss
from fastbev.ops import Calibration

_HEIGHTS = (-0.5, 3.0)  # of box centres; the anchors keep half a metre inside
_MAP_WIDTH = 64


class MapHead(nn.Module):
    """The transformer's coarse cells to logits on the model's grid."""

    def __init__(self, width: int, classes: int, shape: tuple[int, int]) -> None:
        super().__init__()
        self.shape = shape
        self.reduce = ConvNorm(width, _MAP_WIDTH, 3)
        self.head = SegmentationHead(_MAP_WIDTH, classes, multi_branch=False)

    def forward(self, bev: Tensor) -> Tensor:
        fine = functional.interpolate(self.reduce(bev), self.shape, mode="bilinear")
        logits: Tensor = self.head(channels_last(fine))
        return logits


class ReducedBEVFormer(TrainableModel):
    """Its history is aligned by `warp` and it takes no CAN data, so any BEV augmentation works."""

    config: ReducedBEVFormerConfig

    def __init__(self, config: ReducedBEVFormerConfig, backbone: nn.Module | None = None) -> None:
        super().__init__(config)
        self.query_grid = config.grid.replace(cells=config.transformer.cells).build()
        self.layout = layout = BEVFormerConfig(
            classes=config.classes,
            cameras=len(self.rig),
            preprocessing=config.input.preprocessing,
            backbone=ResNetConfig(stages=(2, 3, 4)),  # only the number of levels is read
            dropout=0,
            **config.transformer.model_dump(exclude={"cells"}),
        ).on_grid(self.query_grid, _HEIGHTS)
        self.preprocess = Normalise(config.input)
        self.backbone, widths = make_backbone(config.backbone, config.input, backbone)
        self.neck = FPN(widths[1:], layout.width)
        self.anchors = queries.LiveAnchors(layout)
        self.encoder = Encoder(layout)
        self._add_heads(layout.width)

    def _add_heads(self, bev_width: int) -> None:
        self.decoder = Decoder(self.layout)
        layers, shape = len(self.map_classes), self.grid.shape[1:]
        self.segmentation = MapHead(bev_width, layers, shape) if layers else None

    def encode(
        self,
        images: Tensor,
        calibration: Calibration,
        history: Tensor | None = None,
        now_from_before: Tensor | None = None,
        has_history: Tensor | None = None,
    ) -> Outputs:
        if history is not None and self.history_seconds:
            shape = len(images), self.layout.width, *self.query_grid.shape[1:]
            history = aligned(history, shape, self.query_grid, now_from_before, has_history)
            history = queries.in_model_layout(history)
            encoded = self._encoded(images, calibration, history, has_history)
        else:
            encoded = self._encoded(images, calibration)
        bev = queries.in_grid_layout(encoded)
        return Outputs(bev, bev, {})

    def predict(self, encoded: Outputs) -> Outputs:
        logits, codes = self.decoder(channels_last(queries.in_model_layout(encoded.bev)))
        heads = {"logits": logits, "codes": queries.codes_in_ego(self.layout, codes)}
        if self.segmentation is not None:
            heads["segmentation"] = self.segmentation(encoded.bev)
        return encoded._replace(heads=heads)

    def loss(self, outputs: Outputs, targets: Targets) -> dict[str, Tensor]:
        heads = outputs.heads
        losses = queries.query_losses(heads["logits"], heads["codes"], self.grid, targets)
        if self.map_classes:
            # Detection is counted once for each layer, and would drown the map.
            loss = segmentation_loss(heads["segmentation"], targets.segmentation)
            losses["segmentation"] = len(heads["logits"]) * loss
        return losses | {"total": torch.stack(list(losses.values())).sum()}

    def decode(self, outputs: Outputs) -> Decoded:
        heads = outputs.heads
        found = queries.best_queries(heads["logits"], heads["codes"], self.config.detections)
        nothing = outputs.bev.new_zeros(len(outputs.bev), 0, *self.grid.shape[1:])
        return Decoded(*found, heads.get("segmentation", nothing).detach().float().sigmoid())

    def _first_history(self, images: Tensor, calibration: Calibration) -> Tensor:
        return queries.in_grid_layout(self._encoded(images, calibration))

    def _encoded(
        self,
        images: Tensor,
        calibration: Calibration,
        history: Tensor | None = None,
        has_history: Tensor | None = None,
    ) -> Tensor:
        check_frame(images, calibration, (self.config.input.height, self.config.input.width))
        maps = self.backbone(self.preprocess(images, self.encoder.queries))
        levels = [level.unflatten(0, images.shape[:2]) for level in self.neck(maps[1:])]
        anchors = self.anchors(calibration, images.device)
        still = torch.zeros(len(images), can_bus.LENGTH, device=images.device)
        bev: Tensor = self.encoder(levels, anchors, still, history, has_history)
        return bev
