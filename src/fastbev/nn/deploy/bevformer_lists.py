"""The lists of queries that a bundle's `anchors` stage gives BEVFormer's encoder."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fastbev.geometry import Camera, Rig
from fastbev.geometry.checks import Floats
from fastbev.nn.bevformer.anchors import Anchors
from fastbev.nn.grid_sampling import Listed, Rebatch
from fastbev.nn.rigs import MAX_DEGREES, MAX_FOCAL_CHANGE, MAX_METRES

LISTS = ("queries", "positions", "slots", "counts")

_SKEW_METRES = 1.0  # nuScenes's cameras fire up to 50 ms from their frame's time; at 20 m/s
_CORNERS = 8  # of the polygon that stands for a cone
_MULTIPLE = 8


def capacity(rig: Rig, points: Floats, per_pixel: tuple[float, float]) -> int:
    """A length of list that holds the queries of any allowed calibration, with its skew.

    `points` is (Q, A, 3). Masks are ignored, since a later calibration may have none.
    """
    longest = max(_within_reach(camera, points, per_pixel) for camera in rig)
    return min(longest + _MULTIPLE - longest % _MULTIPLE, len(points))


def _within_reach(camera: Camera, points: Floats, per_pixel: tuple[float, float]) -> int:
    """How many queries some allowed turn, move or change of focus would bring into view."""
    zoom = 1 - MAX_FOCAL_CHANGE
    lens = replace(camera.lens, fx=camera.lens.fx * zoom, fy=camera.lens.fy * zoom)
    centre, sign = np.array([lens.cx, lens.cy]), np.where(camera.mirror, -1, 1)
    rays = camera.rays_to(points)
    distance = np.linalg.norm(rays, axis=-1, keepdims=True).clip(1e-9)
    rays, move = rays / distance, MAX_METRES + _SKEW_METRES
    # Each ray may end up anywhere in a cone of this half-angle.
    angle = math.radians(MAX_DEGREES) + np.arcsin((move / distance).clip(max=1))
    across = np.cross(rays, np.eye(3)[np.abs(rays).argmin(-1)])
    across /= np.linalg.norm(across, axis=-1, keepdims=True).clip(1e-9)
    along = np.cross(rays, across)
    reached = angle[..., 0] > math.pi / 8  # so wide a cone could hold a whole image unnoticed
    radius = np.tan(angle.clip(max=math.pi / 8)) / math.cos(math.pi / _CORNERS)
    turns = np.arange(_CORNERS) * math.tau / _CORNERS
    for x, y in [(0, 0), *zip(np.cos(turns), np.sin(turns), strict=True)]:
        pixels, valid = lens.project(rays + radius * (x * across + y * along))
        positions = (centre + sign * (pixels - centre)) * per_pixel
        reached |= valid & ((positions > 0) & (positions < 1)).all(-1)
    return int(reached.any(-1).sum())


def lists_of(anchors: Anchors) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The `LISTS` of one sample's anchors, with no room for another calibration."""
    positions, rebatch = Listed.of(anchors.positions, Rebatch.of(anchors.seen))
    queries, seen = rebatch.queries[0], anchors.seen[0]
    slots = torch.where(seen, seen.cumsum(1) - 1, queries.shape[1])
    return queries.int(), positions[0], slots.int(), seen.sum(0).float()
