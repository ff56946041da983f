"""The whole network, driving it from a rig, and converting its authors' checkpoints."""

import math
import re
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from fastbev.data import nuscenes
from fastbev.errors import Error
from fastbev.files import PathLike
from fastbev.geometry import Rig, checks, poses
from fastbev.geometry.boxes import from_old_mmdet3d, transform_boxes
from fastbev.geometry.checks import Floats
from fastbev.metrics import Detections
from fastbev.nn.backbones import FPN
from fastbev.nn.bevformer.config import VARIANTS, BEVFormerConfig, CanData, Revision, can_bus_vector
from fastbev.nn.bevformer.queries import Anchors, lidar_mount
from fastbev.nn.bevformer.transformer import Decoder, Encoder, best_boxes
from fastbev.nn.layers import expect_shape, expect_type
from fastbev.nn.preprocessing import ChannelOrder, require_image
from fastbev.nn.resnet import ResNet
from fastbev.nn.weights import read_pth, with_weights

Image = NDArray[Any] | Tensor

_HEAD = r"pts_bbox_head\."
_TRANSFORMER = _HEAD + r"transformer\."
_ENCODER = _TRANSFORMER + r"(encoder\.layers\.\d+)\."
_DECODER = _TRANSFORMER + r"(decoder\.layers\.\d+)\."
_EITHER = _TRANSFORMER + r"((?:en|de)coder\.layers\.\d+)\."

# The start of an official key, and what replaces it. The first match counts.
_RENAMES = (
    (r"img_backbone\.(?=conv1|bn1|layer)", "backbone."),
    (r"img_neck\.lateral_convs\.(\d+)\.conv", r"neck.laterals.\1"),
    (r"img_neck\.fpn_convs\.(\d+)\.conv", r"neck.outputs.\1"),
    (r"img_neck\.", "neck."),
    (_HEAD + r"bev_embedding\.weight", "encoder.queries"),
    (_HEAD + r"positional_encoding\.row_embed\.weight", "encoder.row_embedding"),
    (_HEAD + r"positional_encoding\.col_embed\.weight", "encoder.column_embedding"),
    (_TRANSFORMER + "cams_embeds", "encoder.camera_embedding"),
    (_TRANSFORMER + "level_embeds", "encoder.level_embedding"),
    (_TRANSFORMER + r"can_bus_mlp\.norm", "encoder.can_bus_norm"),
    (_TRANSFORMER + "can_bus_mlp", "encoder.can_bus_mlp"),
    (_ENCODER + r"attentions\.0", r"\1.temporal"),
    (_ENCODER + r"attentions\.1(\.deformable_attention)?", r"\1.spatial"),
    (_DECODER + r"attentions\.0\.attn", r"\1.self_attention"),
    (_DECODER + r"attentions\.1", r"\1.cross_attention"),
    (_EITHER + r"ffns\.0\.layers\.0\.0", r"\1.feedforward.0"),
    (_EITHER + r"ffns\.0\.layers\.1", r"\1.feedforward.3"),
    (_EITHER, r"\1."),
    (_HEAD + r"query_embedding\.weight", "decoder.queries"),
    (_TRANSFORMER + "reference_points", "decoder.reference_points"),
    (_HEAD + "cls_branches", "decoder.classifiers"),
    (_HEAD + "reg_branches", "decoder.regressors"),
)


class Prediction(NamedTuple):
    """A batch's BEV, class logits and box codes.

    In the lidar frame. Every decoder layer predicts, for training; the last is the answer.
    """

    bev: Tensor  # (B, C, rows, columns), channels-last; the next frame's history
    logits: Tensor  # float32 (layers, B, queries, classes)
    # float32 (layers, B, queries, 10): x, y, ln width, ln length, z, ln height, the sine and
    # cosine of old mmdet3d's yaw, vx, vy. x, y and z are the centre, in metres.
    codes: Tensor


class BEVFormer(nn.Module):
    """The published architecture, in plain PyTorch.

    It keeps no state and changes no input. In evaluation mode, samples are independent.
    """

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
        expect_type("anchors", anchors, Anchors, "Anchors")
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


@dataclass(frozen=True, eq=False)
class State:
    """What one frame leaves for the next."""

    bev: Tensor
    world_from_ego: Floats


