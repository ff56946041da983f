"""The pooling of Lift-Splat-Shoot and BEVFusion, without the depth-by-feature product."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastbev.ops.compat.arguments import below, require_fixed, require_tensor, sizes
from fastbev.ops.splat_plan import SplatPlan, checked_grid_shape
from fastbev.ops.splatting import splat_cells


def lss_pool(
    features: Tensor,
    depth: Tensor,
    points: Tensor,
    dx: Tensor,
    bx: Tensor,
    nx: Tensor | Sequence[int],
) -> Tensor:
    """Features (B, N, C, h, w) times depth (B, N, D, h, w), summed at points (B, N, D, h, w, 3)
    into a channels-last (B, Z * C, X, Y).

    `dx`, `bx` and `nx` are the cells' size, first centre and number along x, y and z. A cell's
    index is truncated towards zero, so the first cell also takes what lies one cell before it.
    """
    require_tensor("features", features, "B", "cameras", "C", "h", "w")
    batch, cameras, _, height, width = features.shape
    require_tensor("depth", depth, batch, cameras, "D", height, width, like=features)
    require_tensor("points", points, "B", *depth.shape[1:], 3, like=features)
    cells = _cells(points, dx, bx, nx)
    require_fixed("lss_pool", points=points, dx=dx, bx=bx)
    # Rearranging the features is far cheaper than rearranging the result. Axes are counted from
    # the front, since the tracing exporter writes a broken ONNX graph for a negative one.
    rows = features.movedim(2, 4).to(torch.promote_types(features.dtype, depth.dtype)).contiguous()
    return splat_cells(rows.movedim(4, 2), depth, *cells)


def lss_plan(points: Tensor, dx: Tensor, bx: Tensor, nx: Tensor | Sequence[int]) -> SplatPlan:
    """For fixed points (1, N, D, h, w, 3): a plan with which `splat` gives `lss_pool`'s result."""
    require_tensor("points", points, 1, "cameras", "D", "h", "w", 3)
    cells, shape = _cells(points, dx, bx, nx)
    return SplatPlan(cells[0], shape)


def _cells(
    points: Tensor, dx: Tensor, bx: Tensor, nx: Tensor | Sequence[int]
) -> tuple[Tensor, tuple[int, int, int]]:
    require_tensor("dx", dx, 3, like=points)
    require_tensor("bx", bx, 3, like=points)
    rows, columns, heights = sizes("nx", nx, 3)
    shape = checked_grid_shape((heights, rows, columns))
    # The originals' own arithmetic, so that a point on a border falls on the same side.
    index = (points.detach() - bx.sub(dx, alpha=0.5)).div(dx, rounding_mode="trunc")
    x, y, z = index.int().unbind(-1)
    cells = y.add(x.add(z, alpha=rows), alpha=columns)
    return cells.where(below(index, -1, (rows, columns, heights)), -1), shape
