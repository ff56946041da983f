"""Matches between two cameras as equations in their nudges, and the solution of many at once."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastbev.calibration import nudges
from fastbev.calibration.charts import PATCH, Matches, Shared
from fastbev.calibration.motions import Motions, fired
from fastbev.geometry import Rig
from fastbev.geometry.checks import Bools, Floats, Integers

Pair = tuple[int, int]

# Neighbouring patches err alike, so each counts as noisier than the scatter of all shows.
_CAUTION, _LEAST_NOISE = 4.0, 0.1  # a factor, and cells
_AGREEMENT, _PREDICTED = 0.7, 1.0  # cells within which a match counts: when fitted, and held back
_TOLERANCES = np.repeat(np.geomspace(1, 0.04, 8), 3)  # as shares of the search's reach
_LEAST_BLOCKS, _LEAST_SHARE, _LEAST_EXPLAINED, _LEAST_CORNERS = 6, 0.4, 0.15, 10
_CORNER = 0.1  # the sharpness in a match's weaker direction
_TRIALS, _VOTE = 200, 1.5  # and the cells within which a match speaks for one
_EDGE_NOISE = 0.003  # the variance of an edge's direction, in square radians


class Equations(NamedTuple):
    """A pair's matches, linear in the nudges of its two cameras. The unit is a cell."""

    columns: Integers  # (16,)
    misses: Floats  # (N, 2)
    jacobian: Floats  # (N, 2, 16)
    matches: Matches
    trust: Floats  # (N,)


def linearise(
    rig: Rig,
    state: Floats,
    pair: Pair,
    overlap: Shared,
    matches: Matches,
    motions: Sequence[Motions],
) -> Equations:
    a, b = pair
    jacobian = np.empty((len(matches.patch), 2, 2 * nudges.SIZE))
    for index, motion in enumerate(motions):
        cameras, own = [fired(rig[c], motion) for c in pair], matches.moment == index
        slopes = overlap.chart.slopes(matches.first[own], cameras, state[[a, b]])
        jacobian[own] = slopes / matches.cell
    columns = (np.array(pair)[:, None] * nudges.SIZE + np.arange(nudges.SIZE)).ravel()
    misses = (matches.first - matches.second) / matches.cell
    return Equations(columns, misses, jacobian, matches, _trust(matches))


def vetted(equations: Equations, prior: Floats) -> Equations:
    """Trusts only matches near the motion that most of them share, found by random trials.

    A wide search matches many patches wrongly, above all those that the other camera cannot see.
    """
    columns, misses, jacobian, matches, trust = equations
    spread = np.linalg.inv(prior[np.ix_(columns, columns)])
    odds = trust**2 * np.einsum("nii->n", matches.sharpness) + 1e-12
    picks = np.random.default_rng(0).choice(len(trust), (_TRIALS, 3), p=odds / odds.sum())
    rows = (matches.sharpness @ jacobian)[picks].reshape(_TRIALS, 6, -1)
    wanted = -(matches.sharpness @ misses[..., None])[picks].reshape(_TRIALS, 6, 1)
    gain = spread @ rows.transpose(0, 2, 1)
    steps = (gain @ np.linalg.solve(rows @ gain + 0.2 * np.eye(6), wanted))[..., 0]
    distances = _distances(equations, steps)
    best = distances[np.argmax(1 / (1 + np.square(distances / _VOTE)) ** 2 @ odds)]
    return equations._replace(trust=trust / (1 + (best / (2 * _VOTE)) ** 4) ** 2)


def solve(equations: Sequence[Equations], prior: Floats, state: Floats) -> Floats:
    """Reweighted least squares, ever less tolerant of matches that the rest contradict.

    Those are mostly things above the ground, which no pose can align.
    """
    step = np.zeros_like(state)
    for tolerance in _TOLERANCES:
        weights = [_weights(each, step, tolerance) for each in equations]
        system = _joined((prior, -prior @ state), equations, weights)
        step = np.asarray(np.linalg.solve(*system), np.float64)
    return step


def agreement(equations: Equations, step: Floats) -> tuple[int, float]:
    """How many patches a step explains, and their share, with close likenesses counting most."""
    patch, likeness = equations.matches.patch, _trust(equations.matches) ** 2
    agrees = _distances(equations, step[equations.columns]) < _AGREEMENT
    firsts = np.unique(patch, return_index=True)[1]  # each patch's best
    return len(np.unique(patch[agrees])), float(likeness[agrees].sum() / likeness[firsts].sum())


class HeldBack(NamedTuple):
    """How well a pair's ground is predicted by fits that did not see it."""

    blocks: int  # with a match that was predicted
    share: float  # of the blocks with any match
    explained: float  # the share of the bold patches, matched or not
    corners: int  # predicted matches that are fixed both ways, which chance seldom gives

    @property
    def confirms(self) -> bool:
        is_ample = self.explained >= _LEAST_EXPLAINED or self.corners >= _LEAST_CORNERS
        return self.blocks >= _LEAST_BLOCKS and self.share >= _LEAST_SHARE and is_ample


