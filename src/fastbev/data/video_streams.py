"""Video files as streams, upright, in SDR, and on one clock."""

import contextlib
import itertools
import math
import re
import threading
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from fastbev.data import images
from fastbev.data.images import UnsuitableImage, orientation_for
from fastbev.data.stream import Capture, Stream, typical_period
from fastbev.data.video_file import AVI, PROGRAM, TRANSPORT, NoIndex, VideoFile, open_video
from fastbev.errors import Error
from fastbev.geometry import Camera, Rig

_SECOND = 10**9
_ROUNDING_NS = 10**6  # of stamps in different containers

_CLOCKED = TRANSPORT, PROGRAM  # they count from a number that the writer chooses, and others from 0
_LOSSLESS = ("ffv1", "png")
_PROBED_FRAMES = 12
# By the signs of a, b, c and d in a display matrix, which takes (x, y) to (ax + cy, bx + dy).
_ORIENTATIONS = {
    (1, 0, 0, 1): (1, ""),
    (-1, 0, 0, 1): (2, "mirrored"),
    (-1, 0, 0, -1): (3, "turned by 180 degrees"),
    (1, 0, 0, -1): (4, "flipped"),
    (0, 1, 1, 0): (5, "turned and mirrored"),
    (0, 1, -1, 0): (6, "turned by 90 degrees"),
    (0, -1, -1, 0): (7, "turned and mirrored"),
    (0, -1, 1, 0): (8, "turned by 270 degrees"),
}


class Converter:
    """One video's frames to RGB, from any thread."""

    def __init__(self) -> None:
        self._reformatter, self._lock = VideoReformatter(), threading.Lock()

    def rgb(self, frame: Any, width: int | None = None, tone_maps: bool = True) -> NDArray[Any]:
        with self._lock:  # converting changes the frame's tags for a moment
            transfer, primaries = frame.color_trc, frame.color_primaries
            hdr = transfer in images.HDR_TRANSFERS and tone_maps
            pixels = self._reformatter.reformat(
                frame,
                width,
                format="rgb48le" if hdr else "rgb24",
                src_color_range=frame.color_range,
                threads=1,
            ).to_ndarray()
        return images.tone_mapped(pixels, transfer, primaries) if hdr else pixels


