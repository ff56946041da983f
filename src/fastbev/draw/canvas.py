"""What pictures are drawn with: extent, text, hatching, layout, and metric grids and axes."""

import math
from collections.abc import Iterator, Mapping

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev.data.images import Image
from fastbev.errors import Error
from fastbev.geometry import Camera, Footprint, Grid, Rig, checks
from fastbev.geometry.camera import probe_ground
from fastbev.geometry.checks import Bools, Floats

Interval = tuple[float, float]

LONGEST_SIDE = 1200  # pixels
# Ground is worth showing until one pixel stretches over this much of the camera's height.
STRETCH_LIMIT = 1 / 6
PROBES = 96  # along each side of an image

BACKGROUND = (30, 34, 42)
HATCH = (50, 56, 68)
BODY = (214, 219, 227)
ARROW = (70, 80, 98)
HATCH_PERIOD = 12  # pixels
CORNER = 0.22  # radius, as a share of the vehicle's shorter side
SHIFT = 4  # bits of a pixel in OpenCV's coordinates

Color = tuple[int, int, int]
Box = tuple[int, int, int, int]  # left, top, right, bottom

WHITE: Color = (240, 242, 246)
GREY: Color = (170, 178, 192)
SCALE = 0.55
PLATE_HEIGHT = 22

COLUMNS = 2
GAP = 8  # pixels

ACROSS: Color = (80, 220, 255)  # lines of equal x
ALONG: Color = (255, 214, 64)  # lines of equal y
SKY, GROUND = (62, 70, 86), (96, 98, 100)
LEAST_SIDE, MOST_SIDE = 960, 1600  # pixels, of the longer side
CAPTION = 52  # pixels
REACH = 10.0  # camera heights
MOST_LINES = 30  # each way from the camera
SAMPLES = 2000  # along a line
LABEL_GAP = 46  # pixels

SIDE = 840  # pixels, of the view
LEFT, TOP, BOTTOM, CHART_GAP, PANEL, LINE = 64, 36, 56, 24, 330, 22


def fit_grid(
    rig: Rig, x: Interval | None = None, y: Interval | None = None, cell: float | None = None
) -> Grid:
    """A grid with what is given, and with the rest chosen to show the ground that is seen well.

    Without a cell, a given extent grows by less than one cell where it must.
    """
    x = None if x is None else checks.interval("x", x)
    y = None if y is None else checks.interval("y", y)
    wanted_x, wanted_y = (x, y) if x and y else _well_seen_extent(rig)
    wanted_x, wanted_y = x or wanted_x, y or wanted_y
    if cell is not None:
        cell = checks.positive("cell", cell)
        return Grid(x or _whole_cells(wanted_x, cell), y or _whole_cells(wanted_y, cell), cell)
    cell = _round_up(max(high - low for low, high in (wanted_x, wanted_y)) / LONGEST_SIDE)
    return Grid(_whole_cells(wanted_x, cell), _whole_cells(wanted_y, cell), cell)


def _well_seen_extent(rig: Rig) -> tuple[Interval, Interval]:
    points = np.concatenate([_well_seen_ground(camera) for camera in rig])
    if not len(points):
        raise Error("no camera sees the ground: check the rig's poses")
    if rig.footprint is not None:
        points = np.concatenate([points, np.transpose([rig.footprint.x, rig.footprint.y])])
    step = _round_up(float(np.ptp(points, axis=0).max()) / 50)
    low, high = np.floor(points.min(axis=0) / step), np.floor(points.max(axis=0) / step) + 1
    return (low[0] * step, high[0] * step), (low[1] * step, high[1] * step)


def _well_seen_ground(camera: Camera) -> Floats:
    points, hit = probe_ground(camera, PROBES)
    points = points[hit]
    distance = np.linalg.norm(camera.rays_to(points), axis=-1)
    # Three rays to the corners of a unit triangle on the ground enclose the camera's height.
    height = abs(np.linalg.det(camera.rays_to([[0, 0, 0], [1, 0, 0], [0, 1, 0]])))
    # A pixel stretches over distance^2 / (height * focal length).
    reach = height * math.sqrt(STRETCH_LIMIT * camera.lens.pixels_per_radian[1])
    return points[distance <= max(reach, 2 * distance.min(initial=math.inf)), :2]


