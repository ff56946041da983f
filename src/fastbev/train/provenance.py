"""The mark on a model file that says that it knows only the simulator."""

import os

import safetensors

from fastbev.files import PathLike
from fastbev.metrics.report import SIMULATOR_ONLY
from fastbev.nn.checkpoint import WARNING_KEY, save_model
from fastbev.nn.interface import Model
from fastbev.nn.models import DEMO_MODEL
from fastbev.nn.tensors import copied

__all__ = ["SIMULATOR_ONLY", "knows_only_the_simulator", "save_trained"]


def save_trained(model: Model, path: PathLike, simulator_only: bool, half: bool = False) -> None:
    """With `half`, filters and matrices are float16. Vectors stay, as a variance may not fit."""
    model = copied(model).cpu()
    model.simulator_only = simulator_only
    for parameter in model.parameters():
        if half and parameter.ndim > 1:
            parameter.grad, parameter.data = None, parameter.data.half()
    save_model(model, path)


def knows_only_the_simulator(name: PathLike) -> bool:
    """For what `open_model` has opened."""
    with safetensors.safe_open(os.fspath(DEMO_MODEL if name == "demo" else name), "pt") as file:
        return bool((file.metadata() or {}).get(WARNING_KEY) == SIMULATOR_ONLY)
