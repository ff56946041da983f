"""A camera's pose from ground points, and their file. docs/rigs.md describes it."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastbev import files
from fastbev.calibration import spreadsheets
from fastbev.calibration.fit.solver import cross_matrices, rotations
from fastbev.calibration.mounts import height_of, placed
from fastbev.calibration.overlaps import on_ground
from fastbev.errors import Error
from fastbev.geometry import Camera, checks, pose
from fastbev.geometry.camera import mirrored
from fastbev.geometry.checks import Floats

MAX_FILE_BYTES = 1 << 20
COLUMNS = ("camera", "u", "v", "x", "y")

_TITLE = re.compile(r"(camera|[uvxyz])(?:\s*[(\[](.*)[)\]]|[\s_]+(mm|cm|m|px))?")
_UNITS = {"u": "px", "v": "px", "x": "m", "y": "m"}
_SPELLED = {"px": ("pixel", "pixels"), "m": ("metre", "metres", "meter", "meters")}

MIN_POINTS, MAX_POINTS = 4, 500

# What a careful person gets wrong in picking a pixel and in reading a tape.
CLICK_PIXELS, TAPE_METRES = 1.0, 0.007
_TOLERANCE = 3  # times that
_MAX_DOUBT_DEG = 3.0
_MAX_MISTYPED = 3
_STARTS, _STEPS = 12, 40


class GroundPoints(NamedTuple):
    """One camera's `pixels` (N, 2), which show the ground at `points` (N, 2) in metres."""

    pixels: ArrayLike
    points: ArrayLike
    labels: Sequence[str] | None = None  # for messages


def read_points(path: files.PathLike, names: Sequence[str]) -> dict[str, GroundPoints]:
    """The points of each of the cameras `names` that has some."""
    # Excel's plain CSV has a local encoding, which shows only in notes and in names that then miss.
    text = files.decoded(files.read_bytes(path, MAX_FILE_BYTES), errors="replace")
    found: dict[str, dict[str, list[float]]] = {}
    with checks.about(str(path)):
        header = _header(text)
        for line, cells in spreadsheets.rows_below(text, header):
            with checks.about(f"line {line}"):
                name, values = _point(cells, header.titles, names)
            found.setdefault(name, {})[f"line {line}"] = values
        if not found:
            raise Error("there are no points below the header")
    tables = {name: np.array([*rows.values()]) for name, rows in found.items()}
    return {name: GroundPoints(t[:, :2], t[:, 2:], [*found[name]]) for name, t in tables.items()}


def _header(text: str) -> spreadsheets.CsvHeader:
    header = spreadsheets.find_header(
        text, lambda cells: set(COLUMNS) <= {_column(cell)[0] for cell in cells}
    )
    if header is None:
        raise Error(f"no line names the columns, expected a header such as {','.join(COLUMNS)}")
    columns = [_column(cell) for cell in header.titles]
    for cell, (name, unit) in zip(header.titles, columns, strict=True):
        expected = _UNITS.get(name)
        if unit and expected and unit not in (expected, *_SPELLED[expected]):
            raise Error(f"line {header.line}: column {checks.shown(cell)} must be in {expected}")
        if name and [other for other, _ in columns].count(name) > 1:
            raise Error(f"line {header.line}: two columns are named {name}")
    return header


def _column(title: str) -> tuple[str, str]:
    """The name and the unit, or nothing for a column of the user's own."""
    match = _TITLE.fullmatch(title.lower())
    return (match[1], (match[2] or match[3] or "").strip()) if match else ("", "")


def _point(cells: list[str], titles: list[str], names: Sequence[str]) -> tuple[str, list[float]]:
    row = {_column(title)[0]: cell for title, cell in zip(titles, cells, strict=False)}
    for name in COLUMNS:
        if not row.get(name):
            raise Error(f"{name} is missing")
    if row.get("z") and spreadsheets.number("z", row["z"]):
        raise Error(f"z is {row['z']}, but the points must lie on the ground")
    cell = row["camera"]
    alike = [cell] if cell in names else [n for n in names if n.casefold() == cell.casefold()]
    if len(alike) != 1:
        raise Error(f"the rig has no camera {checks.shown(cell)}; it has {', '.join(names)}")
    return alike[0], [spreadsheets.number(name, row[name], name in "uv") for name in COLUMNS[1:]]


class _Solution(NamedTuple):
    rotation: Floats  # camera from ego
    position: Floats
    misses: Floats  # radians, about
    noise: float  # radians that a point may be expected to miss by

    @property
    def fits(self) -> bool:
        return bool(self.misses.max() <= _TOLERANCE * self.noise)

    @property
    def cost(self) -> float:
        return float(self.misses @ self.misses)


