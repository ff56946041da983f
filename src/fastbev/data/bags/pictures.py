"""The images of a bag."""

import contextlib
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev.data import images
from fastbev.data.bags import messages
from fastbev.data.bags.bag import Bag, open_bag
from fastbev.data.bags.container import Topic
from fastbev.data.stream import Capture, Content, Progress, Stream
from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.geometry.checks import MAX_SIDE

# OpenCV names a Bayer pattern by the second row's second and third pixels, and ROS by the first.
_BAYER = {
    "rggb": cv2.COLOR_BayerBG2RGB,
    "bggr": cv2.COLOR_BayerRG2RGB,
    "gbrg": cv2.COLOR_BayerGR2RGB,
    "grbg": cv2.COLOR_BayerGB2RGB,
}
_COLORS: dict[str, tuple[int, int | None]] = {
    "rgb": (3, None),
    "rgba": (4, None),
    "bgr": (3, cv2.COLOR_BGR2RGB),
    "bgra": (4, cv2.COLOR_BGRA2RGBA),
    "rgbx": (4, cv2.COLOR_RGBA2RGB),
    "bgrx": (4, cv2.COLOR_BGRA2RGB),
    "mono": (1, None),
} | {f"bayer_{pattern}": (1, code) for pattern, code in _BAYER.items()}
# Bytes a value, values a pixel, and the conversion.
_RAW: dict[str, tuple[int, int, int | None]] = {
    **{name: (1, *_COLORS[name]) for name in ("rgba", "bgra", "rgbx", "bgrx")},
    **{f"{name}8": (1, *rest) for name, rest in _COLORS.items()},
    **{f"{name}16": (2, *rest) for name, rest in _COLORS.items()},
    **dict.fromkeys(("yuv422", "uyvy"), (1, 2, cv2.COLOR_YUV2RGB_UYVY)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), (1, 2, cv2.COLOR_YUV2RGB_YUY2)),
    "nv12": (1, 1, cv2.COLOR_YUV2RGB_NV12),
    "nv21": (1, 1, cv2.COLOR_YUV2RGB_NV21),
    "8uc1": (1, 1, None),
}
# A codec or an encoder, as in "h265", "libx264" and "hevc_nvenc".
_CODECS = {"h264": re.compile(r"[hx]\.?264|avc"), "hevc": re.compile(r"[hx]\.?265|hevc")}
_DEPTH = ("16uc1", "32fc1")
_OTHER_IMAGES = ("Image", "CompressedVideo", "FFMPEGPacket", "theora_image_transport/Packet")
_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG"
_MAX_PIXELS = 1 << 26  # of a compressed image that is decoded before its camera is known


def image_streams(path: Path, progress: Progress | None = None) -> dict[str, Stream]:
    """Every image topic's stream. One that cannot be decoded says why when it is started."""
    bag = open_bag(path, progress)
    streams = {
        topic.name: Stream(topic.name, 0, partial(_refuse, topic))
        for topic in bag.topics
        if is_camera(topic)
    }
    for topic in bag.of_kind(*messages.PICTURES):
        count, shots = len(bag.index(topic)), partial(_shots, bag, topic)
        lossy = False
        with contextlib.suppress(Error):  # its shots say why
            lossy = topic.kind != messages.IMAGE and bool(_codec(topic, first_image(bag, topic)))
        streams[topic.name] = Stream(
            topic.name, count, shots, lag_ns=bag.lags[topic], damage=bag.fault, lossy=lossy
        )
    if not streams:
        raise no_images(bag)
    return streams


def is_camera(topic: Topic) -> bool:
    return topic.kind.endswith(_OTHER_IMAGES)


def no_images(bag: Bag) -> Error:
    listed = ", ".join(f"{topic.name} ({topic.kind})" for topic in sorted(bag.topics)[:12])
    cut = f"; {bag.damage}" if bag.damage else ""
    return Error(f"{bag.path} has no camera images; its topics are: {listed or 'none'}{cut}")


def first_image(bag: Bag, topic: Topic) -> Any:
    """Drivers may start with a few that are empty."""
    rows = bag.index(topic)
    for tried, row in enumerate(rows[:8], 1):
        try:
            message = bag.load(topic, row)
        except Error:
            if tried == len(rows[:8]):
                raise
            continue
        if len(message.data):
            break
    return message


def is_depth(topic: Topic, message: Any) -> bool:
    named = (message.encoding if topic.kind == messages.IMAGE else message.format).lower()
    return "depth" in named or named.startswith(_DEPTH)


def size(bag: Bag, topic: Topic, message: Any) -> tuple[int, int] | None:
    """Width and height. Only video is decoded for them."""
    if topic.kind == messages.IMAGE:
        return message.width, message.height
    try:
        if _codec(topic, message):
            height, width, _ = np.shape(next(_shots(bag, topic)).load())
            return width, height
        return images.declared_size(topic.name, bytes(message.data))
    except Error:  # camera_info must then give it
        return None


def _codec(topic: Topic, message: Any) -> str | None:
    """FFmpeg's name for it, if the message is video that is read."""
    if topic.kind == messages.IMAGE:
        return None
    named = message.format.lower()
    return next((name for name, said in _CODECS.items() if said.search(named)), None)


