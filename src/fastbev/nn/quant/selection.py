"""Finding the layers that INT8 hurts most, and leaving them in floating point."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.nn.quant.model import Int8Model
from fastbev.nn.quant.probing import Frames, probe
from fastbev.nn.quant.rounding import Quantiser, levels
from fastbev.nn.quant.units import Int8Unit

FLOAT_SHARE = 0.1
_WORTH_A_CAST = 0.003  # of the error; a change of type has a cost that multiply-adds do not show


def sensitivity(model: Int8Model, batches: Sequence[Frames]) -> dict[str, float]:
    """Each layer's share of the squared error in the outputs, to first order and largest first."""
    errors: dict[nn.Module, Tensor] = {}

    def add(part: nn.Module, changes: Tensor) -> None:
        errors[part] = changes.square().sum() + errors.get(part, 0)

    def of_map(quantiser: Quantiser, maps: Tensor, gradient: Tensor) -> None:
        miss = levels(maps, quantiser.scale).mul_(quantiser.scale).sub_(maps)
        add(quantiser, miss.mul_(gradient).sum((2, 3)))

    def of_weight(unit: Int8Unit, gradient: Tensor) -> None:
        add(unit, ((unit.rounded_weight() - unit.weight.detach()) * gradient).sum((1, 2, 3)))

    if isinstance(model, Int8Model):
        model.require_calibrated()
    probe(model, batches, of_map, of_weight)
    found = dict(zip(errors, torch.stack(list(errors.values())).tolist(), strict=True))
    total = sum(found.values()) or 1.0
    shares = {
        name: sum(found.get(part, 0.0) for part in unit.modules()) / total
        for name, unit in model.layers.items()
    }
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def keep_in_float(
    model: Int8Model, errors: Mapping[str, float], share: float = FLOAT_SHARE
) -> list[str]:
    """Leaves in FP16 the layers that save most error for their work, and puts the rest in INT8.

    They have at most `share` of the multiply-adds. Gives their names.
    """
    if not 0 <= checks.number("share", share) < 1:
        raise Error(f"share is {share}, expected at least 0 and less than 1")
    model.require_calibrated()
    layers, work = model.layers, model.multiply_adds()
    if unknown := [name for name in errors if name not in layers]:
        raise Error(f"the model has no layer {checks.shown(unknown[0])}")
    left, kept = share * sum(work.values()), []
    least = _WORTH_A_CAST * sum(errors.values())
    worth = [name for name, error in errors.items() if error > least and name in work]
    for name in sorted(worth, key=lambda name: -errors[name] / work[name]):
        if work[name] <= left:
            kept.append(name)
            left -= work[name]
    for name, unit in layers.items():
        unit.choose(name not in kept)
    return kept