class Detector:
    """A model bound to one calibration, on the device that the model is on now.

    The rig lists its cameras in the order that the model was trained on. `ego_from_lidar` is for
    a vehicle whose real lidar gave the frame of the training labels, as in nuScenes.
    """

    def __init__(self, model: BEVFormer, rig: Rig, ego_from_lidar: ArrayLike | None = None) -> None:
        expect_type("model", model, BEVFormer, "a BEVFormer")
        expect_type("rig", rig, Rig, "a Rig")
        self.model, self.rig = model, rig
        self._mount = lidar_mount(model.config, ego_from_lidar)
        self._device = model.encoder.queries.device
        self._anchors = Anchors.from_rigs(model.config, [rig], self._device, self._mount)

    @torch.no_grad()
    def step(
        self,
        images: Mapping[str, Image] | Sequence[Image],
        world_from_ego: ArrayLike,
        state: State | None = None,
        can: CanData | None = None,
        order: ChannelOrder = "rgb",
    ) -> tuple[Detections, State]:
        """One frame of (H, W, 3) uint8 images, by name or in the rig's order.

        `state` is the last step's, or None to start a drive. It is ignored after a jump too long
        for the two grids to overlap.
        """
        config = self.model.config
        if self.model.training:
            raise Error("the model is in training mode: call model.eval()")
        expect_type("state", state, State | None, "a State or None")
        pose = checks.read_only(poses.rigid("world_from_ego", world_from_ego))
        reach = math.hypot(config.x[1] - config.x[0], config.y[1] - config.y[0])
        if state and math.dist(pose[:3, 3], state.world_from_ego[:3, 3]) > reach:
            state = None
        can_bus = can_bus_vector(pose, state.world_from_ego if state else None, can)
        prediction = self.model(
            config.preprocessing(self._uploaded(images), order),
            self._anchors,
            torch.from_numpy(can_bus[None]).to(self._device, torch.float32),
            state.bev if state else None,
        )
        return self.model.detections(prediction, self._mount)[0], State(prediction.bev, pose)

    def _uploaded(self, images: Mapping[str, Image] | Sequence[Image]) -> list[Tensor]:
        if isinstance(images, Mapping):
            if missing := [name for name in self.rig.names if name not in images]:
                raise Error(f"there is no image for camera {missing[0]!r}")
            images = [images[name] for name in self.rig.names]
        if not isinstance(images, Sized):
            raise Error(f"images is {checks.shown(images)}, expected one for each camera")
        if len(images) != len(self.rig):
            raise Error(f"got {len(images)} images, but the rig has {len(self.rig)} cameras")
        tensors = []
        for camera, image in zip(self.rig, images, strict=True):
            require_image(camera, image)
            # The copy admits read-only arrays and reversed channels, which torch cannot view.
            tensor = image if isinstance(image, Tensor) else torch.from_numpy(image.copy())
            tensors.append(tensor[None].to(self._device))
        return tensors


@dataclass(frozen=True)
class ImportedCheckpoint:
    model: BEVFormer
    variant: str
    unused_keys: list[str]


def import_checkpoint(path: PathLike, revision: Revision = "rev2022") -> ImportedCheckpoint:
    """The model in an official .pth. No code in the file is run."""
    weights, meta = read_pth(path)
    with checks.about(str(path)):
        return convert(weights, revision, meta.get("CLASSES"))


def convert(
    official: Mapping[str, Tensor], revision: Revision = "rev2022", classes: object = None
) -> ImportedCheckpoint:
    """From an official state dictionary.

    Extra parts, such as another head, are listed as unused. An extra layer inside a part that is
    used is an error, because the result would differ without it.
    """
    names = {key: our_name(key) for key in official}
    weights = {name: official[key] for key, name in names.items() if name}
    variant = _variant(weights, next(iter(official), ""))
    config = VARIANTS[variant].replace(revision=revision, classes=_classes(weights, classes))
    # The original keeps four of these even when it has one level.
    if (levels := weights.get("encoder.level_embedding")) is not None and levels.ndim == 2:
        weights["encoder.level_embedding"] = levels[: config.levels]
    for name in [name for name in weights if name.endswith(".running_var")]:
        # Weights converted from Caffe have no such counter.
        weights.setdefault(name.replace("running_var", "num_batches_tracked"), torch.tensor(0))
    with checks.about(f"its grid is BEVFormer-{variant}'s, but the rest is not"):
        model = with_weights(lambda: BEVFormer(config), weights)
    return ImportedCheckpoint(model, variant, [key for key, name in names.items() if not name])


def our_name(key: str) -> str | None:
    for pattern, replacement in _RENAMES:
        if found := re.match(pattern, key):
            return found.expand(replacement) + key[found.end() :]
    return None


def _variant(weights: Mapping[str, Tensor], first_key: str) -> str:
    queries = weights.get("encoder.queries")
    if queries is None or queries.ndim != 2:
        raise Error(
            "not a BEVFormer checkpoint: it has no pts_bbox_head.bev_embedding.weight "
            f"(its first key is {first_key[:80]!r})"
        )
    for name, config in VARIANTS.items():
        if len(queries) == config.rows * config.columns:
            return name
    known = ", ".join(f"{name} {c.rows} x {c.columns}" for name, c in VARIANTS.items())
    raise Error(f"its grid has {len(queries)} cells, unlike any published BEVFormer ({known})")


def _classes(weights: Mapping[str, Tensor], listed: object) -> tuple[str, ...]:
    """The names that training stored, which a fine-tuned model needs, or else nuScenes's."""
    bias = weights.get("decoder.classifiers.0.6.bias")
    count = len(nuscenes.CLASSES) if bias is None else bias.numel()
    if isinstance(listed, list | tuple) and len(listed) == count:
        return tuple(listed)
    if count != len(nuscenes.CLASSES):
        raise Error(f"it predicts {count} classes, but its meta has no CLASSES to name them")
    return nuscenes.CLASSES
