"""A recording's moments as frames for a model."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from fastbev.data.frame import Frame, LoadedImages
from fastbev.data.lidar import Lidar
from fastbev.data.recordings.odometry import Trajectory
from fastbev.data.recordings.recording import Moment
from fastbev.data.recordings.stream import Sweep
from fastbev.geometry import Camera, Rig, inverse
from fastbev.geometry.checks import Floats

DRIVE = "recording"
MAX_SWEEP_SKEW_NS = 120_000_000  # a lidar at 5 Hz, its slowest, always has a sweep this near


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
