"""Consecutive simulated frames for reuse, and keeping rendered ones for the next time."""

import hashlib
import io
import json
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from fastbev import files, simulate
from fastbev.data import Dataset, Frame, Labels
from fastbev.data.frame import Segmentation
from fastbev.data.selection import Selection
from fastbev.data.source import SIMULATOR, Source
from fastbev.errors import Error
from fastbev.export.entries import Entries, rig_keys
from fastbev.geometry import Rig
from fastbev.ops.install import backends

RATE, DRIVE_FRAMES = 10, 40
FIRST_SEED = simulate.FIRST_SCORING_SEED + 2**30  # far past any that is scored
_LABELS = "boxes", "classes", "observed", "tracks"
_MAX_FILE_BYTES = 1 << 30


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
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"cannot make the folder {self.folder}: {error.strerror}") from None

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