def _whole_cells(extent: Interval, cell: float) -> Interval:
    low, high = map(float, extent)  # NumPy would warn of an overflow that Grid then refuses
    return low, low + max(float(np.ceil((high - low) / cell - 1e-6)), 1) * cell


def _round_up(value: float) -> float:
    """The next of 1, 2, 2.5 and 5 times a power of ten."""
    power = math.floor(math.log10(max(value, 1e-9)))
    steps = (float(f"{digits}e{power}") for digits in (1, 2, 2.5, 5, 10))
    return next(step for step in steps if step >= value)


def mark_unseen(
    picture: Image, seen: NDArray[np.bool_], grid: Grid, footprint: Footprint | None
) -> Image:
    """Marks what no camera sees, so that it cannot be taken for dark ground.

    A copy with unseen pixels hatched and the vehicle drawn. Seen pixels are never covered.
    """
    rows, columns = np.indices((HATCH_PERIOD, HATCH_PERIOD))
    tile = np.where((rows + columns)[..., None] % HATCH_PERIOD < 2, HATCH, BACKGROUND)
    growth = [(0, size) for size in seen.shape] + [(0, 0)]
    marks = np.pad(tile.astype(np.uint8), growth, "wrap")[: len(seen), : seen.shape[1]].copy()
    if footprint is not None:
        _draw_vehicle(marks, grid, footprint)
    np.copyto(marks, picture, where=seen[..., None])
    return marks


def _draw_vehicle(canvas: Image, grid: Grid, footprint: Footprint) -> None:
    def fill(outline: Floats, color: Color) -> None:
        cv2.fillPoly(canvas, [fixed(_pixels(grid, outline))], color, cv2.LINE_AA, SHIFT)

    centre = np.mean([footprint.x, footprint.y], axis=1)
    half = np.ptp([footprint.x, footprint.y], axis=1) / 2
    radius = 2 * CORNER * half.min()
    angles = (np.arange(64) + 0.5) * np.pi / 32
    around = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    fill(centre + np.sign(around) * (half - radius) + around * radius, BODY)
    arrow = np.array([(0.6, 0.0), (-0.5, 0.45), (-0.25, 0.0), (-0.5, -0.45)])
    fill(centre + arrow * half.min(), ARROW)


def _pixels(grid: Grid, points: Floats) -> Floats:
    """Of ground points (..., 2), with forward up and a pixel to a cell."""
    return np.asarray(((grid.x[1], grid.y[1]) - points)[..., ::-1] / grid.cell - 0.5)


def fixed(pixels: Floats) -> NDArray[np.int32]:
    """As OpenCV takes them, with SHIFT."""
    return np.ascontiguousarray(np.rint(pixels * 2**SHIFT).clip(-(2**24), 2**24), np.int32)


def blank(height: int, width: int) -> Image:
    return np.full((height, width, 3), BACKGROUND, np.uint8)


def text_width(text: str) -> int:
    return int(cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, SCALE, 1)[0][0])


