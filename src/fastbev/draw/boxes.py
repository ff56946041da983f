"""Boxes in a camera's image, boxes and road over a top view, and a frame with both."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastbev.data.frame import UNKNOWN, Frame, checked_boxes, checked_indices
from fastbev.data.images import Image
from fastbev.draw import canvas
from fastbev.draw.canvas import BODY, GAP, SHIFT, WHITE, Box, Color, blank, fixed, is_clear
from fastbev.errors import Error
from fastbev.geometry import Camera, Grid, Pinhole, checks
from fastbev.geometry.checks import MAX_SIDE, Floats

CLASS_COLORS: tuple[Color, ...] = (
    (86, 180, 255),
    (255, 170, 0),
    (255, 90, 130),
    (60, 220, 140),
    (250, 235, 70),
    (190, 140, 255),
    (70, 230, 230),
    (255, 255, 255),
    (255, 110, 50),
    (170, 200, 60),
)
MAP_COLORS: tuple[Color, ...] = (
    (88, 104, 134),
    (205, 210, 220),
    (186, 164, 104),
    (168, 96, 96),
    (96, 140, 112),
    (150, 128, 180),
)
MAP_OPACITY = 0.6
VELOCITY_SECONDS = 0.5  # a box's line ends where its centre will be after this long

_PIECES = 24  # of an edge, which a lens may bend
_CORNERS = np.array([(x, y, z) for z in (-1, 1) for x, y in ((1, 1), (1, -1), (-1, -1), (-1, 1))])
_BOTTOM = [(0, 1), (1, 2), (2, 3), (3, 0)]
_TOP_AND_SIDES = [(4, 5), (5, 6), (6, 7), (7, 4), (0, 4), (1, 5), (2, 6), (3, 7)]
_FRONT_CROSS = [(0, 5), (1, 4)]

_CAPTION_HEIGHT = 32
_SHEET_ORDER = ("front", "back", "front_left", "front_right", "back_left", "back_right")


def class_color(index: int) -> Color:
    """The RGB colour in which a class is drawn."""
    return CLASS_COLORS[index % len(CLASS_COLORS)]


def draw_boxes(
    image: Image, camera: Camera, boxes: ArrayLike, classes: ArrayLike, thickness: int | None = None
) -> Image:
    """A copy of the camera's image with boxes (K, 9) drawn in it. A cross marks each front.

    A camera placed by `ray_from_ground` shows the boxes' outlines on the ground.
    """
    if image.shape != (camera.height, camera.width, 3) or image.dtype != np.uint8:
        expected = f"uint8 ({camera.height}, {camera.width}, 3) for camera {camera.name!r}"
        raise Error(f"the image is {image.dtype} {image.shape}, expected {expected}")
    boxes = checked_boxes("boxes", boxes)
    classes = checked_indices("classes", classes, len(boxes))
    corners, edges = box_corners(boxes), _BOTTOM + _TOP_AND_SIDES + _FRONT_CROSS
    if camera.ego_from_camera is None:
        corners[..., 2], edges = 0, _BOTTOM
    if isinstance(camera.lens, Pinhole):  # it shows nothing behind it
        ahead = (camera.rays_to(corners)[..., 2] > 0).any(1)
        boxes, classes, corners = boxes[ahead], classes[ahead], corners[ahead]
    starts, ends = (corners[:, list(side), None] for side in zip(*edges, strict=True))
    points = starts + (ends - starts) * np.linspace(0, 1, _PIECES + 1)[:, None]
    pixels, _ = camera.project(points)
    _, valid = camera.lens.project(camera.rays_to(points))
    shown = camera.shows(pixels)
    drawn = valid[..., :-1] & valid[..., 1:] & (shown[..., :-1] | shown[..., 1:])
    pieces = np.stack([pixels[..., :-1, :], pixels[..., 1:, :]], axis=-2)

    picture = image.copy()
    thickness = thickness or max(1, round(camera.width / 800))
    for index in np.argsort(-np.hypot(boxes[:, 0], boxes[:, 1])):  # the nearest on top
        if drawn[index].any():
            _lines(picture, pieces[index][drawn[index]], class_color(classes[index]), thickness)
    return picture


def draw_top_view(
    grid: Grid,
    boxes: ArrayLike = (),
    classes: ArrayLike = (),
    segmentation: ArrayLike | None = None,
    *,
    background: Image | None = None,
    size: int = 800,
) -> Image:
    """A picture of the grid's extent with forward up and left on the left.

    `segmentation` is (S, Y, X), of probabilities or labels; later layers cover earlier ones.
    `background`, such as a SurroundView of the same extent, sets the size; otherwise the longer
    side has `size` pixels.
    """
    boxes = checked_boxes("boxes", boxes)
    classes = checked_indices("classes", classes, len(boxes))
    extent = np.array([np.ptp(grid.x), np.ptp(grid.y)])
    if background is None:
        size = checks.whole("size", size, 1, MAX_SIDE)
        height, width = np.maximum(np.rint(extent * size / extent.max()), 1).astype(int)
        picture = blank(height, width)
    else:
        picture = background.copy()
    if segmentation is not None:
        _paint_map(picture, np.asarray(segmentation), grid)

    def pixels(points: Floats) -> Floats:
        down_and_across = ((grid.x[1], grid.y[1]) - points[..., :2]) * picture.shape[:2] / extent
        return np.asarray(down_and_across[..., ::-1] - 0.5)

    for box, corners, index in zip(boxes, box_corners(boxes), classes, strict=True):
        centre, nose = box[:2], corners[:2, :2].mean(0)
        ahead = centre + np.nan_to_num(box[7:]) * VELOCITY_SECONDS
        outline = pixels(corners[None, [0, 1, 2, 3, 0]])
        _lines(picture, outline, class_color(index), max(1, round(len(picture) / 500)))
        _lines(picture, pixels(np.array([[nose, centre, ahead]])), class_color(index), 1)
    ego = pixels(np.array([(2.0, 0.0), (-1.0, 0.9), (-0.3, 0.0), (-1.0, -0.9)]))
    cv2.fillPoly(picture, [fixed(ego)], BODY, cv2.LINE_AA, SHIFT)
    return picture


def draw_legend(image: Image, classes: Sequence[str]) -> Image:
    """A copy with the classes' names, in their colours, in the bottom left corner."""
    picture = image.copy()
    for index, name in enumerate(classes):
        baseline = len(picture) - 10 - 18 * (len(classes) - 1 - index)
        canvas.write(picture, name, 8, baseline, class_color(index), scale=0.5)
    return picture


