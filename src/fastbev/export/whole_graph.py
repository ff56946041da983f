"""A deployment's graphs, joined by standard operators in place of libfastbev's stages."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fastbev.export.whole_stages import Project, Splat, Warp
from fastbev.geometry import Grid
from fastbev.nn.bevformer.imported import ImportedBEVFormer
from fastbev.nn.bevformer.reduced import ReducedBEVFormer
from fastbev.nn.deploy import Deployment, Network, Spec
from fastbev.nn.deploy.bevformer_lists import LISTS, lists_of
from fastbev.nn.deploy.parts import Stage
from fastbev.nn.interface import Model
from fastbev.nn.rays import feature_rays
from fastbev.ops import Calibration, LiveSplatPlan
from fastbev.ops.splat_plan import ANY_HEIGHT

_RAYS = ("directions", "origins", "spacing")


class WholeGraph(nn.Module):
    """It takes the tensors of `inputs` and gives those of `outputs`, for the deployment's rig."""

    def __init__(self, model: Model, deployment: Deployment) -> None:
        super().__init__()
        self.inputs = {"images": deployment.tensors["images"]}
        self.outputs: dict[str, str] = {}  # each with its name in the deployment
        self.steps: list[Network] = []
        calibration = Calibration.of(model.input_rig(deployment.rig, any_rig=True))
        for stage in deployment.stages:
            if stage["kind"] == "decode":
                results = {key: stage[key] for key in ("maps", "segmentation") if key in stage}
                self.outputs = results | self.outputs
            elif stage["kind"] == "recall":
                self._add_recall(stage, deployment.tensors)
            elif stage["kind"] not in ("preprocess", "remember"):
                self.steps.append(_step(stage, model, deployment, calibration))
        self.parts = nn.ModuleList(step.module for step in self.steps)
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        tensors = dict(zip(self.inputs, inputs, strict=True))
        for module, needs, gives in self.steps:
            results = module(*(tensors[name] for name in needs))
            tensors.update(zip(gives, results, strict=True))
        return tuple(tensors[name] for name in self.outputs.values())

    def _add_recall(self, stage: Stage, specs: dict[str, Spec]) -> None:
        """The stage's flag and `can_bus` are inputs here, under the names that they have there."""
        needs = {
            "earlier_history": specs[stage["history"]],
            "has_history": Spec(torch.float32, (1,)),
        }
        warp = Warp(_grid(stage)) if "grid" in stage else None
        if warp is not None:
            needs["now_from_before"] = Spec(torch.float32, (4, 4))
        self.inputs |= needs | ({"can_bus": specs["can_bus"]} if "can_bus" in stage else {})
        self.outputs["history"] = stage["history"]
        self.steps.append(Network(_Recall(warp), tuple(needs), (stage["output"],)))


class _Recall(nn.Module):
    def __init__(self, warp: Warp | None) -> None:
        super().__init__()
        self.warp = warp

    def forward(self, history: Tensor, flag: Tensor, *motion: Tensor) -> tuple[Tensor]:
        aligned = history if self.warp is None else self.warp(history, *motion)
        return (torch.where(flag > 0.5, aligned, 0),)


class _Constants(nn.Module):
    def __init__(self, values: Sequence[Tensor]) -> None:
        super().__init__()
        self.values = tuple(value.contiguous() for value in values)

    def forward(self) -> tuple[Tensor, ...]:
        return self.values


def _step(stage: Stage, model: Model, deployment: Deployment, calibration: Calibration) -> Network:
    def shape(key: str) -> tuple[int, int]:
        """The two sizes after the cameras'."""
        return deployment.tensors[stage[key]].shape[1], deployment.tensors[stage[key]].shape[2]

    def names(*keys: str) -> tuple[str, ...]:
        return tuple(stage[key] for key in keys)

    match stage["kind"]:
        case "project":
            project = Project(calibration, _grid(stage), shape("input"))
            return Network(project, names("input"), names("output"))
        case "splat":
            grid, z = _grid(stage), stage.get("z", ANY_HEIGHT)
            cells = LiveSplatPlan(calibration, grid, stage["depths"], z).cells(shape("features"))
            return Network(
                Splat(np.asarray(cells[0]), grid), names("features", "depth"), names("output")
            )
        case "rays":
            rays = feature_rays(calibration, shape("directions"), torch.empty(0))
            values = rays.directions[0], rays.origins[0], rays.spacing[0, ..., None]
            return Network(_Constants(values), (), names(*_RAYS))
        case "anchors":
            assert isinstance(model, ImportedBEVFormer | ReducedBEVFormer)
            lists = lists_of(model.anchors(calibration, torch.device("cpu")))
            return Network(_Constants(lists), (), names(*LISTS))
    return deployment.graphs[stage["name"]]


def _grid(stage: Stage) -> Grid:
    keys = stage["grid"]
    x, y, cell = keys["x0"], keys["y0"], keys["cell"]
    extents = (x, x + keys["columns"] * cell), (y, y + keys["rows"] * cell)
    return Grid(*extents, cell, tuple(keys.get("heights", [0.0])))
