"""Opening what a recipe or a command names as its data, and relating its classes to a model's."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from fastbev import data, simulate
from fastbev.errors import Error
from fastbev.geometry import Rig, checks
from fastbev.geometry.checks import Integers
from fastbev.train.recipe import SIMULATOR, DataSettings

_EVERY_FRAME = 100  # a second


@dataclass(frozen=True)
class Source:
    """Stored or replayed frames, or with no `dataset`, the simulator's endless drives."""

    name: str
    dataset: data.Dataset | None
    simulated: bool

    @property
    def classes(self) -> tuple[str, ...]:
        return simulate.CLASSES if self.dataset is None else self.dataset.classes

    @property
    def map_classes(self) -> tuple[str, ...]:
        return simulate.MAP_CLASSES if self.dataset is None else self.dataset.map_classes

    def subject(self, frame_name: str) -> str:
        return f"{self.name}: frame {frame_name!r}"


def is_traffic_log(settings: DataSettings) -> bool:
    return Path(settings.path).suffix.lower() == ".json"


def open_source(settings: DataSettings, rig: Rig, device: torch.device) -> Source:
    """`rig` and `device` are for replaying a traffic log."""
    path = settings.path
    if path == SIMULATOR or is_traffic_log(settings):
        if settings != DataSettings(path=path):
            raise Error(f"{path} is rendered as it is read, so it takes only a path")
        return Source(path, None if path == SIMULATOR else _replayed(path, rig, device), True)
    dataset = data.open_dataset(
        path,
        root=settings.root,
        version=settings.version,
        drives=settings.drives,
        maps=settings.maps,
    )
    return Source(path, dataset, data.is_simulated(dataset))


def _replayed(path: str, rig: Rig, device: torch.device) -> data.Dataset:
    simulator = simulate.Simulator(rig, device, traffic=simulate.TrafficLog.load(path))
    return simulate.SimulatedDrives(simulator, [simulate.FIRST_SCORING_SEED], rate=_EVERY_FRAME)


def torch_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise Error("PyTorch finds no CUDA device: use --device cpu")
    return torch.device(name)


def renumbering(old: Sequence[str], new: Sequence[str]) -> Integers:
    """Indexed by a place in `old`, its place in `new` or -1. An index of -1 gives -1."""
    return np.array([new.index(name) if name in new else -1 for name in old] + [-1], np.int64)


def require_among(wanted: Sequence[str], known: Sequence[str], owner: str) -> None:
    for name in wanted:
        if name not in known:
            listed = ", ".join(known) or "none"
            raise Error(f"{owner} has no class {checks.shown(name)}: it has {listed}")
