"""Training batches. Each follows from the seed and its number alone, so a run can resume anywhere.

The host `draws` a few tensors of fixed shape, and `batch` does the rest on the device.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fastbev import simulate
from fastbev.data import UNKNOWN, Dataset, Frame, Labels
from fastbev.data.frame import Segmentation
from fastbev.data.source import Source, renumbering, require_among
from fastbev.errors import Error
from fastbev.geometry import Grid, Rig, checks
from fastbev.geometry.poses import inverse
from fastbev.nn.interface import Model, Targets
from fastbev.ops import Calibration
from fastbev.train.augmentation import ImageChange, changed_boxes, draw_new_from_old
from fastbev.train.following import can_bus_of, history_choice, is_published
from fastbev.train.recipe import BevAugmentation, Recipe
from fastbev.train.replay import Tensors


class Shot(NamedTuple):
    images: Tensor  # (B, N, H, W, 3) uint8
    calibration: Calibration


class Batch(NamedTuple):
    now: Shot
    before: Shot | None  # None for a model that takes no history
    now_from_before: Tensor
    has_history: Tensor
    targets: tuple[Targets, ...]  # for each grid
    labelled: Tensor | None = None  # (B,) bool: whose boxes are known, where some may not be
    # For a published BEVFormer: its (B, 18) readings, and `now` and `before` as whole images.
    can_bus: Tensor | None = None
    whole: tuple[Shot, Shot | None] | None = None


class Batches(Protocol):
    def draws(self, first_step: int) -> Iterator[Tensors]: ...

    def batch(self, draw: Tensors) -> Batch: ...


@dataclass(frozen=True)
class Share:
    """This process's place among those that train together."""

    rank: int = 0
    count: int = 1


def batches_for(
    model: Model, source: Source, recipe: Recipe, device: torch.device, share: Share
) -> Batches:
    require_among(model.classes, source.classes, source.name)
    require_among(model.map_classes, source.map_classes, f"the map of {source.name}")
    if source.dataset is None:
        return SimulatorBatches(model, recipe, device, share, [model.grid])
    return DatasetBatches(model, source, source.dataset, recipe, share)


