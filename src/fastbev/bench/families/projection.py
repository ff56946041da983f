"""Feature maps to a BEV (`single`, `ground`, `pillars`, `lookup` and variants), and `warp`."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fastbev import ops
from fastbev.bench.projection import (
    CUSPARSE,
    Projection,
    backward_forms,
    grid_sample_forms,
    live_forms,
    sparse_forms,
)
from fastbev.bench.results import FIXED, OURS
from fastbev.bench.workload import (
    MAX_ERROR,
    MAX_LIVE_ERROR,
    MIN_PSNR_DB,
    Call,
    Case,
    Form,
    Layout,
    Workload,
    bare_rig,
    calibration,
    channels_last,
    cropped_rig,
    describe,
    noise,
    planar,
    poisoned,
    usual_dtype,
)
from fastbev.geometry import Camera, Grid, Pinhole, Rig, inverse, pose
from fastbev.geometry.checks import Floats
from fastbev.nn.timing import timed_build
from fastbev.ops.install import library_path
from fastbev.ops.projection import LiveOverlap

_Maker = Callable[[Projection, torch.device], Case]

# Half a second at 10 m/s, turning left by 4 degrees.
MOTION = inverse(pose((5.0, 0.17, 0.0), quaternion_wxyz=(0.999391, 0, 0, 0.034899)))


def as_projection(grid: Grid, channels: int, now_from_before: Floats) -> Projection:
    """The old BEV is the image of a camera 1 m under the road, with a pixel for each cell."""
    _, rows, columns = grid.shape
    focal, (x, y, _) = 1 / grid.cell, grid.points()[0, 0, 0]
    lens = Pinhole(focal, focal, -x * focal, -y * focal)
    camera = Camera("before", columns, rows, lens, now_from_before @ pose((0, 0, -1)))
    return Projection(Rig([camera]), grid, channels, (rows, columns))


def warp_case(grid: Grid, channels: int, device: torch.device) -> Case:
    dtype, projection = usual_dtype(device), as_projection(grid, channels, MOTION)
    shape = projection.bev_shape(1)

    def bind(before: Tensor) -> Call:
        motion = torch.from_numpy(MOTION).to(device, torch.float32)
        now = channels_last(poisoned(shape, before))
        return partial(ops.warp, before[0], grid, motion, out=now)

    return Case(
        description=describe(shape, dtype, channels_last),
        draw=lambda generator: channels_last(noise(shape, dtype, generator))[None],
        reference=projection.forward_reference,
        floor_bytes=projection.forward_elements() * dtype.itemsize,
        ours=[Form(OURS, "out=", bind, MAX_LIVE_ERROR[dtype])],
        baselines=live_forms(projection, dtype, device),
    )


def _square(heights: Sequence[float]) -> Grid:
    return Grid(x=(-50, 50), y=(-50, 50), cell=0.5, heights=tuple(heights))


@cache
def single() -> Projection:
    rig = Rig([bare_rig()["front"].resize(128, 128)])
    return Projection(rig, Grid(x=(6, 26), y=(-10, 10), cell=0.1), 64, (128, 128))


@cache
def ground() -> Projection:
    return Projection(bare_rig(), _square([0.0]), 256, (128, 128))


@cache
def pillars() -> Projection:
    """As Simple-BEV, which resizes whole images."""
    return Projection(bare_rig(), _square(np.linspace(-3.375, 5.375, 8).tolist()), 128, (56, 100))


@cache
def lookup() -> Projection:
    """As Fast-BEV, which resizes, crops to 704 x 256 and lets the last camera overwrite."""
    rig = cropped_rig(top=70)
    grid = _square(np.linspace(-0.25, 4.25, 4).tolist())
    return Projection(rig, grid, 64, (64, 176), "nearest", "last")


def _ours(
    operator: Callable[..., Tensor],
    plan: Callable[[], object],
    shape: Sequence[int],
    max_error: float,
    layout: Layout = channels_last,
) -> Form:
    def bind(given: Tensor) -> Call:
        out = layout(poisoned(shape, given))
        return partial(operator, given, plan(), out=out)

    return Form(OURS, "out=", bind, max_error)


def forward_case(
    projection: Projection,
    device: torch.device,
    dtype: torch.dtype | None = None,
    layout: Layout = channels_last,
    batch: int = 1,
) -> Case:
    """With no baselines."""
    plan, build_ms = timed_build(projection.plan)
    shape, dtype = projection.features_shape(batch), dtype or usual_dtype(device)
    ours = _ours(ops.project, lambda: plan, projection.bev_shape(batch), MAX_ERROR[dtype], layout)
    return Case(
        description=describe(shape, dtype, layout),
        draw=lambda generator: layout(noise(shape, dtype, generator)),
        reference=projection.forward_reference,
        floor_bytes=batch * projection.forward_elements() * dtype.itemsize,
        build_ms=build_ms,
        ours=[ours],
    )


batch8_case = partial(forward_case, batch=8)
bfloat16_case = partial(forward_case, dtype=torch.bfloat16)


def standard_case(projection: Projection, device: torch.device) -> Case:
    dtype = usual_dtype(device)
    sparse = sparse_forms(projection, dtype, device)
    baselines = grid_sample_forms(projection, dtype, [planar, channels_last])
    baselines += [form for form in sparse if device.type == "cpu" or form.method == CUSPARSE]
    return replace(forward_case(projection, device), baselines=baselines)


def planar_case(projection: Projection, device: torch.device) -> Case:
    baselines = grid_sample_forms(projection, torch.float32, [planar])
    return replace(forward_case(projection, device, torch.float32, planar), baselines=baselines)


def live_case(projection: Projection, device: torch.device) -> Case:
    """Each set of buffers has calibration tensors of its own, as each training sample has."""
    dtype, fixed = usual_dtype(device), forward_case(projection, device)
    rule = projection.grid, projection.sampling, cast(LiveOverlap, projection.overlap)

    def plan() -> ops.LivePlan:
        return ops.LivePlan(calibration(projection.rig, device), *rule)

    live = _ours(ops.project, plan, projection.bev_shape(1), MAX_LIVE_ERROR[dtype])
    ours = [live, replace(fixed.ours[0], method=FIXED)]
    return replace(fixed, ours=ours, baselines=live_forms(projection, dtype, device))


def backward_case(projection: Projection, device: torch.device) -> Case:
    dtype = usual_dtype(device)
    plan, build_ms = timed_build(projection.plan)
    shape, ambiguous = projection.bev_shape(1), projection.ambiguous.to(device)

    def draw(generator: torch.Generator) -> Tensor:
        return channels_last(noise(shape, dtype, generator).masked_fill_(ambiguous, 0))

    ours = _ours(ops.project_backward, lambda: plan, projection.features_shape(1), MAX_ERROR[dtype])
    return Case(
        description=f"gradient {describe(shape, dtype, channels_last)}",
        draw=draw,
        reference=projection.backward_reference,
        floor_bytes=projection.backward_elements() * dtype.itemsize,
        build_ms=build_ms,
        ours=[ours],
        baselines=backward_forms(projection, dtype),
    )


def single_case(projection: Projection, device: torch.device) -> Case:
    case = planar_case(projection, device)
    return replace(case, ours=[*case.ours, _c_call_form(projection)])


def _c_call_form(projection: Projection) -> Form:
    """`fastbev_project` as a C program calls it, the wait for the device included."""
    library = ctypes.CDLL(str(library_path()))
    library.fastbev_last_error.restype = ctypes.c_char_p
    _, channels, rows, columns = projection.bev_shape(1)
    sizes = (*projection.feature_shape, channels, rows, columns, channels)
    cell, (x, y, _) = projection.grid.cell, projection.grid.points()[0, 0, 0]
    ego_from_cell = np.array([[cell, 0, x], [0, cell, y], [0, 0, 0], [0, 0, 1]])
    matrix = (ctypes.c_float * 9)(*(projection.pixel_from_ego[0] @ ego_from_cell).ravel())

    def check(status: int) -> None:
        if status:
            raise RuntimeError(library.fastbev_last_error().decode())

    def bind(features: Tensor) -> Call:
        check(library.fastbev_init(matrix))
        bev = poisoned(projection.bev_shape(1), features)
        if bev.is_cuda:  # the call does not know torch's stream
            torch.cuda.synchronize()

        def call() -> Tensor:
            source, target = ctypes.c_void_p(features.data_ptr()), ctypes.c_void_p(bev.data_ptr())
            check(library.fastbev_project(source, target, *sizes))
            return bev

        return call

    return Form("C call", "fastbev_project", bind, min_psnr_db=MIN_PSNR_DB, synchronous=True)


def _workload(
    projection: Callable[[], Projection], suffix: str, case: _Maker, default_on: tuple[str, ...]
) -> Workload:
    name = projection.__name__ + suffix
    return Workload(name, lambda device: case(projection(), device), default_on)


_VARIANTS: list[tuple[str, _Maker, tuple[str, ...]]] = [
    ("", standard_case, ("cpu", "cuda")),
    ("-batch8", batch8_case, ("cuda",)),
    ("-planar", planar_case, ("cuda",)),
    ("-bfloat16", bfloat16_case, ("cuda",)),
    ("-backward", backward_case, ("cuda",)),
]

WORKLOADS = [
    _workload(single, "", single_case, ("cpu", "cuda")),
    *(_workload(each, *variant) for each in (ground, pillars, lookup) for variant in _VARIANTS),
    *(_workload(each, "-live", live_case, ("cpu", "cuda")) for each in (pillars, lookup)),
    Workload("warp", partial(warp_case, Grid((-50, 50), (-50, 50), 0.5), 256)),
]
