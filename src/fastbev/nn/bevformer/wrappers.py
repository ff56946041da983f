"""BEVFormer behind the interface of every model: as published, on any backbone, and slimmed."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from fastbev.errors import Error
from fastbev.geometry import Grid, Rig, builtin_rig
from fastbev.nn.backbones import FPN, Normalise, make_backbone
from fastbev.nn.bev_encoder import aligned
from fastbev.nn.bevformer import queries
from fastbev.nn.bevformer.config import LENGTH, MOVE, TURN, BEVFormerConfig
from fastbev.nn.bevformer.model import BEVFormer
from fastbev.nn.bevformer.transformer import Decoder, Encoder
from fastbev.nn.config import DecoderConfig, ReducedBEVFormerConfig
from fastbev.nn.interface import Decoded, Model, Outputs, Targets, TrainableModel, check_frame
from fastbev.nn.layers import ConvNorm, channels_last, expect_shape
from fastbev.nn.preprocessing import Normaliser, image_of
from fastbev.nn.resnet import ResNetConfig
from fastbev.nn.rigs import Cropping, Window
from fastbev.nn.segmentation import SegmentationHead, segmentation_loss
from fastbev.nn.slim_decoder import HEAD_PARTS, SlimHeads
from fastbev.ops import Calibration
from fastbev.ops.calibration import require_calibration

_HEIGHTS = (-0.5, 3.0)  # of box centres; the anchors keep half a metre inside
_MAP_WIDTH = 64


class QueryHeads(Model):
    """The losses and decoding of BEVFormer's decoder, and of any map head beside it."""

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


class ImportedBEVFormer(QueryHeads):
    """A published BEVFormer behind the interface of every model.

    It takes whole images, and resizes them on the device. It predicts no map.
    A published checkpoint records no rig, so none is refused, and `rig` is only a stand-in.
    """

    def __init__(self, network: BEVFormer) -> None:
        super().__init__()
        self.config = config = network.config
        self.classes, self.map_classes, self.history_seconds = config.classes, (), 0.5
        self.lidar_position = config.lidar_position
        cameras = builtin_rig()
        self.rig = Rig(cameras.cameras[: config.cameras])
        self.cropping = Cropping(Window(cameras[0].width, cameras[0].height), self.rig, True)
        (at_x, at_y, _), cell = config.lidar_position, (config.y[1] - config.y[0]) / config.rows
        left = at_y - config.x[0]
        along_x = at_x + config.y[0], at_x + config.y[1]
        self.grid = Grid(along_x, (left - cell * config.columns, left), cell)
        self.preprocess = Normaliser(config.preprocessing)
        self.anchors = queries.LiveAnchors(config)
        self.network = network

    def encode(
        self,
        images: Tensor,
        calibration: Calibration,
        history: Tensor | None = None,
        now_from_before: Tensor | None = None,
        has_history: Tensor | None = None,
        can_bus: Tensor | None = None,
    ) -> Outputs:
        """`can_bus` is (B, 18), from `can_bus_vector`. Without it, only the motion is known."""
        require_calibration(calibration)
        check_frame(images, calibration, calibration.image_shape)
        if can_bus is None:
            if history is not None and now_from_before is None:
                raise Error("a history needs now_from_before, the motion since its frame")
            can_bus = motion_as_can_bus(len(images), now_from_before, images.device)
        inputs, anchors = self.preprocess(images), self.anchors(calibration, images.device)
        expect_shape("images", inputs, "B", self.config.cameras, 3, *anchors.input_shape)
        levels = self.network.features(inputs)
        bev = self.network.encoder(levels, anchors, can_bus, history, has_history)
        return Outputs(bev, queries.in_grid_layout(bev), {})

    def predict(self, encoded: Outputs) -> Outputs:
        logits, codes = self.network.decoder(queries.in_model_layout(encoded.bev))
        heads = {"logits": logits, "codes": queries.codes_in_ego(self.config, codes)}
        return encoded._replace(heads=heads)

    def stages(self) -> dict[str, nn.Module]:
        first = {"preprocess": self.preprocess, "anchors": self.anchors}
        return first | dict(self.network.named_children())

    def input_rig(self, rig: Rig, any_rig: bool = False) -> Rig:
        return self._ordered(rig)

    def prepare(self, images: Mapping[str, NDArray[np.uint8]], rig: Rig) -> NDArray[np.uint8]:
        return np.stack([image_of(camera, images) for camera in self._ordered(rig)])

    def _ordered(self, rig: Rig) -> Rig:
        """nuScenes's cameras go in the published order, and others stay in their own."""
        rig = super()._ordered(rig)
        named = {camera.name.lower().removeprefix("cam_"): camera for camera in rig}
        whole = len(rig) == len(self.rig) or not self._every_camera
        if whole and len(self.rig) == self.config.cameras and set(self.rig.names) <= set(named):
            rig = Rig(named[name] for name in self.rig.names)
        self.config.require_cameras(rig)
        if len({(camera.width, camera.height) for camera in rig}) > 1:
            raise Error("the cameras' images differ in size: pad them, or use bevformer.Detector")
        return rig


