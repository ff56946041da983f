"""A video file as a stream."""

import contextlib
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from fastbev.data.images import UnsuitableImage, check_size
from fastbev.data.recordings import containers
from fastbev.data.recordings.pairing import typical_period
from fastbev.data.recordings.stream import Shot, Stream
from fastbev.errors import Error
from fastbev.geometry import Camera

SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".ts", ".mts", ".m2ts", ".mpg")
# These hold no stamps, or could be cut short unnoticed.
UNREAD_SUFFIXES = (".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".flv", ".wmv")

_TURNS = {90: cv2.ROTATE_90_CLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_COUNTERCLOCKWISE}
_LOSSLESS = (b"ffv1", b"png ", b"mpng")
_PROBED_FRAMES = 12
_RETRIES = 64  # a damaged frame fails just as the end does, but the frames after it do not
_LONGEST_DELAY = 4  # frames
_UNKNOWN_PERIOD_NS = 40_000_000


def video_stream(path: Path, camera: Camera, labels: bool = False) -> tuple[Stream, int]:
    """Its frames from time 0, and the degrees by which they are turned, as its metadata asks."""
    with _opened(path) as (capture, container):
        if not capture.isOpened():
            if not container.cut:
                raise Error(f"{path} is not a readable video: it is damaged, or of another format")
            return Stream(str(path), 0, partial(_nothing, path)), 0
        degrees = _degrees(capture, path, camera)
        codec = (int(capture.get(cv2.CAP_PROP_FOURCC)) % 2**32).to_bytes(4, "little")
        if labels and codec.lower() not in _LOSSLESS:
            raise UnsuitableImage(f"{path} is lossy, which changes labels: use FFV1 or PNG files")
        count, rate = capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)
        declared = round(1e9 / rate) if 1e-3 < rate < 1e6 else _UNKNOWN_PERIOD_NS
        stamps = [_stamp(capture) for _ in range(_PROBED_FRAMES) if capture.grab()]
    measured = typical_period(stamps) or declared
    # The declared rate is exact where stamps are rounded, but only a mean where the rate varies.
    period = declared if math.isclose(declared, measured, rel_tol=0.03) else measured
    count = int(count) if 0 < count < 2**31 else 0
    seconds = min(count * declared / 1e9, math.inf if (s := container.seconds) is None else s)
    # AVI stores no stamps, so the decoder's delay shows in them.
    delay = stamps[0] if stamps and stamps[0] <= _LONGEST_DELAY * period else 0
    shots = partial(_shots, path, degrees, period, delay, count, seconds)
    damage = f"{path} is truncated" if container.cut else None
    return Stream(str(path), count, shots, period, damage=damage), degrees


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[cv2.VideoCapture, containers.Container]]:
    if not path.is_file():
        raise Error(f"cannot read {path}: there is no such file")
    with open(path, "rb") as file:
        # FFmpeg would take some names for addresses or patterns, and OpenCV needs them in UTF-8.
        name = f"/dev/fd/{file.fileno()}"
        capture = cv2.VideoCapture(name, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
        try:
            capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 0)
            yield capture, containers.inspect(file)
        finally:
            capture.release()


def _degrees(capture: cv2.VideoCapture, path: Path, camera: Camera) -> int:
    """As a player turns it, unless only the stored frames have the calibrated size."""
    width = int(capture.get(cv2.CAP_PROP_FRAME_WIDTH))
    height = int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT))
    degrees = round(capture.get(cv2.CAP_PROP_ORIENTATION_META)) % 360
    if degrees in (90, 270) and (height, width) == (camera.width, camera.height):
        return degrees
    check_size(path, camera, width, height)
    return 180 if degrees == 180 else 0


def _stamp(capture: cv2.VideoCapture) -> int:
    return round(capture.get(cv2.CAP_PROP_POS_MSEC) * 1e6)


def _nothing(path: Path) -> Iterator[Shot]:
    yield from ()
    raise Error(f"{path} is truncated before its index, so none of it can be read")


def _shots(
    path: Path, degrees: int, period_ns: int, delay_ns: int, count: int, seconds: float
) -> Iterator[Shot]:
    held: Shot | None = None  # the last frame before a fault may be half decoded
    stamp, read = -period_ns, 0
    damaged = spoilt = False
    with _opened(path) as (capture, container):
        while (failures := next((n for n in range(_RETRIES) if capture.grab()), None)) is not None:
            stamp = own if (own := _stamp(capture) - delay_ns) > stamp else stamp + period_ns
            if failures:
                held, damaged, spoilt = None, True, True
            # Until a key frame, each is built on the one that was lost.
            spoilt = spoilt and capture.get(cv2.CAP_PROP_FRAME_TYPE) != ord("I")
            if spoilt or not (decoded := capture.retrieve())[0]:
                continue
            if held is not None:
                yield held
                read += 1
            frame = cv2.cvtColor(decoded[1], cv2.COLOR_BGR2RGB, decoded[1])
            frame = cv2.rotate(frame, _TURNS[degrees]) if degrees else frame
            held = Shot(stamp, f"{path} at {stamp / 1e9:.3f} s", partial(np.asarray, frame))
    if container.cut:
        raise Error(f"{path} is truncated at {max(stamp, 0) / 1e9:.2f} s: {read} frames were read")
    early = read + 1 < count and (stamp + 3 * period_ns) / 1e9 + container.overhang < seconds
    if held is not None and not early:
        yield held
        read += 1
    if damaged or early or not read:
        raise Error(f"{path} is damaged: {read} of its {count} frames were read")
