import os
from typing import TYPE_CHECKING, Annotated

import typer

from fastbev.cli.options import Device, DeviceOption, JsonOption, print_json
from fastbev.errors import Error

if TYPE_CHECKING:
    from fastbev.nn.profile import Call, Profile


def profile(
    model: Annotated[
        str,
        typer.Argument(
            help="A checkpoint, a YAML configuration, demo, a preset (tiny, slim, wide, bevformer) "
            "or bevformer-tiny, -small or -base."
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
    from fastbev.nn.models import open_model  # imports torch, or says how to install it
    from fastbev.nn.profile import Budget, Meters, profile_model

    # isort: split
    import torch

    from fastbev.nn import timing

    budget, where = Budget(budget_ms, budget_tops), torch.device(device.value)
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

    meters = Meters(lambda call: timing.seconds_per_call([call], where, False), peak_bytes)
    with timing.recycled_memory():
        report = profile_model(opened, meters, batch, budget)
    if as_json:
        print_json(report)
    else:
        print("\n".join(_lines(report)))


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
