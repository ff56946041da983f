"""The moments of a recording that a rig is judged by, with the vehicle's motion during each."""

from collections.abc import Callable
from contextlib import closing, suppress

from fastbev.calibration.bodywork import Bodywork, stands
from fastbev.data.recordings import Moment, Recording
from fastbev.data.recordings.odometry import Trajectory
from fastbev.data.recordings.stream import Poses
from fastbev.errors import Error
from fastbev.geometry import Rig, inverse
from fastbev.geometry.checks import Floats

SYNCHRONISED_NS = 2_000_000
_LATER = 0.2  # seconds, in which even a creeping vehicle shows its motion
_MOST_SEARCHED = 200  # moments, for bodywork


class UnknownMotion(Error):
    """The cameras fired at different times, and the vehicle moved by an unknown amount."""


def motions_of(
    recording: Recording, moment: Moment, at: float, odometry: str | None = None
) -> dict[str, Floats]:
    """`ego_now_from_ego_then` by camera, for the moment that is `at` seconds in."""
    source = recording.poses(odometry) if odometry else None
    stamps = moment.stamps_ns
    skew = max(stamps.values()) - min(stamps.values())
    if skew <= SYNCHRONISED_NS:
        return dict(moment.motions)
    lack = "the recording has no odometry for that time"
    try:
        source = source or recording.poses(None)
    except Error as error:
        lack = str(error)
    if source is not None:
        trajectory = Trajectory(source(), recording.report)
        poses = {
            name: trajectory.at(stamps[name]) for name in sorted(stamps, key=stamps.__getitem__)
        }
        known = {name: pose for name, pose in poses.items() if pose is not None}
        if len(known) == len(poses) and (now := trajectory.at(moment.stamp_ns)) is not None:
            return {name: inverse(now) @ then for name, then in known.items()}
    if _is_at_rest(recording, moment, at):
        return {}
    raise UnknownMotion(
        f"the cameras fired up to {skew / 1e6:.0f} ms apart, the images do not show the vehicle at "
        f"rest, and {lack}"
    )


def _is_at_rest(recording: Recording, moment: Moment, at: float) -> bool:
    step = max(_LATER, 1 / recording.rate)
    for seconds in (at + step, max(at - step, 0), at + 1 / recording.rate):
        with suppress(Error):  # past the end
            if (other := recording.moment(seconds)).stamp_ns != moment.stamp_ns:
                return stands(recording.rig, moment.images, other.images)
    return False


def with_bodywork_masked(recording: Recording, at: float, odometry: str | None = None) -> Rig:
    """The rig, masked where the images stand still while the vehicle drives on from `at`."""
    if recording.still:
        return recording.rig
    source: Callable[[], Poses] | None = None
    with suppress(Error):  # the images tell of motion too
        source = recording.poses(odometry)
    trajectory = None if source is None else Trajectory(source(), recording.report)
    bodywork, until = Bodywork(recording.rig), _MOST_SEARCHED
    # Damage is reported only where it is in the way of the moments that are fitted.
    with suppress(Error), closing(recording.moments(at, _MOST_SEARCHED)) as moments:
        for count, moment in enumerate(moments, 1):
            bodywork.add(moment.images, trajectory.at(moment.stamp_ns) if trajectory else None)
            until = min(until, 2 * count) if bodywork.moved else until
            if count >= until:
                break
    return bodywork.masked_rig() if bodywork.moved else recording.rig
