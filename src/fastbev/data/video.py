"""Writing pictures as a video."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import cv2

from fastbev import files
from fastbev.data.images import Image
from fastbev.errors import Error


def write_video(path: Path, pictures: Iterable[Image], rate: float) -> Image:
    """MPEG-4, which every build of OpenCV can write. The file is whole or absent.

    Pictures are written as they come, at the size of the first. The last is returned.
    """
    with files.replacing(path, ".mp4") as partial:
        rest = iter(pictures)
        first = next(rest)
        size = first.shape[1], first.shape[0]
        writer = cv2.VideoWriter(str(partial), cv2.VideoWriter.fourcc(*"mp4v"), rate, size)
        if not writer.isOpened():
            raise Error(f"cannot write {path}: this OpenCV cannot encode it as MPEG-4")
        count = 0
        try:
            for picture in itertools.chain([first], rest):
                writer.write(cv2.cvtColor(cv2.resize(picture, size), cv2.COLOR_RGB2BGR))
                count += 1
        finally:
            writer.release()
        # The writer says nothing of a full disk.
        if cv2.VideoCapture(str(partial)).get(cv2.CAP_PROP_FRAME_COUNT) != count:
            raise Error(f"cannot write {path}: the video came out short, as on a full disk")
    return picture
