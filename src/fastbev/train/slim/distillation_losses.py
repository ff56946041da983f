"""How far a student is from its teacher: fixed shapes, and no wait for the device."""

import torch
from torch import Tensor
from torch.nn import functional

from fastbev.nn.detection import DetectionMaps
from fastbev.nn.detection_losses import box_losses
from fastbev.nn.interface import Decoded, Targets
from fastbev.nn.layers import resized

# A teacher's maps are free of the labels' noise, so they can weigh more than labels do.
_CENTRE_WEIGHT, _BOX_WEIGHT, _ENTROPY_WEIGHT, _OVERLAP_WEIGHT = 4.0, 2.0, 8.0, 2.0
_MOST_OBJECTS = 96


def dense_losses(maps: DetectionMaps, taught: DetectionMaps) -> dict[str, Tensor]:
    """Boxes and classes count where the teacher sees an object, and centres where either does."""
    shape = maps.codes.shape[2:]
    centres = resized(taught.centres, shape)
    chances = centres.sigmoid()
    shares = chances.amax(1, keepdim=True).square()
    count = shares.sum().clamp(min=1)
    focus = chances.maximum(maps.centres.detach().sigmoid())
    centre = (_divergence(maps.centres, centres) * focus).sum() / count

    misses = ((maps.codes - resized(taught.codes, shape)).abs() * shares).sum((0, 2, 3)) / count
    surprise = None
    if maps.classes is not None and taught.classes is not None:
        # Along the last axis, which channels-last maps keep together.
        wanted = resized(taught.classes, shape).movedim(1, -1).log_softmax(-1)
        given = maps.classes.movedim(1, -1).log_softmax(-1)
        surprise = (wanted.exp() * (wanted - given) * shares.movedim(1, -1)).sum() / count
    boxes = {name: _BOX_WEIGHT * loss for name, loss in box_losses(misses, surprise).items()}
    return {"centre": _CENTRE_WEIGHT * centre} | boxes


def map_loss(logits: Tensor, taught: Tensor) -> Tensor:
    """Of the probabilities: their divergence and, for the sake of thin classes, their overlap."""
    logits, taught = logits.float(), resized(taught.float(), logits.shape[2:])
    given, wanted, axes = logits.sigmoid(), taught.sigmoid(), (0, 2, 3)
    apart = (given - wanted).square().sum(axes) / ((given.square() + wanted.square()).sum(axes) + 1)
    return _ENTROPY_WEIGHT * _divergence(logits, taught).mean() + _OVERLAP_WEIGHT * apart.mean()


def feature_loss(features: Tensor, taught: Tensor, weights: Tensor) -> Tensor:
    """The share of the teacher's variance that is missed, with each channel's mean left free."""
    misses, axes = (features - taught).float(), (0, 2, 3)
    missed = (misses - misses.mean(axes, keepdim=True)).square().sum(1)
    spread = (taught - taught.mean(axes, keepdim=True)).float().square().sum(1)
    return (missed * weights).sum() / (spread * weights).sum().clamp(min=1e-6)


def pseudo_labels(found: Decoded, least_score: float) -> tuple[Targets, Tensor]:
    """A teacher's best boxes as labels, and their scores."""
    boxes, scores, classes = (each[:, :_MOST_OBJECTS] for each in found[:3])
    return Targets(boxes, classes, scores >= least_score), scores


def completed(labels: Targets, labelled: Tensor, guessed: Targets) -> Targets:
    """With the guessed objects in those samples (B,) that have no labels."""
    boxes = torch.cat([labels.boxes, guessed.boxes], 1)
    classes = torch.cat([labels.classes, guessed.classes], 1)
    observed = torch.cat([labels.observed, guessed.observed & ~labelled[:, None]], 1)
    scores = labels.scores
    if scores is not None:
        scores = torch.cat([scores, scores.new_ones(guessed.classes.shape)], 1)
    return labels._replace(boxes=boxes, classes=classes, observed=observed, scores=scores)


def _divergence(logits: Tensor, taught: Tensor) -> Tensor:
    """Kullback and Leibler's, for each yes-or-no logit."""
    surprise = functional.softplus(logits) - functional.softplus(taught)
    return surprise - taught.sigmoid() * (logits - taught)
