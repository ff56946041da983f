"""Makes what `fastbev demo` ships: a slimming run's students, their bundle, and an unseen drive."""

import argparse
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastbev import Error, Grid, data, simulate
from fastbev.cli.options import DEMO_INT8_MODEL
from fastbev.data.folder_writer import FolderWriter
from fastbev.export import export_bundle
from fastbev.nn.checkpoint import save_model
from fastbev.nn.models import DEMO_MODEL, open_model
from fastbev.nn.quant import Int8Model
from fastbev.nn.reuse import Reuse
from fastbev.runtime.bundle import DEMO_BUNDLE
from fastbev.train.slim.folder import FLOAT_MODEL, INT8_MODEL, REUSE, RunFolder

MAX_MODEL_BYTES, MAX_BUNDLE_BYTES, MAX_DRIVE_BYTES = 5_000_000, 7_000_000, 3_000_000
MAP_GRID = Grid((-50, 50), (-50, 50), 2 / 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of a finished `fastbev slim`")
    parser.add_argument("-o", "--output", type=Path, default=Path("src/fastbev/demo"))
    parser.add_argument("--drive", type=int, default=0, help="counted from the first scoring seed")
    parser.add_argument("--frames", type=int, default=40)
    parser.add_argument("--rate", type=float, default=8, help="frames a second")
    parser.add_argument("--quality", type=int, default=85, help="of the WebP images")
    options = parser.parse_args()

    run = RunFolder(options.folder)
    model = open_model(run.path / INT8_MODEL)
    if not model.simulator_only:
        raise Error(f"the student in {run.path} was not trained on the simulator alone")
    assert isinstance(model, Int8Model)
    # A float16 layer between INT8 ones is slow. Depths are too touchy to verify if rounded.
    for name, layer in model.layers.items():
        if not layer.int8 and name != "splat.guess":
            layer.choose(True)
    model.freeze()
    reuse = Reuse.from_bytes((run.path / REUSE).read_bytes()) if run.read("reuse")["on"] else None
    old_drive = options.output / "drive"
    if old_drive.exists():
        data.open_dataset(old_drive)  # refuses a folder that is something else
    seeds = [simulate.FIRST_SCORING_SEED + options.drive]
    simulator = simulate.Simulator(model.rig)
    drive = simulate.SimulatedDrives(simulator, seeds, rate=options.rate, frames=options.frames)

    with tempfile.TemporaryDirectory() as temporary:
        bundle, folder = Path(temporary, DEMO_BUNDLE.name), Path(temporary, "drive")
        save_model(model, int8 := Path(temporary, INT8_MODEL))
        weights = {run.path / FLOAT_MODEL: DEMO_MODEL.name, int8: DEMO_INT8_MODEL.name}
        for path in weights:
            check_size(path.name, path.stat().st_size, MAX_MODEL_BYTES)
        export_bundle(model, bundle, rig=model.rig, adapt=reuse)  # for the drive's small images
        check_size("the bundle", bundle.stat().st_size, MAX_BUNDLE_BYTES)
        write_drive(folder, drive, options.quality)
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        check_size("the drive", size, MAX_DRIVE_BYTES)
        options.output.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(old_drive, ignore_errors=True)
        shutil.move(folder, old_drive)
        shutil.move(bundle, options.output / bundle.name)
        for path, shipped in weights.items():
            shutil.copyfile(path, options.output / shipped)


def write_drive(folder: Path, drive: data.Dataset, quality: int) -> None:
    names = drive.classes, drive.map_classes
    writer = FolderWriter(
        folder, *names, map_grid=MAP_GRID, image_suffix=".webp", quality=quality, simulated=True
    )
    for index in range(len(drive)):
        frame = drive[index]
        labels = frame.labels
        seen = labels.observed  # the others are never scored, and would only take room
        boxes = labels.boxes[seen].round(2)
        few = data.Labels(
            boxes, labels.classes[seen], np.ones(len(boxes), bool), labels.tracks[seen]
        )
        writer.add(replace(frame, labels=few), drive.segmentation(index, writer.map_points))


def check_size(name: str, size: int, limit: int) -> None:
    print(f"{name}: {size / 1e6:.2f} MB")
    if size > limit:
        raise Error(f"{name} is past its limit of {limit / 1e6:g} MB, so nothing was written")


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(f"make_demo_assets: {error}")
