"""What a frame looks like: a vision transformer's patch features, small enough to keep on disk."""

import math
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastbev.errors import Error
from fastbev.files import PathLike
from fastbev.geometry import Rig
from fastbev.label.networks import Images, Input, Network
from fastbev.label.patches import Look, patch_views

DEFAULT_ROAD_NETWORK = "facebook/dinov2-small"
COMPONENTS = 64

_ALIKE = 0.15  # views whose sizes differ by less than this share take one size, and one batch
_ITERATIONS = 3


class RoadNetwork:
    """DINOv2, or a `transformers` vision transformer like it, by hub name or folder."""

    def __init__(
        self, name: PathLike = DEFAULT_ROAD_NETWORK, device: torch.device | str = "cpu"
    ) -> None:
        self._network = network = Network("road network", "AutoModel", name, device)
        self.device = network.device
        if not network.model.config.model_type.startswith(("dinov2", "dinov3_vit")):
            kind = network.model.config.model_type
            raise Error(f"{network.subject} is a {kind} model, expected a DINOv2 or DINOv3 ViT")
        _compressed(torch.eye(2, device=self.device))  # threads race to load PyTorch's QR
        self._inputs = lru_cache(1)(self._inputs_for)

    def __call__(self, rig: Rig, images: Images) -> Look:
        """The look of a frame of the mounted rig. A camera with no image has no codes."""
        cameras = {i: own for i, own in enumerate(self._inputs(rig)) if rig[i].name in images}
        inputs = [each for views in cameras.values() for each in views]
        if not inputs:
            return {}
        patch = self._network.model.config.patch_size
        features: dict[int, Tensor] = {}
        for chosen, output in self._network.run(images, inputs):
            rows, columns = (side // patch for side in inputs[chosen[0]].shown.shape)
            tokens = output["last_hidden_state"][:, -rows * columns :].float()
            tokens = torch.nn.functional.normalize(tokens, dim=-1)
            features.update(zip(chosen, tokens, strict=True))
        mean, basis, codes = _compressed(torch.cat([features[i] for i in range(len(inputs))]))
        if not np.isfinite(basis).all():
            raise Error(f"{self._network.subject} gives numbers that are not finite")
        look: dict[str, NDArray[np.generic]] = {"mean": mean, "basis": basis}
        for index, views in cameras.items():
            if views:
                shape = (len(views), *(side // patch for side in views[0].shown.shape))
                own, codes = np.split(codes, [math.prod(shape)])
                look[f"codes_{index}"] = own.reshape(*shape, -1)
        return look

    def _inputs_for(self, rig: Rig) -> list[list[Input]]:
        patch, inputs = self._network.model.config.patch_size, []
        shapes: list[tuple[int, int]] = []
        for camera in rig:
            views = patch_views(camera)
            if views:
                shapes.append(own := (views[0].camera.height, views[0].camera.width))
                shapes[-1] = next(s for s in shapes if np.allclose(s, own, rtol=_ALIKE))
                views = patch_views(camera, shapes[-1])
            sizes = [(view.camera.width * patch, view.camera.height * patch) for view in views]
            pairs = zip(views, sizes, strict=True)
            inputs.append([Input.plan(camera, view, size, self.device) for view, size in pairs])
        return inputs


def _compressed(
    features: Tensor,
) -> tuple[NDArray[np.float16], NDArray[np.float32], NDArray[np.int8]]:
    """By the frame's own principal components, so that no frame depends on another."""
    mean = features.mean(dim=0)
    centred = features - mean
    covariance = centred.T @ centred
    # Subspace iteration is much quicker than a whole eigendecomposition.
    basis = torch.eye(len(mean), min(COMPONENTS, len(mean)), device=features.device)
    for _ in range(_ITERATIONS):
        basis = torch.linalg.qr(covariance @ basis).Q
    codes = centred @ basis
    steps = codes.abs().amax(dim=0).clamp(min=1e-12) / 127
    return (
        mean.half().cpu().numpy(),
        (basis * steps).T.cpu().numpy(),
        (codes / steps).round().to(torch.int8).cpu().numpy(),
    )
