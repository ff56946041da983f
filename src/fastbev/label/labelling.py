"""Labelling drives into a plain folder, in a way that can stop and go on."""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from fastbev import files
from fastbev.data import Dataset, FolderWriter, Frame
from fastbev.data import folder_schema as schema
from fastbev.data.drives import Drive, drive_of, drives_of
from fastbev.data.folder_writer import join_folders
from fastbev.data.frame import without_cameras
from fastbev.data.reading import read_json
from fastbev.data.recordings import Recording
from fastbev.data.recordings.threads import ahead
from fastbev.data.video import write_video
from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.label.detections import Detected, Networks, detect
from fastbev.label.detector import DEFAULT_DETECTOR, Detector
from fastbev.label.lifting import Lifted, Lifting
from fastbev.label.looks import DEFAULT_ROAD_NETWORK, RoadNetwork
from fastbev.label.video import Painter
from fastbev.train.launching import launcher
from fastbev.train.loop import LOCK, alone_in

SETTINGS, SUMMARY, MAP_CLASSES = "label.json", "summary.json", ("drivable",)
_SURE = 0.5  # the score from which an object is counted in a summary
_MOST_PROBLEMS = 5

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
        "drives": list(map(_identity, drives)),
    }
    job = _Job(Path(folder), settings, str(fabric.device), progress)
    if fabric.is_global_zero:
        job.check_folder()
        if not (job.folder / schema.HEADER).exists():
            _ = job.networks  # so that a missing one leaves nothing behind
        job.folder.mkdir(parents=True, exist_ok=True)
    with alone_in(job.folder) if fabric.is_global_zero else nullcontext():
        if fabric.is_global_zero:
            files.write_atomically(job.folder / SETTINGS, json.dumps(settings, indent=2).encode())
        fabric.launch()
        fabric.barrier()
        for number in _share(drives, fabric.global_rank, fabric.world_size):
            with checks.about(f"drive {drives[number].name!r}"):
                job.label(number, drives[number])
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
    return drives


def _identity(drive: Drive) -> dict[str, Any]:
    """Enough to tell another drive, or another calibration, from the one that was begun."""
    with closing(drive.frames(2)) as frames:
        first, has_pose = next(frames)
        second = next(frames, (first,))[0]
    cameras = [(c.name, c.width, c.height, c.lens, c.ego_from_camera) for c in drive.rig]
    return {
        "name": drive.name,
        "frames": drive.count,
        "stamps_ns": [first.stamp_ns, second.stamp_ns],
        "odometry": has_pose,
        "rig": sha256(repr(cameras).encode()).hexdigest()[:16],
    }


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
    progress: Progress

    @cached_property
    def networks(self) -> Networks:
        detector = Detector(self.settings["detector"], self.device)
        return Networks(detector, RoadNetwork(self.settings["road_network"], self.device))

    def check_folder(self) -> None:
        if (self.folder / SETTINGS).exists():
            begun = read_json(self.folder / SETTINGS)
            for key, value in self.settings.items():
                if not isinstance(begun, dict) or begun.get(key) != value:
                    what = (
                        "other drives, frames or cameras" if key == "drives" else f"another {key}"
                    )
                    raise Error(f"{self.folder} was begun with {what}: choose a new folder")
        elif self.folder.exists():
            for entry in self.folder.iterdir():
                if entry.name != LOCK and ".tmp" not in entry.suffixes:
                    raise Error(
                        f"{self.folder} is not empty (it has {entry.name!r}): choose a new folder"
                    )

    def label(self, number: int, drive: Drive) -> None:
        part, work = self._part(number), self.folder / "unfinished" / str(number)
        if not (part / SUMMARY).exists():
            advance = self.progress(f"{drive.name}: detecting", drive.count)
            frames = detect(drive, self.networks, self.settings["lidar"], work, advance)
            shutil.rmtree(part, ignore_errors=True)
            summary = self._write(number, drive, frames)
            files.write_atomically(part / SUMMARY, json.dumps(asdict(summary), indent=2).encode())
        shutil.rmtree(work, ignore_errors=True)

    def join(self, count: int) -> list[Summary]:
        parts = list(map(self._part, range(count)))
        if not (self.folder / schema.HEADER).exists():  # else the user may have edited it
            join_folders(self.folder, parts)
        shutil.rmtree(self.folder / "unfinished", ignore_errors=True)
        return [Summary(**read_json(part / SUMMARY)) for part in parts]

    def _part(self, number: int) -> Path:
        return self.folder / "drives" / str(number)

    def _write(self, number: int, drive: Drive, frames: list[Detected]) -> Summary:
        classes = self.networks.detector.classes
        dropped, problems = dict.fromkeys(drive.rig.names, 0), []
        for frame in frames:
            problems = [*problems, *frame.problems()][:_MOST_PROBLEMS]
            for name in dropped.keys() - frame.boxes():
                dropped[name] += 1
        if min(dropped.values()) == len(frames):
            shutil.rmtree(frames[0].path.parent)  # nothing in it is worth resuming from
            raise Error(problems[0] if problems else "it has no images")

        advance = self.progress(f"{drive.name}: solving", len(frames))
        lifting, sure = Lifting(frames, classes), set[tuple[int, int]]()
        writer = FolderWriter(
            self._part(number),
            classes,
            MAP_CLASSES,
            simulated=drive.simulated,
            model_labelled=True,
            link_images=True,
        )

        def written() -> Iterator[tuple[Detected, Lifted]]:
            with closing(drive.frames()) as sources:
                for (frame, has_pose), found, lifted in zip(sources, frames, lifting, strict=True):
                    road = None if lifted.road is None else lifted.road[None]
                    writer.add(_labelled(frame, has_pose, found, lifted), road)
                    labels = lifted.labels.subset(np.flatnonzero(lifted.labels.scores >= _SURE))
                    sure.update(zip(labels.classes.tolist(), labels.tracks.tolist(), strict=True))
                    advance(1)
                    yield found, lifted

        video = Path("videos", f"{number}-{re.sub(r'[^A-Za-z0-9_-]', '_', drive.name)[:64]}.mp4")
        (self.folder / video).parent.mkdir(exist_ok=True)
        painter = Painter(lifting.rig, classes, writer.map_grid, drive.simulated)
        with (
            closing(ahead(written())) as results,
            closing(ahead(painter(*each) for each in results)) as pictures,
        ):
            write_video(self.folder / video, pictures, _rate(frames))
        kinds = [kind for kind, _ in sure]
        tracks = {name: kinds.count(index) for index, name in enumerate(classes) if index in kinds}
        notes = [*drive.problems(), *problems, *lifting.notes]
        notes += [] if tracks else ["no object was found"]
        dropped = {name: count for name, count in dropped.items() if count}
        return Summary(drive.name, len(frames), tracks, dropped, str(video), notes)


def _labelled(frame: Frame, has_pose: bool, found: Detected, lifted: Lifted) -> Frame:
    """A frame with no pose is a drive of its own, so that nothing takes it for a history."""
    return replace(
        without_cameras(frame, set(frame.images) - set(found.boxes())),
        drive=frame.drive if has_pose else f"{frame.drive}-{frame.name}",
        labels=lifted.labels,
        lidar=None,
    )


def _rate(frames: Sequence[Detected]) -> float:
    stamps = [frame.placed()[0] for frame in frames[:20]]
    return float(np.clip(1e9 / np.median(np.diff(stamps)), 0.5, 120)) if len(stamps) > 1 else 1.0
