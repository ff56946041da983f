"""Camera views beside the top view."""

import math
from collections.abc import Mapping

import cv2
import numpy as np

from fastbev.data.images import Image
from fastbev.draw import lettering
from fastbev.draw.marks import BACKGROUND

COLUMNS = 2
GAP = 8  # pixels


def contact_sheet(images: Mapping[str, Image], top: Image) -> Image:
    """Labelled camera views, row by row, on the left of the top view and as tall as it."""
    rows = math.ceil(len(images) / COLUMNS)
    height = (len(top) - GAP * (rows - 1)) // rows
    width = round(height * max(image.shape[1] / len(image) for image in images.values()))
    left_of_top = GAP + COLUMNS * (width + GAP)
    sheet = np.full((len(top) + 2 * GAP, left_of_top + top.shape[1] + GAP, 3), BACKGROUND, np.uint8)
    sheet[GAP:-GAP, left_of_top:-GAP] = top
    for index, (name, image) in enumerate(images.items()):
        size = round(height * image.shape[1] / len(image)), height
        tile = np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA), np.uint8)
        lettering.write_plate(tile, name, lettering.plate_box(name, 0, 0))
        row, column = divmod(index, COLUMNS)
        y, x = GAP + row * (height + GAP), GAP + column * (width + GAP)
        sheet[y : y + height, x : x + size[0]] = tile
    return sheet
