"""Lopsided models and scenes that run in milliseconds."""

import torch

from fastbev import Calibration, Rig, builtin_rig
from fastbev.nn.interface import Targets
from fastbev.nn.presets import PRESETS

RIG = Rig(builtin_rig().cameras[:2])
_COMMON = {
    "classes": ("car", "cone", "dog"),
    "rig": RIG,
    "input": {"width": 96, "height": 32},
    "backbone": {"widths": (8, 8, 16, 16), "blocks": (0, 1, 0, 0)},
    "grid": {"x": (-2, 22), "y": (-12, 6), "cells": 24},
    "detections": 12,
}
CONV = PRESETS["tiny"].updated(
    _COMMON
    | {
        "neck_width": 16,
        "project": {"channels": 8, "heights": (0, 1)},
        "splat": {"channels": 8, "bins": 24, "step": 1},
        "encoder": {"widths": (16, 24), "out_width": 32},
        "decoder": {"width": 16},
    }
)
_TRANSFORMER = {"cells": 12, "width": 16, "heads": 2, "feedforward_width": 16, "queries": 20}
REDUCED = PRESETS["bevformer"].updated(
    _COMMON | {"transformer": _TRANSFORMER | {"encoder_layers": 1, "decoder_layers": 2}}
)


def inputs(model, device="cpu"):
    """Two different samples."""
    shape = 2, len(model.rig), model.rig[0].height, model.rig[0].width, 3
    images = torch.randint(
        256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(1)
    )
    return images.to(device), Calibration.of(model.rig).to(device)


def motion(device="cpu"):
    moves = torch.eye(4).repeat(2, 1, 1)
    moves[:, :2, 3] = torch.tensor([[-2.3, 0.4], [-0.7, 0.0]])
    return moves.to(device)


def targets(device="cpu"):
    """Two objects are learned in each sample. The others are unobserved, off the grid or absent."""
    nan = float("nan")
    car, cone = [12.3, 1.2, 0.8, 4.4, 1.9, 1.6, 0.4, 3, -1], [8.1, -7.4, 0.4, 0.5, 0.4, 0.7, -2]
    dog, far = [16.8, -3.1, 0.5, 1, 0.5, 0.9, 2.5, -1, 0.5], [-40, 0, 1, 4, 2, 2, 0, 0, 0]
    boxes = torch.tensor([[car, [*cone, nan, nan], dog, [nan] * 9], [dog, far, car, [0] * 9]])
    classes = torch.tensor([[0, 1, 2, -1], [2, 0, 0, -1]])
    observed = torch.tensor([[True, True, False, True], [True, True, True, False]])
    segmentation = torch.zeros(2, 2, 18, 24, dtype=torch.uint8)
    segmentation[:, 0, 9:15], segmentation[:, 1, :, 10:13], segmentation[:, :, :2] = 1, 1, 255
    return Targets(*(each.to(device) for each in (boxes, classes, observed, segmentation)))
