"""The commands that write simulated data: `simulate` and `sample-bag`."""

from pathlib import Path
from typing import Annotated

import typer

from fastbev import data
from fastbev.cli import options
from fastbev.cli.options import Device, DeviceOption, JsonOption
from fastbev.cli.streaming import unwinding_when_killed
from fastbev.geometry import Camera, Rig, builtin_rig

BUILTIN_WIDTH = 704


@unwinding_when_killed()
def simulate(
    folder: Annotated[Path, options.output("A new or empty folder to write.", "DIR")],
    seed: Annotated[
        int, typer.Option(min=0, max=2**62, help="Of the first drive. Later ones count up.")
    ] = 0,
    frames: Annotated[
        int | None, typer.Option(min=1, max=1_000_000, help="How many. One drive's by default.")
    ] = None,
    traffic: Annotated[
        Path | None, typer.Option(metavar="LOG.json", help="Replay this log's road and traffic.")
    ] = None,
    rig_file: Annotated[
        Path | None, typer.Option("--rig", metavar="RIG", help="The built-in rig by default.")
    ] = None,
    rate: Annotated[float, typer.Option(help="Frames a second.")] = 2.0,
    width: Annotated[
        int | None,
        typer.Option(min=1, help=f"Scale the images. The built-in rig's are {BUILTIN_WIDTH} wide."),
    ] = None,
    quality: Annotated[int, typer.Option(min=1, max=100, help="Of the JPEG files.")] = 92,
    device: DeviceOption = Device.cpu,
    as_json: JsonOption = False,
) -> None:
    """Render labelled drives through a simulated town, as a plain folder."""
    from fastbev.simulate import SimulatedDrives, Simulator, TrafficLog  # imports torch

    rig = builtin_rig() if rig_file is None else Rig.load(rig_file)
    if scaled := width or (BUILTIN_WIDTH if rig_file is None else None):
        rig = rig.map(lambda camera: _scaled(camera, scaled))
    log = None if traffic is None else TrafficLog.load(traffic)
    seeds = range(seed, seed + (frames if frames and log is None else 1))
    simulator = Simulator(rig, device.value, traffic=log)
    drives = SimulatedDrives(simulator, seeds, rate=rate, frames=frames)
    with options.progress_bar("rendering", len(drives)) as advance:
        data.write_folder(folder, drives, quality=quality, progress=lambda _: advance(1))
    report = {"output": str(folder), "frames": len(drives), "cameras": rig.names}
    note = "; the log has no more at this rate" if frames and len(drives) < frames else ""
    wrote = f"wrote {folder}: {len(drives)} simulated frames of {len(rig)} cameras{note}"
    options.show(as_json, report, wrote)


def _scaled(camera: Camera, width: int) -> Camera:
    return camera.resize(width, max(round(camera.height * width / camera.width), 1))


@unwinding_when_killed()
def sample_bag(
    output: Annotated[Path, options.output("The ROS 1 bag to write.", "FILE")] = Path("drive.bag"),
    frames: Annotated[int, typer.Option(min=1, max=100_000, help="How many, at 15 a second.")] = 60,
) -> None:
    """Write the tutorial's bag: a simulated car with four fisheyes and a slightly wrong tf."""
    from fastbev.data.bags.sample import write_sample

    write_sample(output, frames)
    print(f"wrote {output}: {frames} simulated frames of 4 cameras, with tf and odometry")
