"""A convolutional model's tensors and stages."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastbev.geometry import Rig
from fastbev.nn import views
from fastbev.nn.conv_model import ConvModel
from fastbev.nn.deploy.conv_graphs import EncoderGraph, HeadsGraph, ImageGraph
from fastbev.nn.deploy.parts import (
    Deployment,
    Moment,
    Network,
    Reference,
    Spec,
    Stage,
    cropping_stage,
    grid_keys,
    pixels,
    planes,
    recorded,
    stage,
)
from fastbev.nn.detection import decode_boxes
from fastbev.nn.slim_heads import SlimHeads

_RAYS = ("directions", "origins", "spacing")
_FLOAT32 = (*_RAYS, "maps", "segmentation")


def deploy_conv(model: ConvModel, rig: Rig, dtype: torch.dtype) -> Deployment:
    shapes = _shapes(model, len(rig))

    def present(*names: str) -> tuple[str, ...]:
        return tuple(name for name in names if name in shapes)

    widths = [shapes[view][-1] for view in present("projected", "splatted")]
    graphs = {
        "image": Network(
            ImageGraph(model), present("images", *_RAYS), present("features", "context", "depth")
        ),
        "encoder": Network(
            EncoderGraph(model.encoder, widths),
            present("projected", "splatted", "recalled"),
            present("bev", "history"),
        ),
        "heads": Network(HeadsGraph(model), ("bev",), present("maps", "segmentation")),
    }
    for graph in graphs.values():
        graph.module.to(dtype).eval()
    tensors = {
        name: Spec(torch.float32 if name in _FLOAT32 else dtype, shape)
        for name, shape in shapes.items()
    }
    checks = partial(_reference, model), partial(decode_maps, model)
    return Deployment(rig, model.rig, tensors, _stages(model, rig, graphs), graphs, *checks)


def _shapes(model: ConvModel, cameras: int) -> dict[str, tuple[int, ...]]:
    config, ground = model.config, (1, *model.encoder.grid.shape[1:])

    def image(stride: int, channels: int) -> tuple[int, ...]:
        return cameras, config.input.height // stride, config.input.width // stride, channels

    shapes = {"images": image(1, 3)}
    if model.project is not None and config.project is not None:
        shapes["features"] = image(4 if config.project.fine else 8, config.project.channels)
        shapes["projected"] = *ground, model.project.out_channels
    if model.splat is not None and config.splat is not None:
        shapes["directions"] = image(8, 3)
        shapes["origins"], shapes["spacing"] = (cameras, 1, 1, 3), (cameras, 1, 1, 1)
        shapes["context"] = image(8, config.splat.channels)
        shapes["depth"] = image(8, config.splat.bins)
        shapes["splatted"] = *ground, model.splat.out_channels
    if model.history_seconds:
        shapes["recalled"] = shapes["history"] = *ground, config.encoder.widths[0]
    ground = 1, *model.grid.shape[1:]
    shapes["bev"] = *ground, config.encoder.out_width
    shapes["maps"] = *ground, model.detection.predict.used
    if model.map_classes:
        shapes["segmentation"] = *ground, len(model.map_classes)
    return shapes


def _stages(model: ConvModel, rig: Rig, graphs: dict[str, Network]) -> list[Stage]:
    stages = [cropping_stage(model.preprocess.preprocessing, model.cropping, rig)]
    if model.history_seconds:
        grid = grid_keys(model.encoder.grid)
        stages.append(stage("recall", output="recalled", history="history", grid=grid))
    if model.splat is not None:
        stages.append(stage("rays", **{name: name for name in _RAYS}))
    stages.append(graphs["image"].stage("image"))
    if model.project is not None:
        grid = grid_keys(model.project.grid, heights=True)
        stages.append(stage("project", input="features", output="projected", grid=grid))
    if model.splat is not None:
        names = {"features": "context", "depth": "depth", "output": "splatted"}
        grid = grid_keys(model.splat.grid, heights=True)
        stages.append(stage("splat", **names, grid=grid, depths=list(model.splat.depths)))
    stages += [graphs[name].stage(name) for name in ("encoder", "heads")]
    results = {name: name for name in graphs["heads"].outputs}
    stages.append(stage("decode", **results, **decode_keys(model)))
    return [*stages, stage("remember")] if model.history_seconds else stages


@torch.no_grad()
def _reference(model: ConvModel, moment: Moment) -> Reference:
    project, splat = model.project, model.splat
    plain = {
        "images": model.preprocess,
        "features": None if project is None else project.reduce,
        "projected": project,
        "context": None if splat is None else splat.turn or splat.context,
    }
    others = {"splat": splat, "fuse": model.encoder.fuse, "predict": model.detection.predict}
    with recorded(plain | others) as calls:
        outputs = model(moment.images, moment.calibration, moment.history, moment.now_from_before)
    maps = {name: calls[name].result for name in plain if name in calls}
    maps |= {"bev": outputs.bev, "maps": model.detection.scaled(calls["predict"].result)}
    if model.history_seconds:
        maps["history"] = outputs.history
        maps["recalled"] = calls["fuse"].arguments[0][:, -outputs.history.shape[1] :]
    if model.map_classes:
        maps["segmentation"] = outputs.heads["segmentation"]
    tensors = {name: pixels(each) for name, each in maps.items()}
    if splat is not None:
        view, (logits, objects, rays, _) = calls["splat"].result
        depths = views.depth_vector(splat.depths, view.device)
        tensors["depth"] = views.depth_weights(logits, objects, depths)[0]
        tensors["directions"], tensors["origins"] = rays.directions[0], rays.origins[0]
        tensors["spacing"], tensors["splatted"] = rays.spacing[0, ..., None], pixels(view)
    return Reference(tensors, outputs.history)


def decode_keys(model: SlimHeads) -> dict[str, Any]:
    """The settings of the `decode` stage."""
    return {
        "head": "shared_centres" if model.detection.separate_centreness else "class_centres",
        "upsample": model.detection.upsample,
        "max_boxes": model.config.detections,
    }


def decode_maps(model: SlimHeads, maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return decode_boxes(model.detection.finished(planes(maps)), model.grid, model.config.detections)
