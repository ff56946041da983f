"""Which frames train a student, and which are held back to judge it."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from fastbev.data import Dataset, Frame
from fastbev.data.selection import Selection
from fastbev.data.source import Source
from fastbev.errors import Error
from fastbev.geometry import Rig, checks
from fastbev.nn.interface import Model
from fastbev.train.histories import has_histories, too_slow
from fastbev.train.recipe import DataSettings
from fastbev.train.slim.settings import SlimSettings
from fastbev.train.sources import is_traffic_log, open_source

GAP_SECONDS = 2.0  # left out between the two parts of a single drive


class Entry(NamedTuple):
    drive: str
    name: str
    stamp_ns: int
    labels: int | None  # how many
    content: str  # a digest of its poses, lenses and boxes


@dataclass(frozen=True)
class Part:
    """`entries` lists the frames of a stored source."""

    source: Source
    entries: Sequence[Entry] = ()

    @staticmethod
    def of(source: Source) -> "Part":
        dataset = source.dataset
        frames = (dataset[index] for index in range(len(dataset))) if dataset is not None else ()
        entries = [
            Entry(
                f.drive, f.name, f.stamp_ns, None if f.labels is None else len(f.labels), _digest(f)
            )
            for f in frames
        ]
        return Part(source, entries)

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
    if is_traffic_log(data):
        raise Error(f"to train on {data.path}, first write it out with `fastbev simulate`")
    whole = Part.of(open_source(data, teacher.rig, device))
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


def _digest(frame: Frame) -> str:
    """Rounded, so that it is the same on every machine."""
    parts: list[ArrayLike] = [frame.world_from_ego]
    for camera in frame.rig:
        lens = camera.lens
        parts += [camera.ground_homography, (lens.fx, lens.fy, lens.cx, lens.cy, *lens.parameters)]
    if frame.labels is not None:
        parts += [frame.labels.boxes, frame.labels.classes, frame.labels.observed]
    numbers = np.concatenate([np.ravel(each) for each in parts]).round(4)
    return hashlib.sha256((np.nan_to_num(numbers) + 0.0).tobytes()).hexdigest()
