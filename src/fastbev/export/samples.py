"""Calibrating INT8 on some frames of whatever data is at hand, with no labels and no training."""

import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastbev.data import Dataset, Frame, open_dataset
from fastbev.data.drives import Drive, drive_of, drives_of
from fastbev.data.recordings import Recording, open_recording
from fastbev.data.recordings.sources import is_dataset
from fastbev.errors import Error
from fastbev.files import PathLike
from fastbev.geometry import Rig, checks, poses
from fastbev.nn import quant
from fastbev.nn.interface import Model
from fastbev.nn.quant import outputs_on
from fastbev.ops import Calibration
from fastbev.simulate import Simulator

FRAMES = 24
_SIMULATED_FRAMES, _MOST_READ = 8, 3000  # of one drive, since a recording decodes every frame
_AGE_TOLERANCE = 0.38  # of a history, as in a pipeline
# A path, "simulator", a data set, a recording, drives, or single frames: see docs/export.md.
Data = PathLike | Dataset | Recording | Iterable[Any]
Shot = tuple[Tensor, Calibration]


class Sample(NamedTuple):
    now: Shot
    before: Shot | None = None
    now_from_before: Tensor = torch.eye(4)[None]
    has_history: Tensor = torch.tensor([True])


def in_int8(model: Model, data: Data, rig: Rig, any_rig: bool) -> quant.Int8Model:
    """The model is on the CPU. `rig` is of the raw images, for data that has none of its own."""
    int8 = quant.quantise(model)
    with checks.about("data"):
        samples = list(islice(_samples(model, data, rig, any_rig), FRAMES))
        if not samples:
            raise Error("it has no frame with an image from every camera")
    quant.calibrate(int8, samples)
    quant.keep_in_float(int8, quant.sensitivity(int8, samples))
    int8.errors = _errors(int8, model, samples[:: max(len(samples) // 4, 1)])
    return int8


@torch.no_grad()
def _errors(int8: Model, model: Model, samples: list[Sample]) -> dict[str, float]:
    """Each output's relative error against the float model's."""
    misses, sizes = defaultdict[str, float](float), defaultdict[str, float](float)
    for sample in samples:
        found, wanted = (outputs_on(each, sample).heads for each in (int8, model))
        for name, own in found.items():
            misses[name] += float((own.double() - wanted[name].double()).square().sum())
            sizes[name] += float(wanted[name].double().square().sum())
    return {name: round((misses[name] / max(sizes[name], 1e-30)) ** 0.5, 5) for name in sizes}


def _samples(model: Model, data: Any, rig: Rig, any_rig: bool) -> Iterator[Sample]:
    if isinstance(data, str) and data == "simulator":
        yield from _simulated(model, model.input_rig(rig, any_rig))
        return
    if isinstance(data, str | os.PathLike):
        if not os.path.exists(data):
            raise Error(f"there is nothing at {data}")
        stored = is_dataset(Path(data), rig.names)
        data = open_dataset(data) if stored else open_recording(rig, [os.fspath(data)])
    if isinstance(data, Recording) or hasattr(data, "segmentation"):
        data = [drive_of(data)] if isinstance(data, Recording) else drives_of(data)
    if not isinstance(data, Iterable):
        raise Error(f"it is {checks.shown(data)}, expected a path, a data set or frames")
    items: list[Any] = [data] if isinstance(data, Mapping) else [*islice(data, _MOST_READ)]
    stride = max(len(items) // FRAMES, 1)
    if all(isinstance(each, Drive) for each in items):
        stride = max(sum(min(drive.count, _MOST_READ) for drive in items) // FRAMES, 1)
        frames = (each for drive in items for each in drive.frames(_MOST_READ))
        yield from _along(model, frames, stride, any_rig)
    elif all(isinstance(each, Frame) for each in items):
        yield from _along(model, ((each, True) for each in items), stride, any_rig)
    else:
        cameras = Calibration.of(model.input_rig(rig, any_rig)).to("cpu")
        shots = [(_prepared(model, each, rig), cameras) for each in items[::stride]]
        yield from map(Sample, shots, [None, *shots])


def _along(
    model: Model, frames: Iterable[tuple[Frame, bool]], stride: int, any_rig: bool
) -> Iterator[Sample]:
    def shot(frame: Frame) -> Shot:
        cameras = Calibration.of(model.input_rig(frame.mounted_rig, any_rig)).to("cpu")
        return _prepared(model, frame.images, frame.mounted_rig), cameras

    def is_whole(frame: Frame) -> bool:
        return set(frame.images) >= set(model.input_rig(frame.mounted_rig, any_rig).names)

    recent, seconds = deque[Frame](maxlen=64), model.history_seconds
    for index, (frame, posed) in enumerate(each for each in frames if is_whole(each[0])):
        if index % stride == stride // 2:
            earlier = [each for each in recent if each.drive == frame.drive]
            misses = [abs((frame.stamp_ns - each.stamp_ns) / 1e9 - seconds) for each in earlier]
            if posed and min(misses, default=np.inf) <= _AGE_TOLERANCE * seconds:
                before = earlier[np.argmin(misses)]
                motion = poses.inverse(frame.world_from_ego) @ before.world_from_ego
                yield Sample(shot(frame), shot(before), torch.tensor(motion[None]).float())
            else:
                yield Sample(shot(frame))
        recent.extend([frame] if posed and seconds else [])


def _prepared(model: Model, images: Any, rig: Rig) -> Tensor:
    """From raw images by camera name, or from what the module itself takes."""
    if isinstance(images, Mapping):
        return torch.from_numpy(model.prepare(images, rig))[None]
    shape = 1, len(rig), 3, model.rig[0].height, model.rig[0].width
    if not isinstance(images, Tensor | np.ndarray) or images.shape not in (shape, shape[1:]):
        raise Error(
            f"a frame is {checks.shown(getattr(images, 'shape', images))}, "
            f"expected images by camera name, or a tensor {shape}"
        )
    settings: Any = model.get_submodule("preprocess").preprocessing
    normalised = torch.as_tensor(images).cpu().reshape(shape).movedim(2, -1)
    levels = normalised * torch.tensor(settings.std) + torch.tensor(settings.mean)
    return (levels if settings.order == "rgb" else levels.flip(-1)).round().clamp(0, 255).byte()


def _simulated(model: Model, cameras: Rig) -> Iterator[Sample]:
    simulator, calibration = Simulator(cameras), Calibration.of(cameras).to("cpu")
    times = [4.0, 4.0 + model.history_seconds] if model.history_seconds else [4.0]
    for seed in range(_SIMULATED_FRAMES):
        clips = simulator.clips([seed], [times])
        motion = (clips.world_from_ego[:, -1].inverse() @ clips.world_from_ego[:, 0]).float()
        yield Sample((clips.images[:, -1], calibration), (clips.images[:, 0], calibration), motion)
