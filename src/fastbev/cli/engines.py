"""The engine that a command's options ask for."""

from importlib.util import find_spec

from fastbev.cli.options import Device
from fastbev.runtime import Engine, OnnxEngine


def engine_for(bundle_name: str, device: Device, checkpoint: str | None = None) -> Engine:
    # The base install's ONNX Runtime has no CUDA provider, and the demo's checkpoint is at hand.
    if bundle_name == "demo" and device == Device.cuda and find_spec("torch"):
        checkpoint = checkpoint or "demo"
    if checkpoint is None:
        return OnnxEngine()
    from fastbev.nn.engine import TorchEngine  # imports torch
    from fastbev.nn.models import open_model

    return TorchEngine(open_model(checkpoint))
