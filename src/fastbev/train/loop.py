"""The loop that lowers any objective, on Lightning Fabric, and goes on from a saved state."""

import contextlib
import fcntl
import gc
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

import safetensors
import safetensors.torch
import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies.ddp import DDPStrategy
from rich.console import Console
from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]
from torch import Tensor, nn

from fastbev import files
from fastbev.errors import Error, signal_handler
from fastbev.geometry import checks
from fastbev.train.batches import Batches, torch_device
from fastbev.train.loading import naming_killed_workers
from fastbev.train.optimiser import GraphedStep, Optimiser, Tensors, placed, rate_at
from fastbev.train.recipe import Recipe

STATE_FORMAT = 1
_METADATA_KEY = "fastbev_training"
_DAMAGE = safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError

_LONGEST_WAIT = timedelta(days=7)  # a process that labels may have far longer drives than another

STATE, LOCK = "state.safetensors", ".lock"
_PRINT_SECONDS = 5.0
_HELD: set[Path] = set()  # a process is never kept out by its own lock


@dataclass
class Position:
    """Batches and the learning rate follow from these alone."""

    steps: int = 0
    seconds: float = 0.0


def save_state(
    path: Path, tensors: Mapping[str, Tensor], position: Position, settings: Mapping[str, Any]
) -> None:
    """What a run needs in order to go on, in one safetensors file."""
    copies = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    if not all(tensor.isfinite().all() for tensor in copies.values()):
        raise Error(
            f"training diverged by step {position.steps}, so {path} was left as it was: "
            "lower optimiser.rate"
        )
    header = json.dumps({"format": STATE_FORMAT, "position": vars(position), "settings": settings})
    files.write_atomically(path, safetensors.torch.save(copies, {_METADATA_KEY: header}))


def saved_configuration(path: Path) -> dict[str, Any]:
    """Of a run's model. Empty if it cannot be read: `Loop` says what is wrong."""
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            built = json.loads((file.metadata() or {})[_METADATA_KEY])["settings"]["built"]
        return dict(built, input=dict(built["input"]))
    except (OSError, *_DAMAGE):
        return {}


def differences(saved: object, now: object, defaults: Any = None, key: str = "") -> Iterator[str]:
    """A setting that is newer than what was saved had its value in `defaults`."""
    if isinstance(saved, dict) and isinstance(now, dict):
        for name in now:
            default = defaults.get(name) if isinstance(defaults, dict) else None
            place = f"{key}.{name}".lstrip(".")
            yield from differences(saved.get(name, default), now[name], default, place)
    elif saved != now:
        yield f"{key} was {checks.shown(saved)}, and is now {checks.shown(now)}"


class Events:
    """Figures for TensorBoard. Its own writer has a thread, where a full disk ends in a traceback.

    Appends to a new file in `folder`. With no folder it writes nothing.
    """

    def __init__(self, folder: Path | None) -> None:
        self._path = folder and folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"

    def add(self, figures: Mapping[str, float], step: int) -> None:
        if self._path is None:
            return
        values = [Summary.Value(tag=name, simple_value=value) for name, value in figures.items()]
        events = [Event(wall_time=time.time(), step=step, summary=Summary(value=values))]
        with files.writing(self._path), open(self._path, "ab") as file:
            if not file.tell():
                events.insert(0, Event(wall_time=time.time(), file_version="brain.Event:2"))
            for event in events:
                RecordWriter(file).write(event.SerializeToString())


def launcher(device: str, devices: int = 1, nodes: int = 1) -> Fabric:
    """Its `launch` starts the other processes, by running this program's command line again."""
    if torch_device(device).type == "cuda" and devices > torch.cuda.device_count():
        raise Error(f"{devices} devices were asked for, but there are {torch.cuda.device_count()}")
    if devices * nodes == 1:
        return Fabric(accelerator=device, devices=1)
    strategy = DDPStrategy(timeout=_LONGEST_WAIT)
    return Fabric(accelerator=device, devices=devices, num_nodes=nodes, strategy=strategy)


@dataclass(frozen=True)
class Outcome:
    finished: bool  # false after a signal to stop
    steps: int
    seconds: float  # spent on steps, without the warm-up, saving and validation
    frames_per_second: float | None  # of this call's timed steps, in all processes
    losses: dict[str, float]  # of the last step
    scores: dict[str, Any] | None  # the report of the last validation
    is_first_process: bool


@contextlib.contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    """The lock ends with this process, however that ends, and its workers do not inherit it."""
    refusal = Error(f"another run is training in {folder}: stop it, or change -o")
    if (place := folder.resolve()) in _HELD:
        raise refusal
    with files.writing(folder / LOCK):
        file = open(folder / LOCK, "ab")  # noqa: SIM115
    with file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise refusal from None
        _HELD.add(place)
        try:
            yield
        finally:
            _HELD.remove(place)