def box_corners(boxes: Floats) -> Floats:
    """(K, 8, 3): front left, front right, back right and back left, below and then above."""
    x, y, z = np.moveaxis(_CORNERS * boxes[:, None, 3:6] / 2, -1, 0)
    cos, sin = np.cos(boxes[:, 6:7]), np.sin(boxes[:, 6:7])
    return np.asarray(boxes[:, None, :3] + np.stack([x * cos - y * sin, x * sin + y * cos, z], -1))


def _paint_map(picture: Image, segmentation: NDArray[np.generic], grid: Grid) -> None:
    if segmentation.shape[1:] != grid.shape[1:]:
        expected = f"(S, {grid.shape[1]}, {grid.shape[2]})"
        raise Error(f"segmentation has shape {segmentation.shape}, expected {expected}")
    for index, layer in enumerate(segmentation):
        upright = np.where(layer == UNKNOWN, 0, layer).astype(np.float32).T[::-1, ::-1]
        marked = cv2.resize(upright, (picture.shape[1], len(picture))) >= 0.5
        color = np.array(MAP_COLORS[index % len(MAP_COLORS)])
        picture[marked] = picture[marked] * (1 - MAP_OPACITY) + color * MAP_OPACITY


def _lines(picture: Image, lines: Floats, color: Color, thickness: int) -> None:
    cv2.polylines(picture, list(fixed(lines)), False, color, thickness, cv2.LINE_AA, SHIFT)


class Findings(NamedTuple):
    boxes: NDArray[Any]  # (K, 9)
    classes: NDArray[Any]  # (K,), into names
    names: Sequence[str]
    road: NDArray[Any]  # (S, Y, X) on the top view's grid
    tracks: NDArray[Any] | None = None  # (K,) ids, or -1


def draw_frame(frame: Frame, top: Image, grid: Grid, found: Findings | None, caption: str) -> Image:
    """`top` is a picture of the ground that `grid` covers, at any size."""
    rig = frame.rig
    names = _SHEET_ORDER if set(rig.names) == set(_SHEET_ORDER) else rig.names
    rows = (len(names) + 1) // 2
    height = (len(top) - GAP * (rows - 1)) // rows
    tiles = {}
    for name in names:
        size = round(rig[name].width * height / rig[name].height), height
        tile = cv2.resize(frame.images[name], size, interpolation=cv2.INTER_CUBIC)
        tiles[name], camera = np.asarray(tile, np.uint8), rig[name].resize(*size)
        if found is not None:
            tiles[name] = draw_boxes(tiles[name], camera, found.boxes, found.classes, 1)
    if found is not None:
        top = draw_top_view(grid, found.boxes, found.classes, found.road, background=top // 2)
        top = draw_legend(top, found.names)
        if found.tracks is not None:
            _write_tracks(top, grid, found.boxes, found.tracks)
    sheet = canvas.contact_sheet(tiles, top)
    picture = np.concatenate([sheet, blank(_CAPTION_HEIGHT, sheet.shape[1])])
    canvas.write(picture, caption, 12, len(picture) - 14, (235, 235, 235), scale=0.6)
    return picture


def _write_tracks(top: Image, grid: Grid, boxes: NDArray[Any], tracks: NDArray[Any]) -> None:
    """Each id that has room, beside its box."""
    font, written = (cv2.FONT_HERSHEY_PLAIN, 0.7), list[Box]()
    places = ((grid.x[1], grid.y[1]) - boxes[:, :2]) * len(top) / np.ptp(grid.x)
    for (y, x), track in zip(places.clip(-99, MAX_SIDE).astype(int).tolist(), tracks, strict=True):
        (width, height), _ = cv2.getTextSize(str(track), *font, 1)
        if track >= 0 and is_clear(room := (x + 7, y - height, x + 7 + width, y), written, 0):
            written.append(room)
            cv2.putText(top, str(track), (x + 7, y), *font, WHITE, 1, cv2.LINE_AA)
