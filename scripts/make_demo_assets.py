"""Makes what `fastbev demo` ships: a model in half precision, its bundle, and an unseen drive."""

import argparse
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastbev import Error, Grid, data, simulate
from fastbev.data.folder_writer import FolderWriter
from fastbev.export import export_bundle
from fastbev.nn.models import open_model
from fastbev.train import provenance

MAX_MODEL_BYTES, MAX_BUNDLE_BYTES, MAX_DRIVE_BYTES = 5_000_000, 6_000_000, 3_000_000
MAP_GRID = Grid((-50, 50), (-50, 50), 2 / 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="from `fastbev train recipes/demo.yaml`")
    parser.add_argument("-o", "--output", type=Path, default=Path("src/fastbev/demo"))
    parser.add_argument("--drive", type=int, default=0, help="counted from the first scoring seed")
    parser.add_argument("--frames", type=int, default=40)
    parser.add_argument("--rate", type=float, default=8, help="frames a second")
    parser.add_argument("--quality", type=int, default=85, help="of the WebP images")
    options = parser.parse_args()

    model = open_model(options.model)
    if not provenance.knows_only_the_simulator(options.model):
        raise Error(f"{options.model} was not trained on the simulator alone")
    old_drive = options.output / "drive"
    if old_drive.exists():
        data.open_dataset(old_drive)  # refuses a folder that is something else
    seeds = [simulate.FIRST_SCORING_SEED + options.drive]
    simulator = simulate.Simulator(model.rig)
    drive = simulate.SimulatedDrives(simulator, seeds, rate=options.rate, frames=options.frames)

    with tempfile.TemporaryDirectory() as temporary:
        weights, folder = Path(temporary, "model.safetensors"), Path(temporary, "drive")
        provenance.save_trained(model, weights, simulator_only=True, half=True)
        check_size("the model", weights.stat().st_size, MAX_MODEL_BYTES)
        # From the rounded weights, so that the shipped checkpoint can be the bundle's engine.
        bundle = Path(temporary, "model.bev")
        export_bundle(open_model(weights), bundle, "float16", model.rig)
        check_size("the bundle", bundle.stat().st_size, MAX_BUNDLE_BYTES)
        write_drive(folder, drive, options.quality)
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        check_size("the drive", size, MAX_DRIVE_BYTES)
        options.output.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(old_drive, ignore_errors=True)
        shutil.move(folder, old_drive)
        for file in (weights, bundle):
            shutil.move(file, options.output / file.name)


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
