"""Where the vehicle was when a camera fired, between or just beyond a drive's frames."""

import bisect
from collections.abc import Sequence

import cv2
import numpy as np

from fastbev.errors import Error
from fastbev.geometry import inverse, pose
from fastbev.geometry.checks import Floats

MAX_SKEW_NS = 500_000_000


def now_from_then(stamps: Sequence[int], poses: Sequence[Floats], now: int, then_ns: int) -> Floats:
    """The ego frame at `then_ns` in that of frame `now`, at a steady speed and rate of turn.

    `stamps` rise, and `poses` are their `world_from_ego`.
    """
    skew = then_ns - stamps[now]
    if abs(skew) > MAX_SKEW_NS:
        raise Error(
            f"it is {skew / 1e9:.3g} s from its frame, past the limit of {MAX_SKEW_NS / 1e9} s"
        )
    if not skew:
        return np.eye(4)
    if len(stamps) < 2:
        raise Error("a drive of one frame shows no motion: give ego_from_camera, not stamp_ns")
    after = min(max(bisect.bisect_left(stamps, then_ns), 1), len(stamps) - 1)
    share = (then_ns - stamps[after - 1]) / (stamps[after] - stamps[after - 1])
    step = inverse(poses[after - 1]) @ poses[after]
    turn = cv2.Rodrigues(step[:3, :3].copy())[0]
    part = pose(share * step[:3, 3], cv2.Rodrigues(share * turn)[0])
    return np.asarray(inverse(poses[now]) @ poses[after - 1] @ part)
