"""Fitting a rig to measured ground points, to its own images, or to both."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from fastbev.calibration.bodywork import without_vehicle
from fastbev.calibration.fit import report
from fastbev.calibration.fit.matching import Exposures
from fastbev.calibration.fit.refinement import Refinement, refine
from fastbev.calibration.fit.report import Images, Move, PointsFit, RigFit, SeamFit
from fastbev.calibration.fit.resection import GroundPoints, pixel_error, place_camera, read_points
from fastbev.calibration.mounts import Motions, along_the_ground, placed_as
from fastbev.calibration.overlaps import pyramid
from fastbev.calibration.seams import require_sizes
from fastbev.errors import Error
from fastbev.files import PathLike
from fastbev.geometry import Rig, checks
from fastbev.geometry.checks import Floats

MAX_MOMENTS = 16

_DOUBTFUL_TILT_DEG = 0.2
_SOUND = "the overlaps show no error in it"
_GAUGE = "Overlaps cannot show the rig's position, heading or scale: those stay near the given rig."
_ANCHORED = "The points hold the rig's position, heading and scale, which overlaps cannot show."
_UNUSED = "was not aligned, and may be far off: fit again with that ground clear."
_OPEN = "is not closed: check the lenses' calibration, and that the ground is flat."


def fit_rig(
    rig: Rig,
    images: Images | list[Images] | tuple[Images, ...] | None = None,
    points: PathLike | Mapping[str, GroundPoints] | None = None,
    motions: Motions | list[Motions] | tuple[Motions, ...] | None = None,
) -> RigFit:
    """Places the cameras that have `points`, and then aligns the overlaps in `images`.

    `images` are RGB by camera name, of one moment or of each of several; None is a dropped one.
    `points` is a points file, or GroundPoints by camera name. `motions` give, for each moment,
    `ego_now_from_ego_then` of the cameras that fired at another time. Raises Error unless the
    result is confirmed to be better. See docs/rigs.md.
    """
    if not isinstance(rig, Rig):
        raise Error(f"rig is {checks.shown(rig)}, expected a Rig")
    moments = [*images] if isinstance(images, list | tuple) else [] if images is None else [images]
    if not moments and not points:
        raise Error("there is nothing to fit to: give images, --points or both")
    if len(moments) > MAX_MOMENTS:
        raise Error(f"there are {len(moments)} moments, expected at most {MAX_MOMENTS}")
    for moment in moments:
        require_sizes(rig, moment)
    given = [motions] if isinstance(motions, Mapping) else motions or [{}] * len(moments)
    if not isinstance(given, list | tuple) or len(given) != len(moments):
        raise Error(f"motions is {checks.shown(motions)}, expected a mapping for each moment")
    flat = [along_the_ground(rig, each) for each in given]
    placed, known = _place(rig, points or {})
    fitted = placed
    seams: list[SeamFit] = []
    doubts: dict[str, float | None] = {}  # of the cameras that were aligned
    reasons, notes = dict.fromkeys(rig.names, "it has no points"), []
    if moments:
        try:
            refinement, seams = _align(rig, placed, moments, flat, known)
        except Error as error:
            hint = "; leave out the images to keep what the points give" * bool(known)
            raise Error(f"{error}{hint}") from None
        fitted = placed_as(rig, refinement.rig)
        reasons = dict.fromkeys(rig.names, _SOUND) | report.left_out(refinement)
        tilts = np.degrees(refinement.tilt_doubts).tolist()
        for camera, delta, doubt in zip(fitted, refinement.state, tilts, strict=True):
            if delta.any():
                doubts[camera.name] = None if camera.ego_from_camera is None else doubt
        notes = list(_notes(seams, known, doubts))
    moved = [name for name in rig.names if name in known or name in doubts]
    misses = [
        PointsFit(name, len(pair[0]), *(pixel_error(each[name], *pair) for each in (rig, fitted)))
        for name, pair in known.items()
    ]
    moves = [Move.between(rig[name], fitted[name], doubts.get(name)) for name in moved]
    left_alone = {name: reasons[name] for name in rig.names if name not in moved}
    return RigFit(fitted, misses, seams, moves, left_alone, notes)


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


def _align(
    given: Rig,
    placed: Rig,
    moments: Sequence[Images],
    motions: Sequence[Motions],
    known: Mapping[str, tuple[Floats, Floats]],
) -> tuple[Refinement, list[SeamFit]]:
    taken = [{name: image for name, image in m.items() if image is not None} for m in moments]
    placed = without_vehicle(placed, taken, any(motions))
    given = placed_as(placed, given)
    levels = [{name: pyramid(image) for name, image in each.items()} for each in taken]
    anchors = {name: points for name, (_, points) in known.items()}
    refinement = refine(placed, list(map(Exposures, levels, motions)), anchors)
    report.require_evidence(placed, refinement)
    before, after = (report.read_seams(rig, moments, motions) for rig in (given, refinement.rig))
    return refinement, report.judge(given, placed, refinement, known, before, after)


def _notes(
    seams: list[SeamFit], anchored: Collection[str], doubts: Mapping[str, float | None]
) -> Iterator[str]:
    aligned = {name for seam in seams if seam.patches for name in seam.cameras}
    yield _GAUGE if aligned.isdisjoint(anchored) else _ANCHORED
    if names := [name for name, doubt in doubts.items() if doubt and doubt > _DOUBTFUL_TILT_DEG]:
        yield f"Roll and pitch are uncertain for {', '.join(names)}: add --points or richer ground."
    for seam in seams:
        if not seam.good:
            yield f"The seam of {' and '.join(seam.cameras)} {_OPEN if seam.patches else _UNUSED}"
