"""How much the outputs mind a change in each value, from one backward pass of random signs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from fastbev.errors import Error
from fastbev.nn.interface import Model
from fastbev.nn.quant.model import Int8Model
from fastbev.nn.quant.rounding import Quantiser
from fastbev.nn.quant.units import Int8Unit
from fastbev.ops import Calibration

# Is given a quantiser, the map that it reads, and the gradient that passes through it.
Observer = Callable[[Quantiser, Tensor, Tensor], None]

_SEGMENTATION_WEIGHT = 0.1  # of a cell against an object's, since there are so many more


class Frames(Protocol):
    """As a training batch is."""

    @property
    def now(self) -> tuple[Tensor, Calibration]: ...
    @property
    def before(self) -> tuple[Tensor, Calibration] | None: ...
    @property
    def now_from_before(self) -> Tensor: ...
    @property
    def has_history(self) -> Tensor: ...


def readings_of(model: Model, batch: Frames, name: str = "can_bus") -> dict[str, Tensor]:
    """The keyword for a published BEVFormer, if the batch has those readings."""
    readings = getattr(batch, name, None)
    return {} if model.lidar_position is None or readings is None else {"can_bus": readings}


def probe(
    model: Int8Model,
    batches: Sequence[Frames],
    observe: Observer,
    observe_weight: Callable[[Int8Unit, Tensor], None] | None = None,
) -> list[list[Quantiser]]:
    """Runs the model in floating point. Gives the quantisers, grouped by the map that they read."""
    if not isinstance(model, Int8Model):
        raise Error(f"model is of type {type(model).__name__}, expected one from quantise")
    if not batches:
        raise Error("there are no batches, expected at least one")
    units = list(model.layers.values())
    device = units[0].weight.device
    generator = torch.Generator(device).manual_seed(0)
    mixed = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    with _in_float(units), torch.enable_grad():
        for batch in batches:
            readers = dict[int, tuple[Tensor, list[Quantiser]]]()
            with torch.autocast(device.type, torch.bfloat16, mixed, cache_enabled=False):
                earlier = _earlier(model, batch)
                with ExitStack() as hooks:
                    for unit in units:
                        tap = partial(_tapped, observe, readers)
                        hooks.enter_context(unit.register_forward_pre_hook(tap))
                    heads = model(*batch.now, *earlier, **readings_of(model, batch)).heads
            weights = [unit.weight for unit in units]
            gradients = torch.autograd.grad(_shaken(heads, generator), weights, allow_unused=True)
            for unit, gradient in zip(units, gradients, strict=True):
                if observe_weight is not None and gradient is not None:
                    observe_weight(unit, gradient)
    return [group for _, group in readers.values()]


def _earlier(model: Int8Model, batch: Frames) -> tuple[Tensor, ...]:
    if batch.before is None or not model.history_seconds:
        return ()
    images, calibration = batch.before
    history = model.history_of(images, calibration, **readings_of(model, batch, "earlier_can_bus"))
    return history, batch.now_from_before, batch.has_history


@contextmanager
def _in_float(units: Sequence[Int8Unit]) -> Iterator[None]:
    before = [(unit.int8, unit.weight.requires_grad) for unit in units]
    try:
        for unit in units:
            unit.int8, unit.weight.requires_grad = False, True
        yield
    finally:
        for unit, state in zip(units, before, strict=True):
            unit.int8, unit.weight.requires_grad = state


def _tapped(
    observe: Observer,
    readers: dict[int, tuple[Tensor, list[Quantiser]]],
    unit: Any,
    arguments: tuple[Tensor | None, ...],
) -> tuple[Tensor | None, ...]:
    tapped = list(arguments)
    pairs = zip((unit.source, unit.shortcut), arguments, strict=False)
    for place, (quantiser, maps) in enumerate(pairs):
        if quantiser is not None and maps is not None:
            readers.setdefault(id(maps), (maps, []))[1].append(quantiser)
            # The weight leads the backward pass here, even if nothing before this layer is trained.
            tapped[place] = own = maps + (0 * unit.weight[0, 0, 0, 0]).to(maps.dtype)
            own.register_hook(partial(observe, quantiser, maps.detach()))
    return tuple(tapped)


def _shaken(heads: dict[str, Tensor], generator: torch.Generator) -> Tensor:
    """A logit counts while it is in doubt, and a box where an object is likely."""
    likely = heads["centres"].detach().sigmoid()
    present = likely.amax(1, keepdim=True)
    weights = {"centres": likely * (1 - likely), "classes": present / 2, "codes": present}
    if "segmentation" in heads:
        marked = heads["segmentation"].detach().sigmoid()
        weights["segmentation"] = _SEGMENTATION_WEIGHT * marked * (1 - marked)
    terms = []
    for name in (name for name in weights if name in heads):
        values = heads[name]
        signs = torch.randint(2, values.shape, generator=generator, device=values.device) * 2 - 1
        terms.append((values * weights[name] * signs).sum())
    return torch.stack(terms).sum()
