"""Camera bytes to a network's input: fitting them to its size, and normalising them.

An image is scaled to the input's width, by area. The input shows it from the row `top`, which
`rigs.Window` chooses. A negative `top` pads it above.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, get_args

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from fastbev.errors import Error
from fastbev.geometry import Camera, Rig, checks
from fastbev.nn.layers import constant, expect_shape, expect_type, pixels, planes
from fastbev.nn.settings import Settings
from fastbev.ops.stages import IMAGENET_MEAN, IMAGENET_STD

ChannelOrder = Literal["rgb", "bgr"]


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
    expect_type("images", images, Mapping, "arrays by camera name")
    if camera.name not in images:
        raise Error(f"there is no image for camera {camera.name!r}")
    require_image(camera, image := np.asarray(images[camera.name]))
    return image


def require_image(camera: Camera, image: object) -> None:
    subject, shape = f"the image of camera {camera.name!r}", (camera.height, camera.width, 3)
    if not isinstance(image, np.ndarray | Tensor):
        raise Error(f"{subject} is {checks.shown(image)}, expected an array")
    if tuple(image.shape) != shape or image.dtype not in (np.uint8, torch.uint8):
        raise Error(f"{subject} is {image.dtype} {tuple(image.shape)}, expected uint8 {shape}")


def scaled_height(camera: Camera, width: int) -> int:
    return max(round(camera.height * width / camera.width), 1)


class Preprocessing(Settings):
    """Normalise, resize bilinearly with no antialiasing, and pad the right and bottom with zeros.

    `order`, `mean` and `std` describe the network's channels. The defaults are ImageNet's.
    """

    order: ChannelOrder = "rgb"
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = IMAGENET_STD
    scale: float = Field(default=1.0, gt=0, le=4)
    pad_to_multiple: int = Field(default=32, ge=1, le=1024)

    def resized_shape(self, height: int, width: int) -> tuple[int, int]:
        shape = int(height * self.scale), int(width * self.scale)
        if min(shape) < 1:
            raise Error(f"nothing is left of a {width} x {height} image at scale {self.scale:g}")
        return shape

    def input_shape(self, image_shapes: Iterable[tuple[int, int]]) -> tuple[int, int]:
        """The padded (height, width) that holds images of all these (height, width)."""
        heights, widths = zip(*(self.resized_shape(*shape) for shape in image_shapes), strict=True)
        height, width = max(heights), max(widths)
        return height + -height % self.pad_to_multiple, width + -width % self.pad_to_multiple

    def __call__(self, images: Tensor | Sequence[Tensor], order: ChannelOrder = "rgb") -> Tensor:
        """uint8 (B, N, H, W, 3) in `order` to float32 (B, N, 3, H', W'), channels-last.

        Cameras of different sizes come as N tensors (B, H, W, 3).
        """
        if order not in get_args(ChannelOrder):
            raise Error(f"order is {checks.shown(order)}, expected 'rgb' or 'bgr'")
        if not isinstance(images, Sequence):
            expect_shape("images", images, "B", "N", "H", "W", 3)
            shape = self.input_shape([(images.shape[2], images.shape[3])])
            result = self._convert(images.flatten(0, 1), order, shape)
            return torch.unflatten(result, 0, images.shape[:2]).movedim(-1, 2)
        if not images:
            raise Error("images is empty, expected one tensor for each camera")
        for index, camera in enumerate(images):
            batch = len(images[0]) if index else "B"
            expect_shape(f"images[{index}]", camera, batch, "H", "W", 3)
        shape = self.input_shape((camera.shape[1], camera.shape[2]) for camera in images)
        return torch.stack([self._convert(c, order, shape) for c in images], 1).movedim(-1, 2)

    def _convert(self, images: Tensor, order: ChannelOrder, padded: tuple[int, int]) -> Tensor:
        if images.dtype != torch.uint8:
            raise Error(f"images are {images.dtype}, expected torch.uint8")
        height, width = self.resized_shape(images.shape[1], images.shape[2])
        if order != self.order:
            images = images.flip(-1)
        images = (images - constant(self.mean, images.device)) / constant(self.std, images.device)
        if (height, width) != images.shape[1:3]:
            resized = functional.interpolate(planes(images), (height, width), mode="bilinear")
            images = pixels(resized)
        return functional.pad(images, (0, 0, 0, padded[1] - width, 0, padded[0] - height))


class Normaliser(nn.Module):
    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.preprocessing = preprocessing

    def forward(self, images: Tensor) -> Tensor:
        return self.preprocessing(images)
