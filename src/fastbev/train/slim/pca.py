"""How many channels a teacher's BEV features need, and which combinations of them to keep."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastbev.errors import Error
from fastbev.geometry import Grid, checks
from fastbev.nn.config import DecoderConfig
from fastbev.nn.deploy import float32_copy
from fastbev.nn.interface import Decoded, Model
from fastbev.train.batches import Batch, run_on
from fastbev.train.loading import changed_boxes

_REACH = 1.0  # metres from a centre, as a standard deviation

KEEP = 0.95
WIDTH_STEP, MIN_WIDTH, MAX_WIDTH = 16, 32, 64  # past 64, the references' students exceed 9 GMAC

_MOST_CHANNELS = 256  # in a curve
# As a share of a component's variance. Without it, components would be chosen for differences
# between them that rounding to INT8 loses.
_NOISE = 0.01


def in_ego(found: Decoded, batch: Batch) -> Decoded:
    """What a teacher found in `batch.whole`, in the frame of the student's cameras."""
    if (change := batch.ego_from_level) is None:
        return found
    return found._replace(boxes=changed_boxes(found.boxes, change))


def bev_width(model: Model) -> int:
    """The channels of `Outputs.bev`."""
    config = model.config
    if config.kind == "conv":
        return int(config.encoder.out_width)
    return int(getattr(config, "transformer", config).width)


def cell_weights(found: Decoded, grid: Grid, shape: Sequence[int]) -> Tensor:
    """(B, Y, X) that sum to 1: half spread evenly, and half round the objects, which are rare."""

    def along(axis: int, extent: tuple[float, float], cells: int) -> Tensor:
        cell = (extent[1] - extent[0]) / cells
        centres = (torch.arange(cells, device=found.boxes.device) + 0.5) * cell + extent[0]
        apart = (centres - found.boxes[..., axis, None]) / max(_REACH, cell / 2)
        return (-0.5 * apart.square()).exp()

    rows = along(1, grid.y, shape[0]) * found.scores[..., None].square()
    # About 1 at a sure detection, and 0 far from any.
    near = (rows.mT @ along(0, grid.x, shape[1])).clamp(max=1) + 1e-9
    return (near / near.sum() + 1 / near.numel()) / 2


@dataclass(frozen=True)
class Analysis:
    """`plain` and `grouped` hold the share of the variance that 1, 2, ... channels keep."""

    plain: tuple[float, ...]  # by PCA
    grouped: tuple[float, ...]  # by `bases`, where a channel reads only its own group's features
    width: int
    keep: float
    covariance: Tensor  # float64 (C, C), with half of the weight on cells near objects
    batches: tuple[Batch, ...]  # that were analysed

    def at(self, channels: int) -> tuple[float, float]:
        """The plain and the grouped share."""
        last = min(checks.whole("channels", channels, 1, 8192), len(self.plain)) - 1
        return self.plain[last], self.grouped[last]

    def summary(self) -> dict[str, Any]:
        """For JSON."""
        curves = {"plain": list(self.plain), "grouped": list(self.grouped)}
        return curves | {"channels": len(self.covariance), "width": self.width, "keep": self.keep}


