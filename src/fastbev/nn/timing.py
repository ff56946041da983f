"""Clocks: CUDA graph replay on a GPU, the host's clock elsewhere. All give the median."""

import ctypes
import itertools
import resource
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch.autograd import profiler

Call = Callable[[], Any]

Built = TypeVar("Built")

MIN_HOST_SECONDS = 0.5
MIN_HOST_CALLS = 5
GRAPH_REPLAYS = 11
# Several passes to a graph, so that the gap between replays is negligible.
PASSES_PER_GRAPH = 3


def seconds_per_call(calls: Sequence[Call], device: torch.device, synchronous: bool) -> float:
    """Each call has buffers of its own; they are taken in turn so that none stays in cache."""
    if device.type == "cuda":
        if not synchronous:
            return _graph_seconds(calls, device)
        torch.cuda.synchronize()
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
        return _peak_bytes(call, device)[1]
    faults = []
    for _ in range(MIN_HOST_CALLS):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        call()
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return statistics.median_low(faults) * resource.getpagesize()


def scratch_bytes(call: Callable[[], Sequence[torch.Tensor]], device: torch.device) -> int:
    """The most that a call holds from torch's allocator at once, beyond its results."""
    results, peak = _peak_bytes(call, device)
    return max(peak - sum(result.nbytes for result in results), 0)


def _peak_bytes(call: Callable[[], Built], device: torch.device) -> tuple[Built, int]:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        return call(), torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with profiler.profile(profile_memory=True) as profile:
        results = call()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return results, max(itertools.accumulate((event.nbytes() for event in changes), initial=0))


@contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    """A backward pass runs on its forward pass's stream, so it can be captured only from there."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        yield
    torch.cuda.synchronize()


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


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


@contextmanager
def captured(calls: Sequence[Call], device: torch.device) -> Iterator[Callable[[], Any]]:
    """Gives a function that queues PASSES_PER_GRAPH passes over the calls, and returns an event."""
    with on_capture_stream(device):
        stream = torch.cuda.current_stream()
        results = [call() for call in calls]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            for _ in range(PASSES_PER_GRAPH):
                # Results are held, or a call that allocates would get one cached block each time.
                for index, call in enumerate(calls):
                    results[index] = call()

        def replay() -> Any:
            graph.replay()
            return stream.record_event(torch.cuda.Event(enable_timing=True))  # type: ignore[no-untyped-call]

        yield replay


def _graph_seconds(calls: Sequence[Call], device: torch.device) -> float:
    with captured(calls, device) as replay:
        marks = [replay() for _ in range(GRAPH_REPLAYS + 1)]
    milliseconds: float = statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks))
    return milliseconds / 1e3 / (PASSES_PER_GRAPH * len(calls))