def place_camera(
    camera: Camera, pixels: ArrayLike, points: ArrayLike, labels: Sequence[str] | None = None
) -> Camera:
    """The camera posed so that it shows ground `points` (N, 2), in metres, at `pixels` (N, 2).

    Its present pose plays no part. `labels` name the points in messages.
    """
    with checks.about(f"camera {camera.name!r}"):
        pixels = checks.vectors("pixels", pixels, 2)
        pixels = checks.finite("pixels", pixels, (len(pixels), 2))
        points = checks.finite("points", points, pixels.shape)
        if not MIN_POINTS <= len(points) <= MAX_POINTS:
            raise Error(f"there are {len(points)} points, expected {MIN_POINTS} to {MAX_POINTS}")
        labels = labels or [f"point {index + 1}" for index in range(len(points))]
        if len(labels) != len(points):
            raise Error(f"there are {len(labels)} labels for {len(points)} points")
        rays = _rays(camera, pixels, labels)
        _require_spread(points, labels)
        ground = on_ground(points)
        click = CLICK_PIXELS / min(camera.lens.pixels_per_radian)
        best, *others = _solve(rays, ground, click)
        if not best.fits:
            raise Error(_disagreement(rays, ground, click, labels))
        if best.position[2] <= 0:
            raise Error(
                "the points are mirrored, as if seen from under the ground: x is forward and y is "
                "left, so check their signs and their order, and whether the image is flipped"
            )
        _require_certainty(best, others, ground)
        height = best.position[2]
        if height > max(30, 20 * abs(height_of(camera))):
            raise Error(f"the points put it {height:.0f} m above the ground: give them in metres")
    return placed(camera, pose(best.position, best.rotation.T))


def pixel_error(camera: Camera, pixels: Floats, points: Floats) -> float | None:
    """The root mean square miss of ground points in pixels, or None if the lens lacks one."""
    lens = replace(camera.lens, fov_deg=None)  # a point at the rim may land just outside
    shown, valid = lens.project(camera.rays_to(on_ground(points)))
    miss = math.sqrt(np.square(shown - mirrored(camera, pixels)).sum(1).mean())
    return miss if valid.all() and math.isfinite(miss) else None


def _rays(camera: Camera, pixels: Floats, labels: Sequence[str]) -> Floats:
    rays, valid = camera.lens.rays(mirrored(camera, pixels))
    inside = replace(camera, mask=None).shows(pixels)
    for index in np.flatnonzero(~(valid & inside)).tolist():
        u, v = pixels[index]
        where = (
            "lens's field of view" if inside[index] else f"{camera.width} x {camera.height} image"
        )
        raise Error(f"{labels[index]}: pixel ({u:g}, {v:g}) is outside the {where}")
    return rays


def _require_spread(points: Floats, labels: Sequence[str]) -> None:
    same = np.linalg.norm(points[:, None] - points, axis=-1) < 1e-6
    for first, second in np.argwhere(np.triu(same, 1)):
        raise Error(f"{labels[first]} and {labels[second]} are the same place on the ground")
    length, breadth = np.linalg.svd(points - points.mean(0), compute_uv=False)
    if breadth < 0.01 * length:
        raise Error("the points lie on one line: add one well to the side of it")


def _require_certainty(best: _Solution, others: Sequence[_Solution], ground: Floats) -> None:
    jacobian = _linearised(np.c_[best.rotation, best.position][None], ground)[1][0]
    covariance = np.linalg.inv(jacobian.T @ jacobian + 1e-12 * np.eye(6))
    doubt = math.degrees(best.noise * math.sqrt(np.linalg.eigvalsh(covariance[:3, :3])[-1]))
    rivals = [
        other
        for other in others
        if other.cost < best.cost + (2 * best.noise) ** 2
        and np.linalg.norm(other.rotation - best.rotation) > 0.2
    ]
    if doubt > _MAX_DOUBT_DEG or rivals:
        raise Error(
            "the points are too close together or too near one line to settle the pose: "
            "spread them over the image, near and far"
        )


