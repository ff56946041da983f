"""Clocks: CUDA graph replay on a GPU, the host's clock elsewhere. All give the median."""

import ctypes
import itertools
import resource
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

from fastbev.bench.workload import Call

Built = TypeVar("Built")

MIN_HOST_SECONDS = 0.5
MIN_HOST_CALLS = 5
GRAPH_REPLAYS = 11
# Several passes to a graph, so that the gap between replays is negligible.
PASSES_PER_GRAPH = 3


def seconds_per_call(calls: Sequence[Call], device: torch.device, synchronous: bool) -> float:
    """Each call has buffers of its own; they are taken in turn so that none stays in cache."""
    if device.type == "cuda":
        torch.cuda.synchronize()
        if not synchronous:
            return _graph_seconds(calls)
    return _host_seconds(calls)


def timed_build(build: Callable[[], Built]) -> tuple[Built, float]:
    """What `build` returns, and the milliseconds it takes."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        built = build()
        seconds.append(time.perf_counter() - start)
    return built, statistics.median(seconds) * 1e3


def allocated_bytes(call: Call, device: torch.device) -> int:
    """Memory that a warm call takes: from torch's allocator on a GPU, fresh pages on the CPU."""
    call()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    faults = []
    for _ in range(MIN_HOST_CALLS):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        call()
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return statistics.median_low(faults) * resource.getpagesize()


@contextmanager
def recycled_memory() -> Iterator[None]:
    """Keeps freed blocks in the process. A baseline with no `out=` would otherwise spend most of
    its time in page faults, which a better allocator than glibc's default avoids."""
    libc = ctypes.CDLL(None)
    trim_threshold, mmap_max = -1, -4  # malloc.h
    libc.mallopt(trim_threshold, -1)
    libc.mallopt(mmap_max, 0)
    try:
        yield
    finally:
        libc.mallopt(trim_threshold, 128 << 10)
        libc.mallopt(mmap_max, 65536)
        libc.malloc_trim(0)


def _host_seconds(calls: Sequence[Call]) -> float:
    for call in calls:
        call()
    seconds: list[float] = []
    turns = itertools.cycle(calls)
    deadline = time.perf_counter() + MIN_HOST_SECONDS
    while len(seconds) < MIN_HOST_CALLS or time.perf_counter() < deadline:
        call = next(turns)
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def _graph_seconds(calls: Sequence[Call]) -> float:
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    with torch.cuda.stream(stream):
        results = [call() for call in calls]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            for _ in range(PASSES_PER_GRAPH):
                # Results are held, or a call that allocates would get one cached block each time.
                for index, call in enumerate(calls):
                    results[index] = call()
        marks = []
        for _ in range(GRAPH_REPLAYS + 1):
            graph.replay()
            marks.append(stream.record_event(torch.cuda.Event(enable_timing=True)))  # type: ignore[no-untyped-call]
        stream.synchronize()
    milliseconds: float = statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks))
    return milliseconds / 1e3 / (PASSES_PER_GRAPH * len(calls))
