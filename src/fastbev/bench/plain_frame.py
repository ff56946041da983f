"""A pipeline's own stages in plain PyTorch, run on its latest frame and checked against it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastbev import ops
from fastbev.bench.accuracy import Reference
from fastbev.bench.baselines import grid_sample, sparse
from fastbev.bench.baselines import stages as plain
from fastbev.bench.projection import Projection
from fastbev.bench.results import PlainTime
from fastbev.bench.workload import Call, as_is, channels_last, planar
from fastbev.geometry.checks import Floats
from fastbev.nn import timing
from fastbev.nn.conv_model import ConvModel
from fastbev.nn.interface import Model
from fastbev.runtime import Pipeline, Result

LAYOUTS = channels_last, planar
_TENSORS = "images", "features", "projected", "history", "recalled", "maps", "segmentation"
# A call, and what arranges its result like the pipeline's.
Forms = Mapping[str, tuple[Call, Callable[[Any], Tensor]]]


def measure(
    pipeline: Pipeline, result: Result, model: Model, frames: Tensor, now_from_before: Floats
) -> dict[str, PlainTime]:
    """Each stage's fastest form, with its inputs in the cache and in the layout that it likes.

    The pipeline's latest frame and its history both had these NV12 frames.
    """
    assert isinstance(model, ConvModel)
    assert model.project is not None
    images, features, projected, history, recalled, maps, logits = (
        torch.from_numpy(pipeline.tensor(name)).to(frames.device).movedim(-1, 1)
        for name in _TENSORS
    )
    height, width = images.shape[2:]
    make_input = plain.input_maker(ops.Image(frames[0], "nv12"), width, height, images.dtype)
    warp, kept = plain.warper(model.grid, now_from_before, history), torch.empty_like(history)
    rig, (channels, rows, columns) = model.input_rig(pipeline.rig), features.shape[1:]
    projection = Projection(rig, model.project.grid, channels, (rows, columns))
    count = model.config.detections

    def decode(maps: Tensor) -> tuple[Tensor, Tensor]:
        return plain.decode(maps[0], model.grid, count)[1], plain.class_map(logits[0])

    def by_layout(function: Callable[..., Any], given: Tensor, arrange: Any = as_is) -> Forms:
        return {each.__name__: (partial(function, each(given)), arrange) for each in LAYOUTS}

    def joined(found: tuple[Tensor, Tensor]) -> Tensor:
        """The scores and the classes, with about equal weight."""
        scores, classes = found
        spare = count - len(scores)
        return torch.cat([functional.pad(scores, (0, spare)), classes.flatten() / 20])

    decoded = torch.from_numpy(result.scores.copy()), torch.from_numpy(result.segmentation.copy())
    stages: dict[str, tuple[Forms, Tensor]] = {
        "preprocess": ({"matrix products": (partial(make_input, frames), as_is)}, images),
        "recall": (by_layout(warp, history), recalled),
        "project": (_projections(projection, features[None]), projected),
        "decode": (by_layout(decode, maps, joined), joined(decoded)),
        "remember": ({"copy_": (partial(kept.copy_, history), as_is)}, history),
    }
    return {name: _fastest(*stage, frames.device) for name, stage in stages.items()}


def _projections(projection: Projection, features: Tensor) -> Forms:
    forms = [
        *grid_sample.forward_forms(projection, features.dtype, LAYOUTS),
        sparse.embedding_bag_forms(projection, features.dtype, features.device)[0],
    ]
    return {
        f"{form.method}, {form.label}": (form.bind(features), form.arrange)
        for form in forms
        if "compiled" not in form.label
    }


def _fastest(forms: Forms, expected: Tensor, device: torch.device) -> PlainTime:
    reference, times = Reference(expected.double()), []
    for label, (call, arrange) in forms.items():
        difference = reference.score(arrange(call())).error
        seconds = timing.seconds_per_call([call], device, synchronous=False)
        times.append(PlainTime(label, seconds * 1e6, difference))
    return min(times, key=lambda each: (not each.agrees, each.microseconds))
