"""Scoring a bundle on a data set, through its pipeline."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastbev.data.source import Source
from fastbev.errors import Error
from fastbev.metrics.tally import Prediction, Scored, Tally, stored_truth
from fastbev.runtime.bundle import Bundle
from fastbev.runtime.driving import Driver
from fastbev.runtime.engine import Engine
from fastbev.runtime.result import Result


def score_stored(
    bundle: Bundle,
    source: Source,
    device: str = "cpu",
    *,
    engine: Engine | None = None,
    frames: int | None = None,
    classes: Sequence[str] = (),
    blank: bool = False,
    any_rig: bool = False,
    progress: Callable[[int], object] | None = None,
    **options: Any,
) -> Scored:
    """The options are those of `train.scoring.score`, and then of `Pipeline.load`.

    A frame that is degraded, other than by a dropped camera, is an error.
    """
    if source.dataset is None:
        raise Error(f"{source.name} has no stored frames: use train.bundle_scoring.score_bundle")
    tally = Tally(bundle, source, classes)
    driver = Driver(bundle, blank, device=device, engine=engine, any_rig=any_rig, **options)
    for index, step in enumerate(driver.along(source.dataset, frames)):
        truth = stored_truth(bundle, source, index, step.frame)
        # A camera that the data says was dropped is no fault, but an unreadable image is.
        missing = set(step.frame.rig.names) - set(step.frame.images)
        dropped = missing and missing.isdisjoint(source.dataset[index].images)
        if step.result is None or (step.message and not dropped):
            raise Error(f"{truth.subject}: {step.message}")
        tally.add(prediction_of(step.result), [truth])
        if progress:
            progress(1)
    return tally.scored()


def prediction_of(result: Result) -> Prediction:
    return Prediction(
        result.boxes[None],
        result.scores[None],
        result.labels[None].astype(np.int64),
        result.segmentation[None] == 1,
        result.history_age > 0,
    )
