"""3D boxes: centre x, y, z, length, width, height, yaw (anticlockwise from +x), vx, vy."""

import numpy as np
from numpy.typing import ArrayLike

from fastbev.geometry import checks, poses
from fastbev.geometry.checks import Floats

BOX_VALUES = 9


def transform_boxes(boxes_in_b: ArrayLike, a_from_b: ArrayLike) -> Floats:
    """Boxes (..., 9) in another frame. They stay upright, so a tilt moves only their centres."""
    boxes = checks.vectors("boxes", boxes_in_b, BOX_VALUES).copy()
    transform = poses.rigid("a_from_b", a_from_b)
    level = transform[:2, :2]
    heading = np.stack([np.cos(boxes[..., 6]), np.sin(boxes[..., 6])], axis=-1) @ level.T
    boxes[..., :3] = boxes[..., :3] @ transform[:3, :3].T + transform[:3, 3]
    boxes[..., 6] = np.arctan2(heading[..., 1], heading[..., 0])
    boxes[..., 7:] = boxes[..., 7:] @ level.T
    return boxes


def from_old_mmdet3d(rows: ArrayLike) -> Floats:
    """Rows (..., 9) of mmdet3d before 1.0 to boxes, still in the frame that the rows were in.

    Such a row is x, y, the z of the bottom face, width, length, height, -yaw - pi/2, vx, vy.
    """
    return _swap_convention(checks.vectors("rows", rows, BOX_VALUES), lift=0.5)


def to_old_mmdet3d(boxes: ArrayLike) -> Floats:
    """The inverse of `from_old_mmdet3d`."""
    return _swap_convention(checks.vectors("boxes", boxes, BOX_VALUES), lift=-0.5)


def _swap_convention(boxes: Floats, lift: float) -> Floats:
    result = boxes[..., [0, 1, 2, 4, 3, 5, 6, 7, 8]]
    result[..., 2] += lift * boxes[..., 5]
    result[..., 6] = (np.pi / 2 - boxes[..., 6]) % (2 * np.pi) - np.pi
    return result
