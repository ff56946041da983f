"""Training a model from a recipe."""

import contextlib
import json
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from torch import Tensor, nn

from fastbev import files
from fastbev.compiler.capture import capture
from fastbev.compiler.fold import folded
from fastbev.compiler.stages import cut, with_stages
from fastbev.compiler.write_onnx import onnx_bytes
from fastbev.data import Dataset
from fastbev.data.layouts import Source, among, require_among
from fastbev.errors import Error
from fastbev.evaluate.scoring import score
from fastbev.geometry import builtin_rig, checks
from fastbev.metrics import report
from fastbev.nn.config import InputConfig, ModelConfig
from fastbev.nn.interface import Model
from fastbev.nn.layers import copied
from fastbev.nn.models import build_model, open_model, own_backbone
from fastbev.nn.presets import config_from
from fastbev.nn.timm_backbones import TimmBackbone, reason
from fastbev.nn.weights import with_weights
from fastbev.train import provenance
from fastbev.train.batches import (
    Batches,
    MixedBatches,
    Objective,
    Share,
    SimulatorBatches,
    compiled_as_in,
    given_source,
    has_histories,
    open_source,
    too_slow,
    training_source,
    without_history,
)
from fastbev.train.loop import STATE, Loop, Outcome, alone_in, launcher, saved_configuration
from fastbev.train.provenance import as_now, predates_crops, run_settings
from fastbev.train.recipe import Borrowing, Recipe
from fastbev.train.stored_batches import DatasetBatches

MODEL, SCORES = "model.safetensors", "scores.json"
_RENAME = ". data.rename gives them the model's names"

_TOLERANCE = 1e-3  # of a map's largest value


def fit(
    recipe: Recipe,
    folder: files.PathLike,
    device: str = "cpu",
    devices: int = 1,
    nodes: int = 1,
    *,
    data: Dataset | None = None,
    validation: Dataset | None = None,
    backbone: torch.nn.Module | None = None,
) -> Outcome:
    """Trains into `folder`, going on from any state there. `devices` is the processes a machine.

    `data` and `validation` replace the recipe's, and so does a `backbone` of your own, of which a
    copy is trained.
    Lightning starts the other processes by running this program's command line again.
    """
    fabric = launcher(device, devices, nodes)
    if data is not None:
        recipe, source = recipe.replace(data=None), given_source("data", data)
    elif recipe.data is not None:
        source = training_source(recipe.data, builtin_rig(), torch.device(device))
    else:
        raise Error("the setting data is missing")
    torch.manual_seed(recipe.seed)
    saved = saved_configuration(Path(folder, STATE))
    model = starting_model(recipe, source, resuming=Path(folder, STATE).exists(), backbone=backbone)
    if predates_crops(saved):
        model = build_model(model.config.updated({"input": {"crop": "bottom"}}), pretrained=False)
    untaught = _why_no_history(model, recipe, source)
    if untaught and not saved.get("history_seconds"):
        model = without_history(model)  # else only its file loses it, so that the state still fits
    if backbone is not None or isinstance(model.get_submodule("backbone"), TimmBackbone):
        rehearse(model.get_submodule("backbone"), model.config.input)
    held_back = None if validation is None else given_source("validation", validation)
    _claim(Path(folder))
    with alone_in(Path(folder)) if fabric.is_global_zero else contextlib.nullcontext():
        fabric.launch()
        run = _Run(recipe, Path(folder), fabric, source, held_back, model, not untaught)
        if untaught:
            run.console.print(f"{untaught}, so the model takes none", markup=False, soft_wrap=True)
        return run.train()


def _why_no_history(model: Model, recipe: Recipe, source: Source) -> str | None:
    if not (seconds := model.history_seconds):
        return None
    if recipe.augmentation.without_history == 1:
        return "augmentation.without_history gives no frame a history"
    slow = source.dataset is not None and not has_histories(source.dataset, seconds)
    return too_slow(source.name, seconds) if slow else None


