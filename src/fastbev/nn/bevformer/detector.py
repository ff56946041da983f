"""Driving BEVFormer from a rig, images and poses."""

import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fastbev.errors import Error
from fastbev.geometry import Rig, checks, poses
from fastbev.geometry.checks import Floats
from fastbev.metrics import Detections
from fastbev.nn.bevformer.anchors import Anchors, lidar_mount
from fastbev.nn.bevformer.can_bus import CanData, can_bus_vector
from fastbev.nn.bevformer.model import BEVFormer
from fastbev.nn.preprocessing import ChannelOrder

Image = NDArray[Any] | Tensor


@dataclass(frozen=True, eq=False)
class State:
    """What one frame leaves for the next."""

    bev: Tensor
    world_from_ego: Floats


class Detector:
    """A model bound to one calibration, on the device that the model is on now.

    The rig lists its cameras in the order that the model was trained on. `ego_from_lidar` is for
    a vehicle whose real lidar gave the frame of the training labels, as in nuScenes.
    """

    def __init__(self, model: BEVFormer, rig: Rig, ego_from_lidar: ArrayLike | None = None) -> None:
        if not isinstance(model, BEVFormer):
            raise Error(f"model is of type {type(model).__name__}, expected a BEVFormer")
        if not isinstance(rig, Rig):
            raise Error(f"rig is of type {type(rig).__name__}, expected a Rig")
        self.model, self.rig = model, rig
        self._mount = lidar_mount(model.config, ego_from_lidar)
        self._device = model.encoder.queries.device
        self._anchors = Anchors.from_rigs(model.config, [rig], self._device, self._mount)

    @torch.no_grad()
    def step(
        self,
        images: Mapping[str, Image] | Sequence[Image],
        world_from_ego: ArrayLike,
        state: State | None = None,
        can: CanData | None = None,
        order: ChannelOrder = "rgb",
    ) -> tuple[Detections, State]:
        """One frame of (H, W, 3) uint8 images, by name or in the rig's order.

        `state` is the last step's, or None to start a drive. It is ignored after a jump too long
        for the two grids to overlap.
        """
        config = self.model.config
        if self.model.training:
            raise Error("the model is in training mode: call model.eval()")
        if not isinstance(state, State | None):
            raise Error(f"state is of type {type(state).__name__}, expected a State or None")
        pose = checks.read_only(poses.rigid("world_from_ego", world_from_ego))
        reach = math.hypot(config.x[1] - config.x[0], config.y[1] - config.y[0])
        if state and math.dist(pose[:3, 3], state.world_from_ego[:3, 3]) > reach:
            state = None
        can_bus = can_bus_vector(pose, state.world_from_ego if state else None, can)
        prediction = self.model(
            config.preprocessing(self._uploaded(images), order),
            self._anchors,
            torch.from_numpy(can_bus[None]).to(self._device, torch.float32),
            state.bev if state else None,
        )
        return self.model.detections(prediction, self._mount)[0], State(prediction.bev, pose)

    def _uploaded(self, images: Mapping[str, Image] | Sequence[Image]) -> list[Tensor]:
        if isinstance(images, Mapping):
            if missing := [name for name in self.rig.names if name not in images]:
                raise Error(f"there is no image for camera {missing[0]!r}")
            images = [images[name] for name in self.rig.names]
        if not isinstance(images, Sized):
            raise Error(f"images is {checks.shown(images)}, expected one for each camera")
        if len(images) != len(self.rig):
            raise Error(f"got {len(images)} images, but the rig has {len(self.rig)} cameras")
        tensors = []
        for camera, image in zip(self.rig, images, strict=True):
            subject, shape = (
                f"the image of camera {camera.name!r}",
                (camera.height, camera.width, 3),
            )
            if not isinstance(image, np.ndarray | Tensor):
                raise Error(f"{subject} is {checks.shown(image)}, expected an array")
            if tuple(image.shape) != shape or image.dtype not in (np.uint8, torch.uint8):
                found = f"{image.dtype} {tuple(image.shape)}"
                raise Error(f"{subject} is {found}, expected uint8 {shape}")
            # The copy admits read-only arrays and reversed channels, which torch cannot view.
            tensor = image if isinstance(image, Tensor) else torch.from_numpy(image.copy())
            tensors.append(tensor[None].to(self._device))
        return tensors
