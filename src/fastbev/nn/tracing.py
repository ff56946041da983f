"""Any Model as a Program: what a pipeline gives it, and what it takes from its outputs."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from fastbev.compiler.capture import Tracer, capture, tracing
from fastbev.compiler.fold import folded
from fastbev.compiler.program import HISTORY, Program
from fastbev.compiler.stages import cut, grid_of, with_stages
from fastbev.errors import Error
from fastbev.geometry import Rig
from fastbev.nn.backends import use_backend
from fastbev.nn.bev_encoder import aligned
from fastbev.nn.bevformer import config, queries
from fastbev.nn.bevformer.wrappers import motion_as_can_bus
from fastbev.nn.conv_model import ConvModel
from fastbev.nn.interface import Model, Outputs
from fastbev.nn.layers import pixels, planes, recorded
from fastbev.nn.slim_decoder import SlimHeads, named
from fastbev.nn.views import FeatureRays, Rays
from fastbev.ops import Calibration

_CALIBRATION = ("ego_from_camera", "intrinsics", "optics")
_RAYS = ("origins", "directions", "spacing")


class ForwardInputs(NamedTuple):
    """The arguments of `Model.forward`."""

    images: Tensor
    calibration: Calibration
    history: Tensor | None = None
    now_from_before: Tensor | None = None
    has_history: Tensor | None = None
    can_bus: Tensor | None = None


def program_of(model: Model, cameras: Rig | Calibration) -> Program:
    """Captured, folded and cut, in float32. The model is on the CPU, in float32 too.

    For a Rig, at the size of the model's input, it is as a bundle holds it. For a Calibration it is
    for PyTorch alone, so attention samples with fastbev's operators and needs no lists.
    """
    rig = cameras if isinstance(cameras, Rig) else None
    calibration = Calibration.of(cameras) if isinstance(cameras, Rig) else cameras
    model = use_backend(model.fold(), "fastbev")
    calibration = (calibration if rig else replace(calibration, masks=None)).to("cpu")
    settings, length = {}, None
    if rig and model.classes and (anchors := _the(model, queries.LiveAnchors)):
        settings["anchors"], length = queries.stage_keys(anchors.config, rig)
    shape = _history_shape(model, calibration) if model.history_seconds else None
    use_backend(model, "fastbev" if rig is None else "grid_sample")
    program = capture(model, partial(_traced, model, calibration, length, shape))
    program = replace(program, settings=settings)
    return cut(folded(with_stages(program, in_torch=rig is None and bool(model.classes))))


def results_of(model: Model, frame: ForwardInputs) -> tuple[dict[str, Tensor], Outputs]:
    """What a bundle gives and keeps. Maps that `decode` reads have their channels last."""
    slim = model if isinstance(model, SlimHeads) else None
    readings = {} if frame.can_bus is None else {"can_bus": frame.can_bus}
    with recorded({"predict": slim and slim.detection.predict}) as calls:
        outputs: Outputs = model(*frame[:5], **readings)
    heads, results = dict(outputs.heads), {}
    if model.classes:
        if slim is None:
            results["maps"] = torch.cat([heads["logits"][-1:], heads["codes"][-1:]], dim=-1)
        else:
            results["maps"] = pixels(slim.detection.scaled(calls["predict"].result))
        if model.map_classes:
            results["segmentation"] = pixels(heads["segmentation"])
        decoded = ("logits", "codes") if slim is None else ("centres", "classes", "codes")
        left_out = (*decoded, *results.keys() - {"maps"}, *model.training_heads)
        heads = {name: each for name, each in heads.items() if name not in left_out}
    if taken := heads.keys() & {*results, HISTORY}:
        raise Error(f"a head is named {min(taken)!r}, which a bundle needs for itself: rename it")
    if model.history_seconds:
        results[HISTORY] = _as_kept(model, outputs.history)
        if model.lidar_position and outputs.bev.shape == planes(results[HISTORY]).shape:
            results[HISTORY] = pixels(outputs.bev)  # the same, and so one tensor
    return results | heads, outputs


def heads_of(model: Model, results: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `results_of`, as far as `Outputs.heads` goes."""
    heads = {name: each for name, each in results.items() if name != HISTORY}
    if not model.classes:
        return heads
    if model.map_classes and "segmentation" in heads:
        heads["segmentation"] = planes(heads["segmentation"])
    maps = heads.pop("maps")
    if isinstance(model, SlimHeads):
        return heads | named("", model.detection.finished(planes(maps)))
    logits, codes = maps.transpose(0, 1).tensor_split([len(model.classes)], dim=-1)
    return heads | {"logits": logits, "codes": codes}


