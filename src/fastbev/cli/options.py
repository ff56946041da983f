"""Options that several commands share, and the engine or the user's function that they name.

Only the command line can name a function: no file makes code run.
"""

import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic_core import to_json
from rich.console import Console
from rich.progress import Progress

from fastbev.errors import Error
from fastbev.runtime import Bundle, Engine, NativeEngine, OnnxEngine
from fastbev.runtime.bundle import DEMO_BUNDLE
from fastbev.runtime.engine import has_cuda

DEMO_INT8_MODEL = DEMO_BUNDLE.with_name("int8.safetensors")

BackboneOption = Annotated[
    str | None,
    typer.Option(metavar="MODULE:FUNCTION", help="A function of your own that makes the backbone."),
]
_NAME = re.compile(r"(.+\.py|\w+(?:\.\w+)*):(\w+)")


class Device(str, Enum):
    cpu = "cpu"
    cuda = "cuda"


class EngineName(str, Enum):
    native = "native"
    onnx = "onnx"
    torch = "torch"


DeviceOption = Annotated[Device, typer.Option("--device", help="Where to compute.")]
DevicesOption = Annotated[int, typer.Option(min=1, max=64, help="Processes on each machine.")]
NodesOption = Annotated[int, typer.Option(min=1, help="Machines.")]

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
BundleArgument = Annotated[str, typer.Argument(metavar="BUNDLE", help="A bundle, or demo.")]
EngineOption = Annotated[
    EngineName | None,
    typer.Option("--engine", help="What runs a bundle's graphs. On a GPU: native."),
]
CheckpointOption = Annotated[
    str | None,
    typer.Option(metavar="MODEL", help="As --engine torch, if the bundle is of this model."),
]
AnyRigOption = Annotated[
    bool, typer.Option("--any-rig", help="Accept cameras unlike those it was trained on.")
]
RootOption = Annotated[str | None, typer.Option(metavar="DIR", help="Where the images are.")]
VersionOption = Annotated[str | None, typer.Option(help="The tables, such as v1.0-mini.")]
DrivesOption = Annotated[
    list[str] | None,
    typer.Option("--drive", help="Use only this drive, or nuScenes split. Repeatable."),
]


def output(text: str, metavar: str | None = None) -> Any:
    return typer.Option("--output", "-o", metavar=metavar, help=text)


def setting(text: str) -> Any:
    return typer.Option("--set", metavar="KEY=VALUE", help=text)


def show(as_json: bool, report: object, *lines: object) -> None:
    """A command's result: the report as JSON, or else the lines."""
    if as_json:
        lines = (to_json(report, indent=2, inf_nan_mode="null").decode(),)
    print(*lines, sep="\n")


def say(line: object) -> None:
    print(line, file=sys.stderr)


def warn(*lines: object) -> None:
    for line in lines:
        say(f"fastbev: {line}")


def unused_cameras(given: Sequence[str], known: Sequence[str]) -> list[str]:
    """A note, if a rig has cameras beside those of a model, which are left out."""
    others = [name for name in given if name not in known]
    if not others or not set(known) <= set(given):
        return []
    return [
        f"the model leaves out {', '.join(others)}: to use every camera, train on this rig, or "
        "export with --rig and --any-rig"
    ]


def require_folder_of(path: Path) -> None:
    if not path.parent.is_dir():
        raise Error(f"cannot write {path}: there is no folder {path.parent}")


def progress_bars() -> Progress:
    """They show only on a terminal."""
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that advances it."""
    with progress_bars() as bars:
        yield partial(bars.advance, bars.add_task(label, total=total))


def demo_checkpoint() -> str:
    """The shipped model file that the shipped bundle was exported from."""
    return str(DEMO_INT8_MODEL) if Bundle.open("demo").precision == "int8" else "demo"


def engine_for(
    bundle_name: str, device: Device, checkpoint: str | None = None, name: EngineName | None = None
) -> Engine:
    if checkpoint and name is not None and name != EngineName.torch:
        raise Error(
            f"--checkpoint is for the PyTorch engine: leave it out, or --engine {name.value}"
        )
    if name == EngineName.native or (name is None and not checkpoint and device == Device.cuda):
        bundle = Bundle.open(bundle_name)
        if name or isinstance(bundle.default_engine(device.value), NativeEngine):
            return NativeEngine(_other(bundle_name, device) if bundle.left_out else None)
    return _other(bundle_name, device, checkpoint, name)


def _other(
    bundle_name: str, device: Device, checkpoint: str | None = None, name: EngineName | None = None
) -> Engine:
    on_gpu = device == Device.cuda and find_spec("torch")
    if name is None and (checkpoint or (on_gpu and (bundle_name == "demo" or not has_cuda()))):
        name = EngineName.torch
    if name != EngineName.torch:
        return OnnxEngine()
    from fastbev.nn.engine import TorchEngine  # imports torch
    from fastbev.nn.models import open_model

    if bundle_name == checkpoint == "demo":
        checkpoint = demo_checkpoint()
    return TorchEngine(open_model(checkpoint) if checkpoint else None)


def reuses(bundle: Bundle, engine: Engine) -> bool:
    """Whether it skips tiles by default, which the native engine does not."""
    native = bundle.native_graphs if isinstance(engine, NativeEngine) else ()
    return any(kind == "reuse" and name not in native for name, kind in bundle.stage_kinds.items())


def is_function(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not os.path.exists(name)


def called(name: str | None) -> Any:
    """What `package.module:function` or `file.py:function` gives. None gives None."""
    if name is None:
        return None
    if not (parts := _NAME.fullmatch(name)):
        raise Error(f"{name} is not of the form package.module:function")
    source, function = parts.groups()
    is_file = source.endswith(".py") and os.path.isfile(source)
    folder, module = os.path.split(source.removesuffix(".py")) if is_file else (".", source)
    sys.path.insert(0, os.path.abspath(folder))
    try:
        names = vars(importlib.import_module(module))
        if not callable(names.get(function)):
            raise Error(f"{source} has no function {function}")
        return names[function]()
    except Error:
        raise
    except Exception as error:  # a stranger's code may raise anything
        raise Error(
            f"{name} raised {type(error).__name__}: {' '.join(str(error).split())}"
        ) from error
