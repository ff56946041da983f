"""PyTorch's `grid_sample`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastbev.errors import Error
from fastbev.ops.compat.arguments import require_tensor
from fastbev.ops.plan import Plan, Sampling, choice, map_shape
from fastbev.ops.resampling import Outside, resample


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """`torch.nn.functional.grid_sample` in two dimensions, bilinear or nearest, with zero or border
    padding. A position that is not finite gives 0, and channels-last input stays channels-last."""
    if isinstance(input, Tensor) and input.ndim == 5:
        raise Error("input has 5 dimensions, but only (B, C, h, w) maps are sampled, not volumes")
    require_tensor("input", input, "B", "C", "h", "w")
    require_tensor("grid", grid, input.shape[0], "Y", "X", 2, like=input)
    if not input.is_floating_point():
        raise Error(f"input has dtype {input.dtype}, expected a floating type")
    if torch.is_autocast_enabled(input.device.type) and (input.is_cpu or input.dtype != grid.dtype):
        input = input.to(torch.promote_types(input.dtype, torch.float32))  # as torch's own does
    return resample(input, grid, *_rules(mode, padding_mode), bool(align_corners))


def grid_sample_plan(
    grid: Tensor,
    input_shape: Sequence[int],
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Plan:
    """A fixed (N, Y, X, 2) grid over (h, w) maps, as a Plan with a height for each of N maps.

    `project` then takes (B, N, C, h, w) to (B, N * C, Y, X), which is `grid_sample` of each sample.
    """
    require_tensor("grid", grid, "N", "Y", "X", 2)
    sampling, outside = _rules(mode, padding_mode)
    height, width = map_shape(input_shape, "input_shape")
    size, corners = np.array([width, height], np.float32), np.float32(bool(align_corners))
    xy = grid.detach().to("cpu", torch.float32).numpy().reshape(-1, 2)
    with np.errstate(over="ignore", invalid="ignore"):
        # In float32 and in the kernel's order, so that ties fall the same way.
        pixels = (xy + 1) * ((size - corners) / 2) - (1 - corners) / 2
    if outside == "border":
        pixels = pixels.clip(0, size - 1)
    if sampling == "nearest":
        pixels = np.rint(pixels)
    # Within a pixel of the map, zero padding only fades the edge.
    weights = np.minimum(1 + pixels, size - pixels).clip(0, 1).prod(axis=1)
    cells = np.flatnonzero((weights > 0) & np.isfinite(xy).all(axis=1))
    maps, rows, columns, _ = grid.shape
    return Plan.from_samples(
        (maps, height, width),
        (maps, rows, columns),
        cells,
        cells // max(rows * columns, 1),
        pixels[cells],
        weights[cells],
        sampling,
    )


def _rules(mode: Any, padding_mode: Any) -> tuple[Sampling, Outside]:
    choice("mode", mode, Sampling)
    choice("padding_mode", padding_mode, Outside)
    return mode, padding_mode
