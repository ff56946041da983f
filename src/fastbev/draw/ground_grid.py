"""A metric grid on the ground, as a camera sees it."""

import math
from collections.abc import Iterator

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev.data.images import Image
from fastbev.draw import lettering
from fastbev.draw.lettering import GREY, WHITE, Box, Color
from fastbev.draw.marks import BACKGROUND
from fastbev.geometry import Camera
from fastbev.geometry.checks import Floats

ACROSS: Color = (80, 220, 255)  # lines of equal x
ALONG: Color = (255, 214, 64)  # lines of equal y
SKY, GROUND = (62, 70, 86), (96, 98, 100)
LEAST_SIDE, MOST_SIDE = 960, 1600  # pixels, of the longer side
CAPTION = 52  # pixels
REACH = 10.0  # camera heights
MOST_LINES = 30  # each way from the camera
SAMPLES = 2000  # along a line
LABEL_GAP = 46  # pixels
_SHIFT = 4  # bits of a pixel in OpenCV's coordinates


def draw_ground_grid(camera: Camera, position: Floats, image: Image | None = None) -> Image:
    """The image at a readable size, or a blank one, with the grid, and a caption under it."""
    longer = max(camera.width, camera.height)
    scale = min(max(longer, LEAST_SIDE), MOST_SIDE) / longer
    width, height = (max(round(side * scale), 1) for side in (camera.width, camera.height))
    camera = camera.resize(width, height)
    columns, rows = (np.linspace(0, side - 1, 240) for side in (width, height))
    ground, hit = camera.ground_points(np.stack(np.meshgrid(columns, rows), axis=-1))
    if image is None:
        image = np.where(hit[..., None], GROUND, SKY).astype(np.uint8)
    filtering = cv2.INTER_AREA if image.shape[1] > width else cv2.INTER_LINEAR
    view = np.asarray(cv2.resize(image, (width, height), interpolation=filtering), np.uint8)
    if hit.any():
        step, reach = _spacing(ground[hit, :2], position)
        _draw_lines(view, camera, position, step, reach)
        caption = f"{step:g} m squares on the ground"
    else:
        caption = "sees no ground"
    sheet = np.full((height + CAPTION, max(width, LEAST_SIDE), 3), BACKGROUND, np.uint8)
    sheet[:height, :width] = view
    lettering.write(sheet, f"{lettering.shortened(camera.name, 500)}: {caption}", 10, height + 20)
    left = 10
    for text, color in (
        ("Labels are (x, y):", GREY),
        ("x is metres forward,", ACROSS),
        ("y is metres left.", ALONG),
        ("The white line is the horizon.", GREY),
    ):
        lettering.write(sheet, text, left, height + 42, color)
        left += lettering.text_width(text) + 8
    return sheet


def _spacing(seen: Floats, position: Floats) -> tuple[float, float]:
    """A square's side, which is 1 m for most vehicles, and how far from the camera to draw."""
    ranges = np.hypot(*(seen - position[:2]).T)
    reach = max(min(max(REACH * abs(position[2]), 3 * ranges.min()), 1.1 * ranges.max()), 1e-3)
    power = 10.0 ** math.floor(math.log10(reach / MOST_LINES))
    sides = [power * digit for digit in (1, 2, 5, 10) if power * digit * MOST_LINES >= reach]
    return (1.0 if 3 <= reach <= MOST_LINES else sides[0] * (2 if reach < 3 else 1)), float(reach)


def _draw_lines(view: Image, camera: Camera, position: Floats, step: float, reach: float) -> None:
    x, y = (
        step * np.arange(math.floor((at - reach) / step), math.ceil((at + reach) / step) + 1)
        for at in position[:2]
    )
    dense_x, dense_y = (np.linspace(axis[0], axis[-1], SAMPLES) for axis in (x, y))
    turn = np.linspace(0, 2 * math.pi, SAMPLES)[None]
    far = 1000 * abs(position[2])
    horizon = _points(position[0] + far * np.cos(turn), position[1] + far * np.sin(turn))
    strokes = [
        (list(_runs(camera, lines)), color)
        for lines, color in (
            (_points(x[:, None], dense_y), ACROSS),
            (_points(dense_x, y[:, None]), ALONG),
            (horizon, WHITE),
        )
    ]
    shaded = view.copy()
    for runs, _ in strokes:
        cv2.polylines(shaded, runs, False, BACKGROUND, 3, cv2.LINE_AA, _SHIFT)
    cv2.addWeighted(view, 0.65, shaded, 0.35, 0, view)
    for runs, color in strokes:
        cv2.polylines(view, runs, False, color, 1, cv2.LINE_AA, _SHIFT)
    _draw_labels(view, camera, position, _points(x[:, None], y).reshape(-1, 3))


def _points(x: Floats, y: Floats) -> Floats:
    return np.stack(np.broadcast_arrays(x, y, 0.0), axis=-1)


def _runs(camera: Camera, lines: Floats) -> Iterator[NDArray[np.int32]]:
    """The stretches of lines (L, S, 3) that are in view. Nothing is drawn across a gap."""
    for pixels, visible in zip(*camera.project(lines), strict=True):
        changes = np.flatnonzero(np.diff(visible, prepend=False, append=False))
        for start, stop in changes.reshape(-1, 2):
            yield np.rint(pixels[start:stop] * 2**_SHIFT).astype(np.int32)


def _draw_labels(view: Image, camera: Camera, position: Floats, crossings: Floats) -> None:
    """Nearest first, as far as there is room, and only where the lines can be told apart."""
    crossings = crossings[np.argsort(np.linalg.norm(crossings - position, axis=-1))]
    pixels, visible = camera.project(crossings)
    crossings, pixels = crossings[visible], pixels[visible]
    taken: list[Box] = []
    for (x, y, _), pixel in zip(crossings.round(9) + 0.0, pixels, strict=True):
        if (np.hypot(*(pixels - pixel).T) < 14).sum() > 1:
            continue
        text, (u, v) = f"{x:g}, {y:g}", map(round, pixel)
        box = lettering.plate_box(text, u + 5, v + 4)
        if (
            box[2] < view.shape[1]
            and box[3] < len(view)
            and lettering.is_clear(box, taken, LABEL_GAP)
        ):
            lettering.write_plate(view, text, box)
            cv2.circle(view, (u, v), 4, WHITE, cv2.FILLED, cv2.LINE_AA)
            taken.append(box)
