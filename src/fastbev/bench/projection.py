"""One projection problem, and what the twin says about it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from fastbev.bench.accuracy import Reference
from fastbev.bench.rigs import intrinsics, poses
from fastbev.bench.workload import csr
from fastbev.geometry import Grid, Rig
from fastbev.geometry.checks import Floats
from fastbev.ops import Plan, twins
from fastbev.ops.plan import Overlap, Sampling


@dataclass(frozen=True)
class Projection:
    """Matrices here have a row for each cell in (y, x, z) order, as a channels-last BEV has."""

    rig: Rig
    grid: Grid
    channels: int
    feature_shape: tuple[int, int]
    sampling: Sampling = "bilinear"
    overlap: Overlap = "mean"

    def plan(self) -> Plan:
        return Plan.build(
            self.rig,
            self.grid,
            feature_shape=self.feature_shape,
            sampling=self.sampling,
            overlap=self.overlap,
        )

    def features_shape(self, batch: int) -> tuple[int, ...]:
        return batch, len(self.rig), self.channels, *self.feature_shape

    def bev_shape(self, batch: int) -> tuple[int, ...]:
        heights, rows, columns = self.grid.shape
        return batch, heights * self.channels, rows, columns

    @cached_property
    def pixel_from_ego(self) -> Floats:
        """(N, 3, 4) to feature pixels, for ideal pinholes."""
        rig = self.rig.map(lambda camera: camera.resize(*self.feature_shape[::-1]))
        return np.asarray(intrinsics(rig) @ np.linalg.inv(poses(rig))[:, :3])

    @cached_property
    def samples(self) -> twins.Samples:
        shapes = [self.feature_shape] * len(self.rig)
        return twins.samples(self.rig, self.grid, shapes, self.sampling, self.overlap)

    @cached_property
    def taps(self) -> twins.Taps:
        return twins.taps(self.rig, self.grid, self.feature_shape, self.sampling, self.overlap)

    @cached_property
    def ambiguous(self) -> torch.Tensor:
        """(Z * C, Y, X), like one BEV."""
        cells = twins.ambiguous(self.rig, self.grid, self.feature_shape, self.sampling)
        return torch.from_numpy(cells).repeat_interleave(self.channels, dim=0)

    def forward_elements(self) -> int:
        """The pixels that are really read, and the whole BEV."""
        read = int(np.count_nonzero(np.bincount(self.taps.pixel)))
        return read * self.channels + math.prod(self.bev_shape(1))

    def backward_elements(self) -> int:
        """The seen cells' gradient, and the whole of the features'."""
        read = int(np.count_nonzero(np.bincount(self.taps.cell)))
        return read * self.channels + math.prod(self.features_shape(1))

    def matrix(
        self, dtype: torch.dtype, device: torch.device, transposed: bool = False
    ) -> torch.Tensor:
        """The twin's taps as a CSR matrix, cells by pixels, with 32-bit indices."""
        heights, rows, columns = self.grid.shape
        cell, pixel, weight = (torch.from_numpy(part).to(device) for part in self.taps)
        cell = cell % (rows * columns) * heights + cell // (rows * columns)
        shape = heights * rows * columns, len(self.rig) * math.prod(self.feature_shape)
        row, column = (pixel, cell) if transposed else (cell, pixel)
        shape = shape[::-1] if transposed else shape
        order = torch.argsort(row * shape[1] + column)
        return csr(row[order], column[order], weight[order].to(dtype), shape)

    def pixel_rows(self, features: torch.Tensor) -> torch.Tensor:
        """One frame's features (N, C, h, w) as a (pixels, C) matrix."""
        return features.movedim(1, -1).reshape(-1, self.channels).contiguous()

    def bev_from_rows(self, cell_rows: torch.Tensor) -> torch.Tensor:
        """(B * cells, C) as (B, Z * C, Y, X)."""
        _, depth, rows, columns = self.bev_shape(1)
        return cell_rows.reshape(-1, rows, columns, depth).movedim(-1, 1)

    def forward_reference(self, features: torch.Tensor) -> Reference:
        """What `twins.project` gives, computed on the device so that every channel is checked."""
        matrix = self.matrix(torch.float64, features.device)
        frames = [matrix @ self.pixel_rows(frame).double() for frame in features]
        return Reference(self.bev_from_rows(torch.cat(frames)), self.ambiguous.to(features.device))

    def backward_reference(self, gradient: torch.Tensor) -> Reference:
        """What `twins.project_backward` gives. The gradient must be 0 in ambiguous cells."""
        matrix = self.matrix(torch.float64, gradient.device, transposed=True)
        cell_rows = gradient.movedim(1, -1).reshape(len(gradient), -1, self.channels)
        frames = torch.stack([matrix @ frame.double().contiguous() for frame in cell_rows])
        return Reference(torch.unflatten(frames, 1, (-1, *self.feature_shape)).movedim(-1, 2))
