"""Labelling drives into a plain folder, in a way that can stop and go on."""

import json
import os
import re
import shutil
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import closing, nullcontext
from dataclasses import dataclass, fields, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from fastbev import files
from fastbev.data import Dataset, FolderWriter
from fastbev.data.drives import Drive, drive_of, drives_of
from fastbev.data.folder import HEADER
from fastbev.data.folder_writer import join_folders
from fastbev.data.frame import ImageFiles, LoadedImages, without_cameras
from fastbev.data.reading import read_json
from fastbev.data.recordings import Recording
from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.label.detecting import DEFAULT_ROAD_NETWORK, Networks, RoadNetwork, detect
from fastbev.label.lifting import Detected, end_with, lift, solvers
from fastbev.label.networks import DEFAULT_DETECTOR, Detector2D
from fastbev.train.loop import LOCK, alone_in, launcher

SETTINGS, SUMMARY, MAP_CLASSES = "label.json", "summary.json", ("drivable",)
_WORK = "unfinished"
_MOST_PROBLEMS = 5
_NO_OBJECTS = "no object was found that scores 0.5"
_OTHER_DRIVES = "other drives, frames or cameras"

_Lifted = tuple[dict[str, int], list[str]]

# It is told a stage's name and its count of frames, and gives a function that counts those done.
Progress = Callable[[str, int], Callable[[int], object]]


@dataclass(frozen=True)
class Summary:
    drive: str
    frames: int
    tracks: dict[str, int]  # by class, of those that ever score 0.5
    dropped: dict[str, int]  # by camera, the frames that lack its image
    video: str  # from the folder
    notes: list[str]


def label(
    data: Dataset | Recording | Sequence[Drive],
    folder: files.PathLike,
    *,
    detector: files.PathLike | None = None,
    road_network: files.PathLike | None = None,
    lidar: bool = False,
    device: str = "cpu",
    devices: int = 1,
    nodes: int = 1,
    progress: Progress = lambda stage, count: lambda done: None,
) -> list[Summary]:
    """Writes a model-labelled plain folder, and a video of each drive. Call it again to resume.

    Any labels of `data` are not read. `devices` processes on each of `nodes` machines share the
    drives, and all but the first return no summaries.
    """
    drives = _drives(data, lidar)
    fabric = launcher(device, devices, nodes)
    settings = {
        "format": 1,
        "detector": str(detector or DEFAULT_DETECTOR),
        "road_network": str(road_network or DEFAULT_ROAD_NETWORK),
        "lidar": lidar,
        "drives": list(map(identity, drives)),
    }
    job = _Job(Path(folder), settings, str(fabric.device), devices, progress)
    if fabric.local_rank:
        end_with(os.getppid())
    if fabric.is_global_zero:
        with files.writing(folder):
            job.check_folder()
        if not (job.folder / HEADER).exists():
            _ = job.networks  # so that a missing one leaves nothing behind
        with files.writing(folder):
            job.folder.mkdir(parents=True, exist_ok=True)
    with alone_in(job.folder) if fabric.is_global_zero else nullcontext():
        if fabric.is_global_zero:
            files.write_atomically(job.folder / SETTINGS, json.dumps(settings, indent=2).encode())
        fabric.launch()
        fabric.barrier()
        job.label({n: drives[n] for n in _share(drives, fabric.global_rank, fabric.world_size)})
        fabric.barrier()
        return job.join(len(drives)) if fabric.is_global_zero else []


def _drives(data: Dataset | Recording | Sequence[Drive], lidar: bool) -> Sequence[Drive]:
    if isinstance(data, Recording):
        drives: Sequence[Drive] = [drive_of(data, lidar=lidar)]
    else:
        drives = data if isinstance(data, Sequence) else drives_of(data)
    if len({drive.name for drive in drives}) < max(len(drives), 1):
        raise Error("expected at least one drive, and no two of one name")
    for drive in drives:
        if lidar and not drive.has_lidar:
            raise Error(
                f"drive {drive.name!r} has no lidar: leave out --lidar, or give the info file, "
                "tables, folder or bag that names its sweeps"
            )
        _require_images(drive)
    return drives


def _require_images(drive: Drive) -> None:
    """Before any work, since a folder cannot be resumed without one of its drives."""
    example = ""
    with closing(drive.frames()) as frames:
        for frame, _ in frames:
            if not isinstance(frame.images, ImageFiles):
                return
            for path in frame.images.paths.values():
                if path.exists():
                    return
                example = example or f", such as {path}"
    raise Error(
        f"drive {drive.name!r} has none of its images{example}: see --root, or choose others "
        "with --drive"
    )


def _share(drives: Sequence[Drive], rank: int, processes: int) -> list[int]:
    """The longest drive goes to whichever process has the least so far."""
    loads, own = [0] * processes, []
    for number in sorted(range(len(drives)), key=lambda number: -drives[number].count):
        least = loads.index(min(loads))
        loads[least] += drives[number].count
        own += [number] * (least == rank)
    return sorted(own)


