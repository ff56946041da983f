"""The commands that show a drive with no training: `view` and `demo`."""

import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from fastbev import data, draw, files
from fastbev.cli import options, streaming
from fastbev.data import images, video
from fastbev.data.images import Image
from fastbev.data.layouts import dataset_files
from fastbev.data.recordings import Moment, Recording
from fastbev.data.recordings.recording import ahead
from fastbev.errors import Error
from fastbev.geometry import Grid
from fastbev.runtime import Bundle, showing
from fastbev.runtime.driving import Driver, Step
from fastbev.runtime.showing import TopViews

Extent = tuple[float, float] | None

_EARLIEST_UNIX_NS = 10**18

DRIVE = Path(__file__).parents[1] / "demo" / "drive"
VIDEO, STILL, NOTE, FRAME = "drive.mp4", "drive.png", "drive.txt", "frame"
_SIGNATURE = "Written by fastbev demo.\n"
_SHOWN = Grid((-32, 32), (-32, 32), 2 / 3)  # less than the model sees, so that people show


@streaming.unwinding_when_killed()
def view(
    rig_path: Annotated[Path, typer.Argument(metavar="RIG", help="The rig file.")],
    sources: Annotated[
        list[str], typer.Argument(help="Images, folders, videos, a bag or NAME=SOURCE.")
    ],
    output: Annotated[Path, options.output("A picture, a video, or a folder for pictures.")],
    x: Annotated[Extent, typer.Option("--x", metavar="MIN MAX", help="Metres forward.")] = None,
    y: Annotated[Extent, typer.Option("--y", metavar="MIN MAX", help="Metres left.")] = None,
    cell: Annotated[float | None, typer.Option(metavar="M", help="Metres to a pixel.")] = None,
    labels: Annotated[
        bool, typer.Option("--labels", help="The images hold class numbers. Unseen is 255.")
    ] = False,
    at: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="Start this far into a recording.")
    ] = 0,
    frames: Annotated[int | None, typer.Option(min=1, help="Stop after this many.")] = None,
    fps: streaming.FpsOption = None,
    tolerance: streaming.ToleranceOption = None,
    device: options.DeviceOption = options.Device.cpu,
    as_json: options.JsonOption = False,
) -> None:
    """Stitch the cameras' images, or a whole recording, into a view from above."""
    single = _is_one_picture(output, labels)
    rig, masks = streaming.read_rig(rig_path)
    # An earlier picture may be named after a camera, but its size tells it from a frame.
    earlier = [output] if single and not any(images.could_be_from(output, c) for c in rig) else []
    grid = draw.fit_grid(rig, x, y, cell)
    recording = streaming.scan_recording(
        rig,
        sources,
        fps=fps,
        tolerance=tolerance,
        labels=labels,
        ignored=[*earlier, *masks],
        prefer_stills=single,
    )
    files.protect_inputs(output, [*recording.inputs, *masks, rig_path])
    if recording.dataset is not None:
        files.protect_inputs(output, dataset_files(recording.dataset))
    views = TopViews(rig, grid, labels, device.value)
    extent = f"x {grid.x[0]:g} to {grid.x[1]:g} m, y {grid.y[0]:g} to {grid.y[1]:g} m"
    if not views.surround.seen.any():
        raise Error(f"no camera sees the ground at {extent}: change --x and --y")
    if single and not recording.still:
        recording.notes.append(f"this is the frame at {at:g} s: for all of them, write a .mp4")
    started = time.perf_counter()
    count, encoding = _write(output, single, recording, views, at, 1 if single else frames)
    seconds = time.perf_counter() - started
    report = {
        "output": str(output).encode(errors="backslashreplace").decode(),
        "width": grid.shape[1],
        "height": grid.shape[2],
        "cell": grid.cell,
        "x": grid.x,
        "y": grid.y,
        "frames": count,
        "frames_per_second": count / seconds,
        "decoding_ms": 1e3 * recording.decoding_seconds / count,
        "stitching_ms": 1e3 * views.seconds / count,
        "encoding_ms": 1e3 * encoding / count,
        **streaming.recording_report(recording),
    }
    options.show(as_json, report, _as_text(report, extent, single))
    streaming.finish(report)


def _is_one_picture(output: Path, labels: bool) -> bool:
    options.require_folder_of(output)
    suffix = output.suffix.lower()
    if suffix not in ("", *images.SUFFIXES, *video.SUFFIXES):
        raise Error(
            f"cannot tell what to write to {output}: end it in .png, .jpg or .mp4, or give a "
            "folder with no suffix"
        )
    if labels and suffix not in ("", *images.LABEL_SUFFIXES):
        raise Error(f"{suffix} would change the labels: write a .png, or a folder of them")
    return suffix in images.SUFFIXES


