"""A bundle's BEV features along some drives, kept so that a trial runs only the heads."""

import hashlib
import io
import json
import math
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fastbev import files, simulate
from fastbev.data import Dataset, Frame, Labels
from fastbev.data.frame import Segmentation
from fastbev.data.layouts import SIMULATOR, Selection, Source
from fastbev.errors import Error
from fastbev.evaluate import Truth, stored_truth
from fastbev.export.references import Entries, rig_keys
from fastbev.geometry import Rig
from fastbev.nn.reuse import Probe, ReuseSettings, fit_probe, wanted_signature
from fastbev.ops.install import backends
from fastbev.runtime import Bundle, OnnxEngine, Result
from fastbev.runtime.driving import Driver, Step, blank_image
from fastbev.runtime.engine import Graph

RATE, DRIVE_FRAMES = 10, 40
FIRST_SEED = simulate.FIRST_SCORING_SEED + 2**30  # far past any that is scored
_LABELS = "boxes", "classes", "observed", "tracks"
_MAX_FILE_BYTES = 1 << 30

MAX_RECORDED_BYTES = 16 << 30
GRAPHS = "heads", "tiles", "probe"
_FITTED_FRAMES = 160


def simulated_drives(rig: Rig, frames: int = 320, cache: files.PathLike | None = None) -> Source:
    """Short drives at 10 Hz that neither training nor scoring sees. `cache` keeps their frames."""
    seeds = range(FIRST_SEED, FIRST_SEED + -(-frames // DRIVE_FRAMES))
    whole = simulate.SimulatedDrives(simulate.Simulator(rig), seeds, rate=RATE)
    length = len(whole) // len(seeds)
    starts = [n // DRIVE_FRAMES * length + n % DRIVE_FRAMES for n in range(frames)]
    drives: Dataset = Selection(whole, starts)
    if cache is not None:
        drives = Cached(drives, rig, cache, SIMULATOR.encode())
    return Source.of(SIMULATOR, drives)


class Cached:
    """Simulated frames, each rendered once and then read from a folder under `cache`, unchanged.

    That folder is named after the rig, fastbev's version and `origin`, such as a log's contents.
    """

    simulated = True

    def __init__(self, rendered: Dataset, rig: Rig, cache: files.PathLike, origin: bytes) -> None:
        self.classes, self.map_classes = rendered.classes, rendered.map_classes
        self._rendered, self._rig, masks = rendered, rig, Entries()
        key = json.dumps([backends().version, rig_keys(rig, "rig", masks)]).encode()
        digest = hashlib.sha256(b"".join([key, origin, *masks.values()])).hexdigest()
        self.folder = Path(cache, digest[:16])
        files.make_folder(self.folder)

    def __len__(self) -> int:
        return len(self._rendered)

    def __getitem__(self, index: int) -> Frame:
        path = self.folder / f"{range(len(self))[index]}.npz"
        if not path.exists():
            files.write_atomically(path, _packed(self._rendered[index]))
        data = files.read_bytes(path, _MAX_FILE_BYTES)
        try:
            return self._unpacked(data)
        except (EOFError, KeyError, ValueError, zipfile.BadZipFile):
            raise Error(f"{path} is damaged: remove it, and it is rendered again") from None

    def segmentation(self, index: int, points_in_ego: ArrayLike) -> Segmentation:
        return self._rendered.segmentation(index, points_in_ego)

    def _unpacked(self, data: bytes) -> Frame:
        rig, kept = self._rig, np.load(io.BytesIO(data))
        swayed = [replace(c, ego_from_camera=m) for c, m in zip(rig, kept["poses"], strict=True)]
        return Frame(
            str(kept["name"]),
            str(kept["drive"]),
            int(kept["stamp_ns"]),
            Rig(swayed, rig.footprint),
            kept["world_from_ego"],
            {name: kept[f"image_{number}"] for number, name in enumerate(rig.names)},
            Labels(*(kept[name] for name in _LABELS)),
            ego_from_mounts={c.name: np.asarray(c.ego_from_camera) for c in rig},
        )


def _packed(frame: Frame) -> bytes:
    arrays = {key: getattr(frame, key) for key in ("name", "drive", "stamp_ns", "world_from_ego")}
    arrays |= {name: getattr(frame.labels, name) for name in _LABELS}
    arrays |= {f"image_{n}": frame.images[name] for n, name in enumerate(frame.rig.names)}
    np.savez(file := io.BytesIO(), poses=np.array([c.ego_from_camera for c in frame.rig]), **arrays)
    return file.getvalue()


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


class Replayed(NamedTuple):
    """One frame of a replay."""

    result: Result
    calls: dict[str, int]  # of each of GRAPHS


@dataclass(frozen=True)
class FeatureRecording:
    source: Source
    takes: Sequence[Take]

    def probe(self) -> Probe:
        """Fitted to frames that are evenly spread, since each holds a file open."""
        takes = self.takes[:: math.ceil(len(self.takes) / _FITTED_FRAMES)]
        return fit_probe([take.bev() for take in takes], [take.wanted for take in takes])

    def replay(self, bundle: Bundle, **options: Any) -> Iterator[Replayed]:
        """Through the native pipeline, whose options these are. Only GRAPHS are run."""
        player = _Player(self.takes)
        driver = Driver(bundle, engine=player, any_rig=True, timers=True, **options)
        for step in driver.along(player):
            yield Replayed(_whole(self.source, step), player.calls)


def record(
    bundle: Bundle,
    source: Source,
    folder: Path,
    frames: int | None = None,
    any_rig: bool = False,
    progress: Callable[[int], object] | None = None,
) -> FeatureRecording:
    """The features go into `folder`. Frames past `MAX_RECORDED_BYTES` of them are left out."""
    assert source.dataset is not None
    manifest, tap, takes = bundle.manifest, _Tap(), []
    spec = manifest["tensors"]["bev"]
    room = MAX_RECORDED_BYTES // (math.prod(spec["shape"]) * np.dtype(spec["dtype"]).itemsize)
    shared = any(stage.get("head") == "shared_centres" for stage in manifest["stages"])
    driver = Driver(bundle, engine=tap, any_rig=any_rig, reuse=False)
    for index, step in enumerate(driver.along(source.dataset, min(frames or room, room))):
        result, frame, path = _whole(source, step), step.frame, folder / f"{index}.npy"
        with files.writing(path):
            np.save(path, tap.seen["bev"])
        maps = torch.from_numpy(tap.seen["maps"])
        layers = torch.from_numpy(tap.seen["segmentation"]) if bundle.map_classes else maps[..., :0]
        wanted = wanted_signature(maps[..., : 1 if shared else len(bundle.classes)], layers).half()
        images = {c.name: blank_image(c.height, c.width, index % 2 == 1) for c in frame.rig}
        truth = stored_truth(bundle, source, index, frame)
        takes.append(Take(replace(frame, images=images), truth, result, path, wanted))
        if progress:
            progress(1)
    return FeatureRecording(source, takes)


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

    def __init__(self, takes: Sequence[Take]) -> None:
        self.classes, self.map_classes = (), ()
        self._takes, self._engine, self._take = takes, OnnxEngine(), takes[0]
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
