"""The commands that start from a recording with no labels: `label` and `adapt`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.markup import escape

from fastbev import files
from fastbev.cli import options, streaming
from fastbev.cli.streaming import Inputs
from fastbev.cli.train import exiting_when_stopped
from fastbev.data.drives import Drive, drive_of, drives_of
from fastbev.data.folder import Folder
from fastbev.data.folder_writer import MAP_GRID
from fastbev.data.layouts import dataset_files
from fastbev.errors import Error
from fastbev.metrics.report import counted
from fastbev.runtime import showing
from fastbev.runtime.snapshots import Legend, of_labels

if TYPE_CHECKING:
    from fastbev.label import labelling

RigOption = Annotated[Path | None, typer.Option(metavar="FILE", help="A recording's rig.")]
DetectorOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="A detector's hub name or folder, if not DETR.")
]
RoadNetworkOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="A DINOv2's hub name or folder, if not the small."),
]
LidarOption = Annotated[bool, typer.Option("--lidar", help="Also use the data's lidar.")]
LidarTopicOption = Annotated[
    str | None, typer.Option(metavar="TOPIC", help="Which lidar, in a bag that has several.")
]
RateOption = Annotated[
    float | None, typer.Option(min=0.5, help="Use at most this many frames a second.")
]
FramesOption = Annotated[int | None, typer.Option(min=1, help="Stop each drive after this many.")]


@streaming.unwinding_when_killed()
def label(
    data: streaming.DataArgument,
    outputs: Annotated[
        list[Path],
        options.output(
            "The plain folder to write. Give it again for an .mcap, .rrd or .png file.", "DIR"
        ),
    ],
    images: streaming.ImagesOption = False,
    rig: RigOption = None,
    detector: DetectorOption = None,
    road_network: RoadNetworkOption = None,
    lidar: LidarOption = False,
    lidar_topic: LidarTopicOption = None,
    odometry: streaming.OdometryOption = None,
    standing: streaming.StandingOption = False,
    fps: streaming.FpsOption = None,
    tolerance: streaming.ToleranceOption = None,
    rate: RateOption = None,
    frames: FramesOption = None,
    root: options.RootOption = None,
    version: options.VersionOption = None,
    drives: options.DrivesOption = None,
    device: options.DeviceOption = options.Device.cpu,
    devices: options.DevicesOption = 1,
    nodes: options.NodesOption = 1,
    as_json: options.JsonOption = False,
) -> None:
    """Make 3D boxes, tracks and a road map for unlabelled drives. Run it again to resume."""
    output, views = _folder_and_views(outputs, images)
    inputs = Inputs(data, rig, odometry, standing, fps, tolerance, root, version, drives)
    opened = [drive.thinned(rate, frames) for drive in _open_drives(inputs, lidar_topic or lidar)]
    for view in views:
        files.protect_inputs(view, _files(inputs, opened))
    from fastbev.label import labelling  # imports torch

    with _stages() as progress:
        summaries = labelling.label(
            opened,
            output,
            detector=detector,
            road_network=road_network,
            lidar=bool(lidar_topic or lidar),
            device=device.value,
            devices=devices,
            nodes=nodes,
            progress=progress,
        )
    if not summaries:
        return
    for view in views:
        _write_view(view, output, {summary.drive for summary in summaries}, images)
    written = {"output": str(output)} | ({"views": list(map(str, views))} if views else {})
    wrote = f"wrote {', '.join(map(str, [output, *views]))}, model-labelled"
    texts = (_as_text(summary, output) for summary in summaries)
    options.show(as_json, {**written, "drives": list(map(asdict, summaries))}, wrote, *texts)
    options.warn(*(f"{summary.drive}: {note}" for summary in summaries for note in summary.notes))


def _folder_and_views(outputs: list[Path], images: bool) -> tuple[Path, list[Path]]:
    """The labels take long to make, so they get a folder even where only a view is asked for."""
    views = [p for p in outputs if p.suffix.lower() in showing.VIEWER_SUFFIXES and not p.is_dir()]
    folders = [path for path in outputs if path not in views]
    if len(folders) > 1:
        raise Error("give -o one folder, and beside it only files that end in .mcap, .rrd or .png")
    folder = folders[0] if folders else views[0].with_name(f"{views[0].stem}-labels")
    showing.check_viewer_files(views, images)
    for view in views:
        if view.parent.resolve() != folder.resolve():
            options.require_folder_of(view)
    return folder, views


def _files(inputs: Inputs, opened: list[Drive]) -> Iterator[Path]:
    if inputs.rig is None:
        yield from dataset_files(inputs.data[0], inputs.root, inputs.version)
    else:
        yield from (inputs.rig, *streaming.read_rig(inputs.rig)[1], *opened[0].files)


def _write_view(path: Path, folder: Path, posed_drives: set[str], images: bool) -> None:
    from fastbev.label.lifting import SHOWN_SCORE

    labels = Folder(folder)
    files.protect_inputs(path, labels.named_files())
    caption = (
        f"{'Simulated images. ' * labels.simulated}Model-labelled, from a score of {SHOWN_SCORE}."
    )
    legend = Legend(labels.classes, labels.map_classes, MAP_GRID, caption)
    indices = range(len(labels))[-1 if path.suffix.lower() in showing.STILLS else 0 :]
    snapshots = (of_labels(labels, index, MAP_GRID, SHOWN_SCORE) for index in indices)
    # A frame with no pose was made a drive of its own.
    marked = (replace(each, has_pose=each.frame.drive in posed_drives) for each in snapshots)
    showing.write_viewer_file(path, marked, legend, images)


def _open_drives(inputs: Inputs, lidar: bool | str) -> list[Drive]:
    rig, masks = streaming.read_rig(inputs.rig) if inputs.rig else (None, [])
    if (dataset := inputs.dataset(rig.names if rig else ())) is not None:
        if isinstance(lidar, str):
            raise Error(f"only a bag has a topic such as {lidar}")
        return drives_of(dataset)
    if rig is None:
        path, *others = inputs.data
        if not others and "=" not in path and not Path(path).exists():
            raise Error(f"there is no data at {path}")
        raise Error("a recording needs --rig: `fastbev rig import` makes one from your calibration")
    recording = inputs.recording(rig, masks)
    return [drive_of(recording, odometry=inputs.odometry, standing=inputs.standing, lidar=lidar)]


@contextmanager
def _stages() -> Iterator["labelling.Progress"]:
    """A bar for each stage on a terminal, and elsewhere a line."""
    with options.progress_bars() as bars:
        task = bars.add_task("", visible=False)

        def begin(stage: str, count: int) -> Callable[[int], object]:
            bars.reset(task, total=count, description=escape(stage), visible=True)
            if bars.disable:
                options.say(f"{stage} {counted(count, 'frame')}")
            return lambda done: bars.advance(task, done)

        yield begin


def _as_text(summary: "labelling.Summary", folder: Path) -> str:
    tracks = ", ".join(f"{name} {count}" for name, count in summary.tracks.items()) or "none"
    lines = [
        f"{summary.drive}: {counted(summary.frames, 'frame')}; tracks: {tracks}",
        streaming.dropped_text({"dropped": summary.dropped}),
        f"watch {folder / summary.video}",
    ]
    return "\n  ".join(filter(None, lines))


@streaming.unwinding_when_killed()
def adapt(
    data: streaming.DataArgument,
    output: Annotated[Path, options.output("The run's folder.", "DIR")],
    rig: RigOption = None,
    changes: Annotated[
        list[str] | None, options.setting("A setting, as in real.steps=5000.")
    ] = None,
    detector: DetectorOption = None,
    road_network: RoadNetworkOption = None,
    lidar: LidarOption = False,
    lidar_topic: LidarTopicOption = None,
    odometry: streaming.OdometryOption = None,
    standing: streaming.StandingOption = False,
    fps: streaming.FpsOption = None,
    tolerance: streaming.ToleranceOption = None,
    rate: RateOption = None,
    frames: FramesOption = None,
    root: options.RootOption = None,
    version: options.VersionOption = None,
    drives: options.DrivesOption = None,
    device: options.DeviceOption = options.Device.cpu,
    as_json: options.JsonOption = False,
) -> None:
    """Make an INT8 model for your rig from unlabelled drives. Run it again to resume."""
    inputs = Inputs(data, rig, odometry, standing, fps, tolerance, root, version, drives)
    opened = [drive.thinned(rate, frames) for drive in _open_drives(inputs, lidar_topic or lidar)]
    from fastbev.adapt import run  # imports torch
    from fastbev.adapt.report import PAGE
    from fastbev.adapt.settings import AdaptSettings
    from fastbev.train.slim.folder import BUNDLE

    with exiting_when_stopped(), _stages() as progress:
        report = run.adapt(
            opened,
            output,
            AdaptSettings().changed(changes or ()),
            device=device.value,
            say=options.say,
            detector=detector,
            road_network=road_network,
            lidar=bool(lidar_topic or lidar),
            progress=progress,
        )
    wrote = f"wrote {output / BUNDLE} and {output / PAGE}"
    options.show(as_json, report, *report["notes"], report["summary"], wrote)
