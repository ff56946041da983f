"""Results as an MCAP file of standard ROS 2 messages. docs/runtime.md lists the topics."""

import math
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
from mcap.writer import Writer

from fastbev import files
from fastbev.calibration.mounts import mount
from fastbev.data.bags import composing, messages
from fastbev.draw.boxes import VELOCITY_SECONDS, class_color
from fastbev.errors import Error
from fastbev.geometry import Camera, Fisheye
from fastbev.runtime.snapshots import Legend, Objects, Picturing, Snapshot, timed

WORLD, EGO = "map", "base_link"

_DETECTIONS, _MARKERS = "vision_msgs/Detection3DArray", "visualization_msgs/MarkerArray"
_DIAGNOSTICS = "diagnostic_msgs/DiagnosticArray"
_CUBE, _LINE_LIST, _TEXT, _DELETE_ALL = 1, 5, 9, 3
_LEVELS = {"ok": 0, "degraded": 1, "failed": 2}
_CHUNK_BYTES = 4 << 20
_UPRIGHT = {"w": 1.0}
# So that `ros2 bag play` latches it: reliable and transient local, with no deadlines.
_LATCHED = (
    "- {history: 1, depth: 1, reliability: 1, durability: 1, deadline: {sec: 0, nsec: 0}, "
    "lifespan: {sec: 0, nsec: 0}, liveliness: 1, liveliness_lease_duration: {sec: 0, nsec: 0}, "
    "avoid_ros_namespace_conventions: false}"
)

Fields = dict[str, Any]
Message = tuple[str, str, Fields]  # topic, type and fields


def write_mcap(
    path: files.PathLike, snapshots: Iterable[Snapshot], legend: Legend, images: bool
) -> None:
    with files.replacing(path) as partial, open(partial, "wb") as file:
        writer, composer = Writer(file, chunk_size=_CHUNK_BYTES), _Composer(legend, images)
        writer.start(profile="ros2", library="fastbev")

        @cache
        def schema(kind: str) -> int:
            name = kind.replace("/", "/msg/")
            text, _ = messages.typestore("cdr").generate_msgdef(name, ros_version=2)
            return int(writer.register_schema(name, "ros2msg", text.encode()))

        @cache
        def channel(topic: str, kind: str) -> int:
            qos = {"offered_qos_profiles": _LATCHED if topic == "/tf_static" else ""}
            return writer.register_channel(topic, "cdr", schema(kind), qos)

        for stamp, snapshot in timed(snapshots):
            if stamp >= 2**31 * 10**9:
                raise Error(f"frame {snapshot.frame.name!r} is dated past 2038, where ROS 2 ends")
            for topic, kind, fields in composer.messages(stamp, snapshot):
                data = composing.serialize("cdr", kind, fields)
                writer.add_message(channel(topic, kind), stamp, data, stamp)
        writer.finish()  # type: ignore[no-untyped-call]


class _Names(dict[str, str]):
    """People's names as words that ROS allows in a topic, each different."""

    def __missing__(self, name: str) -> str:
        word = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
        word = word if word[:1].isalpha() else f"n{word}"
        while word in self.values():
            word += f"_{len(self)}"
        return self.setdefault(name, word)


