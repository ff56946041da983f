"""The pinhole views of a camera that the networks are shown.

Networks learn from upright photographs in which objects are large. So a lens that is wide,
distorted or rolled is rectified, and the horizon, where far objects are, is enlarged in tiles.
"""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev.calibration.mounts import posed
from fastbev.geometry import Camera, Pinhole, pose
from fastbev.geometry.checks import Bools, Floats

# A detector shrinks an image to about this, and takes a tile as it is.
NETWORK_SIZE = (1333, 800)
TILE_SIZE = (1333, 640)
TILE_FOCAL = 2400.0  # a car at 50 m is 72 pixels high
TILE_OVERLAP = 0.25
MAX_ENLARGEMENT = 2.5  # past this, blur costs what size gains

_HORIZON = 0.4  # the share of a tile that is above it
_LEAST_GAIN = 1.3  # of a tile's scale over the whole view's
_WIDEST = math.radians(100)  # a wider lens is split into views of _PART
_PART, _PART_OVERLAP = math.radians(90), 1 / 3
_MOST_ROLL, _MOST_PITCH = math.radians(3), math.radians(10)  # of an image that is used as it is
_UP, _DOWN = 0.6, 1.0  # how far a rectified view reaches, as tangents
_LEAST_SIDE = 8
_MASK_STRIDE = 4

# A detector's boxes, (K, 7): view, class, score, and left, top, right and bottom
Rows = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class View:
    """An undistorted pinhole `camera` at a real one's centre, masked where that shows nothing."""

    camera: Camera
    camera_from_view: Floats  # (3, 3)

    def source_pixels(self, source: Camera, pixels: Floats) -> tuple[Floats, Bools]:
        """The view's pixels (..., 2) in the real camera's image, and whether its lens has them."""
        lens = self.camera.lens
        offsets = (pixels - (lens.cx, lens.cy)) / (lens.fx, lens.fy)
        rays = np.concatenate([offsets, np.ones_like(offsets[..., :1])], axis=-1)
        return _pixels_of(source, rays @ self.camera_from_view.T)


def views_of(camera: Camera) -> list[View]:
    """The whole views, then the tiles. Only their masks depend on the camera's mask.

    A camera that looks so steeply down or up that it shows no street has none.
    """
    camera = posed(camera)
    wholes = whole_views(camera)
    return wholes + _tiles(camera, wholes) if wholes else []


def whole_views(camera: Camera) -> list[View]:
    """The image itself if it is an upright pinhole's, or else level views that cover it."""
    camera = posed(camera)
    if _is_plain(camera):
        return [View(replace(camera, footprint=None), np.eye(3))]
    azimuths, slopes = _directions_seen(camera, -_UP, _DOWN)
    if not azimuths.size:
        return []
    width = span if (span := float(np.ptp(azimuths))) <= _WIDEST else _PART
    yaws = _yaws(azimuths, width, _PART_OVERLAP)
    downs = slopes / np.cos(np.abs(azimuths[:, None] - yaws).min(axis=1))
    # Rounding gives like cameras one size, and so one batch.
    top = max(math.floor(downs.min() * 20) / 20, -_UP)
    bottom = min(math.ceil(downs.max() * 20) / 20, _DOWN)
    across = math.ceil(2 * math.tan(width / 2) * 20 - 1e-6) / 20
    if min(across, bottom - top) <= 0:
        return []
    focal = min(_network_scale(across, bottom - top), MAX_ENLARGEMENT * _focal(camera))
    size = max(round(across * focal), _LEAST_SIDE), max(round((bottom - top) * focal), _LEAST_SIDE)
    lens = Pinhole(focal, focal, (size[0] - 1) / 2, -top * focal - 0.5)
    return [_view(camera, size, lens, _level(camera, yaw)) for yaw in yaws]


def horizon_row(view: Camera, column: float) -> float:
    """The row at which level rays cross a column of an upright view."""
    assert view.ego_from_camera is not None
    x, y, z = view.ego_from_camera[2, :3]
    lens = view.lens
    return float(lens.cy - lens.fy * (x * (column - lens.cx) / lens.fx + z) / y)


