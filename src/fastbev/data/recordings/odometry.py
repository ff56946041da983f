"""The vehicle's pose at any time, from a stream of poses."""

import bisect
from collections import deque
from collections.abc import Callable

import numpy as np

from fastbev.data import skew
from fastbev.data.recordings.stream import Poses
from fastbev.errors import Error
from fastbev.geometry.checks import Floats

MAX_GAP_NS = 2 * skew.MAX_SKEW_NS  # between two poses
MAX_BEYOND_NS = 100_000_000  # past the first or last pose, or into a longer gap
_KEPT_NS = 2 * MAX_GAP_NS


class Trajectory:
    """Holds only the latest poses, so times must be asked for roughly in order."""

    def __init__(self, poses: Poses, report: Callable[[str], None]) -> None:
        self._coming, self._report = poses, report
        self._stamps: deque[int] = deque()
        self._poses: deque[Floats] = deque()

    def at(self, stamp_ns: int) -> Floats | None:
        """world_from_ego, or None where there is no odometry."""
        self._read_to(stamp_ns)
        stamps, place = self._stamps, bisect.bisect_left(self._stamps, stamp_ns)
        for after in (place, place - 1, place + 1):
            if not 0 < after < len(stamps):
                continue
            ends = stamps[after - 1], stamps[after]
            beyond = max(ends[0] - stamp_ns, stamp_ns - ends[1])
            if ends[1] - ends[0] <= MAX_GAP_NS and beyond <= MAX_BEYOND_NS:
                poses = self._poses[after - 1], self._poses[after]
                nearer = int(stamp_ns - ends[0] > ends[1] - stamp_ns)
                return np.asarray(poses[nearer] @ skew.now_from_then(ends, poses, nearer, stamp_ns))
        return None

    def _read_to(self, stamp_ns: int) -> None:
        stamps = self._stamps
        while len(stamps) < 2 or stamps[-2] < stamp_ns:
            try:
                stamp, pose = next(self._coming)
            except StopIteration:
                return
            except Error as error:
                return self._report(str(error))
            if not stamps or stamp > stamps[-1]:
                stamps.append(stamp)
                self._poses.append(pose)
            while len(stamps) > 2 and stamps[1] < stamp_ns - _KEPT_NS:
                stamps.popleft()
                self._poses.popleft()