class _Composer:
    def __init__(self, legend: Legend, images: bool) -> None:
        self._legend, self._images, self._first = legend, images, True
        self._picturing = Picturing(distortion=True)
        self._cameras, self._layers = _Names(), _Names()

    def messages(self, stamp: int, snapshot: Snapshot) -> Iterator[Message]:
        """Transforms come first, since a viewer places only what it has one for."""
        header, frame = composing.header(stamp, EGO), snapshot.frame
        if self._first:  # which tells other programs that base_link is on the ground
            ground = composing.transform(stamp, EGO, "base_footprint", np.eye(4))
            yield "/tf_static", messages.TRANSFORMS[0], {"transforms": [ground]}
            self._first = False
        # The cameras are not static: each is where it fired, and drives differ.
        poses = [(WORLD, EGO, frame.world_from_ego)] * snapshot.has_pose
        poses += [(EGO, self._optical_frame(camera), mount(camera)) for camera in frame.rig]
        moved = [composing.transform(stamp, *each) for each in poses]
        yield "/tf", messages.TRANSFORMS[0], {"transforms": moved}
        for camera in frame.rig:
            yield from self._camera(stamp, snapshot, camera)
        for name, objects in ("detections", snapshot.detections), ("tracks", snapshot.tracks):
            if objects is not None:
                found = list(self._detections(header, objects))
                yield f"/fastbev/{name}", _DETECTIONS, {"header": header, "detections": found}
        yield "/fastbev/markers", _MARKERS, {"markers": list(self._markers(header, snapshot))}
        for index, name in enumerate(self._legend.map_classes):
            topic = f"/fastbev/map/{self._layers[name]}"
            yield topic, "nav_msgs/OccupancyGrid", self._grid(header, snapshot, index)
        facts = snapshot.facts | {"warning": self._legend.caption}
        status = {
            "level": _LEVELS[snapshot.status],
            "name": "fastbev",
            "message": snapshot.message or snapshot.status,
            "values": [{"key": key, "value": value} for key, value in facts.items()],
        }
        yield "/diagnostics", _DIAGNOSTICS, {"header": header, "status": [status]}

    def _optical_frame(self, camera: Camera) -> str:
        return f"{self._cameras[camera.name]}_optical_frame"

    def _camera(self, stamp: int, snapshot: Snapshot, camera: Camera) -> Iterator[Message]:
        if not (self._images or self._picturing.is_exact(camera)):
            return  # an ideal lens would be wrong for the user's own images
        topic, lens = f"/camera/{self._cameras[camera.name]}", self._picturing.lens(camera)
        header = composing.header(stamp, self._optical_frame(camera))
        info = {"header": header, **composing.camera_info(camera, lens)}
        yield f"{topic}/camera_info", messages.CAMERA_INFO, info
        if isinstance(lens, Fisheye):  # Foxglove has another name for the same model
            renamed = info | {"distortion_model": "kannala_brandt"}
            yield f"{topic}/foxglove/camera_info", messages.CAMERA_INFO, renamed
        if self._images and (jpeg := self._picturing.jpeg(snapshot.frame, camera)):
            image = {"header": header, "format": "jpeg", "data": np.frombuffer(jpeg, np.uint8)}
            yield f"{topic}/image/compressed", messages.COMPRESSED_IMAGE, image

    def _detections(self, header: Fields, objects: Objects) -> Iterator[Fields]:
        columns = objects.boxes, objects.scores, objects.labels, objects.tracks
        for box, score, label, track, sigma in _rows(*columns, objects.position_sigma):
            covariance = np.zeros(36)
            covariance[0] = covariance[7] = sigma**2
            centre = _pose(box)
            result = {
                "hypothesis": {"class_id": self._legend.classes[label], "score": score},
                "pose": {"pose": centre, "covariance": covariance},
            }
            yield {
                "header": header,
                "results": [result],
                "bbox": {"center": centre, "size": _xyz(*box[3:6])},
                "id": str(track) if track >= 0 else "",
            }

    def _markers(self, header: Fields, snapshot: Snapshot) -> Iterator[Fields]:
        """What Foxglove and RViz draw with no plug-in."""

        def marker(space: str, number: int, kind: int, color: Fields, **more: Any) -> Fields:
            return dict(header=header, ns=space, id=number, type=kind, color=color, **more)

        def text(space: str, number: int, words: str, x: float, y: float, z: float) -> Fields:
            place = {"position": _xyz(x, y, z), "orientation": _UPRIGHT}
            return marker(space, number, _TEXT, white, pose=place, scale={"z": 0.5}, text=words)

        # With no namespace, or Foxglove would clear only that one.
        yield {"header": header, "action": _DELETE_ALL}
        found, classes, white = snapshot.drawn, self._legend.classes, _rgba((255, 255, 255), 1)
        rows = _rows(found.boxes, found.labels, found.coasting)
        titles, ends = found.titles(classes), []
        for number, (box, label, coasting) in enumerate(rows):
            x, y, z, length, _, height, yaw, vx, vy = box
            color = _rgba(class_color(label), 0.15 if coasting else 0.45)
            space = "coasting" if coasting else f"boxes/{classes[label]}"
            yield marker(space, number, _CUBE, color, pose=_pose(box), scale=_xyz(*box[3:6]))
            yield text("labels", number, titles[number], x, y, z + height / 2 + 0.4)
            ends += [(x, y, z), (x + length / 2 * math.cos(yaw), y + length / 2 * math.sin(yaw), z)]
            if not math.isnan(vx + vy):
                ends += [(x, y, z), (x + vx * VELOCITY_SECONDS, y + vy * VELOCITY_SECONDS, z)]
        if ends:
            lines = {"pose": {"orientation": _UPRIGHT}, "points": [_xyz(*end) for end in ends]}
            yield marker("motion", 0, _LINE_LIST, white, scale={"x": 0.08}, **lines)
        state = f"{snapshot.status.upper()}. " * (snapshot.status != "ok")
        if caption := f"{state}{self._legend.caption}".strip():
            yield text("caption", 0, caption, 0, 0, 4)

    def _grid(self, header: Fields, snapshot: Snapshot, index: int) -> Fields:
        """Its columns run along x and its rows along y, as ours do."""
        grid = self._legend.grid
        _, rows, columns = grid.shape
        origin = {"position": _xyz(grid.x[0], grid.y[0], 0), "orientation": _UPRIGHT}
        info = {"resolution": grid.cell, "width": columns, "height": rows, "origin": origin}
        cells = np.full(rows * columns, -1) if snapshot.layers is None else snapshot.layers[index]
        return {"header": header, "info": info | {"map_load_time": header["stamp"]}, "data": cells}


def _rows(*columns: Any) -> Iterator[Any]:
    return zip(*(column.tolist() for column in columns), strict=True)


def _xyz(x: float, y: float, z: float) -> Fields:
    return {"x": x, "y": y, "z": z}


def _pose(box: list[float]) -> Fields:
    turn = {"z": math.sin(box[6] / 2), "w": math.cos(box[6] / 2)}
    return {"position": _xyz(*box[:3]), "orientation": turn}


def _rgba(color: tuple[int, int, int], alpha: float) -> Fields:
    return {"r": color[0] / 255, "g": color[1] / 255, "b": color[2] / 255, "a": alpha}
