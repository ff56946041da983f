"""Torch modules to ONNX."""

import io
import warnings
from collections.abc import Sequence

import onnx
import torch
from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.export.qdq import tidy

OPSET = 17
_IR_VERSION = 8  # the one that came with the opset


class _Traced(nn.Module):
    """Notes the shapes of the results."""

    def __init__(self, graph: nn.Module) -> None:
        super().__init__()
        self.graph = graph
        self.shapes: list[tuple[int, ...]] = []

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = tuple(self.graph(*inputs))
        self.shapes = [tuple(map(int, result.shape)) for result in results]
        return results


def onnx_bytes(
    module: nn.Module, examples: Sequence[Tensor], inputs: Sequence[str], outputs: Sequence[str]
) -> bytes:
    """A graph of fixed shapes, traced on `examples`. The same module gives the same bytes.

    The tracing exporter writes opset 17 itself, in a fraction of the time of the newer one.
    """
    file, traced = io.BytesIO(), _Traced(module).eval()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # of shapes that become constants, as they are meant to
        try:
            torch.onnx.export(
                traced,
                tuple(examples),
                file,  # type: ignore[arg-type]
                input_names=list(inputs),
                output_names=list(outputs),
                opset_version=OPSET,
                dynamo=False,
            )
        except torch.onnx.OnnxExporterError as error:
            reason = str(error).strip().splitlines()[0]
            raise Error(f"PyTorch cannot write it in ONNX's opset {OPSET}: {reason}") from error
    model = onnx.load_from_string(file.getvalue())
    if lost := sorted(set(inputs) - {each.name for each in model.graph.input}):
        raise Error(f"the traced graph does not depend on its input {', '.join(lost)}")
    model.ir_version, model.producer_name, model.producer_version = _IR_VERSION, "fastbev", ""
    for output, shape in zip(model.graph.output, traced.shapes, strict=True):
        # The exporter's own inference leaves some sizes open.
        kind = output.type.tensor_type.elem_type
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, shape))
    tidy(model)
    return bytes(model.SerializeToString(deterministic=True))