def shortened(text: str, width: int) -> str:
    kept = min(len(text), width // 2)
    while kept > 0 and text_width(text[:kept] + "..." * (kept < len(text))) > width:
        kept -= 1
    return text[:kept] + "..." * (kept < len(text))


def write(
    canvas: Image, text: str, x: int, y: int, color: Color = WHITE, scale: float = SCALE
) -> None:
    """From the left end of the baseline."""
    cv2.putText(canvas, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, scale, color, 1, cv2.LINE_AA)


def plate_box(text: str, left: int, top: int) -> Box:
    return left, top, left + text_width(text) + 8, top + PLATE_HEIGHT


def write_plate(canvas: Image, text: str, box: Box, color: Color = WHITE) -> None:
    cv2.rectangle(canvas, box[:2], box[2:], BACKGROUND, cv2.FILLED)
    write(canvas, text, box[0] + 4, box[3] - 6, color)


def is_clear(box: Box, others: list[Box], gap: int) -> bool:
    return all(
        max(box[0] - other[2], other[0] - box[2], box[1] - other[3], other[1] - box[3]) > gap
        for other in others
    )


def contact_sheet(images: Mapping[str, Image], top: Image) -> Image:
    """Labelled camera views, row by row, on the left of the top view and as tall as it."""
    rows = math.ceil(len(images) / COLUMNS)
    height = (len(top) - GAP * (rows - 1)) // rows
    width = round(height * max(image.shape[1] / len(image) for image in images.values()))
    left_of_top = GAP + COLUMNS * (width + GAP)
    sheet = blank(len(top) + 2 * GAP, left_of_top + top.shape[1] + GAP)
    sheet[GAP:-GAP, left_of_top:-GAP] = top
    for index, (name, image) in enumerate(images.items()):
        size = round(height * image.shape[1] / len(image)), height
        tile = np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA), np.uint8)
        write_plate(tile, name, plate_box(name, 0, 0))
        row, column = divmod(index, COLUMNS)
        y, x = GAP + row * (height + GAP), GAP + column * (width + GAP)
        sheet[y : y + height, x : x + size[0]] = tile
    return sheet


def draw_ground_grid(camera: Camera, position: Floats, image: Image | None = None) -> Image:
    """The image at a readable size, or a blank one, with the grid, and a caption under it."""
    longer = max(camera.width, camera.height)
    scale = min(max(longer, LEAST_SIDE), MOST_SIDE) / longer
    width, height = (max(round(side * scale), 1) for side in (camera.width, camera.height))
    camera = camera.resize(width, height)
    ground, hit = probe_ground(camera, 240)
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
    sheet = blank(height + CAPTION, max(width, LEAST_SIDE))
    sheet[:height, :width] = view
    write(sheet, f"{shortened(camera.name, 500)}: {caption}", 10, height + 20)
    left = 10
    for text, color in (
        ("Labels are (x, y):", GREY),
        ("x is metres forward,", ACROSS),
        ("y is metres left.", ALONG),
        ("The white line is the horizon.", GREY),
    ):
        write(sheet, text, left, height + 42, color)
        left += text_width(text) + 8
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
        cv2.polylines(shaded, runs, False, BACKGROUND, 3, cv2.LINE_AA, SHIFT)
    cv2.addWeighted(view, 0.65, shaded, 0.35, 0, view)
    for runs, color in strokes:
        cv2.polylines(view, runs, False, color, 1, cv2.LINE_AA, SHIFT)
    _draw_labels(view, camera, position, _points(x[:, None], y).reshape(-1, 3))


def _points(x: Floats, y: Floats) -> Floats:
    return np.stack(np.broadcast_arrays(x, y, 0.0), axis=-1)


def _runs(camera: Camera, lines: Floats) -> Iterator[NDArray[np.int32]]:
    """The stretches of lines (L, S, 3) that are in view. Nothing is drawn across a gap."""
    for pixels, visible in zip(*camera.project(lines), strict=True):
        changes = np.flatnonzero(np.diff(visible, prepend=False, append=False))
        for start, stop in changes.reshape(-1, 2):
            yield fixed(pixels[start:stop])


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
        box = plate_box(text, u + 5, v + 4)
        if box[2] < view.shape[1] and box[3] < len(view) and is_clear(box, taken, LABEL_GAP):
            write_plate(view, text, box)
            cv2.circle(view, (u, v), 4, WHITE, cv2.FILLED, cv2.LINE_AA)
            taken.append(box)


