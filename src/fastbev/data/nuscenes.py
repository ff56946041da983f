"""Names and records that nuScenes's tables and mmdet3d's info files have in common."""

import math
from typing import Any

import numpy as np

from fastbev.errors import Error
from fastbev.geometry import Pinhole, checks, pose, poses
from fastbev.geometry.checks import Floats

CLASSES = (
    "car",
    "truck",
    "construction_vehicle",
    "bus",
    "trailer",
    "barrier",
    "motorcycle",
    "bicycle",
    "pedestrian",
    "traffic_cone",
)
CAMERAS = (
    "CAM_FRONT",
    "CAM_FRONT_RIGHT",
    "CAM_FRONT_LEFT",
    "CAM_BACK",
    "CAM_BACK_LEFT",
    "CAM_BACK_RIGHT",
)
LIDAR_POSITION = (0.94, 0.0, 1.84)  # in the ego frame, to within 5 cm on each car
BICYCLE_RACK = "static_object.bicycle_rack"

# None marks a category that the detection benchmark leaves out.
CLASS_OF_CATEGORY = {
    "vehicle.car": "car",
    "vehicle.truck": "truck",
    "vehicle.construction": "construction_vehicle",
    "vehicle.bus.bendy": "bus",
    "vehicle.bus.rigid": "bus",
    "vehicle.trailer": "trailer",
    "movable_object.barrier": "barrier",
    "vehicle.motorcycle": "motorcycle",
    "vehicle.bicycle": "bicycle",
    "human.pedestrian.adult": "pedestrian",
    "human.pedestrian.child": "pedestrian",
    "human.pedestrian.construction_worker": "pedestrian",
    "human.pedestrian.police_officer": "pedestrian",
    "movable_object.trafficcone": "traffic_cone",
    "animal": None,
    "human.pedestrian.personal_mobility": None,
    "human.pedestrian.stroller": None,
    "human.pedestrian.wheelchair": None,
    "movable_object.debris": None,
    "movable_object.pushable_pullable": None,
    "vehicle.emergency.ambulance": None,
    "vehicle.emergency.police": None,
    BICYCLE_RACK: None,
}


def class_indices(categories: list[str], classes: tuple[str, ...]) -> checks.Integers:
    """-1 for a category that is left out."""
    indices = []
    for category in categories:
        name = category if category in classes else CLASS_OF_CATEGORY.get(category, category)
        if name is not None and name not in classes:
            raise Error(f"unknown class {checks.shown(name)}: expected one of {', '.join(classes)}")
        indices.append(-1 if name is None else classes.index(name))
    return np.array(indices, np.int64)


def camera_order(name: str) -> tuple[int, str]:
    return CAMERAS.index(name) if name in CAMERAS else len(CAMERAS), name


def pinhole(matrix: Any) -> Pinhole:
    intrinsics = checks.finite("the camera matrix", matrix, (3, 3))
    return Pinhole(intrinsics[0, 0], intrinsics[1, 1], intrinsics[0, 2], intrinsics[1, 2])


def placed(record: dict[str, Any], prefix: str = "") -> Floats:
    quaternion = poses.normalised(record[f"{prefix}rotation"])  # as the devkit does
    return pose(record[f"{prefix}translation"], quaternion_wxyz=quaternion)


def nanoseconds(microseconds: float) -> int:
    """Lyft's have a fraction, and a float cannot hold their product with 1000."""
    whole = math.floor(microseconds)
    return whole * 1000 + round((microseconds - whole) * 1000)
