"""Training batches. Each follows from the seed and its number alone, so a run can resume anywhere.

The host `draws` a few tensors of fixed shape, and `batch` does the rest on the device.
"""

import itertools
import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastbev import data, simulate
from fastbev.data import Dataset, Frame
from fastbev.data.layouts import SIMULATOR, Source, is_rendered, renumbering
from fastbev.errors import Error
from fastbev.evaluate.models import AGE_TOLERANCE, Compiled, history_choice, is_published
from fastbev.geometry import Camera, Grid, Rig
from fastbev.nn.conv_model import ConvModel
from fastbev.nn.interface import UNKNOWN, Model, Outputs, Targets
from fastbev.nn.models import build_model, own_backbone
from fastbev.nn.quant import readings_of
from fastbev.ops import Calibration
from fastbev.train.loading import changed_boxes, draw_new_from_old, flips_images
from fastbev.train.optimiser import Tensors
from fastbev.train.recipe import BevAugmentation, DataSettings, Recipe

Draws = Generator[Tensors, None, None]

SIMULATED_DRIVES = Source(SIMULATOR, None, True, simulate.CLASSES, simulate.MAP_CLASSES)
_MEMBERS = "classes", "map_classes", "__len__", "__getitem__"
_EVERY_FRAME = 100  # a second

_TRIED, _LEAST_SHARE = 100, 0.1  # frames, and how many of them need a history
_OLD_ENOUGH = 0.98  # of the wanted age: with jitter, a frame more would be read in vain

_STAND_INS = {"cyclist": "bicycle", "cone": "traffic_cone"}  # nuScenes' names for the simulator's

SECOND = "second."  # starts the names of the second source's tensors in a paired draw
# What stands in an unused place for an object, and for a field that one kind of batch leaves out.
_NO_OBJECT = {"boxes": 0, "classes": -1, "observed": 0, "scores": 1, "either_way": 0}
_ABSENT = _NO_OBJECT | {"known": 1, "cameras": 1, "masks": 1, "segmentation": UNKNOWN}
CALIBRATION_ARRAYS = "matrices", "intrinsics", "optics", "masks"


def is_traffic_log(settings: DataSettings) -> bool:
    return settings.path != SIMULATOR and is_rendered(settings.path)


def open_source(settings: DataSettings, rig: Rig, device: torch.device) -> Source:
    """`rig` and `device` are for replaying a traffic log."""
    path = settings.path
    if not is_rendered(path):
        source = Source.of(path, data.open_dataset(**settings.model_dump(exclude={"rename"})))
    elif settings != DataSettings(path=path, rename=settings.rename):
        raise Error(f"{path} is rendered as it is read, so it takes only a path and rename")
    elif path == SIMULATOR:
        source = SIMULATED_DRIVES
    else:
        replay = simulate.Simulator(rig, device, traffic=simulate.TrafficLog.load(path))
        drives = simulate.SimulatedDrives(replay, [simulate.FIRST_SCORING_SEED], rate=_EVERY_FRAME)
        source = Source.of(path, drives)
    return source.renamed(settings.rename or {})


def training_source(settings: DataSettings, rig: Rig, device: torch.device) -> Source:
    if is_traffic_log(settings):
        raise Error(f"to train on {settings.path}, first write it out with `fastbev simulate`")
    return open_source(settings, rig, device)


def given_source(argument: str, dataset: data.Dataset) -> Source:
    """Of a Dataset that was passed in Python."""
    if missing := [name for name in _MEMBERS if not hasattr(dataset, name)]:
        raise Error(f"{argument} is a {type(dataset).__name__} with no {missing[0]}, not a Dataset")
    if not len(dataset):
        raise Error(f"{argument} has no frames")
    return Source.of(f"the {argument} set", dataset)


def compiled_as_in(recipe: Recipe, model: Model, device: torch.device) -> Compiled | None:
    """The simulator as training compiled it."""
    if not recipe.machine.compiles("simulator", device):
        return None
    return Compiled(recipe.machine.compile_backend, (recipe.batch, 1 + bool(model.history_seconds)))


def torch_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise Error("PyTorch finds no CUDA device: use --device cpu")
    return torch.device(name)


