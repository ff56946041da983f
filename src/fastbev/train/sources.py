"""Opening what a recipe or a command names as its data."""

import torch

from fastbev import data, simulate
from fastbev.data.source import SIMULATOR, Source, is_rendered
from fastbev.errors import Error
from fastbev.evaluate.simulated import Compiled
from fastbev.geometry import Rig
from fastbev.nn.interface import Model
from fastbev.train.recipe import DataSettings, Recipe

SIMULATED_DRIVES = Source(SIMULATOR, None, True, simulate.CLASSES, simulate.MAP_CLASSES)
_MEMBERS = "classes", "map_classes", "__len__", "__getitem__"
_EVERY_FRAME = 100  # a second


def is_traffic_log(settings: DataSettings) -> bool:
    return settings.path != SIMULATOR and is_rendered(settings.path)


def open_source(settings: DataSettings, rig: Rig, device: torch.device) -> Source:
    """`rig` and `device` are for replaying a traffic log."""
    return _opened(settings, rig, device).renamed(settings.rename or {})


def _opened(settings: DataSettings, rig: Rig, device: torch.device) -> Source:
    path = settings.path
    if is_rendered(path):
        if settings != DataSettings(path=path, rename=settings.rename):
            raise Error(f"{path} is rendered as it is read, so it takes only a path and rename")
        return (
            SIMULATED_DRIVES if path == SIMULATOR else Source.of(path, _replayed(path, rig, device))
        )
    dataset = data.open_dataset(
        path,
        root=settings.root,
        version=settings.version,
        drives=settings.drives,
        maps=settings.maps,
    )
    return Source.of(path, dataset)


def given_source(argument: str, dataset: data.Dataset) -> Source:
    """Of a Dataset that was passed in Python."""
    if missing := [name for name in _MEMBERS if not hasattr(dataset, name)]:
        raise Error(f"{argument} is a {type(dataset).__name__} with no {missing[0]}, not a Dataset")
    if not len(dataset):
        raise Error(f"{argument} has no frames")
    return Source.of(f"the {argument} set", dataset)


def _replayed(path: str, rig: Rig, device: torch.device) -> data.Dataset:
    simulator = simulate.Simulator(rig, device, traffic=simulate.TrafficLog.load(path))
    return simulate.SimulatedDrives(simulator, [simulate.FIRST_SCORING_SEED], rate=_EVERY_FRAME)


def compiled_as_in(recipe: Recipe, model: Model, device: torch.device) -> Compiled | None:
    """The simulator as training compiled it."""
    if not recipe.machine.compiles("simulator", device):
        return None
    return Compiled(recipe.machine.compile_backend, (recipe.batch, 1 + bool(model.history_seconds)))


def torch_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise Error("PyTorch finds no CUDA device: use --device cpu")
    return torch.device(name)
