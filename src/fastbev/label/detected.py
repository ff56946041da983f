"""What is kept of one frame between the passes over a drive, as files in a working folder."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev.data.frame import Labels, Segmentation
from fastbev.data.images import Image
from fastbev.geometry import Camera, Rig
from fastbev.geometry.checks import Floats

_THUMBNAIL_SIDE = 400
_LABEL_PARTS = "boxes", "classes", "observed", "tracks", "scores"

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Detected:
    """One frame's file. Each part is read when it is asked for."""

    path: Path
    mounted: Rig

    def _part(self, prefix: str) -> Arrays:
        with np.load(self.path) as file:
            return {k.removeprefix(prefix): file[k] for k in file.files if k.startswith(prefix)}

    def _by_camera(self, prefix: str) -> Arrays:
        return {self.mounted.names[int(k)]: v for k, v in self._part(prefix).items()}

    def placed(self) -> tuple[int, Floats | None]:
        """Its stamp, and its `world_from_ego` if that is known."""
        return int(self._frame["stamp"]), self._frame.get("pose")

    def fired(self, rig: Rig) -> Rig:
        """The drive's cameras, at any size, where they were when they fired."""
        pairs = zip(rig, self._frame["cameras"], strict=True)
        return Rig(replace(camera, ego_from_camera=pose) for camera, pose in pairs)

    @cached_property
    def _frame(self) -> Arrays:
        return self._part("frame.")

    def boxes(self) -> Arrays:
        """For the cameras that were not dropped."""
        return self._by_camera("boxes.")

    def look(self) -> Arrays:
        return self._part("look.")

    def lidar(self) -> NDArray[np.float32] | None:
        return self._part("lidar.").get("points")

    def problems(self) -> list[str]:
        return list(self._part("problems.")["text"])

    def keep_labels(self, labels: Labels, road: Segmentation) -> None:
        parts = {name: getattr(labels, name) for name in _LABEL_PARTS}
        np.savez(self.path.with_suffix(".labels.npz"), road=road, **parts)

    def labels(self) -> tuple[Labels, Segmentation]:
        """What `keep_labels` was given."""
        with np.load(self.path.with_suffix(".labels.npz")) as file:
            return Labels(**{name: file[name] for name in _LABEL_PARTS}), file["road"]

    def thumbnails(self) -> Mapping[str, Image]:
        return _Encoded(self._by_camera("image."))


@dataclass(frozen=True, eq=False)
class _Encoded(Mapping[str, Image]):
    jpegs: Arrays

    def __getitem__(self, camera: str) -> Image:
        return np.asarray(cv2.imdecode(self.jpegs[camera], cv2.IMREAD_COLOR), np.uint8)

    def __contains__(self, camera: object) -> bool:
        return camera in self.jpegs

    def __iter__(self) -> Iterator[str]:
        return iter(self.jpegs)

    def __len__(self) -> int:
        return len(self.jpegs)


def thumbnail_size(camera: Camera) -> tuple[int, int]:
    factor = max(round(max(camera.width, camera.height) / _THUMBNAIL_SIDE), 1)
    return max(camera.width // factor, 1), max(camera.height // factor, 1)
