"""Data under the name that a user gave it, and relating its classes to a model's."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fastbev.data.frame import Dataset, is_simulated
from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.geometry.checks import Integers

SIMULATOR = "simulator"


@dataclass(frozen=True)
class Source:
    """Stored or replayed frames, or with no `dataset`, the simulator's endless drives."""

    name: str
    dataset: Dataset | None
    simulated: bool
    classes: tuple[str, ...]
    map_classes: tuple[str, ...]

    @staticmethod
    def of(name: str, dataset: Dataset) -> "Source":
        return Source(name, dataset, is_simulated(dataset), dataset.classes, dataset.map_classes)

    def subject(self, frame_name: str) -> str:
        return f"{self.name}: frame {frame_name!r}"


def is_rendered(path: str) -> bool:
    """Whether this names the simulator or a traffic log, whose frames are made as they are read."""
    return path == SIMULATOR or Path(path).suffix.lower() == ".json"


def renumbering(old: Sequence[str], new: Sequence[str]) -> Integers:
    """Indexed by a place in `old`, its place in `new` or -1. An index of -1 gives -1."""
    return np.array([new.index(name) if name in new else -1 for name in old] + [-1], np.int64)


def require_among(wanted: Sequence[str], known: Sequence[str], owner: str) -> None:
    for name in wanted:
        if name not in known:
            listed = ", ".join(known) or "none"
            raise Error(f"{owner} has no class {checks.shown(name)}: it has {listed}")
