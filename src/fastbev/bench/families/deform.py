"""BEVFormer-base's spatial cross-attention: `deform`, `deform-cameras` and `deform-backward`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional

from fastbev import ops
from fastbev.bench.results import OURS, PLAIN
from fastbev.bench.workload import (
    MAX_ERROR,
    Case,
    Form,
    Forward,
    Reference,
    References,
    Workload,
    backward_form,
    bare_rig,
    both_passes,
    compiled,
    describe,
    noise,
    plain_call,
    usual_dtype,
    waiting,
)
from fastbev.nn import backends
from fastbev.nn.backends import LevelShapes
from fastbev.nn.bevformer import VARIANTS, Anchors

OFFSET_PIXELS = 2.0  # the standard deviation along each axis
TIE_PIXELS = 1e-3

LEVELS = ((116, 200), (58, 100), (29, 50), (15, 25))
PADDED_QUERIES = 9544


def _taps(position: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
    """The two pixels along one axis, clamped, each with its share, which is 0 off the map."""
    position = position * size - 0.5
    before = position.detach().floor()
    pairs = (before, 1 + before - position), (before + 1, position - before)
    clamped = [(at.clamp(0, size - 1), at, share) for at, share in pairs]
    return [(inside.int(), share * (inside == at)) for inside, at, share in clamped]


@dataclass(frozen=True)
class Deformation:
    """Spatial cross-attention, either fused or with the cameras as a batch of padded lists."""

    levels: LevelShapes
    anchors: Tensor  # (1, N, Q, A, 2) float32
    seen: Tensor  # (1, N, Q)
    padded: int  # the length of each camera's list
    heads: int = 8
    channels: int = 32
    points: int = 8

    @property
    def device(self) -> torch.device:
        return self.seen.device

    @cached_property
    def queries(self) -> list[Tensor]:
        return [seen.nonzero()[:, 0] for seen in self.seen[0]]

    @property
    def values_shape(self) -> tuple[int, ...]:
        pixels = sum(height * width for height, width in self.levels)
        return self.seen.shape[1], pixels, self.heads, self.channels

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.seen.shape[1], self.padded, self.heads * self.channels

    def elements(self, queries: int) -> tuple[int, int]:
        """Of the inputs and of the output, for this many queries in all."""
        points = queries * self.heads * len(self.levels) * self.points
        return math.prod(self.values_shape) + 3 * points, queries * self.heads * self.channels

    def draw(self, dtype: torch.dtype, generator: torch.Generator) -> tuple[Tensor, ...]:
        """Values, locations and weights. Each list repeats to its full length, so none is idle."""
        turns = torch.arange(self.padded, device=self.device)
        lists = zip(self.anchors[0], self.queries, strict=True)
        anchors = torch.stack([every[seen[turns % len(seen)]] for every, seen in lists])
        offsets, weights = self._points(anchors.shape[:2], generator)
        locations = self.locations(anchors, offsets)
        return noise(self.values_shape, dtype, generator), locations.to(dtype), weights.to(dtype)

    def draw_fused(self, dtype: torch.dtype, generator: torch.Generator) -> tuple[Tensor, ...]:
        """Values, offsets and weights."""
        offsets, weights = self._points((1, self.seen.shape[2]), generator)
        values = noise((1, *self.values_shape), dtype, generator)
        return values, offsets.to(dtype), weights.to(dtype)

    def _points(self, leading: Sequence[int], generator: torch.Generator) -> tuple[Tensor, Tensor]:
        shape = *leading, self.heads, len(self.levels), self.points
        offsets = self.anchors.new_empty(*shape, 2).normal_(0, OFFSET_PIXELS, generator=generator)
        weights = noise(shape, torch.float32, generator).flatten(3).softmax(-1).view(shape)
        return offsets, weights

    def locations(self, anchors: Tensor, offsets: Tensor) -> Tensor:
        """Anchors (B, Q, A, 2), moved by offsets (B, Q, M, L, P, 2) in pixels of each level."""
        sizes = anchors.new_tensor([(width, height) for height, width in self.levels])
        per_point = anchors.repeat(1, 1, offsets.shape[4] // anchors.shape[2], 1)
        return per_point[:, :, None, None] + offsets / sizes[:, None]

    def by_fastbev(self, values: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return ops.deform(values, self.levels, locations, weights)

    def by_grid_sample(self, values: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        """In float32: half-precision coordinates would put points in the wrong pixel."""
        return backends.deform(values, self.levels, locations.float(), weights)

    def by_bags(self, values: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        """As `embedding_bag` over the four taps of each point, in any precision.

        Like `fastbev.deform`. Positions are at least float32.
        """
        batch, pixels, heads, channels = values.shape
        precise = torch.promote_types(locations.dtype, torch.float32)
        counting = torch.arange(max(batch, heads), dtype=torch.int32, device=values.device)
        first_rows = counting[:batch, None, None, None] * pixels * heads + counting[:heads, None]
        rows, sums, start = values.reshape(-1, channels), [], 0
        for level, (height, width) in enumerate(self.levels):
            u, v = locations[:, :, :, level].to(precise).unbind(-1)
            across, down = _taps(u, width), _taps(v, height)
            columns = [
                (first_rows + x * heads, share * weights[:, :, :, level]) for x, share in across
            ]
            lines = [((start + y * width) * heads, share) for y, share in down]
            taps = torch.cat([line + column for line, _ in lines for column, _ in columns], -1)
            shares = torch.cat([line * column for _, line in lines for _, column in columns], -1)
            shares = shares.flatten(0, 2).to(values.dtype)
            sums.append(
                functional.embedding_bag(
                    taps.flatten(0, 2), rows, mode="sum", per_sample_weights=shares
                )
            )
            start += height * width
        return sum(sums[1:], sums[0]).view(batch, -1, heads * channels)

    def fused_by_bags(self, values: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
        """`fastbev.deform_cameras` at batch 1, with each camera's queries in place of `seen`."""
        anchors = self.anchors.to(torch.promote_types(values.dtype, torch.float32))
        total = values.new_zeros(offsets.shape[1], values.shape[3] * values.shape[4])
        counts = torch.zeros_like(total[:, :1])
        for camera, seen in enumerate(self.queries):
            locations = self.locations(anchors[:, camera, seen], offsets[:, seen])
            sampled = self.by_bags(values[:, camera], locations, weights[:, seen])
            total.index_add_(0, seen, sampled[0])
            counts.index_add_(0, seen, counts.new_ones(len(seen), 1))
        return (total / counts.clamp(min=1))[None]

    def forward_reference(self, inputs: Sequence[Tensor]) -> Reference:
        return Reference(torch.cat([self.by_bags(*camera) for camera in _each_in_float64(inputs)]))

    def fused_reference(self, inputs: Sequence[Tensor]) -> Reference:
        return Reference(self.fused_by_bags(*(tensor.double() for tensor in inputs)))

    def backward_reference(self, inputs: Sequence[Tensor]) -> References:
        """A location's gradient jumps where it crosses a line of pixel centres."""
        cameras = [both_passes(self.by_bags, camera)[1:] for camera in _each_in_float64(inputs)]
        values, locations, weights = map(torch.cat, zip(*cameras, strict=True))
        sizes = locations.new_tensor([(width, height) for height, width in self.levels])
        pixels = inputs[1] * sizes[:, None] - 0.5
        ties = (pixels - pixels.round()).abs() < TIE_PIXELS
        return References([Reference(values), Reference(locations, ties), Reference(weights)])


