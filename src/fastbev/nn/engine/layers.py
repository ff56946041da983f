"""Finding the layers among a network's steps, and running each in its quickest form.

On a GPU a graph runs on the pipeline's stream, whether or not libfastbev is capturing it.
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastbev.nn.deploy import true_float32
from fastbev.nn.engine.network import Instruction, Network
from fastbev.nn.layers import channels_last, pixels, planes
from fastbev.nn.timing import laps

FLAGS = threading.RLock()  # held while cuDNN's flags, which the whole process shares, are changed
_CALLS, _REPLAYS = 4, 4

Form = Callable[..., Tensor]  # of the maps, and then any residual
_ALIGNED = 8  # channels; matrix units want a multiple of this

Timer = Callable[[Callable[[], object]], float]  # the microseconds of one call

_AGREEMENT = {torch.float16: 4e-3, torch.float32: 1e-4}
_GELU_PARTS = {"Add", "Cast", "Div", "Erf", "Mul"}


class StreamRun:
    """Queues `work` on a stream. `rehearsal` does the same, but reads none of the real inputs."""

    def __init__(
        self, work: Callable[[], None], rehearsal: Callable[[], None], stream: torch.cuda.Stream
    ) -> None:
        self._work, self._stream = work, stream
        # A pipeline's capture keeps the addresses of temporaries, so nothing else may have them.
        self._pool = torch.cuda.MemPool()
        # cuBLAS has a workspace for each stream, so capture on the one that will run, if it can be.
        capturable = stream if stream.cuda_stream else side_stream(stream.device)
        with torch.cuda.stream(capturable):
            # Newer PyTorch frees that workspace when any graph of the stream goes. So drop one now:
            # the rehearsal then makes the workspace in our pool, where it outlasts other pipelines.
            captured(partial(torch.zeros, 1, device=stream.device)).reset()
            self._eagerly(rehearsal)
            with true_float32():
                self._graph = captured(work)
        capturable.synchronize()

    def __call__(self) -> None:
        with torch.cuda.stream(self._stream):
            if torch.cuda.is_current_stream_capturing():
                self._eagerly(self._work)
            else:
                self._graph.replay()

    def _eagerly(self, work: Callable[[], None]) -> None:
        with FLAGS, torch.cuda.use_mem_pool(self._pool), true_float32():
            work()


def untimed() -> AbstractContextManager[object]:
    """cuDNN keeps its first algorithm for a shape and flags, so untimed runs get other flags."""
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)


def stream_at(address: int, device: torch.device) -> torch.cuda.Stream:
    if address:
        return torch.cuda.ExternalStream(address, device)  # type: ignore[no-untyped-call]
    return torch.cuda.default_stream(device)


def side_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch hands out the same few streams again, so avoid the kind that callers take."""
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


def captured(work: Callable[[], object], calls: int = 1) -> torch.cuda.CUDAGraph:
    """On the current stream. Unlike `torch.cuda.graph`, it does not wait for the whole device."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        for _ in range(calls):
            work()
    finally:
        graph.capture_end()
    return graph


def microseconds(work: Callable[[], object]) -> float:
    """Of one call that has run before, without the host's share."""
    torch.cuda.empty_cache()  # or the memory of every graph timed so far would pile up
    replays = [captured(work, _CALLS).replay] * (_REPLAYS + 1)
    return min(laps(replays, on_device=True)) * 1e6 / _CALLS


