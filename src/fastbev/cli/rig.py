"""`fastbev rig`: the commands that make, check and improve a rig file."""

import typer

from fastbev.cli import rig_check, rig_fit, rig_import

app = typer.Typer(
    help="Import, check and fit a calibration.", no_args_is_help=True, rich_markup_mode=None
)
app.command("import", cls=rig_import.Command)(rig_import.command)
app.command("check")(rig_check.command)
app.command("fit")(rig_fit.command)
