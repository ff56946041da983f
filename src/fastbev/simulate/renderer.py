"""From things in the ego frame to images, in stages of few kernels each. F counts frames."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from fastbev.geometry import Rig
from fastbev.simulate import casting, kinds, streets
from fastbev.simulate.casting import MISS, Solids, Tiles, in_solid, lookup, tile_rig
from fastbev.simulate.kinds import Catalogue, Compiler, Ground, turned
from fastbev.simulate.streets import PAINT, SENSOR, WEATHER, between, draw, key, mix, uniform

# The shadow map is finest at the vehicle: x metres lie at x / (|x| + _SHADOW_KNEE) / _SHADOW_EDGE.
_SHADOW_KNEE, _SHADOW_EDGE = 20.0, 0.8

Rgb = list[Tensor]

# Uncompiled, every step stores its result, so rays go in batches of this many tests.
_CPU_TESTS, _GPU_TESTS = 2**18, 2**25


class Weather(NamedTuple):
    """Each field is (F, 1, 1)."""

    sun_x: Tensor  # a unit vector in the ego frame
    sun_y: Tensor
    sun_z: Tensor
    sunshine: Tensor  # 0 under an overcast sky
    haze: Tensor
    asphalt: Tensor
    pavement: Tensor
    pavement_width: Tensor
    dryness: Tensor
    wear: Tensor
    exposure: Tensor
    warmth: Tensor
    grain: Tensor


def weather_of(seeds: Tensor, yaw: Tensor) -> Weather:
    u = [each[..., None] for each in draw(seeds, WEATHER, 12, 1)]
    bearing, elevation = 2 * torch.pi * u[0] - yaw[:, None, None], between(u[1], 0.45, 1.25)
    return Weather(
        bearing.cos() * elevation.cos(),
        bearing.sin() * elevation.cos(),
        elevation.sin(),
        (1.6 * u[2] - 0.2).clamp(0, 1),
        between(u[3] ** 2, 0.001, 0.006),
        between(u[4], 0.22, 0.42),
        between(u[5], 0.5, 0.68),
        between(u[6], 2.2, 4.5),
        u[7],
        between(u[8], 0.6, 1.0),
        between(u[9], 0.75, 1.25),
        between(u[10], -0.06, 0.08),
        between(u[11], 0.004, 0.03),
    )


def paint_of(seeds: Tensor, rows: Tensor, kind: Tensor) -> Tensor:
    """(8, F, n): two colours, mottle and build. Among the classes, kind makes no difference."""
    counters = rows * 16 + torch.arange(12, device=rows.device)[:, None, None]
    u = uniform(key(seeds, PAINT)[:, None], counters)
    is_wall = kind == kinds.BUILDING
    channels = []
    for hue, saturation, value in (u[:3], u[3:6]):
        hue = torch.where(is_wall, 0.02 + 0.12 * hue, hue)
        saturation = saturation**1.5 * torch.where(is_wall, 0.5, 0.95)
        value = torch.where(is_wall, between(value, 0.45, 0.9), between(value, 0.12, 0.95))
        for third in range(3):
            wave = (0.5 - (2 * torch.pi * (hue - third / 3)).cos()).clamp(0, 1)
            channels.append(value * (1 - saturation * wave))
    return torch.stack([*channels, u[6], u[7]])


def noise_texture(device: torch.device) -> Tensor:
    seed = torch.zeros(1, dtype=torch.int64, device=device)
    return draw(seed, streets.TEXTURE, 1, 128 * 128)[0].view(1, 1, 128, 128) - 0.5


def casters(things: Tensor, kind: Tensor, weather: Weather) -> Tensor:
    """(13, F, n), as `shadow_map` reads them.

    A box's shadow is its footprint swept away from the sun: a hexagon. A tree's is its crown's.
    """
    x, y, length, width, height, yaw = things[..., :6].unbind(-1)
    is_tree = kind == kinds.TREE
    scale, bottom = torch.where(is_tree, 5.5, 0.42), torch.where(is_tree, 0.6, 0.0)
    long, wide = length * scale, width * scale
    sx, sy = turned(weather.sun_x[:, 0], weather.sun_y[:, 0], -yaw)
    reach = 0.45 * height / weather.sun_z[:, 0]
    shift, sweep = reach * (1 + bottom), reach * (1 - bottom)
    nx, ny = sy / torch.hypot(sx, sy), -sx / torch.hypot(sx, sy)
    footprint = (torch.where(kind < 0, MISS, x), y, yaw.cos(), yaw.sin(), length / 2, width / 2)
    box = (sx * shift, sy * shift, long + sweep * sx.abs(), wide + sweep * sy.abs())
    return torch.stack([*footprint, *box, nx, ny, long * nx.abs() + wide * ny.abs()])


def shadow_map(table: Tensor, side: int) -> Tensor:
    """(F, 2, side, side): signed distances to the sun's shadows and to what covers the ground."""
    x, y, cos, sin, long, wide, *hexagon = table[:, :, None, None].unbind()
    shift_x, shift_y, reach_x, reach_y, nx, ny, flank = hexagon
    steps = ((torch.arange(side, device=x.device) + 0.5) * 2 / side - 1) * _SHADOW_EDGE
    metres = _SHADOW_KNEE * steps / (1 - steps.abs())
    dx, dy = metres[:, None] - x, metres[:, None, None] - y
    px, py = cos * dx + sin * dy, cos * dy - sin * dx
    contact = torch.maximum(px.abs() - long, py.abs() - wide)
    px, py = px + shift_x, py + shift_y
    ends = torch.maximum(px.abs() - reach_x, py.abs() - reach_y)
    cast = torch.maximum(ends, (px * nx + py * ny).abs() - flank)
    return torch.stack([cast.amin(-1), contact.amin(-1)], 1).clamp(max=4)


