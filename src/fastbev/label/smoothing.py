"""The most likely size and path of each track, by Gauss-Newton on the reprojection errors.

A standing object has one state. A moving one has a state for each frame, and drives or walks the
way that it faces, so its normal equations are block tridiagonal.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from fastbev.geometry.checks import Floats, Integers
from fastbev.label import classes
from fastbev.label.reprojection import HEIGHT, LENGTH, SPEED, YAW, Reprojection, X, Y, Z

_SIZE = slice(LENGTH, HEIGHT + 1)
_EYE = np.eye(8)
_LONGEST_STEP = np.array([3, 3, 1, 0.3, 1, 0.5, 0.5, 4])
_GROUND_REACH = 25.0  # metres, after which an error in the ground's height is a new one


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


class Solution(NamedTuple):
    states: Floats
    covariances: Floats  # (S, 8, 8)
    evidence: Floats  # for each chain: the log of its marginal likelihood


def smooth(chains: Chains, seen: Reprojection, nodes: Integers, rounds: int) -> Solution:
    """Observation k of `seen` is of the state `nodes[k]`."""
    states, count = chains.states.copy(), len(chains.states)
    starts = np.flatnonzero(np.diff(chains.chain, prepend=-1))
    lengths = np.diff(starts, append=count)
    steps = [starts[lengths > k] + k for k in range(lengths.max())]
    later = np.setdiff1d(np.arange(count), starts, assume_unique=True)
    gather = csr_array((np.ones(len(nodes)), (nodes, np.arange(len(nodes)))), (count, len(nodes)))
    expected, precision = _priors(chains, starts, lengths, later)
    for remaining in range(rounds, -1, -1):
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
    return Solution(states, inverses, -np.add.reduceat(cost, starts))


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
    share[later] += abs(chains.states[later, SPEED]) * _seconds(chains, later) / _GROUND_REACH
    precision[:, Z] = share / chains.level_variance
    return expected, precision


def _seconds(chains: Chains, later: Integers) -> Floats:
    return chains.times[later] - chains.times[later - 1]


def _motion(
    chains: Chains, states: Floats, later: Integers
) -> tuple[Floats, Floats, Floats, Floats]:
    """Whitened errors of each step, and their derivatives by the states before and after it."""
    seconds, family = _seconds(chains, later), classes.FAMILY[chains.kinds[later]]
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
