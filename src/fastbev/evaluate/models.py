"""Running a model along drives, stored or simulated, with the history that each frame expects."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastbev import simulate
from fastbev.data import Frame, Labels
from fastbev.data.frame import ego_from_level, levelled
from fastbev.data.layouts import Source, frames_with_new_rigs
from fastbev.evaluate import Found, HostPrediction, Truth, stored_truth
from fastbev.geometry import Grid, Rig, checks
from fastbev.geometry.boxes import transform_boxes
from fastbev.geometry.checks import Floats, Integers
from fastbev.nn.bevformer.config import CanData, can_bus_vector
from fastbev.nn.interface import Model
from fastbev.ops import Calibration
from fastbev.ops.lenses import without
from fastbev.runtime import Tracker

# The pipeline's timeline.cpp has the same three.
AGE_TOLERANCE = 0.38  # over a third, so that any steady rate that is fast enough has a history
_OLDER_PENALTY = 1.25  # in an older history, a fast object leaves the network's receptive field
_SHORTEST_STEP_NS = 10**6  # stamps that are closer are taken to be in another unit

_FRAME_SECONDS = 0.5  # for a model that takes no history
_PIXELS_AT_ONCE = {"cpu": 1_000_000, "cuda": 12_000_000}


class InputFrames(NamedTuple):
    """B drives at one time."""

    drives: tuple[str, ...]
    stamp_ns: int
    images: Tensor  # (B, N, H, W, 3) uint8, on the model's device
    calibration: Calibration
    world_from_ego: Floats  # (B, 4, 4)
    can_bus: Floats | None = None  # (9,) as in a Frame, where B is 1
    negative_quaternion: bool = False  # likewise
    ego_from_level: Floats | None = None  # where `calibration` is in a published model's frame

    def to(self, device: torch.device) -> "InputFrames":
        fields = vars(self.calibration)
        arrays: dict[str, Any] = {k: v.to(device) for k, v in fields.items() if torch.is_tensor(v)}
        calibration = replace(self.calibration, **arrays)
        return self._replace(images=self.images.to(device), calibration=calibration)


Scene = tuple[InputFrames, list[Truth]]


class _Earlier(NamedTuple):
    stamp_ns: int
    world_from_ego: Floats
    history: Tensor


def history_choice(stamps_ns: Sequence[int], now_ns: int, seconds: float) -> int | None:
    """Which stamp is nearest to `seconds` old, if any is near enough for velocities to hold."""
    excesses = ((now_ns - stamp) / 1e9 - seconds for stamp in stamps_ns)
    misses = {
        index: max(-excess, _OLDER_PENALTY * excess)
        for index, excess in enumerate(excesses)
        if seconds and abs(excess) <= AGE_TOLERANCE * seconds
    }
    return min(misses, key=misses.__getitem__, default=None)


def velocity_scale(age: float, seconds: float) -> float:
    """What turns a network's velocities into m/s, for a history that is `age` seconds old.

    A network is not told the age, and takes any displacement for that of the model's `seconds`.
    """
    return seconds / age


def is_published(model: Model) -> bool:
    """Whether it is an imported BEVFormer, slimmed or not, which reads the CAN bus."""
    return model.lidar_position is not None


class Follower:
    """Call it with moments in time order. A change of drives forgets the histories."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._drives: tuple[str, ...] = ()
        self._earlier: list[_Earlier] = []
        self._last_ns = 0

    @torch.no_grad()
    def __call__(self, moment: InputFrames) -> HostPrediction:
        model, now, device = self._model, moment.stamp_ns, moment.images.device
        oldest = now - model.history_seconds * (1 + AGE_TOLERANCE) * 1e9
        same = moment.drives == self._drives
        kept = [each for each in self._earlier if same and oldest <= each.stamp_ns < now]
        chosen = history_choice([each.stamp_ns for each in kept], now, model.history_seconds)
        too_close = same and 0 < now - self._last_ns <= _SHORTEST_STEP_NS
        before = None if chosen is None or too_close else kept[chosen]

        extras: dict[str, Tensor] = {}
        if before is not None:
            motion = np.linalg.inv(moment.world_from_ego) @ before.world_from_ego
            extras["history"] = before.history
            extras["now_from_before"] = torch.tensor(motion, dtype=torch.float32, device=device)
        if is_published(model):
            poses = None if before is None else before.world_from_ego
            extras["can_bus"] = can_bus_of(moment, poses).to(device)
        outputs = model(moment.images, moment.calibration, **extras)
        self._drives, self._last_ns, self._earlier = moment.drives, now, kept
        if not too_close:
            kept.append(_Earlier(now, moment.world_from_ego, outputs.history))

        *found, chances = model.decode(outputs)
        boxes, scores, classes, marked = (each.cpu().numpy() for each in (*found, chances >= 0.5))
        if before is not None:
            boxes[..., 7:] *= velocity_scale((now - before.stamp_ns) / 1e9, model.history_seconds)
        if moment.ego_from_level is not None:
            boxes = transform_boxes(boxes, moment.ego_from_level).astype(boxes.dtype)
        return HostPrediction(boxes, scores, classes, marked, before is not None)


