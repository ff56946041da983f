"""A bundle's whole frame, from raw images to boxes on the host, and each stage's part in it."""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastbev import ops
from fastbev.bench import bevformer
from fastbev.bench.families.stages import input_maker, plain_class_map, plain_decode, warper
from fastbev.bench.projection import EMBEDDING_BAG, Projection, grid_sample_forms, sparse_forms
from fastbev.bench.results import PipelineReport, PlainTime, StageTime
from fastbev.bench.workload import Call, Reference, as_is, channels_last, noise, planar, usual_dtype
from fastbev.geometry import Rig, builtin_rig, inverse, pose
from fastbev.geometry.checks import Floats
from fastbev.nn import timing
from fastbev.nn.bevformer import VARIANTS, BEVFormerConfig
from fastbev.nn.config import ModelConfig
from fastbev.nn.conv_model import ConvModel
from fastbev.nn.engine import TorchEngine
from fastbev.nn.interface import Model
from fastbev.nn.layers import OutputConv
from fastbev.nn.models import build_model
from fastbev.nn.presets import PRESETS
from fastbev.nn.timing import laps
from fastbev.runtime import Bundle, Pipeline, Result

LAYOUTS = channels_last, planar
_TENSORS = "images", "features", "projected", "history", "recalled", "maps", "segmentation"
_BY_ENGINE = "graph", "reuse"  # kinds of stage
# A call, and what arranges its result like the pipeline's.
Forms = Mapping[str, tuple[Call, Callable[[Any], Tensor]]]

NAME = "frame"
PERIOD_NS = 100_000_000
SPEED, TURN_RATE = 10.0, 0.14  # m/s and rad/s
FRAMES = {"cuda": 200, "cpu": 15}


def plain_times(
    pipeline: Pipeline, result: Result, model: Model, frames: Tensor, now_from_before: Floats
) -> dict[str, PlainTime]:
    """A pipeline's own stages in plain PyTorch, run on its latest frame and checked against it.

    Each stage's fastest form, with its inputs in the cache and in the layout that it likes.
    The pipeline's latest frame and its history both had these NV12 frames.
    """
    assert isinstance(model, ConvModel)
    assert model.project is not None
    images, features, projected, history, recalled, maps, logits = (
        torch.from_numpy(pipeline.tensor(name)).to(frames.device).movedim(-1, 1)
        for name in _TENSORS
    )
    height, width = images.shape[2:]
    make_input = input_maker(ops.Image(frames[0], "nv12"), width, height, images.dtype)
    warp, kept = warper(model.grid, now_from_before, history), torch.empty_like(history)
    rig, (channels, rows, columns) = model.input_rig(pipeline.rig), features.shape[1:]
    projection = Projection(rig, model.project.grid, channels, (rows, columns))
    count = model.config.detections

    def decode(maps: Tensor) -> tuple[Tensor, Tensor]:
        return plain_decode(maps[0], model.grid, count)[1], plain_class_map(logits[0])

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
    sparse = sparse_forms(projection, features.dtype, features.device)
    forms = grid_sample_forms(projection, features.dtype, LAYOUTS)
    forms += [form for form in sparse if form.method == EMBEDDING_BAG]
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


def world_from_ego(seconds: float) -> Floats:
    """On a circle."""
    yaw, radius = TURN_RATE * seconds, SPEED / TURN_RATE
    position = radius * math.sin(yaw), radius * (1 - math.cos(yaw)), 0
    return pose(position, quaternion_wxyz=(math.cos(yaw / 2), 0, 0, math.sin(yaw / 2)))


class SteadyDrive:
    """A pipeline in its steady state: it is moving, and has a history of the age that it wants.

    Some frames have their lowest bits flipped, or the cameras would count as frozen. A frame and
    its history are alike in that.
    """

    def __init__(self, pipeline: Pipeline, images: Mapping[str, Any]) -> None:
        self._pipeline, self.flipped = pipeline, 0
        self._images = images, {name: _flipped(image) for name, image in images.items()}
        self._steps = max(math.ceil(pipeline.bundle.history_seconds * 1e9 / PERIOD_NS), 2)
        self._stamps = itertools.count(0, PERIOD_NS)
        self._frames = FRAMES[torch.device(pipeline.device).type]
        for _ in range(2 + self._steps):
            self.latest = pipeline.step(*self._frame())

    def latency_ms(self) -> float:
        """By the host's clock, from handing a frame over to having its result."""
        frames = (partial(self._step, self._frame()) for _ in range(self._frames))
        return statistics.median(laps(frames)) * 1e3

    def in_flight(self) -> tuple[float, list[StageTime]]:
        """With the next frame always queued: milliseconds between results, and any stage times."""
        frames, times = [self._frame() for _ in range(self._frames + 1)], []

        def hand_over(frame: Any) -> None:
            self._pipeline.submit(*frame)
            times.append(self._keep(self._pipeline.collect()).milliseconds)

        self._pipeline.submit(*frames[0])
        seconds = laps(partial(hand_over, frame) for frame in frames[1:])[1:]
        self._keep(self._pipeline.collect())
        kinds = self._pipeline.bundle.stage_kinds
        medians = {name: statistics.median(each[name] for each in times) for name in times[0]}
        stages = [StageTime(n, kinds[n] in _BY_ENGINE, ms * 1e3) for n, ms in medians.items()]
        return statistics.median(seconds) * 1e3, stages

    def _step(self, frame: Any) -> None:
        self._keep(self._pipeline.step(*frame))

    def _frame(self) -> tuple[Mapping[str, Any], Floats, int]:
        stamp = next(self._stamps)
        self.flipped = stamp // PERIOD_NS % self._steps % 2
        return self._images[self.flipped], world_from_ego(stamp / 1e9), stamp

    def _keep(self, result: Result) -> Result:
        if result.events != (() if self._pipeline.bundle.history_seconds else ("no_history",)):
            raise RuntimeError(f"a frame was not steady: {result.events}")
        self.latest = result
        return result