def _unpacked(data: bytes, format_: str) -> Content:
    """image_transport writes `ENCODING; jpeg compressed STORED`, with STORED empty if unchanged.

    A file that shows right as it is waits to be decoded until its size has been checked.
    """
    original, _, packing = (part.strip() for part in format_.partition(";"))
    _, said, stored = (part.strip() for part in packing.partition("compressed"))
    # Its oldest releases gave OpenCV every colour image as RGB, and did not say so.
    swapped = stored.startswith("rgb") or (said and not stored and original[:3] in ("rgb", "bgr"))
    mosaic = _BAYER.get((stored or original).removeprefix("bayer_")[:4])
    if not swapped and mosaic is None:
        return data
    header = images.read_header(data, "it")
    if header.width * header.height > _MAX_PIXELS:
        raise Error(f"it is {header.width} x {header.height} pixels, over {_MAX_PIXELS} in all")
    pixels = images.decode_pixels(data, header, "it")
    if mosaic is None:
        return pixels[..., ::-1]
    grey = np.ascontiguousarray(pixels[..., 0])
    if min(grey.shape) < 2 or not np.array_equal(grey, pixels[..., 2]):
        return pixels  # its driver has made it a colour image already
    return cv2.cvtColor(grey, mosaic)


def _shots(bag: Bag, topic: Topic) -> Iterator[Capture]:
    first = first_image(bag, topic)
    with checks.about(topic.name):
        _check_encoding(topic, first)
    if codec := _codec(topic, first):
        from fastbev.data.bags import video  # PyAV is slow to import

        yield from video.shots(bag, topic, codec, _MAX_PIXELS)
        return
    for row in bag.index(topic):
        stamp = int(row[0])
        name = messages.subject(topic, stamp)
        yield Capture(stamp, name, partial(_load, bag, topic, row, name))
    if bag.damage:
        raise Error(bag.damage)


def _load(bag: Bag, topic: Topic, row: NDArray[np.int64], name: str) -> Content:
    with checks.about(name):
        message = bag.load(topic, row)
        _check_encoding(topic, message)
        if topic.kind == messages.IMAGE:
            return _pixels(message)
        return _unpacked(bytes(message.data), message.format.lower())


def _refuse(topic: Topic) -> Iterator[Capture]:
    raise Error(
        f"{topic.name} holds {topic.kind} in {topic.encoding}, which is not read: republish it as "
        f"{messages.IMAGE} or {messages.COMPRESSED_IMAGE}, or export it as a video"
    )


def _check_encoding(topic: Topic, message: Any) -> None:
    if is_depth(topic, message):
        named = message.encoding if topic.kind == messages.IMAGE else message.format
        raise Error(f"the encoding {checks.shown(named)} is for depth, not for a picture")
    if topic.kind == messages.IMAGE:
        if message.encoding.lower() not in _RAW:
            raise Error(
                f"the encoding {checks.shown(message.encoding)} is not read, expected one of "
                "rgb8, bgr8, rgba8, bgra8, bgrx8, mono8, mono16, "
                "bayer_*, nv12, nv21, yuv422 and yuv422_yuy2"
            )
        return
    named = message.format.lower()
    if _codec(topic, message):
        # ffmpeg_image_transport writes CODEC;PIXEL_FORMAT;ENCODED;ORIGINAL.
        if "".join(named.split(";")[2:3]).startswith("bayer"):
            raise Error(f"the format {checks.shown(named)} is video of a Bayer mosaic: export it")
        return
    pictured = any(word in named for word in ("jpeg", "jpg", "png", "tiff", "webp"))
    if not pictured and not bytes(message.data[:4]).startswith((_JPEG, _PNG)):
        raise Error(
            f"the format {checks.shown(message.format)} is not read, expected JPEG, PNG, TIFF, "
            "H.264 or H.265: export other video as one file for each camera"
        )


def _pixels(message: Any) -> NDArray[Any]:
    depth, channels, conversion = _RAW[message.encoding.lower()]
    width, height, step = message.width, message.height, message.step
    described = f"{width} x {height} pixels of {message.encoding}"
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
        raise Error(f"it is {described}, expected sides of 1 to {MAX_SIDE}")
    row = width * channels * depth
    step = step or row  # some publishers leave it out
    if message.encoding.lower() in ("nv12", "nv21"):
        if width % 2 or height % 2:
            raise Error(f"{described} is not a size that the encoding can have")
        # Some publishers spread the second plane over the step, to keep to step * height bytes.
        if len(message.data) == step * height:
            step = step * 2 // 3
        height = height * 3 // 2
    if step < row or len(message.data) != step * height:
        raise Error(
            f"{len(message.data)} bytes in rows of {message.step or row} are not {described}"
        )
    stored = np.dtype(f"{'>' if message.is_bigendian else '<'}u{depth}")
    rows = np.ascontiguousarray(message.data.reshape(height, step)[:, :row])
    values = rows.view(stored).astype(f"=u{depth}", copy=False)
    image = values if channels == 1 else values.reshape(height, width, channels)
    try:
        return image if conversion is None else cv2.cvtColor(image, conversion)
    except cv2.error:
        raise Error(f"{described} is not a size that the encoding can have") from None