def cross_validate(
    equations: Mapping[Pair, Equations], prior: Floats, state: Floats, step: Floats
) -> dict[Pair, HeldBack]:
    """Holds back each patch-sized block in turn, with every patch that shares a pixel with it."""
    weights = {pair: _weights(each, step, _TOLERANCES[-1]) for pair, each in equations.items()}
    found = {}
    for pair, each in equations.items():
        others = [other for other in equations if other != pair]
        rest = _joined(
            (prior, -prior @ state), [equations[o] for o in others], [weights[o] for o in others]
        )
        at = each.matches.first / (PATCH * each.matches.cell)
        origins, block = np.unique(np.floor(at), axis=0, return_inverse=True)
        predicted: Bools = np.zeros(len(at), bool)
        for index, origin in enumerate(origins):
            apart = np.abs(at - origin - 0.5).max(axis=1) >= 1.5
            system = _joined(rest, [each], [weights[pair] * apart])
            blind = np.asarray(np.linalg.solve(*system), np.float64)
            predicted |= (block == index) & (_distances(each, blind[each.columns]) < _PREDICTED)
        blocks, bold = len(np.unique(block[predicted])), each.matches.bold
        # Faint ground has hardly a bold patch, and is judged by its blocks alone.
        explained = (bold[np.unique(each.matches.patch[predicted])].sum() + 2) / (bold.sum() + 2)
        is_corner = np.linalg.eigvalsh(each.matches.sharpness[predicted])[:, 0] > _CORNER
        found[pair] = HeldBack(blocks, blocks / len(origins), explained, int(is_corner.sum()))
    return found


def _weights(equations: Equations, step: Floats, tolerance: float) -> Floats:
    distances, matches = _distances(equations, step[equations.columns]), equations.matches
    scale = max(tolerance * matches.reach / matches.cell, _AGREEMENT)
    closeness = 1 / (1 + np.square(distances / scale)) ** 2
    claim = closeness * equations.trust + 1e-300
    share = claim / np.bincount(matches.patch, claim)[matches.patch]
    weights = share * closeness * (equations.trust / equations.trust.max()) ** 0.5
    scatter = math.sqrt((weights @ distances**2 + scale**2) / (weights.sum() + 1) / 2)
    return np.asarray(weights / max(_CAUTION * scatter, _LEAST_NOISE) ** 2)


def _joined(
    system: tuple[Floats, Floats], equations: Sequence[Equations], weights: Sequence[Floats]
) -> tuple[Floats, Floats]:
    """Normal equations with those of more matches added."""
    normal, pull = system[0].copy(), system[1].copy()
    for each, weight in zip(equations, weights, strict=True):
        block, part = _normal_equations(each, weight)
        normal[np.ix_(each.columns, each.columns)] += block
        pull[each.columns] += part
    return normal, pull


def _normal_equations(equations: Equations, weights: Floats) -> tuple[Floats, Floats]:
    """Without the motions that only slide matches along their edges, as on a road's lines.

    The noise in the edges' directions would make those seem measured.
    """
    sharpness = equations.matches.sharpness * weights[:, None, None]
    rows = equations.jacobian.reshape(-1, len(equations.columns))
    weighted = (sharpness @ equations.jacobian).reshape(rows.shape).T
    if_corners = rows.T * np.repeat(np.einsum("nii->n", sharpness), 2) @ rows
    root = np.linalg.cholesky(
        if_corners + (1e-10 * if_corners.trace() + 1e-9) * np.eye(len(rows.T))
    )
    whitened = np.linalg.inv(root)
    shares, motions = np.linalg.eigh(whitened @ weighted @ rows @ whitened.T)
    kept = root @ motions * (shares**4 / (shares**4 + _EDGE_NOISE**4))
    pull = -kept @ motions.T @ whitened @ weighted @ equations.misses.ravel()
    return kept * shares @ (root @ motions).T, pull


def _distances(equations: Equations, steps: Floats) -> Floats:
    """Cells (..., N) by which matches miss after steps (..., 16). None misses along an edge."""
    x, y = (equations.misses[:, i] + steps @ equations.jacobian[:, i].T for i in range(2))
    xx, xy, _, yy = equations.matches.sharpness.reshape(-1, 4).T
    squares = (xx * x * x + 2 * xy * x * y + yy * y * y) / (xx + yy).clip(1e-9)
    return np.asarray(np.sqrt(squares.clip(0)))


def _trust(matches: Matches) -> Floats:
    return np.exp(8 * (matches.correlation - 1))
