"""One splatting problem, and what the twin says about it, worked out on the device."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastbev.bench.accuracy import Reference, References
from fastbev.bench.baselines.sparse import bags
from fastbev.bench.gradients import both_passes
from fastbev.bench.rigs import intrinsics, poses
from fastbev.bench.workload import channels_last, noise, row_starts
from fastbev.geometry import Grid, Rig
from fastbev.ops import SplatPlan

TIE_METRES = 1e-4  # about ten float32 steps at 100 m


class Ranks(NamedTuple):
    """The points on the grid in order of cell, as int32 indices into channels-last tensors."""

    cells: Tensor
    pixels: Tensor
    points: Tensor
    starts: Tensor  # of each cell's points


@dataclass(frozen=True)
class Splatting:
    """Ideal pinholes over a grid of one height, at batch 1."""

    rig: Rig
    grid: Grid
    channels: int
    feature_shape: tuple[int, int]
    depths: tuple[float, ...]
    z_range: tuple[float, float]
    device: torch.device

    def plan(self) -> SplatPlan:
        return SplatPlan.build(self.rig, self.grid, self.feature_shape, self.depths, self.z_range)

    @property
    def features_shape(self) -> tuple[int, ...]:
        return 1, len(self.rig), self.channels, *self.feature_shape

    @property
    def depth_shape(self) -> tuple[int, ...]:
        return 1, len(self.rig), len(self.depths), *self.feature_shape

    @property
    def bev_shape(self) -> tuple[int, ...]:
        return 1, self.channels, *self.grid.shape[1:]

    def draw(self, dtype: torch.dtype, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        depth = noise(self.depth_shape, torch.float32, generator).mul(3).softmax(2).to(dtype)
        return channels_last(noise(self.features_shape, dtype, generator)), channels_last(depth)

    @cached_property
    def geometry(self) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments of `points`: (N, 3, 3) from pixels to rays, (N, 3) origins, (D) depths."""
        rig = self.rig.map(lambda camera: camera.resize(*self.feature_shape[::-1]))
        placed = poses(rig)[:, :3]
        parts = placed[..., :3] @ np.linalg.inv(intrinsics(rig)), placed[..., 3], self.depths
        rays, origins, depths = (torch.tensor(part, dtype=torch.float64) for part in parts)
        return rays.to(self.device), origins.to(self.device), depths.to(self.device)

    def points(self, ray_from_pixel: Tensor, origins: Tensor, depths: Tensor) -> Tensor:
        """(N, h, w, D, 3) in the ego frame."""
        v, u = (torch.arange(side, device=self.device) for side in self.feature_shape)
        by_u, by_v, offset = ray_from_pixel[:, None, None].unbind(-1)
        rays = by_u * u[:, None] + by_v * v[:, None, None] + offset
        return torch.addcmul(origins[:, None, None, None], rays[..., None, :], depths[:, None])

    def cells_of(self, points: Tensor) -> Tensor:
        """int32 `y * X + x`, or -1."""
        grid, (_, rows, columns), (x, y, z) = self.grid, self.grid.shape, points.unbind(-1)
        column, row = ((x - grid.x[0]) / grid.cell).floor(), ((y - grid.y[0]) / grid.cell).floor()
        inside = (column >= 0) & (column < columns) & (row >= 0) & (row < rows)
        inside &= (z >= self.z_range[0]) & (z < self.z_range[1])
        return torch.where(inside, row * columns + column, -1).int()

    def ranks_of(self, cells: Tensor) -> Ranks:
        points = (cells.flatten() >= 0).nonzero()[:, 0]
        ordered, order = cells.flatten()[points].sort(stable=True)
        points = points[order].int()
        starts = row_starts(ordered, math.prod(self.grid.shape))
        return Ranks(ordered, points // len(self.depths), points, starts)

    @cached_property
    def cells(self) -> Tensor:
        return self.cells_of(self.points(*self.geometry))

    @cached_property
    def ranks(self) -> Ranks:
        return self.ranks_of(self.cells)

    @cached_property
    def ambiguous(self) -> Tensor:
        """(Y, X): the cells on both sides of each point that rounding may settle either way."""
        points, count = self.points(*self.geometry), math.prod(self.grid.shape)
        marked = torch.zeros(count + 1, dtype=torch.bool, device=self.device)  # the last is for -1
        for nudge in itertools.product((-TIE_METRES, TIE_METRES), repeat=3):
            nudged = self.cells_of(points + points.new_tensor(nudge))
            moved = nudged != self.cells
            marked[torch.cat([nudged[moved], self.cells[moved]]).long()] = True
        return marked[:count].view(self.grid.shape[1:])

    def inputs_read(self) -> int:
        """Elements of the features and the depth that reach the grid."""
        return int((self.cells >= 0).any(-1).sum()) * self.channels + len(self.ranks.points)

    def pixel_rows(self, features: Tensor) -> Tensor:
        return features.movedim(2, -1).reshape(-1, self.channels)

    def bev_from_rows(self, cell_rows: Tensor) -> Tensor:
        return cell_rows.view(1, *self.grid.shape[1:], self.channels).movedim(-1, 1)

    def by_bags(self, features: Tensor, depth: Tensor, ranks: Ranks | None = None) -> Tensor:
        """The splat as a gather of depth weights and an `embedding_bag`."""
        ranks = ranks or self.ranks
        weights = depth.movedim(2, -1).flatten().index_select(0, ranks.points)
        return self.bev_from_rows(
            bags(self.pixel_rows(features), ranks.pixels, ranks.starts, weights)
        )

    def forward_reference(self, inputs: Sequence[Tensor]) -> Reference:
        features, depth = inputs
        return Reference(self.by_bags(features.double(), depth.double()), self.ambiguous)

    def backward_reference(self, inputs: Sequence[Tensor]) -> References:
        """The gradient must be 0 in ambiguous cells."""
        _, *gradients = both_passes(self.by_bags, [tensor.double() for tensor in inputs])
        return References([Reference(gradient) for gradient in gradients])
