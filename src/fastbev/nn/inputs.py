"""Fitting a camera, and its images, to the size of a network's input.

An image is scaled to the input's width, by area. The input shows it from the row `top`, which
`crops` chooses. A negative `top` pads it above.
"""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev.errors import Error
from fastbev.geometry import Camera, Rig


def fitted_camera(camera: Camera, width: int, height: int, top: int) -> Camera:
    if (camera.width, camera.height) == (width, height):
        return camera
    scaled = camera.resize(width, scaled_height(camera, width))
    return scaled.crop(0, top, width, height) if top >= 0 else scaled.pad(top=-top)


def fitted_images(
    images: Mapping[str, NDArray[np.uint8]], rig: Rig, width: int, height: int, tops: Sequence[int]
) -> NDArray[np.uint8]:
    """(N, height, width, 3), in the rig's order."""
    result = np.zeros((len(rig), height, width, 3), np.uint8)
    for place, camera, top in zip(result, rig, tops, strict=True):
        size = width, scaled_height(camera, width)
        rows = cv2.resize(image_of(camera, images), size, interpolation=cv2.INTER_AREA)
        place[max(-top, 0) :] = rows[max(top, 0) : top + height]
    return result


def image_of(camera: Camera, images: Mapping[str, NDArray[np.uint8]]) -> NDArray[np.uint8]:
    if not isinstance(images, Mapping):
        raise Error(f"images is of type {type(images).__name__}, expected arrays by camera name")
    if camera.name not in images:
        raise Error(f"there is no image for camera {camera.name!r}")
    image, shape = np.asarray(images[camera.name]), (camera.height, camera.width, 3)
    if image.shape != shape or image.dtype != np.uint8:
        found = f"{image.dtype} {image.shape}"
        raise Error(f"the image of camera {camera.name!r} is {found}, expected uint8 {shape}")
    return image


def scaled_height(camera: Camera, width: int) -> int:
    return max(round(camera.height * width / camera.width), 1)
