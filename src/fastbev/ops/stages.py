"""A camera's bytes, and the stages around a network: raw frames to its input, and maps to boxes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from fastbev import _native
from fastbev.errors import Error
from fastbev.geometry import Grid, checks
from fastbev.geometry.checks import MAX_SIDE
from fastbev.ops import native
from fastbev.ops.native import Array, describe, empty, is_recording, require_array, stream_of
from fastbev.ops.plan import choice

Format = Literal["rgb", "bgr", "nv12", "yuyv", "uyvy", "rgba", "bgrx", "nv21"]
Matrix = Literal["bt601", "bt709"]
# The shape of a pixel in the first plane.
_PIXELS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("nv12", "nv21"), ()),
    **dict.fromkeys(("yuyv", "uyvy"), (2,)),
    **dict.fromkeys(("rgb", "bgr"), (3,)),
    **dict.fromkeys(("rgba", "bgrx"), (4,)),
}

Filter = Literal["area", "bilinear"]
Order = Literal["rgb", "bgr"]
Head = Literal["shared_centres", "class_centres", "queries"]

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)
CODE_VALUES, BOX_VALUES = 10, 9
LOST = 255
MAX_BOXES = 4096


class Described(NamedTuple):
    """A fastbev_image."""

    data: int
    chroma: int
    pitch: int
    chroma_pitch: int
    width: int
    height: int
    format: int
    matrix: int
    full_range: int
    device: int


@dataclass(frozen=True, eq=False)
class Image:
    """A uint8 NumPy array or torch tensor, used in place. Rows may have gaps between them.

    `data` is (H, W, 3) for RGB and BGR, (H, W, 4) for RGBA and BGRx, and (H, W, 2) for YUYV and
    UYVY. NV12 and NV21 are (H * 3 / 2, W), or luma (H, W) with `chroma` (H / 2, W) or
    (H / 2, W / 2, 2). `matrix` and `full_range` describe YUV.
    """

    data: Any = field(repr=False)
    format: Format = "rgb"
    matrix: Matrix = "bt601"
    full_range: bool = False
    chroma: Any = field(default=None, repr=False)
    # It holds addresses, so the Image must outlive its use.
    described: Described = field(init=False, repr=False)

    def __post_init__(self) -> None:
        kind = choice("format", self.format, Format), choice("matrix", self.matrix, Matrix)
        pixel = _PIXELS[self.format]
        planar = not pixel
        if self.chroma is not None and not planar:
            raise Error(f"chroma is for nv12 and nv21 images, and this one is {self.format}")
        data, pitch, device = _plane(f"the {self.format} image", self.data, pixel)
        height, width = self.data.shape[:2]
        chroma, chroma_pitch = 0, 0
        if self.chroma is not None:
            chroma, chroma_pitch = self._second_plane()
        elif planar:
            if height % 3:
                raise Error(
                    f"the {self.format} image has {height} rows, expected 3/2 of an even height"
                )
            height = height // 3 * 2
        sizes = pitch, chroma_pitch, width, height
        described = Described(data, chroma, *sizes, *kind, int(bool(self.full_range)), device)
        object.__setattr__(self, "described", described)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy's arrays have addresses of their own.
        return Image, (self.data, self.format, self.matrix, self.full_range, self.chroma)

    @property
    def width(self) -> int:
        return self.described.width

    @property
    def height(self) -> int:
        return self.described.height

    def _second_plane(self) -> tuple[int, int]:
        pixel = (2,) if getattr(self.chroma, "ndim", 0) == 3 else ()
        address, pitch, _ = _plane("chroma", self.chroma, pixel, self.data)
        height, width = self.data.shape
        expected = (height // 2, width // 2, 2) if pixel else (height // 2, width)
        if tuple(self.chroma.shape) != expected:
            raise Error(f"chroma has shape {tuple(self.chroma.shape)}, expected {expected}")
        return address, pitch


def _plane(name: str, array: Any, pixel: tuple[int, ...], like: Any = None) -> tuple[int, int, int]:
    """Its address, pitch and device."""
    axes = ("H", "W", *map(str, pixel))
    require_array(name, array, axes, like)
    if not str(array.dtype).endswith("uint8"):
        raise Error(f"{name} has dtype {array.dtype}, expected uint8")
    address, _, device, shape, strides = describe(name, array)
    if shape[2:] != pixel or 0 in shape:
        raise Error(f"{name} has shape {shape}, expected ({', '.join(axes)})")
    packed = (*pixel, 1)
    row_bytes = shape[1] * packed[0]
    pitch = strides[0] if shape[0] > 1 else row_bytes
    steps = zip(shape[1:], strides[1:], packed, strict=True)
    if pitch < row_bytes or any(size > 1 and step != wanted for size, step, wanted in steps):
        raise Error(f"{name} has strides {strides}, expected packed pixels in rows: make a copy")
    return address, pitch, device


class Fit(NamedTuple):
    """An image is scaled to width x height, and its first pixel put at (left, top) of the input."""

    width: int
    height: int
    left: int = 0
    top: int = 0

    @classmethod
    def to_width(cls, image: Image, width: int, height: int) -> Fit:
        """Scaled to the input's width, with the top cut or padded."""
        scaled = max(round(image.height * width / image.width), 1)
        return cls(width, scaled, 0, height - scaled)


