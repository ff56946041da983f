"""Random changes of the images and of the ego frame, which the geometry follows exactly."""

import math
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from fastbev.data.images import Image
from fastbev.geometry import Camera
from fastbev.geometry.checks import Floats
from fastbev.train.recipe import BevAugmentation, ImageAugmentation


class ImageChange(NamedTuple):
    """Applied to a camera and its image together. The default only fits them to the input."""

    zoom: float = 1.0
    shift: tuple[float, float] = (0.0, 0.0)
    flip: bool = False
    gain: float = 1.0

    @staticmethod
    def draw(settings: ImageAugmentation, random: np.random.Generator) -> "ImageChange":
        across, down = random.uniform(-settings.shift, settings.shift, 2).tolist()
        return ImageChange(
            random.uniform(min(settings.zoom), max(settings.zoom)),
            (across, down),
            random.random() < settings.flip,
            1 + random.uniform(-settings.brightness, settings.brightness),
        )

    def apply(self, camera: Camera, image: Image, width: int, height: int) -> tuple[Camera, Image]:
        """Scales, and takes a window of (height, width) from the bottom, padding where needed."""
        size = round(width * self.zoom), round(camera.height * width * self.zoom / camera.width)
        left = round((size[0] - width) / 2 + self.shift[0] * width)
        top = round(size[1] - height + self.shift[1] * height)
        before = max(-left, 0), max(-top, 0)
        after = max(left + width - size[0], 0), max(top + height - size[1], 0)
        left, top = max(left, 0), max(top, 0)

        camera = camera.resize(*size).pad(*before, *after).crop(left, top, width, height)
        pixels = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
        pixels = np.pad(pixels, ((before[1], after[1]), (before[0], after[0]), (0, 0)))
        pixels = pixels[top : top + height, left : left + width]
        if self.flip:
            camera, pixels = camera.flip(), cv2.flip(pixels, 1)
        return camera, np.asarray(cv2.convertScaleAbs(pixels, alpha=self.gain), np.uint8)


def draw_new_from_old(settings: BevAugmentation, random: np.random.Generator) -> Floats:
    """A 4x4 change of the ego frame: left for right, then a turn about z, then a scale."""
    angle = math.radians(random.uniform(-settings.rotation_deg, settings.rotation_deg))
    scale = random.uniform(min(settings.scale), max(settings.scale))
    side = -1 if random.random() < settings.mirror else 1
    cos, sin = math.cos(angle), math.sin(angle)
    matrix = np.eye(4)
    matrix[:3, :3] = scale * np.array([[cos, -sin * side, 0], [sin, cos * side, 0], [0, 0, 1]])
    return matrix


def changed_boxes(boxes: Tensor, new_from_old: Tensor) -> Tensor:
    """(B, K, 9) boxes after a (B, 4, 4) change from `draw_new_from_old`."""
    level, scale = new_from_old[:, :2, :2].mT, new_from_old[:, 2:3, 2:3]
    heading = torch.stack([boxes[..., 6].cos(), boxes[..., 6].sin()], -1) @ level
    yaw = torch.atan2(heading[..., 1:], heading[..., :1])
    parts = boxes[..., :2] @ level, boxes[..., 2:6] * scale, yaw, boxes[..., 7:] @ level
    return torch.cat(parts, -1)
