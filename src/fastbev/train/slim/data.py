"""Which frames are held back to judge a student, and the batches that the others give."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from fastbev import simulate
from fastbev.data import Dataset, Frame
from fastbev.data.layouts import Selection, Source, among
from fastbev.errors import Error
from fastbev.evaluate.models import is_published
from fastbev.geometry import Rig, checks
from fastbev.nn.interface import Model
from fastbev.train.batches import (
    SECOND,
    Batch,
    Batches,
    PairedBatches,
    Share,
    SimulatorBatches,
    has_histories,
    open_source,
    too_slow,
    training_source,
)
from fastbev.train.optimiser import Tensors
from fastbev.train.recipe import BevAugmentation, DataSettings, Recipe
from fastbev.train.slim.settings import SlimSettings
from fastbev.train.stored_batches import DatasetBatches

GAP_SECONDS = 2.0  # left out between the two parts of a single drive


class FrameRecord(NamedTuple):
    drive: str
    name: str
    stamp_ns: int
    labels: int | None  # how many
    content: str  # a digest of its poses, lenses and boxes


@dataclass(frozen=True)
class Part:
    """`entries` lists the frames of a stored source."""

    source: Source
    entries: Sequence[FrameRecord] = ()

    @staticmethod
    def of(source: Source) -> "Part":
        dataset = source.dataset
        frames = (dataset[index] for index in range(len(dataset))) if dataset is not None else ()
        return Part(source, [_record(frame) for frame in frames])

    def chosen(self, indices: Sequence[int]) -> "Part":
        if self.source.dataset is None:
            return self
        dataset: Dataset = Selection(self.source.dataset, indices)
        return Part(replace(self.source, dataset=dataset), [self.entries[i] for i in indices])

    @property
    def drives(self) -> list[list[int]]:
        """The frames of each."""
        places = itertools.groupby(range(len(self.entries)), lambda i: self.entries[i].drive)
        return [list(indices) for _, indices in places]

    @property
    def has_boxes(self) -> bool:
        return self.source.dataset is None or any(e.labels is not None for e in self.entries)

    @property
    def identity(self) -> str:
        """The same wherever the data is kept."""
        if self.source.dataset is None:
            return self.source.name
        classes = self.source.classes
        renamed = () if classes == getattr(self.source.dataset, "classes", classes) else classes
        digest = hashlib.sha256(json.dumps([*self.entries, *renamed]).encode()).hexdigest()
        return f"{len(self.entries)} frames, {digest[:12]}"


class Split(NamedTuple):
    training: Part
    held_back: Part
    rig: Rig | None  # the raw cameras of stored training data


def split(
    teacher: Model,
    data: DataSettings,
    validation: DataSettings | None,
    settings: SlimSettings,
    device: torch.device,
) -> Split:
    whole = Part.of(training_source(data, teacher.rig, device))
    if validation is not None:
        training, held_back = whole, Part.of(open_source(validation, teacher.rig, device))
        _require_apart(training, held_back)
    elif whole.source.dataset is None:
        training = held_back = whole  # training never draws the seeds that are scored
    else:
        early, late = divided(whole, settings.held_back, settings.frames)
        if not early:
            raise Error(
                f"{whole.source.name} is one drive, too short to hold back its end after a gap of "
                f"{GAP_SECONDS:g} s: record more, or give --validation"
            )
        training, held_back = whole.chosen(early), whole.chosen(late)
    rigs = [_checked_rig(teacher, part.source, settings.any_rig) for part in (training, held_back)]
    dataset, seconds = training.source.dataset, teacher.history_seconds
    if dataset is not None and seconds and not has_histories(dataset, seconds):
        raise Error(
            f"{too_slow(training.source.name, seconds)}, and a student would never learn to use "
            "one: give frames that are closer together"
        )
    limited = held_back.chosen(range(min(len(held_back.entries), settings.frames)))
    return Split(training, limited, rigs[0])


def _checked_rig(teacher: Model, source: Source, any_rig: bool) -> Rig | None:
    if source.dataset is None:
        return None
    frame = source.dataset[0]
    with checks.about(source.subject(frame.name)):
        names = teacher.input_rig(frame.mounted_rig, any_rig).names
    return Rig((frame.mounted_rig[name] for name in names), frame.rig.footprint)


def divided(whole: Part, share: float, most: int) -> tuple[list[int], list[int]]:
    """The frames that train, if a single drive is long enough for any, and those held back."""
    drives, count = whole.drives, len(whole.entries)
    wanted = max(min(round(share * count), most), 1)
    if len(drives) == 1:
        last = whole.entries[count - wanted].stamp_ns - GAP_SECONDS * 1e9
        early = [i for i in range(count - wanted) if whole.entries[i].stamp_ns <= last]
        return early, list(range(count - wanted, count))
    # Spread over the recordings, but labelled drives first, as they give the better judgement.
    shuffled = [drives[i] for i in np.random.RandomState(0).permutation(len(drives))]
    shuffled.sort(key=lambda drive: all(whole.entries[i].labels is None for i in drive))
    held: set[int] = set()
    for drive in shuffled:
        if len(held) < wanted and 2 * (len(held) + len(drive)) <= count:
            held.update(drive)
    return [i for i in range(count) if i not in held], sorted(held)


def _require_apart(training: Part, held_back: Part) -> None:
    seen = {entry[:3] for entry in training.entries}
    if shared := next((entry for entry in held_back.entries if entry[:3] in seen), None):
        subject = held_back.source.subject(shared.name)
        raise Error(f"{subject} is in the training data too: give other drives as --validation")


def _record(frame: Frame) -> FrameRecord:
    """Its digest is of rounded numbers, so that it is the same on every machine."""
    parts: list[ArrayLike] = [frame.world_from_ego]
    for camera in frame.rig:
        lens = camera.lens
        parts += [camera.ground_homography, (lens.fx, lens.fy, lens.cx, lens.cy, *lens.parameters)]
    if frame.labels is not None:
        parts += [frame.labels.boxes, frame.labels.classes, frame.labels.observed]
    numbers = np.concatenate([np.ravel(each) for each in parts]).round(4)
    digest = hashlib.sha256((np.nan_to_num(numbers) + 0.0).tobytes()).hexdigest()
    count = None if frame.labels is None else len(frame.labels)
    return FrameRecord(frame.drive, frame.name, frame.stamp_ns, count, digest)


class StudentBatches:
    """Batches for a student and its teacher, which need no labels.

    `rig` is that of stored data, as it was recorded.
    """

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


class _WithWholeImages(PairedBatches):
    """The same frames fitted and whole, as both follow from one recipe."""

    def batch(self, draw: Tensors) -> Batch:
        fitted, whole = self.both(draw)
        return fitted._replace(
            whole=(whole.now, whole.before),
            can_bus=whole.can_bus,
            earlier_can_bus=whole.earlier_can_bus,
            ego_from_level=draw.get(SECOND + "ego_from_level"),
        )
