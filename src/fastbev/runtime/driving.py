"""A bundle run along drives, and its results as JSON Lines and as a nuScenes submission."""

import json
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastbev import files
from fastbev.data import Dataset, Frame, nuscenes
from fastbev.data.frame import LoadedImages, ego_from_level, levelled, paths_of, read_images
from fastbev.data.images import Image
from fastbev.data.layouts import frames_with_new_rigs
from fastbev.errors import Error
from fastbev.geometry import Rig, checks
from fastbev.geometry.boxes import transform_boxes
from fastbev.metrics.scores import MAX_DETECTIONS, MOVING, rule_of
from fastbev.runtime.bundle import Bundle
from fastbev.runtime.pipeline import Pipeline
from fastbev.runtime.result import Result, Tracks

FORMAT = 1
_DECIMALS = 4
_NUSCENES_NAMES = {"cyclist": "bicycle", "cone": "traffic_cone"}
_META = {"use_camera": True} | {f"use_{x}": False for x in ("lidar", "radar", "map", "external")}


@dataclass(frozen=True)
class Step:
    frame: Frame  # with the images that could be read, in memory
    result: Result | None  # None if the frame failed
    message: str  # why it failed or is degraded
    reading_seconds: float
    pipeline_seconds: float
    posed: bool = True  # whether the frame's pose is known

    @property
    def status(self) -> str:
        return "failed" if self.result is None else self.result.status


class Driver:
    """Follows frames in order. A new drive forgets the history, and a new calibration is taken up.

    `options` are those of `Pipeline.load`. With `blank`, every image is a `blank_image`.
    """

    def __init__(self, bundle: Bundle, blank: bool = False, **options: Any) -> None:
        self._bundle, self._blank, self._options = bundle, blank, options
        self._pipeline: Pipeline | None = None
        self._drive: str | None = None
        self._odd = False
        self._numbered: str | None = None  # the drive that the two ids below belong to
        self._first_id = self._next_id = 0

    def along(self, dataset: Dataset, frames: int | None = None) -> Iterator[Step]:
        """An image that cannot be read degrades its frame. A refused rig raises at once."""
        count = min(len(dataset), frames or len(dataset))
        try:
            for frame in frames_with_new_rigs(dataset, count):
                with checks.about(f"frame {frame.name!r}"):
                    self._ready_for(used_by(self._bundle, frame.mounted_rig), None)
            yield from self.through((dataset[index], True) for index in range(count))
        finally:
            self._close()

    def through(self, frames: Iterable[tuple[Frame, bool]]) -> Iterator[Step]:
        """Frames, each with whether its pose is known. If not, it has no history and is none."""
        try:
            started = time.perf_counter()
            for frame, posed in frames:
                yield self._step(frame, frame.drive if posed else None, started)
                started = time.perf_counter()
        finally:
            self._close()

    def _step(self, frame: Frame, drive: str | None, started: float) -> Step:
        mounted = used_by(self._bundle, frame.mounted_rig)
        images, problems = read_images(frame, mounted.names)
        if self._blank:
            odd = self._odd = not self._odd
            images = {n: blank_image(len(i), i.shape[1], odd) for n, i in images.items()}
        reading = time.perf_counter() - started
        if frame.drive != self._numbered:
            self._numbered, self._first_id, self._next_id = frame.drive, 0, 0
        with checks.about(f"frame {frame.name!r}"):
            pipeline = self._ready_for(mounted, drive)
        fired = used_by(self._bundle, frame.rig)
        level = ego_from_level(frame, self._bundle.lidar_position)
        fed = fired if level is None else used_by(self._bundle, levelled(frame, level).rig)
        poses = None if fed == mounted else {c.name: c.ego_from_camera for c in fed}
        result, started = None, time.perf_counter()
        try:
            result = pipeline.step(
                images,
                frame.world_from_ego,
                frame.stamp_ns,
                can=frame.can_bus,
                ego_from_camera=poses,
                negative_quaternion=frame.negative_quaternion,
            )
            tracked = replace(result.tracked, ids=result.tracked.ids + self._first_id)
            self._next_id = max(self._next_id, int(tracked.ids.max(initial=-1)) + 1)
            if level is not None:
                tracked = replace(tracked, boxes=transform_boxes(tracked.boxes, level).astype("f"))
                result = replace(result, boxes=transform_boxes(result.boxes, level).astype("f"))
            result = replace(result, tracked=tracked)
            said = result.message
            if drive is None:
                events = *result.events, "no_odometry"
                result = replace(result, events=events, world_from_ego=None)
        except Error as error:
            said = str(error)
        seconds = time.perf_counter() - started
        message = "; ".join(filter(None, [said, *problems]))
        paths = {} if self._blank else paths_of(frame)
        frame = replace(frame, rig=fired, images=LoadedImages(images, paths))
        return Step(frame, result, message, reading, seconds, drive is not None)

    def _ready_for(self, rig: Rig, drive: str | None) -> Pipeline:
        if self._pipeline is None or _sizes(rig) != _sizes(self._pipeline.rig):
            self._close()
            self._drive = None
            self._pipeline = Pipeline.load(self._bundle, rig=rig, **self._options)
        elif rig != self._pipeline.rig:
            self._pipeline.set_rig(rig)
        if drive is None or drive != self._drive:
            self._pipeline.reset()
            # The pipeline counts ids from 0 again, but in a drive none may serve twice.
            self._drive, self._first_id = drive, self._next_id
        return self._pipeline

    def _close(self) -> None:
        if self._pipeline is not None:
            self._pipeline.close()
        self._pipeline = None


