"""Each drop-in against its peer's plain PyTorch form, with the peer's float32 and planar data.

All are timed by the host's clock, because launches and waits are part of what a user sees.
The peers' forms follow them step for step, in any precision.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastbev.bench.families import deform, projection, splat
from fastbev.bench.families.deform import Deformation
from fastbev.bench.families.splat import Splatting
from fastbev.bench.projection import Projection, bags
from fastbev.bench.results import OURS, PLAIN
from fastbev.bench.workload import (
    MAX_LIVE_ERROR,
    Case,
    Form,
    Reference,
    References,
    Workload,
    both_passes,
    describe,
    noise,
    plain_call,
    waiting,
)
from fastbev.geometry import Grid
from fastbev.ops import compat

FLOAT = torch.float32
Function = Callable[..., Tensor]
_Maker = Callable[..., Case]  # from a device, and `backward`


def bev_pool(feats: Tensor, coords: Tensor, shape: Sequence[int]) -> Tensor:
    batch, heights, rows, columns = shape
    x, y, z, sample = coords.unbind(1)
    cells = ((sample * heights + z) * rows + x) * columns + y
    sums = feats.new_zeros(batch * heights * rows * columns, feats.shape[1])
    return sums.index_add_(0, cells, feats).view(*shape, -1).movedim(-1, 1)


def lss_pool(
    features: Tensor, depth: Tensor, points: Tensor, dx: Tensor, bx: Tensor, nx: Sequence[int]
) -> Tensor:
    product = depth[..., None] * features.movedim(2, -1)[:, :, None]
    index = ((points - (bx - dx / 2)) / dx).long()
    kept = ((index >= 0) & (index < index.new_tensor(nx))).all(-1)
    coords = torch.cat([index[kept], kept.nonzero()[:, :1]], dim=1)
    pooled = bev_pool(product[kept], coords, (len(features), nx[2], nx[0], nx[1]))
    return pooled.transpose(1, 2).flatten(1, 2)


def lss_pool_unmasked(
    features: Tensor, depth: Tensor, points: Tensor, dx: Tensor, bx: Tensor, nx: Sequence[int]
) -> Tensor:
    """For one sample. Points off the grid go to spare rows, so that nothing waits for a mask."""
    product = (depth[..., None] * features.movedim(2, -1)[:, :, None]).flatten(0, 4)
    index = ((points - (bx - dx / 2)) / dx).long().flatten(0, 4)
    (x, y, z), count = index.unbind(1), nx[0] * nx[1] * nx[2]
    kept = (index.amin(1) >= 0) & (x < nx[0]) & (y < nx[1]) & (z < nx[2])
    spare = count + torch.arange(len(x), device=x.device) % 1024
    cells = torch.where(kept, (z * nx[0] + x) * nx[1] + y, spare)
    sums = product.new_zeros(count + 1024, product.shape[1]).index_add_(0, cells, product)
    return sums[:count].view(1, nx[2], nx[0], nx[1], -1).movedim(-1, 2).flatten(1, 2)


def pixels_of(points: Tensor, projection: Tensor) -> Tensor:
    """(N, 3, voxels): x, y and depth."""
    projected = projection[:, :, :3] @ points.flatten(1) + projection[:, :, 3:]
    return torch.cat([projected[:, :2] / projected[:, 2:], projected[:, 2:]], dim=1)


def fast_bev_backproject(features: Tensor, points: Tensor, projection: Tensor) -> Tensor:
    _, channels, height, width = features.shape
    volume = features.new_zeros(channels, points[0].numel())
    for maps, (x, y, depth) in zip(features, pixels_of(points, projection), strict=True):
        column, row = x.round().long(), y.round().long()
        valid = (depth > 0) & (column >= 0) & (column < width) & (row >= 0) & (row < height)
        volume[:, valid] = maps[:, row[valid], column[valid]]
    return volume.view(channels, *points.shape[1:])


def fast_bev_gather(features: Tensor, points: Tensor, projection: Tensor) -> Tensor:
    """The same by one gather, with a row of zeros for voxels that no camera sees."""
    cameras, channels, height, width = features.shape
    x, y, depth = pixels_of(points, projection).unbind(1)
    column, row = x.round(), y.round()
    valid = (depth > 0) & (column >= 0) & (column < width) & (row >= 0) & (row < height)
    camera = torch.arange(cameras, device=x.device)[:, None]
    pixels = torch.where(valid, (camera * height + row) * width + column + 1, 0).amax(0).long()
    rows = functional.pad(features.movedim(1, 3).flatten(0, 2), (0, 0, 1, 0))
    return rows.index_select(0, pixels).view(*points.shape[1:], channels).movedim(3, 0)


def simple_bev_lift(features: Tensor, points: Tensor, projection: Tensor) -> Tensor:
    batch, cameras, channels, height, width = features.shape
    matrices = projection.flatten(0, 1)[:, :3]
    x, y, depth = (matrices[:, :, :3] @ points.flatten(0, 2).T + matrices[:, :, 3:]).unbind(1)
    x, y = x / depth.clamp(min=1e-6), y / depth.clamp(min=1e-6)
    valid = (depth > 0) & (x > -0.5) & (x < width - 0.5) & (y > -0.5) & (y < height - 0.5)
    grid = (2 * torch.stack([x / (width - 1), y / (height - 1)], dim=-1) - 1).clamp(-2, 2)
    samples = functional.grid_sample(features.flatten(0, 1), grid[:, None], align_corners=False)
    samples = (samples * valid[:, None, None]).view(batch, cameras, channels, *points.shape[:3])
    counted = (samples != 0).to(samples.dtype)
    return (samples * counted).sum(1) / (1e-6 + counted.sum(1))


def _case(
    device: torch.device,
    shapes: Sequence[Sequence[int]],
    ours: Function,
    plain: Mapping[str, Function],
    backward: bool,
    exact: Function | None = None,
    ambiguous: Tensor | None = None,
    positive: bool = False,
) -> Case:
    """The functions take noise of these shapes. `exact`, or else the first plain form, takes it in
    float64. With `backward` both passes are timed, from a planar gradient."""

    def draw(generator: torch.Generator) -> list[Tensor]:
        drawn = [noise(shape, FLOAT, generator) for shape in shapes]
        if positive:
            drawn[0].abs_()
        if backward and ambiguous is not None:
            drawn[-1].mul_(~ambiguous)
        return drawn

    def reference(drawn: Sequence[Tensor]) -> Reference | References:
        results = passes(exact or next(iter(plain.values())))(*(each.double() for each in drawn))
        return References([*map(Reference, results)]) if backward else Reference(results, ambiguous)

    def passes(forward: Function) -> Callable[..., Any]:
        return (lambda *drawn: both_passes(forward, drawn)[1:]) if backward else forward

    def form(method: str, label: str, forward: Function) -> Form:
        return waiting(plain_call(method, label, passes(forward), MAX_LIVE_ERROR[FLOAT]))

    inputs = [torch.zeros(tuple(shape), device=device) for shape in shapes]
    output = ours(*inputs)
    shapes = [*shapes, output.shape] if backward else shapes
    return Case(
        description=describe(shapes[0], FLOAT),
        draw=draw,
        reference=reference,
        floor_bytes=(1 + backward) * sum(tensor.nbytes for tensor in [*inputs, output]),
        ours=[form(OURS, "drop-in", ours)],
        baselines=[form(PLAIN, label, forward) for label, forward in plain.items()],
    )


def grid_sample_case(
    shape: Sequence[int], side: int, device: torch.device, backward: bool = False
) -> Case:
    """A turn by about 6 degrees."""
    turn = torch.tensor([[0.995, -0.1, 0.02], [0.1, 0.995, 0.0]], device=device)
    size = [*shape[:2], side, side]
    grid = functional.affine_grid(turn.expand(shape[0], 2, 3), size, align_corners=False)

    def plain(maps: Tensor) -> Tensor:
        return functional.grid_sample(maps, grid.to(maps.dtype), align_corners=False)

    return _case(
        device, [shape], partial(compat.grid_sample, grid=grid), {"eager": plain}, backward
    )


def attention_case(problem: Deformation, backward: bool = False) -> Case:
    device = problem.device
    _, locations, weights = problem.draw(FLOAT, torch.Generator(device))
    shapes = torch.tensor(problem.levels, device=device)
    starts = shapes.prod(1).cumsum(0) - shapes.prod(1)

    def exact(value: Tensor, weights: Tensor) -> Tensor:
        return problem.forward_reference([value, locations, weights]).values

    return _case(
        device,
        [problem.values_shape, weights.shape],
        lambda value, weights: compat.ms_deform_attn(value, shapes, starts, locations, weights),
        {"eager": lambda value, weights: problem.by_grid_sample(value, locations, weights)},
        backward,
        exact,
    )


def bev_pool_case(problem: Splatting, backward: bool = False) -> Case:
    cells = problem.cells.movedim(-1, 1).flatten().long()
    cells, (_, rows, columns) = cells[cells >= 0], problem.grid.shape
    coords = functional.pad(torch.stack([cells % columns, cells // columns], dim=1), (0, 2))
    shape = 1, 1, columns, rows
    return _case(
        problem.device,
        [(len(coords), problem.channels)],
        lambda feats: compat.bev_pool(feats, coords, *shape),
        {"index_add": lambda feats: bev_pool(feats, coords, shape)},
        backward,
    )


def bev_pool_v2_case(problem: Splatting, backward: bool = False) -> Case:
    ranks, shape = problem.ranks, (1, *problem.grid.shape, problem.channels)
    planar = torch.arange(problem.cells.numel(), dtype=torch.int32, device=problem.device)
    points = planar.view(problem.depth_shape).movedim(2, -1).flatten()[ranks.points]

    def ours(features: Tensor, depth: Tensor) -> Tensor:
        feat = features.movedim(2, -1)
        return compat.bev_pool_v2(depth, feat, points, ranks.pixels, ranks.cells, shape)

    def by_bags(features: Tensor, depth: Tensor) -> Tensor:
        weights = depth.flatten().index_select(0, points)
        sums = bags(problem.pixel_rows(features), ranks.pixels, ranks.starts, weights)
        return sums.view(shape).movedim(-1, 1)

    def by_index(features: Tensor, depth: Tensor) -> Tensor:
        terms = problem.pixel_rows(features).index_select(0, ranks.pixels)
        terms = terms * depth.flatten().index_select(0, points)[:, None]
        sums = terms.new_zeros(shape).flatten(0, 3).index_add(0, ranks.cells, terms)
        return sums.view(shape).movedim(-1, 1)

    plain = {"embedding_bag": by_bags, "index_add": by_index}
    shapes = problem.features_shape, problem.depth_shape
    return _case(problem.device, shapes, ours, plain, backward)


def lss_case(problem: Splatting, backward: bool = False) -> Case:
    grid, (low, high), (_, rows, columns) = problem.grid, problem.z_range, problem.grid.shape
    points = problem.points(*problem.geometry).movedim(3, 1)[None].float().contiguous()
    dx = points.new_tensor([grid.cell, grid.cell, high - low])
    bx = points.new_tensor([grid.x[0], grid.y[0], low]) + dx / 2
    geometry = points, dx, bx, (columns, rows, 1)
    return _case(
        problem.device,
        [problem.features_shape, problem.depth_shape],
        lambda features, depth: compat.lss_pool(features, depth, *geometry),
        {
            "masks": lambda features, depth: lss_pool(features, depth, *geometry),
            "no masks": lambda features, depth: lss_pool_unmasked(features, depth, *geometry),
        },
        backward,
    )


def fast_bev_case(problem: Projection, device: torch.device, backward: bool = False) -> Case:
    points, matrices, ambiguous = _voxels(problem, device)
    points = points.permute(3, 2, 1, 0).contiguous()
    return _case(
        device,
        [problem.features_shape(1)[1:]],
        lambda features: compat.fast_bev_backproject(features, points, matrices),
        {
            "masks": lambda features: fast_bev_backproject(features, points, matrices),
            "one gather": lambda features: fast_bev_gather(features, points, matrices),
        },
        backward,
        ambiguous=ambiguous.permute(2, 1, 0),
    )


def simple_bev_case(problem: Projection, device: torch.device, backward: bool = False) -> Case:
    points, matrices, ambiguous = _voxels(problem, device)
    return _case(
        device,
        [problem.features_shape(1)],
        lambda maps: compat.simple_bev_lift(maps, points, matrices[None]),
        {"eager": lambda x: simple_bev_lift(x, points.to(x), matrices[None].to(x))},
        backward,
        ambiguous=ambiguous,
        positive=True,  # where a sample happens to be 0, rounding decides whether it counts
    )


def _voxels(problem: Projection, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Points (Z, Y, X, 3), matrices (N, 3, 4), and which voxels are near a tie or a border."""
    points = torch.from_numpy(problem.grid.points()).to(device, FLOAT)
    matrices = torch.from_numpy(problem.pixel_from_ego).to(device, FLOAT)
    return points, matrices, problem.ambiguous[:: problem.channels].to(device)