class Decoded(NamedTuple):
    """Arrays on the maps' device, which hold zeros after the first `summary[0]` entries."""

    boxes: Any  # (K, 9) float32: x, y, z, length, width, height, yaw, vx, vy
    scores: Any  # (K,) float32, falling
    labels: Any  # (K,) int32
    summary: Any  # (2,) int32: the number of boxes, and whether a value was not finite


def preprocess(
    images: Sequence[Any],
    width: int,
    height: int,
    *,
    fits: Sequence[Fit] | None = None,
    filter: Filter = "area",
    order: Order = "rgb",
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    out: Any = None,
) -> Any:
    """Images, RGB arrays or None to a network's input (N, 3, height, width).

    `order`, `mean` and `std` describe its channels. It is float32 and channels-last, unless `out`
    is given. None is all padding. Without `fits`, each image is placed by `Fit.to_width`.
    """
    _refuse_recording("preprocess")
    width = checks.whole("width", width, 1, MAX_SIDE)
    height = checks.whole("height", height, 1, MAX_SIDE)
    if not hasattr(images, "__len__") or hasattr(images, "keys"):
        raise Error(f"images is a {type(images).__name__}, expected a list of images")
    frames = [each if each is None or isinstance(each, Image) else Image(each) for each in images]
    shape, axes = (len(frames), 3, height, width), ("N", "3", "H", "W")
    if out is None:
        first = next((frame.data for frame in frames if frame), None)
        if first is None:
            raise Error("there is no image to take the device from: give `out`")
        out = empty(first, shape, 1, native.dtype_of(first, "float32"))
    require_array("out", out, axes)
    native.require_shape("out", out, axes, shape)
    if fits is None:
        fits = [Fit.to_width(frame, width, height) if frame else Fit(1, 1) for frame in frames]
    if len(fits) != len(frames):
        raise Error(f"there are {len(fits)} fits for {len(frames)} images")
    settings = (
        choice("filter", filter, Filter),
        choice("order", order, Order),
        checks.finite("mean", mean, (3,)).tolist(),
        checks.finite("std", std, (3,)).tolist(),
    )
    _native.preprocess(
        settings,
        [frame.described if frame else None for frame in frames],
        [_fit(fit) for fit in fits],
        describe("out", out, writable=True),
        stream_of(out),
    )
    return out


def decode(
    maps: Any,
    grid: Grid,
    count: int,
    *,
    head: Head = "shared_centres",
    upsample: bool = False,
    min_score: float = 0.0,
    sight: Any = None,
) -> Decoded:
    """A head's maps (C, Y, X), or queries (C, 1, Q), to at most `count` boxes.

    The last ten channels are box codes. `upsample` reads the maps as if enlarged twice. A box is
    left out if it is centred where `sight` (Y, X) is 255.
    """
    _refuse_recording("decode")
    require_array("maps", maps, ("C", "Y", "X"))
    if sight is not None:
        require_array("sight", sight, ("Y", "X"), like=maps)
    kind, count = choice("head", head, Head), checks.whole("count", count, 1, MAX_BOXES)
    others = CODE_VALUES + (head == "shared_centres")
    if maps.shape[0] <= others:
        raise Error(f"maps has {maps.shape[0]} channels, expected {others} and one for each class")
    result = Decoded(
        native.new(maps, (count, BOX_VALUES), "float32"),
        native.new(maps, (count,), "float32"),
        native.new(maps, (count,), "int32"),
        native.new(maps, (2,), "int32"),
    )
    settings = kind, maps.shape[0] - others, bool(upsample), checks.number("min_score", min_score)
    description = *settings, native.grid_numbers(grid)[:5], native.optional("sight", sight)
    _native.decode(description, maps, result)
    return result


def class_map(logits: Array, sight: Array | None = None) -> Array:
    """(S, Y, X) logits to uint8: 1 from 0 up, else 0; 255 where not finite or `sight` is 255."""
    _refuse_recording("class_map")
    require_array("logits", logits, ("S", "Y", "X"))
    if sight is not None:
        require_array("sight", sight, ("Y", "X"), like=logits)
    out: Array = native.new(logits, logits.shape, "uint8")
    tensors = describe("logits", logits), native.optional("sight", sight), describe("out", out)
    _native.class_map(*tensors, stream_of(logits))
    return out


def _refuse_recording(name: str) -> None:
    """A stage is no torch operator, so a trace would hold only its empty result."""
    if is_recording():
        raise Error(f"{name} cannot be traced or exported: call it outside the model")


def _fit(fit: Fit) -> list[int]:
    if not isinstance(fit, Fit):
        raise Error(f"a fit is {checks.shown(fit)}, expected a Fit")
    fields = fit._asdict().items()
    return [checks.whole(f"a fit's {name}", value, -MAX_SIDE, MAX_SIDE) for name, value in fields]
