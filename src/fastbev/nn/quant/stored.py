"""An INT8 model's file: its layers, and the float model's weights that those have not taken in."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.nn.quant.model import Int8Model, quantise
from fastbev.nn.weights import require_fit, with_weights

_UNITS = "units."
_ZERO = ("bias", "running_mean", "num_batches_tracked")
_SPARE_WEIGHTS = 1 << 22  # only training has some, and a file cannot ask for more than it holds
# An int8-1 file's name for a layer, from today's: that of its module in the float model.
_RELEASED_NAMES = {
    r"^encoder\.stem\.0(?::(.))?$": lambda m: f"encoder.stem.units.{m[1] or 0}",
    r"^encoder\.fuse\.0\.0:1$": "encoder.position.unit",
    r"^encoder\.fuse\.0\.0:.$": "encoder.fuse.units.0",
    r"^encoder\.(fuse\.\d+|down|up|out)\b": r"encoder.body.\1",
    r"^splat\.mix\.0:(.)$": lambda m: f"splat.mix.units.{1 - int(m[1])}",
    r"^project\.reduce$": "project",
    r"^detection\.mix\.0$|^(segmentation)\.body$": lambda m: f"heads.{m[1] or 'detection'}.0",
    r"^detection\.predict$|^(segmentation)\.classifier$": lambda m: (
        f"heads.{m[1] or 'detection'}.1"
    ),
    r"^decoder\.": "heads.decoder.",
    r"\.first\.0$": ".body.0",
    r"\.second$": ".last",
    r"^((?:network\.)?backbone)\.conv1$": r"\1.stem.0",
    r"^((?:network\.)?backbone)\.layer(\d)\b": lambda m: f"{m[1]}.stages.{int(m[2]) - 1}",
    r"(\.stages\.\d\.\d+)\.conv(\d)\b": lambda m: f"{m[1]}.body.{int(m[2]) - 1}",
    r"(\.stages\.\d\.\d+)\.downsample\.0$": r"\1.shortcut",
}


def packed(model: Int8Model) -> dict[str, Tensor]:
    """A layer's weights are INT8 where they are rounded, and otherwise float16."""
    model.require_calibrated()
    tensors = model.other_weights() | model.state_dict()
    layer: Any
    for key, layer in model.units.items():
        if not layer.weight.isfinite().all():
            raise Error(f"{layer.name}.weight holds values that are not finite")
        if layer.int8:
            tensors[f"{_UNITS}{key}.weight"] = layer.weight_levels().to(torch.int8)
        else:
            tensors |= {n: t.detach().half() for n, t in layer.named_parameters(_UNITS + key)}
    return tensors


def opened(build: Callable[[], nn.Module], tensors: Mapping[str, Tensor]) -> Int8Model:
    """The INT8 form of the float model that `build` makes, with a file's tensors."""
    tensors = unpacked(tensors)
    others = {name: each for name, each in tensors.items() if not name.startswith(_UNITS)}
    model = _around(build, others, tensors)
    require_fit(model.other_weights() | model.state_dict(), tensors)
    model.load_state_dict({name: tensors[name] for name in model.state_dict()})
    return _checked(model)


def migrated(build: Callable[[], Any], tensors: Mapping[str, Tensor]) -> Int8Model:
    """From an int8-1 file, whose layers were named by hand. It computes just what it did."""
    old = {re.sub(r"^(image|trunk)\.", "", name): each for name, each in unpacked(tensors).items()}
    with torch.device("meta"):
        wanted = build().state_dict()
    others = {
        name: old[name]
        for name in wanted
        if name in old and f"{name.rpartition('.')[0]}.scales" not in old
    }
    others |= {name: old[f"heads.{name}"] for name in ["decoder.mask"] if f"heads.{name}" in old}
    for block in (
        name.removesuffix(".conv2.conv_offset.bias") for name in wanted if "conv_offset.b" in name
    ):
        # A deformable convolution, with its BatchNorm folded in.
        was = (
            _released(f"{block}.conv2")
            if f"{block}.conv3.weight" in wanted
            else f"{_released(block)}.last"
        )
        others |= {
            f"{block}.conv2{n.removeprefix(f'{was}.conv')}": t
            for n, t in old.items()
            if n.startswith(f"{was}.conv.")
        }
        others[f"{block}.bn2.bias"] = old.get(f"{was}.bias", torch.zeros(0)).flatten()
    model = _around(build, others, old)
    layer: Any
    for layer in model.units.values():
        if f"{layer.name.partition('@')[0]}.weight" not in others:  # else it was never a layer
            _restore(layer, old)
    return _checked(model)


