"""The rig that a model was trained on, the crops of its images, and holding other rigs to it.

A crop is given by its top: its first row, which is negative where a short image is padded above.
libfastbev's pipeline/crops.cpp follows a change of rig in the same way, by docs/training.md.
"""

import base64
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field, model_validator

from fastbev.errors import Error
from fastbev.geometry import Camera, Footprint, Grid, Rig, checks
from fastbev.geometry.camera import nearest
from fastbev.geometry.checks import MAX_CAMERAS, Bools, Floats, Integers
from fastbev.geometry.lenses import LENSES
from fastbev.nn.preprocessing import scaled_height
from fastbev.nn.settings import Settings

MAX_DEGREES, MAX_METRES, MAX_FOCAL_CHANGE = 3.0, 0.1, 0.05
MAX_MASK_PIXELS = 2**28  # of a whole rig
_ROUNDING = 1e-9

Pair = tuple[float, float]
Row = tuple[float, float, float, float]

_FARTHEST, _RINGS, _DIRECTIONS = 50.0, 19, 180
# Shares of what the best crop shows. Weights are used to their crop, so that is given up later.
_ENOUGH_FOR_NEW, _ENOUGH_FOR_TRAINED = 0.98, 0.9
_BLIND_RIG, _BLIND_CAMERA = 0.5, 0.25  # shares of what the whole images show
_MAX_SHIFT = 0.1  # of the principal point, in input heights


class StoredCamera(Settings):
    """A posed camera."""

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
    mask: str | None = Field(default=None, repr=False)  # its bits, deflated, in Base64

    @staticmethod
    def of(camera: Camera) -> "StoredCamera":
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
            ego_from_camera=_pose(camera).tolist(),
            mask=None if camera.mask is None else _packed(camera.mask),
        )

    def build(self) -> Camera:
        if self.lens not in LENSES:
            raise Error(f"lens is {checks.shown(self.lens)}, expected {' or '.join(LENSES)}")
        lens = LENSES[self.lens].of_parameters(
            self.focal, self.centre, self.distortion, self.fov_deg
        )
        pose = np.array(self.ego_from_camera)
        camera = Camera(
            self.name, self.width, self.height, lens, pose, mirror=self.mirror, padding=self.padding
        )
        return camera if self.mask is None else replace(camera, mask=_unpacked(self.mask, camera))


class StoredRig(Settings):
    cameras: Annotated[tuple[StoredCamera, ...], Field(min_length=1, max_length=MAX_CAMERAS)]
    footprint: tuple[Pair, Pair] | None = None

    @model_validator(mode="after")
    def _usable(self) -> "StoredRig":
        pixels = sum(abs(c.width * c.height) for c in self.cameras if c.mask is not None)
        if pixels > MAX_MASK_PIXELS:
            raise Error(f"its masks have {pixels} pixels, past the limit of {MAX_MASK_PIXELS}")
        self.build()
        return self

    @staticmethod
    def of(rig: Rig) -> "StoredRig":
        footprint = (rig.footprint.x, rig.footprint.y) if rig.footprint else None
        return StoredRig(cameras=tuple(map(StoredCamera.of, rig)), footprint=footprint)

    def build(self) -> Rig:
        footprint = Footprint(*self.footprint) if self.footprint else None
        return Rig((camera.build() for camera in self.cameras), footprint)


def _packed(mask: Bools) -> str:
    return base64.b64encode(zlib.compress(np.packbits(mask).tobytes())).decode()


def _unpacked(text: str, camera: Camera) -> Bools:
    pixels, inflater = camera.width * camera.height, zlib.decompressobj()
    size = math.ceil(pixels / 8)
    try:
        data = inflater.decompress(base64.b64decode(text), size + 1)
    except (ValueError, zlib.error):
        data = b""
    if len(data) != size or not inflater.eof:
        raise Error(f"the mask of camera {camera.name!r} is damaged, or of another size")
    bits = np.unpackbits(np.frombuffer(data, np.uint8), count=pixels)
    return bits.reshape(camera.height, camera.width).astype(bool)


