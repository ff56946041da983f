"""One camera: a lens, a place on the vehicle, and the part of the image that shows the world."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastbev.errors import Error
from fastbev.geometry import checks, poses
from fastbev.geometry.checks import MAX_MAGNITUDE, MAX_SIDE, Bools, Floats
from fastbev.geometry.lenses import Lens


@dataclass(frozen=True)
class Footprint:
    """A closed rectangle, (min, max) metres in the ego frame, that hides points at every height."""

    x: tuple[float, float]
    y: tuple[float, float]

    def __post_init__(self) -> None:
        with checks.about("footprint"):
            checks.assign(self, x=checks.interval("x", self.x), y=checks.interval("y", self.y))

    def contains(self, xy: ArrayLike) -> Bools:
        """Whether each of the points (..., 2) is inside or on the edge."""
        x, y = np.moveaxis(checks.vectors("xy", xy, 2), -1, 0)
        return np.asarray((self.x[0] <= x) & (x <= self.x[1]) & (self.y[0] <= y) & (y <= self.y[1]))


@dataclass(frozen=True, eq=False)
class Camera:
    """A camera placed by either `ego_from_camera` (4x4) or `ray_from_ground` (3x3).

    `mask` is (height, width) and true where the world is visible. `mirror` says whether x and y
    are flipped, so that `u = cx - fx * x`. `padding` is the unseen pixels at the left, top, right
    and bottom. A Rig sets `footprint`.
    """

    name: str
    width: int
    height: int
    lens: Lens
    ego_from_camera: Floats | None = None
    ray_from_ground: Floats | None = None
    mask: Bools | None = None
    mirror: tuple[bool, bool] = (False, False)
    padding: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)
    footprint: Footprint | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.strip() and self.name.isprintable()):
            raise Error(f"a camera's name is {checks.shown(self.name)}, expected printable text")
        with checks.about(self._subject):
            width = checks.whole("width", self.width, 1, MAX_SIDE)
            height = checks.whole("height", self.height, 1, MAX_SIDE)
            if not isinstance(self.lens, Lens):
                raise Error(f"lens is {checks.shown(self.lens)}, expected a Lens such as Pinhole")
            if not isinstance(self.footprint, Footprint | None):
                raise Error(f"footprint is {checks.shown(self.footprint)}, expected a Footprint")
            if self.ego_from_camera is not None and self.ray_from_ground is None:
                placed = poses.rigid("ego_from_camera", self.ego_from_camera)
                checks.assign(self, ego_from_camera=checks.read_only(placed))
            elif self.ray_from_ground is not None and self.ego_from_camera is None:
                placed = _homography(self.ray_from_ground)
                checks.assign(self, ray_from_ground=checks.read_only(placed))
            else:
                raise Error("give exactly one of ego_from_camera and ray_from_ground")
            checks.assign(
                self,
                width=width,
                height=height,
                mask=None if self.mask is None else _mask(self.mask, width, height),
                mirror=_mirror(self.mirror),
                padding=_padding(self.padding, width, height),
            )

    @property
    def window(self) -> tuple[float, float, float, float]:
        """The left, top, right and bottom edges of the image without its padding, as u and v."""
        left, top, right, bottom = self.padding
        return left - 0.5, top - 0.5, self.width - right - 0.5, self.height - bottom - 0.5

    def shows(self, pixels: ArrayLike) -> Bools:
        """Whether pixels (..., 2) are in the image, clear of its padding, and not masked."""
        u, v = np.moveaxis(checks.vectors("pixels", pixels, 2), -1, 0)
        left, top, right, bottom = self.window
        inside = np.asarray((left <= u) & (u < right) & (top <= v) & (v < bottom))
        if self.mask is not None:
            row, column = nearest(v[inside], self.height), nearest(u[inside], self.width)
            inside[inside.copy()] = self.mask[row, column]
        return inside

    def rays_to(self, points_in_ego: ArrayLike) -> Floats:
        """Points (..., 3) in metres to rays (..., 3) in the camera frame, as long as the range."""
        with checks.about(self._subject), np.errstate(all="ignore"):
            points = checks.vectors("points_in_ego", points_in_ego, 3)
            if self.ego_from_camera is not None:
                return (points - self.ego_from_camera[:3, 3]) @ self.ego_from_camera[:3, :3]
            raised = points[..., 2][np.isfinite(points[..., 2]) & (points[..., 2] != 0)]
            if raised.size:
                raise Error(f"ray_from_ground serves height 0 only, not {raised[0]:g}: give a pose")
            return np.asarray((points + np.array([0.0, 0.0, 1.0])) @ self.ground_homography.T)

    def project(self, points_in_ego: ArrayLike) -> tuple[Floats, Bools]:
        """Points (..., 3) in metres to pixels (..., 2) and visible (...).

        A point outside the image, masked or in the footprint keeps its pixel. One that the lens
        cannot project gets no meaningful pixel, though always a finite one.
        """
        pixels, valid = self.lens.project(self.rays_to(points_in_ego))
        pixels = mirrored(self, pixels)
        points = checks.vectors("points_in_ego", points_in_ego, 3)
        return pixels, np.asarray(valid & self.shows(pixels) & self._in_the_open(points))

    def ground_points(self, pixels: ArrayLike) -> tuple[Floats, Bools]:
        """Pixels (..., 2) to the points (..., 3) at height 0 that they show, and hit (...).

        A hit is a point that `project` calls visible. Other points are 0.
        """
        with checks.about(self._subject):
            pixels = checks.vectors("pixels", pixels, 2)
        rays, valid = self.lens.rays(mirrored(self, pixels))
        first, second, third = self.ground_homography.T
        # The adjugate, unlike the inverse, exists for a camera that lies on the ground.
        adjugate = np.cross([second, third, first], [third, first, second])
        x, y, w = np.moveaxis(rays @ adjugate.T, -1, 0)
        ahead = w * (adjugate[2] @ third) > 0
        with np.errstate(all="ignore"):
            points = np.stack([x / w, y / w, np.zeros_like(w)], axis=-1)
        hit = np.asarray(valid & ahead & self.shows(pixels) & self._in_the_open(points))
        return np.where(hit[..., None], points, 0.0), hit

    def resize(self, width: int, height: int) -> "Camera":
        """The camera of the image scaled to a new size, with the outer edges staying in place."""
        with checks.about(f"{self._subject}: resize"):
            width = checks.whole("width", width, 1, MAX_SIDE)
            height = checks.whole("height", height, 1, MAX_SIDE)
        across, down = width / self.width, height / self.height
        lens = replace(
            self.lens,
            fx=self.lens.fx * across,
            fy=self.lens.fy * down,
            cx=(self.lens.cx + 0.5) * across - 0.5,
            cy=(self.lens.cy + 0.5) * down - 0.5,
        )
        left, top, right, bottom = self.padding
        rows = (2 * np.arange(height) + 1) * self.height // (2 * height)
        columns = (2 * np.arange(width) + 1) * self.width // (2 * width)
        return replace(
            self,
            width=width,
            height=height,
            lens=lens,
            padding=(left * across, top * down, right * across, bottom * down),
            mask=None if self.mask is None else self.mask[np.ix_(rows, columns)],
        )

    def crop(self, left: int, top: int, width: int, height: int) -> "Camera":
        """The camera of `image[top : top + height, left : left + width]`."""
        with checks.about(f"{self._subject}: crop of a {self.width} x {self.height} image"):
            left = checks.whole("left", left, 0, self.width - 1)
            top = checks.whole("top", top, 0, self.height - 1)
            width = checks.whole("width", width, 1, self.width - left)
            height = checks.whole("height", height, 1, self.height - top)
        return self._grown(-left, -top, left + width - self.width, top + height - self.height)

    def pad(self, left: int = 0, top: int = 0, right: int = 0, bottom: int = 0) -> "Camera":
        """The camera of the image with a border added. The border is unseen."""
        with checks.about(f"{self._subject}: pad"):
            left = checks.whole("left", left, 0, MAX_SIDE - self.width)
            top = checks.whole("top", top, 0, MAX_SIDE - self.height)
            right = checks.whole("right", right, 0, MAX_SIDE - self.width - left)
            bottom = checks.whole("bottom", bottom, 0, MAX_SIDE - self.height - top)
        return self._grown(left, top, right, bottom)

    def flip(self, horizontal: bool = True, vertical: bool = False) -> "Camera":
        """The camera of the mirrored image. The pose stays, so the world is not mirrored."""
        lens, mask = self.lens, self.mask
        left, top, right, bottom = self.padding
        if horizontal:
            lens, left, right = replace(lens, cx=self.width - 1 - lens.cx), right, left
            mask = None if mask is None else mask[:, ::-1]
        if vertical:
            lens, top, bottom = replace(lens, cy=self.height - 1 - lens.cy), bottom, top
            mask = None if mask is None else mask[::-1]
        mirror = (self.mirror[0] != bool(horizontal), self.mirror[1] != bool(vertical))
        return replace(
            self, lens=lens, mask=mask, mirror=mirror, padding=(left, top, right, bottom)
        )

    def moved(self, new_from_old_ego: ArrayLike) -> "Camera":
        """The same camera, described in another ego frame.

        For a camera that fired at another time than the frame's, pass `ego_now_from_ego_then`.
        """
        with checks.about(self._subject):
            motion = poses.rigid("new_from_old_ego", new_from_old_ego)
            if self.ego_from_camera is None and np.abs(motion[2] - (0, 0, 1, 0)).max() > 1e-9:
                raise Error(
                    "ray_from_ground can follow only a motion along the ground: give a pose"
                )
        if self.ego_from_camera is not None:
            return replace(self, ego_from_camera=motion @ self.ego_from_camera)
        old_from_new = poses.inverse(motion)[np.ix_((0, 1, 3), (0, 1, 3))]
        return replace(self, ray_from_ground=self.ground_homography @ old_from_new)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Camera) and all(
            np.array_equal(mine, theirs) if isinstance(mine, np.ndarray) else _same(mine, theirs)
            for mine, theirs in zip(self._values(), other._values(), strict=True)
        )

    def __hash__(self) -> int:
        return hash((self.name, self.width, self.height, self.lens))

    def __reduce__(self) -> tuple[Callable[..., "Camera"], tuple[Any, ...]]:
        # Going through the constructor keeps the arrays read-only.
        return type(self), self._values()

    def _values(self) -> tuple[Any, ...]:
        return tuple(getattr(self, field.name) for field in fields(self))

    @property
    def _subject(self) -> str:
        return f"camera {self.name!r}"

    @property
    def ground_homography(self) -> Floats:
        """`ray_from_ground`, for a camera placed by a pose too."""
        if self.ego_from_camera is not None:
            return poses.inverse(self.ego_from_camera)[:3, (0, 1, 3)]
        assert self.ray_from_ground is not None
        return self.ray_from_ground

    def _in_the_open(self, points: Floats) -> Bools:
        x, y, z = np.moveaxis(np.abs(points) <= MAX_MAGNITUDE, -1, 0)
        if self.footprint is None:
            return np.asarray(x & y & z)
        return np.asarray(x & y & z & ~self.footprint.contains(points[..., :2]))

    def _grown(self, left: int, top: int, right: int, bottom: int) -> "Camera":
        """Moves each edge outwards, or inwards where negative."""
        rows = np.arange(-top, self.height + bottom).clip(0, self.height - 1)
        columns = np.arange(-left, self.width + right).clip(0, self.width - 1)
        padding = np.maximum(np.add(self.padding, (left, top, right, bottom)), 0)
        return replace(
            self,
            width=len(columns),
            height=len(rows),
            lens=replace(self.lens, cx=self.lens.cx + left, cy=self.lens.cy + top),
            padding=tuple(padding),
            mask=None if self.mask is None else self.mask[np.ix_(rows, columns)],
        )


def mirrored(camera: Camera, pixels: Floats) -> Floats:
    """Pixels (..., 2) of the lens as those of the camera's image, or the other way round."""
    if not any(camera.mirror):
        return pixels
    return np.where(camera.mirror, 2 * np.array([camera.lens.cx, camera.lens.cy]) - pixels, pixels)


