"""The histories that stored frames give, and the model for data that gives none."""

import itertools
import math

import numpy as np

from fastbev.data import Dataset, Frame
from fastbev.evaluate.models import AGE_TOLERANCE, history_choice
from fastbev.nn.conv_model import ConvModel
from fastbev.nn.interface import Model
from fastbev.nn.models import build_model, own_backbone

_TRIED, _LEAST_SHARE = 100, 0.1  # frames, and how many of them need a history
_OLD_ENOUGH = 0.98  # of the wanted age: with jitter, a frame more would be read in vain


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
    histories, tried = (
        Histories(dataset, seconds),
        np.random.RandomState(0).permutation(len(dataset)),
    )
    indices = tried[:_TRIED].tolist()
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
