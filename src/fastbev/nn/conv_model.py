"""The convolutional model: backbone, view transforms, BEV encoder, slim decoder and heads."""

import torch
from torch import Tensor, nn

from fastbev.nn.backbones import Normalise, make_backbone
from fastbev.nn.bev_encoder import BEVEncoder
from fastbev.nn.config import ConvConfig
from fastbev.nn.detection import DetectionHead, DetectionMaps, decode_boxes
from fastbev.nn.detection_losses import GroupedHeads, detection_losses
from fastbev.nn.image_losses import image_losses
from fastbev.nn.interface import Decoded, Outputs, Targets, TrainableModel, check_frame
from fastbev.nn.layers import joined
from fastbev.nn.neck import Neck
from fastbev.nn.rays import Rays
from fastbev.nn.segmentation import SegmentationHead, segmentation_loss
from fastbev.nn.slim_decoder import SlimDecoder
from fastbev.nn.views import PixelGuesses, ProjectView, SplatView
from fastbev.ops import Calibration

_GROUPED_WEIGHT = 0.25


class ConvModel(TrainableModel):
    config: ConvConfig

    def __init__(self, config: ConvConfig, backbone: nn.Module | None = None) -> None:
        super().__init__(config)
        self.preprocess = Normalise(config.input)
        self.backbone, widths = make_backbone(config.backbone, backbone)
        project, splat, width = config.project, config.splat, config.neck_width
        fine_width = project.channels if project and project.fine else 0
        self.neck = Neck(widths, width, fine_width)
        self.project: ProjectView | None = None
        if project is not None:
            levels = config.grid.build(project.heights)
            self.project = ProjectView(fine_width or width, project.channels, levels)
        self.splat: SplatView | None = None
        if splat is not None:
            classes = len(self.classes) if splat.supervised else 0
            ideal = all(c.lens == "pinhole" and not any(c.distortion) for c in config.rig.cameras)
            self.splat = SplatView(width, splat.channels, self.grid, splat.depths, classes, ideal)
        self.encoder = BEVEncoder(
            sum(view.out_channels for view in (self.project, self.splat) if view),
            self.grid,
            **dict(config.encoder),
            history=config.history_seconds > 0,
        )
        self._add_heads()

    def _add_heads(self) -> None:
        settings, classes, layers = self.config.decoder, len(self.classes), len(self.map_classes)
        width, growth = settings.width, 2 if settings.rich_segmentation else 1
        self.decoder = SlimDecoder(
            self.config.encoder.out_width,
            width,
            self.grid.shape[1:] if settings.spatial_mask else None,
            settings.groups,
            settings.activation,
            growth * width if layers else 0,
        )
        self.detection = DetectionHead(
            width, classes, settings.upsample, settings.separate_centreness
        )
        self.segmentation: SegmentationHead | None = None
        if layers:
            self.segmentation = SegmentationHead(
                growth * width, layers, growth**2 * width, settings.multi_branch, settings.folded
            )
        self.grouped = (
            GroupedHeads(width, classes, layers) if settings.grouped_supervision else None
        )

    def forward(
        self,
        images: Tensor,
        calibration: Calibration,
        history: Tensor | None = None,
        now_from_before: Tensor | None = None,
        has_history: Tensor | None = None,
    ) -> Outputs:
        view, guesses = self._view(images, calibration)
        bev, history = self.encoder(view, history, now_from_before, has_history)
        features = self.decoder(bev)
        heads = _named("", self.detection(features.detection))
        if self.segmentation is not None:
            heads["segmentation"] = self.segmentation(features.segmentation)
        if guesses is not None:
            heads |= {"pixel_depth": guesses.depth, "pixel_objects": guesses.objects}
            heads |= _named("ray_", guesses.rays)
        if self.grouped is not None and self.training:
            maps, heads["grouped_segmentation"] = self.grouped(features.reduced)
            heads |= _named("grouped_", maps)
        return Outputs(history, bev, heads)

    def loss(self, outputs: Outputs, targets: Targets) -> dict[str, Tensor]:
        heads, splat = outputs.heads, self.config.splat
        losses = self._task_losses("", heads, targets)
        if splat is not None and splat.supervised:
            rays = Rays(*(heads[f"ray_{name}"] for name in Rays._fields))
            guesses = PixelGuesses(heads["pixel_depth"], heads["pixel_objects"], rays)
            losses |= image_losses(guesses, splat.depths, targets)
        if "grouped_codes" in heads:
            grouped = self._task_losses("grouped_", heads, targets)
            losses["grouped"] = _GROUPED_WEIGHT * torch.stack(list(grouped.values())).sum()
        return losses | {"total": torch.stack(list(losses.values())).sum()}

    def decode(self, outputs: Outputs) -> Decoded:
        found = decode_boxes(_maps("", outputs.heads), self.grid, self.config.detections)
        logits = outputs.heads.get("segmentation", outputs.bev[:, :0])
        return Decoded(*found, logits.detach().float().sigmoid())

    def stages(self) -> dict[str, nn.Module]:
        return {name: stage for name, stage in self.named_children() if name != "grouped"}

    def fold(self) -> "ConvModel":
        model = super().fold()
        model.config = self.config.updated({"decoder": {"folded": True}})
        if self.segmentation is not None:
            model.segmentation = self.segmentation.fold()
        return model

    def _first_history(self, images: Tensor, calibration: Calibration) -> Tensor:
        return self.encoder.history_of(self._view(images, calibration)[0])

    def _view(self, images: Tensor, calibration: Calibration) -> tuple[Tensor, PixelGuesses | None]:
        check_frame(images, calibration, (self.config.input.height, self.config.input.width))
        maps = self.neck(self.backbone(self.preprocess(images, self.detection.scale)))
        coarse, fine = (each.unflatten(0, images.shape[:2]) for each in maps)
        if self.splat is None:
            assert self.project is not None
            return self.project(fine, calibration), None
        view, guesses = self.splat(coarse, calibration)
        if self.project is not None:
            view = joined(self.project(fine, calibration), view)
        return view, guesses

    def _task_losses(
        self, prefix: str, heads: dict[str, Tensor], targets: Targets
    ) -> dict[str, Tensor]:
        losses = detection_losses(_maps(prefix, heads), self.grid, targets)
        if self.map_classes:
            logits = heads[f"{prefix}segmentation"]
            losses["segmentation"] = segmentation_loss(logits, targets.segmentation)
        return losses


def _named(prefix: str, parts: DetectionMaps | Rays) -> dict[str, Tensor]:
    named = zip(parts._fields, parts, strict=True)
    return {prefix + name: part for name, part in named if part is not None}


def _maps(prefix: str, heads: dict[str, Tensor]) -> DetectionMaps:
    return DetectionMaps(
        heads[f"{prefix}centres"], heads.get(f"{prefix}classes"), heads[f"{prefix}codes"]
    )
