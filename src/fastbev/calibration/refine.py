"""Moving the cameras of a rough rig until their overlaps show the same ground.

Each round matches patches between overlapping cameras and then solves for all cameras at once.
A match's error is measured in the second camera's own view, which a round holds fixed. Moving,
turning or scaling the whole ground therefore changes no error, and neither does a smaller overlap:
what the images cannot tell is settled by staying near the given rig. `polish` ends the work.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fastbev.calibration import nudges
from fastbev.calibration.charts import Matches, Pyramid, Shared
from fastbev.calibration.mounts import mount
from fastbev.calibration.polish import polish
from fastbev.geometry import Camera, Rig
from fastbev.geometry.checks import Floats, Integers

Pair = tuple[int, int]

# How far a given camera is expected to be off, along each axis.
_ROUGH_TURN, _ROUGH_SHIFT = math.radians(1.5), 0.04
_ROUGH_GROUND = 0.04  # metres, on average over what a homography shows nearby
_RIGID = 1e-3  # a homography that strains the ground less is a pose written down another way
_POINT_NOISE = math.radians(0.15)  # of a measured ground point, as seen from its camera

_COARSENESS = (2, 2, 2, 1.4, 1.4, 1)  # each round's cell, as a multiple of the finest
_REACHES_DEG = (6.0, 4.0, 2.5, 1.5, 0.8)  # a pair's search narrows each time that it succeeds
# Neighbouring patches err alike, so each counts as noisier than the scatter of all shows.
_CAUTION, _LEAST_NOISE = 4.0, 0.1  # a factor, and cells
_AGREEMENT = 0.7  # cells within which a match counts
_LEAST_PATCHES = 12  # that agree, for an overlap to be of use
_HOPEFUL_SHARE, _SURE_SHARE = 0.2, 0.4  # that agree: to search on nearby, and in the end
_SLACK = math.radians(3)  # by which a rough rig may hide an overlap
_TRIALS, _VOTE = 200, 1.5  # and the cells within which a match speaks for one
_EDGE_NOISE = 0.003  # the variance of an edge's direction, in square radians


@dataclass(frozen=True)
class Refinement:
    rig: Rig
    matched: dict[Pair, int]  # bold patches found in both, for each pair that shares ground
    agreeing: dict[Pair, int]  # those that the result explains, in the overlaps that were used
    tilt_doubts: Floats  # (cameras,) radians: a standard deviation of roll and pitch together

    def is_plain(self, *pairs: Pair) -> bool:
        return all(self.matched[pair] < _LEAST_PATCHES for pair in pairs)


class _Count(NamedTuple):
    """Of a pair's patches."""

    matched: int = 0
    agreeing: int = 0
    share: float = 0.0  # that agree, with close likenesses counting most

    def reaches(self, share: float) -> bool:
        return self.agreeing >= _LEAST_PATCHES and self.share >= share


class _Equations(NamedTuple):
    """A pair's matches, linear in the nudges of its two cameras. The unit is a cell."""

    columns: Integers  # (16,)
    misses: Floats  # (N, 2)
    jacobian: Floats  # (N, 2, 16)
    matches: Matches
    trust: Floats  # (N,)


def refine(
    rig: Rig, moments: Sequence[Mapping[str, Pyramid]], anchors: Mapping[str, Floats]
) -> Refinement:
    """`anchors` are ground points (N, 2) that a camera already shows rightly, and that hold it."""
    pairs = combinations(range(len(rig)), 2)
    overlapping = {(a, b) for a, b in pairs if Shared.of(rig[a], rig[b], _SLACK) is not None}
    prior = _block_diagonal([_prior(camera, anchors.get(camera.name)) for camera in rig])
    used, matched = sorted(overlapping), dict.fromkeys(overlapping, 0)
    while True:
        state, counts = _align(rig, moments, used, prior)
        matched |= {pair: count.matched for pair, count in counts.items()}
        agreeing = {
            pair: count.agreeing for pair, count in counts.items() if count.reaches(_SURE_SHARE)
        }
        if len(agreeing) == len(counts):
            break
        used = list(agreeing)  # chance matches in the others must leave no trace
    state, covariance = polish(rig, state, moments, list(agreeing), _held(rig, state, prior))
    variances = np.diag(covariance).reshape(state.shape)
    fitted = Rig(map(nudges.nudged, rig, state), rig.footprint)
    return Refinement(fitted, matched, agreeing, np.sqrt(variances[:, :2].sum(1)))


