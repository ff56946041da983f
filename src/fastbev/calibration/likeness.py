"""How well any two images would fit together, if they came from a given pair of cameras.

Both are laid on a bowl around the pair: the ground nearby, and a wall for the distant scene.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastbev.calibration.correlation import MIN_CONTRAST, place_patches, support
from fastbev.calibration.mounts import mount, placed
from fastbev.calibration.overlaps import Sampler, Singles
from fastbev.geometry import Camera
from fastbev.geometry.checks import Floats

WALL = 12.0  # camera heights away
PROBE = 3.0  # degrees
CELLS = 5000  # over the shared view, if their size stays within the limits below
FINEST, COARSEST = 0.3, 1.2  # degrees
HALF, REACH, MOST_PATCHES = 7, 8, 40
MIN_PATCHES = 4
SLACK = 5  # cells by which patches may differ from their common shift


def shared_view(first: Camera, second: Camera) -> Floats | None:
    """A lattice (A, B, 3) on the bowl over what both cameras see. They must have poses."""
    eye = (mount(first)[:3, 3] + mount(second)[:3, 3]) / 2
    ahead = mount(first)[:2, 2] + mount(second)[:2, 2]
    around = math.degrees(math.atan2(ahead[1], ahead[0])) + np.arange(-180, 180, PROBE)
    up = np.arange(-87, 45, PROBE)
    probes = _bowl(eye, up, around)
    rows, columns = np.nonzero(first.project(probes)[1] & second.project(probes)[1])
    if len(rows) < MIN_PATCHES:
        return None
    cell = min(max(PROBE * math.sqrt(len(rows) / CELLS), FINEST), COARSEST)
    margin = PROBE + REACH * cell
    up, around = (
        np.arange(a.min() - margin, a.max() + margin, cell) for a in (up[rows], around[columns])
    )
    return _bowl(eye, up, around)


def likeness(
    first: Camera,
    second: Camera,
    first_images: Sequence[list[Singles]],
    second_images: Sequence[list[Singles]],
) -> Floats | None:
    """From 0 to 1 for each two pyramids, or None if the cameras share no view."""
    first, second = (placed(camera, mount(camera)) for camera in (first, second))
    points = shared_view(first, second)
    if points is None:
        return None
    one, other = Sampler(first, points), Sampler(second, points)
    centres = place_patches(one.seen & other.seen, HALF, MOST_PATCHES)
    if len(centres) < MIN_PATCHES:
        return None
    margin, side = HALF + REACH, 2 * HALF + 1
    ours, theirs = (
        np.pad([view.seen, *map(view.detail, images)], ((0, 0), (margin,) * 2, (margin,) * 2))
        for view, images in ((one, first_images), (other, second_images))
    )
    total = np.zeros((2 * REACH + 1, 2 * REACH + 1, len(second_images) * len(first_images)))
    floor = (MIN_CONTRAST * side) ** 2
    for row, column in centres:
        patch = ours[:, row + REACH :, column + REACH :][:, :side, :side].reshape(len(ours), -1)
        window = theirs[:, row : row + 2 * margin + 1, column : column + 2 * margin + 1]
        shifted = sliding_window_view(window, (side, side), (1, 2)).reshape(
            len(theirs), -1, side**2
        )
        own, found = shifted[0] @ patch[1:].T ** 2, shifted[1:] ** 2 @ patch[0]
        energy = np.maximum(own, floor) * np.maximum(found, floor)[..., None]
        scores = shifted[1:] @ patch[1:].T / np.sqrt(energy)
        scores *= (shifted[0] @ patch[0] >= side**2 / 2)[:, None]
        scores = np.ascontiguousarray(scores.transpose(1, 2, 0)).reshape(total.shape)
        total += support(_spread(scores))
    return np.asarray(total.max(axis=(0, 1)).reshape(len(first_images), -1) / (len(centres) + 2))


def _spread(scores: Floats) -> Floats:
    for axis in (0, 1):
        growth = [(SLACK // 2,) * 2 if index == axis else (0, 0) for index in range(3)]
        scores = sliding_window_view(np.pad(scores, growth), SLACK, axis).max(axis=-1)
    return scores


def _bowl(eye: Floats, up: Floats, around: Floats) -> Floats:
    up, around = np.meshgrid(np.radians(up), np.radians(around), indexing="ij")
    rays = np.stack([np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)], axis=-1)
    return np.asarray(eye + rays * eye[2] / np.maximum(-rays[..., 2:], 1 / WALL))
