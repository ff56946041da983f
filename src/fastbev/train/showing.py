"""What a model finds along a drive, as it is drawn."""

from collections.abc import Iterator

import numpy as np
import torch

from fastbev import data
from fastbev.draw.drive import Findings
from fastbev.geometry import Grid
from fastbev.nn.interface import Model
from fastbev.train.following import Follower
from fastbev.train.scoring import moment_of

LEAST_SCORE = 0.3


def findings(
    model: Model, drive: data.Dataset, device: torch.device, grid: Grid
) -> Iterator[Findings]:
    """For each frame, the boxes that the model is fairly sure of, and its map on `grid`."""
    follower = Follower(model)
    rows, columns, inside = model.grid.cell_of(grid.points()[0, ..., :2])
    for index in range(len(drive)):
        found = follower(moment_of(model, drive[index], device))
        sure = found.scores[0] >= LEAST_SCORE
        road = np.where(inside, found.segmentation[0][:, rows, columns], False)
        yield Findings(found.boxes[0, sure], found.classes[0, sure], model.classes, road)
