"""A lopsided BEVFormer that runs in milliseconds."""

import math

import numpy as np
import torch
from rigs import lopsided_rig

from fastbev.bench.bevformer import random_model
from fastbev.geometry import Rig, pose
from fastbev.nn.bevformer import Anchors, BEVFormerConfig, CanData, can_bus_vector
from fastbev.nn.preprocessing import Preprocessing
from fastbev.nn.resnet import ResNetConfig

CONFIG = BEVFormerConfig(
    classes=("car", "cone", "dog"),
    cameras=5,
    preprocessing=Preprocessing(scale=0.3),
    backbone=ResNetConfig(depth=18, width=8, stages=(1, 2, 3), deformable_stages=(3,)),
    extra_levels=1,
    rows=13,
    columns=9,
    x=(-8, 10),
    y=(-11, 15),
    z=(-2.5, 1),
    width=24,
    heads=3,
    feedforward_width=40,
    encoder_layers=2,
    decoder_layers=2,
    anchors=3,
    spatial_points=6,
    temporal_points=2,
    decoder_points=3,
    queries=11,
    detections=7,
    dropout=0,
)


def small_model(device="cpu", **changes):
    return random_model(CONFIG.replace(**changes), torch.Generator().manual_seed(1)).to(device)


def placed(x=0.0, y=0.0, yaw_deg=0.0):
    half = math.radians(yaw_deg) / 2
    return pose((x, y, 0), quaternion_wxyz=(math.cos(half), 0, 0, math.sin(half)))


def pictures(rig, seed=0):
    random = np.random.default_rng(seed)
    return {c.name: random.integers(256, size=(c.height, c.width, 3), dtype=np.uint8) for c in rig}


def two_rigs():
    rig = lopsided_rig()
    return [rig, Rig(reversed(rig)).map(lambda camera: camera.moved(placed(0.5, -0.3, 40)))]


def two_samples(device="cpu"):
    """Images, anchors, can_bus and history, all different between the samples."""
    anchors = Anchors.from_rigs(CONFIG, two_rigs(), device)
    can_bus = [
        can_bus_vector(placed(2, 1, 31), placed(0, 0, 14), CanData(velocity=(4, 0, 0))),
        can_bus_vector(placed(-1, 3, -100), placed(0, 1, -72)),
    ]
    generator = torch.Generator().manual_seed(2)
    images = torch.randn(2, 5, 3, *anchors.input_shape, generator=generator)
    history = torch.randn(2, CONFIG.width, CONFIG.rows, CONFIG.columns, generator=generator)
    can_bus = torch.tensor(np.array(can_bus), dtype=torch.float32)
    return images.to(device), anchors, can_bus.to(device), history.to(device)
