from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fastbev.cli.options import (
    Device,
    DeviceOption,
    DevicesOption,
    JsonOption,
    NodesOption,
    print_json,
)
from fastbev.cli.user_code import BackboneOption, called
from fastbev.metrics.report import counted

STOPPED = 3  # the exit status of a run that a signal ended early


def train(
    config: Annotated[Path, typer.Argument(help="A recipe, such as recipes/demo.yaml.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="DIR", help="By default, runs/ and the recipe's name."
        ),
    ] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in seconds=30."),
    ] = None,
    device: DeviceOption = Device.cpu,
    devices: DevicesOption = 1,
    nodes: NodesOption = 1,
    backbone: BackboneOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a model. Run it again to resume."""
    from fastbev.train.recipe import load_recipe  # imports torch

    recipe = load_recipe(config, changes or ())
    folder = output or Path("runs", config.stem)

    from fastbev.train.fitting import MODEL, fit

    outcome = fit(recipe, folder, device.value, devices, nodes, backbone=called(backbone))
    if not outcome.is_first_process:
        return  # and with status 0, or Lightning would kill the first
    if as_json:
        summary = {k: v for k, v in asdict(outcome).items() if k != "is_first_process"}
        print_json({"model": str(folder / MODEL), **summary})
    else:
        speed = f" at {outcome.frames_per_second:.1f} frames/s" if outcome.frames_per_second else ""
        print(f"wrote {folder / MODEL} after {counted(outcome.steps, 'step')}{speed}")
        if not outcome.finished:
            print("stopped early: run the same command again to resume")
    if not outcome.finished:
        raise typer.Exit(STOPPED)
