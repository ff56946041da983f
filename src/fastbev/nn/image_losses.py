"""Supervision in the images, made from the boxes and the calibration alone."""

import torch
from torch import Tensor
from torch.nn import functional

from fastbev.nn.interface import Targets
from fastbev.nn.rays import Rays
from fastbev.nn.views import PixelGuesses, depth_vector

_MARGIN = 0.75  # feature pixels round a box, so that the smallest object covers one
_FULL_WEIGHT_AREA = 4.0  # feature pixels; a larger object's pixels share this much weight
_OBJECT_WEIGHT, _DEPTH_WEIGHT = 1.0, 0.4


def image_losses(
    guesses: PixelGuesses, depths: tuple[float, ...], targets: Targets
) -> dict[str, Tensor]:
    """Teaches a SplatView with evenly spaced depths each pixel's object and its centre's depth."""
    closeness, depth, weight, classes = pixel_targets(guesses.rays, targets)
    count = (closeness * weight).sum().clamp(min=1)

    channel = torch.arange(-1, guesses.objects.shape[-1] - 1, device=depth.device)
    wanted = closeness[..., None] * ((channel < 0) | (channel == classes[..., None]))
    surprise = functional.binary_cross_entropy_with_logits(
        guesses.objects, wanted, reduction="none"
    )
    focal = surprise * (guesses.objects.sigmoid() - wanted).square() * weight[..., None]

    step = (depths[-1] - depths[0]) / (len(depths) - 1)
    shares = (1 - (depth_vector(depths, depth.device) - depth[..., None]).abs() / step).relu()
    entropy = -(shares * guesses.depth.log_softmax(-1)).sum(-1)
    return {
        "image_objects": _OBJECT_WEIGHT * focal.sum() / count,
        "image_depth": _DEPTH_WEIGHT * (entropy * closeness * weight).sum() / count,
    }


@torch.no_grad()
def pixel_targets(rays: Rays, targets: Targets) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(B, N, h, w) each: closeness to an object's middle (0 for none), depth, weight and class.

    A box is taken as an upright board through its centre that faces the camera. The nearest wins.
    """
    usable = (targets.classes >= 0) & targets.observed & targets.boxes[..., :7].isfinite().all(-1)
    boxes = torch.where(usable[..., None], targets.boxes[..., :7].float(), 1)[:, None, None, None]
    x, y, z = (boxes[..., :3] - rays.origins[..., None, :]).unbind(-1)
    length, width, height, yaw = boxes[..., 3:].unbind(-1)
    turn = yaw - y.atan2(x)
    half_width = (length * turn.sin().abs() + width * turn.cos().abs()) / 2

    along_x, along_y, along_z = rays.directions[..., None, :].unbind(-1)
    level = along_x.hypot(along_y).clamp(min=1e-3)
    depth = (x * along_x + y * along_y) / level.square()
    pixel = depth.clamp(min=0.1) * rays.spacing[..., None]
    reach_across, reach_up = half_width + _MARGIN * pixel, height / 2 + _MARGIN * pixel
    across = (x * along_y - y * along_x) / (level * reach_across)
    up = (depth * along_z - z) / reach_up
    hit = usable[:, None, None, None] & (depth > 0.1) & (across.abs() < 1) & (up.abs() < 1)
    nearest, index = torch.where(hit, depth, torch.inf).min(-1, keepdim=True)

    def of_nearest(values: Tensor) -> Tensor:
        return values.expand_as(depth).gather(-1, index)[..., 0]

    found = nearest[..., 0].isfinite()
    closeness = (-1.5 * (of_nearest(across).square() + of_nearest(up).square())).exp()
    area = of_nearest(reach_across) * of_nearest(reach_up) / of_nearest(pixel).square()
    return (
        torch.where(found, closeness, 0),
        torch.where(found, nearest[..., 0], 0),
        torch.where(found, (_FULL_WEIGHT_AREA / area).clamp(max=1), 1),
        of_nearest(targets.classes[:, None, None, None]),
    )
