"""NumPy arrays and torch tensors as libfastbev takes them, without importing torch."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, TypeVar

import numpy as np
from numpy.typing import NDArray

from fastbev import _native
from fastbev.errors import Error

if TYPE_CHECKING:
    import torch

AnyArray: TypeAlias = "NDArray[Any] | torch.Tensor"
Array = TypeVar("Array", NDArray[Any], "torch.Tensor")

HOST = -1
CACHE_LINE = 64
DTYPES = {"float32": 0, "float16": 1, "bfloat16": 2, "uint8": 3, "int32": 4}
_NUMPY_DTYPES = {np.dtype(name): code for name, code in DTYPES.items() if name != "bfloat16"}
_TORCH_DTYPES = {f"torch.{name}": code for name, code in DTYPES.items()}


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    # No tensor can exist before its owner has imported torch.
    if isinstance(value, np.ndarray) or "torch" not in sys.modules:
        return False
    import torch

    return isinstance(value, torch.Tensor)


def require_array(name: str, value: object, axes: Sequence[str], like: object = None) -> None:
    """Checks for an array with these axes, from the library and on the device of `like`."""
    if not (isinstance(value, np.ndarray) or is_tensor(value)):
        raise Error(f"{name} is a {type(value).__name__}, expected a NumPy array or a torch tensor")
    if like is not None:
        _require_beside(name, value, like)
    if value.ndim != len(axes):
        raise Error(f"{name} has shape {tuple(value.shape)}, expected ({', '.join(axes)})")


def _require_beside(name: str, value: AnyArray, like: Any) -> None:
    if isinstance(value, np.ndarray) != isinstance(like, np.ndarray):
        kind = "a NumPy array" if isinstance(like, np.ndarray) else "a torch tensor"
        raise Error(f"{name} is a {type(value).__name__}, expected {kind} like the other arguments")
    if not isinstance(value, np.ndarray) and value.device != like.device:
        raise Error(f"{name} is on the device {value.device}, the other arguments on {like.device}")


def describe(name: str, array: AnyArray, writable: bool = False) -> _native.Tensor:
    """Where the array's elements are. The caller keeps it alive while that is used."""
    if isinstance(array, np.ndarray):
        dtype, size = _NUMPY_DTYPES.get(array.dtype), array.itemsize
        if dtype is not None and not array.flags.aligned:
            raise Error(f"{name} is not aligned to its {size}-byte elements")
        if writable and not array.flags.writeable:
            raise Error(f"{name} is read-only")
        address, device = array.ctypes.data, HOST
        strides = tuple(stride // max(size, 1) for stride in array.strides)
    else:
        if not (array.is_cuda or array.is_cpu):
            raise Error(f"{name} is on the device {array.device}, expected cpu or cuda")
        dtype = _TORCH_DTYPES.get(str(array.dtype))
        address, device, strides = array.data_ptr(), array.get_device(), array.stride()
    if dtype is None:
        raise Error(f"{name} has dtype {array.dtype}, expected float32, float16, bfloat16 or uint8")
    return address, dtype, device, tuple(array.shape), strides


def stream_of(array: AnyArray) -> int:
    """torch's current stream on the array's device, or 0 on the host."""
    if isinstance(array, np.ndarray) or not array.is_cuda:
        return 0
    import torch

    return int(torch.cuda.current_stream(array.get_device()).cuda_stream)


def is_capturing(array: AnyArray) -> bool:
    """Whether work on the array would go into a CUDA graph."""
    if isinstance(array, np.ndarray) or not array.is_cuda:
        return False
    import torch

    return bool(torch.cuda.is_current_stream_capturing())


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
    return array.stride(axis) == 1


def empty(like: Array, shape: Sequence[int], innermost: int = -1) -> Array:
    """A dense array of `like`'s type and device, in which the axis `innermost` has stride 1."""
    stored = list(shape)
    stored.append(stored.pop(innermost))
    if isinstance(like, np.ndarray):
        return np.moveaxis(_aligned_empty(stored, like.dtype), -1, innermost)
    # Not a view, so that autograd lets the caller change the result in place.
    strides: list[int] = []
    step = 1
    for size in reversed(stored):
        strides.insert(0, step)
        step = step * size
    strides.insert(innermost % len(shape), strides.pop())
    return like.new_empty_strided(shape, strides)


def _aligned_empty(shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Starts on a cache line, which lets kernels write past the cache."""
    size = math.prod(shape) * dtype.itemsize
    storage = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, storage, offset=-storage.ctypes.data % CACHE_LINE)


def device_index(device: object) -> int:
    """The C ABI's number for "cpu", "cuda" or "cuda:1"."""
    named = re.fullmatch(r"cpu|cuda(?::([0-9]{1,4}))?", str(device))
    if named is None:
        raise Error(f"device is {device!r}, expected cpu, cuda or cuda:N")
    return HOST if named[0] == "cpu" else int(named[1] or 0)


def copy_kernel(destination: Array, source: Array) -> None:
    """A streaming copy of contiguous arrays, whose rate is the floor in benchmarks."""
    _native.copy_kernel(
        describe("source", _flat_view(source)),
        describe("destination", _flat_view(destination), writable=True),
        stream_of(source),
    )


def _flat_view(array: Array) -> Array:
    if not (array.flags.c_contiguous if isinstance(array, np.ndarray) else array.is_contiguous()):
        raise Error("the copy kernel needs contiguous arrays")
    return array.reshape(-1)
