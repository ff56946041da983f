"""Reading a lidar's sweep from a file, as points in the ego frame."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastbev import files
from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.geometry.checks import Floats

Points = NDArray[np.float32]  # (P, 3), finite
Lidar = Callable[[], Points]

MAX_SWEEP_BYTES = 256 << 20
NUSCENES_FLOATS = 5  # a point, in Lyft's files too

_PCD_HEADER_BYTES = 4096


@dataclass(frozen=True, eq=False)
class LidarFile:
    """A sweep that is read each time that it is called for, and not kept."""

    subject: str  # starts any message
    path: Path
    ego_from_lidar: Floats
    floats: int | None = None  # a point, in a file of bare float32

    def __call__(self) -> Points:
        with checks.about(self.subject):
            data = files.read_bytes(self.path, MAX_SWEEP_BYTES)
            with checks.about(str(self.path)):
                return in_ego(self._parse(data), self.ego_from_lidar)

    def _parse(self, data: bytes) -> NDArray[Any]:
        check_sweep_name(self.path, self.floats)
        if self.floats is None:
            return _PARSERS[self.path.suffix.lower()](data)
        if len(data) % (4 * self.floats):
            raise Error(f"{len(data)} bytes are not whole points of {self.floats} float32 each")
        return np.frombuffer(data, "<f4").reshape(-1, self.floats)


def check_sweep_name(path: Path, floats: int | None) -> None:
    described = path.suffix.lower() in _PARSERS
    if described and floats is not None:
        raise Error(f"{path.name} describes its own points, so it takes no floats")
    if not described and floats is None:
        raise Error(
            f"{path.name} is not .pcd or .npy: if it is bare float32, give the floats a point "
            "(4 in KITTI, 5 in nuScenes)"
        )


def in_ego(stored: NDArray[Any], ego_from_lidar: Floats) -> Points:
    """From rows that start with x, y and z, or records with those fields.

    Drivers mark a beam with no return by NaN or by the lidar's own origin. Those are left out.
    """
    if (names := stored.dtype.names) is not None:
        if not {"x", "y", "z"} <= set(names):
            raise Error(f"its fields are {checks.shown(list(names))}, expected x, y and z")
        stored = np.stack([stored[axis].ravel() for axis in "xyz"], axis=1)
    if stored.ndim < 2 or stored.shape[-1] < 3 or stored.dtype.kind != "f":
        raise Error(f"it holds {stored.dtype} {stored.shape}, expected floats (P, 3 or more)")
    with np.errstate(over="ignore", invalid="ignore"):
        points = stored[..., :3].reshape(-1, 3).astype(np.float64)
        moved: Points = (points @ ego_from_lidar[:3, :3].T + ego_from_lidar[:3, 3]).astype("f4")
    return np.asarray(moved[np.isfinite(moved).all(1) & points.any(1)])


def _npy(data: bytes) -> NDArray[Any]:
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except (ValueError, MemoryError) as error:
        raise Error(f"not a whole NumPy array of numbers: {error}") from None


def _pcd(data: bytes) -> NDArray[Any]:
    try:
        from pypcd4.pypcd4 import PointCloud
    except ImportError:
        raise Error("reading .pcd needs the pypcd4 package: pip install 'fastbev[label]'") from None
    if b"DATA ascii" in data[:_PCD_HEADER_BYTES]:  # pypcd4 takes only single spaces
        data = b"\n".join(b" ".join(line.split()) for line in data.splitlines())
    try:
        cloud = PointCloud.from_fileobj(io.BufferedReader(io.BytesIO(data)))
    except Exception:  # it passes on those of NumPy, pydantic, struct and lzf
        raise Error("it is damaged, or not a PCD file") from None
    points = np.atleast_1d(cloud.pc_data)
    if len(points) != cloud.metadata.points:
        raise Error(f"it holds {len(points)} of its {cloud.metadata.points} points")
    return points


_PARSERS = {".npy": _npy, ".pcd": _pcd}
