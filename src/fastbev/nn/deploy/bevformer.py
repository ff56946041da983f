"""The tensors and stages of a BEVFormer, imported or reduced, with its own heads or slim ones."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.geometry import Rig
from fastbev.nn import box_codes
from fastbev.nn.bevformer import can_bus, queries
from fastbev.nn.bevformer.config import BEVFormerConfig
from fastbev.nn.bevformer.imported import ImportedBEVFormer
from fastbev.nn.bevformer.model import BEVFormer
from fastbev.nn.bevformer.reduced import ReducedBEVFormer
from fastbev.nn.deploy import conv_graphs
from fastbev.nn.deploy.bevformer_graphs import EncoderGraph, HeadsGraph, ImageGraph
from fastbev.nn.deploy.bevformer_lists import LISTS, capacity
from fastbev.nn.deploy.conv import decode_keys, decode_maps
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
    preprocess_stage,
    recorded,
    stage,
)
from fastbev.nn.slim_heads import SlimHeads

AnyBEVFormer = ImportedBEVFormer | ReducedBEVFormer

_POINTS = "anchor_points.bin"
_TIE = 1e-6  # image widths from the edge, where rounding decides whether an anchor is seen


def deploy_bevformer(model: AnyBEVFormer, rig: Rig, dtype: torch.dtype) -> Deployment:
    network, cameras = _network(model), model.input_rig(rig, any_rig=True)
    config = network.encoder.config
    if len(cameras) != config.cameras:
        raise Error(f"the rig has {len(cameras)} cameras, but the model takes {config.cameras}")
    height, width = config.preprocessing.input_shape([(cameras[0].height, cameras[0].width)])
    per_pixel = config.preprocessing.scale / width, config.preprocessing.scale / height
    points = queries.points_in_ego(config, torch.device("cpu")).numpy()
    length = capacity(cameras, points.astype(float), per_pixel)
    tensors = _tensors(model, (height, width), length, dtype)

    def present(*names: str) -> tuple[str, ...]:
        return tuple(name for name in names if name in tensors)

    levels = _level_names(config)
    shape = model.grid.shape[1:] if _resizes(model) else None
    heads, decoding, decode = _heads(model, dtype)
    graphs = {
        "image": Network(ImageGraph(network.backbone, network.neck, dtype), ("images",), levels),
        "encoder": Network(
            EncoderGraph(network.encoder, dtype, shape),
            present(*levels, *LISTS, "recalled", "has_history", "can_bus"),
            present("bev", "history"),
        ),
        "heads": Network(heads, ("bev",), present("maps", "segmentation")),
    }
    for graph in graphs.values():
        graph.module.eval()
    stages = [
        *_first_stages(model, rig, "history" if "history" in tensors else "bev"),
        stage("anchors", points=_POINTS, per_pixel=list(per_pixel), **{n: n for n in LISTS}),
        *(graph.stage(name) for name, graph in graphs.items()),
        stage("decode", **{name: name for name in graphs["heads"].outputs}, **decoding),
        *([stage("remember")] if model.history_seconds else []),
    ]
    trained_rig = model.rig if isinstance(model, ReducedBEVFormer) else None
    checks = partial(_reference, model), decode
    return Deployment(rig, trained_rig, tensors, stages, graphs, *checks, {_POINTS: points})


def _network(model: AnyBEVFormer) -> BEVFormer | ReducedBEVFormer:
    """What holds the backbone, neck, encoder and decoder."""
    return model.network if isinstance(model, ImportedBEVFormer) else model


def _resizes(model: AnyBEVFormer) -> bool:
    config = _network(model).encoder.config
    return isinstance(model, SlimHeads) and model.grid.shape[1:] != (config.columns, config.rows)


def _heads(
    model: AnyBEVFormer, dtype: torch.dtype
) -> tuple[nn.Module, dict[str, Any], Callable[[Tensor], Sequence[Tensor]]]:
    """The last graph, the keys of the `decode` stage, and the model's own decoding."""
    if isinstance(model, SlimHeads):
        graph = conv_graphs.HeadsGraph(model).to(dtype)
        return graph, decode_keys(model), partial(decode_maps, model)
    decoder = _network(model).decoder
    map_head = model.segmentation if isinstance(model, ReducedBEVFormer) else None
    boxes = min(model.config.detections, decoder.config.queries * len(model.classes))
    keys = {"head": "queries", "upsample": False, "max_boxes": boxes}
    return HeadsGraph(decoder, map_head, dtype), keys, partial(_decode, model)


def _level_names(config: BEVFormerConfig) -> tuple[str, ...]:
    return tuple(f"level_{index}" for index in range(config.levels))


