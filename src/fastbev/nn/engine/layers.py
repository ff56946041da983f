"""Finding the layers among a network's steps, and giving each its quickest form."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastbev.nn.deploy import true_float32
from fastbev.nn.engine.cuda import untimed
from fastbev.nn.engine.forms import Form, sum_forms, unit_forms
from fastbev.nn.engine.network import Network, Step
from fastbev.nn.layers import channels_last

Timer = Callable[[Callable[[], object]], float]  # the microseconds of one call

_AGREEMENT = {torch.float16: 4e-3, torch.float32: 1e-4}
_GELU_PARTS = {"Add", "Cast", "Div", "Erf", "Mul"}


class Choice(NamedTuple):
    form: str
    microseconds: Mapping[str, float]  # of each form; infinite if it raised or disagreed


class _Layer(NamedTuple):
    steps: list[Step]  # only the last one's result is read by others
    inputs: list[str]
    forms: Callable[..., dict[str, Form]]  # of inputs like those given, and a place for the result
    work: int = 0


def tune(
    network: Network,
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor],
    timer: Timer,
    search_seconds: float,
) -> dict[str, Choice]:
    """Changes `network`. A layer whose result is one of `outputs` will write straight into it.

    cuDNN times its own algorithms for the largest layers, until `search_seconds` have passed.
    """
    flow, choices = _Flow(network, inputs), {}
    device, deadline = network.device, time.monotonic() + search_seconds
    generator = torch.Generator(device).manual_seed(0)
    places = {
        step.inputs[0]: outputs[step.outputs[0]].permute(0, 3, 1, 2)
        for step in network.steps
        if step.outputs[0] in outputs and step.attributes.get("perm") == [0, 2, 3, 1]
    }
    for layer in sorted(flow.layers(), key=lambda layer: -layer.work):
        last, name = layer.steps[-1], layer.steps[-1].outputs[0]
        samples = [torch.empty_like(flow.like[each], device=device) for each in layer.inputs]
        samples = [each.normal_(generator=generator) for each in samples]
        plain, out = partial(_unfused, network, layer), places.get(name)
        forms = {"plain": plain} | layer.forms(*samples, out=out)
        if out is not None:
            forms = {key: partial(_landed, out, form) for key, form in forms.items()}
        with untimed():
            expected = plain(*samples).float()
        times: dict[str, float] = {}
        for key, form in forms.items():
            with true_float32(benchmark=time.monotonic() < deadline):
                times[key] = timed(form, samples, expected, timer)
        best = min(times, key=times.__getitem__)  # the plain form, if all are infinite
        choices[name] = Choice(best, times)
        network.steps[network.steps.index(last)] = Step(best, forms[best], layer.inputs, [name], {})
        for step in layer.steps[:-1]:
            network.steps.remove(step)
    return choices


def land(result: Tensor, out: Tensor) -> Tensor:
    return out if result.data_ptr() == out.data_ptr() else out.copy_(result)


class _Flow:
    """Which step makes each value, which read it, and what it is like."""

    def __init__(self, network: Network, inputs: Mapping[str, Tensor]) -> None:
        self.network, values = network, network.constants | dict(inputs)
        self.like: dict[str, Tensor] = {}
        for name in filter(None, values):
            self._note(name, values[name])
        with untimed():
            network.run(network.steps, values, (), self._note)
        self.maker = {name: step for step in network.steps for name in step.outputs}
        self.readers: dict[str, list[Step]] = defaultdict(list)
        for step in network.steps:
            for name in step.inputs:
                self.readers[name].append(step)

    def layers(self) -> Iterator[_Layer]:
        taken: set[str] = set()
        for find in self._unit, self._doubled_sum, self._gelu:
            for step in reversed(self.network.steps):
                layer = None if step.outputs[0] in taken else find(step)
                names = {each.outputs[0] for each in layer.steps} if layer else set()
                if layer and not names & taken and self.like[step.outputs[0]].dtype in _AGREEMENT:
                    taken |= names
                    yield layer

    def _unit(self, last: Step) -> _Layer | None:
        """A convolution, then any residual, then any ReLU."""
        steps, residual = [last], []
        if last.operator == "Relu":
            steps = self._only_for(last.inputs[0], "Add", "Conv") + steps
        if steps[0].operator == "Add":
            for own, other in steps[0].inputs, steps[0].inputs[::-1]:
                if self._only_for(own, "Conv") and self.like[own].shape == self.like[other].shape:
                    steps, residual = [self.maker[own], *steps], [other]
                    break
        conv, constants = steps[0], self.network.constants
        if conv.operator != "Conv" or not all(name in constants for name in conv.inputs[1:]):
            return None
        weight, bias = constants[conv.inputs[1]], constants.get("".join(conv.inputs[2:]))
        keys = {"strides": [1, 1], "pads": [0] * 4, "dilations": [1, 1], "group": 1}
        stride, pads, dilation, groups = (conv.attributes.get(*each) for each in keys.items())
        if weight.ndim != 4 or pads[:2] != pads[2:]:
            return None
        unit = SimpleNamespace(weight=weight, bias=bias, groups=groups, stride=stride)
        unit.padding, unit.dilation, unit.relu = pads[:2], dilation, last.operator == "Relu"
        for name in residual:
            if name in constants:  # such as the position's share of a sum
                constants[name] = self.like[name] = channels_last(constants[name])
        work = self.like[conv.outputs[0]].numel() * weight[0].numel()
        inputs = [conv.inputs[0], *residual]
        return _Layer(steps, inputs, lambda maps, *_, out: unit_forms(unit, maps, out), work)

    def _doubled_sum(self, last: Step) -> _Layer | None:
        """A map plus one of half its size, which is enlarged and perhaps trimmed."""
        for name, fine in (last.inputs, last.inputs[::-1]) if last.operator == "Add" else ():
            steps = [last]
            while trim := self._only_for(name, "Slice"):
                steps, name = trim + steps, trim[0].inputs[0]
            for resize in self._only_for(name, "Resize"):
                big, small = self.like[fine].shape, self.like[resize.inputs[0]].shape
                halved = len(big) == 4 and small == (*big[:2], *((n + 1) // 2 for n in big[2:]))
                if halved and resize.attributes.get("mode", "nearest") == "nearest":
                    inputs = [fine, resize.inputs[0]]
                    return _Layer([resize, *steps], inputs, lambda *maps, out: sum_forms(*maps))
        return None

    def _gelu(self, last: Step) -> _Layer | None:
        """Opset 17 spells it out. Any other function with an Erf disagrees, and stays."""
        steps, names, sources = [last], list(last.inputs), set()
        while names and last.operator == "Mul":
            if (name := names.pop()) in self.network.constants and self.like[name].numel() == 1:
                continue
            before = self._only_for(name, *_GELU_PARTS)
            steps, names = before + steps, names + [n for step in before for n in step.inputs]
            sources |= set() if before else {name}
        if len(sources) != 1 or all(step.operator != "Erf" for step in steps):
            return None
        return _Layer(steps, list(sources), lambda _, out: {"fused": functional.gelu})

    def _only_for(self, name: str, *operators: str) -> list[Step]:
        """The step that makes a value which is read once, if it is one of `operators`."""
        private = len(self.readers[name]) == 1 and name not in self.network.outputs
        step = self.maker.get(name)
        return [step] if private and step and step.operator in operators else []

    def _note(self, name: str, value: Tensor) -> None:
        self.like[name] = torch.empty_like(value, device="meta")


def _unfused(network: Network, layer: _Layer, *given: Tensor) -> Tensor:
    values = network.constants | dict(zip(layer.inputs, given, strict=True))
    return network.run(layer.steps, values, ())[layer.steps[-1].outputs[0]]  # type: ignore[no-any-return]


def timed(form: Form, samples: Sequence[Tensor], expected: Tensor, timer: Timer) -> float:
    try:
        miss = (form(*samples).float() - expected).norm()
    except RuntimeError:  # the library has no kernel for these shapes
        return math.inf
    if not miss <= _AGREEMENT[samples[0].dtype] * expected.norm():
        return math.inf
    return timer(partial(form, *samples))


def _landed(out: Tensor, form: Form, *maps: Tensor) -> Tensor:
    return land(form(*maps), out)
