"""Writing the plain folder, frame by frame or from a whole data set."""

import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml
from numpy.typing import ArrayLike, NDArray

from fastbev import files
from fastbev.data import frame
from fastbev.data.folder import FORMAT, FRAMES, HEADER, RIG, UNKNOWN_GREY, parse_frame, parse_header
from fastbev.data.frame import Dataset, Frame, ImageFiles, Labels, Lidar, paths_of
from fastbev.data.images import Image, check_image_name, encoded
from fastbev.data.reading import Record, frame_subject
from fastbev.errors import Error
from fastbev.geometry import Camera, Grid, Rig, checks
from fastbev.geometry.checks import Floats

# Its cells are centred on multiples of 0.25 m, so those of a usual 0.5 m grid are read exactly.
MAP_GRID = Grid(x=(-52.125, 52.125), y=(-52.125, 52.125), cell=0.25)


class FolderWriter:
    """Adds frames to a new or empty folder, which is a whole data set after every `add`.

    With `link_images`, images and sweeps that are files already are named by a relative path.
    """

    def __init__(
        self,
        path: files.PathLike,
        classes: Sequence[str] = (),
        map_classes: Sequence[str] = (),
        *,
        map_grid: Grid | None = None,
        image_suffix: str = ".jpg",
        quality: int = 92,
        simulated: bool = False,
        model_labelled: bool = False,
        link_images: bool = False,
    ) -> None:
        self.path, self.classes, self.map_classes = Path(path), tuple(classes), tuple(map_classes)
        self.map_grid = grid = map_grid or MAP_GRID
        check_image_name(Path(f"image{image_suffix}"))
        self._suffix, self._quality = image_suffix, checks.whole("quality", quality, 1, 100)
        self._links_from = self.path if link_images else None
        self._rigs: list[Rig] = []
        self._last_stamps: dict[str, int] = {}
        self._count = 0
        header: Record = {"format": FORMAT, "classes": list(classes)}
        if simulated:
            header["simulated"] = True
        if model_labelled:
            header["model_labelled"] = True
        if map_classes:
            header["map_classes"] = list(map_classes)
            header["map_grid"] = {"x": list(grid.x), "y": list(grid.y), "cell": grid.cell}
        parse_header(header)
        text = yaml.safe_dump(header, sort_keys=False, default_flow_style=None, allow_unicode=True)
        _make_empty_folder(self.path)
        files.write_atomically(self.path / FRAMES, b"")
        files.write_atomically(self.path / HEADER, text.encode())

    @property
    def map_points(self) -> Floats:
        """The ground points (Y, X, 2) at which `add` wants its segmentation."""
        return self.map_grid.points()[0, ..., :2]

    def add(self, frame: Frame, segmentation: ArrayLike | None = None) -> None:
        """`segmentation` is (S, Y, X) of 0, 1 or 255. A refused frame leaves the rest intact."""
        with checks.about(frame_subject(self.path, frame.name)), files.writing(self.path):
            stamp_ns = int(frame.stamp_ns)
            if stamp_ns <= self._last_stamps.get(frame.drive, -1):
                raise Error("its stamp_ns is negative, or not after that of the drive's last frame")
            line: Record = {"name": frame.name, "drive": frame.drive, "stamp_ns": stamp_ns}
            line["world_from_ego"] = _pose_entry(frame.world_from_ego)
            if frame.labels is not None:
                line.update(_label_entries(frame.labels, self.classes))
            if frame.ego_from_lidar is not None:
                line["ego_from_lidar"] = _pose_entry(frame.ego_from_lidar)
            if frame.negative_quaternion:
                line["negative_quaternion"] = True
            if frame.can_bus is not None:
                line["can_bus"] = frame.can_bus.tolist()
            if segmentation is not None and self.map_classes:
                line["maps"] = self._write_maps(np.asarray(segmentation))
            line.update(self._write_images(frame))
            if frame.lidar is not None:
                line["lidar"] = self._write_lidar(frame.lidar)
            text = json.dumps(line, separators=(",", ":"))
            parse_frame(text)
            self._append(f"{text}\n".encode())
        self._last_stamps[frame.drive] = stamp_ns
        self._count += 1

    def _write_images(self, frame: Frame) -> Record:
        number = self._rig_number(frame.mounted_rig, exactly=frame.ego_from_mounts is not None)
        images: Record = {}
        for index, (camera, usual) in enumerate(zip(frame.rig, self._rigs[number], strict=True)):
            file = self._write_image(frame, index, camera)
            if file is None or camera == usual or camera.ego_from_camera is None:
                images[camera.name] = file
            else:
                placed = _pose_entry(camera.ego_from_camera)
                images[camera.name] = {"file": file, "ego_from_camera": placed}
        return {"rig": _rig_name(number), "images": images} if number else {"images": images}

    def _write_image(self, frame: Frame, index: int, camera: Camera) -> str | None:
        images = frame.images
        if camera.name not in images:
            # A misspelt name is no dropped camera.
            if strays := [name for name in images if name not in frame.rig.names]:
                raise Error(
                    f"it has no image for camera {camera.name!r}, but one for {strays[0]!r}"
                )
            return None
        needs_bits = isinstance(images, ImageFiles) and images.bits  # only their folder states them
        if not needs_bits and (link := self._link(paths_of(frame).get(camera.name))):
            return link
        image, shape = np.asarray(images[camera.name]), (camera.height, camera.width, 3)
        if image.shape != shape or image.dtype != np.uint8:
            found = f"{image.dtype} {image.shape}"
            raise Error(f"the image of {camera.name!r} is {found}, expected uint8 {shape}")
        return self._write("images", index, camera.name, self._suffix, image)

    def _write_lidar(self, lidar: Lidar) -> Record:
        if isinstance(lidar, frame.LidarFile) and (link := self._link(lidar.path)):
            entry = {"file": link, "ego_from_lidar": _pose_entry(lidar.ego_from_lidar)}
            return entry | ({"floats": lidar.floats} if lidar.floats else {})
        points, file = np.asarray(lidar(), "<f4"), f"lidar/{self._count:06d}.bin"
        if points.shape[1:] != (3,):
            raise Error(f"the lidar's points have shape {points.shape}, expected (P, 3)")
        (self.path / file).parent.mkdir(exist_ok=True)
        files.write_atomically(self.path / file, points.tobytes())
        return {"file": file, "floats": 3}

    def _link(self, path: Path | None) -> str | None:
        if self._links_from is None or path is None:
            return None
        if not path.is_file():
            raise Error(f"cannot read {path}: there is no such file")
        # ".." leaves the real folder, and not a symbolic link to it.
        link = os.path.relpath(path.parent.resolve() / path.name, self._links_from.resolve())
        return link if link.isprintable() else None  # JSON holds only Unicode names

    def _rig_number(self, rig: Rig, exactly: bool) -> int:
        """Of a rig file that is the same, or differs only in poses. It is written if need be."""
        for number, known in enumerate(self._rigs):
            alike = len(known) == len(rig) and all(map(_same_but_for_pose, known, rig))
            if known == rig if exactly else alike:
                return number
        rig.save(self.path / _rig_name(len(self._rigs)))
        self._rigs.append(rig)
        return len(self._rigs) - 1

    def _write_maps(self, layers: NDArray[np.generic]) -> dict[str, str]:
        shape = (len(self.map_classes), *self.map_grid.shape[1:])
        allowed = (layers == 0) | (layers == 1) | (layers == frame.UNKNOWN)
        if layers.shape != shape or not allowed.all():
            raise Error(f"segmentation has shape {layers.shape}, expected {shape} of 0, 1 or 255")
        grey = np.where(layers == frame.UNKNOWN, UNKNOWN_GREY, (layers == 1) * 255)
        return {
            name: self._write("maps", i, name, ".png", grey[i].T[::-1, ::-1].astype(np.uint8))
            for i, name in enumerate(self.map_classes)
        }

    def _write(self, kind: str, index: int, name: str, suffix: str, image: Image) -> str:
        plain_name = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]
        file = f"{kind}/{index}-{plain_name}/{self._count:06d}{suffix}"
        jpeg = [cv2.IMWRITE_JPEG_QUALITY, self._quality, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
        webp, png = [cv2.IMWRITE_WEBP_QUALITY, self._quality], [cv2.IMWRITE_PNG_COMPRESSION, 6]
        options = {".jpg": jpeg, ".jpeg": jpeg, ".webp": webp, ".png": png}.get(suffix.lower(), [])
        data = encoded(image, suffix, repr(name), options)
        (self.path / file).parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(self.path / file, data)
        return file

    def _append(self, line: bytes) -> None:
        with open(self.path / FRAMES, "ab", buffering=0) as file:
            size = file.tell()
            if file.write(line) != len(line):
                file.truncate(size)
                raise OSError("there is no room left")
            os.fsync(file.fileno())


def write_folder(
    path: files.PathLike,
    dataset: Dataset,
    *,
    map_grid: Grid | None = None,
    image_suffix: str = ".jpg",
    quality: int = 92,
    link_images: bool = False,
    progress: Callable[[int], object] | None = None,
) -> None:
    """Writes a whole data set to a new or empty folder, or nothing.

    `progress` is called with the number of frames written so far.
    """
    path = Path(path)
    _make_empty_folder(path)
    with files.writing(path), files.scratch_folder(path) as partial:
        writer = FolderWriter(
            partial,
            dataset.classes,
            dataset.map_classes,
            map_grid=map_grid,
            image_suffix=image_suffix,
            quality=quality,
            simulated=frame.is_simulated(dataset),
            model_labelled=frame.is_model_labelled(dataset),
        )
        writer._links_from = path if link_images else None  # where it all ends up
        points = writer.map_points
        for index in range(len(dataset)):
            each = dataset[index]
            writer.add(each, dataset.segmentation(index, points) if dataset.map_classes else None)
            if progress:
                progress(index + 1)
        # The header goes last, because it is what makes the folder a data set.
        for entry in sorted(partial.iterdir(), key=lambda e: e.name == HEADER):
            entry.rename(path / entry.name)


def join_folders(path: Path, parts: Sequence[Path]) -> None:
    """Makes `path` one data set of folders inside it, which FolderWriters wrote with one header."""

    def moved(entry: Any, part: Path) -> Any:
        if isinstance(entry, dict):
            return entry | {"file": moved(entry["file"], part)}
        return entry and os.path.normpath(part.relative_to(path) / entry)

    with files.replacing(path / FRAMES) as partial, open(partial, "w") as joined:
        for part in parts:
            with open(part / FRAMES, encoding="utf-8") as lines:
                for line in map(json.loads, lines):
                    line.setdefault("rig", RIG)
                    for key in line.keys() & {"rig", "lidar"}:
                        line[key] = moved(line[key], part)
                    for key in line.keys() & {"images", "maps"}:
                        line[key] = {name: moved(each, part) for name, each in line[key].items()}
                    print(json.dumps(line, separators=(",", ":")), file=joined)
    files.write_atomically(path / HEADER, (parts[0] / HEADER).read_bytes())


def _make_empty_folder(path: Path) -> None:
    with files.writing(path):
        path.mkdir(parents=True, exist_ok=True)
        files.remove_leftovers(path)
        if entry := next(path.iterdir(), None):
            raise Error(f"{path} is not empty (it has {entry.name!r}): choose a new folder")


def _rig_name(number: int) -> str:
    return f"rig-{number + 1}.yaml" if number else RIG


def _same_but_for_pose(known: Camera, camera: Camera) -> bool:
    posed = known.ego_from_camera is not None and camera.ego_from_camera is not None
    if posed and hash(known) == hash(camera):
        camera = replace(camera, ego_from_camera=known.ego_from_camera)
    return known == camera


def _pose_entry(transform: Floats) -> Record:
    return {"translation": transform[:3, 3].tolist(), "rotation": transform[:3, :3].tolist()}


def _box_entry(box: Floats) -> Record:
    return {"centre": box[:3].tolist(), "size": box[3:6].tolist(), "yaw": float(box[6])}


def _label_entries(labels: Labels, classes: tuple[str, ...]) -> Record:
    objects = []
    for index, (box, kind) in enumerate(zip(labels.boxes, labels.classes, strict=True)):
        if kind >= len(classes):
            raise Error(f"unknown class {kind}: the folder has classes {list(classes)}")
        entry = {"class": classes[kind], **_box_entry(box)}
        if not np.isnan(box[7:]).any():
            entry["velocity"] = box[7:].tolist()
        if not labels.observed[index]:
            entry["observed"] = False
        if labels.tracks is not None:
            entry["track"] = int(labels.tracks[index])
        if labels.attributes and labels.attributes[index]:
            entry["attribute"] = labels.attributes[index]
        if labels.scores is not None:
            entry["score"] = float(labels.scores[index])
        objects.append(entry)
    racks = [] if labels.bicycle_racks is None else list(map(_box_entry, labels.bicycle_racks))
    return {"objects": objects, "bicycle_racks": racks} if racks else {"objects": objects}
