"""The engine that a command's options ask for."""

from importlib.util import find_spec

from fastbev.cli.options import Device, EngineName
from fastbev.errors import Error
from fastbev.runtime import Bundle, Engine, OnnxEngine
from fastbev.runtime.bundle import DEMO_BUNDLE
from fastbev.runtime.onnx_engine import has_cuda

DEMO_INT8_MODEL = DEMO_BUNDLE.with_name("int8.safetensors")


def demo_checkpoint() -> str:
    """The shipped model file that the shipped bundle was exported from."""
    return str(DEMO_INT8_MODEL) if Bundle.open("demo").precision == "int8" else "demo"


def engine_for(
    bundle_name: str, device: Device, checkpoint: str | None = None, name: EngineName | None = None
) -> Engine:
    if checkpoint and name == EngineName.onnx:
        raise Error("--checkpoint is for the PyTorch engine: leave it out, or --engine onnx")
    on_gpu = device == Device.cuda and find_spec("torch")
    if name is None and (checkpoint or (on_gpu and (bundle_name == "demo" or not has_cuda()))):
        name = EngineName.torch
    if name != EngineName.torch:
        return OnnxEngine()
    from fastbev.nn.engine import TorchEngine  # imports torch
    from fastbev.nn.models import open_model

    if bundle_name == checkpoint == "demo":
        checkpoint = demo_checkpoint()
    return TorchEngine(open_model(checkpoint) if checkpoint else None)
