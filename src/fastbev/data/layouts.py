"""Opening a data set, whatever its layout, under the name that a user gave it, or part of one."""

import unicodedata
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from fastbev.data import frame
from fastbev.data.folder import HEADER, Folder
from fastbev.data.frame import Dataset, Frame, ImageFiles, LidarFile, Segmentation, is_simulated
from fastbev.data.infos import IMAGE_SIZE, Infos
from fastbev.data.nuscenes import Tables, scenes_of
from fastbev.errors import Error
from fastbev.files import PathLike
from fastbev.geometry import checks
from fastbev.geometry.checks import Integers

SIMULATOR = "simulator"


@dataclass(frozen=True)
class Source:
    """Stored or replayed frames, or with no `dataset`, the simulator's endless drives.

    `classes` are indexed as the data's are. Once they are renamed, several may share a name.
    """

    name: str
    dataset: Dataset | None
    simulated: bool
    classes: tuple[str, ...]
    map_classes: tuple[str, ...]

    @staticmethod
    def of(name: str, dataset: Dataset) -> "Source":
        return Source(name, dataset, is_simulated(dataset), dataset.classes, dataset.map_classes)

    def renamed(self, names: Mapping[str, str]) -> "Source":
        """With new names for some of the classes and map classes."""
        old, new = list(names), list(names.values())
        require_among(old, self.classes + self.map_classes, self.name)
        if not all(name.strip() for name in new):
            raise Error("a class cannot be renamed to nothing")
        classes, layers = (
            tuple(new[i] if i >= 0 else n for n, i in zip(own, renumbering(own, old), strict=False))
            for own in (self.classes, self.map_classes)
        )
        if len(set(layers)) < len(layers):
            raise Error(f"two map classes of {self.name} would have one name: {', '.join(layers)}")
        return replace(self, classes=classes, map_classes=layers)

    def subject(self, frame_name: str) -> str:
        return f"{self.name}: frame {frame_name!r}"


def is_rendered(path: str) -> bool:
    """Whether this names the simulator or a traffic log, whose frames are made as they are read."""
    return path == SIMULATOR or Path(path).suffix.lower() == ".json"


def renumbering(old: Sequence[str], new: Sequence[str]) -> Integers:
    """Indexed by a place in `old`, its place in `new` or -1. An index of -1 gives -1.

    Names match in any letter case, but an exact match comes first.
    """
    folded = [_folded(name) for name in new]
    places = [
        new.index(name) if name in new else folded.index(own) if own in folded else -1
        for name, own in zip(old, map(_folded, old), strict=True)
    ]
    return np.array([*places, -1], np.int64)


def among(wanted: Sequence[str], known: Sequence[str]) -> list[str]:
    """Those of `wanted` that `known` has, in any letter case."""
    places = renumbering(wanted, known)
    return [name for name, place in zip(wanted, places, strict=False) if place >= 0]


def require_among(
    wanted: Sequence[str], known: Sequence[str], owner: str, advice: str = ""
) -> None:
    found = among(wanted, known)
    for name in wanted:
        if name not in found:
            listed = ", ".join(dict.fromkeys(known)) or "none"
            raise Error(f"{owner} has no class {checks.shown(name)}: it has {listed}{advice}")


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class Selection:
    """A part of a data set.

    Classes take the order given, and objects of the others are dropped. None keeps all.
    """

    def __init__(
        self,
        dataset: Dataset,
        frames: Sequence[int] | None = None,
        classes: Sequence[str] | None = None,
        map_classes: Sequence[str] | None = None,
    ) -> None:
        self._dataset, self.simulated = dataset, is_simulated(dataset)
        self.model_labelled = frame.is_model_labelled(dataset)
        self._frames = range(len(dataset)) if frames is None else list(frames)
        self.classes = dataset.classes if classes is None else tuple(classes)
        self.map_classes = dataset.map_classes if map_classes is None else tuple(map_classes)
        self._layers = _indices("map class", self.map_classes, dataset.map_classes)
        self._renumbered = np.full(len(dataset.classes), -1)
        kept = _indices("class", self.classes, dataset.classes)
        self._renumbered[kept] = range(len(kept))

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, index: int) -> Frame:
        frame = self._dataset[self._frames[index]]
        if (labels := frame.labels) is None:
            return frame
        classes = self._renumbered[labels.classes]
        kept = np.flatnonzero(classes >= 0)
        return replace(frame, labels=replace(labels.subset(kept), classes=classes[kept]))

    def rig_key(self, index: int) -> Hashable:
        key = getattr(self._dataset, "rig_key", None)
        return key and key(self._frames[index])

    def segmentation(self, index: int, points_in_ego: ArrayLike) -> Segmentation:
        return self._dataset.segmentation(self._frames[index], points_in_ego)[self._layers]


