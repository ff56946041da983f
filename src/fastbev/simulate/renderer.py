"""From things in the ego frame to images, in stages that each compile to a few kernels."""

import math

import torch
from torch import Tensor

from fastbev.geometry import Rig
from fastbev.simulate import casting, chance, shading
from fastbev.simulate.kinds import Catalogue
from fastbev.simulate.scene import Compiler, Ground
from fastbev.simulate.tiles import tile_rig

# Uncompiled, every step stores its result, so rays go in batches of this many tests.
_CPU_TESTS, _GPU_TESTS = 2**18, 2**25


def _nearest_in_tiers(
    shapes: list[Tensor], candidates: Tensor, origins: Tensor, rays: Tensor
) -> tuple[Tensor, Tensor]:
    distances, places, start = [], [], 0
    for shape in shapes:
        part = slice(start, start + shape.shape[2])
        distance, place = casting.nearest(shape, origins[:, :, part], rays[:, :, part])
        distances.append(distance)
        places.append(place)
        start += shape.shape[2]
    return torch.cat(distances, 1), candidates.gather(2, torch.cat(places, 1))


def _prepare(
    things: Tensor,
    kind: Tensor,
    rows: Tensor,
    seeds: Tensor,
    times: Tensor,
    ego: Tensor,
    table: Tensor,
) -> tuple[casting.Solids, shading.Weather, Tensor, Tensor]:
    solids = casting.assemble(things, kind, shading.paint_of(seeds, rows, kind), times, table)
    moment = chance.mix(chance.key(seeds, chance.SENSOR) + (times * 1000).round().long())
    weather = shading.weather_of(seeds, ego[:, 2])
    return solids, weather, shading.casters(things, kind, weather), torch.stack([seeds, moment])


class Renderer:
    def __init__(
        self, rig: Rig, samples: int, catalogue: Catalogue, compiled: Compiler, whole: bool
    ) -> None:
        """With `whole`, all rays of all frames go through each stage at once."""
        self._device = catalogue.sizes.device
        self._samples, self._catalogue, self._whole = samples, catalogue, whole
        # On the CPU reading a count waits for nothing, so unused places are skipped.
        self._trims = self._device.type == "cpu" and not whole
        self._tiles = tile_rig(rig, samples, self._device)
        self._texture = shading.noise_texture(self._device)
        _, count, rays = self._tiles.rays.shape
        busy, (many, few) = math.ceil(count * casting.BUSY_SHARE), casting.CANDIDATES
        self._tiers = [tier for tier in ((0, busy, many), (busy, count, few)) if tier[0] < tier[1]]
        tests = rays * sum((stop - start) * most for start, stop, most in self._tiers)
        self._frames_at_once = 0 if self._trims else _GPU_TESTS // max(tests, count * 1024)
        pixels = math.sqrt(self._tiles.shown[0].numel())
        self._shadow_side = 16 * min(max(round(pixels / 32), 2), 16)
        self._prepare, self._outline = compiled(_prepare, light=True), compiled(casting.outline)
        self._count, self._aim = compiled(casting.count_candidates), compiled(casting.aim)
        self._nearest, self._shadow_map = compiled(_nearest_in_tiers), compiled(shading.shadow_map)
        self._backdrop = compiled(shading.shade_backdrop)
        self._solids, self._develop = compiled(shading.shade_solids), compiled(shading.develop)

    def render(self, ground: Ground, drives: Tensor, *frames: Tensor) -> tuple[Tensor, Tensor]:
        """Images and the thing in each pixel. `frames` are the arguments of `_render`."""
        if self._whole:
            return self._render(ground.of(drives), *frames)
        step = max(self._frames_at_once, 1)
        each = [
            self._render(ground.of(drives[i : i + step]), *(part[i : i + step] for part in frames))
            for i in range(0, len(drives), step)
        ]
        return torch.cat([images for images, _ in each]), torch.cat([things for _, things in each])

    def _render(self, ground: Ground, *frames: Tensor) -> tuple[Tensor, Tensor]:
        things, kind, rows, seeds, times, ego, eyes, tilt = frames
        tiles, catalogue = self._tiles, self._catalogue
        solids, weather, casters, keys = self._prepare(
            things, kind, rows, seeds, times, ego, catalogue.solids
        )
        of_solids, of_tiles = self._outline(solids, eyes, tilt, tiles)
        if self._trims:
            casters = casters[:, :, kind[0] >= kind.max().clamp(max=0)]
            of_solids = of_solids[..., : int((solids.number >= 0).sum()) + 1]
        shadows = self._shadow_map(casters, self._shadow_side)
        counts = self._count(of_solids, of_tiles)
        order, totals, candidates = casting.list_candidates(counts, casting.CANDIDATES[0])
        batches = []
        for tiers in self._batches(totals):
            part = slice(tiers[0][0], tiers[-1][1])
            origins, rays = self._aim(tiles, order[:, part], eyes, tilt)
            shapes = [casting.pick(solids.shape, candidates[:, a:b, :most]) for a, b, most in tiers]
            distance, index = self._nearest(shapes, candidates[:, part], origins, rays)
            pitch = tiles.pitch[order[:, part, None]]
            light = (weather, self._texture)
            backdrop = self._backdrop(origins, rays, pitch, ego, ground, shadows, *light)
            shaded = self._solids(
                origins, rays, distance, index, backdrop, solids, catalogue.patches, *light
            )
            batches.append([each.reshape(*each.shape[:2], self._samples, -1) for each in shaded])
        shaded = batches[0]
        if len(batches) > 1:
            shaded = [torch.cat(parts, 1) for parts in zip(*batches, strict=True)]
        return self._develop(shaded, order.argsort(dim=1), tiles, weather, keys)

    def _batches(self, totals: Tensor) -> list[list[tuple[int, int, int]]]:
        """Batches of runs of ranked tiles: the start, the stop, and the solids that each tests."""
        if self._whole or self._frames_at_once:
            return [self._tiers]
        tests, rays = _CPU_TESTS if self._trims else _GPU_TESTS, self._tiles.rays.shape[2]
        batches = []
        for start, stop, most in self._tiers:
            while start < stop:
                if self._trims:
                    most = min(most, max(int(totals[0, start]), 1))
                end = min(start + max(tests // (rays * max(most, 4)), 1), stop)
                batches.append([(start, end, most)])
                start = end
        return batches
