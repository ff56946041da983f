"""What the INT8 forms of all models share."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.geometry import Rig
from fastbev.nn.deploy import Deployment, Moment, Reference, deploy, true_float32
from fastbev.nn.deploy.conv_graphs import HeadsGraph
from fastbev.nn.deploy.parts import Quantised, planes, recorded
from fastbev.nn.deploy.units import Fixed
from fastbev.nn.interface import Decoded, Outputs, Targets
from fastbev.nn.quant.rounding import Quantiser
from fastbev.nn.quant.units import Int8Unit, quantisable
from fastbev.nn.slim_heads import SlimHeads, named
from fastbev.ops import Calibration

Same = TypeVar("Same", bound="Int8Model")
Parts = tuple[dict[str, nn.Module], Callable[[Moment], Reference]]


class Int8Model(Quantised):
    """A model's deployed graphs with fake quantisers, joined by the differentiable operators.

    Until it is calibrated, every layer is in floating point. `config` is the float model's.
    """

    heads: HeadsGraph

    def __init__(self, model: SlimHeads) -> None:
        super().__init__()
        self.config, self.rig, self.grid = model.config, model.rig, model.grid
        self.cropping, self.lidar_position = model.cropping, model.lidar_position
        self.classes, self.map_classes = model.classes, model.map_classes
        self.history_seconds, self.simulator_only = model.history_seconds, model.simulator_only
        self._outline = (copy.deepcopy(model).to("meta"),)  # a tuple hides it from PyTorch

    @property
    def outline(self) -> SlimHeads:
        """The float model with no weights. It knows the shapes, the losses and the decoding."""
        return self._outline[0]

    @property
    def layers(self) -> dict[str, Int8Unit]:
        return quantisable(self)

    @property
    def float_layers(self) -> list[str]:
        return [name for name, unit in self.layers.items() if not unit.int8]

    @torch.no_grad()
    def multiply_adds(self) -> dict[str, int]:
        """Of each of `layers`, for one frame."""
        device, layers, camera = next(self.parameters()).device, self.layers, self.rig[0]
        shape = 1, len(self.rig), camera.height, camera.width, 3
        images = torch.zeros(shape, dtype=torch.uint8, device=device)
        with recorded(layers) as calls, true_float32():
            self(images, Calibration.of(self.rig).to(device))
        return {n: calls[n].result.numel() * layers[n].weight[0].numel() for n in calls}

    def float_share(self) -> float:
        """Of the multiply-adds of `layers`."""
        work = self.multiply_adds()
        return sum(work.get(name, 0) for name in self.float_layers) / sum(work.values())

    def require_calibrated(self) -> None:
        if not any(unit.int8 for unit in self.layers.values()):
            raise Error("the INT8 model has no layer in INT8 yet: calibrate it first")

    def loss(self, outputs: Outputs, targets: Targets) -> dict[str, Tensor]:
        return self.outline.loss(outputs, targets)

    def decode(self, outputs: Outputs) -> Decoded:
        return self.outline.decode(outputs)

    def input_rig(self, rig: Rig, any_rig: bool = False) -> Rig:
        return self.outline.input_rig(rig, any_rig)

    def take_every_camera(self) -> None:
        self.outline.take_every_camera()

    def prepare(self, images: Mapping[str, NDArray[np.uint8]], rig: Rig) -> NDArray[np.uint8]:
        return self.outline.prepare(images, rig)

    def fold(self: Same) -> Same:
        """A copy with the weights that a file or a graph holds."""
        model = super().fold()
        model.freeze()
        return model

    def halves(self) -> dict[str, Tensor]:
        """The part of the state that files and graphs hold in float16."""
        exact = {
            tensor
            for part in self.modules()
            if isinstance(part, Int8Unit | Quantiser)
            for tensor in (*part.buffers(), *(part.parameters() if _is_int8(part) else ()))
        }
        state = self.state_dict(keep_vars=True).items()
        return {name: t for name, t in state if t.is_floating_point() and t not in exact}

    @torch.no_grad()
    def freeze(self) -> None:
        for unit in filter(_is_int8, self.layers.values()):
            unit.weight.copy_(unit.rounded_weight() + 0.0)  # INT8 has no negative zero
        for tensor in self.halves().values():
            tensor.copy_(tensor.half())

    def jostled(self: Same) -> Same:
        model = copy.deepcopy(self)
        for unit in model.layers.values():
            unit.register_forward_pre_hook(_jostle)
        return model

    def deployment(self, rig: Rig | None) -> Deployment:
        self.require_calibrated()
        plain = deploy(self.outline, rig, "float16")
        modules, reference = self._parts(plain)
        for module in modules.values():
            for part in module.modules():
                if isinstance(part, Int8Unit):
                    part.deploy()
                elif isinstance(part, Fixed):
                    part.half()
        graphs = {}
        for name, network in plain.graphs.items():
            module = modules[name] if name == "heads" else _Halved(modules[name])
            graphs[name] = network._replace(module=module.eval().requires_grad_(False))
        return replace(plain, graphs=graphs, reference=reference)

    def _parts(self, plain: Deployment) -> Parts:
        """Copies of the graphs by the name of their stage, and the deployment's `reference`."""
        raise NotImplementedError

    def _predicted(self, history: Tensor, bev: Tensor) -> Outputs:
        """`bev` is (B, Y, X, C)."""
        maps, *layers = self.heads(bev)
        heads = named("", self.outline.detection.finished(planes(maps)))
        if layers:
            heads["segmentation"] = planes(layers[0])
        return Outputs(history, planes(bev), heads)


def _is_int8(part: nn.Module) -> bool:
    return isinstance(part, Int8Unit) and part.int8


def _jostle(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """By a little more than float16 rounds, and the same every time."""
    maps, *others = arguments
    return maps * (1 + 1e-3 * (1e4 * maps).sin()), *others


class _Halved(nn.Module):
    """A graph whose results are float16, as libfastbev's stages read them."""

    def __init__(self, graph: nn.Module) -> None:
        super().__init__()
        self.graph = graph

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.half() for each in self.graph(*inputs))
