"""Making a student: its configuration, and the weights that it takes from its teacher."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastbev.errors import Error
from fastbev.geometry import Rig, checks
from fastbev.nn.bevformer import wrappers
from fastbev.nn.bevformer.wrappers import ImportedBEVFormer, ReducedBEVFormer, SlimReducedConfig
from fastbev.nn.config import ConvConfig, DecoderConfig, EncoderConfig, ModelConfig, ProjectConfig
from fastbev.nn.conv_model import ConvModel
from fastbev.nn.deploy import float32_copy
from fastbev.nn.detection import at_cells
from fastbev.nn.interface import Model
from fastbev.nn.layers import resized
from fastbev.nn.models import build_model, own_backbone
from fastbev.nn.slim_decoder import HEAD_PARTS, SlimHeads
from fastbev.train.batches import Batch, run_on
from fastbev.train.optimiser import placed
from fastbev.train.slim.pca import (
    Analysis,
    bases,
    best_channels,
    bev_width,
    cell_weights,
    groups_for,
)

Replace = Literal["heads", "all"]

_REAL_INPUT = {"width": 704, "height": 256}  # for a teacher that takes whole images

_CELLS = 2048  # sampled in each frame
_CLIPPED = 0.002  # the share of a component's values that its ReLU may cut off
_RIDGE = 1e-3  # of the mean variance of a layer's inputs
# A teacher's layers, before their activations.
_DETECTION = "decoder.smooth.1.1", "decoder.detection.1", "detection.mix.1", "detection.predict"
_SEGMENTATION = "decoder.segmentation.1", "segmentation.body", "segmentation.classifier"


@torch.no_grad()
def make_student(
    teacher: Model,
    analysis: Analysis,
    replace: Replace = "heads",
    cells: int | None = None,
    width: int | None = None,
    rig: Rig | None = None,
) -> Model:
    """Builds a student from its teacher.

    On the teacher's device, in evaluation mode, and ready for `Distillation`.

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
    placed(student, device).eval()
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
        config = wrappers.SlimImportedConfig(**settings).replace(cells=cells)
        return wrappers.SlimImportedBEVFormer(config)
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


@torch.no_grad()
def start_heads(
    student: SlimHeads, teacher: Model, covariance: Tensor, batches: Sequence[Batch]
) -> None:
    """First weights for the heads: the PCA's bases, then least squares, layer by layer.

    Both are in evaluation mode, and the teacher is folded. `covariance` is the student's BEV's.
    Where the teacher has slim heads too, each later layer imitates the most telling channels of
    its counterpart, from what the student's own layers before it give.
    """
    imitates = isinstance(teacher, SlimHeads) and (
        teacher.config.decoder.width >= student.config.decoder.width
    )
    layers = _DETECTION + (_SEGMENTATION if student.map_classes else ()) if imitates else ()
    sample = _Sample(teacher, batches, student.grid.shape[1:], layers)
    maps = _start_reduction(student, covariance, batches, sample)
    if not imitates:
        return
    part: Any = student.get_submodule
    nn.init.dirac_(part("decoder.smooth.0").weight, student.config.decoder.width)
    smooth = sample.imitate(part("decoder.smooth.1"), maps, _DETECTION[0])
    maps = sample.imitate(student.decoder.detection, smooth, _DETECTION[1])
    maps = sample.imitate(student.detection.mix, maps, *_DETECTION[2:])
    sample.predict(student.detection.predict, maps, _DETECTION[3])
    student.detection.scale.copy_(teacher.get_parameter("detection.scale"))
    if student.map_classes:
        maps = sample.imitate(part("decoder.segmentation"), smooth, _SEGMENTATION[0])
        maps = _start_branches(part("segmentation.body"), maps, sample)
        sample.predict(part("segmentation.classifier"), maps, _SEGMENTATION[2])


