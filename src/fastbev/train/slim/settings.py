"""The settings of `fastbev slim`. docs/slim.md describes each."""

import contextlib
import zlib
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from fastbev.errors import Error
from fastbev.evaluate.scoring import SIMULATED_FRAMES
from fastbev.geometry import checks
from fastbev.nn.config import Width
from fastbev.nn.settings import Settings
from fastbev.train import recipe
from fastbev.train.recipe import Augmentation, MachineSettings, OptimiserSettings, Recipe, Share
from fastbev.train.slim.distillation import DISTIL
from fastbev.train.slim.pca import KEEP, MAX_WIDTH, MIN_WIDTH


class Phase(recipe.Budgeted):
    """One stretch of training."""

    optimiser: OptimiserSettings
    trust: float = Field(default=1.0, ge=0, le=100)  # the teacher's weight, beside the labels'


class SlimSettings(Settings):
    """The settings of `fastbev slim`."""

    replace_: Literal["heads", "all"] = Field(default="heads", alias="replace")
    width: Width | None = None  # of the decoder; by default the analysis chooses
    keep: float = Field(default=KEEP, gt=0, le=1)  # of the variance, by the chosen width
    max_width: int = Field(default=MAX_WIDTH, ge=MIN_WIDTH, le=2048)
    cells: int | None = Field(default=None, ge=8, le=2048)  # along x; by default the teacher's
    distil: Phase = Phase(steps=6000, optimiser=DISTIL)
    qat: Phase = Phase(
        steps=600, optimiser=OptimiserSettings(rate=5e-5, weight_decay=0, warm_up=0.05, decay=0.9)
    )
    batch: int = Field(default=8, ge=1, le=1024)
    sample_batches: int = Field(default=4, ge=1, le=64)  # for the analysis, and for calibration
    frames: int = Field(default=SIMULATED_FRAMES, ge=1, le=20_000)  # held back, at most
    held_back: float = Field(default=0.2, gt=0, le=0.5)  # the share of stored drives
    resamples: int = Field(default=200, ge=2, le=10_000)
    reuse_frames: int = Field(default=320, ge=0, le=20_000)  # 0 leaves reuse off
    max_loss: Share = 0.03
    any_rig: bool = False
    max_objects: int = Field(default=256, ge=1, le=4096)
    seed: int = Field(default=0, ge=0, lt=2**32)
    augmentation: Augmentation = Augmentation()
    machine: MachineSettings = MachineSettings()

    def changed(self, changes: Sequence[str]) -> "SlimSettings":
        """Each change is such as `distil.seconds=60`, with its value in YAML."""
        values = self.as_dict()
        for change in changes:
            recipe.apply_change(values, change)
        return SlimSettings(**values)

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)

    def recipe(self, phase: Phase, data: recipe.DataSettings, step: str) -> Recipe:
        """Each step draws other batches."""
        return Recipe(
            data=data,
            steps=phase.steps,
            seconds=phase.seconds,
            optimiser=phase.optimiser,
            batch=self.batch,
            max_objects=self.max_objects,
            seed=zlib.crc32(step.encode(), self.seed),
            augmentation=self.augmentation,
            machine=self.machine,
        )


def share_of(text: str) -> float:
    """From `3%` or `0.03`. A bare 1 or 3 could mean either, so it is refused."""
    number = text.strip()
    with contextlib.suppress(ValueError):
        share = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
        if 0 <= share < 1 or (share == 1 and number.endswith("%")):
            return share
    raise Error(f"--max-loss is {checks.shown(text)}, expected a share such as 3% or 0.03")
