import numpy as np
import pytest
import tiny_model
import torch

import fastbev
from fastbev.nn.engine import TorchEngine


@pytest.fixture(params=["numpy", "torch"])
def library(request):
    return request.param


@pytest.fixture
def render(device, library):
    """Renders NumPy images to a NumPy picture, by way of each kind of array on each device."""

    def render(rig, grid, images, **options):
        view = fastbev.SurroundView(rig, grid, device=device, **options)
        if library == "numpy":
            picture = view(images)
            assert isinstance(picture, np.ndarray)
            return picture
        picture = view(
            {name: None if i is None else torch.tensor(i).to(device) for name, i in images.items()}
        )
        assert picture.device.type == device
        return picture.cpu().numpy()

    return render


@pytest.fixture(scope="session")
def bundle():
    return fastbev.Bundle.from_bytes(tiny_model.bundle_bytes())


@pytest.fixture
def load(bundle, device, monkeypatch):
    """Opens the tiny bundle: with ONNX Runtime on the CPU, and with PyTorch on a GPU."""
    # With no form quicker than another, every pipeline gets the same ones and so the same bits.
    monkeypatch.setattr("fastbev.nn.engine.microseconds", lambda work: 1.0)

    def load(**options):
        engine = TorchEngine(tiny_model.model(), search_seconds=0) if device == "cuda" else None
        return fastbev.Pipeline.load(bundle, device, engine=engine, **options)

    return load
