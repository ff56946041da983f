"""Measuring time and memory, and what each stage of a model costs against a budget.

Times are by CUDA graph replay on a GPU, and by the host's clock elsewhere.
"""

import copy
import ctypes
import itertools
import math
import resource
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import profiler
from torch.utils.flop_counter import FlopCounterMode

from fastbev.geometry import checks
from fastbev.nn.interface import Model
from fastbev.nn.layers import recorded
from fastbev.nn.segmentation import SegmentationHead
from fastbev.ops import Calibration

Call = Callable[[], Any]

Built = TypeVar("Built")

MIN_HOST_SECONDS = 0.5
MIN_HOST_CALLS = 5
GRAPH_REPLAYS = 11
# Several passes to a graph, so that the gap between replays is negligible.
PASSES_PER_GRAPH = 3

MAX_BATCH = 64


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


class Meters(NamedTuple):
    """How to measure a call on the model's device."""

    seconds: Callable[[Call], float]
    peak_bytes: Callable[[Call], int]


@dataclass(frozen=True)
class StageCost:
    name: str
    parameters: int
    multiply_adds: int  # for one frame, in convolutions, matrix products and attention
    milliseconds: float  # for the batch
    peak_bytes: int  # beyond the weights and the inputs


@dataclass(frozen=True)
class Budget:
    milliseconds: float = 33.0
    tops: float = 30.0

    def __post_init__(self) -> None:
        checks.positive("the budget's milliseconds", self.milliseconds)
        checks.positive("the budget's TOPS", self.tops)


@dataclass(frozen=True)
class Folding:
    before: StageCost
    after: StageCost
    speedup: float
    largest_change: float  # in a logit, from `folding_change`


@dataclass(frozen=True)
class Profile:
    device: str
    dtype: str
    batch: int
    stages: list[StageCost]
    total: StageCost  # of the whole frame, measured as one call
    budget: Budget
    tops: float  # needed to do a frame in the budget's time
    within_time: bool
    within_tops: bool
    folding: Folding | None  # of the segmentation head, where it has branches to merge


@torch.no_grad()
def profile_model(
    model: Model, meters: Meters, batch: int = 1, budget: Budget | None = None
) -> Profile:
    """Measures the folded model, on its device and in its type, on a frame that has a history."""
    budget, batch = budget or Budget(), checks.whole("batch", batch, 1, MAX_BATCH)
    folded, like = model.fold().requires_grad_(False), next(model.parameters())
    frame = _frame(folded, batch, like.device)
    with recorded(stages := folded.stages()) as calls:
        outputs = folded(*frame)

    def cost(name: str, owner: nn.Module | None, call: Call) -> StageCost:
        parameters = sum(each.numel() for each in owner.parameters()) if owner is not None else 0
        work, milliseconds = multiply_adds(call) // batch, 1e3 * meters.seconds(call)
        return StageCost(name, parameters, work, milliseconds, meters.peak_bytes(call))

    costs = {n: cost(n, stages[n], partial(stages[n], *c.arguments)) for n, c in calls.items()}
    costs["decode"] = cost("decode", None, partial(folded.decode, outputs))
    total = cost("total", folded, lambda: folded.decode(folded(*frame)))

    folding = None
    if folded.config != model.config and "segmentation" in calls:
        head, inputs = Model.fold(model).stages()["segmentation"], calls["segmentation"].arguments
        before, after = cost("segmentation", head, partial(head, *inputs)), costs["segmentation"]
        assert isinstance(head, SegmentationHead)
        change = folding_change(head, inputs[0][:1])
        folding = Folding(before, after, before.milliseconds / after.milliseconds, change)
    tops = 2 * total.multiply_adds / (budget.milliseconds * 1e9)
    return Profile(
        device=like.device.type,
        dtype=str(like.dtype).removeprefix("torch."),
        batch=batch,
        stages=list(costs.values()),
        total=total,
        budget=budget,
        tops=tops,
        within_time=total.milliseconds <= budget.milliseconds,
        within_tops=tops <= budget.tops,
        folding=folding,
    )


@torch.no_grad()
def folding_change(head: SegmentationHead, features: Tensor) -> float:
    """The most that folding moves a logit, with the head's own weights and with random ones.

    An untrained head gives nearly constant logits, which would hide any mistake. It is measured in
    float32 on the CPU, since a GPU may round convolutions to TF32.
    """
    own, features = copy.deepcopy(head).to("cpu", torch.float32).eval(), features.cpu().float()
    lively, generator = copy.deepcopy(own), torch.Generator().manual_seed(0)
    for name, tensor in lively.state_dict().items():
        if tensor.ndim == 4:
            tensor.normal_(0, tensor[0].numel() ** -0.5, generator=generator)
        elif name.endswith(("weight", "running_var")):
            tensor.uniform_(0.5, 1.5, generator=generator)
        elif tensor.is_floating_point():
            tensor.normal_(generator=generator)
    cases = (own, features), (lively, torch.randn(features.shape, generator=generator))
    changes = [(each(maps) - each.fold()(maps)).abs().max() for each, maps in cases]
    return torch.stack(changes).max().item()


def multiply_adds(call: Call) -> int:
    """Those of the call's convolutions, matrix products and attention. Sampling is left out."""
    attention = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_operations}
    with FlopCounterMode(display=False, custom_mapping=attention) as counter:
        call()
    return int(counter.get_total_flops()) // 2


def _attention_operations(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    return int(2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]))


def _frame(
    model: Model, batch: int, device: torch.device
) -> tuple[Tensor, Calibration, Tensor, Tensor]:
    shape = batch, len(model.rig), model.rig[0].height, model.rig[0].width, 3
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, shape, dtype=torch.uint8, generator=generator).to(device)
    calibration, motion = Calibration.of(model.rig).to(device), torch.eye(4).repeat(batch, 1, 1)
    motion[:, 0, 3] = -4.1
    return images, calibration, model.history_of(images, calibration), motion.to(device)
