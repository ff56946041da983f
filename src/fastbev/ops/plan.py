"""Which pixels feed which cell, worked out once."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastbev import _native
from fastbev.errors import Error
from fastbev.files import PathLike
from fastbev.geometry import Grid, Rig, checks
from fastbev.geometry.checks import MAX_SIDE
from fastbev.ops import registry

# In the order of the C ABI's numbers.
Sampling = Literal["bilinear", "nearest"]
Overlap = Literal["mean", "first", "last", "blend"]

# The C ABI's fastbev_sample.
_SAMPLE = np.dtype([("cells", "i4"), ("cameras", "i4"), ("positions", "f8", 2), ("weights", "f8")])


@dataclass(frozen=True, init=False)
class Plan:
    """An immutable map from camera feature maps to a grid. Make one with `build` or `load`."""

    cameras: int
    feature_shape: tuple[int, int]
    grid_shape: tuple[int, int, int]
    sampling: Sampling
    overlap: Overlap
    fingerprint: str
    key: str = field(repr=False)
    handle: _native.Plan = field(repr=False, compare=False)

    def __init__(self, handle: _native.Plan) -> None:
        if not isinstance(handle, _native.Plan):
            raise Error("make a Plan with Plan.build or Plan.load")
        key = f"{handle.checksum:016x}"
        handle = registry.share(key, handle)
        checks.assign(
            self,
            cameras=handle.cameras,
            feature_shape=handle.feature_shape,
            grid_shape=handle.grid_shape,
            sampling=get_args(Sampling)[handle.sampling],
            overlap=get_args(Overlap)[handle.overlap],
            fingerprint=f"{handle.fingerprint:016x}",
            key=key,
            handle=handle,
        )

    @staticmethod
    def build(
        rig: Rig,
        grid: Grid,
        feature_shape: Sequence[int],
        sampling: Sampling = "bilinear",
        overlap: Overlap = "mean",
    ) -> "Plan":
        """Plans for (h, w) feature maps, each of which spans its camera's whole image.

        Where several cameras see a cell, `overlap` takes their mean, the first or the last in the
        rig's order, or a blend that favours the better view.
        """
        require_scene(rig, grid)
        options = choice("sampling", sampling, Sampling), choice("overlap", overlap, Overlap)
        return Plan(_native.Plan.build(rig, grid, *map_shape(feature_shape), *options))

    @staticmethod
    def from_samples(
        maps_shape: Sequence[int],
        grid_shape: Sequence[int],
        cells: ArrayLike,
        cameras: ArrayLike,
        positions: ArrayLike,
        weights: ArrayLike,
        sampling: Sampling = "bilinear",
    ) -> "Plan":
        """From samples that the caller worked out, for (N, h, w) maps and a (Z, Y, X) grid.

        Sample i adds camera `cameras[i]` at the pixel `positions[i]`, as (x, y) and clamped to the
        map, times `weights[i]` (0 to 1) to the cell `cells[i] = (z * Y + y) * X + x`.
        """
        sides = [*checks.finite("maps_shape", maps_shape, (3,))]
        sides += [*checks.finite("grid_shape", grid_shape, (3,))]
        count, h, w, *grid = (checks.whole("a size", side, 1, MAX_SIDE) for side in sides)
        samples = np.empty(checks.floats("cells", cells).size, _SAMPLE)
        columns = {"cells": cells, "cameras": cameras, "positions": positions, "weights": weights}
        for name, given in columns.items():
            values = checks.finite(name, given, samples[name].shape, 2**31 - 1)
            samples[name] = values
            if (samples[name] != values).any():
                raise Error(f"{name} holds a fraction, expected whole numbers")
        samples = samples[np.argsort(samples["cells"], kind="stable")]
        shape = [h, w, choice("sampling", sampling, Sampling), 0, count, *grid]
        return Plan(_native.Plan.from_samples(shape, samples.tobytes()))

    @staticmethod
    def load(path: PathLike, rig: Rig | None = None, grid: Grid | None = None) -> "Plan":
        """Reads a saved plan. Given a rig and a grid, refuses one that was built for others."""
        plan = Plan(_native.Plan.load(_encoded(path)))
        if rig is not None and grid is not None:
            with checks.about(os.fspath(path)):
                plan.check(rig, grid)
        elif rig is not None or grid is not None:
            raise Error("give both rig and grid, or neither: one fingerprint covers the two")
        return plan

    def save(self, path: PathLike) -> None:
        self.handle.save(_encoded(path))

    def check(self, rig: Rig, grid: Grid) -> None:
        """Raises unless the plan was built for this rig and grid."""
        require_scene(rig, grid)
        if _native.fingerprint(rig, grid) != self.handle.fingerprint:
            raise Error(
                "the plan is stale: it was built for another rig or grid, so build it again"
            )

    @property
    def seen(self) -> NDArray[np.bool_]:
        """(Z, Y, X): whether any camera sees the cell. Read-only."""
        return np.frombuffer(self._seen, np.bool_).reshape(self.grid_shape)

    @cached_property
    def _seen(self) -> bytes:
        seen = np.empty(self.grid_shape, np.bool_)
        self.handle.seen(seen)
        return seen.tobytes()

    def __reduce__(self) -> tuple[Callable[[bytes], "Plan"], tuple[bytes]]:
        return _from_bytes, (self.handle.to_bytes(),)


def require_scene(rig: object, grid: object) -> None:
    for name, value, kind in ("rig", rig, Rig), ("grid", grid, Grid):
        if not isinstance(value, kind):
            raise Error(f"{name} is {checks.shown(value)}, expected a {kind.__name__}")


def choice(name: str, value: object, choices: Any) -> int:
    """The position of `value` in a Literal."""
    names: tuple[str, ...] = choices.__args__  # PyTorch 2.6 cannot compile `get_args`
    if not isinstance(value, str) or value not in names:
        raise Error(f"{name} is {checks.shown(value)}, expected one of {', '.join(names)}")
    return names.index(value)


def map_shape(shape: Any, name: str = "feature_shape") -> tuple[int, int]:
    try:
        rows, columns = shape.tolist() if hasattr(shape, "tolist") else shape
    except (TypeError, ValueError):
        raise Error(f"{name} is {checks.shown(shape)}, expected (h, w)") from None
    if all(type(side) is int and 1 <= side <= MAX_SIDE for side in (rows, columns)):
        return rows, columns  # without NumPy, which torch.compile cannot follow
    with checks.about(name):
        return checks.whole("h", rows, 1, MAX_SIDE), checks.whole("w", columns, 1, MAX_SIDE)


def _from_bytes(data: bytes) -> Plan:
    return Plan(_native.Plan.from_bytes(data))


def _encoded(path: PathLike) -> bytes:
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise Error(f"the path {os.fspath(path)!r} holds a null character")
    return encoded
