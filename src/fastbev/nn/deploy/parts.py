"""What a model becomes for a pipeline. docs/bundle-file.md describes the tensors and stages."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastbev.geometry import Grid, Rig, poses
from fastbev.geometry.checks import Floats
from fastbev.nn.crops import Cropping
from fastbev.nn.interface import Model
from fastbev.nn.preprocessing import Preprocessing
from fastbev.ops import Calibration

Stage = dict[str, Any]  # as in the manifest


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


class Network(NamedTuple):
    """A graph. The module takes its inputs in order, and gives a tuple of its outputs.

    It shares nothing with the model, and its weights already have their types: move it between
    devices, but never cast it. It never waits for the device, and changes no input.
    """

    module: nn.Module
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def stage(self, name: str) -> Stage:
        names = {"inputs": list(self.inputs), "outputs": list(self.outputs)}
        return stage("graph", name=name, graph=f"{name}.onnx", **names)


class Moment(NamedTuple):
    """A reference frame, with its tensors on the model's device."""

    images: Tensor  # (1, N, H, W, 3) uint8, from `prepare`
    calibration: Calibration
    world_from_ego: Floats  # (4, 4)
    can: Floats  # (9,) as in a Frame
    history: Tensor | None = None  # `Outputs.history` of the frame before
    world_from_before: Floats | None = None

    @property
    def now_from_before(self) -> Tensor | None:
        if self.world_from_before is None:
            return None
        motion = poses.inverse(self.world_from_ego) @ self.world_from_before
        return torch.tensor(motion[None], dtype=torch.float32, device=self.images.device)


class Reference(NamedTuple):
    tensors: dict[str, Tensor]  # by the names, and in the shapes, of `Deployment.tensors`
    history: Tensor  # `Outputs.history`


@dataclass(frozen=True)
class Deployment:
    """`reference` and `decode` run the original model, so they are a check on all the rest."""

    rig: Rig  # of the raw images, in the model's order
    trained_rig: Rig | None
    tensors: dict[str, Spec]
    stages: list[Stage]
    graphs: dict[str, Network]  # by the name of their stage
    reference: Callable[[Moment], Reference]
    # The tensor `maps` to boxes (1, K, 9), scores (1, K) and labels (1, K).
    decode: Callable[[Tensor], Sequence[Tensor]]
    entries: dict[str, NDArray[np.generic]] = field(default_factory=dict)  # by "NAME.bin"

    def blanks(self, names: Sequence[str]) -> tuple[Tensor, ...]:
        """Zeros for these tensors, on the CPU."""
        specs = (self.tensors[name] for name in names)
        return tuple(torch.zeros(spec.shape, dtype=spec.dtype) for spec in specs)


class Quantised(Model):
    """A model that is made of its own graphs, as `nn.quant.Int8Model` is."""

    def freeze(self) -> None:
        """Rounds the weights to those that its file and its graphs hold."""
        raise NotImplementedError

    def jostled(self) -> "Quantised":
        """A copy whose features are off in their last bits, as an engine's are."""
        raise NotImplementedError

    def deployment(self, rig: Rig | None) -> Deployment:
        raise NotImplementedError


def stage(kind: str, /, **keys: Any) -> Stage:
    """It is named after its kind, unless `name` is among the keys."""
    return {"name": kind, "kind": kind, **keys}


def preprocess_stage(settings: Preprocessing, filter: str, **keys: Any) -> Stage:
    """It writes the tensor `images`."""
    levels = {"order": settings.order, "mean": list(settings.mean), "deviation": list(settings.std)}
    return stage("preprocess", output="images", filter=filter, **levels, **keys)


def cropping_stage(settings: Preprocessing, cropping: Cropping, rig: Rig) -> Stage:
    """The `preprocess` stage of a model that crops the images of `rig`."""
    tops = cropping.tops(rig)
    lowest = cropping.at_bottom and tops == [cropping.window.bottom(camera) for camera in rig]
    return preprocess_stage(settings, "area", **({} if lowest else {"tops": tops}))


def grid_keys(grid: Grid, heights: bool = False) -> dict[str, Any]:
    _, rows, columns = grid.shape
    keys = {"x0": grid.x[0], "y0": grid.y[0], "cell": grid.cell, "rows": rows, "columns": columns}
    return keys | ({"heights": list(grid.heights)} if heights else {})


def planes(maps: Tensor) -> Tensor:
    """A view of a pipeline's (N, h, w, C) as PyTorch's (N, C, h, w)."""
    return maps.permute(0, 3, 1, 2)


def pixels(maps: Tensor) -> Tensor:
    """The inverse of `planes`."""
    return maps.permute(0, 2, 3, 1)


class Call(NamedTuple):
    arguments: tuple[Any, ...]
    result: Any
    times: int  # that the module has been called


@contextmanager
def recorded(modules: Mapping[str, nn.Module | None]) -> Iterator[dict[str, Call]]:
    """Gives the last call of each module that is not None, under the same name."""
    calls: dict[str, Call] = {}

    def record(name: str, _module: nn.Module, arguments: Any, result: Any) -> None:
        calls[name] = Call(arguments, result, calls[name].times + 1 if name in calls else 1)

    with ExitStack() as hooks:
        for name, module in modules.items():
            if module is not None:
                hooks.enter_context(module.register_forward_hook(partial(record, name)))
        yield calls
