"""A camera's mask as a picture, the way that people paint one. docs/rig-file.md has the rules."""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastbev import files
from fastbev.errors import Error
from fastbev.geometry.checks import Bools

MAX_FILE_BYTES = 256 << 20

_DARK = 0.25  # of the brightest value


def read(path: Path, size: tuple[int, int] | None = None) -> Bools:
    """True where the world is visible. `size` is the camera's width and height."""
    import cv2

    data = np.frombuffer(files.read_bytes(path, MAX_FILE_BYTES), np.uint8)
    try:
        image = cv2.imdecode(data, cv2.IMREAD_UNCHANGED)
    except cv2.error:
        image = None
    if image is None:
        raise Error(f"the mask {path} is not a readable image")
    if image.ndim == 2:
        image = _with_transparency(image, data.tobytes())
    color, alpha = np.split(np.atleast_3d(image), [3], axis=2)
    brightness = color.max(axis=2)
    if not (opaque := (alpha >= alpha.max(initial=0) / 2).all(axis=2)).all():
        black = _DARK * alpha.max()
        if brightness.max() <= black:
            raise Error(f"the mask {path} is black on transparency: make what is visible white")
        if brightness[opaque].max() > black:  # or else it is black paint on an empty white layer
            brightness = brightness * opaque
    visible = _visible(brightness)
    if visible is None or (visible.all() and np.ptp(color, axis=(0, 1)).any()):
        raise Error(f"the mask {path} has no clearly hidden part: paint that part pure black")
    shown = _as_shown(visible, data.tobytes())
    return visible if shown.shape[::-1] != size == visible.shape[::-1] else shown


def encode(mask: Bools) -> bytes:
    import cv2

    return cv2.imencode(".png", mask.astype(np.uint8) * 255)[1].tobytes()


def _with_transparency(grey: NDArray[Any], data: bytes) -> NDArray[Any]:
    """OpenCV drops that of a grey TIFF, and a grey PNG's transparent level."""
    from PIL import Image

    with suppress(Exception):  # what only OpenCV reads has none
        picture = Image.open(io.BytesIO(data), formats=("PNG", "TIFF"))
        if picture.mode == "LA" or (picture.mode in ("1", "L") and "transparency" in picture.info):
            return np.array(picture.convert("RGBA"))
    return grey


def _as_shown(visible: Bools, data: bytes) -> Bools:
    """Turned by EXIF, as the camera's images are. OpenCV has done that for a TIFF."""
    from PIL import ExifTags, Image, ImageOps

    picture, key = Image.fromarray(visible), ExifTags.Base.Orientation
    with suppress(Exception):  # damaged metadata counts as none
        tags = Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP")).getexif()
        picture.getexif()[key] = tags[key]
    return np.array(ImageOps.exif_transpose(picture), np.uint8) > 0


def _visible(brightness: NDArray[Any]) -> Bools | None:
    """None for a photograph whose paint cannot be told from its shadows."""
    white = float(brightness.max())
    dark, light = brightness <= _DARK * white, brightness >= 0.9 * white
    if light.mean() > max(0.75 * (~dark).mean(), 0.02):  # two flat tones, and the edges between
        return np.asarray(brightness > white / 2)
    values, counts = np.unique(brightness[dark], return_counts=True)
    return np.asarray(brightness > 0) if values.size and values[counts.argmax()] == 0 else None
