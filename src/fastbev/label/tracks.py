"""Which observations show the same object, across cameras and time, and the tracks that result.

Each track is a few Kalman filters, one for each way of moving. The planes of an observation are
linear in the state, since it holds the object's apparent width in place of its heading.

Filters link observations from frame to frame, and go wrong in crowds. So the tracks that solve
well then claim their observations afresh, what is left is linked again, and the ground is
learned from what stands on it.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import minimum_filter
from scipy.optimize import linear_sum_assignment

from fastbev.geometry.checks import Bools, Floats, Integers
from fastbev.label import classes, smoothing
from fastbev.label.observations import BOTTOM, LEFT, NEAR, RIGHT, TOP, Observations
from fastbev.label.smoothing import LENGTH, WIDTH, YAW, Guess, Reprojection, Track, Z, solve
from fastbev.label.terrain import GroundHeight

_X, _Y, _Z, _HEIGHT, _HALF_WIDTH, _VX, _VY = range(7)
_MODES = 4  # standing, and moving along the street, any way, or with fast traffic
_DENSITY = 1e-3  # of new objects, to the square metre
_BROAD = 30.0  # metres, which stands for an unknown place
_MEMORY, _STANDING_MEMORY = 2.1, 6.0  # seconds that a track waits to be seen again

_FURTHEST = 80.0  # metres, of an observation that is used
_STARTS_A_TRACK = 0.8  # a detector's score
_ESTABLISHED = 1.0  # evidence
_LEAST_AGREEMENT = 2.0
STANDING_REACH, _MOVING_REACH = 6.0, 1.0  # seconds beyond its ends in which a track may be

_LIDAR_REACH, _GROUND_CELL = 80.0, 1.0
_ABOVE_GROUND = 0.3, 3.5
_VOXEL = 0.1
_GAP = 0.2  # metres of range, within one surface
_RANGE_DOUBT = 0.18  # of the logarithm of the range that an object's size gives


class _Rows(NamedTuple):
    """`matrix @ state = value`, for five planes and the ground."""

    matrix: Floats  # (K, 6, 7)
    value: Floats
    variance: Floats  # in square metres
    angular: Floats  # the part that grows with the square of the range


def rough_ranges(found: Observations) -> Floats:
    """Along the ground, from the height that the class usually has."""
    size = classes.SIZE[found.classes]
    by_height = size[:, 2] / (2 * np.tan(found.extent[:, 1].clip(0, 2) / 2)) + size[:, 1] / 2
    measured = found.lidar_range + size[:, 1] / 2
    return np.asarray(np.where(np.isnan(measured), by_height, measured))


def _linked(
    every: Observations, chosen: Bools, times: Floats, ground: GroundHeight, own: Floats
) -> list[Guess]:
    """The chosen observations, as filters group them. `own` is the vehicle's velocity (N, 2)."""
    if not len(found := every[chosen]):
        return []
    count, ranges = len(found), rough_ranges(found)
    guess = found.origin[:, :2] - found.normals[:, NEAR, :2] * ranges[:, None]
    rows, family = _rows(found, *ground.at(guess)), classes.FAMILY[found.classes]
    born, born_spread, born_odds, as_new = _births(found, rows, guess, ranges, ground, own)

    tracks, places, standing = np.zeros(count, np.int64), np.zeros((count, 2)), np.zeros(count)
    ids, seen_at, now = np.zeros(0, np.int64), np.zeros(0), times[0]
    mean, spread, odds = born[:0], born_spread[:0], born_odds[:0]
    for image in found.by_image():
        if (time := times[found.frame[image[0]]]) > now:
            alive = time - seen_at < np.where(odds[:, 0] > -0.7, _STANDING_MEMORY, _MEMORY)
            ids, seen_at, odds = ids[alive], seen_at[alive], odds[alive]
            mean, spread = _predicted(mean[alive], spread[alive], family[ids], time - now)
            now = time
        near = _gated(mean, spread, -found.normals[image, NEAR, :2], guess[image], ranges[image])
        old, new = np.nonzero(near & (family[ids, None] == family[image]))
        new = image[new]
        offsets = mean[old, :, :2] - found.origin[new, None, :2]
        reach = np.hypot(offsets[..., 0], offsets[..., 1]).clip(ranges[new, None] / 2)
        after, after_spread, fit = _updated(mean[old], spread[old], rows, new, reach)
        fit += odds[old]
        total = np.logaddexp.reduce(fit, 1)
        gains = np.zeros((len(ids), len(image)))
        gains[old, new - image[0]] = (total - as_new[new] - (now - seen_at[old])).clip(0)
        pairs = np.full(gains.shape, -1)
        pairs[old, new - image[0]] = np.arange(len(old))
        best = linear_sum_assignment(gains, maximize=True)
        taken = pairs[best][gains[best] > 0]

        old, new = old[taken], new[taken]
        mean[old], spread[old], seen_at[old] = after[taken], after_spread[taken], now
        odds[old] = fit[taken] - total[taken, None]
        fresh = np.setdiff1d(image, new, assume_unique=True)
        old, new = np.r_[old, len(ids) + np.arange(len(fresh))], np.r_[new, fresh]
        ids, seen_at = np.r_[ids, fresh], np.r_[seen_at, np.full(len(fresh), now)]
        mean, odds = np.concatenate([mean, born[fresh]]), np.concatenate([odds, born_odds[fresh]])
        spread = np.concatenate([spread, born_spread[fresh]])
        tracks[new], places[new] = ids[old], mean[old, odds[old].argmax(1), :2]
        standing[new] = odds[old, 0] - np.logaddexp.reduce(odds[old, 1:], 1)
    order = np.argsort(tracks, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(tracks[order])) + 1)
    numbers = np.flatnonzero(chosen)
    return [Guess(numbers[each], places[each], standing[each[-1]]) for each in groups]


