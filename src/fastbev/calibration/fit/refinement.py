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

from fastbev.calibration.fit import solver
from fastbev.calibration.fit.matching import PATCH, Exposures, PatchMatches, Shared, polish
from fastbev.calibration.mounts import mount, positions
from fastbev.calibration.overlaps import is_sunk
from fastbev.calibration.seams import NARROW, NO_IMAGE, PLAIN, REFLECTED
from fastbev.geometry import Camera, Rig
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

# How far a given camera is expected to be off, along each axis.
_ROUGH_TURN, _ROUGH_SHIFT = math.radians(1.5), 0.04
_ROUGH_GROUND = 0.04  # metres, on average over what a homography shows nearby
_RIGID = 1e-3  # a homography that strains the ground less is a pose written down another way
_POINT_NOISE = math.radians(0.15)  # of a measured ground point, as seen from its camera

_COARSENESS = (2, 2, 2, 1.4, 1.4, 1)  # each round's cell, as a multiple of the finest
_REACHES_DEG = (6.0, 4.0, 2.5, 1.5, 0.8)  # a pair's search narrows each time that it succeeds
_LEAST_PATCHES = 12  # that agree, for an overlap to be of use
_HOPEFUL_SHARE, _SURE_SHARE = 0.2, 0.4  # that agree: to search on nearby, and in the end
_SLACK = math.radians(3)  # by which a rough rig may hide an overlap
_SIGNIFICANT = 6.0  # the squared Mahalanobis length of a move that is more than noise

DIFFERENT = "the images differ, as when the ground is hidden or glossy or a camera is far off"
CHANCE = "the few matches fail on held-back ground, as those on reflections and obstacles do"


class Equations(NamedTuple):
    """A pair's matches, linear in the deltas of its two cameras. The unit is a cell."""

    columns: Integers  # (16,)
    misses: Floats  # (N, 2)
    jacobian: Floats  # (N, 2, 16)
    matches: PatchMatches
    trust: Floats  # (N,)


def linearise(
    rig: Rig,
    state: Floats,
    pair: Pair,
    overlap: Shared,
    matches: PatchMatches,
    moments: Sequence[Exposures],
) -> Equations:
    jacobian = np.empty((len(matches.patch), 2, 2 * solver.SIZE))
    for index, moment in enumerate(moments):
        cameras, own = moment.fired(rig[c] for c in pair), matches.moment == index
        jacobian[own] = overlap.chart.slopes(matches.first[own], cameras, state[list(pair)])
    columns = (np.array(pair)[:, None] * solver.SIZE + np.arange(solver.SIZE)).ravel()
    misses = (matches.first - matches.second) / matches.cell
    return Equations(columns, misses, jacobian / matches.cell, matches, _trust(matches))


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
        normal, pull = _joined((prior, -prior @ state), equations, weights)
        step += np.linalg.solve(normal, pull - normal @ step)
    return step


def agreement(equations: Equations, step: Floats) -> tuple[int, float]:
    """How many patches a step explains, and their share, with close matches counting most."""
    patch, similarity = equations.matches.patch, _trust(equations.matches) ** 2
    agrees = _distances(equations, step[equations.columns]) < _AGREEMENT
    firsts = np.unique(patch, return_index=True)[1]  # each patch's best
    return len(np.unique(patch[agrees])), float(similarity[agrees].sum() / similarity[firsts].sum())


def cross_validate(
    equations: Mapping[Pair, Equations], prior: Floats, state: Floats, step: Floats
) -> set[Pair]:
    """The pairs whose ground is predicted by fits that did not see it.

    Each patch-sized block is held back in turn, with every patch that shares a pixel with it.
    """
    weights = {pair: _weights(each, step, _TOLERANCES[-1]) for pair, each in equations.items()}
    confirmed = set()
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
        # Chance seldom gives matches that are fixed both ways.
        corners = (np.linalg.eigvalsh(each.matches.sharpness[predicted])[:, 0] > _CORNER).sum()
        is_ample = explained >= _LEAST_EXPLAINED or corners >= _LEAST_CORNERS
        if is_ample and blocks >= _LEAST_BLOCKS and blocks / len(origins) >= _LEAST_SHARE:
            confirmed.add(pair)
    return confirmed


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


def _trust(matches: PatchMatches) -> Floats:
    return np.exp(8 * (matches.correlation - 1))


