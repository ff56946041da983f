"""A detector's 2D boxes as observations: one for each object and camera, whatever the lens.

Each edge of a box is a plane through the camera that touches the object.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastbev.geometry import Camera, Rig
from fastbev.geometry.checks import Bools, Floats, Integers
from fastbev.label.classes import CYCLE, FAMILY, NAMES, PERSON
from fastbev.label.views import View

LEFT, TOP, RIGHT, BOTTOM, NEAR = range(5)  # NEAR is the surface that a lidar measures
OUTWARD = np.array([-1, -1, 1, 1])

_PIXEL_NOISE, _SIZE_NOISE = 0.8, 0.025  # of an edge: in pixels, and as a share of the box
_BORDER = 0.006  # the share of a view within which an edge counts as cut off
_NMS_IOU = 0.55
_HIDDEN, _BEHIND_A_BOX = 0.1, 0.7  # the chance that an object goes on beyond an edge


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
    assert camera.ego_from_camera is not None
    which, box = rows[:, 0].astype(np.int64), rows[:, 3:]
    table = np.array([[*_intrinsics(v.camera), v.camera.width, v.camera.height] for v in views])
    table = table.reshape(-1, 6)  # a camera that shows no street has no views
    focal, centre, size = (np.tile(table[which, i : i + 2], 2) for i in (0, 2, 4))
    turns = np.reshape([v.camera_from_view for v in views], (-1, 3, 3))
    turns = camera.ego_from_camera[:3, :3] @ turns[which]
    cut = np.where(OUTWARD < 0, box, size - 1 - box) < _BORDER * size + 1
    usable = np.ones(len(rows), bool)
    for number, view in enumerate(views):
        if view.camera.mask is not None and (own := which == number).any():
            usable[own], masked = _against_mask(view.camera.mask, box[own])
            cut[own] |= masked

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

    axis = camera.ego_from_camera[:2, 2]
    bearing = (middles[..., 0] + 1j * middles[..., 1])[:, :4] * np.exp(
        -1j * np.arctan2(*axis[::-1])
    )
    angles = np.where(
        [1, 0, 1, 0], -np.angle(bearing), np.arctan2(-middles[:, :4, 2], abs(bearing))
    )
    extent = np.maximum(angles[:, 2:] - angles[:, :2], 1e-4)
    # A detector resizes every view to about the same size, so a wide view is a coarse one.
    pixel = size[:, :1] / 800 / focal / (1 + plane**2)
    votes = np.zeros((count, len(NAMES)))
    votes[range(count), numbers[rows[:, 1].astype(np.int64)]] = rows[:, 2]
    found = Observations(
        np.zeros(count, np.int64),
        np.full(count, index),
        np.tile(camera.ego_from_camera[:3, 3], (count, 1)),
        ray,
        normals,
        np.full(count, np.nan),
        np.hypot(_PIXEL_NOISE * pixel, _SIZE_NOISE * np.tile(extent, 2)),
        np.where(cut, 1.0, _HIDDEN),
        extent,
        votes,
    )
    return found[usable], angles[usable]


def _intrinsics(camera: Camera) -> list[float]:
    return [getattr(camera.lens, name) for name in ("fx", "fy", "cx", "cy")]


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
        found.normals[cycle, TOP], angles[cycle, TOP] = (
            found.normals[rider, TOP],
            angles[rider, TOP],
        )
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
