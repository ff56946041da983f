"""The three graphs of a convolutional model."""

import torch
from torch import Tensor, nn

from fastbev.nn import views
from fastbev.nn.bev_encoder import BEVEncoder, position_channels
from fastbev.nn.conv_model import ConvModel
from fastbev.nn.deploy.folding import folded
from fastbev.nn.deploy.parts import pixels, planes
from fastbev.nn.deploy.units import Fixed, Summed, Unit
from fastbev.nn.rays import Rays
from fastbev.nn.slim_heads import SlimHeads


class ImageGraph(nn.Module):
    """Images, and a splat's rays, to what the view transforms read."""

    def __init__(self, model: ConvModel) -> None:
        super().__init__()
        self.backbone, self.neck = folded(model.backbone), folded(model.neck)
        self.project = None if model.project is None else folded(model.project.reduce)
        self.splat = None if model.splat is None else _Lift(model.splat)

    def forward(self, images: Tensor, *rays: Tensor) -> tuple[Tensor, ...]:
        coarse, fine = self.neck(self.backbone(planes(images)))
        projected = () if self.project is None else (pixels(self.project(fine)),)
        return projected if self.splat is None else (*projected, *self.splat(coarse, *rays))


class _Lift(nn.Module):
    """A splat's context and depth weights. Rays and depths stay float32."""

    def __init__(self, splat: views.SplatView) -> None:
        super().__init__()
        mix, width = folded(splat.mix), splat.in_channels
        self.mix = Summed(mix, [mix.weight[:, width:], mix.weight[:, :width]])
        self.context, self.depths = folded(splat.context), splat.depths
        self.from_size, self.turn = splat.from_size, splat.turn and views.TurnedHeadings()
        guess, used = folded(splat.guess), splat.depth_values + 1  # the classes are only trained
        self.guess = Unit(guess, guess.weight[:used], guess.bias[:used])

    def forward(
        self, features: Tensor, directions: Tensor, origins: Tensor, spacing: Tensor
    ) -> tuple[Tensor, Tensor]:
        rays = Rays(origins, directions, spacing[..., 0])
        slopes = views.ground_along(rays)
        mixed = self.mix(planes(views.cues_of(rays, slopes).to(features.dtype)), features)
        guess = pixels(self.guess(mixed)).float()
        depths = views.depth_vector(self.depths, features.device)
        logits = views.depth_logits(guess, slopes, depths, rays.spacing if self.from_size else None)
        weights = views.depth_weights(logits, guess[..., -1:], depths)
        context = self.context(mixed)
        if self.turn is not None:
            context = self.turn(context, directions)
        return pixels(context), weights.to(features.dtype)


class EncoderGraph(nn.Module):
    """The views, then any recalled history, to `bev` and any new history."""

    def __init__(self, encoder: BEVEncoder, view_widths: list[int]) -> None:
        super().__init__()
        self.views, self.takes_history = len(view_widths), encoder.takes_history
        self.body = body = folded(encoder)
        stem, fuse, body.stem, body.fuse = body.stem, body.fuse[0], None, body.fuse[1:]
        self.stem = Summed(stem, stem.weight.split(view_widths, dim=1))
        position = position_channels(encoder.grid, torch.device("cpu")).to(fuse.weight.device)
        first, second = stem.out_channels, stem.out_channels + position.shape[1]
        now, place, before = fuse.weight.tensor_split([first, second], dim=1)
        self.position = Fixed(Unit(fuse, place, None), position)
        self.fuse = Summed(fuse, [before, now] if self.takes_history else [now])

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        maps = [planes(each) for each in inputs]
        now = self.stem(*maps[: self.views])
        fused = self.fuse(*maps[self.views :], now, total=self.position())
        bev = pixels(self.body.across_scales(self.body.fuse(fused)))
        return (bev, pixels(now)) if self.takes_history else (bev,)


class HeadsGraph(nn.Module):
    """`bev` to float32 `maps`, and `segmentation` if there are map classes."""

    def __init__(self, model: SlimHeads) -> None:
        super().__init__()
        self.decoder, self.detection = folded(model.decoder), folded(model.detection)
        self.segmentation = None if model.segmentation is None else folded(model.segmentation)

    def forward(self, bev: Tensor) -> tuple[Tensor, ...]:
        features = self.decoder(planes(bev))
        results = [self.detection(features.detection)]
        if self.segmentation is not None:
            results.append(self.segmentation(features.segmentation))
        return tuple(pixels(each).float() for each in results)