class Histories:
    """Finds the earlier frame that a pipeline would take, `seconds` before."""

    def __init__(self, dataset: Dataset, seconds: float) -> None:
        self._dataset, self._seconds = dataset, seconds
        self._times: dict[int, tuple[str, int]] = {}  # of frames seen, which are slow to read

    def earlier(self, index: int, frame: Frame) -> tuple[int, Frame] | None:
        self._times[index] = frame.drive, frame.stamp_ns
        read: dict[int, Frame] = {}
        stamps = []
        for other in range(index - 1, -1, -1) if self._seconds else ():
            if other not in self._times:
                read[other] = self._dataset[other]
                self._times[other] = read[other].drive, read[other].stamp_ns
            drive, stamp_ns = self._times[other]
            if drive != frame.drive:
                break
            stamps.append(stamp_ns)
            if frame.stamp_ns - stamp_ns >= _OLD_ENOUGH * self._seconds * 1e9:
                break
        if (chosen := history_choice(stamps, frame.stamp_ns, self._seconds)) is None:
            return None
        found = index - 1 - chosen
        return found, read.get(found) or self._dataset[found]


def has_histories(dataset: Dataset, seconds: float) -> bool:
    """Whether enough frames have one for a model to learn its use."""
    histories = Histories(dataset, seconds)
    indices = np.random.RandomState(0).permutation(len(dataset))[:_TRIED].tolist()
    needed = math.ceil(_LEAST_SHARE * len(indices))
    found = (index for index in indices if histories.earlier(index, dataset[index]))
    return len(list(itertools.islice(found, needed))) == needed


def too_slow(name: str, seconds: float) -> str:
    least, most = (round(seconds * (1 + side * AGE_TOLERANCE), 3) for side in (-1, 1))
    return f"{name} has too few frames {least:g} to {most:g} s apart to give a history"


def without_history(model: Model) -> Model:
    """A model that takes none, and gives what this one gives on a drive's first frame."""
    if not model.history_seconds:
        return model
    plain = build_model(
        model.config.replace(history_seconds=0), own_backbone(model), pretrained=False
    )
    weights = model.state_dict()
    if isinstance(plain, ConvModel):  # the history's channels come last
        name = "encoder.fuse.0.0.weight"
        weights[name] = weights[name][:, : plain.get_parameter(name).shape[1]]
    plain.load_state_dict(weights)
    return plain.train(model.training)


class Shot(NamedTuple):
    """A batch's images at one time, with their calibration."""

    images: Tensor  # (B, N, H, W, 3) uint8
    calibration: Calibration


class Batch(NamedTuple):
    """What a step of training, calibration or distillation takes."""

    now: Shot
    before: Shot | None  # None for a model that takes no history
    now_from_before: Tensor
    has_history: Tensor
    targets: tuple[Targets, ...]  # for each grid
    labelled: Tensor | None = None  # (B,) bool: whose boxes are known, where some may not be
    # For a published BEVFormer: its (B, 18) readings, and `now` and `before` as whole images.
    can_bus: Tensor | None = None
    whole: tuple[Shot, Shot | None] | None = None
    earlier_can_bus: Tensor | None = None  # of `before`
    ego_from_level: Tensor | None = None  # (B, 4, 4) from the frame that `whole` is posed in


def run_on(batch: Batch, model: Model, part: Callable[..., Outputs] | None = None) -> Outputs:
    """The model, or its `encode`, on the batch's present frames, given their history."""
    now, before, extras = batch.now, batch.before, readings_of(model, batch)
    if is_published(model):
        now, before = batch.whole or (now, before)
    part = part or model
    if before is None:
        return part(*now, **extras)
    readings = readings_of(model, batch, "earlier_can_bus")
    history = model.history_of(before.images, before.calibration, **readings)
    return part(*now, history, batch.now_from_before, batch.has_history, **extras)


class Batches(Protocol):
    def draws(self, first_step: int) -> Draws: ...

    def batch(self, draw: Tensors) -> Batch: ...


@dataclass(frozen=True)
class Share:
    """This process's place among those that train together."""

    rank: int = 0
    count: int = 1


