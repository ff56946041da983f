"""Between BEVFormer's own frames and the ego frame: anchors in, losses and boxes out."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from fastbev.compiler.capture import Tracer
from fastbev.errors import Error
from fastbev.geometry import Camera, Grid, Rig, poses
from fastbev.geometry.checks import Bools, Floats
from fastbev.nn import detection
from fastbev.nn.backends import Rebatch
from fastbev.nn.bevformer.config import BEVFormerConfig
from fastbev.nn.interface import Targets, check_targets
from fastbev.nn.layers import constant, expect_shape
from fastbev.nn.rigs import MAX_DEGREES, MAX_FOCAL_CHANGE, MAX_METRES
from fastbev.nn.views import project_points
from fastbev.ops import Calibration
from fastbev.ops.plan import map_shape

_MIN_DEPTH = 1e-5
FAR_OUTSIDE = 1e4  # image widths; no learned offset reaches the image from here

ROUNDS = 48
STEP = 0.05  # the least bid; a finished auction costs at most this much too much for each row

# The original's weights.
_ALPHA, _CLASS_WEIGHT, _BOX_WEIGHT, _VELOCITY_WEIGHT = 0.25, 2.0, 0.25, 0.2

_SKEW_METRES = 1.0  # nuScenes's cameras fire up to 50 ms from their frame's time; at 20 m/s
_CORNERS = 8  # of the polygon that stands for a cone
_MULTIPLE = 8


class Anchors(NamedTuple):
    """All that BEVFormer knows of the calibration. A batch of 1 serves every sample.

    The published models' quirks are kept: an image's scale gets no half-pixel correction, and an
    anchor in the padding that preprocessing adds counts as visible.
    """

    positions: Tensor  # (B, N, Q, A, 2) float32, as (u, v) in 0..1 of the network's input
    seen: Tensor  # (B, N, Q): whether the camera sees any anchor of the cell
    input_shape: tuple[int, int]
    rebatch: Rebatch | None = None
    listed: Tensor | None = None  # (B, N, K, A, 2) in `rebatch`'s lists; all that a bundle has

    @staticmethod
    def from_matrices(
        config: BEVFormerConfig, input_from_lidar: Tensor, input_shape: tuple[int, int]
    ) -> "Anchors":
        """From (B, N, 3 or 4, 4) projections to pixels of the network's input (`lidar2img`).

        The work is done on their device. A camera whose matrix is not finite sees nothing.
        """
        shape = map_shape(input_shape, "input_shape")
        positions, visible = project_anchors(config, input_from_lidar, shape)
        return Anchors(positions, visible.any(-1), shape)

    @staticmethod
    def from_rigs(
        config: BEVFormerConfig,
        rigs: Sequence[Rig],
        device: torch.device | str = "cpu",
        ego_from_lidar: ArrayLike | None = None,
    ) -> "Anchors":
        """From one rig for each sample, of any lenses, describing the images before preprocessing.

        Masks are honoured. The footprint is not, since the published models were trained without.
        """
        if not (isinstance(rigs, Sequence) and rigs and all(isinstance(r, Rig) for r in rigs)):
            raise Error("rigs must be a list that holds one Rig for each sample")
        for rig in rigs:
            config.require_cameras(rig)
        mount = lidar_mount(config, ego_from_lidar)
        points = anchor_points(config, torch.device("cpu")).numpy() @ mount[:3, :3].T + mount[:3, 3]
        cameras = [camera for rig in rigs for camera in rig]
        height, width = config.preprocessing.input_shape((c.height, c.width) for c in cameras)
        per_pixel = config.preprocessing.scale / np.array([width, height])
        views = [_through_lens(camera, points, per_pixel) for camera in cameras]
        positions, seen = (
            torch.unflatten(torch.from_numpy(np.stack(part)), 0, (len(rigs), -1))
            for part in zip(*views, strict=True)
        )
        return Anchors(positions.to(device, torch.float32), seen.to(device), (height, width))

    def rebatched(self) -> "Anchors":
        """With the lists that the grid_sample back end would otherwise make on every frame."""
        return self if self.rebatch is not None else self._replace(rebatch=Rebatch.of(self.seen))


def lidar_mount(config: BEVFormerConfig, ego_from_lidar: ArrayLike | None) -> Floats:
    """The given pose, checked, or else the model's own."""
    if ego_from_lidar is None:
        return config.ego_from_lidar
    mount = poses.rigid("ego_from_lidar", ego_from_lidar)
    # The history is shifted as if y were forward, so other axes would be silently wrong.
    if mount[0, 1] < 0.98 or mount[2, 2] < 0.98:
        raise Error("ego_from_lidar must have y forward and z up, as nuScenes's top lidar has")
    return mount


