"""What a viewer does to stored pixels: it turns them upright, and tone-maps HDR."""

import functools
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

# By EXIF orientation: whether rows and columns swap, and then the steps through each.
ORIENTATIONS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
# Numbered as in ITU-T H.273.
_PQ, _HLG = HDR_TRANSFERS = 16, 18
_BT709, _DISPLAY_P3 = 1, 12

_FLIPS = {(1, -1): 1, (-1, 1): 0, (-1, -1): -1}  # OpenCV's codes
_REFERENCE_WHITE = 203.0  # nits, as in ITU-R BT.2408
_KNEE = 0.5  # of reference white, above which light is compressed
_BT709_FROM_BT2020 = np.array(
    [(1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)]
)
_BT709_FROM = {
    _BT709: np.eye(3),
    _DISPLAY_P3: np.array([(1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0982)]),
}


def turned_size(width: int, height: int, orientation: int) -> tuple[int, int]:
    return (height, width) if ORIENTATIONS[orientation][0] else (width, height)


def turned(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    swapped, rows, columns = ORIENTATIONS[orientation]
    pixels = cv2.transpose(pixels) if swapped else pixels
    return pixels if rows == columns == 1 else cv2.flip(pixels, _FLIPS[rows, columns])


def tone_mapped(rgb: NDArray[Any], transfer: int, primaries: int) -> NDArray[np.uint8]:
    """16-bit PQ or HLG as 8-bit BT.709. Highlights are compressed and never clipped."""
    light_of_level, level_of_root = _tables(transfer)
    light = cv2.transform(light_of_level.take(rgb), _BT709_FROM.get(primaries, _BT709_FROM_BT2020))
    # The root spends the table's entries on the shadows.
    root = np.sqrt(np.clip(light, 0, 1, out=light), out=light)
    root *= len(level_of_root) - 1
    return level_of_root.take(root.astype(np.uint16))


@functools.cache
def _tables(transfer: int) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
    """From a level to its share of the peak light, and from that share's root to 8 bits."""
    signal = np.linspace(0, 1, 1 << 16)
    if transfer == _PQ:
        peak, power = 10_000.0, signal ** (1 / 78.84375)
        light = (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** 6.277395
    else:
        peak, bright = 1000.0, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, bright) ** 1.2
    white = signal**2 * peak / _REFERENCE_WHITE
    # Reinhard's extended curve, which takes the peak to 1.
    over = np.maximum(white - _KNEE, 0) / (1 - _KNEE)
    compressed = over * (1 + over / over[-1] ** 2) / (1 + over)
    shown = np.minimum(white, _KNEE) + (1 - _KNEE) * compressed
    return light.astype(np.float32), np.rint(255 * shown ** (1 / 2.4)).astype(np.uint8)
