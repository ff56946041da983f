"""BEVFormer's image network and encoder, under the slim decoder and heads."""

from typing import Literal

from pydantic import Field
from torch import nn

from fastbev.geometry import Grid
from fastbev.nn.bevformer.config import BEVFormerConfig
from fastbev.nn.bevformer.imported import ImportedBEVFormer
from fastbev.nn.bevformer.model import BEVFormer
from fastbev.nn.bevformer.reduced import ReducedBEVFormer
from fastbev.nn.config import DecoderConfig, ReducedBEVFormerConfig
from fastbev.nn.slim_heads import HEAD_PARTS, SlimHeads


class SlimReducedConfig(ReducedBEVFormerConfig):
    kind: Literal["slim_reduced_bevformer"] = "slim_reduced_bevformer"  # type: ignore[assignment]
    decoder: DecoderConfig = DecoderConfig()


class SlimImportedConfig(BEVFormerConfig):
    kind: Literal["slim_bevformer"] = "slim_bevformer"  # type: ignore[assignment]
    decoder: DecoderConfig = DecoderConfig()
    cells: int = Field(default=50, ge=8, le=2048)  # of the heads' grid, along the ego frame's x


class SlimReducedBEVFormer(SlimHeads, ReducedBEVFormer):  # type: ignore[misc]
    """The encoder's features are resized from the queries' cells to `grid`."""

    config: SlimReducedConfig


class SlimImportedBEVFormer(SlimHeads, ImportedBEVFormer):
    """It takes what its teacher takes: whole images, and CAN data."""

    config: SlimImportedConfig

    def __init__(self, config: SlimImportedConfig) -> None:
        super().__init__(BEVFormer(config))
        del self.network.decoder
        x, y = self.grid.x, self.grid.y
        self.grid: Grid = Grid(x, y, (x[1] - x[0]) / config.cells)
        self._add_heads(config.width)

    def stages(self) -> dict[str, nn.Module]:
        heads = {name: part for name, part in self.named_children() if name in HEAD_PARTS[:-1]}
        return super().stages() | heads