@contextlib.contextmanager
def _tuning(wanted: bool) -> Iterator[None]:
    usual, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, wanted
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = usual


@contextlib.contextmanager
def _stop_on_signal() -> Iterator[threading.Event]:
    """The first SIGINT or SIGTERM only sets the event. A later one acts as usual."""
    stop, usual = threading.Event(), contextlib.ExitStack()

    @signal_handler
    def ask(number: int) -> None:
        if stop.is_set():
            usual.close()
            signal.raise_signal(number)
        stop.set()

    with usual:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                usual.callback(signal.signal, number, signal.signal(number, ask))
        yield stop


class Loop:
    """`objective` takes a Batch to losses with a "total". `trained` is the part that learns.

    A state in `folder` is taken up, unless it was saved with other `settings`.
    """

    def __init__(
        self,
        objective: nn.Module,
        trained: nn.Module,
        batches: Batches,
        recipe: Recipe,
        folder: Path,
        fabric: Fabric,
        settings: Mapping[str, Any],
    ) -> None:
        self.recipe, self.folder, self.fabric = recipe, folder, fabric
        self.batches, self.settings, self._trained = batches, settings, trained
        device, machine = fabric.device, recipe.machine
        placed(objective, device).train()
        self.optimiser = Optimiser(trained, recipe.optimiser)
        self.position = self._restore()

        if machine.compiles("model", device):
            objective.compile(backend=machine.compile_backend, dynamic=False)
        several = fabric.world_size > 1
        self.objective = fabric.strategy.setup_module(objective) if several else objective
        self.replay = GraphedStep(self._step, device, machine.cuda_graph and not several)
        self.events = Events(folder if fabric.is_global_zero else None)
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

    def train(self) -> Outcome:
        gc.collect()  # an earlier run's CUDA graph cannot be freed during a capture
        draws = self.batches.draws(self.position.steps)
        with (
            _tuning(self.recipe.machine.tune_convolutions),
            _stop_on_signal() as stop,
            naming_killed_workers(),
            contextlib.closing(draws),  # which ends any workers
        ):
            return self._train(draws, stop)

    def _as_now(self, saved: dict[str, Any]) -> dict[str, Any]:
        """A saved state's settings, as this release would write them from where the files are."""
        return saved

    def _keep(self) -> None:
        """Called after the last step, whether or not the budget is spent."""

    def _validate(self) -> None:
        """Called `recipe.validations` times."""

    def _train(self, draws: Iterator[Tensors], stop: threading.Event) -> Outcome:
        recipe, position = self.recipe, self.position
        if position.steps:
            self.console.print(f"resuming at step {position.steps}")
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
                self.optimiser.average.exchange()  # it is the average that is validated
                self._validate()
                self.optimiser.average.exchange()
        self.optimiser.average.exchange()  # the state is saved, and the average is the result
        if self.fabric.is_global_zero and position.steps:
            self._keep()
        if self.progress == 1:
            self._validate()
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
        return self._trained.state_dict() | dict(self.optimiser.state())

    def _restore(self) -> Position:
        """Copies any saved state into the weights and the optimiser, if it is of the same run."""
        if not (path := self.folder / STATE).exists():
            return Position()
        try:
            with safetensors.safe_open(os.fspath(path), "pt") as file, checks.about(str(path)):
                header = json.loads((file.metadata() or {})[_METADATA_KEY])
                if (found := header["format"]) != STATE_FORMAT:
                    raise Error(f"its format is {checks.shown(found)}, expected {STATE_FORMAT}")
                then, now = self._as_now(header["settings"]), json.loads(json.dumps(self.settings))
                if difference := next(differences(then, now), None):
                    raise Error(f"it is from another run ({difference}): choose another folder")
                for name, tensor in self._tensors().items():
                    saved, shape = file.get_tensor(name), tuple(tensor.shape)
                    if saved.shape != shape:
                        raise Error(f"{name} is {tuple(saved.shape)}, expected {shape}")
                    tensor.copy_(saved)
                position = header["position"]
                return Position(int(position["steps"]), float(position["seconds"]))
        except Error:
            raise
        except _DAMAGE:
            raise Error(f"{path} is damaged, or not the state of a training run") from None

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
        try:
            self.events.add(values | {"frames_per_second": self.speed or 0}, self.position.steps)
        except Error:
            self._save()  # there may be room for it yet
            raise

    def _print(self) -> None:
        losses = " ".join(f"{name} {value:.3f}" for name, value in self.losses.items())
        speed = f"{self.speed:.1f} frames/s" if self.speed else "warming up"
        line = f"{self.progress:4.0%}  step {self.position.steps}  {speed}  {losses}"
        self.console.print(line, soft_wrap=True)
