"""What a command checks of a data set before its first frame: its files and its rigs."""

from collections.abc import Hashable, Iterator
from pathlib import Path

from fastbev import files
from fastbev.data.folder import Folder
from fastbev.data.folder_schema import HEADER
from fastbev.data.frame import Dataset, Frame, ImageFiles
from fastbev.data.layouts import open_dataset
from fastbev.data.lidar import LidarFile
from fastbev.errors import Error


def images_root(path: Path) -> Path:
    """The folder that holds a data set's images."""
    beside = path.is_file() or (path / "sample.json").exists()
    return path.absolute().parent if beside else path


def dataset_files(
    path: files.PathLike, root: files.PathLike | None = None, version: str | None = None
) -> Iterator[Path]:
    """For `files.protect_inputs`: its folders, and then its files, which may lie outside them."""
    folder = images_root(path := Path(path))
    for each in (folder, *([Path(root)] if root else [])):
        yield each
        for pattern in ("*/*.json", "maps/**/*"):
            yield from each.glob(pattern)
    if (folder if path.name == HEADER else path).joinpath(version or "", HEADER).exists():
        yield from Folder(folder / (version or "")).named_files()
        return
    dataset = open_dataset(path, root=root, version=version)
    for index in range(len(dataset)):
        try:
            frame = dataset[index]
        except Error:  # which is for the command to raise, if it gets that far
            continue
        yield from frame.images.paths.values() if isinstance(frame.images, ImageFiles) else ()
        yield from [frame.lidar.path] if isinstance(frame.lidar, LidarFile) else ()


def frames_with_new_rigs(dataset: Dataset, count: int) -> Iterator[Frame]:
    """Among the first `count`, a frame for each mounted rig.

    Only stored data sets have `rig_key`. Others give none, since they may render a frame to get it.
    """
    firsts: dict[Hashable, int] = {}
    if (key := getattr(dataset, "rig_key", None)) is not None:
        for index in range(count):
            firsts.setdefault(key(index), index)
    return (dataset[index] for key, index in firsts.items() if key is not None)
