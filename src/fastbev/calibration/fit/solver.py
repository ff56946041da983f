"""Perturbations of a camera's extrinsics, which are the unknowns of a fit.

A perturbation, or delta, is eight numbers: a turn about the camera's centre in radians and a shift
in metres, both along the ego axes, then a stretch and a shear of the ground, which only a camera
placed by a homography can take.
"""

from dataclasses import replace

import numpy as np

from fastbev.calibration.mounts import mount
from fastbev.geometry import Camera, pose
from fastbev.geometry.checks import Floats

SIZE = 8
STEP = 1e-6


def cross_matrices(vectors: Floats) -> Floats:
    """(..., 3) to the matrices (..., 3, 3) that take the cross product with them."""
    return np.asarray(np.cross(np.eye(3), vectors[..., None, :]), np.float64)


def rotations(vectors: Floats) -> Floats:
    """Axes (..., 3), as long as their angles in radians, to matrices (..., 3, 3)."""
    cross = cross_matrices(vectors)
    half_turns = np.linalg.norm(vectors, axis=-1)[..., None, None] / np.pi
    return np.asarray(
        np.eye(3) + np.sinc(half_turns) * cross + np.sinc(half_turns / 2) ** 2 / 2 * cross @ cross
    )


def homographies(camera: Camera, deltas: Floats) -> Floats:
    """The camera's `ray_from_ground` (M, 3, 3) after each of the deltas (M, 8)."""
    rotation = mount(camera)[:3, :3]
    strain = np.tile(np.eye(3), (len(deltas), 1, 1))
    strain[:, :2, :2] += deltas[:, [[6, 7], [7, 6]]] * [[1, 1], [1, -1]]
    along_ego_axes = strain @ rotation @ camera.ground_homography
    along_ego_axes[:, :, 2] -= deltas[:, 3:6]
    return np.asarray(rotation.T @ rotations(-deltas[:, :3]) @ along_ego_axes)


def around(delta: Floats) -> Floats:
    """A delta, and then a small step from it in each of its numbers."""
    return np.asarray(delta + STEP * np.eye(SIZE + 1, SIZE, -1))


def perturbed(camera: Camera, delta: Floats) -> Camera:
    if not delta.any():
        return camera
    if camera.ego_from_camera is None:
        return replace(camera, ray_from_ground=homographies(camera, delta[None])[0])
    rotation, position = camera.ego_from_camera[:3, :3], camera.ego_from_camera[:3, 3]
    placed = pose(position + delta[3:6], rotations(delta[:3]) @ rotation)
    return replace(camera, ego_from_camera=placed)
