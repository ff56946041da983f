"""A model's results and a folder's labels alike, in the form that viewers and pictures take."""

import io
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from fastbev.data import UNKNOWN, Dataset, Frame
from fastbev.data.frame import paths_of
from fastbev.data.images import image_bytes
from fastbev.errors import Error
from fastbev.geometry import Camera, Fisheye, Grid, Lens, Pinhole
from fastbev.geometry.checks import MAX_CAMERAS, Floats
from fastbev.runtime.driving import Step

_PAUSE_NS = 10**9  # before a drive that is moved in time
_JPEG_QUALITY = 90
_WIDEST_PINHOLE = math.radians(60)  # from the axis to the image's side


class Legend(NamedTuple):
    """What holds for every frame."""

    classes: tuple[str, ...]
    map_classes: tuple[str, ...]
    grid: Grid
    caption: str


@dataclass(frozen=True)
class Objects:
    boxes: Floats  # (K, 9) in the ego frame; velocities are NaN where they are not known
    scores: NDArray[Any]
    labels: NDArray[Any]
    tracks: NDArray[Any]  # -1 for none
    coasting: NDArray[np.bool_]
    position_sigma: NDArray[Any]  # metres, or 0 where it is not known

    @staticmethod
    def of(boxes: NDArray[Any], scores: Any, labels: NDArray[Any], tracks: Any) -> "Objects":
        count = len(boxes)
        return Objects(
            boxes.astype(np.float64),
            np.ones(count) if scores is None else scores,
            labels,
            np.full(count, -1) if tracks is None else tracks,
            np.zeros(count, bool),
            np.zeros(count),
        )

    def titles(self, classes: tuple[str, ...]) -> list[str]:
        rows = zip(self.labels, self.tracks, self.scores, self.coasting, strict=True)
        return [
            f"{classes[label]}{f' #{track}' * int(track >= 0)} "
            + ("coasting" if coasting else f"{score:.2f}")
            for label, track, score, coasting in rows
        ]


@dataclass(frozen=True)
class Snapshot:
    frame: Frame
    detections: Objects | None = None  # None if the frame failed
    tracks: Objects | None = None
    layers: NDArray[np.int8] | None = None  # (S, Y, X) in per cent, or -1 where it is not known
    has_pose: bool = True
    has_velocities: bool = True
    status: str = "ok"
    message: str = ""
    events: tuple[str, ...] = ()

    @property
    def drawn(self) -> Objects:
        """The detections, and then the tracks that coast without one."""
        found = self.detections or Objects.of(np.zeros((0, 9)), None, np.zeros(0, int), None)
        if (tracks := self.tracks) is None:
            return found
        pairs = zip(vars(found).values(), vars(tracks).values(), strict=True)
        return Objects(*(np.concatenate([own, more[tracks.coasting]]) for own, more in pairs))

    @property
    def facts(self) -> dict[str, str]:
        frame = self.frame
        named = {"frame": frame.name, "drive": frame.drive, "stamp_ns": str(frame.stamp_ns)}
        return named | {"events": " ".join(self.events)}


def of_step(step: Step) -> Snapshot:
    snapshot = Snapshot(step.frame, has_pose=step.posed, status=step.status, message=step.message)
    if (result := step.result) is None:
        return snapshot
    detections = Objects.of(result.boxes, result.scores, result.labels, result.tracks)
    if not result.history_age:
        detections.boxes[:, 7:] = np.nan
    own = result.tracked
    tracks = Objects(
        own.boxes.astype(float), own.scores, own.labels, own.ids, own.coasting, own.position_sigma
    )
    layers = _per_cent(result.segmentation)
    if result.probabilities is not None:
        layers = np.nan_to_num(100 * result.probabilities, nan=-1).round().astype(np.int8)
    return replace(
        snapshot,
        detections=detections,
        tracks=tracks,
        layers=layers,
        has_velocities=bool(result.history_age),
        events=result.events,
    )


def of_labels(dataset: Dataset, index: int, grid: Grid, least_score: float) -> Snapshot:
    frame, found = dataset[index], None
    if frame.labels is not None:
        labels = frame.labels.scoring(least_score)
        found = Objects.of(labels.boxes, labels.scores, labels.classes, labels.tracks)
    layers = _per_cent(dataset.segmentation(index, grid.points()[0, ..., :2]))
    return Snapshot(frame, found, layers=layers)


