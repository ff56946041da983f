"""Who is where in a seed's drive, on its streets and in its car parks.

Every drive has the same list of roles. Each is cast at random and given a path in closed form.
Then any that would leave its proper ground, or touch one earlier in the list, is left out.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastbev.simulate import kinds
from fastbev.simulate.kinds import DRIVE_SECONDS, Compiler, Scene, Surface, overlapping, turned
from fastbev.simulate.streets import (
    BAYS,
    CAR_PARKS,
    CAST,
    CROSSING,
    LANES,
    Streets,
    advance,
    between,
    draw,
    lay_out,
    sign,
)

# Roles in order of right of way. Those before PARKED may move.
EGO, DRIVING, RIDING, WALKING, PARKED, WORKS, STRAY, HOUSE, KERBSIDE, GARDEN = range(10)

# Role, street, lane, and places on each side of the street.
_ROLES = (
    *((DRIVING, street, 0, 6) for street in (1, 2)),
    *((DRIVING, 0, lane, 12) for lane in (0, 1)),
    (RIDING, 0, 0, 6),
    (RIDING, 1, 0, 2),
    (WALKING, 0, 0, 14),
    (WALKING, 1, 0, 4),
    (PARKED, 0, 0, 32),
    (PARKED, 1, 0, 16),
    (PARKED, 2, 0, 8),
    (WORKS, 0, 0, 8),
    (STRAY, 0, 0, 8),
    (HOUSE, 0, 0, 15),
    *((HOUSE, street, 0, 8) for street in (1, 2)),
    (KERBSIDE, 0, 0, 20),
    (KERBSIDE, 1, 0, 8),
    (GARDEN, 0, 0, 8),
)
_KIND_OF_ROLE = {
    RIDING: kinds.CYCLIST,
    WALKING: kinds.PEDESTRIAN,
    WORKS: kinds.CONE,
    HOUSE: kinds.BUILDING,
    GARDEN: kinds.BUSH,
}
_MOVERS = 1 + sum(2 * places for role, _, _, places in _ROLES if role < PARKED)
_STEP = 0.5  # seconds between the moments at which paths are checked
_TANGENT = 7.0  # metres from the start of a turn to the corner that it cuts
_TURNING_SPEED = 6.0

_BAYS, _BAY_WIDTH, _BAY_LENGTH, _AISLE = 20, 2.7, 5.8, 6.0
_ROWS = 4  # in pairs, back to back, each followed by an aisle


class Roles(NamedTuple):
    """Each field is (rows,). A row of things on one side of one street shares a `group`."""

    role: Tensor
    street: Tensor
    lane: Tensor
    side: Tensor  # 1 for left
    place: Tensor  # 0 in the middle of the group
    group: Tensor

    @staticmethod
    def on(device: torch.device) -> "Roles":
        groups = [(*role, side) for role in _ROLES for side in (-1, 1)]
        rows = [
            (role, street, lane, side, place - places // 2, group)
            for group, (role, street, lane, places, side) in enumerate(groups)
            for place in range(places)
        ]
        own_lane = next(row[-1] for row in rows if row[:4] == (DRIVING, 0, 0, -1))
        table = np.array([(EGO, 0, 0, -1, 0, own_lane), *rows]).T
        return Roles(*[torch.tensor(column, device=device) for column in table])


class Cast(NamedTuple):
    """Each field is (B, rows). A path is three arcs, of which the middle one is the turn."""

    kind: Tensor  # -1 for none
    length: Tensor
    width: Tensor
    height: Tensor
    x: Tensor  # the pose at which the turn starts
    y: Tensor
    yaw: Tensor
    bend_before: Tensor
    bend: Tensor
    bend_after: Tensor
    turn_length: Tensor
    travelled: Tensor  # past that pose, in the middle of the drive
    speed: Tensor  # the mean; it swings by `surge`
    surge: Tensor
    rhythm: Tensor
    phase: Tensor


def _select(role: Tensor, choices: Mapping[int, Tensor | int], otherwise: Tensor) -> Tensor:
    for wanted, value in choices.items():
        otherwise = torch.where(role == wanted, value, otherwise)
    return otherwise


def kerbside_kind(pick: Tensor) -> Tensor:
    """Trees, lamps, bins, posts and parked bicycles, from a uniform number."""
    return kinds.TREE + (pick > 0.4).long() + (pick > 0.65) + (pick > 0.77) + (pick > 0.9)


def sized(sizes: Tensor, kind: Tensor, bulk: Tensor, own: tuple[Tensor, ...]) -> list[Tensor]:
    """Length, width and height, which grow together with `bulk`."""
    return [
        between((bulk + each) / 2, sizes[:, 0, axis][kind], sizes[:, 1, axis][kind])
        for axis, each in enumerate(own)
    ]


def cast_drive(seeds: Tensor, roles: Roles, sizes: Tensor) -> tuple[Streets, Cast]:
    streets = lay_out(seeds)
    street = Streets(*[field[:, roles.street] for field in streets])
    role, side = roles.role, roles.side.float()
    pick, keep, slide, drift, aim, pace, habit, bulk, *proportions = draw(
        seeds, CAST, 11, len(role)
    )
    shared = draw(seeds, LANES, 7, 2 * len(_ROLES))
    density, flow, shift, surge, rhythm, phase = [each[:, roles.group] for each in shared[:6]]
    red_light, busy, built_up = shared[6][:, :1] < 0.2, shared[6][:, 1:2], shared[6][:, 2:3]
    is_ego, in_lane, on_main = role == EGO, role <= DRIVING, roles.street == 0

    vehicle = (pick < torch.where(role == DRIVING, 0.16, 0.07)).long()
    kind = _select(role, {KERBSIDE: kerbside_kind(pick), **_KIND_OF_ROLE}, vehicle)
    length, width, height = sized(sizes, kind, bulk, tuple(proportions))

    # A lane moves as one, so that its vehicles keep their distances.
    queueing = torch.where(on_main, red_light | (flow < 0.06), ~red_light & (flow < 0.5))
    lane_speed = torch.where(queueing, 0.0, between(flow, 1.0, 12.0))
    strolling = torch.where(pace < 0.25, 0.0, between(pace, 0.5, 1.8))
    own_speeds = {RIDING: between(pace, 1.5, 6.5), WALKING: strolling}
    speed = _select(role, own_speeds, lane_speed * in_lane)

    lane = torch.where(is_ego, (habit * street.lanes).floor(), roles.lane.float())
    kerb, lanes_end = street.half_width, street.median + street.lanes * street.lane_width
    has_parking, crosses = kerb - lanes_end > 2, (role == WALKING) & (habit < 0.25)
    out = _select(
        role,
        {
            RIDING: lanes_end - between(drift, -0.1, 0.6),
            WALKING: torch.where(crosses, kerb * drift, kerb + between(drift, 1.2, 3.0)),
            PARKED: kerb - width / 2 - between(drift, 0.05, 0.45),
            WORKS: between(surge, lanes_end - 1.0, kerb + 0.3) + 0.3 * drift,
            STRAY: kerb + between(drift, 5.5, 20.0),
            HOUSE: kerb + width / 2 + 3.6 + 12 * surge**2 + 2 * drift,
            KERBSIDE: kerb + 0.6,
            GARDEN: kerb + between(drift, 4.2, 7.0),
        },
        street.median + (lane + 0.5) * street.lane_width + 0.7 * (drift - 0.5),
    )
    place = roles.place + shift
    along = _select(
        role,
        {
            RIDING: (place + slide) * 24,
            WALKING: (place + 3 * slide - 1.5) * 11,
            PARKED: (place + 0.12 * slide) * between(flow, 5.9, 7.2),
            WORKS: roles.place * between(flow, 1.8, 7.0) + between(shift, -45, 45),
            STRAY: (place + slide) * 20,
            HOUSE: place * 18.5,
            KERBSIDE: (place + 0.5 * slide) * 11,
            GARDEN: (place + slide) * 22,
        },
        (place + 0.15 * slide) * (7.2 + 1.7 * lane_speed) * ~is_ego,
    )
    at_crossing = streets.half_width[:, 1:2] + between(slide, *CROSSING)
    at_crossing = streets.junction[:, 1:2] + sign(aim < 0.5) * at_crossing
    along = torch.where(crosses & on_main & (habit < 0.15), at_crossing, along)
    with_traffic = torch.pi * (side > 0)
    any_way = 2 * torch.pi * aim
    walking = torch.pi * (aim < 0.5) + crosses * torch.pi / 2
    heading = _select(
        role,
        {
            WALKING: torch.where(speed > 0, walking, any_way),
            PARKED: with_traffic + torch.pi * (habit < 0.12) + 0.08 * (aim - 0.5),
            WORKS: any_way,
            STRAY: any_way,
        },
        with_traffic,
    )
    share = _select(
        role,
        {
            DRIVING: (0.1 + 0.45 * density + 0.3 * busy) * (lane < street.lanes),
            RIDING: 0.3 + 0.5 * density,
            WALKING: 0.25 + 0.7 * density,
            PARKED: (1.25 * density - 0.1).clamp(max=0.92) * has_parking,
            WORKS: 0.9 * (density < 0.6),
            STRAY: density,
            HOUSE: 0.35 + 1.2 * built_up,
        },
        0.4 + 0.5 * density,
    )
    present = is_ego | ((keep < share) & (street.start < street.end))

    # Some slow vehicles on the main street turn off at the first junction.
    arm = sign(aim < 0.5)
    has_arm = torch.where(arm > 0, streets.end[:, 1:2], -streets.start[:, 1:2]) > 0
    turns = in_lane & on_main & has_arm & (speed > 0) & (speed < _TURNING_SPEED)
    turns = turns & (pace < torch.where(is_ego, 0.7, 0.15))
    junction, side_yaw = streets.junction[:, 1:2], streets.yaw[:, 1:2]
    along = torch.where(turns & is_ego, junction + between(slide, -15, 10), along)
    skew = side_yaw - streets.yaw[:, :1] - streets.curvature[:, :1] * junction
    left = side * out
    corner = junction + (skew.cos() * left + arm * streets.lane_width[:, 1:2] / 2) / skew.sin()
    anchor = torch.where(turns, corner + side * _TANGENT, along)

    x, y, yaw = advance(street.x, street.y, street.yaw, street.curvature, anchor)
    x, y, yaw = x - left * yaw.sin(), y + left * yaw.cos(), yaw + heading
    follow = street.curvature / (1 - street.curvature * left) * heading.cos()
    angle = kinds.wrapped(side_yaw + torch.pi * (arm < 0) - yaw)
    bend = torch.where(turns, (angle / 2).tan() / _TANGENT, follow)
    return streets, Cast(
        torch.where(present, kind, -1),
        length,
        width,
        height,
        x,
        y,
        yaw,
        follow,
        bend,
        follow * ~turns,
        torch.where(turns, angle / bend, 0.0),
        (anchor - along) * side,
        speed,
        torch.where(in_lane, (1.5 * surge).clamp(max=1) * (1 - speed / 13), 0.1),
        between(rhythm, 0.25, 0.6),
        2 * torch.pi * phase,
    )


def move(cast: Cast, times: Tensor) -> tuple[Tensor, Tensor]:
    """Things (B, T, rows, 8) as in a Scene, and their accelerations, at times (B, T)."""
    each = Cast(*[field[:, None] for field in cast])
    time = times[..., None] - DRIVE_SECONDS / 2
    beat, swing = each.rhythm * time + each.phase, each.speed * each.surge
    speed = each.speed + swing * beat.sin()
    gone = (
        each.travelled + each.speed * time + swing * (each.phase.cos() - beat.cos()) / each.rhythm
    )
    turning = torch.minimum(gone.clamp(min=0), each.turn_length)
    x, y, yaw = advance(each.x, each.y, each.yaw, each.bend, turning)
    bend = torch.where(gone < 0, each.bend_before, each.bend_after)
    x, y, yaw = advance(x, y, yaw, bend, gone - turning)
    size = [side.expand_as(x) for side in (each.length, each.width, each.height)]
    things = torch.stack([x, y, *size, yaw, speed * yaw.cos(), speed * yaw.sin()], -1)
    return things, swing * each.rhythm * beat.cos()


def claim_space(
    streets: Streets, cast: Cast, paths: Tensor, role: Tensor, ego_box: Tensor
) -> tuple[Tensor, Tensor]:
    """The rectangles (B, T, rows, 5) swept around each moment, and who is on its proper ground."""
    x, y, length, width, _, yaw, vx, vy = paths.unbind(-1)
    is_ego = role == EGO
    dx, dy = turned(ego_box[0] * is_ego, ego_box[1] * is_ego, yaw)
    length, width = torch.where(is_ego, ego_box[2], length), torch.where(is_ego, ego_box[3], width)
    swept = (vx * vx + vy * vy).sqrt() * _STEP * 1.15
    swing = torch.where(cast.turn_length > 0, 1.4, 0.0)[:, None]
    claims = torch.stack([x + dx, y + dy, length + swept + 0.3, width + swing + 0.15, yaw], -1)

    road, other = streets.distances(x, y)
    reach = (cast.length**2 + cast.width**2).sqrt() / 2
    farthest, nearest, to_junction = road.amax(1), road[:, 0], other[:, 0] - cast.length / 2
    waits_clear = (cast.speed > 0) | (to_junction > CROSSING[1])
    fits = _select(
        role,
        {
            DRIVING: (farthest < 0) & waits_clear,
            RIDING: farthest < 0,
            PARKED: (nearest < 0) & waits_clear,
            STRAY: nearest > reach,
            HOUSE: (nearest > cast.width / 2 + 3) & (other[:, 0] > reach + 1),
            KERBSIDE: nearest > 0.4,
            GARDEN: nearest > reach,
        },
        torch.ones_like(waits_clear),
    )
    return claims, fits & (cast.kind >= 0)


def give_way(claims: Tensor, present: Tensor, movers: int = _MOVERS) -> Tensor:
    """Who (B, rows) is present and never meets anyone earlier in the list."""
    row = torch.arange(present.shape[1], device=present.device)
    earlier = present[:, :, None] & (row[:, None] < row)
    moving = overlapping(claims[:, :, :movers], claims).any(1) & earlier[:, :movers]
    present = present & ~moving.any(1)
    still = overlapping(claims[:, 0, movers:], claims[:, 0]) & earlier[:, movers:]
    return present & ~(still & present[:, movers:, None]).any(1)


def _give_way_on_cpu(claims: Tensor, present: Tensor) -> Tensor:
    """The same, but for one drive at a time and those present only, which is far less work."""
    kept = present.clone()
    for drive, rows in enumerate(present):
        movers = int(rows[:_MOVERS].sum())
        kept[drive, rows] = give_way(claims[drive, :, rows][None], rows[rows][None], movers)[0]
    return kept


class Traffic:
    """Makes the scenes of seeds. `ego_box` is the middle x and y, the length and the width."""

    def __init__(self, ego_box: Tensor, sizes: Tensor, compiled: Compiler) -> None:
        self._ego_box, self._sizes, self._roles = ego_box, sizes, Roles.on(sizes.device)
        self._moments = torch.arange(-1, DRIVE_SECONDS + 1.1, _STEP, device=sizes.device)
        self._cast_drive, self._move = compiled(cast_drive, light=True), compiled(move, light=True)
        self._claim_space = compiled(claim_space, light=True)
        self._give_way = _give_way_on_cpu if sizes.device.type == "cpu" else compiled(give_way)

    def scene(self, seeds: Tensor, times: Tensor) -> Scene:
        streets, cast = self._cast_drive(seeds, self._roles, self._sizes)
        count = times.shape[1]
        moments = torch.cat([times, self._moments.expand(len(seeds), -1)], 1)
        things, acceleration = self._move(cast, moments)
        claims = self._claim_space(
            streets, cast, things[:, count:], self._roles.role, self._ego_box
        )
        kind = torch.where(self._give_way(*claims), cast.kind, -1)
        ego = things[:, :count, 0]
        ego = torch.stack([ego[..., 0], ego[..., 1], ego[..., 5], acceleration[:, :count, 0]], -1)
        return Scene(streets, ego, things[:, :count, 1:], kind[:, None, 1:].expand(-1, count, -1))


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
            x0, y0, outwards, half_length, depth = (kinds.spread(f[:, side], x) for f in self[1:])
            out, along = turned(x - x0, y - y0, -outwards)
            both.append(torch.maximum(along.abs() - half_length, torch.maximum(-out, out - depth)))
        return torch.minimum(*both)


class CarParks:
    """Rows of cars side by side, which hide one another, off a seed's main street.

    The scenes of `traffic`, with a car park on each side of the street by the chance `share`.
    """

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
        present, place, gap, length, rows, filled = draw(seeds, CAR_PARKS, 6, 2)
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
        keep, aim, skew, bulk, *own = draw(seeds, BAYS, 7, len(self._lot))
        x, y, outwards, half_length, depth = (field[:, self._lot] for field in lots[1:])
        dx, dy = turned(self._out, self._along, outwards)
        x, y, zero = x + dx, y + dy, torch.zeros_like(keep)
        size = sized(self._sizes, zero.long() + kinds.CAR, bulk, tuple(own))
        yaw = outwards + torch.pi * (aim < 0.5) + 0.1 * (skew - 0.5)
        inside = (self._out < depth) & (self._along.abs() < half_length)
        clear = lots.streets.distances(x, y)[0] > _BAY_LENGTH / 2 - 0.1
        taken = inside & clear & (keep < filled[:, self._lot])
        return torch.stack([x, y, *size, yaw, zero, zero], -1), torch.where(taken, kinds.CAR, -1)