def _flipped(image: Any) -> Any:
    return replace(image, data=image.data ^ 1) if isinstance(image, ops.Image) else image ^ 1


def run(device: torch.device, baselines: bool) -> PipelineReport:
    if device.type == "cpu":
        return run_demo()
    rig = builtin_rig().map(lambda camera: camera.resize(1920, 1080))
    return run_preset(device, PRESETS["slim"], rig, VARIANTS["tiny"] if baselines else None)


def run_demo() -> PipelineReport:
    """The shipped bundle on ONNX Runtime, from images of its own size and from full-sized ones."""
    bundle, random = Bundle.open("demo"), np.random.default_rng(0)
    totals = {}
    for rig in (bundle.rig, builtin_rig()):
        images = {
            c.name: random.integers(256, size=(c.height, c.width, 3), dtype="u1") for c in rig
        }
        with Pipeline(bundle, rig=rig, timers=True) as pipeline:
            frame_ms, stages = SteadyDrive(pipeline, images).in_flight()
        size = f"{rig[0].width}x{rig[0].height}"
        totals[f"frame, from {size}"] = frame_ms * 1e3
        totals[f"libfastbev's stages, from {size}"] = _own_total(stages)
    description = f"the demo bundle on ONNX Runtime, {len(rig)} x {size} rgb"
    return PipelineReport(NAME, description, stages, totals)


@torch.no_grad()
def run_preset(
    device: torch.device, config: ModelConfig, rig: Rig, peer: BEVFormerConfig | None
) -> PipelineReport:
    """A model that projects and has a history. No `peer`, no baselines."""
    from fastbev.export import bundle_bytes  # no other workload needs onnx

    on_gpu, precision = device.type == "cuda", str(usual_dtype(device)).removeprefix("torch.")
    shape = len(rig), rig[0].height * 3 // 2, rig[0].width
    frames = noise(shape, torch.uint8, torch.Generator(device).manual_seed(0))
    images = {name: ops.Image(frame, "nv12") for name, frame in zip(rig.names, frames, strict=True)}
    model = random_model(config, rig, list(images.values()))
    bundle = Bundle.from_bytes(bundle_bytes(model, precision, rig, device=device, references=False))
    opened = partial(Pipeline, bundle, str(device), cuda_graph=on_gpu, device_images=on_gpu)
    with opened() as pipeline:
        drive, engine = SteadyDrive(pipeline, images), pipeline.engine
        frame_ms, (period_ms, _) = drive.latency_ms(), drive.in_flight()
    with opened(timers=True) as pipeline:
        _, stages = SteadyDrive(pipeline, images).in_flight()
    totals = {
        "frame": frame_ms * 1e3,
        "frame, two in flight": period_ms * 1e3,
        "libfastbev's stages": _own_total(stages),
    }
    if peer:
        with opened(engine=TorchEngine(model)) as pipeline:
            drive = SteadyDrive(pipeline, images)
            torch_ms = drive.latency_ms()
            motion = inverse(world_from_ego(drive.latest.history_age))
            plain = plain_times(pipeline, drive.latest, model, frames ^ drive.flipped, motion)
        stages = [replace(stage, plain=plain.get(stage.name)) for stage in stages]
        totals["the same in PyTorch"] = sum(each.microseconds for each in plain.values())
        totals["frame, PyTorch engine"] = torch_ms * 1e3
        for form, peer_ms in bevformer.plain_milliseconds(device, peer).items():
            totals[f"BEVFormer-tiny, {form}"] = peer_ms * 1e3
    size = f"{len(rig)} x {rig[0].width}x{rig[0].height}"
    description = f"{size} nv12, {precision}, random weights, {engine}"
    return PipelineReport(NAME, description, stages, totals)


@torch.no_grad()
def random_model(config: ModelConfig, rig: Rig, images: list[ops.Image]) -> Model:
    """Its norms have seen these images, so that activations and logits vary by about 1."""
    device = images[0].data.device
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = build_model(config, pretrained=False)
        for module in model.modules():
            if isinstance(module, OutputConv):
                module.weight.normal_(0, module.in_channels**-0.5)
            elif isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0
    size = config.input.width, config.input.height
    levels = ops.preprocess(images, *size, mean=(0, 0, 0), std=(1, 1, 1))
    frame = levels.movedim(1, -1).to(torch.uint8)[None]
    calibration = ops.Calibration.of(model.input_rig(rig)).to(device)
    model.to(device).train()
    history = model(frame, calibration).history
    model(frame, calibration, history, torch.eye(4, device=device)[None])
    return model.eval()


def _own_total(stages: list[StageTime]) -> float:
    return sum(stage.microseconds for stage in stages if not stage.by_engine)