@dataclass(frozen=True)
class Refinement:
    """Pairs that share ground are either `confirmed`, with the patches that agree, or `unused`."""

    rig: Rig
    confirmed: dict[Pair, int]
    unused: dict[Pair, str]  # and why
    state: Floats  # (cameras, 8): the deltas that give `rig`
    covariance: Floats  # of the error in `state`, flattened

    @property
    def tilt_doubts(self) -> Floats:
        """(cameras,) radians: a standard deviation of roll and pitch together."""
        return np.asarray(np.sqrt(np.diag(self.covariance).reshape(self.state.shape)[:, :2].sum(1)))


def refine(rig: Rig, moments: Sequence[Exposures], anchors: Mapping[str, Floats]) -> Refinement:
    """`anchors` are ground points (N, 2) that a camera already shows rightly, and that hold it."""
    pairs = combinations(range(len(rig)), 2)
    used = [(a, b) for a, b in pairs if Shared.of(rig[a], rig[b], _SLACK) is not None]
    prior = _block_diagonal([_prior(camera, anchors.get(camera.name)) for camera in rig])
    unused: dict[Pair, str] = {}
    while True:  # chance matches must leave no trace, so it starts anew without their overlaps
        state, confirmed, failed, traces = _align_pairs(rig, moments, used, prior)
        used, unused = list(confirmed), unused | failed
        if not traces or not used:
            break
    if not used:
        return Refinement(rig, {}, unused, np.zeros_like(state), np.zeros_like(prior))
    best, covariance = polish(rig, state, moments, used, _held(rig, state, prior))
    state = _significant(best, covariance)
    bias = (state - best).ravel()
    fitted = Rig(map(solver.perturbed, rig, state), rig.footprint)
    return Refinement(fitted, confirmed, unused, state, covariance + np.outer(bias, bias))


def _significant(state: Floats, covariance: Floats) -> Floats:
    """Puts back each camera whose move is within its noise, and lets the others make up for it.

    One knocked camera would otherwise share its error with the sound ones.
    """
    mean, free = state.ravel(), dict(enumerate(np.arange(state.size).reshape(state.shape)))
    moving = np.ones(len(state), bool)
    while free:
        lengths = {
            camera: float(mean[own] @ np.linalg.solve(covariance[np.ix_(own, own)], mean[own]))
            for camera, own in free.items()
        }
        camera = min(lengths, key=lengths.__getitem__)
        if lengths[camera] > _SIGNIFICANT:
            break
        own, moving[camera] = free.pop(camera), False
        gain = np.linalg.solve(covariance[np.ix_(own, own)], covariance[own]).T
        mean, covariance = mean - gain @ mean[own], covariance - gain @ covariance[own]
    return np.asarray(mean.reshape(state.shape) * moving[:, None])


def _prior(camera: Camera, anchors: Floats | None) -> Floats:
    """The inverse covariance of a camera's delta before any image is seen."""
    # A homography is trusted to be rigid as far as it is so already. A pose is so entirely.
    prior = np.diag(np.repeat([_ROUGH_TURN, _ROUGH_SHIFT, _strain(camera)], [3, 3, 2]) ** -2.0)
    if anchors is not None:
        trials = solver.homographies(camera, solver.around(np.zeros(solver.SIZE)))
        rays = np.pad(anchors, ((0, 0), (0, 1)), constant_values=1) @ trials.transpose(0, 2, 1)
        prior += _information(rays / np.linalg.norm(rays, axis=-1, keepdims=True), _POINT_NOISE)
    return prior


def _held(rig: Rig, state: Floats, prior: Floats) -> Floats:
    return prior + _block_diagonal(list(map(_ground_prior, rig, state)))


def _ground_prior(camera: Camera, delta: Floats) -> Floats:
    """Holds a homography's ground, whose shape the overlaps alone would leave free.

    The hold is loose on a camera that has had to move far.
    """
    x, y, height = mount(camera)[:3, 3]
    points = np.mgrid[-6:6:25j, -6:6:25j, :1].reshape(3, -1).T * height + (x, y, 0)
    points = points[camera.project(points)[1]] + (0, 0, 1)
    if _strain(camera) < _RIGID or not len(points):
        return np.zeros((solver.SIZE, solver.SIZE))
    trials = solver.homographies(camera, np.vstack([solver.around(np.zeros(solver.SIZE)), delta]))
    moved = points @ np.linalg.solve(trials, trials[:1]).transpose(0, 2, 1)
    moved = moved[..., :2] / moved[..., 2:]
    noise = max(_ROUGH_GROUND, float(np.median(np.linalg.norm(moved[-1] - moved[0], axis=1))) / 2)
    return _information(moved[:-1], noise * math.sqrt(len(points)))


def _strain(camera: Camera) -> float:
    longer, shorter = np.linalg.svd(camera.ground_homography[:, :2], compute_uv=False)
    return max(float(longer / shorter - 1), solver.STEP)


