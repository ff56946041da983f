"""Image files as streams: by the stamps in their names, or else by their numbers."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

from fastbev.data.images import image_bytes
from fastbev.data.recordings.pairing import typical_period
from fastbev.data.recordings.stream import Shot, Stream
from fastbev.errors import Error
from fastbev.geometry import Camera, Rig

# Unix time from 2001 on: in milli-, micro- or nanoseconds, or in seconds with any fraction.
_UNIX = re.compile(r"(?<!\d)([1-3]\d{9})(?:((?:\d{3}){1,3})|\.(\d+)|[_-](\d{1,9}))?(?!\d)")
_CALENDAR = re.compile(
    r"(?<!\d)(20\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)(?:\D?((?:\d{3}){1,3}))?(?!\d)"
)
_SECONDS = re.compile(r"(?:\D*[_ -])?(\d{1,9})\.(\d+)\D*")
_SHORTEST_PERIOD_NS = 1_500_000  # faster than any camera: "cam_1.0002" is a number, not seconds

Number = tuple[int, ...]


def sequence_streams(
    files: Mapping[str, Sequence[Path]], rig: Rig, period_ns: int
) -> tuple[dict[str, Stream], bool]:
    """Each camera's stream, and whether any has numbers only, which are `period_ns` apart."""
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


def still_stream(path: Path, camera: Camera) -> Stream:
    return _stream({0: path}, camera, None)


def _stream(timed: Mapping[int, Path], camera: Camera, period_ns: int | None) -> Stream:
    def shots() -> Iterator[Shot]:
        for stamp, path in sorted(timed.items()):
            yield Shot(stamp, str(path), partial(image_bytes, path, camera), path)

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
