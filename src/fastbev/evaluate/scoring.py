"""Choosing the frames, and running a model, a bundle or another set of labels on them."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fastbev.data import Dataset
from fastbev.data.layouts import Source, among
from fastbev.errors import Error
from fastbev.evaluate import Found, HostPrediction, stored_truth, tally
from fastbev.geometry import Grid
from fastbev.metrics.report import Scored
from fastbev.runtime import Bundle, Engine, OnnxEngine, Pipeline, Result
from fastbev.runtime.driving import Driver, blank_image

if TYPE_CHECKING:
    from fastbev.evaluate.models import Compiled, Scene
    from fastbev.nn.interface import Model

DriveJob = Callable[[Engine | None], Iterator[Found]]  # runs one drive

GRID = Grid(x=(-50, 50), y=(-50, 50), cell=0.5)

SIMULATED_FRAMES = 2000


def prediction_of(result: Result) -> HostPrediction:
    return HostPrediction(
        result.boxes[None],
        result.scores[None],
        result.labels[None].astype(np.int64),
        result.segmentation[None] == 1,
        result.history_age > 0,
        result.tracks[None],
        result.tracked.boxes[None, : len(result.boxes)],
    )


def on_stored(
    bundle: Bundle,
    source: Source,
    engine: Engine | None,
    device: str = "cpu",
    frames: int | None = None,
    blank: bool = False,
    any_rig: bool = False,
) -> Iterator[Found]:
    """A frame that is degraded, other than by a camera that failed in the data, is an error."""
    assert source.dataset is not None
    driver = Driver(bundle, blank, device=device, engine=engine, any_rig=any_rig)
    for index, step in enumerate(driver.along(source.dataset, frames)):
        truth = stored_truth(bundle, source, index, step.frame)
        # A camera that the data says was dropped is no fault, but an unusable image is.
        stored, read = source.dataset[index].images, step.frame.images
        unusable = any(
            c.name not in read or read[c.name].shape[:2] != (c.height, c.width)
            for c in step.frame.rig
            if c.name in stored
        )
        if step.result is None or unusable or _lacks_more_than_cameras(step.result):
            raise Error(f"{truth.subject}: {step.message}")
        yield prediction_of(step.result), [truth]


def _lacks_more_than_cameras(result: Result) -> bool:
    """A camera that is black or frozen costs the score what it would cost the vehicle."""
    return not {"bad_pose", "bad_can", "bad_stamp"}.isdisjoint(result.events)


def on_simulated(
    bundle: Bundle, scenes: Iterable[Scene], engine: Engine | None, device: str, blank: bool
) -> Iterator[Found]:
    """Drives are rendered side by side, but a pipeline follows one at a time."""
    rig = bundle.trained_rig

    def follow(group: Sequence[Scene], drive: int, engine: Engine | None) -> Iterator[Found]:
        with Pipeline.load(bundle, device, engine=engine, rig=rig) as pipeline:
            for index, (moment, truths) in enumerate(group):
                images = moment.images[drive]
                if blank:
                    grey = blank_image(rig[0].height, rig[0].width, index % 2 == 1)
                    images = images.new_tensor(grey).expand_as(images)
                images = images.to(device).contiguous()
                result = pipeline.step(
                    dict(zip(rig.names, images, strict=True)),
                    moment.world_from_ego[drive],
                    moment.stamp_ns,
                    ego_from_camera=np.array(moment.calibration.matrices[drive].tolist()),
                )
                if _lacks_more_than_cameras(result):
                    raise Error(f"{truths[drive].subject}: {result.message}")
                yield prediction_of(result), [truths[drive]]

    groups = (list(group) for _, group in itertools.groupby(scenes, lambda scene: scene[0].drives))
    jobs = (partial(follow, group, drive) for group in groups for drive in range(len(group[0][1])))
    spread = engine is None and device == "cpu"
    return over_the_cores(jobs) if spread else (found for job in jobs for found in job(engine))


def over_the_cores(jobs: Iterable[DriveJob]) -> Iterator[Found]:
    """In order, on ONNX Runtime. A core for each drive is faster than all of them for one."""
    cores, waiting = OnnxEngine().threads, iter(jobs)
    first = list(itertools.islice(waiting, cores))
    threads = cores // max(len(first), 1)
    with ThreadPoolExecutor(cores) as pool:
        running = deque(pool.submit(list, job(OnnxEngine(threads))) for job in first)
        del first
        for job in waiting:  # only a few drives' images are held at once
            running.append(pool.submit(list, job(OnnxEngine(threads))))
            yield from running.popleft().result()
        for future in running:
            yield from future.result()


class Labeller:
    """One data set's labels, scored against another's as if they were a model's predictions.

    A label with no score counts as sure, unless it is unobserved. Unknown ground is unmarked.
    """

    def __init__(self, labels: Dataset) -> None:
        self.labels, self.grid = labels, GRID
        self.classes, self.map_classes = labels.classes, labels.map_classes


def by_labels(labeller: Labeller, source: Source, frames: int | None) -> Iterator[Found]:
    """On the frames that both have, by their stamps."""
    labels, truths = labeller.labels, source.dataset
    if truths is None:
        raise Error(f"{source.name} has no stored frames to compare labels with")
    by_stamp: dict[int, dict[str, int]] = {}
    for index in range(len(labels)):
        frame = labels[index]
        by_stamp.setdefault(frame.stamp_ns, {})[frame.drive] = index
    own_drives = {drive for drives in by_stamp.values() for drive in drives}
    true_frames = [(truths[i].drive, truths[i].stamp_ns) for i in range(len(truths))]
    # Layouts name one drive differently, but drives that start their clocks anew share stamps.
    by_name = any(drive in own_drives for drive, _ in true_frames)
    pairs = [
        (own, index)
        for index, (drive, stamp) in enumerate(true_frames)
        for name, own in by_stamp.get(stamp, {}).items()
        if name == drive or not by_name
    ]
    if not pairs:
        raise Error(f"no frame of the labels has the stamp of a frame of {source.name}")
    if any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
        raise Error(f"drives share stamps, and are not named as in {source.name}: use --drive")
    for own, index in pairs[:frames]:
        yield _prediction(labels, own), [stored_truth(labeller, source, index, truths[index])]


def _prediction(labels: Dataset, index: int) -> HostPrediction:
    frame = labels[index]
    if (found := frame.labels) is None:
        raise Error(f"frame {frame.name!r} has no labels to score")
    scores = found.observed * (1.0 if found.scores is None else found.scores)
    order = np.argsort(-scores, kind="stable")
    road = labels.segmentation(index, GRID.points()[0, ..., :2]) == 1
    boxes, best = (np.nan_to_num(a[None, order]).astype(np.float32) for a in (found.boxes, scores))
    tracks = None if found.tracks is None else found.tracks[None, order]
    return HostPrediction(boxes, best, found.classes[None, order], road[None], False, tracks)


def score(
    subject: Model | Bundle | Labeller,
    source: Source,
    classes: Sequence[str] = (),
    progress: Callable[[int], object] | None = None,
    tracks: bool = False,
    **options: Any,
) -> Scored:
    """`classes` are the only ones scored, if given, and `tracks` adds the tracking scores.

    The options are those of `predictions`.
    """
    if isinstance(subject, Labeller):
        classes = classes or among(subject.classes, source.classes)
    found = predictions(subject, source, **options)
    if tracks and not isinstance(subject, Bundle | Labeller):
        from fastbev.evaluate.models import with_tracks  # imports torch

        found = with_tracks(found, subject.history_seconds)
    scored = tally(subject, found, source, classes, progress, tracks)
    if not scored.labelled:
        raise Error(f"{source.name} has no labels or maps to score the model against")
    return scored


def predictions(
    subject: Model | Bundle | Labeller,
    source: Source,
    device: str = "cpu",
    frames: int | None = None,
    blank: bool = False,
    any_rig: bool = False,
    engine: Engine | None = None,
    compiled: Compiled | None = None,
    render: Callable[..., Iterable[Scene]] | None = None,
) -> Iterator[Found]:
    """On the first `frames`. A model must be in evaluation mode on `device`.

    With `blank`, every image is grey, which shows what can be guessed without looking. `render`
    gives simulated scenes of its own. With no `engine`, they share out the CPU's cores.
    """
    if isinstance(subject, Labeller):
        return by_labels(subject, source, frames)
    if isinstance(subject, Bundle) and source.dataset is not None:
        return on_stored(subject, source, engine, device, frames, blank, any_rig)
    import torch

    from fastbev.evaluate import models

    place = torch.device(device)
    if source.dataset is None:
        rig = subject.trained_rig if isinstance(subject, Bundle) else subject.rig
        render = render or partial(
            models.simulated_scenes,
            device=place,
            frames=frames or SIMULATED_FRAMES,
            compiled=compiled,
        )
        scenes = render(models.Viewer(rig, subject.history_seconds), grids=[subject.grid])
    else:
        assert not isinstance(subject, Bundle)
        count = min(len(source.dataset), frames or len(source.dataset))
        scenes = models.stored_scenes(subject, source, place, count, any_rig)
    if isinstance(subject, Bundle):
        return on_simulated(subject, scenes, engine, device, blank)
    return models.by_model(subject, scenes, place, blank)