@dataclass
class _Job:
    folder: Path
    settings: dict[str, Any]
    device: str
    processes: int  # on this machine
    progress: Progress

    @cached_property
    def networks(self) -> Networks:
        detector = Detector2D(self.settings["detector"], self.device)
        return Networks(detector, RoadNetwork(self.settings["road_network"], self.device))

    def check_folder(self) -> None:
        if (self.folder / SETTINGS).exists():
            begun = read_json(self.folder / SETTINGS)
            for key, value in self.settings.items():
                if not isinstance(begun, dict) or begun.get(key) != value:
                    what = _OTHER_DRIVES if key == "drives" else f"another {key}"
                    raise Error(f"{self.folder} was begun with {what}: choose a new folder")
        elif self.folder.exists():
            for entry in self.folder.iterdir():
                if entry.name != LOCK and ".tmp" not in entry.suffixes:
                    raise Error(
                        f"{self.folder} is not empty (it has {entry.name!r}): choose a new folder"
                    )

    def label(self, drives: Mapping[int, Drive]) -> None:
        """While the networks run on one drive, other processes solve those before it."""
        left = [number for number in drives if not (self._part(number) / SUMMARY).exists()]
        solving: deque[tuple[int, list[Detected], Future[_Lifted]]] = deque()
        pool, workers = solvers(self.processes)
        try:
            for number in left:
                drive = drives[number]
                frames = self._detect(number, drive)
                video = self.folder / _video(number, drive)
                video.parent.mkdir(exist_ok=True)
                job = frames, self.networks.detector.classes, drive.simulated, video
                if number == left[-1]:
                    advance = self.progress(f"{drive.name}: solving", len(frames))
                    self._write(number, drive, frames, lift(*job, advance))
                else:
                    solving.append((number, frames, pool.submit(lift, *job)))
                while solving and (
                    len(solving) > workers or number == left[-1] or solving[0][2].done()
                ):
                    earlier, frames, lifted = solving.popleft()
                    self._write(earlier, drives[earlier], frames, lifted.result())
        except BrokenExecutor:
            raise Error(
                "a process that solves the drives died, perhaps for lack of memory: the same "
                "command goes on from here"
            ) from None
        finally:
            pool.shutdown(kill_workers=True)

    def join(self, count: int) -> list[Summary]:
        parts = list(map(self._part, range(count)))
        if not (self.folder / HEADER).exists():  # else the user may have edited it
            join_folders(self.folder, parts)
        shutil.rmtree(self.folder / _WORK, ignore_errors=True)
        return [Summary(**read_json(part / SUMMARY)) for part in parts]

    def _part(self, number: int) -> Path:
        return self.folder / "drives" / str(number)

    def _detect(self, number: int, drive: Drive) -> list[Detected]:
        work = self.folder / _WORK / str(number)
        advance = self.progress(f"{drive.name}: detecting", drive.count)
        with checks.about(f"drive {drive.name!r}"):
            frames = detect(drive, self.networks, self.settings["lidar"], work, advance)
            if not any(frame.boxes() for frame in frames):
                cause = [*frames[0].problems(), "it has no images"][0]
                shutil.rmtree(work)  # so that they are read again once they are there
                raise Error(cause)
        return frames

    def _write(self, number: int, drive: Drive, frames: list[Detected], lifted: _Lifted) -> None:
        shutil.rmtree(part := self._part(number), ignore_errors=True)
        writer = FolderWriter(
            part,
            self.networks.detector.classes,
            MAP_CLASSES,
            simulated=drive.simulated,
            model_labelled=True,
            link_images=True,
        )
        dropped, problems, without_lidar = Counter[str](), list[str](), 0
        with closing(drive.frames()) as sources:
            for (frame, has_pose), found in zip(sources, frames, strict=True):
                boxes = found.boxes()
                missing = [name for name in drive.rig.names if name not in boxes]
                dropped.update(missing)
                problems = [*problems, *found.problems()][:_MOST_PROBLEMS]
                if self.settings["lidar"]:
                    without_lidar += (points := found.lidar()) is None or not len(points)
                labels, road = found.labels()
                # A frame with no pose is a drive of its own, so nothing takes it for a history.
                name = drive.name if has_pose else f"{drive.name}-{frame.name}"
                frame = replace(frame, drive=name, labels=labels, lidar=None)
                writer.add(without_cameras(frame, missing), road[None])
        tracks, notes = lifted
        notes = [*drive.problems(), *problems, *notes, *[_NO_OBJECTS] * (not tracks)]
        if without_lidar:
            notes.append(f"{without_lidar} of {len(frames)} frames have no lidar points to use")
        summary = Summary(
            drive.name, len(frames), tracks, dict(dropped), _video(number, drive), notes
        )
        files.write_atomically(part / SUMMARY, json.dumps(vars(summary), indent=2).encode())
        shutil.rmtree(frames[0].path.parent)


def _video(number: int, drive: Drive) -> str:
    return f"videos/{number}-{re.sub(r'[^A-Za-z0-9_-]', '_', drive.name)[:64]}.mp4"


def identity(drive: Drive) -> dict[str, Any]:
    """Enough of a drive to tell whether it is the one that a folder of labels was begun with.

    It stays the same when the data is moved, or read on another machine.
    """
    with closing(drive.frames(2)) as frames:
        first, has_pose = next(frames)
        second = next(frames, (first,))[0]
    # Videos and folders of images all start at one stamp, and have no poses.
    images = first.images.paths.values() if isinstance(first.images, LoadedImages) else ()
    return {
        "name": drive.name,
        "frames": drive.count,
        "stamps_ns": [first.stamp_ns, second.stamp_ns],
        "odometry": has_pose and _digest(first.world_from_ego, second.world_from_ego),
        "bytes": sum(path.stat().st_size for path in {*drive.files, *images} if path.is_file()),
        "rig": _digest(*(getattr(c, field.name) for c in drive.rig for field in fields(c))),
    }


def _digest(*values: object) -> str:
    digest = sha256()
    for value in values:
        if not isinstance(value, np.ndarray):
            digest.update(repr(value).encode())
        else:
            rounded = value if value.dtype == bool else np.rint(value * 1e4).astype(np.int64)
            digest.update(rounded.tobytes())
    return digest.hexdigest()[:16]
