"""When each camera's video starts, by what the files say of themselves."""

import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from fastbev.data.recordings.video_file import AVI, PROGRAM, TRANSPORT, VideoFile
from fastbev.errors import Error

_SECOND = 10**9
_ROUNDING_NS = 10**6  # of stamps in different containers


@dataclass(frozen=True)
class Start:
    path: Path
    format: str
    first_ns: int  # the stamp of its first frame
    delay_ns: int  # by which the encoder has put off showing it
    length_ns: int  # or 0
    period_ns: int
    created_ns: int | None
    timecode_ns: int | None

    @staticmethod
    def of(path: Path, video: VideoFile) -> "Start":
        stream, tags = video.stream, video.container.metadata | video.stream.metadata
        tags = {key.lower(): value for key, value in tags.items()}
        first = round((stream.start_time or 0) * stream.time_base * _SECOND)
        period = round(video.period * _SECOND)
        length = (video.container.duration or 0) * 1000
        created = timecode = None
        with contextlib.suppress(KeyError, ValueError, OverflowError):
            date = datetime.fromisoformat(tags["creation_time"].replace("Z", "+00:00"))
            created = round(date.timestamp() * 1e3) * 10**6
        if found := re.fullmatch(r"(\d\d):(\d\d):(\d\d)[:;.](\d{1,3})", tags.get("timecode", "")):
            hours, minutes, seconds, frames = map(int, found.groups())
            timecode = ((hours * 60 + minutes) * 60 + seconds) * _SECOND + frames * period
        delay = video.codec.reorder_depth * period
        return Start(path, video.format, first, delay, length, period, created, timecode)


def aligned(starts: Mapping[str, Start], notes: list[str]) -> dict[str, int]:
    """Each first frame's time, from 0. Files that contradict their stamps are refused."""
    begins: dict[str, int] = {}
    # MPEG's own streams count from a number that the writer chooses, and the others from 0.
    for kind in (TRANSPORT, PROGRAM, None):
        group = {name: start for name, start in starts.items() if _clock(start) == kind}
        stamps = {n: 0 if s.format == AVI else s.first_ns for n, s in group.items()}
        if _delay_explains(group, stamps):
            stamps = dict.fromkeys(stamps, 0)
        begins |= {name: stamp - min(stamps.values()) for name, stamp in stamps.items()}
    if not begins:
        return begins
    early, late = min(begins, key=begins.__getitem__), max(begins, key=begins.__getitem__)
    if 0 < starts[early].length_ns < begins[late]:
        raise _unclear(starts[early], starts[late], begins[late], "stamps")
    # A timecode is good to a frame, and a date to a second. Either may be of a clock never set.
    frame = max(start.period_ns for start in starts.values())
    _require_agreement(starts, begins, lambda s: s.timecode_ns, "timecodes", frame // 2, notes)
    _require_agreement(starts, begins, lambda s: s.created_ns, "creation times", _SECOND, notes)
    if begins[late] > frame:
        notes.append(
            f"{starts[late].path} starts {begins[late] / 1e9:.2f} s after {starts[early].path}, "
            "as their stamps say"
        )
    return begins


def _clock(start: Start) -> str | None:
    return start.format if start.format in (TRANSPORT, PROGRAM) else None


def _delay_explains(group: Mapping[str, Start], stamps: Mapping[str, int]) -> bool:
    """A writer that cannot store a negative time starts a video with B-frames that much later."""
    latest_origin = max((stamps[n] - start.delay_ns for n, start in group.items()), default=0)
    same_delay = len({start.delay_ns for start in group.values()}) == 1
    return not same_delay and latest_origin <= min(stamps.values(), default=0) + _ROUNDING_NS


def _require_agreement(
    starts: Mapping[str, Start],
    begins: Mapping[str, int],
    said: Callable[[Start], int | None],
    what: str,
    precision_ns: int,
    notes: list[str],
) -> None:
    times = {name: time for name, start in starts.items() if (time := said(start)) is not None}
    if len(set(times.values())) < 2:
        return
    zeros = {name: time - begins[name] for name, time in times.items()}
    early, late = min(zeros, key=zeros.__getitem__), max(zeros, key=zeros.__getitem__)
    apart = zeros[late] - zeros[early]
    if apart > precision_ns:
        raise _unclear(starts[early], starts[late], times[late] - times[early], what)
    if apart > starts[late].period_ns:
        notes.append(
            f"the {what} of {starts[early].path} and {starts[late].path} are {apart / 1e9:g} s "
            "apart, which is taken for rounding: if it is not, give each as FILE@SECONDS"
        )


def _unclear(early: Start, late: Start, apart_ns: int, what: str) -> Error:
    seconds = f"{apart_ns / 1e9:.3f}".rstrip("0").rstrip(".")
    return Error(
        f"by their {what}, {late.path} starts {seconds} s after {early.path}, but the cameras' "
        f"clocks may differ: say when it starts, as in {late.path}@{seconds.lstrip('-')}, or "
        f"{late.path}@0 if they start together"
    )
