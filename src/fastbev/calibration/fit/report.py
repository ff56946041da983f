"""Whether a refinement may be kept, by evidence that it was not fitted to, and what it changed."""

import math
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np

from fastbev.calibration.fit import solver
from fastbev.calibration.fit.refinement import DIFFERENT, Refinement
from fastbev.calibration.mounts import Motions, height_of, mount, positions, separation
from fastbev.calibration.overlaps import Overlap, find_overlaps, on_ground
from fastbev.calibration.seams import NARROW, PLAIN, REFLECTED, measure_seams
from fastbev.data.images import Image
from fastbev.errors import Error
from fastbev.geometry import Camera, Rig, inverse
from fastbev.geometry.checks import Floats

Images = Mapping[str, Image | None]
Names = tuple[str, str]

_LEAST_GAIN = 0.05, 0.001  # of the mean seam error: a share, and metres
_LEAST_TURN_DEG = 0.25  # that can be what made a seam measurable
_GOOD_SEAM = 0.05  # camera heights
_MOST_TURN_DEG, _MOST_SHIFT = 12.0, 0.5  # and camera heights. Beyond, it is no longer a refinement.
_SIGMAS = 2.0  # in a seam's doubt
_MOST_DOUBT = 6.0  # good seams
_SLIGHT_TURN_DEG = 0.2, 1.0  # in an open chain of overlaps, and in a ring
_TURN_PER_MISS = 4.0
_RIGID = 0.03, 0.02  # by which two cameras may shift against each other: metres, and baselines

_TOO_ROUGH = "look for a gross mistake with `fastbev rig check`, or start from --points"
_MORE_TEXTURE = "use paving or markings, lay out a few mats, or give more moments"
_CLEAR_GROUND = "show both cameras the same clear, matt and textured ground, or give --points"


@dataclass(frozen=True)
class PointsFit:
    """The root mean square miss of a camera's points in pixels, or None if one was out of view."""

    camera: str
    count: int
    before: float | None
    after: float | None


@dataclass(frozen=True)
class SeamFit:
    """A pair's seam error in metres, or None where it could not be measured.

    `patches` agreed with the result. With none, the fit did not use this overlap, for a `reason`.
    `doubt` is two standard deviations of the error that the fit may have left, in metres, or None
    if a camera was left out. `good` says that the seam is known to be closed.
    """

    cameras: tuple[str, str]
    before: float | None
    after: float | None
    patches: int
    doubt: float | None
    good: bool
    reason: str | None


@dataclass(frozen=True)
class Move:
    """How far a camera turned and shifted, and a standard deviation of its roll and pitch."""

    camera: str
    degrees: float
    metres: float
    tilt_doubt_deg: float | None = None

    @staticmethod
    def between(old: Camera, new: Camera, tilt_doubt_deg: float | None = None) -> "Move":
        return Move(new.name, *separation(mount(old), mount(new)), tilt_doubt_deg)


@dataclass(frozen=True)
class RigFit:
    """The fitted rig. `left_alone` gives the reason for each camera that did not move."""

    rig: Rig
    points: list[PointsFit]
    seams: list[SeamFit]
    moves: list[Move]
    left_alone: dict[str, str]
    notes: list[str]

    @property
    def ok(self) -> bool:
        """Whether every seam is known to be good. Otherwise the rig is better, but unfinished."""
        return all(seam.good for seam in self.seams)

    @property
    def worst(self) -> tuple[float | None, float | None]:
        """The largest seam error measured before, and after unless an open seam has no measure."""
        before = [seam.before for seam in self.seams if seam.before is not None]
        after = [seam.after for seam in self.seams if seam.after is not None]
        is_known = all(seam.good or seam.after is not None for seam in self.seams)
        return max(before, default=None), max(after, default=None) if is_known else None

    def as_json(self) -> dict[str, object]:
        before, after = self.worst
        return {
            "ok": self.ok,
            "seam_error": {"before": before, "after": after},
            "seams": [asdict(seam) for seam in self.seams],
            "points": [asdict(points) for points in self.points],
            "moves": [asdict(move) for move in self.moves],
            "left_alone": self.left_alone,
            "notes": self.notes,
        }

    def __str__(self) -> str:
        lines = ["Error of the points, before and after:"] if self.points else []
        for each in self.points:
            change = " -> ".join(
                "out of view" if miss is None else f"{miss:.1f} px"
                for miss in (each.before, each.after)
            )
            lines.append(f"  {each.camera}: {change} ({each.count} points)")
        if self.seams:
            lines.append(f"Worst seam, before and after: {seam_change(*self.worst)}")
        for seam in self.seams:
            use = f"{seam.patches} patches" if seam.patches else f"not used: {seam.reason}"
            change = seam_change(seam.before, seam.after)
            lines.append(f"  {' and '.join(seam.cameras)}: {change} ({use})")
        lines.append("Moved:")
        for move in self.moves:
            line = f"  {move.camera}: {move.degrees:.2f} degrees and {100 * move.metres:.1f} cm"
            if move.tilt_doubt_deg is not None:
                line += f"; roll and pitch known to about {move.tilt_doubt_deg:.2f} degrees"
            lines.append(line)
        if self.left_alone:
            lines += ["Left alone:", *(f"  {name}: {why}" for name, why in self.left_alone.items())]
        return "\n".join([*lines, *self.notes])


