"""Measuring time and memory: by CUDA graph replay on a GPU, and by the host's clock elsewhere."""

import ctypes
import itertools
import resource
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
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


def laps(calls: Iterable[Call], on_device: bool = False) -> list[float]:
    """The seconds that each call takes, by the host's clock or on the current CUDA stream.

    On the device the first call only starts the clock, and has no lap: the stream was idle.
    """
    if on_device:
        marks = list(map(marked, calls))
        marks[-1].synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(marks)]
    seconds = []
    for call in calls:
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds


def marked(call: Call) -> Any:
    """Makes the call, and gives the event that follows it on the current stream."""
    call()
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))  # type: ignore[no-untyped-call]


def seconds_per_call(calls: Sequence[Call], device: torch.device, synchronous: bool) -> float:
    """The median. Each call has buffers of its own, and they take turns, so none stays in cache."""
    if device.type == "cuda" and not synchronous:
        with captured(calls, device) as replay:
            seconds = laps([replay] * (GRAPH_REPLAYS + 1), on_device=True)
        return statistics.median(seconds) / (PASSES_PER_GRAPH * len(calls))
    if device.type == "cuda":
        torch.cuda.synchronize()
    laps(calls)
    turns, seconds = itertools.cycle(calls), []
    deadline = time.perf_counter() + MIN_HOST_SECONDS
    while len(seconds) < MIN_HOST_CALLS or time.perf_counter() < deadline:
        seconds += laps([next(turns)])
    return statistics.median(seconds)


def stage_milliseconds(
    stages: Sequence[Call], frames: int, graphs_on: torch.device | None = None
) -> list[list[float]]:
    """Of each stage in each frame after a warm-up. With a GPU, each stage is a CUDA graph."""
    if graphs_on is None:
        seconds = laps([*stages] * (1 + frames))
    else:
        with on_capture_stream(graphs_on):
            laps(stages)
            replays = [_graph_of(stage).replay for stage in stages]
            seconds = laps(replays * (1 + frames), on_device=True)
    kept = [1e3 * each for each in seconds[-frames * len(stages) :]]
    return [kept[start : start + len(stages)] for start in range(0, len(kept), len(stages))]


def timed_build(build: Callable[[], Built]) -> tuple[Built, float]:
    """What `build` returns, and the milliseconds it takes."""
    built: list[Built] = []
    seconds = laps([lambda: built.append(build())] * 3)
    return built[-1], statistics.median(seconds) * 1e3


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
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        yield
    torch.cuda.synchronize()


@cache
def _capture_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)  # type: ignore[no-untyped-call]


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


@contextmanager
def captured(calls: Sequence[Call], device: torch.device) -> Iterator[Call]:
    """Gives a function that queues PASSES_PER_GRAPH passes over the calls."""

    def passes() -> None:
        # Results are held, or a call that allocates would get one cached block each time.
        for index, call in [*enumerate(calls)] * PASSES_PER_GRAPH:
            results[index] = call()

    with on_capture_stream(device):
        results = [call() for call in calls]
        yield _graph_of(passes).replay


def _graph_of(call: Call) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        call()
    return graph