def _tensors(
    model: AnyBEVFormer, size: tuple[int, int], length: int, dtype: torch.dtype
) -> dict[str, Spec]:
    config = _network(model).encoder.config
    cameras, cells, stages = config.cameras, config.rows * config.columns, config.backbone.stages
    tensors = {"images": Spec(dtype, (cameras, *size, 3))}
    extra = range(stages[-1] + 1, stages[-1] + 1 + config.extra_levels)
    for name, number in zip(_level_names(config), (*stages, *extra), strict=True):
        height, width = (-(-side // 2 ** (number + 1)) for side in size)
        tensors[name] = Spec(dtype, (cameras, height, width, config.width))
    channels = len(model.classes) + box_codes.CODE_VALUES
    tensors |= {
        "queries": Spec(torch.int32, (cameras, length)),
        "positions": Spec(torch.float32, (cameras, length, config.anchors, 2)),
        "slots": Spec(torch.int32, (cameras, cells)),
        "counts": Spec(torch.float32, (cells,)),
        "bev": Spec(dtype, (1, config.columns, config.rows, config.width)),
        "maps": Spec(torch.float32, (1, 1, config.queries, channels)),
    }
    if model.history_seconds:
        tensors |= {"recalled": tensors["bev"], "has_history": Spec(torch.float32, (1,))}
    if isinstance(model, SlimHeads):
        ground = 1, *model.grid.shape[1:]
        if model.history_seconds and _resizes(model):
            tensors["history"] = tensors["bev"]
        tensors["bev"] = Spec(dtype, (*ground, config.width))
        tensors["maps"] = Spec(torch.float32, (*ground, model.detection.predict.used))
    if isinstance(model, ImportedBEVFormer):
        tensors["can_bus"] = Spec(torch.float32, (1, can_bus.LENGTH))
    if layers := len(model.map_classes):
        tensors["segmentation"] = Spec(torch.float32, (1, *model.grid.shape[1:], layers))
    return tensors


def _first_stages(model: AnyBEVFormer, rig: Rig, history: str) -> list[Stage]:
    settings = _network(model).encoder.config.preprocessing
    recall = stage("recall", output="recalled", history=history, flag="has_history")
    if isinstance(model, ImportedBEVFormer):
        first = preprocess_stage(settings, "bilinear", scale=settings.scale)
        recall["can_bus"] = "can_bus"
    else:
        first = cropping_stage(settings, model.cropping, rig)
        recall["grid"] = grid_keys(model.query_grid)
    return [first, recall] if model.history_seconds else [first]


@torch.no_grad()
def _reference(model: AnyBEVFormer, moment: Moment) -> Reference:
    encoder, extras = _network(model).encoder, {}
    if isinstance(model, ImportedBEVFormer):
        readings = can_bus.CanData(moment.can[:3], moment.can[3:6], moment.can[6:])
        vector = can_bus.can_bus_vector(moment.world_from_ego, moment.world_from_before, readings)
        extras["can_bus"] = torch.from_numpy(vector[None]).to(moment.images.device, torch.float32)
    predict = model.detection.predict if isinstance(model, SlimHeads) else None
    with recorded({"images": model.preprocess, "encoder": encoder, "predict": predict}) as calls:
        outputs = model(
            moment.images, moment.calibration, moment.history, moment.now_from_before, **extras
        )
    levels, anchors, _, history, _ = calls["encoder"].arguments
    heads = outputs.heads
    maps = dict(zip(_level_names(encoder.config), levels, strict=True))
    maps |= {"images": calls["images"].result, "bev": outputs.bev}
    features = queries.in_grid_layout(calls["encoder"].result)
    if model.history_seconds and _resizes(model):
        maps["history"] = features
    if history is not None:
        maps["recalled"] = queries.in_grid_layout(history)
    if model.map_classes:
        maps["segmentation"] = heads["segmentation"]
    tensors = {name: pixels(each.flatten(0, -4)) for name, each in maps.items()} | extras
    if isinstance(model, SlimHeads):
        tensors["maps"] = pixels(model.detection.scaled(calls["predict"].result))
    else:
        tensors["maps"] = torch.cat([heads["logits"][-1:], heads["codes"][-1:]], dim=-1)
    if model.history_seconds:
        tensors.setdefault("recalled", torch.zeros_like(pixels(features)))
        tensors["has_history"] = outputs.bev.new_full((1,), history is not None)
    if ((anchors.positions - 0.5).abs() - 0.5).abs().min() > _TIE:
        tensors["counts"] = anchors.seen[0].sum(0).float()
    return Reference(tensors, outputs.history)


def _decode(model: AnyBEVFormer, maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logits, codes = maps.tensor_split([len(model.classes)], dim=-1)
    return queries.best_queries(logits, codes, model.config.detections)
