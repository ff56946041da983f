"""Named configurations, and the YAML files that change them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastbev import files
from fastbev.data import nuscenes
from fastbev.errors import Error
from fastbev.geometry import Rig, checks, plain_yaml
from fastbev.nn.config import RESNETS, ConvConfig, ModelConfig, ReducedBEVFormerConfig
from fastbev.nn.timm_backbones import published

FORMAT = 1
MAX_FILE_BYTES = 256 << 10

_TINY = ConvConfig()

PRESETS: dict[str, ModelConfig] = {
    "tiny": _TINY,
    "slim": _TINY.updated(
        {
            "classes": nuscenes.CLASSES,
            "map_classes": ("drivable",),
            "input": {"width": 704, "height": 256},
            "backbone": {"name": "resnet18", "pretrained": "timm/resnet18.a1_in1k"},
            "neck_width": 128,
            "project": {"channels": 64, "heights": (0.0, 0.6, 1.2, 2.0), "fine": False},
            "splat": None,
            "grid": {"cells": 200},
            "encoder": {"widths": (128, 192, 256), "out_width": 256},
            "detections": 500,
        }
    ),
    # Its encoder, decoder and heads have the demo's shapes, so that they can start from it.
    "street": _TINY.updated(
        {
            "classes": ("car", "truck", "bus", "motorcycle", "bicycle", "pedestrian"),
            "map_classes": ("drivable",),
            "input": {"width": 704, "height": 256},
            "backbone": {"name": "resnet50", "pretrained": "facebook/detr-resnet-50"},
            "neck_width": 128,
            "neck_blocks": 2,
            "dropout": 0.1,
            "project": {"fine": False},
            "splat": {"from_size": True, "headings": True},
            "encoder": {"out_width": 256},
            "decoder": {"activation": "relu", "spatial_mask": False},
            "detections": 300,
        }
    ),
    "wide": _TINY.updated({"encoder": {"out_width": 256}, "decoder": {"width": 256, "groups": 1}}),
    "bevformer": ReducedBEVFormerConfig(),
}

# Each changes one choice of a convolutional model: `config.updated(ABLATIONS[name])`.
ABLATIONS: Mapping[str, Mapping[str, Any]] = {
    "200_cells": {"grid": {"cells": 200}},
    "no_upsampling": {"decoder": {"upsample": False}},
    "no_spatial_mask": {"decoder": {"spatial_mask": False}},
    "joint_centreness": {"decoder": {"separate_centreness": False}},
    "grouped_supervision": {"decoder": {"grouped_supervision": True}},
    "single_branch": {"decoder": {"multi_branch": False}},
    "rich_segmentation": {"decoder": {"rich_segmentation": True}},
}


def config_from(settings: object, folder: files.PathLike = ".") -> ModelConfig:
    """From a preset's name, or a mapping of `preset` and changes. Paths start at `folder`."""
    if isinstance(settings, str):
        settings = {"preset": settings}
    if not isinstance(settings, Mapping):
        raise Error(f"the model is {checks.shown(settings)}, expected settings or a preset's name")
    changes = dict(settings)
    if (found := changes.pop("format", FORMAT)) not in (FORMAT, str(FORMAT)):
        raise Error(f"its format is {checks.shown(found)}, but this fastbev reads {FORMAT}")
    reduced = str(changes.get("kind")).lower() == "reduced_bevformer"
    name = changes.pop("preset", "bevformer" if reduced else "tiny")
    if not isinstance(name, str) or name.lower() not in PRESETS:
        raise Error(f"preset is {checks.shown(name)}, expected one of {', '.join(PRESETS)}")
    if isinstance(changes.get("rig"), str):
        changes["rig"] = Rig.load(Path(folder, changes["rig"]))
    config = _with_timm_weights(PRESETS[name.lower()].updated(changes), changes)
    weights = config.backbone.pretrained
    if weights and Path(folder, weights).exists():
        return config.updated({"backbone": {"pretrained": str(Path(folder, weights))}})
    return config


def _with_timm_weights(config: ModelConfig, changes: Mapping[str, Any]) -> ModelConfig:
    """Fills in what `changes` leave open: the weights that a tag names, and their input levels."""
    given, levels = changes.get("backbone"), changes.get("input", {})
    if not (isinstance(given, Mapping) and "name" in given and isinstance(levels, Mapping)):
        return config
    name, weights = config.backbone.name, config.backbone.pretrained
    architecture, _, tag = name.partition(".")
    if tag and "pretrained" not in given:
        weights = f"timm/{name}"
    config = config.updated({"backbone": {"name": architecture, "pretrained": weights}})
    if not weights or architecture in ("small", "custom") or name in RESNETS:
        return config
    on_hub = weights.removeprefix("timm/")
    record = published(on_hub if weights.startswith(f"timm/{architecture}.") else name)
    found = {key: [round(255 * v, 4) for v in getattr(record, key)] for key in ("mean", "std")}
    return config.updated({"input": found | dict(levels)})


def load_config(path: files.PathLike) -> ModelConfig:
    """Reads a YAML file of `preset` and the settings that differ from it."""
    text = files.read_text(path, MAX_FILE_BYTES)
    with checks.about(str(path)):
        return config_from(plain_yaml.parse(text), Path(path).parent)
