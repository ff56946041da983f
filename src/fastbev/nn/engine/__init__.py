"""PyTorch as a pipeline's engine."""

from fastbev.nn.engine.layers import Choice
from fastbev.nn.engine.torch_engine import TorchEngine

__all__ = ["Choice", "TorchEngine"]