def _each_in_float64(inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """One camera at a time, to save memory."""
    for camera in zip(*inputs, strict=True):
        yield [tensor[None].double() for tensor in camera]


@cache
def base(device: torch.device) -> Deformation:
    anchors = Anchors.from_rigs(VARIANTS["base"], [bare_rig()], device)
    return Deformation(LEVELS, anchors.positions, anchors.seen, PADDED_QUERIES)


def _baselines(
    problem: Deformation, by_grid_sample: Forward, by_bags: Forward, backward: bool = False
) -> list[Form]:
    plain = {"grid_sample": by_grid_sample, "embedding_bag": by_bags}
    if problem.device.type == "cpu" and not backward:
        plain["embedding_bag, compiled"] = compiled(by_bags)
    # The plain forms round more often, and may sum in the data's type.
    max_error = 1e-4 if usual_dtype(problem.device) == torch.float32 else 2e-2
    form = backward_form if backward else plain_call
    return [waiting(form(PLAIN, label, forward, max_error)) for label, forward in plain.items()]


def forward_case(problem: Deformation) -> Case:
    dtype = usual_dtype(problem.device)
    return Case(
        description=f"{describe(problem.values_shape, dtype)}, {problem.padded} queries each",
        draw=partial(problem.draw, dtype),
        reference=problem.forward_reference,
        floor_bytes=sum(problem.elements(math.prod(problem.output_shape[:2]))) * dtype.itemsize,
        ours=[plain_call(OURS, "allocating", problem.by_fastbev, MAX_ERROR[dtype])],
        baselines=_baselines(problem, problem.by_grid_sample, problem.by_bags),
    )


def fused_case(problem: Deformation) -> Case:
    dtype, scene = usual_dtype(problem.device), (problem.levels, problem.anchors)
    rebatch, queries = backends.Rebatch.of(problem.seen), problem.seen.shape[2]

    def ours(values: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
        return ops.deform_cameras(values, *scene, problem.seen, offsets, weights)

    def rebatched(values: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
        return backends.deform_cameras(values, *scene, rebatch, offsets, weights)

    return Case(
        description=f"{describe(problem.values_shape, dtype)}, {queries} queries",
        draw=partial(problem.draw_fused, dtype),
        reference=problem.fused_reference,
        floor_bytes=sum(problem.elements(queries)) * dtype.itemsize,
        ours=[plain_call(OURS, "allocating", ours, MAX_ERROR[dtype])],
        baselines=_baselines(problem, rebatched, problem.fused_by_bags),
    )


def backward_case(problem: Deformation) -> Case:
    dtype = usual_dtype(problem.device)

    def draw(generator: torch.Generator) -> tuple[Tensor, ...]:
        return *problem.draw(dtype, generator), noise(problem.output_shape, dtype, generator)

    inputs, output = problem.elements(math.prod(problem.output_shape[:2]))
    return Case(
        description=f"gradient {describe(problem.output_shape, dtype)}",
        draw=draw,
        reference=problem.backward_reference,
        floor_bytes=(2 * inputs + output) * dtype.itemsize,
        ours=[backward_form(OURS, "autograd", problem.by_fastbev, MAX_ERROR[dtype])],
        baselines=_baselines(problem, problem.by_grid_sample, problem.by_bags, backward=True),
    )


WORKLOADS = [
    Workload("deform", lambda device: forward_case(base(device))),
    Workload("deform-cameras", lambda device: fused_case(base(device))),
    Workload("deform-backward", lambda device: backward_case(base(device)), ("cuda",)),
]
