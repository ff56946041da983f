"""A model's folded graphs joined by the operators, for a batch of frames that have a history."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fastbev import ops
from fastbev.nn.backends import use_backend
from fastbev.nn.bevformer import can_bus, queries
from fastbev.nn.bevformer.imported import ImportedBEVFormer
from fastbev.nn.bevformer.reduced import ReducedBEVFormer
from fastbev.nn.conv_model import ConvModel
from fastbev.nn.deploy import bevformer_graphs, conv_graphs
from fastbev.nn.deploy.folding import folded
from fastbev.nn.deploy.parts import pixels, planes
from fastbev.nn.interface import Model
from fastbev.nn.layers import channels_last, resized
from fastbev.nn.rays import feature_rays
from fastbev.nn.slim_heads import SlimHeads
from fastbev.ops import Calibration

_TRAVEL = 4.1  # metres since the history's frame
_POINT_BYTES = 16  # an estimate, for each point of a splat's plan


class Frame(nn.Module):
    """From normalised images (B * N, H, W, 3) and a history to the heads' maps.

    `inputs` holds such arguments. Each tensor is dropped after the last graph that reads it.
    """

    heads: nn.Module
    inputs: tuple[Tensor, Tensor]
    plan_bytes = 0  # which torch's allocator does not see

    def __init__(self, model: Model, batch: int, device: torch.device) -> None:
        super().__init__()
        self.cameras, self.takes_history = (batch, len(model.rig)), model.history_seconds > 0
        self.calibration = Calibration.of(model.rig).to(device)
        self.motion = torch.eye(4, device=device).repeat(batch, 1, 1)
        self.motion[:, 0, 3] = -_TRAVEL

    def trunk(self, images: Tensor, history: Tensor) -> tuple[Tensor, ...]:
        """`bev`, then the new history if that is another tensor."""
        raise NotImplementedError

    def results(self, images: Tensor, history: Tensor) -> tuple[Tensor, ...]:
        bev, *kept = self.trunk(images, history)
        return *self.heads(bev), *kept

    def forward(self, images: Tensor, history: Tensor) -> tuple[()]:
        """With no results, tuning gives none of them a buffer that outlives the call."""
        self.results(images, history)
        return ()

    def _noise(self, like: Tensor, *shape: int) -> Tensor:
        generator = torch.Generator(like.device).manual_seed(0)
        return like.new_empty(shape).normal_(generator=generator)


class ConvFrame(Frame):
    def __init__(
        self, model: ConvModel, batch: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(model, batch, device)
        project, splat, size = model.project, model.splat, model.config.input
        widths = [view.out_channels for view in (project, splat) if view is not None]
        self.image = conv_graphs.ImageGraph(model)
        self.encoder = conv_graphs.EncoderGraph(model.encoder, widths)
        self.heads = conv_graphs.HeadsGraph(model)
        if not self.takes_history:  # it is then added by a fused kernel, which cannot broadcast
            self.encoder.position.maps = self.encoder.position.maps.expand(batch, -1, -1, -1)
        self.to(device, dtype)
        self.grid, like = model.encoder.grid, next(self.parameters())
        self.project, self.splat, self.rays = None, None, []  # fixed plans, as in a pipeline
        if project is not None:
            stride = 8 if model.neck.detail is None else 4
            shape = size.height // stride, size.width // stride
            self.project = ops.Plan.build(model.rig, project.grid, shape)
            self.plan_bytes += len(self.project.handle.to_bytes())
        if splat is not None:
            shape = size.height // 8, size.width // 8
            self.splat = ops.SplatPlan.build(model.rig, splat.grid, shape, splat.depths)
            self.plan_bytes += _POINT_BYTES * int((self.splat.cells >= 0).sum())
            rays = feature_rays(self.calibration, shape, like.new_empty(0, dtype=torch.float32))
            parts = rays.directions[0], rays.origins[0], rays.spacing[0, ..., None]
            self.rays = [each.repeat(batch, 1, 1, 1) for each in parts]
        channels = model.config.encoder.widths[0] * self.takes_history
        self.inputs = (
            self._noise(like, batch * len(model.rig), size.height, size.width, 3),
            self._noise(like, batch, *self.grid.shape[1:], channels),
        )

    def trunk(self, images: Tensor, history: Tensor) -> tuple[Tensor, ...]:
        views = self._views(images)
        if self.takes_history:
            views.append(ops.warp(planes(history), self.grid, self.motion))
        return tuple(self.encoder(*map(pixels, views)))

    def _views(self, images: Tensor) -> list[Tensor]:
        maps = [
            channels_last(planes(each)).unflatten(0, self.cameras)  # type: ignore[no-untyped-call]
            for each in self.image(images, *self.rays)
        ]
        views = [] if self.project is None else [ops.project(maps.pop(0), self.project)]
        return views if self.splat is None else [*views, ops.splat(maps[0], maps[1], self.splat)]


class BEVFormerFrame(Frame):
    """Its sampling is fastbev's, which is quicker than a bundle's and takes a batch."""

    def __init__(
        self,
        model: ImportedBEVFormer | ReducedBEVFormer,
        batch: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(model, batch, device)
        network = model.network if isinstance(model, ImportedBEVFormer) else model
        self.image = bevformer_graphs.ImageGraph(network.backbone, network.neck, dtype)
        self.encoder = copy.deepcopy(network.encoder)
        config = self.encoder.config
        self.shape = config.columns, config.rows
        if isinstance(model, SlimHeads):
            self.heads, self.shape = conv_graphs.HeadsGraph(model), model.grid.shape[1:]
        else:
            self.heads = _QueryHeads(network.decoder, getattr(model, "segmentation", None))
        use_backend(self, "fastbev").to(device, dtype)
        self.grid = model.query_grid if isinstance(model, ReducedBEVFormer) else None
        self.anchors, like = model.anchors(self.calibration, device), self.encoder.queries
        self.can_bus = torch.zeros(batch, can_bus.LENGTH, device=device)
        self.inputs = (
            self._noise(like, batch * len(model.rig), *self.anchors.input_shape, 3),
            self._noise(
                like, batch, config.columns, config.rows, config.width * self.takes_history
            ),
        )

    def trunk(self, images: Tensor, history: Tensor) -> tuple[Tensor, ...]:
        levels = [torch.unflatten(planes(each), 0, self.cameras) for each in self.image(images)]
        before = None
        if self.takes_history:
            before = planes(history)
            before = before if self.grid is None else ops.warp(before, self.grid, self.motion)
            before = queries.in_model_layout(before)
        bev = queries.in_grid_layout(self.encoder(levels, self.anchors, self.can_bus, before))
        return pixels(resized(bev, self.shape)), pixels(bev)


class _QueryHeads(nn.Module):
    def __init__(self, decoder: nn.Module, map_head: nn.Module | None) -> None:
        super().__init__()
        self.decoder = copy.deepcopy(decoder)
        self.map_head = None if map_head is None else folded(map_head)

    def forward(self, bev: Tensor) -> tuple[Any, ...]:
        found = self.decoder(queries.in_model_layout(planes(bev)), last_only=True)
        return tuple(found) if self.map_head is None else (*found, self.map_head(planes(bev)))
