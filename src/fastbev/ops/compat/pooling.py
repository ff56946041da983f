"""The pooling kernels of BEVFusion and BEVDet."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.weak import WeakIdKeyDictionary

from fastbev.errors import Error
from fastbev.ops.compat.arguments import below, require_tensor, sizes
from fastbev.ops.native import is_capturing
from fastbev.ops.pooling import pool

Size = int | Tensor

# Ranks that passed the check. Their storage is held, so that no others can take its address.
_checked: Any = WeakIdKeyDictionary()


def bev_pool(
    feats: Tensor, coords: Tensor, B: Size, D: Size, H: Size, W: Size, *, check: bool = True
) -> Tensor:
    """BEVFusion's: (P, C) rows, summed at (P, 4) coords (x, y, z, batch) into a channels-last
    (B, C, D, H, W), in which D is along z, H along x and W along y.

    `check` waits for the device and refuses coords out of range; without it they are dropped.
    """
    require_tensor("feats", feats, "P", "C")
    require_tensor("coords", coords, feats.shape[0], 4, like=feats)
    if coords.dtype not in (torch.int32, torch.int64):
        raise Error(f"coords has dtype {coords.dtype}, expected int32 or int64")
    batch, heights, rows, columns = shape = sizes("(B, D, H, W)", [B, D, H, W], 4)
    x, y, z, sample = coords.unbind(1)
    cells = y.add(x.add(z.add(sample, alpha=heights), alpha=rows), alpha=columns)
    limits, count = (rows, columns, heights, batch), math.prod(shape)
    # An entry out of range can add up to another cell's number, so each is held to its own limit.
    try:
        if check and _is_readable(coords):
            sums = pool(feats, count, cells.int(), check=False)
            _require_within(coords, limits)  # last, so that the one wait covers everything
        else:
            sums = pool(feats, count, cells.int().where(below(coords, 1, limits), -1), check=check)
    except Error as error:
        raise Error(f"pooling coords into (B, D, H, W) = {tuple(shape)}: {error}") from None
    return sums.view(*shape, feats.shape[1]).movedim(4, 1)


def _is_readable(tensor: Tensor) -> bool:
    """Whether it has values now, and no graph is being recorded that would miss their check."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return False
    # The tensors of `make_fx` and `vmap`, and real ones in a fake mode, pass for plain ones.
    if is_in_torch_dispatch_mode() or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return False
    return type(tensor) is Tensor and not (tensor.is_meta or is_capturing(tensor))


def _require_within(coords: Tensor, limits: Sequence[int]) -> None:
    """By each column's extremes, which takes two launches where a mask takes thirteen."""
    if not len(coords):
        return
    lows, highs = torch.stack(coords.aminmax(dim=0)).tolist()
    for name, low, high, limit in zip(("x", "y", "z", "batch"), lows, highs, limits, strict=True):
        if low < 0 or high >= limit:
            raise Error(f"{name} is {low if low < 0 else high}, out of range for a size of {limit}")


def bev_pool_v2(
    depth: Tensor,
    feat: Tensor,
    ranks_depth: Tensor,
    ranks_feat: Tensor,
    ranks_bev: Tensor,
    bev_feat_shape: Sequence[Size],
    interval_starts: Tensor | None = None,
    interval_lengths: Tensor | None = None,
    *,
    check: bool = True,
) -> Tensor:
    """BEVDet's: depth (B, N, D, h, w) times feat (B, N, h, w, C) at flat ranks sorted by cell, for
    a shape (B, Z, Y, X, C), as a channels-last (B, C, Z, Y, X) in float32.

    The intervals only repeat what `ranks_bev` says, and are not read. `check` waits for the device
    and refuses ranks that are out of range or unsorted; ranks that are used again unchanged are
    checked only once.
    """
    require_tensor("feat", feat, "B", "cameras", "h", "w", "C")
    require_tensor("depth", depth, "B", "cameras", "D", "h", "w", like=feat)
    require_tensor("ranks_bev", ranks_bev, "P", like=feat)
    require_tensor("ranks_feat", ranks_feat, ranks_bev.shape[0], like=feat)
    require_tensor("ranks_depth", ranks_depth, ranks_bev.shape[0], like=feat)
    *shape, channels = sizes("bev_feat_shape", bev_feat_shape, 5)
    if channels != feat.shape[4]:
        raise Error(f"bev_feat_shape has {channels} channels, but feat has {feat.shape[4]}")
    cells, pixels, points = _whole(ranks_bev), _whole(ranks_feat), _whole(ranks_depth)
    rows, weights = feat.float().flatten(0, 3), depth.flatten()
    ranks, limits = (ranks_bev, ranks_feat, ranks_depth), (*shape, rows.shape[0], weights.shape[0])
    state = _state(ranks, limits) if check else None
    check = check and (state is None or _checked.get(ranks_bev, [None])[0] != state)
    try:
        sums = pool(rows, math.prod(shape), cells, pixels, weights, points, True, check)
    except Error as error:
        raise Error(f"pooling by ranks_bev, ranks_feat and ranks_depth: {error}") from None
    if check and state is not None:
        _checked[ranks_bev] = state, ranks[1].untyped_storage(), ranks[2].untyped_storage()
    return sums.view(*shape, channels).movedim(4, 1)


def _state(ranks: Sequence[Tensor], limits: Sequence[int]) -> tuple[object, ...] | None:
    """Changes whenever a check could come out otherwise. None where that cannot be told."""
    if any(not _is_readable(each) or each.is_inference() for each in ranks):
        return None
    return *limits, *((each.data_ptr(), each.stride(), each._version) for each in ranks)


def _whole(ranks: Tensor) -> Tensor:
    """BEVDet works its ranks out in floating point, and its kernel's wrapper truncates them."""
    return ranks.nan_to_num(-1).long() if ranks.is_floating_point() else ranks
