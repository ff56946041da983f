"""A bundle's BEV features along some drives, kept so that a trial runs only the heads."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fastbev.data import Frame
from fastbev.data.frame import Segmentation
from fastbev.data.source import Source
from fastbev.errors import Error
from fastbev.evaluate.tally import Truth, stored_truth
from fastbev.export.entries import Entries
from fastbev.nn.reuse import Probe, ReuseSettings, fit_probe
from fastbev.nn.reuse.probe import wanted_signature
from fastbev.runtime import Bundle, Engine, OnnxEngine, Result
from fastbev.runtime.driving import Driver, Step, blank_image
from fastbev.runtime.engine import Graph

MAX_RECORDED_BYTES = 16 << 30
GRAPHS = "heads", "tiles", "probe"
_FITTED_FRAMES = 160


class Take(NamedTuple):
    """One frame, as the bundle saw it with no reuse."""

    frame: Frame  # with blank images
    truth: Truth
    result: Result
    features: Path
    wanted: Tensor  # of a probe

    def bev(self) -> NDArray[Any]:
        """(Y, X, C), mapped from its file."""
        return np.asarray(np.load(self.features, mmap_mode="r"))


class Run(NamedTuple):
    """One frame of a replay."""

    result: Result
    calls: dict[str, int]  # of each of GRAPHS


@dataclass(frozen=True)
class Recording:
    source: Source
    takes: Sequence[Take]

    def probe(self) -> Probe:
        """Fitted to frames that are evenly spread, since each holds a file open."""
        takes = self.takes[:: math.ceil(len(self.takes) / _FITTED_FRAMES)]
        return fit_probe([take.bev() for take in takes], [take.wanted for take in takes])

    def replay(self, bundle: Bundle, engine: Engine | None = None, **options: Any) -> Iterator[Run]:
        """Through the native pipeline, whose options these are. `engine` runs GRAPHS alone."""
        player = _Player(self, engine or OnnxEngine())
        driver = Driver(bundle, engine=player, any_rig=True, timers=True, **options)
        for step in driver.along(player):
            yield Run(_whole(self.source, step), player.calls)


def record(
    bundle: Bundle,
    source: Source,
    folder: Path,
    frames: int | None = None,
    any_rig: bool = False,
    progress: Callable[[int], object] | None = None,
) -> Recording:
    """The features go into `folder`. Frames past `MAX_RECORDED_BYTES` of them are left out."""
    assert source.dataset is not None
    manifest, tap, takes = bundle.manifest, _Tap(), []
    spec = manifest["tensors"]["bev"]
    room = MAX_RECORDED_BYTES // (math.prod(spec["shape"]) * np.dtype(spec["dtype"]).itemsize)
    shared = any(stage.get("head") == "shared_centres" for stage in manifest["stages"])
    driver = Driver(bundle, engine=tap, any_rig=any_rig, reuse=False)
    for index, step in enumerate(driver.along(source.dataset, min(frames or room, room))):
        result, frame, path = _whole(source, step), step.frame, folder / f"{index}.npy"
        try:
            np.save(path, tap.seen["bev"])
        except OSError as error:
            raise Error(f"cannot write {path}: {error.strerror or error}") from None
        maps = torch.from_numpy(tap.seen["maps"])
        layers = torch.from_numpy(tap.seen["segmentation"]) if bundle.map_classes else maps[..., :0]
        wanted = wanted_signature(maps[..., : 1 if shared else len(bundle.classes)], layers).half()
        images = {c.name: blank_image(c.height, c.width, index % 2 == 1) for c in frame.rig}
        truth = stored_truth(bundle, source, index, frame)
        takes.append(Take(replace(frame, images=images), truth, result, path, wanted))
        if progress:
            progress(1)
    return Recording(source, takes)


def with_rules(data: bytes, settings: ReuseSettings) -> Bundle:
    """A bundle that reuses, with other rules but the same tiles. It is only for trials."""
    manifest, entries = Entries.unzipped(data)
    stage = next(stage for stage in manifest["stages"] if stage["kind"] == "reuse")
    stage.update(settings.rules(len(manifest["map_classes"])))
    return Bundle.from_bytes(entries.zipped(manifest))


class _Tap(OnnxEngine):
    """Keeps a copy of what the heads last read and wrote."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[str, NDArray[Any]] = {}

    def load(self, graph: Graph) -> Callable[[], object]:
        run = super().load(graph)
        return partial(self._run_and_copy, run, graph) if graph.name == "heads" else run

    def _run_and_copy(self, run: Callable[[], object], graph: Graph) -> None:
        run()
        buffers = graph.inputs | graph.outputs
        self.seen = {name: buffer.numpy()[0].copy() for name, buffer in buffers.items()}


class _Player:
    """A data set of a recording's frames, and the engine that gives the latest one's features."""

    def __init__(self, recording: Recording, engine: Engine) -> None:
        self.classes, self.map_classes = (), ()
        self._takes, self._engine, self._take = recording.takes, engine, recording.takes[0]
        self.calls = dict.fromkeys(GRAPHS, 0)

    def __len__(self) -> int:
        return len(self._takes)

    def __getitem__(self, index: int) -> Frame:
        self._take = self._takes[index]
        return self._take.frame

    def segmentation(self, index: int, points_in_ego: ArrayLike) -> Segmentation:
        return np.zeros((0, *np.shape(points_in_ego)[:-1]), np.uint8)

    def load(self, graph: Graph) -> Callable[[], object]:
        if graph.name in GRAPHS:
            return partial(self._count, graph.name, self._engine.load(graph))
        return partial(self._play, {name: each.numpy() for name, each in graph.outputs.items()})

    def _count(self, name: str, run: Callable[[], object]) -> None:
        self.calls[name] += 1
        run()

    def _play(self, outputs: dict[str, NDArray[Any]]) -> None:
        self.calls = dict.fromkeys(GRAPHS, 0)  # here, so that a pipeline's rehearsal is left out
        for name, output in outputs.items():
            output[...] = self._take.bev() if name == "bev" else 0


def _whole(source: Source, step: Step) -> Result:
    if step.result is None or step.message:
        raise Error(f"{source.subject(step.frame.name)}: {step.message}")
    return step.result
