"""The steps of `fastbev slim`. Each does what is missing of itself and of those before it."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from safetensors import SafetensorError, safe_open

from fastbev import files
from fastbev.errors import Error
from fastbev.export import export_bundle
from fastbev.nn import quant
from fastbev.nn.deploy import weights_digest
from fastbev.nn.interface import Model
from fastbev.nn.models import open_model
from fastbev.nn.reuse import Reuse
from fastbev.runtime import Bundle
from fastbev.train import provenance
from fastbev.train.batches import Batch, compiled_as_in, torch_device
from fastbev.train.loop import STATE, Loop
from fastbev.train.optimiser import placed
from fastbev.train.recipe import DataSettings
from fastbev.train.slim import folder, pca, report, student
from fastbev.train.slim.data import Part, StudentBatches, split
from fastbev.train.slim.distillation import Distillation
from fastbev.train.slim.folder import BUNDLE, FLOAT_MODEL, INT8_MODEL, Record, RunFolder
from fastbev.train.slim.held_back import TEACHER, HeldBack, Judge, Rendered
from fastbev.train.slim.reuse import Tuning, tune_reuse
from fastbev.train.slim.settings import SlimSettings

STEPS = "analyse", "replace", "distil", "fold", "calibrate", "qat", "export", "reuse", "report"
_REPLACED, _CALIBRATED = "steps/replace.safetensors", "steps/calibrate.safetensors"
_EXPORTS = {
    "float_bundle": (FLOAT_MODEL, folder.FLOAT_BUNDLE),
    "int8_bundle": (INT8_MODEL, folder.INT8_BUNDLE),
}
_ANALYSED_BATCHES = 2


class Stopped(Error):
    """A signal ended the training early. The same call goes on from there."""


class Slimming:
    """A run in `folder`, which it has to itself within a `with` block.

    Runs that share one `rendered` render the simulator's held-back frames once between them.
    `say` gets a line as each step ends. `backbone` is for a teacher with one of your own.
    """

    def __init__(
        self,
        model: files.PathLike,
        data: files.PathLike | DataSettings,
        folder: files.PathLike,
        settings: SlimSettings | None = None,
        *,
        validation: files.PathLike | DataSettings | None = None,
        against: files.PathLike | None = None,
        backbone: torch.nn.Module | None = None,
        device: str = "cpu",
        rendered: Rendered | None = None,
        say: Callable[[str], object] = lambda line: None,
    ) -> None:
        self.settings = settings = settings or SlimSettings()
        self.folder, self.device, self._say = RunFolder(folder), torch_device(device), say
        self._teacher, self._data = _float_model(model, backbone, True), _data_settings(data)
        self._against = None if against is None else _float_model(against, backbone, False)
        self._backbone = backbone
        held = None if validation is None else _data_settings(validation)
        self._split = parts = split(self._teacher, self._data, held, settings, self.device)
        if self._against is not None:
            _require_comparable(self._against, self._teacher, parts.held_back)
        self._batches = StudentBatches(parts.training, parts.rig, self.device)
        self._simulator_only = self._teacher.simulator_only and parts.training.source.simulated
        self._names = {
            "teacher": Path(model).name,
            "against": None if against is None else Path(against).name,
            "data": parts.training.source.name,
            "validation": parts.held_back.source.name,
        }
        recipe = settings.recipe(settings.distil, self._data, "analyse")  # which checks them too
        compiled = compiled_as_in(recipe, self._teacher, self.device)
        shared = self.device, settings.any_rig, compiled, rendered or Rendered()
        held_back = HeldBack(parts.held_back, settings.frames, *shared)
        self.judge = Judge(self._teacher, held_back, self.folder, settings)
        self._holding, self._claimed = contextlib.ExitStack(), False

    def __enter__(self) -> "Slimming":
        identity = {
            "teacher": weights_digest(self._teacher)[:16],
            "against": self._against and weights_digest(self._against)[:16],
            "data": self._split.training.identity,
            "validation": self._split.held_back.identity,
        }
        self._holding.enter_context(self.folder.claimed(identity | self.settings.as_dict()))
        self._claimed = True
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._claimed = False
        with self._holding:
            self._holding.callback(self.judge.abandon)
            if failure is None:
                self.judge.finish()

    def until(self, step: str) -> Record | None:
        """The report, if that is the step."""
        require_step(step)
        result: Record | None = getattr(self, step)()
        return result

    def analyse(self) -> None:
        """Measures the teacher, and finds how few channels hold its features' variance."""
        if not self._claimed:  # every other step comes through here
            raise Error("use Slimming in a `with` block, which checks whose folder it is")
        self._step("analyse", lambda: self._analysis.summary())
        self.judge.measure(TEACHER, lambda: self._teacher)
        self.judge.score(TEACHER, lambda: self._teacher)
        if (against := self._against) is not None:
            self.judge.measure("against", lambda: against)
            self.judge.score("against", lambda: against)

    def replace(self) -> None:
        """Makes the student, from the teacher's weights and the analysis."""
        self.analyse()
        self._step("replace", self._replace)
        self.judge.measure("student", partial(self._open, _REPLACED))
        self.judge.score("replace", partial(self._open, _REPLACED))

    def distil(self) -> None:
        self.replace()
        self._step("distil", self._distil)
        self.folder.remove_training("distil")

    def fold(self) -> None:
        """Merges the branches that only training needs. The stored student is always run so."""
        self.distil()
        self._step("fold", self._fold)
        self.judge.score("distil", partial(self._open, FLOAT_MODEL))

    def calibrate(self) -> None:
        """Chooses the INT8 scales, and the layers that stay in float16."""
        self.fold()
        self._step("calibrate", self._calibrate)
        self.judge.score("calibrate", partial(self._open, _CALIBRATED))

    def qat(self) -> None:
        self.calibrate()
        self._step("qat", self._qat)
        self.folder.remove_training("qat")
        self.judge.score("qat", partial(self._open, INT8_MODEL))

    def export(self) -> None:
        """Writes both students as bundles, and scores those on the CPU."""
        self.qat()
        self.judge.start_counting()
        for name, (model, bundle) in _EXPORTS.items():
            self._step(name, partial(self._export, model, bundle), bundle)
            self.judge.score(name, partial(Bundle.open, self.folder.path / bundle))

    def reuse(self) -> None:
        """Writes the final bundle, with temporal reuse if that fits what is left of the budget."""
        self.export()
        self.judge.finish()
        asked = [self.settings.max_loss, self.settings.reuse_frames]
        if self.folder.has("reuse") and self.folder.read("reuse")["asked"] != asked:
            self.folder.forget("reuse")
        self._step("reuse", lambda: self._reuse() | {"asked": asked}, BUNDLE)

    def report(self) -> Record:
        """Writes report.md and report.json, and gives the latter."""
        self.reuse()
        simulated = self._split.held_back.source.simulated
        about = self._names | {"simulated": simulated, "simulator_only": self._simulator_only}
        classes = {"mAP": self._teacher.classes, "IoU": self._teacher.map_classes}
        return report.write(self.folder, about, classes, self.settings)

    def _step(self, name: str, work: Callable[[], Record], result: str | None = None) -> None:
        """It is done again if its `result` has been taken out of the folder."""
        if result and not (self.folder.path / result).exists():
            self.folder.forget(name)
        if not self.folder.has(name):
            started = time.perf_counter()
            self.folder.write(name, work())
            self._say(f"{name}: done in {time.perf_counter() - started:.1f} s")

    @cached_property
    def _analysis(self) -> pca.Analysis:
        count = min(self.settings.sample_batches, _ANALYSED_BATCHES)
        recipe = self.settings.recipe(self.settings.distil, self._data, "analyse")
        teacher = placed(self._teacher, self.device)
        batches = self._batches.sample(teacher, recipe, count)
        return pca.analyse(teacher, batches, self.settings.keep, self.settings.max_width)

    def _replace(self) -> Record:
        settings, teacher = self.settings, placed(self._teacher, self.device)
        analysis, rig = self._analysis, self._split.rig or teacher.rig
        with _seeded(settings.seed):
            model = student.make_student(
                teacher, analysis, settings.replace_, settings.cells, settings.width, rig
            )
        del self._analysis  # which holds batches on the device
        self._save(model, _REPLACED)
        return {"description": student.describe(teacher, model)}

    def _distil(self) -> Record:
        model, shared = self._open(_REPLACED), self.settings.replace_ == "heads"
        facts = self._train("distil", self._teacher, model, shared)
        self._save(model, FLOAT_MODEL)
        return facts

    def _fold(self) -> Record:
        model = self._on_cpu(FLOAT_MODEL)
        before, after = (sum(p.numel() for p in m.parameters()) for m in (model, model.fold()))
        return {"parameters_before": before, "parameters_after": after}

    def _calibrate(self) -> Record:
        model = self._open(FLOAT_MODEL)
        recipe = self.settings.recipe(self.settings.qat, self._data, "calibrate")
        batches = self._batches.sample(model, recipe, self.settings.sample_batches)
        int8, facts = in_int8(model, batches, self.device)
        self._save(int8, _CALIBRATED)
        return facts

    def _qat(self) -> Record:
        model = self._open(_CALIBRATED).requires_grad_()
        if _has_released_layers(self.folder.steps / "qat" / STATE):
            self.folder.remove_training("qat")  # its optimiser's state fits no layer of today's
        facts = self._train("qat", self._open(FLOAT_MODEL).fold(), model, False)
        self._save(model, INT8_MODEL)
        return facts

    def _train(self, name: str, teacher: Model, model: Model, shared: bool) -> Record:
        phase = getattr(self.settings, name)
        recipe = self.settings.recipe(phase, self._data, name)
        labelled, bfloat16 = self._batches.labelled(model), recipe.machine.bfloat16(self.device)
        teacher = placed(teacher, self.device)
        with _seeded(recipe.seed):
            objective = Distillation(
                teacher, model, labelled, bfloat16, shared_trunk=shared, trust=phase.trust
            )
        batches, place = self._batches.batches(model, teacher, recipe), self.folder.steps / name
        place.mkdir(exist_ok=True)
        fabric = Fabric(accelerator=self.device.type, devices=1)
        loop = Loop(objective, objective.trained, batches, recipe, place, fabric, {"step": name})
        self.judge.start_counting()
        outcome = loop.train()
        if not outcome.finished:
            raise Stopped(f"stopped at step {outcome.steps} of {name}: run it again to resume")
        facts = {"steps": outcome.steps, "seconds": outcome.seconds, "losses": outcome.losses}
        return facts | {"labelled": labelled, "device": self.device.type}

    def _export(self, source: str, name: str, adapt: Reuse | None = None) -> Record:
        model, path = self._on_cpu(source), self.folder.path / name
        export_bundle(model, path, rig=self._split.rig, any_rig=self.settings.any_rig, adapt=adapt)
        return {"bytes": path.stat().st_size}

    def _reuse(self) -> Record:
        settings, path = self.settings, self.folder.path
        left = settings.max_loss - report.worst_loss(self.folder)
        data = (path / folder.INT8_BUNDLE).read_bytes()
        if left <= 0:
            tuning = Tuning("none of the budget is left for it")
        elif not settings.reuse_frames:
            tuning = Tuning("reuse_frames is 0")
        else:
            tuning = tune_reuse(
                self._on_cpu(INT8_MODEL),
                data,
                self._split.held_back.source,
                budget=left,
                rig=self._split.rig,
                frames=settings.reuse_frames,
                any_rig=settings.any_rig,
                plots=path,
            )
        if tuning.reuse is None:
            files.write_atomically(path / BUNDLE, data)
        else:
            files.write_atomically(path / folder.REUSE, tuning.reuse.to_bytes())
            self._export(INT8_MODEL, BUNDLE, tuning.reuse)
        found = {"on": tuning.on, "reason": tuning.reason, "figures": tuning.figures}
        return found | {"text": tuning.text(), "plots": [p.name for p in tuning.plots]}

    def _save(self, model: Model, name: str) -> None:
        """Later steps open the file, so they see the same weights whether or not a run resumed."""
        half = not isinstance(model, quant.Int8Model)
        provenance.save_trained(model, self.folder.path / name, self._simulator_only, half)

    def _open(self, name: str) -> Model:
        return placed(self._on_cpu(name), self.device)

    def _on_cpu(self, name: str) -> Model:
        return open_model(self.folder.path / name, backbone=self._backbone)


