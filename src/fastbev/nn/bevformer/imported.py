"""A published BEVFormer behind the interface of every model."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.geometry import Grid, Rig, builtin_rig
from fastbev.nn.bevformer import queries
from fastbev.nn.bevformer.can_bus import LENGTH, MOVE, TURN
from fastbev.nn.bevformer.model import BEVFormer
from fastbev.nn.crops import Cropping, Window
from fastbev.nn.inputs import image_of
from fastbev.nn.interface import Decoded, Model, Outputs, Targets, check_frame
from fastbev.nn.preprocessing import Normaliser
from fastbev.nn.tensors import expect_shape
from fastbev.ops import Calibration
from fastbev.ops.calibration import require_calibration


class ImportedBEVFormer(Model):
    """It takes whole images, and resizes them on the device. It predicts no map.

    A published checkpoint records no rig, so none is refused, and `rig` is only a stand-in.
    """

    def __init__(self, network: BEVFormer) -> None:
        super().__init__()
        self.config = config = network.config
        self.classes, self.map_classes, self.history_seconds = config.classes, (), 0.5
        self.lidar_position = config.lidar_position
        cameras = builtin_rig()
        self.rig = Rig(cameras.cameras[: config.cameras])
        self.cropping = Cropping(Window(cameras[0].width, cameras[0].height), self.rig, True)
        (at_x, at_y, _), cell = config.lidar_position, (config.y[1] - config.y[0]) / config.rows
        left = at_y - config.x[0]
        along_x = at_x + config.y[0], at_x + config.y[1]
        self.grid = Grid(along_x, (left - cell * config.columns, left), cell)
        self.preprocess = Normaliser(config.preprocessing)
        self.anchors = queries.LiveAnchors(config)
        self.network = network

    def forward(
        self,
        images: Tensor,
        calibration: Calibration,
        history: Tensor | None = None,
        now_from_before: Tensor | None = None,
        has_history: Tensor | None = None,
        can_bus: Tensor | None = None,
    ) -> Outputs:
        """`can_bus` is (B, 18), from `can_bus_vector`. Without it, only the motion is known."""
        frame = images, calibration, history, now_from_before, has_history, can_bus
        return self.predict(self.encode(*frame))

    def encode(
        self,
        images: Tensor,
        calibration: Calibration,
        history: Tensor | None = None,
        now_from_before: Tensor | None = None,
        has_history: Tensor | None = None,
        can_bus: Tensor | None = None,
    ) -> Outputs:
        require_calibration(calibration)
        check_frame(images, calibration, calibration.image_shape)
        if can_bus is None:
            if history is not None and now_from_before is None:
                raise Error("a history needs now_from_before, the motion since its frame")
            can_bus = motion_as_can_bus(len(images), now_from_before, images.device)
        inputs, anchors = self.preprocess(images), self.anchors(calibration, images.device)
        expect_shape("images", inputs, "B", self.config.cameras, 3, *anchors.input_shape)
        levels = self.network.features(inputs)
        bev = self.network.encoder(levels, anchors, can_bus, history, has_history)
        return Outputs(bev, queries.in_grid_layout(bev), {})

    def predict(self, encoded: Outputs) -> Outputs:
        logits, codes = self.network.decoder(queries.in_model_layout(encoded.bev))
        heads = {"logits": logits, "codes": queries.codes_in_ego(self.config, codes)}
        return encoded._replace(heads=heads)

    def loss(self, outputs: Outputs, targets: Targets) -> dict[str, Tensor]:
        heads = outputs.heads
        losses = queries.query_losses(heads["logits"], heads["codes"], self.grid, targets)
        return losses | {"total": torch.stack(list(losses.values())).sum()}

    def decode(self, outputs: Outputs) -> Decoded:
        heads = outputs.heads
        found = queries.best_queries(heads["logits"], heads["codes"], self.config.detections)
        return Decoded(*found, outputs.bev[:, :0].detach().float())

    def stages(self) -> dict[str, nn.Module]:
        first = {"preprocess": self.preprocess, "anchors": self.anchors}
        return first | dict(self.network.named_children())

    def input_rig(self, rig: Rig, any_rig: bool = False) -> Rig:
        return self._ordered(rig)

    def prepare(self, images: Mapping[str, NDArray[np.uint8]], rig: Rig) -> NDArray[np.uint8]:
        return np.stack([image_of(camera, images) for camera in self._ordered(rig)])

    def _ordered(self, rig: Rig) -> Rig:
        """nuScenes's cameras go in the published order, and others stay in their own."""
        rig = super()._ordered(rig)
        named = {camera.name.lower().removeprefix("cam_"): camera for camera in rig}
        whole = len(rig) == len(self.rig) or not self._every_camera
        if whole and len(self.rig) == self.config.cameras and set(self.rig.names) <= set(named):
            rig = Rig(named[name] for name in self.rig.names)
        if len(rig) != self.config.cameras:
            raise Error(
                f"the rig has {len(rig)} cameras, but the model takes {self.config.cameras}"
            )
        if len({(camera.width, camera.height) for camera in rig}) > 1:
            raise Error("the cameras' images differ in size: pad them, or use bevformer.Detector")
        return rig

    def _first_history(self, images: Tensor, calibration: Calibration, **can_bus: Tensor) -> Tensor:
        return self.encode(images, calibration, **can_bus).history


def motion_as_can_bus(batch: int, now_from_before: Tensor | None, device: torch.device) -> Tensor:
    """As if the world's axes were those of the vehicle now."""
    can_bus = torch.zeros(batch, LENGTH, device=device)
    can_bus[:, 3:7] = 1
    if now_from_before is not None:
        expect_shape("now_from_before", now_from_before, batch, 4, 4)
        can_bus[:, MOVE] = -now_from_before[:, :3, 3]
        can_bus[:, TURN] = -now_from_before[:, 1, 0].atan2(now_from_before[:, 0, 0]).rad2deg()
    return can_bus
