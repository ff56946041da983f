"""ONNX's QuantizeLinear and DequantizeLinear, signed and with a zero point of 0."""

from typing import Any

import torch
from torch import Tensor, nn

LOWEST, HIGHEST = -128, 127
_LEAST_SCALE = 1e-7  # for a tensor or a channel that is all zeros


def scale_for(limit: Tensor) -> Tensor:
    """The scale at which `limit` is the largest value that fits."""
    return (limit.float() / HIGHEST).clamp(min=_LEAST_SCALE)


def levels(values: Tensor, scale: Tensor, lowest: int = LOWEST) -> Tensor:
    """The integers, in float32. Ties go to the even one."""
    return (values.float() / scale).round_().clamp_(lowest, HIGHEST)


def exporting() -> bool:
    """In this thread. The exporter's own flag would also reach one that is training."""
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


class Quantiser(nn.Module):
    """Rounds a map with one scale. The gradient passes straight through, unless it was clipped."""

    scale: Tensor

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones((), device=device))

    def forward(self, maps: Tensor) -> Tensor:
        if exporting():
            return _Exported.apply(maps, self.scale, _zeros(self.scale))  # type: ignore[no-any-return]
        if maps.requires_grad or maps.dtype == torch.bfloat16:
            # One kernel each way, which reads the scale on the device. It multiplies by the
            # scale's reciprocal, so a near tie may fall otherwise than in an engine.
            scale = self.scale.float()[None]  # with no axis it could be read as a host's number
            zero = torch.zeros_like(scale, dtype=torch.int32)
            return torch.fake_quantize_per_tensor_affine(maps, scale, zero, LOWEST, HIGHEST)
        return levels(maps, self.scale).mul_(self.scale).to(maps.dtype)


def exported_weight(integers: Tensor, scales: Tensor) -> Tensor:
    """INT8 weights (O, I, h, w) and a scale for each output, while a graph is being traced."""
    return _Exported.apply(integers, scales, _zeros(scales))  # type: ignore[no-any-return]


def _zeros(scales: Tensor) -> Tensor:
    """A constant: the tracer would record the making of `zeros_like`."""
    return torch.tensor([0] * int(scales.shape[0]) if scales.ndim else 0, dtype=torch.int8)


class _Exported(torch.autograd.Function):
    """A pair of nodes for a map, or the second alone for weights."""

    @staticmethod
    def forward(_: Any, values: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        if values.dtype == torch.int8:
            return values * scale[:, None, None, None]
        return levels(values, scale) * scale

    @staticmethod
    def symbolic(graph: Any, values: Any, scale: Any, zero: Any) -> Any:
        if values.type().scalarType() == "Char":
            return graph.op("DequantizeLinear", values, scale, zero, axis_i=0)
        integers = graph.op("QuantizeLinear", values, scale, zero)
        return graph.op("DequantizeLinear", integers, scale, zero)
