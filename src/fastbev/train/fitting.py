"""The training loop, on Lightning Fabric."""

import contextlib
import fcntl
import json
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers.tensorboard import TensorBoardLogger
from rich.console import Console

from fastbev import files
from fastbev.data.source import Source
from fastbev.errors import Error
from fastbev.geometry import builtin_rig, checks
from fastbev.metrics import report
from fastbev.metrics.tally import Tally
from fastbev.nn.config import ModelConfig
from fastbev.nn.interface import Model
from fastbev.nn.models import build_model, open_model
from fastbev.nn.presets import config_from
from fastbev.train import provenance
from fastbev.train.batches import Share, batches_for
from fastbev.train.objective import Objective
from fastbev.train.optimiser import Optimiser, rate_at
from fastbev.train.recipe import Recipe
from fastbev.train.replay import Replay, Tensors
from fastbev.train.scoring import Compiled, score
from fastbev.train.sources import is_traffic_log, open_source, torch_device
from fastbev.train.state import Position, restore_state, save_state

STATE, MODEL, SCORES = "state.safetensors", "model.safetensors", "scores.json"
_LOCK = ".lock"
_PRINT_SECONDS = 5.0
_MAY_CHANGE = {"machine", "validation", "validations", "validation_frames"}


@dataclass(frozen=True)
class Outcome:
    finished: bool  # false after a signal to stop
    steps: int
    seconds: float  # spent on steps, without the warm-up, saving and validation
    frames_per_second: float | None  # of this call's timed steps, in all processes
    losses: dict[str, float]  # of the last step
    scores: dict[str, Any] | None  # the report of the last validation
    is_first_process: bool


def fit(
    recipe: Recipe, folder: files.PathLike, device: str = "cpu", devices: int = 1, nodes: int = 1
) -> Outcome:
    """Trains into `folder`, going on from any state there. `devices` is the processes a machine.

    Lightning starts the other processes by running this program's command line again.
    """
    if torch_device(device).type == "cuda" and devices > torch.cuda.device_count():
        raise Error(f"{devices} devices were asked for, but there are {torch.cuda.device_count()}")
    strategy = "ddp" if devices * nodes > 1 else "auto"
    fabric = Fabric(accelerator=device, devices=devices, num_nodes=nodes, strategy=strategy)
    source = _training_source(recipe, torch.device(device))
    torch.manual_seed(recipe.seed)
    model = starting_model(recipe, source, resuming=Path(folder, STATE).exists())
    _claim(Path(folder))
    with _alone_in(Path(folder)) if fabric.is_global_zero else contextlib.nullcontext():
        fabric.launch()
        with _tuning(recipe.machine.tune_convolutions), _stop_on_signal() as stop:
            return _Run(recipe, Path(folder), fabric, source, model).train(stop)


def _training_source(recipe: Recipe, device: torch.device) -> Source:
    if is_traffic_log(recipe.data):
        raise Error(f"to train on {recipe.data.path}, first write it out with `fastbev simulate`")
    return open_source(recipe.data, builtin_rig(), device)


def starting_model(recipe: Recipe, source: Source, resuming: bool) -> Model:
    """The data gives the rig and classes that the recipe does not."""
    if recipe.start_from:
        model = open_model(recipe.start_from)
        if not isinstance(model.config, ModelConfig):
            raise Error(f"{recipe.start_from} is a published BEVFormer, which can only be scored")
        if source.dataset is None:
            return model
        # It learns the data's rig, so that is the one that it must accept afterwards.
        config = model.config.updated({"rig": source.dataset[0].mounted_rig})
        moved = build_model(config, pretrained=False)
        try:
            moved.load_state_dict(model.state_dict())
        except RuntimeError:
            counts = f"{len(model.rig)} cameras, but {source.name} has {len(moved.rig)}"
            raise Error(f"{recipe.start_from} has weights for {counts}") from None
        return moved
    settings = {"preset": recipe.model} if isinstance(recipe.model, str) else recipe.model
    if source.dataset is not None:
        names = {"classes": source.classes, "map_classes": source.map_classes}
        settings = names | {"rig": source.dataset[0].mounted_rig} | settings
    with checks.about("model"):
        config = config_from(settings)
    return build_model(config, pretrained=not resuming)


