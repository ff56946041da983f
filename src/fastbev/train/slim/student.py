"""Making a student: its configuration, and the weights that it takes from its teacher."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor

from fastbev.errors import Error
from fastbev.geometry import Rig, checks
from fastbev.nn.bevformer.imported import ImportedBEVFormer
from fastbev.nn.bevformer.reduced import ReducedBEVFormer
from fastbev.nn.bevformer.slim import SlimImportedBEVFormer, SlimImportedConfig, SlimReducedConfig
from fastbev.nn.config import (
    ConvConfig,
    DecoderConfig,
    EncoderConfig,
    ModelConfig,
    ProjectConfig,
)
from fastbev.nn.conv_model import ConvModel
from fastbev.nn.deploy import float32_copy
from fastbev.nn.interface import Model
from fastbev.nn.models import build_model, own_backbone
from fastbev.nn.slim_heads import HEAD_PARTS, SlimHeads
from fastbev.train.slim.features import bev_width
from fastbev.train.slim.pca import Analysis, best_channels, groups_for
from fastbev.train.slim.student_start import start_heads

Replace = Literal["heads", "all"]

_REAL_INPUT = {"width": 704, "height": 256}  # for a teacher that takes whole images


@torch.no_grad()
def make_student(
    teacher: Model,
    analysis: Analysis,
    replace: Replace = "heads",
    cells: int | None = None,
    width: int | None = None,
    rig: Rig | None = None,
) -> Model:
    """On the teacher's device, in evaluation mode, and ready for `Distillation`.

    `cells` counts the student's grid along x, and `width` overrules the analysis.
    `rig` is the data's, for replacing all of an imported BEVFormer, which records none.
    """
    if replace not in get_args(Replace):
        raise Error(f"replace is {checks.shown(replace)}, expected heads or all")
    if not isinstance(teacher, ConvModel | ReducedBEVFormer | ImportedBEVFormer):
        raise Error(f"a {type(teacher).__name__} cannot be slimmed: give a float model")
    if len(analysis.covariance) != bev_width(teacher):
        raise Error("the analysis is of another model's features")
    device, most = next(teacher.parameters()).device, teacher.grid.shape[2]
    cells = most if cells is None else checks.whole("cells", cells, 8, most)
    width = analysis.width if width is None else checks.whole("width", width, 8, 2048)
    teacher = float32_copy(teacher, device).fold()
    with checks.about("the student"):
        if replace == "heads":
            student = _with_new_heads(teacher, cells, width)
        else:
            student = _convolutional(teacher, cells, width, rig)
    student.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    student.simulator_only = teacher.simulator_only

    kept, covariance = _fitting(teacher, student), analysis.covariance
    if replace == "all" and not _same_encoder(teacher, student):
        student.load_state_dict(kept, strict=False)
        return student  # its features are yet to be learned, so the analysis says nothing of them
    if replace == "all":
        chosen = best_channels(covariance, bev_width(student))
        last = teacher.get_submodule("encoder.out").state_dict(prefix="encoder.out.")
        kept |= {name: rows[chosen.to(device)] for name, rows in last.items() if rows.ndim}
        covariance = covariance[chosen][:, chosen]
    student.load_state_dict(kept, strict=False)
    start_heads(student, teacher, covariance, analysis.batches)
    return student


def describe(teacher: Model, student: Model) -> str:
    """What a student took from its teacher, and what it could not."""
    kept = _fitting(teacher, student)
    parts = dict.fromkeys(name.removeprefix("network.").partition(".")[0] for name in kept)
    sizes = {name: weight.numel() for name, weight in student.named_parameters()}
    share = sum(sizes.get(name, 0) for name in kept) / sum(sizes.values())
    text = f"The student takes {share:.0%} of its weights from the teacher ({', '.join(parts)})."
    if isinstance(teacher, ImportedBEVFormer) and isinstance(student, ConvModel):
        backbone = teacher.config.backbone
        if backbone.deformable_stages:
            text += (
                " Its backbone has no deformable convolutions: their filters are kept, but their"
                " offsets and masks are lost, so those stages must be learned again."
            )
        if backbone.stride_on_1x1:
            text += " Its backbone strides in the 3x3 convolutions, not the 1x1."
    return text


def _decoder(teacher: Model, channels: int, width: int) -> DecoderConfig:
    """ReLU fuses with its convolution, and suits INT8 and the DLA."""
    decoder = DecoderConfig(width=width, groups=groups_for(channels), activation="relu")
    if not isinstance(teacher, SlimHeads):
        return decoder
    form = teacher.config.decoder  # so that their maps can be compared
    return decoder.replace(upsample=form.upsample, separate_centreness=form.separate_centreness)


def _with_new_heads(teacher: Model, cells: int, width: int) -> SlimHeads:
    settings: dict[str, Any] = dict(teacher.config)
    settings["decoder"] = _decoder(teacher, bev_width(teacher), width)
    del settings["kind"]
    if isinstance(teacher, ImportedBEVFormer):
        return SlimImportedBEVFormer(SlimImportedConfig(**settings).replace(cells=cells))
    settings["grid"] = teacher.config.grid.replace(cells=cells)
    if not isinstance(teacher, ConvModel):
        return _built(SlimReducedConfig(**settings), teacher)
    if teacher.config.encoder_cells and cells != teacher.config.grid.cells:
        raise Error("its teacher's grid has been made smaller already: slim the original model")
    inner = teacher.config.encoder_grid.cells
    settings["encoder_cells"] = None if inner == cells else inner
    return _built(ConvConfig(**settings), teacher)


def _convolutional(teacher: Model, cells: int, width: int, rig: Rig | None) -> SlimHeads:
    config, encoder = teacher.config, EncoderConfig()
    if isinstance(teacher, ImportedBEVFormer):
        settings = _imported_settings(teacher, rig)
    else:
        settings = {name: getattr(config, name) for name in ModelConfig.model_fields}
    if isinstance(teacher, ConvModel):
        settings |= {"neck_width": config.neck_width, "splat": config.splat}
        settings["project"] = config.project or ProjectConfig()
        encoder = encoder.replace(out_width=min(encoder.out_width, config.encoder.out_width))
    settings |= {"encoder": encoder, "decoder": _decoder(teacher, encoder.out_width, width)}
    settings["grid"] = dict(settings["grid"]) | {"cells": cells}
    return _built(ConvConfig(**settings), teacher)


def _imported_settings(teacher: ImportedBEVFormer, rig: Rig | None) -> dict[str, Any]:
    if rig is None:
        raise Error("an imported BEVFormer records no rig: give the data's as `rig`")
    config = teacher.config
    levels = config.preprocessing.model_dump(include={"order", "mean", "std"})
    return {
        "classes": config.classes,
        "map_classes": (),
        "rig": teacher.input_rig(rig),
        "input": _REAL_INPUT | levels,
        "backbone": {"name": f"resnet{config.backbone.depth}"},
        "grid": {"x": teacher.grid.x, "y": teacher.grid.y},
        "detections": min(config.detections, 2000),
    }


def _built(config: ModelConfig, teacher: Model) -> SlimHeads:
    student = build_model(config, own_backbone(teacher), pretrained=False)
    assert isinstance(student, SlimHeads)
    return student


def _fitting(teacher: Model, student: Model) -> dict[str, Tensor]:
    """The weights of the teacher's trunk that have a place in the student, by their names there."""
    weights, places = teacher.state_dict(), student.state_dict()
    if isinstance(student, ConvModel):
        weights = {name.removeprefix("network."): weight for name, weight in weights.items()}
        if not _same_encoder(teacher, student):  # a layer of another encoder may fit by chance
            weights = {n: w for n, w in weights.items() if not n.startswith("encoder.")}
        if not isinstance(teacher, ConvModel):
            weights = {n: w for n, w in weights.items() if n.startswith("backbone.")}
    return {
        name: weight
        for name, weight in weights.items()
        if name.partition(".")[0] not in HEAD_PARTS
        and name in places
        and places[name].shape == weight.shape
    }


def _same_encoder(teacher: Model, student: Model) -> bool:
    """Whether two convolutional encoders differ in no more than their grids and last layers."""
    if not (isinstance(teacher, ConvModel) and isinstance(student, ConvModel)):
        return False
    ours, theirs = student.config, teacher.config
    narrowed = theirs.encoder.replace(out_width=ours.encoder.out_width)
    return (ours.encoder, ours.project) == (narrowed, theirs.project)
