"""The slim decoder, which replaces six transformer layers with a few narrow convolutions."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.nn.config import Activation
from fastbev.nn.layers import ConvNorm, conv
from fastbev.nn.tensors import expect_shape

_ACTIVATIONS = {"gelu": nn.GELU, "relu": nn.ReLU}


class TaskFeatures(NamedTuple):
    detection: Tensor
    segmentation: Tensor | None
    reduced: Tensor  # before the mask, for grouped supervision and distillation


class SlimDecoder(nn.Module):
    """BEV features (B, in_channels, Y, X) to `width` channels for each task.

    `mask_shape` is the (Y, X) of the learned spatial mask, or None for no mask.
    `segmentation_width` is `width` by default, and 0 leaves that branch out.
    """

    def __init__(
        self,
        in_channels: int = 256,
        width: int = 64,
        mask_shape: tuple[int, int] | None = None,
        groups: int = 4,
        activation: Activation = "gelu",
        segmentation_width: int | None = None,
    ) -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise Error(f"activation is {checks.shown(activation)}, expected gelu or relu")
        self.in_channels, self.mask_shape = in_channels, mask_shape
        self.reduce = ConvNorm(in_channels, width, 1, groups=groups, activate=False)
        self.reduce.append(_ACTIVATIONS[activation]())
        # Flat, so that optimisers spare it from weight decay as they do other gains.
        self.mask = nn.Parameter(torch.ones(mask_shape[0] * mask_shape[1])) if mask_shape else None
        self.smooth = nn.Sequential(conv(width, width, 3, groups=width), ConvNorm(width, width, 1))
        self.detection = ConvNorm(width, width, 3)
        branch = width if segmentation_width is None else segmentation_width
        self.segmentation = ConvNorm(width, branch, 3) if branch else None

    def forward(self, bev: Tensor) -> TaskFeatures:
        expect_shape("bev", bev, "B", self.in_channels, *(self.mask_shape or ("Y", "X")))
        masked = reduced = self.reduce(bev)
        if self.mask is not None:
            masked = reduced * self.mask.view(reduced.shape[2:]).to(reduced.dtype)
        smooth = self.smooth(masked)
        segmentation = None if self.segmentation is None else self.segmentation(smooth)
        return TaskFeatures(self.detection(smooth), segmentation, reduced)
