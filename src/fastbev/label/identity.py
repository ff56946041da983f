"""Enough of a drive to tell whether it is the one that a folder of labels was begun with."""

from contextlib import closing
from dataclasses import fields
from hashlib import sha256
from typing import Any

import numpy as np

from fastbev.data.drives import Drive
from fastbev.data.frame import LoadedImages


def identity(drive: Drive) -> dict[str, Any]:
    """It stays the same when the data is moved, or read on another machine."""
    with closing(drive.frames(2)) as frames:
        first, has_pose = next(frames)
        second = next(frames, (first,))[0]
    # Videos and folders of images all start at one stamp, and have no poses.
    images = first.images.paths.values() if isinstance(first.images, LoadedImages) else ()
    return {
        "name": drive.name,
        "frames": drive.count,
        "stamps_ns": [first.stamp_ns, second.stamp_ns],
        "odometry": has_pose and _digest(first.world_from_ego, second.world_from_ego),
        "bytes": sum(path.stat().st_size for path in {*drive.files, *images} if path.is_file()),
        "rig": _digest(*(getattr(c, field.name) for c in drive.rig for field in fields(c))),
    }


def _digest(*values: object) -> str:
    digest = sha256()
    for value in values:
        if not isinstance(value, np.ndarray):
            digest.update(repr(value).encode())
        else:
            rounded = value if value.dtype == bool else np.rint(value * 1e4).astype(np.int64)
            digest.update(rounded.tobytes())
    return digest.hexdigest()[:16]
