"""One projection problem, what the twin says about it, and the baselines in PyTorch.

The baselines are for a batch of 1, and all that they can do ahead is not timed.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fastbev.bench.results import PLAIN
from fastbev.bench.workload import (
    MAX_ERROR,
    MAX_LIVE_ERROR,
    Call,
    Form,
    Layout,
    Reference,
    channels_last,
    compiled,
    csr,
    intrinsics,
    planar,
    poses,
    row_starts,
    waiting,
)
from fastbev.geometry import Grid, Rig
from fastbev.geometry.checks import Floats
from fastbev.ops import Plan, twins
from fastbev.ops.plan import Overlap, Sampling

CUSPARSE = "cuSPARSE"
EMBEDDING_BAG = "embedding_bag"

GRID_SAMPLE = "grid_sample"
OUTSIDE = -3.0  # where an unused sample points, so that it loads nothing and gives 0
MODES = {"bilinear": 0, "nearest": 1}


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
    def ambiguous(self) -> Tensor:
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

    def matrix(self, dtype: torch.dtype, device: torch.device, transposed: bool = False) -> Tensor:
        """The twin's taps as a CSR matrix, cells by pixels, with 32-bit indices."""
        heights, rows, columns = self.grid.shape
        cell, pixel, weight = (torch.from_numpy(part).to(device) for part in self.taps)
        cell = cell % (rows * columns) * heights + cell // (rows * columns)
        shape = heights * rows * columns, len(self.rig) * math.prod(self.feature_shape)
        row, column = (pixel, cell) if transposed else (cell, pixel)
        shape = shape[::-1] if transposed else shape
        order = torch.argsort(row * shape[1] + column)
        return csr(row[order], column[order], weight[order].to(dtype), shape)

    def pixel_rows(self, features: Tensor) -> Tensor:
        """One frame's features (N, C, h, w) as a (pixels, C) matrix."""
        return features.movedim(1, -1).reshape(-1, self.channels).contiguous()

    def bev_from_rows(self, cell_rows: Tensor) -> Tensor:
        """(B * cells, C) as (B, Z * C, Y, X)."""
        _, depth, rows, columns = self.bev_shape(1)
        return cell_rows.reshape(-1, rows, columns, depth).movedim(-1, 1)

    def bev_from_strips(self, strips: Tensor) -> Tensor:
        """(C, Z * Y, X) as (1, Z * C, Y, X)."""
        return strips.reshape(-1, *self.grid.shape).transpose(0, 1).reshape(self.bev_shape(1))

    def forward_reference(self, features: Tensor) -> Reference:
        """What `twins.project` gives, computed on the device so that every channel is checked."""
        matrix = self.matrix(torch.float64, features.device)
        frames = [matrix @ self.pixel_rows(frame).double() for frame in features]
        return Reference(self.bev_from_rows(torch.cat(frames)), self.ambiguous.to(features.device))

    def backward_reference(self, gradient: Tensor) -> Reference:
        """What `twins.project_backward` gives. The gradient must be 0 in ambiguous cells."""
        matrix = self.matrix(torch.float64, gradient.device, transposed=True)
        cell_rows = gradient.movedim(1, -1).reshape(len(gradient), -1, self.channels)
        frames = torch.stack([matrix @ frame.double().contiguous() for frame in cell_rows])
        return Reference(torch.unflatten(frames, 1, (-1, *self.feature_shape)).movedim(-1, 2))


