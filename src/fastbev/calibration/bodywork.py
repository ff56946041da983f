"""The vehicle in its own footage: its body, the lenses' dark rims, and its motion.

Paint reflects the street, so a bonnet changes from frame to frame, while sky and smooth road do
not. What stands still is the body's outline. The body is what such edges cut off from the horizon.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev.calibration.mounts import mount
from fastbev.data.images import Image
from fastbev.data.recordings import Moment, Recording
from fastbev.data.recordings.frames import Trajectory
from fastbev.data.stream import Poses
from fastbev.errors import Error
from fastbev.geometry import Camera, Footprint, Rig, inverse
from fastbev.geometry.camera import mirrored
from fastbev.geometry.checks import Bools, Floats

LEAST_FRAMES, MOST_FRAMES = 8, 32
SPACING = 1.0  # the least metres between the frames that are used

_SIDE = 320  # images are shrunk to this, and lengths below are in such pixels
_FAINT = 0.5  # grey levels a pixel: a gradient this weak counts half
_STILL = 0.75  # how well an edge's direction agrees over the frames, from 0 to 1
_LASTING = 0.8  # of the frames
_GAP = 8  # half the widest gap in an outline
_MARGIN = 2
_ALONG = math.radians(4)  # an edge this near to the direction of travel may be a kerb or a line
_REACH = 40  # how far an outline is followed while it runs in that direction
_FAR = 0.1  # radians from the horizon, within which the street is far and hardly changes
_DARK = 24  # grey levels
_STANDING = 0.9  # of the edges, which stay in place while the vehicle is at rest

Grey = NDArray[np.uint8]

SYNCHRONISED_NS = 2_000_000
_LATER = 0.2  # seconds, in which even a creeping vehicle shows its motion
_MOST_SEARCHED = 200  # moments, for bodywork


class Bodywork:
    """Keeps small copies of at most MOST_FRAMES frames, spread over the distance driven."""

    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self._frames: list[dict[str, Grey]] = []
        self._place: Floats | None = None
        self._places, self._stride = 0, 1

    @property
    def moved(self) -> bool:
        """Whether the vehicle has been in enough places to tell its body from the street."""
        return len(self._frames) >= LEAST_FRAMES

    def add(self, images: Mapping[str, Image], world_from_ego: Floats | None = None) -> None:
        """Offers the next frame. With a pose, its images are read only if they are kept."""
        if world_from_ego is not None:
            # Along the ground alone: a GPS's height drifts while the vehicle stands.
            place, ground = world_from_ego[:3, 3], world_from_ego[:3, :2]
            if self._place is not None and np.linalg.norm((place - self._place) @ ground) < SPACING:
                return
            self._place = place
        self._places += 1
        if (self._places - 1) % self._stride:
            return
        small = _all_shrunk(images, self.rig)
        # Passing traffic does not move most edges in most cameras.
        if world_from_ego is None and self._frames and _kept_edges(self._frames[-1], small) >= 0.5:
            self._places -= 1
            return
        self._frames.append(small)
        if len(self._frames) > MOST_FRAMES:
            self._frames, self._stride = self._frames[::2], 2 * self._stride

    def masked_rig(self) -> Rig:
        """The rig with what was found added to its masks. A camera with none is unchanged."""
        return self.rig.map(self._masked)

    def _masked(self, camera: Camera) -> Camera:
        greys = [frame[camera.name] for frame in self._frames if camera.name in frame]
        if not greys:
            return camera
        return _hiding(camera, _hidden(camera.resize(*_small_size(camera)), np.stack(greys)))


def without_vehicle(rig: Rig, moments: Iterable[Mapping[str, Image]], moving: bool = False) -> Rig:
    """The rig blind to its lenses' rims and its own body, as far as even one moment shows them.

    For cameras that fired while `moving`, the footprint becomes a mask, which moves with them.
    """
    guessed = None if rig.footprint else _between_the_cameras(rig)
    bodywork = Bodywork(Rig(rig, guessed))
    for images in moments:
        bodywork.add(images)
    masked = bodywork.masked_rig()
    return (
        masked.map(lambda c: _footprint_masked(c, bool(guessed))) if moving or guessed else masked
    )


def _between_the_cameras(rig: Rig) -> Footprint | None:
    """Cameras that look outwards all round have the vehicle between them."""
    poses = np.array([mount(camera) for camera in rig])
    places, headings = poses[:, :2, 3], poses[:, :2, 2]
    low, high = places.min(axis=0), places.max(axis=0)
    away = places - (low + high) / 2
    outward = (away * headings).sum(axis=1) > 0.1 * np.linalg.norm(away, axis=1)
    if len(rig) < 3 or not outward.all() or (high - low).min() < 0.01:
        return None
    return Footprint((low[0], high[0]), (low[1], high[1]))


def _footprint_masked(camera: Camera, and_behind: bool) -> Camera:
    """`and_behind` also hides the ground that a camera would see through the vehicle."""
    if (footprint := camera.footprint) is None:
        return camera
    small = replace(camera.resize(*_small_size(camera)), mask=None, footprint=None)
    points, hit = small.ground_points(np.mgrid[: small.width, : small.height].T)
    hidden, viewpoint = footprint.contains(points[..., :2]), mount(camera)[:2, 3]
    corners = np.transpose([footprint.x, footprint.y])
    inner = corners + 0.01 * (corners[::-1] - corners) - viewpoint
    if and_behind and (inner[0] * inner[1] > 0).any():
        with np.errstate(all="ignore"):
            crossings = inner / (points[..., None, :2] - viewpoint)
        enters, leaves = crossings.min(axis=-2).max(axis=-1), crossings.max(axis=-2).min(axis=-1)
        hidden |= (enters > 0) & (enters < np.minimum(leaves, 1))
    return _hiding(camera, hit & hidden)


def _hiding(camera: Camera, hidden: Bools) -> Camera:
    """With `hidden`, which is of the shrunk image, added to its mask."""
    if not hidden.any():
        return camera
    shown = cv2.resize(hidden.astype(np.uint8) * 255, (camera.width, camera.height)) < 128
    return replace(camera, mask=shown if camera.mask is None else shown & camera.mask)


def _small_size(camera: Camera) -> tuple[int, int]:
    scale = min(_SIDE / max(camera.width, camera.height), 1)
    return max(round(camera.width * scale), 1), max(round(camera.height * scale), 1)


def _all_shrunk(images: Mapping[str, Image], rig: Rig) -> dict[str, Grey]:
    return {c.name: _shrunk(images[c.name], c) for c in rig if c.name in images}


def _shrunk(image: Image, camera: Camera) -> Grey:
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    return np.asarray(cv2.resize(grey, _small_size(camera), interpolation=cv2.INTER_AREA), np.uint8)


def _gradient(grey: Grey) -> NDArray[Any]:
    """Grey levels a pixel, across + 1j * down."""
    smooth = cv2.GaussianBlur(grey.astype(np.float32), (0, 0), 1)
    return (cv2.Sobel(smooth, -1, 1, 0) + np.complex64(1j) * cv2.Sobel(smooth, -1, 0, 1)) / 8


def _kept_edges(before: Mapping[str, Grey], now: Mapping[str, Grey]) -> float:
    """The share of the strong edges that stayed in place, in the median camera."""
    shares = []
    for name in before.keys() & now.keys():
        first, second = _gradient(before[name]), _gradient(now[name])
        strong = np.abs(first) > 4 * _FAINT
        kept = np.abs(first - second) < 0.5 * np.abs(first)
        shares.append(kept[strong].mean() if strong.any() else 1.0)
    return float(np.median(shares)) if shares else 0.0


def _hidden(camera: Camera, greys: Grey) -> Bools:
    in_lens = mirrored(camera, np.mgrid[: camera.width, : camera.height].T.astype(float, "C"))
    offsets = in_lens - (camera.lens.cx, camera.lens.cy)
    brightest = greys.max(axis=0)
    hidden = _rim(np.hypot(*(offsets / (camera.lens.fx, camera.lens.fy)).T).T, brightest)
    if len(greys) >= LEAST_FRAMES and min(camera.width, camera.height) > 4 * _GAP:
        rays, valid = camera.lens.rays(in_lens)
        x, y, _ = camera.ground_homography.T
        left, up = rays @ y, rays @ np.cross(x, y)
        edges, normals = _still_edges(greys)
        # A line along the direction of travel keeps one angle about it, and stands still too.
        (left_v, left_u), (up_v, up_u) = np.gradient(left), np.gradient(up)
        turning = left * (up_u + 1j * up_v) - up * (left_u + 1j * left_v)
        between = edges * normals * np.exp(-2j * np.angle(turning))
        cos, sin = (cv2.GaussianBlur(part, (0, 0), 3) for part in (between.real, between.imag))
        fixed = (np.abs(up) > _FAR) & _lasting(greys)
        telling = _long(edges & fixed & (np.abs(np.arctan2(sin, cos)) > 2 * _ALONG))
        near = telling
        for _ in range(_REACH // 4):
            near = edges & _grown(near, 4)
        outside = hidden | ~valid
        for walls in (edges, near):  # the second without the lines that run up to a body
            hidden = hidden | _cut_off(walls, telling, outside, up, brightest <= _DARK)
    return _grown(hidden, _MARGIN)


def _rim(radii: Floats, brightest: Grey) -> Bools:
    """The pixels that are never lit, beyond a circle at which the light ends within a few rings."""
    dark = brightest <= _DARK
    rings = (radii / (radii.max() or 1) * 63).astype(np.int64)
    lit = np.bincount(rings[~dark], minlength=64) / np.maximum(np.bincount(rings.ravel()), 1)
    first = int(np.flatnonzero(lit > 0.05).max(initial=0)) + 1
    if not 24 <= first < 62 or np.median(brightest[rings == first - 6]) < 2 * _DARK:
        return np.zeros_like(dark)
    beyond = rings >= first
    _, parts = cv2.connectedComponents((beyond | dark & (rings > first - 6)).astype(np.uint8))
    return np.isin(parts, parts[beyond])


def _still_edges(greys: Grey) -> tuple[Bools, NDArray[Any]]:
    """Edges that are in nearly every frame, and their normals with doubled angles.

    Doubling makes an edge the same whichever side is brighter, as the street behind it changes.
    """
    agreement = np.zeros(greys.shape[1:], np.complex64)
    strength = np.zeros(greys.shape[1:], np.float32)
    for grey in greys:
        gradient = _gradient(grey)
        agreement += gradient**2 / (np.abs(gradient) ** 2 + _FAINT**2) / len(greys)
        strength += np.abs(gradient) / len(greys)
    # A clear sky has a steady gradient too, but no ridge in it.
    ridge = strength > 1.15 * cv2.GaussianBlur(strength, (0, 0), 3)
    edges = ridge & (np.abs(agreement) > _STILL)
    edges[:2] = edges[-2:] = edges[:, :2] = edges[:, -2:] = False  # sensors have odd outer pixels
    return _long(edges), agreement


def _lasting(greys: Grey) -> Bools:
    """Where nearly every frame has a ridge. Lines on a road are all level, but come and go."""
    strengths = (np.abs(_gradient(grey)) for grey in greys)
    ridges = [each > cv2.GaussianBlur(each, (0, 0), 3) for each in strengths]
    return np.asarray(np.mean(ridges, axis=0) > _LASTING)


def _long(edges: Bools) -> Bools:
    _, parts, boxes, _ = cv2.connectedComponentsWithStats(edges.astype(np.uint8))
    return np.asarray(edges & (boxes[:, 2:4].max(axis=1) > _GAP)[parts])


def _cut_off(walls: Bools, telling: Bools, outside: Bools, up: Floats, dark: Bools) -> Bools:
    """The parts at the image's border that `walls` cut off from the street."""
    border = np.pad(outside[1:-1, 1:-1], 1, constant_values=True)
    free = ~_grown(walls | border, _GAP)
    hidden = np.zeros_like(free)
    if not free.any():
        return hidden
    count, rooms = cv2.connectedComponents(free.astype(np.uint8), connectivity=4)
    # The street is at the horizon, or as near to it as the camera sees.
    level = free & (np.abs(up) <= np.quantile(np.abs(up[free]), 0.1))
    shares = np.bincount(rooms[level], minlength=count) / level.sum()
    street = _grown((shares >= min(0.25, shares.max()))[rooms], _GAP + 1)
    rest = _grown(~_grown(street, 2), 2) & ~outside  # without walls that enclose nothing
    count, parts = cv2.connectedComponents(rest.astype(np.uint8))
    near_street, near_border = _grown(street, 1), _grown(border, 1)
    near_wall, near_telling = _grown(walls, 2), _grown(telling, 2)
    for part in (parts == index for index in range(1, count)):
        outline = part & near_street & ~near_border
        if outline.sum() < 4 * _GAP or not (part & near_border).any():
            continue
        enclosed = near_wall[outline].mean() > 0.7 and near_telling[outline].mean() > 0.3
        # A far skyline stands still on a straight road, and everything does in a frozen camera.
        low = (up[part] < 0).mean() > 0.5 or dark[part].mean() > 0.9
        if enclosed and low and part.sum() < street.sum():
            hidden |= part
    return hidden


