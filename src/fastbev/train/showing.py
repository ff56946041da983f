"""A model's boxes and map, drawn frame by frame into a video and a still."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import torch

from fastbev import data, files
from fastbev.data.images import Image
from fastbev.draw import contact_sheet
from fastbev.draw.boxes import draw_boxes, draw_legend, draw_top_view
from fastbev.draw.marks import BACKGROUND
from fastbev.errors import Error
from fastbev.geometry import Camera, Grid
from fastbev.nn.interface import Model
from fastbev.runtime import SurroundView
from fastbev.train.following import Follower
from fastbev.train.scoring import moment_of

LEAST_SCORE = 0.3
_TOP_PIXELS = 640
_TILE_HEIGHT = 208  # three, with their gaps, are as tall as the top view
_CAPTION_HEIGHT = 32
_TOP_MARGIN = 0.15  # of the grid on each side, left out so that pedestrians can be made out
_SHEET_ORDER = ("front", "back", "front_left", "front_right", "back_left", "back_right")


def pictures(
    model: Model, drive: data.Dataset, device: torch.device, caption: str
) -> Iterator[tuple[Image, int]]:
    """For each frame, its cameras beside the top view, and the number of boxes drawn."""
    follower, rig = Follower(model), drive[0].rig
    margin = int(_TOP_MARGIN * min(model.grid.shape[1:]))
    x, y = (
        (low + margin * model.grid.cell, high - margin * model.grid.cell)
        for low, high in (model.grid.x, model.grid.y)
    )
    grid = Grid(x, y, model.grid.cell)
    surround = SurroundView(rig, Grid(x, y, (x[1] - x[0]) / _TOP_PIXELS))
    names = _SHEET_ORDER if set(rig.names) == set(_SHEET_ORDER) else rig.names
    for index in range(len(drive)):
        frame = drive[index]
        images = dict(frame.images)
        found = follower(moment_of(model, frame, device))
        sure = found.scores[0] >= LEAST_SCORE
        boxes, classes = found.boxes[0, sure], found.classes[0, sure]
        tiles = {
            name: draw_boxes(*_enlarged(images[name], frame.rig[name]), boxes, classes, 1)
            for name in names
        }
        road = found.segmentation[0, :, margin : -margin or None, margin : -margin or None]
        top = draw_top_view(grid, boxes, classes, road, background=surround(images) // 2)
        yield _captioned(contact_sheet(tiles, draw_legend(top, model.classes)), caption), len(boxes)


def write_video(path: Path, frames: list[Image], rate: float) -> None:
    """MPEG-4, which every build of OpenCV can write. The file is whole or absent."""
    height, width = frames[0].shape[:2]
    with tempfile.TemporaryDirectory() as folder:
        partial = Path(folder, "video.mp4")
        writer = cv2.VideoWriter(
            str(partial), cv2.VideoWriter.fourcc(*"mp4v"), rate, (width, height)
        )
        if not writer.isOpened():
            raise Error(f"cannot write {path}: this OpenCV has no MPEG-4 encoder")
        for frame in frames:
            writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        writer.release()
        files.write_atomically(path, partial.read_bytes())


def _enlarged(image: Image, camera: Camera) -> tuple[Image, Camera]:
    size = round(camera.width * _TILE_HEIGHT / camera.height), _TILE_HEIGHT
    resized = cv2.resize(image, size, interpolation=cv2.INTER_CUBIC)
    return np.asarray(resized, np.uint8), camera.resize(*size)


def _captioned(sheet: Image, caption: str) -> Image:
    picture = np.full((len(sheet) + _CAPTION_HEIGHT, *sheet.shape[1:]), BACKGROUND, np.uint8)
    picture[: len(sheet)] = sheet
    place, white = (12, len(picture) - 14), (235, 235, 235)
    cv2.putText(picture, caption, place, cv2.FONT_HERSHEY_SIMPLEX, 0.6, white, 1, cv2.LINE_AA)
    return picture