def _rows(found: Observations, level: Floats, level_variance: Floats) -> _Rows:
    size, normals = classes.SIZE[found.classes], found.normals
    matrix = np.zeros((len(found), 6, 7))
    matrix[:, :5, :3], matrix[:, 5, _Z] = normals, 1
    matrix[:, :5, _HEIGHT] = normals[..., 2].clip(0)
    matrix[:, [LEFT, RIGHT], _HALF_WIDTH] = 1
    half_depth, doubt = size[:, :2].sum(1) / 4, size[:, 0] / 8
    flat = np.hypot(normals[..., 0], normals[..., 1])
    flat[:, [LEFT, RIGHT]] = 0
    flat[:, [TOP, BOTTOM]] *= (0.5, 0.8)
    value = np.c_[(normals * found.origin[:, None]).sum(2) - flat * half_depth[:, None], level]
    value[:, NEAR] -= np.nan_to_num(found.lidar_range)
    variance = np.c_[(flat * doubt[:, None]) ** 2, 4 * level_variance]
    variance[:, NEAR] += np.where(np.isnan(found.lidar_range), 1e6, smoothing.LIDAR_NOISE**2)
    # A hidden edge lies somewhere inside the object.
    inside = found.hidden**2 * np.tile(np.c_[0.3 * half_depth * 2, 0.2 * size[:, 2]], 2)
    value[:, :4] += 0.7 * inside
    variance[:, :4] += inside**2 + np.tile(np.c_[0.1 * half_depth, 0.03 * size[:, 2]], 2) ** 2
    angular = np.zeros_like(variance)
    angular[:, :4] = found.noise**2 + smoothing.POSE_NOISE**2
    return _Rows(matrix, value, variance, angular)


def _births(
    found: Observations,
    rows: _Rows,
    guess: Floats,
    ranges: Floats,
    ground: GroundHeight,
    own: Floats,
) -> tuple[Floats, Floats, Floats, Floats]:
    """The filters that each observation would start, and how likely it is as a new object."""
    count, kind = len(found), found.classes
    size, family = classes.SIZE[kind], classes.FAMILY[kind]
    half_width = size[:, :2].sum(1) / 4
    mean = np.c_[guess, rows.value[:, 5], size[:, 2], half_width, np.zeros((count, 2))]
    deviations = np.zeros((count, 7))
    deviations[:, :3], deviations[:, _HALF_WIDTH] = (_BROAD, _BROAD, 1), 0.35 * half_width
    deviations[:, _HEIGHT] = classes.SPREAD[kind, 2]
    spread = deviations[:, None, :, None] ** 2 * np.eye(7)
    mean, spread, fit = _updated(mean[:, None], spread, rows, np.arange(count), ranges[:, None])
    mean, spread = mean.repeat(_MODES, 1), spread.repeat(_MODES, 1)

    # The faster the vehicle goes, the likelier it is that others keep pace with it or oncome so.
    heading, usual = ground.heading(guess), classes.SPEED[family]
    pace = np.hypot(*own[found.frame].T).clip(usual, classes.TOP_SPEED[family])
    along = np.c_[np.cos(heading), np.sin(heading)]
    street, variance = along[:, :, None] * along[:, None], usual[:, None, None] ** 2
    spread[:, 1, _VX:, _VX:] = pace[:, None, None] ** 2 * street + 0.01 * variance * np.eye(2)
    spread[:, 2, _VX:, _VX:] = variance / 2 * np.eye(2)
    spread[:, 3, _VX:, _VX:] = variance * (street + 0.01 * np.eye(2))
    mean[:, 3, _VX:] = own[found.frame]
    slow = usual / pace
    still = classes.STANDING_SHARE[family] * slow
    ways = np.c_[0.6 * np.sqrt(slow), 0.4 * slow]
    odds = np.log(np.c_[still, (1 - still[:, None]) * np.c_[ways, 1 - ways.sum(1)]].clip(1e-30))
    return mean, spread, odds, fit[:, 0] + np.log(2 * np.pi * _BROAD**2 * _DENSITY)


