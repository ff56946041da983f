"""Standard messages as bytes, for the sample bag."""

from typing import Any

import cv2
import numpy as np

from fastbev.data.bags import messages
from fastbev.geometry.checks import Floats


def serialize(encoding: str, kind: str, fields: dict[str, Any]) -> bytes:
    """Nested dictionaries as a message. Fields left out are zero, and case does not matter."""
    store, kind = messages.typestore(encoding), kind.replace("/", "/msg/")
    write = store.serialize_cdr if encoding == "cdr" else store.serialize_ros1
    return bytes(write(_message(store, kind, fields), kind))


def header(stamp_ns: int, frame: str) -> dict[str, Any]:
    return {"stamp": {"sec": stamp_ns // 10**9, "nanosec": stamp_ns % 10**9}, "frame_id": frame}


def transform(stamp_ns: int, parent: str, child: str, parent_from_child: Floats) -> dict[str, Any]:
    translation, rotation = _parts(parent_from_child)
    return {
        "header": header(stamp_ns, parent),
        "child_frame_id": child,
        "transform": {"translation": translation, "rotation": rotation},
    }


def odometry(stamp_ns: int, world: str, child: str, world_from_child: Floats) -> dict[str, Any]:
    position, orientation = _parts(world_from_child)
    return {
        "header": header(stamp_ns, world),
        "child_frame_id": child,
        "pose": {"pose": {"position": position, "orientation": orientation}},
    }


def _parts(pose: Floats) -> tuple[dict[str, float], dict[str, float]]:
    turn = cv2.Rodrigues(np.ascontiguousarray(pose[:3, :3]))[0].ravel()
    half = np.linalg.norm(turn) / 2
    quaternion = (*(turn * np.sinc(half / np.pi) / 2), np.cos(half))
    return dict(zip("xyz", pose[:3, 3], strict=True)), dict(zip("xyzw", quaternion, strict=True))


def _message(store: Any, kind: str, given: dict[str, Any]) -> Any:
    fields = store.fielddefs[kind][1]
    return store.types[kind](*(_value(store, form, given.get(n.lower())) for n, form in fields))


def _value(store: Any, form: Any, given: Any) -> Any:
    node, detail = form
    if node.name == "BASE":
        return given or ("" if detail[0] == "string" else 0)
    if node.name == "NAME":
        return _message(store, detail, given or {})
    element, length = detail
    if element[0].name == "NAME":
        return [_value(store, element, item) for item in given or ()]
    return np.asarray(np.zeros(length) if given is None else given, element[1][0]).ravel()