class _Sample:
    """Cells of the student's grid, half of them near objects, and the teacher's values there."""

    def __init__(
        self, teacher: Model, batches: Sequence[Batch], shape: Sequence[int], layers: Sequence[str]
    ) -> None:
        self._cells: list[Tensor] = []
        values: dict[str, list[Tensor]] = {name: [] for name in layers}
        generator, maps = torch.Generator().manual_seed(0), {}

        def keep(name: str, _module: nn.Module, _inputs: object, result: Tensor) -> None:
            maps[name] = resized(result, shape).clone()  # its ReLU works in place

        with ExitStack() as hooks:
            for name in layers:
                hook = teacher.get_submodule(name).register_forward_hook(partial(keep, name))
                hooks.enter_context(hook)
            for batch in batches:
                weights = cell_weights(teacher.decode(run_on(batch, teacher)), teacher.grid, shape)
                cells = weights.flatten(1).cpu().multinomial(_CELLS, True, generator=generator)
                self._cells.append(cells.to(weights.device))
                for name in layers:
                    values[name].append(at_cells(maps.pop(name), self._cells[-1]).flatten(0, 1))
        self._values = {name: torch.cat(rows).double() for name, rows in values.items()}

    def of(self, maps: Sequence[Tensor], size: int = 1) -> Tensor:
        """What a filter of this size reads at each cell: (cells, size * size * C), in float64."""
        rows = []
        for each, cells in zip(maps, self._cells, strict=True):
            columns, steps = each.shape[3], torch.arange(size, device=cells.device)
            corners = cells + cells // columns * (size - 1)
            taps = (steps[:, None] * (columns + size - 1) + steps).flatten()
            padded = functional.pad(each, (size // 2,) * 4)
            rows.append(at_cells(padded, corners[..., None] + taps).flatten(2).flatten(0, 1))
        return torch.cat(rows).double()

    def chosen(self, layer: str, count: int, reader: str | None = None) -> Tensor:
        """The channels of a layer that tell most of it, or of the layer that reads it."""
        values = self._values[layer]
        known, candidates = values.relu(), None
        if reader is not None:
            known, candidates = torch.cat([known, self._values[reader]], 1), values.shape[1]
        best = best_channels(known.T.cov().cpu(), count, candidates)
        return values[:, best.to(values.device)]

    def imitate(
        self, unit: Any, maps: Sequence[Tensor], layer: str, reader: str | None = None
    ) -> list[Tensor]:
        """Fits a ConvNorm, and gives its results."""
        conv, norm, _ = unit
        self.fit(conv, norm, maps, self.chosen(layer, conv.out_channels, reader))
        return [unit(each) for each in maps]

    def fit(self, conv: Any, norm: Any, maps: Sequence[Tensor], wanted: Tensor) -> None:
        weight, bias = _least_squares(self.of(maps, conv.kernel_size[0]), wanted)
        # Filters of about the usual length, which the learning rate is chosen for.
        gain = weight.norm(dim=1).clamp(min=1e-6)
        filters = (weight / gain[:, None]).unflatten(1, (*conv.kernel_size, -1))
        conv.weight.copy_(filters.movedim(-1, 1))
        _make_affine(norm, [conv(each) for each in maps], gain, bias)

    def predict(self, conv: Any, maps: Sequence[Tensor], layer: str) -> None:
        weight, bias = _least_squares(self.of(maps), self._values[layer])
        conv.weight[: conv.used, :, 0, 0], conv.bias[: conv.used] = weight, bias


def _start_reduction(
    student: Any, covariance: Tensor, batches: Sequence[Batch], sample: _Sample
) -> list[Tensor]:
    """Each component has its longer tail upwards, and is lifted clear of the ReLU."""
    conv, norm, _ = student.decoder.reduce
    groups, shape = conv.groups, student.grid.shape[1:]
    rows = bases(covariance, conv.out_channels, groups)
    rows = rows.view(-1, groups, groups, conv.weight.shape[1])
    conv.weight.copy_(rows.diagonal(dim1=1, dim2=2).permute(2, 0, 1).reshape(conv.weight.shape))
    maps = [conv(resized(run_on(each, student, student.encode).bev, shape)) for each in batches]
    values = sample.of(maps)
    ordered, clipped = values.sort(0).values, int(_CLIPPED * len(values))
    low, middle, high = ordered[clipped], ordered[len(values) // 2], ordered[-1 - clipped]
    upright, gain = middle - low <= high - middle, 1 / values.std(0).clamp(min=1e-3)
    floor = torch.where(upright, low, -high)
    signs = torch.where(upright, 1.0, -1.0).to(conv.weight)[:, None, None]
    conv.weight.mul_(signs[..., None])
    maps = [each * signs for each in maps]
    _make_affine(norm, maps, gain, -floor * gain)
    return [norm(each).relu_() for each in maps]


def _start_branches(body: Any, maps: Sequence[Tensor], sample: _Sample) -> list[Tensor]:
    """The 3x3 does the work beside the identity, and the other branches start at zero."""
    wanted = sample.chosen(_SEGMENTATION[1], body.dense.out_channels, _SEGMENTATION[2])
    sample.fit(body.dense, body.dense_norm, maps, wanted - sample.of(maps))
    body.point.weight.zero_()
    body.narrow_norm.weight.zero_()
    _make_affine(body.narrow_norm, [body.narrow(body.widen(each)) for each in maps], 0.0, 0.0)
    _make_affine(body.norm, [body.dense_norm(body.dense(each)) + each for each in maps], 1.0, 0.0)
    return [body(each).relu_() for each in maps]


def _least_squares(inputs: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The weight (outputs, inputs) and bias."""
    centred = inputs - inputs.mean(0)
    gram, shared = (centred.T @ centred).cpu(), (centred.T @ wanted).cpu()
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-9)
    weight = torch.linalg.solve(gram, shared).T.to(inputs.device)
    return weight, wanted.mean(0) - weight @ inputs.mean(0)


def _make_affine(
    norm: Any, inputs: Sequence[Tensor], gain: Tensor | float, bias: Tensor | float
) -> None:
    """Makes a BatchNorm give `gain * x + bias`, in training too, on inputs like these."""
    parts = [torch.var_mean(each, (0, 2, 3), correction=0) for each in inputs]
    variances, means = (torch.stack(each) for each in zip(*parts, strict=True))
    norm.running_mean.copy_(means.mean(0))
    norm.running_var.copy_(variances.mean(0) + means.var(0, correction=0))
    norm.weight.copy_(gain * (norm.running_var + norm.eps).sqrt())
    norm.bias.copy_(gain * norm.running_mean + bias)
