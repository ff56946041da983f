"""Running one step again and again on new inputs, as a CUDA graph where that is wanted."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastbev.errors import Error

Tensors = dict[str, Tensor]

# Compiling, tuning and allocating all happen in these, which are real steps.
_STEPS_BEFORE_CAPTURE = 2


def new_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class Replay:
    """Calls `step` with host tensors moved to the device, staying at most one step ahead of it.

    In a graph, inputs keep their shapes, and each result is overwritten by the next call.
    """

    def __init__(
        self, step: Callable[[Tensors], Tensors], device: torch.device, graph: bool
    ) -> None:
        self._step, self._device = step, device
        self._stream = new_stream(device) if graph and device.type == "cuda" else None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._previous: torch.cuda.Event | None = None
        self._inputs: Tensors = {}
        self._results: Tensors = {}
        self._calls = 0

    @property
    def warm(self) -> bool:
        """Whether the next step will take only the usual time."""
        return self._calls > (_STEPS_BEFORE_CAPTURE if self._device.type == "cuda" else 0)

    def __call__(self, inputs: Tensors) -> Tensors:
        self._calls += 1
        if self._device.type != "cuda":
            return self._step(inputs)
        pinned = {name: tensor.pin_memory() for name, tensor in inputs.items()}
        if self._stream is None:
            moved = {name: t.to(self._device, non_blocking=True) for name, t in pinned.items()}
            self._results = self._step(moved)
        else:
            self._upload(pinned)
            self._run(self._stream)
        if self._previous is not None:
            self._previous.synchronize()  # so that the host's clock measures the device's work
        self._previous = torch.cuda.current_stream().record_event()
        return self._results

    def _upload(self, inputs: Tensors) -> None:
        if not self._inputs:
            self._inputs = {k: torch.empty_like(t, device=self._device) for k, t in inputs.items()}
        if _shapes(inputs) != _shapes(self._inputs):
            raise Error("the batches differ in shape: set machine.cuda_graph to false")
        for name, tensor in inputs.items():
            self._inputs[name].copy_(tensor, non_blocking=True)

    def _run(self, stream: torch.cuda.Stream) -> None:
        if self._calls <= _STEPS_BEFORE_CAPTURE:
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                self._results = self._step(self._inputs)
            torch.cuda.synchronize()
            return
        if self._graph is None:
            graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    self._results = self._step(self._inputs)
            except RuntimeError as error:
                advice = "the step cannot be captured: set machine.cuda_graph to false"
                raise RuntimeError(advice) from error
            self._graph = graph
        self._graph.replay()


def _shapes(tensors: Tensors) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
