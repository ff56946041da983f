"""Turning convolutions, with their BatchNorm, branches and ReLU, into units."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fastbev.nn.deform_conv import DeformConv
from fastbev.nn.deploy.units import Block, DoubledSum, Shifted, Unit
from fastbev.nn.detection import DetectionHead
from fastbev.nn.layers import ConvNorm, EnlargedSum, Predictor, Residual, normalised
from fastbev.nn.neck import Detail, spread
from fastbev.nn.resnet import BasicBlock, Bottleneck, ResNet
from fastbev.nn.segmentation import SegmentationHead


@torch.no_grad()
def folded(module: nn.Module) -> Any:
    """A float32 copy that does what `module` does in evaluation mode.

    A detection head stops before its upsampling. Modules of unknown kinds keep their own code.
    """
    return _fold(copy.deepcopy(module).float()).eval().requires_grad_(False)


class _ResNet(nn.Module):
    def __init__(self, resnet: ResNet) -> None:
        super().__init__()
        self.wanted = resnet.config.stages
        self.stem = nn.Sequential(_unit(resnet.conv1, resnet.bn1, relu=True), resnet.maxpool)
        layers = (getattr(resnet, f"layer{stage + 1}") for stage in range(self.wanted[-1]))
        self.stages = nn.ModuleList(map(_fold, layers))

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return [maps[stage] for stage in self.wanted]


class _Detail(nn.Module):
    def __init__(self, detail: Detail) -> None:
        super().__init__()
        self.lateral = _unit(detail.lateral, detail.norm, relu=True)
        quarters = [normalised(each, detail.norm)[0] for each in detail.quarters.weight.chunk(4)]
        self.quarters = Unit(detail.quarters, torch.cat(quarters), None)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        result: Tensor = self.lateral(fine, spread(self.quarters(coarse)))
        return result


def _fold(module: Any) -> nn.Module:
    """Exact types only, since a subclass may do anything."""
    kind = type(module)
    if _is_plain(module):
        return _unit(module)
    if kind is Predictor:
        return _predictor(module)
    if kind is Residual:
        return Block([_fold(module.first)], _unit(module.second, module.norm, relu=True))
    if kind in (BasicBlock, Bottleneck):
        return _resnet_block(module)
    if kind is SegmentationHead:
        return nn.Sequential(_unit(module.fold().body, relu=True), _predictor(module.classifier))
    if kind is DetectionHead:
        return nn.Sequential(_fold(module.mix), _predictor(module.predict, module.scale))
    if kind is EnlargedSum:
        return DoubledSum()
    if kind is ResNet:
        return _ResNet(module)
    if kind is Detail:
        return _Detail(module)
    if kind in (nn.Sequential, ConvNorm):
        _fuse_neighbours(module)
    if kind is ConvNorm:
        layers = [layer for layer in module if not isinstance(layer, nn.Identity)]
        return layers[0] if len(layers) == 1 else nn.Sequential(*layers)
    if kind is not DeformConv:
        for name, child in module.named_children():
            setattr(module, name, _fold(child))
    assert isinstance(module, nn.Module)
    return module


def _fuse_neighbours(layers: nn.Sequential) -> None:
    """Every layer keeps its place, which a custom backbone may rely on."""
    for index in range(len(layers) - 1):
        conv, norm, after, *_ = *list(layers)[index:], None
        if _is_plain(conv) and type(norm) is nn.BatchNorm2d and _has_all_terms(norm):
            relu = type(after) is nn.ReLU
            layers[index] = _unit(conv, norm, relu)
            for fused in range(index + 1, index + 2 + relu):
                layers[fused] = nn.Identity()


def _resnet_block(block: Any) -> Block:
    count = 3 if isinstance(block, Bottleneck) else 2
    pairs = [(getattr(block, f"conv{n + 1}"), getattr(block, f"bn{n + 1}")) for n in range(count)]
    body = [_deformable(*p) if isinstance(p[0], DeformConv) else _unit(*p, True) for p in pairs]
    shortcut = None if isinstance(block.downsample, nn.Identity) else _unit(*block.downsample)
    last = body.pop()
    if shortcut is not None:
        # Both are added before the ReLU, so one bias serves, and saves a pass over the map.
        assert shortcut.bias is not None
        assert last.bias is not None
        last.bias.add_(shortcut.bias.view_as(last.bias))
        shortcut.bias = None
    return Block(body, last, shortcut)


def _deformable(conv: DeformConv, norm: nn.BatchNorm2d) -> Shifted:
    weight, bias = normalised(conv.weight, norm)
    conv.weight.copy_(weight)
    return Shifted(conv, bias)


def _unit(conv: Any, norm: Any = None, relu: bool = False) -> Unit:
    if norm is None:
        return Unit(conv, conv.weight, conv.bias, relu)
    return Unit(conv, *normalised(conv.weight, norm, 0.0 if conv.bias is None else conv.bias), relu)


def _predictor(conv: Any, scale: Tensor | None = None) -> Unit:
    weight, bias = conv.weight[: conv.used], conv.bias[: conv.used]
    if scale is not None:
        weight, bias = weight * scale[:, None, None, None], bias * scale
    return Unit(conv, weight, bias)


def _is_plain(module: object) -> bool:
    return (
        type(module) is nn.Conv2d
        and module.padding_mode == "zeros"
        and not isinstance(module.padding, str)
    )


def _has_all_terms(norm: nn.BatchNorm2d) -> bool:
    return norm.affine and norm.track_running_stats
