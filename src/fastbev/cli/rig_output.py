from collections.abc import Iterable
from pathlib import Path

from fastbev.errors import Error
from fastbev.files import protect_inputs


def require_rig_output(output: Path, inputs: Iterable[Path]) -> None:
    """An earlier rig file may be replaced, but no input and no other file."""
    from fastbev.geometry import rig_file  # pydantic is slow to import

    protect_inputs(output, inputs)
    if output.is_file() and output.stat().st_size:
        try:
            rig_file.read(output)
        except Error:
            raise Error(f"{output} exists and is not a rig file: choose another output") from None