def _per_cent(segmentation: NDArray[np.uint8]) -> NDArray[np.int8]:
    return np.where(segmentation == UNKNOWN, np.int8(-1), 100 * segmentation.view(np.int8))


def timed(snapshots: Iterable[Snapshot]) -> Iterator[tuple[int, Snapshot]]:
    """Each with its stamp, moved on where it goes back, since a viewer would mix the drives."""
    shift, last = 0, -1
    for snapshot in snapshots:
        if (stamp := int(snapshot.frame.stamp_ns)) > last:
            shift = 0
        elif stamp + shift <= last:
            shift = last + _PAUSE_NS - stamp
        last = stamp + shift
        yield last, snapshot


class Picturing:
    """Cameras and their JPEG images for a viewer that knows only some lenses.

    Any other camera is resampled to an ideal one, so that boxes still land on their objects.
    """

    def __init__(self, distortion: bool) -> None:
        self._distortion = distortion
        self._tables = lru_cache(MAX_CAMERAS)(_resampling)

    def is_exact(self, camera: Camera) -> bool:
        lens = camera.lens
        ideal = isinstance(lens, Pinhole) and not any(lens.distortion)
        known = isinstance(lens, Pinhole | Fisheye) if self._distortion else ideal
        return known and not any(camera.mirror)

    def lens(self, camera: Camera) -> Lens:
        return camera.lens if self.is_exact(camera) else self._resampled(camera)[0]

    def jpeg(self, frame: Frame, camera: Camera) -> bytes | None:
        """None for a camera that was dropped."""
        if camera.name not in frame.images:
            return None
        try:
            if self.is_exact(camera) and (stored := _stored_jpeg(frame, camera)):
                return stored
            image: Any = cv2.cvtColor(frame.images[camera.name], cv2.COLOR_RGB2BGR)
        except Error:
            return None
        if not self.is_exact(camera):
            image = cv2.remap(image, *self._resampled(camera)[1], cv2.INTER_LINEAR)
        return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes()

    def _resampled(self, camera: Camera) -> tuple[Lens, tuple[Any, Any]]:
        size = camera.width, camera.height
        return self._tables(camera.lens, size, camera.mirror, self._distortion)


def _resampling(
    lens: Lens, size: tuple[int, int], mirror: tuple[bool, bool], fisheye: bool
) -> tuple[Lens, tuple[Any, Any]]:
    """The ideal lens that sees as far to the sides, and OpenCV's tables for it."""
    (width, height), centre = size, np.array([lens.cx, lens.cy])
    rays, valid = lens.rays(np.stack([np.arange(width), np.full(width, lens.cy)], -1))
    half = float(np.arctan2(np.abs(rays[valid, 0]), rays[valid, 2]).max(initial=1e-3))
    kind = Fisheye if fisheye and not isinstance(lens, Pinhole) else Pinhole
    focal = width / 2 / (half if kind is Fisheye else math.tan(min(half, _WIDEST_PINHOLE)))
    ideal = kind(focal, focal, (width - 1) / 2, (height - 1) / 2)
    table = np.empty((height, width, 2), np.float32)
    for top in range(0, height, 64):  # in strips, since each pixel takes many doubles on the way
        rows = np.arange(top, min(top + 64, height))
        rays, valid = ideal.rays(np.stack(np.meshgrid(np.arange(width), rows), -1))
        pixels, seen = lens.project(rays)
        pixels = np.where(mirror, 2 * centre - pixels, pixels).clip(-9, max(size) + 9)
        table[rows] = np.where((valid & seen)[..., None], pixels, -9)
    return ideal, cv2.convertMaps(table[..., 0], table[..., 1], cv2.CV_16SC2)


def _stored_jpeg(frame: Frame, camera: Camera) -> bytes | None:
    """The camera's own file, if any viewer would show it as it was read."""
    if camera.name not in (paths := paths_of(frame)):
        return None
    try:
        data = image_bytes(paths[camera.name], camera)
        with PIL.Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
            # EXIF may turn it, and may hold a place that the user did not mean to pass on.
            plain = image.mode in ("RGB", "L") and not image.info.keys() & {"exif", "xmp"}
            return data if plain and image.size == (camera.width, camera.height) else None
    except (Error, OSError):
        return None