def motion_as_can_bus(batch: int, now_from_before: Tensor | None, device: torch.device) -> Tensor:
    """As if the world's axes were those of the vehicle now."""
    can_bus = torch.zeros(batch, LENGTH, device=device)
    can_bus[:, 3:7] = 1
    if now_from_before is not None:
        expect_shape("now_from_before", now_from_before, batch, 4, 4)
        can_bus[:, MOVE] = -now_from_before[:, :3, 3]
        can_bus[:, TURN] = -now_from_before[:, 1, 0].atan2(now_from_before[:, 0, 0]).rad2deg()
    return can_bus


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


class ReducedBEVFormer(QueryHeads, TrainableModel):
    """BEVFormer's encoder and decoder on any backbone, with a map head, to be trained afresh.

    Its history is aligned by `warp` and it takes no CAN data, so any BEV augmentation works.
    """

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
        else:
            history = has_history = None
        check_frame(images, calibration, (self.config.input.height, self.config.input.width))
        maps = self.backbone(self.preprocess(images, self.encoder.queries))
        levels = [level.unflatten(0, images.shape[:2]) for level in self.neck(maps[1:])]
        anchors = self.anchors(calibration, images.device)
        still = torch.zeros(len(images), LENGTH, device=images.device)
        bev = queries.in_grid_layout(self.encoder(levels, anchors, still, history, has_history))
        return Outputs(bev, bev, {})

    def predict(self, encoded: Outputs) -> Outputs:
        logits, codes = self.decoder(channels_last(queries.in_model_layout(encoded.bev)))
        heads = {"logits": logits, "codes": queries.codes_in_ego(self.layout, codes)}
        if self.segmentation is not None:
            heads["segmentation"] = self.segmentation(encoded.bev)
        return encoded._replace(heads=heads)


class SlimReducedConfig(ReducedBEVFormerConfig):
    kind: Literal["slim_reduced_bevformer"] = "slim_reduced_bevformer"  # type: ignore[assignment]
    decoder: DecoderConfig = DecoderConfig()


class SlimImportedConfig(BEVFormerConfig):
    kind: Literal["slim_bevformer"] = "slim_bevformer"  # type: ignore[assignment]
    decoder: DecoderConfig = DecoderConfig()
    cells: int = Field(default=50, ge=8, le=2048)  # of the heads' grid, along the ego frame's x


class SlimReducedBEVFormer(SlimHeads, ReducedBEVFormer):  # type: ignore[misc]
    """The encoder's features are resized from the queries' cells to `grid`."""

    config: SlimReducedConfig


class SlimImportedBEVFormer(SlimHeads, ImportedBEVFormer):
    """It takes what its teacher takes: whole images, and CAN data."""

    config: SlimImportedConfig

    def __init__(self, config: SlimImportedConfig) -> None:
        super().__init__(BEVFormer(config))
        del self.network.decoder
        x, y = self.grid.x, self.grid.y
        self.grid: Grid = Grid(x, y, (x[1] - x[0]) / config.cells)
        self._add_heads(config.width)

    def stages(self) -> dict[str, nn.Module]:
        heads = {name: part for name, part in self.named_children() if name in HEAD_PARTS[:-1]}
        return super().stages() | heads
