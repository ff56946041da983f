"""The ego frame as a published BEVFormer has it: that of a level lidar at a fixed place.

Such a model learned in the frame of nuScenes's real lidar, which is tilted by a degree or three and
differs from car to car. So its cameras go into that frame, and its boxes come back out of it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastbev.data.frame import Frame
from fastbev.geometry import inverse, pose
from fastbev.geometry.boxes import transform_boxes
from fastbev.geometry.checks import Floats

# Any lidar further than this from the model's is another kind of mount, which it never saw.
MAX_DEGREES, MAX_METRES = 10, 0.5


def level_lidar(position: Sequence[float]) -> Floats:
    """`ego_from_lidar` with x right, y forward and z up."""
    return pose(position, np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]]))


def ego_from_level(frame: Frame, lidar_position: Sequence[float] | None) -> Floats | None:
    """None unless the model has a lidar's position, and the frame has a lidar like that one."""
    if lidar_position is None or frame.ego_from_lidar is None:
        return None
    change = frame.ego_from_lidar @ inverse(level_lidar(lidar_position))
    turned = (np.trace(change[:3, :3]) - 1) / 2 < math.cos(math.radians(MAX_DEGREES))
    moved = math.dist(frame.ego_from_lidar[:3, 3], lidar_position) > MAX_METRES
    return None if turned or moved else change


def levelled(frame: Frame, ego_from_level: Floats | None) -> Frame:
    """With its cameras and boxes in the level frame. The model reads the vehicle's own pose."""
    if ego_from_level is None:
        return frame
    change, labels = inverse(ego_from_level), frame.labels
    if labels is not None:
        labels = replace(labels, boxes=transform_boxes(labels.boxes, change))
    return replace(frame, rig=frame.rig.map(lambda camera: camera.moved(change)), labels=labels)
