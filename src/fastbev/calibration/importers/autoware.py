"""Autoware's sensor kits: links by parent and child, in metres and radians. They hold no lenses."""

import math
import re
from pathlib import Path

import numpy as np

from fastbev.calibration.importers.answers import Answers
from fastbev.calibration.importers.documents import Node
from fastbev.calibration.importers.drafts import (
    EGO,
    Base,
    Contents,
    Draft,
    Kind,
    Link,
    aimed,
    body_pose,
    fixed,
)
from fastbev.calibration.importers.ros import camera_of_frame
from fastbev.errors import Error

_ANGLES = ("roll", "pitch", "yaw")
_CAMERA = re.compile(r"(?i).*(camera_link|optical(_link|_frame)?)")


def recognises(document: Node) -> bool:
    children = (child for _, parent in document.entries() for _, child in parent.entries())
    return any("x" in child and "yaw" in child for child in children)


def read(document: Node, path: Path, answers: Answers) -> Contents:
    contents, cameras = Contents(), {}
    for parent, children in document.entries():
        for child, entry in children.entries():
            values = _values(entry)
            contents.links[_base(child)] = Link(_base(parent), body_pose(*values))
            name, optical = camera_of_frame(child), "optical" in child.lower()
            if _CAMERA.fullmatch(child) and (optical or name not in cameras):
                # A camera_link has x along the optical axis.
                turn = np.eye(4) if optical else aimed(0, 0, 0, 0, 0, 0)
                cameras[name] = Draft(name, path, mount=fixed(_base(child), turn))
    contents.drafts = list(cameras.values())
    return contents


def _base(link: str) -> Base:
    if link.lower() == "base_link":  # Autoware has it on the ground under the rear axle
        return EGO
    return Base(link.lower(), Kind.SENSOR, hint="or instead add sensors_calibration.yaml")


def _values(entry: Node) -> list[float]:
    angles = entry.pick(*_ANGLES)
    for key, angle in zip(_ANGLES, angles, strict=True):
        if abs(angle) > 2 * math.pi + 0.01:
            raise Error(f"{entry.place}.{key} is {angle:g}, but Autoware's angles are radians")
    return [*entry.pick("x", "y", "z"), *map(math.degrees, angles)]
