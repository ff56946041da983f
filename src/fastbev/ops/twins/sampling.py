"""Which pixels feed which cell and by how much, the projection, its transpose, and the picture."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastbev.errors import Error
from fastbev.geometry import Camera, Grid, Rig
from fastbev.geometry.camera import nearest
from fastbev.geometry.checks import Bools, Floats, Integers
from fastbev.ops.plan import Overlap, Sampling, choice

RESOLUTION_POWER = 4
OFF_AXIS_FALLOFF = 6.0
MARGIN_POWER = 2
FEATHER_FRACTION = 0.1  # of the image's shorter side
FEATHER_ANGLE = math.radians(10)
LEAST_MARGIN = 1e-3
BODYWORK_FALLOFF = 60  # for each width of the vehicle
LEAST_LOG_CLEARANCE = -14

AMBIGUOUS_PIXELS = 1e-3
AMBIGUOUS_METRES = 1e-9  # from the footprint's edge, where pixels mean nothing


def blend_weight(camera: Camera, points_in_ego: Floats, pixels: Floats) -> Floats:
    """Weights, before normalising, of visible points (n, 3) at their pixels (n, 2)."""
    x, y, z = camera.rays_to(points_in_ego).T
    focal = math.sqrt(math.prod(camera.lens.pixels_per_radian))
    resolution = focal / np.sqrt(x * x + y * y + z * z)
    angle = np.arctan2(np.hypot(x, y), z)

    u, v = pixels.T
    left, top, right, bottom = camera.window
    clearance = np.min([u - left, v - top, right - u, bottom - v], axis=0)
    if camera.mask is not None and not camera.mask.all():
        from scipy.ndimage import distance_transform_cdt  # slow to import

        at = nearest(v, camera.height), nearest(u, camera.width)
        clearance = np.minimum(clearance, distance_transform_cdt(camera.mask, "taxicab")[at])
    feather = FEATHER_FRACTION * min(camera.width, camera.height)
    margin = np.minimum(clearance / feather, (camera.lens.max_angle - angle) / FEATHER_ANGLE)

    sharpness = resolution**RESOLUTION_POWER * np.exp(-OFF_AXIS_FALLOFF * angle**2)
    fade = margin.clip(LEAST_MARGIN, 1) ** MARGIN_POWER
    return np.asarray(sharpness * fade * _clear_of_bodywork(camera, points_in_ego))


def _clear_of_bodywork(camera: Camera, points_in_ego: Floats) -> Floats | float:
    """Falls from 1 as a point lies less far along the optical axis than the footprint reaches."""
    footprint = camera.footprint
    if footprint is None:
        return 1.0
    corners = np.array([(x, y, 0) for x in footprint.x for y in footprint.y])
    reach = camera.rays_to(corners)[:, 2].max()
    depth = camera.rays_to(points_in_ego * (1, 1, 0))[:, 2] - reach
    width = min(np.ptp(footprint.x), np.ptp(footprint.y))
    return np.asarray(np.exp((BODYWORK_FALLOFF * depth / width).clip(LEAST_LOG_CLEARANCE, 0)))


class Samples(NamedTuple):
    """Each (N, Z, Y, X). Coordinates are in the camera's map, clamped to it, whole for nearest."""

    x: Floats
    y: Floats
    weight: Floats  # sums to 1 over the cameras of a seen cell; 0 where a camera is not used


class Taps(NamedTuple):
    """The projection as a sparse matrix. Entries with the same cell and pixel add up."""

    cell: Integers  # (z * Y + i) * X + j
    pixel: Integers  # (n * h + row) * w + column
    weight: Floats


def samples(
    rig: Rig,
    grid: Grid,
    map_shapes: Sequence[tuple[int, int]],
    sampling: str = "bilinear",
    overlap: str = "mean",
) -> Samples:
    """Where each camera's map, of its (h, w) in `map_shapes`, is read for each cell."""
    choice("sampling", sampling, Sampling)
    choice("overlap", overlap, Overlap)
    if len(map_shapes) != len(rig):
        raise Error(f"got {len(map_shapes)} map shapes for {len(rig)} cameras")
    points = grid.points()
    x, y, weight = np.zeros((3, len(rig), *grid.shape))
    for n, (camera, (h, w)) in enumerate(zip(rig, map_shapes, strict=True)):
        pixels, seen = camera.project(points)
        column, row = _in_map(camera, pixels[seen], h, w).T
        x[n][seen] = nearest(column, w) if sampling == "nearest" else column.clip(0, w - 1)
        y[n][seen] = nearest(row, h) if sampling == "nearest" else row.clip(0, h - 1)
        weight[n][seen] = (
            blend_weight(camera, points[seen], pixels[seen]) if overlap == "blend" else 1
        )
    if overlap == "first":
        weight *= weight.cumsum(axis=0) == 1
    if overlap == "last":
        weight *= weight.cumsum(axis=0) == weight.sum(axis=0)
    total = weight.sum(axis=0)
    return Samples(x, y, weight / np.where(total > 0, total, 1))


