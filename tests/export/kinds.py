"""A small model of each kind that exports, with weights that make every input matter."""

import torch
from nn.small import small_model
from nn.toy import CONV, REDUCED
from rigs import lopsided_rig
from torch import nn

from fastbev import Rig
from fastbev.nn.bevformer.wrappers import ImportedBEVFormer, ReducedBEVFormer
from fastbev.nn.conv_model import ConvModel
from fastbev.nn.preprocessing import Preprocessing
from fastbev.nn.resnet import ResNetConfig

_ONE_LAYER = {"encoder_layers": 1, "decoder_layers": 1}


def imported(**changes):
    """Four levels and a deformable stage, on every kind of lens."""
    rig = lopsided_rig().map(lambda camera: camera.resize(200, 120))
    return ImportedBEVFormer(small_model(**changes)).eval(), Rig(rig.cameras)


def imported_like_small():
    """The other revision, one level, Caffe's channels and a pivot that is off the lidar."""
    return imported(
        revision="rev2023",
        backbone=ResNetConfig(depth=18, width=8, stages=(2,)),
        preprocessing=Preprocessing(order="bgr", mean=(103, 116, 124), std=(1, 1, 1), scale=0.4),
        extra_levels=0,
        pivot=(6, 4),
        **_ONE_LAYER,
    )


def reduced(**changes):
    return stirred(lambda: ReducedBEVFormer(REDUCED.updated(changes)))


def conv(**changes):
    return stirred(lambda: ConvModel(CONV.updated(changes)))


def stirred(build):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(3)
        model = build().eval()
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, a=0.5)
            elif isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=module.in_features**-0.5)
        for name, weight in model.named_parameters():
            if name == "decoder.mask":
                weight.uniform_(0.5, 1.5)
    return model, model.config.rig.build().map(lambda camera: camera.resize(192, 108))