def can_bus_of(now: InputFrames | Frame, before: Floats | None = None) -> Tensor:
    """(B, 18), given the (B, 4, 4) poses of any history. A Frame is a batch of 1."""
    known = np.zeros(9) if now.can_bus is None else now.can_bus
    readings = CanData(known[:3], known[3:6], known[6:], -1 if now.negative_quaternion else 1)
    vectors = [
        can_bus_vector(pose, None if before is None else before[index], readings)
        for index, pose in enumerate(now.world_from_ego.reshape(-1, 4, 4))
    ]
    return torch.tensor(np.array(vectors), dtype=torch.float32)


def by_model(
    model: Model, scenes: Iterable[Scene], device: torch.device, blank: bool
) -> Iterator[Found]:
    follower = Follower(model)
    for moment, truths in scenes:
        images = torch.full_like(moment.images, 128) if blank else moment.images
        yield follower(moment._replace(images=images).to(device)), truths


def with_tracks(found: Iterable[Found], history_seconds: float) -> Iterator[Found]:
    """Tracks a model's boxes as its pipeline would, starting anew with each drive and gap."""
    longest_ns = history_seconds * (1 + AGE_TOLERANCE) * 1e9 or math.inf
    drives: dict[str, tuple[Tracker, int]] = {}
    for prediction, truths in found:
        ids, boxes = np.zeros(prediction.scores.shape, np.int64), prediction.boxes.copy()
        if not prediction.had_history:
            boxes[..., 7:] = np.nan
        earlier, drives = drives, {}
        for index, truth in enumerate(truths):
            scores, now = prediction.scores[index], truth.stamp_ns
            tracker, before = earlier.get(truth.drive) or (Tracker(len(scores)), now)
            if now - before > longest_ns:  # a stamp that does not rise ends tracks, and not ids
                tracker.step([], [], [], truth.world_from_ego, before)
            rows = np.flatnonzero(scores)
            given = boxes[index, rows], scores[rows], prediction.classes[index, rows]
            with checks.about(truth.subject):
                tracks = tracker.step(*given, truth.world_from_ego, now)
            ids[index, rows] = tracks.ids[: len(rows)]
            boxes[index, rows] = tracks.boxes[: len(rows)]
            drives[truth.drive] = tracker, now
        yield prediction._replace(tracks=ids, tracked_boxes=boxes), truths


def moment_of(
    model: Model, frame: Frame, device: torch.device, any_rig: bool = False
) -> InputFrames:
    model.input_rig(frame.mounted_rig, any_rig)
    level = ego_from_level(frame, model.lidar_position)
    rig = model.input_rig(levelled(frame, level).rig, any_rig=True)
    dropped = [frame.rig[name] for name in rig.names if name not in frame.images]
    black = {c.name: np.zeros((c.height, c.width, 3), np.uint8) for c in dropped}
    given = {name: black[name] if name in black else frame.images[name] for name in rig.names}
    calibration = without(Calibration.of(rig), np.isin(rig.names, list(black))).to(device)
    images = torch.from_numpy(model.prepare(given, frame.rig))[None].to(device)
    motion = frame.world_from_ego[None], frame.can_bus, frame.negative_quaternion
    return InputFrames((frame.drive,), frame.stamp_ns, images, calibration, *motion, level)


