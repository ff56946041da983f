"""Label images to one picture of the ground."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastbev.errors import Error
from fastbev.geometry import Grid, Rig
from fastbev.geometry.camera import nearest

UNSEEN = 255
_KEPT_TABLES = 4  # one for each set of live cameras

Image = NDArray[np.uint8]
Table = list[tuple[int, NDArray[np.intp], NDArray[np.intp]]]  # camera, picture's and image's pixels


class LabelView:
    """`blend` is a surround view without gains, whose weights say which camera sees best."""

    def __init__(self, rig: Rig, grid: Grid, blend: Callable[[dict[str, Any]], Any]) -> None:
        self._rig, self._grid, self._blend = rig, grid, blend
        self._shape = grid.shape[:0:-1]
        self._table = lru_cache(_KEPT_TABLES)(self._build)

    def __call__(self, images: Sequence[Image | None]) -> Image:
        for camera, image in zip(self._rig, images, strict=True):
            name, shape = f"the labels of camera {camera.name!r}", (camera.height, camera.width)
            if image is not None and not (isinstance(image, np.ndarray) and image.dtype == "uint8"):
                raise Error(f"{name} are not a NumPy array of uint8")
            if image is not None and image.shape != shape:
                raise Error(f"{name} have shape {image.shape}, but its calibration needs {shape}")
        live = {index: image for index, image in enumerate(images) if image is not None}
        picture = np.full(self._shape, UNSEEN, np.uint8)
        for index, cells, pixels in self._table(tuple(live)):
            picture.ravel()[cells] = live[index].take(pixels)
        return picture

    def _build(self, live: tuple[int, ...]) -> Table:
        if not live:
            return []
        weights = np.stack([self._weight(index, live) for index in live])
        best, seen = weights.argmax(axis=0), weights.any(axis=0)
        points = self._grid.points()[0, ::-1, ::-1].swapaxes(0, 1).reshape(-1, 3)
        table = []
        for place, index in enumerate(live):
            camera, cells = self._rig[index], np.flatnonzero(seen & (best == place))
            u, v = np.nan_to_num(camera.project(points[cells])[0]).T
            pixels = nearest(v, camera.height) * camera.width + nearest(u, camera.width)
            table.append((index, cells, pixels))
        return table

    def _weight(self, index: int, live: tuple[int, ...]) -> Any:
        """Where this camera is white and the others are black, the blend is its weight."""
        images = {
            c.name: np.full((c.height, c.width, 3), 255 * (i == index), np.uint8)
            for i, c in enumerate(self._rig)
            if i in live
        }
        return self._blend(dict.fromkeys(self._rig.names) | images)[..., 0]
