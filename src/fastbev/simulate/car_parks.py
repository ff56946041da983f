"""Car parks beside a seed's main street: rows of cars side by side, which hide one another."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastbev.simulate import chance, kinds
from fastbev.simulate.chance import between
from fastbev.simulate.scene import DRIVE_SECONDS, Scene, Surface, spread, turned
from fastbev.simulate.streets import Streets, advance
from fastbev.simulate.traffic import Traffic, sized

_BAYS, _BAY_WIDTH, _BAY_LENGTH, _AISLE = 20, 2.7, 5.8, 6.0
_ROWS = 4  # in pairs, back to back, each followed by an aisle


class Lots(NamedTuple):
    """Streets, and rectangles (B, 2) of tarmac to their right and left."""

    streets: Streets
    x: Tensor  # the middle of the side that faces the street
    y: Tensor
    outwards: Tensor  # a yaw
    half_length: Tensor
    depth: Tensor  # negative for none

    def of(self, drives: Tensor) -> "Lots":
        return Lots(self.streets.of(drives), *[field[drives] for field in self[1:]])

    def known(self, x: Tensor, y: Tensor) -> Tensor:
        return self.streets.known(x, y)

    def surface(self, x: Tensor, y: Tensor) -> Surface:
        surface = self.streets.surface(x, y)
        return surface._replace(road=torch.minimum(surface.road, self.distance(x, y)))

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        """To the nearer rectangle, negative inside."""
        both = []
        for side in range(2):
            x0, y0, outwards, half_length, depth = (spread(f[:, side], x) for f in self[1:])
            out, along = turned(x - x0, y - y0, -outwards)
            both.append(torch.maximum(along.abs() - half_length, torch.maximum(-out, out - depth)))
        return torch.minimum(*both)


class CarParks:
    """The scenes of `traffic`, with a car park on each side of the street by the chance `share`."""

    def __init__(self, traffic: Traffic, share: float, sizes: Tensor) -> None:
        self._traffic, self._share, self._sizes = traffic, share, sizes
        self._sides = torch.tensor([-1.0, 1.0], device=sizes.device)
        place = torch.arange(2 * _ROWS * _BAYS, device=sizes.device)
        self._lot, row = place // (_ROWS * _BAYS), place // _BAYS % _ROWS
        self._along = (place % _BAYS - (_BAYS - 1) / 2) * _BAY_WIDTH
        self._out = (row + 0.5) * _BAY_LENGTH + row // 2 * _AISLE

    def scene(self, seeds: Tensor, times: Tensor) -> Scene:
        middle = torch.full_like(times[:, :1], DRIVE_SECONDS / 2)
        scene = self._traffic.scene(seeds, torch.cat([middle, times], 1))
        assert isinstance(scene.ground, Streets)
        lots, filled = self._laid_out(seeds, scene.ground)

        # Whatever stands on a car park, or may walk onto one, makes way.
        x, y, length, width, _, _, vx, vy = scene.things[:, 0].unbind(-1)
        reach = length.hypot(width) / 2 + vx.hypot(vy) * DRIVE_SECONDS * 0.7
        stays = (lots.streets.distances(x, y)[0] < 0) & (scene.kinds[:, 0] != kinds.PEDESTRIAN)
        old = torch.where(stays | (lots.distance(x, y) > reach), scene.kinds[:, 0], -1)

        cars, kind = self._cars(seeds, lots, filled)
        count = times.shape[1]
        things = torch.cat([scene.things[:, 1:], cars[:, None].expand(-1, count, -1, -1)], 2)
        all_kinds = torch.cat([old, kind], 1)[:, None].expand(-1, count, -1)
        return Scene(lots, scene.ego[:, 1:], things, all_kinds)

    def _laid_out(self, seeds: Tensor, streets: Streets) -> tuple[Lots, Tensor]:
        """With the share of each one's bays that are taken."""
        present, place, gap, length, rows, filled = chance.draw(seeds, chance.CAR_PARKS, 6, 2)
        main = Streets(*[field[:, :1] for field in streets])
        x, y, yaw = advance(main.x, main.y, main.yaw, main.curvature, between(place, -30, 30))
        outwards = yaw + self._sides * torch.pi / 2
        out = main.half_width + between(gap, -6, 9).clamp(min=0)
        count = (rows * _ROWS).floor() + 1
        depth = count * _BAY_LENGTH + (count / 2).floor() * _AISLE
        depth = torch.where(present < self._share, depth, -1e3)
        half_length = between(length, 4, _BAYS / 2 + 1).floor() * _BAY_WIDTH
        x, y = x + out * outwards.cos(), y + out * outwards.sin()
        return Lots(streets, x, y, outwards, half_length, depth), between(filled, 0.3, 1)

    def _cars(self, seeds: Tensor, lots: Lots, filled: Tensor) -> tuple[Tensor, Tensor]:
        """Things (B, bays, 8) and their kinds."""
        keep, aim, skew, bulk, *own = chance.draw(seeds, chance.BAYS, 7, len(self._lot))
        x, y, outwards, half_length, depth = (field[:, self._lot] for field in lots[1:])
        dx, dy = turned(self._out, self._along, outwards)
        x, y, zero = x + dx, y + dy, torch.zeros_like(keep)
        size = sized(self._sizes, zero.long() + kinds.CAR, bulk, tuple(own))
        yaw = outwards + torch.pi * (aim < 0.5) + 0.1 * (skew - 0.5)
        inside = (self._out < depth) & (self._along.abs() < half_length)
        clear = lots.streets.distances(x, y)[0] > _BAY_LENGTH / 2 - 0.1
        taken = inside & clear & (keep < filled[:, self._lot])
        return torch.stack([x, y, *size, yaw, zero, zero], -1), torch.where(taken, kinds.CAR, -1)