class SimulatorBatches:
    """New drives every step, rendered on the device."""

    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        device: torch.device,
        share: Share,
        grids: Sequence[Grid],
        source: Source = SIMULATED_DRIVES,
    ) -> None:
        self._recipe, self._share, self._age = recipe, share, model.history_seconds
        scale, first = recipe.render_scale, model.rig[0]
        size = round(scale * first.width), round(scale * first.height)
        rig = model.rig if scale == 1 else model.rig.map(lambda c: c.resize(*size))
        how = recipe.machine.compiles("simulator", device) and recipe.machine.compile_backend
        self._simulator = simulate.Simulator(rig, device, compile=how, car_parks=recipe.car_parks)
        self._calibration = Calibration.of(model.rig).to(device)
        self._flipped = Calibration.of(model.rig.map(Camera.flip)).to(device)
        classes = renumbering(source.classes, model.classes)
        stand_ins = renumbering([_STAND_INS.get(n, n) for n in source.classes], model.classes)
        self._classes = torch.tensor(np.where(classes >= 0, classes, stand_ins), device=device)
        layers = renumbering(model.map_classes, source.map_classes)[:-1]
        self._layers = torch.tensor(layers, device=device)
        self._points = [
            torch.tensor(grid.points()[0, ..., :2], dtype=torch.float32, device=device)
            for grid in grids
        ]

    def draws(self, first_step: int) -> Draws:
        size, augmentation = self._recipe.batch, self._recipe.augmentation
        for step in itertools.count(first_step):
            random = np.random.default_rng([self._recipe.seed, step, self._share.rank])
            now = random.uniform(self._age, simulate.DRIVE_SECONDS, (size, 1))
            changes = np.array([draw_new_from_old(augmentation.bev, random) for _ in range(size)])
            arrays = {
                "seeds": random.integers(simulate.FIRST_SCORING_SEED, size=size),
                "times": (now - ([self._age, 0] if self._age else [0])).astype(np.float32),
                "has_history": random.random(size) >= augmentation.without_history,
                "flipped": np.array([flips_images(augmentation.bev, each) for each in changes]),
                "new_from_old": changes.astype(np.float32),
                "old_from_new": np.linalg.inv(changes).astype(np.float32),
            }
            yield {name: torch.from_numpy(array) for name, array in arrays.items()}

    def batch(self, draw: Tensors) -> Batch:
        clips = self._simulator.clips(draw["seeds"], draw["times"])
        poses, boxes = clips.ego_from_camera, clips.boxes[:, -1]
        motion = _between(clips.world_from_ego[:, -1], clips.world_from_ego[:, 0])
        all_points = [points.expand(len(boxes), -1, -1, -1) for points in self._points]
        if self._recipe.augmentation.bev != BevAugmentation():
            forth, back = draw["new_from_old"], draw["old_from_new"]
            poses, motion = forth[:, None, None] @ poses, forth @ motion @ back
            boxes = changed_boxes(boxes, forth)
            all_points = [
                (p[..., None, :] * back[:, None, None, :2, :2]).sum(-1) for p in all_points
            ]

        def shot(t: int) -> Shot:
            calibration = self._calibration.with_poses(poses[:, t].contiguous())
            plain = Shot(_enlarged(clips.images[:, t], calibration.image_shape), calibration)
            mirrors = self._recipe.augmentation.bev.mirror_images
            return self._mirrored(plain, draw["flipped"]) if mirrors else plain

        labels = boxes.contiguous(), self._classes[clips.classes[:, -1]], clips.observed[:, -1]
        maps = (clips.segmentation(-1, p)[:, self._layers] for p in all_points)
        drawn = self._layers[:, None, None] >= 0
        targets = tuple(Targets(*labels, torch.where(drawn, each, UNKNOWN)) for each in maps)
        return Batch(shot(-1), shot(0) if self._age else None, motion, draw["has_history"], targets)

    def _mirrored(self, shot: Shot, flipped: Tensor) -> Shot:
        def chosen(mirrored: Tensor, plain: Tensor) -> Tensor:
            return torch.where(flipped.view(-1, *[1] * (plain.ndim - 1)), mirrored, plain)

        arrays: dict[str, Any] = {
            name: chosen(getattr(self._flipped, name), plain)
            for name in ("intrinsics", "optics", "masks")
            if (plain := getattr(shot.calibration, name)) is not None
        }
        return Shot(chosen(shot.images.flip(3), shot.images), replace(shot.calibration, **arrays))


def _enlarged(images: Tensor, shape: tuple[int, int]) -> Tensor:
    if images.shape[2:4] == shape:
        return images.contiguous()
    planes = functional.interpolate(
        images.flatten(0, 1).movedim(-1, 1).float(), shape, mode="bilinear"
    )
    return planes.round().byte().movedim(1, -1).contiguous().view(*images.shape[:2], *shape, 3)


