"""A recording's moments: every camera's image at one time, a few in memory at once."""

import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from numpy.typing import NDArray

from fastbev.data.images import Image, UnsuitableImage, as_labels, as_rgb, bits_used, top_eight_bits
from fastbev.data.stream import Capture, Poses, Stream, Sweep, typical_period
from fastbev.errors import Error
from fastbev.geometry import Rig
from fastbev.geometry.checks import Floats

T = TypeVar("T")

DEPTH = 2  # items made before they are asked for

# Of a period. Over a half, so that free-running cameras always pair, and well under one, so that
# the neighbour of a lost shot does not stand in for it.
TOLERANCE = 0.6
_SAME_RATE = 0.95

MAX_PROBLEMS = 20  # that are kept to be shown
_PROBED_SHOTS = 32
_SEARCHED_MOMENTS = 100  # for one that has every camera
_SATURATED = 0.98
_MUCH_SLOWER = 1.4
_LONGEST_LAG_NS = 5 * 10**8  # between cameras; a longer one is hardly a driver's delay
_LEAST_CLOCK_OFFSET_NS = 10**10


def ahead(items: Iterable[T]) -> Generator[T, None, None]:
    """The same items and the same failure, made in a thread of their own."""
    boxed = ((item,) for item in items)
    with ThreadPoolExecutor(1) as thread:
        pending = deque(thread.submit(next, boxed, None) for _ in range(DEPTH))
        try:
            while box := pending.popleft().result():
                pending.append(thread.submit(next, boxed, None))
                yield box[0]
        finally:
            for future in pending:
                future.cancel()
            # What was opened in that thread is closed there, unless Python is already exiting.
            with suppress(RuntimeError):
                thread.submit(getattr(items, "close", boxed.close))


def pacemaker(periods: Mapping[str, int]) -> str:
    """The slowest camera, at whose pace every camera has a new image."""
    slowest = max(periods.values())
    return next(name for name, period in periods.items() if period >= _SAME_RATE * slowest)