def unpacked(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Integers with no scales to match stay as they are, for `require_fit` to refuse."""
    weights = dict(tensors)
    for name, integers in tensors.items():
        scales = tensors.get(name.removesuffix("weight") + "scales")
        if integers.dtype != torch.int8 or integers.ndim != 4 or scales is None:
            continue
        if scales.shape == integers.shape[:1]:
            weights[name] = integers * scales.float()[:, None, None, None]
    return weights


def _around(
    build: Callable[[], nn.Module], others: Mapping[str, Tensor], held: Mapping[str, Tensor]
) -> Int8Model:
    """Weights that `others` lacks are ones, and such a BatchNorm or bias changes nothing."""
    with torch.device("meta"):
        outline = build()
    wanted = outline.state_dict()
    if (
        sum(t.numel() for t in wanted.values())
        > 4 * sum(t.numel() for t in held.values()) + _SPARE_WEIGHTS
    ):
        raise Error("it holds too few weights for its configuration")
    blanks = {
        n: torch.full(t.shape, not n.endswith(_ZERO), dtype=t.dtype) for n, t in wanted.items()
    }
    for name, norm in outline.named_modules():
        if isinstance(norm, nn.BatchNorm2d) and norm.track_running_stats:
            blanks[f"{name}.running_var"] -= norm.eps
    return quantise(with_weights(build, blanks | dict(others)))


def _checked(model: Int8Model) -> Int8Model:
    model.require_calibrated()
    for name, layer in model.layers.items():
        if not all(
            (each > 0).all() for each in (layer.scales, layer.source.scale, layer.shortcut.scale)
        ):
            raise Error(f"{name} has a scale that is not positive")
    return model


def _released(name: str) -> str:
    for pattern, change in _RELEASED_NAMES.items():
        name = re.sub(pattern, change, name)  # type: ignore[call-overload]
    return name


@torch.no_grad()
def _restore(layer: Any, old: Mapping[str, Tensor]) -> None:
    """The layer's weights so far are the gain of any BatchNorm that the file had not folded."""
    own = layer.name.partition("@")[0]
    was = _released(own)
    last = re.sub(r"\.body\.\d$", ".last", was)
    names = was, was.removesuffix(".0"), last, was.replace("units.0", "unit"), own
    if not (was := next((name for name in names if f"{name}.scales" in old), "")):
        raise Error(f"it lacks the layer {layer.name}")
    state = {
        name.removeprefix(f"{was}."): t.float()
        for name, t in old.items()
        if name.startswith(f"{was}.")
    }
    if was == "encoder.fuse.unit" and "weight" in state:  # of the history, and then the present
        state["weight"] = state["weight"].chunk(2, 1)[own.endswith(":0")]
    if was == "splat.guess":  # it left out the rows that only training reads
        for name in {"weight", "scales", "bias"} & state.keys():
            spare = max(len(layer.weight) - len(state[name]), 0)
            state[name] = torch.cat(
                [state[name], torch.full((spare, *state[name].shape[1:]), float(name == "scales"))]
            )
    if layer.bias is None:  # another term of the sum has it
        state.pop("bias", None)
    gain = layer.weight[:, 0, 0, 0].clone()
    gain[((gain - 1).abs() < 1e-6) | ("backbone." not in own)] = 1
    shift = {} if layer.bias is None else {"bias": torch.zeros_like(gain)}
    flags = [bool(state.get("chosen", torch.zeros(())).any()), "shortcut.scale" in state]
    state = (
        shift | {"shortcut.scale": torch.ones(())} | state | {"chosen": torch.tensor(flags).float()}
    )
    require_fit(layer.state_dict(), state)
    state["weight"] = state["weight"] * gain[:, None, None, None]
    state["scales"] = state["scales"] * gain.abs().clamp(min=1e-20)
    state |= {name: state[name] * gain + layer.bias for name in shift}
    layer.load_state_dict(state)
