"""Depth-weighted pooling: `splat-small`, `splat-large` and their variants."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastbev import ops
from fastbev.bench.projection import EMBEDDING_BAG, bags
from fastbev.bench.results import FIXED, OURS, PLAIN
from fastbev.bench.workload import (
    MAX_ERROR,
    Call,
    Case,
    Form,
    Reference,
    References,
    Workload,
    backward_form,
    both_passes,
    calibration,
    channels_last,
    cropped_rig,
    csr,
    describe,
    intrinsics,
    noise,
    plain_call,
    poisoned,
    poses,
    row_starts,
    usual_dtype,
    waiting,
)
from fastbev.geometry import Grid, Rig
from fastbev.nn.timing import timed_build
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
        for shift in itertools.product((-TIE_METRES, TIE_METRES), repeat=3):
            shifted = self.cells_of(points + points.new_tensor(shift))
            moved = shifted != self.cells
            marked[torch.cat([shifted[moved], self.cells[moved]]).long()] = True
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


def forward_forms(problem: Splatting, dtype: torch.dtype) -> list[Form]:
    """Pooling in plain PyTorch. Each frame pays for gathering its depth weights."""

    @cache
    def matrix() -> Tensor:
        ranks = problem.ranks
        shape = math.prod(problem.grid.shape), len(problem.rig) * math.prod(problem.feature_shape)
        return csr(ranks.cells, ranks.pixels, torch.zeros_like(ranks.cells, dtype=dtype), shape)

    def bind_product(inputs: tuple[Tensor, Tensor]) -> Call:
        pixels, depth = problem.pixel_rows(inputs[0]), inputs[1].movedim(2, -1).flatten()
        out, weights = pixels.new_zeros(len(matrix()), problem.channels), matrix().values()

        def product() -> Tensor:
            torch.index_select(depth, 0, problem.ranks.points, out=weights)
            return torch.addmm(out, matrix(), pixels, beta=0, out=out)

        return product

    return [
        plain_call(PLAIN, EMBEDDING_BAG, problem.by_bags, _plain_error(dtype)),
        Form(PLAIN, "CSR product", bind_product, _plain_error(dtype), problem.bev_from_rows),
    ]


def _plain_error(dtype: torch.dtype) -> float:
    """Libraries may sum hundreds of terms in the data's type."""
    return 1e-5 if dtype == torch.float32 else 2e-2


def _peer(reach: float, cell: float, stride: int, step: float, device: torch.device) -> Splatting:
    """The bottom of each image, and all within 10 m of the ground."""
    grid = Grid((-reach, reach), (-reach, reach), cell)
    shape, depths = (256 // stride, 704 // stride), tuple(np.arange(1, 60, step).tolist())
    return Splatting(cropped_rig(top=140), grid, 80, shape, depths, (-10, 10), device)


@cache
def small(device: torch.device) -> Splatting:
    """As BEVDet."""
    return _peer(51.2, 0.8, 16, 1.0, device)


@cache
def large(device: torch.device) -> Splatting:
    """As BEVFusion."""
    return _peer(54, 0.3, 8, 0.5, device)


def _ours(problem: Splatting, plan: Callable[[], ops.SplatPlan | ops.LiveSplatPlan]) -> Form:
    def bind(inputs: tuple[Tensor, Tensor]) -> Call:
        bev = channels_last(poisoned(problem.bev_shape, inputs[0]))
        return partial(ops.splat, *inputs, plan(), out=bev)

    return Form(OURS, "out=", bind, MAX_ERROR[usual_dtype(problem.device)])


def forward_case(problem: Splatting) -> Case:
    dtype = usual_dtype(problem.device)
    plan, build_ms = timed_build(problem.plan)
    points = f"{len(problem.ranks.points):,} points"
    return Case(
        description=f"{describe(problem.features_shape, dtype, channels_last)}, {points}",
        draw=partial(problem.draw, dtype),
        reference=problem.forward_reference,
        floor_bytes=(problem.inputs_read() + math.prod(problem.bev_shape)) * dtype.itemsize,
        build_ms=build_ms,
        ours=[_ours(problem, lambda: plan)],
        baselines=forward_forms(problem, dtype),
    )


def live_case(problem: Splatting) -> Case:
    """With the geometry and the sort on every call, as in training."""
    fixed, max_error = forward_case(problem), _plain_error(usual_dtype(problem.device))
    geometry = [part.float() for part in problem.geometry]

    def plan() -> ops.LiveSplatPlan:
        cameras = calibration(problem.rig, problem.device)
        return ops.LiveSplatPlan(cameras, problem.grid, problem.depths, problem.z_range)

    def splat(features: Tensor, depth: Tensor) -> Tensor:
        cells = problem.cells_of(problem.points(*geometry))
        return problem.by_bags(features, depth, problem.ranks_of(cells))

    plain = plain_call(PLAIN, "sort, embedding_bag", splat, max_error)
    ours = [_ours(problem, plan), replace(fixed.ours[0], method=FIXED)]
    return replace(fixed, ours=ours, baselines=[waiting(plain)])


def backward_case(problem: Splatting) -> Case:
    dtype, plan = usual_dtype(problem.device), problem.plan()

    def draw(generator: torch.Generator) -> tuple[Tensor, ...]:
        gradient = noise(problem.bev_shape, dtype, generator).masked_fill_(problem.ambiguous, 0)
        return *problem.draw(dtype, generator), channels_last(gradient)

    seen = int(problem.ranks.starts.diff().count_nonzero())
    read = problem.inputs_read() + seen * problem.channels
    written = math.prod(problem.features_shape) + math.prod(problem.depth_shape)
    # The bags never form the depth-by-feature product, so theirs is the least scratch memory.
    plain = backward_form(PLAIN, EMBEDDING_BAG, problem.by_bags, _plain_error(dtype))
    return Case(
        description=f"gradient {describe(problem.bev_shape, dtype, channels_last)}",
        draw=draw,
        reference=problem.backward_reference,
        floor_bytes=(read + written) * dtype.itemsize,
        ours=[backward_form(OURS, "autograd", partial(ops.splat, plan=plan), MAX_ERROR[dtype])],
        baselines=[waiting(plain)],
    )


WORKLOADS = [
    Workload("splat-small", lambda device: forward_case(small(device))),
    Workload("splat-large", lambda device: forward_case(large(device))),
    Workload("splat-large-live", lambda device: live_case(large(device))),
    Workload("splat-small-backward", lambda device: backward_case(small(device)), ("cuda",)),
    Workload("splat-large-backward", lambda device: backward_case(large(device)), ("cuda",)),
]
