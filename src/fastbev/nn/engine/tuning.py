"""Replacing each unit of a graph with its quickest form."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastbev.nn.deploy import true_float32
from fastbev.nn.deploy.parts import planes, recorded
from fastbev.nn.deploy.units import DoubledSum, Fixed, Unit
from fastbev.nn.engine.forms import Form, sum_forms, unit_forms

Timer = Callable[[Callable[[], object]], float]  # the microseconds of one call

_AGREEMENT = {torch.float16: 4e-3, torch.float32: 1e-4}


class Choice(NamedTuple):
    form: str
    microseconds: Mapping[str, float]  # of each form; infinite if it raised or disagreed


class _Formed(nn.Module):
    def __init__(self, form: Form) -> None:
        super().__init__()
        self.form = form

    def forward(self, *maps: Tensor | None) -> Tensor:
        return self.form(*(each for each in maps if each is not None))


def work_out_constants(module: nn.Module) -> None:
    for name, part in list(module.named_modules()):
        if isinstance(part, Fixed):
            _replace(module, name, partial(_same, part()))


def tune(
    module: nn.Module,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    timer: Timer,
    search_seconds: float,
) -> dict[str, Choice]:
    """Changes `module`. A unit whose result is one of `outputs` will write straight into it.

    cuDNN times its own algorithms for the largest units, until `search_seconds` have passed.
    """
    with _untimed():
        calls, places = _observe(module, inputs, outputs)
    deadline, choices = time.monotonic() + search_seconds, {}
    generator = torch.Generator(inputs[0].device).manual_seed(0)
    for name in sorted(calls, key=lambda name: -_work(module.get_submodule(name), calls[name])):
        part, out = module.get_submodule(name), places.get(name)
        samples = [torch.empty_like(each).normal_(generator=generator) for each in calls[name]]
        forms = unit_forms(part, samples[0], out) if isinstance(part, Unit) else sum_forms(*samples)
        if out is not None:
            forms = {key: partial(_landed, out, form) for key, form in forms.items()}
        with _untimed():
            expected = part(*samples).float()
        times: dict[str, float] = {}
        for key, form in forms.items():
            with true_float32(benchmark=time.monotonic() < deadline):
                times[key] = _time(form, samples, expected, timer)
        best = min(times, key=times.__getitem__)  # the plain form, if all are infinite
        choices[name] = Choice(best, times)
        _replace(module, name, forms[best])
    return {name: choices[name] for name in calls}


def land(result: Tensor, out: Tensor) -> Tensor:
    return out if result.data_ptr() == out.data_ptr() else out.copy_(result)


def _untimed() -> AbstractContextManager[object]:
    """cuDNN keeps its first algorithm for a shape and flags, so untimed runs get other flags."""
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)


def _observe(
    module: nn.Module, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> tuple[dict[str, list[Tensor]], dict[str, Tensor]]:
    """The arguments of the units that are called once, and where any of their results belong."""
    parts = {n: part for n, part in module.named_modules() if type(part) in (Unit, DoubledSum)}
    with recorded(parts) as calls:
        results = module(*inputs)
    once = {name: call for name, call in calls.items() if call.times == 1}
    places = {
        name: planes(out)
        for name, call in once.items()
        for result, out in zip(results, outputs, strict=True)
        if result.ndim == 4 and result.is_contiguous() and _is(planes(result), call.result)
    }
    return {n: [a for a in call.arguments if a is not None] for n, call in once.items()}, places


def _is(one: Tensor, other: Tensor) -> bool:
    return (one.data_ptr(), one.shape) == (other.data_ptr(), other.shape)


def _work(part: nn.Module, arguments: Sequence[Tensor]) -> float:
    if not isinstance(part, Unit):
        return 0
    return arguments[0][:, 0].numel() * part.weight.numel() / math.prod(part.stride)


def _time(form: Form, samples: Sequence[Tensor], expected: Tensor, timer: Timer) -> float:
    try:
        miss = (form(*samples).float() - expected).norm()
    except RuntimeError:  # the library has no kernel for these shapes
        return math.inf
    if not miss <= _AGREEMENT[samples[0].dtype] * expected.norm():
        return math.inf
    return timer(partial(form, *samples))


def _landed(out: Tensor, form: Form, *maps: Tensor) -> Tensor:
    return land(form(*maps), out)


def _same(value: Tensor) -> Tensor:
    return value


def _replace(module: nn.Module, name: str, form: Form) -> None:
    parent, _, child = name.rpartition(".")
    setattr(module.get_submodule(parent), child, _Formed(form))
