"""What the commands that follow a data set or a recording, or write a rig, share."""

import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from fastbev import files
from fastbev.cli import options
from fastbev.data import Dataset, Frame, open_dataset, video
from fastbev.data.drives import drive_of
from fastbev.data.images import Image
from fastbev.data.recordings import Recording, open_recording
from fastbev.data.recordings.sources import is_dataset
from fastbev.data.stream import Progress
from fastbev.errors import Error, signal_handler
from fastbev.geometry import Rig, rig_file
from fastbev.runtime import Bundle, showing
from fastbev.runtime.driving import Driver, Step, used_by

DataArgument = Annotated[
    list[str],
    typer.Argument(help="A data set, or a recording: folders, videos, a bag or NAME=SOURCE."),
]
OdometryOption = Annotated[
    str | None, typer.Option(metavar="TOPIC", help="Where a bag has the vehicle's poses.")
]
StandingOption = Annotated[
    bool, typer.Option("--standing", help="The cameras of this recording do not move.")
]
ImagesOption = Annotated[
    bool, typer.Option("--images", help="Add the cameras' images to an .mcap or .rrd file.")
]
FpsOption = Annotated[
    float | None, typer.Option(help="Images a second, where their names hold no stamps.")
]
ToleranceOption = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="How far an image may be from its frame's time."),
]


def recording_report(recording: Recording) -> dict[str, Any]:
    return {
        "rate": recording.rate,
        "dropped": {name: recording.dropped[name] for name in recording.rig.names},
        "notes": [*recording.notes, *recording.unmet_damage],
        "problems": recording.problems,
    }


def dropped_text(report: Mapping[str, Any]) -> str:
    counts = [f"{name} in {count}" for name, count in report.get("dropped", {}).items() if count]
    return f"dropped, and so unseen: {', '.join(counts)} of the frames" if counts else ""


def finish(report: Mapping[str, Any], failed: bool = False) -> None:
    options.warn(*report.get("notes", ()), *report.get("problems", ()))
    if failed or report.get("problems"):
        raise typer.Exit(1)


@contextmanager
def scanning_bar() -> Iterator[Progress]:
    """Shows the first pass over a bag, if there is one."""
    with ExitStack() as stack:
        advance, shown = None, 0

        def progress(share: float) -> None:
            nonlocal advance, shown
            advance = advance or stack.enter_context(options.progress_bar("reading the bag", 100))
            if (percent := int(100 * share)) > shown:
                advance(percent - shown)
                shown = percent

        yield progress


def scan_recording(rig: Rig, sources: Sequence[str], **how: Any) -> Recording:
    """`open_recording`, with that bar."""
    with scanning_bar() as progress:
        return open_recording(rig, sources, progress=progress, **how)


@contextmanager
def unwinding_when_killed() -> Iterator[None]:
    """By default these signals end the process at once, which would leave partial files behind."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # One that is ignored, as under nohup, stays so.
    fatal = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    unwind = signal_handler(lambda number: sys.exit(128 + number))
    for number in fatal:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def read_rig(path: Path) -> tuple[Rig, list[Path]]:
    """With the files of its masks, which are inputs but no camera's images."""
    cameras, footprint, masks = rig_file.read(path)
    return Rig(cameras, footprint), masks


def require_rig_output(output: Path, inputs: Iterable[Path]) -> None:
    """An earlier rig file may be replaced, but no input and no other file."""
    files.protect_inputs(output, inputs)
    if output.is_file() and output.stat().st_size:
        try:
            rig_file.read(output)
        except Error:
            raise Error(f"{output} exists and is not a rig file: choose another output") from None


class Inputs(NamedTuple):
    """DATA, with the options of a recording and those of a data set."""

    data: list[str]
    rig: Path | None
    odometry: str | None
    standing: bool
    fps: float | None
    tolerance: float | None
    root: str | None
    version: str | None
    drives: list[str] | None

    def dataset(self, cameras: Sequence[str]) -> Dataset | None:
        """None if DATA is a recording."""
        path, *others = self.data
        if others or not (self.version or is_dataset(Path(path), cameras)):
            if self.root or self.version or self.drives:
                raise Error(
                    f"--root, --version and --drive are for one data set, and {path} is none"
                )
            return None
        found = open_dataset(path, root=self.root, version=self.version, drives=self.drives or None)
        if self.standing or {self.rig, self.odometry, self.fps, self.tolerance} != {None}:
            raise Error(
                f"{path} has its own rigs, poses and stamps: leave out --rig, --odometry, "
                "--standing, --fps and --tolerance"
            )
        return found

    def recording(self, rig: Rig, masks: list[Path]) -> Recording:
        return scan_recording(rig, self.data, fps=self.fps, tolerance=self.tolerance, ignored=masks)


class StoredFrames:
    def __init__(self, bundle: Bundle, dataset: Dataset) -> None:
        self._dataset, self.count = dataset, len(dataset)
        self._notes = options.unused_cameras(dataset[0].rig.names, bundle.rig.names)

    @property
    def rate(self) -> float:
        return showing.frame_rate(self._dataset)

    def steps(self, driver: Driver, frames: int | None) -> Iterator[Step]:
        return driver.along(self._dataset, frames)

    def paced(self, pictures: Iterable[Image]) -> Iterable[Image]:
        return pictures

    def report(self) -> dict[str, Any]:
        return {"notes": self._notes} if self._notes else {}


class RecordedFrames:
    def __init__(self, bundle: Bundle, inputs: Inputs, output: Path) -> None:
        rig, masks = bundle.rig, list[Path]()
        notes = ["the cameras are taken to be the bundle's: see --rig"]
        if inputs.rig is not None:
            rig, masks = read_rig(inputs.rig)
            rig, notes = used_by(bundle, rig), options.unused_cameras(rig.names, bundle.rig.names)
        recording = inputs.recording(rig, masks)
        files.protect_inputs(output, [*recording.inputs, *masks, inputs.rig])
        recording.notes.extend(notes)
        self._drive = drive_of(recording, odometry=inputs.odometry, standing=inputs.standing)
        self._needs_poses = output.suffix.lower() == ".json"
        self._recording = recording
        self._uses_history = bundle.history_seconds > 0
        self.count, self.rate = recording.count, recording.rate
        self._without_pose = self._stamp_ns = 0

    def steps(self, driver: Driver, frames: int | None) -> Iterator[Step]:
        with closing(self._drive.frames(frames)) as posed:
            yield from driver.through(self._noted(*each) for each in posed)

    def paced(self, pictures: Iterable[Image]) -> Iterable[Image]:
        stamped = ((self._stamp_ns, picture) for picture in pictures)
        return video.paced(stamped, self._recording.period_ns, np.zeros_like)

    def report(self) -> dict[str, Any]:
        report = recording_report(self._recording)
        if self._without_pose and self._uses_history:
            report["notes"].append(
                f"{self._without_pose} frames have no odometry, so they ran without history and "
                "their velocities mean nothing: if the cameras do not move, add --standing"
            )
        return report | {"without_pose": self._without_pose}

    def _noted(self, frame: Frame, posed: bool) -> tuple[Frame, bool]:
        if self._needs_poses and not posed:
            raise Error(
                f"frame {frame.name} has no odometry, but a submission is in the world frame: "
                "write JSON Lines (.jsonl)"
            )
        self._without_pose += not posed
        self._stamp_ns = frame.stamp_ns
        return frame, posed
