"""The stages around a network, `preprocess` and `decode`, and six raw frames to a `picture`."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fastbev import ops
from fastbev.bench.results import OURS, PLAIN
from fastbev.bench.workload import (
    MIN_PSNR_DB,
    Call,
    Case,
    Form,
    Layout,
    Reference,
    References,
    Workload,
    bare_rig,
    channels_last,
    describe,
    noise,
    planar,
    poisoned,
    usual_dtype,
)
from fastbev.geometry import Grid, Rig, inverse
from fastbev.geometry.checks import Floats
from fastbev.nn.detection import DetectionMaps, decode_boxes
from fastbev.nn.timing import timed_build
from fastbev.ops import Image, stages, twins
from fastbev.ops.stages import Format
from fastbev.ops.twins.sampling import camera_taps
from fastbev.ops.twins.stages import resize_matrix, rgb_from_yuv
from fastbev.runtime import SurroundView

OPENCV = "OpenCV"
# Its coordinates are in 1/32 pixel, its weights in 1/255, and each step rounds.
OPENCV_PSNR_DB = 40.0

UNBALANCED = "no gains"
# The twin has no gains. On noise they are near 1, though not exactly.
BALANCED_PSNR_DB = 30.0

_GEMM_ALIGNMENT = 16

CAMERAS = 6
# On noise, one level in every value would be an error of about 0.03.
INPUT_ERROR, PLAIN_INPUT_ERROR, BOX_ERROR = 2e-3, 2e-2, 1e-4


class Region(NamedTuple):
    camera: int
    window: tuple[slice, slice]
    maps: tuple[NDArray[Any], NDArray[Any]]
    weight: NDArray[np.uint8]
    scratch: NDArray[np.uint8]


def opencv_form(samples: twins.Samples, fixed_point: bool, strips: int) -> Form:
    """OpenCV's remap and a weighted sum, each camera over its own part of the picture only.

    A camera's wedge fills half of its bounding box at best; strips follow it more closely.
    """
    regions = cache(lambda: list(_regions(samples, fixed_point, strips)))

    def bind(frames: torch.Tensor) -> Call:
        images, parts = frames.numpy(), regions()
        picture = np.empty((*samples.weight.shape[:1:-1], 3), np.uint8)

        def render() -> NDArray[np.uint8]:
            picture.fill(0)
            for camera, window, maps, weight, scratch in parts:
                cv2.remap(images[camera], *maps, cv2.INTER_LINEAR, scratch, cv2.BORDER_REPLICATE)
                cv2.multiply(scratch, weight, scratch, 1 / 255)
                cv2.add(picture[window], scratch, picture[window])
            return picture

        return render

    label = f"{'fixed-point' if fixed_point else 'float'} maps, {strips} per camera"
    return Form(OPENCV, label, bind, arrange=torch.from_numpy, min_psnr_db=OPENCV_PSNR_DB)


def _regions(samples: twins.Samples, fixed_point: bool, strips: int) -> Iterator[Region]:
    turned = [part[:, 0].transpose(0, 2, 1)[:, ::-1, ::-1] for part in samples]
    for camera, (x, y, share) in enumerate(zip(*turned, strict=True)):
        weight = np.rint(share * 255).astype(np.uint8)
        for rows in np.array_split(np.flatnonzero(weight.any(axis=1)), strips):
            if not rows.size:
                continue
            columns = np.flatnonzero(weight[rows].any(axis=0))
            window = slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
            maps: Any = [np.ascontiguousarray(part[window], np.float32) for part in (x, y)]
            if fixed_point:
                maps = cv2.convertMaps(maps[0], maps[1], cv2.CV_16SC2)
            weights = np.repeat(weight[window][..., None], 3, axis=2)
            yield Region(camera, window, tuple(maps), weights, np.empty_like(weights))


def picture_case(rig: Rig, grid: Grid, device: torch.device) -> Case:
    height, width = rig[0].height, rig[0].width
    _, rows, columns = grid.shape
    samples = twins.samples(rig, grid, [(height, width)] * len(rig), "bilinear", "blend")
    pixels_read = sum(
        int(np.count_nonzero(np.bincount(camera_taps(x, y, weight, width).pixel)))
        for x, y, weight in zip(*samples, strict=True)
    )

    def form(method: str, view: SurroundView, psnr_db: float) -> Form:
        def bind(frames: torch.Tensor) -> Call:
            images = dict(zip(rig.names, frames, strict=True))
            return partial(view, images, out=poisoned((columns, rows, 3), frames))

        return Form(method, "out=", bind, min_psnr_db=psnr_db)

    def reference(frames: torch.Tensor) -> Reference:
        picture = twins.picture(list(frames.cpu().numpy()), rig, grid)
        return Reference(torch.from_numpy(picture).to(device))

    opencv = [opencv_form(samples, fixed, strips) for fixed in (True, False) for strips in (1, 16)]
    build = partial(SurroundView, rig, grid)
    view, build_ms = timed_build(build)
    return Case(
        description=f"{len(rig)}x{height}x{width}x3 uint8 to {columns}x{rows}",
        draw=partial(noise, (len(rig), height, width, 3), torch.uint8),
        reference=reference,
        floor_bytes=3 * (pixels_read + rows * columns),
        build_ms=build_ms,
        ours=[
            form(OURS, view, BALANCED_PSNR_DB),
            form(UNBALANCED, build(balance=False), MIN_PSNR_DB),
        ],
        baselines=opencv if device.type == "cpu" else [],
    )


def _picture(device: torch.device) -> Case:
    rig = bare_rig().map(lambda camera: camera.resize(1920, 1080))
    return picture_case(rig, Grid(x=(-25.6, 25.6), y=(-25.6, 25.6), cell=0.05), device)


def input_maker(
    frame: Image, width: int, height: int, dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    """For stacks of NV12 or RGB frames like this one, whose tops are cropped.

    PyTorch's own "area" mode is another filter, which weighs whole pixels. The true one is a
    product with a matrix on each side, which runs on tensor cores.
    """
    fit, rows = stages.Fit.to_width(frame, width, height), frame.height
    down = resize_matrix(rows, fit.height, "area")[-height:]
    across = resize_matrix(frame.width, width, "area").T
    used = rows - int(down[0].nonzero()[0][0])
    first = max(rows - used - -used % _GEMM_ALIGNMENT, 0)
    down, gain = down[:, first:], 1 / np.array(stages.IMAGENET_STD)

    def ready(*arrays: Floats) -> list[Tensor]:
        return [
            torch.from_numpy(np.array(a, order="C")).to(frame.data.device, dtype) for a in arrays
        ]

    pairs = down.reshape(height, -1, 2).sum(2), across.reshape(-1, 2, width).sum(1)
    left, right, pair_left, pair_right = ready(down, across, *pairs)
    scale, shift = ready(gain, -gain * stages.IMAGENET_MEAN)
    colour, offset = ready(*rgb_from_yuv(frame.matrix, frame.full_range))

    def finish(levels: Tensor) -> Tensor:
        return torch.addcmul(shift, levels.round_(), scale).movedim(-1, 1)

    def from_rgb(frames: Tensor) -> Tensor:
        planes = frames[:, first:].movedim(-1, 1).to(dtype, memory_format=torch.contiguous_format)
        return finish((left @ planes @ right).movedim(1, -1).contiguous())

    def from_nv12(frames: Tensor) -> Tensor:
        luma = left @ frames[:, first:rows].to(dtype) @ right
        chroma = torch.unflatten(frames[:, rows + first // 2 :], 2, (-1, 2)).movedim(-1, 0)
        chroma = pair_left @ chroma.to(dtype, memory_format=torch.contiguous_format) @ pair_right
        yuv = torch.cat([luma[None], chroma]).flatten(1)
        return finish(torch.addmm(offset, yuv.T, colour).clamp_(0, 255).view(*luma.shape, 3))

    return from_nv12 if frame.format == "nv12" else from_rgb


def plain_decode(maps: Tensor, grid: Grid, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Shared centres (C, Y, X), upsampled, as the models decode them."""
    large = functional.interpolate(maps[None], scale_factor=2.0, mode="bilinear")
    codes = stages.CODE_VALUES
    parts = DetectionMaps(large[:, :1], large[:, 1:-codes], large[:, -codes:])
    boxes, scores, labels = decode_boxes(parts, grid, count)
    return boxes[0], scores[0], labels[0]


