"""Whether a rig's lens is that of the images on its topic: raw, or rectified."""

import contextlib
import math
import re
from pathlib import Path

import numpy as np

from fastbev.data.bags import messages, topics
from fastbev.data.bags.bag import Bag, open_bag
from fastbev.data.bags.camera_info import CameraInfo
from fastbev.errors import Error
from fastbev.geometry import Camera, Lens, Pinhole

_HARMLESS_PIXELS = 2.0
_SAME_PIXELS = 0.5
_RESIDUAL = 0.02  # of the width: more distortion than calibrating a rectified image would find
_RAW = re.compile(r"(?<![a-z])(raw|image_color|image_mono)(?![a-z])")


def require_lens_of(path: Path, topic: str, camera: Camera) -> None:
    """Both kinds of image have one size, so nothing else would notice."""
    rectified = topics.is_rectified(topic)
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
    beside = [each for each in infos if topics.camera_of(each.name) == topics.camera_of(topic)]
    found = (CameraInfo.of(message) for *_, message in bag.small_messages(*beside))
    return next((info for info in found if info.calibrated), None) if len(beside) == 1 else None


def _apart(camera: Camera, other: Lens) -> float:
    """The most pixels by which the two lenses place a ray differently."""
    shares = np.linspace(0.1, 0.9, 9)
    pixels = np.stack(np.meshgrid(shares * camera.width, shares * camera.height), axis=-1)
    rays, valid = camera.lens.rays(pixels)
    again, seen = other.project(rays)
    return float(np.linalg.norm(again - pixels, axis=-1)[valid & seen].max(initial=0))
