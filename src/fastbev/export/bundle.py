"""Writing a model as a bundle."""

from collections.abc import Callable
from typing import Any

import torch

from fastbev.errors import Error
from fastbev.export.entries import Entries, rig_keys
from fastbev.export.graphs import onnx_bytes
from fastbev.export.references import decoded_noise, int8_reference_frames, reference_frames
from fastbev.geometry import Rig, checks
from fastbev.nn.checkpoint import mark
from fastbev.nn.deploy import Deployment, deploy, float32_copy, precision_for, weights_digest
from fastbev.nn.deploy.parts import Quantised, grid_keys
from fastbev.nn.interface import Model
from fastbev.ops.install import backends

# docs/export.md and docs/int8.md have the errors of sound exports.
TOLERANCES = {"float32": 5e-4, "float16": 5e-2, "int8": 5e-2}

Adapt = Callable[[Deployment], Deployment]


def bundle_bytes(
    model: Model,
    precision: str | None = None,
    rig: Rig | None = None,
    *,
    any_rig: bool = False,
    device: torch.device | str = "cpu",
    references: bool = True,
    adapt: Adapt | None = None,
) -> bytes:
    """A bundle that nothing has verified yet, for `Bundle.from_bytes`.

    Its references are made on `device`, in float32. Without them it cannot be verified.
    `adapt` may change the graphs and stages before they are written.
    """
    model = float32_copy(model, device)
    if any_rig:
        model.take_every_camera()
    precision = precision_for(model, precision)
    deployment = deploy(model, rig, precision)
    _require_usable(model, deployment.rig, any_rig)
    if adapt is not None:
        deployment = adapt(deployment)
    entries = Entries()
    manifest = _manifest(model, deployment, precision, entries)
    for name, array in deployment.entries.items():
        entries.add(name.removesuffix(".bin"), array)
    for name, (module, inputs, outputs) in deployment.graphs.items():
        with checks.about(f"stage {name}"):
            halves = (w for w in module.state_dict().values() if w.dtype == torch.float16)
            if not all(weight.isfinite().all() for weight in halves):
                raise Error("a folded weight overflows float16: export in float32")
            examples = deployment.blanks(inputs)
            entries[f"{name}.onnx"] = onnx_bytes(module.cpu(), examples, inputs, outputs)
    if references:
        if isinstance(model, Quantised):
            other = deploy(model.jostled(), rig)
            other = other if adapt is None else adapt(other)
            frames = int8_reference_frames(model, deployment, other, entries, TOLERANCES[precision])
        else:
            frames = reference_frames(model, deployment, entries, TOLERANCES[precision])
        manifest["verification"] = {
            "tolerance": TOLERANCES[precision],
            "frames": frames,
            "decoded": decoded_noise(deployment, entries),
        }
    return entries.zipped(manifest)


def _require_usable(model: Model, rig: Rig, any_rig: bool) -> None:
    for camera in rig:
        if camera.ego_from_camera is None:
            raise Error(f"camera {camera.name!r} is placed by a homography: a model needs its pose")
    model.input_rig(rig, any_rig)
    for name, weight in model.state_dict().items():
        if not weight.isfinite().all():
            raise Error(f"{name} holds values that are not finite")


def _manifest(
    model: Model, deployment: Deployment, precision: str, entries: Entries
) -> dict[str, Any]:
    rigs = {"rig": deployment.rig, "trained_rig": deployment.trained_rig}
    if deployment.trained_rig is not None and len(deployment.trained_rig) != len(deployment.rig):
        rigs["trained_rig"] = model.input_rig(deployment.rig, any_rig=True)  # none correspond
    return {
        "format": 2 if "tops" in deployment.stages[0] else 1,  # the oldest that can hold it
        "precision": precision,
        "classes": list(model.classes),
        "map_classes": list(model.map_classes),
        "grid": grid_keys(model.grid),
        **{key: rig_keys(rig, key, entries) for key, rig in rigs.items() if rig is not None},
        "history_seconds": model.history_seconds,
        "tensors": {
            name: {"dtype": str(dtype).removeprefix("torch."), "shape": list(shape)}
            for name, (dtype, shape) in deployment.tensors.items()
        },
        "stages": deployment.stages,
        "about": {
            "fastbev": backends().version,
            "torch": str(torch.__version__),
            "kind": model.config.kind,
            "weights": weights_digest(model),
            **mark(model),
            **({"lidar_position": model.lidar_position} if model.lidar_position else {}),
        },
    }
