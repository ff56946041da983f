"""Raw frames, or label images, to one picture of the ground."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastbev import _native
from fastbev.errors import Error
from fastbev.geometry import Grid, Rig, checks
from fastbev.geometry.camera import nearest
from fastbev.ops.native import (
    HOST,
    Array,
    describe,
    device_index,
    empty,
    require_array,
    stream_of,
)
from fastbev.ops.plan import require_scene
from fastbev.ops.stages import Image
from fastbev.runtime.frames import Staging, require_cameras

UNSEEN = 255
_KEPT_TABLES = 4  # one for each set of live cameras

Table = list[tuple[int, NDArray[np.intp], NDArray[np.intp]]]  # camera, picture's and image's pixels

# A CUDA graph uses a view's tables but cannot own them.
_captured: set[_native.View] = set()


class SurroundView:
    """Stitches a rig's images into a picture of the grid, with forward up and left on the left.

    Seams are feathered toward the camera with the better view. `balance` evens out exposure and
    colour, from each frame alone. `antialias` averages over cells that cover many pixels, at a
    cost in time and memory that grows with the images. NumPy images are rendered on `device`;
    torch tensors are used in place, on their own device.
    """

    def __init__(
        self,
        rig: Rig,
        grid: Grid,
        *,
        balance: bool = True,
        antialias: bool = False,
        unseen_color: Sequence[int] = (0, 0, 0),
        device: str = "cpu",
    ) -> None:
        require_scene(rig, grid)
        levels = checks.finite("unseen_color", unseen_color, (3,)).tolist()
        if any(level not in range(256) for level in levels):
            raise Error(f"unseen_color is {unseen_color}, expected three whole numbers, 0 to 255")
        self._rig, self._grid = rig, grid
        self._shapes = [(camera.height, camera.width, 3) for camera in rig]
        self._shape = (grid.shape[2], grid.shape[1], 3)
        index = device_index(device)
        self._staging = None if index == HOST else Staging(index, self._shapes, self._shape)
        color = tuple(map(int, levels))
        self._view = _native.View.build(rig, grid, bool(balance), bool(antialias), color)
        self._rebuild = partial(
            SurroundView, balance=balance, antialias=antialias, unseen_color=color, device=device
        )

    def __call__(
        self, images: Mapping[str, Array | Image | None], out: Array | None = None
    ) -> Array:
        """{name: (H, W, 3) uint8} to an (X, Y, 3) picture in the same channel order.

        With an `Image`, of any format, the picture is RGB, and so are plain arrays beside it.
        None is a dropped camera: the others fill in where they can, and the rest is unseen.
        """
        ordered: list[Any] = self._in_rig_order(images)
        arrays = [image.data if isinstance(image, Image) else image for image in (*ordered, out)]
        like: Any = next((array for array in arrays if array is not None), np.empty(0, np.uint8))
        for camera, image, shape in zip(self._rig, ordered, self._shapes, strict=True):
            name = f"the image of camera {camera.name!r}"
            if isinstance(image, Image):
                require_array(name, image.data, ("H", "W", "C")[: image.data.ndim], like)
            elif image is not None:
                _require_image(name, image, shape, like, "calibration")
        if any(isinstance(image, Image) for image in ordered):
            ordered = [i if i is None or isinstance(i, Image) else Image(i) for i in ordered]
        picture: Array = empty(like, self._shape) if out is None else out
        _require_image("out", picture, self._shape, like, "grid")
        if not isinstance(picture, np.ndarray):
            self._render_tensors(ordered, picture)
        elif self._staging is None:
            self._render(ordered, picture)
        else:
            describe("out", picture, writable=True)  # refuses a read-only one
            self._staging.render(self._view, ordered, picture)
        return picture

    def labels(self, images: Mapping[str, NDArray[np.uint8] | None]) -> NDArray[np.uint8]:
        """{name: (H, W) uint8} class numbers to (X, Y), with 255 where nothing is seen.

        Each pixel is the nearest one of the camera with the best view: none is blended or scaled.
        """
        live = {i: each for i, each in enumerate(self._in_rig_order(images)) if each is not None}
        for index, image in live.items():
            name, shape = f"the labels of camera {self._rig[index].name!r}", self._shapes[index][:2]
            if not (isinstance(image, np.ndarray) and image.dtype == "uint8"):
                raise Error(f"{name} are not a NumPy array of uint8")
            if image.shape != shape:
                raise Error(f"{name} have shape {image.shape}, but its calibration needs {shape}")
        picture = np.full(self._shape[:2], UNSEEN, np.uint8)
        for index, cells, pixels in self._label_tables(tuple(live)) if live else ():
            picture.ravel()[cells] = live[index].take(pixels)
        return picture

    @cached_property
    def _label_tables(self) -> Callable[[tuple[int, ...]], Table]:
        blend = SurroundView(self._rig, self._grid, balance=False)
        return lru_cache(_KEPT_TABLES)(partial(_label_table, self._rig, self._grid, blend))

    def __reduce__(self) -> tuple[Callable[[Rig, Grid], SurroundView], tuple[Rig, Grid]]:
        return self._rebuild, (self._rig, self._grid)

    @property
    def seen(self) -> NDArray[np.bool_]:
        """(X, Y): the picture's pixels that some camera sees."""
        return self.seen_by(self._rig.names)

    def seen_by(self, names: Iterable[str]) -> NDArray[np.bool_]:
        """(X, Y): the picture's pixels that these cameras see."""
        chosen = {self._rig[name].name for name in ([names] if isinstance(names, str) else names)}
        seen = np.empty(self._shape[:2], np.bool_)
        self._view.seen(sum(1 << self._rig.names.index(name) for name in chosen), seen)
        return seen

    def _render(self, images: Sequence[Any], picture: Array) -> None:
        target = describe("out", picture, writable=True), stream_of(picture)
        if any(isinstance(image, Image) for image in images):
            self._view.render_images([image and image.described for image in images], *target)
        else:
            tensors = [None if image is None else describe("an image", image) for image in images]
            self._view.render(tensors, *target)

    def _render_tensors(self, images: Sequence[Any], picture: Any) -> None:
        """Tells torch of a write that it cannot see."""
        import torch

        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            raise Error("a SurroundView cannot be traced: call it outside the traced function")
        if torch.compiler.is_compiling():
            eager = torch.compiler.disable(self._render_tensors)  # type: ignore[no-untyped-call]
            eager(images, picture)
            return
        self._render(images, picture)
        torch.autograd.graph.increment_version(picture)
        if picture.is_cuda and torch.cuda.is_current_stream_capturing():
            _captured.add(self._view)

    def _in_rig_order(self, images: Mapping[str, Any]) -> list[Any]:
        require_cameras(images, names := self._rig.names)
        for name in names:
            if name not in images:
                raise Error(f"there is no image for camera {name!r}: pass None if it was dropped")
        return [images[name] for name in names]


