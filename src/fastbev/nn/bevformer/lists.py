"""The lists of queries that a bundle's `anchors` stage gives BEVFormer's encoder."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastbev.compiler.capture import Tracer
from fastbev.errors import Error
from fastbev.geometry import Camera, Rig
from fastbev.geometry.checks import Floats
from fastbev.nn.bevformer.anchors import Anchors
from fastbev.nn.bevformer.config import BEVFormerConfig
from fastbev.nn.bevformer.queries import points_in_ego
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


def lists_of(anchors: Anchors, length: int) -> dict[str, Tensor]:
    """The tensors of the `anchors` stage for one sample, in lists of this length."""
    seen = anchors.seen[0]
    queries = (~seen).byte().argsort(dim=1, stable=True)[:, :length]
    positions = anchors.positions[0].take_along_dim(queries[..., None, None], dim=1)
    slots = torch.where(seen, seen.cumsum(1) - 1, length)
    return dict(
        zip(LISTS, (queries.int(), positions, slots.int(), seen.sum(0).float()), strict=True)
    )


def stage_keys(config: BEVFormerConfig, rig: Rig) -> tuple[dict[str, Any], int]:
    """The `anchors` stage's settings for cameras at the input's size, and its lists' length."""
    if len(rig) != config.cameras:
        raise Error(f"the rig has {len(rig)} cameras, but the model takes {config.cameras}")
    height, width = config.preprocessing.input_shape([(rig[0].height, rig[0].width)])
    per_pixel = config.preprocessing.scale / width, config.preprocessing.scale / height
    points = points_in_ego(config, torch.device("cpu")).numpy()
    keys = {"points": points, "per_pixel": list(per_pixel)}
    return keys, capacity(rig, points.astype(float), per_pixel)


def given_anchors(tracer: Tracer, length: int | None, own: Anchors) -> Anchors:
    """Anchors like `own` that are a Program's inputs: whole, or in lists of this length."""
    given, (_, cameras, cells, *pillar) = partial(tracer.given, "anchors"), own.positions.shape
    if length is None:
        seen = given("seen", own.seen.shape, torch.int32) != 0
        return own._replace(positions=given("positions", own.positions.shape), seen=seen)
    queries = given("queries", (cameras, length), torch.int32)
    positions = given("positions", (cameras, length, *pillar))
    rebatch = Rebatch.of_slots(
        queries, given("slots", (cameras, cells), torch.int32), given("counts", (cells,))
    )
    return own._replace(rebatch=rebatch, listed=Listed(positions[None], rebatch))