class Chart:
    """`view` shows a square grid with forward up. The legend is filled from the top."""

    def __init__(self, view: Image, grid: Grid) -> None:
        self._view, self._grid = view.copy(), grid
        self._plates: list[Box] = []
        self._legend: list[Image] = []

    def outline(self, inside: Bools, color: Color) -> None:
        """Not along the picture's edge, where the area goes on."""
        core = cv2.erode(inside.astype(np.uint8), np.ones((5, 5), np.uint8))
        self._view[inside & (core == 0)] = color

    def dots(self, points: Floats, color: Color) -> None:
        for point in points:
            cv2.circle(self._view, self._pixel(point), 1, color, cv2.FILLED)

    def camera(self, ego_from_camera: Floats, color: Color) -> None:
        """A dot, and a stroke the way it looks."""
        position = ego_from_camera[:2, 3]
        start = self._pixel(position)
        end = self._pixel(position + 26 * self._grid.cell * ego_from_camera[:2, 2])
        for shade, width in ((BACKGROUND, 4), (color, 2)):
            cv2.line(self._view, start, end, shade, width, cv2.LINE_AA)
            cv2.circle(self._view, start, width + 2, shade, cv2.FILLED, cv2.LINE_AA)

    def label(self, text: str, point: Floats, color: Color = WHITE) -> None:
        """As near the point as other labels allow."""
        text = shortened(text, SIDE // 3)
        (x, y), width, height = self._pixel(point), text_width(text) + 8, PLATE_HEIGHT
        left = min(max(x - width // 2, 0), SIDE - width)
        for step in (0, 1, -1, 2, -2, 3, -3):
            top = min(max(y - height // 2 + step * (height + 3), 0), SIDE - height)
            if is_clear(box := plate_box(text, left, top), self._plates, 1):
                write_plate(self._view, text, box, color)
                self._plates.append(box)
                return

    def heading(self, text: str) -> None:
        if self._legend:
            self._legend.append(blank(LINE // 2, PANEL))
        self._add(text, 0, WHITE)

    def key(self, color: Color, text: str) -> None:
        self._add(text, 26, GREY)[4:19, :18] = color

    def row(self, name: str, value: str) -> None:
        write(self._add(name, 0, GREY), value, PANEL // 2, 16)

    def note(self, text: str) -> None:
        lines = [""]
        for word in text.split():
            if lines[-1] and text_width(lines[-1] + word) > PANEL:
                lines.append("")
            lines[-1] += word + " "
        for line in lines:
            self._add(line.rstrip(), 0, GREY)

    def picture(self) -> Image:
        legend = np.concatenate(self._legend)
        sheet = blank(TOP + max(SIDE, len(legend)) + BOTTOM, LEFT + SIDE + 2 * CHART_GAP + PANEL)
        sheet[TOP : TOP + SIDE, LEFT : LEFT + SIDE] = self._view
        sheet[TOP : TOP + len(legend), -CHART_GAP - PANEL : -CHART_GAP] = legend
        cv2.rectangle(sheet, (LEFT - 1, TOP - 1), (LEFT + SIDE, TOP + SIDE), GREY)
        span = SIDE * self._grid.cell
        power = 10.0 ** math.floor(math.log10(span / 5))
        step = next(power * digit for digit in (1, 2, 5) if span <= 14 * power * digit)
        for axis, (low, high) in enumerate((self._grid.x, self._grid.y)):
            for index in range(math.ceil(low / step), math.floor(high / step) + 1):
                text, at = f"{index * step:g}", round((high - index * step) / self._grid.cell)
                if axis == 0:
                    cv2.line(sheet, (LEFT - 7, TOP + at), (LEFT - 1, TOP + at), GREY)
                    write(sheet, text, LEFT - 11 - text_width(text), TOP + at + 5, GREY)
                else:
                    cv2.line(sheet, (LEFT + at, TOP + SIDE), (LEFT + at, TOP + SIDE + 6), GREY)
                    write(
                        sheet,
                        text,
                        LEFT + at - text_width(text) // 2,
                        TOP + SIDE + 23,
                        GREY,
                    )
        write(sheet, "x: metres forward", 12, TOP - 14)
        write(sheet, "y: metres left", LEFT + SIDE // 2 - 55, TOP + SIDE + 46)
        return sheet

    def _pixel(self, point: Floats) -> tuple[int, int]:
        u, v = _pixels(self._grid, point).clip(-1e4, 1e4)
        return round(u), round(v)

    def _add(self, text: str, left: int, color: Color) -> Image:
        self._legend.append(line := blank(LINE, PANEL))
        write(line, shortened(text, PANEL - left), left, 16, color)
        return line