def _predicted(
    mean: Floats, spread: Floats, family: Integers, seconds: float
) -> tuple[Floats, Floats]:
    step = np.eye(7)
    step[[_X, _Y], [_VX, _VY]] = seconds
    mean, spread = mean @ step.T, step @ spread @ step.T
    push = np.zeros((7, 7))
    push[[_X, _Y], [_X, _Y]], push[[_VX, _VY], [_VX, _VY]] = seconds**3 / 3, seconds
    push[[_X, _Y], [_VX, _VY]] = push[[_VX, _VY], [_X, _Y]] = seconds**2 / 2
    spread[:, 1:] += classes.ACCELERATION[family, None, None, None] ** 2 * push
    drift = np.zeros((*mean.shape[:2], 7))
    drift[..., :2], drift[..., _HEIGHT] = 0.1, 0.02
    drift[..., _Z] = 0.03 + 0.02 * np.hypot(mean[..., _VX], mean[..., _VY])
    drift[..., _HALF_WIDTH] = 0.25 * mean[..., _HALF_WIDTH]
    spread[..., range(7), range(7)] += drift**2 * seconds
    return mean, spread


def _gated(mean: Floats, spread: Floats, toward: Floats, places: Floats, ranges: Floats) -> Bools:
    """(tracks, observations): the pairs that are near enough to be worth a filter's update."""
    offsets = mean[:, :, None, :2] - places
    across = toward[:, ::-1] * (1, -1)
    near = True
    for axis, slack in ((toward, 0.35 * ranges + 3), (across, 0.02 * ranges + 2.5)):
        variance = np.einsum("ki,tmij,kj->tmk", axis, spread[..., :2, :2], axis)
        near = near & ((offsets * axis).sum(3) ** 2 < slack**2 + 9 * variance)
    return np.asarray(np.any(near, 1))


def _updated(
    mean: Floats, spread: Floats, rows: _Rows, which: Integers, ranges: Floats
) -> tuple[Floats, Floats, Floats]:
    """Filters (K, modes) after one observation each, and its log likelihood in the image."""
    matrix = rows.matrix[which, None]
    noise = rows.variance[which, None] + rows.angular[which, None] * ranges[..., None] ** 2
    error = rows.value[which, None] - (matrix @ mean[..., None])[..., 0]
    cross = matrix @ spread
    total = cross @ matrix.swapaxes(2, 3) + noise[..., None] * np.eye(6)
    inverse = np.linalg.inv(total)
    scaled = (inverse @ error[..., None])[..., 0]
    squares = (scaled * error).sum(2)
    # Student's t, since a detector's errors have heavy tails.
    fit = -7 * np.log1p(squares / 8) - np.linalg.slogdet(total)[1] / 2 + 4 * np.log(ranges)
    mean = mean + (scaled[..., None, :] @ cross)[..., 0, :]
    spread = spread - cross.swapaxes(2, 3) @ inverse @ cross
    return mean, (spread + spread.swapaxes(2, 3)) / 2, fit


def find_tracks(found: Observations, times: Floats, world_from_ego: Floats) -> list[Track]:
    """`found` is in the world, in the order of frames and then cameras. `times` are seconds."""
    ground, usable = GroundHeight(world_from_ego), rough_ranges(found) < _FURTHEST
    sure = usable & (found.scores >= _STARTS_A_TRACK)
    places = world_from_ego[:, :2, 3]
    own = np.gradient(places, times, axis=0) if len(times) > 1 else np.zeros((1, 2))
    tracks = solve(found, _linked(found, sure, times, ground, own), times, ground)
    established = _apart([each for each in tracks if each.evidence >= _ESTABLISHED], times)
    ground = _learned(established, world_from_ego)
    guesses = _claimed(established, found, usable, times)
    for each in guesses:
        sure[each.rows] = False
    return solve(found, guesses + _linked(found, sure, times, ground, own), times, ground)


