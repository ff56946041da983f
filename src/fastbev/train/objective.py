"""A batch to its losses, as one module that DDP can wrap and torch.compile can trace."""

from collections.abc import Sequence

import torch
from torch import nn

from fastbev.nn.interface import Model
from fastbev.train.batches import Batch
from fastbev.train.replay import Tensors


class Objective(nn.Module):
    """`grid_index` chooses among a batch's targets. `settled` parts keep BatchNorm's statistics."""

    def __init__(
        self,
        model: Model,
        bfloat16: bool,
        grid_index: int = 0,
        settled: Sequence[nn.Module] = (),
        either_way: float = 0.0,
    ) -> None:
        super().__init__()
        self.model, self.mixed, self.grid_index = model, bfloat16, grid_index
        self._settled, self._either_way = tuple(settled), either_way

    def train(self, mode: bool = True) -> "Objective":
        super().train(mode)
        for part in self._settled:
            part.eval()
        return self

    def forward(self, batch: Batch) -> Tensors:
        device = batch.now.images.device.type
        # Lightning's own autocast would also round the poses and boxes that it is given.
        with torch.autocast(device, torch.bfloat16, self.mixed, cache_enabled=False):
            if batch.before is None:
                outputs = self.model(*batch.now)
            else:
                history = self.model.history_of(*batch.before)
                outputs = self.model(*batch.now, history, batch.now_from_before, batch.has_history)
        targets = batch.targets[self.grid_index]
        if self._either_way:
            least = torch.full_like(targets.observed, self._either_way, dtype=torch.float32)
            given = targets.either_way
            targets = targets._replace(either_way=least if given is None else least.maximum(given))
        return self.model.loss(outputs, targets)
