"""A recording's moments as frames for a model, posed by a stream of odometry."""

import bisect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from fastbev.data import frame
from fastbev.data.frame import Frame, Lidar, LoadedImages
from fastbev.data.recordings.recording import Moment
from fastbev.data.stream import Poses, Sweep
from fastbev.errors import Error
from fastbev.geometry import Camera, Rig, inverse
from fastbev.geometry.checks import Floats

MAX_GAP_NS = 2 * frame.MAX_SKEW_NS  # between two poses
MAX_BEYOND_NS = 100_000_000  # past the first or last pose, or into a longer gap
_KEPT_NS = 2 * MAX_GAP_NS

DRIVE = "recording"
MAX_SWEEP_SKEW_NS = 120_000_000  # a lidar at 5 Hz, its slowest, always has a sweep this near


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
                return poses[nearer] @ frame.now_from_then(ends, poses, nearer, stamp_ns)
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


def frames_of(
    moments: Iterable[Moment],
    rig: Rig,
    trajectory: Trajectory | None,
    standing: bool = False,
    sweeps: Sequence[Sweep] = (),
) -> Iterator[tuple[Frame, bool]]:
    """Each frame, and whether its pose is known. With odometry, cameras are where they fired.

    A frame's lidar is the nearest of `sweeps` in time, which odometry moves to the frame's time.
    """
    mounts = {c.name: c.ego_from_camera for c in rig if c.ego_from_camera is not None}
    for index, moment in enumerate(moments):
        pose, fired = None, rig
        if trajectory is not None and (pose := trajectory.at(moment.stamp_ns)) is not None:
            fired = rig.map(partial(_as_fired, moment, trajectory, inverse(pose)))
        world_from_ego = np.eye(4) if pose is None else pose
        frame = Frame(
            f"{index:06d}",
            DRIVE,
            moment.stamp_ns,
            fired,
            world_from_ego,
            LoadedImages(moment.images, moment.paths),
            ego_from_mounts=mounts,
            lidar=_nearest(sweeps, moment.stamp_ns, trajectory, pose),
        )
        yield frame, standing or pose is not None


def _nearest(
    sweeps: Sequence[Sweep], stamp_ns: int, trajectory: Trajectory | None, pose: Floats | None
) -> Lidar | None:
    after = bisect.bisect_left(sweeps, stamp_ns, key=lambda sweep: sweep.stamp_ns)
    near = sweeps[max(after - 1, 0) : after + 1]
    sweep = min(near, key=lambda sweep: abs(sweep.stamp_ns - stamp_ns), default=None)
    if sweep is None or abs(sweep.stamp_ns - stamp_ns) > MAX_SWEEP_SKEW_NS:
        return None
    then = None if trajectory is None else trajectory.at(sweep.stamp_ns)
    return partial(sweep.load, np.eye(4) if pose is None or then is None else inverse(pose) @ then)


def _as_fired(
    moment: Moment, trajectory: Trajectory, ego_from_world: Floats, camera: Camera
) -> Camera:
    stamp = moment.stamps_ns.get(camera.name, moment.stamp_ns)
    then = None if stamp == moment.stamp_ns else trajectory.at(stamp)
    return camera if then is None else camera.moved(ego_from_world @ then)
