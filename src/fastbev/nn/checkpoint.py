"""Model files: safetensors whose metadata holds a format version and the configuration."""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import safetensors
import safetensors.torch
from torch import nn

from fastbev.errors import Error
from fastbev.files import PathLike, write_atomically
from fastbev.geometry import checks
from fastbev.metrics.report import SIMULATOR_ONLY
from fastbev.nn.bevformer import wrappers
from fastbev.nn.bevformer.config import BEVFormerConfig
from fastbev.nn.bevformer.model import BEVFormer
from fastbev.nn.bevformer.wrappers import ReducedBEVFormer, SlimImportedConfig, SlimReducedConfig
from fastbev.nn.config import ConvConfig, ModelConfig, ReducedBEVFormerConfig
from fastbev.nn.conv_model import ConvModel
from fastbev.nn.deploy import digest_of, weights_digest
from fastbev.nn.interface import Model
from fastbev.nn.layers import copied
from fastbev.nn.quant import Int8Model
from fastbev.nn.quant.model import migrated, opened, packed, unpacked
from fastbev.nn.settings import Settings
from fastbev.nn.weights import fitting, with_weights

FORMAT, INT8_FORMAT, _RELEASED_INT8 = 1, "int8-2", "int8-1"
_METADATA_KEY, WARNING_KEY = "fastbev", "warning"

# By the `kind` of a configuration. A model takes its configuration, and keeps it as `config`.
KINDS: dict[str, tuple[type[Settings], Callable[..., Any]]] = {
    "bevformer": (BEVFormerConfig, BEVFormer),
    "conv": (ConvConfig, ConvModel),
    "reduced_bevformer": (ReducedBEVFormerConfig, ReducedBEVFormer),
    "slim_bevformer": (SlimImportedConfig, wrappers.SlimImportedBEVFormer),
    "slim_reduced_bevformer": (SlimReducedConfig, wrappers.SlimReducedBEVFormer),
}


def save_model(model: nn.Module, path: PathLike) -> None:
    """Writes a model whole, and only if it would load again.

    The weights keep their precision, and the file keeps the model's `simulator_only` mark.
    An INT8 model's are rounded, as its graphs' are.
    """
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper renames the weights
    config = getattr(model, "config", None)
    plain: Any = model.outline if isinstance(model, Int8Model) else model
    if not isinstance(config, Settings) or (type(config), type(plain)) not in KINDS.values():
        raise Error(f"cannot save this {type(model).__name__}: expected a whole fastbev model")
    custom = [plain.backbone] if _has_custom_backbone(config) else []
    with checks.about(f"{path} was not written, since it would not load"):
        state = packed(model) if isinstance(model, Int8Model) else model.state_dict()
        weights = {name: tensor.detach().cpu().contiguous() for name, tensor in state.items()}
        check = fitting if plain is model else opened
        check(lambda: type(plain)(config, *copied(custom)), weights)
    version = FORMAT if plain is model else INT8_FORMAT
    header = json.dumps({"format": version, "config": config.model_dump(mode="json")})
    data = safetensors.torch.save(weights, {_METADATA_KEY: header} | mark(model))
    write_atomically(path, _in_one_order(data))


def mark(model: nn.Module) -> dict[str, str]:
    """The warning that goes into every file made from a model, if it needs one."""
    return {WARNING_KEY: SIMULATOR_ONLY} if getattr(model, "simulator_only", False) else {}


def load_model(
    path: PathLike, backbone: nn.Module | None = None, required: bool = True
) -> nn.Module:
    """The model in a file, on the CPU, in float32 and in evaluation mode.

    A file holds no code, so one with a custom backbone needs such a module to put its weights in.
    Unless it is `required`, a file with a built-in backbone ignores that module.
    """
    try:
        with open(path, "rb"), safetensors.safe_open(os.fspath(path), "pt") as file:
            metadata = file.metadata() or {}
            with checks.about(str(path)):
                config, build, version = _described(metadata)
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    except safetensors.SafetensorError:
        raise Error(
            f"{path} is damaged, or not a fastbev model (`fastbev import` converts a .pth)"
        ) from None
    with checks.about(str(path)):
        if backbone is not None and not _has_custom_backbone(config):
            if required:
                raise Error("its backbone is built in: pass no `backbone`")
            backbone = None
        custom = [] if backbone is None else [backbone]
        read: Any = {INT8_FORMAT: opened, _RELEASED_INT8: migrated}.get(str(version), with_weights)
        model: nn.Module = read(lambda: build(config, *copied(custom)), weights)
    if isinstance(model, Int8Model) and version == _RELEASED_INT8:  # so that its bundles know it
        model.released_digests = {weights_digest(model): digest_of(model, unpacked(weights))}
    if isinstance(model, Model):
        model.simulator_only = metadata.get(WARNING_KEY) == SIMULATOR_ONLY
    return model


def _in_one_order(data: bytes) -> bytes:
    """safetensors writes metadata in a random order, and equal models should be equal files."""
    size = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + size])
    header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(size)
    return b"".join([len(text).to_bytes(8, "little"), text, memoryview(data)[8 + size :]])


def _has_custom_backbone(config: Settings) -> bool:
    return isinstance(config, ModelConfig) and config.backbone.name == "custom"


def _described(metadata: Mapping[str, str]) -> tuple[Settings, Callable[..., nn.Module], object]:
    try:
        header = json.loads(metadata[_METADATA_KEY])
        if header["format"] not in (FORMAT, INT8_FORMAT, _RELEASED_INT8):
            found = checks.shown(header["format"])
            raise Error(f"its format is {found}, but this fastbev reads {FORMAT}: upgrade it")
        kind = header["config"]["kind"]
        if kind not in KINDS:
            raise Error(f"its kind is {checks.shown(kind)}, expected {' or '.join(KINDS)}")
    except (KeyError, TypeError, RecursionError, json.JSONDecodeError):
        raise Error("it holds no fastbev configuration") from None
    config, build = KINDS[kind]
    if isinstance(stored_input := header["config"].get("input"), dict):
        stored_input.setdefault("crop", "bottom")  # the only one in 0.1.0
    return config(**header["config"]), build, header["format"]
