"""What a frame looks like: a vision transformer's patch features, small enough to keep on disk."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastbev.errors import Error
from fastbev.files import PathLike
from fastbev.geometry import Camera, Rig
from fastbev.geometry.limits import MAX_CAMERAS
from fastbev.label.networks import Images, Input, Network
from fastbev.label.views import View, horizon_row, whole_views

DEFAULT_ROAD_NETWORK = "facebook/dinov2-small"
PATCHES_PER_RADIAN = (64.0, 64.0)  # across and down
COMPONENTS = 32

_UP, _DOWN = 0.15, 0.7  # how far the views reach from the horizon, as tangents
_LEAST_PATCH = 7  # pixels of the real image
_ITERATIONS = 4

# Arrays by name, as `np.savez` takes and `np.load` gives them. A patch's features are
# `mean + codes @ basis`, and `codes_<camera's index>` is (views, rows, columns, components) int8.
Look = Mapping[str, NDArray[np.generic]]


def patch_views(camera: Camera) -> list[View]:
    """The ground and a strip above the horizon, as views of one size with a pixel to a patch."""
    views = []
    for view in whole_views(camera):
        whole, lens = view.camera, view.camera.lens
        horizon = horizon_row(whole, lens.cx)
        top = max(round(horizon - _UP * lens.fy), 0)
        bottom = min(round(horizon + _DOWN * lens.fy), whole.height)
        if bottom > top:
            most = max(camera.lens.pixels_per_radian) / _LEAST_PATCH
            across, down = (min(each, most) for each in PATCHES_PER_RADIAN)
            columns = math.ceil(whole.width / lens.fx * across)
            rows = math.ceil((bottom - top) / lens.fy * down)
            patches = whole.crop(0, top, whole.width, bottom - top).resize(columns, rows)
            views.append(replace(view, camera=patches))
    return views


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
        self._inputs = lru_cache(MAX_CAMERAS)(self._inputs_for)

    def __call__(self, rig: Rig, images: Images) -> Look:
        """The look of a frame of the mounted rig. A camera with no image has no codes."""
        cameras = {i: self._inputs(c) for i, c in enumerate(rig) if c.name in images}
        inputs = [each for views in cameras.values() for each in views]
        if not inputs:
            return {}
        patch, features = self._network.model.config.patch_size, {}
        for chosen, output in self._network.run(images, inputs):
            rows, columns = (side // patch for side in inputs[chosen[0]].shown.shape)
            tokens = output.last_hidden_state[:, -rows * columns :].float()
            tokens = torch.nn.functional.normalize(tokens, dim=-1).unflatten(1, (rows, columns))
            features.update(zip(chosen, tokens, strict=True))
        ordered = [features[index] for index in range(len(inputs))]
        mean, basis, codes = _compressed(torch.cat([each.flatten(0, 1) for each in ordered]))
        if not np.isfinite(basis).all():
            raise Error(f"{self._network.subject} gives numbers that are not finite")
        look: dict[str, NDArray[np.generic]] = {"mean": mean, "basis": basis}
        for index, views in cameras.items():
            if views:
                shape = (len(views), *(side // patch for side in views[0].shown.shape))
                own, codes = np.split(codes, [math.prod(shape)])
                look[f"codes_{index}"] = own.reshape(*shape, -1)
        return look

    def _inputs_for(self, camera: Camera) -> list[Input]:
        patch = self._network.model.config.patch_size
        return [
            Input.plan(camera, v, (v.camera.width * patch, v.camera.height * patch), self.device)
            for v in patch_views(camera)
        ]


def _compressed(
    features: Tensor,
) -> tuple[NDArray[np.float16], NDArray[np.float32], NDArray[np.int8]]:
    """By the frame's own principal components, so that no frame depends on another."""
    mean = features.mean(dim=0)
    centred = features - mean
    covariance = (centred.T @ centred).cpu().double().numpy()
    # Subspace iteration takes a tenth of the time of a whole eigendecomposition.
    axes = np.random.default_rng(0).normal(size=(len(mean), min(COMPONENTS, len(mean))))
    for _ in range(_ITERATIONS):
        axes = np.linalg.qr(covariance @ axes)[0]
    basis = torch.from_numpy(axes).to(features)
    codes = centred @ basis
    steps = codes.abs().amax(dim=0).clamp(min=1e-12) / 127
    return (
        mean.half().cpu().numpy(),
        (basis * steps).T.cpu().numpy(),
        (codes / steps).round().to(torch.int8).cpu().numpy(),
    )
