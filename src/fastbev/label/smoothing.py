"""The most likely size and path of a track, by Gauss-Newton on its reprojection errors.

A standing object has one state. A moving one has a state for each frame, and drives or walks the
way that it faces, so its normal equations are block tridiagonal.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from fastbev.geometry.checks import Floats, Integers
from fastbev.label import classes
from fastbev.label.observations import BOTTOM, NEAR, TOP, Observations
from fastbev.label.terrain import GroundHeight

# A state is the middle of the box's base, its heading, its size and its speed along the heading.
X, Y, Z, YAW, LENGTH, WIDTH, HEIGHT, SPEED = range(8)

POSE_NOISE = 0.002  # radians, of calibration, timing and odometry; opposite edges share it
LIDAR_NOISE = 0.15  # metres
_OUTLIERS, _OUTLIER_SCALE = 0.1, 4.0

_SIZE = slice(LENGTH, HEIGHT + 1)
_EYE = np.eye(8)
_LONGEST_STEP = np.array([3, 3, 1, 0.3, 1, 0.5, 0.5, 4])
_GROUND_REACH = 25.0  # metres, after which an error in the ground's height is a new one

# A heading from the street's in degrees, how far off it may be in radians, and its chance.
_PARKED = [(0, 0.12, 0.45), (90, 0.12, 0.25), *((d, 0.25, 0.075) for d in (30, 60, 120, 150))]
_DRIVING = [(0, 0.12, 0.55), (90, 0.12, 0.15)]
_ANY_HEADING, _OFF_THE_STREET = 1.0, 0.3
_SURE = 5.0  # log odds past which the other way of moving is not tried
_FRESH_SECONDS, _FRESH_ANGLE = 2.0, 0.05  # after which a detector's error is a new one
_ITERATIONS = 6
_STILL = np.zeros(1)


class Reprojection:
    """How well a 3D box explains an observation, and how that changes with the box.

    Observations, each of an object of that class and counting by its weight.
    """

    def __init__(self, found: Observations, kinds: Integers, weights: Floats) -> None:
        self._normals, self._origin, self._weights = found.normals, found.origin, weights[:, None]
        self._power = classes.ROUNDNESS[kinds, None]
        self._shares = np.full((2, len(found), 5), 0.5)  # of length and width, at each plane
        self._shares[..., TOP] *= classes.ROOF[kinds].T
        self._shares[..., BOTTOM] *= classes.BASE[kinds].T
        self._measured = np.c_[np.ones((len(found), 4)), ~np.isnan(found.lidar_range)]
        self._lidar = np.nan_to_num(found.lidar_range)
        ones = np.ones((len(found), 1))
        self._noise = np.c_[found.noise**2 + POSE_NOISE**2, LIDAR_NOISE**2 * ones]
        self._hidden = np.c_[found.hidden, found.hidden.max(1).clip(0.2, 0.7)]
        size = classes.SIZE[kinds]
        self._depth = np.c_[np.tile(np.c_[size[:, 0] / 2, size[:, 2] / 3], 2), size[:, 0] / 3]
        self._near = np.c_[np.tile(0.6 * found.extent + 2 * POSE_NOISE, 2), size[:, 0] / 2]
        self._depth[:, :4] *= np.where(found.hidden == 1, 2, 1)

    def errors(self, states: Floats) -> tuple[Floats, Floats, Floats]:
        """How far each box sticks out beyond each plane (K, 5), its derivatives, and the range.

        That is in radians for the edges of the 2D box, and in metres for the lidar's.
        """
        nx, ny, nz = np.moveaxis(self._normals, 2, 0)
        cos, sin = np.cos(states[:, YAW, None]), np.sin(states[:, YAW, None])
        along, across = nx * cos + ny * sin, ny * cos - nx * sin
        a = abs(along) * self._shares[0] * states[:, LENGTH, None] + 1e-9
        b = abs(across) * self._shares[1] * states[:, WIDTH, None] + 1e-9
        powers = a**self._power, b**self._power
        reach = (powers[0] + powers[1]) ** (1 / self._power)
        by_a = reach * powers[0] / (powers[0] + powers[1])  # a times the derivative by a
        by_b, rise = reach - by_a, nz.clip(0)
        offset = states[:, :3] - self._origin
        error = (self._normals @ offset[..., None])[..., 0] + reach + rise * states[:, HEIGHT, None]
        error[:, NEAR] += self._lidar

        slopes = np.empty((len(states), 5, 7))
        slopes[..., :3], slopes[..., HEIGHT] = self._normals, rise
        slopes[..., LENGTH] = by_a / states[:, LENGTH, None]
        slopes[..., WIDTH] = by_b / states[:, WIDTH, None]
        slopes[..., YAW] = along * across * (by_a / (along**2 + 1e-9) - by_b / (across**2 + 1e-9))
        ranges = np.hypot(offset[:, :1], offset[:, 1:2]).clip(1)
        error[:, :4] /= ranges
        slopes[:, :4, :2] -= error[:, :4, None] * (offset[:, :2] / ranges)[:, None]
        slopes[:, :4] /= ranges[..., None]
        return error, slopes, ranges

    def linearised(self, states: Floats) -> tuple[Floats, Floats, Floats]:
        """Each negative log likelihood, with its gradient (K, 7) and Gauss-Newton Hessian."""
        error, slopes, ranges = self.errors(states)
        costs, weights = self._robust(error, ranges, self._noise)
        # Take the shared pose error out of each edge, and then out of each pair as a whole.
        weights[:, :4] /= 1 - (weights[:, :4] * POSE_NOISE**2).clip(0, 0.99)
        rows = np.concatenate([slopes, error[..., None]], 2)
        weighted = rows * weights[..., None]
        shift = weighted[:, :2] - weighted[:, 2:4]
        give = 1 / (POSE_NOISE**-2 + weights[:, :2] + weights[:, 2:4])
        left = np.concatenate([weighted, -shift * give[..., None]], 1) * self._weights[..., None]
        both = left.swapaxes(1, 2) @ np.concatenate([rows, shift], 1)
        return (costs * self._weights).sum(1), both[:, :7, 7], both[:, :7, :7]

    def agreement(self, states: Floats, covariances: Floats) -> Floats:
        """The log odds that each observation is of that box, and not of one that is merely near."""
        error, slopes, ranges = self.errors(states)
        noise = self._noise + ((slopes @ covariances[:, :7, :7]) * slopes).sum(2)
        by_chance = np.log(self._near / np.sqrt(noise)) * self._measured
        return np.asarray((by_chance - self._robust(error, ranges, noise)[0]).sum(1))

    def _robust(self, error: Floats, ranges: Floats, noise: Floats) -> tuple[Floats, Floats]:
        """An edge is where it seems, or is hidden so that the object goes on, or is wrong."""
        depth = self._depth.copy()
        depth[:, :4] /= ranges
        wide = noise + depth**2
        plain, wrong = 1 / noise, 1 / (_OUTLIER_SCALE**2 * noise)
        beyond = np.where(error > 0, 1 / wide, plain)
        half = -0.5 * error**2
        parts = (
            (1 - self._hidden) * np.exp(half * plain),
            self._hidden * 2 / (1 + np.sqrt(wide * plain)) * np.exp(half * beyond),
            _OUTLIERS / _OUTLIER_SCALE / (1 - 2 * half * wrong) * (1 - 0.8 * self._hidden),
        )
        total = parts[0] + parts[1] + parts[2]
        tail = 2 * wrong / (1 - 2 * half * wrong)
        weights = (parts[0] * plain + parts[1] * beyond + parts[2] * tail) / total
        return -np.log(total) * self._measured, weights * self._measured


@dataclass
class Chains:
    """Hypotheses of tracks. Each is a run of states, and the arrays have a row for each state."""

    chain: Integers
    kinds: Integers
    times: Floats
    states: Floats  # (S, 8)
    level: Floats  # of the ground
    level_variance: Floats
    heading_spread: Floats  # how far the first heading may move from where it starts


def smooth(chains: Chains, seen: Reprojection, nodes: Integers) -> tuple[Floats, Floats, Floats]:
    """The states, their covariances (S, 8, 8), and the log of each chain's marginal likelihood.

    Observation k of `seen` is of the state `nodes[k]`.
    """
    states, count = chains.states.copy(), len(chains.states)
    starts = np.flatnonzero(np.diff(chains.chain, prepend=-1))
    lengths = np.diff(starts, append=count)
    steps = [starts[lengths > k] + k for k in range(lengths.max())]
    later = np.setdiff1d(np.arange(count), starts, assume_unique=True)
    gather = csr_array((np.ones(len(nodes)), (nodes, np.arange(len(nodes)))), (count, len(nodes)))
    expected, precision = _priors(chains, starts, lengths, later)
    for remaining in range(_ITERATIONS, -1, -1):
        misfit, slope, curve = seen.linearised(states[nodes])
        error = states - expected
        cost = gather @ misfit + (precision * error**2).sum(1) / 2
        gradient, hessian = precision * error, precision[..., None] * _EYE
        gradient[:, :7] += gather @ slope
        hessian[:, :7, :7] += (gather @ curve.reshape(-1, 49)).reshape(-1, 7, 7)

        error, before, after, log_noise = _motion(chains, states, later)
        cost[later] += (error**2).sum(1) / 2 + log_noise
        links = np.zeros((count, 8, 8))
        links[later] = after.swapaxes(1, 2) @ before
        for rows, slopes in ((later - 1, before), (later, after)):
            gradient[rows] += (error[:, None] @ slopes)[:, 0]
            hessian[rows] += slopes.swapaxes(1, 2) @ slopes
        inverses, gains, change = _solved(hessian, links, -gradient, steps)
        if remaining:
            longest = np.maximum.reduceat(abs(change / _LONGEST_STEP).max(1), starts)
            states += change / longest.clip(1).repeat(lengths)[:, None]
            states[:, _SIZE] = np.maximum(states[:, _SIZE], 0.4 * classes.SIZE[chains.kinds])

    cost -= np.linalg.slogdet(inverses)[1] / 2
    cost[starts] -= np.log(precision[starts, YAW:]).sum(1) / 2
    for rows in steps[:0:-1]:
        inverses[rows - 1] += gains[rows].swapaxes(1, 2) @ inverses[rows] @ gains[rows]
    return states, inverses, -np.add.reduceat(cost, starts)


def _priors(
    chains: Chains, starts: Integers, lengths: Integers, later: Integers
) -> tuple[Floats, Floats]:
    kinds, expected = chains.kinds[starts], chains.states.copy()
    expected[:, Z], expected[:, SPEED] = chains.level, 0
    expected[:, _SIZE] = classes.SIZE[chains.kinds]
    precision = np.zeros_like(expected)
    precision[starts, :2] = 1e-4  # so that an object that nothing places stays finite
    precision[starts, YAW] = chains.heading_spread[starts] ** -2
    precision[starts, _SIZE] = classes.SPREAD[kinds] ** -2
    # Speeds have a long tail, so the prior of a fast object is as wide as it is fast.
    family = classes.FAMILY[kinds]
    speed = abs(chains.states[starts, SPEED]).clip(classes.SPEED[family], classes.TOP_SPEED[family])
    precision[starts, SPEED] = np.where(lengths > 1, speed, 1e-3) ** -2
    share = 1 / lengths.repeat(lengths)
    seconds = np.diff(chains.times)[later - 1]
    share[later] += abs(chains.states[later, SPEED]) * seconds / _GROUND_REACH
    precision[:, Z] = share / chains.level_variance
    return expected, precision


def _motion(
    chains: Chains, states: Floats, later: Integers
) -> tuple[Floats, Floats, Floats, Floats]:
    """Whitened errors of each step, and their derivatives by the states before and after it."""
    seconds, family = np.diff(chains.times)[later - 1], classes.FAMILY[chains.kinds[later]]
    middle, error = (states[later] + states[later - 1]) / 2, states[later] - states[later - 1]
    way = np.c_[np.cos(middle[:, YAW]), np.sin(middle[:, YAW])] * seconds[:, None]
    error[:, :2] -= middle[:, SPEED, None] * way
    error[:, Z] -= chains.level[later] - chains.level[later - 1]
    shared = np.zeros((len(later), 8, 8))
    shared[:, :2, SPEED] = -way / 2
    shared[:, [X, Y], YAW] = middle[:, SPEED, None] * way[:, ::-1] * (0.5, -0.5)

    speed = abs(chains.states[later, SPEED])
    noise = np.full((len(later), 8), 0.005)
    noise[:, :2], noise[:, Z] = 0.08, 0.01 + 0.01 * speed
    noise[:, YAW], noise[:, SPEED] = classes.TURNING[family], classes.ACCELERATION[family]
    noise *= np.sqrt(seconds)[:, None]
    scale = 1 / noise[..., None]
    return error / noise, (shared - _EYE) * scale, (shared + _EYE) * scale, np.log(noise).sum(1)


def _solved(
    diagonal: Floats, links: Floats, target: Floats, steps: list[Integers]
) -> tuple[Floats, Floats, Floats]:
    """Block elimination of all chains at once. `links` are the blocks left of the diagonal."""
    inverses, gains = np.empty_like(diagonal), np.zeros_like(diagonal)
    target = target[..., None].copy()
    inverses[steps[0]] = np.linalg.inv(diagonal[steps[0]])
    for rows in steps[1:]:
        link = links[rows]
        gains[rows] = gain = link @ inverses[rows - 1]
        inverses[rows] = np.linalg.inv(diagonal[rows] - gain @ link.swapaxes(1, 2))
        target[rows] -= gain @ target[rows - 1]
    result = inverses @ target
    for rows in steps[:0:-1]:
        result[rows - 1] -= gains[rows].swapaxes(1, 2) @ result[rows]
    return inverses, gains, result[..., 0]


class Guess(NamedTuple):
    rows: Integers  # of the observations, in time order
    places: Floats  # (K, 2) for each
    standing: float  # log odds
    yaw: float | None = None  # if it was solved before


@dataclass(frozen=True)
class Track:
    kind: int
    rows: Integers
    frames: Integers  # of its observations
    states: Floats  # one if it stands, or one for each frame from its first to its last
    covariances: Floats
    standing: float  # log odds
    evidence: float  # how many clear and independent observations it is worth
    level: float  # the height of the ground that it started from, and the variance of that
    level_variance: float

    @property
    def stands(self) -> bool:
        return len(self.states) == 1

    def at(self, frames: Integers, times: Floats) -> tuple[Floats, Floats]:
        """States and covariances. Beyond its ends, it keeps its velocity."""
        inside = frames.clip(self.frames[0], self.frames[0] + len(self.states) - 1)
        states, covariances = (a[inside - self.frames[0]] for a in (self.states, self.covariances))
        if not self.stands:
            seconds, yaw = times[frames] - times[inside], states[:, YAW]
            states[:, :2] += (states[:, SPEED] * seconds)[:, None] * np.c_[np.cos(yaw), np.sin(yaw)]
            covariances[:, [0, 1], [0, 1]] += (covariances[:, SPEED, SPEED] * seconds**2)[:, None]
        return states, covariances


class _Hypothesis(NamedTuple):
    frames: Integers
    places: Floats
    yaws: Floats
    speeds: Floats
    heading_spread: float
    chance: float


def solve(
    found: Observations, guesses: list[Guess], times: Floats, ground: GroundHeight
) -> list[Track]:
    """Solves each track for several headings and ways of moving at once.

    The hypothesis with the best marginal likelihood, for each guess.
    """
    if not guesses:
        return []
    kinds = np.array([(found.votes[each.rows] ** 4).sum(0).argmax() for each in guesses])
    streets = ground.heading(np.array([each.places[-1] for each in guesses]))
    by_guess = [
        list(_hypotheses(guess, kind, street, found.frame[guess.rows], times))
        for guess, kind, street in zip(guesses, kinds, streets, strict=True)
    ]
    tried = [hypothesis for own in by_guess for hypothesis in own]
    owners = np.repeat(np.arange(len(guesses)), list(map(len, by_guess)))
    chains = _chains(tried, kinds[owners], times, ground)
    starts = np.searchsorted(chains.chain, np.arange(len(tried) + 1))
    moves = np.diff(starts) > 1

    rows = np.concatenate([guesses[owner].rows for owner in owners])
    chain = np.repeat(np.arange(len(tried)), [len(guesses[owner].rows) for owner in owners])
    firsts = np.searchsorted(chain, np.arange(len(tried) + 1))
    observed = found[rows]
    nodes = starts[chain] + (observed.frame - observed.frame[firsts[chain]]) * moves[chain]
    weights = _novelty(observed, times)
    weights[firsts[:-1]] = 1
    seen = Reprojection(observed, chains.kinds[nodes], weights)
    states, covariances, fits = smooth(chains, seen, nodes)
    fits += np.log([each.chance for each in tried])
    agreement = seen.agreement(states[nodes], covariances[nodes])
    evidence = np.bincount(chain, weights * observed.scores**4 * (agreement / 6).clip(0, 1))

    tracks = []
    for owner, guess in enumerate(guesses):
        group = np.arange(*np.searchsorted(owners, [owner, owner + 1]))
        best = group[fits[group].argmax()]
        own, standing = slice(starts[best], starts[best + 1]), guess.standing
        if 0 < moves[group].sum() < len(group):
            standing = fits[group[~moves[group]]].max() - fits[group[moves[group]]].max()
        solved = states[own], covariances[own], standing, evidence[best]
        level = chains.level[own][0], chains.level_variance[own][0]
        tracks.append(Track(kinds[owner], guess.rows, found.frame[guess.rows], *solved, *level))
    return tracks


def _hypotheses(
    guess: Guess, kind: int, street: float, frames: Integers, times: Floats
) -> Iterator[_Hypothesis]:
    still, has_heading = classes.STANDING_SHARE[classes.FAMILY[kind]], classes.ROUNDNESS[kind] < 2
    one_frame = frames[0] == frames[-1]
    if one_frame or guess.standing > -4 * _SURE:
        for degrees, spread, chance in _PARKED if has_heading else [(0, _ANY_HEADING, 1.0)]:
            yaw = street + math.radians(degrees)
            if guess.yaw is None or not has_heading or abs(math.sin(yaw - guess.yaw)) < 0.7:
                state = guess.places[-1:], np.array([yaw]), _STILL
                yield _Hypothesis(frames[:1], *state, spread, still * chance)
    if not one_frame and guess.standing < _SURE:
        span = np.arange(frames[0], frames[-1] + 1)
        places, velocity = _path(times[frames], guess.places, times[span])
        travel = _headings(velocity)
        options = [(travel, _ANY_HEADING, _OFF_THE_STREET if has_heading else 1)]
        if has_heading:
            clear = np.linalg.norm(places[-1] - places[0]) > 8
            turns = [(street + np.radians(degrees), *rest) for degrees, *rest in _DRIVING]
            options += [
                (np.full(len(span), yaw), spread, chance)
                for yaw, spread, chance in turns
                if not clear or abs(np.sin(yaw - travel[0])) < 0.5
            ]
        for yaws, spread, chance in options:
            speeds = velocity[:, 0] * np.cos(yaws) + velocity[:, 1] * np.sin(yaws)
            yield _Hypothesis(span, places, yaws, speeds, spread, (1 - still) * chance)


def _chains(
    tried: list[_Hypothesis], kinds: Integers, times: Floats, ground: GroundHeight
) -> Chains:
    frames, places, yaws, speeds, spreads, _ = zip(*tried, strict=True)
    chain = np.repeat(np.arange(len(tried)), list(map(len, frames)))
    states = np.empty((len(chain), 8))
    states[:, :2], states[:, YAW], states[:, SPEED] = map(np.concatenate, (places, yaws, speeds))
    distinct, back = np.unique(states[:, 0] + 1j * states[:, 1], return_inverse=True)
    level, variance = (each[back] for each in ground.at(np.c_[distinct.real, distinct.imag]))
    states[:, Z], states[:, LENGTH : HEIGHT + 1] = level, classes.SIZE[kinds[chain]]
    when, spread = times[np.concatenate(frames)], np.array(spreads)[chain]
    return Chains(chain, kinds[chain], when, states, level, variance, spread)


def _novelty(observed: Observations, times: Floats) -> Floats:
    """What each adds to the one before: a detector repeats its error while the picture stays."""
    turn = np.linalg.norm(np.diff(observed.ray, axis=0), axis=1)
    change = np.diff(times[observed.frame]) / _FRESH_SECONDS + turn / _FRESH_ANGLE
    return np.append(1, change.clip(0.01, 1))


def _path(times: Floats, places: Floats, wanted: Floats) -> tuple[Floats, Floats]:
    """Places and velocities by local linear regression."""
    offsets = times - wanted[:, None]
    weights = np.exp(-((offsets / 1.5) ** 2).clip(0, 40) / 2)
    weights /= weights.sum(1, keepdims=True)
    middle = (weights * offsets).sum(1, keepdims=True)
    spread = (weights * (offsets - middle) ** 2).sum(1, keepdims=True) + 1e-3
    velocity = (weights * (offsets - middle)) @ places / spread
    return weights @ places - middle * velocity, velocity


def _headings(velocity: Floats) -> Floats:
    """The direction of travel, taken from faster moments where it is slow."""
    speed = np.hypot(*velocity.T)
    fast = np.flatnonzero(speed >= speed.max() / 2)
    angles = np.unwrap(np.arctan2(velocity[fast, 1], velocity[fast, 0]))
    return np.asarray(np.interp(np.arange(len(speed)), fast, angles))
