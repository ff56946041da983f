"""Measuring each step's model, with the host's arithmetic kept out of the device's way."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from functools import cached_property

import torch

from fastbev.data.source import Source
from fastbev.evaluate.tally import Found, Predictor
from fastbev.nn.interface import Model
from fastbev.runtime import Bundle
from fastbev.train.slim.accuracy import Teaching, accuracy, unlabelled_figures
from fastbev.train.slim.cost import cost
from fastbev.train.slim.folder import Folder
from fastbev.train.slim.held_back import HeldBack
from fastbev.train.slim.settings import SlimSettings

TEACHER = "teacher"


class Judge:
    """Writes the records `NAME.cost` and `NAME.accuracy`, unless they are there.

    A model's predictions wait for `start_counting`, since a busy thread would slow the eager
    passes and timings that follow, but hardly a training step that is replayed.
    """

    def __init__(
        self,
        teacher: Model,
        held_back: HeldBack,
        source: Source,
        folder: Folder,
        settings: SlimSettings,
        device: torch.device,
    ) -> None:
        self._teacher, self._held_back, self._source = teacher, held_back, source
        self._folder, self._settings, self._device = folder, settings, device
        self._waiting: dict[str, Callable[[], None]] = {}
        self._counting: dict[str, Future[None]] = {}
        self._thread = ThreadPoolExecutor(1)

    @property
    def agreement(self) -> Sequence[str]:
        """The figures that are agreement with the teacher, for want of labels."""
        if not self._folder.has("truth"):
            figures = unlabelled_figures(self._teacher, self._source, self._by_teacher)
            self._folder.write("truth", {"agreement": figures})
        return list(self._folder.read("truth")["agreement"])

    def measure(self, name: str, model: Callable[[], Model]) -> None:
        if not self._folder.has(f"{name}.cost"):
            self._wait()
            measured = cost(model(), self._device, self._settings.batch)
            self._folder.write(f"{name}.cost", asdict(measured))

    def score(self, name: str, opened: Callable[[], Model | Bundle]) -> None:
        if name in self._waiting | self._counting or self._folder.has(f"{name}.accuracy"):
            return
        model, agreement = opened(), self.agreement
        teaching = Teaching(self._teacher.grid, self._by_teacher, agreement) if agreement else None
        found = self._by_teacher if name == TEACHER else self._held_back.found_by(model)
        self._waiting[name] = lambda: self._count(name, model, found, teaching)

    def start_counting(self) -> None:
        self._counting |= {name: self._thread.submit(job) for name, job in self._waiting.items()}
        self._waiting.clear()

    def finish(self) -> None:
        self.start_counting()
        self._wait()

    def abandon(self) -> None:
        """Leaves no thread that would write in the folder."""
        for future in self._counting.values():
            future.cancel()
        self._thread.submit(self._counting.clear).result()

    @cached_property
    def _by_teacher(self) -> list[Found]:
        return self._held_back.found_by(self._teacher)

    def _wait(self) -> None:
        while self._counting:
            self._counting.pop(next(iter(self._counting))).result()

    def _count(
        self, name: str, model: Predictor, found: Sequence[Found], teaching: Teaching | None
    ) -> None:
        result = accuracy(model, found, self._source, self._settings.resamples, teaching)
        self._folder.write(f"{name}.accuracy", result)