def bags(rows: Tensor, indices: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    """Sum i takes the weighted rows that `indices[starts[i] : starts[i + 1]]` name."""
    return functional.embedding_bag(
        indices, rows, starts, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


def sparse_forms(projection: Projection, dtype: torch.dtype, device: torch.device) -> list[Form]:
    """Products with the twin's matrix: as a CSR tensor, and by `embedding_bag`."""
    matrix = cache(partial(projection.matrix, dtype, device))

    def bind_in_place(features: Tensor) -> Call:
        out = features.new_zeros(len(matrix()), projection.channels)
        pixels = projection.pixel_rows(features[0])
        # Unlike mm(out=), this does not clear the output first.
        return partial(torch.addmm, out, matrix(), pixels, beta=0, out=out)

    def bind_allocating(features: Tensor) -> Call:
        return partial(torch.mm, matrix(), projection.pixel_rows(features[0]))

    def bind_bags(features: Tensor) -> Call:
        entries = matrix().col_indices(), matrix().crow_indices(), matrix().values()
        return partial(bags, projection.pixel_rows(features[0]), *entries)

    # The weights are rounded to the data's type as well.
    form = partial(Form, max_error=2 * MAX_ERROR[dtype], arrange=projection.bev_from_rows)
    product = CUSPARSE if device.type == "cuda" else "CSR product"
    return [
        form(product, "addmm, in place", bind_in_place),
        form(product, "mm", bind_allocating),
        form(EMBEDDING_BAG, "32-bit indices", bind_bags),
        form(f"{EMBEDDING_BAG}, glibc malloc", "32-bit indices", bind_bags, default_malloc=True),
    ]


def grid_sample_forms(
    projection: Projection, dtype: torch.dtype, layouts: Sequence[Layout]
) -> list[Form]:
    """The result stays in (C, Z * Y, X) order: the baseline does not pay to rearrange it."""
    max_error, arrange = _sampling_error(dtype), projection.bev_from_strips

    def form(layout: Layout, compile_it: bool, align_corners: bool) -> Form:
        def lift(maps: Tensor, grid: Tensor, scale: Tensor) -> Tensor:
            sampled = functional.grid_sample(
                maps, grid, projection.sampling, "zeros", align_corners
            )
            return sampled[0] if len(maps) == 1 else sampled.sum(0) * scale

        @cache
        def ready(device: torch.device) -> Callable[[Tensor], object]:
            grid, scale = _tables(projection, align_corners, dtype, device)
            function = compiled(lift) if compile_it else lift
            return lambda maps: function(maps, grid, scale)

        def bind(features: Tensor) -> Call:
            return partial(ready(features.device), layout(features)[0])

        how = "compiled" if compile_it else "eager, align_corners" if align_corners else "eager"
        return Form(GRID_SAMPLE, f"{how}, {layout.__name__}", bind, max_error, arrange)

    # With align_corners, PyTorch hands bilinear sampling to cuDNN.
    variants = [(False, False), (False, True), (True, False)]
    return [form(layout, *variant) for layout in layouts for variant in variants]


def backward_forms(projection: Projection, dtype: torch.dtype) -> list[Form]:
    """The mean's backward is done ahead, so that only the scattering kernel is timed."""
    heights, rows, columns = projection.grid.shape

    def form(layout: Layout) -> Form:
        def bind(gradient: Tensor) -> Call:
            grid, scale = _tables(projection, False, dtype, gradient.device)
            by_channel = gradient.reshape(heights, -1, rows, columns).transpose(0, 1).flatten(1, 2)
            incoming = layout(by_channel * scale).expand(len(grid), -1, -1, -1)
            if incoming.is_cpu:  # the CPU kernel would make this copy on every call
                incoming = incoming.contiguous()
            maps = layout(gradient.new_zeros(projection.features_shape(1)))[0]
            mode, zeros_padding, wanted = MODES[projection.sampling], 0, [True, False]
            kernel = torch.ops.aten.grid_sampler_2d_backward
            return partial(kernel, incoming, maps, grid, mode, zeros_padding, False, wanted)

        label = f"eager, {layout.__name__}"
        return Form(GRID_SAMPLE, label, bind, _sampling_error(dtype), lambda both: both[0][None])

    return [form(planar), form(channels_last)]


def _tables(
    projection: Projection, align_corners: bool, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Coordinates (N, Z * Y, X, 2), and one over the number of cameras of each cell (Z * Y, X)."""
    x, y, weight = projection.samples
    pixels, size = np.stack([x, y], axis=-1), np.array(projection.feature_shape[::-1])
    unit = pixels / (size - 1) if align_corners else (pixels + 0.5) / size
    grid = torch.from_numpy(np.where(weight[..., None] > 0, 2 * unit - 1, OUTSIDE))
    scale = torch.from_numpy(weight.max(axis=0))
    return grid.flatten(1, 2).to(device, dtype), scale.flatten(0, 1).to(device, dtype)


def _sampling_error(dtype: torch.dtype) -> float:
    """grid_sample's coordinates have the data's type. Wrong geometry gives an error near 1."""
    return 1e-4 if dtype == torch.float32 else 0.1


def live_forms(projection: Projection, dtype: torch.dtype, device: torch.device) -> list[Form]:
    """In plain PyTorch, with the geometry done on every call, for ideal pinholes."""
    (height, width), columns = projection.feature_shape, projection.grid.shape[2]
    matrices = torch.from_numpy(projection.pixel_from_ego).to(device, torch.float32)
    centres = torch.from_numpy(projection.grid.points()).to(device, torch.float32)
    centres = functional.pad(centres, (0, 1), value=1)
    by_height = centres.flatten(0, 2).T.contiguous()
    by_cell = centres.movedim(0, 2).flatten(0, 2).T.contiguous()

    def locate(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(N, cells) of x and y, clamped to the map, and of each camera's share."""
        x, y, depth = (matrices @ points).unbind(1)
        x, y = x / depth, y / depth
        seen = (depth > 0) & (x >= -0.5) & (x < width - 0.5) & (y >= -0.5) & (y < height - 0.5)
        share = seen.float()
        if projection.overlap == "last":
            share = share * (share.cumsum(0) == share.sum(0))
        elif len(matrices) > 1:
            share = share / share.sum(0).clamp(min=1)
        if projection.sampling == "nearest":  # here, before half precision can move a position
            x, y = x.round(), y.round()
        return x.clamp(0, width - 1), y.clamp(0, height - 1), share

    def sample(maps: Tensor) -> Tensor:
        x, y, share = locate(by_height)
        grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], dim=-1)
        grid = torch.where(share[..., None] > 0, grid, OUTSIDE).to(dtype)
        grid = grid.view(len(maps), -1, columns, 2)
        sampled = functional.grid_sample(maps, grid, projection.sampling, "zeros", False)
        if len(maps) == 1:
            return sampled[0]
        return sampled.sum(0) * share.amax(0).view(-1, columns).to(dtype)

    def bag(pixels: Tensor) -> Tensor:
        located = locate(by_cell)
        cell, camera = located[2].T.nonzero().unbind(1)
        x, y, share = (part.take(camera * part.shape[1] + cell) for part in located)
        starts = row_starts(cell.contiguous(), by_cell.shape[1])
        if projection.sampling == "nearest":
            nearest = (camera * height + y.long()) * width + x.long()
            return bags(pixels, nearest.int(), starts, share.to(dtype))
        left, top = x.floor().clamp(max=width - 2), y.floor().clamp(max=height - 2)
        first = ((camera * height + top.long()) * width + left.long()).int()
        taps = torch.stack([first + step for step in (0, 1, width, width + 1)], dim=1)
        across, down = (1 + left - x, x - left), ((1 + top - y) * share, (y - top) * share)
        weights = torch.stack([row * column for row in down for column in across], dim=1)
        return bags(pixels, taps.flatten(), 4 * starts, weights.flatten().to(dtype))

    def sampling_form(how: str, function: Callable[[Tensor], Tensor], layout: Layout) -> Form:
        return Form(
            PLAIN,
            f"grid_sample, {how}, {layout.__name__}",
            lambda features: partial(function, layout(features)[0]),
            _sampling_error(dtype),
            projection.bev_from_strips,
        )

    def bind_bags(features: Tensor) -> Call:
        return partial(bag, projection.pixel_rows(features[0]))

    max_error = 2 * MAX_LIVE_ERROR[dtype]
    bag_form = Form(PLAIN, EMBEDDING_BAG, bind_bags, max_error, projection.bev_from_rows)
    eager = [sampling_form("eager", sample, layout) for layout in (planar, channels_last)]
    if device.type == "cuda":
        return [*eager, waiting(bag_form)]
    return [*eager, bag_form, sampling_form("compiled", compiled(sample), channels_last)]
