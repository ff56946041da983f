"""A car with four fisheye cameras in a painted car park. It needs no PyTorch."""

import math
from collections.abc import Callable

import cv2
import numpy as np

from fastbev.data.images import Image
from fastbev.geometry import Camera, Fisheye, Footprint, Rig, pose
from fastbev.geometry.checks import Floats

FOOTPRINT = Footprint((-1.0, 3.6), (-0.95, 0.95))
SPEED, TURNING_RADIUS = 2.5, 60.0

_MOUNTS = {  # position, and pitch and yaw in degrees
    "front": ((3.65, 0.0, 0.75), 25, 0),
    "left": ((2.0, 1.0, 1.05), 45, 90),
    "rear": ((-1.05, 0.0, 0.95), 35, 180),
    "right": ((2.0, -1.0, 1.05), 45, -90),
}
_TILE, _TEXEL = 30.0, 0.02  # metres: the car park repeats
_SKY, _BODY = (176, 204, 232), (30, 34, 42)
_WHITE, _YELLOW, _BLUE = (235, 235, 230), (236, 194, 60), (52, 104, 178)


def true_rig() -> Rig:
    lens = Fisheye(190.0, 190.0, 319.5, 239.5, (0.02, -0.004, 0.0, 0.0))
    cameras = [
        Camera(name, 640, 480, lens, pose(position, pitch_deg=pitch, yaw_deg=yaw))
        for name, (position, pitch, yaw) in _MOUNTS.items()
    ]
    return Rig(cameras)


def world_from_ego(seconds: float) -> Floats:
    yaw = SPEED * seconds / TURNING_RADIUS
    position = TURNING_RADIUS * math.sin(yaw), TURNING_RADIUS * (1 - math.cos(yaw)) - 0.6, 0.0
    return pose(position, quaternion_wxyz=(math.cos(yaw / 2), 0, 0, math.sin(yaw / 2)))


def photographer(camera: Camera, painting: Image) -> Callable[[Floats], Image]:
    """From a `world_from_ego` to the camera's image."""
    scale = 2  # it is drawn larger and shrunk, as a sensor averages over each pixel
    large = camera.resize(camera.width * scale, camera.height * scale)
    pixels = np.stack(np.meshgrid(np.arange(large.width), np.arange(large.height)), axis=-1)
    points, hit = large.ground_points(pixels)
    ground = points[..., :2].clip(-_TILE, _TILE).astype(np.float32)
    body = hit & FOOTPRINT.contains(ground)
    haze = np.where(hit & ~body, (np.linalg.norm(ground, axis=-1) / 14 - 1).clip(0, 1), 1)
    size = camera.width, camera.height
    cover, backdrop = (
        cv2.resize(layer.astype(np.float32), size, interpolation=cv2.INTER_AREA)
        for layer in (haze, np.where(body[..., None], _BODY, _SKY))
    )
    backdrop = backdrop.astype(np.uint8)

    def photograph(world_from_ego: Floats) -> Image:
        texel_from_ego = world_from_ego[:2, (0, 1, 3)] / _TEXEL
        texel_from_ego[:, 2] += len(painting) / 2 - 0.5
        columns, rows = cv2.split(cv2.transform(ground, texel_from_ego))
        drawn = cv2.remap(painting, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
        drawn = cv2.resize(drawn, size, interpolation=cv2.INTER_AREA)
        return np.asarray(cv2.blendLinear(drawn, backdrop, 1 - cover, cover), np.uint8)

    return photograph


def paint_car_park() -> Image:
    """Columns run along x and rows along y, with the origin in the middle."""
    side, random = round(_TILE / _TEXEL), np.random.default_rng(0)
    shade = np.full((side, side), 92, np.float32)
    for cells, depth in ((20, 5), (75, 5), (250, 6)):  # stains, patches and grit
        noise = random.normal(0, depth, (cells, cells)).astype(np.float32)
        shade += cv2.resize(noise, (side, side), interpolation=cv2.INTER_CUBIC)
    canvas = (shade[..., None] + np.array([0, 1, 5], np.float32)).clip(0, 255).astype(np.uint8)

    def paint(color: tuple[int, int, int], x: float, y: float, long: float, wide: float) -> None:
        left, top, right, bottom = (
            round(v / _TEXEL + side / 2) for v in (x, y, x + long, y + wide)
        )
        canvas[top:bottom, left:right] = color

    for bay, x in enumerate(np.arange(-_TILE / 2, _TILE / 2, 2.5)):
        paint(_WHITE, x, 2.8, 0.14, 5.0)
        paint(_WHITE, x, -7.8, 0.14, 5.0)
        paint(_YELLOW, x, -0.07, 1.4, 0.14)
        if bay % 4 == 0:
            paint(_BLUE, x + 0.7, 3.6, 1.24, 1.24)
    for y in (2.8, 7.8, -2.94, -7.94):
        paint(_WHITE, -_TILE / 2, y, _TILE, 0.14)
    for y in np.arange(-2.4, 2.4, 0.9):
        paint(_WHITE, 10.3, y, 2.0, 0.45)
    return np.asarray(cv2.GaussianBlur(canvas, (0, 0), 0.8), np.uint8)