def starting_model(
    recipe: Recipe, source: Source, resuming: bool, backbone: torch.nn.Module | None = None
) -> Model:
    """The data gives the rig and classes that the recipe does not."""
    frame = None if source.dataset is None else source.dataset[0]
    if recipe.start_from:
        model = open_model(recipe.start_from, backbone=backbone)
        if not isinstance(model.config, ModelConfig):
            raise Error(f"{recipe.start_from} is a published BEVFormer, which can only be scored")
        if frame is None:
            return model
        # It learns the data's rig, so that is the one that it must accept afterwards.
        config = model.config.updated({"rig": frame.mounted_rig})
        moved = build_model(config, own_backbone(model), pretrained=False)
        try:
            moved.load_state_dict(model.state_dict())
        except RuntimeError:
            counts = f"{len(model.rig)} cameras, but {source.name} has {len(moved.rig)}"
            raise Error(f"{recipe.start_from} has weights for {counts}") from None
        return moved
    settings = {"preset": recipe.model} if isinstance(recipe.model, str) else recipe.model
    if frame is not None:
        names = {"classes": tuple(dict.fromkeys(source.classes)), "map_classes": source.map_classes}
        settings = names | {"rig": frame.mounted_rig} | settings
    with checks.about("model"):
        config = config_from(settings)
    model = build_model(config, copied(backbone), pretrained=not resuming)
    if frame is not None:
        try:
            model.input_rig(frame.mounted_rig)
        except Error as error:
            problem = str(error).partition(". Weights")[0]  # whose advice is for a trained model
            advice = "Leave model.rig out, and the data gives the rig"
            raise Error(f"{source.subject(frame.name)}: {problem}. {advice}") from None
    if recipe.borrow and not resuming:
        _borrow(model, recipe.borrow)
    return model


def _borrow(model: Model, borrowing: Borrowing) -> None:
    places = model.state_dict()
    offered = open_model(borrowing.model, backbone=own_backbone(model), required=False).state_dict()
    fit = {k: v for k, v in offered.items() if k in places and places[k].shape == v.shape}
    for stage in borrowing.stages:
        if not (weights := {k: v for k, v in fit.items() if k.startswith(f"{stage}.")}):
            raise Error(f"{borrowing.model} has no weights that fit a stage {checks.shown(stage)}")
        model.load_state_dict(weights, strict=False)


def batches_for(
    model: Model, source: Source, recipe: Recipe, device: torch.device, share: Share
) -> Batches:
    require_among(model.classes, source.classes, source.name, _RENAME)
    require_among(model.map_classes, source.map_classes, f"the map of {source.name}", _RENAME)
    if source.dataset is None:
        return SimulatorBatches(model, recipe, device, share, [model.grid], source)
    if not recipe.simulated:
        return DatasetBatches(model, source, source.dataset, recipe, share)
    rendered = recipe.replace(batch=recipe.simulated)
    simulated = SimulatorBatches(model, rendered, device, share, [model.grid])
    if recipe.simulated == recipe.batch:
        return simulated
    stored = recipe.replace(batch=recipe.batch - recipe.simulated, simulated=0)
    return MixedBatches(DatasetBatches(model, source, source.dataset, stored, share), simulated)


