"""The cameras of one vehicle, and a rig for demonstrations, benchmarks and tests."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import SupportsIndex

from fastbev.errors import Error
from fastbev.files import PathLike
from fastbev.geometry import checks
from fastbev.geometry.camera import Camera, Footprint
from fastbev.geometry.checks import MAX_CAMERAS
from fastbev.geometry.lenses import Pinhole
from fastbev.geometry.poses import pose

# Name, position in metres, yaw in degrees and focal length in pixels.
_CAMERAS = (
    ("front", (1.7, 0.0, 1.5), 0, 1260),
    ("front_right", (1.55, -0.5, 1.5), -55, 1260),
    ("front_left", (1.55, 0.5, 1.5), 55, 1260),
    ("back", (0.0, 0.0, 1.6), 180, 810),
    ("back_left", (1.05, 0.5, 1.6), 110, 1260),
    ("back_right", (1.05, -0.5, 1.6), -110, 1260),
)


@dataclass(frozen=True, init=False)
class Rig:
    """Cameras in the order of a tensor's camera axis, and the vehicle's footprint.

    Every camera gets the rig's footprint. With none given, the rig keeps the one that its cameras
    already have, so that a rig made from part of another hides the same vehicle.
    """

    cameras: tuple[Camera, ...]
    footprint: Footprint | None

    def __init__(self, cameras: Iterable[Camera], footprint: Footprint | None = None) -> None:
        if not isinstance(cameras, Iterable):
            raise Error(f"cameras is of type {type(cameras).__name__}, expected a list of Camera")
        cameras = tuple(cameras)
        if not 1 <= len(cameras) <= MAX_CAMERAS:
            raise Error(f"the rig has {len(cameras)} cameras, expected 1 to {MAX_CAMERAS}")
        for index, camera in enumerate(cameras):
            if not isinstance(camera, Camera):
                raise Error(f"camera {index} is {checks.shown(camera)}, expected a Camera")
            if any(camera.name == earlier.name for earlier in cameras[:index]):
                raise Error(f"two cameras are named {camera.name!r}")
        if footprint is None:
            own = {camera.footprint for camera in cameras} - {None}
            if len(own) > 1:
                raise Error("the cameras have different footprints: give the rig one")
            footprint = own.pop() if own else None
        elif not isinstance(footprint, Footprint):
            raise Error(f"footprint is {checks.shown(footprint)}, expected a Footprint")
        cameras = [
            c if c.footprint == footprint else replace(c, footprint=footprint) for c in cameras
        ]
        checks.assign(self, cameras=tuple(cameras), footprint=footprint)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(camera.name for camera in self.cameras)

    def __len__(self) -> int:
        return len(self.cameras)

    def __iter__(self) -> Iterator[Camera]:
        return iter(self.cameras)

    def __contains__(self, item: object) -> bool:
        return item in self.names or item in self.cameras

    def __getitem__(self, key: str | int) -> Camera:
        if isinstance(key, str) and key in self.names:
            return self.cameras[self.names.index(key)]
        if isinstance(key, SupportsIndex) and -len(self) <= operator.index(key) < len(self):
            return self.cameras[key]
        raise Error(f"the rig has no camera {checks.shown(key)}; it has {', '.join(self.names)}")

    def map(self, change: Callable[[Camera], Camera]) -> "Rig":
        """The rig with each camera changed, as in `rig.map(lambda c: c.resize(704, 396))`."""
        return Rig(map(change, self.cameras), self.footprint)

    @staticmethod
    def load(path: PathLike) -> "Rig":
        """Reads a rig file (docs/rigs.md) and the masks that it names."""
        # Imported late because pydantic takes longer to import than the rest of fastbev.
        from fastbev.geometry import rig_file

        contents = rig_file.read(path)
        return Rig(contents.cameras, contents.footprint)

    def save(self, path: PathLike) -> None:
        """Writes a rig file that loads as an equal rig. Masks become PNG files beside it."""
        from fastbev.geometry import rig_file

        rig_file.write(path, self.cameras, self.footprint)


def builtin_rig() -> Rig:
    """Six level 1600 x 900 cameras on a car, placed as in nuScenes with rounded figures."""
    cameras = (
        Camera(name, 1600, 900, Pinhole(focal, focal, 815, 490), pose(position, yaw_deg=yaw))
        for name, position, yaw, focal in _CAMERAS
    )
    return Rig(cameras, Footprint(x=(-1.0, 3.5), y=(-0.9, 0.9)))