def camera_taps(x: Floats, y: Floats, weight: Floats, w: int) -> Taps:
    """The taps of one camera's samples, with pixels counted from the start of its own map."""
    cell = np.flatnonzero(weight)
    x, y, weight = x.ravel()[cell], y.ravel()[cell], weight.ravel()[cell]
    left, top = x.astype(np.int64), y.astype(np.int64)
    parts = []
    for row, column in itertools.product((top, top + 1), (left, left + 1)):
        share = (1 - np.abs(y - row)) * (1 - np.abs(x - column))
        used = share > 0  # which leaves out whatever lies past the edge
        parts.append((cell[used], (row * w + column)[used], (weight * share)[used]))
    return Taps(*map(np.concatenate, zip(*parts, strict=True)))


def taps_of(x: Floats, y: Floats, weight: Floats, h: int, w: int) -> Taps:
    """The taps of every camera's samples (N, ...), camera by camera."""
    parts = []
    for n in range(len(weight)):
        cell, pixel, share = camera_taps(x[n], y[n], weight[n], w)
        parts.append((cell, pixel + n * h * w, share))
    return Taps(*map(np.concatenate, zip(*parts, strict=True)))


def taps(
    rig: Rig,
    grid: Grid,
    feature_shape: tuple[int, int],
    sampling: str = "bilinear",
    overlap: str = "mean",
) -> Taps:
    """Every tap of non-zero weight, sorted by cell and then by pixel."""
    h, w = feature_shape
    x, y, weight = samples(rig, grid, [(h, w)] * len(rig), sampling, overlap)
    cell, pixel, share = taps_of(x, y, weight, h, w)
    order = np.lexsort((pixel, cell))
    return Taps(cell[order], pixel[order], share[order])


def ambiguous(
    rig: Rig, grid: Grid, feature_shape: tuple[int, int], sampling: str = "bilinear"
) -> Bools:
    """(Z, Y, X): cells so near a tie or a border that rounding may settle them either way."""
    points = grid.points()
    result = np.zeros(grid.shape, bool)
    for camera in rig:
        pixels, seen = camera.project(points)
        rays = camera.rays_to(points)
        angle = np.arctan2(np.hypot(rays[..., 0], rays[..., 1]), rays[..., 2])
        focal = min(camera.lens.pixels_per_radian)
        at_rim = np.abs(angle - camera.lens.max_angle) * focal < AMBIGUOUS_PIXELS
        # An undistorted pinhole's rim is infinitely far outside its image.
        result |= at_rim & (camera.lens.model != "pinhole" or camera.lens.max_angle < np.pi / 2)

        projected = camera.lens.project(rays)[1]
        shifts = itertools.product((-AMBIGUOUS_PIXELS, AMBIGUOUS_PIXELS), repeat=2)
        shown = np.array([camera.shows(pixels[projected] + shift) for shift in shifts])
        result[projected] |= shown.any(axis=0) != shown.all(axis=0)

        if sampling == "nearest":
            from_tie = np.abs(_in_map(camera, pixels[seen], *feature_shape) % 1 - 0.5)
            result[seen] |= (from_tie < AMBIGUOUS_PIXELS).any(axis=-1)
    if rig.footprint is not None:
        shifts = itertools.product((-AMBIGUOUS_METRES, AMBIGUOUS_METRES), repeat=2)
        inside = np.array([rig.footprint.contains(points[0, ..., :2] + shift) for shift in shifts])
        result |= inside.any(axis=0) != inside.all(axis=0)
    return result


def _in_map(camera: Camera, pixels: Floats, h: int, w: int) -> Floats:
    return np.asarray((pixels + 0.5) * np.array([w / camera.width, h / camera.height]) - 0.5)


def project(
    features: ArrayLike, rig: Rig, grid: Grid, sampling: str = "bilinear", overlap: str = "mean"
) -> Floats:
    """Features (B, N, C, h, w) to a BEV (B, Z * C, Y, X)."""
    features = np.asarray(features)
    if features.ndim != 5 or features.shape[1] != len(rig):
        raise Error(f"features have shape {features.shape}, expected (B, {len(rig)}, C, h, w)")
    batch, _, channels, h, w = features.shape
    heights, rows, columns = grid.shape
    cell, pixel, weight = taps(rig, grid, (h, w), sampling, overlap)
    bev = np.zeros((batch, heights, channels, rows, columns))
    for b, c in np.ndindex(batch, channels):
        bev[b, :, c] = _sum_at(cell, weight * features[b, :, c].ravel()[pixel], grid.shape)
    return bev.reshape(batch, heights * channels, rows, columns)


