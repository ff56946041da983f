"""The frames that judge every step, and what a model or a bundle finds in them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fastbev.data.source import Source
from fastbev.errors import Error
from fastbev.geometry import Grid
from fastbev.metrics.tally import stored_truth
from fastbev.nn.interface import Model
from fastbev.runtime import Bundle, Engine
from fastbev.runtime.driving import Driver
from fastbev.runtime.scoring import prediction_of
from fastbev.train.bundle_scoring import Found, over_the_cores, simulated_jobs
from fastbev.train.following import Follower
from fastbev.train.scoring import Compiled, Scene, Viewer, simulated_scenes, stored_scenes
from fastbev.train.slim.split import Part

MAX_KEPT_BYTES = 3 << 30


class Rendered:
    """The scoring seeds' frames, kept on the host for every step and run that shares this object.

    Only the latest rig's are kept, and none that would pass `MAX_KEPT_BYTES`.
    """

    def __init__(self) -> None:
        self._key: tuple[Viewer, int] | None = None
        self._grids: list[Grid] = []
        self._scenes: list[Scene] = []

    def scenes(
        self,
        viewer: Viewer,
        grids: Sequence[Grid],
        frames: int,
        device: torch.device,
        compiled: Compiled | None = None,
    ) -> Iterable[Scene]:
        """With maps on all of `grids`. `device` renders any that are not at hand."""
        if self._key == (viewer, frames) and set(grids) <= set(self._grids):
            return self._scenes
        grids = list(dict.fromkeys(grids))
        scenes = simulated_scenes(viewer, device, frames, grids, compiled)
        if frames * sum(3 * c.width * c.height for c in viewer.rig) > MAX_KEPT_BYTES:
            return scenes
        self._key, self._scenes = None, []
        self._scenes = [_moved(scene, torch.device("cpu")) for scene in scenes]
        self._key, self._grids = (viewer, frames), grids
        return self._scenes


class HeldBack:
    """Stored frames are read again for each model, so that any number of them fit."""

    def __init__(
        self,
        part: Part,
        frames: int,
        device: torch.device,
        any_rig: bool,
        compiled: Compiled | None,
        rendered: Rendered,
    ) -> None:
        self._part, self._device, self._any_rig = part, device, any_rig
        self._scenes = partial(rendered.scenes, frames=frames, device=device, compiled=compiled)

    def by_model(self, model: Model) -> list[Found]:
        """The model must be in evaluation mode, on the device."""
        source, device = self._part.source, self._device
        if source.dataset is None:
            scenes = self._scenes(Viewer(model.rig, model.history_seconds), [model.grid])
        else:
            scenes = stored_scenes(model, source, source.dataset, device, None, self._any_rig)
        follower, moved = Follower(model), (_moved(scene, device) for scene in scenes)
        return [(follower(moment), truths) for moment, truths in moved]

    def by_bundle(self, bundle: Bundle) -> list[Found]:
        """Through the pipeline, on ONNX Runtime and the CPU."""
        part = self._part
        if part.source.dataset is None:
            scenes = self._scenes(Viewer(bundle.trained_rig, bundle.history_seconds), [bundle.grid])
            return list(over_the_cores(simulated_jobs(bundle, scenes)))
        sources = (part.chosen(drive).source for drive in part.drives)
        return list(over_the_cores(partial(self._follow, bundle, each) for each in sources))

    def _follow(self, bundle: Bundle, drive: Source, engine: Engine | None) -> list[Found]:
        assert drive.dataset is not None
        found, driver = [], Driver(bundle, engine=engine, any_rig=self._any_rig)
        for index, step in enumerate(driver.along(drive.dataset)):
            truth = stored_truth(bundle, drive, index, step.frame)
            if step.result is None or step.message:
                raise Error(f"{truth.subject}: {step.message}")
            found.append((prediction_of(step.result), [truth]))
        return found


def _moved(scene: Scene, device: torch.device) -> Scene:
    moment, truths = scene
    fields = vars(moment.calibration)
    arrays: dict[str, Any] = {k: v.to(device) for k, v in fields.items() if torch.is_tensor(v)}
    calibration = replace(moment.calibration, **arrays)
    return moment._replace(images=moment.images.to(device), calibration=calibration), truths
