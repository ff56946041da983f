"""Small bags of every kind, written by rosbags."""

from importlib.util import find_spec

import numpy as np
import pytest

from fastbev.data.bags import composing, image_streams, messages
from fastbev.errors import Error

needs_rosbags = pytest.mark.skipif(find_spec("rosbags") is None, reason="needs rosbags")

SECOND = 10**9
START = 1_700_000_000 * SECOND
KINDS = [
    *("ros1", "ros1-bz2", "ros1-lz4"),
    *("sqlite3", "sqlite3-message", "sqlite3-file"),
    *("mcap", "mcap-storage", "mcap-message", "mcap-file"),
]


def write_bag(folder, entries, kind="ros1", name="drive"):
    """Entries are (topic, message type, recording time, fields)."""
    from rosbags import rosbag1, rosbag2

    storage, _, packing = kind.upper().partition("-")
    encoding = "ros1" if storage == "ROS1" else "cdr"
    if storage == "ROS1":
        writer = rosbag1.Writer(path := folder / f"{name}.bag")
        writer.chunk_threshold = 20_000
        if packing:
            writer.set_compression(rosbag1.Writer.CompressionFormat[packing])
    else:
        plugin = rosbag2.StoragePlugin[storage]
        writer = rosbag2.Writer(path := folder / name, version=9, storage_plugin=plugin)
        if packing:
            writer.set_compression(rosbag2.CompressionMode[packing], rosbag2.CompressionFormat.ZSTD)
    connections, store = {}, messages.typestore(encoding)
    with writer:
        for topic, type_, time, fields in entries:
            if topic not in connections:
                named = type_.replace("/", "/msg/")
                connections[topic] = writer.add_connection(topic, named, typestore=store)
            writer.write(connections[topic], time, composing.serialize(encoding, type_, fields))
    return path


def image(pixels, encoding="rgb8", topic="/front/image_raw", stamp=START, time=START, **more):
    fields = {
        "header": composing.header(stamp, "front"),
        "height": pixels.shape[0],
        "width": pixels.shape[1],
        "encoding": encoding,
        "step": pixels[0].nbytes,
        "data": np.frombuffer(pixels.tobytes(), np.uint8),
    }
    return topic, messages.IMAGE, time, fields | more


def compressed(data, format_, topic="/front/image_raw/compressed"):
    fields = {"header": composing.header(START, "front"), "format": format_}
    return topic, messages.COMPRESSED_IMAGE, START, fields | {"data": np.frombuffer(data, np.uint8)}


def camera_info(topic="/front/camera_info", frame="front", **more):
    fields = {
        "header": composing.header(START, frame),
        "width": 64,
        "height": 48,
        "distortion_model": "plumb_bob",
        "d": [-0.2, 0.05, 0.001, -0.002, 0],
        "k": [50, 0, 31, 0, 52, 24, 0, 0, 1],
        "r": np.eye(3),
        "p": [40, 0, 30, 0, 0, 41, 23, 0, 0, 0, 1, 0],
    }
    return topic, messages.CAMERA_INFO, START, fields | more


def tf(parent, child, parent_from_child, topic="/tf_static", stamp=START):
    one = composing.transform(stamp, parent, child, parent_from_child)
    return topic, messages.TRANSFORMS[0], stamp, {"transforms": [one]}


def odom(world_from_child, stamp=START, topic="/odom", child="base_link"):
    fields = composing.odometry(stamp, "odom", child, world_from_child)
    return topic, messages.ODOMETRY, stamp, fields


def noise(index, shape=(48, 64, 3)):
    return np.random.default_rng(index).integers(0, 256, shape, np.uint8)


def drive(indices):
    """Image i is `noise(i)`, taken at i seconds and recorded a little later."""
    return [image(noise(i), stamp=START + i * SECOND, time=START + i * SECOND + 7) for i in indices]


def read_drive(path):
    """The indices of the images, each checked, and the message that ended them."""
    indices = []
    try:
        for shot in image_streams(path)["/front/image_raw"].shots():
            index, rest = divmod(shot.stamp_ns - START, SECOND)
            assert rest == 0
            assert np.array_equal(shot.load(), noise(index))
            indices.append(index)
    except Error as error:
        return indices, str(error)
    return indices, None
