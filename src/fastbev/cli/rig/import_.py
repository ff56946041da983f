"""`fastbev rig import`, whose options take a camera's name or none."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from fastbev.calibration import mounts
from fastbev.calibration.importers import read_calibration
from fastbev.calibration.importers.drafts import CHOICES, POSE, Options, flag
from fastbev.cli import options
from fastbev.cli.streaming import finish, require_rig_output, scanning_bar, unwinding_when_killed
from fastbev.errors import Error
from fastbev.geometry import Camera
from fastbev.metrics.report import table

_FORMS = {
    "--pose": f"[NAME] {POSE}",
    "--origin": POSE,
    "--size": "[NAME] WIDTH HEIGHT",
    "--lens": "[NAME] MODEL",
    "--footprint": "XMIN XMAX YMIN YMAX",
    "--rename": "OLD NEW",
}
_COLUMNS = ["camera", "lens", "pixels", "x", "y", "z", "roll", "pitch", "yaw", "view"]
_GAP = "\0"  # which no argument can hold


class Command(TyperCommand):
    """Joins each option's values into one, since Typer takes no optional or repeated groups."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined, rest = [], list(args)
        while rest and rest[0] != "--":
            option, equals, value = rest[0].partition("=")
            if option not in _FORMS:
                joined.append(rest.pop(0))
                continue
            rest[:1] = [value] if equals else []
            count = _count(option, rest)
            joined.append(f"{option}={_GAP.join(rest[:count])}")
            del rest[:count]
        return super().parse_args(ctx, joined + rest)


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def _count(option: str, words: Sequence[str]) -> int:
    """How many of the words that follow an option are its own."""
    form = _FORMS[option].split()
    count, may_name = len(form) - (form[0] == "[NAME]"), form[0] == "[NAME]"
    tests: dict[str, Callable[[str], bool]] = {
        "--lens": lambda word: word.lower() in CHOICES["lens"],
        "--rename": lambda word: not word.startswith("-"),
    }
    fits = tests.get(option, _is_number)
    for start in (1, 0) if may_name else (0,):
        values = words[start : start + count]
        if len(values) == count and all(map(fits, values)):
            return start + count
    expected = _FORMS[option].replace("MODEL", " or ".join(CHOICES["lens"]))
    raise Error(f"{option} takes {expected}, but is followed by {' '.join(words[: len(form)])!r}")


def _parsed(option: str, given: Any) -> Any:
    """Parts what `Command` joined. Repeated options go by camera, with "" for one not named."""
    if given in (None, (), []):
        return None
    if option not in _FORMS:
        return given
    if isinstance(given, str):
        return list(map(float, given.split(_GAP)))
    count, values = len(_FORMS[option].split()) - 1, {}
    for words in (each.split(_GAP) for each in given):
        name = "".join(words[:-count])
        if name in values:
            raise Error(f"{option} is given twice for {name or 'no camera: put a NAME after it'}")
        values[name] = list(map(float, words[-count:])) if count > 1 else words[-1]
    return values


def _option(name: str, text: str, metavar: str | None = None) -> Any:
    return typer.Option(name, metavar=metavar or _FORMS[name], help=text)


