"""What a family of workloads hands to the runner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fastbev.bench.accuracy import Reference, Tolerance
from fastbev.bench.targets import Target

Call = Callable[[], Any]
Layout = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Form:
    """One way to compute a workload. A method's figure is that of its fastest right form."""

    method: str
    label: str
    # Given an input, does all that can be done ahead and returns the call to time.
    bind: Callable[[torch.Tensor], Call]
    # Arranges that call's result like the reference. Not timed.
    arrange: Callable[[Any], torch.Tensor]
    tolerance: Tolerance
    # A call that waits for the device cannot be captured, so the host's clock times it.
    synchronous: bool = False
    # A baseline gets its best allocator, unless it is to show what users see without one.
    default_malloc: bool = False


@dataclass(frozen=True)
class Case:
    """A workload made ready on one device."""

    description: str
    draw: Callable[[torch.Generator], torch.Tensor]
    reference: Callable[[torch.Tensor], Reference]
    floor_bytes: int
    build_ms: float
    ours: Sequence[Form]
    baselines: Sequence[Form]
    targets: Sequence[Target]


@dataclass(frozen=True)
class Workload:
    name: str
    prepare: Callable[[torch.device], Case]
    # Where it runs when no workload is named. By name it runs anywhere.
    default_on: tuple[str, ...] = ("cpu", "cuda")


def noise(shape: Sequence[int], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Uniform over [-1, 1), or over all bytes."""
    values = torch.empty(tuple(shape), dtype=dtype, device=generator.device)
    if dtype == torch.uint8:
        return values.random_(generator=generator)
    return values.uniform_(-1, 1, generator=generator)


def planar(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous()


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    """The same (..., C, H, W) values, stored with C innermost."""
    return tensor.movedim(-3, -1).contiguous().movedim(-1, -3)


def poisoned(shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """An output in which any element left unwritten fails the check."""
    return like.new_full(tuple(shape), torch.nan if like.is_floating_point() else 255)
