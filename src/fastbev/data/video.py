"""Writing pictures as a video, or as a folder of images."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from fastbev import files
from fastbev.data.images import Image, write_image
from fastbev.errors import Error

_FORMATS = {".mp4": "mp4", ".mov": "mov", ".avi": "avi", ".mkv": "matroska"}
SUFFIXES = tuple(_FORMATS)
MAX_PAUSE_NS = 10**10  # a longer one is cut out of a video
_MAX_RATE = 600  # MPEG-4 counts time in 16 bits
# OpenCV converts by BT.601, and players would take a large video that does not say so for BT.709.
_COLOURS = {"colorspace": "smpte170m", "color_range": "tv"}
_ENCODERS = {
    "libx264": {"preset": "ultrafast", "crf": "23", **_COLOURS},
    "mpeg4": {"qmin": "3", "qmax": "3", **_COLOURS},
}


def write_video(path: Path, pictures: Iterable[Image], rate: float) -> Image:
    """H.264, which browsers play, or MPEG-4 if PyAV was built without. The file is whole or absent.

    Pictures are written as they come, at the size of the first. The last is returned.
    """
    import av  # which is slow to import

    rest = iter(pictures)
    first = next(rest)
    height, width = first.shape[:2]
    stored = np.zeros((height + height % 2, width + width % 2, 3), np.uint8)  # as 4:2:0 needs
    kind = _FORMATS[path.suffix.lower()]
    options = {"movflags": "+faststart"} if kind in ("mp4", "mov") else {}
    codec = "libx264" if "libx264" in av.codecs_available else "mpeg4"
    pace = Fraction(min(max(rate, 0.01), _MAX_RATE)).limit_denominator(100)
    with files.replacing(path) as partial:
        try:
            with av.open(f"file:{partial}", "w", kind, container_options=options) as container:
                stream: Any = container.add_stream(codec, pace, _ENCODERS[codec])
                encoder = stream.codec_context
                encoder.height, encoder.width = stored.shape[:2]
                encoder.thread_count = 1  # so that equal pictures give equal bytes anywhere
                for number, picture in enumerate(itertools.chain([first], rest)):
                    same = picture.shape == first.shape
                    stored[:height, :width] = (
                        picture if same else cv2.resize(picture, (width, height))
                    )
                    planes: Any = cv2.cvtColor(stored, cv2.COLOR_RGB2YUV_I420)
                    frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
                    frame.pts = number
                    container.mux(stream.encode(frame))
                container.mux(stream.encode())
        except av.FFmpegError as error:
            raise Error(f"cannot write {path}: {error.strerror}") from None
    return picture


def paced(
    pictures: Iterable[tuple[int, Image]], period_ns: int, blank: Callable[[Image], Image]
) -> Iterator[Image]:
    """Stamped pictures, one a period, so that they play in their own time.

    A gap is filled with a `blank` like its neighbour, and never with an old picture.
    """
    before, behind = None, 0.0  # in periods
    for stamp, picture in pictures:
        if before is not None and stamp - before <= max(MAX_PAUSE_NS, 2 * period_ns):
            steps = (stamp - before) / period_ns
            missing = max(round(steps) - 1, 0)
            if missing:
                yield from itertools.repeat(blank(picture), missing)
            behind += steps - 1 - missing
        before = stamp
        # Jitter is left alone, but a drift of a whole picture is made good.
        behind -= (drift := int(behind))
        yield from itertools.repeat(picture, 1 + drift)


def write_images(folder: Path, pictures: Iterable[tuple[str, Image]]) -> None:
    """Named pictures, into a new or empty folder. They appear all at once or not at all."""
    target = Path(os.path.realpath(folder))
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise Error(f"{folder} is there already: choose a new or empty folder")
    with files.writing(folder), files.scratch_folder(target.parent) as scratch:
        (partial := scratch / "images").mkdir()
        for name, picture in pictures:
            try:
                write_image(partial / name, picture)
            except Error as error:
                raise Error(str(error).replace(str(partial), str(folder))) from None
        os.replace(partial, target)
