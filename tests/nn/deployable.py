"""Toy models whose every weight and statistic matters, in each configuration that deploys."""

import torch
from nn import toy
from torch import nn

from fastbev.nn.models import build_model

RIG = toy.RIG.map(lambda camera: camera.resize(240, 135))

VARIANTS = {
    "both_views": {},
    "project_alone": {
        "splat": None,
        "project": {"fine": False},
        "decoder": {"multi_branch": False},
    },
    "splat_alone": {"project": None, "splat": {"supervised": False}, "encoder": {"widths": (16,)}},
    "bare": {
        "history_seconds": 0,
        "map_classes": (),
        "input": {"order": "bgr"},
        "decoder": {"upsample": False, "separate_centreness": False, "spatial_mask": False},
    },
    "odd_levels": {
        "encoder": {"widths": (16, 24, 24, 32)},
        "decoder": {"activation": "relu", "rich_segmentation": True, "grouped_supervision": True},
    },
    "resnet": {"backbone": {"name": "resnet18"}, "splat": None},
    "custom": {},
}


class OwnBackbone(nn.Module):
    """It picks layers by their place, calls one twice, and has some that cannot be fused."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU()),
            *(nn.Conv2d(8, 8, 3, padding=2, dilation=2), nn.BatchNorm2d(8), nn.SiLU()),
            *(nn.Conv2d(8, 8, 3, padding=1, padding_mode="replicate"), nn.BatchNorm2d(8)),
        )
        self.halve = nn.Conv2d(8, 8, 3, 2, 1)

    def forward(self, images):
        maps = [self.layers[3:](self.layers[:3](images))]
        for _ in range(3):
            maps.append(self.halve(maps[-1]))
        return maps


def model_of(variant="both_views", seed=0):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        config = toy.CONV.updated(VARIANTS[variant] | {"rig": RIG})
        model = build_model(config, OwnBackbone() if variant == "custom" else None).eval()
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
            elif isinstance(module, nn.BatchNorm2d):
                module.weight.uniform_(0.7, 1.5), module.bias.normal_(0.05, 0.1)
                module.running_mean.normal_(0, 0.1), module.running_var.uniform_(0.6, 1.4)
        if model.decoder.mask is not None:
            model.decoder.mask.uniform_(0.5, 1.5)
    return model


def distance(found, expected):
    return float((found.float().cpu() - expected.float().cpu()).norm() / expected.float().norm())
