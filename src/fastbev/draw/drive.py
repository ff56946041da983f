"""One frame of a drive: its cameras beside the top view, with what a model found in both."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev.data.frame import Frame
from fastbev.data.images import Image
from fastbev.draw.boxes import draw_boxes, draw_legend, draw_top_view
from fastbev.draw.marks import BACKGROUND
from fastbev.draw.sheet import GAP, contact_sheet
from fastbev.geometry import Camera, Grid

_CAPTION_HEIGHT = 32
_SHEET_ORDER = ("front", "back", "front_left", "front_right", "back_left", "back_right")


class Findings(NamedTuple):
    boxes: NDArray[Any]  # (K, 9)
    classes: NDArray[Any]  # (K,), into names
    names: Sequence[str]
    road: NDArray[Any]  # (S, Y, X) on the top view's grid


def draw_frame(frame: Frame, top: Image, grid: Grid, found: Findings | None, caption: str) -> Image:
    """`top` is a picture of the ground that `grid` covers, at any size."""
    rig = frame.rig
    names = _SHEET_ORDER if set(rig.names) == set(_SHEET_ORDER) else rig.names
    rows = (len(names) + 1) // 2
    height = (len(top) - GAP * (rows - 1)) // rows
    tiles = {}
    for name in names:
        tiles[name], camera = _resized(frame.images[name], rig[name], height)
        if found is not None:
            tiles[name] = draw_boxes(tiles[name], camera, found.boxes, found.classes, 1)
    if found is not None:
        top = draw_top_view(grid, found.boxes, found.classes, found.road, background=top // 2)
        top = draw_legend(top, found.names)
    return _captioned(contact_sheet(tiles, top), caption)


def _resized(image: Image, camera: Camera, height: int) -> tuple[Image, Camera]:
    size = round(camera.width * height / camera.height), height
    resized = cv2.resize(image, size, interpolation=cv2.INTER_CUBIC)
    return np.asarray(resized, np.uint8), camera.resize(*size)


def _captioned(sheet: Image, caption: str) -> Image:
    picture = np.full((len(sheet) + _CAPTION_HEIGHT, *sheet.shape[1:]), BACKGROUND, np.uint8)
    picture[: len(sheet)] = sheet
    place, white = (12, len(picture) - 14), (235, 235, 235)
    cv2.putText(picture, caption, place, cv2.FONT_HERSHEY_SIMPLEX, 0.6, white, 1, cv2.LINE_AA)
    return picture
