"""Running a graph on a pipeline's stream, whether or not libfastbev is capturing it."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch

from fastbev.nn.deploy import true_float32
from fastbev.nn.timing import laps

FLAGS = threading.RLock()  # held while cuDNN's flags, which the whole process shares, are changed
_CALLS, _REPLAYS = 4, 4


class StreamRun:
    """Queues `work` on a stream. `rehearsal` does the same, but reads none of the real inputs."""

    def __init__(
        self, work: Callable[[], None], rehearsal: Callable[[], None], stream: torch.cuda.Stream
    ) -> None:
        self._work, self._stream = work, stream
        # A pipeline's capture keeps the addresses of temporaries, so nothing else may have them.
        self._pool = torch.cuda.MemPool()
        # cuBLAS has a workspace for each stream, so capture on the one that will run, if it can be.
        capturable = stream if stream.cuda_stream else side_stream(stream.device)
        with torch.cuda.stream(capturable):
            # Newer PyTorch frees that workspace when any graph of the stream goes. So drop one now:
            # the rehearsal then makes the workspace in our pool, where it outlasts other pipelines.
            captured(partial(torch.zeros, 1, device=stream.device)).reset()
            self._eagerly(rehearsal)
            with true_float32():
                self._graph = captured(work)
        capturable.synchronize()

    def __call__(self) -> None:
        with torch.cuda.stream(self._stream):
            if torch.cuda.is_current_stream_capturing():
                self._eagerly(self._work)
            else:
                self._graph.replay()

    def _eagerly(self, work: Callable[[], None]) -> None:
        with FLAGS, torch.cuda.use_mem_pool(self._pool), true_float32():
            work()


def untimed() -> AbstractContextManager[object]:
    """cuDNN keeps its first algorithm for a shape and flags, so untimed runs get other flags."""
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)


def stream_at(address: int, device: torch.device) -> torch.cuda.Stream:
    if address:
        return torch.cuda.ExternalStream(address, device)  # type: ignore[no-untyped-call]
    return torch.cuda.default_stream(device)


def side_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch hands out the same few streams again, so avoid the kind that callers take."""
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


def captured(work: Callable[[], object], calls: int = 1) -> torch.cuda.CUDAGraph:
    """On the current stream. Unlike `torch.cuda.graph`, it does not wait for the whole device."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        for _ in range(calls):
            work()
    finally:
        graph.capture_end()
    return graph


def microseconds(work: Callable[[], object]) -> float:
    """Of one call that has run before, without the host's share."""
    torch.cuda.empty_cache()  # or the memory of every graph timed so far would pile up
    replays = [captured(work, _CALLS).replay] * (_REPLAYS + 1)
    return min(laps(replays, on_device=True)) * 1e6 / _CALLS