def _disagreement(rays: Floats, ground: Floats, click: float, labels: Sequence[str]) -> str:
    """Names the points without which the rest agree, if there are such."""
    kept = np.arange(len(rays))
    wrong: list[int] = []
    for _ in range(min(_MAX_MISTYPED, (len(rays) - MIN_POINTS + 1) // 2)):
        suspects = np.argsort(-_solve(rays[kept], ground[kept], click)[0].misses)[:10]
        rests = [np.delete(kept, suspect) for suspect in suspects]
        trials = [_solve(rays[rest], ground[rest], click)[0] for rest in rests]
        pick = int(np.argmin([trial.cost for trial in trials]))
        if trials[pick].fits:
            either = sorted(kept[suspects[[trial.fits for trial in trials]]])
            named = [labels[index] for index in sorted(wrong)]
            named.append(" or ".join(labels[index] for index in either))
            verb = "do" if wrong else "does"
            return f"{' and '.join(named)} {verb} not agree with the other points: look for a typo"
        wrong.append(kept[suspects[pick]])
        kept = rests[pick]
    miss = _solve(rays, ground, click)[0].misses.max() * CLICK_PIXELS / click
    advice = (
        "one is mistyped, and a fifth would show which"
        if len(rays) == MIN_POINTS
        else "check their order, that the ground is flat, and the lens"
    )
    return f"no pose fits the points, the best missing by about {miss:.0f} pixels: {advice}"


def _solve(rays: Floats, ground: Floats, click: float) -> list[_Solution]:
    """Locally best poses, on either side of the ground, the best first.

    Unlike a homography, a search over rotations needs no four points in general position.
    """
    rotation = _all_rotations()
    across = np.eye(3) - rays[:, :, None] * rays[:, None]
    turned = ground @ rotation.transpose(0, 2, 1)
    shift = -np.einsum("nij,mnj->mi", across, turned) @ np.linalg.pinv(across.sum(0))
    position = -np.einsum("mji,mj->mi", rotation, shift)

    def cost(poses: Floats) -> Floats:
        return np.asarray(np.square(_directions(poses, ground)[0] - rays).sum((1, 2)))

    costs = cost(poses := np.dstack([rotation, position]))
    sides = (np.where(side * position[:, 2] > 0, costs, np.inf) for side in (1, -1))
    poses = poses[np.concatenate([np.argsort(side)[:_STARTS] for side in sides])]
    damping = np.full(len(poses), 1e-2)
    for _ in range(_STEPS):  # of Levenberg-Marquardt, each start keeping only those that gain
        seen, jacobian = _linearised(poses, ground)
        normal = jacobian.transpose(0, 2, 1) @ jacobian
        normal += np.eye(6) * (damping[:, None, None] * normal + 1e-18)
        pull = jacobian.transpose(0, 2, 1) @ (rays - seen).reshape(len(poses), -1, 1)
        turn, shift = np.split(np.linalg.solve(normal, pull)[..., 0], 2, axis=1)
        trial = np.dstack([rotations(turn) @ poses[..., :3], poses[..., 3] + shift])
        better = cost(trial) < cost(poses)
        poses[better], damping = trial[better], np.where(better, damping / 5, damping * 8)
    rotation, position = poses[..., :3], poses[..., 3]
    misses = np.linalg.norm(_directions(poses, ground)[0] - rays, axis=-1)
    # A pose among the points must not excuse its own misses by the tape's.
    ranges = np.median(np.linalg.norm(ground - position[:, None], axis=-1), axis=1).clip(0.5)
    return [
        _Solution(rotation[i], position[i], misses[i], click + TAPE_METRES / ranges[i])
        for i in np.argsort(cost(poses))
    ]


def _directions(poses: Floats, ground: Floats) -> tuple[Floats, Floats]:
    """Unit rays (M, N, 3) to N points and their ranges, from [rotation | position] (M, 3, 4)."""
    rays = (ground - poses[:, None, :, 3]) @ poses[..., :3].transpose(0, 2, 1)
    ranges = np.linalg.norm(rays, axis=-1, keepdims=True).clip(1e-9)
    return rays / ranges, ranges


def _linearised(poses: Floats, ground: Floats) -> tuple[Floats, Floats]:
    """Unit rays, and their derivatives (M, 3 N, 6) by a turn and a shift of the camera."""
    seen, ranges = _directions(poses, ground)
    across = (np.eye(3) - seen[..., None] * seen[..., None, :]) / ranges[..., None]
    jacobian = np.concatenate([-cross_matrices(seen), -across @ poses[:, None, :, :3]], axis=-1)
    return seen, jacobian.reshape(len(seen), -1, 6)


@cache
def _all_rotations() -> Floats:
    """Rotations about 20 degrees apart, as vectors on a lattice."""
    vectors = np.mgrid[-8:9, -8:9, -8:9].reshape(3, -1).T * (math.pi / 8)
    return rotations(vectors[np.linalg.norm(vectors, axis=1) <= math.pi])
