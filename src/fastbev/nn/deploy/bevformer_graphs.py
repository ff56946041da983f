"""The three graphs of a BEVFormer, in standard operators."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn

from fastbev.nn.backends import use_backend
from fastbev.nn.bevformer import can_bus, queries
from fastbev.nn.bevformer.decoder import Decoder
from fastbev.nn.bevformer.encoder import Encoder
from fastbev.nn.deploy.folding import folded
from fastbev.nn.deploy.parts import pixels, planes
from fastbev.nn.fpn import FPN
from fastbev.nn.grid_sampling import Listed, Rebatch
from fastbev.nn.layers import resized

Part = TypeVar("Part", Encoder, Decoder)


class ImageGraph(nn.Module):
    """Images to the levels of the pyramid, which reads the backbone's last maps."""

    def __init__(self, backbone: nn.Module, neck: FPN, dtype: torch.dtype) -> None:
        super().__init__()
        self.backbone = use_backend(folded(backbone), "grid_sample").to(dtype)
        self.neck = folded(neck).to(dtype)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        maps = self.backbone(planes(images))
        return tuple(map(pixels, self.neck(maps[-len(self.neck.laterals) :])))


class EncoderGraph(nn.Module):
    """The levels, the anchors' lists, then any history, its flag and `can_bus`, to `bev`.

    The history is an earlier `bev`. Both are laid out as the grid is. With `shape`, `bev` is
    resized to it, and the history, which is not, is a second result if there is to be one.
    """

    def __init__(
        self, encoder: Encoder, dtype: torch.dtype, shape: tuple[int, int] | None = None
    ) -> None:
        super().__init__()
        self.encoder, self.shape = _standard(encoder, dtype), shape

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        count = self.encoder.config.levels
        levels = [planes(level)[None] for level in inputs[:count]]
        listed, positions, slots, counts, *temporal = inputs[count:]
        anchors = Listed(positions[None], Rebatch.of_slots(listed, slots, counts))
        history, has_history, readings = None, None, counts.new_zeros(1, can_bus.LENGTH)
        if temporal:
            recalled, flag, *given = temporal
            history, has_history = queries.in_model_layout(planes(recalled)), flag > 0.5
            readings = given[0] if given else readings
        bev = self.encoder.encode(levels, anchors, readings, history, has_history)
        bev = queries.in_grid_layout(bev)
        if self.shape is None:
            return (pixels(bev),)
        result = pixels(resized(bev, self.shape))
        return (result, pixels(bev)) if temporal else (result,)


class HeadsGraph(nn.Module):
    """`bev` to float32 `maps`, and `segmentation` if there is a map head."""

    def __init__(self, decoder: Decoder, map_head: nn.Module | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.decoder = _standard(decoder, dtype)
        # Where each query starts is geometry, which float16 would move by centimetres.
        positions = decoder.queries[None, :, : decoder.config.width]
        starts = _Constant(decoder.reference_points(positions).detach())
        self.decoder.add_module("reference_points", starts)
        self.map_head = None if map_head is None else folded(map_head).to(dtype)

    def forward(self, bev: Tensor) -> tuple[Tensor, ...]:
        logits, codes = self.decoder(queries.in_model_layout(planes(bev)), last_only=True)
        maps = torch.cat([logits, queries.codes_in_ego(self.decoder.config, codes)], dim=-1)
        if self.map_head is None:
            return (maps,)
        return maps, pixels(self.map_head(planes(bev))).float()


class _Constant(nn.Module):
    value: Tensor

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.register_buffer("value", value)

    def forward(self, _: Tensor) -> Tensor:
        return self.value


class _Norm(nn.Module):
    """LayerNorm spelled out, since TensorRT 8.5 has none. Its squares would overflow float16."""

    def __init__(self, norm: nn.LayerNorm) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps

    def forward(self, values: Tensor) -> Tensor:
        wide = values.float()
        centred = wide - wide.mean(-1, keepdim=True)
        deviation = (centred.pow(2).mean(-1, keepdim=True) + self.eps).sqrt()
        # ONNX Runtime fuses this, and gets the types wrong unless the cast comes before the gain.
        return (centred / deviation).to(values.dtype) * self.weight + self.bias


def _standard(original: Part, dtype: torch.dtype) -> Part:
    part = use_backend(copy.deepcopy(original), "grid_sample").to(dtype)
    for name, module in list(part.named_modules()):
        if isinstance(module, nn.LayerNorm):
            parent, _, child = name.rpartition(".")
            part.get_submodule(parent).add_module(child, _Norm(module))
    return part.eval().requires_grad_(False)
