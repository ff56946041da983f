"""A model's deformable sampling: by fastbev's operators, or by standard ones as a baseline.

`grid_sample` wants coordinates in the type of its data, and half precision cannot place a sample
to a hundredth of a pixel. So values are sampled in float32, as BEVFormer's own kernel does.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeVar, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.nn.layers import constant

LevelShapes = Sequence[tuple[int, int]]

Backend = Literal["fastbev", "grid_sample"]
AnyModule = TypeVar("AnyModule", bound=nn.Module)


class Rebatch(NamedTuple):
    """Each camera's queries, padded to the K of the busiest, and the way back from them."""

    queries: Tensor  # (B, N, K) indices into Q
    rows: Tensor  # (B, Q, most cameras on one query) indices into N * K
    shares: Tensor  # like rows: 1 / the number of cameras, or 0 for padding

    @staticmethod
    def of(seen: Tensor) -> "Rebatch":
        """From seen (B, N, Q). The sizes depend on its values, so this waits for the device."""
        longest = max(int(seen.sum(2).max()), 1)
        most = max(int(seen.sum(1).max()), 1)
        unseen = (~seen).to(torch.uint8)
        queries = unseen.argsort(dim=2, stable=True)[..., :longest]
        cameras = unseen.argsort(dim=1, stable=True)[:, :most]
        rows = cameras * longest + (seen.cumsum(2) - 1).clamp(min=0).gather(1, cameras)
        shares = seen.gather(1, cameras) / seen.sum(1, keepdim=True).clamp(min=1)
        return Rebatch(queries, rows.mT.contiguous(), shares.mT.contiguous())

    @staticmethod
    def of_slots(queries: Tensor, slots: Tensor, counts: Tensor) -> "Rebatch":
        """For one sample, from the lists of a bundle's `anchors` stage. No value is read."""
        cameras, capacity = queries.shape
        slots = slots.transpose(0, 1)
        listed = slots < capacity
        starts = torch.arange(cameras, dtype=slots.dtype, device=slots.device) * capacity
        shares = listed.float() / counts.clamp(min=1)[:, None]
        return Rebatch(queries[None], (slots * listed.to(slots.dtype) + starts)[None], shares[None])


def sample(maps: Tensor, grid: Tensor) -> Tensor:
    """Maps (B, C, h, w) at grid (B, P, Q, 2) in -1..1, as float32 (B, C, P, Q)."""
    return functional.grid_sample(maps.float(), grid, align_corners=False)


def deform(values: Tensor, level_shapes: LevelShapes, locations: Tensor, weights: Tensor) -> Tensor:
    """The arguments and result of `fastbev.ops.deform`."""
    return _weighted_sum(values, level_shapes, 2 * locations - 1, weights).to(values.dtype)


def deform_cameras(
    values: Tensor,
    level_shapes: LevelShapes,
    anchors: Tensor,
    rebatch: Rebatch,
    offsets: Tensor,
    weights: Tensor,
    listed: Tensor | None = None,
) -> Tensor:
    """`fastbev.ops.deform_cameras`, with `Rebatch.of(seen)` in place of `seen`.

    `listed` (B, N, K, A, 2) replaces `anchors` with those that are already in each camera's list.
    """
    if listed is None:
        listed = anchors.take_along_dim(rebatch.queries[..., None, None], dim=2)
    # Point p uses anchor p mod A: (B, N, K, M, L, P / A, A, 2).
    offsets = rows_at(offsets, rebatch.queries)
    offsets = offsets.reshape(*offsets.shape[:5], -1, listed.shape[3], 2)
    pixel = constant([2 / size for h, w in level_shapes for size in (w, h)], values.device)
    centres = 2 * listed[:, :, :, None, None, None] - 1
    grid = torch.addcmul(centres, offsets, pixel.view(-1, 1, 1, 2)).flatten(5, 6)
    weights = rows_at(weights, rebatch.queries)
    each = _weighted_sum(
        values.flatten(0, 1), level_shapes, grid.flatten(0, 1), weights.flatten(0, 1)
    )
    # Gathering, unlike a scatter, repeats bit for bit and has an ONNX form that TensorRT takes.
    each = rows_at(each.reshape(len(values), -1, each.shape[2]), rebatch.rows)
    return (each * rebatch.shares[..., None]).sum(2).to(values.dtype)


def rows_at(table: Tensor, index: Tensor) -> Tensor:
    """Each sample's rows of (B, R, ...) at index (B or 1, ...)."""
    if len(table) == 1:  # a plain Gather in a graph, where the general case is a GatherND
        rows = table.flatten(0, 1).index_select(0, index.flatten())
        return rows.reshape(*index.shape, *table.shape[2:])
    samples = torch.arange(len(table), device=table.device)
    return table[samples.view(-1, *[1] * (index.ndim - 1)), index]


def _weighted_sum(
    values: Tensor, level_shapes: LevelShapes, grid: Tensor, weights: Tensor
) -> Tensor:
    # Queries go innermost, so that neighbouring threads read neighbouring pixels.
    levels = values.permute(0, 2, 3, 1).split_with_sizes([h * w for h, w in level_shapes], dim=3)
    grid, weights = grid.permute(3, 0, 2, 4, 1, 5), weights.permute(3, 0, 2, 4, 1)
    sums = []
    for level, shape in enumerate(level_shapes):
        maps = levels[level].contiguous().view(-1, values.shape[3], *shape)
        taps = sample(maps, grid[level].contiguous().flatten(0, 1))
        sums.append((taps * weights[level].contiguous().flatten(0, 1)[:, None]).sum(2))
    total = sum(sums[1:], sums[0])
    return total.reshape(len(values), -1, total.shape[2]).transpose(1, 2)


class SamplingModule(nn.Module):
    """A module that samples at learned positions, by either back end."""

    backend: Backend = "fastbev"


def use_backend(model: AnyModule, backend: Backend) -> AnyModule:
    """Switches every sampling module inside `model`, and returns it."""
    if backend not in get_args(Backend):
        choices = " or ".join(get_args(Backend))
        raise Error(f"backend is {checks.shown(backend)}, expected {choices}")
    for module in model.modules():
        if isinstance(module, SamplingModule):
            module.backend = backend
    return model