class _Film:
    """What opening a video shows, and its shots."""

    def __init__(self, path: Path, camera: Camera, labels: bool, notes: list[str]) -> None:
        self.path, self._labels = path, labels
        self._orientation = 1
        self._stretched_width: int | None = None  # where its pixels are not square
        with open_video(path) as video:
            if labels and video.codec.name not in _LOSSLESS:
                raise UnsuitableImage(
                    f"{path} is lossy, which changes labels: use FFV1 or PNG files"
                )
            frames = video.frames()
            first, from_the_start = next(frames, None), not video.damaged
            probed = itertools.islice(itertools.chain([first], frames), _PROBED_FRAMES)
            found = [_own_stamp(video, frame) for frame in probed]
            stamps = [stamp for stamp in found if stamp is not None]
            self._read_times(video)
            if self.format == AVI and stamps:  # the decoder's delay shows in its counts
                self.first_ns = stamps[0] if from_the_start else self.delay_ns
            if first is not None:
                self._orient(first, video.stream.sample_aspect_ratio or 1, camera, notes)
            self.count = video.stream.frames or round(self.length_ns / self.declared_period_ns)
        with open_video(path) as video:
            self.cut = video.is_cut()
        # A program stream stamps only some of its frames.
        declared = self.declared_period_ns
        measured = declared if None in found else typical_period(stamps) or declared
        # The declared rate is exact where stamps are rounded, but only a mean where it varies.
        self.period_ns = declared if math.isclose(declared, measured, rel_tol=0.03) else measured

    def shots(self, begin_ns: int) -> Iterator[Capture]:
        path, shift, stamp, read = self.path, begin_ns - self.first_ns, None, 0
        converter = Converter()
        with open_video(path) as video:
            for read, frame in enumerate(video.frames(), 1):  # noqa: B007
                steady = begin_ns if stamp is None else stamp + self.period_ns
                if (own := _own_stamp(video, frame)) is None:
                    own = steady - shift
                elif stamp is not None and own + shift <= stamp:  # as where two files were joined
                    shift = steady - own
                stamp = own + shift
                name = f"{path} at {(stamp - begin_ns) / 1e9:.3f} s"
                yield Capture(stamp, name, partial(self._pixels, converter, frame))
            damaged, cut = video.damaged, self.cut or video.ended_early
        if cut:
            seconds = 0 if stamp is None else (stamp - begin_ns) / 1e9
            raise Error(f"{path} is truncated at {seconds:.2f} s: {read} frames were read")
        if damaged or not read:
            raise Error(f"{path} is damaged: {read} frames were read")

    def _read_times(self, video: VideoFile) -> None:
        stream, tags = video.stream, video.container.metadata | video.stream.metadata
        tags = {key.lower(): value for key, value in tags.items()}
        self.format: str = video.format
        self.declared_period_ns = period = round(video.period * _SECOND)
        self.first_ns = round((stream.start_time or 0) * stream.time_base * _SECOND)
        self.delay_ns: int = video.codec.reorder_depth * period  # by which the encoder put that off
        self.length_ns: int = (video.container.duration or 0) * 1000
        self.created_ns = self.timecode_ns = None
        with contextlib.suppress(KeyError, ValueError, OverflowError):
            date = datetime.fromisoformat(tags["creation_time"].replace("Z", "+00:00"))
            self.created_ns = round(date.timestamp() * 1e3) * 10**6
        if found := re.fullmatch(r"(\d\d):(\d\d):(\d\d)[:;.](\d{1,3})", tags.get("timecode", "")):
            hours, minutes, seconds, frames = map(int, found.groups())
            self.timecode_ns = ((hours * 60 + minutes) * 60 + seconds) * _SECOND + frames * period

    def _orient(self, first: Any, pixel_aspect: Any, camera: Camera, notes: list[str]) -> None:
        asked, words = _asked_orientation(first, self.path)
        width, calibrated = round(first.width * pixel_aspect), sorted((camera.width, camera.height))
        stretches = width != first.width and sorted((width, first.height)) == calibrated
        self._stretched_width = width if stretches and not self._labels else None
        size = self._stretched_width or first.width, first.height
        self._orientation = orientation_for(self.path, camera, *size, asked)
        if self._orientation != 1:
            notes.append(f"{self.path} is {words}, as its metadata asks")

    def _pixels(self, converter: Converter, frame: Any) -> NDArray[Any]:
        if self._labels and frame.format.name in ("gray", "gray16le", "gray16be"):
            return images.turned(frame.to_ndarray(), self._orientation)
        pixels = converter.rgb(frame, self._stretched_width, tone_maps=not self._labels)
        return images.turned(pixels, self._orientation)