def require_same_rig(rig: Rig, trained: Rig) -> None:
    """Raises unless cameras of the same names and image size are where the model expects them."""
    names = f"its cameras are {', '.join(rig.names)}, expected {', '.join(trained.names)}"
    problems = map(_difference, rig, trained) if rig.names == trained.names else [names]
    if problem := next(filter(None, problems), None):
        raise Error(
            f"this is not the model's rig: {problem}. Weights do not carry across rigs, so train "
            "on this one, or allow any rig"
        )


def focal_change(camera: Camera, trained: Camera, scale: float = 1.0) -> float:
    """As a share, once `camera`'s image is scaled."""
    ratio = np.divide(camera.lens.pixels_per_radian, trained.lens.pixels_per_radian)
    return float(np.abs(scale * ratio - 1).max())


def _difference(camera: Camera, trained: Camera) -> str | None:
    subject, lens = f"camera {camera.name!r}", camera.lens
    pose, expected = _pose(camera), _pose(trained)
    if lens.model != trained.lens.model:
        return f"{subject} has a {lens.model} lens, expected {trained.lens.model}"
    if camera.mirror != trained.mirror:
        return f"{subject} is mirrored differently"
    cosine = (np.trace(expected[:3, :3].T @ pose[:3, :3]) - 1) / 2
    if (degrees := math.degrees(math.acos(np.clip(cosine, -1, 1)))) > MAX_DEGREES + _ROUNDING:
        return f"{subject} is turned by {degrees:.2f} degrees, past the limit of {MAX_DEGREES:g}"
    if (metres := math.dist(pose[:3, 3], expected[:3, 3])) > MAX_METRES + _ROUNDING:
        return f"{subject} has moved by {metres:.3f} m, past the limit of {MAX_METRES:g}"
    if (change := focal_change(camera, trained)) > MAX_FOCAL_CHANGE + _ROUNDING:
        return (
            f"the focal length of {subject} differs by {change:.1%}, "
            f"past the limit of {MAX_FOCAL_CHANGE:.0%}"
        )
    return None


