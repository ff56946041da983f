"""Simulated drives as a data set, rendered when a frame is asked for."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from fastbev.data import Frame, Labels
from fastbev.data.frame import Segmentation
from fastbev.errors import Error
from fastbev.geometry import Rig, checks
from fastbev.simulate.kinds import CLASSES, MAP_CLASSES
from fastbev.simulate.scene import DRIVE_SECONDS
from fastbev.simulate.simulator import Clips, Simulator, segment

MAX_FRAMES = 1_000_000


class SimulatedDrives:
    """One drive for each seed, at `rate` frames a second, and at most `frames` frames in all.

    A simulator that replays a log gives the log's own frames that are nearest to that rate.
    """

    classes: tuple[str, ...] = CLASSES
    map_classes: tuple[str, ...] = MAP_CLASSES
    simulated = True

    def __init__(
        self,
        simulator: Simulator,
        seeds: Sequence[int] = (0,),
        *,
        rate: float = 2.0,
        frames: int | None = None,
    ) -> None:
        if not 0.1 <= checks.number("rate", rate) <= 100:
            raise Error(f"rate is {rate:g}, expected 0.1 to 100 frames a second")
        self._simulator, self._seeds, log = simulator, seeds, simulator.traffic
        self._prefix = "seed" if log is None else "replay"
        if log is None:
            self._times = np.arange(np.ceil(DRIVE_SECONDS * rate - 1e-9)) / rate
            self._stamps = (self._times * 1e9).round().astype(np.int64)
        else:
            wanted = np.arange(0, log.times[-1] + 0.5 / rate, 1 / rate)
            nearest = np.interp(wanted, log.times, np.arange(len(log.times))).round()
            chosen = np.unique(nearest.astype(np.int64))
            self._times, self._stamps = log.times[chosen], log.stamps_ns[chosen]
        self._length = len(seeds) * len(self._times)
        if frames is not None:
            self._length = min(self._length, checks.whole("frames", frames, 1, MAX_FRAMES))
        self._last: tuple[int, Clips] | None = None

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Frame:
        seed, moment = self._locate(index)
        clips = self._simulator.clips([seed], [[self._times[moment]]])
        self._last = index, clips
        images, mounts, pose, boxes, classes, observed, tracks = (
            each[0, 0].cpu().numpy()
            for each in (
                *(clips.images, clips.ego_from_camera, clips.world_from_ego),
                *(clips.boxes, clips.classes, clips.observed, clips.tracks),
            )
        )
        rig, used, drive = self._simulator.rig, classes >= 0, f"{self._prefix}-{seed}"
        swayed = [replace(c, ego_from_camera=m) for c, m in zip(rig, mounts, strict=True)]
        return Frame(
            f"{drive}-{moment:04d}",
            drive,
            int(self._stamps[moment]),
            Rig(swayed, rig.footprint),
            pose,
            {
                camera.name: np.ascontiguousarray(image[: camera.height, : camera.width])
                for camera, image in zip(rig, images, strict=True)
            },
            Labels(boxes[used], classes[used], observed[used], tracks[used]),
            ego_from_mounts={
                c.name: c.ego_from_camera for c in rig if c.ego_from_camera is not None
            },
        )

    def segmentation(self, index: int, points_in_ego: ArrayLike) -> Segmentation:
        seed, moment = self._locate(index)
        device, last = self._simulator.device, self._last
        points = torch.tensor(checks.vectors("points_in_ego", points_in_ego, 2))[None]
        if last is not None and last[0] == index:
            return last[1].segmentation(0, points)[0].cpu().numpy()
        times = torch.tensor([[self._times[moment]]], dtype=torch.float32, device=device)
        scene = self._simulator.world.scene(torch.tensor([seed], device=device), times)
        return segment(scene.ground, scene.ego[:, 0], points)[0].cpu().numpy()

    def _locate(self, index: int) -> tuple[int, int]:
        drive, moment = divmod(range(self._length)[index], len(self._times))
        return self._seeds[drive], moment