def _write(
    output: Path, single: bool, recording: Recording, views: TopViews, at: float, frames: int | None
) -> tuple[int, float]:
    """How many frames were written, and the processor time that encoding them took."""
    count = 0

    def counted(
        pictures: Iterable[tuple[int, Image]], advance: Callable[[int], None]
    ) -> Iterator[tuple[int, Image]]:
        nonlocal count
        for picture in pictures:
            yield picture
            count += 1
            advance(1)

    left = max(recording.count - int(min(at * recording.rate, recording.count)), 1)
    with (
        options.progress_bar("stitching", min(left, frames or left)) as advance,
        closing(recording.moments(at, frames)) as moments,
        closing(_stitched(moments, views)) as made,
    ):
        pictures, started = counted(made, advance), time.thread_time()
        if single:
            [(_, picture)] = pictures
            data.write_image(output, picture)
        elif output.suffix:
            paced = video.paced(pictures, recording.period_ns, views.blank)
            video.write_video(output, paced, recording.rate)
        else:
            video.write_images(output, _named(pictures, recording.period_ns))
        return count, time.thread_time() - started


def _stitched(
    moments: Iterator[Moment], views: TopViews
) -> Generator[tuple[int, Image], None, None]:
    # The way to the first may be long, and only this thread hears Ctrl-C.
    every = itertools.chain([next(moments)], moments)
    yield from ahead((moment.stamp_ns, views(moment.images)) for moment in every)


def _named(pictures: Iterable[tuple[int, Image]], period_ns: int) -> Iterator[tuple[str, Image]]:
    """By Unix time where that is known, and else by the frame's place in time."""
    number = -1
    for stamp, picture in pictures:
        number = stamp if stamp >= _EARLIEST_UNIX_NS else max(round(stamp / period_ns), number + 1)
        yield f"{number:06d}.png", picture


def _as_text(report: dict[str, Any], extent: str, single: bool) -> str:
    size = f"{report['width']} x {report['height']} pixels of {report['cell']:g} m, {extent}"
    stages = (f"{s} {report[f'{s}_ms']:.1f}" for s in ("decoding", "stitching", "encoding"))
    lines = [
        f"wrote {report['output']}: {size}",
        f"{report['frames']} frames at {report['rate']:.4g} a second, "
        f"made at {report['frames_per_second']:.1f} a second" * (not single),
        f"milliseconds a frame, overlapping: {', '.join(stages)}" * (not single),
        streaming.dropped_text(report),
    ]
    return "\n".join(filter(None, lines))


@streaming.unwinding_when_killed()
def demo(
    folder: Annotated[Path, options.output("The folder to write.", "DIR")] = Path("demo"),
    engine_name: options.EngineOption = None,
    device: options.DeviceOption = options.Device.cpu,
) -> None:
    """Run the shipped model on a simulated drive, and write a video and a still."""
    drive, bundle = data.open_dataset(DRIVE), Bundle.open("demo")
    engine = options.engine_for("demo", device, None, engine_name)
    caption = showing.caption_of(bundle, simulated=True)
    driver = Driver(bundle, device=device.value, engine=engine, min_score=showing.LEAST_SCORE)
    _claim(folder, caption)
    with options.progress_bar("driving", len(drive)) as advance:
        pictures = showing.pictures(_whole(driver.along(drive), advance), bundle, _SHOWN, caption)
        last = video.write_video(folder / VIDEO, pictures, showing.frame_rate(drive))
    data.write_image(folder / STILL, last)
    frame = drive[len(drive) - 1]
    frame.rig.save(folder / FRAME / "rig.yaml")
    for name, image in frame.images.items():
        data.write_image(folder / FRAME / f"{name}.png", image)
    print(f"wrote {folder / VIDEO} and {folder / STILL}, by {engine}\n{caption}")


def _whole(steps: Iterable[Step], advance: Callable[[int], None]) -> Iterator[Step]:
    for step in steps:
        if step.message:
            raise Error(step.message)
        yield step
        advance(1)


def _claim(folder: Path, caption: str) -> None:
    """Only an earlier demo's files are replaced."""
    note = folder / NOTE
    if not (note.is_file() and note.read_bytes().startswith(_SIGNATURE.encode())):
        for name in (VIDEO, STILL, NOTE, FRAME):
            if (folder / name).exists():
                raise Error(f"{folder / name} is not from this demo: remove it, or change -o")
    files.make_folder(folder)
    files.write_atomically(note, f"{_SIGNATURE}{caption}\n".encode())  # first, to own the rest
    files.make_folder(folder / FRAME)
