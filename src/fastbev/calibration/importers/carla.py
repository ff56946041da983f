"""CARLA's sensor lists, in metres and degrees.

A `spawn_point`, as the ROS bridge and CARLA's own ROS 2 examples have it, is right-handed like our
frames. The leaderboard's flat entries are in CARLA's left-handed frame: y right, positive pitch up.
"""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from fastbev.calibration.importers.answers import Answers, listed
from fastbev.calibration.importers.documents import Node, as_size
from fastbev.calibration.importers.drafts import (
    EGO,
    Base,
    Contents,
    Draft,
    Kind,
    Mount,
    Size,
    aimed,
    attempted,
)
from fastbev.errors import Error
from fastbev.geometry import Lens, Pinhole
from fastbev.geometry.checks import Floats

_DEFAULT_WIDTH, _DEFAULT_HEIGHT, _DEFAULT_FOV = 800, 600, 90
_NO_DISTORTION = {"lens_k": -1.0, "lens_kcube": 0.0}
_PLACE = ("x", "y", "z", "roll", "pitch", "yaw")
_WORLD = "the world"


def recognises(document: Node) -> bool:
    return any(_type(entry).startswith(("sensor.", "vehicle.")) for entry in _children(document))


def read(document: Node, path: Path, answers: Answers) -> Contents:
    owners: dict[str, list[Draft]] = {}
    for owner, entry in _cameras(document, _WORLD if "objects" in document else "the vehicle"):
        make = partial(_draft, entry, owner, path, answers)
        draft = attempted(entry.text("id") or entry.place, path, make)
        draft.optional = not _type(entry).startswith("sensor.camera.rgb")
        owners.setdefault(owner, []).append(draft)
    chosen = answers.take("vehicle")
    if chosen is None and len(owners) > 1:
        answers.ask(f"{path} has cameras on {listed(owners)}: choose one", "--vehicle ID")
    elif chosen is not None and chosen not in owners:
        raise Error(f"it has no cameras on {chosen!r}, only on {listed(owners or ['nothing'])}")
    return Contents(owners[chosen] if chosen else next(iter(owners.values()), []))


def _draft(entry: Node, owner: str, path: Path, answers: Answers) -> Draft:
    if not (name := entry.text("id")):
        raise Error(f"missing key '{entry.place}.id'")
    settings = entry.get("attributes") or entry
    width = settings.number("width", settings.number("image_size_x", _DEFAULT_WIDTH))
    height = settings.number("height", settings.number("image_size_y", _DEFAULT_HEIGHT))
    size = as_size(entry.place, width, height)
    base = Base("the map's origin", Kind.SENSOR, path) if owner == _WORLD else EGO
    mount = Mount(base, partial(_pose, entry, path, answers))
    return Draft(name, path, partial(_lens, entry, settings, size, answers), size, mount)


def _type(entry: Node) -> str:
    return entry.text("type").lower()


def _children(node: Node) -> list[Node]:
    return (node.get("objects", "sensors") or node).items()


def _cameras(node: Node, owner: str) -> Iterator[tuple[str, Node]]:
    for entry in _children(node):
        if _type(entry).startswith("sensor.camera."):
            yield owner, entry
        elif _type(entry).startswith("vehicle."):
            yield from _cameras(entry, entry.text("id") or entry.place)


def _lens(entry: Node, settings: Node, size: Size, answers: Answers, name: str) -> Lens:
    bent = [key for key, plain in _NO_DISTORTION.items() if settings.number(key, plain) != plain]
    if bent or "fisheye" in _type(entry) or "wide_angle" in _type(entry):
        cause = f"sets {bent[0]}" if bent else f"is a {_type(entry)}"
        raise Error(f"{name} {cause}, whose distortion no lens here reproduces")
    fov = settings.number("fov", _DEFAULT_FOV)
    if not 0 < fov < 180:
        raise Error(f"{settings.place}.fov is {fov:g}, expected degrees between 0 and 180")
    width, height = size
    if "fov" not in settings:
        answers.note(f"{name} has no fov, so it has CARLA's default of {fov:g} degrees")
    if "width" not in settings and "image_size_x" not in settings:
        answers.note(f"{name} has no image_size_x, so it has CARLA's default of {width} pixels")
    focal = width / 2 / math.tan(math.radians(fov) / 2)
    return Pinhole(focal, focal, (width - 1) / 2, (height - 1) / 2)


def _pose(entry: Node, path: Path, answers: Answers) -> Floats:
    if point := entry.get("spawn_point"):
        return aimed(*point.pick(*_PLACE[:3]), *(point.number(key, 0) for key in _PLACE[3:]))
    if "x" not in entry:
        raise Error(f"missing key '{entry.place}.spawn_point'")
    right = np.array([*entry.pick(*_PLACE[:3]), *(entry.number(key, 0) for key in _PLACE[3:])])
    left = right * (1, -1, 1, 1, -1, -1)
    handed = "left" if "width" in entry else answers.take("handed")
    if handed is None and not np.array_equal(left, right):
        answers.ask(
            f"{path} is neither a ROS bridge's list nor the leaderboard's, so give the hand: left "
            "if y points right as in CARLA, or right if y points left as in ROS",
            "--handed HAND",
        )
    return aimed(*(left if handed == "left" else right))