@unwinding_when_killed()
def import_(
    context: typer.Context,
    files: Annotated[list[str], typer.Argument(help="Calibrations, bags, images or NAME=FILE.")],
    output: Annotated[Path, options.output("The rig file to write.")],
    pose: Annotated[
        list[str] | None, _option("--pose", "A camera's place, in metres and degrees.")
    ] = None,
    origin: Annotated[
        str | None, _option("--origin", "The place of the IMU or link that poses start from.")
    ] = None,
    height: Annotated[
        float | None, _option("--height", "Of the upright frame that poses start from.", "M")
    ] = None,
    size: Annotated[list[str] | None, _option("--size", "Of the images, in pixels.")] = None,
    lens: Annotated[
        list[str] | None, _option("--lens", "What four coefficients are: pinhole or fisheye.")
    ] = None,
    footprint: Annotated[str | None, _option("--footprint", "The vehicle, in metres.")] = None,
    camera: Annotated[
        list[str] | None, _option("--camera", "Keep only these, in this order.", "NAME")
    ] = None,
    rename: Annotated[list[str] | None, _option("--rename", "Rename a camera.")] = None,
    lenses_from: Annotated[
        list[str] | None, _option("--lenses-from", "Where files disagree.", "FILE")
    ] = None,
    poses_from: Annotated[
        list[str] | None, _option("--poses-from", "Where files disagree.", "FILE")
    ] = None,
    images: Annotated[
        str | None, _option("--images", "ROS and KITTI: raw or rectified.", "KIND")
    ] = None,
    trust: Annotated[
        str | None, _option("--trust", "Kalibr: T_cam_imu or T_cn_cnm1.", "KEY")
    ] = None,
    unit: Annotated[
        str | None, _option("--unit", "OpenCV and lists: m, cm, mm or metres.", "UNIT")
    ] = None,
    handed: Annotated[str | None, _option("--handed", "CARLA: left or right.", "HAND")] = None,
    axes: Annotated[
        str | None, _option("--axes", "URDF, Autoware and lists: optical or body.", "AXES")
    ] = None,
    angles: Annotated[str | None, _option("--angles", "Lists: deg or rad.", "UNIT")] = None,
    quaternion: Annotated[
        str | None, _option("--quaternion", "Lists: wxyz or xyzw.", "ORDER")
    ] = None,
    extrinsics: Annotated[
        str | None, _option("--extrinsics", "Lists: ego_from_camera or camera_from_ego.", "WAY")
    ] = None,
    vehicle: Annotated[str | None, _option("--vehicle", "CARLA: whose cameras.", "ID")] = None,
    drive: Annotated[str | None, _option("--drive", "nuScenes: whose mounts.", "NAME")] = None,
    frame: Annotated[int | None, _option("--frame", "nuScenes: whose poses.", "N")] = None,
    base: Annotated[
        str | None, _option("--base", "Bags and URDF: the vehicle's frame.", "FRAME")
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Make a rig file from other calibration files. It names any option that it needs."""
    options.require_folder_of(output)
    given: Any = {key: _parsed(flag(key), context.params[key]) for key in Options.__annotations__}
    with scanning_bar() as progress:
        imported = read_calibration(files, given, progress)
    require_rig_output(output, imported.inputs)
    imported.rig.save(output)
    cameras = list(map(_overview, imported.rig))
    options.show(
        as_json,
        {"output": str(output), "cameras": cameras, "notes": imported.notes},
        *table(_COLUMNS, list(map(_row, cameras)), names=2),
        "metres forward, left and up; degrees, with positive pitch down and yaw left",
        *(f"note: {note}" for note in imported.notes),
        f"wrote {output}: try it on images with `fastbev rig check`",
    )
    finish({"problems": [imported.damage] if imported.damage else []})


def _overview(camera: Camera) -> dict[str, Any]:
    """Figures that can be held against the vehicle."""
    return {
        "name": camera.name,
        "width": camera.width,
        "height": camera.height,
        "lens": camera.lens.model,
        "position": mounts.mount(camera)[:3, 3].tolist(),
        "roll_pitch_yaw_deg": mounts.aim(mounts.mount(camera)),
        "fov_deg": [mounts.span_deg(camera, axis) for axis in (0, 1)],
    }


def _row(camera: dict[str, Any]) -> list[str]:
    # Adding 0.0 turns -0.0 into 0.0.
    place = [f"{round(metres, 3) + 0.0:.3f}" for metres in camera["position"]]
    angles = [f"{round(degrees, 1) + 0.0:.1f}" for degrees in camera["roll_pitch_yaw_deg"]]
    size, view = "{width} x {height}".format(**camera), "{:.0f} x {:.0f}".format(*camera["fov_deg"])
    return [camera["name"], camera["lens"], size, *place, *angles, view]
