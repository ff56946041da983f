import numpy as np
import pytest
import torch

import fastbev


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
