"""Image sequences, videos and bags as moments in time. docs/data.md describes them."""

import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

from fastbev.data import bags
from fastbev.data.images import image_bytes, read_header
from fastbev.data.recordings.recording import Moment, Recording
from fastbev.data.recordings.sources import Sources, find_sources
from fastbev.data.stream import Capture, Poses, Progress, Stream, Sweep, typical_period
from fastbev.errors import Error
from fastbev.files import PathLike
from fastbev.geometry import Camera, Rig

__all__ = ["Moment", "Recording", "open_recording", "read_moment"]

# Unix time from 2001 on: in milli-, micro- or nanoseconds, or in seconds with any fraction.
_UNIX = re.compile(r"(?<!\d)([1-3]\d{9})(?:((?:\d{3}){1,3})|\.(\d+)|[_-](\d{1,9}))?(?!\d)")
_CALENDAR = re.compile(
    r"(?<!\d)(20\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)(?:\D?((?:\d{3}){1,3}))?(?!\d)"
)
_SECONDS = re.compile(r"(?:\D*[_ -])?(\d{1,9})\.(\d+)\D*")
_SHORTEST_PERIOD_NS = 1_500_000  # faster than any camera: "cam_1.0002" is a number, not seconds

Number = tuple[int, ...]

DEFAULT_FPS = 10.0
FPS_LIMITS = 0.01, 600.0
MAX_TOLERANCE = 60.0


def sequence_streams(
    files: Mapping[str, Sequence[Path]], rig: Rig, period_ns: int
) -> tuple[dict[str, Stream], bool]:
    """Image files as streams: by the stamps in their names, or else by their numbers.

    Each camera's stream, and whether any has numbers only, which are `period_ns` apart.
    """
    stamped = {n: found for n, p in files.items() if (found := _by_calendar(p) or _by_stamp(p))}
    numbered = {name: _by_number(paths) for name, paths in files.items() if name not in stamped}
    _require_common_numbers(numbered)
    places = _places(sorted(set().union(*numbered.values())))
    streams = {
        name: _stream(timed, rig[name], typical_period(sorted(timed)))
        for name, timed in stamped.items()
    }
    for name, paths in numbered.items():
        timed = {round(places[number] * period_ns): path for number, path in paths.items()}
        streams[name] = _stream(timed, rig[name], period_ns)
    return streams, bool(numbered)


def _stream(timed: Mapping[int, Path], camera: Camera, period_ns: int | None) -> Stream:
    def shots() -> Iterator[Capture]:
        for stamp, path in sorted(timed.items()):
            yield Capture(stamp, str(path), partial(image_bytes, path, camera), path)

    return Stream(str(timed[min(timed)].parent), len(timed), shots, period_ns)


def _by_stamp(paths: Sequence[Path]) -> dict[int, Path]:
    """Empty unless every name holds a stamp of its own."""
    parts, unix = [], True
    for path in paths:
        if times := [*_UNIX.finditer(path.stem)]:
            parts.append(times[-1].groups(""))
        elif found := _SECONDS.fullmatch(path.stem):
            parts.append((found[1], "", found[2], ""))
            unix = False
        else:
            return {}
    seconds, joined, decimals, tails = zip(*parts, strict=True)
    # ROS's two whole numbers, seconds and nanoseconds, are often printed with no padding.
    if max(map(len, tails)) == 9:
        fractions = [tail.zfill(9) for tail in tails]
    elif max(map(len, decimals)) == 9 and not any(re.match(r"0\d", each) for each in decimals):
        fractions = [each.zfill(9) for each in decimals]
    else:
        fractions = [(a + b)[:9].ljust(9, "0") for a, b in zip(joined, decimals, strict=True)]
    timed = {int(s + f): path for s, f, path in zip(seconds, fractions, paths, strict=True)}
    period = typical_period(sorted(timed)) or _SHORTEST_PERIOD_NS
    return timed if len(timed) == len(paths) and (unix or period >= _SHORTEST_PERIOD_NS) else {}


def _by_calendar(paths: Sequence[Path]) -> dict[int, Path]:
    """Empty unless every name holds a date and time of its own, which is taken for UTC."""
    timed = {}
    for path in paths:
        if (found := _CALENDAR.search(path.stem)) is None:
            return {}
        year, month, day, hour, minute, second = map(int, found.groups()[:6])
        try:
            time = datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc)
        except ValueError:
            return {}
        timed[int(time.timestamp()) * 10**9 + int((found[7] or "").ljust(9, "0"))] = path
    fractions = [stamp % 10**9 for stamp in sorted(timed)]
    # What looks like a fraction may count images: then it mostly rises by one in its last digit.
    counted = (typical_period(sorted(timed)) or 0) < _SHORTEST_PERIOD_NS
    counted |= 0 < (typical_period(fractions) or 0) < _SHORTEST_PERIOD_NS
    return timed if len(timed) == len(paths) and not counted else {}


def _places(numbers: Sequence[Number]) -> dict[Number, float]:
    """In periods from the first. A hole in the count is time that passed, and a new take is not."""
    steps = [b[-1] - a[-1] if a[:-1] == b[:-1] else None for a, b in itertools.pairwise(numbers)]
    known = [step for step in steps if step] or [1]
    # Every fifth image has the step 5, and names that count milliseconds have no exact one.
    usual = min(known)
    if math.gcd(*known) != usual:
        usual = typical_period([0, *itertools.accumulate(known)]) or usual
    periods = (1 if step is None else step / usual for step in steps)
    return dict(zip(numbers, itertools.accumulate(periods, initial=0.0), strict=False))


