"""The device under test: its name, its last-level cache and its copy rate."""

import math
import platform
from dataclasses import dataclass
from pathlib import Path

import torch

from fastbev.errors import Error
from fastbev.nn.timing import seconds_per_call
from fastbev.ops.install import backends
from fastbev.ops.native import copy_kernel

CACHE_MULTIPLE = 4
COPY_CACHE_MULTIPLE = 16
ASSUMED_CPU_CACHE_BYTES = 64 << 20  # where the system does not say


@dataclass(frozen=True)
class Machine:
    device: torch.device
    name: str
    cache_bytes: int
    copy_bytes_per_second: float

    @classmethod
    def measure(cls, kind: str) -> "Machine":
        found = backends()
        if kind == "cpu":
            name = f"{_cpu_name()}, {found.cpu_threads} threads, {found.cpu_kernels}"
            cache_bytes = _cpu_cache_bytes()
        elif found.cuda_problem:
            raise Error(f"cannot benchmark on cuda: {found.cuda_problem}")
        elif not torch.cuda.is_available():
            raise Error(f"cannot benchmark on cuda: PyTorch {torch.__version__} cannot use it")
        else:
            gpu = found.cuda_devices[torch.cuda.current_device()]
            name, cache_bytes = gpu.name, gpu.l2_bytes
        device = torch.device(kind)
        size = max(COPY_CACHE_MULTIPLE * cache_bytes, 256 << 20)
        return cls(device, name, cache_bytes, _copy_rate(device, size))

    def buffer_sets(self, touched_bytes: int) -> int:
        """How many inputs and outputs overflow the cache several times."""
        return max(2, math.ceil(CACHE_MULTIPLE * self.cache_bytes / touched_bytes))


def _copy_rate(device: torch.device, size: int) -> float:
    """Bytes read plus bytes written per second, by the better of two copy kernels."""
    source = torch.rand(size // 4, device=device)
    copy = torch.zeros_like(source)
    copy_kernel(copy, source)
    if not torch.equal(copy, source):
        raise RuntimeError("the copy kernel gave a wrong result")
    # A captured copy_() would go through the slower copy engine; a product is a kernel.
    kernels = [lambda: copy_kernel(copy, source), lambda: torch.mul(source, 1, out=copy)]
    seconds = min(seconds_per_call([kernel], device, synchronous=False) for kernel in kernels)
    return 2 * source.nbytes / seconds


def _cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _cpu_cache_bytes() -> int:
    """All level 3 caches together: a processor may have one for each group of cores."""
    kibibytes = {
        (cache / "shared_cpu_list").read_text(): int((cache / "size").read_text().strip("K\n"))
        for cache in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index3")
    }
    return sum(kibibytes.values()) * 1024 or ASSUMED_CPU_CACHE_BYTES