@cache
def _uneven_splat(device: torch.device) -> Splatting:
    grid, depths = Grid((-40, 60), (-36, 36), 0.4), tuple(2 + 0.75 * i for i in range(70))
    return replace(
        splat.small(device), grid=grid, channels=52, feature_shape=(23, 61), depths=depths
    )


def _lifted(lift: Callable[..., Case], peer: Callable[[], Projection], **changes: Any) -> _Maker:
    return lambda device, backward: lift(replace(peer(), **changes), device, backward)


def _attention(**changes: Any) -> _Maker:
    return lambda device, backward: attention_case(
        replace(deform.base(device), **changes), backward
    )


def _pooled(pooling: Callable[..., Case], problem: Callable[[torch.device], Splatting]) -> _Maker:
    return lambda device, backward: pooling(problem(device), backward)


_SMALL = {"grid": Grid((-50, 50), (-50, 50), 1, (0, 1, 2, 3)), "feature_shape": (16, 44)}
_UNEVEN = {
    "grid": Grid((-40, 60), (-36, 36), 0.4, (0, 1.5, 3)),
    "channels": 52,
    "feature_shape": (45, 123),
}
_CASES: dict[str, _Maker] = {
    "grid-sample": partial(grid_sample_case, (6, 64, 128, 128), 200),
    "grid-sample-small": partial(grid_sample_case, (1, 80, 128, 128), 128),
    "grid-sample-uneven": partial(grid_sample_case, (5, 52, 90, 161), 147),
    "ms-deform-attn": _attention(padded=2500),
    "ms-deform-attn-small": _attention(padded=600, levels=((15, 25),)),
    "ms-deform-attn-uneven": _attention(padded=1333, levels=((45, 81), (23, 41)), heads=6),
    "bev-pool": _pooled(bev_pool_case, splat.large),
    "bev-pool-small": _pooled(bev_pool_case, splat.small),
    "bev-pool-uneven": _pooled(bev_pool_case, _uneven_splat),
    "bev-pool-v2": _pooled(bev_pool_v2_case, splat.small),
    "bev-pool-v2-large": _pooled(bev_pool_v2_case, splat.large),
    "bev-pool-v2-uneven": _pooled(bev_pool_v2_case, _uneven_splat),
    "lss": _pooled(lss_case, splat.small),
    "lss-large": _pooled(lss_case, splat.large),
    "lss-uneven": _pooled(lss_case, _uneven_splat),
    "fast-bev": _lifted(fast_bev_case, projection.lookup),
    "fast-bev-small": _lifted(fast_bev_case, projection.lookup, **_SMALL),
    "fast-bev-uneven": _lifted(fast_bev_case, projection.lookup, **_UNEVEN),
    "simple-bev": _lifted(simple_bev_case, projection.pillars, channels=32),
    "simple-bev-small": _lifted(simple_bev_case, projection.pillars, channels=32, **_SMALL),
    "simple-bev-uneven": _lifted(simple_bev_case, projection.pillars, **_UNEVEN),
}

WORKLOADS = [
    Workload(f"compat-{name}{ending}", partial(case, backward=bool(ending)), default_on=())
    for name, case in _CASES.items()
    for ending in ("", "-backward")
]
