"""An ONNX graph as a list of PyTorch calls, with all that is constant worked out once.

A function takes a node's inputs in order, and its attributes by their names.
The operators are those of opset 17. None waits for the device, so all can be captured.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor
from torch.nn import functional

from fastbev.errors import Error
from fastbev.nn.layers import channels_last

Sizes = Sequence[int]

# The inputs from this place on are constants, which the function takes as Python's numbers.
_SET_UP = "CumSum Expand Pad ReduceSum Reshape Resize Slice Split Squeeze Tile TopK Unsqueeze"
SETTINGS_FROM = dict.fromkeys(_SET_UP.split(), 1) | {"ConstantOfShape": 0, "Range": 0}

# Most processors have no float16 arithmetic. These work in float32 and round, as a GPU does.
_WIDENED = {"AveragePool", "Conv", "ConvTranspose", "Einsum", "Gemm", "GridSample", "MatMul"}


# PyTorch's names for the attributes of a convolution or a pooling.
_WINDOW = {"kernel_shape": "kernel_size", "dilations": "dilation", "group": "groups"}
_FLAGS = ("ceil_mode", "count_include_pad")


def _windowed(
    function: str, maps: Tensor, *weights: Any, strides: Any = 1, pads: Sizes = (), **others: Any
) -> Tensor:
    """A convolution or pooling of any rank, by its name in `functional`."""
    if unknown := others.keys() - {*_WINDOW, *_FLAGS, "output_padding"}:
        raise ValueError(f"PyTorch has no {min(unknown)}")
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    if before != after:
        if function != "conv":
            raise ValueError(f"its pads {pads} are uneven")
        maps, before = _pad(maps, [0, 0, *before, 0, 0, *after]), ()
    if weights:
        others.pop("kernel_shape", None)
    options = {_WINDOW.get(key, key): bool(v) if key in _FLAGS else v for key, v in others.items()}
    run: Callable[..., Tensor] = getattr(functional, f"{function}{maps.ndim - 2}d")
    return run(maps, *weights, stride=strides, padding=before or 0, **options)


def _resize(
    maps: Tensor,
    _region: object = None,
    scales: Sequence[float] | None = None,
    sizes: Sizes | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
) -> Tensor:
    centres, corners = coordinate_transformation_mode.removeprefix("pytorch_"), None
    if mode == "nearest":
        known = (centres, nearest_mode) == ("asymmetric", "floor")
    else:
        known = centres in ("half_pixel", "align_corners") and cubic_coeff_a == -0.75
        mode, corners = ("", "bi", "tri")[maps.ndim - 3] + mode, centres == "align_corners"
    if not known or tuple((sizes or scales or ())[:2]) != (maps.shape[:2] if sizes else (1, 1)):
        raise ValueError(f"PyTorch has no such {mode} resizing with {centres}")
    target: Any = (sizes[2:], None) if sizes else (None, scales and scales[2:])
    return functional.interpolate(maps, target[0], target[1], mode, corners)


def _pad(x: Tensor, pads: Sizes, value: Any = None, *, mode: str = "constant") -> Tensor:
    pairs = list(zip(pads[: x.ndim], pads[x.ndim :], strict=True))
    if mode == "constant":
        sides = [side for pair in reversed(pairs) for side in pair]
        return functional.pad(x, sides, value=np.asarray(value or 0).item())
    for axis, (before, after) in enumerate(pairs):
        if before or after:
            last = x.shape[axis] - 1
            places = torch.arange(-before, last + 1 + after, device=x.device)
            mirrored = last - (last - places.abs()).abs()
            x = x.index_select(axis, mirrored if mode == "reflect" else places.clamp(0, last))
    return x


def _slice(x: Tensor, starts: Sizes, ends: Sizes, axes: Any = None, steps: Any = None) -> Tensor:
    parts = map(slice, starts, ends, steps or [1] * len(starts))
    for axis, part in zip(axes or range(len(starts)), parts, strict=True):
        start, end, step = part.indices(size := x.shape[axis])
        if step < 0:
            x, start, end, step = x.flip(axis), size - 1 - start, size - 1 - end, -step
        before: list[slice] = [slice(None)] * (axis % x.ndim)
        x = x[(*before, slice(start, end, step))]
    return x


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim  # an index with no axes would be read by the host
    before: list[Any] = [slice(None)] * axis
    picked = x[(*before, indices.reshape(-1))]
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _unsqueeze(x: Tensor, axes: Sizes) -> Tensor:
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(axes)) for axis in axes), x)


def _reduced(run: Callable[..., Tensor], x: Tensor, axes: Any = None, keepdims: int = 1) -> Tensor:
    return run(x, dim=axes or list(range(x.ndim)), keepdim=bool(keepdims)).to(x.dtype)


def _gemm(a: Tensor, b: Tensor, c: Any = 0, alpha: float = 1, beta: float = 1, **flips: int) -> Any:
    product = (a.T if flips.get("transA") else a) @ (b.T if flips.get("transB") else b)
    return alpha * product + beta * c


def _quantise(x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1) -> Tensor:
    """The integers stay in float32. Graphs are symmetric: `Network` sees that `zero` is 0."""
    limits = (-128, 127) if zero is not None and zero.dtype == torch.int8 else (0, 255)
    return (x / _along(scale, axis, x)).round_().clamp_(*limits)


def _along(scale: Tensor, axis: int, x: Tensor) -> Tensor:
    return scale.view(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if scale.ndim else scale


_SAME_NAMES = "Abs Add Atan Ceil Cos Erf Exp Floor IsNaN Log MatMul Mul Neg Reciprocal Relu Round"
_SAME_NAMES += " Sigmoid Sign Sin Sqrt Sub Tanh Where"
_RENAMED = {"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt"}
_RENAMED |= {"GreaterOrEqual": "ge"} | {n: f"logical_{n}" for n in ("Not", "And", "Or", "Xor")}
_REDUCTIONS = {"Sum": "sum", "Mean": "mean", "Max": "amax", "Min": "amin"}

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAMES.split()},
    **{name: getattr(torch, ours.lower()) for name, ours in _RENAMED.items()},
    **{f"Reduce{n}": partial(_reduced, getattr(torch, ours)) for n, ours in _REDUCTIONS.items()},
    "ArgMax": lambda x, axis=0, keepdims=1: x.argmax(axis, bool(keepdims)),
    "ArgMin": lambda x, axis=0, keepdims=1: x.argmin(axis, bool(keepdims)),
    "AveragePool": partial(_windowed, "avg_pool", count_include_pad=0),
    "BatchNormalization": lambda x, gain, bias, mean, variance, epsilon=1e-5, **_: (
        functional.batch_norm(x, mean, variance, gain, bias, eps=epsilon)
    ),
    "Cast": lambda x, to: x.to(getattr(torch, helper.tensor_dtype_to_np_dtype(to).name)),
    "Clip": lambda x, low=None, high=None: x if low is high is None else x.clamp(low, high),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Constant": lambda value: value,
    "ConstantOfShape": lambda shape, value=None: (
        torch.zeros(shape) if value is None else value.reshape(()).expand(shape)
    ),
    "Conv": partial(_windowed, "conv"),
    "ConvTranspose": partial(_windowed, "conv_transpose"),
    "CumSum": lambda x, axis: x.cumsum(np.asarray(axis).item(), dtype=x.dtype),
    "DequantizeLinear": lambda x, scale, zero=None, axis=1: x.float() * _along(scale, axis, x),
    "Div": lambda a, b: a.div(b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Einsum": lambda *parts, equation: torch.einsum(equation, *parts),
    "Elu": functional.elu,
    "Expand": lambda x, shape: x.expand(np.broadcast_shapes(x.shape, shape)),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "GatherElements": lambda x, at, axis=0: x.gather(axis, at.long() + (at < 0) * x.shape[axis]),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GridSample": lambda x, grid, mode="bilinear", padding_mode="zeros", align_corners=0: (
        functional.grid_sample(x, grid, mode, padding_mode, bool(align_corners))
    ),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp_(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, gain, bias, epsilon=1e-5: functional.instance_norm(
        x, weight=gain, bias=bias, eps=epsilon
    ),
    "LayerNormalization": lambda x, gain, bias=None, axis=-1, epsilon=1e-5: functional.layer_norm(
        x, x.shape[axis:], gain, bias, epsilon
    ),
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "Max": lambda *parts: reduce(torch.maximum, parts),
    "MaxPool": partial(_windowed, "max_pool"),
    "Min": lambda *parts: reduce(torch.minimum, parts),
    "Mod": lambda a, b, fmod=0: a.fmod(b) if fmod else a.remainder(b),
    "Pad": _pad,
    "Pow": lambda a, b: a.pow(b).to(a.dtype),
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "QuantizeLinear": _quantise,
    "Range": torch.arange,
    "Reshape": lambda x, shape, allowzero=0: x.reshape(
        [size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)]
    ),
    "Resize": _resize,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Split": lambda x, sizes, axis=0: x.split(sizes, axis),
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes),
    "Tile": lambda x, repeats: x.repeat(repeats),
    "TopK": lambda x, k, axis=-1, largest=1, sorted=1: x.topk(k[0], axis, bool(largest)),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": _unsqueeze,
}


class Instruction(NamedTuple):
    operator: str
    run: Callable[..., Any]
    inputs: Sequence[str]  # empty where an optional one is left out
    outputs: Sequence[str]
    attributes: Mapping[str, Any]


class Network:
    """Of `inputs`, only the shapes and types count."""

    def __init__(self, name: str, model: bytes, inputs: Mapping[str, Tensor], device: Any) -> None:
        graph = onnx.load_from_string(model).graph
        self.name, self.outputs = name, [each.name for each in graph.output]
        self.device = torch.device(device)
        self.steps: list[Instruction] = []
        known: dict[str, Any] = {"": None} | {t.name: _value(t) for t in graph.initializer}
        blanks, probed = {n: torch.zeros_like(each) for n, each in inputs.items()}, 0
        for node in graph.node:
            step = self._step(node, known)
            if step.operator == "Shape" and step.inputs[0] not in known:  # of 0.1.0's exporter
                fresh, probed = self.steps[probed:], len(self.steps)
                blanks |= _placed(known, (n for s in fresh for n in s.inputs), device)
                self.run(fresh, blanks, [*blanks, *(n for s in fresh for n in s.outputs)])
                known[step.outputs[0]] = step.run(blanks[step.inputs[0]])
            elif all(name in known for name in step.inputs):
                self._call(step, known)
            else:
                self.steps.append(step)
        used = [*self.outputs, *(name for step in self.steps for name in step.inputs)]
        self.constants = _placed(known, used, device)
        for weight in (step.inputs[1] for step in self.steps if step.operator == "Conv"):
            if weight in self.constants and self.constants[weight].ndim == 4:
                self.constants[weight] = channels_last(self.constants[weight])

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        values = self.run(self.steps, self.constants | dict(inputs), self.outputs)
        return {name: values[name] for name in self.outputs}

    def run(
        self,
        steps: Sequence[Instruction],
        values: dict[str, Any],
        kept: Iterable[str],
        watch: Callable[[str, Tensor], object] | None = None,
    ) -> dict[str, Any]:
        """Adds the steps' results to `values`, and drops each after its last use unless `kept`."""
        last = {name: step for step in steps for name in step.inputs} | dict.fromkeys(kept)
        for step in steps:
            self._call(step, values)
            for name in step.outputs if watch else ():
                watch(name, values[name])  # type: ignore[misc]
            for name in step.inputs:
                if last[name] is step:
                    values.pop(name, None)
        return values

    def _call(self, step: Instruction, values: dict[str, Any]) -> None:
        given = [values[name] for name in step.inputs]
        wide = step.operator in _WIDENED and given[0].is_cpu and given[0].dtype == torch.float16
        try:
            made = step.run(*(x.float() if wide and x is not None else x for x in given))
        except (TypeError, ValueError) as error:
            raise self._refusal(f"its {step.operator} for {step.outputs[0]!r}: {error}") from error
        results = made if isinstance(made, tuple) else [made.half() if wide else made]
        values.update(zip(step.outputs, results, strict=True))

    def _step(self, node: onnx.NodeProto, known: Mapping[str, Any]) -> Instruction:
        operator, names = node.op_type, list(node.input)
        if operator not in OPERATORS:
            raise self._refusal(f"it has no operator {operator}")
        if operator.endswith("uantizeLinear") and len(names) > 2:
            zero = known.get(names[2], torch.ones(()))
            if zero is not None and zero.any():
                raise self._refusal(f"its {operator} for {node.output[0]!r} is not symmetric")
        attributes = {a.name: _value(helper.get_attribute_value(a)) for a in node.attribute}
        first = SETTINGS_FROM.get(operator, len(names))
        if not all(name in known for name in names[first:]):
            raise self._refusal(f"its {operator} for {node.output[0]!r} has no fixed settings")
        settings = [known[name].tolist() if name else None for name in names[first:]]

        def run(*tensors: Tensor) -> Any:
            return OPERATORS[operator](*tensors, *settings, **attributes)

        return Instruction(operator, run, names[:first], list(node.output), attributes)

    def _refusal(self, reason: str) -> Error:
        return Error(f"PyTorch cannot run the graph {self.name!r}: {reason}. Use ONNX Runtime")


def _value(stored: Any) -> Any:
    if isinstance(stored, onnx.TensorProto):
        return torch.from_numpy(numpy_helper.to_array(stored).copy())
    return stored.decode() if isinstance(stored, bytes) else stored


def _placed(known: Mapping[str, Any], names: Iterable[str], device: Any) -> dict[str, Any]:
    return {n: known[n].to(device) if n else None for n in set(names) if n in known}
