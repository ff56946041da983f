"""Scoring a model on a data set, a replayed log, or simulator seeds that training never draws."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastbev import simulate
from fastbev.data import Dataset, Frame, Labels
from fastbev.data.inputs import frames_with_new_rigs
from fastbev.data.level_frame import ego_from_level, levelled
from fastbev.data.source import Source
from fastbev.geometry import Grid, Rig, checks
from fastbev.geometry.checks import Floats, Integers
from fastbev.metrics.tally import Scored, Tally, Truth, stored_truth
from fastbev.nn.interface import Model
from fastbev.ops import Calibration
from fastbev.train.following import Follower, Moment
from fastbev.train.recipe import Recipe
from fastbev.train.shots import without

SIMULATED_FRAMES = 2000
_FRAME_SECONDS = 0.5  # for a model that takes no history
_PIXELS_AT_ONCE = {"cpu": 1_000_000, "cuda": 12_000_000}


Scene = tuple[Moment, list[Truth]]


class Viewer(NamedTuple):
    """All of a model that decides which frames are rendered for it."""

    rig: Rig
    history_seconds: float


class Compiled(NamedTuple):
    """A compiled simulator, called with one shape. A shape that training used costs little."""

    backend: str = "inductor"
    shape: tuple[int, int] = (8, 2)

    @staticmethod
    def as_in(recipe: Recipe, model: Model, device: torch.device) -> "Compiled | None":
        if not recipe.machine.compiles("simulator", device):
            return None
        shape = recipe.batch, 2 if model.history_seconds else 1
        return Compiled(recipe.machine.compile_backend, shape)


def score(
    model: Model,
    source: Source,
    device: torch.device,
    *,
    frames: int | None = None,
    classes: Sequence[str] = (),
    blank: bool = False,
    any_rig: bool = False,
    compiled: Compiled | None = None,
    progress: Callable[[int], object] | None = None,
) -> Scored:
    """Scores a model that is in evaluation mode on `device`.

    `frames` limits the count. `classes` are the only ones scored, if given. With `blank`, every
    image is a flat grey, which shows what the model can guess without looking.
    """
    tally, follower = Tally(model, source, classes), Follower(model)
    if source.dataset is None:
        scenes = simulated_scenes(model, device, frames or SIMULATED_FRAMES, [model.grid], compiled)
    else:
        scenes = stored_scenes(model, source, source.dataset, device, frames, any_rig)
    for moment, truths in scenes:
        if blank:
            moment = moment._replace(images=torch.full_like(moment.images, 128))
        tally.add(follower(moment), truths)
        if progress:
            progress(len(truths))
    return tally.scored()


def moment_of(model: Model, frame: Frame, device: torch.device, any_rig: bool = False) -> Moment:
    model.input_rig(frame.mounted_rig, any_rig)
    level = ego_from_level(frame, model.lidar_position)
    rig = model.input_rig(levelled(frame, level).rig, any_rig=True)
    dropped = [frame.rig[name] for name in rig.names if name not in frame.images]
    black = {c.name: np.zeros((c.height, c.width, 3), np.uint8) for c in dropped}
    given = {name: black[name] if name in black else frame.images[name] for name in rig.names}
    calibration = without(Calibration.of(rig), np.isin(rig.names, list(black))).to(device)
    images = torch.from_numpy(model.prepare(given, frame.rig))[None].to(device)
    motion = frame.world_from_ego[None], frame.can_bus, frame.negative_quaternion
    return Moment((frame.drive,), frame.stamp_ns, images, calibration, *motion, level)


def stored_scenes(
    model: Model,
    source: Source,
    dataset: Dataset,
    device: torch.device,
    frames: int | None,
    any_rig: bool,
) -> Iterator[Scene]:
    count = min(len(dataset), frames or len(dataset))
    for frame in frames_with_new_rigs(dataset, count):
        with checks.about(source.subject(frame.name)):
            model.input_rig(frame.mounted_rig, any_rig)
    for index in range(count):
        frame = dataset[index]
        with checks.about(source.subject(frame.name)):  # a missing image already names its frame
            model.input_rig(frame.mounted_rig, any_rig)
        truth = stored_truth(model, source, index, frame)
        yield moment_of(model, frame, device, any_rig), [truth]


def simulated_scenes(
    model: Model | Viewer,
    device: torch.device,
    frames: int,
    grids: Sequence[Grid],
    compiled: Compiled | None = None,
) -> Iterator[Scene]:
    """Whole drives side by side, a history's age between frames. Only the last may be cut short."""
    simulator = simulate.Simulator(
        model.rig, device, compile=compiled.backend if compiled else False
    )
    calibration = Calibration.of(model.rig).to(device)
    points = {grid: torch.tensor(grid.points()[:1, ..., :2], device=device) for grid in grids}
    interval = model.history_seconds or _FRAME_SECONDS
    length = max(int(simulate.DRIVE_SECONDS / interval), 1)
    whole, rest = divmod(frames, length)
    at_once = max(_PIXELS_AT_ONCE[device.type] // sum(c.width * c.height for c in model.rig), 1)
    parts = np.array_split(np.arange(whole), math.ceil(whole / at_once)) if whole else []
    for numbers, count in [*((part, length) for part in parts), (np.array([whole]), rest)]:
        seeds, times = (
            numbers + simulate.FIRST_SCORING_SEED,
            np.arange(count, dtype=np.float64) * interval,
        )
        drives = tuple(f"seed-{seed}" for seed in seeds)
        shape = compiled.shape if compiled else (len(seeds), 1)
        rendered = _rendered(simulator, seeds, times, shape, list(points.values()))
        for seconds, (images, poses, *labels) in zip(times, rendered, strict=True):
            world, boxes, classes, observed, *maps = (each.cpu().numpy() for each in labels)
            truths = [
                Truth(
                    f"{drives[i]} at {seconds:g} s",
                    drives[i],
                    world[i],
                    Labels(boxes[i, used], classes[i, used], observed[i, used]),
                    {grid: layers[i] for grid, layers in zip(points, maps, strict=True)},
                )
                for i, used in enumerate(classes >= 0)
            ]
            posed = calibration.with_poses(poses)
            yield Moment(drives, round(seconds * 1e9), images, posed, world), truths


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
        labels = clips.boxes, clips.classes, clips.observed
        maps = [clips.segmentation(t, each.expand(width, -1, -1, -1)) for each in points]
        return [each[:, t] for each in (*fields, *labels)] + maps

    for start in range(0, len(times), length):
        some = times[start : start + length]
        filled = np.tile(np.resize(some, length), (width, 1))
        all_clips = [simulator.clips(group, filled) for group in groups]
        for t in range(len(some)):
            pieces = zip(*(tensors(clips, t) for clips in all_clips), strict=True)
            yield [torch.cat(each)[: len(seeds)] for each in pieces]