def project_backward(
    gradient: ArrayLike,
    rig: Rig,
    grid: Grid,
    feature_shape: tuple[int, int],
    sampling: str = "bilinear",
    overlap: str = "mean",
) -> Floats:
    """The gradient of a BEV (B, Z * C, Y, X) to that of the features (B, N, C, h, w)."""
    gradient = np.asarray(gradient)
    heights, rows, columns = grid.shape
    if gradient.shape[2:] != (rows, columns) or gradient.shape[1] % heights:
        expected = f"(B, {heights} * C, {rows}, {columns})"
        raise Error(f"the gradient has shape {gradient.shape}, expected {expected}")
    batch, channels = len(gradient), gradient.shape[1] // heights
    cell, pixel, weight = taps(rig, grid, feature_shape, sampling, overlap)
    result = np.zeros((batch, len(rig), channels, *feature_shape))
    for b, c in np.ndindex(batch, channels):
        values = weight * gradient[b, c::channels].ravel()[cell]
        result[b, :, c] = _sum_at(pixel, values, (len(rig), *feature_shape))
    return result


def picture(
    images: Mapping[str, ArrayLike | None] | Sequence[ArrayLike | None], rig: Rig, grid: Grid
) -> Floats:
    """Images (H, W, C), by name or in the rig's order, blended into a picture (X, Y, C).

    Forward is up and left is left. There is no balancing and no supersampling, an image that is
    None is a dropped camera, and unseen pixels are 0.
    """
    if len(grid.heights) != 1:
        raise Error(f"a picture has one height, but the grid has {len(grid.heights)}")
    if len(images) != len(rig):
        raise Error(f"got {len(images)} images for {len(rig)} cameras")
    given = [images[name] for name in rig.names] if isinstance(images, Mapping) else images
    live = {name: np.asarray(i) for name, i in zip(rig.names, given, strict=True) if i is not None}
    rig = Rig(rig[name] for name in live)
    shapes = [(camera.height, camera.width) for camera in rig]
    x, y, weight = samples(rig, grid, shapes, "bilinear", "blend")
    layers = []
    for n, (name, image) in enumerate(live.items()):
        if image.shape[:-1] != shapes[n]:
            raise Error(f"camera {name!r}: the image has shape {image.shape}, expected {shapes[n]}")
        cell, pixel, share = camera_taps(x[n], y[n], weight[n], shapes[n][1])
        colors = image.reshape(-1, image.shape[-1])[pixel]
        layers.append([_sum_at(cell, share * color, grid.shape[1:]) for color in colors.T])
    return np.ascontiguousarray(np.sum(layers, axis=0).T[::-1, ::-1], dtype=np.float64)


def _sum_at(index: Integers, values: Floats, shape: tuple[int, ...]) -> Floats:
    return np.asarray(np.bincount(index, values, math.prod(shape)), np.float64).reshape(shape)


def resample(
    maps: ArrayLike,
    positions: ArrayLike,
    sampling: str = "bilinear",
    outside: str = "zeros",
    corners: bool = False,
) -> Floats:
    """Maps (B, C, h, w) at positions (B, Y, X, 2) from -1 to 1, as (B, C, Y, X)."""
    maps, positions = np.asarray(maps, np.float64), np.asarray(positions, np.float64)
    size = np.array(maps.shape[:1:-1])
    across = np.where(np.isfinite(positions), (positions + 1) / 2, np.nan)
    xy = across * (size - 1) if corners else across * size - 0.5
    if outside == "border":
        xy = xy.clip(0, size - 1)
    return _read_batch(maps, np.rint(xy) if sampling == "nearest" else xy)


def warp(
    bev: ArrayLike, grid: Grid, now_from_before: ArrayLike, sampling: str = "bilinear"
) -> Floats:
    """An earlier BEV (B, C, Y, X) in the ego frame of now. The motion is 4x4 or (B, 4, 4)."""
    bev = np.asarray(bev, np.float64)
    xy = _in_cells(grid, _before(grid, now_from_before))
    xy = np.floor(xy + 0.5) if sampling == "nearest" else xy
    xy = xy.clip(0, np.array(bev.shape[:1:-1]) - 1)
    xy[newly_in_view(grid, now_from_before)] = np.nan
    return _read_batch(bev, np.broadcast_to(xy, (len(bev), *grid.shape[1:], 2)))


