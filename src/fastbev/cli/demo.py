import contextlib
from pathlib import Path
from typing import Annotated

import typer

from fastbev import data, draw
from fastbev.cli.options import Device, DeviceOption
from fastbev.errors import Error
from fastbev.geometry import Grid, Rig, builtin_rig
from fastbev.runtime import SurroundView

SHEET_ORDER = ("front", "back", "front_left", "front_right", "back_left", "back_right")


def demo(
    folder: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")
    ] = Path("demo"),
    device: DeviceOption = Device.cpu,
) -> None:
    """Show a painted road to six cameras, and stitch the view from above."""
    rig = builtin_rig().map(lambda camera: camera.resize(1280, 720))
    grid = Grid(x=(-13, 15), y=(-12, 12), cell=0.04)
    surround = SurroundView(rig, grid, antialias=True, device=device.value)
    _prepare(folder, rig)
    images = {name: draw.photograph_road(rig[name]) for name in SHEET_ORDER}
    top = draw.mark_unseen(surround(images), surround.seen, grid, rig.footprint)
    rig.save(folder / "rig.yaml")
    for name, image in {**images, "top": top, "overview": draw.contact_sheet(images, top)}.items():
        data.write_image(folder / f"{name}.png", image)
    print(f"wrote {folder / 'overview.png'}; beside it are top.png, the camera views and rig.yaml")


def _prepare(folder: Path, rig: Rig) -> None:
    """Real rigs and frames have the same names as the demo's, so only a demo is replaced."""
    with contextlib.suppress(Error):
        if Rig.load(folder / "rig.yaml") == rig:
            return
    for name in ("rig.yaml", *(f"{stem}.png" for stem in (*SHEET_ORDER, "top", "overview"))):
        if (folder / name).exists():
            raise Error(f"{folder / name} is not from this demo: remove it, or change -o")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make the folder {folder}: {error.strerror}") from None