def _grown(mask: Bools, radius: int) -> Bools:
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
    return np.asarray(cv2.dilate(mask.astype(np.uint8), disc), bool)


class UnknownMotion(Error):
    """The cameras fired at different times, and the vehicle moved by an unknown amount."""


def motions_of(
    recording: Recording, moment: Moment, at: float, odometry: str | None = None
) -> dict[str, Floats]:
    """`ego_now_from_ego_then` by camera, for the moment that is `at` seconds in."""
    source = recording.poses(odometry) if odometry else None
    stamps = moment.stamps_ns
    skew = max(stamps.values()) - min(stamps.values())
    if skew <= SYNCHRONISED_NS:
        return dict(moment.motions)
    lack = "the recording has no odometry for that time"
    try:
        source = source or recording.poses(None)
    except Error as error:
        lack = str(error)
    if source is not None:
        trajectory = Trajectory(source(), recording.report)
        poses = {
            name: trajectory.at(stamps[name]) for name in sorted(stamps, key=stamps.__getitem__)
        }
        known = {name: pose for name, pose in poses.items() if pose is not None}
        if len(known) == len(poses) and (now := trajectory.at(moment.stamp_ns)) is not None:
            return {name: inverse(now) @ then for name, then in known.items()}
    if _is_at_rest(recording, moment, at):
        return {}
    raise UnknownMotion(
        f"the cameras fired up to {skew / 1e6:.0f} ms apart, the images do not show the vehicle at "
        f"rest, and {lack}"
    )


