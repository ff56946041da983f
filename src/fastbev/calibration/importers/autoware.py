"""Autoware's sensor kits: links by parent and child, in metres and radians. They hold no lenses."""

import math
import re
from collections.abc import Mapping
from functools import partial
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
    Mount,
    aimed,
    body_pose,
    fixed,
)
from fastbev.calibration.importers.ros import camera_of_frame
from fastbev.calibration.mounts import aim
from fastbev.errors import Error
from fastbev.geometry.checks import Floats

_ANGLES = ("roll", "pitch", "yaw")
# Read with x forward, an optical frame is level, and rolled by 90 degrees plus its own pitch.
_LEVEL_DEGREES, _UPRIGHT_DEGREES, _UPSIDE_DOWN_DEGREES = 45, 45, 170
_AS_BODY = aimed(0, 0, 0, 0, 0, 0)
_CAMERA = re.compile(r"(?i).*(camera_link|optical(_link|_frame)?)")


def recognises(document: Node) -> bool:
    children = (child for _, parent in document.entries() for _, child in parent.entries())
    return any("x" in child and "yaw" in child for child in children)


def read(document: Node, path: Path, answers: Answers) -> Contents:
    contents, cameras = Contents(), {}
    for parent, children in document.entries():
        for child, entry in children.entries():
            contents.links[_base(child)] = _link(parent, entry, path, answers)
            name, optical = camera_of_frame(child), "optical" in child.lower()
            if _CAMERA.fullmatch(child) and (optical or name not in cameras):
                turn = partial(_link_from_camera, child, contents.links, answers)
                mount = fixed(_base(child), np.eye(4)) if optical else Mount(_base(child), turn)
                cameras[name] = Draft(name, path, mount=mount)
    contents.drafts = list(cameras.values())
    return contents


def _base(link: str) -> Base:
    if link.lower() == "base_link":  # Autoware has it on the ground under the rear axle
        return EGO
    return Base(link.lower(), Kind.SENSOR, hint="or instead add sensors_calibration.yaml")


def _link(parent: str, entry: Node, path: Path, answers: Answers) -> Link:
    try:
        angles = entry.pick(*_ANGLES)
        for key, angle in zip(_ANGLES, angles, strict=True):
            if abs(angle) > 2 * math.pi + 0.01:
                problem = f"{entry.place}.{key} is {angle:g}, but Autoware's angles are radians"
                answers.note(f"{problem}: that link is unused, and the others are read as radians")
                raise Error(problem)
        placed = body_pose(*entry.pick("x", "y", "z"), *map(math.degrees, angles))
    except Error as error:
        return Link(_base(parent), np.eye(4), f"{path}: {error}")
    return Link(_base(parent), placed)


def _link_from_camera(link: str, links: Mapping[Base, Link], answers: Answers) -> Floats:
    """A camera_link should have x along the optical axis, but some have the optical axes."""
    roll, axes = _roll(_base(link), links), answers.take("axes")
    if roll <= _UPRIGHT_DEGREES:
        return _AS_BODY
    # Optical axes that look straight down read as upside down, unless the kit shows its habit.
    upside_down = roll >= _UPSIDE_DOWN_DEGREES and any(
        base.name.endswith("camera_link") and _roll(base, links) <= _UPRIGHT_DEGREES
        for base, each in links.items()
        if not each.problem
    )
    if axes is None and not upside_down:
        answers.ask(
            f"its camera_link is rolled by {roll:.0f} degrees, so give that link's axes: optical "
            "if z is where the camera looks, or body if x is and the camera is rolled so",
            "--axes AXES",
            camera=camera_of_frame(link),
        )
    return np.eye(4) if axes == "optical" else _AS_BODY


def _roll(base: Base, links: Mapping[Base, Link]) -> float:
    """In degrees either way, with x forward. It is 0 for a link that points steeply."""
    kit_from_link = np.eye(4)
    for _ in links:
        if base in links and base != EGO:
            base, kit_from_link = links[base].parent, links[base].parent_from_child @ kit_from_link
    roll, pitch, _ = aim(kit_from_link @ _AS_BODY)
    return abs(roll) if abs(pitch) <= _LEVEL_DEGREES else 0.0
