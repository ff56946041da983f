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

import numpy as np

from fastbev.calibration import nudges
from fastbev.calibration.charts import Exposures, Matches, Pyramid, Shared
from fastbev.calibration.equations import (
    Equations,
    Pair,
    agreement,
    cross_validate,
    linearise,
    solve,
    vetted,
)
from fastbev.calibration.motions import Motions, fired
from fastbev.calibration.mounts import mount
from fastbev.calibration.parallax import is_sunk
from fastbev.calibration.polish import polish
from fastbev.calibration.seams import NARROW, NO_IMAGE, PLAIN, REFLECTED
from fastbev.geometry import Camera, Rig
from fastbev.geometry.checks import Floats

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

UNLIKE = "the images differ, as when the ground is hidden or glossy or a camera is far off"
CHANCE = "the few matches fail on held-back ground, as those on reflections and obstacles do"


@dataclass(frozen=True)
class Refinement:
    """Pairs that share ground are either `confirmed`, with the patches that agree, or `unused`."""

    rig: Rig
    confirmed: dict[Pair, int]
    unused: dict[Pair, str]  # and why
    state: Floats  # (cameras, 8): the nudges that give `rig`
    covariance: Floats  # of the error in `state`, flattened

    @property
    def tilt_doubts(self) -> Floats:
        """(cameras,) radians: a standard deviation of roll and pitch together."""
        return np.asarray(np.sqrt(np.diag(self.covariance).reshape(self.state.shape)[:, :2].sum(1)))


def refine(
    rig: Rig,
    moments: Sequence[Mapping[str, Pyramid]],
    anchors: Mapping[str, Floats],
    motions: Sequence[Motions] = (),
) -> Refinement:
    """`anchors` are ground points (N, 2) that a camera already shows rightly, and that hold it."""
    motions = motions or [{}] * len(moments)
    pairs = combinations(range(len(rig)), 2)
    used = [(a, b) for a, b in pairs if Shared.of(rig[a], rig[b], _SLACK) is not None]
    prior = _block_diagonal([_prior(camera, anchors.get(camera.name)) for camera in rig])
    unused: dict[Pair, str] = {}
    while True:  # chance matches must leave no trace, so it starts anew without their overlaps
        state, confirmed, failed, traces = _align(rig, moments, motions, used, prior)
        used, unused = list(confirmed), unused | failed
        if not traces or not used:
            break
    if not used:
        return Refinement(rig, {}, unused, np.zeros_like(state), np.zeros_like(prior))
    best, covariance = polish(rig, state, moments, motions, used, _held(rig, state, prior))
    state = _significant(best, covariance)
    bias = (state - best).ravel()
    fitted = Rig(map(nudges.nudged, rig, state), rig.footprint)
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
    rig: Rig,
    moments: Sequence[Mapping[str, Pyramid]],
    motions: Sequence[Motions],
    pairs: Sequence[Pair],
    prior: Floats,
) -> tuple[Floats, dict[Pair, int], dict[Pair, str], bool]:
    """The nudges, the pairs confirmed and failed, and whether a failed one had a say."""
    state = np.zeros((len(rig), nudges.SIZE))
    taken = {
        (a, b): [i for i, m in enumerate(moments) if m.keys() >= {rig[a].name, rig[b].name}]
        for a, b in pairs
    }
    latest: dict[Pair, Matches] = {}
    successes, heard = dict.fromkeys(pairs, 0), set[Pair]()
    for coarseness in _COARSENESS:
        cameras = list(map(nudges.nudged, rig, state))
        equations = {}
        for pair in filter(taken.get, pairs):
            first, second = both = [cameras[index] for index in pair]
            reach = math.radians(_REACHES_DEG[min(successes[pair], len(_REACHES_DEG) - 1)])
            if (overlap := Shared.of(first, second, reach)) is None:
                continue
            exposures = [
                Exposures([fired(c, motions[i]) for c in both], [moments[i][c.name] for c in both])
                for i in taken[pair]
            ]
            matches = latest[pair] = overlap.match(exposures, overlap.cell(both, coarseness), reach)
            if len(matches.patch):
                own = [motions[i] for i in taken[pair]]
                found = linearise(rig, state, pair, overlap, matches, own)
                equations[pair] = vetted(found, prior) if successes[pair] < 2 else found
        # Only after the wide search is it known which cameras must move far.
        held = _held(rig, state, prior) if coarseness < _COARSENESS[0] else prior
        start, step = state.ravel(), solve(list(equations.values()), held, state.ravel())
        state, heard = state + step.reshape(state.shape), heard | set(equations)
        counts = {pair: agreement(each, step) for pair, each in equations.items()}
        for pair, (count, share) in counts.items():
            successes[pair] += count >= _LEAST_PATCHES and share >= _HOPEFUL_SHARE
    held_back = cross_validate(equations, held, start, step)
    confirmed, failed = {}, {}
    for pair in pairs:
        count, share = counts.get(pair, (0, 0.0))
        # An overlap that was found late or seldom may agree by chance.
        is_steady = successes[pair] >= len(_REACHES_DEG) - 1
        if not (count >= _LEAST_PATCHES and share >= _SURE_SHARE and is_steady):
            failed[pair] = _why_unmatched(latest.get(pair)) if taken[pair] else NO_IMAGE
        elif not held_back[pair].confirms:
            failed[pair] = _why_unmatched(latest[pair], CHANCE)
        elif _is_reflected(rig, pair, [*equations.values()], held, start):
            failed[pair] = REFLECTED
        else:
            confirmed[pair] = count
    return state, confirmed, failed, not heard.isdisjoint(failed)


def _why_unmatched(matches: Matches | None, otherwise: str = UNLIKE) -> str:
    if matches is None or len(matches.bold) < 4 * _LEAST_PATCHES:
        return NARROW
    return PLAIN if matches.bold.sum() < _LEAST_PATCHES else otherwise


def _is_reflected(
    rig: Rig, pair: Pair, equations: Sequence[Equations], prior: Floats, start: Floats
) -> bool:
    """Whether the cameras, if free to, come much closer for their height, as a reflection asks."""
    eyes = np.array([mount(rig[camera])[:3, 3] for camera in pair])
    freed = np.zeros((2, len(rig), nudges.SIZE))
    freed[0, list(pair), 3:6] = (eyes[::-1] - eyes) / 4
    freed[1, list(pair), 2] = 0.2, -0.2  # the heading too, which a sliver cannot tell from that
    ways = freed.reshape(2, -1)
    loose = np.linalg.inv(np.linalg.inv(prior) + ways.T @ ways)
    state = (start + solve(equations, loose, start)).reshape(freed.shape[1:])
    moved = eyes + state[list(pair), 3:6]
    after = math.dist(*moved) * eyes[:, 2].sum() / moved[:, 2].sum()
    return is_sunk(math.dist(*eyes), 1 - after / (math.dist(*eyes) + 1e-9))