def pair(
    shots: Mapping[str, Iterator[Capture]], periods: Mapping[str, int], tolerance_ns: int | None
) -> Iterator[tuple[int, dict[str, Capture]]]:
    """A stamp for each of the pacemaker's shots, with each camera's nearest shot if it is near.

    Where the pacemaker has a gap, the others keep its pace. Stamps must rise.
    """
    cursors = {name: _Cursor(each) for name, each in shots.items()}
    leader = pacemaker(periods)
    period = periods[leader]
    usual = round(TOLERANCE * period)
    tolerance = usual if tolerance_ns is None else tolerance_ns
    now: int | None = None
    while True:
        led = cursors[leader].next
        if now is not None and led is not None and led.stamp_ns - now <= 1.5 * period:
            now = led.stamp_ns
        else:
            for name, cursor in cursors.items():
                if now is not None and name != leader:
                    cursor.pass_to(now + period - min(periods[name], period) // 2)
            if not (coming := [c.next.stamp_ns for c in cursors.values() if c.next]):
                return
            now = min(coming)
            if led is not None and led.stamp_ns - now <= period // 2:
                now = led.stamp_ns
        found = {name: c.take(now, tolerance, min(usual, tolerance)) for name, c in cursors.items()}
        yield now, {name: shot for name, shot in found.items() if shot is not None}


class _Cursor:
    """The shots on either side of a time that only moves on."""

    def __init__(self, shots: Iterator[Capture]) -> None:
        self._shots = shots
        self._last: Capture | None = None
        self._taken_ns: int | None = None
        self.next = next(shots, None)

    def pass_to(self, stamp_ns: int) -> None:
        while self.next is not None and self.next.stamp_ns <= stamp_ns:
            self._last, self.next = self.next, next(self._shots, None)

    def take(self, stamp_ns: int, tolerance_ns: int, again_ns: int) -> Capture | None:
        """A shot serves twice only within `again_ns`, so that no tolerance makes it stale."""
        self.pass_to(stamp_ns)
        near = [
            shot
            for shot in filter(None, (self._last, self.next))
            if abs(shot.stamp_ns - stamp_ns)
            <= (again_ns if shot.stamp_ns == self._taken_ns else tolerance_ns)
        ]
        if not near:
            return None
        shot = min(near, key=lambda shot: abs(shot.stamp_ns - stamp_ns))
        self._taken_ns = shot.stamp_ns
        return shot


@dataclass(frozen=True)
class Moment:
    """Each camera's image at one time, without those that were dropped."""

    stamp_ns: int
    images: dict[str, Image]  # RGB or labels, without the cameras that were dropped
    stamps_ns: dict[str, int]  # when each of them was taken
    inputs: tuple[Path, ...]  # the recording's files and folders
    paths: dict[str, Path] = field(default_factory=dict)  # of images that are 8-bit files
    motions: dict[str, Floats] = field(default_factory=dict)  # each Capture's that has one


class Recording:
    """The cameras' streams of images, paired in time.

    Made by `open_recording`. The counts and problems are those of the latest `moments`.
    """

    def __init__(
        self,
        rig: Rig,
        streams: Mapping[str, Stream],
        *,
        inputs: tuple[Path, ...],
        dataset: Path | None,
        notes: list[str],
        still: bool,
        labels: bool,
        period_ns: int,
        tolerance_ns: int | None,
        poses: Callable[[str | None], Callable[[], Poses] | None],
        sweeps: Callable[[str | None], Sequence[Sweep]],
    ) -> None:
        self.rig, self.inputs, self.notes, self.still, self.poses = rig, inputs, notes, still, poses
        self.dataset, self._sweeps = dataset, sweeps  # the former, if it plays a data set
        self._streams = {name: streams[name] for name in rig.names}
        self._convert = as_labels if labels else as_rgb
        self._bits: dict[str, int] = {}  # that each camera uses of 16
        self._tolerance_ns = tolerance_ns
        self._lock = threading.Lock()
        self._start_counting()

        probed = {name: _first_stamps(stream) for name, stream in self._streams.items()}
        known = {
            name: period
            for name, stamps in probed.items()
            if stamps and (period := streams[name].period_ns or typical_period(stamps))
        } or {rig.names[0]: period_ns}
        self.period_ns = known[slowest := pacemaker(known)]
        if self.period_ns > _MUCH_SLOWER * min(known.values()):
            notes.append(
                f"camera {slowest!r} sets the pace with {self.rate:.3g} images a second, though "
                f"another has {1e9 / min(known.values()):.3g}"
            )
        self._periods = known | {name: self.period_ns for name in rig.names if name not in known}
        lengths = [streams[name].count * period for name, period in self._periods.items()]
        self.count = round(max(lengths) / self.period_ns)  # about
        self._require_one_clock({n: s[0] for n, s in probed.items() if s}, max(lengths))
        self._note_unequal_lags()

    @property
    def rate(self) -> float:
        return 1e9 / self.period_ns

    @property
    def unmet_damage(self) -> list[str]:
        """What opening showed, and the moments did not get far enough to list in `problems`."""
        known = dict.fromkeys(filter(None, (stream.damage for stream in self._streams.values())))
        return [each for each in known if not any(met.startswith(each) for met in self.problems)]

    def moments(self, start: float = 0, frames: int | None = None) -> Generator[Moment, None, None]:
        """From `start` seconds in. What is unreadable is left out, and listed in `problems`."""
        self._start_counting()
        with closing(ahead(self._decoded(start, frames))) as moments:
            for moment in filter(None, moments):
                self.dropped.update(name for name in self.rig.names if name not in moment.images)
                yield moment

    def moment(self, at: float = 0) -> Moment:
        """The first from `at` seconds on in which no camera is missing."""
        with closing(self.moments(at, _SEARCHED_MOMENTS)) as moments:
            for moment in moments:
                if len(moment.images) == len(self.rig):
                    return moment
        if self.problems:
            raise Error(self.problems[0])
        name = self.dropped.most_common(1)[0][0]
        raise Error(f"no moment near {at:g} s has every camera: {name!r} is missing most often")

    def sweeps(self, topic: str | None = None) -> Sequence[Sweep]:
        """A bag's lidar, for `frames_of`. `topic` is TOPIC or TOPIC:FRAME, as docs/data.md says."""
        return self._sweeps(topic)

    def report(self, problem: str) -> None:
        with self._lock:
            if problem not in self.problems and len(self.problems) < MAX_PROBLEMS:
                self.problems.append(problem)

    def _start_counting(self) -> None:
        self.problems: list[str] = []
        self.dropped: Counter[str] = Counter()
        self.decoding_seconds = 0.0  # of processor time, over all cameras
        self._suitable: set[str] = set()

    def _decoded(self, start: float, frames: int | None) -> Iterator[Moment | None]:
        """None for each that is skipped, so that a long way to `start` can be interrupted."""
        with ExitStack() as stack:
            # Each thread holds spare copies of an image, and stills gain little time from them.
            pool = stack.enter_context(ThreadPoolExecutor(1 if self.still else len(self.rig)))
            shots = {
                name: stack.enter_context(closing(ahead(self._rising(stream))))
                for name, stream in self._streams.items()
            }
            first, seconds, made, empty = None, 0.0, 0, True
            for stamp, paired in pair(shots, self._periods, self._tolerance_ns):
                first = stamp if first is None else first
                seconds = (stamp - first) / 1e9
                if seconds + 0.5 / self.rate < start:
                    yield None
                    continue
                loaded = zip(paired, pool.map(self._load, paired, paired.values()), strict=True)
                images = {name: image for name, image in loaded if image is not None}
                stamps = {name: paired[name].stamp_ns for name in images}
                paths = {n: p for n in images if (p := paired[n].path) and n not in self._bits}
                motions = {n: m for n in images if (m := paired[n].motion) is not None}
                yield Moment(stamp, images, stamps, self.inputs, paths, motions)
                made, empty = made + 1, empty and not images
                if made == frames:
                    break
        if empty and self.problems:
            raise Error(self.problems[0])
        if first is None:
            raise Error("the recording holds no images")
        if not made:
            raise Error(f"the recording ends after {seconds:.2f} s, so it has nothing at {start} s")

    def _rising(self, stream: Stream) -> Iterator[Capture]:
        shots, latest, skipped = stream.shots(), None, 0
        try:
            while True:
                with self._timed():
                    shot = next(shots, None)
                if shot is None:
                    break
                if latest is not None and shot.stamp_ns <= latest:
                    skipped += 1
                    continue
                latest = shot.stamp_ns
                yield shot
        except Error as error:
            self.report(str(error))
        if skipped:
            self.report(f"{stream.name}: left out {skipped} images whose stamps do not rise")

    def _load(self, name: str, shot: Capture) -> Image | None:
        try:
            with self._timed():
                image = self._convert(shot.load(), shot.name, self.rig[name])
                if image.itemsize == 2:
                    image = top_eight_bits(image, self._bits_of(name, image))
        except Error as error:
            if self.still or (isinstance(error, UnsuitableImage) and name not in self._suitable):
                raise
            self.report(str(error))
            return None
        self._suitable.add(name)
        return image

    def _bits_of(self, name: str, pixels: NDArray[Any]) -> int:
        """One depth for the whole recording, so that its brightness never jumps."""
        if name not in self._bits:
            self._bits[name] = bits = self._depth(name, pixels)
            if bits < 16:
                self.notes.append(
                    f"camera {name!r} uses only {bits} of its 16 bits, so it is brightened"
                )
        return self._bits[name]

    def _depth(self, name: str, first: NDArray[Any]) -> int:
        """From images spread over the recording, and from all of them if those are dark."""
        shots: list[Capture] = []
        with suppress(Error):  # it is reported when the moments get that far
            shots.extend(self._streams[name].shots())
        stride, bits, brightest = max(len(shots) // _PROBED_SHOTS, 1), 0, 0
        for offset in range(stride):
            for shot in shots[offset::stride]:
                with suppress(Error):
                    pixels = as_rgb(shot.load(), shot.name, self.rig[name])
                    if pixels.itemsize == 2:
                        bits, brightest = bits_used(pixels, bits), max(brightest, int(pixels.max()))
                if bits == 16:
                    return bits
            # A sensor that is exposed at all has some pixels at the top of its range.
            if bits and brightest >= _SATURATED * 2**bits:
                break
        return bits_used(first, bits) or 16

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.thread_time()
        yield
        with self._lock:
            self.decoding_seconds += time.thread_time() - started

    def _require_one_clock(self, starts: Mapping[str, int], length_ns: int) -> None:
        ordered = sorted(starts, key=starts.__getitem__)
        offset = starts[ordered[-1]] - starts[ordered[0]] if starts else 0
        if offset > max(length_ns, _LEAST_CLOCK_OFFSET_NS):
            early, late = (self._streams[ordered[end]].name for end in (0, -1))
            raise Error(
                f"{late} starts {offset / 1e9:.0f} s after {early}, when that has ended: "
                "the cameras' stamps must come from one clock"
            )

    def _note_unequal_lags(self) -> None:
        """Not a refusal, since a tool that rewrites a bag may record its topics in turn."""
        ordered = sorted(self._streams.values(), key=lambda stream: stream.lag_ns)
        if (offset := ordered[-1].lag_ns - ordered[0].lag_ns) > _LONGEST_LAG_NS:
            self.notes.append(
                f"{ordered[-1].name} is stamped {offset / 1e9:.2f} s before what {ordered[0].name} "
                "recorded at the same time: if their clocks differ, the images are mispaired"
            )


def _first_stamps(stream: Stream) -> list[int]:
    stamps: list[int] = []
    with suppress(Error):  # it is reported when the moments get that far
        shots = itertools.islice(stream.shots(), 1 if stream.period_ns else _PROBED_SHOTS)
        stamps.extend(shot.stamp_ns for shot in shots)
    return stamps