@lru_cache(16)
def blank_image(height: int, width: int, odd: bool) -> Image:
    """Grey, with a faint slope that turns round on odd frames: a flat or repeated image would be
    taken for a dead camera. Leave it unchanged.
    """
    slope = np.linspace(124, 132, width).round().astype(np.uint8)
    return np.tile((slope[::-1] if odd else slope)[:, None], (height, 1, 3))


def used_by(bundle: Bundle, rig: Rig) -> Rig:
    """Without the cameras that the model does not know, whose images need not be read."""
    names = bundle.rig.names
    return Rig(rig[name] for name in names) if set(names) <= set(rig.names) else rig


def _sizes(rig: Rig) -> list[tuple[str, int, int]]:
    return [(camera.name, camera.width, camera.height) for camera in rig]


def write_lines(
    path: files.PathLike, steps: Iterable[Step], bundle: Bundle, with_map: bool = False
) -> None:
    with files.replacing(path) as partial, open(partial, "w", encoding="ascii") as file:
        for step in steps:
            print(_compact(_record(step, bundle, with_map)), file=file)


def write_submission(path: files.PathLike, steps: Iterable[Step], bundle: Bundle) -> None:
    """Frames' names stand for sample tokens, as they do in nuScenes tables and info files."""
    names = [_NUSCENES_NAMES.get(name, name) for name in bundle.classes]
    if unknown := [name for name in names if name not in nuscenes.CLASSES]:
        raise Error(f"nuScenes has no class {unknown[0]!r}: write JSON Lines (.jsonl) instead")
    tokens: set[str] = set()
    flagged: dict[str, dict[str, Any]] = {}
    with files.replacing(path) as partial, open(partial, "w", encoding="ascii") as file:
        file.write(f'{{"meta":{_compact(_META)},"results":{{')
        for step in steps:
            if (token := step.frame.name) in tokens:
                raise Error(f"two frames are named {token!r}, but a submission needs one of each")
            file.write(f"{',' * bool(tokens)}\n{_compact(token)}:{_compact(_entries(step, names))}")
            tokens.add(token)
            if (events := step.result.events if step.result else ()) or step.message:
                flagged[token] = {"status": step.status, "message": step.message, "events": events}
        # The format has no place for either, and its readers pass over other keys.
        notes = {**_warning(bundle), "frames": flagged}
        file.write(f'\n}},"fastbev":{_compact(notes)}}}\n')


