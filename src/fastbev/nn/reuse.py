"""Temporal reuse: the graphs and settings that let a pipeline skip tiles that did not change."""

import copy
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.torch
import torch
from numpy.typing import NDArray
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from fastbev.compiler.program import PROBE, Port, Subgraph
from fastbev.compiler.quantise import multiply_adds
from fastbev.compiler.tile import TILES, tiled
from fastbev.compiler.values import Value, emit
from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.nn.deploy import Deployment
from fastbev.nn.layers import pixels, planes
from fastbev.nn.settings import Settings
from fastbev.nn.weights import with_weights
from fastbev.runtime import Bundle

WIDTH = 8
_SURE = 0.3  # a centre's score from which it counts as a whole object
_CROP, _CROPS, _RATE = 32, 16, 0.03
_OBJECT_WEIGHT = 10.0

FORMAT = 1
_ENTRY = "reuse.bin"


class ReuseSettings(Settings):
    """When a tile is computed again. docs/slim.md explains each rule."""

    tile: int = Field(default=6, ge=2, le=64)  # cells along a side
    batch: int = Field(default=16, ge=1, le=256)  # tiles in one run of the tile graph
    object_threshold: float = Field(default=0.2, gt=0)
    map_threshold: float = Field(default=0.5, gt=0)
    max_age: float = Field(default=0.85, gt=0, le=10)  # seconds
    max_drift: float = Field(default=0.3, gt=0)  # metres
    drift_score: float = Field(default=0.3, gt=0, lt=1)
    doubt: tuple[float, float] = (0.1, 0.6)

    @model_validator(mode="after")
    def _ordered(self) -> "ReuseSettings":
        if not 0 < self.doubt[0] <= self.doubt[1] <= 1:
            raise ValueError("doubt must be two scores from 0 to 1, the lower first")
        return self

    def rules(self, layers: int) -> dict[str, Any]:
        """The manifest's keys that no graph depends on, for so many map classes."""
        return {
            "thresholds": [self.object_threshold] + [self.map_threshold] * layers,
            "max_age": self.max_age,
            "max_drift": self.max_drift,
            "drift_score": self.drift_score,
            "doubt": list(self.doubt),
        }


class Probe(nn.Module):
    """A tiny network that tells from the BEV features what the heads would care about.

    `bev` to a float32 signature from 0 to 1: whether an object is near, then each map layer.
    """

    def __init__(self, channels: int, layers: int, width: int = WIDTH) -> None:
        super().__init__()
        self.reduce = nn.Linear(channels, width)  # a 1x1, for which no engine transposes `bev`
        self.mix = nn.Conv2d(width, 1 + layers, 3, padding=1)

    def logits(self, bev: Tensor) -> Tensor:
        return pixels(self.mix(planes(self.reduce(bev).relu())))

    def forward(self, bev: Tensor) -> tuple[Tensor]:
        return (self.logits(bev).float().sigmoid(),)


def wanted_signature(centres: Tensor, segmentation: Tensor) -> Tensor:
    """From the heads' logits (Y, X, C) of centres and (Y, X, S) of the map, as (Y, X, 1 + S)."""
    objects = (centres.amax(-1).sigmoid() / _SURE).clamp(max=1)
    near = functional.max_pool2d(objects[None], 3, 1, 1)[0]
    return torch.cat([near[..., None], segmentation.sigmoid()], -1)


def fit_probe(
    features: Sequence[NDArray[Any]], wanted: Sequence[Tensor], steps: int = 600, width: int = WIDTH
) -> Probe:
    """Fits each frame's `bev` (Y, X, C) to its `wanted_signature`, the same way every time."""
    if not features or len(features) != len(wanted):
        raise Error(f"there are {len(features)} frames and {len(wanted)} signatures to fit")
    random = np.random.default_rng(0)
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        probe = Probe(features[0].shape[-1], wanted[0].shape[-1] - 1, width)
        sample, usual = _crops(features, wanted, random, 4 * _CROPS)
        # Otherwise the first steps would learn how rare objects are, and kill ReLUs to do it.
        probe.mix.bias = nn.Parameter(usual.mean((0, 1, 2)).logit(0.01))
        mean, deviation = sample.mean((0, 1, 2)), sample.std((0, 1, 2))
        deviation = deviation + 0.1 * deviation.mean() + 1e-6  # a channel may be dead
        optimiser = torch.optim.Adam(probe.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _RATE, steps)
        emphasis = torch.ones(probe.mix.out_channels)
        emphasis[0] = _OBJECT_WEIGHT
        for _ in range(steps):
            maps, targets = _crops(features, wanted, random, _CROPS)
            logits = probe.logits(maps.sub_(mean).div_(deviation))
            optimiser.zero_grad()
            loss = functional.binary_cross_entropy_with_logits(logits, targets, emphasis)
            torch.autograd.backward(loss)
            optimiser.step()
            schedule.step()
    probe.eval().requires_grad_(False)
    probe.reduce.weight.div_(deviation)
    probe.reduce.bias.sub_(probe.reduce.weight @ mean)
    return probe


