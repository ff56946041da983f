"""NumPy arrays and torch tensors as libfastbev takes them, without importing torch.

A kernel function takes arrays and plain values, allocates its result unless given `out`, and with
`dry` stops there, which is all that torch's tracers need.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, TypeVar

import numpy as np
from numpy.typing import NDArray

from fastbev import _native
from fastbev.errors import Error
from fastbev.geometry import Grid, checks

if TYPE_CHECKING:
    import torch

AnyArray: TypeAlias = "NDArray[Any] | torch.Tensor"
Array = TypeVar("Array", NDArray[Any], "torch.Tensor")

HOST = -1
DTYPES = {"float32": 0, "float16": 1, "bfloat16": 2, "uint8": 3, "int32": 4}

describe, empty, stream_of = _native.describe, _native.empty, _native.stream_of

FOR_SHAPE = "Tensor gradient, SymInt[] shape"
PAIR = "(Tensor, Tensor)"
_OUT_OF_RANGE = 1


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    # No tensor can exist before its owner has imported torch.
    return "torch" in sys.modules and isinstance(value, getattr(sys.modules["torch"], "Tensor", ()))


def require_array(name: str, value: object, axes: Sequence[str], like: object = None) -> None:
    """Checks for an array with these axes, from the library and on the device of `like`."""
    if not (is_tensor(value) or isinstance(value, np.ndarray)):
        raise Error(f"{name} is a {type(value).__name__}, expected a NumPy array or a torch tensor")
    if like is not None:
        require_same_device(name, value, like)
    if value.ndim != len(axes):
        raise Error(f"{name} has shape {tuple(value.shape)}, expected ({', '.join(axes)})")


def require_same_device(name: str, value: Any, like: Any) -> None:
    numpy = isinstance(like, np.ndarray)
    if isinstance(value, np.ndarray) != numpy:
        kind = "a NumPy array" if numpy else "a torch tensor"
        raise Error(f"{name} is a {type(value).__name__}, expected {kind} like the other arguments")
    if not numpy and value.device != like.device:
        raise Error(f"{name} is on the device {value.device}, the other arguments on {like.device}")


def is_capturing(array: AnyArray) -> bool:
    """Whether work on the array would go into a CUDA graph."""
    if isinstance(array, np.ndarray) or not array.is_cuda:
        return False
    import torch

    return bool(torch.cuda.is_current_stream_capturing())


def is_eager() -> bool:
    """Whether the binding may be offered a whole call. It declines what needs more care."""
    torch = sys.modules.get("torch")
    return torch is not None and not torch.compiler.is_dynamo_compiling()


def is_recording() -> bool:
    """Whether torch.export or torch.jit.trace is running the caller, as both ONNX exporters do."""
    if "torch" not in sys.modules:
        return False
    import torch

    if torch.compiler.is_compiling():
        return not torch.compiler.is_dynamo_compiling()
    return torch._C._is_tracing()


def has_unit_stride(array: AnyArray, axis: int) -> bool:
    if isinstance(array, np.ndarray):
        return array.strides[axis] == array.itemsize
    return array.stride()[axis] == 1


def device_index(device: object) -> int:
    """The C ABI's number for "cpu", "cuda" or "cuda:1"."""
    named = re.fullmatch(r"cpu|cuda(?::([0-9]{1,4}))?", str(device))
    if named is None:
        raise Error(f"device is {device!r}, expected cpu, cuda or cuda:N")
    return HOST if named[0] == "cpu" else int(named[1] or 0)


def copy_kernel(destination: Any, source: Any) -> None:
    """A streaming copy of contiguous arrays, whose rate is the floor in benchmarks."""
    for array in source, destination:
        if not (array.is_contiguous() if is_tensor(array) else array.flags.c_contiguous):
            raise Error("the copy kernel needs contiguous arrays")
    into = describe("destination", destination.reshape(-1), writable=True)
    _native.copy_kernel(describe("source", source.reshape(-1)), into, stream_of(source))


def optional(name: str, array: Any) -> _native.Tensor | None:
    return None if array is None else describe(name, array)


def dtype_of(like: Any, name: str) -> Any:
    return getattr(sys.modules["torch"], name) if is_tensor(like) else np.dtype(name)


def new(like: Any, shape: Sequence[int], dtype: str) -> Any:
    return empty(like, shape, dtype=dtype_of(like, dtype))


def converted(array: Any, dtype: str) -> Any:
    wanted = dtype_of(array, dtype)
    if array.dtype == wanted:
        return array
    return array.to(wanted) if is_tensor(array) else array.astype(wanted)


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


def moved_to(name: str, array: Any, data: Any) -> Any:
    """A small array, such as a pose, in the data's library and on its device."""
    if array is None:
        return None
    if not is_tensor(data):
        if is_tensor(array):
            raise Error(
                f"{name} is a torch tensor, expected a NumPy array like the other arguments"
            )
        return array
    # The copy admits read-only and reversed arrays. torch.tensor would warn under torch.compile.
    tensor = array if is_tensor(array) else sys.modules["torch"].from_numpy(array.copy())
    # ONNX would record a needless move as a Cast, which TensorRT refuses for uint8.
    return tensor if tensor.device == data.device else tensor.to(data.device)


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
    if array.shape != tuple(shape):
        raise Error(
            f"{name} has shape {tuple(array.shape)}, expected ({', '.join(axes)}) = {tuple(shape)}"
        )


def fault_text(faults: int, rows: int, weights: int | None, count: int) -> str:
    if faults & _OUT_OF_RANGE:
        weighted = "" if weights is None else f", {weights} weights"
        return f"an index is out of range for {rows} rows{weighted} and {count} sums"
    return "the terms are not sorted by their sum's index"


def grid_numbers(grid: Grid) -> list[float]:
    """x0, y0, cell, rows, columns, then the heights."""
    if not isinstance(grid, Grid):
        raise Error(f"grid is {checks.shown(grid)}, expected a Grid")
    (x0, x1), (y0, y1), cell = grid.x, grid.y, grid.cell
    rows, columns = (y1 - y0) / cell + 0.5, (x1 - x0) / cell + 0.5  # quicker than `grid.shape`
    return [x0, y0, cell, rows // 1, columns // 1, *grid.heights]


def grid_shape(numbers: Sequence[float]) -> tuple[int, int, int]:
    return len(numbers) - 5, int(numbers[3]), int(numbers[4])
