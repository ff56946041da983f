"""A projection in plain PyTorch, with its geometry done on every call. Batch 1, ideal pinholes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from fastbev.bench.accuracy import MAX_LIVE_ERROR, Tolerance
from fastbev.bench.baselines import grid_sample, sparse
from fastbev.bench.projection import Projection
from fastbev.bench.results import PLAIN
from fastbev.bench.workload import (
    Call,
    Form,
    Layout,
    channels_last,
    compiled,
    planar,
    row_starts,
    waiting,
)


def forms(projection: Projection, dtype: torch.dtype, device: torch.device) -> list[Form]:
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
        grid = torch.where(share[..., None] > 0, grid, grid_sample.OUTSIDE).to(dtype)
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
            return sparse.bags(pixels, nearest.int(), starts, share.to(dtype))
        left, top = x.floor().clamp(max=width - 2), y.floor().clamp(max=height - 2)
        first = ((camera * height + top.long()) * width + left.long()).int()
        taps = torch.stack([first + step for step in (0, 1, width, width + 1)], dim=1)
        across, down = (1 + left - x, x - left), ((1 + top - y) * share, (y - top) * share)
        weights = torch.stack([row * column for row in down for column in across], dim=1)
        return sparse.bags(pixels, taps.flatten(), 4 * starts, weights.flatten().to(dtype))

    def sampling_form(how: str, function: Callable[[Tensor], Tensor], layout: Layout) -> Form:
        return Form(
            PLAIN,
            f"grid_sample, {how}, {layout.__name__}",
            lambda features: partial(function, layout(features)[0]),
            partial(grid_sample.as_bev, projection),
            grid_sample.tolerance(dtype),
        )

    def bind_bags(features: Tensor) -> Call:
        return partial(bag, projection.pixel_rows(features[0]))

    tolerance = Tolerance(2 * MAX_LIVE_ERROR[dtype])
    bags = Form(PLAIN, sparse.EMBEDDING_BAG, bind_bags, projection.bev_from_rows, tolerance)
    eager = [sampling_form("eager", sample, layout) for layout in (planar, channels_last)]
    if device.type == "cuda":
        return [*eager, waiting(bags)]
    return [*eager, bags, sampling_form("compiled", compiled(sample), channels_last)]
