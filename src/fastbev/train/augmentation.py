"""Random changes of the images and of the ego frame, which the geometry follows exactly."""

import math
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from fastbev.geometry import Camera
from fastbev.geometry.checks import Floats
from fastbev.nn.inputs import scaled_height
from fastbev.train.recipe import BevAugmentation, ImageAugmentation

_MID_GREY = 114  # the mean of ImageNet's bytes


class ImageChange(NamedTuple):
    """About the middle of a camera's crop. The default only fits the camera to the input."""

    zoom: float = 1.0
    shift: tuple[float, float] = (0.0, 0.0)
    flip: bool = False
    gain: float = 1.0
    rotation_deg: float = 0.0
    colour: tuple[float, float, float] = (0.0, 0.0, 0.0)  # more saturation, contrast and hue

    @staticmethod
    def draw(settings: ImageAugmentation, random: np.random.Generator) -> "ImageChange":
        across, down = random.uniform(-settings.shift, settings.shift, 2).tolist()
        turn, most = settings.rotation_deg, settings.colour
        return ImageChange(
            random.uniform(min(settings.zoom), max(settings.zoom)),
            (across, down),
            random.random() < settings.flip,
            1 + random.uniform(-settings.brightness, settings.brightness),
            random.uniform(-turn, turn) if turn else 0.0,
            tuple(random.uniform(-most, most, 3).tolist()) if most else (0.0, 0.0, 0.0),
        )

    def new_from_old_colour(self) -> Floats:
        """The 3x4 affine map of RGB bytes. The hue turns about the grey axis, in radians."""
        saturation, contrast, hue = self.colour
        grey, around = np.full((3, 3), 1 / 3), np.cross(np.eye(3), np.full(3, 3**-0.5))
        chroma = (1 + saturation) * (math.cos(hue) * (np.eye(3) - grey) + math.sin(hue) * around)
        matrix = np.c_[(1 + contrast) * (grey + chroma), np.full(3, -contrast * _MID_GREY)]
        return np.asarray(self.gain * matrix)

    def input_from_image(self, camera: Camera, top: int, width: int, height: int) -> Floats:
        """The 3x3 map of pixels. The crop starts at row `top` of the image scaled to `width`."""
        fit = scaling(width / camera.width, scaled_height(camera, width) / camera.height)
        fit[1, 2] -= top
        angle, middle = math.radians(self.rotation_deg), np.array([width - 1, height - 1]) / 2
        cos, sin, change = math.cos(angle), math.sin(angle), np.eye(3)
        change[:2, :2] = self.zoom * np.array([[cos, -sin], [sin, cos]])
        change[:2, 2] = middle - change[:2, :2] @ middle - np.multiply(self.shift, (width, height))
        if self.flip:
            change[0] = (0, 0, width - 1) - change[0]
        return change @ fit


def scaling(across: float, down: float) -> Floats:
    """The 3x3 map of pixels that scales an image, with its outer edges staying in place."""
    return np.array([[across, 0, (across - 1) / 2], [0, down, (down - 1) / 2], [0, 0, 1]])


def draw_new_from_old(settings: BevAugmentation, random: np.random.Generator) -> Floats:
    """A 4x4 change of the ego frame: the two flips, a turn about z, a scale, and then a tilt."""
    angle = math.radians(random.uniform(-settings.rotation_deg, settings.rotation_deg))
    scale = random.uniform(min(settings.scale), max(settings.scale))
    chance = random.random()  # its later digits are a second draw, which shifts no other
    side = -1 if chance < settings.mirror else 1
    front = -1 if chance * 2**24 % 1 < settings.reverse else 1
    cos, sin = math.cos(angle), math.sin(angle)
    matrix = np.eye(4)
    matrix[:3, :3] = scale * np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]) * (front, side, 1)
    if settings.tilt_deg:
        axis = np.radians([*random.uniform(-settings.tilt_deg, settings.tilt_deg, 2), 0])
        matrix[:3, :3] = cv2.Rodrigues(axis)[0] @ matrix[:3, :3]
    return matrix


def flips_images(settings: BevAugmentation, new_from_old: Floats) -> bool:
    """An object's heading can be read from an image only if both are mirrored, or neither."""
    return settings.mirror_images and bool(np.linalg.det(new_from_old) < 0)


def changed_boxes(boxes: Tensor, new_from_old: Tensor) -> Tensor:
    """(B, K, 9) boxes after a (B, 4, 4) change from `draw_new_from_old`. They stay upright."""
    level, scale = new_from_old[:, :2, :2].mT, new_from_old[:, 2:3, :3].norm(dim=2, keepdim=True)
    centres = (boxes[:, :, None, :3] * new_from_old[:, None, :3, :3]).sum(-1)
    heading = torch.stack([boxes[..., 6].cos(), boxes[..., 6].sin()], -1) @ level
    yaw = torch.atan2(heading[..., 1:], heading[..., :1])
    parts = centres, boxes[..., 3:6] * scale, yaw, boxes[..., 7:] @ level
    return torch.cat(parts, -1)
