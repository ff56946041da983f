"""A camera's pose from pixels whose places on the ground are known."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastbev.calibration.mounts import height_of, placed
from fastbev.calibration.nudges import cross_matrices, rotations
from fastbev.errors import Error
from fastbev.geometry import Camera, checks, pose
from fastbev.geometry.checks import Floats

MIN_POINTS, MAX_POINTS = 4, 500

# What a careful person gets wrong in picking a pixel and in reading a tape.
CLICK_PIXELS, TAPE_METRES = 1.0, 0.007
_TOLERANCE = 3  # times that
_MAX_DOUBT_DEG = 3.0
_MAX_MISTYPED = 3
_STARTS, _STEPS = 12, 40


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
        ground = np.pad(points, ((0, 0), (0, 1)))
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


def pixel_errors(camera: Camera, pixels: Floats, points: Floats) -> Floats:
    """How far from its pixel the camera shows each ground point: infinite if the lens cannot."""
    lens = replace(camera.lens, fov_deg=None)  # a point at the rim may land just outside
    shown, valid = lens.project(camera.rays_to(np.pad(points, ((0, 0), (0, 1)))))
    return np.where(valid, np.linalg.norm(shown - _unmirrored(camera, pixels), axis=1), np.inf)


def _unmirrored(camera: Camera, pixels: Floats) -> Floats:
    return np.where(camera.mirror, 2 * np.array([camera.lens.cx, camera.lens.cy]) - pixels, pixels)


def _rays(camera: Camera, pixels: Floats, labels: Sequence[str]) -> Floats:
    rays, valid = camera.lens.rays(_unmirrored(camera, pixels))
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
    jacobian = _linearised(best.rotation[None], best.position[None], ground)[1][0]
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
            either = sorted(
                kept[s] for s, trial in zip(suspects, trials, strict=True) if trial.fits
            )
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
    costs = _costs(rotation, position, rays, ground)
    sides = (np.where(side * position[:, 2] > 0, costs, np.inf) for side in (1, -1))
    starts = np.concatenate([np.argsort(side)[:_STARTS] for side in sides])
    rotation, position, costs = rotation[starts], position[starts], costs[starts]
    damping = np.full(len(starts), 1e-2)
    for _ in range(_STEPS):
        seen, jacobian = _linearised(rotation, position, ground)
        transposed = jacobian.transpose(0, 2, 1)
        normal = transposed @ jacobian
        normal += np.eye(6) * (damping[:, None, None] * normal + 1e-18)
        pull = transposed @ (rays - seen).reshape(len(starts), -1, 1)
        step = np.asarray(np.linalg.solve(normal, pull)[..., 0], np.float64)
        trial = rotations(step[:, :3]) @ rotation, position + step[:, 3:]
        trial_costs = _costs(*trial, rays, ground)
        better = trial_costs < costs
        rotation[better], position[better] = trial[0][better], trial[1][better]
        costs, damping = np.fmin(costs, trial_costs), np.where(better, damping / 5, damping * 8)
    misses = np.linalg.norm(_directions(rotation, position, ground)[0] - rays, axis=-1)
    # A pose among the points must not excuse its own misses by the tape's.
    ranges = np.median(np.linalg.norm(ground - position[:, None], axis=-1), axis=1).clip(0.5)
    return [
        _Solution(rotation[i], position[i], misses[i], click + TAPE_METRES / ranges[i])
        for i in np.argsort(costs)
    ]


def _directions(rotation: Floats, position: Floats, ground: Floats) -> tuple[Floats, Floats]:
    """Unit rays (M, N, 3) from M poses to N points, and their ranges (M, N, 1)."""
    rays = (ground - position[:, None]) @ rotation.transpose(0, 2, 1)
    ranges = np.linalg.norm(rays, axis=-1, keepdims=True).clip(1e-9)
    return rays / ranges, ranges


def _costs(rotation: Floats, position: Floats, rays: Floats, ground: Floats) -> Floats:
    return np.asarray(np.square(_directions(rotation, position, ground)[0] - rays).sum((1, 2)))


def _linearised(rotation: Floats, position: Floats, ground: Floats) -> tuple[Floats, Floats]:
    """Unit rays, and their derivatives (M, 3 N, 6) by a turn and a shift of the camera."""
    seen, ranges = _directions(rotation, position, ground)
    across = (np.eye(3) - seen[..., None] * seen[..., None, :]) / ranges[..., None]
    jacobian = np.concatenate([-cross_matrices(seen), -across @ rotation[:, None]], axis=-1)
    return seen, jacobian.reshape(len(seen), -1, 6)


@cache
def _all_rotations() -> Floats:
    """Rotations about 20 degrees apart, as vectors on a lattice."""
    vectors = np.mgrid[-8:9, -8:9, -8:9].reshape(3, -1).T * (math.pi / 8)
    return rotations(vectors[np.linalg.norm(vectors, axis=1) <= math.pi])
