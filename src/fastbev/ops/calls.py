"""How an operator's kernel function reaches libfastbev, from NumPy or through torch.

A kernel function takes arrays and plain values, allocates its result unless given `out`, and with
`dry` stops there, which is all that torch's tracers need.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fastbev import _native
from fastbev.errors import Error
from fastbev.geometry import Grid, checks
from fastbev.ops.native import describe, empty, has_unit_stride, is_tensor, stream_of

FOR_SHAPE = "Tensor gradient, SymInt[] shape"
PAIR = "(Tensor, Tensor)"


def optional(name: str, array: Any) -> _native.Tensor | None:
    return None if array is None else describe(name, array)


def launch(function: Any, description: Any, inputs: dict[str, Any], *outputs: Any) -> None:
    tensors = _described(inputs, outputs)
    function(description, tensors, stream_of(next(iter(inputs.values()), outputs[0])))


def launch_with_workspace(
    function: Any, description: Any, inputs: dict[str, Any], *outputs: Any
) -> None:
    tensors, like = _described(inputs, outputs), outputs[0]
    options = tuple(part is None or part is True for part in description)
    stream, last = stream_of(like), _last_workspace(function, options, like.shape)

    def attempt(size: int) -> int:
        workspace = new(like, (size,), "uint8") if size else None
        address = describe("workspace", workspace)[0] if workspace is not None else 0
        return int(function(description, tensors, address, size, stream))

    if needed := attempt(last[0]):
        last[0] = needed
        attempt(needed)


@lru_cache(maxsize=256)
def _last_workspace(function: Any, options: tuple[bool, ...], shape: tuple[int, ...]) -> list[int]:
    """The size that last served such a call, which mostly saves a call to ask for it."""
    return [0]


def _described(inputs: dict[str, Any], outputs: Sequence[Any]) -> list[_native.Tensor | None]:
    return [
        *(describe(name, array) for name, array in inputs.items()),
        *(None if out is None else describe("out", out, writable=True) for out in outputs),
    ]


def dtype_of(like: Any, name: str) -> Any:
    if not is_tensor(like):
        return np.dtype(name)
    import torch

    return getattr(torch, name)


def new(like: Any, shape: Sequence[int], dtype: str) -> Any:
    if is_tensor(like):
        return like.new_empty(tuple(shape), dtype=dtype_of(like, dtype))
    return np.empty(shape, dtype)


def converted(array: Any, dtype: str) -> Any:
    return array.to(dtype_of(array, dtype)) if is_tensor(array) else array.astype(dtype, copy=False)


def is_floating(array: Any) -> bool:
    return bool(array.is_floating_point() if is_tensor(array) else array.dtype.kind == "f")


def weighing(name: str, array: Any, data: Any) -> Any:
    """Coordinates or weights as kernels read them: of the data's type, or else float32."""
    if not is_floating(array):
        raise Error(f"{name} has dtype {array.dtype}, expected a floating type")
    return array if array.dtype == data.dtype else converted(array, "float32")


def as_indices(name: str, array: Any) -> Any:
    """int32, with whatever does not fit still out of range."""
    if array.dtype == dtype_of(array, "int32"):
        return array
    if array.dtype != dtype_of(array, "int64"):
        raise Error(f"{name} has dtype {array.dtype}, expected int32 or int64")
    return converted(array.clip(-1, 2**31 - 1), "int32")


def beside(name: str, array: Any, data: Any) -> Any:
    """A small array, such as a pose, in the data's library and on its device."""
    if array is None or not (is_tensor(array) or is_tensor(data)):
        return array
    if not is_tensor(data):
        raise Error(f"{name} is a torch tensor, expected a NumPy array like the other arguments")
    import torch

    # The copy admits read-only and reversed arrays. torch.tensor would warn under torch.compile.
    tensor = array if is_tensor(array) else torch.from_numpy(array.copy())
    # ONNX would record a needless move as a Cast, which TensorRT refuses for uint8.
    return tensor if tensor.device == data.device else tensor.to(data.device)


def as_rows(array: Any, axis: int) -> Any:
    """The array, or a copy of it, with a stride of 1 along `axis`."""
    if array.shape[axis] == 1 or has_unit_stride(array, axis):
        return array
    rows = empty(array, array.shape, axis)
    rows[...] = array
    return rows


def require_last_row(name: str, matrices: Any) -> None:
    """Catches transposed square matrices in NumPy. To read a tensor would mean a wait."""
    if is_tensor(matrices) or matrices.shape[-1] != matrices.shape[-2] or _is_compiling():
        return
    start = matrices[..., -1, :-1]
    if (np.isfinite(start) & (np.abs(start) > 1e-3)).any():
        row = ", ".join(["0"] * start.shape[-1])
        raise Error(f"{name} has a last row that is not ({row}, 1): is it transposed?")


def _is_compiling() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].compiler.is_compiling())


def require_shape(name: str, array: Any, axes: Sequence[str], shape: Sequence[int]) -> None:
    if tuple(array.shape) != tuple(shape):
        raise Error(
            f"{name} has shape {tuple(array.shape)}, expected ({', '.join(axes)}) = {tuple(shape)}"
        )


def grid_numbers(grid: Grid) -> list[float]:
    """x0, y0, cell, rows, columns, then the heights."""
    if not isinstance(grid, Grid):
        raise Error(f"grid is {checks.shown(grid)}, expected a Grid")
    _, rows, columns = grid.shape
    return [grid.x[0], grid.y[0], grid.cell, float(rows), float(columns), *grid.heights]


def grid_shape(numbers: Sequence[float]) -> tuple[int, int, int]:
    return len(numbers) - 5, int(numbers[3]), int(numbers[4])
