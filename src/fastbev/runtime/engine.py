"""What runs a bundle's graphs: ONNX Runtime, libfastbev's own engine, or any other."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fastbev import _native
from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.ops.native import DTYPES, HOST, device_index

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
        return Buffer(address, _DTYPE_NAMES[dtype], tuple(shape), device_name(device))

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def numpy(self) -> NDArray[Any]:
        """A view of a buffer on the host."""
        if self.device != "cpu":
            raise Error(f"the buffer is on {self.device}, which NumPy cannot view")
        return np.asarray(self)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self._interface(self.device == "cpu")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self._interface(self.device != "cpu")

    def _interface(self, applies: bool) -> dict[str, Any]:
        if not applies:
            raise AttributeError(f"the buffer is on {self.device}")
        return {
            "shape": self.shape,
            "typestr": np.dtype(self.dtype).str,
            "data": (self.address, False),
            "version": 3,
        }


@dataclass(frozen=True)
class Graph:
    """A network that an engine is asked to load, with its buffers."""

    name: str
    onnx: bytes
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]
    device: str  # "cpu" or "cuda:N"
    stream: int  # the cudaStream_t on which every run must be queued; 0 on the host
    bundle: "Bundle"


class Engine(Protocol):
    """The protocol of an inference engine of your own."""

    def load(self, graph: Graph) -> Callable[[], object]:
        """A function that computes the graph's outputs from its inputs, in their buffers."""
        ...


def device_name(index: int) -> str:
    return "cpu" if index == HOST else f"cuda:{index}"


# ONNX Runtime reports its use to Microsoft, and reads this only as it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_ONLY_FATAL = 4  # other failures are raised, and need no second telling in a log
# The CUDA provider frees some pinned buffers, such as an uneven Concat's, only after a run that
# waits. A CUDA graph still needs those of the runs that it captured, which are among the first few.
_RUNS_BETWEEN_WAITS = 256
_NO_CUDA = (
    "ONNX Runtime has no working CUDA provider: install onnxruntime-gpu in place of onnxruntime, "
    "use the PyTorch engine (--engine torch), or run on the CPU"
)


def has_cuda() -> bool:
    import onnxruntime  # type: ignore[import-untyped]

    return _CUDA in onnxruntime.get_available_providers()


class OnnxEngine:
    """Runs each graph in the pipeline's own buffers. `threads` is libfastbev's count by default.

    `providers` names, for each graph loaded, the execution provider that took it.
    """

    def __init__(self, threads: int | None = None) -> None:
        self.threads = checks.whole(
            "threads", _native.cpu_threads() if threads is None else threads, 1, 1024
        )
        self.providers: dict[str, str] = {}

    def __str__(self) -> str:
        providers = ", ".join(sorted(set(self.providers.values())))
        return f"ONNX Runtime ({providers})" if providers else "ONNX Runtime"

    def load(self, graph: Graph) -> Callable[[], object]:
        import onnxruntime

        device, options = device_index(graph.device), onnxruntime.RunOptions()
        wanted, settings = _CPU, {}
        if device != HOST:
            if not has_cuda():
                raise Error(_NO_CUDA)
            if not graph.stream:  # it would take that for no stream, and race on one of its own
                raise Error("ONNX Runtime cannot use the default stream: give another, or none")
            wanted = _CUDA
            settings = {"device_id": str(device), "user_compute_stream": str(graph.stream)}
            settings["use_tf32"] = "0"  # it would round a float32 graph as float16 does
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        session = onnxruntime.InferenceSession(
            _native.with_integer_kernels(graph.onnx) if device == HOST else graph.onnx,
            self._configured(onnxruntime.SessionOptions()),
            [(wanted, settings)],
            enable_fallback=0,
        )
        if session.get_providers()[0] != wanted:
            raise Error(_NO_CUDA)
        self.providers[graph.name] = wanted

        binding, place = session.io_binding(), ("cpu", 0) if device == HOST else ("cuda", device)
        sides = (binding.bind_input, graph.inputs), (binding.bind_output, graph.outputs)
        for bind, buffers in sides:
            for name, buffer in buffers.items():
                bind(name, *place, np.dtype(buffer.dtype).type, buffer.shape, buffer.address)
        turns = cycle([options] * (_RUNS_BETWEEN_WAITS - 1) + [onnxruntime.RunOptions()])
        return lambda: session.run_with_iobinding(binding, next(turns))

    def _configured(self, options: Any) -> Any:
        options.intra_op_num_threads, options.log_severity_level = self.threads, _ONLY_FATAL
        # Otherwise its threads would hold the cores while the next stage runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Its own fusions of Q/DQ saturate on processors without VNNI.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        return options


class NativeEngine:
    """libfastbev's own engine: on a GPU's tensor cores, or in a plain form on the CPU.

    other: runs the graphs that the bundle's layer list leaves out; ONNX Runtime by default.
    `ran` and `left_out` tell of the bundle loaded last: its own graphs, and why not the others.
    """

    def __init__(self, other: Engine | None = None) -> None:
        self.other = other if other is None else _required_engine(other)
        self.ran: tuple[str, ...] = ()
        self.left_out: dict[str, str] = {}

    def __str__(self) -> str:
        own = "the native engine"
        if not self.left_out:
            return own
        whys = list(dict.fromkeys(self.left_out.values()))
        rest = f"{self.other} for {', '.join(self.left_out)} ({'; '.join(whys)})"
        return f"{own} for {', '.join(self.ran)}, and {rest}" if self.ran else rest

    def load(self, graph: Graph) -> Callable[[], object]:
        """Only the graphs that are left out come here."""
        self.other = OnnxEngine() if self.other is None else self.other
        return self.other.load(graph)


def _required_engine(engine: Engine) -> Engine:
    if not callable(getattr(engine, "load", None)) or isinstance(engine, type):
        raise Error(f"engine is {checks.shown(engine)}, expected an object with load(graph)")
    return engine


class LoadedGraphs:
    """An engine as the native pipeline calls it. It must outlive that pipeline."""

    def __init__(self, engine: Engine, bundle: "Bundle") -> None:
        self._engine, self._bundle = _required_engine(engine), bundle
        self.native = isinstance(engine, NativeEngine)
        if isinstance(engine, NativeEngine):
            engine.ran, engine.left_out = bundle.native_graphs, dict(bundle.left_out)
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
        graph = Graph(name, onnx, given, made, device_name(device), stream, self._bundle)
        self.runs.append(self._engine.load(graph))
        return self.runs[-1]

    @staticmethod
    def explain(error: BaseException) -> bytes:
        text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        return " ".join(text.split()).encode(errors="replace")
