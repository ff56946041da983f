"""`fastbev rig`: the commands that make, check and improve a rig file."""

import typer

app = typer.Typer(
    help="Import, check and fit a calibration.", no_args_is_help=True, rich_markup_mode=None
)