def _noise(texture: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Smooth noise within 0.5 of 0, with features about 1 apart."""
    points = torch.stack([x, y], -1) / 64
    points = (points - 4 * torch.round(points / 4)).abs() - 1
    maps = texture.expand(len(x), -1, -1, -1)
    return grid_sample(maps, points, align_corners=True)[:, 0]


def _blend(under: Rgb, over: Rgb, cover: Tensor) -> Rgb:
    return [a + (b - a) * cover for a, b in zip(under, over, strict=True)]


def _cover(distance: Tensor, blur: Tensor) -> Tensor:
    return (0.5 - distance / blur).clamp(0, 1)


def _hazy(colour: Rgb, distance: Tensor, weather: Weather) -> Rgb:
    fog = 1 - (-distance * weather.haze).exp()
    return [c + (air - c) * fog for c, air in zip(colour, (0.78, 0.83, 0.88), strict=True)]


def shade_backdrop(
    origins: Tensor,
    rays: Tensor,
    pitch: Tensor,
    ego: Tensor,
    ground: Ground,
    shadows: Tensor,
    weather: Weather,
    texture: Tensor,
) -> list[Tensor]:
    """Red, green, blue and range, each (F, n, R), of the ground or the sky."""
    dx, dy, dz = rays.unbind()
    is_sky = dz > -1e-3
    steepness = dz.abs().clamp(min=1e-3)
    distance = origins[2] / steepness
    x, y = origins[0] + distance * dx, origins[1] + distance * dy
    ego_x, ego_y, yaw = ego[:, :3, None, None].unbind(1)
    wx, wy = turned(x, y, yaw)
    wx, wy = wx + ego_x, wy + ego_y
    surface = ground.surface(wx, wy)
    # Between a pixel's width on the ground and its far greater length.
    blur = 0.5 * distance * pitch * steepness.rsqrt()

    # One lookup serves both the ground's blotches and the clouds.
    cloud = 2.5 / (dz.abs() + 0.15)
    cloud_x, cloud_y = turned(dx * cloud, dy * cloud, yaw)
    u = torch.where(is_sky, cloud_x, 0.3 * wx) + 90 * weather.dryness
    v = torch.where(is_sky, cloud_y, 0.3 * wy)
    coarse, fine = _noise(texture, u, v), _noise(texture, 5.1 * u + 3.3 * v, 5.1 * v - 3.3 * u)
    fleck = fine / (1 + 4 * blur)

    dry = weather.dryness + 0.5 * coarse
    colour = [0.24 + 0.2 * dry, 0.38 + 0.05 * dry, 0.17 + 0.12 * dry]
    paving = weather.pavement * (1 + 0.2 * _cover(surface.road - 0.2, blur))
    paved = _cover(surface.road - weather.pavement_width, blur)
    colour = _blend(colour, [paving, paving * 0.97, paving * 0.92], paved)
    tar = weather.asphalt * (1 - 0.25 * _cover(-surface.road - 0.2, blur))
    colour = _blend(colour, [tar, tar, tar * 1.04], _cover(surface.road, blur))
    strength = weather.wear * (0.35 / blur).clamp(max=1)
    white, yellow = _cover(surface.white, blur) * strength, _cover(surface.yellow, blur) * strength
    colour = [c + (0.92 - c) * white for c in colour]
    colour = [c + (to - c) * yellow for c, to in zip(colour, (0.9, 0.74, 0.2), strict=True)]

    points = torch.stack([each / (each.abs() + _SHADOW_KNEE) for each in (x, y)], -1) / _SHADOW_EDGE
    distances = grid_sample(shadows, points, padding_mode="border", align_corners=False)
    cast, contact = distances.unbind(1)
    mapped = torch.maximum(x.abs(), y.abs()) < _SHADOW_KNEE * _SHADOW_EDGE / (1 - _SHADOW_EDGE)
    light = 1 - 0.42 * weather.sunshine * _cover(cast + 0.3 * fleck, blur + 0.25) * mapped
    light = light * (1 - 0.55 * _cover(contact + 0.05, blur + 0.5) * mapped)
    light = light * (0.92 + 0.2 * weather.sunshine) * (1 + 0.16 * coarse / (1 + blur) + 0.1 * fleck)
    colour = _hazy([c * light for c in colour], distance, weather)

    height = (2.5 * dz).clamp(0, 1).sqrt()
    clouds = (2.2 * coarse + 0.4 * fine + 1.1 - 1.3 * weather.sunshine).clamp(0, 1)
    sky = [0.78 - 0.45 * height, 0.83 - 0.29 * height, 0.88 + 0.02 * height]
    sky = _blend(sky, [0.86 - 0.12 * coarse] * 3, clouds * (8 * dz).clamp(0, 1))
    colour = [torch.where(is_sky, above, below) for above, below in zip(sky, colour, strict=True)]
    return [*colour, torch.where(is_sky, MISS, distance)]


def shade_solids(
    origins: Tensor,
    rays: Tensor,
    distance: Tensor,
    index: Tensor,
    backdrop: list[Tensor],
    solids: Solids,
    patches: Tensor,
    weather: Weather,
    texture: Tensor,
) -> list[Tensor]:
    """Red, green, blue and thing, each (F, n, R), of rays that meet solid `index` at `distance`."""
    is_hit = distance < backdrop[3]
    distance = torch.where(is_hit, distance, 0.0)
    shape, look = lookup(solids.shape, index), lookup(solids.look, index)
    number = lookup(solids.number[None], index)[0].clamp(min=0)
    x, y, z = in_solid(shape, *[origins[i] + distance * rays[i] - shape[i] for i in range(3)])
    slope_x, slope_y, wx, wy, wz = shape[8:]

    # Of the surfaces that bound the solid, the point is on the one whose measure is greatest.
    end, side, cap = x.abs() + slope_x * (z + 1), y.abs() + slope_y * (z + 1), z.abs()
    upright = torch.maximum(end, side)
    on_cap = cap > upright
    on_end = ~on_cap & (end > side)
    on_side = ~on_cap & ~on_end
    rounded = wx * x * x + wy * y * y + wz * z * z > torch.maximum(cap, upright) ** 2
    nx = torch.where(rounded, wx * x, x.sign() * on_end) * shape[5]
    ny = torch.where(rounded, wy * y, y.sign() * on_side) * shape[6]
    nz = torch.where(on_cap, z.sign(), torch.where(on_end, slope_x, slope_y))
    nz = torch.where(rounded, wz * z, nz) * shape[7]
    unit = (nx * nx + ny * ny + nz * nz + 1e-12).rsqrt()
    nx, ny = shape[3] * nx - shape[4] * ny, shape[4] * nx + shape[3] * ny
    sunward = (nx * weather.sun_x + ny * weather.sun_y + nz * weather.sun_z) * unit
    light = 0.74 + 0.2 * nz * unit + 0.08 * sunward + 0.4 * weather.sunshine * sunward.clamp(min=0)

    across = torch.where(on_end, y, x)
    metres_across = across / torch.where(on_end, shape[6], shape[5])
    metres_up = (z + 1) / shape[7]
    across = across / (1 - torch.where(on_end, slope_y, slope_x) * (z + 1)).clamp(min=0.1)
    mottle = 1 + look[3] * _noise(texture, 3 * metres_across + 50 * look[0], 3 * metres_up)
    colour = [channel * mottle for channel in look[:3]]
    face = torch.where(on_end, (x < 0).long(), 2 + on_cap.long())
    for table in patches.unbind():
        middle, narrow, level, flat, is_round, repeats = [
            row[number] for row in table[4:10].unbind()
        ]
        u, v = metres_across * repeats, metres_up * repeats
        u = torch.where(repeats > 0, 2 * (u - u.round()), across)
        v = torch.where(repeats > 0, 2 * (v - v.floor()) - 1, z)
        u, v = ((u.abs() - middle) * narrow) ** 2, ((v - level) * flat) ** 2
        inside = torch.maximum(u, v) + is_round * torch.minimum(u, v) < table[face, number]
        colour = [torch.where(inside, table[10 + c][number], colour[c]) for c in range(3)]
    colour = _hazy([channel * light for channel in colour], distance, weather)
    return [
        *[torch.where(is_hit, colour[c], backdrop[c]) for c in range(3)],
        torch.where(is_hit, lookup(solids.thing[None], index)[0], -1).to(torch.int16),
    ]


def develop(
    shaded: list[Tensor], rank: Tensor, tiles: Tiles, weather: Weather, keys: Tensor
) -> tuple[Tensor, Tensor]:
    """Images (F, N, H, W, 3), and the thing in each pixel, from the rays of ranked tiles.

    Each of `shaded` is (F, tiles, samples, pixels); `rank` (F, tiles) says where each tile went.
    """
    *colours, things = shaded
    frames, _, _, pixels = things.shape
    pixel_index = rank[:, tiles.tile_of_pixel.flatten()] * pixels + tiles.place_of_pixel.flatten()
    colour = [channel.mean(2).flatten(1).gather(1, pixel_index) for channel in colours]
    thing = things[:, :, 0].flatten(1).gather(1, pixel_index)
    cameras = len(tiles.shown)
    gain = between(draw(keys[0], SENSOR, 1, cameras)[0], 0.9, 1.1)
    gain = gain[..., None] * weather.exposure
    counters = torch.arange(pixel_index.shape[1], device=pixel_index.device)
    bits = mix(keys[1][:, None] + counters).view(frames, cameras, -1)
    channels = [
        colour[c].view(frames, cameras, -1) * gain * (1 + (1 - c) * weather.warmth)
        + weather.grain * (((bits >> (10 * c)) & 1023) / 512 - 1)
        for c in range(3)
    ]
    shown = tiles.shown.flatten(1)
    images = torch.stack(
        [(c.clamp(0, 1) * shown * 255 + 0.5).to(torch.uint8) for c in channels], -1
    )
    size = (frames, *tiles.shown.shape)
    return images.view(*size, 3), torch.where(tiles.shown, thing.view(size), -1)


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
) -> tuple[casting.Solids, Weather, Tensor, Tensor]:
    solids = casting.assemble(things, kind, paint_of(seeds, rows, kind), times, table)
    moment = mix(key(seeds, SENSOR) + (times * 1000).round().long())
    weather = weather_of(seeds, ego[:, 2])
    return solids, weather, casters(things, kind, weather), torch.stack([seeds, moment])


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
        self._texture = noise_texture(self._device)
        _, count, rays = self._tiles.rays.shape
        busy, (many, few) = math.ceil(count * casting.BUSY_SHARE), casting.CANDIDATES
        self._tiers = [tier for tier in ((0, busy, many), (busy, count, few)) if tier[0] < tier[1]]
        tests = rays * sum((stop - start) * most for start, stop, most in self._tiers)
        self._frames_at_once = 0 if self._trims else _GPU_TESTS // max(tests, count * 1024)
        pixels = math.sqrt(self._tiles.shown[0].numel())
        self._shadow_side = 16 * min(max(round(pixels / 32), 2), 16)
        self._prepare, self._outline = compiled(_prepare, light=True), compiled(casting.outline)
        self._count, self._aim = compiled(casting.count_candidates), compiled(casting.aim)
        self._nearest, self._shadow_map = compiled(_nearest_in_tiers), compiled(shadow_map)
        self._backdrop = compiled(shade_backdrop)
        self._solids, self._develop = compiled(shade_solids), compiled(develop)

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
        things, kind, rows, seeds, times, ego, positions, tilt = frames
        tiles, catalogue = self._tiles, self._catalogue
        solids, weather, casters, keys = self._prepare(
            things, kind, rows, seeds, times, ego, catalogue.solids
        )
        of_solids, of_tiles = self._outline(solids, positions, tilt, tiles)
        if self._trims:
            casters = casters[:, :, kind[0] >= kind.max().clamp(max=0)]
            of_solids = of_solids[..., : int((solids.number >= 0).sum()) + 1]
        shadows = self._shadow_map(casters, self._shadow_side)
        counts = self._count(of_solids, of_tiles)
        order, totals, candidates = casting.list_candidates(counts, casting.CANDIDATES[0])
        batches = []
        for tiers in self._batches(totals):
            part = slice(tiers[0][0], tiers[-1][1])
            origins, rays = self._aim(tiles, order[:, part], positions, tilt)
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
