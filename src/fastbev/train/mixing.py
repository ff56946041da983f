"""Batches of stored and simulated frames together, so that a few are not learned by heart."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastbev.nn.interface import UNKNOWN, Targets
from fastbev.train.batches import Batch, Batches, Shot
from fastbev.train.replay import Tensors

_SIMULATED = "simulated."
# What stands for a field that one kind of batch leaves out, and for an unused place for an object.
_ABSENT = {
    "scores": 1,
    "known": 1,
    "cameras": 1,
    "either_way": 0,
    "masks": 1,
    "segmentation": UNKNOWN,
}
_NO_OBJECT = {"boxes": 0, "classes": -1, "observed": 0, "scores": 1, "either_way": 0}


class MixedBatches:
    """One batch, not two passes, so that BatchNorm treats both kinds as it will at run time."""

    def __init__(self, stored: Batches, simulated: Batches) -> None:
        self._stored, self._simulated = stored, simulated

    def draws(self, first_step: int) -> Iterator[Tensors]:
        both = self._stored.draws(first_step), self._simulated.draws(first_step)
        for stored, simulated in zip(*both, strict=True):
            yield stored | {_SIMULATED + name: tensor for name, tensor in simulated.items()}

    def batch(self, draw: Tensors) -> Batch:
        own = {k.removeprefix(_SIMULATED): v for k, v in draw.items() if k.startswith(_SIMULATED)}
        first, second = self._stored.batch(draw), self._simulated.batch(own)
        return Batch(
            _shot(first.now, second.now),
            first.before and second.before and _shot(first.before, second.before),
            torch.cat([first.now_from_before, second.now_from_before]),
            torch.cat([first.has_history, second.has_history]),
            (_targets(first.targets[0], second.targets[0]),),
        )


def _shot(stored: Shot, simulated: Shot) -> Shot:
    arrays: dict[str, Any] = {}
    for name in ("matrices", "intrinsics", "optics", "masks"):
        pair = (getattr(shot.calibration, name) for shot in (stored, simulated))
        arrays[name] = _joined(name, *pair, len(stored.images), len(simulated.images))
    return Shot(torch.cat([stored.images, simulated.images]), replace(stored.calibration, **arrays))


def _targets(stored: Targets, simulated: Targets) -> Targets:
    places = max(stored.boxes.shape[1], simulated.boxes.shape[1])

    def padded(name: str, values: Tensor | None) -> Tensor | None:
        if values is None or name not in _NO_OBJECT:
            return values
        sides = (0, 0) * (values.ndim - 2) + (0, places - values.shape[1])
        return functional.pad(values, sides, value=_NO_OBJECT[name])

    fields: list[Any] = [
        _joined(name, padded(name, a), padded(name, b), len(stored.boxes), len(simulated.boxes))
        for name, a, b in zip(Targets._fields, stored, simulated, strict=True)
    ]
    return Targets(*fields)


def _joined(name: str, first: Tensor | None, second: Tensor | None, *sizes: int) -> Tensor | None:
    """Either may be left out, or have one row for all its samples."""
    if (like := second if first is None else first) is None:
        return None
    parts = (torch.full_like(like[:1], _ABSENT[name]) if p is None else p for p in (first, second))
    return torch.cat([p.expand(n, *p.shape[1:]) for p, n in zip(parts, sizes, strict=True)])
