"""`fastbev rig`: the commands that make, check and improve a rig file."""

import json
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from fastbev import data, files
from fastbev.calibration.bodywork import UnknownMotion, motions_of, with_bodywork_masked
from fastbev.calibration.check import RigCheck, blind_text, check_rig, seam_detail, seam_text
from fastbev.calibration.check.extrinsics import RigFinding
from fastbev.calibration.fit import MAX_MOMENTS, fit_rig
from fastbev.calibration.mounts import Motions, placed_as
from fastbev.cli import options, streaming
from fastbev.cli.rig import import_
from fastbev.data.images import Image, WrongSize
from fastbev.data.recordings import Moment, Recording
from fastbev.errors import Error
from fastbev.geometry import Camera, Rig

REPORT = "report.json"
MAX_PIXELS = 1 << 26  # of an image that is unlike its camera
WIDTH = 100

_SIGNATURE = b'{\n  "command": "fastbev rig check",'
_PICTURE = re.compile(r"(coverage|seams|grid-\d+(-[\w-]+)?)\.png")

DEFAULT_MOMENTS = 4

app = typer.Typer(
    help="Import, check and fit a calibration.", no_args_is_help=True, rich_markup_mode=None
)


ImagesArgument = Annotated[
    list[str] | None, typer.Argument(help="Images or a recording, as for view.")
]


