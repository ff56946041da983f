"""A model's forward pass as CUDA graphs, since launching its kernels takes longer than they do."""

from collections.abc import Callable, Mapping
from threading import Lock
from typing import NamedTuple

import torch
from torch import Tensor

Outputs = Mapping[str, Tensor]

# Other models may wait for the device, or keep tensors in caches that free them under a graph.
MODEL_TYPES = ("detr", "dinov2")

_MOST_SHAPES = 16  # further ones, which dropped cameras and other rigs bring, run as they are
_LOCK = Lock()  # a capture waits for the whole device, which no other capture allows


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: Tensor
    outputs: Outputs


class Graphs:
    """One for each shape of batch. They share their memory, so all callers use one stream."""

    def __init__(self, forward: Callable[[Tensor], Outputs]) -> None:
        self._forward, self._pool = forward, torch.cuda.graph_pool_handle()
        self._graphs: dict[torch.Size, _Graph] = {}

    def __call__(self, batch: Tensor) -> Outputs:
        with _LOCK, torch.cuda.device(batch.device), torch.inference_mode():
            if batch.shape not in self._graphs:
                if len(self._graphs) == _MOST_SHAPES:
                    return self._forward(batch)
                self._graphs[batch.shape] = self._captured(batch.clone())
            graph, own, outputs = self._graphs[batch.shape]
            own.copy_(batch)
            graph.replay()
            return {name: value.clone() for name, value in outputs.items()}

    def _captured(self, batch: Tensor) -> _Graph:
        self._forward(batch)  # libraries choose their kernels on the first call
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            outputs = self._forward(batch)
        return _Graph(graph, batch, outputs)
