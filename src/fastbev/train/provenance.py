"""Where a model comes from: what makes a run the same run, and the simulator-only mark."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from fastbev.data import Dataset
from fastbev.data.layouts import Source
from fastbev.files import PathLike
from fastbev.metrics.report import SIMULATOR_ONLY
from fastbev.nn.checkpoint import WARNING_KEY, save_model
from fastbev.nn.config import ModelConfig
from fastbev.nn.deploy import weights_digest
from fastbev.nn.interface import Model
from fastbev.nn.layers import copied
from fastbev.nn.models import DEMO_MODEL, open_model, own_backbone
from fastbev.train.recipe import Recipe

# The built configuration stands for `model`, whose paths may change.
_MAY_CHANGE = {"machine", "max_objects", "model", "validation", "validations", "validation_frames"}
_FRAMES_IN_DIGEST = 32


def save_trained(model: Model, path: PathLike, simulator_only: bool, half: bool = False) -> None:
    """With `half`, filters and matrices are float16. Vectors stay, as a variance may not fit."""
    model = copied(model).cpu()
    model.simulator_only = simulator_only
    for parameter in model.parameters():
        if half and parameter.ndim > 1:
            parameter.grad, parameter.data = None, parameter.data.half()
    save_model(model, path)


def knows_only_the_simulator(name: PathLike) -> bool:
    """For what `open_model` has opened."""
    with safetensors.safe_open(os.fspath(DEMO_MODEL if name == "demo" else name), "pt") as file:
        return bool((file.metadata() or {}).get(WARNING_KEY) == SIMULATOR_ONLY)


def run_settings(recipe: Recipe, model: Model, source: Source, processes: int) -> dict[str, Any]:
    """What makes a run the same run: its settings, and its inputs wherever they now are."""
    origin = recipe.borrow.model if recipe.borrow else recipe.start_from
    return recipe.model_dump(mode="json", exclude=_MAY_CHANGE) | {
        "processes": processes,
        "built": model.config.model_dump(mode="json"),
        "frames": None if source.dataset is None else _digest(source.dataset),
        "first_weights": origin
        and weights_digest(open_model(origin, backbone=own_backbone(model), required=False))[:12],
    }


def as_now(
    saved: dict[str, Any], now: Mapping[str, Any], kind: type[ModelConfig]
) -> dict[str, Any]:
    """Saved settings, with defaults for newer ones, and the new paths of inputs that moved."""
    recipe = Recipe(**{key: value for key, value in saved.items() if key in Recipe.model_fields})
    then = saved | recipe.model_dump(mode="json")
    if predates_crops(saved["built"]):  # which recorded no masks either
        then["built"]["input"]["crop"] = "bottom"
        cameras = (each["built"]["rig"]["cameras"] for each in (then, now))
        for old_camera, new_camera in zip(*cameras, strict=False):
            old_camera["mask"] = new_camera["mask"]
    if then["built"]["kind"] == now["built"]["kind"]:
        then["built"] = kind(**then["built"]).model_dump(mode="json")
    old, new = (each["built"]["backbone"]["pretrained"] for each in (then, now))
    if old and new and Path(old).name == Path(new).name:  # only the first step read them
        then["built"]["backbone"]["pretrained"] = new

    def same(digest: str, old: str | None, new: str | None) -> bool:
        """An input may be mended where it is. 0.1.0 kept no digest, so its input must be gone."""
        if then.get(digest):
            return bool(then[digest] == now[digest] or (old and old == new))
        return old == new or bool(old and new and os.path.isabs(old) and not os.path.exists(old))

    old, new = (each["data"] or {} for each in (then, now))
    if same("frames", old.get("path"), new.get("path")):
        places = {key: new.get(key) for key in ("path", "root", "maps")}
        then |= {"frames": now["frames"], "data": old | places if old and new else now["data"]}
    old, new = (each["start_from"] or (each["borrow"] or {}).get("model") for each in (then, now))
    if same("first_weights", old, new):
        then["first_weights"] = now["first_weights"]
        then["start_from"] = then["start_from"] and new
        then["borrow"] = then["borrow"] and then["borrow"] | {"model": new}
    return then


def predates_crops(configuration: Mapping[str, Any]) -> bool:
    """Whether a run was begun by 0.1.0, whose crops were all at the bottom."""
    return bool(configuration) and "crop" not in configuration["input"]


def _digest(dataset: Dataset) -> str:
    """Of frames spread over the data set, so that it takes no time on a large one."""
    facts = []
    for index in np.unique(np.linspace(0, len(dataset) - 1, _FRAMES_IN_DIGEST).astype(int)):
        frame = dataset[int(index)]
        boxes = None if frame.labels is None else (frame.labels.boxes.round(3) + 0.0).tolist()
        facts.append((frame.drive, frame.name, int(frame.stamp_ns), boxes))
    return f"{len(dataset)} frames, {hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:12]}"
