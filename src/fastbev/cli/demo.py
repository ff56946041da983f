from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from fastbev import data, files
from fastbev.cli.options import Device, DeviceOption
from fastbev.data.video import write_video
from fastbev.draw import mark_unseen
from fastbev.draw.drive import Findings, draw_frame
from fastbev.errors import Error
from fastbev.geometry import Grid
from fastbev.runtime import SurroundView

DRIVE = Path(__file__).parents[1] / "demo" / "drive"
VIDEO, STILL, NOTE, FRAME = "drive.mp4", "drive.png", "drive.txt", "frame"
_SIGNATURE = "Written by fastbev demo.\n"
_SHOWN = Grid((-32, 32), (-32, 32), 2 / 3)  # less than the model sees, so that people show
_TOP = Grid(_SHOWN.x, _SHOWN.y, 0.1)


def demo(
    folder: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")
    ] = Path("demo"),
    device: DeviceOption = Device.cpu,
) -> None:
    """Run the shipped model on a simulated drive, and write a video and a still."""
    drive = data.open_dataset(DRIVE)
    surround = SurroundView(drive[0].mounted_rig, _TOP, device=device.value)
    each, caption = _findings(drive, device)
    _claim(folder, caption)
    console, pictures = Console(stderr=True), []
    quiet = not console.is_terminal
    for index, found in enumerate(
        track(each, "driving", len(drive), console=console, transient=True, disable=quiet)
    ):
        frame = drive[index]
        top = mark_unseen(surround(dict(frame.images)), surround.seen, _TOP, frame.rig.footprint)
        pictures.append(draw_frame(frame, top, _SHOWN, found, caption))
    write_video(folder / VIDEO, pictures, 1e9 / (drive[1].stamp_ns - drive[0].stamp_ns))
    data.write_image(folder / STILL, pictures[-1])
    frame.rig.save(folder / FRAME / "rig.yaml")
    for name, image in frame.images.items():
        data.write_image(folder / FRAME / f"{name}.png", image)
    print(f"wrote {folder / VIDEO} and {folder / STILL}\n{caption}")


def _findings(drive: data.Dataset, device: Device) -> tuple[Iterable[Findings | None], str]:
    """What is found in each frame, and the caption that says by what."""
    if not all(map(find_spec, ("torch", "lightning"))):
        caption = "Simulated images, stitched. For boxes and road: pip install 'fastbev[train]'"
        return [None] * len(drive), caption
    from fastbev.nn.models import open_model
    from fastbev.train.provenance import SIMULATOR_ONLY
    from fastbev.train.showing import findings
    from fastbev.train.sources import torch_device

    place = torch_device(device.value)
    model = open_model("demo").fold().to(place)
    return findings(model, drive, place, _SHOWN), f"Simulated images. {SIMULATOR_ONLY}"


def _claim(folder: Path, caption: str) -> None:
    """Only an earlier demo's files are replaced."""
    note = folder / NOTE
    if not (note.is_file() and note.read_bytes().startswith(_SIGNATURE.encode())):
        for name in (VIDEO, STILL, NOTE, FRAME):
            if (folder / name).exists():
                raise Error(f"{folder / name} is not from this demo: remove it, or change -o")
    try:
        (folder / FRAME).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make the folder {folder}: {error.strerror}") from None
    files.write_atomically(note, f"{_SIGNATURE}{caption}\n".encode())
