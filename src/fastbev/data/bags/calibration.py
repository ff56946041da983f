"""A bag's cameras: their topics, lenses from camera_info, and places from tf."""

import contextlib
import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastbev.data.bags import messages, pictures
from fastbev.data.bags.bag import Bag, open_bag
from fastbev.data.bags.container import Topic
from fastbev.data.bags.pictures import first_image, is_depth
from fastbev.data.bags.transforms import Tree
from fastbev.data.stream import Progress
from fastbev.errors import Error
from fastbev.geometry import Camera, Fisheye, Lens, Pinhole, checks, poses
from fastbev.geometry.checks import Floats

_TRANSPORT = re.compile(r"/(compressed|compressedDepth|theora|ffmpeg|foxglove|zstd|h26[45])$")

_MODELS: dict[str, type[Pinhole] | type[Fisheye]] = {
    "plumb_bob": Pinhole,
    "rational_polynomial": Pinhole,
    "radtan": Pinhole,
    "equidistant": Fisheye,
    "fisheye": Fisheye,
    "kannala_brandt": Fisheye,
}

_HARMLESS_PIXELS = 2.0
_SAME_PIXELS = 0.5
_RESIDUAL = 0.02  # of the width: more distortion than calibrating a rectified image would find
_RAW = re.compile(r"(?<![a-z])(raw|image_color|image_mono)(?![a-z])")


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


@dataclass(frozen=True)
class CameraInfo:
    frame: str
    size: tuple[int, int]  # as calibrated
    model: str
    d: tuple[float, ...]
    k: tuple[float, ...]
    r: tuple[float, ...]
    p: tuple[float, ...]
    binning: tuple[int, int]
    roi: tuple[int, int, int, int]  # left, top, width and height, before binning

    @classmethod
    def of(cls, message: Any) -> "CameraInfo":
        letters = "DKRP" if hasattr(message, "K") else "dkrp"  # ROS 1 has capitals
        # NaN would make equal messages differ.
        d, k, r, p = (
            tuple(np.nan_to_num(getattr(message, letter), nan=np.inf).tolist())
            for letter in letters
        )
        width, height, roi = message.width, message.height, message.roi
        return cls(
            messages.frame_name(message.header.frame_id),
            (width, height),
            message.distortion_model,
            d,
            k,
            r,
            p,
            (message.binning_x or 1, message.binning_y or 1),
            (roi.x_offset, roi.y_offset, roi.width or width, roi.height or height),
        )

    @property
    def calibrated(self) -> bool:
        return bool(self.k[0] or self.p[0])

    @property
    def image_size(self) -> tuple[int, int]:
        return self.roi[2] // self.binning[0], self.roi[3] // self.binning[1]

    @property
    def rectified_from_camera(self) -> Floats:
        with checks.about("R"):
            return poses.pose(rotation=np.reshape(self.r, (3, 3)) if any(self.r) else None)

    @property
    def baseline(self) -> tuple[float, float, float]:
        """Where the second camera of a stereo pair is, in the first one's rectified frame."""
        p = self.p
        return (-p[3] / p[0], -p[7] / p[5], 0.0) if p[0] and p[5] else (0.0, 0.0, 0.0)

    def lens(self, rectified: bool) -> Lens:
        if rectified:
            if not self.p[0]:
                raise Error("P is zero, and a rectified image needs it")
            if self.roi != (0, 0, *self.size) and any(self.d):
                raise Error(
                    "a rectified image of a region of interest is not read: use the raw one"
                )
            return Pinhole(*self._intrinsics(np.reshape(self.p, (3, 4))))
        if not self.k[0]:
            raise Error("K is zero, and an unrectified image needs it")
        distortion = tuple(np.trim_zeros(np.array(self.d), "b").tolist())
        model = _MODELS.get(self.model.lower()) if self.model or distortion else Pinhole
        if model is None:
            raise Error(
                f"the distortion model {checks.shown(self.model)} is not read, expected plumb_bob, "
                "rational_polynomial or equidistant"
            )
        return model(*self._intrinsics(np.reshape(self.k, (3, 3))), distortion)

    def _intrinsics(self, matrix: Floats) -> tuple[float, float, float, float]:
        (fx, skew, cx), (_, fy, cy) = matrix[:2, :3].tolist()
        if skew:
            raise Error(f"the camera matrix has a skew of {skew:g}, expected 0")
        (left, top), (across, down) = self.roi[:2], self.binning
        return (
            fx / across,
            fy / down,
            (cx - left - (across - 1) / 2) / across,
            (cy - top - (down - 1) / 2) / down,
        )