def _prior(camera: Camera, anchors: Floats | None) -> Floats:
    """The inverse covariance of a camera's nudge before any image is seen."""
    # A homography is trusted to be rigid as far as it is so already. A pose is so entirely.
    prior = np.diag(np.repeat([_ROUGH_TURN, _ROUGH_SHIFT, _strain(camera)], [3, 3, 2]) ** -2.0)
    if anchors is not None:
        trials = nudges.homographies(camera, nudges.around(np.zeros(nudges.SIZE)))
        rays = np.pad(anchors, ((0, 0), (0, 1)), constant_values=1) @ trials.transpose(0, 2, 1)
        prior += _information(rays / np.linalg.norm(rays, axis=-1, keepdims=True), _POINT_NOISE)
    return prior


def _held(rig: Rig, state: Floats, prior: Floats) -> Floats:
    return prior + _block_diagonal(list(map(_ground_prior, rig, state)))


def _ground_prior(camera: Camera, nudge: Floats) -> Floats:
    """Holds a homography's ground, whose shape the overlaps alone would leave free.

    The hold is loose on a camera that has had to move far.
    """
    x, y, height = mount(camera)[:3, 3]
    points = np.mgrid[-6:6:25j, -6:6:25j, :1].reshape(3, -1).T * height + (x, y, 0)
    points = points[camera.project(points)[1]] + (0, 0, 1)
    if _strain(camera) < _RIGID or not len(points):
        return np.zeros((nudges.SIZE, nudges.SIZE))
    trials = nudges.homographies(camera, np.vstack([nudges.around(np.zeros(nudges.SIZE)), nudge]))
    moved = points @ np.linalg.solve(trials, trials[:1]).transpose(0, 2, 1)
    moved = moved[..., :2] / moved[..., 2:]
    noise = max(_ROUGH_GROUND, float(np.median(np.linalg.norm(moved[-1] - moved[0], axis=1))) / 2)
    return _information(moved[:-1], noise * math.sqrt(len(points)))


def _strain(camera: Camera) -> float:
    longer, shorter = np.linalg.svd(camera.ground_homography[:, :2], compute_uv=False)
    return max(float(longer / shorter - 1), nudges.STEP)


def _block_diagonal(blocks: Sequence[Floats]) -> Floats:
    spread = np.einsum("ab,aij->aibj", np.eye(len(blocks)), np.array(blocks))
    return np.asarray(spread.reshape(len(blocks) * nudges.SIZE, -1))


def _information(values: Floats, noise: float) -> Floats:
    """What measuring `values[0]` tells of a nudge, from their values at the steps around it."""
    slopes = (values[1:] - values[0]).reshape(nudges.SIZE, -1) / (nudges.STEP * noise)
    return np.asarray(slopes @ slopes.T)


