"""Deploying a model of any kind, and telling one model from another."""

import copy
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastbev.errors import Error
from fastbev.geometry import Rig, checks
from fastbev.nn.bevformer.imported import ImportedBEVFormer
from fastbev.nn.bevformer.reduced import ReducedBEVFormer
from fastbev.nn.conv_model import ConvModel
from fastbev.nn.deploy.bevformer import deploy_bevformer
from fastbev.nn.deploy.conv import deploy_conv
from fastbev.nn.deploy.parts import Deployment
from fastbev.nn.interface import Model, TrainableModel

PRECISIONS = {"float16": torch.float16, "float32": torch.float32}


def deploy(model: Model, rig: Rig | None = None, precision: str = "float32") -> Deployment:
    """For raw images of `rig`, which by default is the model's own. It is not held to that here.

    The graphs are on the model's device. The references need a `float32_copy`.
    """
    if precision not in PRECISIONS:
        raise Error(f"precision is {checks.shown(precision)}, expected {' or '.join(PRECISIONS)}")
    if rig is None:
        rig = model.config.rig.build() if isinstance(model, TrainableModel) else model.rig
    names = model.input_rig(rig, any_rig=True).names
    rig = Rig(rig[name] for name in names)
    if isinstance(model, ConvModel):
        return deploy_conv(model, rig, PRECISIONS[precision])
    if isinstance(model, ImportedBEVFormer | ReducedBEVFormer):
        return deploy_bevformer(model, rig, PRECISIONS[precision])
    raise Error(f"a {type(model).__name__} cannot be deployed: expected one of fastbev's models")


def float32_copy(model: Model, device: torch.device | str = "cpu") -> Model:
    """In evaluation mode."""
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if not isinstance(model, Model):
        raise Error(f"model is of type {type(model).__name__}, expected a Model from open_model")
    return copy.deepcopy(model).to(device, torch.float32).eval().requires_grad_(False)


def weights_digest(model: Model) -> str:
    """SHA-256 of the settings and the weights in float32, wherever and however those are held."""
    digest = hashlib.sha256(model.config.model_dump_json(exclude_defaults=True).encode())
    for name, weight in sorted(model.state_dict().items()):
        if weight.is_floating_point():
            digest.update(name.encode())
            digest.update(weight.to("cpu", torch.float32).contiguous().numpy().tobytes())
    return digest.hexdigest()


@contextmanager
def true_float32(benchmark: bool = False) -> Iterator[None]:
    """No TF32, which rounds as float16 does. With `benchmark`, cuDNN times its algorithms."""
    matmul = torch.backends.cuda.matmul
    allowed, matmul.allow_tf32 = matmul.allow_tf32, False
    try:
        with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark, allow_tf32=False):
            yield
    finally:
        matmul.allow_tf32 = allowed