def _warning(bundle: Bundle) -> dict[str, str]:
    return {"warning": bundle.warning} if bundle.warning else {}


def _record(step: Step, bundle: Bundle, with_map: bool) -> dict[str, Any]:
    frame, result = step.frame, step.result
    record: dict[str, Any] = {
        "format": FORMAT,
        "frame": frame.name,
        "drive": frame.drive,
        "stamp_ns": int(frame.stamp_ns),
        "status": step.status,
        "message": step.message,
        **_warning(bundle),
    }
    if result is None:
        return record
    record |= {"events": result.events, "history_age": round(result.history_age, _DECIMALS)}
    pose = result.world_from_ego
    record["world_from_ego"] = None if pose is None else pose.tolist()
    if bundle.decodes:
        record["boxes"] = _objects(
            label=[bundle.classes[index] for index in result.labels],
            score=_rounded(result.scores),
            box=_rounded(result.boxes),
            track=result.tracks.tolist(),
        )
        record["tracks"] = _tracks(result.tracked, bundle)
    if with_map:
        _, rows, columns = result.segmentation.shape
        layers = dict(zip(bundle.map_classes, map(_runs, result.segmentation), strict=True))
        record["map"] = {"rows": rows, "columns": columns, "layers": layers}
        record["map"] |= {"origin": [bundle.grid.x[0], bundle.grid.y[0]], "cell": bundle.grid.cell}
        if (chances := result.probabilities) is not None:
            rounded = chances.astype(float).round(_DECIMALS)
            nested = np.where(np.isnan(chances), np.array(None), rounded).tolist()
            record["map"]["probabilities"] = dict(zip(bundle.map_classes, nested, strict=True))
    if result.outputs:
        record["outputs"] = {name: _exact(values) for name, values in result.outputs.items()}
    return record


def _tracks(tracked: Tracks, bundle: Bundle) -> list[dict[str, Any]]:
    return _objects(
        id=tracked.ids.tolist(),
        label=[bundle.classes[index] for index in tracked.labels],
        score=_rounded(tracked.scores),
        box=_rounded(tracked.boxes),
        coasting=tracked.coasting.tolist(),
        age=_rounded(tracked.ages),
        unseen=_rounded(tracked.unseen),
        position_sigma=_rounded(tracked.position_sigma),
        velocity_sigma=_rounded(tracked.velocity_sigma),
    )


def _objects(**columns: list[Any]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _runs(layer: NDArray[np.uint8]) -> Any:
    """Value, count, value, count and so on."""
    cells = layer.ravel()
    starts = np.flatnonzero(np.r_[True, cells[1:] != cells[:-1]])
    return np.stack([cells[starts], np.diff(starts, append=len(cells))], -1).ravel().tolist()


def _entries(step: Step, names: list[str]) -> list[dict[str, Any]]:
    if (result := step.result) is None:
        return []
    boxes = transform_boxes(result.boxes[:MAX_DETECTIONS], step.frame.world_from_ego).tolist()
    entries = []
    for box, score, label in zip(boxes, result.scores.tolist(), result.labels, strict=False):
        *centre, length, width, height, yaw, vx, vy = box
        rule = rule_of(names[label])
        attribute = rule.standing_and_moving[math.hypot(vx, vy) > MOVING]
        entries.append(
            {
                "sample_token": step.frame.name,
                "translation": centre,
                "size": [width, length, height],
                "rotation": [math.cos(yaw / 2), 0.0, 0.0, math.sin(yaw / 2)],
                "velocity": [vx, vy],
                "detection_name": names[label],
                "detection_score": score,
                "attribute_name": "" if "attribute" in rule.without else attribute,
            }
        )
    return entries


def _rounded(values: NDArray[np.float32]) -> Any:
    return values.astype(np.float64).round(_DECIMALS).tolist()


def _exact(values: NDArray[Any]) -> Any:
    """With no more digits than tell one float32 from the next."""
    return (values.astype(str).astype(float) if values.dtype.kind == "f" else values).tolist()


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)
