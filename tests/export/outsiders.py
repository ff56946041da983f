"""Models as their own authors would write them, knowing nothing of how fastbev exports."""

import runpy
from pathlib import Path

import torch
from nn import toy
from torch import nn
from torch.nn import functional

import fastbev
from fastbev import compat

EXAMPLE = Path(__file__).parents[2] / "examples" / "lift_splat.py"
LiftSplat, block = map(runpy.run_path(str(EXAMPLE)).get, ("LiftSplat", "block"))
RIG, SIZE = toy.RIG.map(lambda camera: camera.resize(192, 108)), (96, 48)
GRID = fastbev.Grid((-6, 14), (-5, 11), 1, (0, 1))


def feature_projections(calibration, stride):
    poses = calibration.matrices
    last = poses.new_tensor([0, 0, 0, 1]).expand(*poses.shape[:2], 1, 4)
    camera_from_ego = torch.linalg.inv(torch.cat([poses, last], dim=2))[:, :, :3]
    lens = torch.cat([calibration.intrinsics / stride, last[..., 1:]], dim=2)
    return lens @ camera_from_ego


class Cameras(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(block(3, 8, 2), block(8, 8, 2))
        self.register_buffer("points", torch.tensor(GRID.points()).float())

    def features(self, images):
        return self.encoder(images.flatten(0, 1)).unflatten(0, images.shape[:2])


class SimpleBEV(Cameras):
    def __init__(self):
        super().__init__()
        self.compressor = nn.Sequential(
            nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.InstanceNorm2d(16), nn.GELU()
        )
        self.segmentation, self.offset = nn.Conv2d(16, 1, 1), nn.Conv2d(16, 2, 1)

    def forward(self, images, calibration):
        projection = feature_projections(calibration, 4)
        volume = compat.simple_bev_lift(self.features(images), self.points, projection)
        bev = self.compressor(volume.flatten(1, 2))
        return {"seg": self.segmentation(bev).sigmoid(), "Centre offset": self.offset(bev)}


class Lanes(nn.Module):
    """timm's backbone, with squeeze-and-excitation and hard swish, and no view from above."""

    def __init__(self):
        import timm

        super().__init__()
        self.backbone = timm.create_model(
            "mobilenetv3_small_050", features_only=True, out_indices=(2,)
        )
        self.reduce = nn.Conv2d(self.backbone.feature_info.channels()[0], 4, 1)
        self.rows = nn.Linear(4 * 3 * 4, 2 * 5 * 7)

    def forward(self, images):
        maps = functional.adaptive_avg_pool2d(self.reduce(self.backbone(images[0])[0]), (3, 4))
        return {"lanes": self.rows(maps.flatten(1)).view(-1, 2, 5, 7).softmax(-1)}


class Remembering(Cameras):
    """A gated memory of the ground, which starts as the first view."""

    def __init__(self):
        super().__init__()
        self.view, self.gate = block(16, 8), nn.Conv2d(16, 8, 3, padding=1)
        self.head = nn.ConvTranspose2d(8, 3, 2, 2)

    def forward(self, images, calibration, history=None, now_from_before=None):
        now = self.view(fastbev.project(self.features(images), fastbev.LivePlan(calibration, GRID)))
        before = now if history is None else fastbev.warp(history, GRID, now_from_before)
        gate = self.gate(torch.cat([now, before], dim=1)).sigmoid()
        state = gate * now + (1 - gate) * before
        return {"occupancy": self.head(state), "history": state}


class FastBEV(Cameras):
    def __init__(self, mean):
        super().__init__()
        self.mean, self.head = mean, nn.Conv2d(16, 3, 3)

    def forward(self, images, calibration):
        projection, points = feature_projections(calibration, 4)[0], self.points.permute(3, 2, 1, 0)
        volume = compat.fast_bev_backproject(
            self.features(images)[0], points, projection, self.mean
        )
        return {"bev": self.head(volume.permute(3, 0, 1, 2).flatten(0, 1)[None])}


class FixedPlans(Cameras):
    def __init__(self):
        super().__init__()
        cameras = RIG.map(lambda camera: camera.resize(96, 54).crop(0, 6, *SIZE))
        self.plan = fastbev.Plan.build(cameras, GRID, (12, 24))
        self.frustum = fastbev.SplatPlan.build(cameras, GRID, (12, 24), range(1, 9))

    def forward(self, images):
        features = self.features(images)
        splatted = fastbev.splat(features, features.softmax(2), self.frustum)
        return {"projected": fastbev.project(features, self.plan), "splatted": splatted}


class Attending(Cameras):
    def __init__(self):
        super().__init__()
        self.queries, self.guess = nn.Parameter(torch.randn(1, 5, 8)), nn.Linear(8, 2 * 3 * 3)
        self.decoder = nn.TransformerDecoderLayer(8, 2, 16, batch_first=True)

    def forward(self, images):
        maps = self.features(images)[:, 0]
        tokens = maps.flatten(2).transpose(1, 2)
        guess = self.guess(self.decoder(self.queries, tokens)).view(1, 5, 2, 1, 3, 3).sigmoid()
        values = tokens.reshape(1, -1, 2, 4)
        read = compat.ms_deform_attn(values, [maps.shape[2:]], None, guess[..., :2], guess[..., 2])
        moved = compat.grid_sample(maps, guess[:, :, 0, 0, :, :2], padding_mode="border")
        return {"read": read, "moved": moved}


class Recurrent(Cameras):
    """Its history is no map, and it cannot take None for it."""

    def forward(self, images, history):
        state = 0.5 * history + self.features(images).mean((1, 3, 4))
        return {"history": state, "state": state.tanh()}


MODELS = {
    "lift_splat": lambda: LiftSplat(*SIZE),
    "simple_bev": SimpleBEV,
    "lanes": Lanes,
    "history": Remembering,
}
OTHERS = {
    "fast_bev": lambda: FastBEV(False),
    "fast_bev_mean": lambda: FastBEV(True),
    "fixed_plans": FixedPlans,
    "attention": Attending,
    "recurrent": Recurrent,
}


@torch.no_grad()
def made(name):
    """With weights and statistics that all matter."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = (MODELS | OTHERS)[name]().eval()
        for part in module.modules():
            if isinstance(part, nn.Conv2d):
                nn.init.kaiming_normal_(part.weight, a=0.7)
            elif isinstance(part, nn.BatchNorm2d):
                part.weight.uniform_(0.7, 1.3), part.bias.normal_(0.05, 0.1)
                part.running_mean.normal_(0, 0.1), part.running_var.uniform_(0.7, 1.3)
    return module
