"""Sums by index in plain PyTorch, without a scatter that adds: TensorRT has one only from version
10, as a plugin, and TensorRT for RTX has none."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastbev.geometry.checks import Integers

_EXACT = 2**24  # float32 counts this far, and older TensorRT has no CumSum of integers
_RADIX = 16
_FILTERS = "nonzero", "nonzero_numpy", "argwhere", "masked_select", "_unique2", "unique_dim"


def constant(values: Any, beside: Tensor) -> Tensor:
    narrow = np.ascontiguousarray(values, np.float32 if values.dtype.kind == "f" else np.int32)
    return torch.from_numpy(narrow).to(beside.device)


def within(index: Tensor, count: Any) -> Tensor:
    """With `count` in place of whatever is out of range."""
    return torch.where((index >= 0) & (index < count), index.long(), count)


def fixed_sums(
    rows: Tensor,
    count: int,
    sum_of: Integers,
    row_of: Integers,
    weight: Any,
    weights: Tensor | None = None,
) -> Tensor:
    """(B, R, C) rows to (B, count, C). A term's `weight` is a number, or its place in `weights`.

    Each sum gathers its own terms. Their number runs from none to thousands, so sums are put in
    buckets whose lists are padded to a power of two.
    """
    order, counts = np.argsort(sum_of, kind="stable"), np.bincount(sum_of, minlength=count)
    starts = counts.cumsum() - counts
    lengths = np.where(counts > 0, 2 ** np.ceil(np.log2(counts.clip(1))), 0).astype(int)
    sums, places = [torch.zeros_like(rows[:, :1])], np.zeros(count, int)
    rows = torch.cat([sums[0], rows], dim=1)  # padding reads the row of zeros
    for length in np.unique(lengths[lengths > 0]).tolist():
        chosen, steps = np.flatnonzero(lengths == length), np.arange(length)
        last = counts[chosen, None] - 1
        terms = order[starts[chosen, None] + np.minimum(steps, last)]
        index = constant(np.where(steps <= last, row_of[terms] + 1, 0).ravel(), rows)
        factors = constant(weight[terms].ravel(), rows)
        factors = factors if weights is None else weights.index_select(1, factors)
        products = rows.index_select(1, index) * factors[..., None]
        sums.append(products.reshape(rows.shape[0], len(chosen), length, -1).sum(2))
        places[chosen] = places.max() + 1 + np.arange(len(chosen))
    return torch.cat(sums, dim=1).index_select(1, constant(places, rows))


def sums_at(terms: Tensor, sum_of: Tensor, count: int, ordered: bool = False) -> Tensor:
    """(B, T, C) terms, added up at (B or 1, T) into (B, count, C).

    They are sorted, and each sum is read where its run ends. That needs a known number of terms.
    """
    sum_of, length = within(sum_of, count), terms.shape[1]
    if _varies(length) or not 0 < int(length) < _EXACT or count >= _EXACT:
        sums = terms.new_zeros(terms.shape[0], count + 1, terms.shape[2])
        return sums.scatter_add(1, sum_of[..., None].expand_as(terms), terms)[:, :count]
    length = int(length)  # a traced size is a tensor on the CPU, wherever the terms are
    size, batch = 1 << length.bit_length(), sum_of.shape[0]
    keys = torch.cat([sum_of.float(), terms.new_full((batch, size - length), count)], dim=1)
    order = places = torch.arange(size, device=terms.device).float().expand(batch, size)
    for digit in range(0 if ordered else (count.bit_length() + 3) // 4):
        to = _ranks((keys / _RADIX**digit).floor(), size)
        keys, order = keys.scatter(1, to, keys), places.scatter(1, to, order)
    running = _running_sums(_rows(terms, order.long().clamp(max=length - 1)), keys[..., None], size)
    last = keys != torch.cat([keys[:, 1:], keys[:, :1] * 0 - 1], dim=1)
    ends = keys.new_full((batch, max(count + 1, size)), -1)  # TensorRT wants it no shorter
    ends = ends.scatter(1, torch.where(last, keys, float(count)).long(), places)[:, :count]
    return torch.where(ends[..., None] >= 0, _rows(running, ends.clamp(min=0).long()), 0.0)


def _varies(length: Any) -> bool:
    """torch.jit.trace does not say, but its graph shows whether values have chosen any rows."""
    if not isinstance(length, Tensor):
        return not isinstance(length, int)
    find = torch._C._get_tracing_state().graph().findAllNodes  # type: ignore[attr-defined]
    indices = [i.type() for node in find("aten::index") for i in node.inputsAt(1).node().inputs()]
    return (
        any(find(f"aten::{name}") for name in _FILTERS)
        or any(node.inputsSize() == 1 for node in find("aten::where"))
        or any(i.kind() == "TensorType" and i.scalarType() not in ("Long", "Int") for i in indices)
    )


def _rows(rows: Tensor, index: Tensor) -> Tensor:
    """(B, R, C) at (B or 1, I)."""
    index = index + torch.arange(rows.shape[0], device=rows.device)[:, None] * rows.shape[1]
    return rows.flatten(0, 1).index_select(0, index.flatten()).reshape(*index.shape, -1)


def _ranks(keys: Tensor, size: int) -> Tensor:
    """Where each of (B, size) goes in a stable sort by its last digit."""
    digits = torch.arange(_RADIX, device=keys.device).float()[:, None]
    chosen = ((keys - (keys / _RADIX).floor() * _RADIX)[:, None] == digits).float()
    # In two short sums, since TensorRT before 10.8 makes a loop of each.
    across = chosen.reshape(keys.shape[0], 4 << size.bit_length() // 2, -1).cumsum(2)
    totals = across[..., -1:]
    counted = (across + (totals.cumsum(1) - totals)).reshape(-1, _RADIX, size)
    return ((counted * chosen).sum(1) - 1).long()


def _running_sums(terms: Tensor, keys: Tensor, size: int) -> Tensor:
    """Along axis 1, within each run of equal keys, by halving a `size` that is a power of two."""
    if size == 1:
        return terms
    even, odd, of_even, of_odd = terms[:, ::2], terms[:, 1::2], keys[:, ::2], keys[:, 1::2]
    odd = _running_sums(odd + torch.where(of_even == of_odd, even, 0.0), of_odd, size // 2)
    if size > 2:
        carried = torch.where(of_even[:, 1:] == of_odd[:, :-1], odd[:, :-1], 0.0)
        even = torch.cat([even[:, :1], even[:, 1:] + carried], dim=1)
    return torch.stack([even, odd], dim=2).flatten(1, 2)
