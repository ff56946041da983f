from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from fastbev import data, files
from fastbev.cli.options import Device, DeviceOption
from fastbev.errors import Error

ASSETS = Path(__file__).parents[1] / "demo"
VIDEO, STILL, NOTE = "drive.mp4", "drive.png", "drive.txt"
_SIGNATURE = "Written by fastbev demo.\n"


def demo(
    folder: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")
    ] = Path("demo"),
    device: DeviceOption = Device.cpu,
) -> None:
    """Run the shipped model on a simulated drive, and write a video and a still."""
    from fastbev.nn.models import open_model  # imports torch
    from fastbev.train import showing
    from fastbev.train.provenance import SIMULATOR_ONLY
    from fastbev.train.sources import torch_device

    place = torch_device(device.value)
    model = open_model(ASSETS / "model.safetensors").fold().to(place)
    drive = data.open_dataset(ASSETS / "drive")
    caption = f"Simulated images. {SIMULATOR_ONLY}"
    _claim(folder, caption)
    console = Console(stderr=True)
    drawn = showing.pictures(model, drive, place, caption)
    shown = track(
        drawn,
        "driving",
        len(drive),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    pictures, box_counts = zip(*shown, strict=True)
    rate = 1e9 / (drive[1].stamp_ns - drive[0].stamp_ns)
    showing.write_video(folder / VIDEO, list(pictures), rate)
    later = range(len(drive) // 2, len(drive))  # these have a history, and so velocities
    data.write_image(folder / STILL, pictures[max(later, key=box_counts.__getitem__)])
    print(f"wrote {folder / VIDEO} and {folder / STILL}\n{caption}")


def _claim(folder: Path, caption: str) -> None:
    """Only an earlier demo's files are replaced."""
    note = folder / NOTE
    if not (note.is_file() and note.read_bytes().startswith(_SIGNATURE.encode())):
        for name in (VIDEO, STILL, NOTE):
            if (folder / name).exists():
                raise Error(f"{folder / name} is not from this demo: remove it, or change -o")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make the folder {folder}: {error.strerror}") from None
    files.write_atomically(note, f"{_SIGNATURE}{caption}\n".encode())