@torch.no_grad()
def analyse(
    teacher: Model, batches: Iterable[Batch], keep: float = KEEP, max_width: int = MAX_WIDTH
) -> Analysis:
    """The PCA of a teacher's BEV features, which sets the student's width.

    A dozen frames are enough, and need no labels. They are on the teacher's device.

    The width is the least multiple of 16, from 32 to `max_width`, whose groups keep `keep`.
    """
    if not 0 < checks.number("keep", keep) <= 1:
        raise Error(f"keep is {keep:g}, expected a share of the variance above 0 and up to 1")
    widths = range(MIN_WIDTH, checks.whole("max_width", max_width, MIN_WIDTH, 2048) + 1, WIDTH_STEP)
    if not (batches := tuple(batches)):
        raise Error("there are no frames to analyse")
    teacher = float32_copy(teacher, batches[0].now.images.device).fold()
    moments = []
    for batch in batches:
        outputs = run_on(batch, teacher)
        weights = cell_weights(teacher.decode(outputs), teacher.grid, outputs.bev.shape[2:])
        moments.append(_moments(outputs.bev, weights))
    even, weighted = map(_covariance, torch.stack(moments).mean(0).cpu())
    if not (weighted.isfinite().all() and even.trace() > 0):
        raise Error("the teacher's BEV features are constant or not finite: its weights are broken")

    count, groups = min(len(even), _MOST_CHANNELS), groups_for(len(even))
    plain = torch.linalg.eigvalsh(even).flip(0).clamp(min=0).cumsum(0)[:count] / even.trace()
    grouped = _shares(even, bases(weighted, count, groups))
    width = next((w for w in widths if grouped[min(w, count) - 1] >= keep), widths[-1])
    return Analysis(tuple(plain.clamp(max=1).tolist()), grouped, width, keep, weighted, batches)


def groups_for(channels: int) -> int:
    """Of a student's reduction."""
    return math.gcd(DecoderConfig().groups, channels)


def bases(covariance: Tensor, count: int, groups: int) -> Tensor:
    """Unit rows (count, C), where row k is zero outside the channels of group k mod `groups`.

    A PCA of each group would find the same strong components in all of them. So each row is the
    one in its group that explains most of what the rows before it, of any group, have left.
    """
    size, left = len(covariance) // groups, covariance.clone()
    noise = _NOISE * covariance + 1e-4 * covariance.diagonal().mean() * torch.eye(len(covariance))
    rows = covariance.new_zeros(count, len(covariance))
    for row, start in zip(rows, itertools.cycle(range(0, len(covariance), size))):
        own = slice(start, start + size)
        lower = torch.linalg.cholesky((left + noise)[own, own])
        whitened = torch.linalg.solve_triangular(lower, left[own], upper=False)
        best = torch.linalg.eigh(whitened @ whitened.T).eigenvectors[:, -1:]
        row[own] = torch.linalg.solve_triangular(lower.T, best, upper=True)[:, 0]
        explained = best.T @ whitened
        left -= explained.T @ explained
    return torch.nn.functional.normalize(rows)


def best_channels(covariance: Tensor, count: int, candidates: int | None = None) -> Tensor:
    """Greedily, the channels that explain most of all of them.

    With `candidates`, they are among the first so many, and explain the others.
    """
    left, floor = covariance.clone(), 1e-4 * covariance.diagonal().mean() + 1e-30
    chosen: list[int] = []
    for _ in range(count):
        explained = left[:candidates, candidates:].square().sum(1)
        gains = explained / (left.diagonal()[:candidates] + floor)
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        left -= left[best].outer(left[best]) / (left[best, best] + floor)
    return torch.tensor(chosen)


def _moments(bev: Tensor, weights: Tensor) -> Tensor:
    """(2, C + 1, C + 1): of the features and a 1, with even weights and with the given ones."""
    total = bev.new_zeros(2, bev.shape[1] + 1, bev.shape[1] + 1, dtype=torch.float64)
    for frame, shares in zip(bev, weights.double(), strict=True):
        cells = torch.nn.functional.pad(frame.flatten(1).T.double(), (0, 1), value=1)
        total[0] += cells.T @ cells / weights.numel()
        total[1] += cells.T @ (cells * shares.view(-1, 1))
    return total


def _covariance(moments: Tensor) -> Tensor:
    moments = moments / moments[-1, -1]
    return moments[:-1, :-1] - moments[-1, :-1].outer(moments[-1, :-1])


def _shares(covariance: Tensor, rows: Tensor) -> tuple[float, ...]:
    """Of the variance, that a linear map recovers from the first 1, 2, ... components."""
    left, total, shares = covariance.clone(), covariance.trace(), []
    for row in rows:
        shared = left @ row
        left -= shared.outer(shared) / (row @ shared + 1e-10 * total)
        shares.append(float(1 - left.trace() / total))
    return tuple(shares)
