"""Fitting a rig to measured ground points, to its own images, or to both."""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from fastbev.calibration.fit_report import (
    DOUBTFUL_TILT_DEG,
    Move,
    PointsFit,
    RigFit,
    SeamFit,
    mean_errors,
    seam_change,
)
from fastbev.calibration.ground_points import GroundPoints, read_points
from fastbev.calibration.mounts import height_of
from fastbev.calibration.overlaps import pyramid
from fastbev.calibration.refine import Refinement, refine
from fastbev.calibration.resection import pixel_errors, place_camera
from fastbev.calibration.seams import measure_seams, require_images
from fastbev.data.images import Image
from fastbev.errors import Error
from fastbev.files import PathLike
from fastbev.geometry import Camera, Rig, checks
from fastbev.geometry.checks import Floats

Images = Mapping[str, Image | None]

MAX_MOMENTS = 16

_LEAST_GAIN = 0.05, 0.001  # of the mean seam error: a share, and metres
_LEAST_TURN_DEG = 0.25  # that can be what made a seam measurable
_GOOD_SEAM = 0.05  # camera heights
_MOST_TURN_DEG, _MOST_SHIFT = 12.0, 0.5  # and camera heights. Beyond, it is no longer a refinement.

_TOO_ROUGH = "look for a gross mistake with `fastbev rig check`, or start from --points"
_GAUGE = "Overlaps cannot show the rig's position, heading or scale: those stay near the given rig."
_ANCHORED = "The points hold the rig's position, heading and scale, which overlaps cannot show."


def fit_rig(
    rig: Rig,
    images: Images | list[Images] | tuple[Images, ...] | None = None,
    points: PathLike | Mapping[str, GroundPoints] | None = None,
) -> RigFit:
    """Places the cameras that have `points`, and then aligns the overlaps in `images`.

    `images` are RGB by camera name, of one moment or of each of several; None is a dropped one.
    `points` is a points file, or GroundPoints by camera name. Raises Error if the ground has too
    little texture or the seams get no better. See docs/rig-fit.md.
    """
    if not isinstance(rig, Rig):
        raise Error(f"rig is {checks.shown(rig)}, expected a Rig")
    moments = [*images] if isinstance(images, list | tuple) else [] if images is None else [images]
    if not moments and not points:
        raise Error("there is nothing to fit to: give images, --points or both")
    if len(moments) > MAX_MOMENTS:
        raise Error(f"there are {len(moments)} moments, expected at most {MAX_MOMENTS}")
    for moment in moments:
        require_images(rig, moment)
    placed, known = _place(rig, points or {})
    fitted = placed
    seams: list[SeamFit] = []
    doubts: dict[str, float | None] = {}  # of the cameras that were aligned
    reasons, notes = dict.fromkeys(rig.names, "it has no points"), []
    if moments:
        try:
            refinement, seams = _align(rig, placed, moments, known)
        except Error as error:
            hint = "; leave out the images to keep what the points give" * bool(known)
            raise Error(f"{error}{hint}") from None
        fitted = refinement.rig
        reasons = _left_alone(refinement)
        for camera, doubt in zip(fitted, np.degrees(refinement.tilt_doubts).tolist(), strict=True):
            if camera.name not in reasons:
                doubts[camera.name] = None if camera.ego_from_camera is None else doubt
        notes = [
            _ANCHORED if known.keys() & doubts.keys() else _GAUGE,
            *_doubt_note(doubts),
            *_open_seam_notes(seams, _good_seam(fitted)),
        ]
    moved = [name for name in rig.names if name in known or name in doubts]
    return RigFit(
        fitted,
        [
            PointsFit(name, len(pair[0]), _miss(rig[name], *pair), _miss(fitted[name], *pair))
            for name, pair in known.items()
        ],
        seams,
        [Move.between(rig[name], fitted[name], doubts.get(name)) for name in moved],
        {name: reasons[name] for name in rig.names if name not in moved},
        notes,
    )


def _place(
    rig: Rig, points: PathLike | Mapping[str, GroundPoints]
) -> tuple[Rig, dict[str, tuple[Floats, Floats]]]:
    """The rig with those cameras placed, and their pixels and points."""
    if not isinstance(points, Mapping):
        read = read_points(points, rig.names)
        with checks.about(str(points)):
            return _place(rig, read)
    for name, given in points.items():
        if not isinstance(given, GroundPoints):
            raise Error(f"points[{name!r}] is {checks.shown(given)}, expected GroundPoints")
    cameras = {name: place_camera(rig[name], *given) for name, given in points.items()}
    known = {n: (np.asarray(p[0], float), np.asarray(p[1], float)) for n, p in points.items()}
    return rig.map(lambda camera: cameras.get(camera.name, camera)), known


def _miss(camera: Camera, pixels: Floats, points: Floats) -> float | None:
    miss = math.sqrt(np.square(pixel_errors(camera, pixels, points)).mean())
    return miss if math.isfinite(miss) else None


