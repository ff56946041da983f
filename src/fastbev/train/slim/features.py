"""Running a model on a batch, and finding the cells of its features that matter."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastbev.evaluate.models import is_published
from fastbev.geometry import Grid
from fastbev.nn.interface import Decoded, Model, Outputs
from fastbev.nn.quant.calibration import readings_of
from fastbev.train.batches import Batch

_REACH = 1.0  # metres from a centre, as a standard deviation


def run_on(batch: Batch, model: Model, part: Callable[..., Outputs] | None = None) -> Outputs:
    """The model, or its `encode`, on the batch's present frames, given their history."""
    now, before, extras = batch.now, batch.before, readings_of(model, batch)
    if is_published(model):
        now, before = batch.whole or (now, before)
    part = part or model
    if before is None:
        return part(*now, **extras)
    readings = readings_of(model, batch, "earlier_can_bus")
    history = model.history_of(before.images, before.calibration, **readings)
    return part(*now, history, batch.now_from_before, batch.has_history, **extras)


def in_ego(found: Decoded, batch: Batch) -> Decoded:
    """What a teacher found in `batch.whole`, in the frame of the student's cameras."""
    if (change := batch.ego_from_level) is None:
        return found

    def turned(vectors: Tensor) -> Tensor:  # not a matrix product, which TF32 would round
        size = vectors.shape[-1]
        return (change[:, None, :size, :size] * vectors[..., None, :]).sum(-1)

    centres, sizes, yaw, velocities = found.boxes.tensor_split([3, 6, 7], -1)
    x, y = turned(torch.cat([yaw.cos(), yaw.sin()], -1)).chunk(2, -1)
    parts = turned(centres) + change[:, None, :3, 3], sizes, y.atan2(x), turned(velocities)
    return found._replace(boxes=torch.cat(parts, -1))


def bev_width(model: Model) -> int:
    """The channels of `Outputs.bev`."""
    config = model.config
    if config.kind == "conv":
        return int(config.encoder.out_width)
    return int(getattr(config, "transformer", config).width)


def near_objects(found: Decoded, grid: Grid, shape: Sequence[int]) -> Tensor:
    """(B, Y, X) over the grid's extent: about 1 at a sure detection, and 0 far from any."""

    def along(axis: int, extent: tuple[float, float], cells: int) -> Tensor:
        cell = (extent[1] - extent[0]) / cells
        centres = (torch.arange(cells, device=found.boxes.device) + 0.5) * cell + extent[0]
        apart = (centres - found.boxes[..., axis, None]) / max(_REACH, cell / 2)
        return (-0.5 * apart.square()).exp()

    rows = along(1, grid.y, shape[0]) * found.scores[..., None].square()
    return (rows.mT @ along(0, grid.x, shape[1])).clamp(max=1)


def cell_weights(found: Decoded, grid: Grid, shape: Sequence[int]) -> Tensor:
    """(B, Y, X) that sum to 1: half spread evenly, and half round the objects, which are rare."""
    near = near_objects(found, grid, shape) + 1e-9
    return (near / near.sum() + 1 / near.numel()) / 2