def _aligned(films: Collection[_Film], notes: list[str]) -> dict[_Film, int]:
    """Each first frame's time, from 0. Files that contradict their stamps are refused."""
    begins: dict[_Film, int] = {}
    for clock in (*_CLOCKED, None):
        group = (f for f in films if clock == (f.format if f.format in _CLOCKED else None))
        stamps = {film: 0 if film.format == AVI else film.first_ns for film in group}
        if _delay_explains(stamps):
            stamps = dict.fromkeys(stamps, 0)
        begins |= {film: stamp - min(stamps.values()) for film, stamp in stamps.items()}
    if not begins:
        return begins
    early, late = min(begins, key=begins.__getitem__), max(begins, key=begins.__getitem__)
    if 0 < early.length_ns < begins[late]:
        raise _unclear(early, late, begins[late], "stamps")
    # A timecode is good to a frame, and a date to a second. Either may be of a clock never set.
    frame = max(film.declared_period_ns for film in films)
    timecodes = {film: film.timecode_ns for film in films if film.timecode_ns is not None}
    dates = {film: film.created_ns for film in films if film.created_ns is not None}
    _require_agreement(begins, timecodes, "timecodes", frame // 2, notes)
    _require_agreement(begins, dates, "creation times", _SECOND, notes)
    if begins[late] > frame:
        notes.append(
            f"{late.path} starts {begins[late] / 1e9:.2f} s after {early.path}, as their stamps say"
        )
    return begins


def _delay_explains(stamps: Mapping[_Film, int]) -> bool:
    """A writer that cannot store a negative time starts a video with B-frames that much later."""
    if len({film.delay_ns for film in stamps}) < 2:
        return False
    latest_origin = max(stamp - film.delay_ns for film, stamp in stamps.items())
    return latest_origin <= min(stamps.values()) + _ROUNDING_NS


def _require_agreement(
    begins: dict[_Film, int], times: dict[_Film, int], what: str, slack_ns: int, notes: list[str]
) -> None:
    if len(set(times.values())) < 2:
        return
    zeros = {film: time - begins[film] for film, time in times.items()}
    early, late = min(zeros, key=zeros.__getitem__), max(zeros, key=zeros.__getitem__)
    apart = zeros[late] - zeros[early]
    if apart > slack_ns:
        raise _unclear(early, late, times[late] - times[early], what)
    if apart > late.declared_period_ns:
        notes.append(
            f"the {what} of {early.path} and {late.path} are {apart / 1e9:g} s apart, which is "
            "taken for rounding: if it is not, give each as FILE@SECONDS"
        )


def _unclear(early: _Film, late: _Film, apart_ns: int, what: str) -> Error:
    seconds = f"{apart_ns / 1e9:.3f}".rstrip("0").rstrip(".")
    return Error(
        f"by their {what}, {late.path} starts {seconds} s after {early.path}, but the cameras' "
        f"clocks may differ: say when it starts, as in {late.path}@{seconds.lstrip('-')}, or "
        f"{late.path}@0 if they start together"
    )


def video_streams(
    paths: Mapping[str, Path], starts_ns: Mapping[str, int], rig: Rig, labels: bool
) -> tuple[dict[str, Stream], list[str]]:
    """Each camera's stream, and notes. `starts_ns` has those that the user stated."""
    streams, films, notes = {}, {}, list[str]()
    for name, path in paths.items():
        try:
            films[name] = _Film(path, rig[name], labels, notes)
        except NoIndex as error:
            streams[name] = Stream(str(path), 0, partial(_nothing, error))
    begins = {} if starts_ns else _aligned(films.values(), notes)
    for name, film in films.items():
        shots = partial(film.shots, starts_ns.get(name, 0) if starts_ns else begins[film])
        damage = f"{film.path} is truncated" if film.cut else None
        streams[name] = Stream(str(film.path), film.count, shots, film.period_ns, damage=damage)
    return streams, notes


def _asked_orientation(frame: Any, path: Path) -> tuple[int, str]:
    if (stored := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1, ""
    matrix = np.frombuffer(bytes(stored), np.int32)[[0, 1, 3, 4]].astype(float)
    if not matrix.any():
        return 1, ""
    a, b, c, d = (np.sign(matrix) * (abs(matrix) > 0.01 * abs(matrix).max())).astype(int).tolist()
    if (a, b, c, d) not in _ORIENTATIONS:
        raise Error(f"{path} asks to be turned by an angle that is no multiple of 90 degrees")
    return _ORIENTATIONS[a, b, c, d]


def _own_stamp(video: VideoFile, frame: Any) -> int | None:
    """AVI stores only the order of decoding."""
    ticks = frame and (frame.dts if video.format == AVI or frame.pts is None else frame.pts)
    return None if ticks is None else round(Fraction(ticks * 10**9) * video.stream.time_base)


def _nothing(error: Error) -> Iterator[Capture]:
    yield from ()
    raise error
