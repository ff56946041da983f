"""A ROS 1 bag of a simulated drive, whose tf is a little wrong, as a tape measure leaves it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from fastbev import files
from fastbev.data.bags import composing, messages, sample_scene
from fastbev.errors import Error
from fastbev.geometry import Camera, Rig, pose
from fastbev.geometry.checks import Floats

RATE = 15
AXLE_HEIGHT = 0.3  # of base_link

_START_NS = 1_700_000_000 * 10**9
_MISTAKES = {  # in the camera's own axes: a turn in degrees, and a shift in metres
    "front": ((1.2, 0.0, -1.0), (0.02, 0.0, 0.0)),
    "left": ((-1.5, 0.8, 1.0), (-0.03, 0.01, 0.0)),
    "rear": ((1.0, -0.6, 1.2), (0.0, -0.02, 0.02)),
    "right": ((1.4, -0.5, -1.2), (0.02, 0.0, -0.02)),
}

Entry = tuple[str, str, int, dict[str, Any]]  # topic, message type, time and fields


def write_sample(path: Path, frames: int) -> None:
    """Writes the tutorial's simulated bag."""
    messages.require_rosbags()
    from rosbags.rosbag1 import Writer

    if path.suffix != ".bag":
        raise Error(f"{path} is not the name of a ROS 1 bag: end it in .bag")
    if path.exists():
        raise Error(f"{path} exists: remove it, or choose another name")
    store, connections = messages.typestore("ros1"), {}
    # The writer insists on making the file.
    with files.writing(path), files.scratch_folder(path.parent) as scratch:
        with Writer(partial := scratch / "sample.bag") as writer:
            for topic, kind, time, fields in _entries(sample_scene.true_rig(), frames):
                if topic not in connections:
                    connections[topic] = writer.add_connection(
                        topic,
                        kind.replace("/", "/msg/"),
                        typestore=store,
                        latching=int(topic == "/tf_static"),
                    )
                writer.write(connections[topic], time, composing.serialize("ros1", kind, fields))
        partial.rename(path)


def _entries(rig: Rig, frames: int) -> Iterator[Entry]:
    ego_from_base, base_from_ego = pose((0, 0, AXLE_HEIGHT)), pose((0, 0, -AXLE_HEIGHT))
    mounts = [
        composing.transform(_START_NS, "base_link", _frame(one), base_from_ego @ _measured(one))
        for one in rig
    ]
    yield "/tf_static", messages.TRANSFORMS[0], _START_NS, {"transforms": mounts}
    painting = sample_scene.paint_car_park()
    photographers = [sample_scene.photographer(camera, painting) for camera in rig]
    for index in range(frames):
        time = _START_NS + index * 10**9 // RATE
        world_from_ego = sample_scene.world_from_ego(index / RATE)
        moved = composing.odometry(time, "odom", "base_link", world_from_ego @ ego_from_base)
        yield "/odom", messages.ODOMETRY, time, moved
        for camera, photograph in zip(rig, photographers, strict=True):
            header, topic = composing.header(time, _frame(camera)), f"/camera/{camera.name}"
            info = {"header": header, **composing.camera_info(camera, camera.lens)}
            yield f"{topic}/camera_info", messages.CAMERA_INFO, time, info
            picture = cv2.cvtColor(photograph(world_from_ego), cv2.COLOR_RGB2BGR)
            jpeg = cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, 90])[1]
            image = {"header": header, "format": "bgr8; jpeg compressed bgr8", "data": jpeg}
            yield f"{topic}/image_raw/compressed", messages.COMPRESSED_IMAGE, time, image


def _frame(camera: Camera) -> str:
    return f"{camera.name}_optical_frame"


def _measured(camera: Camera) -> Floats:
    turn, shift = _MISTAKES[camera.name]
    assert camera.ego_from_camera is not None
    return camera.ego_from_camera @ pose(shift, cv2.Rodrigues(np.radians(turn))[0])
