"""The whole network."""

from typing import NamedTuple

from numpy.typing import ArrayLike
from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.geometry.boxes import from_old_mmdet3d, transform_boxes
from fastbev.metrics import Detections
from fastbev.nn.bevformer.anchors import Anchors, lidar_mount
from fastbev.nn.bevformer.config import BEVFormerConfig
from fastbev.nn.bevformer.decoder import Decoder, best_boxes
from fastbev.nn.bevformer.encoder import Encoder
from fastbev.nn.fpn import FPN
from fastbev.nn.resnet import ResNet
from fastbev.nn.tensors import expect_shape


class Prediction(NamedTuple):
    """In the lidar frame. Every decoder layer predicts, for training; the last is the answer."""

    bev: Tensor  # (B, C, rows, columns), channels-last; the next frame's history
    logits: Tensor  # float32 (layers, B, queries, classes)
    # float32 (layers, B, queries, 10): x, y, ln width, ln length, z, ln height, the sine and
    # cosine of old mmdet3d's yaw, vx, vy. x, y and z are the centre, in metres.
    codes: Tensor


class BEVFormer(nn.Module):
    """It keeps no state and changes no input. In evaluation mode, samples are independent."""

    def __init__(self, config: BEVFormerConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = ResNet(config.backbone)
        self.neck = FPN(self.backbone.channels, config.width, config.extra_levels)
        self.encoder = Encoder(config)
        self.decoder = Decoder(config)

    def forward(
        self,
        images: Tensor,
        anchors: Anchors,
        can_bus: Tensor,
        history: Tensor | None = None,
        has_history: Tensor | None = None,
    ) -> Prediction:
        """One frame.

        images: (B, N, 3, H, W), from `config.preprocessing`.
        can_bus: (B, 18) float32, from `can_bus_vector`.
        history: the last frame's `bev`, or None on a first frame.
        has_history: (B,) bool, for a batch in which only some samples have a history.
        """
        if not isinstance(anchors, Anchors):
            raise Error(f"anchors is of type {type(anchors).__name__}, expected Anchors")
        expect_shape("images", images, "B", self.config.cameras, 3, *anchors.input_shape)
        bev = self.encoder(self.features(images), anchors, can_bus, history, has_history)
        return Prediction(bev, *self.decoder(bev))

    def features(self, images: Tensor) -> list[Tensor]:
        """(B, N, 3, H, W) to the pyramid's levels, each (B, N, C, h, w)."""
        expect_shape("images", images, "B", "N", 3, "H", "W")
        weight = next(self.backbone.parameters())
        if not images.is_floating_point():
            raise Error(f"images are {images.dtype}: pass them through config.preprocessing")
        if images.device != weight.device:
            raise Error(f"images are on {images.device}, but the model on {weight.device}")
        levels = self.neck(self.backbone(images.flatten(0, 1).to(weight.dtype)))
        return [level.unflatten(0, images.shape[:2]) for level in levels]

    def detections(
        self, prediction: Prediction, ego_from_lidar: ArrayLike | None = None
    ) -> list[Detections]:
        """Each sample's best boxes in the ego frame, on the host. Nothing is suppressed."""
        mount = lidar_mount(self.config, ego_from_lidar)
        best = best_boxes(prediction.logits[-1], prediction.codes[-1], self.config.detections)
        rows, scores, labels = (part.detach().cpu().numpy() for part in best)
        boxes = transform_boxes(from_old_mmdet3d(rows), mount)
        return [Detections(*each) for each in zip(boxes, scores.astype(float), labels, strict=True)]
