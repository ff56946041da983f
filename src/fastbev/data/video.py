"""Writing pictures as a video."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import cv2

from fastbev import files
from fastbev.data.images import Image
from fastbev.errors import Error


def write_video(path: Path, frames: Sequence[Image], rate: float) -> None:
    """MPEG-4, which every build of OpenCV can write. The file is whole or absent."""
    height, width = frames[0].shape[:2]
    with tempfile.TemporaryDirectory() as folder:
        partial = Path(folder, "video.mp4")
        codec = cv2.VideoWriter.fourcc(*"mp4v")
        writer = cv2.VideoWriter(str(partial), codec, rate, (width, height))
        if not writer.isOpened():
            raise Error(f"cannot write {path}: this OpenCV has no MPEG-4 encoder")
        for frame in frames:
            writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        writer.release()
        files.write_atomically(path, partial.read_bytes())
