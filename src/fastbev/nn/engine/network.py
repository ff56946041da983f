"""An ONNX graph as a list of PyTorch calls, with all that is constant worked out once."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from fastbev.errors import Error
from fastbev.nn.engine.operators import OPERATORS, SETTINGS_FROM
from fastbev.nn.layers import channels_last

# Most processors have no float16 arithmetic. These work in float32 and round, as a GPU does.
_WIDENED = {"AveragePool", "Conv", "ConvTranspose", "Einsum", "Gemm", "GridSample", "MatMul"}


class Step(NamedTuple):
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
        self.steps: list[Step] = []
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
        steps: Sequence[Step],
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

    def _call(self, step: Step, values: dict[str, Any]) -> None:
        given = [values[name] for name in step.inputs]
        wide = step.operator in _WIDENED and given[0].is_cpu and given[0].dtype == torch.float16
        try:
            made = step.run(*(x.float() if wide and x is not None else x for x in given))
        except (TypeError, ValueError) as error:
            raise self._refusal(f"its {step.operator} for {step.outputs[0]!r}: {error}") from error
        results = made if isinstance(made, tuple) else [made.half() if wide else made]
        values.update(zip(step.outputs, results, strict=True))

    def _step(self, node: onnx.NodeProto, known: Mapping[str, Any]) -> Step:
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
        run = partial(_with_settings, partial(OPERATORS[operator], **attributes), settings)
        return Step(operator, run, names[:first], list(node.output), attributes)

    def _refusal(self, reason: str) -> Error:
        return Error(f"PyTorch cannot run the graph {self.name!r}: {reason}. Use ONNX Runtime")


def _with_settings(run: Callable[..., Any], settings: Sequence[Any], *tensors: Tensor) -> Any:
    return run(*tensors, *settings)


def _value(stored: Any) -> Any:
    if isinstance(stored, onnx.TensorProto):
        return torch.from_numpy(numpy_helper.to_array(stored).copy())
    return stored.decode() if isinstance(stored, bytes) else stored


def _placed(known: Mapping[str, Any], names: Iterable[str], device: Any) -> dict[str, Any]:
    return {n: known[n].to(device) if n else None for n in set(names) if n in known}
