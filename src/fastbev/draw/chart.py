"""A view from above with axes in metres, and a legend beside it."""

import math

import cv2
import numpy as np

from fastbev.data.images import Image
from fastbev.draw import lettering
from fastbev.draw.lettering import GREY, WHITE, Box, Color, shortened, text_width, write
from fastbev.draw.marks import BACKGROUND
from fastbev.geometry import Grid
from fastbev.geometry.checks import Bools, Floats

SIDE = 840  # pixels, of the view
LEFT, TOP, BOTTOM, GAP, PANEL, LINE = 64, 36, 56, 24, 330, 22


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
        (x, y), width, height = self._pixel(point), text_width(text) + 8, lettering.PLATE_HEIGHT
        left = min(max(x - width // 2, 0), SIDE - width)
        for step in (0, 1, -1, 2, -2, 3, -3):
            top = min(max(y - height // 2 + step * (height + 3), 0), SIDE - height)
            if lettering.is_clear(box := lettering.plate_box(text, left, top), self._plates, 1):
                lettering.write_plate(self._view, text, box, color)
                self._plates.append(box)
                return

    def heading(self, text: str) -> None:
        if self._legend:
            self._legend.append(self._line()[: LINE // 2])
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
        size = (TOP + max(SIDE, len(legend)) + BOTTOM, LEFT + SIDE + 2 * GAP + PANEL, 3)
        canvas = np.full(size, BACKGROUND, np.uint8)
        canvas[TOP : TOP + SIDE, LEFT : LEFT + SIDE] = self._view
        canvas[TOP : TOP + len(legend), -GAP - PANEL : -GAP] = legend
        cv2.rectangle(canvas, (LEFT - 1, TOP - 1), (LEFT + SIDE, TOP + SIDE), GREY)
        span = SIDE * self._grid.cell
        power = 10.0 ** math.floor(math.log10(span / 5))
        step = next(power * digit for digit in (1, 2, 5) if span <= 14 * power * digit)
        for axis, (low, high) in enumerate((self._grid.x, self._grid.y)):
            for index in range(math.ceil(low / step), math.floor(high / step) + 1):
                text, at = f"{index * step:g}", round((high - index * step) / self._grid.cell)
                if axis == 0:
                    cv2.line(canvas, (LEFT - 7, TOP + at), (LEFT - 1, TOP + at), GREY)
                    write(canvas, text, LEFT - 11 - text_width(text), TOP + at + 5, GREY)
                else:
                    cv2.line(canvas, (LEFT + at, TOP + SIDE), (LEFT + at, TOP + SIDE + 6), GREY)
                    write(canvas, text, LEFT + at - text_width(text) // 2, TOP + SIDE + 23, GREY)
        write(canvas, "x: metres forward", 12, TOP - 14)
        write(canvas, "y: metres left", LEFT + SIDE // 2 - 55, TOP + SIDE + 46)
        return canvas

    def _pixel(self, point: Floats) -> tuple[int, int]:
        row, column = ((self._grid.x[1], self._grid.y[1]) - point) / self._grid.cell - 0.5
        return round(np.clip(column, -1e4, 1e4)), round(np.clip(row, -1e4, 1e4))

    def _line(self) -> Image:
        return np.full((LINE, PANEL, 3), BACKGROUND, np.uint8)

    def _add(self, text: str, left: int, color: Color) -> Image:
        self._legend.append(line := self._line())
        write(line, shortened(text, PANEL - left), left, 16, color)
        return line