def cell_centres(config: BEVFormerConfig, device: torch.device) -> Tensor:
    """(Q, 2) as (x, y) in 0..1 of the grid."""
    x, y = (
        (torch.arange(count, dtype=torch.float32, device=device) + 0.5) / count
        for count in (config.columns, config.rows)
    )
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1).flatten(0, 1)


def anchor_points(config: BEVFormerConfig, device: torch.device) -> Tensor:
    """(Q, A, 3) in the lidar frame. The heights keep half a metre from the ends of `config.z`."""
    (x0, x1), (y0, y1), (z0, z1) = config.x, config.y, config.z
    x, y = cell_centres(config, device)[:, None].unbind(-1)
    z = torch.linspace(z0 + 0.5, z1 - 0.5, config.anchors, dtype=torch.float32, device=device)
    parts = torch.broadcast_tensors(x * (x1 - x0) + x0, y * (y1 - y0) + y0, z)  # type: ignore[no-untyped-call]
    return torch.stack(parts, dim=-1)


def project_anchors(
    config: BEVFormerConfig, input_from_lidar: Tensor, input_shape: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Positions (B, N, Q, A, 2) and whether each is visible (B, N, Q, A)."""
    expect_shape("input_from_lidar", input_from_lidar, "B", config.cameras, "3 or 4", 4)
    if input_from_lidar.shape[2] not in (3, 4):
        raise Error(f"input_from_lidar has {input_from_lidar.shape[2]} rows, expected 3 or 4")
    if input_from_lidar.dtype not in (torch.float32, torch.float64):
        raise Error(f"input_from_lidar is {input_from_lidar.dtype}, expected float32 or float64")
    device = input_from_lidar.device
    x, y, z = anchor_points(config, device)[..., None].unbind(-2)
    by_x, by_y, by_z, origin = input_from_lidar[:, :, None, None, :3].float().unbind(-1)
    # Not a matrix product, which TF32 and autocast would round.
    projected = by_x * x + by_y * y + by_z * z + origin
    depth = projected[..., 2:]
    positions = projected[..., :2] / depth.clamp(min=_MIN_DEPTH)
    positions = positions / constant(input_shape[::-1], device)
    visible = ((depth > _MIN_DEPTH) & (positions > 0) & (positions < 1)).all(-1)
    return positions.nan_to_num(FAR_OUTSIDE).clamp(-FAR_OUTSIDE, FAR_OUTSIDE), visible


def _through_lens(camera: Camera, points: Floats, per_pixel: Floats) -> tuple[Floats, Bools]:
    pixels, _ = camera.project(points)
    _, valid = camera.lens.project(camera.rays_to(points))
    positions = np.where(valid[..., None], pixels * per_pixel, FAR_OUTSIDE)
    in_image = (pixels < (camera.width - 0.5, camera.height - 0.5)).all(-1)
    visible = ((positions > 0) & (positions < 1)).all(-1) & (camera.shows(pixels) | ~in_image)
    return positions.clip(-FAR_OUTSIDE, FAR_OUTSIDE), np.asarray(visible.any(-1))


# An operator, so that torch.compile does not unroll the rounds.
@torch.library.custom_op("fastbev::assign", mutates_args=())
def assign(costs: Tensor, wanted: Tensor) -> Tensor:
    """A column (B, K) for each `wanted` row of costs (B, K, Q), with no column used twice.

    It is an auction of a fixed length, on the device. Other rows get -1, as does one that is
    still outbid after the last round.
    """
    batch, rows, columns = costs.shape
    row = torch.arange(rows, device=costs.device).expand(batch, -1)
    values = -costs.float().nan_to_num(1e4, 1e4, -1e4)
    prices = values.new_zeros(batch, columns)
    owners, chosen = torch.full_like(prices, -1, dtype=torch.long), torch.zeros_like(row)
    for _ in range(ROUNDS):
        bidding = wanted & (owners.gather(1, chosen) != row)
        worth = values - prices[:, None]
        best, column = worth.max(-1)
        second = worth.scatter_(2, column[..., None], -2e4).amax(-1)
        bids = torch.where(bidding, best - second + STEP, 0)
        rise = torch.zeros_like(prices).scatter_reduce_(1, column, bids, "amax")
        winners = torch.where(bidding & (bids == rise.gather(1, column)), row, -1)
        new_owners = torch.full_like(owners, -1).scatter_reduce_(1, column, winners, "amax")
        owners, prices = torch.where(new_owners >= 0, new_owners, owners), prices + rise
        chosen = torch.where(bidding, column, chosen)
    return torch.where(owners.gather(1, chosen) == row, chosen, -1)


@assign.register_fake
def _(costs: Tensor, wanted: Tensor) -> Tensor:
    return costs.new_empty(costs.shape[:2], dtype=torch.long)


class LiveAnchors(nn.Module):
    """`Anchors.from_rigs` for a Calibration, done on the device on every call."""

    def __init__(self, config: BEVFormerConfig) -> None:
        super().__init__()
        self.config = config

    def forward(self, calibration: Calibration, device: torch.device) -> Anchors:
        config = self.config
        pixels, valid, hidden = project_points(calibration, points_in_ego(config, device))
        height, width = config.preprocessing.input_shape([calibration.image_shape])
        scale = config.preprocessing.scale
        positions = pixels * constant((scale / width, scale / height), device)
        positions = torch.where(valid[..., None], positions, FAR_OUTSIDE)
        visible = ((positions > 0) & (positions < 1)).all(-1) & ~hidden
        return Anchors(positions.clamp(-FAR_OUTSIDE, FAR_OUTSIDE), visible.any(-1), (height, width))


def points_in_ego(config: BEVFormerConfig, device: torch.device) -> Tensor:
    """The anchors (Q, A, 3) of every cell."""
    right, forward, up = anchor_points(config, device).unbind(-1)
    return torch.stack([forward, -right, up], -1) + constant(config.lidar_position, device)


def codes_in_ego(config: BEVFormerConfig, codes: Tensor) -> Tensor:
    """A Prediction's codes as those of `detection.encode_targets`."""
    x, y, width, length, z, height, sin, cos, vx, vy = codes.unbind(-1)
    at_x, at_y, at_z = config.lidar_position
    parts = [at_x + y, at_y - x, at_z + z, length, width, height, sin, -cos, vy, -vx]
    return torch.stack(parts, dim=-1)


def in_grid_layout(bev: Tensor) -> Tensor:
    return bev.flip(-1).transpose(-1, -2).contiguous(memory_format=torch.channels_last)


def in_model_layout(bev: Tensor) -> Tensor:
    return bev.transpose(-1, -2).flip(-1)


def query_losses(logits: Tensor, codes: Tensor, grid: Grid, targets: Targets) -> dict[str, Tensor]:
    """Focal and L1 losses, summed over the layers of (L, B, Q, ...), each matched by itself."""
    layers, batch, _, kinds = logits.shape
    check_targets(targets, batch)
    wanted, known, learned = detection.encode_targets(targets, grid, kinds)
    classes = torch.where(learned, targets.classes, 0).long().expand(layers, -1, -1)
    if_object = _ALPHA * functional.softplus(-logits) * (-logits).sigmoid().square()
    if_nothing = (1 - _ALPHA) * functional.softplus(logits) * logits.sigmoid().square()
    # (L, B, K, Q): what it adds to the class loss that the query answers for the object.
    class_costs = (if_object - if_nothing).mT.take_along_dim(classes[..., None], dim=2)
    with torch.no_grad():
        distances = (codes[:, :, None, :, :8] - wanted[:, :, None, :8]).abs().sum(-1)
        costs = _CLASS_WEIGHT * class_costs + _BOX_WEIGHT * distances
        chosen = assign(costs.flatten(0, 1), learned.repeat(layers, 1)).view(layers, batch, -1, 1)
    matched, chosen, count = chosen >= 0, chosen.clamp(min=0), learned.sum().clamp(min=1)
    focal = if_nothing.sum() + (class_costs.gather(3, chosen) * matched).sum()
    found = codes.gather(2, chosen.expand(-1, -1, -1, detection.CODE_VALUES))
    misses = (found - wanted).abs() * (known & matched)
    return {
        "class": _CLASS_WEIGHT * focal / count,
        "box": _BOX_WEIGHT * misses[..., :8].sum() / count,
        "velocity": _BOX_WEIGHT * _VELOCITY_WEIGHT * misses[..., 8:].sum() / count,
    }


def best_codes(logits: Tensor, codes: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """One layer's best codes, scores and classes. A query can appear once for each class."""
    _, queries, kinds = logits.shape
    best, index = logits.flatten(1).topk(min(count, queries * kinds))
    return codes.take_along_dim((index // kinds)[..., None], dim=1), best.sigmoid(), index % kinds


@torch.no_grad()
def best_queries(logits: Tensor, codes: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The last layer's best boxes, scores and classes. Nothing is suppressed."""
    codes, scores, classes = best_codes(logits[-1], codes[-1], count)
    return detection.decode_codes(codes), scores, classes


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
    slots, counts = torch.where(seen, seen.cumsum(1) - 1, length).int(), seen.sum(0).float()
    return {"queries": queries.int(), "positions": positions, "slots": slots, "counts": counts}


def stage_keys(config: BEVFormerConfig, rig: Rig) -> tuple[dict[str, Any], int]:
    """The `anchors` stage's settings for cameras at the input's size, and its lists' length."""
    config.require_cameras(rig)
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
    slots, counts = given("slots", (cameras, cells), torch.int32), given("counts", (cells,))
    return own._replace(rebatch=Rebatch.of_slots(queries, slots, counts), listed=positions[None])