def newly_in_view(grid: Grid, now_from_before: ArrayLike) -> Bools:
    """(Y, X) or (B, Y, X): the cells whose centres were off the grid before."""
    return ~grid.cell_of(_before(grid, now_from_before))[2]


def ambiguous_warp(grid: Grid, now_from_before: ArrayLike, sampling: str = "bilinear") -> Bools:
    """(Y, X) or (B, Y, X): cells so near a tie or the border that rounding may settle them."""
    edges = _in_cells(grid, _before(grid, now_from_before)) + 0.5
    if sampling == "nearest":
        distance = np.abs(edges - np.rint(edges))
    else:
        distance = np.minimum(np.abs(edges), np.abs(edges - grid.shape[:0:-1]))
    return np.asarray((distance < AMBIGUOUS_PIXELS).any(axis=-1))


def deform(
    values: ArrayLike,
    level_shapes: Sequence[Sequence[int]],
    locations: ArrayLike,
    weights: ArrayLike,
) -> Floats:
    """Values (B, S, M, C) at locations (B, Q, M, L, P, 2), summed by weight into (B, Q, M * C)."""
    values, weights = np.asarray(values, np.float64), np.asarray(weights, np.float64)
    locations = np.asarray(locations, np.float64)
    (batch, _, heads, channels), queries = values.shape, weights.shape[1]
    starts = np.cumsum([0, *(h * w for h, w in level_shapes)])
    result = np.zeros((batch, queries, heads, channels))
    for b, m, level in np.ndindex(batch, heads, len(level_shapes)):
        h, w = level_shapes[level]
        image = values[b, starts[level] : starts[level + 1], m].reshape(h, w, channels)
        read = _read(image, locations[b, :, m, level] * (w, h) - 0.5)
        result[b, :, m] += np.einsum("qp,qpc->qc", weights[b, :, m, level], read)
    return result.reshape(batch, queries, heads * channels)


def deform_cameras(
    values: ArrayLike,
    level_shapes: Sequence[Sequence[int]],
    anchors: ArrayLike,
    seen: ArrayLike,
    offsets: ArrayLike,
    weights: ArrayLike,
) -> Floats:
    """The mean of `deform` on values (B, N, S, M, C) over the cameras that see each query."""
    values, anchors, seen = np.asarray(values), np.asarray(anchors), np.asarray(seen, bool)
    weights = np.asarray(weights)
    shifts = np.asarray(offsets, np.float64) / np.array(level_shapes)[:, None, ::-1]
    anchor_of = np.arange(weights.shape[-1]) % anchors.shape[3]
    total = np.zeros((*weights.shape[:2], values.shape[3] * values.shape[4]))
    for b, n in np.ndindex(*seen.shape[:2]):
        q = seen[b, n]
        locations = anchors[b, n, q][:, None, None, anchor_of] + shifts[b, q]
        one = deform(values[None, b, n], level_shapes, locations[None], weights[b, q][None])
        total[b, q] += one[0]
    return np.asarray(total / seen.sum(axis=1).clip(1)[..., None])


def _read(image: Floats, xy: Floats) -> Floats:
    """An image (h, w, C) at pixels (..., 2): bilinear, and 0 outside or where not finite."""
    h, w, channels = image.shape
    x, y = np.moveaxis(np.where(np.isfinite(xy), xy, -2).clip(-2, max(h, w) + 1), -1, 0)
    left, top = np.floor(x).astype(np.int64), np.floor(y).astype(np.int64)
    result = np.zeros((*x.shape, channels))
    for row, column in itertools.product((top, top + 1), (left, left + 1)):
        share = (1 - np.abs(y - row)) * (1 - np.abs(x - column))
        used = (share > 0) & (row >= 0) & (row < h) & (column >= 0) & (column < w)
        result[used] += share[used, None] * image[row[used], column[used]]
    return result


def _read_batch(maps: Floats, xy: Floats) -> Floats:
    result = np.zeros((*maps.shape[:2], *xy.shape[1:3]))
    for b in range(len(maps)):
        result[b] = _read(maps[b].transpose(1, 2, 0), xy[b]).transpose(2, 0, 1)
    return result


def _before(grid: Grid, now_from_before: ArrayLike) -> Floats:
    """(..., Y, X, 2): where each cell's centre, on the ground, lay in the earlier ego frame."""
    ground = grid.points()[0] * (1, 1, 0)
    back = np.linalg.inv(np.asarray(now_from_before, np.float64))
    turned = np.einsum("...ij,yxj->...yxi", back[..., :2, :3], ground)
    return np.asarray(turned + back[..., None, None, :2, 3])


def _in_cells(grid: Grid, xy: Floats) -> Floats:
    return np.asarray((xy - (grid.x[0], grid.y[0])) / grid.cell - 0.5)
