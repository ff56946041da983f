import os
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from fastbev.cli import options
from fastbev.cli.train import STOPPED
from fastbev.cli.user_code import BackboneOption, called

OVER_BUDGET = 1


class Replace(str, Enum):
    heads = "heads"
    all = "all"


def slim(
    model: Annotated[str, typer.Argument(help="The teacher: a model file.")],
    data: Annotated[str, typer.Argument(help="Any data set, labelled or not, or simulator.")],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="The run's folder.")
    ],
    replace: Annotated[
        Replace, typer.Option(help="The decoder and heads, or the encoder too.")
    ] = Replace.heads,
    max_loss: Annotated[
        str, typer.Option(metavar="SHARE", help="Of mAP and of IoU, as 3% or 0.03.")
    ] = "3%",
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Judge by this model where it is stronger.")
    ] = None,
    validation: Annotated[
        str | None, typer.Option(metavar="DATA", help="Judge on this, not on part of DATA.")
    ] = None,
    until: Annotated[str, typer.Option(metavar="STEP", help="Stop after this step.")] = "report",
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A setting, as in distil.seconds=600."),
    ] = None,
    any_rig: options.AnyRigOption = False,
    root: options.RootOption = None,
    version: options.VersionOption = None,
    device: options.DeviceOption = options.Device.cpu,
    backbone: BackboneOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Make a slim INT8 model from a heavy one, and judge it. Run it again to resume."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or measuring memory logs every start
    from fastbev.train.recipe import DataSettings  # imports torch
    from fastbev.train.slim.report import PAGE
    from fastbev.train.slim.run import Slimming, Stopped, require_step
    from fastbev.train.slim.settings import SlimSettings, share_of

    require_step(until)
    given = {"replace": replace.value, "max_loss": share_of(max_loss), "any_rig": any_rig}
    run = Slimming(
        model,
        DataSettings(path=data, root=root, version=version),
        output,
        SlimSettings(**given).changed(changes or ()),  # type: ignore[arg-type]
        validation=validation,
        against=against,
        backbone=called(backbone),
        device=device.value,
        say=lambda line: print(line, file=sys.stderr),
    )
    try:
        with run:
            report = run.until(until)
    except Stopped as stopped:
        print(stopped, file=sys.stderr)
        raise typer.Exit(STOPPED) from None
    if as_json:
        options.print_json(report or {"folder": str(output), "until": until})
    elif report is None:
        print(f"stopped after {until}: run it again without --until to go on")
    else:
        print(*report["notes"], report["verdict"]["text"], f"wrote {output / PAGE}", sep="\n")
    if report and not report["verdict"]["passed"]:
        raise typer.Exit(OVER_BUDGET)
