"""The engine that a command's options ask for."""

from importlib.util import find_spec

from fastbev.cli.options import Device
from fastbev.runtime import Bundle, Engine, OnnxEngine
from fastbev.runtime.bundle import DEMO_BUNDLE

DEMO_INT8_MODEL = DEMO_BUNDLE.with_name("int8.safetensors")


def demo_checkpoint() -> str:
    """The shipped model file that the shipped bundle was exported from."""
    return str(DEMO_INT8_MODEL) if Bundle.open("demo").precision == "int8" else "demo"


def engine_for(bundle_name: str, device: Device, checkpoint: str | None = None) -> Engine:
    # The base install's ONNX Runtime has no CUDA provider, and the demo's checkpoint is at hand.
    if bundle_name == "demo" and device == Device.cuda and find_spec("torch"):
        checkpoint = checkpoint or "demo"
    if bundle_name == checkpoint == "demo":
        checkpoint = demo_checkpoint()
    if checkpoint is None:
        return OnnxEngine()
    from fastbev.nn.engine import TorchEngine  # imports torch
    from fastbev.nn.models import open_model

    return TorchEngine(open_model(checkpoint))
