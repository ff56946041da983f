"""The mark on a model file that says that it knows only the simulator."""

import copy
import os
import tempfile
from pathlib import Path

import safetensors
import safetensors.torch

from fastbev.files import PathLike, write_atomically
from fastbev.nn.checkpoint import save_model
from fastbev.nn.interface import Model
from fastbev.nn.models import DEMO_MODEL

SIMULATOR_ONLY = "This model knows only the simulator. It does not work on real images."
_METADATA_KEY = "warning"


def save_trained(model: Model, path: PathLike, simulator_only: bool, half: bool = False) -> None:
    """With `half`, filters and matrices are float16. Vectors stay, as a variance may not fit."""
    model = copy.deepcopy(model).cpu()
    for parameter in model.parameters():
        if half and parameter.ndim > 1:
            parameter.grad, parameter.data = None, parameter.data.half()
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, Path(path).name)
        save_model(model, plain)
        metadata = _metadata(plain) | ({_METADATA_KEY: SIMULATOR_ONLY} if simulator_only else {})
        write_atomically(path, safetensors.torch.save(safetensors.torch.load_file(plain), metadata))


def knows_only_the_simulator(name: PathLike) -> bool:
    """For what `open_model` has opened."""
    return _metadata(DEMO_MODEL if name == "demo" else name).get(_METADATA_KEY) == SIMULATOR_ONLY


def _metadata(path: PathLike) -> dict[str, str]:
    with safetensors.safe_open(os.fspath(path), "pt") as file:
        return dict(file.metadata() or {})