def _align(
    rig: Rig, moments: Sequence[Mapping[str, Pyramid]], pairs: Sequence[Pair], prior: Floats
) -> tuple[Floats, dict[Pair, _Count]]:
    """The nudges, and how each pair that ever matched fared."""
    state = np.zeros((len(rig), nudges.SIZE))
    counts: dict[Pair, _Count] = {}
    successes = dict.fromkeys(pairs, 0)
    for coarseness in _COARSENESS:
        cameras = list(map(nudges.nudged, rig, state))
        equations = {}
        for a, b in pairs:
            names = rig[a].name, rig[b].name
            images = [(m[names[0]], m[names[1]]) for m in moments if m.keys() >= set(names)]
            reach = math.radians(_REACHES_DEG[min(successes[a, b], len(_REACHES_DEG) - 1)])
            overlap = Shared.of(cameras[a], cameras[b], reach)
            if overlap is None or not images:
                continue
            cell = overlap.cell((rig[a], rig[b]), coarseness)
            matches = overlap.match((cameras[a], cameras[b]), images, cell, reach)
            if len(matches.patch):
                found = _linearise(rig, state, (a, b), overlap, matches)
                equations[a, b] = _vetted(found, prior) if successes[a, b] < 2 else found
        # Only after the wide search is it known which cameras must move far.
        held = _held(rig, state, prior) if coarseness < _COARSENESS[0] else prior
        step = _solve(list(equations.values()), held, state.ravel())
        state = state + step.reshape(state.shape)
        for pair in sorted({*counts, *equations}):
            counts[pair] = _count(equations[pair], step) if pair in equations else _Count()
            successes[pair] += counts[pair].reaches(_HOPEFUL_SHARE)
    for pair in counts:
        if successes[pair] < len(_REACHES_DEG) - 1:  # it may agree by chance, found late or seldom
            counts[pair] = _Count(counts[pair].matched)
    return state, counts


def _linearise(
    rig: Rig, state: Floats, pair: Pair, overlap: Shared, matches: Matches
) -> _Equations:
    a, b = pair
    jacobian = overlap.chart.slopes(matches.first, (rig[a], rig[b]), state[[a, b]]) / matches.cell
    columns = (np.array(pair)[:, None] * nudges.SIZE + np.arange(nudges.SIZE)).ravel()
    misses = (matches.first - matches.second) / matches.cell
    return _Equations(columns, misses, jacobian, matches, _trust(matches))


def _vetted(equations: _Equations, prior: Floats) -> _Equations:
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


def _solve(equations: Sequence[_Equations], prior: Floats, state: Floats) -> Floats:
    """Reweighted least squares, ever less tolerant of matches that the rest contradict.

    Those are mostly things above the ground, which no pose can align.
    """
    step = np.zeros_like(state)
    for tolerance in np.repeat(np.geomspace(1, 0.04, 8), 3):
        normal, pull = prior.copy(), -prior @ state
        for each in equations:
            distances = _distances(each, step[each.columns])
            matches = each.matches
            scale = max(tolerance * matches.reach / matches.cell, _AGREEMENT)
            closeness = 1 / (1 + np.square(distances / scale)) ** 2
            claim = closeness * each.trust + 1e-300
            share = claim / np.bincount(matches.patch, claim)[matches.patch]
            weights = share * closeness * (each.trust / each.trust.max()) ** 0.5
            scatter = math.sqrt((weights @ distances**2 + scale**2) / (weights.sum() + 1) / 2)
            weights /= max(_CAUTION * scatter, _LEAST_NOISE) ** 2
            block, part = _normal_equations(each, weights)
            normal[np.ix_(each.columns, each.columns)] += block
            pull[each.columns] += part
        step = np.asarray(np.linalg.solve(normal, pull), np.float64)
    return step


def _normal_equations(equations: _Equations, weights: Floats) -> tuple[Floats, Floats]:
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


def _distances(equations: _Equations, steps: Floats) -> Floats:
    """Cells (..., N) by which matches miss after steps (..., 16). None misses along an edge."""
    x, y = (equations.misses[:, i] + steps @ equations.jacobian[:, i].T for i in range(2))
    xx, xy, _, yy = equations.matches.sharpness.reshape(-1, 4).T
    squares = (xx * x * x + 2 * xy * x * y + yy * y * y) / (xx + yy).clip(1e-9)
    return np.asarray(np.sqrt(squares.clip(0)))


def _count(equations: _Equations, step: Floats) -> _Count:
    patch, likeness = equations.matches.patch, _trust(equations.matches) ** 2
    agrees = _distances(equations, step[equations.columns]) < _AGREEMENT
    firsts = np.unique(patch, return_index=True)[1]  # each patch's best
    share = float(likeness[agrees].sum() / likeness[firsts].sum())
    return _Count(int(equations.matches.bold[firsts].sum()), len(np.unique(patch[agrees])), share)


def _trust(matches: Matches) -> Floats:
    return np.exp(8 * (matches.correlation - 1))
