import sys
from pathlib import Path
from typing import Annotated

import typer

from fastbev.cli import label, options, streaming
from fastbev.cli.train import STOPPED


@streaming.unwinding_when_killed()
def adapt(
    data: streaming.DataArgument,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The run's folder.")
    ],
    rig: label.RigOption = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A setting, as in real.steps=5000."),
    ] = None,
    detector: label.DetectorOption = None,
    road_network: label.RoadNetworkOption = None,
    lidar: label.LidarOption = False,
    lidar_topic: label.LidarTopicOption = None,
    odometry: streaming.OdometryOption = None,
    standing: streaming.StandingOption = False,
    fps: streaming.FpsOption = None,
    tolerance: streaming.ToleranceOption = None,
    rate: label.RateOption = None,
    frames: label.FramesOption = None,
    root: options.RootOption = None,
    version: options.VersionOption = None,
    drives: options.DrivesOption = None,
    device: options.DeviceOption = options.Device.cpu,
    as_json: options.JsonOption = False,
) -> None:
    """Make an INT8 model for your rig from unlabelled drives. Run it again to resume."""
    opened = label.open_drives(
        data, rig, lidar_topic or lidar, odometry, standing, fps, tolerance, root, version, drives
    )
    from fastbev.adapt import run  # imports torch
    from fastbev.adapt.report import PAGE
    from fastbev.adapt.settings import AdaptSettings
    from fastbev.train.slim.folder import BUNDLE
    from fastbev.train.slim.run import Stopped

    try:
        with label.stages() as progress:
            report = run.adapt(
                [drive.thinned(rate, frames) for drive in opened],
                output,
                AdaptSettings().changed(changes or ()),
                device=device.value,
                say=lambda line: print(line, file=sys.stderr),
                detector=detector,
                road_network=road_network,
                lidar=bool(lidar_topic or lidar),
                progress=progress,
            )
    except Stopped as stopped:
        print(stopped, file=sys.stderr)
        raise typer.Exit(STOPPED) from None
    if as_json:
        options.print_json(report)
    else:
        wrote = f"wrote {output / BUNDLE} and {output / PAGE}"
        print(*report["notes"], report["summary"], wrote, sep="\n")