def within_reach(track: Track, times: Floats) -> Integers:
    reach = STANDING_REACH if track.stands else _MOVING_REACH
    first, last = times[track.frames[[0, -1]]]
    return np.arange(np.searchsorted(times, first - reach), np.searchsorted(times, last + reach))


def collisions(a: Floats, b: Floats) -> Bools:
    """Whether boxes overlap by more than their errors excuse, for states that broadcast."""
    offset, result = a[..., :2] - b[..., :2], np.array(True)
    for own, other in ((a, b), (b, a)):
        cos, sin = np.cos(own[..., YAW]), np.sin(own[..., YAW])
        turn = own[..., YAW] - other[..., YAW]
        straight, crossed = abs(np.cos(turn)), abs(np.sin(turn))
        along = own[..., LENGTH] + straight * other[..., LENGTH] + crossed * other[..., WIDTH]
        across = own[..., WIDTH] + crossed * other[..., LENGTH] + straight * other[..., WIDTH]
        result = result & (abs(offset[..., 0] * cos + offset[..., 1] * sin) < 0.35 * along)
        result = result & (abs(offset[..., 1] * cos - offset[..., 0] * sin) < 0.35 * across)
    return np.asarray(result)


def _apart(tracks: list[Track], times: Floats) -> list[Track]:
    """Without those that mostly stand in the place of a better one."""
    kept: list[Track] = []
    places = np.full((len(tracks), len(times), 8), np.nan)
    family = np.full(len(tracks), -1)
    for track in sorted(tracks, key=lambda each: -each.evidence):
        own = track.frames[:: len(track.frames) // 4 + 1]
        rivals = places[np.flatnonzero(family == classes.FAMILY[track.kind])[:, None], own]
        if not (collisions(track.at(own, times)[0], rivals).mean(1) > 0.6).any():
            frames = within_reach(track, times)
            places[len(kept), frames] = track.at(frames, times)[0]
            family[len(kept)] = classes.FAMILY[track.kind]
            kept.append(track)
    return kept


def _learned(tracks: list[Track], world_from_ego: Floats) -> GroundHeight:
    points, variances = [], []
    for track in (each for each in tracks if each.stands):
        # What its observations alone say, with the old ground taken out again.
        precision = 1 / track.covariances[0, Z, Z] - 1 / track.level_variance
        if precision > 0.5**-2:
            x, y, z = track.states[0, :3]
            points.append([x, y, z + (z - track.level) / track.level_variance / precision])
            variances.append(1 / precision + 0.08**2)
    return GroundHeight(world_from_ego, np.reshape(points, (-1, 3)), np.array(variances))


def _claimed(tracks: list[Track], found: Observations, usable: Bools, times: Floats) -> list[Guess]:
    """In each image, the best assignment of observations to where the tracks should be."""
    if not tracks:
        return []
    owners, rows, states, covariances = _candidates(tracks, found, usable, times)
    kinds = np.array([each.kind for each in tracks])[owners]
    seen = Reprojection(found[rows], kinds, np.ones(len(rows)))
    gains = seen.agreement(states, covariances) - _LEAST_AGREEMENT
    pairs = np.flatnonzero(gains > 0)
    gains += np.log1p([each.evidence for each in tracks])[owners] + 4 * found.scores[rows]
    pairs = pairs[np.argsort(rows[pairs], kind="stable")]
    taken = np.zeros(len(rows), bool)
    for image in found[rows[pairs]].by_image():
        own = pairs[image]
        old, new = np.unique(owners[own], return_inverse=True)[1], rows[own] - rows[own[0]]
        table = np.zeros((old.max() + 1, new.max() + 1))
        table[old, new] = gains[own]
        best = np.zeros(table.shape, bool)
        best[linear_sum_assignment(table, maximize=True)] = True
        taken[own] = best[old, new]
    guesses = []
    for number, track in enumerate(tracks):
        if (own := np.flatnonzero(taken & (owners == number))).size:
            yaw = track.states[0, YAW] if track.stands else None
            guesses.append(Guess(rows[own], states[own, :2], track.standing, yaw))
    return guesses


def _candidates(
    tracks: list[Track], found: Observations, usable: Bools, times: Floats
) -> tuple[Integers, Integers, Floats, Floats]:
    """Pairs of a track and an observation in about its direction, with the track's state then."""
    family, ranges = np.where(usable, classes.FAMILY[found.classes], -1), rough_ranges(found)
    toward = -found.normals[:, NEAR, 0] + 1j * found.normals[:, NEAR, 1]
    origin = found.origin[:, 0] + 1j * found.origin[:, 1]
    parts = []
    for number, track in enumerate(tracks):
        frames = within_reach(track, times)
        states, covariances = track.at(frames, times)
        first, end = np.searchsorted(found.frame, [frames[0], frames[-1] + 1])
        rows = first + np.flatnonzero(family[first:end] == classes.FAMILY[track.kind])
        when = found.frame[rows] - frames[0]
        offset = ((states[:, 0] + 1j * states[:, 1])[when] - origin[rows]) * toward[rows]
        near = abs(offset.imag) < 0.5 * states[0, LENGTH] + 0.5 + 0.01 * offset.real
        near &= (offset.real > 0.4 * ranges[rows]) & (offset.real < 1.5 * ranges[rows] + 3)
        rows, when = rows[near], when[near]
        parts.append((np.full(len(rows), number), rows, states[when], covariances[when]))
    owners, rows, states, covariances = map(np.concatenate, zip(*parts, strict=True))
    return owners, rows, states, covariances


def off_the_ground(points: NDArray[Any]) -> NDArray[np.float32]:
    """The points (P, 3) of the ego frame that may be on an object, thinned."""
    points = points[(abs(points) < _LIDAR_REACH).all(1)]
    cells = tuple(((points[:, :2] + _LIDAR_REACH) / _GROUND_CELL).astype(np.int64).T)
    lowest = np.full([round(2 * _LIDAR_REACH / _GROUND_CELL) + 1] * 2, np.inf, np.float32)
    np.minimum.at(lowest, cells, points[:, 2])
    height = points[:, 2] - minimum_filter(lowest, 5)[cells]
    # Far off, a beam that meets a car may have no neighbour that meets the ground. So where the
    # lowest point is well above the vehicle's own plane, it is kept.
    raised = points[:, 2] - height > 0.015 * np.hypot(*points[:, :2].T) + 0.4
    height += raised * 1.01 * _ABOVE_GROUND[0]
    points = points[(height > _ABOVE_GROUND[0]) & (height < _ABOVE_GROUND[1])]
    voxels = ((points + _LIDAR_REACH) / _VOXEL).astype(np.int64) @ (1 << 24, 1 << 12, 1)
    return np.asarray(points[np.unique(voxels, return_index=True)[1]], np.float32)


def with_ranges(found: Observations, points: NDArray[Any]) -> Observations:
    """The range of each observation, from the lidar's points in its frustum.

    Takes the densest run of ranges in each 2D box, near the range that its size gives.
    """
    expected, measured = rough_ranges(found), np.full(len(found), np.nan)
    for image in found.by_image():
        offsets = points - found.origin[image[0]].astype(np.float32)
        sides = found.normals[image][:, [LEFT, RIGHT]].astype(np.float32) @ offsets.T
        for row, inside in zip(image, (sides < 0).all(1), strict=True):
            measured[row] = _nearest_surface(found, row, offsets[inside], expected[row])
    return replace(found, lidar_range=measured)


def _nearest_surface(found: Observations, row: int, offsets: Floats, expected: float) -> float:
    planes = offsets @ found.normals[row].T
    planes = planes[(planes[:, :NEAR] < 0).all(1) & (planes[:, NEAR] < -1)]
    if not len(planes):
        return np.nan
    planes = planes[np.argsort(-planes[:, NEAR])]
    ranges, (length, width, _) = -planes[:, NEAR], classes.SIZE[found.votes[row].argmax()]
    # The background shows at the sides of a box, so its middle counts for more.
    middle = 4 * planes[:, LEFT] * planes[:, RIGHT] / (planes[:, LEFT] + planes[:, RIGHT]) ** 2
    mass = np.r_[0, np.cumsum(middle)]
    dense = mass[np.searchsorted(ranges, ranges + (length + width) / 3)] - mass[:-1]
    ratio = np.log((ranges + width / 2) / expected) / _RANGE_DOUBT
    best = (np.sqrt(dense) * np.exp(-(ratio**2) / 2)).argmax()
    if abs(ratio[best]) > 3:
        return np.nan
    # The surface may begin a little before its densest part.
    gaps = np.flatnonzero(np.diff(ranges[: best + 1]) > _GAP)
    first = gaps[-1] + 1 if gaps.size else 0
    return float(max(ranges[first], ranges[best] - length / 3))
