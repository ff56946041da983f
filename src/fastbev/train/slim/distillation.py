"""A batch to the losses that teach a student, from its teacher and from any labels."""

from typing import Any

import torch
from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.nn.detection_losses import detection_losses
from fastbev.nn.interface import Decoded, Model, Outputs, Targets
from fastbev.nn.layers import resized
from fastbev.nn.slim_heads import HEAD_PARTS, SlimHeads, detection_maps
from fastbev.nn.tensors import recorded
from fastbev.train.batches import Batch
from fastbev.train.recipe import OptimiserSettings
from fastbev.train.replay import Tensors
from fastbev.train.slim import distillation_losses as losses
from fastbev.train.slim.features import bev_width, cell_weights, in_ego, run_on

DISTIL = OptimiserSettings(name="muon", rate=2e-3, weight_decay=0.03, decay=0.7)

_FEATURE_WEIGHT, _SHARED_FEATURE_WEIGHT = 1.0, 0.25
_LEAST_SOFT_SCORE, _LEAST_SURE_SCORE = 0.1, 0.3


class Distillation(nn.Module):
    """Like `Objective`, for a student. It holds a frozen copy of the teacher, as `teacher`.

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
        results = self._from_labels(
            outputs, batch, losses.pseudo_labels(found, _LEAST_SURE_SCORE)[0]
        )
        if features is not None:
            told = self._from_outputs(outputs, taught, found)
            told["features"] = self._from_features(features, taught, found)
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
            targets = losses.completed(targets, batch.labelled, guessed)
        results = self.student.loss(outputs, targets)
        return {name: loss for name, loss in results.items() if name != "total"}

    def _from_outputs(self, outputs: Outputs, taught: Outputs, found: Decoded) -> Tensors:
        maps = detection_maps(outputs.heads)
        if "centres" in taught.heads:
            results = losses.dense_losses(maps, detection_maps(taught.heads))
        else:
            soft = losses.pseudo_labels(found, _LEAST_SOFT_SCORE)
            results = detection_losses(maps, self.student.grid, *soft)
        if self.student.map_classes:
            logits = outputs.heads["segmentation"], taught.heads["segmentation"]
            results["segmentation"] = losses.map_loss(*logits)
        return results

    def _from_features(self, features: Tensor, taught: Outputs, found: Decoded) -> Tensor:
        shape = features.shape[2:]
        weights = cell_weights(found, self.student.grid, shape)
        missed = losses.feature_loss(features, resized(taught.bev, shape), weights)
        return (_SHARED_FEATURE_WEIGHT if self.shared_trunk else _FEATURE_WEIGHT) * missed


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