def slim(
    model: files.PathLike,
    data: files.PathLike | DataSettings,
    folder: files.PathLike,
    settings: SlimSettings | None = None,
    **options: Any,
) -> Record:
    """Does what `fastbev slim` does.

    Every step, and then the report. `options` are those of `Slimming`.
    """
    with Slimming(model, data, folder, settings, **options) as run:
        return run.report()


def in_int8(
    model: Model, batches: Sequence[Batch], device: torch.device
) -> tuple[quant.Int8Model, Record]:
    """A calibrated copy of a float model on that device, and which layers stay in float16."""
    int8 = placed(quant.quantise(model.fold()), device)
    quant.calibrate(int8, batches)
    errors = quant.sensitivity(int8, batches)
    kept = quant.keep_in_float(int8, errors)
    return int8, {"sensitivity": errors, "float_layers": kept, "float_share": int8.float_share()}


def require_step(step: str) -> None:
    if step not in STEPS:
        raise Error(f"there is no step {step!r}: expected one of {', '.join(STEPS)}")


def _has_released_layers(state: Path) -> bool:
    """Whether 0.1.0 saved it, part of the way through fine-tuning."""
    with contextlib.suppress(OSError, SafetensorError), safe_open(state, "pt") as file:
        return any(name.startswith("student.heads.") for name in file.keys())  # noqa: SIM118
    return False


def _float_model(name: files.PathLike, backbone: torch.nn.Module | None, required: bool) -> Model:
    model = open_model(name, backbone=backbone, required=required)
    if isinstance(model, quant.Int8Model):
        raise Error(f"{name} is in INT8 already: give the float model that it came from")
    return model


def _require_comparable(against: Model, teacher: Model, held_back: Part) -> None:
    if not (held_back.has_boxes and set(teacher.classes) & set(held_back.source.classes)):
        raise Error("--against needs labels: without them, the teacher is the only judge")
    names = [(set(each.classes), set(each.map_classes)) for each in (against, teacher)]
    if names[0] != names[1]:
        raise Error("the model of --against must have the teacher's classes and map classes")


def _data_settings(data: files.PathLike | DataSettings) -> DataSettings:
    return data if isinstance(data, DataSettings) else DataSettings(path=os.fspath(data))


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
