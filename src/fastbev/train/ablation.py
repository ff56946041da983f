"""Training variants of a convolutional model side by side, on the very same simulated batches."""

import contextlib
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.evaluate import HostPrediction, Truth
from fastbev.evaluate.models import Follower, simulated_scenes
from fastbev.nn.config import ConvConfig
from fastbev.nn.conv_model import ConvModel
from fastbev.ops import Calibration
from fastbev.train.batches import Batch, Objective, Share, Shot, SimulatorBatches, compiled_as_in
from fastbev.train.loop import Position
from fastbev.train.optimiser import GraphedStep, Optimiser, Tensors, new_stream, placed
from fastbev.train.recipe import Recipe

_IMAGE_STAGES = "backbone", "neck", "project", "splat"
_REPORT_SECONDS = 5.0


class _Views(ConvModel):
    """A trained model's image network and view transforms, frozen, on any grid."""

    def __init__(self, config: ConvConfig, trained: ConvModel) -> None:
        super().__init__(config)
        for name in _IMAGE_STAGES:
            if isinstance(stage := getattr(self, name), nn.Module):
                stage.load_state_dict(getattr(trained, name).state_dict())
        self.requires_grad_(False).eval()

    def of(self, shot: Shot, bfloat16: bool) -> Shot:
        device = shot.images.device.type
        with torch.no_grad(), torch.autocast(device, torch.bfloat16, bfloat16, cache_enabled=False):
            return Shot(self._view(*shot)[0], shot.calibration)


class _FromViews(ConvModel):
    """The rest of a model, which takes views in the place of images."""

    def __init__(self, config: ConvConfig) -> None:
        super().__init__(config.updated({"splat": config.splat and {"supervised": False}}))
        for name in _IMAGE_STAGES:
            setattr(self, name, None)

    def _view(self, images: Tensor, calibration: Calibration) -> tuple[Tensor, None]:
        return images, None


@dataclass
class VariantRun:
    variant: str
    seed: int
    model: ConvModel
    objective: Objective
    optimiser: Optimiser
    predictions: list[HostPrediction] = field(default_factory=list)


class Ablation:
    """A run for each variant and seed. The seed sets the first weights, and all share the batches.

    With a `trunk`, they share its image network, and train only what follows the view transform.
    """

    def __init__(
        self,
        variants: Mapping[str, ConvConfig],
        seeds: Sequence[int],
        recipe: Recipe,
        device: torch.device,
        trunk: ConvModel | None = None,
        streams: int = 4,
    ) -> None:
        self._recipe, self._device = recipe, device
        self._bfloat16 = recipe.machine.bfloat16(device)
        by_grid = {config.grid.build(): config for config in variants.values()}
        self._grids = list(by_grid)
        self._views = [placed(_Views(c, trunk), device) for c in by_grid.values()] if trunk else []
        self.runs = []
        for variant, config in variants.items():
            for seed in seeds:
                torch.manual_seed(seed)
                model = placed(_FromViews(config) if trunk else ConvModel(config), device)
                objective = Objective(model, self._bfloat16, self._grids.index(model.grid))
                optimiser = Optimiser(model, recipe.optimiser)
                self.runs.append(VariantRun(variant, seed, model, objective, optimiser))
        self._batches = SimulatorBatches(self.runs[0].model, recipe, device, Share(), self._grids)
        # One run's kernels are too small to fill a large GPU.
        several = device.type == "cuda" and streams > 1
        self._streams = [new_stream(device) for _ in range(streams)] if several else []

    def train(self, report: Callable[[Position, dict[str, float]], object]) -> Position:
        """Spends the recipe's budget. `report` gets each run's loss every few seconds."""
        replay = GraphedStep(self._step, self._device, self._recipe.machine.cuda_graph)
        draws, position, reported_at = self._batches.draws(0), Position(), -_REPORT_SECONDS
        progress = 0.0
        while progress < 1:
            started, warm = time.perf_counter(), replay.warm
            for run in self.runs:
                run.optimiser.schedule(progress)
            losses = replay(next(draws))
            position.steps += 1
            position.seconds += warm * (time.perf_counter() - started)
            progress = self._recipe.progress(position.steps, position.seconds)
            if progress == 1 or position.seconds - reported_at >= _REPORT_SECONDS:
                report(position, {name: loss.item() for name, loss in losses.items()})
                reported_at = position.seconds
        for run in self.runs:
            if run.optimiser.skipped > max(10, position.steps / 10):
                raise Error(f"{run.variant} diverged with seed {run.seed}: lower optimiser.rate")
            run.optimiser.average.exchange()
        return position

    def predict(self, frames: int) -> list[list[Truth]]:
        """Fills each run's `predictions`, on frames rendered once, and gives their truths."""
        followers = [Follower(run.model.eval()) for run in self.runs]
        truths = []
        model, device = self.runs[0].model, self._device
        compiled = compiled_as_in(self._recipe, model, device)
        for moment, truth in simulated_scenes(model, device, frames, self._grids, compiled):
            shot = Shot(moment.images, moment.calibration)
            seen = [views.of(shot, bfloat16=False) for views in self._views]
            for run, follower in zip(self.runs, followers, strict=True):
                images = seen[run.objective.grid_index].images if seen else moment.images
                run.predictions.append(follower(moment._replace(images=images)))
            truths.append(truth)
        return truths

    def _step(self, draw: Tensors) -> Tensors:
        batch = self._batches.batch(draw)
        seen = [self._seen(batch, views) for views in self._views]
        losses = {}
        for stream in self._streams:
            stream.wait_stream(torch.cuda.current_stream())
        for run, lane in zip(self.runs, itertools.cycle(self._streams or [None])):
            with contextlib.nullcontext() if lane is None else torch.cuda.stream(lane):
                loss = run.objective(seen[run.objective.grid_index] if seen else batch)["total"]
                run.optimiser.step(loss)
                losses[f"{run.variant}/{run.seed}"] = loss.detach()
        for stream in self._streams:  # before the batch's memory can be used again
            torch.cuda.current_stream().wait_stream(stream)
        return losses

    def _seen(self, batch: Batch, views: _Views) -> Batch:
        before = batch.before and views.of(batch.before, self._bfloat16)
        return batch._replace(now=views.of(batch.now, self._bfloat16), before=before)
