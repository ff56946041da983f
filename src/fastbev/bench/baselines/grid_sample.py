"""`grid_sample` and a mean over the cameras, and `grid_sample`'s backward alone. Batch 1."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch.nn import functional

from fastbev.bench.accuracy import Tolerance
from fastbev.bench.projection import Projection
from fastbev.bench.workload import Call, Form, Layout, channels_last, compiled, planar

METHOD = "grid_sample"
OUTSIDE = -3.0  # where an unused sample points, so that it loads nothing and gives 0
MODES = {"bilinear": 0, "nearest": 1}


def forward_forms(
    projection: Projection, dtype: torch.dtype, layouts: Sequence[Layout]
) -> list[Form]:
    """The result stays in (C, Z * Y, X) order: the baseline does not pay to rearrange it."""
    arrange = partial(as_bev, projection)

    def form(layout: Layout, compile_it: bool, align_corners: bool) -> Form:
        def lift(maps: torch.Tensor, grid: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
            sampled = functional.grid_sample(
                maps, grid, projection.sampling, "zeros", align_corners
            )
            return sampled[0] if len(maps) == 1 else sampled.sum(0) * scale

        @cache
        def ready(device: torch.device) -> Callable[[torch.Tensor], object]:
            grid, scale = _tables(projection, align_corners, dtype, device)
            function = compiled(lift) if compile_it else lift
            return lambda maps: function(maps, grid, scale)

        def bind(features: torch.Tensor) -> Call:
            return partial(ready(features.device), layout(features)[0])

        how = "compiled" if compile_it else "eager, align_corners" if align_corners else "eager"
        return Form(METHOD, f"{how}, {layout.__name__}", bind, arrange, tolerance(dtype))

    # With align_corners, PyTorch hands bilinear sampling to cuDNN.
    variants = [(False, False), (False, True), (True, False)]
    return [form(layout, *variant) for layout in layouts for variant in variants]


def as_bev(projection: Projection, result: torch.Tensor) -> torch.Tensor:
    """(C, Z * Y, X) as (1, Z * C, Y, X)."""
    by_height = result.reshape(-1, *projection.grid.shape).transpose(0, 1)
    return by_height.reshape(projection.bev_shape(1))


def backward_forms(projection: Projection, dtype: torch.dtype) -> list[Form]:
    """The mean's backward is done ahead, so that only the scattering kernel is timed."""
    heights, rows, columns = projection.grid.shape

    def form(layout: Layout) -> Form:
        def bind(gradient: torch.Tensor) -> Call:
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
        return Form(METHOD, label, bind, lambda both: both[0][None], tolerance(dtype))

    return [form(planar), form(channels_last)]


def _tables(
    projection: Projection, align_corners: bool, dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Coordinates (N, Z * Y, X, 2), and one over the number of cameras of each cell (Z * Y, X)."""
    x, y, weight = projection.samples
    pixels, size = np.stack([x, y], axis=-1), np.array(projection.feature_shape[::-1])
    unit = pixels / (size - 1) if align_corners else (pixels + 0.5) / size
    grid = torch.from_numpy(np.where(weight[..., None] > 0, 2 * unit - 1, OUTSIDE))
    scale = torch.from_numpy(weight.max(axis=0))
    return grid.flatten(1, 2).to(device, dtype), scale.flatten(0, 1).to(device, dtype)


def tolerance(dtype: torch.dtype) -> Tolerance:
    """Its coordinates are rounded to the data's type. Wrong geometry gives an error near 1."""
    return Tolerance(error=1e-4 if dtype == torch.float32 else 0.1)
