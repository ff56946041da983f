"""A track from its observations: it is solved for several headings and ways of moving at once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastbev.geometry.checks import Floats, Integers
from fastbev.label import classes
from fastbev.label.ground import Ground
from fastbev.label.observations import Observations
from fastbev.label.reprojection import HEIGHT, LENGTH, SPEED, YAW, Reprojection, Z
from fastbev.label.smoothing import Chains, smooth

# A heading from the street's in degrees, how far off it may be in radians, and its chance.
_PARKED = [(0, 0.12, 0.45), (90, 0.12, 0.25), *((d, 0.25, 0.075) for d in (30, 60, 120, 150))]
_DRIVING = [(0, 0.12, 0.55), (90, 0.12, 0.15)]
_ANY_HEADING, _OFF_THE_STREET = 1.0, 0.3
_SURE = 5.0  # log odds past which the other way of moving is not tried
_FRESH_SECONDS, _FRESH_ANGLE = 2.0, 0.05  # after which a detector's error is a new one
_ITERATIONS = 6
_STILL = np.zeros(1)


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
    owner: int
    frames: Integers
    places: Floats
    yaws: Floats
    speeds: Floats
    heading_spread: float
    chance: float


def solve(found: Observations, guesses: list[Guess], times: Floats, ground: Ground) -> list[Track]:
    """The hypothesis with the best marginal likelihood, for each guess."""
    if not guesses:
        return []
    kinds = np.array([(found.votes[each.rows] ** 4).sum(0).argmax() for each in guesses])
    streets = ground.heading(np.array([each.places[-1] for each in guesses]))
    tried = [
        hypothesis
        for owner, each in enumerate(guesses)
        for hypothesis in _hypotheses(
            owner, each, kinds[owner], streets[owner], found.frame[each.rows], times
        )
    ]
    owners = np.array([each.owner for each in tried])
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
    states, covariances, fits = smooth(chains, seen, nodes, _ITERATIONS)
    fits += np.log([each.chance for each in tried])
    agreement = seen.agreement(states[nodes], covariances[nodes])
    evidence = np.bincount(chain, weights * observed.scores**4 * (agreement / 6).clip(0, 1))

    tracks = []
    for guess, group in zip(guesses, _groups(owners), strict=True):
        best = group[fits[group].argmax()]
        own, standing = slice(starts[best], starts[best + 1]), guess.standing
        if 0 < moves[group].sum() < len(group):
            standing = fits[group[~moves[group]]].max() - fits[group[moves[group]]].max()
        solved = states[own], covariances[own], standing, evidence[best]
        level = chains.level[own][0], chains.level_variance[own][0]
        tracks.append(
            Track(kinds[owners[best]], guess.rows, found.frame[guess.rows], *solved, *level)
        )
    return tracks


def _groups(owners: Integers) -> list[Integers]:
    return np.split(np.arange(len(owners)), np.flatnonzero(np.diff(owners)) + 1)


def _hypotheses(
    owner: int, guess: Guess, kind: int, street: float, frames: Integers, times: Floats
) -> Iterator[_Hypothesis]:
    still, has_heading = classes.STANDING_SHARE[classes.FAMILY[kind]], classes.ROUNDNESS[kind] < 2
    one_frame = frames[0] == frames[-1]
    if one_frame or guess.standing > -4 * _SURE:
        for degrees, spread, chance in _PARKED if has_heading else [(0, _ANY_HEADING, 1.0)]:
            yaw = street + math.radians(degrees)
            if guess.yaw is None or not has_heading or abs(math.sin(yaw - guess.yaw)) < 0.7:
                state = guess.places[-1:], np.array([yaw]), _STILL
                yield _Hypothesis(owner, frames[:1], *state, spread, still * chance)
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
            yield _Hypothesis(owner, span, places, yaws, speeds, spread, (1 - still) * chance)


def _chains(tried: list[_Hypothesis], kinds: Integers, times: Floats, ground: Ground) -> Chains:
    _, frames, places, yaws, speeds, spreads, _ = zip(*tried, strict=True)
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
