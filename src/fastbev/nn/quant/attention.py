"""A BEVFormer with slim heads: its convolutions in INT8, and its attention in FP16."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fastbev.nn.deploy import Deployment, Moment, Reference, deploy
from fastbev.nn.deploy.bevformer_graphs import ImageGraph
from fastbev.nn.deploy.conv_graphs import HeadsGraph
from fastbev.nn.deploy.folding import folded
from fastbev.nn.deploy.parts import pixels
from fastbev.nn.interface import Outputs
from fastbev.nn.layers import resized
from fastbev.nn.quant.model import Int8Model, Parts
from fastbev.nn.quant.units import swap_units
from fastbev.nn.slim_heads import HEAD_PARTS, SlimHeads
from fastbev.ops import Calibration


class Int8BEVFormer(Int8Model):
    def __init__(self, model: SlimHeads) -> None:
        super().__init__(model)
        self.trunk: Any = copy.deepcopy(model).float()
        for name in HEAD_PARTS:
            setattr(self.trunk, name, None)
        network = _network(self.trunk)
        network.backbone, network.neck = folded(network.backbone), folded(network.neck)
        self.heads = HeadsGraph(model)
        swap_units(self)

    def forward(
        self,
        images: Tensor,
        calibration: Calibration,
        history: Tensor | None = None,
        now_from_before: Tensor | None = None,
        has_history: Tensor | None = None,
        **can_bus: Tensor,
    ) -> Outputs:
        """An imported BEVFormer also takes `can_bus`."""
        frame = images, calibration, history, now_from_before, has_history
        encoded = self.trunk.encode(*frame, **can_bus)
        return self._predicted(encoded.history, pixels(resized(encoded.bev, self.grid.shape[1:])))

    def stages(self) -> dict[str, nn.Module]:
        return {**self.trunk.stages(), "heads": self.heads}

    def _first_history(self, images: Tensor, calibration: Calibration, **can_bus: Tensor) -> Tensor:
        history: Tensor = self.trunk.history_of(images, calibration, **can_bus)
        return history

    def _parts(self, plain: Deployment) -> Parts:
        """The float deployment gives the encoder and the trunk's references, with blank heads."""
        whole, device = copy.deepcopy(self.trunk), next(self.parameters()).device
        for name in HEAD_PARTS:
            if (part := getattr(self.outline, name)) is not None:
                setattr(whole, name, copy.deepcopy(part).to_empty(device=device).eval())
                for tensor in whole.get_submodule(name).state_dict().values():
                    tensor.zero_()
        floating, network = deploy(whole, plain.rig, "float16"), _network(whole)

        @torch.no_grad()
        def reference(moment: Moment) -> Reference:
            tensors, history = floating.reference(moment)
            results = zip(plain.graphs["heads"].outputs, self.heads(tensors["bev"]), strict=True)
            return Reference(tensors | dict(results), history)

        modules = {
            "image": ImageGraph(network.backbone, network.neck, torch.float32),
            "encoder": floating.graphs["encoder"].module,
            "heads": copy.deepcopy(self.heads),
        }
        return modules, reference


def _network(model: nn.Module) -> Any:
    """What holds the backbone, the neck and the encoder."""
    return getattr(model, "network", model)
