"""What runs a bundle's graphs, and what it is given."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.ops.native import DTYPES, HOST

if TYPE_CHECKING:
    from fastbev.runtime.bundle import Bundle

Described = tuple[int, int, list[int], int]  # address, dtype, shape and device
_DTYPE_NAMES = {code: name for name, code in DTYPES.items()}


@dataclass(frozen=True)
class Buffer:
    """Dense memory that a pipeline owns. It is valid until that pipeline closes."""

    address: int
    dtype: str  # "float32", "float16" or "int32"
    shape: tuple[int, ...]
    device: str  # "cpu" or "cuda:N"

    @staticmethod
    def of(described: Described) -> "Buffer":
        address, dtype, shape, device = described
        return Buffer(address, _DTYPE_NAMES[dtype], tuple(shape), _device_name(device))

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def numpy(self) -> NDArray[Any]:
        """A view of a buffer on the host."""
        if self.device != "cpu":
            raise Error(f"the buffer is on {self.device}, which NumPy cannot view")
        memory = (ctypes.c_uint8 * self.size).from_address(self.address)
        return np.frombuffer(memoryview(memory), self.dtype).reshape(self.shape)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self._interface(self.device == "cpu")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self._interface(self.device != "cpu")

    def _interface(self, applies: bool) -> dict[str, Any]:
        if not applies:
            raise AttributeError(f"the buffer is on {self.device}")
        typestr = np.dtype(self.dtype).str
        return {
            "shape": self.shape,
            "typestr": typestr,
            "data": (self.address, False),
            "version": 3,
        }


@dataclass(frozen=True)
class Graph:
    name: str
    onnx: bytes
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]
    device: str  # "cpu" or "cuda:N"
    stream: int  # the cudaStream_t on which every run must be queued; 0 on the host
    bundle: "Bundle"


class Engine(Protocol):
    def load(self, graph: Graph) -> Callable[[], object]:
        """A function that computes the graph's outputs from its inputs, in their buffers."""
        ...


class LoadedGraphs:
    """An engine as the native pipeline calls it. It must outlive that pipeline."""

    def __init__(self, engine: Engine, bundle: "Bundle") -> None:
        if not callable(getattr(engine, "load", None)) or isinstance(engine, type):
            raise Error(f"engine is {checks.shown(engine)}, expected an object with load(graph)")
        self._engine, self._bundle = engine, bundle
        self.runs: list[Callable[[], object]] = []

    def load(
        self,
        name: str,
        onnx: bytes,
        inputs: dict[str, Described],
        outputs: dict[str, Described],
        device: int,
        stream: int,
    ) -> Callable[[], object]:
        given, made = ({k: Buffer.of(v) for k, v in each.items()} for each in (inputs, outputs))
        graph = Graph(name, onnx, given, made, _device_name(device), stream, self._bundle)
        self.runs.append(self._engine.load(graph))
        return self.runs[-1]

    @staticmethod
    def explain(error: BaseException) -> bytes:
        text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        return " ".join(text.split()).encode(errors="replace")


def _device_name(index: int) -> str:
    return "cpu" if index == HOST else f"cuda:{index}"
