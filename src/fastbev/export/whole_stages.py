"""libfastbev's stages in standard operators, for one fixed rig. Maps have their channels last."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from fastbev.geometry import Grid
from fastbev.geometry.checks import Integers
from fastbev.ops import Calibration, LivePlan, project
from fastbev.ops.twins.sampling import Taps, camera_taps


class Pool(nn.Module):
    """Term i adds row `row_of[i]`, times weight i, to the cell `cell_of[i]` of a grid.

    TensorRT has no scatter that adds, so each cell gathers its own terms. Their number runs from
    none to thousands, so cells are put in buckets whose lists are padded to a power of two.
    """

    def __init__(self, grid: Grid, cell_of: Integers, row_of: Integers) -> None:
        super().__init__()
        self.shape = grid.shape
        order = np.argsort(cell_of, kind="stable")
        counts = np.bincount(cell_of, minlength=math.prod(grid.shape))
        starts = counts.cumsum() - counts
        lengths = np.where(counts > 0, 2 ** np.ceil(np.log2(counts.clip(1))), 0).astype(int)
        # For each bucket, the terms (cells, length), with -1 as padding.
        self.terms: list[Integers] = []
        places = np.zeros(len(counts), int)  # 0 is a row of zeros
        for length in np.unique(lengths[lengths > 0]):
            cells, steps = np.flatnonzero(lengths == length), np.arange(length)
            terms = order.take(starts[cells, None] + steps, mode="clip")
            self.terms.append(np.where(steps < counts[cells, None], terms, -1))
            places[cells] = places.max() + 1 + np.arange(len(cells))
        self.rows = [_indices(each) for each in self.listed(row_of, 0)]
        self.places = _indices(places.reshape(grid.shape).transpose(1, 2, 0))

    def listed(self, of_term: NDArray[np.generic], padding: int) -> list[NDArray[np.generic]]:
        """A value for each term, in each bucket's layout."""
        return [np.where(terms >= 0, of_term[terms], padding) for terms in self.terms]

    def forward(self, maps: Tensor, weights: list[Tensor]) -> Tensor:
        """Maps (N, h, w, C) and `listed` weights to (1, Y, X, Z * C), summed in float32."""
        rows, channels = maps.flatten(0, 2).float(), maps.shape[3]
        sums = [rows.new_zeros(1, channels)]
        for terms, index, weight in zip(self.terms, self.rows, weights, strict=True):
            taken = rows.index_select(0, index).reshape(*terms.shape, channels)
            sums.append((taken * weight.reshape(*terms.shape, 1)).sum(1))
        cells = torch.cat(sums).to(maps.dtype).index_select(0, self.places)
        return cells.reshape(1, *self.shape[1:], -1)


class Project(nn.Module):
    def __init__(
        self, calibration: Calibration, grid: Grid, feature_shape: tuple[int, int]
    ) -> None:
        super().__init__()
        cell, pixel, weight = _taps(calibration, grid, *feature_shape)
        self.pool = Pool(grid, cell, pixel)
        self.weights = [torch.from_numpy(each).float() for each in self.pool.listed(weight, 0)]

    def forward(self, features: Tensor) -> tuple[Tensor]:
        return (self.pool(features, self.weights),)


class Splat(nn.Module):
    def __init__(self, cells: NDArray[np.int32], grid: Grid) -> None:
        """`cells` is (N, D, h, w), as a SplatPlan's."""
        super().__init__()
        cell_of = np.moveaxis(cells, 1, -1).ravel().astype(np.int64)
        points = np.flatnonzero(cell_of >= 0)
        self.pool = Pool(grid, cell_of[points], points // cells.shape[1])
        self.points = [_indices(each) for each in self.pool.listed(points, cells.size)]

    def forward(self, features: Tensor, depth: Tensor) -> tuple[Tensor]:
        weights = torch.cat([depth.flatten(), depth.new_zeros(1)]).float()
        return (self.pool(features, [weights.index_select(0, at) for at in self.points]),)


class Warp(nn.Module):
    """A map (1, Y, X, C) moved by a rigid `now_from_before` (4, 4), as `fastbev.warp` does."""

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.x, self.y = torch.from_numpy(grid.points()[:1, ..., :2, None]).float().unbind(-2)
        self.middle = torch.tensor([sum(grid.x) / 2, sum(grid.y) / 2])
        self.reach = torch.tensor([grid.x[1], grid.y[1]]) - self.middle

    def forward(self, before: Tensor, now_from_before: Tensor) -> Tensor:
        # Not a matrix product, which TF32 would round by centimetres.
        (by_x, by_y, by_z), (x, y, z) = now_from_before[:3, :2], now_from_before[:3, 3]
        then = (self.x - x) * by_x + (self.y - y) * by_y - z * by_z
        at = (then - self.middle) / self.reach
        inside = (at >= -1) & (at < 1)
        planes = before.permute(0, 3, 1, 2).float()
        moved = functional.grid_sample(planes, at, padding_mode="border", align_corners=False)
        moved = moved.permute(0, 2, 3, 1).to(before.dtype)
        return torch.where(inside[..., :1] & inside[..., 1:], moved, 0)


def _taps(calibration: Calibration, grid: Grid, h: int, w: int) -> Taps:
    """Found by projecting ramps, so that a cell on an image's edge is seen as the model sees it."""
    cameras = calibration.matrices.shape[1]
    ramps = np.stack([np.ones((h, w)), *np.mgrid[:h, :w]])
    parts = []
    for camera in range(cameras):
        features = np.zeros((1, cameras, 3, h, w), np.float32)
        features[0, camera] = ramps
        view = project(features, LivePlan(calibration, grid)).astype(float)
        weight, y, x = view.reshape(len(grid.heights), 3, -1).swapaxes(0, 1)
        y, x = ((at / weight.clip(1e-9)).clip(0, side - 1) for at, side in ((y, h), (x, w)))
        cell, pixel, share = camera_taps(x, y, weight, w)
        parts.append((cell, pixel + camera * h * w, share))
    return Taps(*map(np.concatenate, zip(*parts, strict=True)))


def _indices(values: NDArray[np.generic]) -> Tensor:
    return torch.from_numpy(values.astype(np.int32).ravel())