def probe_ground(camera: Camera, count: int) -> tuple[Floats, Bools]:
    """`ground_points` of `count` by `count` pixels that are spread over the image."""
    columns, rows = (np.linspace(0, size - 1, count) for size in (camera.width, camera.height))
    return camera.ground_points(np.stack(np.meshgrid(columns, rows), axis=-1))


def nearest(coordinate: Floats, size: int) -> checks.Integers:
    """The index of the nearest of `size` pixels. Ties go up."""
    return np.floor(coordinate + 0.5).clip(0, size - 1).astype(np.int64)


def _same(mine: object, theirs: object) -> bool:
    return type(mine) is type(theirs) and mine == theirs


def _homography(value: ArrayLike) -> Floats:
    """Scaled as [r1 r2 t] of a pose is, where the determinant is minus the camera's height."""
    given = checks.finite("ray_from_ground", value, (3, 3), limit=math.inf)
    matrix = given / (np.abs(given).max() or 1.0)
    lengths, determinant = np.linalg.norm(matrix, axis=0), np.linalg.det(matrix)
    if abs(determinant) <= 1e-12 * lengths.prod() or not lengths.all():
        raise Error("ray_from_ground is singular, expected a camera above the ground")
    result = matrix / math.copysign(math.sqrt(lengths[0] * lengths[1]), -determinant)
    return given if np.allclose(result, given, rtol=poses.ROUNDING, atol=0) else result


def _mask(value: ArrayLike, width: int, height: int) -> Bools:
    mask = np.asarray(value)
    if mask.ndim != 2 or mask.dtype.kind not in "biu":
        raise Error(
            f"mask is {mask.dtype} of shape {mask.shape}, expected bool ({height}, {width})"
        )
    if mask.shape != (height, width):
        size = f"{mask.shape[1]} x {mask.shape[0]}"
        raise Error(f"the mask is {size} pixels, but the image is {width} x {height}")
    return checks.read_only(mask != 0)


def _mirror(value: object) -> tuple[bool, bool]:
    match value:
        case [bool() | np.bool_() as x, bool() | np.bool_() as y]:
            return bool(x), bool(y)
    raise Error(f"mirror is {checks.shown(value)}, expected two booleans, for x and y")


def _padding(value: ArrayLike, width: int, height: int) -> tuple[float, ...]:
    left, top, right, bottom = padding = tuple(checks.finite("padding", value, (4,)).tolist())
    if min(padding) < 0:
        raise Error(f"padding is {padding}, expected no negative value")
    if left + right >= width or top + bottom >= height:
        raise Error(f"padding {padding} leaves nothing of a {width} x {height} image")
    return padding
