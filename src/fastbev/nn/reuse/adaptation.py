"""Putting a probe and a tile graph into a deployment."""

import copy
import json
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch.utils.flop_counter import FlopCounterMode

from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.nn.deploy.parts import Deployment, Moment, Network, Reference, Spec
from fastbev.nn.reuse.probe import Probe
from fastbev.nn.reuse.settings import ReuseSettings
from fastbev.nn.reuse.tiles import HALO, TileGraph, spatial_mask
from fastbev.nn.weights import with_weights
from fastbev.runtime import Bundle

FORMAT = 1
_ENTRY, _MASK = "reuse.bin", "reuse_mask.bin"


class Costs(NamedTuple):
    """The multiply-adds of one run of each graph."""

    heads: int
    tiles: int
    probe: int


@dataclass(frozen=True, eq=False)
class Reuse:
    """Pass it to `bundle_bytes` or `export_bundle` as `adapt`."""

    probe: Probe
    settings: ReuseSettings

    def __call__(self, deployment: Deployment) -> Deployment:
        adapted = self._with_graphs(deployment)
        heads, tiles, costs = adapted.graphs["heads"], adapted.graphs["tiles"], costs_of(adapted)
        entries = {_ENTRY: np.frombuffer(self.to_bytes(), np.uint8)}
        stage = heads.stage("heads") | {
            "kind": "reuse",
            "tile_graph": "tiles.onnx",
            "tile_inputs": list(tiles.inputs),
            "tile_outputs": list(tiles.outputs),
            "signature": "signature",
            "batch_cost": costs.tiles / costs.heads,
            **self.settings.rules(self.probe.mix.out_channels - 1),
        }
        if (mask := spatial_mask(heads.module)) is not None:
            stage["mask"], entries[_MASK] = _MASK, mask.detach().float().cpu().numpy()
        place = [each["name"] for each in deployment.stages].index("heads")
        stages = list(deployment.stages)
        stages[place : place + 1] = adapted.graphs["probe"].stage("probe"), stage
        return replace(
            adapted,
            stages=stages,
            entries=deployment.entries | entries,
            reference=partial(self._reference, deployment),
        )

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
        return Reuse(probe.requires_grad_(False), ReuseSettings(**settings))

    @staticmethod
    def of(bundle: Bundle) -> "Reuse | None":
        """What the bundle was exported with."""
        has_reuse = "reuse" in bundle.stage_kinds.values()
        return Reuse.from_bytes(bundle.entry(_ENTRY)) if has_reuse else None

    def _with_graphs(self, deployment: Deployment) -> Deployment:
        heads, tensors = deployment.graphs["heads"], dict(deployment.tensors)
        if "tiles" in deployment.graphs:
            raise Error("the deployment already has reuse")
        tiles = TileGraph(heads.module).eval()
        dtype, (_, rows, columns, channels) = tensors["bev"]
        layers = tensors["segmentation"].shape[-1] if "segmentation" in tensors else 0
        fitted = self.probe.reduce.in_features, self.probe.mix.out_channels - 1
        if fitted != (channels, layers):
            raise Error(
                f"the probe is for {fitted[0]} channels and {fitted[1]} map classes, "
                f"but the model has {channels} and {layers}"
            )
        batch, side = self.settings.batch, self.settings.tile
        outer = batch, side + 2 * HALO, side + 2 * HALO
        given = {
            "tile_bev": Spec(dtype, (*outer, channels)),
            "tile_planes": Spec(dtype, (*outer, 2)),
        }
        made = {
            f"tile_{name}": Spec(torch.float32, (batch, side, side, tensors[name].shape[-1]))
            for name in heads.outputs
        }
        tensors["signature"] = Spec(torch.float32, (1, rows, columns, 1 + layers))
        probe = copy.deepcopy(self.probe).to(next(tiles.parameters()).device, dtype)
        graphs = {
            "probe": Network(probe, ("bev",), ("signature",)),
            "tiles": Network(tiles, tuple(given), tuple(made)),
        }
        return replace(
            deployment, tensors=tensors | given | made, graphs=deployment.graphs | graphs
        )

    def _reference(self, plain: Deployment, moment: Moment) -> Reference:
        tensors, history = plain.reference(moment)
        (signature,) = copy.deepcopy(self.probe).to(tensors["bev"])(tensors["bev"])
        return Reference(tensors | {"signature": signature}, history)


def restored(deployment: Deployment, bundle: Bundle) -> Deployment:
    """With the graphs and tensors of the bundle's reuse, if it has any. For an engine."""
    reuse = Reuse.of(bundle)
    return deployment if reuse is None else reuse._with_graphs(deployment)


def costs_of(adapted: Deployment) -> Costs:
    """Halos and every place of a batch count. Nothing is computed."""

    def counted(network: Network) -> int:
        module = copy.deepcopy(network.module).to("meta")
        with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
            module(*adapted.blanks(network.inputs))
        return int(counter.get_total_flops()) // 2

    return Costs(*(counted(adapted.graphs[name]) for name in Costs._fields))