def _tiles(camera: Camera, wholes: list[View]) -> list[View]:
    whole = wholes[0].camera
    focal = min(TILE_FOCAL, MAX_ENLARGEMENT * _focal(camera))
    if focal < _LEAST_GAIN * whole.lens.fx * _network_scale(whole.width, whole.height):
        return []
    if len(wholes) > 1:
        width, height = TILE_SIZE
        top = -_HORIZON * height / focal
        azimuths, _ = _directions_seen(camera, top, top + height / focal)
        if not azimuths.size:
            return []
        angle = 2 * math.atan(width / 2 / focal)
        lens = Pinhole(focal, focal, (width - 1) / 2, _HORIZON * height - 0.5)
        yaws = _yaws(azimuths, angle, TILE_OVERLAP)
        return [_view(camera, TILE_SIZE, lens, _level(camera, yaw)) for yaw in yaws]
    scale = focal / whole.lens.fx
    across, down = whole.width * scale, whole.height * scale
    width, height = min(TILE_SIZE[0], int(across)), min(TILE_SIZE[1], int(down))
    tiles = []
    for centre in _centres(0, across, width, TILE_OVERLAP):
        horizon = (horizon_row(whole, centre / scale - 0.5) + 0.5) * scale
        top = min(max(horizon - _HORIZON * height, 0), down - height)
        cx = (whole.lens.cx + 0.5) * scale - 0.5 - (centre - width / 2)
        cy = (whole.lens.cy + 0.5) * scale - 0.5 - top
        lens = Pinhole(focal, whole.lens.fy * scale, cx, cy)
        tiles.append(_view(camera, (width, height), lens, wholes[0].camera_from_view))
    return tiles


def _is_plain(camera: Camera) -> bool:
    assert camera.ego_from_camera is not None
    lens, up = camera.lens, camera.ego_from_camera[2, :3]
    if not isinstance(lens, Pinhole) or any(lens.distortion) or any(camera.mirror):
        return False
    angle = math.atan(lens.cx / lens.fx) + math.atan((camera.width - lens.cx) / lens.fx)
    upright = abs(math.atan2(up[0], -up[1])) <= _MOST_ROLL and abs(up[2]) <= math.sin(_MOST_PITCH)
    square = abs(math.log(lens.fx / lens.fy)) <= 0.1
    return upright and square and angle <= _WIDEST and lens.fov_deg is None


def _focal(camera: Camera) -> float:
    return max(camera.lens.pixels_per_radian)


def _network_scale(width: float, height: float) -> float:
    return min(NETWORK_SIZE[0] / max(width, height), NETWORK_SIZE[1] / min(width, height))


def _centres(first: float, last: float, width: float, overlap: float) -> Floats:
    """Of the fewest evenly spaced windows that cover a range and share that part of a width."""
    spare = last - first - width
    if spare <= 0.01 * width:
        return np.array([(first + last) / 2])
    count = math.ceil(spare / (width * (1 - overlap))) + 1
    return np.linspace(first + width / 2, last - width / 2, count)


def _yaws(azimuths: Floats, width: float, overlap: float) -> Floats:
    """Of views that cover the azimuths. Those of a lens that sees all round overlap behind too."""
    extra = width * overlap / 2 if np.ptp(azimuths) > 0.99 * math.tau else 0.0
    return _centres(azimuths.min() - extra, azimuths.max() + extra, width, overlap)


def _level(camera: Camera, yaw: float) -> Floats:
    """`camera_from_view` of a level view, turned left from the camera's heading."""
    assert camera.ego_from_camera is not None
    rotation = camera.ego_from_camera[:3, :3]
    heading = math.atan2(rotation[1, 2], rotation[0, 2])
    return np.asarray(rotation.T @ pose(yaw_deg=math.degrees(heading + yaw))[:3, :3])


def _directions_seen(camera: Camera, top: float, bottom: float) -> tuple[Floats, Floats]:
    """Azimuths from the camera's heading, and slopes downwards, of a lattice of rays in view."""
    azimuth, slope = np.meshgrid(np.radians(np.arange(-180, 180.1, 0.5)), np.linspace(top, bottom))
    rays = np.stack([-np.sin(azimuth), slope, np.cos(azimuth)], axis=-1)
    pixels, valid = _pixels_of(camera, rays @ _level(camera, 0).T)
    seen = valid & replace(camera, mask=None).shows(pixels)
    return azimuth[seen], slope[seen]


def _pixels_of(camera: Camera, rays: Floats) -> tuple[Floats, Bools]:
    pixels, valid = camera.lens.project(rays)
    centre = np.array([camera.lens.cx, camera.lens.cy])
    return np.where(camera.mirror, 2 * centre - pixels, pixels), valid


def _view(camera: Camera, size: tuple[int, int], lens: Pinhole, camera_from_view: Floats) -> View:
    assert camera.ego_from_camera is not None
    placed = camera.ego_from_camera @ pose(rotation=camera_from_view)
    view = View(Camera(camera.name, *size, lens, placed), camera_from_view)
    counts = [math.ceil(side / _MASK_STRIDE) for side in size]
    axes = [(np.arange(n) + 0.5) * side / n - 0.5 for n, side in zip(counts, size, strict=True)]
    pixels, valid = view.source_pixels(camera, np.stack(np.meshgrid(*axes), axis=-1))
    shown = valid & camera.shows(pixels)
    if shown.all():
        return view
    mask = cv2.resize(shown.astype(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT)
    return replace(view, camera=replace(view.camera, mask=mask.astype(bool)))
