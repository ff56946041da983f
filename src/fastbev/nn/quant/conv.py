"""A convolutional model in INT8."""

import copy
from functools import partial

import torch
from torch import Tensor

from fastbev import ops
from fastbev.nn.bev_encoder import aligned
from fastbev.nn.conv_model import ConvModel
from fastbev.nn.deploy import Deployment, Moment, Reference
from fastbev.nn.deploy.conv_graphs import EncoderGraph, HeadsGraph, ImageGraph
from fastbev.nn.deploy.parts import pixels, planes, recorded
from fastbev.nn.interface import Outputs, check_frame
from fastbev.nn.quant.model import Int8Model, Parts
from fastbev.nn.quant.units import Joined, swap_units
from fastbev.nn.rays import feature_rays
from fastbev.ops import Calibration

_GRAPHS = ("image", "encoder", "heads")


class Int8ConvModel(Int8Model):
    outline: ConvModel

    def __init__(self, model: ConvModel) -> None:
        super().__init__(model)
        self.preprocess, self.image = copy.deepcopy(model.preprocess), ImageGraph(model)
        # The views stay a sum of convolutions, since their ranges have nothing in common.
        widths = [view.out_channels for view in (model.project, model.splat) if view]
        self.encoder, self.heads = EncoderGraph(model.encoder, widths), HeadsGraph(model)
        if model.history_seconds:
            self.encoder.add_module("fuse", Joined(self.encoder.fuse))
        swap_units(self)

    def forward(
        self,
        images: Tensor,
        calibration: Calibration,
        history: Tensor | None = None,
        now_from_before: Tensor | None = None,
        has_history: Tensor | None = None,
    ) -> Outputs:
        inputs = self._views(images, calibration)
        if self.history_seconds:
            grid = self.outline.encoder.grid
            shape = len(images), self.config.encoder.widths[0], *grid.shape[1:]
            if history is None:
                inputs.append(inputs[0].new_zeros(*inputs[0].shape[:3], shape[1]))
            else:
                before = aligned(history, shape, grid, now_from_before, has_history)
                inputs.append(pixels(before))
        bev, *kept = self.encoder(*inputs)
        return self._predicted(planes(kept[0] if kept else bev), bev)

    def _first_history(self, images: Tensor, calibration: Calibration) -> Tensor:
        history: Tensor = self.encoder.stem(*map(planes, self._views(images, calibration)))
        return history

    def _views(self, images: Tensor, calibration: Calibration) -> list[Tensor]:
        size = self.config.input
        check_frame(images, calibration, (size.height, size.width))
        project, splat, cameras = self.outline.project, self.outline.splat, images.shape[:2]
        inputs = [pixels(self.preprocess(images, next(self.parameters())))]
        if splat is not None:
            ideal = splat.ideal_lenses and not calibration.distorted
            shape = size.height // 8, size.width // 8
            rays = feature_rays(calibration, shape, inputs[0], ideal)
            for each in rays.directions, rays.origins, rays.spacing[..., None]:
                inputs.append(each.expand(*cameras, -1, -1, -1).flatten(0, 1))
        maps = [torch.unflatten(planes(each), 0, cameras) for each in self.image(*inputs)]
        views = []
        if project is not None:
            views.append(ops.project(maps[0], ops.LivePlan(calibration, project.grid)))
        if splat is not None:
            plan = ops.LiveSplatPlan(calibration, splat.grid, splat.depths)
            views.append(ops.splat(maps[-2], maps[-1].to(maps[-2].dtype), plan))
        return [pixels(view) for view in views]

    def _parts(self, plain: Deployment) -> Parts:
        graphs = {name: copy.deepcopy(self.get_submodule(name)) for name in _GRAPHS}
        return graphs, partial(self._reference, plain)

    @torch.no_grad()
    def _reference(self, plain: Deployment, moment: Moment) -> Reference:
        with recorded({name: self.get_submodule(name) for name in _GRAPHS}) as calls:
            outputs = self(
                moment.images, moment.calibration, moment.history, moment.now_from_before
            )
        tensors: dict[str, Tensor] = {}
        for name, call in calls.items():
            _, inputs, results = plain.graphs[name]
            tensors.update(zip(inputs + results, call.arguments + call.result, strict=True))
        return Reference(tensors, outputs.history)
