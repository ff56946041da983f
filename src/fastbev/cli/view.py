import os
from pathlib import Path
from typing import Annotated

import typer

from fastbev import data, draw
from fastbev.cli.options import Device, DeviceOption
from fastbev.errors import Error
from fastbev.geometry import Rig
from fastbev.runtime import SurroundView

Extent = tuple[float, float] | None


def view(
    rig_path: Annotated[Path, typer.Argument(metavar="RIG", help="The rig file.")],
    images: Annotated[list[str], typer.Argument(help="Files, folders or NAME=PATH.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The picture to write.")],
    x: Annotated[Extent, typer.Option("--x", metavar="MIN MAX", help="Metres forward.")] = None,
    y: Annotated[Extent, typer.Option("--y", metavar="MIN MAX", help="Metres left.")] = None,
    cell: Annotated[float | None, typer.Option(metavar="M", help="Metres to a pixel.")] = None,
    device: DeviceOption = Device.cpu,
) -> None:
    """Stitch one image from each camera into a view from above."""
    from fastbev.geometry import rig_file  # pydantic is slow to import

    data.check_image_name(output)
    cameras, footprint, masks = rig_file.read(rig_path)
    rig = Rig(cameras, footprint)
    # An earlier picture may be named after a camera, but its size tells it from a frame.
    earlier = [] if any(data.could_be_from(output, camera) for camera in rig) else [output]
    paths = data.match_images(rig.names, images, ignored=[*earlier, *masks])
    if os.path.realpath(output) in map(os.path.realpath, (*paths.values(), *masks)):
        raise Error(f"{output} is one of the inputs: choose another output")
    grid = draw.fit_grid(rig, x, y, cell)
    frames = {camera.name: data.read_image(paths[camera.name], camera) for camera in rig}
    surround = SurroundView(rig, grid, antialias=True, device=device.value)
    extent = f"x {grid.x[0]:g} to {grid.x[1]:g} m, y {grid.y[0]:g} to {grid.y[1]:g} m"
    if not surround.seen.any():
        raise Error(f"no camera sees the ground at {extent}: change --x and --y")
    picture = draw.mark_unseen(surround(frames), surround.seen, grid, rig.footprint)
    data.write_image(output, picture)
    print(
        f"wrote {output}: {picture.shape[1]} x {len(picture)} pixels of {grid.cell:g} m, {extent}"
    )