def _block_diagonal(blocks: Sequence[Floats]) -> Floats:
    spread = np.einsum("ab,aij->aibj", np.eye(len(blocks)), np.array(blocks))
    return np.asarray(spread.reshape(len(blocks) * solver.SIZE, -1))


def _information(values: Floats, noise: float) -> Floats:
    """What measuring `values[0]` tells of a delta, from their values at the steps around it."""
    slopes = (values[1:] - values[0]).reshape(solver.SIZE, -1) / (solver.STEP * noise)
    return np.asarray(slopes @ slopes.T)


def _align_pairs(
    rig: Rig, moments: Sequence[Exposures], pairs: Sequence[Pair], prior: Floats
) -> tuple[Floats, dict[Pair, int], dict[Pair, str], bool]:
    """The deltas, the pairs confirmed and failed, and whether a failed one had a say."""
    state = np.zeros((len(rig), solver.SIZE))
    taken = {(a, b): [m for m in moments if m.has((rig[a], rig[b]))] for a, b in pairs}
    latest: dict[Pair, PatchMatches] = {}
    successes, heard = dict.fromkeys(pairs, 0), set[Pair]()
    for coarseness in _COARSENESS:
        cameras = list(map(solver.perturbed, rig, state))
        equations = {}
        for pair in filter(taken.get, pairs):
            first, second = both = [cameras[index] for index in pair]
            reach = math.radians(_REACHES_DEG[min(successes[pair], len(_REACHES_DEG) - 1)])
            if (overlap := Shared.of(first, second, reach)) is None:
                continue
            cell = overlap.cell(both, coarseness)
            matches = latest[pair] = overlap.match(both, taken[pair], cell, reach)
            if len(matches.patch):
                found = linearise(rig, state, pair, overlap, matches, taken[pair])
                equations[pair] = vetted(found, prior) if successes[pair] < 2 else found
        # Only after the wide search is it known which cameras must move far.
        held = _held(rig, state, prior) if coarseness < _COARSENESS[0] else prior
        start, step = state.ravel(), solve(list(equations.values()), held, state.ravel())
        state, heard = state + step.reshape(state.shape), heard | set(equations)
        counts = {pair: agreement(each, step) for pair, each in equations.items()}
        for pair, (count, share) in counts.items():
            successes[pair] += count >= _LEAST_PATCHES and share >= _HOPEFUL_SHARE
    predicted = cross_validate(equations, held, start, step)
    confirmed, failed = {}, {}
    for pair in pairs:
        count, share = counts.get(pair, (0, 0.0))
        # An overlap that was found late or seldom may agree by chance.
        is_steady = successes[pair] >= len(_REACHES_DEG) - 1
        if not (count >= _LEAST_PATCHES and share >= _SURE_SHARE and is_steady):
            failed[pair] = _why_unmatched(latest.get(pair)) if taken[pair] else NO_IMAGE
        elif pair not in predicted:
            failed[pair] = _why_unmatched(latest[pair], CHANCE)
        elif _is_reflected(rig, pair, [*equations.values()], held, start):
            failed[pair] = REFLECTED
        else:
            confirmed[pair] = count
    return state, confirmed, failed, not heard.isdisjoint(failed)


def _why_unmatched(matches: PatchMatches | None, otherwise: str = DIFFERENT) -> str:
    if matches is None or len(matches.bold) < 4 * _LEAST_PATCHES:
        return NARROW
    return PLAIN if matches.bold.sum() < _LEAST_PATCHES else otherwise


def _is_reflected(
    rig: Rig, pair: Pair, equations: Sequence[Equations], prior: Floats, start: Floats
) -> bool:
    """Whether the cameras, if free to, come much closer for their height, as a reflection asks."""
    viewpoints = positions(rig[camera] for camera in pair)
    freed = np.zeros((2, len(rig), solver.SIZE))
    freed[0, list(pair), 3:6] = (viewpoints[::-1] - viewpoints) / 4
    freed[1, list(pair), 2] = 0.2, -0.2  # the heading too, which a sliver cannot tell from that
    ways = freed.reshape(2, -1)
    loose = np.linalg.inv(np.linalg.inv(prior) + ways.T @ ways)
    state = (start + solve(equations, loose, start)).reshape(freed.shape[1:])
    moved = viewpoints + state[list(pair), 3:6]
    after = math.dist(*moved) * viewpoints[:, 2].sum() / moved[:, 2].sum()
    return is_sunk(math.dist(*viewpoints), 1 - after / (math.dist(*viewpoints) + 1e-9))
