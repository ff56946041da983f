"""Pairing the cameras' shots by their stamps."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fastbev.data.recordings.stream import Shot

# Of a period. Over a half, so that free-running cameras always pair, and well under one, so that
# the neighbour of a lost shot does not stand in for it.
TOLERANCE = 0.6
_SAME_RATE = 0.95


def typical_period(stamps: Sequence[int]) -> int | None:
    """The mean step between stamps, leaving out the gaps where shots were lost."""
    steps = np.diff(np.array(stamps, np.int64))
    if not len(steps := np.sort(steps[steps > 0])):
        return None
    short, usual = steps[(len(steps) - 1) // 4], steps[(len(steps) - 1) // 2]
    # Most steps are gaps if they are a few short ones long. Other short steps are only jitter.
    if any(abs(usual / short - lost) < 0.15 for lost in (2, 3)):
        usual = short
    return round(float(steps[steps <= 1.5 * usual].mean()))


def pacemaker(periods: Mapping[str, int]) -> str:
    """The slowest camera, at whose pace every camera has a new image."""
    slowest = max(periods.values())
    return next(name for name, period in periods.items() if period >= _SAME_RATE * slowest)


def pair(
    shots: Mapping[str, Iterator[Shot]], periods: Mapping[str, int], tolerance_ns: int | None
) -> Iterator[tuple[int, dict[str, Shot]]]:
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

    def __init__(self, shots: Iterator[Shot]) -> None:
        self._shots = shots
        self._last: Shot | None = None
        self._taken_ns: int | None = None
        self.next = next(shots, None)

    def pass_to(self, stamp_ns: int) -> None:
        while self.next is not None and self.next.stamp_ns <= stamp_ns:
            self._last, self.next = self.next, next(self._shots, None)

    def take(self, stamp_ns: int, tolerance_ns: int, again_ns: int) -> Shot | None:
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