def _label_table(rig: Rig, grid: Grid, blend: SurroundView, live: tuple[int, ...]) -> Table:
    """`blend` has no gains, so its weights say which of the live cameras sees best."""

    def weight(index: int) -> Any:
        """Where this camera is white and the others are black, the blend is its weight."""
        images = {
            c.name: np.full((c.height, c.width, 3), 255 * (i == index), np.uint8)
            for i, c in enumerate(rig)
            if i in live
        }
        return blend(dict.fromkeys(rig.names) | images)[..., 0]

    weights = np.stack([weight(index) for index in live])
    best, seen = weights.argmax(axis=0), weights.any(axis=0)
    points = grid.points()[0, ::-1, ::-1].swapaxes(0, 1).reshape(-1, 3)
    table = []
    for place, index in enumerate(live):
        camera, cells = rig[index], np.flatnonzero(seen & (best == place))
        u, v = np.nan_to_num(camera.project(points[cells])[0]).T
        pixels = nearest(v, camera.height) * camera.width + nearest(u, camera.width)
        table.append((index, cells, pixels))
    return table


def _require_image(
    name: str, image: Any, shape: tuple[int, int, int], like: object, source: str
) -> None:
    require_array(name, image, ("H", "W", "3"), like)
    if str(image.dtype).removeprefix("torch.") != "uint8":
        raise Error(f"{name} has dtype {image.dtype}, expected uint8")
    if tuple(image.shape) != shape:
        raise Error(f"{name} has shape {tuple(image.shape)}, but its {source} needs {shape}")