def length(metres: float | None) -> str:
    return "not measurable" if metres is None else f"{100 * metres:.1f} cm"


def seam_change(before: float | None, after: float | None) -> str:
    return f"{length(before)} -> {length(after)}"


class Reading(NamedTuple):
    """A seam's error in metres by the measure of `rig check`, or None and the reason."""

    error: float | None = None
    lines_only: bool = False
    reason: str | None = None


class _Forecast(NamedTuple):
    """What a refinement does to a seam, by geometry alone."""

    change: float = 0.0  # metres
    doubt: float = 0.0  # metres by which the fit's own errors may leave it off
    miss_deg: float = 0.0  # by which the rays missed each other before: no slope can cause that


def read_seams(
    rig: Rig, moments: Sequence[Images], motions: Sequence[Motions]
) -> dict[Names, Reading]:
    """Each pair's median over the moments that show it."""
    readings = {}
    every = [
        seam for each in zip(moments, motions, strict=True) for seam in measure_seams(rig, *each)
    ]
    for pair in dict.fromkeys(seam.cameras for seam in every):
        own = [seam for seam in every if seam.cameras == pair]
        if errors := [seam.error for seam in own if seam.error is not None]:
            lines_only = all(seam.lines_only for seam in own if seam.error is not None)
            readings[pair] = Reading(statistics.median(errors), lines_only)
        else:
            readings[pair] = Reading(reason=statistics.mode(seam.reason for seam in own))
    return readings


def require_evidence(start: Rig, refinement: Refinement) -> None:
    """That some overlap was aligned, and by a move that is still a refinement."""
    if not refinement.confirmed:
        if not refinement.unused:
            raise Error("no two cameras see the same ground, so only --points can place them")
        reasons = set(refinement.unused.values()) - {NARROW}
        if reasons == {PLAIN}:
            raise Error(
                f"the ground has too little texture where the cameras overlap: {_MORE_TEXTURE}"
            )
        remedy = _TOO_ROUGH if DIFFERENT in reasons and REFLECTED not in reasons else _CLEAR_GROUND
        why = _why_unused(refinement, range(len(start)))
        raise Error(f"no overlap shows the same ground in both cameras ({why}): {remedy}")
    for old, new in zip(start, refinement.rig, strict=True):
        move = Move.between(old, new)
        if move.degrees > _MOST_TURN_DEG or move.metres > _MOST_SHIFT * abs(height_of(old)):
            raise Error(
                f"camera {old.name!r} would move by {move.degrees:.0f} degrees and "
                f"{100 * move.metres:.0f} cm, too far to be trusted: {_TOO_ROUGH}"
            )


def left_out(refinement: Refinement) -> dict[str, str]:
    """The cameras that are in no confirmed overlap, and why."""
    used = {index for pair in refinement.confirmed for index in pair}
    return {
        name: _why_unused(refinement, [index]) or "it shares no ground with another camera"
        for index, name in enumerate(refinement.rig.names)
        if index not in used
    }


