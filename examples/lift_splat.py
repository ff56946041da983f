"""A small Lift-Splat-Shoot, written as its authors would, but for the one call of `lss_pool`.

    fastbev export examples/lift_splat.py:build -o lss.bev
    fastbev export examples/lift_splat.py:build -o lss.bev --precision int8 --data simulator

Its weights are random: load your own in `build`.
"""

import torch
from torch import nn

import fastbev
from fastbev.compat import lss_pool

STRIDE = 8


def block(inputs, outputs, stride=1):
    conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class LiftSplat(nn.Module):
    def __init__(self, width, height, channels=16):
        super().__init__()
        depths = torch.arange(2.0, 26.0, 1.5)
        u = torch.linspace(0, width - 1, width // STRIDE)
        v = torch.linspace(0, height - 1, height // STRIDE)
        d, v, u = torch.meshgrid(depths, v, u, indexing="ij")
        self.register_buffer("frustum", torch.stack([u * d, v * d, d], dim=-1))
        self.register_buffer("dx", torch.tensor([1.0, 1.0, 20.0]))
        self.register_buffer("bx", torch.tensor([-19.5, -15.5, 0.0]))
        self.nx, self.sizes = (40, 32, 1), [len(depths), channels]
        self.trunk = nn.Sequential(block(3, 16, 2), block(16, 24, 2), block(24, 32, 2))
        self.depthnet = nn.Conv2d(32, sum(self.sizes), 1)
        self.down = nn.Sequential(block(channels, 32, 2), block(32, 32))
        self.up = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
        self.head = nn.Sequential(block(32 + channels, 32), nn.Conv2d(32, 2, 1))

    def get_geometry(self, calibration):
        """It depends on the calibration alone, so a pipeline works it out when that changes."""
        rots, trans = calibration.matrices[..., :3], calibration.matrices[..., 3]
        intrins = rots.new_zeros(rots.shape)
        intrins[..., :2, :] = calibration.intrinsics
        intrins[..., 2, 2] = 1
        combine = rots.matmul(torch.inverse(intrins))[:, :, None, None, None]
        return combine.matmul(self.frustum[..., None]).squeeze(-1) + trans[:, :, None, None, None]

    def forward(self, images, calibration):
        maps = self.depthnet(self.trunk(images.flatten(0, 1))).unflatten(0, images.shape[:2])
        logits, features = maps.split(self.sizes, dim=2)
        points = self.get_geometry(calibration)
        bev = lss_pool(features, logits.softmax(2), points, self.dx, self.bx, self.nx)
        return {"vehicles": self.head(torch.cat([bev, self.up(self.down(bev))], dim=1))}


def build():
    """The module, and options of `fastbev.export.export_module`."""
    torch.manual_seed(0)
    return LiftSplat(176, 64), {"rig": fastbev.builtin_rig(), "input_size": (176, 64)}
