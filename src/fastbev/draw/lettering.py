"""Text that can be read on any picture."""

import cv2

from fastbev.data.images import Image
from fastbev.draw.marks import BACKGROUND

Color = tuple[int, int, int]
Box = tuple[int, int, int, int]  # left, top, right, bottom

WHITE: Color = (240, 242, 246)
GREY: Color = (170, 178, 192)
SCALE = 0.55
PLATE_HEIGHT = 22


def text_width(text: str) -> int:
    return int(cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, SCALE, 1)[0][0])


def shortened(text: str, width: int) -> str:
    kept = min(len(text), width // 2)
    while kept > 0 and text_width(text[:kept] + "..." * (kept < len(text))) > width:
        kept -= 1
    return text[:kept] + "..." * (kept < len(text))


def write(canvas: Image, text: str, x: int, y: int, color: Color = WHITE) -> None:
    """From the left end of the baseline."""
    cv2.putText(canvas, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, SCALE, color, 1, cv2.LINE_AA)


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