def judge(
    given: Rig,
    start: Rig,
    refinement: Refinement,
    anchored: Collection[str],
    before: Mapping[Names, Reading],
    after: Mapping[Names, Reading],
) -> list[SeamFit]:
    """The seams, or an Error. `start` is the `given` rig with its `anchored` cameras placed."""
    names, good = start.names, _GOOD_SEAM * statistics.median(map(height_of, start))
    used = {(names[a], names[b]): count for (a, b), count in refinement.confirmed.items()}
    unused = {(names[a], names[b]): why for (a, b), why in refinement.unused.items()}
    outsiders = {name: why for name, why in left_out(refinement).items() if name not in anchored}
    overlaps = {overlap.names: overlap for overlap in find_overlaps(refinement.rig)}
    predicted = {
        p: _forecast(start, refinement, overlap, outsiders) for p, overlap in overlaps.items()
    }
    roughness = statistics.median(predicted.get(pair, _Forecast()).change for pair in used)
    seams, risks = [], []
    for pair in sorted({*overlaps, *used}, key=lambda pair: [*map(names.index, pair)]):
        old, new = (readings.get(pair, Reading()) for readings in (before, after))
        change, doubt, _ = predicted.get(pair, _Forecast())
        is_known = outsiders.keys().isdisjoint(pair)
        why = None if pair in used else unused.get(pair, NARROW)
        if new.error is not None and not new.lines_only and (pair in used or new.error <= good):
            holds = new.error <= good
        elif pair in used:
            holds = max(doubt, new.error or 0) <= good
        else:
            holds = is_known and (doubt <= good or _is_braced(pair, used))
            holds |= set(pair) <= set(anchored)
        patches, known_doubt = used.get(pair, 0), doubt if is_known else None
        seams.append(SeamFit(pair, old.error, new.error, patches, known_doubt, holds, why))
        # A seam that nothing confirms may change only if it was clearly worse than it can end.
        is_gain = doubt < max(change, roughness) and (doubt < _MOST_DOUBT * good or not is_known)
        is_measured = why is None and new.error is not None and not new.lines_only
        if not (holds or is_gain or is_measured or min(change, doubt) <= good):
            risks.append(
                f"the seam of {_both(pair)} would change by {length(change)} and may end "
                f"{length(doubt)} off, since {why or 'too little of it shows more than lines'}"
            )
        elif new.error is None and not old.lines_only and (old.error or good) < good < change / 2:
            risks.append(
                f"the seam of {_both(pair)} measures {length(old.error)} now, and would change by "
                f"{length(change)}"
            )
    try:
        if not anchored and not refinement.state.any():
            raise Error(
                "the result is not better: the overlaps that match show no camera to be off"
            )
        if risks:
            raise Error(f"the result cannot be confirmed: {'; '.join(risks)}: {_CLEAR_GROUND}")
        if not anchored:
            _require_more_than_a_slope(start, refinement.rig, used, predicted)
        if any(seam.after is not None for seam in seams):
            turn = max(move.degrees for move in map(Move.between, given, refinement.rig))
            moved = {a.name for a, b in zip(given, refinement.rig, strict=True) if a != b}
            touched = [seam for seam in seams if moved.intersection(seam.cameras)]
            _require_better(touched, good, turn > _LEAST_TURN_DEG)
        # Faint asphalt escapes the measure. Held-back ground must then vouch for every seam.
        elif roughness < good or not all(seam.good for seam in seams):
            why = statistics.mode(after.get(pair, Reading()).reason or NARROW for pair in used)
            raise Error(f"the result cannot be confirmed, since no seam can be measured: {why}")
    except Error as error:
        more = "".join(f"; camera {name!r} was left out ({why})" for name, why in outsiders.items())
        raise Error(f"{error}{more}") from None
    return seams


def _forecast(
    start: Rig, refinement: Refinement, overlap: Overlap, outsiders: Collection[str]
) -> _Forecast:
    points = np.pad(overlap.points, ((0, 0), (0, 1)), constant_values=1)
    changes, slopes = [], np.zeros((*refinement.state.shape, len(points), 2))
    for sign, name in zip((1, -1), overlap.names, strict=True):
        index = start.names.index(name)
        deltas = np.vstack([solver.around(refinement.state[index]), np.zeros(solver.SIZE)])
        trials = solver.homographies(start[index], deltas)
        placed = points @ np.linalg.solve(trials, trials[:1]).transpose(0, 2, 1)
        placed = placed[..., :2] / placed[..., 2:]
        changes.append(placed[-1])
        if name not in outsiders:
            slopes[index] = sign * (placed[1:-1] - placed[0]) / solver.STEP
    rows: Floats = slopes.reshape(refinement.state.size, -1)
    variances = (rows * (refinement.covariance @ rows)).sum(0).reshape(-1, 2).sum(1)
    change = np.median(np.linalg.norm(changes[0] - changes[1], axis=1))
    doubt = _SIGMAS * np.sqrt(np.median(variances).clip(0))
    viewpoints = positions(start[name] for name in overlap.names)
    one, other = on_ground(np.array(changes)) - viewpoints[:, None]
    normals = np.cross(viewpoints[0] - viewpoints[1], one)  # of the epipolar planes
    lengths = np.linalg.norm(normals, axis=1) * np.linalg.norm(other, axis=1)
    miss = np.median(np.abs((normals * other).sum(axis=1)) / (lengths + 1e-12))
    return _Forecast(float(change), float(doubt), float(np.degrees(miss)))


