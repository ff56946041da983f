"""PyTorch as a pipeline's engine."""

from fastbev.nn.engine.torch_engine import TorchEngine
from fastbev.nn.engine.tuning import Choice

__all__ = ["Choice", "TorchEngine"]
