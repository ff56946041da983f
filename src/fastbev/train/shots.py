"""A frame's cameras as a model's input: each image warped once, and a calibration that follows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev.data.images import Image
from fastbev.geometry import Camera, Rig
from fastbev.geometry.checks import Bools, Floats
from fastbev.ops import Calibration
from fastbev.ops.lenses import WINDOW, without
from fastbev.train.augmentation import ImageChange, scaling

_IMAGE_SIZE = slice(WINDOW.stop, WINDOW.stop + 2)  # in a Calibration's optics
_STAND_IN = 128  # pixels a side, enough for OpenCV's fixed-point coordinates
_HEIGHTS = 0.0, 1.0  # of the ground, and of what stands on it


def warp(
    image: Image, camera: Camera, input_from_image: Floats, change: ImageChange, out: Image
) -> None:
    """`image` is the camera's at any scale. What lies outside it is blank."""
    image_from_given = scaling(camera.width / image.shape[1], camera.height / len(image))
    cv2.warpAffine(image, (input_from_image @ image_from_given)[:2], out.shape[1::-1], out)
    if any(change.colour):
        cv2.transform(out, change.new_from_old_colour(), out)
    elif change.gain != 1:
        cv2.convertScaleAbs(out, out, change.gain)


def warped_calibration(
    cameras: Sequence[Camera],
    input_from_images: Floats,
    size: tuple[int, int],
    present: Bools,
    masked: bool,
) -> dict[str, NDArray[Any]]:
    """A Calibration's arrays, for (N, 3, 3) affine maps to an input of (width, height) `size`.

    A turned image needs `masked`, since a camera's window is upright.
    """
    unmasked = Rig(c if c.mask is None else replace(c, mask=None) for c in cameras)
    bare = without(Calibration.of(unmasked), ~present)
    assert bare.intrinsics is not None
    assert bare.optics is not None
    linear, shift = input_from_images[:, :2, :2], input_from_images[:, :2, 2:]
    intrinsics, optics = linear @ bare.intrinsics[0], np.array(bare.optics[0])
    intrinsics[..., 2:] += shift
    corners = linear @ optics[:, WINDOW][:, [[0, 2, 0, 2], [1, 1, 3, 3]]] + shift
    edges = np.stack([corners.min(2), corners.max(2)], 1).clip(-0.5, np.subtract(size, 0.5))
    optics[present, WINDOW], optics[:, _IMAGE_SIZE] = edges.reshape(-1, 4)[present], size
    arrays = {"intrinsics": intrinsics.astype(np.float32), "optics": optics}
    if masked:
        pairs = zip(cameras, input_from_images, strict=True)
        arrays["masks"] = np.stack([_mask(camera, matrix, size) for camera, matrix in pairs])
    return arrays


def lost_with(cameras: Sequence[Camera], present: Bools, points: Floats) -> Bools:
    """Which ground points (..., 2) only a camera that is not present would show."""
    lost = np.zeros(points.shape[:-1], bool)
    for height in _HEIGHTS if not present.all() else ():
        raised = np.concatenate([points, np.full_like(points[..., :1], height)], -1)
        seen = np.array([camera.project(raised)[1] for camera in cameras])
        lost |= seen[~present].any(0) & ~seen[present].any(0)
    return lost


def _mask(camera: Camera, input_from_image: Floats, size: tuple[int, int]) -> Image:
    if camera.mask is None:  # a small one, stretched over the window
        left, top, right, bottom = camera.window
        shown = np.ones((_STAND_IN, _STAND_IN), np.uint8)
        image_from_mask = scaling((right - left) / _STAND_IN, (bottom - top) / _STAND_IN)
        image_from_mask[:2, 2] += left + 0.5, top + 0.5
    else:
        shown, image_from_mask = camera.mask.view(np.uint8), np.eye(3)
        if any(camera.padding):
            shown = camera.shows(np.indices(shown.shape)[::-1].transpose(1, 2, 0)).view(np.uint8)
    matrix = (input_from_image @ image_from_mask)[:2]
    return np.asarray(cv2.warpAffine(shown, matrix, size, flags=cv2.INTER_NEAREST), np.uint8)
