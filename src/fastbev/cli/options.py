"""Options that several commands share."""

from enum import Enum
from typing import Annotated

import typer
from pydantic_core import to_json


class Device(str, Enum):
    cpu = "cpu"
    cuda = "cuda"


DeviceOption = Annotated[Device, typer.Option("--device", help="Where to compute.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(report: object) -> None:
    print(to_json(report, indent=2, inf_nan_mode="null").decode())
