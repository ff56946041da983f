"""A camera as a Calibration holds it. A Rig of these gives the twins of the live plans."""

from dataclasses import dataclass, field, fields, replace

import numpy as np
from numpy.typing import ArrayLike

from fastbev.geometry import Camera, Lens
from fastbev.geometry.checks import Bools, Floats


@dataclass(frozen=True, eq=False)
class LiveCamera(Camera):
    """A camera's lens, size and mask between any two matrices, which replace its pose and focus."""

    ray_from_ego: Floats = field(kw_only=True)  # (3, 4)
    intrinsics: Floats = field(kw_only=True)  # (2, 3), from the lens's plane to pixels

    @staticmethod
    def of(
        camera: Camera, ray_from_ego: ArrayLike | None = None, intrinsics: ArrayLike | None = None
    ) -> "LiveCamera":
        """A matrix that is left out is the camera's own."""
        if not isinstance(camera, LiveCamera):
            origin = camera.rays_to(np.zeros(3))
            axes = np.diag([1.0, 1.0, camera.ego_from_camera is not None])
            lens, (x, y) = camera.lens, np.where(camera.mirror, -1, 1)
            camera = LiveCamera(
                **{each.name: getattr(camera, each.name) for each in fields(camera)},
                ray_from_ego=np.column_stack([(camera.rays_to(axes) - origin).T, origin]),
                intrinsics=np.array([[x * lens.fx, 0, lens.cx], [0, y * lens.fy, lens.cy]]),
            )
        if ray_from_ego is not None:
            camera = replace(camera, ray_from_ego=np.asarray(ray_from_ego, np.float64)[:3])
        if intrinsics is not None:
            camera = replace(camera, intrinsics=np.asarray(intrinsics, np.float64)[:2])
        return camera

    def rays_to(self, points_in_ego: ArrayLike) -> Floats:
        return _applied(self.ray_from_ego, np.asarray(points_in_ego))

    def project(self, points_in_ego: ArrayLike) -> tuple[Floats, Bools]:
        points = np.asarray(points_in_ego, np.float64)
        plane, valid = self._unit_lens.project(self.rays_to(points))
        pixels = _applied(self.intrinsics, plane)
        return pixels, np.asarray(valid & self.shows(pixels) & self._in_the_open(points))

    def unproject(self, pixels: Floats, depths: Floats) -> tuple[Floats, Bools]:
        """Pixels (h, w, 2) at D depths to ego points (D, h, w, 3), and which pixels have a ray."""
        rays, valid = self._unit_lens.rays(_undone(self.intrinsics, pixels))
        if self.lens.model == "pinhole":
            rays[valid] /= rays[valid][:, 2:]
        return _undone(self.ray_from_ego, np.multiply.outer(depths, rays)), valid

    @property
    def _unit_lens(self) -> Lens:
        return replace(self.lens, fx=1, fy=1, cx=0, cy=0)


def _applied(affine: Floats, points: Floats) -> Floats:
    return np.asarray(points @ affine[:, :-1].T + affine[:, -1])


def _undone(affine: Floats, points: Floats) -> Floats:
    return np.asarray((points - affine[:, -1]) @ np.linalg.inv(affine[:, :-1]).T)
