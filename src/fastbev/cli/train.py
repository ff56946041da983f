"""The commands that make and measure a model: `import`, `train`, `slim` and `profile`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fastbev.cli import options
from fastbev.cli.options import BackboneOption, Device, DeviceOption, JsonOption, NodesOption
from fastbev.cli.streaming import unwinding_when_killed
from fastbev.errors import Error
from fastbev.files import protect_inputs
from fastbev.metrics.report import counted

if TYPE_CHECKING:
    from fastbev.nn.timing import Call, Profile

STOPPED = 3  # the exit status of a run that a signal ended early
OVER_BUDGET = 1


@contextmanager
def exiting_when_stopped() -> Iterator[None]:
    from fastbev.train.slim.run import Stopped  # imports torch

    try:
        yield
    except Stopped as stopped:
        options.say(stopped)
        raise typer.Exit(STOPPED) from None


class Revision(str, Enum):
    rev2022 = "rev2022"
    rev2023 = "rev2023"


@unwinding_when_killed()
def import_(
    checkpoint: Annotated[Path, typer.Argument(help="A .pth of BEVFormer tiny, small or base.")],
    output: Annotated[Path, options.output("The model file to write.", "MODEL")],
    revision: Annotated[
        Revision,
        typer.Option(help="rev2023 for weights trained with BEVFormer's code since July 2023."),
    ] = Revision.rev2022,
    as_json: JsonOption = False,
) -> None:
    """Convert an official BEVFormer checkpoint, without running its code."""
    from fastbev.nn.bevformer.model import import_checkpoint  # imports torch
    from fastbev.nn.checkpoint import save_model

    protect_inputs(output, [checkpoint])
    imported = import_checkpoint(checkpoint, revision.value)
    save_model(imported.model, output)
    config = imported.model.config
    parameters = sum(parameter.numel() for parameter in imported.model.parameters())
    report = {
        "output": str(output),
        "kind": config.kind,
        "variant": imported.variant,
        "revision": config.revision,
        "classes": config.classes,
        "parameters": parameters,
        "unused_keys": imported.unused_keys,
    }
    described = f"BEVFormer-{imported.variant} ({config.revision})"
    wrote = f"wrote {output}: {described}, {parameters / 1e6:.1f} million parameters"
    unused = (f"unused: {key if key.isprintable() else ascii(key)}" for key in imported.unused_keys)
    options.show(as_json, report, wrote, *unused)


def train(
    config: Annotated[Path, typer.Argument(help="A recipe, such as recipes/demo.yaml.")],
    output: Annotated[
        Path | None, options.output("By default, runs/ and the recipe's name.", "DIR")
    ] = None,
    changes: Annotated[
        list[str] | None, options.setting("Change a setting, as in seconds=30.")
    ] = None,
    device: DeviceOption = Device.cpu,
    devices: options.DevicesOption = 1,
    nodes: NodesOption = 1,
    backbone: BackboneOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a model. Run it again to resume."""
    from fastbev.train.recipe import load_recipe  # imports torch

    recipe = load_recipe(config, changes or ())
    folder = output or Path("runs", config.stem)

    from fastbev.train.fitting import MODEL, fit

    outcome = fit(recipe, folder, device.value, devices, nodes, backbone=options.called(backbone))
    if not outcome.is_first_process:
        return  # and with status 0, or Lightning would kill the first
    summary = {k: v for k, v in asdict(outcome).items() if k != "is_first_process"}
    speed = f" at {outcome.frames_per_second:.1f} frames/s" if outcome.frames_per_second else ""
    wrote = f"wrote {folder / MODEL} after {counted(outcome.steps, 'step')}{speed}"
    resume = [] if outcome.finished else ["stopped early: run the same command again to resume"]
    options.show(as_json, {"model": str(folder / MODEL), **summary}, wrote, *resume)
    if not outcome.finished:
        raise typer.Exit(STOPPED)


class Replace(str, Enum):
    heads = "heads"
    all = "all"


