"""OpenCV's remap and a weighted sum, each camera over its own part of the picture only."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from fastbev.bench.accuracy import Tolerance
from fastbev.bench.workload import Call, Form
from fastbev.ops import twins

METHOD = "OpenCV"
# Its coordinates are in 1/32 pixel, its weights in 1/255, and each step rounds.
TOLERANCE = Tolerance(psnr_db=40.0)


class Region(NamedTuple):
    camera: int
    window: tuple[slice, slice]
    maps: tuple[NDArray[Any], NDArray[Any]]
    weight: NDArray[np.uint8]
    scratch: NDArray[np.uint8]


def forms(samples: twins.Samples) -> list[Form]:
    """A camera's wedge fills half of its bounding box at best; strips follow it more closely."""
    return [
        _form(samples, fixed_point, strips) for fixed_point in (True, False) for strips in (1, 16)
    ]


def _form(samples: twins.Samples, fixed_point: bool, strips: int) -> Form:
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
    return Form(METHOD, label, bind, torch.from_numpy, TOLERANCE)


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
