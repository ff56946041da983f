"""Choosing the scales."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastbev.errors import Error
from fastbev.nn.quant.model import Int8Model
from fastbev.nn.quant.probing import Frames, probe
from fastbev.nn.quant.rounding import Quantiser, scale_for

# Magnitudes are counted by their logarithm, so that one pass needs no range.
_PER_OCTAVE, _OCTAVES = 16, 40
_BINS = _PER_OCTAVE * _OCTAVES
# Clipping errors share a sign and add up, and a few batches do not show the rarest values.
_CLIPPING_COST = 3.0


def calibrate(model: Int8Model, batches: Sequence[Frames]) -> None:
    """Puts every layer in INT8, with the scales that disturb the model's outputs least.

    The batches are on the model's device. Their labels are not read.
    """
    counts: dict[Quantiser, Tensor] = {}

    def count(quantiser: Quantiser, maps: Tensor, gradient: Tensor) -> None:
        counts[quantiser] = _histogram(maps, gradient) + counts.get(quantiser, 0)

    groups = probe(model, batches, count)
    if not torch.stack(list(counts.values())).isfinite().all():
        raise Error("the model's features are not finite on these batches: its weights are broken")
    for group in groups:  # one map is rounded once, however many layers read it
        if seen := [counts[each] for each in group if each in counts]:
            scale = _best_scale(torch.stack(seen).sum(0))
            for quantiser in group:
                quantiser.scale.copy_(scale)
    for unit in model.layers.values():
        unit.fit_scales()
        unit.choose(True)


def _histogram(maps: Tensor, gradient: Tensor) -> Tensor:
    """Each value counts by its squared gradient, and a little even where that is zero."""
    bins = maps.float().abs().log2_().add_(_OCTAVES / 2).mul_(_PER_OCTAVE)
    bins = bins.nan_to_num_(0).clamp_(0, _BINS - 1).movedim(1, -1).flatten().int()
    weights = gradient.float().square().movedim(1, -1).flatten()
    return torch.bincount(bins, weights + (0.01 * weights.mean() + 1e-30), _BINS).double()


def _best_scale(counts: Tensor) -> Tensor:
    places = torch.arange(_BINS, device=counts.device, dtype=torch.float64)
    values = 2 ** ((places + 0.5) / _PER_OCTAVE - _OCTAVES / 2)
    limits = values[:, None] * 2 ** (0.5 / _PER_OCTAVE)
    rounding = torch.minimum(values.square(), scale_for(limits).double().square() / 12)
    clipping = _CLIPPING_COST * (values - limits).clamp(min=0).square()
    return scale_for(limits[((rounding + clipping) @ counts).argmin(), 0])
