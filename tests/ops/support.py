"""Cases, memory layouts and tolerances that the operator tests share."""

import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from rigs import lopsided_grid, lopsided_rig

import fastbev
from fastbev.geometry import Grid, Rig
from fastbev.ops import twins

TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 4e-3}
FLOATS = list(TOLERANCES)
DTYPES = [*FLOATS, torch.uint8]
SAMPLINGS = ["bilinear", "nearest"]
OVERLAPS = ["mean", "first", "last", "blend"]

# The last three axes (C, h, w) from slowest to fastest in memory, the spare elements at the end of
# each of them, the step along the fastest, and the offset from an aligned address.
LAYOUTS = {
    "planar": ((0, 1, 2), (0, 0, 0), 1, 0),
    "channels-last": ((1, 2, 0), (0, 0, 0), 1, 0),
    "pitched planar": ((0, 1, 2), (1, 2, 3), 1, 0),
    "pitched channels-last": ((1, 2, 0), (0, 1, 2), 1, 0),
    "slice of channels": ((1, 2, 0), (8, 0, 0), 1, 0),
    "odd slice of channels": ((1, 2, 0), (3, 0, 0), 1, 0),
    "misaligned planar": ((0, 1, 2), (0, 0, 0), 1, 1),
    "misaligned channels-last": ((1, 2, 0), (0, 0, 0), 1, 1),
    "every other column": ((0, 1, 2), (0, 0, 0), 2, 0),
    "every other channel": ((1, 2, 0), (0, 0, 0), 2, 0),
    "transposed": ((0, 2, 1), (0, 0, 0), 1, 0),
    "transposed channels-last": ((2, 1, 0), (0, 0, 0), 1, 0),
}
COMMON_LAYOUTS = ["planar", "channels-last"]
GUARD = 256


class Fenced:
    """A tensor whose gaps and surroundings are NaN (171 in uint8), as it is itself at first.

    That exposes stray reads, even of weight 0, stray writes, and elements that are never written.
    """

    def __init__(self, shape, dtype, layout, device):
        order, spare, step, offset = LAYOUTS[layout]
        lead = len(shape) - 3
        strides, span = [0] * len(shape), step
        for axis in reversed([*range(lead), *(lead + axis for axis in order)]):
            strides[axis] = span
            span *= max(shape[axis], 1) + (spare[axis - lead] if axis >= lead else 0)
        self.filler = 171 if dtype == torch.uint8 else float("nan")
        self.memory = torch.full((span + 2 * GUARD,), self.filler, dtype=dtype, device=device)
        self.view = (tuple(shape), strides, GUARD + offset)
        self.tensor = self.memory.as_strided(*self.view)

    def intact(self):
        memory = self.memory.to("cpu", torch.float32, copy=True)
        memory.as_strided(*self.view).fill_(self.filler)
        return bool((memory == self.filler if self.filler == 171 else memory.isnan()).all())


def laid_out(values, layout, device):
    return Fenced(values.shape, values.dtype, layout, device).tensor.copy_(values)


def noise(shape, dtype=torch.float32, seed=0):
    """Positive, so that no sum cancels and a relative error means something in a tiny output."""
    values = torch.from_numpy(np.random.default_rng(seed).random(shape))
    return (values * 256 if dtype == torch.uint8 else values + 0.01).to(dtype)


def as_float64(values):
    if isinstance(values, torch.Tensor):
        return values.detach().cpu().double().numpy()
    return np.asarray(values, np.float64)


def assert_close(actual, expected, dtype):
    """Holds the relative L2 error to the tolerance, and each element to nearly that."""
    assert actual.shape == expected.shape
    error = np.abs(actual - expected)
    if dtype == torch.uint8:
        assert error.max(initial=0) <= 0.505
    else:
        assert np.linalg.norm(error) <= TOLERANCES[dtype] * np.linalg.norm(expected)
        assert error.max(initial=0) <= 2 * TOLERANCES[dtype] * np.abs(expected).max(initial=0)


@dataclass(frozen=True)
class Case:
    rig: Rig
    grid: Grid
    feature_shape: tuple
    sampling: str = "bilinear"
    overlap: str = "mean"

    @cached_property
    def plan(self):
        rule = {"sampling": self.sampling, "overlap": self.overlap}
        return fastbev.Plan.build(self.rig, self.grid, self.feature_shape, **rule)

    @cached_property
    def clear(self):
        """(Z, Y, X): the cells that rounding cannot settle another way than the twin does."""
        return ~twins.ambiguous(self.rig, self.grid, self.feature_shape, self.sampling)

    def features(self, channels, dtype=torch.float32, batch=2, seed=0):
        return noise((batch, len(self.rig), channels, *self.feature_shape), dtype, seed)

    def bev_shape(self, features):
        heights, rows, columns = self.grid.shape
        return features.shape[0], heights * features.shape[2], rows, columns

    def gradient(self, features, seed=1):
        values = noise(self.bev_shape(features), features.dtype, seed)
        return values * torch.from_numpy(self.clear.repeat(features.shape[2], axis=0))

    def check(self, bev, features):
        assert bev.dtype == features.dtype
        dtype = getattr(torch, str(features.dtype).removeprefix("torch."))
        expected = twins.project(
            as_float64(features), self.rig, self.grid, self.sampling, self.overlap
        )
        actual = as_float64(bev)
        assert actual.shape == expected.shape
        clear, seen = (
            cells.repeat(features.shape[2], axis=0) for cells in (self.clear, self.plan.seen)
        )
        assert np.isfinite(actual).all()
        assert not actual[:, ~seen].any()
        assert_close(actual[:, clear], expected[:, clear], dtype)

    def check_backward(self, feature_gradient, gradient):
        assert feature_gradient.dtype == gradient.dtype
        rule = self.feature_shape, self.sampling, self.overlap
        expected = twins.project_backward(as_float64(gradient), self.rig, self.grid, *rule)
        assert_close(as_float64(feature_gradient), expected, gradient.dtype)

    def exercise(self, features, device, layout, out_layout=None):
        """Checks a projection into fenced memory and, for floating types, its backward."""
        out_layout = out_layout or layout
        given = laid_out(features, layout, device)
        out = Fenced(self.bev_shape(features), features.dtype, out_layout, device)
        assert fastbev.project(given, self.plan, out=out.tensor) is out.tensor
        assert out.intact()
        assert torch.equal(given.cpu(), features)
        self.check(out.tensor, features)
        if features.dtype.is_floating_point:
            given, gradient = given.detach().requires_grad_(), self.gradient(features)
            fastbev.project(given, self.plan).backward(laid_out(gradient, out_layout, device))
            self.check_backward(given.grad, gradient)


def lopsided_case(sampling="bilinear", overlap="mean", feature_shape=(13, 22)):
    return Case(lopsided_rig(), lopsided_grid(), feature_shape, sampling, overlap)


def run_python(script, *arguments, **environment):
    """Runs a script in a fresh process that finds the same modules, and returns what it prints."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
