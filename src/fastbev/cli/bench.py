from typing import Annotated

import typer
from rich.console import Console

from fastbev.cli.options import Device, DeviceOption, JsonOption, print_json


def bench(
    workloads: Annotated[
        list[str] | None,
        typer.Argument(
            help="Such as ground, lookup-live, splat-large, deform-backward, warp, picture, "
            "preprocess, decode, frame, energy, compat-bev-pool or bevformer-base. "
            "By default, the device's usual set.",
            show_default=False,
        ),
    ] = None,
    device: DeviceOption = Device.cpu,
    baselines: Annotated[bool, typer.Option(help="Time the other libraries too.")] = True,
    as_json: JsonOption = False,
) -> None:
    """Time fastbev against the memory floor and the best library calls."""
    from fastbev.bench import runner, table  # imports torch

    messages = Console(stderr=True, markup=False, highlight=False)
    with messages.status("measuring the copy rate") as status:
        report = runner.run(workloads or [], device.value, baselines, status.update)
    if as_json:
        print_json(report)
    else:
        Console().print(table.render(report))
    for failure in report.failures:
        messages.print(f"fastbev: {failure.workload} failed: {failure.problem}", soft_wrap=True)
    if wrong := report.wrong_results():
        messages.print(f"fastbev: wrong results from {'; '.join(wrong)}", soft_wrap=True)
    if wrong or report.failures:
        raise typer.Exit(1)