class SimulatorBatches:
    """New drives every step, rendered on the device."""

    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        device: torch.device,
        share: Share,
        grids: Sequence[Grid],
    ) -> None:
        self._recipe, self._share, self._age = recipe, share, model.history_seconds
        compiled = recipe.machine.compiles("simulator", device) and recipe.machine.compile_backend
        self._simulator = simulate.Simulator(model.rig, device, compile=compiled)
        self._calibration = Calibration.of(model.rig).to(device)
        self._classes = torch.tensor(renumbering(simulate.CLASSES, model.classes), device=device)
        layers = [simulate.MAP_CLASSES.index(name) for name in model.map_classes]
        self._layers = torch.tensor(layers, dtype=torch.int64, device=device)
        self._points = [
            torch.tensor(grid.points()[0, ..., :2], dtype=torch.float32, device=device)
            for grid in grids
        ]

    def draws(self, first_step: int) -> Iterator[Tensors]:
        size, augmentation = self._recipe.batch, self._recipe.augmentation
        for step in itertools.count(first_step):
            random = np.random.default_rng([self._recipe.seed, step, self._share.rank])
            now = random.uniform(self._age, simulate.DRIVE_SECONDS, (size, 1))
            changes = np.array([draw_new_from_old(augmentation.bev, random) for _ in range(size)])
            arrays = {
                "seeds": random.integers(simulate.FIRST_SCORING_SEED, size=size),
                "times": (now - ([self._age, 0] if self._age else [0])).astype(np.float32),
                "has_history": random.random(size) >= augmentation.without_history,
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
            return Shot(clips.images[:, t].contiguous(), calibration)

        labels = boxes.contiguous(), self._classes[clips.classes[:, -1]], clips.observed[:, -1]
        maps = (clips.segmentation(-1, p).index_select(1, self._layers) for p in all_points)
        targets = tuple(Targets(*labels, segmentation) for segmentation in maps)
        return Batch(shot(-1), shot(0) if self._age else None, motion, draw["has_history"], targets)


class DatasetBatches(torch.utils.data.Dataset[Tensors | Error]):
    """Every frame once in each shuffled pass, read and augmented on the host.

    With `needs_labels` false, what the data does not say is marked as unknown, not refused.
    `rig` replaces the model's.
    """

    def __init__(
        self,
        model: Model,
        source: Source,
        dataset: Dataset,
        recipe: Recipe,
        share: Share,
        needs_labels: bool = True,
        rig: Rig | None = None,
    ) -> None:
        self._source, self._dataset, self._recipe, self._share = source, dataset, recipe, share
        self._rig, self._age = rig or model.rig, model.history_seconds
        self._needs_labels, self._reads_can = needs_labels, is_published(model)
        # Labels that lack a class would teach that it is never there.
        self._has_classes = set(model.classes) <= set(dataset.classes)
        self._points = model.grid.points()[0, ..., :2]
        self._classes = renumbering(dataset.classes, model.classes)
        self._layers = renumbering(model.map_classes, dataset.map_classes)[:-1]
        self._calibration = Calibration.of(self._rig)

    def draws(self, first_step: int) -> Iterator[Tensors]:
        steps, workers = range(first_step, 2**62), self._recipe.machine.workers
        for draw in DataLoader(self, batch_size=None, sampler=steps, num_workers=workers):
            if isinstance(draw, Error):
                raise draw
            yield draw

    def __getitem__(self, step: int) -> Tensors | Error:
        size = self._recipe.batch
        first = (step * self._share.count + self._share.rank) * size
        try:
            samples = [self._sample(place) for place in range(first, first + size)]
        except Error as error:
            return error  # a worker would raise it with its traceback in the message
        if any(sample.keys() != samples[0].keys() for sample in samples):
            return Error(f"{self._source.name}: give masks to the rigs of all frames, or of none")
        return {name: torch.stack([sample[name] for sample in samples]) for name in samples[0]}

    def batch(self, draw: Tensors) -> Batch:
        def shot(when: str) -> Shot:
            arrays: dict[str, Any] = {n: draw.get(f"{when}.{n}") for n in _CALIBRATION_ARRAYS}
            return Shot(draw[f"{when}.images"], replace(self._calibration, **arrays))

        before = shot("before") if self._age else None
        targets = Targets(*(draw.get(name) for name in Targets._fields))  # type: ignore[arg-type]
        motion = draw["now_from_before"], draw["has_history"]
        optional = draw.get("labelled"), draw.get("can_bus")
        return Batch(shot("now"), before, *motion, (targets,), *optional)

    def _sample(self, place: int) -> Tensors:
        seed, augmentation = self._recipe.seed, self._recipe.augmentation
        epoch, offset = divmod(place, len(self._dataset))
        index = int(np.random.default_rng([seed, epoch, 1]).permutation(len(self._dataset))[offset])
        random = np.random.default_rng([seed, place, 2])
        frame = self._dataset[index]
        earlier = self._earlier(index, frame)
        forth = draw_new_from_old(augmentation.bev, random)
        back = np.linalg.inv(forth)
        changes = [ImageChange.draw(augmentation.image, random) for _ in self._rig]
        motion = inverse(frame.world_from_ego) @ (earlier or frame).world_from_ego
        arrays = {
            "now_from_before": (forth @ motion @ back).astype(np.float32),
            "has_history": np.array(
                bool(earlier) and random.random() >= augmentation.without_history
            ),
        }
        if len(self._layers):
            arrays["segmentation"] = self._segmentation(index, self._points @ back[:2, :2].T)
        sample = {name: torch.from_numpy(array) for name, array in arrays.items()}
        sample |= self._objects(frame, forth)
        if self._reads_can:
            before = earlier.world_from_ego[None] if earlier and arrays["has_history"] else None
            sample["can_bus"] = can_bus_of(frame.world_from_ego[None], before, frame.can_bus)[0]
        shots = {"now": self._shot(frame, changes, forth)}
        if self._age:
            shots["before"] = self._shot(earlier, changes, forth) if earlier else shots["now"]
        return sample | {f"{when}.{k}": v for when, shot in shots.items() for k, v in shot.items()}

    def _segmentation(self, index: int, points: checks.Floats) -> Segmentation:
        layers = np.full((len(self._layers), *points.shape[:-1]), UNKNOWN, np.uint8)
        if (known := self._layers >= 0).any():
            layers[known] = self._dataset.segmentation(index, points)[self._layers[known]]
        return layers

    def _earlier(self, index: int, frame: Frame) -> Frame | None:
        candidates: list[Frame] = []
        for other in map(self._dataset.__getitem__, range(index - 1, -1, -1) if self._age else ()):
            if other.drive != frame.drive:
                break
            candidates.append(other)
            if frame.stamp_ns - other.stamp_ns >= self._age * 1e9:
                break
        chosen = history_choice([each.stamp_ns for each in candidates], frame.stamp_ns, self._age)
        return None if chosen is None else candidates[chosen]

    def _objects(self, frame: Frame, new_from_old: checks.Floats) -> Tensors:
        limit, labels = self._recipe.max_objects, frame.labels
        known = {}
        if not self._needs_labels:
            known["labelled"] = torch.tensor(labels is not None and self._has_classes)
            labels = labels if known["labelled"] else _NO_OBJECTS
        with checks.about(self._source.subject(frame.name)):
            if labels is None:
                raise Error(
                    "it has no labels to train on (a frame with no objects has an empty list)"
                )
            kept = np.flatnonzero(self._classes[labels.classes] >= 0)
            if len(kept) > limit:
                raise Error(f"it has {len(kept)} objects, but max_objects is {limit}: raise it")
        boxes, classes = torch.zeros(limit, 9), torch.full((limit,), -1)
        observed = torch.zeros(limit, dtype=torch.bool)
        old = torch.from_numpy(labels.boxes[None, kept])
        boxes[: len(kept)] = changed_boxes(old, torch.from_numpy(new_from_old[None]))[0]
        classes[: len(kept)] = torch.from_numpy(self._classes[labels.classes[kept]])
        observed[: len(kept)] = torch.from_numpy(labels.observed[kept])
        scores = torch.ones(limit)
        if labels.scores is not None:
            scores[: len(kept)] = torch.from_numpy(labels.scores[kept])
        return {"boxes": boxes, "classes": classes, "observed": observed, "scores": scores} | known

    def _shot(
        self, frame: Frame, changes: Sequence[ImageChange], new_from_old: checks.Floats
    ) -> Tensors:
        with checks.about(self._source.subject(frame.name)):
            originals = [frame.rig[name] for name in self._rig.names]
            if any(camera.ego_from_camera is None for camera in originals):
                raise Error("a camera is placed by a homography, but a model needs its pose")
        size = self._rig[0].width, self._rig[0].height
        fitted = [
            change.apply(camera, frame.images[camera.name], *size)
            for change, camera in zip(changes, originals, strict=True)
        ]
        rig = Rig(camera for camera, _ in fitted)
        poses = new_from_old @ np.array([camera.ego_from_camera for camera in rig])
        calibration = Calibration.of(rig).with_poses(poses)
        arrays = {name: getattr(calibration, name) for name in _CALIBRATION_ARRAYS}
        shot = {name: torch.tensor(array[0]) for name, array in arrays.items() if array is not None}
        return shot | {"images": torch.from_numpy(np.stack([image for _, image in fitted]))}


_CALIBRATION_ARRAYS = "matrices", "intrinsics", "optics", "masks"
_NO_OBJECTS = Labels(np.zeros((0, 9)), np.zeros(0, np.int64), np.zeros(0, bool))


def _between(world_from_now: Tensor, world_from_before: Tensor) -> Tensor:
    """`now_from_before` in float32. A general inverse would wait for the device."""
    relative = world_from_before.clone()
    relative[:, :3, 3] -= world_from_now[:, :3, 3]
    top = (world_from_now[:, :3, :3, None] * relative[:, :3, None]).sum(1)
    return torch.cat([top, relative[:, 3:]], 1).float()
