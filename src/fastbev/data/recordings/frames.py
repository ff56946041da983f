"""A recording's moments as frames for a model."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from fastbev.data.frame import Frame
from fastbev.data.recordings.odometry import Trajectory
from fastbev.data.recordings.recording import Moment
from fastbev.geometry import Camera, Rig, inverse
from fastbev.geometry.checks import Floats

DRIVE = "recording"


def frames_of(
    moments: Iterable[Moment], rig: Rig, trajectory: Trajectory | None, standing: bool = False
) -> Iterator[tuple[Frame, bool]]:
    """Each frame, and whether its pose is known. With odometry, cameras are where they fired."""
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
            moment.images,
            ego_from_mounts=mounts,
        )
        yield frame, standing or pose is not None


def _as_fired(
    moment: Moment, trajectory: Trajectory, ego_from_world: Floats, camera: Camera
) -> Camera:
    stamp = moment.stamps_ns.get(camera.name, moment.stamp_ns)
    then = None if stamp == moment.stamp_ns else trajectory.at(stamp)
    return camera if then is None else camera.moved(ego_from_world @ then)
