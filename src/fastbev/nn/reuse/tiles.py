"""The decoder and heads on a batch of tiles, with no padding."""

import copy
from typing import Any

from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.nn.deploy.parts import pixels, planes
from fastbev.nn.slim_decoder import SlimDecoder

HALO = 3  # the 3x3 convolutions between `bev` and any output


def spatial_mask(heads: nn.Module) -> Tensor | None:
    """Flat, in the graph's type."""
    return _decoder_of(heads).mask


class TileGraph(nn.Module):
    """The layers of a `heads` graph, float or quantised, for tiles that bring their halo along.

    The whole graph pads each 3x3's input with zeros. So here each such input is multiplied by
    0 off the grid: first by the spatial mask, and then by the second of the planes.
    """

    def __init__(self, heads: nn.Module) -> None:
        super().__init__()
        own: Any = copy.deepcopy(heads)
        decoder = _decoder_of(own)
        for layer in own.modules():
            if isinstance(layer, nn.Conv2d):
                layer.padding = (0, 0)
        self.reduce, self.smooth = decoder.reduce, decoder.smooth
        tasks = (decoder.detection, own.detection), (decoder.segmentation, own.segmentation)
        self.branches = nn.ModuleList(branch for branch, _ in tasks if branch is not None)
        self.heads = nn.ModuleList(head for _, head in tasks if head is not None)

    def forward(self, bev: Tensor, tile_planes: Tensor) -> tuple[Tensor, ...]:
        both = planes(tile_planes)
        mask, outer, inner = both[:, :1], both[:, 1:, 1:-1, 1:-1], both[:, 1:, 2:-2, 2:-2]
        smooth = self.smooth(self.reduce(planes(bev)) * mask) * outer
        tasks = zip(self.branches, self.heads, strict=True)
        return tuple(pixels(head(branch(smooth) * inner)).float() for branch, head in tasks)


def _decoder_of(heads: nn.Module) -> SlimDecoder:
    decoder = getattr(heads, "decoder", None)
    if not isinstance(decoder, SlimDecoder):
        raise Error("reuse needs a convolutional decoder and heads, since a query sees every cell")
    return decoder