def plain_class_map(logits: Tensor) -> Tensor:
    return (logits >= 0).view(torch.uint8).masked_fill_(~logits.isfinite(), stages.LOST)


def warper(grid: Grid, now_from_before: Floats, like: Tensor) -> Callable[[Tensor], Tensor]:
    """For (1, C, Y, X). The motion is new on every frame, so the coordinates are too."""
    corner, extent = np.array([grid.x[0], grid.y[0]]), np.ptp([grid.x, grid.y], axis=1)
    motion = inverse(now_from_before)[:2]
    points, matrix, shift = (
        torch.from_numpy(part).to(like.device, torch.float32)
        for part in (
            grid.points()[0, ..., :2].reshape(-1, 2).copy(),
            2 * motion[:, :2].T / extent,
            2 * (motion[:, 3] - corner) / extent - 1,
        )
    )

    def warp(bev: Tensor) -> Tensor:
        places = torch.addmm(shift, points, matrix).to(bev.dtype).view(1, *bev.shape[2:], 2)
        return functional.grid_sample(bev, places, align_corners=False)

    return warp


def preprocess_case(
    format: Format, size: tuple[int, int], scaled: tuple[int, int], device: torch.device
) -> Case:
    """Sizes are (width, height)."""
    (width, height), dtype = size, usual_dtype(device)
    frame_shape = (height * 3 // 2, width) if format == "nv12" else (height, width, 3)
    shape = CAMERAS, 3, *scaled[::-1]
    example = ops.Image(torch.zeros(frame_shape, dtype=torch.uint8, device=device), format)
    maker = input_maker(example, *scaled, dtype)

    def images(frames: Any) -> list[ops.Image]:
        return [ops.Image(frame, format) for frame in frames]

    def bind(frames: Tensor) -> Call:
        out = channels_last(poisoned(shape, frames.new_empty(0, dtype=dtype)))
        return partial(ops.preprocess, images(frames), *scaled, out=out)

    def reference(frames: Tensor) -> Reference:
        return Reference(torch.from_numpy(twins.preprocess(images(frames.cpu().numpy()), *scaled)))

    share_read = scaled[1] / ops.Fit.to_width(example, *scaled).height
    written = torch.Size(shape).numel() * dtype.itemsize
    bind_plain = partial(partial, maker)
    return Case(
        description=f"{format} {width}x{height} to {describe(shape, dtype, channels_last)}",
        draw=partial(noise, (CAMERAS, *frame_shape), torch.uint8),
        reference=reference,
        floor_bytes=round(CAMERAS * example.data.numel() * share_read) + written,
        ours=[Form(OURS, "out=", bind, INPUT_ERROR)],
        baselines=[Form(PLAIN, "matrix products", bind_plain, PLAIN_INPUT_ERROR)],
    )


def decode_case(grid: Grid, classes: int, count: int, device: torch.device) -> Case:
    shape = 1 + classes + ops.stages.CODE_VALUES, *grid.shape[1:]

    def reference(maps: Tensor) -> References:
        found = twins.decode(maps.cpu().numpy(), grid, count, upsample=True)
        return References([Reference(part) for part in _in_any_order(found)])

    def plain_form(layout: Layout) -> Form:
        def bind(maps: Tensor) -> Call:
            return partial(plain_decode, layout(maps), grid, count)

        return Form(PLAIN, layout.__name__, bind, BOX_ERROR, _in_any_order)

    def bind(maps: Tensor) -> Call:
        return partial(ops.decode, maps, grid, count, upsample=True)

    return Case(
        description=f"{describe(shape, torch.float32, channels_last)}, upsampled, to {count} boxes",
        draw=lambda generator: channels_last(noise(shape, torch.float32, generator)),
        reference=reference,
        # The centres lie among the other channels, so the whole map comes from memory.
        floor_bytes=4 * torch.Size(shape).numel(),
        ours=[Form(OURS, "one call", bind, BOX_ERROR, _in_any_order)],
        baselines=[plain_form(channels_last), plain_form(planar)],
    )


def _in_any_order(found: Sequence[Any]) -> list[Tensor]:
    """Each column sorted, since rounding may swap two boxes that score almost the same."""
    boxes, scores, labels = (torch.as_tensor(part).cpu().double() for part in found[:3])
    kept = scores > 0
    parts = boxes * kept[:, None], scores, (labels + 1) * kept
    return [part.sort(dim=0).values for part in parts]


def _preprocess(device: torch.device) -> Case:
    if device.type == "cuda":
        return preprocess_case("nv12", (1920, 1080), (704, 256), device)
    return preprocess_case("rgb", (1600, 900), (480, 160), device)


def _decode(device: torch.device) -> Case:
    cells, classes, count = (200, 10, 500) if device.type == "cuda" else (150, 5, 200)
    return decode_case(Grid((-50, 50), (-50, 50), 100 / cells), classes, count, device)


WORKLOADS = [
    Workload("preprocess", _preprocess),
    Workload("decode", _decode),
    Workload("picture", _picture),
]
