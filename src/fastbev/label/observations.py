"""The pinhole views that the networks are shown, and their 2D boxes as observations.

Networks learn from upright photographs in which objects are large. So a lens that is wide,
distorted or rolled is rectified, and the horizon, where far objects are, is enlarged in tiles.

Each edge of a box is a plane through the camera that touches the object.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev.calibration.mounts import mount, posed
from fastbev.geometry import Camera, Pinhole, Rig, pose
from fastbev.geometry.checks import Bools, Floats, Integers
from fastbev.label.classes import CYCLE, FAMILY, NAMES, PERSON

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

LEFT, TOP, RIGHT, BOTTOM, NEAR = range(5)  # NEAR is the surface that a lidar measures
OUTWARD = np.array([-1, -1, 1, 1])

_PIXEL_NOISE, _SIZE_NOISE = 0.8, 0.025  # of an edge: in pixels, and as a share of the box
_BORDER = 0.006  # the share of a view within which an edge counts as cut off
_NMS_IOU = 0.55
_HIDDEN, _BEHIND_A_BOX = 0.1, 0.7  # the chance that an object goes on beyond an edge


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
    x, y, z = mount(view)[2, :3]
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
    lens, up = camera.lens, mount(camera)[2, :3]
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
    rotation = mount(camera)[:3, :3]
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
    placed = mount(camera) @ pose(rotation=camera_from_view)
    view = View(Camera(camera.name, *size, lens, placed), camera_from_view)
    counts = [math.ceil(side / _MASK_STRIDE) for side in size]
    axes = [(np.arange(n) + 0.5) * side / n - 0.5 for n, side in zip(counts, size, strict=True)]
    pixels, valid = view.source_pixels(camera, np.stack(np.meshgrid(*axes), axis=-1))
    shown = valid & camera.shows(pixels)
    if shown.all():
        return view
    mask = cv2.resize(shown.astype(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT)
    return replace(view, camera=replace(view.camera, mask=mask.astype(bool)))


@dataclass(frozen=True)
class Observations:
    """In one frame of reference, whose z is up. Each array has a row for each observation."""

    frame: Integers
    camera: Integers
    origin: Floats  # (K, 3) of the camera
    ray: Floats  # (K, 3) through the middle of the box
    normals: Floats  # (K, 5, 3) outward
    lidar_range: Floats  # along the ground to the NEAR plane, or NaN
    noise: Floats  # (K, 4) of each edge, in radians
    hidden: Floats  # (K, 4) the chance that the object goes on beyond the edge; 1 if cut off
    extent: Floats  # (K, 2) width and height in radians
    votes: Floats  # (K, classes) the detector's scores

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, rows: Integers | Bools) -> "Observations":
        return Observations(*(getattr(self, field.name)[rows] for field in fields(self)))

    @property
    def classes(self) -> Integers:
        return np.asarray(self.votes.argmax(1))

    @property
    def scores(self) -> Floats:
        return np.asarray(self.votes.max(1))

    def by_image(self) -> list[Integers]:
        """The runs of rows that share a frame and a camera."""
        changes = np.flatnonzero(np.diff(self.frame) | np.diff(self.camera)) + 1
        return np.split(np.arange(len(self)), changes) if len(self) else []

    def moved(self, new_from_old: Floats, frame: int) -> "Observations":
        turn = new_from_old[:3, :3].T
        return replace(
            self,
            frame=np.full(len(self), frame),
            origin=self.origin @ turn + new_from_old[:3, 3],
            ray=self.ray @ turn,
            normals=self.normals @ turn,
        )

    @staticmethod
    def joined(parts: Sequence["Observations"]) -> "Observations":
        names = (field.name for field in fields(Observations))
        return Observations(*(np.concatenate([getattr(p, n) for p in parts]) for n in names))


def observe(
    rig: Rig,
    views: Mapping[str, Sequence[View]],
    boxes: Mapping[str, NDArray[Any]],
    classes: Sequence[str],
) -> Observations:
    """Of one frame, in its ego frame. `boxes` are rows of a `Detector` that has these `classes`."""
    numbers = np.array([NAMES.index(name) for name in classes], np.int64)
    parts = []
    for index, camera in enumerate(rig):
        rows = np.asarray(boxes.get(camera.name, np.zeros((0, 7))), np.float64)
        rows = rows[(rows[:, 5:] - rows[:, 3:5] > 1).all(1)]
        found, angles = _edges(index, camera, views[camera.name], rows, numbers)
        parts.append(_with_occlusion(*_without_riders(*_suppressed(found, angles))))
    return Observations.joined(parts)


def _edges(
    index: int, camera: Camera, views: Sequence[View], rows: Floats, numbers: Integers
) -> tuple[Observations, Floats]:
    """Also each box as azimuths and elevations, in which different views can be compared."""
    placed, which, box = mount(camera), rows[:, 0].astype(np.int64), rows[:, 3:]
    own = (view.camera for view in views)
    table = np.array([[c.lens.fx, c.lens.fy, c.lens.cx, c.lens.cy, c.width, c.height] for c in own])
    table = table.reshape(-1, 6)  # a camera that shows no street has no views
    focal, centre, size = (np.tile(table[which, i : i + 2], 2) for i in (0, 2, 4))
    turns = np.reshape([v.camera_from_view for v in views], (-1, 3, 3))
    turns = placed[:3, :3] @ turns[which]
    cut = np.where(OUTWARD < 0, box, size - 1 - box) < _BORDER * size + 1
    usable = np.ones(len(rows), bool)
    for number, view in enumerate(views):
        if view.camera.mask is not None and (here := which == number).any():
            usable[here], masked = _against_mask(view.camera.mask, box[here])
            cut[here] |= masked

    plane, count = (box - centre) / focal, len(rows)
    normals = np.zeros((count, 5, 3))
    normals[:, range(4), [0, 1, 0, 1]], normals[:, :4, 2] = OUTWARD, -OUTWARD * plane
    normals[:, :4] /= np.hypot(1, plane)[..., None]
    middles = np.ones((count, 5, 3))
    middles[..., :2] = (plane[:, None, :2] + plane[:, None, 2:]) / 2
    middles[:, range(4), [0, 1, 0, 1]] = plane
    normals, middles = normals @ turns.swapaxes(1, 2), middles @ turns.swapaxes(1, 2)
    ray = _unit(middles[:, 4])
    normals[:, NEAR] = _unit(ray * (-1, -1, 0))

    heading = np.arctan2(placed[1, 2], placed[0, 2])
    bearing = (middles[..., 0] + 1j * middles[..., 1])[:, :4] * np.exp(-1j * heading)
    depression = np.arctan2(-middles[:, :4, 2], abs(bearing))
    angles = np.where([1, 0, 1, 0], -np.angle(bearing), depression)
    extent = np.maximum(angles[:, 2:] - angles[:, :2], 1e-4)
    # A detector resizes every view to about the same size, so a wide view is a coarse one.
    pixel = size[:, :1] / 800 / focal / (1 + plane**2)
    votes = np.zeros((count, len(NAMES)))
    votes[range(count), numbers[rows[:, 1].astype(np.int64)]] = rows[:, 2]
    found = Observations(
        np.zeros(count, np.int64),
        np.full(count, index),
        np.tile(placed[:3, 3], (count, 1)),
        ray,
        normals,
        np.full(count, np.nan),
        np.hypot(_PIXEL_NOISE * pixel, _SIZE_NOISE * np.tile(extent, 2)),
        np.where(cut, 1.0, _HIDDEN),
        extent,
        votes,
    )
    return found[usable], angles[usable]


def _against_mask(mask: Bools, box: Floats) -> tuple[Bools, Bools]:
    """Whether each box is mostly on the street, and which of its edges end at the mask."""
    steps = np.array([-0.06, 0.2, 0.5, 0.8, 1.06])
    u, v = (box[:, i, None] + steps * (box[:, i + 2] - box[:, i])[:, None] for i in (0, 1))
    rows = v.round().clip(0, mask.shape[0] - 1).astype(np.int64)
    columns = u.round().clip(0, mask.shape[1] - 1).astype(np.int64)
    hidden = ~mask[rows[:, :, None], columns[:, None]]
    sides = hidden[:, 1:4, 0], hidden[:, 0, 1:4], hidden[:, 1:4, 4], hidden[:, 4, 1:4]
    return hidden[:, 1:4, 1:4].mean((1, 2)) < 0.5, np.stack(sides, 1).mean(2) > 0.5


def _suppressed(found: Observations, angles: Floats) -> tuple[Observations, Floats]:
    """NMS within each family, in which the suppressed boxes vote on the edges and the class."""
    if not len(found):
        return found, angles
    cut, family = found.hidden == 1, FAMILY[found.classes]
    # Beyond an edge that a view cut off, another box may go on as it likes.
    outer = angles * OUTWARD
    clipped = np.where(cut[None], np.minimum(outer[:, None], outer[None]), outer[:, None])
    areas = _area(clipped)
    common = _area(np.minimum(outer[:, None], outer[None]))
    alike = (common > _NMS_IOU * (areas + areas.T - common)) & (family[:, None] == family)
    leaders = np.full(len(found), -1)
    for row in np.argsort(cut.sum(1) - found.scores - 1e-3 * _area(outer), kind="stable").tolist():
        if leaders[row] < 0:
            leaders[alike[row] & (leaders < 0)] = row
            leaders[row] = row
    kept = np.unique(leaders)
    members = leaders == kept[:, None]

    weights = members[..., None] * np.where(cut, 1e-6, 1) * found.scores[:, None] ** 4
    weights = weights / found.noise**2
    weights /= weights.sum(1, keepdims=True)
    merged = found[kept]
    merged.normals[:, :4] = _unit(np.einsum("mke,kec->mec", weights, found.normals[:, :4]))
    angles, noise = (weights * angles).sum(1), (weights * found.noise).sum(1)
    return replace(
        merged,
        noise=noise,
        hidden=np.where((members[..., None] & ~cut).any(1), _HIDDEN, 1.0),
        extent=np.maximum(angles[:, 2:] - angles[:, :2], 1e-4),
        votes=(members[..., None] * found.votes).max(1),
    ), angles


def _without_riders(found: Observations, angles: Floats) -> tuple[Observations, Floats]:
    """A person astride a cycle becomes its top, and one inside a vehicle is dropped."""
    family, outer = FAMILY[found.classes], angles * OUTWARD
    inside = _area(np.minimum(outer[:, None], outer[None])) / _area(outer)[:, None]
    width, height = found.extent.T
    # From the person in each row to the object in each column, as a share of that object's size.
    aside = abs((angles[:, 0] + angles[:, 2])[:, None] - angles[:, 0] - angles[:, 2]) / 2 / width
    feet = (angles[:, BOTTOM] - angles[:, BOTTOM, None]) / height
    person = (family == PERSON)[:, None]
    rides = person & (family == CYCLE) & (aside < 0.3) & (feet > 0.02) & (feet < 0.7)
    rides &= (angles[:, TOP, None] < angles[:, TOP]) & (height[:, None] < 2.2 * height)
    drives = person & (family < CYCLE) & (inside > 0.95) & (feet > 0.35)
    drives &= height[:, None] < 2 * width[:, None]
    for rider, cycle in zip(*np.nonzero(rides), strict=True):
        found.normals[cycle, TOP] = found.normals[rider, TOP]
        angles[cycle, TOP] = angles[rider, TOP]
        found.extent[cycle, 1] = angles[cycle, BOTTOM] - angles[cycle, TOP]
    kept = ~(rides | drives).any(1)
    return found[kept], angles[kept]


def _with_occlusion(found: Observations, angles: Floats) -> Observations:
    """Marks the edges that lie in the box of something nearer, which is lower in the image."""
    low, high = angles[:, :2], angles[:, 2:]
    shared = np.minimum(high[:, None], high) - np.maximum(low[:, None], low)
    along = (shared / found.extent[:, None])[..., [1, 0, 1, 0]] > (0.5, 0.5, 0.5, 0.4)
    beyond = (angles + 2 * OUTWARD * found.noise)[:, None]
    across = (beyond > np.tile(low, 2)) & (beyond < np.tile(high, 2))
    nearer = (angles[:, BOTTOM] > angles[:, BOTTOM, None]) & (found.scores > 0.7)
    covered = (along & across & nearer[..., None]).any(1) & (np.arange(4) != TOP)
    return replace(found, hidden=np.maximum(found.hidden, covered * _BEHIND_A_BOX))


def _area(outer: Floats) -> Floats:
    return np.asarray(np.maximum(outer[..., :2] + outer[..., 2:], 1e-6).prod(-1))


def _unit(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12))
