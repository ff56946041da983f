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
from fastbev.nn.config import ModelConfig
from fastbev.nn.conv_model import ConvModel
from fastbev.nn.deploy.bevformer import deploy_bevformer
from fastbev.nn.deploy.conv import deploy_conv
from fastbev.nn.deploy.parts import Deployment, Quantised
from fastbev.nn.interface import Model, TrainableModel

PRECISIONS = {"float16": torch.float16, "float32": torch.float32}


def precision_for(model: Model, precision: str | None = None) -> str:
    """By default float16. An INT8 model has one precision, and no other model has that."""
    if isinstance(model, Quantised):
        if precision not in (None, "int8"):
            raise Error(f"precision is {checks.shown(precision)}, but an INT8 model needs int8")
        return "int8"
    if precision == "int8":
        raise Error("precision is int8, which needs an INT8 model: `fastbev slim` makes one")
    if precision is not None and precision not in PRECISIONS:
        raise Error(f"precision is {checks.shown(precision)}, expected {' or '.join(PRECISIONS)}")
    return precision or "float16"


def deploy(model: Model, rig: Rig | None = None, precision: str | None = None) -> Deployment:
    """For raw images of `rig`, which by default is the model's own. It is not held to that here.

    The graphs are on the model's device. The references need a `float32_copy`. The precision is
    by default float32, or int8 for an INT8 model.
    """
    if isinstance(model, Quantised):
        precision_for(model, precision)
        return model.deployment(rig)
    precision = precision_for(model, "float32" if precision is None else precision)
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
    """In evaluation mode. An INT8 model's has the rounded weights."""
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if not isinstance(model, Model):
        raise Error(f"model is of type {type(model).__name__}, expected a Model from open_model")
    model = copy.deepcopy(model).to(device, torch.float32).eval().requires_grad_(False)
    if isinstance(model, Quantised):
        model.freeze()
    return model


def weights_digest(model: Model) -> str:
    """SHA-256 of the settings and the weights in float32, wherever and however those are held."""
    # A bundle of 0.1.0 holds a digest without the crop, which was always the bottom.
    settings = model.config
    if isinstance(settings, ModelConfig) and model.cropping.at_bottom:
        settings = settings.updated({"input": {"crop": "street"}})  # the default, so left out
    digest = hashlib.sha256(settings.model_dump_json(exclude_defaults=True).encode())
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
