"""Which of the labelled frames train the model, and which are held back to measure agreement."""

from dataclasses import dataclass

import numpy as np

from fastbev.adapt.settings import AdaptSettings
from fastbev.data import Dataset
from fastbev.data.source import Source
from fastbev.errors import Error
from fastbev.geometry import Rig
from fastbev.train.model_labels import sureness
from fastbev.train.slim.split import Part, divided

SURE = 0.3  # the score from which a label, or a box of the model's, is drawn and counted


@dataclass(frozen=True)
class Frames:
    whole: Part
    training: Part
    held_back: Part | None
    scarce: bool  # so few drives that a last stretch of training takes in the held-back frames
    rig: Rig
    counts: dict[str, int]  # of sure labels, by class

    @property
    def most_labels(self) -> int:
        """In one frame, and at least 1."""
        return max(entry.labels or 1 for entry in self.whole.entries)

    @staticmethod
    def of(name: str, dataset: Dataset, settings: AdaptSettings) -> "Frames":
        whole, first = _rejoined(Part.of(Source.of(name, dataset))), dataset[0]
        counts = np.zeros(len(dataset.classes), np.int64)
        for frame in map(dataset.__getitem__, range(len(dataset))):
            if set(frame.rig.names) != set(first.rig.names):
                raise Error(
                    f"drive {frame.drive!r} has other cameras than {first.drive!r}: "
                    "adapt to one rig at a time"
                )
            if (labels := frame.labels) is not None:
                counts += np.bincount(
                    labels.classes[sureness(labels) >= SURE], minlength=len(counts)
                )
        training, held = divided(whole, settings.held_back, settings.frames)
        if not (settings.held_back and training and held):
            training, held = list(range(len(dataset))), []
        return Frames(
            whole,
            whole.chosen(training),
            whole.chosen(held[: settings.frames]) if held else None,
            bool(held) and len(whole.drives) * settings.held_back < 1,
            first.mounted_rig,
            dict(zip(dataset.classes, counts.tolist(), strict=True)),
        )


def _rejoined(part: Part) -> Part:
    """A frame with no pose is stored as a drive of its own, but is no less like its neighbours."""
    entries = list(part.entries)
    for drive in part.drives[1:]:
        if len(drive) == 1:
            entries[drive[0]] = entries[drive[0]]._replace(drive=entries[drive[0] - 1].drive)
    return Part(part.source, entries)
