"""The frames that judge every step, and what a model or a bundle finds in them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from fastbev.evaluate.bundles import on_stored, over_the_cores
from fastbev.evaluate.models import Scene
from fastbev.evaluate.scoring import predictions
from fastbev.evaluate.simulated import Compiled, Viewer, simulated_scenes
from fastbev.evaluate.tally import Found
from fastbev.geometry import Grid
from fastbev.nn.interface import Model
from fastbev.runtime import Bundle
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
        device: torch.device,
        frames: int,
        grids: Sequence[Grid],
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
        self._scenes = [(moment.to(torch.device("cpu")), truths) for moment, truths in scenes]
        self._key, self._grids = (viewer, frames), grids
        return self._scenes


@dataclass
class HeldBack:
    """Stored frames are read again for each model, so that any number of them fit."""

    part: Part
    frames: int  # of the simulator
    device: torch.device
    any_rig: bool
    compiled: Compiled | None
    rendered: Rendered

    def found_by(self, subject: Model | Bundle) -> list[Found]:
        """A model runs folded on the device, and a bundle on ONNX Runtime and the CPU."""
        part, device = self.part, "cpu"
        if not isinstance(subject, Bundle):
            device = str(self.device)
            subject = subject.fold().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        elif part.source.dataset is not None:
            drives = (part.chosen(drive).source for drive in part.drives)
            jobs = (partial(on_stored, subject, each, any_rig=self.any_rig) for each in drives)
            return list(over_the_cores(jobs))
        render = partial(
            self.rendered.scenes, device=self.device, frames=self.frames, compiled=self.compiled
        )
        return list(predictions(subject, part.source, device, any_rig=self.any_rig, render=render))
