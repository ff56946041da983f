"""A batch to the losses that teach a student, from its teacher and from any labels.

The losses have fixed shapes, and never wait for the device.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.nn.detection import DetectionMaps
from fastbev.nn.detection_losses import box_losses, detection_losses
from fastbev.nn.interface import Decoded, Model, Outputs, Targets
from fastbev.nn.layers import recorded, resized
from fastbev.nn.slim_decoder import HEAD_PARTS, SlimHeads, detection_maps
from fastbev.train.batches import Batch, run_on
from fastbev.train.optimiser import Tensors
from fastbev.train.recipe import OptimiserSettings
from fastbev.train.slim.pca import bev_width, cell_weights, in_ego

DISTIL = OptimiserSettings(name="muon", rate=2e-3, weight_decay=0.03, decay=0.7)

_FEATURE_WEIGHT, _SHARED_FEATURE_WEIGHT = 1.0, 0.25
_LEAST_SOFT_SCORE, _LEAST_SURE_SCORE = 0.1, 0.3

# A teacher's maps are free of the labels' noise, so they can weigh more than labels do.
_CENTRE_WEIGHT, _BOX_WEIGHT, _ENTROPY_WEIGHT, _OVERLAP_WEIGHT = 4.0, 2.0, 8.0, 2.0
_MOST_OBJECTS = 96


class Distillation(nn.Module):
    """The losses by which a student learns from its teacher.

    Like `Objective`, for a student. It holds a frozen copy of the teacher, as `teacher`.

    labelled: whether the batches' first targets, on the student's grid, are to be learned.
    shared_trunk: for a student that kept its teacher's backbone and encoder. They are frozen, and
        run once for both.
    trust: the weight of all that the teacher says. Lower it for a teacher that is weaker than its
        student can become on labels; at 0 the teacher is not run.
    """

    def __init__(
        self,
        teacher: Model,
        student: Model,
        labelled: bool,
        bfloat16: bool,
        *,
        shared_trunk: bool,
        trust: float = 1.0,
    ) -> None:
        super().__init__()
        if checks.number("trust", trust) < 0 or not (trust or labelled):
            raise Error(f"trust is {trust:g}, expected more than 0, or 0 where there are labels")
        if (teacher.classes, teacher.map_classes) != (student.classes, student.map_classes):
            raise Error("the student's classes are not its teacher's")
        self.labelled, self.mixed = labelled, bfloat16
        self.shared_trunk, self.trust = shared_trunk, trust
        device = next(student.parameters()).device
        self.teacher, self.student = teacher.fold().requires_grad_(False), student
        self.teacher.to(device, torch.float32, memory_format=torch.channels_last)  # type: ignore[call-overload]
        student.requires_grad_()
        width, taught = bev_width(student), bev_width(teacher)
        if shared_trunk:
            if not isinstance(student, SlimHeads) or not _same_trunk(teacher, student):
                raise Error("the student does not have its teacher's backbone and encoder")
            width = student.config.decoder.width
            for part in self._trunk():
                part.requires_grad_(False)
        # From the student's features to the teacher's. Starting at zero, it disturbs nothing.
        self.adapter = nn.Conv2d(width, taught, 1, bias=False, device=device)
        same_features = width == taught and not shared_trunk
        (nn.init.dirac_ if same_features else nn.init.zeros_)(self.adapter.weight)
        self.adapter.to(memory_format=torch.channels_last).requires_grad_(trust > 0)
        self.train()

    @property
    def trained(self) -> nn.Module:
        """What a run must save to resume."""
        return nn.ModuleDict({"student": self.student, "adapter": self.adapter})

    def train(self, mode: bool = True) -> "Distillation":
        super().train(mode)
        for frozen in (self.teacher, *(self._trunk() if self.shared_trunk else ())):
            frozen.eval()
        return self

    def forward(self, batch: Batch) -> Tensors:
        device = batch.now.images.device.type
        with torch.autocast(device, torch.bfloat16, self.mixed, cache_enabled=False):
            outputs, features, taught = self._outputs(batch)
        if taught is None:
            return self.student.loss(outputs, batch.targets[0])
        found = in_ego(self.teacher.decode(taught), batch)
        results = self._from_labels(outputs, batch, pseudo_labels(found, _LEAST_SURE_SCORE)[0])
        if features is not None:
            told = self._from_teacher(outputs, features, taught, found)
            results |= {f"taught_{name}": self.trust * loss for name, loss in told.items()}
        return results | {"total": torch.stack(list(results.values())).sum()}

    def _trunk(self) -> list[nn.Module]:
        return [part for name, part in self.student.named_children() if name not in HEAD_PARTS]

    def _outputs(self, batch: Batch) -> tuple[Outputs, Tensor | None, Outputs | None]:
        """The student's, its guess of the teacher's features if they count, and the teacher's."""
        student: Any = self.student
        asks_teacher = self.trust > 0 or batch.labelled is not None
        if self.shared_trunk:
            with torch.no_grad():
                encoded = run_on(batch, student, student.encode)._replace(heads={})
                taught = self.teacher.predict(encoded) if asks_teacher else None
            with recorded({"reduced": student.decoder.reduce}) as calls:
                outputs = student.predict(encoded)
            features = calls["reduced"].result
        else:
            with torch.no_grad():
                taught = run_on(batch, self.teacher) if asks_teacher else None
            outputs = run_on(batch, student)
            features = outputs.bev
        return outputs, self.adapter(features) if self.trust else None, taught

    def _from_labels(self, outputs: Outputs, batch: Batch, guessed: Targets) -> Tensors:
        if not self.labelled:
            student = self.student
            return student.trunk_losses(outputs, guessed) if isinstance(student, SlimHeads) else {}
        targets = batch.targets[0]
        if batch.labelled is not None:
            targets = completed(targets, batch.labelled, guessed)
        results = self.student.loss(outputs, targets)
        return {name: loss for name, loss in results.items() if name != "total"}

    def _from_teacher(
        self, outputs: Outputs, features: Tensor, taught: Outputs, found: Decoded
    ) -> Tensors:
        maps = detection_maps(outputs.heads)
        if "centres" in taught.heads:
            results = dense_losses(maps, detection_maps(taught.heads))
        else:
            soft = pseudo_labels(found, _LEAST_SOFT_SCORE)
            results = detection_losses(maps, self.student.grid, *soft)
        if self.student.map_classes:
            logits = outputs.heads["segmentation"], taught.heads["segmentation"]
            results["segmentation"] = map_loss(*logits)
        shape = features.shape[2:]
        weights = cell_weights(found, self.student.grid, shape)
        missed = feature_loss(features, resized(taught.bev, shape), weights)
        weight = _SHARED_FEATURE_WEIGHT if self.shared_trunk else _FEATURE_WEIGHT
        return results | {"features": weight * missed}


def _same_trunk(teacher: Model, student: Model) -> bool:
    """To within the rounding of a file in half precision."""
    theirs = teacher.state_dict()
    return all(
        name in theirs
        and weight.shape == theirs[name].shape
        and torch.allclose(weight, theirs[name].to(weight), rtol=2e-3, atol=1e-6)
        for name, weight in student.named_parameters()
        if name.partition(".")[0] not in HEAD_PARTS
    )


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
