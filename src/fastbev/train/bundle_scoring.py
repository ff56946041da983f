"""Scoring a bundle on the very frames that its checkpoint is scored on."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from fastbev.data.source import Source
from fastbev.errors import Error
from fastbev.metrics.tally import Prediction, Scored, Tally, Truth
from fastbev.runtime import Bundle, Engine, OnnxEngine, Pipeline
from fastbev.runtime.driving import blank_image
from fastbev.runtime.scoring import prediction_of, score_stored
from fastbev.train.scoring import SIMULATED_FRAMES, Compiled, Scene, Viewer, simulated_scenes

Found = tuple[Prediction, list[Truth]]
DriveJob = Callable[[Engine | None], list[Found]]  # runs one drive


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

    The simulator runs there too, unless `render_on` names another device. On the CPU, with no
    `engine` given, its drives share out the cores.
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
    tally, place = Tally(bundle, source, classes), render_on or torch.device(device)
    viewer = Viewer(bundle.trained_rig, bundle.history_seconds)
    scenes = simulated_scenes(viewer, place, frames or SIMULATED_FRAMES, [bundle.grid], compiled)
    jobs = simulated_jobs(bundle, scenes, device, blank)
    spread = engine is None and device == "cpu"
    for found in over_the_cores(jobs) if spread else (f for job in jobs for f in job(engine)):
        tally.add(*found)
        if progress:
            progress(1)
    return tally.scored()


def over_the_cores(jobs: Iterable[DriveJob]) -> Iterator[Found]:
    """In order, on ONNX Runtime. A core for each drive is faster than all of them for one."""
    cores, waiting = OnnxEngine().threads, iter(jobs)
    first = list(itertools.islice(waiting, cores))
    threads = cores // max(len(first), 1)
    with ThreadPoolExecutor(cores) as pool:
        running = deque(pool.submit(job, OnnxEngine(threads)) for job in first)
        del first
        for job in waiting:  # only a few drives' images are held at once
            running.append(pool.submit(job, OnnxEngine(threads)))
            yield from running.popleft().result()
        for future in running:
            yield from future.result()


def simulated_jobs(
    bundle: Bundle, scenes: Iterable[Scene], device: str = "cpu", blank: bool = False
) -> Iterator[DriveJob]:
    """Drives are rendered side by side, but a pipeline follows one at a time."""
    for drives, group in itertools.groupby(scenes, lambda scene: scene[0].drives):
        side_by_side = list(group)
        for drive in range(len(drives)):
            yield partial(_follow, bundle, side_by_side, drive, device, blank)


def _follow(
    bundle: Bundle,
    scenes: Sequence[Scene],
    drive: int,
    device: str,
    blank: bool,
    engine: Engine | None,
) -> list[Found]:
    found, rig = [], bundle.trained_rig
    with Pipeline.load(bundle, device, engine=engine, rig=rig) as pipeline:
        for index, (moment, truths) in enumerate(scenes):
            images = moment.images[drive]
            if blank:
                grey = blank_image(rig[0].height, rig[0].width, index % 2 == 1)
                images = torch.tensor(grey).expand_as(images)
            images = images.to(device).contiguous()
            result = pipeline.step(
                dict(zip(rig.names, images, strict=True)),
                moment.world_from_ego[drive],
                moment.stamp_ns,
                ego_from_camera=torch.as_tensor(moment.calibration.matrices[drive]).cpu().numpy(),
            )
            if result.message:
                raise Error(f"{truths[drive].subject}: {result.message}")
            found.append((prediction_of(result), [truths[drive]]))
    return found
