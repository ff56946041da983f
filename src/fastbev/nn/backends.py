"""Choosing what does a model's deformable sampling."""

from typing import Literal, TypeVar, get_args

from torch import Tensor, nn

from fastbev import ops
from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.nn import grid_sampling
from fastbev.nn.grid_sampling import LevelShapes

Backend = Literal["fastbev", "grid_sample"]
AnyModule = TypeVar("AnyModule", bound=nn.Module)


class SamplingModule(nn.Module):
    """A module that samples at learned positions, by either back end."""

    backend: Backend = "fastbev"

    def deform(
        self, values: Tensor, level_shapes: LevelShapes, locations: Tensor, weights: Tensor
    ) -> Tensor:
        if self.backend == "grid_sample":
            return grid_sampling.deform(values, level_shapes, locations, weights)
        return ops.deform(values, level_shapes, locations, weights)


def use_backend(model: AnyModule, backend: Backend) -> AnyModule:
    """Switches every sampling module inside `model`, and returns it."""
    if backend not in get_args(Backend):
        choices = " or ".join(get_args(Backend))
        raise Error(f"backend is {checks.shown(backend)}, expected {choices}")
    for module in model.modules():
        if isinstance(module, SamplingModule):
            module.backend = backend
    return model