def _is_at_rest(recording: Recording, moment: Moment, at: float) -> bool:
    step = max(_LATER, 1 / recording.rate)
    for seconds in (at + step, max(at - step, 0), at + 1 / recording.rate):
        with suppress(Error):  # past the end
            if (other := recording.moment(seconds)).stamp_ns != moment.stamp_ns:
                now, then = (_all_shrunk(each.images, recording.rig) for each in (moment, other))
                return _kept_edges(now, then) > _STANDING
    return False


def with_bodywork_masked(recording: Recording, at: float, odometry: str | None = None) -> Rig:
    """The rig, masked where the images stand still while the vehicle drives on from `at`."""
    if recording.still:
        return recording.rig
    source: Callable[[], Poses] | None = None
    with suppress(Error):  # the images tell of motion too
        source = recording.poses(odometry)
    trajectory = None if source is None else Trajectory(source(), recording.report)
    bodywork, until = Bodywork(recording.rig), _MOST_SEARCHED
    # Damage is reported only where it is in the way of the moments that are fitted.
    with suppress(Error), closing(recording.moments(at, _MOST_SEARCHED)) as moments:
        for count, moment in enumerate(moments, 1):
            bodywork.add(moment.images, trajectory.at(moment.stamp_ns) if trajectory else None)
            until = min(until, 2 * count) if bodywork.moved else until
            if count >= until:
                break
    return bodywork.masked_rig() if bodywork.moved else recording.rig
