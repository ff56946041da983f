"""Fitting a camera, and its images, to the size of a network's input.

An image is scaled to the input's width, by area. Then its top, which is sky, is cut or padded.
"""

from collections.abc import Mapping

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev.errors import Error
from fastbev.geometry import Camera, Rig


def fitted_camera(camera: Camera, width: int, height: int) -> Camera:
    if (camera.width, camera.height) == (width, height):
        return camera
    scaled = camera.resize(width, _scaled_height(camera, width))
    spare = scaled.height - height
    return scaled.crop(0, spare, width, height) if spare >= 0 else scaled.pad(top=-spare)


def fitted_images(
    images: Mapping[str, NDArray[np.uint8]], rig: Rig, width: int, height: int
) -> NDArray[np.uint8]:
    """(N, height, width, 3), in the rig's order."""
    result = np.zeros((len(rig), height, width, 3), np.uint8)
    for place, camera in zip(result, rig, strict=True):
        size = width, _scaled_height(camera, width)
        rows = cv2.resize(image_of(camera, images), size, interpolation=cv2.INTER_AREA)[-height:]
        place[height - len(rows) :] = rows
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


def _scaled_height(camera: Camera, width: int) -> int:
    return max(round(camera.height * width / camera.width), 1)
