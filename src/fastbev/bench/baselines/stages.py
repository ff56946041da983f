"""The stages around a network in plain PyTorch, with all that can be done ahead left untimed."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fastbev.geometry import Grid, inverse
from fastbev.geometry.checks import Floats
from fastbev.nn.detection import DetectionMaps, decode_boxes
from fastbev.ops import Image, stages
from fastbev.ops.twins.stages import resize_matrix, rgb_from_yuv

_GEMM_ALIGNMENT = 16


def input_maker(
    frame: Image, width: int, height: int, dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    """For stacks of NV12 or RGB frames like this one, whose tops are cropped.

    PyTorch's own "area" mode is another filter, which weighs whole pixels. The true one is a
    product with a matrix on each side, which runs on tensor cores.
    """
    fit, rows = stages.Fit.to_width(frame, width, height), frame.height
    down = resize_matrix(rows, fit.height, "area")[-height:]
    across = resize_matrix(frame.width, width, "area").T
    used = rows - int(down[0].nonzero()[0][0])
    first = max(rows - used - -used % _GEMM_ALIGNMENT, 0)
    down, gain = down[:, first:], 1 / np.array(stages.IMAGENET_STD)

    def ready(*arrays: Floats) -> list[Tensor]:
        return [
            torch.from_numpy(np.array(a, order="C")).to(frame.data.device, dtype) for a in arrays
        ]

    pairs = down.reshape(height, -1, 2).sum(2), across.reshape(-1, 2, width).sum(1)
    left, right, pair_left, pair_right = ready(down, across, *pairs)
    scale, shift = ready(gain, -gain * stages.IMAGENET_MEAN)
    colour, offset = ready(*rgb_from_yuv(frame.matrix, frame.full_range))

    def finish(levels: Tensor) -> Tensor:
        return torch.addcmul(shift, levels.round_(), scale).movedim(-1, 1)

    def from_rgb(frames: Tensor) -> Tensor:
        planes = frames[:, first:].movedim(-1, 1).to(dtype, memory_format=torch.contiguous_format)
        return finish((left @ planes @ right).movedim(1, -1).contiguous())

    def from_nv12(frames: Tensor) -> Tensor:
        luma = left @ frames[:, first:rows].to(dtype) @ right
        chroma = torch.unflatten(frames[:, rows + first // 2 :], 2, (-1, 2)).movedim(-1, 0)
        chroma = pair_left @ chroma.to(dtype, memory_format=torch.contiguous_format) @ pair_right
        yuv = torch.cat([luma[None], chroma]).flatten(1)
        return finish(torch.addmm(offset, yuv.T, colour).clamp_(0, 255).view(*luma.shape, 3))

    return from_nv12 if frame.format == "nv12" else from_rgb


def decode(maps: Tensor, grid: Grid, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Shared centres (C, Y, X), upsampled, as the models decode them."""
    large = functional.interpolate(maps[None], scale_factor=2.0, mode="bilinear")
    codes = stages.CODE_VALUES
    parts = DetectionMaps(large[:, :1], large[:, 1:-codes], large[:, -codes:])
    boxes, scores, labels = decode_boxes(parts, grid, count)
    return boxes[0], scores[0], labels[0]


def class_map(logits: Tensor) -> Tensor:
    return (logits >= 0).view(torch.uint8).masked_fill_(~logits.isfinite(), stages.LOST)


def warper(grid: Grid, now_from_before: Floats, like: Tensor) -> Callable[[Tensor], Tensor]:
    """For (1, C, Y, X). The motion is new on every frame, so the coordinates are too."""
    corner, extent = np.array([grid.x[0], grid.y[0]]), np.ptp([grid.x, grid.y], axis=1)
    motion = inverse(now_from_before)[:2]
    points, matrix, shift = (
        torch.from_numpy(part).to(like.device, torch.float32)
        for part in (
            grid.points()[0, ..., :2].reshape(-1, 2).copy(),
            2 * motion[:, :2].T / extent,
            2 * (motion[:, 3] - corner) / extent - 1,
        )
    )

    def warp(bev: Tensor) -> Tensor:
        places = torch.addmm(shift, points, matrix).to(bev.dtype).view(1, *bev.shape[2:], 2)
        return functional.grid_sample(bev, places, align_corners=False)

    return warp
