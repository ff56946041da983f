"""Training batches. Each follows from the seed and its number alone, so a run can resume anywhere.

The host `draws` a few tensors of fixed shape, and `batch` does the rest on the device.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fastbev import simulate
from fastbev.data.source import Source, renumbering, require_among
from fastbev.geometry import Grid
from fastbev.nn.interface import Model, Targets
from fastbev.ops import Calibration
from fastbev.train.augmentation import changed_boxes, draw_new_from_old
from fastbev.train.recipe import BevAugmentation, Recipe
from fastbev.train.replay import Tensors
from fastbev.train.sources import SIMULATED_DRIVES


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
    earlier_can_bus: Tensor | None = None  # of `before`
    ego_from_level: Tensor | None = None  # (B, 4, 4) from the frame that `whole` is posed in


class Batches(Protocol):
    def draws(self, first_step: int) -> Iterator[Tensors]: ...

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
        compiled = recipe.machine.compiles("simulator", device) and recipe.machine.compile_backend
        self._simulator = simulate.Simulator(model.rig, device, compile=compiled)
        self._calibration = Calibration.of(model.rig).to(device)
        self._classes = torch.tensor(renumbering(source.classes, model.classes), device=device)
        require_among(model.map_classes, source.map_classes, f"the map of {source.name}")
        layers = renumbering(model.map_classes, source.map_classes)[:-1]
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


def _between(world_from_now: Tensor, world_from_before: Tensor) -> Tensor:
    """`now_from_before` in float32. A general inverse would wait for the device."""
    relative = world_from_before.clone()
    relative[:, :3, 3] -= world_from_now[:, :3, 3]
    top = (world_from_now[:, :3, :3, None] * relative[:, :3, None]).sum(1)
    return torch.cat([top, relative[:, 3:]], 1).float()