class _Conv(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    stride: Any
    padding: Any
    dilation: Any
    groups: int
    relu: bool


def unit_forms(unit: Any, maps: Tensor, out: Tensor | None = None) -> dict[str, Form]:
    """Of anything with a Conv2d's attributes and `relu`, for inputs like `maps`.

    The plain form is first. Some write their result into `out`.
    """
    settings = unit.stride, unit.padding, unit.dilation, unit.groups, unit.relu
    conv = _Conv(channels_last(unit.weight), unit.bias, *settings)
    forms = dict(_kernels(conv, out))
    if conv.groups > 1:
        conv = _dense(conv)
        forms |= {f"dense, {name}": kernel for name, kernel in _kernels(conv, out)}
    for prefix, changed, wrap in _rewrites(conv, maps):
        forms |= {f"{prefix}, {name}": partial(wrap, kernel) for name, kernel in _kernels(changed)}
    return forms


def sum_forms(fine: Tensor, coarse: Tensor) -> dict[str, Form]:
    """Of `fine` plus `coarse` with each cell doubled both ways, for inputs like these."""
    batch, _, rows, columns = coarse.shape
    cells = torch.arange(batch * rows * columns, device=fine.device).view(batch, rows, columns)
    cells = cells.repeat_interleave(2, 1).repeat_interleave(2, 2)
    index = cells[:, : fine.shape[2], : fine.shape[3]].flatten()
    forms: dict[str, Form] = {"gathered": partial(_gathered_sum, index)}
    if fine.shape[2:] == (2 * rows, 2 * columns):
        forms["broadcast"] = _broadcast_sum
    return forms


def _kernels(conv: _Conv, out: Tensor | None = None) -> Iterator[tuple[str, Form]]:
    yield "plain", partial(_plain, conv)
    if conv.relu and conv.weight.is_cuda:
        yield "fused", partial(_fused, conv)
    pointwise = (*conv.weight.shape[2:], *conv.padding, conv.groups) == (1, 1, 0, 0, 1)
    if pointwise:
        yield "matrix", partial(_matrix, conv, conv.weight.flatten(1).contiguous().mT, out)


def _plain(conv: _Conv, maps: Tensor, residual: Tensor | None = None) -> Tensor:
    return _finished(functional.conv2d(maps, *conv[:-1]), residual, conv.relu)


def _fused(conv: _Conv, maps: Tensor, residual: Tensor | None = None) -> Tensor:
    if residual is None:
        return torch.cudnn_convolution_relu(maps, *conv[:-1])
    return torch.cudnn_convolution_add_relu(maps, conv.weight, residual, 1.0, *conv[1:-1])


def _matrix(
    conv: _Conv, weight: Tensor, out: Tensor | None, maps: Tensor, residual: Tensor | None = None
) -> Tensor:
    picked = pixels(maps[:, :, :: conv.stride[0], :: conv.stride[1]])
    rows, into, relu = picked.flatten(0, 2), None if out is None else _rows(out), conv.relu
    if conv.bias is not None and relu and residual is None:
        result, relu = torch._addmm_activation(conv.bias, rows, weight, out=into), False
    elif conv.bias is not None:
        result = torch.addmm(conv.bias, rows, weight, out=into)
    elif residual is not None:
        result, residual = torch.addmm(_rows(residual), rows, weight, out=into), None
    else:
        result = torch.mm(rows, weight, out=into)
    return _finished(planes(result.view(*picked.shape[:3], -1)), residual, relu)


def _finished(maps: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    if residual is not None:
        maps = maps.add_(residual)
    return maps.relu_() if relu else maps


def _rows(maps: Tensor) -> Tensor:
    return pixels(maps).flatten(0, 2)


def _dense(conv: _Conv) -> _Conv:
    """More arithmetic, but narrow groups leave matrix units idle."""
    matrix = torch.block_diag(*conv.weight.flatten(1).chunk(conv.groups))  # type: ignore[no-untyped-call]
    weight = matrix.unflatten(1, (-1, *conv.weight.shape[2:]))
    return conv._replace(weight=channels_last(weight), groups=1)


def _rewrites(conv: _Conv, maps: Tensor) -> Iterator[tuple[str, _Conv, Form]]:
    """Ungrouped convolutions with aligned channels, and what makes each stand for `conv`."""
    (outputs, inputs, size, across), (batch, _, rows, columns) = conv.weight.shape, maps.shape
    if outputs % _ALIGNED:
        spare = -outputs % _ALIGNED
        weight = channels_last(functional.pad(conv.weight, (0, 0) * 3 + (0, spare)))
        bias = None if conv.bias is None else functional.pad(conv.bias, (0, spare))
        wider = conv._replace(weight=weight, bias=bias)
        yield "padded outputs", wider, partial(_trimmed, outputs)
    if inputs >= _ALIGNED:
        return
    for width in (each for each in (_ALIGNED // 2, _ALIGNED) if each > inputs):
        weight = channels_last(functional.pad(conv.weight, (0, 0, 0, 0, 0, width - inputs)))
        padded = maps.new_zeros(batch, rows, columns, width)
        yield f"{width} inputs", conv._replace(weight=weight), partial(_padded, padded)
    halving = (*conv.stride, *conv.dilation, *conv.padding) == (2, 2, 1, 1, size // 2, size // 2)
    if halving and size == across and size % 2 and not (rows % 2 or columns % 2):
        yield "space to depth", *_space_to_depth(conv, maps)


def _trimmed(outputs: int, kernel: Form, maps: Tensor, *residual: Tensor) -> Tensor:
    spare = (0, 0, 0, 0, 0, -outputs % _ALIGNED)
    return kernel(maps, *(functional.pad(each, spare) for each in residual))[:, :outputs]


def _padded(padded: Tensor, kernel: Form, maps: Tensor, *residual: Tensor) -> Tensor:
    padded[..., : maps.shape[1]].copy_(pixels(maps))
    return kernel(planes(padded), *residual)


def _space_to_depth(conv: _Conv, maps: Tensor) -> tuple[_Conv, Form]:
    """A stride of 2 over pixels is a stride of 1 over blocks of 2 x 2 pixels."""
    (outputs, inputs, size, _), (batch, _, rows, columns) = conv.weight.shape, maps.shape
    taps, lead, used = size // 2 + 1, (size // 2 + 1) // 2, 4 * inputs
    before = 2 * lead - size // 2
    weight = functional.pad(conv.weight, (before, 1 - before) * 2)
    weight = weight.reshape(outputs, inputs, taps, 2, taps, 2).permute(0, 2, 4, 3, 5, 1).flatten(3)
    weight = channels_last(planes(functional.pad(weight, (0, -used % _ALIGNED))))
    # Its border is the convolution's padding, which is uneven.
    blocks = maps.new_zeros(batch, rows // 2 + taps - 1, columns // 2 + taps - 1, weight.shape[1])
    inside = blocks[:, lead : lead + rows // 2, lead : lead + columns // 2, :used]
    inside = torch.unflatten(inside, 3, (2, -1))

    def run(kernel: Form, maps: Tensor, *residual: Tensor) -> Tensor:
        inside.copy_(pixels(maps).reshape(batch, rows // 2, 2, columns // 2, -1).transpose(2, 3))
        return kernel(planes(blocks), *residual)

    return conv._replace(weight=weight, stride=(1, 1), padding=(0, 0)), run


def _gathered_sum(index: Tensor, fine: Tensor, coarse: Tensor) -> Tensor:
    return planes(_rows(coarse).index_select(0, index).view(pixels(fine).shape)).add_(fine)


def _broadcast_sum(fine: Tensor, coarse: Tensor) -> Tensor:
    batch, channels, rows, columns = coarse.shape
    blocks = pixels(fine).reshape(batch, rows, 2, columns, 2, channels)
    return planes((blocks + pixels(coarse)[:, :, None, :, None]).reshape(pixels(fine).shape))


class Choice(NamedTuple):
    """The form that was chosen for a layer, and every form's time."""

    form: str
    microseconds: Mapping[str, float]  # of each form; infinite if it raised or disagreed


class _Layer(NamedTuple):
    steps: list[Instruction]  # only the last one's result is read by others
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
        chosen = Instruction(best, forms[best], layer.inputs, [name], {})
        network.steps[network.steps.index(last)] = chosen
        for step in layer.steps[:-1]:
            network.steps.remove(step)
    return choices


def store(result: Tensor, out: Tensor) -> Tensor:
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
        self.readers: dict[str, list[Instruction]] = defaultdict(list)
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

    def _unit(self, last: Instruction) -> _Layer | None:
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
        unit = _Conv(weight, bias, stride, pads[:2], dilation, groups, last.operator == "Relu")
        for name in residual:
            if name in constants:  # such as the position's share of a sum
                constants[name] = self.like[name] = channels_last(constants[name])
        work = self.like[conv.outputs[0]].numel() * weight[0].numel()
        inputs = [conv.inputs[0], *residual]
        return _Layer(steps, inputs, lambda maps, *_, out: unit_forms(unit, maps, out), work)

    def _doubled_sum(self, last: Instruction) -> _Layer | None:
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

    def _gelu(self, last: Instruction) -> _Layer | None:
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

    def _only_for(self, name: str, *operators: str) -> list[Instruction]:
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
    return store(form(*maps), out)