def given_to(program: Program, model: Model, frame: ForwardInputs) -> dict[str, Tensor]:
    """What a pipeline's first stages would write, for `Program.run`."""
    images, calibration, history, motion, has_history, readings = frame
    normalise: Any = model.get_submodule("preprocess").preprocessing
    given = {"images": normalise(images).movedim(2, -1)}
    like, shapes = given["images"], {name: node.shape for name, node in program.given.items()}
    arrays = zip(_CALIBRATION, list[Any](calibration.arguments(like)), strict=False)
    given |= {name: each[:, None] for name, each in arrays if name in program.tensors}
    if "directions" in shapes:
        rays = _the(model, FeatureRays)(calibration, shapes["directions"][1:3], like)
        given |= dict(zip(_RAYS, (*rays[:2], rays.spacing[..., None]), strict=True))
    if "positions" in shapes:
        anchors = _the(model, queries.LiveAnchors)(calibration, like.device)
        if "seen" in shapes:
            given |= {"positions": anchors.positions[:, None], "seen": anchors.seen[:, None].int()}
        else:
            lists = queries.lists_of(anchors, shapes["queries"][1])
            given |= {name: each[None] for name, each in lists.items()}
    if "recalled" not in shapes:
        return given
    if history is None:
        recalled, flag, motion = like.new_zeros(1, *shapes["recalled"]), like.new_zeros(1), None
    else:
        flag = like.new_ones(len(images)) if has_history is None else has_history.float()
        recalled = _as_kept(model, history)
        if keys := program.settings.get("recall"):
            _, rows, columns, width = shapes["recalled"]
            shape, grid = (len(images), width, rows, columns), grid_of(keys["grid"])
            recalled = pixels(aligned(planes(recalled), shape, grid, motion, has_history))
        elif has_history is not None:
            recalled = torch.where(has_history.view(-1, *[1] * (recalled.ndim - 1)), recalled, 0)
        recalled = recalled.reshape(-1, *shapes["recalled"])
    if "can_bus" in shapes:
        if readings is None:
            readings = motion_as_can_bus(len(images), motion, like.device)
        given["can_bus"] = readings[:, None].float()
    motion = (torch.eye(4, device=like.device) if motion is None else motion).reshape(-1, 1, 4, 4)
    return given | {"recalled": recalled, "has_history": flag[:, None], "motion": motion}


def as_history(model: Model, kept: Tensor) -> Tensor:
    """A bundle's history as the model takes it."""
    maps = planes(kept) if kept.ndim == 4 else kept
    return queries.in_model_layout(maps) if model.lidar_position else maps


def _as_kept(model: Model, history: Tensor) -> Tensor:
    maps = queries.in_grid_layout(history) if model.lidar_position else history
    return pixels(maps) if maps.ndim == 4 else maps


def _the(model: Model, kind: type) -> Any:
    return next((part for part in model.modules() if isinstance(part, kind)), None)


def _blank_images(calibration: Calibration) -> Tensor:
    cameras = calibration.matrices.shape[1]
    return torch.empty(1, cameras, *calibration.image_shape, 3, dtype=torch.uint8)


def _history_shape(model: Model, calibration: Calibration) -> tuple[int, ...]:
    if (shape := getattr(model, "history_shape", None)) is None:
        with tracing(), FakeTensorMode(allow_non_fake_inputs=True):
            shape = model.history_of(_blank_images(calibration), calibration).shape
    return tuple(_as_kept(model, torch.empty(shape, device="meta")).shape)


def _traced(
    model: Model,
    calibration: Calibration,
    length: int | None,
    kept: tuple[int, ...] | None,
    tracer: Tracer,
) -> dict[str, Tensor]:
    """One frame, in which the parts that are libfastbev's stages give the Program's inputs."""
    cameras = calibration.matrices.shape[1]
    arrays = calibration.matrices, calibration.intrinsics, calibration.optics
    live: list[Any] = [
        None if x is None else tracer.given("calibration", name, (1, *x.shape[1:]))
        for name, x in zip(_CALIBRATION, arrays, strict=True)
    ]
    calibration = replace(calibration, matrices=live[0], intrinsics=live[1], optics=live[2])
    blanks = _blank_images(calibration)
    history = motion = has_history = can_bus = None
    if kept is not None:
        history = as_history(model, tracer.given("recall", "output", kept, name="recalled"))
        motion = tracer.given("recall", "motion", (1, 4, 4))
        if not isinstance(model, ConvModel):  # to which no history is the same as zeros
            has_history = tracer.given("recall", "flag", (1,), name="has_history") > 0.5
        if model.lidar_position:
            can_bus = tracer.given("recall", "can_bus", (1, config.LENGTH))
    frame = ForwardInputs(blanks, calibration, history, motion, has_history, can_bus)

    def images(_: nn.Module, __: Any, own: Tensor) -> Tensor:
        shape = cameras, *own.shape[-2:], 3
        return planes(tracer.given("preprocess", "output", shape, name="images")).reshape(own.shape)

    def rays(_: nn.Module, __: Any, own: Rays) -> Rays:
        shapes = own.origins.shape[1:], own.directions.shape[1:], (cameras, 1, 1, 1)
        origins, directions, spacing = (
            tracer.given("rays", *pair)[None] for pair in zip(_RAYS, shapes, strict=True)
        )
        return Rays(origins, directions, spacing[..., 0])

    def levels(_: nn.Module, __: Any, own: list[Tensor]) -> list[Tensor]:
        copies = [level.clone() for level in own]  # since one level may be made from another
        for index, level in enumerate(copies):
            tracer.cut(f"level_{index}", level)
        return copies

    hooks: dict[Any, Any] = {model.get_submodule("preprocess"): images}
    if model.classes:
        hooks[_the(model, FeatureRays)] = rays
        if anchors := _the(model, queries.LiveAnchors):
            hooks[anchors] = lambda _, __, own: queries.given_anchors(tracer, length, own)
            hooks[model.stages()["neck"]] = levels
    with ExitStack() as stack:
        for part in filter(None, hooks):
            stack.enter_context(part.register_forward_hook(hooks[part]))
        results, outputs = results_of(model, frame)
    if model.classes:
        tracer.cut("bev", outputs.bev)
    return results
