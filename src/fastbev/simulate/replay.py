"""The scenes of a traffic log, with buildings and trees added where nothing ever drives."""

import cv2
import numpy as np
import torch
from torch import Tensor

from fastbev.simulate import chance, kinds
from fastbev.simulate.scene import Scene, overlapping, turned
from fastbev.simulate.survey import Survey, survey
from fastbev.simulate.traffic import kerbside_kind, sized
from fastbev.simulate.traffic_log import TrafficLog

_PLOT = 18.0  # metres of kerb for each building, and for each two things beside it
_LEAST_ROWS = 128


class Replay:
    """Between frames things move in straight lines. Outside the log they stand as at its ends."""

    def __init__(self, log: TrafficLog, sizes: Tensor) -> None:
        device, ground = sizes.device, survey(log)
        things = torch.tensor(log.things, dtype=torch.float32)
        kind = torch.tensor(np.where(log.present, log.kinds, -1))
        ego = torch.tensor(log.ego, dtype=torch.float32)
        ego_claims = torch.cat(
            [ego[:, :2], torch.tensor([9, 2.5]).expand(len(ego), 2), ego[:, 2:3]], 1
        )
        claims = torch.cat([things[kind >= 0][:, (0, 1, 2, 3, 5)], ego_claims])
        scenery, scenery_kind = _furnish(ground, claims, sizes.cpu())
        self._scenery = torch.cat([scenery, torch.zeros(_LEAST_ROWS, 8)]).to(device)
        self._scenery_kind = torch.cat([scenery_kind, torch.full((_LEAST_ROWS,), -1)]).to(device)
        self._things, self._kind, self._ego = things.to(device), kind.to(device), ego.to(device)
        self._times = torch.tensor(log.times, dtype=torch.float32, device=device)
        self._ground = ground._replace(distances=ground.distances.to(device))
        self._origin = log.origin

    def scene(self, seeds: Tensor, times: Tensor) -> Scene:
        after = torch.searchsorted(self._times, times).clamp(1, len(self._times) - 1)
        before = after - 1
        share = (times - self._times[before]) / (self._times[after] - self._times[before])
        share = share.clamp(0, 1)
        ego = torch.lerp(self._ego[before], self._ego[after], share[..., None])
        things = torch.lerp(self._things[before], self._things[after], share[..., None, None])
        kind = self._kind[torch.where(share < 0.5, before, after)]
        return Scene(
            self._ground,
            ego,
            torch.cat([things, self._scenery.expand(*times.shape, -1, -1)], 2),
            torch.cat([kind, self._scenery_kind.expand(*times.shape, -1)], 2),
            self._origin,
        )


def _furnish(ground: Survey, claims: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Things (n, 8) along the kerbs and their kinds, clear of the road and of claims (m, 5)."""
    x, y = _kerb_points(ground).unbind(-1)
    rise = [
        ground.surface(x + dx, y + dy).road - ground.surface(x - dx, y - dy).road
        for dx, dy in ((1.0, 0.0), (0.0, 1.0))
    ]
    yaw = torch.atan2(rise[1], rise[0]) + torch.pi / 2  # so that the road is on a thing's left
    seed = torch.zeros(1, dtype=torch.int64)
    pick, back, bulk, *own = (each[0] for each in chance.draw(seed, chance.CAST, 6, len(x)))
    is_house = torch.arange(len(x)) % 3 == 0
    kind = torch.where(is_house, kinds.BUILDING, kerbside_kind(0.65 * pick))
    length, width, height = sized(sizes, kind, bulk, tuple(own))
    dx, dy = turned(0 * x, -torch.where(is_house, width / 2 + 4.5 + 5 * back, 0.7), yaw)
    x, y = x + dx, y + dy
    u, v = torch.cartesian_prod(*[torch.linspace(-0.5, 0.5, 5)] * 2).T[..., None]
    dx, dy = turned(u * length, v * width, yaw)
    kept = ground.surface(x + dx, y + dy).road.amin(0) > torch.where(is_house, 3.0, 0.1)
    plots = torch.stack([x, y, length + 0.5, width + 0.5, yaw], -1)
    for some in torch.split(claims, 1024):
        kept &= ~overlapping(plots, some).any(1)
    things = torch.stack([x, y, length, width, height, yaw, 0 * x, 0 * x], -1)
    return things[kept], kind[kept]


def _kerb_points(ground: Survey) -> Tensor:
    road = (ground.distances[0, 0] < 0).numpy().astype(np.uint8)
    outlines, _ = cv2.findContours(road, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    step = max(round(_PLOT / 3 / ground.cell / 1.1), 1)
    cells = np.concatenate([np.zeros((0, 2)), *(outline[::step, 0] for outline in outlines)])
    return torch.tensor(cells[:4000] * ground.cell + ground.corner, dtype=torch.float32)
