"""The `fastbev` command."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import cv2
import typer

from fastbev.cli import bench, eval, export, label, options, rig, run, simulate, train, view
from fastbev.errors import Error
from fastbev.ops.install import backends

app = typer.Typer(
    help="Cameras in, bird's-eye view out.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (view.demo, view.view, bench.bench, bench.info):
    app.command()(command)
app.command("import")(train.import_)
app.command()(label.label)
app.command()(train.train)
app.command("eval")(eval.eval_)
app.command()(simulate.simulate)
app.command()(train.profile)
app.command()(train.slim)
app.command()(label.adapt)
app.command()(export.export)
app.command()(export.verify)
app.command()(run.run)
app.command("sample-bag")(simulate.sample_bag)
app.add_typer(rig.app, name="rig")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fastbev {backends().version}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def _flush_results() -> None:
    """At exit, a full disk would give Python's own lines and status."""
    try:
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for what it still holds
        if not isinstance(error, BrokenPipeError):
            raise Error(f"cannot write the standard output: {error.strerror}") from None


def main(arguments: Sequence[str] | None = None) -> None:
    # OpenCV would print its own lines about a damaged image before ours.
    getattr(cv2.utils, "logging", cv2).setLogLevel(0)  # it moved between releases
    warnings.filterwarnings("ignore", module=r"PIL\.")  # and so would Pillow, of damaged EXIF
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path need not fit the terminal
    try:
        try:
            app(arguments, prog_name="fastbev")
        finally:
            _flush_results()
    except (Error, OSError) as error:
        options.warn(error)
        sys.exit(2)
