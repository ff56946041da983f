"""The tracks of a stretch of driving.

Filters link observations from frame to frame, and go wrong in crowds. So the tracks that solve
well then claim their observations afresh, what is left is linked again, and the ground is
learned from what stands on it.
"""

import numpy as np
from scipy.optimize import linear_sum_assignment

from fastbev.geometry.checks import Bools, Floats, Integers
from fastbev.label import classes
from fastbev.label.association import associate, rough_ranges
from fastbev.label.ground import Ground
from fastbev.label.hypotheses import Guess, Track, solve
from fastbev.label.observations import NEAR, Observations
from fastbev.label.reprojection import LENGTH, WIDTH, YAW, Reprojection, Z

_FURTHEST = 80.0  # metres, of an observation that is used
_STARTS_A_TRACK = 0.8  # a detector's score
_ESTABLISHED = 1.0  # evidence
_LEAST_AGREEMENT = 2.0
STANDING_REACH, _MOVING_REACH = 6.0, 1.0  # seconds beyond its ends in which a track may be


def find_tracks(found: Observations, times: Floats, world_from_ego: Floats) -> list[Track]:
    """`found` is in the world, in the order of frames and then cameras."""
    ground, usable = Ground(world_from_ego), rough_ranges(found) < _FURTHEST
    sure = usable & (found.scores >= _STARTS_A_TRACK)
    places = world_from_ego[:, :2, 3]
    own = np.gradient(places, times, axis=0) if len(times) > 1 else np.zeros((1, 2))
    tracks = solve(found, _linked(found, sure, times, ground, own), times, ground)
    established = _apart([each for each in tracks if each.evidence >= _ESTABLISHED], times)
    ground, guesses = (
        _learned(established, world_from_ego),
        _claimed(established, found, usable, times),
    )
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


def _linked(
    found: Observations, chosen: Bools, times: Floats, ground: Ground, own: Floats
) -> list[Guess]:
    rows = np.flatnonzero(chosen)
    guesses = associate(found[rows], times, ground, own)
    return [each._replace(rows=rows[each.rows]) for each in guesses]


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


def _learned(tracks: list[Track], world_from_ego: Floats) -> Ground:
    points, variances = [], []
    for track in (each for each in tracks if each.stands):
        # What its observations alone say, with the old ground taken out again.
        precision = 1 / track.covariances[0, Z, Z] - 1 / track.level_variance
        if precision > 0.5**-2:
            x, y, z = track.states[0, :3]
            points.append([x, y, z + (z - track.level) / track.level_variance / precision])
            variances.append(1 / precision + 0.08**2)
    return Ground(world_from_ego, np.reshape(points, (-1, 3)), np.array(variances))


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
        parts.append(
            (np.full(near.sum(), number), rows[near], states[when[near]], covariances[when[near]])
        )
    owners, rows, states, covariances = map(np.concatenate, zip(*parts, strict=True))
    return owners, rows, states, covariances
