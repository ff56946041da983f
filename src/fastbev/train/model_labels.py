"""What labels that a model made from images do not say, and so must not be held against a model."""

import numpy as np

from fastbev.data import Labels
from fastbev.draw.boxes import box_corners
from fastbev.geometry.checks import Bools, Floats

_BEARINGS = 720
# Shade starts this far behind an object, so that a second box for it is still wrong.
_CLEAR_METRES, _CLEAR_SHARE = 2.0, 0.1
_STANDING = 0.5  # m/s


def sureness(labels: Labels) -> Floats:
    """The scores, with 0 for an object that is known to be there but was not seen in this frame."""
    return np.asarray(labels.observed * (1.0 if labels.scores is None else labels.scores))


def either_way(labels: Labels) -> Bools:
    """Which may face backwards: only motion tells the front of a 2D box's object from its back."""
    return ~(np.hypot(labels.boxes[:, 7], labels.boxes[:, 8]) >= _STANDING)


def unhidden(labels: Labels, eye: Floats, points: Floats) -> Floats:
    """From 0 to 1: how surely no labelled object hides ground points (..., 2) from `eye` (2,)."""
    if not len(labels):
        return np.ones(points.shape[:-1])
    corners = _complex(box_corners(labels.boxes)[:, :4, :2] - eye)
    middles = np.angle(corners.mean(1))[:, None]
    sides = np.angle(corners * np.exp(-1j * middles))
    bearings = (np.arange(_BEARINGS) + 0.5) * (2 * np.pi / _BEARINGS) - np.pi
    aside = (bearings - middles + np.pi) % (2 * np.pi) - np.pi
    covers = (aside > sides.min(1, keepdims=True)) & (aside < sides.max(1, keepdims=True))
    starts = np.abs(corners).max(1) * (1 + _CLEAR_SHARE) + _CLEAR_METRES

    # For each bearing, what is left in sight behind the nearest one, two, ... objects.
    order = starts.argsort()
    left = np.cumprod(1 - covers[order] * sureness(labels)[order, None], axis=0)
    rays = _complex(points - eye)
    bearing = ((np.angle(rays) + np.pi) * (_BEARINGS / (2 * np.pi))).astype(int) % _BEARINGS
    passed = np.searchsorted(starts[order], np.abs(rays))
    return np.where(passed > 0, left[passed - 1, bearing], 1.0)


def _complex(points: Floats) -> np.typing.NDArray[np.complex128]:
    return np.asarray(points[..., 0] + 1j * points[..., 1])
