"""Batches for a student and its teacher, which need no labels."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from fastbev import simulate
from fastbev.data.source import among
from fastbev.errors import Error
from fastbev.evaluate.models import is_published
from fastbev.geometry import Rig
from fastbev.nn.interface import Model
from fastbev.train.batches import Batch, Batches, Share, SimulatorBatches
from fastbev.train.recipe import BevAugmentation, Recipe
from fastbev.train.replay import Tensors
from fastbev.train.slim.split import Part
from fastbev.train.stored_batches import DatasetBatches

_WHOLE = "whole."


class Lessons:
    """`rig` is that of stored data, as it was recorded."""

    def __init__(self, part: Part, rig: Rig | None, device: torch.device) -> None:
        self._part, self._rig, self._device = part, rig, device

    def labelled(self, model: Model) -> bool:
        """Whether any frame says where all the classes of the model are."""
        source = self._part.source
        known = _has_all(source.classes, model.classes)
        if source.dataset is None:
            return known and _has_all(source.map_classes, model.map_classes)
        return known and self._part.has_boxes

    def batches(self, student: Model, teacher: Model, recipe: Recipe) -> Batches:
        own = self._for(student, recipe)
        if is_published(teacher) and not is_published(student):
            return _WithWholeImages(own, self._for(teacher, recipe))
        return own

    def sample(self, model: Model, recipe: Recipe, count: int) -> list[Batch]:
        batches = self._for(model, recipe)
        return [
            batches.batch({name: tensor.to(self._device) for name, tensor in draw.items()})
            for draw in itertools.islice(batches.draws(0), count)
        ]

    def _for(self, model: Model, recipe: Recipe) -> Batches:
        source = self._part.source
        if is_published(model) and recipe.augmentation.bev != BevAugmentation():
            raise Error("a published BEVFormer cannot follow augmentation.bev: leave it out")
        if source.dataset is None or self._rig is None:
            if not _has_all(source.map_classes, model.map_classes):
                names = ", ".join(simulate.MAP_CLASSES)
                raise Error(f"the simulator's map has only {names}: slim this model on recordings")
            return SimulatorBatches(model, recipe, self._device, Share(), [model.grid], source)
        rig = model.input_rig(self._rig, any_rig=True)
        return DatasetBatches(model, source, source.dataset, recipe, Share(), False, rig)


def _has_all(known: Sequence[str], wanted: Sequence[str]) -> bool:
    return len(among(wanted, known)) == len(wanted)


class _WithWholeImages:
    """The same frames twice, as both follow from one recipe."""

    def __init__(self, fitted: Batches, whole: Batches) -> None:
        self._fitted, self._whole = fitted, whole

    def draws(self, first_step: int) -> Iterator[Tensors]:
        both = self._fitted.draws(first_step), self._whole.draws(first_step)
        for fitted, whole in zip(*both, strict=True):
            yield fitted | {_WHOLE + name: tensor for name, tensor in whole.items()}

    def batch(self, draw: Tensors) -> Batch:
        own = {k.removeprefix(_WHOLE): v for k, v in draw.items() if k.startswith(_WHOLE)}
        whole = self._whole.batch(own)
        return self._fitted.batch(draw)._replace(
            whole=(whole.now, whole.before),
            can_bus=whole.can_bus,
            earlier_can_bus=whole.earlier_can_bus,
            ego_from_level=own.get("ego_from_level"),
        )
