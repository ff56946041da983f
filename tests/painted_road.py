"""A painted road, as a camera would see it."""

from functools import cache

import cv2
import numpy as np

from fastbev.data.images import Image
from fastbev.geometry import Camera

REACH = 40.0  # metres painted each way from the origin
TEXEL = 0.04
SKY = (168, 200, 232)
GRASS, PAVEMENT, ASPHALT = (88, 128, 72), (164, 160, 152), (72, 74, 80)
WHITE, YELLOW, GREEN = (236, 236, 232), (238, 196, 64), (62, 140, 112)


def photograph_road(camera: Camera) -> Image:
    columns, rows = np.meshgrid(np.arange(camera.width), np.arange(camera.height))
    points, hit = camera.ground_points(np.stack([columns, rows], axis=-1))
    x, y = ((REACH - points[..., axis]).astype(np.float32) / TEXEL - 0.5 for axis in (0, 1))
    ground = cv2.remap(_painting(), y, x, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    distance = np.hypot(points[..., 0], points[..., 1])
    haze = np.where(hit, (distance / REACH - 0.75).clip(0, 1), 1).astype(np.float32)
    return np.asarray(cv2.blendLinear(ground, np.full_like(ground, SKY), 1 - haze, haze), np.uint8)


@cache
def _painting() -> Image:
    """Forward is up and left is left. It is lopsided, so that a mirrored view would show."""

    def index(metres: float) -> int:
        return max(round((REACH - metres) / TEXEL), 0)

    def paint(color: tuple[int, int, int], x: tuple[float, float], y: tuple[float, float]) -> None:
        canvas[index(x[1]) : index(x[0]), index(y[1]) : index(y[0])] = color

    canvas = np.full((index(-REACH), index(-REACH), 3), GRASS, np.uint8)
    along = (-REACH, REACH)
    paint(PAVEMENT, along, (-9.5, 7.9))
    paint(ASPHALT, along, (-7.3, 5.7))
    paint(GREEN, along, (-7.1, -5.5))
    for y in (-5.4, 5.3):
        paint(WHITE, along, (y - 0.1, y + 0.1))
    for y in (1.6, 1.95):
        paint(YELLOW, along, (y - 0.08, y + 0.08))
    for x in range(-39, 40, 5):
        paint(WHITE, (x, x + 2.5), (-1.85, -1.65))
    paint(ASPHALT, (8.2, 12.8), (-7.3, 5.7))
    for y in range(-7, 6):
        paint(WHITE, (9, 12), (y - 0.1, y + 0.45))
    arrow = [
        (-5.5, 0),
        (-7.3, 0.7),
        (-7.3, 0.2),
        (-10, 0.2),
        (-10, -0.2),
        (-7.3, -0.2),
        (-7.3, -0.7),
    ]
    for lane in (0.0, -3.6):
        outline = np.array([(index(y + lane), index(x)) for x, y in arrow], np.int32)
        cv2.fillPoly(canvas, [outline], WHITE, cv2.LINE_AA)
    return np.asarray(cv2.GaussianBlur(canvas, (0, 0), 0.8), np.uint8)