@streaming.unwinding_when_killed()
def check(
    rig_path: Annotated[Path, typer.Argument(metavar="RIG", help="The rig file.")],
    images: ImagesArgument = None,
    folder: Annotated[Path, options.output("The folder to write.", "DIR")] = Path("rig-check"),
    at: Annotated[float, typer.Option(metavar="S", help="Seconds into a recording.")] = 0.0,
    odometry: streaming.OdometryOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Look for the usual mistakes in a rig, and draw its ground grid, coverage and seams."""
    rig, masks = streaming.read_rig(rig_path)
    earlier = _earlier_pictures(folder)
    if odometry and not images:
        raise Error("--odometry needs a recording")
    moment, inputs, notes = None, [rig_path, *masks], []
    motions: Motions | None = {}
    if images:
        recording, moment = _open_at_any_size(rig, images, at, [folder, *masks])
        inputs += filter(Path.is_file, moment.inputs)
        notes = [*recording.notes, *recording.problems, *recording.unmet_damage]
        try:
            motions = motions_of(recording, moment, at, odometry)
        except UnknownMotion as error:
            motions, notes = None, [*notes, str(error)]
    for path in (*earlier, folder / REPORT):
        files.protect_inputs(path, inputs)
    check = check_rig(rig, moment.images if moment else None, motions)
    if motions is None:
        check = check.without_seam_errors()
    report = _write(check, folder, earlier)
    options.show(as_json, report, *_summary(check, folder))
    streaming.finish({"notes": notes}, failed=not check.ok)


def _open_at_any_size(
    rig: Rig, sources: Sequence[str], at: float, ignored: Sequence[Path]
) -> tuple[Recording, Moment]:
    """Images are read at their own size, so that a wrong one is a finding and not a refusal."""
    sized: dict[str, Camera] = {}
    while True:
        try:
            cameras = Rig(sized.get(camera.name, camera) for camera in rig)
            found = streaming.scan_recording(cameras, sources, ignored=ignored, prefer_stills=True)
            return found, found.moment(at)
        except WrongSize as wrong:
            width, height = wrong.size
            if wrong.camera in sized or width * height > MAX_PIXELS:
                raise
            sized[wrong.camera] = rig[wrong.camera].resize(width, height)


def _earlier_pictures(folder: Path) -> list[Path]:
    """Pictures named after cameras must not land among the user's images, to be taken for them."""
    if folder.exists() and not folder.is_dir():
        raise Error(f"{folder} is not a folder: choose another with -o")
    files.remove_leftovers(folder)
    report = folder / REPORT
    if report.is_file():
        with open(report, "rb") as file:
            if file.read(len(_SIGNATURE)) == _SIGNATURE:
                return [path for path in folder.iterdir() if _PICTURE.fullmatch(path.name)]
    if folder.is_dir() and any(folder.iterdir()):
        raise Error(f"{folder} holds other files: give -o a new or empty folder")
    return []


def _write(check: RigCheck, folder: Path, earlier: list[Path]) -> dict[str, object]:
    # The number keeps names apart that differ only in case, or in what is left out.
    grids = {
        name: "-".join(["grid", str(number), *re.findall(r"\w+", name[:40])]) + ".png"
        for number, name in enumerate(check.rig.names, 1)
    }
    seams = "seams.png" if check.images else None
    pictures = {"coverage": "coverage.png", "seams": seams, "grids": grids}
    report = {"command": "fastbev rig check", **check.as_json(), "pictures": pictures}
    files.make_folder(folder)
    files.write_atomically(folder / REPORT, f"{json.dumps(report, indent=2)}\n".encode())
    for path in earlier:  # so that none is taken for this rig's
        path.unlink()
    data.write_image(folder / "coverage.png", check.coverage_picture())
    if seams:
        data.write_image(folder / seams, check.seam_picture())
    for name, file in grids.items():
        data.write_image(folder / file, check.grid_picture(name))
    return report


def _summary(check: RigCheck, folder: Path) -> list[str]:
    coverage = check.coverage
    side = coverage.grid.x[1] - coverage.grid.x[0]
    start = "the vehicle's edge" if check.rig.footprint else "the middle of the cameras"
    blind = [f"{way} {blind_text(m)}" for way, m in coverage.blind.items()]
    lines = [
        f"Coverage: {coverage.seen:.0%} of the ground in a {side:g} m square is seen, "
        f"{coverage.seen_twice:.0%} by two cameras or more",
        f"Blind from {start}:",
        *(f"  {', '.join(half)}" for half in (blind[:4], blind[4:])),
    ]
    if check.images:
        lines.append("Misalignment on the ground:" + " no two cameras overlap" * (not check.seams))
    for seam in check.seams:
        detail = seam_detail(seam)
        lines.append(f"  {' and '.join(seam.cameras)}: {seam_text(seam)} ({detail})")
    lines += _listed("Doubt", check.doubts) + _listed("Mistake", check.mistakes)
    verdict = f"Found {_counted(check.mistakes, 'mistake')}"
    if check.doubts:
        verdict += f"{', but' if check.ok else ' and'} {_counted(check.doubts, 'doubt')}"
    if not check.images:
        verdict += " in the geometry. Give images to check it against them"
    elif all(seam.reason for seam in check.seams):
        verdict += ", though no overlap could be measured: look at the grids"
    return [*lines, "", f"{verdict}.", f"The pictures are in {folder}"]


def _counted(findings: list[RigFinding], noun: str) -> str:
    return f"{len(findings) or 'no'} {noun}{'s' * (len(findings) != 1)}"


def _listed(title: str, findings: list[RigFinding]) -> list[str]:
    """Findings that share a remedy give it once."""
    lines = []
    for remedy in dict.fromkeys(finding.remedy for finding in findings):
        lines.append("")
        for finding in findings:
            if finding.remedy == remedy:
                who = ", ".join(map(repr, finding.cameras))
                who = who and f"camera{'s' * (len(finding.cameras) > 1)} {who}: "
                text = f"{title}: {who}{finding.problem}."
                lines += textwrap.wrap(text, WIDTH, subsequent_indent="    ")
        lines += textwrap.wrap(f"  Remedy: {remedy}", WIDTH, subsequent_indent="    ")
    return lines


class _Footage(NamedTuple):
    moments: tuple[dict[str, Image], ...] = ()
    motions: tuple[Motions, ...] = ()
    notes: Sequence[str] = ()
    problems: Sequence[str] = ()  # damage that was met on the way


@streaming.unwinding_when_killed()
def fit(
    rig_path: Annotated[Path, typer.Argument(metavar="RIG", help="The rig file to start from.")],
    output: Annotated[Path, options.output("The rig file to write.")],
    images: ImagesArgument = None,
    points: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A table with columns camera,u,v,x,y.")
    ] = None,
    at: Annotated[
        list[float] | None,
        typer.Option(
            metavar="S",
            help=f"Seconds into a recording. May be repeated. [default: {DEFAULT_MOMENTS} moments, "
            "evenly spread]",
        ),
    ] = None,
    odometry: streaming.OdometryOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Place cameras by points on the ground, and refine a rough rig by aligning its overlaps."""
    if output.suffix.lower() not in (".yaml", ".yml"):
        raise Error(f"{output} is not named like a rig file: end it in .yaml")
    options.require_folder_of(output)
    if (at or odometry) and not images:
        raise Error(f"{'--at' if at else '--odometry'} needs a recording")
    if at and len(at) > MAX_MOMENTS:
        raise Error(f"--at is given {len(at)} times, expected at most {MAX_MOMENTS}")
    rig, masks = streaming.read_rig(rig_path)
    masked, seen, inputs = rig, _Footage(), [*filter(None, (rig_path, points))]
    if images:
        recording = streaming.scan_recording(rig, images, ignored=masks, prefer_stills=True)
        seen = _footage(recording, at, odometry)
        masked = with_bodywork_masked(recording, min(at or [0.0]), odometry)
        inputs += recording.inputs
    streaming.require_rig_output(output, inputs)
    fit = fit_rig(masked, seen.moments, points, seen.motions)
    placed_as(rig, fit.rig).save(output)
    report = {"output": str(output), "moments": len(seen.moments), **fit.as_json()}
    report |= {"notes": [*seen.notes, *fit.notes], "problems": seen.problems}
    used = f", from {len(seen.moments)} moments" * (len(seen.moments) > 1)
    options.show(as_json, report, *seen.notes, fit, f"wrote {output}{used}")
    streaming.finish({"problems": seen.problems}, failed=not fit.ok)


def _footage(recording: Recording, times: list[float] | None, odometry: str | None) -> _Footage:
    count = 1 if recording.still else max(min(DEFAULT_MOMENTS, recording.count), 1)
    spread = [step * recording.count // count / recording.rate for step in range(count)]
    moments: dict[int, tuple[dict[str, Image], Motions]] = {}
    skipped: dict[float, str] = {}
    problems, unmet = [], recording.unmet_damage
    for seconds in times or spread:
        try:
            moment = recording.moment(seconds)
        except Error as error:
            if times or not (moments or skipped):
                raise
            moment, skipped[seconds] = None, str(error)
        problems += recording.problems
        unmet = [each for each in unmet if each in recording.unmet_damage]
        if moment is not None:
            try:
                motion = motions_of(recording, moment, seconds, odometry)
                moments[moment.stamp_ns] = moment.images, motion
            except UnknownMotion as error:
                skipped[seconds] = str(error)
    if not moments:
        raise Error(f"{next(iter(skipped.values()))}: choose a moment at rest with --at")
    left_out = [
        f"left out the moment at {seconds:.1f} s: {why}" for seconds, why in skipped.items()
    ]
    images, motions = zip(*moments.values(), strict=True)
    notes = [*recording.notes, *left_out, *unmet]
    return _Footage(images, motions, notes, [*dict.fromkeys(problems)])


app.command("import", cls=import_.Command)(import_.import_)
app.command("check")(check)
app.command("fit")(fit)