@dataclass(frozen=True)
class BagCamera:
    """A camera in a bag. `problem` says why `lens` is None."""

    name: str
    topic: str  # of its images, or of its camera_info if none were recorded
    frame: str  # in tf
    width: int
    height: int
    lens: Lens | None
    problem: str | None


class BagCalibration:
    """A bag's intrinsics and tf frames.

    `cameras` has one for each set of images, and `damage` says if the bag is cut short.
    """

    def __init__(self, bag: Bag, topics: Mapping[str, str] | None) -> None:
        self._bag = bag
        self.damage = bag.damage
        self._infos, self._changing = _read_infos(bag)
        sources = {t.name: t for t in bag.of_kind(*messages.PICTURES)}
        if topics is None:
            # One that is not read counts, since its lens is of use once it has been exported.
            usable = [n for n, t in sources.items() if not is_depth(t, first_image(bag, t))]
            # With no images, as in a bag of the calibration alone, camera_info stands for them.
            chosen = preferred(usable or self._infos)
            topics = dict(zip(camera_names(chosen, self._infos), chosen, strict=True))
        if not topics:
            raise pictures.no_images(bag)
        for name in topics.values():
            if name not in sources and name not in self._infos:
                raise Error(f"{bag.path} has no image topic {name!r}; it has {', '.join(sources)}")
        self.cameras = tuple(
            self._camera(name, topic, sources.get(topic)) for name, topic in topics.items()
        )

    @property
    def frames(self) -> tuple[str, ...]:
        return self._tree.frames

    def base_from_camera(self, camera: BagCamera, base: str) -> Floats:
        """The pose of the frame that the camera's messages name, which should be optical."""
        with checks.about(camera.topic):
            if not camera.frame:
                raise Error("its messages name no frame, so tf cannot place it")
            base_from_frame = self._tree.fixed(messages.frame_name(base), camera.frame)
            info = self._infos.get(self._info_topic(camera.topic, camera.frame) or "")
            if info is None:
                return base_from_frame
            return base_from_frame @ self._frame_from_camera(info, camera.topic)

    @functools.cached_property
    def _tree(self) -> Tree:
        return Tree(self._bag)

    def _frame_from_camera(self, info: CameraInfo, topic: str) -> Floats:
        rectified = is_rectified(topic)
        if any(info.baseline):
            firsts = [other for other in self._infos.values() if not any(other.baseline)]
            if not firsts:
                raise Error(
                    "it is the second of a stereo pair, and without the first's camera_info its "
                    f"frame {info.frame!r} could be either's"
                )
            # By ROS's convention both name the first one's frame, though many drivers differ.
            for first in (other for other in firsts if other.frame == info.frame):
                placed = poses.inverse(first.rectified_from_camera) @ poses.pose(info.baseline)
                return placed if rectified else placed @ info.rectified_from_camera
        return poses.inverse(info.rectified_from_camera) if rectified else np.eye(4)

    def _info_topic(self, topic: str, frame: str) -> str | None:
        """The one beside the images, or else the only other one that names their frame."""
        siblings = [name for name in self._infos if camera_of(name) == camera_of(topic)]
        # A stereo pair or a processed copy shares a frame, but not a lens, with another camera.
        taken = {camera_of(t.name) for t in self._bag.topics if pictures.is_camera(t)}
        framed = [
            name
            for name, info in self._infos.items()
            if frame and info.frame == frame and camera_of(name) not in taken
        ]
        return next((found[0] for found in (siblings, framed) if len(found) == 1), None)

    def _camera(self, name: str, topic: str, source: Topic | None) -> BagCamera:
        frame, size = "", None
        if source is not None:
            message = first_image(self._bag, source)
            frame = messages.frame_name(message.header.frame_id)
            size = pictures.size(self._bag, source, message)
        info_topic = self._info_topic(topic, frame)
        if info_topic is None:
            problem = f"{topic} has no camera_info beside it"
            return BagCamera(name, topic, frame, *(size or (0, 0)), None, problem)
        info = self._infos[info_topic]
        size, frame = size or info.image_size, info.frame or frame
        try:
            if not info.calibrated:
                raise Error("it is all zeros, so the camera was not calibrated")
            if info_topic in self._changing:
                raise Error("the calibration changes during the recording")
            if size != info.image_size:
                expected, found = (f"{w} x {h}" for w, h in (info.image_size, size))
                raise Error(f"it is for {expected} pixels, but {topic} has {found}")
            return BagCamera(name, topic, frame, *size, info.lens(is_rectified(topic)), None)
        except Error as error:
            return BagCamera(name, topic, frame, *size, None, f"{info_topic}: {error}")