def _require_more_than_a_slope(
    start: Rig, fitted: Rig, used: Collection[Names], forecasts: Mapping[Names, _Forecast]
) -> None:
    """Kerbs and camber open the seams of a sound rig too, but leave its cameras' rays meeting."""
    turns = {
        a.name: Move.between(a, b).degrees for a, b in zip(start, fitted, strict=True) if a != b
    }
    changed = [pair for pair in used if turns.keys() & pair and pair in forecasts]
    if not changed:
        return
    turn = statistics.median(turns.values())
    miss = statistics.median(forecasts[pair].miss_deg for pair in changed)
    # Cameras that are farther apart than they are high share ground close to the wheels.
    places = (positions(start[name] for name in pair) for pair in changed)
    is_wide = all(math.dist(one, other) > one[2] for one, other in places)
    is_ring = all(sum(name in pair for pair in used) >= 2 for name in turns)
    if turn < max(_SLIGHT_TURN_DEG[is_ring], _TURN_PER_MISS * (1 + is_wide) * miss):
        return
    # One camera between two sound ones is off, and so is a whole ring that tilts as one.
    if is_ring and (len(turns) == 1 or all(_is_rigid(start, fitted, p, turn) for p in changed)):
        return
    raise Error(
        f"the result cannot be confirmed: cameras would turn by {turn:.1f} degrees, but their rays "
        f"meet within {miss:.1f} degrees already, so a slope, camber or kerbs would look the same: "
        "fit on level ground with every overlap clear, or give --points"
    )


def _is_rigid(start: Rig, fitted: Rig, pair: Names, turn_deg: float) -> bool:
    old, new = (inverse(mount(rig[pair[0]])) @ mount(rig[pair[1]]) for rig in (start, fitted))
    degrees, metres = separation(old, new)
    most = max(_RIGID[0], _RIGID[1] * float(np.linalg.norm(old[:3, 3])))
    return degrees < turn_deg / _TURN_PER_MISS and metres < most


def _is_braced(pair: Names, used: Collection[Names]) -> bool:
    """Opposite cameras may share a sliver, but are aligned through the cameras on both sides."""
    one, other = ({name for both in used if camera in both for name in both} for camera in pair)
    return len(one & other) >= 2


def _require_better(seams: Sequence[SeamFit], good: float, turned: bool) -> None:
    """Judges by the seam errors alone, which the fit never sees. `good` is in metres."""
    for seam in seams:
        # An overlap that the fit claims to have aligned must be good, or else much better.
        factor = 0.5 if seam.patches else 1.5
        if seam.before is not None and (seam.after or 0) > max(factor * seam.before, good):
            raise Error(
                f"the result is not better: the seam of {_both(seam.cameras)} "
                f"would go {seam_change(seam.before, seam.after)}"
            )
    # A large error is beyond measuring, so a seam that becomes measurable and good is a gain.
    gained = turned * sum(
        s.before is None and s.after is not None and s.after < good for s in seams
    )
    lost = sum(s.before is not None and s.after is None for s in seams)
    both = [(s.before, s.after) for s in seams if s.before is not None and s.after is not None]
    if not both:
        if gained <= lost:
            raise Error(
                "the result cannot be confirmed, since no seam that it changes can be measured "
                f"both before and after: {_MORE_TEXTURE}"
            )
        return
    before, after = np.mean(both, axis=0).tolist()
    if before - after < max(_LEAST_GAIN[0] * before, _LEAST_GAIN[1]) and not (
        gained > lost and after < good
    ):
        change = seam_change(before, after)
        raise Error(f"the result is not better: the mean seam error would go {change}")


def _why_unused(refinement: Refinement, cameras: Iterable[int]) -> str:
    """The reasons of those cameras' overlaps, each said once."""
    names, wanted = refinement.rig.names, set(cameras)
    pairs: dict[str, list[str]] = {}
    for (a, b), why in sorted(refinement.unused.items()):
        if wanted & {a, b}:
            pairs.setdefault(why, []).append(f"{names[a]} and {names[b]}")
    return "; ".join(f"between {', '.join(each)}, {why}" for why, each in pairs.items())


def _both(pair: Names) -> str:
    return " and ".join(map(repr, pair))
