"""The order in which training takes a data set's frames, and class balancing."""

import numpy as np

from fastbev.data import Dataset
from fastbev.geometry.checks import Floats, Integers


def repeat_factors(dataset: Dataset, classes: Integers, power: float) -> Floats:
    """For each frame, the share of frames that show its rarest class, to the minus `power`.

    This is the repeat factor sampling of LVIS (Gupta et al., 2019), where the power is 0.5.
    `classes` takes the data's classes to the model's, or to -1.
    """
    shown = np.zeros((len(dataset), classes.max() + 2), bool)  # the last column is for -1
    for index, row in enumerate(shown):
        if (labels := dataset[index].labels) is not None:
            row[classes[labels.classes[labels.observed]]] = True
    rarity = len(shown) / shown.sum(0).clip(min=1)
    return np.asarray((shown * rarity)[:, :-1].max(1, initial=1) ** power)


class FrameOrder:
    """Shuffled passes of `count` frames: each frame once, or in proportion to its weight."""

    def __init__(self, count: int, seed: int, weights: Floats | None = None) -> None:
        self._count, self._seed, self._weights = count, seed, weights
        self._epoch, self._frames = -1, np.arange(count)

    def __getitem__(self, place: int) -> int:
        epoch, offset = divmod(place, self._count)
        if epoch != self._epoch:
            random = np.random.default_rng([self._seed, epoch, 1])
            self._epoch, self._frames = epoch, random.permutation(self._count)
            if self._weights is not None:
                # Evenly spaced draws give every frame its due to within one.
                ends = np.cumsum(self._weights) * (self._count / self._weights.sum())
                self._frames = np.searchsorted(ends[:-1], self._frames + random.random(), "right")
        return int(self._frames[offset])
