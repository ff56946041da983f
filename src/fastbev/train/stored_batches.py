"""Training batches from a data set, read and augmented on the host.

Model-labelled frames leave some things unsaid, and those are not held against the model.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastbev.data import UNKNOWN, Dataset, Frame, Labels
from fastbev.data.frame import ego_from_level, is_model_labelled, levelled
from fastbev.data.images import Image
from fastbev.data.layouts import Source, renumbering
from fastbev.draw.boxes import box_corners
from fastbev.errors import Error
from fastbev.evaluate.models import can_bus_of, velocity_scale
from fastbev.geometry import Camera, Rig, checks
from fastbev.geometry.checks import Bools, Floats
from fastbev.geometry.poses import inverse
from fastbev.nn.interface import Model, Targets
from fastbev.ops import Calibration
from fastbev.train import loading
from fastbev.train.batches import CALIBRATION_ARRAYS, Batch, Draws, Histories, Share, Shot
from fastbev.train.loading import FrameOrder, ImageChange, StoredImages, from_workers, shared
from fastbev.train.optimiser import Tensors
from fastbev.train.recipe import Recipe

Arrays = dict[str, NDArray[Any]]

_NO_OBJECTS = Labels(np.zeros((0, 9)), np.zeros(0, np.int64), np.zeros(0, bool))

_BEARINGS = 720
# Shade starts this far behind an object, so that a second box for it is still wrong.
_CLEAR_METRES, _CLEAR_SHARE = 2.0, 0.1
_STANDING = 0.5  # m/s


class DatasetBatches(torch.utils.data.Dataset[Tensors | Error]):
    """With `needs_labels` false, what the data does not say is marked as unknown, not refused.

    `rig` replaces the model's.
    """

    def __init__(
        self,
        model: Model,
        source: Source,
        dataset: Dataset,
        recipe: Recipe,
        share: Share,
        needs_labels: bool = True,
        rig: Rig | None = None,
    ) -> None:
        self._source, self._dataset, self._recipe, self._share = source, dataset, recipe, share
        self._rig, self._age = rig or model.rig, model.history_seconds
        self._cropping, self._size = model.cropping, (self._rig[0].width, self._rig[0].height)
        self._needs_labels, self._lidar_position = needs_labels, model.lidar_position
        self._points = model.grid.points()[0, ..., :2]
        self._classes = renumbering(source.classes, model.classes)
        # Labels that lack a class would teach that it is never there.
        self._has_classes = set(range(len(model.classes))) <= set(self._classes.tolist())
        self._layers = renumbering(model.map_classes, source.map_classes)[:-1]
        self._calibration = Calibration.of(self._rig)
        weights = None
        if recipe.balance:
            weights = loading.repeat_factors(dataset, self._classes, recipe.balance)
        self._histories = Histories(dataset, self._age)
        self._order = FrameOrder(len(dataset), recipe.seed, weights)
        zoom, room = max(recipe.augmentation.image.zoom), recipe.machine.cache_megabytes << 20
        self._images = StoredImages(dataset[0], len(dataset), self._size[0], zoom, room)

    def draws(self, first_step: int) -> Draws:
        steps, workers = range(first_step, 2**62), self._recipe.machine.workers
        here = nullcontext(map(self.__getitem__, steps))
        with from_workers(self, steps, workers) if workers else here as draws:
            for draw in draws:
                if isinstance(draw, Error):
                    raise draw
                yield draw

    def __getitem__(self, step: int) -> Tensors | Error:
        size, (width, height) = self._recipe.batch, self._size
        first = (step * self._share.count + self._share.rank) * size
        times = ("now", "before") if self._age else ("now",)
        images = np.empty((len(times), size, len(self._rig), height, width, 3), np.uint8)
        try:
            samples = [self._sample(first + i, images[:, i]) for i in range(size)]
        except Error as error:
            return error  # a worker would raise it with its traceback in the message
        if any(sample.keys() != samples[0].keys() for sample in samples):
            return Error(f"{self._source.name}: give masks to the rigs of all frames, or of none")
        arrays = {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}
        arrays |= {f"{when}.images": each for when, each in zip(times, images, strict=True)}
        return shared({name: torch.from_numpy(array) for name, array in arrays.items()})

    def batch(self, draw: Tensors) -> Batch:
        def shot(when: str) -> Shot:
            arrays: dict[str, Any] = {n: draw.get(f"{when}.{n}") for n in CALIBRATION_ARRAYS}
            return Shot(draw[f"{when}.images"], replace(self._calibration, **arrays))

        before = shot("before") if self._age else None
        targets = Targets(*(draw.get(name) for name in Targets._fields))  # type: ignore[arg-type]
        motion = draw["now_from_before"], draw["has_history"]
        optional = "labelled", "can_bus", "earlier_can_bus"
        named: dict[str, Any] = {name: draw.get(name) for name in optional}
        return Batch(shot("now"), before, *motion, (targets,), **named)

    def _sample(self, place: int, images: Image) -> Arrays:
        """Fills `images`, which are now's and then any history's."""
        augmentation, index = self._recipe.augmentation, self._order[place]
        random = np.random.default_rng([self._recipe.seed, place, 2])
        frame = self._dataset[index]
        then, earlier = self._histories.earlier(index, frame) or (index, frame)
        level = ego_from_level(frame, self._lidar_position)
        frame, earlier = levelled(frame, level), levelled(earlier, level)
        forth = loading.draw_new_from_old(augmentation.bev, random)
        back = np.linalg.inv(forth)
        changes = [ImageChange.draw(augmentation.image, random) for _ in self._rig]
        if loading.flips_images(augmentation.bev, forth):
            changes = [change._replace(flip=not change.flip) for change in changes]
        has_history = then != index and random.random() >= augmentation.without_history
        motion = inverse(frame.world_from_ego) @ earlier.world_from_ego
        sample = {
            "now_from_before": (forth @ motion @ back).astype(np.float32),
            "has_history": np.array(has_history),
        }
        sample |= self._labels(index, frame, forth, self._points @ back[:2, :2].T)
        if has_history:
            age = (frame.stamp_ns - earlier.stamp_ns) / 1e9
            sample["boxes"][:, 7:] /= velocity_scale(age, self._age)
        if self._lidar_position is not None:
            before = earlier.world_from_ego[None] if has_history else None
            sample["can_bus"] = can_bus_of(frame, before)[0].numpy()
            sample["earlier_can_bus"] = can_bus_of(earlier)[0].numpy()
            sample["ego_from_level"] = (np.eye(4) if level is None else level).astype(np.float32)
        cameras = self._cameras(frame)
        with checks.about(self._source.subject(frame.name)):
            tops = self._cropping.tops(Rig(cameras))
        taken = {"now": self._shot(index, frame, changes, tops, forth, images[0])}
        if has_history:
            taken["before"] = self._shot(then, earlier, changes, tops, forth, images[1])
        elif self._age:  # the model ignores it, but BatchNorm's statistics do not
            taken["before"], images[1] = taken["now"], images[0]
        return sample | {f"{when}.{k}": v for when, shot in taken.items() for k, v in shot.items()}

    def _labels(self, index: int, frame: Frame, new_from_old: Floats, points: Floats) -> Arrays:
        """`points` are the grid's cells in the frame's own ego frame."""
        cameras, present = self._cameras(frame), self._present(frame)
        lost = loading.lost_with(cameras, present, points)
        known = (~lost).astype(np.float32)
        if known_ground := getattr(self._dataset, "known_ground", None):
            known *= known_ground(index, points)
        layers = np.full((len(self._layers), *points.shape[:-1]), UNKNOWN, np.uint8)
        if (mapped := self._layers >= 0).any():
            layers[mapped] = self._dataset.segmentation(index, points)[self._layers[mapped]]
        layers[:, lost] = UNKNOWN
        if is_model_labelled(self._dataset) and frame.labels is not None:
            viewpoint = np.mean([np.asarray(c.ego_from_camera)[:2, 3] for c in cameras], 0)
            in_sight = unhidden(frame.labels, viewpoint, points)
            # What the map knows was in sight at some time of the drive.
            in_sight[(layers != UNKNOWN).any(0)] = 1
            known = (known * in_sight).astype(np.float32)
        arrays = self._objects(frame, new_from_old) | {"known": known, "cameras": present}
        return arrays | {"segmentation": layers} if len(layers) else arrays

    def _objects(self, frame: Frame, new_from_old: Floats) -> Arrays:
        limit, labels = self._recipe.max_objects, frame.labels
        known = {}
        if not self._needs_labels:
            known["labelled"] = np.array(labels is not None and self._has_classes)
            labels = labels if known["labelled"] else _NO_OBJECTS
        with checks.about(self._source.subject(frame.name)):
            if labels is None:
                raise Error(
                    "it has no labels to train on (a frame with no objects has an empty list)"
                )
            kept = np.flatnonzero(self._classes[labels.classes] >= 0)
            if len(kept) > limit:
                raise Error(f"it has {len(kept)} objects, but max_objects is {limit}: raise it")
        boxes, classes = np.zeros((limit, 9), np.float32), np.full(limit, -1)
        observed, scores = np.zeros(limit, bool), np.ones(limit, np.float32)
        old, used = labels.boxes[kept], slice(len(kept))
        lost = loading.lost_with(self._cameras(frame), self._present(frame), old[:, :2])
        change = torch.from_numpy(new_from_old[None])
        boxes[used] = loading.changed_boxes(torch.from_numpy(old[None]), change)[0].numpy()
        classes[used] = self._classes[labels.classes[kept]]
        observed[used] = labels.observed[kept] & ~lost
        if labels.scores is not None:
            scores[used] = labels.scores[kept]
        if is_model_labelled(self._dataset):
            known["either_way"] = np.zeros(limit, np.float32)
            # Only motion tells the front of a 2D box's object from its back.
            known["either_way"][used] = ~(np.hypot(old[:, 7], old[:, 8]) >= _STANDING)
            observed[used], scores[used] = ~lost, confidence(labels)[kept]
        return {"boxes": boxes, "classes": classes, "observed": observed, "scores": scores} | known

    def _cameras(self, frame: Frame) -> list[Camera]:
        with checks.about(self._source.subject(frame.name)):
            cameras = [frame.rig[name] for name in self._rig.names]
            if any(camera.ego_from_camera is None for camera in cameras):
                raise Error("a camera is placed by a homography, but a model needs its pose")
        return cameras

    def _present(self, frame: Frame) -> Bools:
        return np.array([name in frame.images for name in self._rig.names])

    def _shot(
        self,
        index: int,
        frame: Frame,
        changes: Sequence[ImageChange],
        tops: Sequence[int],
        new_from_old: Floats,
        images: Image,
    ) -> Arrays:
        cameras, present = self._cameras(frame), self._present(frame)
        maps = np.empty((len(cameras), 3, 3))
        for i, (camera, change) in enumerate(zip(cameras, changes, strict=True)):
            maps[i] = change.input_from_image(camera, tops[i], *self._size)
            if present[i]:
                image = self._images.read(index, frame, camera.name)
                loading.warp(image, camera, maps[i], change, images[i])
        images[~present] = 0
        turned = bool(self._recipe.augmentation.image.rotation_deg)
        masked = turned or any(camera.mask is not None for camera in cameras)
        poses = new_from_old[:3] @ np.array([camera.ego_from_camera for camera in cameras])
        arrays = loading.warped_calibration(cameras, maps, self._size, present, masked)
        return arrays | {"matrices": poses.astype(np.float32)}


def confidence(labels: Labels) -> Floats:
    """The scores, with 0 for an object that is known to be there but was not seen in this frame."""
    return np.asarray(labels.observed * (1.0 if labels.scores is None else labels.scores))


def unhidden(labels: Labels, viewpoint: Floats, points: Floats) -> Floats:
    """From 0 to 1: how surely no labelled object hides ground points (..., 2) from a viewpoint."""
    if not len(labels):
        return np.ones(points.shape[:-1])
    corners = _complex(box_corners(labels.boxes)[:, :4, :2] - viewpoint)
    middles = np.angle(corners.mean(1))[:, None]
    sides = np.angle(corners * np.exp(-1j * middles))
    bearings = (np.arange(_BEARINGS) + 0.5) * (2 * np.pi / _BEARINGS) - np.pi
    aside = (bearings - middles + np.pi) % (2 * np.pi) - np.pi
    covers = (aside > sides.min(1, keepdims=True)) & (aside < sides.max(1, keepdims=True))
    starts = np.abs(corners).max(1) * (1 + _CLEAR_SHARE) + _CLEAR_METRES

    # For each bearing, what is left in sight behind the nearest one, two, ... objects.
    order = starts.argsort()
    left = np.cumprod(1 - covers[order] * confidence(labels)[order, None], axis=0)
    rays = _complex(points - viewpoint)
    bearing = ((np.angle(rays) + np.pi) * (_BEARINGS / (2 * np.pi))).astype(int) % _BEARINGS
    passed = np.searchsorted(starts[order], np.abs(rays))
    return np.where(passed > 0, left[passed - 1, bearing], 1.0)


def _complex(points: Floats) -> np.typing.NDArray[np.complex128]:
    return np.asarray(points[..., 0] + 1j * points[..., 1])
