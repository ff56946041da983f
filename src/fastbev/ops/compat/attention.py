"""mmcv's multi-scale deformable attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.ops.compat.arguments import on_host, require_tensor, sizes
from fastbev.ops.deformable import deform


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    level_start_index: Tensor | Sequence[int] | None,
    locations: Tensor,
    weights: Tensor,
    im2col_step: object = None,
) -> Tensor:
    """`MultiScaleDeformableAttnFunction.apply`: value (B, S, M, C), locations (B, Q, M, L, P, 2)
    and weights (B, Q, M, L, P) give (B, Q, M * C). `im2col_step` has no effect.

    Shapes and starts that are on a GPU are waited for; lists and CPU tensors are not.
    """
    require_tensor("value", value, "B", "S", "M", "C")
    listed = on_host(spatial_shapes)
    if not (isinstance(listed, list) and listed):
        raise Error(f"spatial_shapes is {checks.shown(listed)}, expected pairs (h, w)")
    shapes = [sizes("a level of spatial_shapes", shape, 2) for shape in listed]
    areas = [height * width for height, width in shapes]
    packed = [sum(areas[:level]) for level in range(len(areas))]
    if level_start_index is not None:
        starts = sizes("level_start_index", level_start_index, len(shapes))
        if starts != packed or sum(areas) != value.shape[1]:
            levels = [_level(value, *span) for span in zip(starts, areas, strict=True)]
            value = torch.cat(levels, dim=1)
    return deform(value, shapes, locations, weights)


def _level(value: Tensor, start: int, area: int) -> Tensor:
    if start + area > value.shape[1]:
        raise Error(f"a level of {area} pixels starts at {start}, but value has {value.shape[1]}")
    return value[:, start : start + area]
