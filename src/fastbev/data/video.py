"""Writing pictures as a video, or as a folder of images."""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np

from fastbev import files
from fastbev.data.images import Image, write_image
from fastbev.errors import Error

SUFFIXES = (".mp4", ".mov", ".avi", ".mkv")
MAX_PAUSE_NS = 10**10  # a longer one is cut out of a video
_MAX_RATE = 600  # MPEG-4 counts time in 16 bits


def write_video(path: Path, pictures: Iterable[Image], rate: float) -> Image:
    """MPEG-4, which every build of OpenCV can write. The file is whole or absent.

    Pictures are written as they come, at the size of the first. The last is returned.
    """
    with files.replacing(path, path.suffix.lower()) as partial:
        if os.fsencode(partial).decode(errors="replace") != str(partial):  # OpenCV would crash
            raise Error(f"cannot write {path}: a video's folder needs a name in UTF-8")
        rest = iter(pictures)
        first = next(rest)
        size = first.shape[1], first.shape[0]
        # The encoder would crop an odd side.
        stored = np.zeros((size[1] + size[1] % 2, size[0] + size[0] % 2, 3), np.uint8)
        codec, rate = cv2.VideoWriter.fourcc(*"mp4v"), min(max(round(rate, 2), 0.01), _MAX_RATE)
        writer = cv2.VideoWriter(str(partial), cv2.CAP_FFMPEG, codec, rate, stored.shape[1::-1])
        if not writer.isOpened():
            raise Error(f"cannot write {path}: this OpenCV cannot encode it as MPEG-4")
        count = 0
        try:
            for picture in itertools.chain([first], rest):
                sized = picture if picture.shape == first.shape else cv2.resize(picture, size)
                cv2.cvtColor(sized, cv2.COLOR_RGB2BGR, stored[: size[1], : size[0]])
                writer.write(stored)
                count += 1
        finally:
            writer.release()
        # The writer says nothing of a full disk.
        if cv2.VideoCapture(str(partial)).get(cv2.CAP_PROP_FRAME_COUNT) != count:
            raise Error(f"cannot write {path}: the video came out short, as on a full disk")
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
    with tempfile.TemporaryDirectory(".tmp", ".", target.parent) as scratch:
        (partial := Path(scratch, "images")).mkdir()
        for name, picture in pictures:
            try:
                write_image(partial / name, picture)
            except Error as error:
                raise Error(str(error).replace(str(partial), str(folder))) from None
        os.replace(partial, target)