def slim(
    model: Annotated[str, typer.Argument(help="The teacher: a model file.")],
    data: Annotated[str, typer.Argument(help="Any data set, labelled or not, or simulator.")],
    output: Annotated[Path, options.output("The run's folder.", "DIR")],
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
        list[str] | None, options.setting("A setting, as in distil.seconds=600.")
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
    from fastbev.train.slim.run import Slimming, require_step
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
        backbone=options.called(backbone),
        device=device.value,
        say=options.say,
    )
    with exiting_when_stopped(), run:
        report = run.until(until)
    if report is None:
        stopped = f"stopped after {until}: run it again without --until to go on"
        options.show(as_json, {"folder": str(output), "until": until}, stopped)
        return
    verdict = report["verdict"]
    options.show(as_json, report, *report["notes"], verdict["text"], f"wrote {output / PAGE}")
    if not verdict["passed"]:
        raise typer.Exit(OVER_BUDGET)


def profile(
    model: Annotated[
        str,
        typer.Argument(
            help="A checkpoint, a YAML configuration, demo, a preset (tiny, slim, street, wide, "
            "bevformer) or bevformer-tiny, -small or -base."
        ),
    ],
    device: DeviceOption = Device.cpu,
    batch: Annotated[int, typer.Option(help="Frames in each call.")] = 1,
    half: Annotated[
        bool | None,
        typer.Option("--half/--full", help="float16 or float32. By default, half on a GPU."),
    ] = None,
    budget_ms: Annotated[float, typer.Option(help="The time that a call may take.")] = 33.0,
    budget_tops: Annotated[float, typer.Option(help="The arithmetic that is to be had.")] = 30.0,
    as_json: JsonOption = False,
) -> None:
    """Give each stage's parameters, multiply-adds, time and memory, against a budget."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the memory profiler logs every start
    from fastbev.nn import timing  # imports torch, or says how to install it
    from fastbev.nn.models import open_model

    # isort: split
    import torch

    budget, where = timing.Budget(budget_ms, budget_tops), torch.device(device.value)
    if device == Device.cuda and not torch.cuda.is_available():
        raise Error("PyTorch finds no CUDA device: use --device cpu")
    dtype = torch.float16 if (device == Device.cuda if half is None else half) else torch.float32
    opened = open_model(model, untrained=True).to(where, dtype)
    opened.to(memory_format=torch.channels_last)

    def peak_bytes(call: "Call") -> int:
        def discarding() -> list[torch.Tensor]:
            call()
            return []

        return timing.scratch_bytes(discarding, where)

    meters = timing.Meters(lambda call: timing.seconds_per_call([call], where, False), peak_bytes)
    with timing.recycled_memory():
        report = timing.profile_model(opened, meters, batch, budget)
    options.show(as_json, report, *_lines(report))


def _lines(report: "Profile") -> list[str]:
    lines = [f"{'stage':<14}{'parameters':>12}{'GMAC':>10}{'ms':>11}{'peak MB':>10}"]
    lines += [
        f"{cost.name:<14}{cost.parameters:>12,}{cost.multiply_adds / 1e9:>10.2f}"
        f"{cost.milliseconds:>11.3f}{cost.peak_bytes / 1e6:>10.1f}"
        for cost in (*report.stages, report.total)
    ]
    verdicts, budget = ("over", "within"), report.budget
    lines += [
        "",
        f"time: {report.total.milliseconds:.3f} ms for a batch of {report.batch} in {report.dtype} "
        f"on this {report.device}, {verdicts[report.within_time]} {budget.milliseconds:g} ms",
        f"arithmetic: {report.tops:.2f} TOPS for a frame in {budget.milliseconds:g} ms, "
        f"{verdicts[report.within_tops]} {budget.tops:g} TOPS",
    ]
    if folding := report.folding:
        before, after = folding.before, folding.after
        lines.append(
            f"folding the segmentation head: {before.parameters:,} to {after.parameters:,} "
            f"parameters, {before.milliseconds:.3f} to {after.milliseconds:.3f} ms "
            f"({folding.speedup:.2f} times as fast), "
            f"logits change by at most {folding.largest_change:.1e} in float32"
        )
    return lines
