"""Building a model from a configuration, and opening one by whatever names it."""

import os
from pathlib import Path

from torch import nn

from fastbev.errors import Error
from fastbev.files import PathLike
from fastbev.nn.backbones import load_pretrained, measured_widths
from fastbev.nn.bevformer import VARIANTS, BEVFormer
from fastbev.nn.bevformer.wrappers import ImportedBEVFormer
from fastbev.nn.checkpoint import KINDS, load_model
from fastbev.nn.config import ConvConfig, ModelConfig, ReducedBEVFormerConfig
from fastbev.nn.interface import Model
from fastbev.nn.layers import copied, expect_type
from fastbev.nn.presets import PRESETS, load_config
from fastbev.nn.rigs import require_view_of

DEMO_MODEL = Path(__file__).parents[1] / "demo" / "model.safetensors"
PUBLISHED = {f"bevformer-{name}": config for name, config in VARIANTS.items()}


def build_model(
    config: ModelConfig, backbone: nn.Module | None = None, pretrained: bool = True
) -> Model:
    """A model to train. `pretrained=False` skips the weights that the configuration names.

    Its configuration records the crops, and one that would be blind is refused.
    `backbone` is a module of your own, from (B, 3, H, W) to four maps at strides 4 to 32.
    """
    expect_type("config", config, ConvConfig | ReducedBEVFormerConfig, "a model's configuration")
    config = config.cropped_at(config.tops)
    config.window.require_sight(config.rig.build(), config.tops)
    require_view_of(config.grid.build(), config.rig.build())
    if backbone is not None:
        widths = measured_widths(backbone, config.input.height, config.input.width)
        custom = {"name": "custom", "widths": widths, "pretrained": None}
        config = config.updated({"backbone": custom})
    _, build = KINDS[dict(config)["kind"]]
    model: Model = build(config, backbone)
    if pretrained and config.backbone.pretrained:
        load_pretrained(model.get_submodule("backbone"), config.backbone.pretrained)
    return model


def own_backbone(model: Model) -> nn.Module | None:
    """A copy of the model's backbone, on the CPU, if that is a user's module."""
    if not isinstance(model.config, ModelConfig) or model.config.backbone.name != "custom":
        return None
    return copied(model.get_submodule("backbone")).cpu().requires_grad_()


def open_model(
    name: PathLike,
    untrained: bool = False,
    backbone: nn.Module | None = None,
    *,
    required: bool = True,
) -> Model:
    """A checkpoint or `demo`, on the CPU and in evaluation mode.

    With `untrained`, a preset, a published BEVFormer's name or a YAML file gives random weights.
    """
    text = os.fspath(name)
    if text in PRESETS or text in PUBLISHED or text.lower().endswith((".yaml", ".yml")):
        if not untrained:
            raise Error(f"{text} describes a model but holds no weights: give a checkpoint or demo")
        if text in PUBLISHED:
            return ImportedBEVFormer(BEVFormer(PUBLISHED[text])).eval()
        config = PRESETS[text] if text in PRESETS else load_config(text)
        return build_model(config, backbone, pretrained=False).eval()
    if untrained and text != "demo" and not os.path.exists(text):
        raise Error(f"{text} is neither a file nor one of demo, {', '.join(PRESETS | PUBLISHED)}")
    model = load_model(DEMO_MODEL if text == "demo" else name, backbone, required)
    if isinstance(model, BEVFormer):
        return ImportedBEVFormer(model).eval()
    assert isinstance(model, Model)
    return model
