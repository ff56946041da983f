"""What every kind of model offers to training, scoring and profiling."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.geometry import Grid, Rig
from fastbev.nn.config import ModelConfig
from fastbev.nn.layers import copied, expect_shape, expect_type
from fastbev.nn.preprocessing import fitted_images
from fastbev.nn.rigs import Cropping, require_same_rig
from fastbev.ops import Calibration
from fastbev.ops.calibration import require_calibration

UNKNOWN = 255  # in a segmentation

Same = TypeVar("Same", bound="Model")


class Targets(NamedTuple):
    """Labels in the ego frame that the calibration uses. Boxes off the grid are ignored."""

    boxes: Tensor  # (B, K, 9); a velocity may be NaN
    classes: Tensor  # (B, K) integers, with -1 for no object
    observed: Tensor  # (B, K) bool; an object that is not observed is not learned
    segmentation: Tensor | None = None  # (B, S, Y, X) of 0, 1 or UNKNOWN, on `model.grid`
    scores: Tensor | None = None  # (B, K) from 0 to 1: how sure each label is. None is all 1
    known: Tensor | None = None  # (B, Y, X) from 0 to 1: how surely no box means no object
    cameras: Tensor | None = None  # (B, N) bool: false for one that was dropped
    either_way: Tensor | None = None  # (B, K) from 0 to 1: how far a backward heading is right too


class Outputs(NamedTuple):
    """What a model's forward pass gives."""

    history: Tensor  # for the next frame
    bev: Tensor  # (B, C, Y, X): the encoder's features
    heads: dict[str, Tensor]  # raw predictions, which `loss` and `decode` read


class Decoded(NamedTuple):
    """What a model's `decode` gives.

    Of a fixed size, with scores falling. A row with a score of 0 holds no object.
    """

    boxes: Tensor  # float32 (B, detections, 9) in the ego frame
    scores: Tensor  # float32 (B, detections)
    classes: Tensor  # int64 (B, detections)
    segmentation: Tensor  # float32 (B, S, Y, X) probabilities


class Model(nn.Module):
    """Images and calibration to boxes and a map. It keeps no state and changes no input."""

    config: Any
    classes: tuple[str, ...]
    map_classes: tuple[str, ...]
    grid: Grid  # of the segmentation
    rig: Rig  # the cameras that it is trained on, at the size of its input
    cropping: Cropping
    history_seconds: float  # how old a history must be; 0 if the model takes none
    simulator_only: bool = False  # it has never seen a real image; its files say so
    # Of a published BEVFormer, which works in its lidar's frame and takes `can_bus` too.
    lidar_position: tuple[float, float, float] | None = None
    training_heads: tuple[str, ...] = ()  # which only a loss reads; a bundle gives every other head
    _every_camera = False

    def forward(self, *frame: Any, **named: Any) -> Outputs:
        """One frame, from these arguments in this order.

        images: (B, N, H, W, 3) uint8 RGB, from `prepare`.
        calibration: of those images, as `Calibration.of(model.input_rig(rig))` is.
        history: from the frame `history_seconds` earlier, if there is one.
        now_from_before: (B, 4, 4), the motion since that frame.
        has_history: (B,) bool, for a batch in which only some samples have a history.
        """
        return self.predict(self.encode(*frame, **named))

    def encode(self, *frame: Any, **named: Any) -> Outputs:
        """The trunk alone, on `forward`'s arguments: all that comes before the decoder."""
        raise NotImplementedError

    def predict(self, encoded: Outputs) -> Outputs:
        """The decoder and heads, on what `encode` gave."""
        raise NotImplementedError

    def history_of(self, images: Tensor, calibration: Calibration, **can_bus: Tensor) -> Tensor:
        """The `history` that a first frame leaves, with no gradient and no needless work."""
        device = images.device.type
        # Autocast would keep the weights that it casts here, which have no gradient, for `forward`.
        dtype, enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        with torch.no_grad(), torch.autocast(device, dtype, enabled, cache_enabled=False):
            return self._first_history(images, calibration, **can_bus)

    def loss(self, outputs: Outputs, targets: Targets) -> dict[str, Tensor]:
        """Weighted float32 scalars by name, and their sum as "total"."""
        raise NotImplementedError

    def decode(self, outputs: Outputs) -> Decoded:
        raise NotImplementedError

    def stages(self) -> dict[str, nn.Module]:
        """The parts that `forward` calls once each, in order."""
        return dict(self.named_children())

    def fold(self: Same) -> Same:
        """A copy for inference, with the branches of its segmentation head merged."""
        return copied(self).eval()

    def input_rig(self, rig: Rig, any_rig: bool = False) -> Rig:
        """The cameras of `prepare`'s images, in the model's order.

        A rig unlike the one that the model was trained on is refused, unless `any_rig`.
        """
        rig, window = self._ordered(rig), self.cropping.window
        if not any_rig:
            require_same_rig(window.fitted(rig, [window.bottom(each) for each in rig]), self.rig)
        return window.fitted(rig, self.cropping.tops(rig))

    def prepare(self, images: Mapping[str, NDArray[np.uint8]], rig: Rig) -> NDArray[np.uint8]:
        """One frame's (H, W, 3) images by camera name to (N, H', W', 3), on the host.

        The crops follow from `rig`, so give `input_rig` the same one.
        """
        rig, window = self._ordered(rig), self.cropping.window
        return fitted_images(images, rig, window.width, window.height, self.cropping.tops(rig))

    def take_every_camera(self) -> None:
        """From now on, a rig's further cameras follow the model's, and are not left out."""
        self._every_camera = True

    def _ordered(self, rig: Rig) -> Rig:
        expect_type("rig", rig, Rig, "a Rig")
        if set(self.rig.names) <= set(rig.names):
            others = [n for n in rig.names if self._every_camera and n not in self.rig.names]
            return Rig(rig[name] for name in (*self.rig.names, *others))
        return rig

    def _first_history(self, *frame: Any, **named: Any) -> Tensor:
        return self.encode(*frame, **named).history


class TrainableModel(Model):
    """One whose configuration holds its rig, grid and classes."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.cropping, self.grid = config, config.cropping, config.grid.build()
        self.rig = self.cropping.trained
        self.classes, self.map_classes = config.classes, config.map_classes
        self.history_seconds = config.history_seconds


def check_frame(images: Tensor, calibration: Calibration, size: Sequence[int]) -> None:
    require_calibration(calibration)
    expect_shape("images", images, "B", calibration.matrices.shape[1], *size, 3)
    if tuple(calibration.image_shape) != tuple(size):
        raise Error(
            f"the calibration is for images of {calibration.image_shape}, expected {tuple(size)}: "
            "make it from model.input_rig(rig)"
        )
    if calibration.batch not in (1, len(images)):
        raise Error(f"the calibration has {calibration.batch} samples, but images {len(images)}")


def check_targets(targets: Targets, batch: int) -> None:
    expect_type("targets", targets, Targets, "Targets")
    expect_shape("targets.boxes", targets.boxes, batch, "K", 9)
    expect_shape("targets.classes", targets.classes, *targets.boxes.shape[:2])
    expect_shape("targets.observed", targets.observed, *targets.boxes.shape[:2])