@dataclass(frozen=True)
class Window:
    """An input's size, and how far from the cameras the street matters, in metres."""

    width: int
    height: int
    reach: float = _FARTHEST

    @staticmethod
    def over(grid: Grid, width: int, height: int) -> "Window":
        return Window(width, height, min(max(map(abs, (*grid.x, *grid.y))), _FARTHEST))

    def bottom(self, camera: Camera) -> int:
        """The top of the lowest crop."""
        return scaled_height(camera, self.width) - self.height

    def fitted(self, rig: Rig, tops: Sequence[int]) -> Rig:
        return Rig(self._cropped(camera, top) for camera, top in zip(rig, tops, strict=True))

    def _cropped(self, camera: Camera, top: int) -> Camera:
        if (camera.width, camera.height) == (self.width, self.height):
            return camera
        scaled = camera.resize(self.width, scaled_height(camera, self.width))
        return scaled.crop(0, top, self.width, self.height) if top >= 0 else scaled.pad(top=-top)

    def choose(self, camera: Camera, usual: int | None = None) -> int:
        """The crop that shows most of the street, unless `usual`, or the lowest, nearly does."""
        enough = _ENOUGH_FOR_NEW if usual is None else _ENOUGH_FOR_TRAINED
        usual = self.bottom(camera) if usual is None else usual
        if self.bottom(camera) <= 0:
            return usual
        # From wheels to heads, and above the horizon however high the camera is.
        heights = 0.0, 1.0, max(2.0, _pose(camera)[2, 3] + 0.5)
        rows = self._points_by_row(camera, heights)
        if not rows.any():  # it watches the ground nearby
            rows = replace(self, reach=self.reach / 10)._points_by_row(camera, (0.0,))
        above = np.concatenate([[0], rows.cumsum()])
        shown = above[self.height :] - above[: -self.height]
        if shown[usual] >= enough * shown.max():
            return usual
        best = np.flatnonzero(shown == shown.max())
        return int(best[len(best) // 2])

    def require_sight(self, rig: Rig, tops: Sequence[int]) -> None:
        """Raises if the crops hide most of the street that the whole images show."""
        rows = [self._points_by_row(camera, (1.0,)) for camera in rig]
        kept = [r[max(top, 0) : top + self.height].sum() for r, top in zip(rows, tops, strict=True)]
        whole = [each.sum() for each in rows]
        parts = [("the cameras", sum(kept), sum(whole), _BLIND_RIG)] + [
            (f"camera {name!r}", shown, seen, _BLIND_CAMERA)
            for name, shown, seen in zip(rig.names, kept, whole, strict=True)
        ]
        for subject, shown, seen, least in parts:
            if shown < least * seen:
                raise Error(
                    f"the model would be blind: its input of {self.width} x {self.height} shows "
                    f"{shown / seen:.0%} of the points 1 m high, {self.reach / 10:g} to "
                    f"{self.reach:g} m away, that are in view of {subject}. Train with a greater "
                    "input.height, and input.crop: street"
                )

    def _points_by_row(self, camera: Camera, heights: Sequence[float]) -> Integers:
        """How many points of the street around the camera each row of its scaled image shows."""
        distance, angle, z = np.meshgrid(
            np.linspace(self.reach / 10, self.reach, _RINGS),
            np.arange(_DIRECTIONS) * 2 * math.pi / _DIRECTIONS,
            heights,
        )
        x, y = _pose(camera)[:2, 3]
        points = np.stack([x + distance * np.cos(angle), y + distance * np.sin(angle), z], -1)
        pixels, visible = camera.project(points)
        rows = scaled_height(camera, self.width)
        scaled = (pixels[visible, 1] + 0.5) * rows / camera.height - 0.5
        return np.bincount(nearest(scaled, rows), minlength=rows)


@dataclass(frozen=True)
class Cropping:
    """A model's crops, for whichever cameras it is given."""

    window: Window
    trained: Rig  # at the input's size
    at_bottom: bool  # every crop was the lowest, so that of another image is too

    def tops(self, rig: Rig) -> list[int]:
        """For raw cameras in the model's order.

        One that is mounted as in training has the crop of training, whatever its resolution.
        Another keeps that crop only if it shows the street.
        """
        # Cameras pair up by name, or else by place, as in a pipeline.
        by_place = len(rig) == len(self.trained) and set(rig.names) != set(self.trained.names)
        names = rig.names if by_place else self.trained.names
        partners = dict(zip(names, self.trained, strict=True))
        tops, moved = [], False
        for camera in rig:
            trained = partners.get(camera.name)
            top = self._usual(camera, trained) if trained else self.window.bottom(camera)
            if not (trained and self._alike(camera, top, trained)):
                top, moved = self.window.choose(camera, top), True
            tops.append(top)
        if moved:
            self.window.require_sight(rig, tops)
        return tops

    def _usual(self, camera: Camera, trained: Camera) -> int:
        bottom = self.window.bottom(camera)
        if self.at_bottom:
            return bottom
        return min(max(round(self._centre_row(camera) - trained.lens.cy), 0), bottom)

    def _alike(self, camera: Camera, top: int, trained: Camera) -> bool:
        """Whether the horizon is where it was. Driving and turning do not change that."""
        upright = _pose(camera)[2, :3] @ _pose(trained)[2, :3]
        shift = abs(self._centre_row(camera) - top - trained.lens.cy) / self.window.height
        return bool(
            (camera.lens.model, camera.mirror) == (trained.lens.model, trained.mirror)
            and upright >= math.cos(math.radians(MAX_DEGREES)) - 1e-9
            and focal_change(camera, trained, self.window.width / camera.width) <= MAX_FOCAL_CHANGE
            and shift <= _MAX_SHIFT
        )

    def _centre_row(self, camera: Camera) -> float:
        rows = scaled_height(camera, self.window.width)
        return (camera.lens.cy + 0.5) * rows / camera.height - 0.5


def require_view_of(grid: Grid, rig: Rig) -> None:
    """Raises if no camera sees any of the grid, as when a pose has the wrong axes."""
    cell = grid.cell * math.ceil(max(grid.shape[1:]) / 128)
    x, y = (np.arange(start + grid.cell / 2, stop, cell) for start, stop in (grid.x, grid.y))
    points = np.stack(np.meshgrid(x, y, (0.0, 1.0)), -1)
    if not any(camera.project(points)[1].any() for camera in rig):
        raise Error(
            "the model would be blind: no camera sees any of its grid. Check the rig with "
            "`fastbev rig check`"
        )


def _pose(camera: Camera) -> Floats:
    if camera.ego_from_camera is None:
        raise Error(f"camera {camera.name!r} is placed by a homography: a model needs its pose")
    return camera.ego_from_camera
