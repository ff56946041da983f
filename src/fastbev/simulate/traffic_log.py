"""A log of real traffic (one JSON file of tracks, ego poses and road layout), and its scenes.

Buildings and trees are added where nothing ever drives.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from torch import Tensor
from torch.nn.functional import grid_sample

from fastbev.errors import Error
from fastbev.files import PathLike, read_text
from fastbev.geometry import checks
from fastbev.geometry.checks import Bools, Floats, Integers
from fastbev.simulate import kinds
from fastbev.simulate.kinds import Scene, Surface, overlapping, turned
from fastbev.simulate.streets import CAST, LINE, draw
from fastbev.simulate.traffic import kerbside_kind, sized

MAX_BYTES = 2**25
MAX_TRACK_FRAMES = 2_000_000  # tracks times frames
MAX_SPAN = 2000.0  # metres, of the ego vehicle's route
MAX_SECONDS = 3600.0
MAX_MAP_POINTS = 100_000

# Argoverse 2's categories, and our own classes. A two-wheeler with no rider is scenery.
_NAMES = {
    kinds.CAR: "car regular_vehicle",
    kinds.TRUCK: "truck box_truck truck_cab vehicular_trailer large_vehicle bus school_bus "
    "articulated_bus railed_vehicle",
    kinds.PEDESTRIAN: "pedestrian official_signaler",
    kinds.CYCLIST: "cyclist bicyclist motorcyclist wheeled_rider",
    kinds.CONE: "cone construction_cone",
    kinds.BICYCLE: "bicycle motorcycle wheeled_device",
    kinds.POST: "bollard sign stop_sign mobile_pedestrian_crossing_sign",
    kinds.BIN: "stroller wheelchair construction_barrel message_board_trailer "
    "traffic_light_trailer dog animal",
}
KIND_OF_CATEGORY = {name: kind for kind, names in _NAMES.items() for name in names.split()}

_OBJECT_FIELDS = ("track", "category", "x", "y", "length", "width", "height", "yaw")
_EGO_FIELDS = ("x", "y", "yaw")
_Number = Annotated[float, Field(ge=-1e8, le=1e8)]
_Size = Annotated[float, Field(gt=0, le=100)]
_Point = tuple[_Number, _Number]
_Polygon = Annotated[list[_Point], Field(min_length=3)]
_OBJECT: TypeAdapter[Any] = TypeAdapter(
    tuple[int | str, str, _Number, _Number, _Size, _Size, _Size, _Number]
)

_MARGIN = 100.0  # metres around the route
_FINEST_CELL, _MOST_CELLS = 0.1, 4000
_REACH = 1.5  # metres from a mark within which the distance to it is kept

Raster = NDArray[np.float32]

_PLOT = 18.0  # metres of kerb for each building, and for each two things beside it
_LEAST_ROWS = 128


class _Frame(BaseModel):
    stamp_ns: Annotated[int, Field(ge=0, lt=2**63)]
    ego: tuple[_Number, _Number, _Number]
    objects: list[list[Any]]


class _Mark(BaseModel):
    kind: Literal["solid_white", "dashed_white", "solid_yellow", "dashed_yellow"]
    points: Annotated[list[_Point], Field(min_length=2)]


class _File(BaseModel, extra="forbid"):
    format: Literal[1] = 1
    object_fields: list[str]
    ego_fields: list[str]
    frames: Annotated[list[_Frame], Field(min_length=2)]
    drivable: Annotated[list[_Polygon], Field(min_length=1)]
    lane_marks: list[_Mark] = []
    crossings: list[_Polygon] = []


@dataclass(frozen=True, eq=False)
class TrafficLog:
    """Recorded traffic for the simulator to replay.

    F frames of R tracks. Positions are measured from `origin`, and angles are unwrapped.
    """

    name: str
    origin: tuple[float, float]
    stamps_ns: Integers  # (F,)
    ego: Floats  # (F, 4), as in a Scene
    things: Floats  # (F, R, 8), as in a Scene
    present: Bools  # (F, R)
    kinds: Integers  # (R,)
    drivable: tuple[Floats, ...]
    crossings: tuple[Floats, ...]
    marks: tuple[tuple[str, Floats], ...]

    @property
    def times(self) -> Floats:
        """Seconds from the first frame."""
        return np.asarray((self.stamps_ns - self.stamps_ns[0]) / 1e9)

    @staticmethod
    def load(path: PathLike) -> "TrafficLog":
        text = read_text(path, MAX_BYTES)
        with checks.about(str(path)):
            try:
                contents = _File.model_validate_json(text)
            except ValidationError as error:
                first = error.errors()[0]
                where = ".".join(map(str, first["loc"]))
                subject = checks.shown(where) if where else "the log"
                raise Error(f"{subject}: {first['msg']}") from None
            return _arranged(Path(path).stem, contents)


def _columns(name: str, given: list[str], wanted: tuple[str, ...]) -> list[int]:
    if sorted(given) != sorted(wanted):
        raise Error(f"{name} is {checks.shown(given)}, expected {', '.join(wanted)} in any order")
    return [given.index(field) for field in wanted]


def _arranged(name: str, log: _File) -> TrafficLog:
    stamps = np.array([frame.stamp_ns for frame in log.frames], np.int64)
    if (early := np.diff(stamps) < 10**6).any():
        raise Error(f"frame {early.argmax() + 1}: stamp_ns is not at least 1 ms after the last")
    times = (stamps - stamps[0]) / 1e9
    ego = np.array([frame.ego for frame in log.frames])
    ego = ego[:, _columns("ego_fields", log.ego_fields, _EGO_FIELDS)]
    if np.ptp(ego[:, :2], axis=0).max() > MAX_SPAN or times[-1] > MAX_SECONDS:
        raise Error(f"the drive spans over {MAX_SPAN:g} m or {MAX_SECONDS:g} s: split the log")
    shapes = (*log.drivable, *log.crossings, *(mark.points for mark in log.lane_marks))
    if sum(map(len, shapes)) > MAX_MAP_POINTS:
        raise Error(f"the map has over {MAX_MAP_POINTS} points")
    origin = ego[0, :2].round()
    position, yaw = ego[:, :2] - origin, np.unwrap(ego[:, 2])
    speed = np.hypot(*np.gradient(position, times, axis=0).T)
    things, present, kind = _tracks(log, times, origin)
    return TrafficLog(
        name,
        (float(origin[0]), float(origin[1])),
        stamps,
        np.column_stack([position, yaw, np.gradient(speed, times)]),
        things,
        _without_doubles(things, present, kind),
        kind,
        tuple(polygon - origin for polygon in map(np.array, log.drivable)),
        tuple(polygon - origin for polygon in map(np.array, log.crossings)),
        tuple((mark.kind, np.array(mark.points) - origin) for mark in log.lane_marks),
    )


def _tracks(log: _File, times: Floats, origin: Floats) -> tuple[Floats, Bools, Integers]:
    columns = _columns("object_fields", log.object_fields, _OBJECT_FIELDS)
    tracks: dict[tuple[int | str, int], dict[int, list[float]]] = defaultdict(dict)
    for index, frame in enumerate(log.frames):
        for place, row in enumerate(frame.objects):
            with checks.about(f"frame {index}, object {place}"):
                track, kind, values = _object(row, columns)
                if index in tracks[track, kind]:
                    raise Error(f"track {checks.shown(track)} is in the frame twice")
                tracks[track, kind][index] = values
    if len(tracks) * len(times) > MAX_TRACK_FRAMES:
        raise Error(f"tracks times frames is over {MAX_TRACK_FRAMES}: split the log")
    things = np.zeros((len(times), len(tracks), 8))
    present = np.zeros(things.shape[:2], bool)
    for column, by_frame in enumerate(tracks.values()):
        seen, states = list(by_frame), np.array(list(by_frame.values()))
        states[:, :2] -= origin
        states[:, 5] = np.unwrap(states[:, 5])
        velocity = np.zeros((1, 2))
        if len(seen) > 1:
            velocity = np.gradient(states[:, :2], times[seen], axis=0)
        for field, series in enumerate(np.column_stack([states, velocity]).T):
            things[:, column, field] = np.interp(times, times[seen], series)
        present[seen, column] = True
    return things, present, np.array([kind for _, kind in tracks], np.int64)


def _object(row: list[Any], columns: list[int]) -> tuple[int | str, int, list[float]]:
    if len(row) != len(columns):
        raise Error(f"it has {len(row)} values, expected {len(columns)}")
    try:
        track, category, *values = _OBJECT.validate_python([row[column] for column in columns])
    except ValidationError as error:
        first = error.errors()[0]
        field = _OBJECT_FIELDS[int(first["loc"][0])]
        raise Error(f"{field} is {checks.shown(first['input'])}: {first['msg']}") from None
    if (kind := KIND_OF_CATEGORY.get(category.strip().lower())) is None:
        raise Error(
            f"unknown category {checks.shown(category)}, expected one of Argoverse 2's "
            f"or {', '.join(kinds.CLASSES)}"
        )
    return track, kind, values


def _without_doubles(things: Floats, present: Bools, kind: Integers) -> Bools:
    """Two tracks of a kind whose middles are within half a width are one thing: the first stays."""
    kept = present.copy()
    for frame, states in enumerate(things):
        rows = np.flatnonzero(present[frame])
        if len(rows) > 1000:
            raise Error(f"frame {frame} has {len(rows)} objects, over the limit of 1000")
        x, y, width = states[rows][:, (0, 1, 3)].T
        close = np.hypot(x - x[:, None], y - y[:, None]) < np.minimum(width, width[:, None]) / 2
        kept[frame, rows] = ~np.triu(close & (kind[rows] == kind[rows, None]), 1).any(0)
    return kept


class Survey(NamedTuple):
    """A log's road layout as a raster of signed distances.

    The same ground for every drive. Cell (i, j) is centred at `corner + cell * (j, i)`.
    """

    distances: Tensor  # (1, 4, rows, columns), in a Surface's order
    corner: tuple[float, float]
    cell: float

    def of(self, drives: Tensor) -> "Survey":
        return self

    def known(self, x: Tensor, y: Tensor) -> Tensor:
        return (self._positions(x, y).abs() <= 1).all(-1)

    def surface(self, x: Tensor, y: Tensor) -> Surface:
        positions = self._positions(x, y).view(1, 1, -1, 2)
        values = grid_sample(self.distances, positions, padding_mode="border", align_corners=True)
        return Surface(*values.view(4, *x.shape).unbind())

    def _positions(self, x: Tensor, y: Tensor) -> Tensor:
        rows, columns = self.distances.shape[2:]
        u, v = (x - self.corner[0]) / (columns - 1), (y - self.corner[1]) / (rows - 1)
        return torch.stack([u, v], -1) * (2 / self.cell) - 1


def survey(log: TrafficLog) -> Survey:
    corner = log.ego[:, :2].min(0) - _MARGIN
    extent = log.ego[:, :2].max(0) + _MARGIN - corner
    cell = max(_FINEST_CELL, float(extent.max()) / _MOST_CELLS)
    columns, rows = np.ceil(extent / cell).astype(int) + 1
    layers = np.full((4, rows, columns), 1000, np.float32)
    for layer, polygons in zip(layers, (log.drivable, log.crossings), strict=False):
        layer[:] = cell * _to_polygons([(each - corner) / cell for each in polygons], layer)
    for kind, points in log.marks:
        for ends in _dashes(points, "dashed" in kind, corner, extent):
            _stroke(layers[3 if "yellow" in kind else 2], (ends - corner) / cell, cell)
    for polygon in log.crossings:
        _stripe(layers, (polygon - corner) / cell, cell)
    return Survey(torch.from_numpy(layers)[None], (float(corner[0]), float(corner[1])), cell)


def _to_polygons(polygons: Sequence[Floats], like: Raster) -> Raster:
    inside = np.zeros(like.shape, np.uint8)
    for polygon in polygons:  # one call would leave a hole where two overlap
        cv2.fillPoly(
            inside, [(polygon.clip(-1e6, 1e6) * 16).round().astype(np.int32)], (1,), shift=4
        )
    outward, inward = (cv2.distanceTransform(m, cv2.DIST_L2, 5) for m in (1 - inside, inside))
    signed = np.where(inside, 0.5 - inward, outward - 0.5).clip(-1e4, 1e4)
    return np.asarray(cv2.GaussianBlur(signed, (0, 0), 1.2), np.float32)


def _dashes(points: Floats, dashed: bool, corner: Floats, extent: Floats) -> Iterator[Floats]:
    """The ends (2, 2) of pieces at most 3 m long, of which a dashed line has every third."""
    travelled = 0.0
    for start, end in pairwise(points):
        length = float(np.hypot(*(end - start)))
        nearby = (np.maximum(start, end) > corner) & (np.minimum(start, end) < corner + extent)
        if nearby.all() and 0 < length < 10_000:
            first = int(travelled // 3)
            for piece in range(first, int((travelled + length) // 3) + 1):
                if piece % 3 == 0 or not dashed:
                    share = ((3 * np.array([piece, piece + 1]) - travelled) / length).clip(0, 1)
                    yield start + share[:, None] * (end - start)
        travelled += length


def _window(layer: Raster, points: Floats, cell: float) -> tuple[tuple[slice, slice], Floats]:
    """The cells around points, and their coordinates (rows, columns, 2)."""
    size = layer.shape[::-1]
    left, top = (points.min(0) - _REACH / cell).clip(0, size).astype(int)
    right, bottom = (points.max(0) + _REACH / cell).clip(0, size).astype(int)
    positions = np.stack(np.meshgrid(np.arange(left, right), np.arange(top, bottom)), -1)
    return (slice(top, bottom), slice(left, right)), positions.astype(np.float64)


def _stroke(layer: Raster, ends: Floats, cell: float) -> None:
    window, positions = _window(layer, ends, cell)
    way, offset = ends[1] - ends[0], positions - ends[0]
    share = (offset @ way / max(way @ way, 1e-9)).clip(0, 1)
    distance = cell * np.linalg.norm(offset - share[..., None] * way, axis=-1) - LINE
    layer[window] = np.minimum(layer[window], distance)


def _stripe(layers: Raster, polygon: Floats, cell: float) -> None:
    window, positions = _window(layers[2], polygon, cell)
    if not positions.size:
        return
    sides = np.roll(polygon, 1, 0) - polygon
    longest = sides[np.hypot(*sides.T).argmax()]
    along = cell * positions @ longest / max(float(np.hypot(*longest)), 1e-9)
    outline = _to_polygons([polygon - positions[0, 0]], layers[2][window])
    stripes = np.maximum(np.abs(along - along.round()) - 0.25, cell * outline)
    layers[2][window] = np.minimum(layers[2][window], stripes)


class LoggedTraffic:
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
    pick, back, bulk, *own = (each[0] for each in draw(seed, CAST, 6, len(x)))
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
