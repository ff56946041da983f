"""BEVFormer's settings, its published variants, and its 18 numbers of CAN bus motion."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, model_validator

from fastbev.data import nuscenes
from fastbev.data.frame import level_lidar
from fastbev.errors import Error
from fastbev.geometry import Grid, Rig, checks, poses
from fastbev.geometry.checks import MAX_CAMERAS, Floats
from fastbev.nn.preprocessing import Preprocessing
from fastbev.nn.resnet import ResNetConfig
from fastbev.nn.settings import Settings

Revision = Literal["rev2022", "rev2023"]
Few = Annotated[int, Field(ge=1, le=32)]
Many = Annotated[int, Field(ge=1, le=16384)]
Side = Annotated[int, Field(ge=1, le=2048)]

LENGTH = 18
MOVE = slice(0, 3)  # metres along the world's axes since the last frame
HEADING = 16  # radians in [0, 2 pi)
TURN = 17  # degrees since the last frame, not wrapped


class BEVFormerConfig(Settings):
    """A BEVFormer's settings. The defaults are BEVFormer-tiny's, but for `pivot`.

    The model works in a lidar frame: x right, y forward, z up. Columns run along x, rows along y.
    """

    kind: Literal["bevformer"] = "bevformer"
    classes: tuple[str, ...] = Field(default=nuscenes.CLASSES, min_length=1, max_length=1024)
    cameras: int = Field(default=6, ge=1, le=MAX_CAMERAS)
    preprocessing: Preprocessing = Preprocessing(scale=0.5)
    backbone: ResNetConfig = ResNetConfig(depth=50, stages=(4,))
    extra_levels: int = Field(default=0, ge=0, le=4)

    rows: Side = 50
    columns: Side = 50
    x: tuple[float, float] = (-51.2, 51.2)
    y: tuple[float, float] = (-51.2, 51.2)
    z: tuple[float, float] = (-5.0, 3.0)
    lidar_position: tuple[float, float, float] = nuscenes.LIDAR_POSITION  # in the ego frame

    # rev2022 shifts the current frame's samples by the ego motion, as well as the history's.
    revision: Revision = "rev2022"
    # The (column, row) about which the history turns. None is the lidar's position.
    pivot: tuple[float, float] | None = None

    width: Many = 256
    heads: Few = 8
    feedforward_width: Many = 512
    encoder_layers: Few = 3
    decoder_layers: Few = 6
    anchors: Few = 4  # heights for each cell
    spatial_points: Few = 8  # for each head and level
    temporal_points: Few = 4
    decoder_points: Few = 4
    queries: Many = 900
    detections: Many = 300
    dropout: float = Field(default=0.1, ge=0, lt=1)

    @model_validator(mode="after")
    def _consistent(self) -> "BEVFormerConfig":
        for axis in "xyz":
            checks.interval(axis, getattr(self, axis))
        if self.width % 2 or self.width % self.heads:
            raise Error(
                f"width is {self.width}, expected a multiple of 2 and of {self.heads} heads"
            )
        if self.spatial_points % self.anchors:
            raise Error(
                f"spatial_points is {self.spatial_points}, "
                f"expected a multiple of the {self.anchors} anchors"
            )
        return self

    @property
    def levels(self) -> int:
        return len(self.backbone.stages) + self.extra_levels

    @property
    def ego_from_lidar(self) -> Floats:
        """A level lidar at `lidar_position`."""
        return level_lidar(self.lidar_position)

    def require_cameras(self, rig: Rig) -> None:
        if len(rig) != self.cameras:
            raise Error(f"the rig has {len(rig)} cameras, but the model takes {self.cameras}")

    def on_grid(self, grid: Grid, z: tuple[float, float] = (-3.0, 5.0)) -> "BEVFormerConfig":
        """These settings over the cells of a Grid, for training afresh. `z` is in the ego frame.

        `bev.flip(-1).mT` then lays the model's BEV map out as the Grid does.
        """
        if not isinstance(grid, Grid):
            raise Error(f"grid is {checks.shown(grid)}, expected a Grid")
        _, along_y, along_x = grid.shape
        return self.replace(
            rows=along_x,
            columns=along_y,
            x=(-grid.y[1], -grid.y[0]),
            y=grid.x,
            z=z,
            lidar_position=(0, 0, 0),
            pivot=None,
        )


# The published models turn their history about cell (100, 100), whatever their size.
_TINY = BEVFormerConfig(pivot=(100, 100))
_CAFFE_INPUT = Preprocessing(order="bgr", mean=(103.53, 116.28, 123.675), std=(1, 1, 1))
_CAFFE_RESNET = ResNetConfig(depth=101, stages=(4,), deformable_stages=(3, 4), stride_on_1x1=True)

VARIANTS = {
    "tiny": _TINY,
    "small": _TINY.replace(
        preprocessing=_CAFFE_INPUT.replace(scale=0.8), backbone=_CAFFE_RESNET, rows=150, columns=150
    ),
    "base": _TINY.replace(
        preprocessing=_CAFFE_INPUT,
        backbone=_CAFFE_RESNET.replace(stages=(2, 3, 4)),
        extra_levels=1,
        rows=200,
        columns=200,
        encoder_layers=6,
    ),
}


@dataclass(frozen=True)
class CanData:
    """Readings in the ego frame, as in nuScenes's `pose` message. Zeros stand for no data.

    Acceleration includes gravity. `quaternion_sign` is the sign of w in the data set's ego pose,
    which the model sees but a rotation matrix does not determine.
    """

    acceleration: ArrayLike = (0.0, 0.0, 0.0)  # m/s^2
    rotation_rate: ArrayLike = (0.0, 0.0, 0.0)  # rad/s
    velocity: ArrayLike = (0.0, 0.0, 0.0)  # m/s
    quaternion_sign: int = 1


def can_bus_vector(
    world_from_ego: ArrayLike,
    world_from_previous_ego: ArrayLike | None = None,
    can: CanData | None = None,
) -> Floats:
    """The model's `can_bus` input. Differences are taken here, in float64."""
    can = CanData() if can is None else can
    if not isinstance(can, CanData):
        raise Error(f"can is {checks.shown(can)}, expected a CanData")
    if can.quaternion_sign not in (1, -1):
        raise Error(f"quaternion_sign is {checks.shown(can.quaternion_sign)}, expected 1 or -1")
    now = poses.rigid("world_from_ego", world_from_ego)
    vector = np.zeros(LENGTH)
    # The original's loader meant to store the quaternion, but stores w four times.
    vector[3:7] = can.quaternion_sign * math.sqrt(max(np.trace(now), 0)) / 2
    for start, name in ((7, "acceleration"), (10, "rotation_rate"), (13, "velocity")):
        vector[start : start + 3] = checks.finite(name, getattr(can, name), (3,), limit=1e3)
    vector[HEADING] = _heading(now)
    if world_from_previous_ego is not None:
        before = poses.rigid("world_from_previous_ego", world_from_previous_ego)
        vector[MOVE] = now[:3, 3] - before[:3, 3]
        vector[TURN] = math.degrees(_heading(now) - _heading(before))
    return vector


def _heading(world_from_ego: Floats) -> float:
    return math.atan2(world_from_ego[1, 0], world_from_ego[0, 0]) % math.tau
