"""What the commands that stream a recording share."""

import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from fastbev.data.recordings import Recording
from fastbev.errors import Error

FpsOption = Annotated[
    float | None, typer.Option(help="Images a second, where their names hold no stamps.")
]
ToleranceOption = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="How far an image may be from its frame's time."),
]


def require_no_input(output: Path, inputs: Iterable[Path]) -> None:
    if not os.path.exists(output):
        return
    target = Path(os.path.realpath(output))
    if any(target.is_relative_to(os.path.realpath(path)) for path in inputs):
        raise Error(f"{output} is one of the inputs: choose another output")


def recording_report(recording: Recording) -> dict[str, Any]:
    return {
        "rate": recording.rate,
        "dropped": {name: recording.dropped[name] for name in recording.rig.names},
        "notes": recording.notes,
        "problems": recording.problems,
    }


def dropped_text(report: Mapping[str, Any]) -> str:
    counts = [f"{name} in {count}" for name, count in report.get("dropped", {}).items() if count]
    return f"dropped, and so unseen: {', '.join(counts)} of the frames" if counts else ""


def finish(report: Mapping[str, Any], failed: bool = False) -> None:
    for line in (*report.get("notes", ()), *report.get("problems", ())):
        print(f"fastbev: {line}", file=sys.stderr)
    if failed or report.get("problems"):
        raise typer.Exit(1)


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """By default it ends the process at once, which would leave the partial output behind."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)