def _crops(
    features: Sequence[NDArray[Any]],
    wanted: Sequence[Tensor],
    random: np.random.Generator,
    count: int,
) -> tuple[Tensor, Tensor]:
    rows, columns, _ = features[0].shape
    height, width = min(rows, _CROP), min(columns, _CROP)
    limits = len(features), rows - height + 1, columns - width + 1
    places = random.integers(limits, size=(count, 3))
    parts = [(n, np.s_[y : y + height, x : x + width]) for n, y, x in places.tolist()]
    maps = torch.from_numpy(np.stack([features[n][part] for n, part in parts]))
    return maps.float(), torch.stack([wanted[n][part] for n, part in parts]).float()


class Costs(NamedTuple):
    """The multiply-adds of one run of each graph."""

    heads: int
    tiles: int
    probe: int


@dataclass(frozen=True, eq=False)
class Reuse:
    """Temporal reuse for one model. Pass it to `bundle_bytes` or `export_bundle` as `adapt`."""

    probe: Probe
    settings: ReuseSettings

    def probed(self, deployment: Deployment) -> Deployment:
        """With the graph `probe` before `heads`."""
        program, layers = deployment.program, len(deployment.model.map_classes)
        tiled(program.graph("heads"), 1, 2)  # which refuses heads that have no tiles
        given = {node.name for node in program.graph("heads").outputs}
        if extra := given - {"maps", "segmentation"}:
            raise Error(f"reuse keeps only boxes and the map, but the heads also give {min(extra)}")
        bev = program.tensors["bev"]
        fitted = self.probe.reduce.in_features, self.probe.mix.out_channels - 1
        if fitted != (bev.shape[-1], layers):
            raise Error(
                f"the probe is for {fitted[0]} channels and {fitted[1]} map classes, "
                f"but the model has {bev.shape[-1]} and {layers}"
            )
        probe = copy.deepcopy(self.probe).to("cpu", torch.float32).requires_grad_(False)
        (found,) = probe(Value(bev))
        signature = emit(Port(False, PROBE), found, like=found, name="signature").node
        outputs = {**program.outputs, "signature": signature}
        graphs = *program.graphs[:-1], PROBE, program.graphs[-1]
        return replace(deployment, program=replace(program, outputs=outputs, graphs=graphs))

    def tiles(
        self, deployment: Deployment, store: Callable[[str, Any], str]
    ) -> tuple[Subgraph, dict[str, Any]]:
        """The tile graph, and the keys that turn the stage `heads` into one of kind `reuse`."""
        heads = deployment.program.graph("heads")
        program, _, mask = tiled(heads, self.settings.batch, self.settings.tile)
        graph = deployment.typed(program).graph(TILES)
        store("reuse", self.to_bytes())
        return graph, {
            "kind": "reuse",
            "tile_graph": f"{TILES}.onnx",
            "tile_inputs": list(program.given),
            "tile_outputs": [node.name for node in program.outputs.values()],
            "signature": "signature",
            "batch_cost": multiply_adds(graph.nodes) / multiply_adds(heads.nodes),
            **self.settings.rules(self.probe.mix.out_channels - 1),
            **({} if mask is None else {"mask": store("reuse_mask", mask.numpy())}),
        }

    def to_bytes(self) -> bytes:
        """A safetensors file."""
        header = json.dumps({"format": FORMAT, "settings": self.settings.model_dump(mode="json")})
        weights = {name: each.contiguous() for name, each in self.probe.state_dict().items()}
        text = torch.tensor(list(header.encode()), dtype=torch.uint8)
        return safetensors.torch.save(weights | {"header": text})

    @staticmethod
    def from_bytes(data: bytes) -> "Reuse":
        try:
            weights = safetensors.torch.load(data)
            header = json.loads(weights.pop("header").numpy().tobytes())
            found, settings = header["format"], dict(header["settings"])
            width, channels = weights["reduce.weight"].shape
            layers = len(weights["mix.weight"]) - 1
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError):
            raise Error("the probe and settings of reuse are damaged") from None
        if found != FORMAT:
            raise Error(f"reuse has format {checks.shown(found)}, but this fastbev reads {FORMAT}")
        probe = with_weights(lambda: Probe(channels, layers, width), weights)
        # Files of 0.1.0 also set a filter of boxes, whose work the tracker does.
        kept = {key: value for key, value in settings.items() if not key.startswith("steady_")}
        return Reuse(probe.requires_grad_(False), ReuseSettings(**kept))

    @staticmethod
    def of(bundle: Bundle) -> "Reuse | None":
        """What the bundle was exported with."""
        has_reuse = "reuse" in bundle.stage_kinds.values()
        return Reuse.from_bytes(bundle.entry(_ENTRY)) if has_reuse else None