def _align(
    given: Rig, placed: Rig, moments: Sequence[Images], known: Mapping[str, tuple[Floats, Floats]]
) -> tuple[Refinement, list[SeamFit]]:
    before = _seam_errors(given, moments)  # first, since it checks the images' sizes
    levels = [{n: pyramid(image) for n, image in m.items() if image is not None} for m in moments]
    refinement = refine(placed, levels, {name: points for name, (_, points) in known.items()})
    if not refinement.matched:
        raise Error("no two cameras see the same ground, so only --points can place them")
    if not refinement.agreeing:
        if refinement.is_plain(*refinement.matched):
            raise Error(
                "the ground has too little texture where the cameras overlap: use paving or "
                "markings, lay out a few mats, or give more moments"
            )
        raise Error(f"no overlap shows the same ground in both cameras: {_TOO_ROUGH}")
    for old, new in zip(placed, refinement.rig, strict=True):
        move = Move.between(old, new)
        if move.degrees > _MOST_TURN_DEG or move.metres > _MOST_SHIFT * abs(height_of(old)):
            raise Error(
                f"camera {old.name!r} would move by {move.degrees:.0f} degrees and "
                f"{100 * move.metres:.0f} cm, too far to be trusted: {_TOO_ROUGH}"
            )
    after = _seam_errors(refinement.rig, moments)
    used = {(given[a].name, given[b].name): n for (a, b), n in refinement.agreeing.items()}
    seams = [
        SeamFit(pair, before.get(pair), after.get(pair), used.get(pair, 0))
        for pair in sorted({*before, *after, *used}, key=lambda p: [*map(given.names.index, p)])
    ]
    turn = max(move.degrees for move in map(Move.between, given, refinement.rig))
    try:
        _require_better(seams, _good_seam(refinement.rig), turn > _LEAST_TURN_DEG)
    except Error as error:
        reasons = _left_alone(refinement).items()
        unused = "".join(f"; camera {name!r} was left out, since {why}" for name, why in reasons)
        raise Error(f"{error}{unused}") from None
    return refinement, seams


def _seam_errors(rig: Rig, moments: Sequence[Images]) -> dict[tuple[str, str], float | None]:
    """Each pair's median over the moments that show it, by the measure of `rig check`."""
    errors: dict[tuple[str, str], list[float]] = {}
    for moment in moments:
        for seam in measure_seams(rig, moment):
            errors.setdefault(seam.cameras, []).extend([] if seam.error is None else [seam.error])
    return {pair: statistics.median(found) if found else None for pair, found in errors.items()}


def _good_seam(rig: Rig) -> float:
    return _GOOD_SEAM * statistics.median(map(height_of, rig))


def _require_better(seams: Sequence[SeamFit], good: float, turned: bool) -> None:
    """Judges by the seam errors alone, which the fit never sees. `good` is in metres."""
    if all(seam.after is None for seam in seams):
        raise Error(
            "the result cannot be confirmed, since no seam can be measured afterwards: the ground "
            "near the vehicle has too little texture or is hidden"
        )
    for seam in seams:
        # An overlap that the fit claims to have aligned must be good, or else much better.
        factor = 0.5 if seam.patches else 1.5
        if seam.before is not None and (seam.after or 0) > max(factor * seam.before, good):
            raise Error(
                f"the result is not better: the seam of {' and '.join(map(repr, seam.cameras))} "
                f"would go {seam_change(seam.before, seam.after)}"
            )
    # A large error is beyond measuring, so a seam that becomes measurable and good is a gain.
    gained = turned * sum(
        s.before is None and s.after is not None and s.after < good for s in seams
    )
    lost = sum(s.before is not None and s.after is None for s in seams)
    before, after = mean_errors(seams)
    if before is None or after is None:
        if gained <= lost:
            raise Error(f"the result is not better: the seams are still apart; {_TOO_ROUGH}")
    elif before - after < max(_LEAST_GAIN[0] * before, _LEAST_GAIN[1]) and not (
        gained > lost and after < good
    ):
        change = seam_change(before, after)
        raise Error(f"the result is not better: the seam error would go {change}")


def _left_alone(refinement: Refinement) -> dict[str, str]:
    used = {index for pair in refinement.agreeing for index in pair}
    names = enumerate(refinement.rig.names)
    return {name: _why_unused(refinement, index) for index, name in names if index not in used}


def _why_unused(refinement: Refinement, index: int) -> str:
    pairs = [pair for pair in refinement.matched if index in pair]
    if not pairs:
        return "it shares no ground with another camera"
    if refinement.is_plain(*pairs):
        return "its overlaps are too small or have too little texture"
    return "its overlaps do not match its neighbours': they are hidden, or it is far off"


def _doubt_note(doubts: Mapping[str, float | None]) -> list[str]:
    names = [name for name, doubt in doubts.items() if doubt and doubt > DOUBTFUL_TILT_DEG]
    note = f"Roll and pitch are uncertain for {', '.join(names)}: add --points or richer ground."
    return [note] if names else []


def _open_seam_notes(seams: Sequence[SeamFit], good: float) -> list[str]:
    """The errors of all the other overlaps of a ring gather in one that was not used."""
    aligned = [set(seam.cameras) for seam in seams if seam.patches]

    def is_held(seam: SeamFit) -> bool:
        if seam.after is not None:
            return seam.after <= good
        # Opposite cameras may share a sliver, but are aligned through the cameras on both sides.
        one, other = ({n for pair in aligned if c in pair for n in pair} for c in seam.cameras)
        return len(one & other) >= 2

    return [
        f"The seam of {' and '.join(seam.cameras)} was not aligned, and may be far off or worse "
        "than before: show both cameras the same clear, textured ground, or give --points."
        for seam in seams
        if not seam.patches and not is_held(seam)
    ]