def _indices(kind: str, wanted: tuple[str, ...], known: tuple[str, ...]) -> list[int]:
    for name in wanted:
        if name not in known:
            raise Error(f"unknown {kind} {checks.shown(name)}: the data has {list(known)}")
        if wanted.count(name) > 1:
            raise Error(f"{kind} {name!r} is asked for twice")
    return [known.index(name) for name in wanted]


def open_dataset(
    path: PathLike,
    *,
    root: PathLike | None = None,
    version: str | None = None,
    drives: Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
    map_classes: Sequence[str] | None = None,
    maps: Mapping[str, PathLike] | None = None,
    image_size: tuple[int, int] = IMAGE_SIZE,
) -> Dataset:
    """Opens a plain folder, nuScenes tables or an mmdet3d info file. See docs/data.md."""
    source = _source(Path(path), version)
    images = source.parent if root is None else Path(root)
    map_files = {prefix: Path(file) for prefix, file in (maps or {}).items()}
    dataset: Folder | Infos | Tables
    if source.is_file():
        dataset = Infos(source, images, map_files, image_size, classes or ())
    elif not (source / HEADER).exists():
        dataset = Tables(source, images, map_files)
    elif root is None and not maps:
        dataset = Folder(source)
    else:
        raise Error(f"{source} names its own images and maps, so it takes no root or maps")
    with checks.about(str(source)):
        if not len(dataset):
            raise Error("it has no frames")
        if drives is None and classes is None and map_classes is None:
            return dataset
        return Selection(dataset, _frames_of(drives, dataset.drives), classes, map_classes)


def open_cameras(path: Path) -> Infos | Tables:
    """Tables or an info file for their calibration alone."""
    source = _source(path, None)
    if (source / HEADER).exists():
        raise Error(f"{path} is a plain folder, which has a rig file of its own: give that")
    dataset: Infos | Tables
    if source.is_file():
        dataset = Infos(source, source.parent, {}, IMAGE_SIZE, (), cameras_only=True)
    else:
        dataset = Tables(source, source.parent, {}, cameras_only=True)
    if not len(dataset):
        raise Error(f"{source}: it has no frames")
    return dataset


def _source(path: Path, version: str | None) -> Path:
    """The plain folder, the folder of tables, or the info file that `path` stands for."""
    if version is not None:
        path = path / version
    if not path.exists():
        raise Error(f"there is no data at {path}")
    if path.is_file() and path.name != HEADER:
        if path.suffix.lower() not in (".pkl", ".pickle"):
            raise Error(f"{path} is not an info file (.pkl): give one, or the data's folder")
        return path
    folder = path.parent if path.is_file() else path
    if (folder / HEADER).exists():
        return folder
    if (folder / "sample.json").exists():
        return folder.absolute()  # so that "." has a parent
    tables = [table.parent for table in folder.glob("*/sample.json")]
    choices = sorted([*tables, *folder.glob("*.[pP][kK][lL]")])
    if not choices:
        raise Error(f"{path} is not a data set: it has no {HEADER}, nuScenes tables or info file")
    if len(choices) > 1:
        names = ", ".join(choice.name for choice in choices)
        raise Error(f"{path} holds several data sets, so name one of them: {names}")
    return choices[0]


def _frames_of(wanted: Sequence[str] | None, drives: Sequence[str]) -> list[int] | None:
    if wanted is None:
        return None
    chosen, known = set(), sorted(set(drives))
    for name in wanted:
        split = scenes_of(name)
        if not (found := {name} if name in known else split.intersection(known)):
            lacking = f"scene of nuScenes's split {name}" if split else f"drive {name!r}"
            raise Error(f"it has no {lacking}: its drives are {checks.shown(known)}")
        chosen |= found
    return [index for index, drive in enumerate(drives) if drive in chosen]


def images_root(path: Path) -> Path:
    """The folder that holds a data set's images."""
    in_parent = path.is_file() or (path / "sample.json").exists()
    return path.absolute().parent if in_parent else path


def dataset_files(
    path: PathLike, root: PathLike | None = None, version: str | None = None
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
