"""An INT8 model's weights in a file: INT8 where they are rounded, and otherwise float16."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.nn.layers import channels_last
from fastbev.nn.quant.kinds import quantise
from fastbev.nn.quant.model import Int8Model
from fastbev.nn.quant.rounding import Quantiser
from fastbev.nn.weights import with_weights


def packed(model: Int8Model) -> dict[str, Tensor]:
    model.require_calibrated()
    tensors = dict(model.state_dict())
    tensors |= {name: tensor.detach().half() for name, tensor in model.halves().items()}
    for name, unit in model.layers.items():
        if unit.int8:
            if not unit.weight.isfinite().all():
                raise Error(f"{name}.weight holds values that are not finite")
            tensors[f"{name}.weight"] = unit.weight_levels().to(torch.int8)
    return tensors


def _unpacked(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Integers with no scales to match stay as they are, for `fitting` to refuse."""
    weights = dict(tensors)
    for name, integers in tensors.items():
        scales = tensors.get(name.removesuffix("weight") + "scales")
        if integers.dtype != torch.int8 or integers.ndim != 4 or scales is None:
            continue
        if scales.shape == integers.shape[:1]:
            weights[name] = integers * scales.float()[:, None, None, None]
    return weights


def opened(build: Callable[[], nn.Module], tensors: Mapping[str, Tensor]) -> Int8Model:
    """The INT8 form of the float model that `build` makes, with a file's tensors."""
    model = with_weights(lambda: quantise(build()), _unpacked(tensors))
    model.require_calibrated()
    for name, unit in model.layers.items():
        scales = [unit.scales, *(q.scale for q in unit.children() if isinstance(q, Quantiser))]
        if not all((each > 0).all() for each in scales):
            raise Error(f"{name} has a scale that is not positive")
        unit.weight.data = channels_last(unit.weight.data)
    return model