def stored_scenes(
    model: Model, source: Source, device: torch.device, count: int, any_rig: bool
) -> Iterator[Scene]:
    assert source.dataset is not None
    for frame in frames_with_new_rigs(source.dataset, count):
        with checks.about(source.subject(frame.name)):
            model.input_rig(frame.mounted_rig, any_rig)
    for index in range(count):
        frame = source.dataset[index]
        with checks.about(source.subject(frame.name)):  # a missing image already names its frame
            model.input_rig(frame.mounted_rig, any_rig)
        truth = stored_truth(model, source, index, frame)
        yield moment_of(model, frame, device, any_rig), [truth]


class Viewer(NamedTuple):
    """All of a model that decides which frames are rendered for it."""

    rig: Rig
    history_seconds: float


class Compiled(NamedTuple):
    """A compiled simulator, called with one shape. A shape that training used costs little."""

    backend: str = "inductor"
    shape: tuple[int, int] = (8, 2)


def simulated_scenes(
    model: Model | Viewer,
    device: torch.device,
    frames: int,
    grids: Sequence[Grid],
    compiled: Compiled | None = None,
) -> Iterator[Scene]:
    """The simulator's drives for scoring, from seeds that training never draws.

    Whole drives side by side, a history's age between frames. Only the last may be cut short.
    """
    backend = compiled.backend if compiled else False
    simulator = simulate.Simulator(model.rig, device, compile=backend)
    calibration = Calibration.of(model.rig).to(device)
    points = {grid: torch.tensor(grid.points()[:1, ..., :2], device=device) for grid in grids}
    interval = model.history_seconds or _FRAME_SECONDS
    length = max(int(simulate.DRIVE_SECONDS / interval), 1)
    whole, rest = divmod(frames, length)
    at_once = max(_PIXELS_AT_ONCE[device.type] // sum(c.width * c.height for c in model.rig), 1)
    parts = np.array_split(np.arange(whole), math.ceil(whole / at_once)) if whole else []
    for numbers, count in [*((part, length) for part in parts), (np.array([whole]), rest)]:
        seeds = numbers + simulate.FIRST_SCORING_SEED
        times = np.arange(count, dtype=np.float64) * interval
        drives = tuple(f"seed-{seed}" for seed in seeds)
        shape = compiled.shape if compiled else (len(seeds), 1)
        rendered = _rendered(simulator, seeds, times, shape, list(points.values()))
        for seconds, (images, poses, *labels) in zip(times, rendered, strict=True):
            world, boxes, classes, observed, tracks, *maps = (each.cpu().numpy() for each in labels)
            truths = [
                Truth(
                    f"{drives[i]} at {seconds:g} s",
                    drives[i],
                    world[i],
                    Labels(boxes[i, used], classes[i, used], observed[i, used], tracks[i, used]),
                    {grid: layers[i] for grid, layers in zip(points, maps, strict=True)},
                    round(seconds * 1e9),
                )
                for i, used in enumerate(classes >= 0)
            ]
            posed = calibration.with_poses(poses)
            yield InputFrames(drives, round(seconds * 1e9), images, posed, world), truths


def _rendered(
    simulator: simulate.Simulator,
    seeds: Integers,
    times: Floats,
    shape: tuple[int, int],
    points: Sequence[Tensor],
) -> Iterator[list[Tensor]]:
    """At each time, the tensors of all the drives, made by calls of (drives, times) `shape`."""
    width, length = shape
    groups = np.resize(seeds, (math.ceil(len(seeds) / width), width))

    def tensors(clips: simulate.Clips, t: int) -> list[Tensor]:
        fields = clips.images, clips.ego_from_camera, clips.world_from_ego
        labels = clips.boxes, clips.classes, clips.observed, clips.tracks
        maps = [clips.segmentation(t, each.expand(width, -1, -1, -1)) for each in points]
        return [each[:, t] for each in (*fields, *labels)] + maps

    for start in range(0, len(times), length):
        some = times[start : start + length]
        filled = np.tile(np.resize(some, length), (width, 1))
        all_clips = [simulator.clips(group, filled) for group in groups]
        for t in range(len(some)):
            pieces = zip(*(tensors(clips, t) for clips in all_clips), strict=True)
            yield [torch.cat(each)[: len(seeds)] for each in pieces]