def _claim(folder: Path) -> None:
    for name in (MODEL, SCORES):
        if (folder / name).exists() and not (folder / STATE).exists():
            raise Error(f"{folder / name} has no {STATE} beside it: remove it, or change -o")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make the folder {folder}: {error.strerror}") from None


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """The lock ends with this process, however that ends, and its workers do not inherit it."""
    with open(folder / _LOCK, "ab") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise Error(f"another run is training in {folder}: stop it, or change -o") from None
        yield


@contextlib.contextmanager
def _tuning(wanted: bool) -> Iterator[None]:
    usual, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, wanted
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = usual


@contextlib.contextmanager
def _stop_on_signal() -> Iterator[threading.Event]:
    """The first SIGINT or SIGTERM only sets the event. A second acts as usual."""
    stop = threading.Event()
    may_handle = threading.current_thread() is threading.main_thread()
    usual = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if may_handle}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def ask(*_: object) -> None:
        stop.set()
        restore()

    for number in usual:
        signal.signal(number, ask)
    try:
        yield stop
    finally:
        restore()


class _Run:
    def __init__(
        self, recipe: Recipe, folder: Path, fabric: Fabric, source: Source, model: Model
    ) -> None:
        self.recipe, self.folder, self.fabric = recipe, folder, fabric
        device, machine = fabric.device, recipe.machine
        self.model = model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.batches = batches_for(
            model, source, recipe, device, Share(fabric.global_rank, fabric.world_size)
        )
        self.validation = recipe.validation and open_source(recipe.validation, model.rig, device)
        if self.validation:
            Tally(model, self.validation)  # so that a mistake shows now, not at the end
        self.simulator_only = source.simulated and (
            not recipe.start_from or provenance.knows_only_the_simulator(recipe.start_from)
        )
        self.optimiser = Optimiser(model, recipe.optimiser)
        self.settings = recipe.model_dump(mode="json", exclude=_MAY_CHANGE) | {
            "processes": fabric.world_size,
            "built": model.config.model_dump(mode="json"),
        }
        self.position = self._restore()

        objective: Any = Objective(model, machine.bfloat16(device))
        if machine.compiles("model", device):
            objective.compile(backend=machine.compile_backend, dynamic=False)
        several = fabric.world_size > 1
        self.objective = fabric.strategy.setup_module(objective) if several else objective
        self.replay = Replay(self._step, device, machine.cuda_graph and not several)
        self.logger = TensorBoardLogger(folder, "", "", default_hp_metric=False)
        self.console = Console(file=sys.stderr, quiet=not fabric.is_global_zero, highlight=False)
        self.losses: dict[str, float] = {}
        self.scores: dict[str, Any] | None = None
        self.timed = Position()

    @property
    def progress(self) -> float:
        return self.recipe.progress(self.position.steps, self.position.seconds)

    @property
    def speed(self) -> float | None:
        frames = self.timed.steps * self.recipe.batch * self.fabric.world_size
        return frames / self.timed.seconds if self.timed.seconds else None

    def train(self, stop: threading.Event) -> Outcome:
        recipe, position = self.recipe, self.position
        if position.steps:
            self.console.print(f"resuming at step {position.steps}")
        draws = self.batches.draws(position.steps)
        saved_at = printed_at = position.seconds
        validated, stopping = int(self.progress * recipe.validations), False
        while self.progress < 1 and not stopping:
            started, warm = time.perf_counter(), self.replay.warm
            try:
                draw = next(draws)
            except Error:
                self._save()  # so that the run goes on from here once the data is mended
                raise
            # For dropout, which then repeats after a resume too.
            torch.manual_seed(hash((recipe.seed, position.steps, self.fabric.global_rank)) % 2**63)
            self.optimiser.schedule(self.progress)
            results = self.replay(draw)
            position.steps += 1
            if position.steps % recipe.machine.log_steps == 0 or not self.losses:
                self._log(results)
            seconds, stopping = self._agreed(time.perf_counter() - started, stop.is_set())
            if warm:
                position.seconds += seconds
                self.timed = Position(self.timed.steps + 1, self.timed.seconds + seconds)
            else:
                self.console.print(f"step {position.steps} warmed up in {seconds:.1f} s")

            ending = stopping or self.progress == 1
            if ending or position.seconds - printed_at >= _PRINT_SECONDS:
                self._log(results)
                self._print()
                printed_at = position.seconds
            if ending or position.seconds - saved_at >= recipe.machine.save_seconds:
                self._save()
                saved_at = position.seconds
            if not ending and int(self.progress * recipe.validations) > validated:
                validated = int(self.progress * recipe.validations)
                self._save()  # so that a fault in the validation data costs no step
                self._validate()
        if self.fabric.is_global_zero and position.steps:
            provenance.save_trained(self.model, self.folder / MODEL, self.simulator_only)
        if self.progress == 1:
            self._validate()
        self.logger.finalize("success")
        self.fabric.barrier()
        return Outcome(
            self.progress == 1,
            position.steps,
            position.seconds,
            self.speed,
            self.losses,
            self.scores,
            self.fabric.is_global_zero,
        )

    def _step(self, draw: Tensors) -> Tensors:
        losses = self.objective(self.batches.batch(draw))
        norm = self.optimiser.step(losses["total"])
        return {f"loss/{name}": loss.detach() for name, loss in losses.items()} | {"gradient": norm}

    def _agreed(self, seconds: float, stop: bool) -> tuple[float, bool]:
        """So that every process follows one schedule, and stops at one step."""
        if self.fabric.world_size == 1:
            return seconds, stop
        own = torch.tensor([seconds, stop], device=self.fabric.device)
        seconds, stops = cast(torch.Tensor, self.fabric.all_reduce(own, reduce_op="max")).tolist()
        return seconds, stops > 0

    def _tensors(self) -> Tensors:
        weights = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        return weights | dict(self.optimiser.state())

    def _restore(self) -> Position:
        if not (self.folder / STATE).exists():
            return Position()
        return restore_state(self.folder / STATE, self._tensors(), self.settings)

    def _save(self) -> None:
        if self.fabric.is_global_zero and self.position.steps:
            save_state(self.folder / STATE, self._tensors(), self.position, self.settings)

    def _log(self, results: Tensors) -> None:
        results = results | {"skipped_steps": self.optimiser.skipped}
        values = dict(zip(results, torch.stack(list(results.values())).tolist(), strict=True))
        if values["skipped_steps"] > max(10, self.timed.steps / 10):
            raise Error(
                f"training diverged: by step {self.position.steps}, "
                f"{values['skipped_steps']:.0f} gradients were not finite. Lower optimiser.rate"
            )
        self.losses = {k.removeprefix("loss/"): v for k, v in values.items() if "loss/" in k}
        values["rate"] = rate_at(self.recipe.optimiser, self.progress)
        self.logger.log_metrics(
            values | {"frames_per_second": self.speed or 0}, self.position.steps
        )

    def _print(self) -> None:
        losses = " ".join(f"{name} {value:.3f}" for name, value in self.losses.items())
        speed = f"{self.speed:.1f} frames/s" if self.speed else "warming up"
        line = f"{self.progress:4.0%}  step {self.position.steps}  {speed}  {losses}"
        self.console.print(line, soft_wrap=True)

    def _validate(self) -> None:
        if not (self.validation and self.fabric.is_global_zero):
            return
        frames = self.recipe.validation_frames
        # Rigs vary within a data set, and a refusal here would cost the run.
        scored = score(
            self.model.eval(),
            self.validation,
            self.fabric.device,
            frames=frames,
            classes=[name for name in self.model.classes if name in self.validation.classes],
            any_rig=True,
            compiled=Compiled.as_in(self.recipe, self.model, self.fabric.device),
        )
        self.model.train()
        scores = scored.evaluation.scores()
        figures = {f"validation/{name}": value for name, value in scores.figures().items()}
        self.logger.log_metrics(figures, self.position.steps)
        self.scores = report.as_dict(scored, self.validation, self.simulator_only)
        files.write_atomically(self.folder / SCORES, json.dumps(self.scores, indent=2).encode())
        line = report.one_line(scores, self.validation.simulated)
        self.console.print(f"step {self.position.steps}: {line}", markup=False, soft_wrap=True)
