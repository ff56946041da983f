"""What the names of a camera's topics mean, by ROS's conventions."""

import re
from collections.abc import Iterable, Sequence

_TRANSPORT = re.compile(r"/(compressed|compressedDepth|theora|ffmpeg|foxglove|zstd|h26[45])$")


def is_rectified(topic: str) -> bool:
    words = re.findall(r"[a-z]+", _split(topic)[1].lower())
    return bool({"rect", "rectified", "undistorted"} & set(words))


def camera_of(topic: str) -> str:
    """`/front` of `/front/image_raw/compressed`, and of `/front/camera_info`."""
    namespace, last = _split(topic)
    # Some drivers publish /cameras/front, or /front_image beside /front_camera_info.
    own = re.sub(
        r"(^|_)(image|img|camera_info|info)(_(raw|rect|color|mono|compressed))*$", "", last
    )
    standard = re.match(r"image(_\D*)?$", last)
    return namespace if standard or not own else f"{namespace}/{own}"


def preferred(topics: Iterable[str]) -> list[str]:
    """One topic for each camera: unrectified, in colour and uncompressed, if there is a choice.

    Those named as depth are left out.
    """

    def rank(topic: str) -> tuple[bool, bool, bool, bool, str]:
        last, packed = _split(topic)[1], _TRANSPORT.search(topic)
        video = packed is not None and packed[1] != "compressed"
        return video, is_rectified(topic), "mono" in last, packed is not None, topic

    best: dict[str, str] = {}
    for topic in sorted(topics, key=rank):
        if not re.search(r"(?<![a-z])depth(?![a-z])|Depth$", topic):
            best.setdefault(camera_of(topic), topic)
    return sorted(best.values())


def camera_names(topics: Sequence[str], info_topics: Iterable[str] = ()) -> list[str]:
    """Short names, without the beginning and the end that all the cameras share.

    Images far from any camera_info, such as a detector's overlay, keep long names and have no say.
    """
    paths = [camera_of(topic).strip("/").split("/") for topic in topics]
    roots = {camera_of(topic).strip("/").split("/")[0] for topic in info_topics}
    peers = [path for path in paths if path[0] in roots] or paths
    for end in (0, -1):
        while all(len(path) > 1 for path in peers) and len({path[end] for path in peers}) == 1:
            for path in peers:
                path.pop(end)
    names = ["_".join(path) or "image" for path in paths]
    return names if len(set(names)) == len(names) else list(topics)


def _split(topic: str) -> tuple[str, str]:
    namespace, _, last = _TRANSPORT.sub("", "/" + topic.lstrip("/")).rpartition("/")
    return namespace, last
