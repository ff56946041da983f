"""The rig that a model was trained on: keeping it in a configuration, and holding others to it."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field, model_validator

from fastbev.errors import Error
from fastbev.geometry import Camera, Footprint, Rig, checks
from fastbev.geometry.lenses import LENSES
from fastbev.geometry.limits import MAX_CAMERAS
from fastbev.nn.settings import Settings

MAX_DEGREES, MAX_METRES, MAX_FOCAL_CHANGE = 3.0, 0.1, 0.05
_ROUNDING = 1e-9

Pair = tuple[float, float]
Row = tuple[float, float, float, float]


class StoredCamera(Settings):
    """A posed camera without its mask, which always comes with the actual calibration."""

    name: str
    width: int
    height: int
    lens: str
    focal: Pair
    centre: Pair
    distortion: tuple[float, ...] = ()
    fov_deg: float | None = None
    mirror: tuple[bool, bool] = (False, False)
    padding: Row = (0, 0, 0, 0)
    ego_from_camera: tuple[Row, Row, Row, Row]

    @staticmethod
    def of(camera: Camera) -> "StoredCamera":
        if camera.ego_from_camera is None:
            raise Error(f"camera {camera.name!r} is placed by a homography: a model needs its pose")
        lens = camera.lens
        return StoredCamera(
            name=camera.name,
            width=camera.width,
            height=camera.height,
            lens=lens.model,
            focal=(lens.fx, lens.fy),
            centre=(lens.cx, lens.cy),
            distortion=lens.parameters,
            fov_deg=lens.fov_deg,
            mirror=camera.mirror,
            padding=camera.padding,
            ego_from_camera=camera.ego_from_camera.tolist(),
        )

    def build(self) -> Camera:
        if self.lens not in LENSES:
            raise Error(f"lens is {checks.shown(self.lens)}, expected {' or '.join(LENSES)}")
        lens = LENSES[self.lens].of_parameters(
            self.focal, self.centre, self.distortion, self.fov_deg
        )
        pose = np.array(self.ego_from_camera)
        return Camera(
            self.name, self.width, self.height, lens, pose, mirror=self.mirror, padding=self.padding
        )


class StoredRig(Settings):
    cameras: Annotated[tuple[StoredCamera, ...], Field(min_length=1, max_length=MAX_CAMERAS)]
    footprint: tuple[Pair, Pair] | None = None

    @model_validator(mode="after")
    def _usable(self) -> "StoredRig":
        self.build()
        return self

    @staticmethod
    def of(rig: Rig) -> "StoredRig":
        footprint = (rig.footprint.x, rig.footprint.y) if rig.footprint else None
        return StoredRig(cameras=tuple(map(StoredCamera.of, rig)), footprint=footprint)

    def build(self) -> Rig:
        footprint = Footprint(*self.footprint) if self.footprint else None
        return Rig((camera.build() for camera in self.cameras), footprint)


def require_same_rig(rig: Rig, trained: Rig) -> None:
    """Raises unless cameras of the same names and image size are where the model expects them."""
    if problem := next(filter(None, _differences(rig, trained)), None):
        raise Error(
            f"this is not the model's rig: {problem}. Weights do not carry across rigs, so train "
            "on this one, or allow any rig"
        )


def _differences(rig: Rig, trained: Rig) -> list[str | None]:
    if rig.names != trained.names:
        return [f"its cameras are {', '.join(rig.names)}, expected {', '.join(trained.names)}"]
    return [_difference(camera, trained[camera.name]) for camera in rig]


def _difference(camera: Camera, trained: Camera) -> str | None:
    subject, lens = f"camera {camera.name!r}", camera.lens
    pose, expected = (np.array(StoredCamera.of(c).ego_from_camera) for c in (camera, trained))
    if lens.model != trained.lens.model:
        return f"{subject} has a {lens.model} lens, expected {trained.lens.model}"
    if camera.mirror != trained.mirror:
        return f"{subject} is mirrored differently"
    cosine = (np.trace(expected[:3, :3].T @ pose[:3, :3]) - 1) / 2
    if (degrees := math.degrees(math.acos(np.clip(cosine, -1, 1)))) > MAX_DEGREES + _ROUNDING:
        return f"{subject} is turned by {degrees:.2f} degrees, past the limit of {MAX_DEGREES:g}"
    if (metres := math.dist(pose[:3, 3], expected[:3, 3])) > MAX_METRES + _ROUNDING:
        return f"{subject} has moved by {metres:.3f} m, past the limit of {MAX_METRES:g}"
    change = np.abs(np.divide(lens.pixels_per_radian, trained.lens.pixels_per_radian) - 1).max()
    if change > MAX_FOCAL_CHANGE + _ROUNDING:
        return (
            f"the focal length of {subject} differs by {change:.1%}, "
            f"past the limit of {MAX_FOCAL_CHANGE:.0%}"
        )
    return None
