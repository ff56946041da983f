"""Labelled images of drives, as batches or as a data set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fastbev.calibration.mounts import posed
from fastbev.data import Frame, Labels
from fastbev.data.frame import Segmentation
from fastbev.errors import Error
from fastbev.geometry import Footprint, Rig, checks
from fastbev.simulate import kinds
from fastbev.simulate.casting import SAMPLES
from fastbev.simulate.kinds import CLASSES, MAP_CLASSES, Catalogue, Ground, Stage, spread, turned
from fastbev.simulate.renderer import Renderer
from fastbev.simulate.streets import BODY, draw
from fastbev.simulate.traffic import CarParks, Traffic
from fastbev.simulate.traffic_log import LoggedTraffic, TrafficLog

MAX_OBJECTS = 96  # the nearest so many within RANGE are drawn and labelled
MAX_SCENERY = 96
RANGE = 75.0
MAX_RAYS = 2**27
_CAR = Footprint(x=(-1.0, 3.5), y=(-0.9, 0.9))

MAX_FRAMES = 1_000_000


@dataclass(frozen=True, eq=False)
class Clips:
    """B drives at T times, seen by N cameras, with K = MAX_OBJECTS places for objects."""

    images: Tensor  # (B, T, N, H, W, 3) uint8 RGB; a smaller camera fills the top left
    ego_from_camera: Tensor  # (B, T, N, 4, 4) float32, with the body's pitch and roll
    world_from_ego: Tensor  # (B, T, 4, 4) float64
    boxes: Tensor  # (B, T, K, 9) in the ego frame, nearest first; velocities are over the ground
    classes: Tensor  # (B, T, K) int64, -1 for none
    observed: Tensor  # (B, T, K) bool: some pixel shows it
    tracks: Tensor  # (B, T, K) int64: the same number throughout a drive, -1 for none
    instances: Tensor  # (B, T, N, H, W) int16: a pixel's place in K, K for scenery, else -1
    ground: Ground
    ego: Tensor  # (B, T, 4), as in a Scene

    def segmentation(self, t: int, points_in_ego: Tensor) -> Tensor:
        """MAP_CLASSES at points (B, ..., 2), as (B, S, ...) uint8: 0, 1, or 255 for unknown."""
        return segment(self.ground, self.ego[:, t], points_in_ego)


def segment(ground: Ground, ego: Tensor, points_in_ego: Tensor) -> Tensor:
    shape = tuple(points_in_ego.shape)
    if len(shape) < 2 or shape[0] != len(ego) or shape[-1] != 2:
        raise Error(f"points_in_ego has shape {shape}, expected ({len(ego)}, ..., 2)")
    x, y = points_in_ego.to(ego).unbind(-1)
    x, y = turned(x, y, spread(ego[:, 2], x))
    x, y = x + spread(ego[:, 0], x), y + spread(ego[:, 1], x)
    surface = ground.surface(x, y)
    inside = torch.stack([surface.road < 0, surface.crossing < 0], 1).to(torch.uint8)
    return torch.where(ground.known(x, y)[:, None], inside, 255)


class Simulator:
    """Renders drives for a rig. A drive depends on its seed alone, and a frame on its time too.

    With `traffic`, the road and its users are the log's, and a seed sets only colours and light.
    `samples` is the rays a pixel: 1, 2 or 4. `compile` is True, or names a torch.compile backend;
    each new shape of batch then compiles again. Without `compile_scenes` only the heavy stages are
    compiled, which starts sooner. `self.rig` is the rig with every camera posed. `car_parks` is the
    chance of one on each side of the main street.
    """

    def __init__(
        self,
        rig: Rig,
        device: str | torch.device = "cpu",
        *,
        traffic: TrafficLog | None = None,
        samples: int = 2,
        compile: bool | str = False,
        compile_scenes: bool = True,
        car_parks: float = 0.0,
    ) -> None:
        self.rig, self.device, self.traffic = rig.map(posed), torch.device(device), traffic
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise Error("PyTorch finds no CUDA device: use the CPU")
        if samples not in SAMPLES:
            raise Error(f"samples is {checks.shown(samples)}, expected 1, 2 or 4")
        rays = samples * len(rig) * max(c.width for c in rig) * max(c.height for c in rig)
        if rays > MAX_RAYS:
            raise Error(f"a frame needs {rays} rays, over the limit of {MAX_RAYS}: resize the rig")
        mounts = np.array([camera.ego_from_camera for camera in self.rig])
        for name, height in zip(rig.names, mounts[:, 2, 3], strict=True):
            if height <= 0.05:
                raise Error(f"camera {name!r} is at height {height:g} m, expected above 0.05 m")

        def compiled(stage: Stage, light: bool = False) -> Stage:
            if not compile or (light and not compile_scenes):
                return stage
            backend = "inductor" if compile is True else compile
            return cast(Stage, torch.compile(stage, backend=backend, dynamic=False))

        catalogue = Catalogue.on(self.device)
        self._mounts = torch.tensor(mounts, dtype=torch.float32, device=self.device)
        ego_box = torch.tensor(_ego_box(rig.footprint or _CAR, mounts), device=self.device)
        self.world: Traffic | LoggedTraffic | CarParks = (
            Traffic(ego_box, catalogue.sizes, compiled)
            if traffic is None
            else LoggedTraffic(traffic, catalogue.sizes)
        )
        if car_parks:
            if not (0 < car_parks <= 1 and isinstance(self.world, Traffic)):
                raise Error("car_parks is a chance from 0 to 1, and cannot be added to a log")
            self.world = CarParks(self.world, car_parks, catalogue.sizes)
        self._renderer = Renderer(self.rig, samples, catalogue, compiled, whole=bool(compile))
        self._surroundings = compiled(_surroundings, light=True)
        self._sway = compiled(_sway, light=True)
        self._sightings = compiled(_sightings)

    @torch.no_grad()
    def clips(self, seeds: Tensor | ArrayLike, times: Tensor | ArrayLike) -> Clips:
        """The drives of whole-number seeds (B,) at times (B, T), in seconds from their start.

        Nothing collides from 1 s before a drive until 1 s after it. Given tensors on the device,
        the call never waits for it.
        """
        seeds, times = _checked(seeds, times, self.device)
        scene = self.world.scene(seeds, times)
        drives = torch.arange(times.numel(), device=self.device) // times.shape[1]
        ego, frame_seeds, frame_times = scene.ego.flatten(0, 1), seeds[drives], times.flatten()
        things, kind, rows, boxes = self._surroundings(
            scene.things.flatten(0, 1), scene.kinds.flatten(0, 1), ego
        )
        tilt, positions, ego_from_camera = self._sway(frame_seeds, frame_times, ego, self._mounts)
        images, shown = self._renderer.render(
            scene.ground, drives, things, kind, rows, frame_seeds, frame_times, ego, positions, tilt
        )
        instances, observed = self._sightings(shown)

        def by_drive(frames: Tensor) -> Tensor:
            return frames.reshape(*scene.ego.shape[:2], *frames.shape[1:])

        classes = kind[:, :MAX_OBJECTS].contiguous()
        return Clips(
            by_drive(images),
            by_drive(ego_from_camera),
            by_drive(_world_from_ego(ego, scene.origin)),
            by_drive(boxes),
            by_drive(classes),
            by_drive(observed),
            by_drive(torch.where(classes >= 0, rows[:, :MAX_OBJECTS], -1)),
            by_drive(instances),
            scene.ground,
            scene.ego,
        )


def _sightings(shown: Tensor) -> tuple[Tensor, Tensor]:
    instances = shown.clamp(max=MAX_OBJECTS)
    seen = torch.zeros(len(shown), MAX_OBJECTS + 2, dtype=torch.int32, device=shown.device)
    return instances, seen.scatter(1, instances.flatten(1).long() + 1, 1)[:, 1:-1] > 0


def _checked(
    seeds: Tensor | ArrayLike, times: Tensor | ArrayLike, device: torch.device
) -> tuple[Tensor, Tensor]:
    try:
        seeds, times = torch.as_tensor(seeds), torch.as_tensor(times)
    except (TypeError, ValueError, RuntimeError):
        raise Error("seeds and times must be arrays of numbers, and seeds below 2**63") from None
    if seeds.ndim != 1 or seeds.is_floating_point() or not len(seeds):
        raise Error(f"seeds is {seeds.dtype} {tuple(seeds.shape)}, expected whole numbers (B,)")
    if times.ndim != 2 or len(times) != len(seeds) or not times.numel():
        raise Error(f"times has shape {tuple(times.shape)}, expected ({len(seeds)}, T)")
    if times.device.type == "cpu" and not times.isfinite().all():
        raise Error("times holds a value that is not finite")
    return seeds.to(device, torch.int64), times.to(device, torch.float32).contiguous()


def _ego_box(footprint: Footprint, mounts: checks.Floats) -> list[float]:
    """The middle, length and width of the rectangle that holds the vehicle and its cameras."""
    points = np.concatenate([np.transpose([footprint.x, footprint.y]), mounts[:, :2, 3]])
    low, high = points.min(0), points.max(0)
    return [float(value) for value in (*(low + high) / 2, *(high - low))]


def _surroundings(things: Tensor, kind: Tensor, ego: Tensor) -> tuple[Tensor, ...]:
    """The nearest objects, then the nearest scenery, in the ego frame; their kinds, rows, boxes."""
    ego_x, ego_y, ego_yaw = ego[:, :3, None].unbind(1)
    distance = torch.hypot(things[..., 0] - ego_x, things[..., 1] - ego_y)
    is_object = (kind >= 0) & (kind < len(CLASSES)) & (distance < RANGE)
    ranked = torch.where(torch.stack([is_object, kind >= len(CLASSES)]), distance, torch.inf)
    ranked, order = ranked.sort(dim=2, stable=True)
    rows = torch.cat([order[0, :, :MAX_OBJECTS], order[1, :, :MAX_SCENERY]], 1)
    used = torch.cat([ranked[0, :, :MAX_OBJECTS], ranked[1, :, :MAX_SCENERY]], 1) < torch.inf
    x, y, length, width, height, yaw, vx, vy = [each.gather(1, rows) for each in things.unbind(-1)]
    x, y = turned(x - ego_x, y - ego_y, -ego_yaw)
    rest = (length, width, height, kinds.wrapped(yaw - ego_yaw), *turned(vx, vy, -ego_yaw))
    boxes = torch.where(used[..., None], torch.stack([x, y, height / 2, *rest], -1), 0.0)
    kind = torch.where(used, kind.gather(1, rows), -1)
    return torch.stack([x, y, *rest], -1), kind, rows, boxes[:, :MAX_OBJECTS]


def _sway(seeds: Tensor, times: Tensor, ego: Tensor, mounts: Tensor) -> tuple[Tensor, ...]:
    """The body's rotation (F, 3, 3), the cameras' positions (F, N, 3), and their poses."""
    load, bounce, phase = [each[:, 0] for each in draw(seeds, BODY, 3, 1)]
    beat = 7 * times + 2 * torch.pi * phase
    pitch = 0.008 * (load - 0.5) + 0.004 * bounce * beat.sin() - 0.003 * ego[:, 3].clamp(-5, 5)
    roll = 0.004 * bounce * (0.63 * beat).sin()
    cp, sp, cr, sr = pitch.cos(), pitch.sin(), roll.cos(), roll.sin()
    entries = [cp, sp * sr, sp * cr, torch.zeros_like(cp), cr, -sr, -sp, cp * sr, cp * cr]
    tilt = torch.stack(entries, -1).view(-1, 3, 3)
    top = (tilt[:, None, :, :, None] * mounts[:, None, :3]).sum(3)
    bottom = mounts[:, 3:].expand(len(seeds), -1, -1, -1)
    return tilt, top[..., 3].contiguous(), torch.cat([top, bottom], 2)


def _world_from_ego(ego: Tensor, origin: tuple[float, float]) -> Tensor:
    x, y, yaw, _ = ego.double().unbind(-1)
    cos, sin, zero, one = yaw.cos(), yaw.sin(), torch.zeros_like(x), torch.ones_like(x)
    rows = (
        (cos, -sin, zero, x + origin[0]),
        (sin, cos, zero, y + origin[1]),
        (zero, zero, one, zero),
        (zero, zero, zero, one),
    )
    return torch.stack([entry for row in rows for entry in row], -1).view(-1, 4, 4)


class SimulatedDrives:
    """Simulated drives as a data set, rendered when a frame is asked for.

    One drive for each seed, at `rate` frames a second, and at most `frames` frames in all.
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
            self._times = np.arange(np.ceil(kinds.DRIVE_SECONDS * rate - 1e-9)) / rate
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
        seen = clips.images, clips.ego_from_camera, clips.world_from_ego
        labels = clips.boxes, clips.classes, clips.observed, clips.tracks
        images, mounts, pose = (each[0, 0].cpu().numpy() for each in seen)
        boxes, classes, observed, tracks = (each[0, 0].cpu().numpy() for each in labels)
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
            ego_from_mounts={c.name: np.asarray(c.ego_from_camera) for c in rig},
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