def _by_number(paths: Sequence[Path]) -> dict[Number, Path]:
    """A file's number is those runs of digits in its name that change from file to file."""
    runs = {path: tuple(map(int, re.findall(r"\d+", path.stem))) for path in paths}
    usual = Counter(map(len, runs.values())).most_common(1)[0][0]
    example = next(path for path in paths if len(runs[path]) == usual)
    if stray := next((path for path in paths if not 0 < len(runs[path]) == usual), None):
        cause = f"is not numbered like {example.name}" if usual else "has no number in its name"
        raise Error(f"{stray} {cause}, so its place in the sequence is unknown")
    changing = [i for i in range(usual) if len({run[i] for run in runs.values()}) > 1] or [-1]
    numbered: dict[Number, Path] = {}
    for path, run in runs.items():
        if (twin := numbered.setdefault(tuple(run[i] for i in changing), path)) != path:
            raise Error(f"{twin} and {path} have the same number: remove one")
    return numbered


def _require_common_numbers(numbered: Mapping[str, Mapping[Number, Path]]) -> None:
    """Cameras that each count on a clock of their own share only a few numbers, by chance."""
    if not numbered:
        return
    longest = max(numbered.values(), key=len)
    first, last = min(longest), max(longest)
    for paths in numbered.values():
        shared = len(longest.keys() & paths)
        if not shared or 2 * shared < sum(first <= number <= last for number in paths):
            raise Error(
                f"{longest[first]} and {paths[min(paths)]} start sequences that share "
                f"{'few numbers' if shared else 'no number'}: give the images of one moment the "
                "same number, or name them by Unix time"
            )


def open_recording(
    rig: Rig,
    sources: PathLike | Sequence[PathLike],
    *,
    fps: float | None = None,
    tolerance: float | None = None,
    labels: bool = False,
    ignored: Collection[Path] = (),
    prefer_stills: bool = False,
    progress: Progress | None = None,
) -> Recording:
    """Stills, image sequences, videos, a bag or a data set. See docs/data.md.

    A source is a path, NAME=PATH or NAME=TOPIC, and a video's may end in @SECONDS. `fps` times
    images that have only numbers, and `tolerance` is in seconds. `ignored` files count only when
    they are given by NAME=PATH.
    """
    if fps is not None and not FPS_LIMITS[0] <= fps <= FPS_LIMITS[1]:
        raise Error(f"fps is {fps:g}, expected {FPS_LIMITS[0]:g} to {FPS_LIMITS[1]:g}")
    if tolerance is not None and not 0 <= tolerance <= MAX_TOLERANCE:
        raise Error(f"tolerance is {tolerance:g}, expected 0 to {MAX_TOLERANCE:g} seconds")
    several = [sources] if isinstance(sources, str | os.PathLike) else sources
    arguments = [os.fspath(each) for each in several]
    found = find_sources(rig.names, arguments, ignored, prefer_stills, progress)
    period_ns = round(1e9 / (fps or DEFAULT_FPS))
    streams, numbered = sequence_streams(found.sequences, rig, period_ns)
    for stream in found.topics.values():
        if labels and stream.lossy:
            raise Error(f"{stream.name} is lossy, which changes labels: record them raw or as PNG")
    streams |= found.topics | {n: _stream({0: p}, rig[n], None) for n, p in found.stills.items()}
    notes = _orientations(found, rig)
    if found.videos:
        from fastbev.data.video_streams import video_streams  # PyAV is slow to import

        films, said = video_streams(found.videos, found.starts_ns, rig, labels)
        streams, notes = streams | films, notes + said
    if found.bag is not None:
        for name, stream in found.topics.items():
            bags.require_lens_of(found.bag, stream.name, rig[name])
    if numbered and fps is None and not prefer_stills:
        notes.append(f"the images have no stamps, so {DEFAULT_FPS:g} a second is taken: see --fps")
    if fps is not None and not numbered and not found.stills:
        notes.append("--fps is not used, since the recording has stamps of its own")
    return Recording(
        rig,
        streams,
        inputs=found.paths,
        dataset=found.dataset,
        notes=notes,
        still=bool(found.stills),
        labels=labels,
        period_ns=period_ns,
        tolerance_ns=None if tolerance is None else round(tolerance * 1e9),
        poses=partial(_poses, found.bag),
        sweeps=partial(_sweeps, found, rig),
    )


def read_moment(
    rig: Rig, sources: Sequence[PathLike], *, at: float = 0.0, ignored: Collection[Path] = ()
) -> Moment:
    """An image from every camera: the stills, or a recording's from `at` seconds in."""
    return open_recording(rig, sources, ignored=ignored, prefer_stills=True).moment(at)


def _poses(bag: Path | None, topic: str | None) -> Callable[[], Poses] | None:
    if bag is not None:
        return bags.odometry(bag, topic)
    if topic is not None:
        raise Error(f"only a bag has a topic such as {topic}")
    return None


def _sweeps(found: Sources, rig: Rig, topic: str | None) -> list[Sweep]:
    if found.bag is None:
        raise Error("images and videos hold no lidar: give a bag or a data set that has one")
    cameras = {name: stream.name for name, stream in found.topics.items()}
    return bags.lidar_sweeps(found.bag, rig, cameras, topic)


def _orientations(found: Sources, rig: Rig) -> list[str]:
    """For those who calibrated on pixels that a program left as they were stored."""
    notes = []
    for name, path in (found.stills | {n: p[0] for n, p in found.sequences.items()}).items():
        with suppress(Error):  # reading it will say so
            camera = rig[name]
            header = read_header(image_bytes(path, camera) if path.is_file() else b"", path)
            if header.orientation != 1:
                used = header.orientation_for(path, camera)
                fate = "applied" if used != 1 else "ignored, since the rig has the stored size"
                notes.append(f"{path} has an EXIF orientation, which is {fate}")
    return notes