def _freeze(model: Model, recipe: Recipe) -> list[torch.nn.Module]:
    """Gives the parts whose BatchNorm keeps its statistics."""
    parts = dict(model.named_modules())
    for name in recipe.freeze:
        if not name or name not in parts:
            stages = ", ".join(model.stages())
            raise Error(
                f"freeze: the model has no part {checks.shown(name)}, only {stages} and theirs"
            )
        parts[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise Error("freeze leaves nothing to train")
    tuned = ["backbone"] if recipe.optimiser.backbone_rate else []
    return [parts[name] for name in (*recipe.freeze, *tuned)]


def _claim(folder: Path) -> None:
    for name in (MODEL, SCORES):
        if (folder / name).exists() and not (folder / STATE).exists():
            raise Error(f"{folder / name} has no {STATE} beside it: remove it, or change -o")
    files.make_folder(folder)


class _Run(Loop):
    def __init__(
        self,
        recipe: Recipe,
        folder: Path,
        fabric: Fabric,
        source: Source,
        held_back: Source | None,
        model: Model,
        keeps_history: bool,
    ) -> None:
        self._keeps_history = keeps_history
        self.model, device = model, fabric.device
        share = Share(fabric.global_rank, fabric.world_size)
        batches = batches_for(model, source, recipe, device, share)
        if held_back is None and recipe.validation:
            held_back = open_source(recipe.validation, model.rig, device)
        self.validation = held_back
        if held_back and held_back.classes and not among(model.classes, held_back.classes):
            advice = ". validation.rename gives them the model's names"  # now, not at the end
            require_among(model.classes, held_back.classes, held_back.name, advice)
        origin = recipe.borrow.model if recipe.borrow else recipe.start_from
        self.simulator_only = (source.simulated or recipe.simulated == recipe.batch) and (
            not origin or provenance.knows_only_the_simulator(origin)
        )
        settings = run_settings(recipe, model, source, fabric.world_size)
        bfloat16, settled = recipe.machine.bfloat16(device), _freeze(model, recipe)
        objective = Objective(model, bfloat16, settled=settled, either_way=recipe.either_way)
        super().__init__(objective, objective, batches, recipe, folder, fabric, settings)

    def _as_now(self, saved: dict[str, Any]) -> dict[str, Any]:
        return as_now(saved, self.settings, type(self.model.config))

    def _keep(self) -> None:
        model = self.model if self._keeps_history else without_history(self.model)
        provenance.save_trained(model, self.folder / MODEL, self.simulator_only)

    def _validate(self) -> None:
        if not (self.validation and self.fabric.is_global_zero):
            return
        # Rigs vary within a data set, and a refusal here would cost the run.
        scored = score(
            self.model.eval(),
            self.validation,
            device=str(self.fabric.device),
            frames=self.recipe.validation_frames,
            classes=among(self.model.classes, self.validation.classes),
            any_rig=True,
            compiled=compiled_as_in(self.recipe, self.model, self.fabric.device),
        )
        self._trained.train()
        scores = scored.evaluation.scores()
        figures = {f"validation/{name}": value for name, value in scores.figures().items()}
        self.events.add(figures, self.position.steps)
        self.scores = report.as_dict(scored, self.validation, self.simulator_only)
        files.write_atomically(self.folder / SCORES, json.dumps(self.scores, indent=2).encode())
        line = report.one_line(scores, self.validation.simulated)
        self.console.print(f"step {self.position.steps}: {line}", markup=False, soft_wrap=True)


def rehearse(backbone: nn.Module, size: InputConfig) -> None:
    """Tries on a stranger's backbone, untrained, all that a trained model goes through.

    Refuses a backbone that would fail later, and freezes the weights that no map depends on.
    """
    shape = 2, 3, size.height, size.width
    images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    doing = "run"
    name = backbone.name if isinstance(backbone, TimmBackbone) else type(backbone).__name__
    try:
        with torch.no_grad():
            expected = backbone.eval()(images)
        doing, own = "reopened", copied(backbone)
        if isinstance(backbone, TimmBackbone):
            own = with_weights(lambda: TimmBackbone(name, *shape[2:]), backbone.state_dict())
        doing = "exported"
        _require_same_when_exported(own, images, expected)
        doing = "trained"
        torch.stack([each.mean() for each in own.train()(images)]).sum().backward()  # type: ignore[no-untyped-call]
    except Exception as error:  # a stranger's module may raise anything
        why = str(error) if isinstance(error, Error) else reason(error)
        raise Error(f"the backbone {name} cannot be {doing} ({why}): choose another") from error
    for weight, tried in zip(backbone.train().parameters(), own.parameters(), strict=True):
        weight.requires_grad_(tried.grad is not None)  # DDP waits for every gradient


def _require_same_when_exported(backbone: nn.Module, images: Tensor, maps: list[Tensor]) -> None:
    import onnxruntime  # type: ignore[import-untyped]

    def traced(tracer: Any) -> dict[str, Any]:
        given = tracer.given("preprocess", "images", tuple(images.shape))
        return {f"map{n}": each for n, each in enumerate(backbone(given))}

    graph = onnx_bytes(cut(folded(with_stages(capture(backbone, traced)))).graph("image"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    for own, wanted in zip(session.run(None, {"images": images.numpy()}), maps, strict=True):
        if not (torch.from_numpy(own) - wanted).abs().max() <= _TOLERANCE * wanted.abs().max():
            raise Error("its maps change")