def _between(world_from_now: Tensor, world_from_before: Tensor) -> Tensor:
    """`now_from_before` in float32. A general inverse would wait for the device."""
    relative = world_from_before.clone()
    relative[:, :3, 3] -= world_from_now[:, :3, 3]
    top = (world_from_now[:, :3, :3, None] * relative[:, :3, None]).sum(1)
    return torch.cat([top, relative[:, 3:]], 1).float()


class PairedBatches:
    """Two sources that are drawn together. A subclass says how their batches become one."""

    def __init__(self, first: Batches, second: Batches) -> None:
        self._first, self._second = first, second

    def draws(self, first_step: int) -> Draws:
        both = self._first.draws(first_step), self._second.draws(first_step)
        for first, second in zip(*both, strict=True):
            yield first | {SECOND + name: tensor for name, tensor in second.items()}

    def both(self, draw: Tensors) -> tuple[Batch, Batch]:
        own = {k.removeprefix(SECOND): v for k, v in draw.items() if k.startswith(SECOND)}
        return self._first.batch(draw), self._second.batch(own)


class MixedBatches(PairedBatches):
    """Stored and then simulated frames, so that a few stored ones are not learned by heart.

    It is one batch, not two passes, so that BatchNorm treats both kinds as it will at run time.
    """

    def batch(self, draw: Tensors) -> Batch:
        first, second = self.both(draw)
        return Batch(
            _joined_shot(first.now, second.now),
            first.before and second.before and _joined_shot(first.before, second.before),
            torch.cat([first.now_from_before, second.now_from_before]),
            torch.cat([first.has_history, second.has_history]),
            (_joined_targets(first.targets[0], second.targets[0]),),
        )


def _joined_shot(stored: Shot, simulated: Shot) -> Shot:
    arrays: dict[str, Any] = {}
    for name in CALIBRATION_ARRAYS:
        pair = (getattr(shot.calibration, name) for shot in (stored, simulated))
        arrays[name] = _joined(name, *pair, len(stored.images), len(simulated.images))
    return Shot(torch.cat([stored.images, simulated.images]), replace(stored.calibration, **arrays))


def _joined_targets(stored: Targets, simulated: Targets) -> Targets:
    places = max(stored.boxes.shape[1], simulated.boxes.shape[1])

    def padded(name: str, values: Tensor | None) -> Tensor | None:
        if values is None or name not in _NO_OBJECT:
            return values
        sides = (0, 0) * (values.ndim - 2) + (0, places - values.shape[1])
        return functional.pad(values, sides, value=_NO_OBJECT[name])

    fields: list[Any] = [
        _joined(name, padded(name, a), padded(name, b), len(stored.boxes), len(simulated.boxes))
        for name, a, b in zip(Targets._fields, stored, simulated, strict=True)
    ]
    return Targets(*fields)


def _joined(name: str, first: Tensor | None, second: Tensor | None, *sizes: int) -> Tensor | None:
    """Either may be left out, or have one row for all its samples."""
    if (like := second if first is None else first) is None:
        return None
    parts = (torch.full_like(like[:1], _ABSENT[name]) if p is None else p for p in (first, second))
    return torch.cat([p.expand(n, *p.shape[1:]) for p, n in zip(parts, sizes, strict=True)])


class Objective(nn.Module):
    """A batch to its losses, as one module that DDP can wrap and torch.compile can trace.

    `grid_index` chooses among a batch's targets. `settled` parts keep BatchNorm's statistics.
    """

    def __init__(
        self,
        model: Model,
        bfloat16: bool,
        grid_index: int = 0,
        settled: Sequence[nn.Module] = (),
        either_way: float = 0.0,
    ) -> None:
        super().__init__()
        self.model, self.mixed, self.grid_index = model, bfloat16, grid_index
        self._settled, self._either_way = tuple(settled), either_way

    def train(self, mode: bool = True) -> "Objective":
        super().train(mode)
        for part in self._settled:
            part.eval()
        return self

    def forward(self, batch: Batch) -> Tensors:
        device = batch.now.images.device.type
        # Lightning's own autocast would also round the poses and boxes that it is given.
        with torch.autocast(device, torch.bfloat16, self.mixed, cache_enabled=False):
            outputs = run_on(batch, self.model)
        targets = batch.targets[self.grid_index]
        if self._either_way:
            least = torch.full_like(targets.observed, self._either_way, dtype=torch.float32)
            given = targets.either_way
            targets = targets._replace(either_way=least if given is None else least.maximum(given))
        return self.model.loss(outputs, targets)
