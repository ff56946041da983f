"""The commands that describe and time this machine: `info` and `bench`."""

from dataclasses import asdict
from typing import Annotated

import typer
from rich.console import Console

from fastbev.cli.options import Device, DeviceOption, JsonOption, show
from fastbev.ops.install import backends, include_path, library_path


def info(as_json: JsonOption = False) -> None:
    """Say which back ends this install has, and why one is missing."""
    found = backends()
    paths = {"library": str(library_path()), "include": str(include_path())}
    lines = [
        ("fastbev", found.version),
        ("cpu", f"{found.cpu_kernels} kernels, {found.cpu_threads} threads"),
    ]
    if found.cuda_architectures:
        lines.append(("cuda", f"compiled for {found.cuda_architectures}"))
    if found.cuda_problem:
        lines.append(("cuda", f"unavailable: {found.cuda_problem}"))
    for index, gpu in enumerate(found.cuda_devices):
        size = f"{gpu.memory_bytes / 2**30:.0f} GiB, {gpu.l2_bytes / 2**20:.0f} MiB of L2"
        kind = f"sm_{gpu.compute_capability}, {gpu.multiprocessors} multiprocessors"
        lines.append((f"cuda:{index}", f"{gpu.name}, {kind}, {size}"))
    lines += paths.items()
    show(as_json, asdict(found) | paths, *(f"{label:<9}{text}" for label, text in lines))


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
    from fastbev.bench import (
        results,  # imports torch
        runner,
    )

    messages = Console(stderr=True, markup=False, highlight=False)
    with messages.status("measuring the copy rate") as status:
        report = runner.run(workloads or [], device.value, baselines, status.update)
    if as_json:
        show(as_json, report)
    else:
        Console().print(results.render(report))
    for failure in report.failures:
        messages.print(f"fastbev: {failure.workload} failed: {failure.problem}", soft_wrap=True)
    if wrong := report.wrong_results():
        messages.print(f"fastbev: wrong results from {'; '.join(wrong)}", soft_wrap=True)
    if wrong or report.failures:
        raise typer.Exit(1)
