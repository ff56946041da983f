"""The `fastbev` command."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from fastbev.cli import bench, demo, info, view
from fastbev.errors import Error
from fastbev.ops.install import backends

app = typer.Typer(
    help="Cameras in, bird's-eye view out.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo.demo, view.view, bench.bench, info.info):
    app.command()(command)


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


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="fastbev")
    except (Error, OSError) as error:
        print(f"fastbev: {error}", file=sys.stderr)
        sys.exit(2)
