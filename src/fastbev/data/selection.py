"""Part of a data set: some of its frames, classes and map classes."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from fastbev.data.frame import Dataset, Frame, Segmentation, is_model_labelled, is_simulated
from fastbev.errors import Error
from fastbev.geometry import checks


class Selection:
    """Classes take the order given, and objects of the others are dropped. None keeps all."""

    def __init__(
        self,
        dataset: Dataset,
        frames: Sequence[int] | None = None,
        classes: Sequence[str] | None = None,
        map_classes: Sequence[str] | None = None,
    ) -> None:
        self._dataset, self.simulated = dataset, is_simulated(dataset)
        self.model_labelled = is_model_labelled(dataset)
        self._frames = range(len(dataset)) if frames is None else list(frames)
        self.classes = dataset.classes if classes is None else tuple(classes)
        self.map_classes = dataset.map_classes if map_classes is None else tuple(map_classes)
        self._layers = _indices("map class", self.map_classes, dataset.map_classes)
        self._renumbered = np.full(len(dataset.classes), -1)
        self._renumbered[_indices("class", self.classes, dataset.classes)] = range(
            len(self.classes)
        )

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, index: int) -> Frame:
        frame = self._dataset[self._frames[index]]
        if (labels := frame.labels) is None:
            return frame
        classes = self._renumbered[labels.classes]
        kept = np.flatnonzero(classes >= 0)
        return replace(frame, labels=replace(labels.subset(kept), classes=classes[kept]))

    def rig_key(self, index: int) -> Hashable:
        key = getattr(self._dataset, "rig_key", None)
        return key and key(self._frames[index])

    def segmentation(self, index: int, points_in_ego: ArrayLike) -> Segmentation:
        return self._dataset.segmentation(self._frames[index], points_in_ego)[self._layers]


def _indices(kind: str, wanted: tuple[str, ...], known: tuple[str, ...]) -> list[int]:
    for name in wanted:
        if name not in known:
            raise Error(f"unknown {kind} {checks.shown(name)}: the data has {list(known)}")
        if wanted.count(name) > 1:
            raise Error(f"{kind} {name!r} is asked for twice")
    return [known.index(name) for name in wanted]
