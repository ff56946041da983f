"""A data set's frames as streams, with its drives one after another."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from fastbev.data import matching
from fastbev.data.folder_schema import HEADER
from fastbev.data.frame import Dataset, ImageFiles
from fastbev.data.images import image_bytes, read_image
from fastbev.data.layouts import open_dataset
from fastbev.data.recordings.stream import Shot, Stream
from fastbev.errors import Error
from fastbev.geometry import inverse

_FIRST_STEP_NS = 500_000_000


def is_dataset(path: Path, cameras: Sequence[str] = ()) -> bool:
    """Beside files or folders that are named after the `cameras`, a pickle may be anything."""
    if not path.is_dir():
        return path.name == HEADER or path.suffix.lower() in (".pkl", ".pickle")
    if any(any(path.glob(mark)) for mark in (HEADER, "sample.json", "*/sample.json")):
        return True
    if not any(path.glob("*.[pP][kK][lL]")):
        return False
    others = (entry for entry in matching.entries(path) if entry.suffix.lower() != ".pkl")
    if any(matching.cameras_in(entry.name, cameras) for entry in others):
        try:
            open_dataset(path)
        except Error:
            return False
    return True


def dataset_streams(path: Path) -> dict[str, Stream]:
    dataset = open_dataset(path)
    return {
        name: Stream(name, len(dataset), partial(_shots, dataset, name))
        for name in dataset[0].rig.names
    }


def _shots(dataset: Dataset, camera: str) -> Iterator[Shot]:
    before, now, step = None, 0, _FIRST_STEP_NS
    for index in range(len(dataset)):
        frame = dataset[index]
        if before is not None and before.drive == frame.drive:
            step = frame.stamp_ns - before.stamp_ns
        now, before = frame.stamp_ns if before is None else now + step, frame
        if isinstance(frame.images, ImageFiles) and camera in frame.images:
            path, fired = frame.images.paths[camera], frame.rig[camera]
            mount, motion = (frame.ego_from_mounts or {}).get(camera), None
            if mount is not None and fired.ego_from_camera is not None:
                motion = fired.ego_from_camera @ inverse(mount)
            if bits := frame.images.bits:
                yield Shot(now, str(path), partial(read_image, path, fired, bits), None, motion)
            else:
                yield Shot(now, str(path), partial(image_bytes, path, fired), path, motion)
