"""Scoring a bundle on the very frames that its checkpoint is scored on."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch

from fastbev.data.source import Source
from fastbev.errors import Error
from fastbev.metrics.tally import Scored, Tally, Truth
from fastbev.runtime import Bundle, Engine, Pipeline, Result
from fastbev.runtime.driving import GREY
from fastbev.runtime.scoring import prediction_of, score_stored
from fastbev.train.scoring import SIMULATED_FRAMES, Compiled, Scene, Viewer, simulated_scenes


def score_bundle(
    bundle: Bundle,
    source: Source,
    device: str = "cpu",
    *,
    engine: Engine | None = None,
    render_on: torch.device | None = None,
    frames: int | None = None,
    classes: Sequence[str] = (),
    blank: bool = False,
    any_rig: bool = False,
    compiled: Compiled | None = None,
    progress: Callable[[int], object] | None = None,
) -> Scored:
    """As `scoring.score`, through a pipeline on `device`.

    The simulator runs there too, unless `render_on` names another device.
    """
    if source.dataset is not None:
        return score_stored(
            bundle,
            source,
            device,
            engine=engine,
            frames=frames,
            classes=classes,
            blank=blank,
            any_rig=any_rig,
            progress=progress,
        )
    tally, rig = Tally(bundle, source, classes), bundle.trained_rig
    viewer, place = Viewer(rig, bundle.history_seconds), render_on or torch.device(device)
    scenes = simulated_scenes(viewer, place, frames or SIMULATED_FRAMES, [bundle.grid], compiled)
    with Pipeline.load(bundle, device, engine=engine, rig=rig) as pipeline:
        for _, side_by_side in itertools.groupby(scenes, lambda scene: scene[0].drives):
            for result, truth in _one_by_one(pipeline, list(side_by_side), blank):
                if result.message:
                    raise Error(f"{truth.subject}: {result.message}")
                tally.add(prediction_of(result), [truth])
                if progress:
                    progress(1)
    return tally.scored()


def _one_by_one(
    pipeline: Pipeline, scenes: Sequence[Scene], blank: bool
) -> Iterator[tuple[Result, Truth]]:
    """Drives are rendered side by side, but a pipeline follows one at a time."""
    for drive in range(len(scenes[0][1])):
        pipeline.reset()
        for moment, truths in scenes:
            images = moment.images[drive].to(pipeline.device).contiguous()
            result = pipeline.step(
                dict(
                    zip(
                        pipeline.rig.names,
                        torch.full_like(images, GREY) if blank else images,
                        strict=True,
                    )
                ),
                moment.world_from_ego[drive],
                moment.stamp_ns,
                ego_from_camera=torch.as_tensor(moment.calibration.matrices[drive]).cpu().numpy(),
            )
            yield result, truths[drive]
