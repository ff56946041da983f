"""What this install holds, and where."""

from dataclasses import dataclass
from pathlib import Path

from fastbev import _native
from fastbev.errors import Error


@dataclass(frozen=True)
class CudaDevice:
    name: str
    compute_capability: int
    multiprocessors: int
    memory_bytes: int
    l2_bytes: int


@dataclass(frozen=True)
class Backends:
    version: str
    cpu_kernels: str
    cpu_threads: int
    cuda_architectures: str
    cuda_devices: tuple[CudaDevice, ...]
    cuda_problem: str | None


def version() -> str:
    return _native.version()


def backends() -> Backends:
    """The kernels that can run here, and the reason if CUDA's cannot."""
    try:
        devices, problem = tuple(CudaDevice(*fields) for fields in _native.cuda_devices()), None
    except Error as error:
        devices, problem = (), str(error)
    cpu = _native.cpu_kernels(), _native.cpu_threads()
    return Backends(version(), *cpu, _native.cuda_architectures(), devices, problem)


def library_path() -> str:
    """The shared library, for ctypes or a linker."""
    return str(Path(_native.__file__).with_name("lib") / "libfastbev.so")


def include_path() -> str:
    """The folder that holds fastbev.h and fastbev.hpp."""
    return str(Path(_native.__file__).with_name("include"))
