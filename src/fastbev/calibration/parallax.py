"""Where the rays of matches meet, which tells the ground from things above or mirrored in it."""

import math

import numpy as np

from fastbev.calibration.overlaps import on_ground
from fastbev.geometry.checks import Floats

_SUNK = 1 / 3  # of the ground's parallax, which is missing at half a camera height below it
_LEAST_LOST = 0.12  # metres of it
_MISS = math.radians(0.5)


def triangulate(eyes: Floats, here: Floats, there: Floats) -> tuple[Floats, Floats]:
    """Where rays from two `eyes` through ground points (N, 2) meet, and the metres they miss by."""
    one, other = eyes
    rays = np.stack([on_ground(here) - one, other - on_ground(there)], axis=-1)
    lengths = np.linalg.pinv(rays) @ (other - one)
    met = one + rays[..., 0] * lengths[:, :1]
    return met, np.linalg.norm(other - rays[..., 1] * lengths[:, 1:] - met, axis=-1)


def is_reflection(eyes: Floats, met: Floats, missed: Floats) -> bool:
    """Whether rays meet on a level surface far below the ground, as a mirrored ceiling is.

    A camera's wrong heading sinks the ground too, but ever deeper with the distance.
    """
    eye = eyes.mean(axis=0)
    kept = eye[2] / (eye[2] - met[:, 2])  # the parallax, as a share of the ground's
    ranges = np.abs(kept) * np.linalg.norm((met - eye)[:, :2], axis=1)
    halves = np.array_split(np.argsort(ranges), 2)
    (near, far), (lost_near, lost_far) = (
        [np.median(v[h]) for h in halves] for v in (ranges, 1 - kept)
    )
    return bool(
        is_sunk(math.dist(*eyes), min(lost_near, lost_far))
        and lost_far < lost_near * math.sqrt(far / near)
        and np.median(missed / np.linalg.norm(met - eye, axis=1)) < _MISS
    )


def is_sunk(baseline: float, lost: float) -> bool:
    """Whether the share of the ground's parallax that is `lost` is more than a rough rig's."""
    return bool(lost > _SUNK and lost * baseline > _LEAST_LOST)