def read_calibration(
    path: Path, topics: Mapping[str, str] | None = None, progress: Progress | None = None
) -> BagCalibration:
    """Reads a bag's camera_info and tf.

    `topics` gives each wanted camera's name and image topic. By default all are found.
    """
    return BagCalibration(open_bag(path, progress), topics)


def _read_infos(bag: Bag) -> tuple[dict[str, CameraInfo], set[str]]:
    """Each topic's calibration, and the topics that have more than one."""
    infos: dict[str, CameraInfo] = {}
    changing = set()
    for topic, _, message in bag.small_messages(*bag.of_kind(messages.CAMERA_INFO)):
        info, known = CameraInfo.of(message), infos.get(topic.name)
        if known is None or not known.calibrated:  # a driver may start before it has loaded one
            infos[topic.name] = info
        elif info.calibrated and info != known:
            changing.add(topic.name)
    return infos, changing


def require_lens_of(path: Path, topic: str, camera: Camera) -> None:
    """That a rig's lens is that of the images on its topic: raw, or rectified.

    Both kinds of image have one size, so nothing else would notice.
    """
    rectified = is_rectified(topic)
    if not rectified and not _RAW.search(topic):
        return
    info, right, wrong = _first_info(open_bag(path), topic), math.inf, math.inf
    if info is not None and info.image_size == (camera.width, camera.height):
        with contextlib.suppress(Error):
            right, wrong = (_apart(camera, info.lens(form)) for form in (rectified, not rectified))
    if rectified:
        lens = camera.lens
        bent = _apart(camera, Pinhole(lens.fx, lens.fy, lens.cx, lens.cy))
        mistaken = wrong < right / 2 or min(bent, right) > _RESIDUAL * camera.width
    else:
        mistaken = wrong < _SAME_PIXELS
    if mistaken and right > _HARMLESS_PIXELS:
        images, others = ("rectified", "raw") if rectified else ("raw", "rectified")
        raise Error(
            f"{topic} holds {images} images, but camera {camera.name!r} has a lens for {others} "
            f"ones: import the rig from this bag, or with --images {images}"
        )


def _first_info(bag: Bag, topic: str) -> CameraInfo | None:
    infos = bag.of_kind(messages.CAMERA_INFO)
    siblings = [each for each in infos if camera_of(each.name) == camera_of(topic)]
    found = (CameraInfo.of(message) for *_, message in bag.small_messages(*siblings))
    return next((info for info in found if info.calibrated), None) if len(siblings) == 1 else None


def _apart(camera: Camera, other: Lens) -> float:
    """The most pixels by which the two lenses place a ray differently."""
    shares = np.linspace(0.1, 0.9, 9)
    pixels = np.stack(np.meshgrid(shares * camera.width, shares * camera.height), axis=-1)
    rays, valid = camera.lens.rays(pixels)
    again, seen = other.project(rays)
    return float(np.linalg.norm(again - pixels, axis=-1)[valid & seen].max(initial=0))
