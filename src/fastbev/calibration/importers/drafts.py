"""What a file says about its cameras, and the options that settle what it leaves open."""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from fastbev.calibration.mounts import BODY_FROM_CAMERA, aimed
from fastbev.data.stream import Progress
from fastbev.errors import Error
from fastbev.files import PathLike
from fastbev.geometry import Camera, Footprint, Lens, Pinhole, checks
from fastbev.geometry.checks import MAX_SIDE, Floats

POSE = "X Y Z ROLL PITCH YAW"
EVERY = ""  # in place of a camera's name

CHOICES = {
    "lens": ("pinhole", "fisheye"),
    "images": ("raw", "rectified"),
    "trust": ("T_cam_imu", "T_cn_cnm1"),
    "handed": ("left", "right"),
    "axes": ("optical", "body"),
    "angles": ("deg", "rad"),
    "quaternion": ("wxyz", "xyzw"),
    "extrinsics": ("ego_from_camera", "camera_from_ego"),
}
METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001}
_BY_CAMERA = ("pose", "size", "lens")

# Why an option may apply to nothing.
_PURPOSES = {
    "pose": "it places a camera",
    "size": "it is for a camera whose image size is not stated",
    "lens": "it is for four coefficients of no stated model",
    "origin": "it is for poses that are all relative to one sensor or link",
    "height": "it is for poses that are all relative to one upright frame above the ground",
    "images": "it is for ROS camera_info and KITTI's raw calibration",
    "trust": "it is for a Kalibr camchain that contradicts itself",
    "unit": "it is for the T of an OpenCV stereo pair, and for a list's lengths of no stated unit",
    "handed": "it is for a CARLA list that does not show its handedness",
    "axes": "it is for a list's poses, and the camera links of a URDF or an Autoware sensor kit",
    "angles": "it is for a list's angles of no stated unit",
    "quaternion": "it is for a list's quaternions of no stated order",
    "extrinsics": "it is for a list's poses",
    "vehicle": "it is for a CARLA list",
    "drive": "it is for nuScenes tables and info files, without --frame",
    "frame": "it is for nuScenes tables and info files",
    "base": "it is for a URDF, or a bag with tf",
    "lenses_from": "it is for a camera that has a lens in that file and in another",
    "poses_from": "it is for a camera that has a pose in that file and in another",
}

Size = tuple[int, int]

MAX_SKEW = 1e-6  # of the focal length


class Options(TypedDict, total=False):
    """Named as on the command line. The first three take one value, or one by camera."""

    pose: Sequence[float] | Mapping[str, Sequence[float]] | None
    size: Sequence[float] | Mapping[str, Sequence[float]] | None
    lens: str | Mapping[str, str] | None
    origin: Sequence[float] | None
    height: float | None
    footprint: Sequence[float] | None
    camera: Sequence[str] | None
    rename: Mapping[str, str] | None
    lenses_from: Sequence[PathLike] | None
    poses_from: Sequence[PathLike] | None
    images: str | None
    trust: str | None
    unit: str | float | None
    handed: str | None
    axes: str | None
    angles: str | None
    quaternion: str | None
    extrinsics: str | None
    vehicle: str | None
    drive: str | None
    frame: int | None
    base: str | None


class Answers:
    """Hands out options and remembers which were wanted.

    A reader that lacks one asks for it and carries on with a stand-in, so that `finish` can name
    every open question at once.
    """

    def __init__(self, options: Options, progress: Progress | None = None) -> None:
        self.progress = progress
        self._given: dict[tuple[str, str], Any] = {}
        self._used: set[tuple[str, str]] = set()
        self._questions: dict[str, list[str]] = {}
        self._additions: list[str] = []
        self.notes: list[str] = []
        self.image_sizes: set[tuple[int, int]] = set()
        for option, value in options.items():
            if option not in Options.__annotations__:
                raise Error(f"there is no option {option!r}")
            if value is not None:
                each = value if option in _BY_CAMERA and isinstance(value, Mapping) else None
                for name, item in ({EVERY: value} if each is None else each).items():
                    self._given[option, name] = _checked(option, item)
        if self.has("origin") and self.has("height"):
            raise Error("give only one of --origin and --height")

    def has(self, option: str) -> bool:
        return (option, EVERY) in self._given

    def peek(self, option: str) -> Any:
        """The value, which does not yet count as used."""
        return self._given.get((option, EVERY))

    def take(self, option: str, camera: str = EVERY) -> Any:
        """The value for this camera, or else for every camera, or else None."""
        for key in ((option, camera), (option, EVERY)):
            if key in self._given:
                self._used.add(key)
                return self._given[key]
        return None

    def match_cameras(self, names: Sequence[str]) -> None:
        """Respells the cameras that options name, and refuses any that is not among `names`."""
        given, self._given = self._given, {}
        for (option, name), value in given.items():
            camera = name and find_camera(name, names, flag(option))
            if (option, camera) in self._given:
                raise Error(f"{flag(option)} is given twice for {camera}")
            self._given[option, camera] = value

    def ask(self, question: str, *additions: str, camera: str | None = None) -> None:
        """`additions` go on the command line. Cameras with the same question share it."""
        self._questions.setdefault(question, []).extend([camera] if camera else [])
        self._additions += additions

    def lens_model(self, camera: str) -> str:
        """For four coefficients of no stated model."""
        if (model := self.take("lens", camera)) is None:
            question = "four coefficients and no model are stated, so give the model: fisheye if "
            question += "cv2.fisheye calibrated it, and otherwise pinhole"
            self.ask(question, "--lens MODEL", camera=camera)
        return model or "pinhole"

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def finish(self) -> None:
        questions = [
            f"{listed(dict.fromkeys(cameras))}: {question}" if cameras else question
            for question, cameras in self._questions.items()
        ]
        if len(questions) > 1:
            questions = [f"({count}) {text}" for count, text in enumerate(questions, 1)]
        if questions:
            additions = " ".join(dict.fromkeys(self._additions))
            raise Error(". ".join([*questions, f"Add: {additions}"] if additions else questions))
        for option, name in self._given:
            if (option, name) not in self._used:
                given = f"{flag(option)} {name}".strip()
                raise Error(f"{given} applies to nothing here: {_PURPOSES[option]}")


def flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def typed(option: str, *values: object) -> str:
    """An option as a shell needs it."""
    return shlex.join([flag(option), *map(str, values)])


def listed(items: Iterable[object], last: str = "and") -> str:
    *most, final = map(str, items)
    return f"{', '.join(most)} {last} {final}" if most else final


def find_camera(name: str, names: Sequence[str], subject: str) -> str:
    """The one of `names` that is meant, whatever the letter case."""
    fits = [each for each in names if each.casefold() == str(name).casefold()]
    if name not in fits and len(fits) != 1:
        raise Error(f"{subject} names the camera {name!r}, but there is only {listed(names)}")
    return name if name in fits else fits[0]


def _checked(option: str, value: Any) -> Any:
    name = flag(option)
    if option in CHOICES:
        spelt = {choice.lower(): choice for choice in CHOICES[option]}
        if str(value).lower() not in spelt:
            expected = listed(CHOICES[option], "or")
            raise Error(f"{name} is {checks.shown(value)}, expected {expected}")
        return spelt[value.lower()]
    match option:
        case "pose" | "origin":
            return checks.finite(f"{name} {POSE}", value, (6,)).tolist()
        case "size":
            sides = checks.finite(f"{name} WIDTH HEIGHT", value, (2,))
            return tuple(checks.whole(name, side, 1, MAX_SIDE) for side in sides)
        case "footprint":
            sides = checks.finite(f"{name} XMIN XMAX YMIN YMAX", value, (4,))
            return Footprint(tuple(sides[:2]), tuple(sides[2:]))
        case "height":
            return checks.number(name, value)
        case "unit":
            try:
                return checks.positive(name, METRES.get(str(value).lower()) or float(value))
            except (TypeError, ValueError):
                expected = "m, cm, mm or a length in metres"
                raise Error(f"{name} is {checks.shown(value)}, expected {expected}") from None
        case "camera" | "lenses_from" | "poses_from":
            return list(value) if isinstance(value, list | tuple) else [value]
    return value


class Kind(Enum):
    """How much a format tells of where a frame is on the vehicle."""

    EGO = "x forward, y left, z up, on the ground"
    UPRIGHT = "those axes, at an unknown height"
    SENSOR = "nothing"
    CAMERA = "nothing, and it is one of the cameras"


@dataclass(frozen=True)
class Base:
    """A frame that poses are given in. Files share one of the same name, unless it has a `file`."""

    name: str
    kind: Kind
    file: Path | None = None
    hint: str = field(default="", compare=False)  # about how else to place it


EGO = Base("the ego frame", Kind.EGO)


def named_base(frame: str) -> Base:
    """What ROS's conventions tell of a frame."""
    if frame == "base_footprint":
        return EGO
    return Base(frame, Kind.UPRIGHT if frame == "base_link" else Kind.SENSOR)


class Link(NamedTuple):
    parent: Base
    parent_from_child: Floats
    problem: str = ""  # raised only if a camera hangs from this link


class Mount(NamedTuple):
    base: Base
    base_from_camera: Callable[[], Floats]


@dataclass
class Draft:
    """One camera of one file.

    The lens and the pose are functions, so that only those that end up in the rig raise questions.
    `lens` is given the camera's final name.
    """

    name: str
    file: Path
    lens: Callable[[str], Lens] | None = None
    size: Size | None = None
    mount: Mount | None = None
    lone: bool = False  # the file's only camera, which may go by the file's name
    why_no_lens: str = ""
    why_no_pose: str = ""
    problem: str = ""  # raised only if the camera is kept
    optional: bool = False  # left out unless it is asked for
    turn: Floats = field(default_factory=lambda: np.eye(4))  # the camera from the rectified one
    whole: Camera | None = None  # from a rig file, with its mask or homography


@dataclass
class Contents:
    drafts: list[Draft] = field(default_factory=list)
    links: dict[Base, Link] = field(default_factory=dict)  # by child
    footprint: Footprint | None = None
    companions: list[Path] = field(default_factory=list)  # other files that were read
    damage: str | None = None  # of a bag that was read as far as it goes


def attempted(name: str, file: Path, make: Callable[[], Draft]) -> Draft:
    """One camera of several, whose faults must not stop the import of the others."""
    try:
        return make()
    except Error as error:
        return Draft(name, file, problem=f"{file}: {error}")


def fixed(base: Base, base_from_camera: Floats) -> Mount:
    return Mount(base, lambda: base_from_camera)


def known(lens: Lens) -> Callable[[str], Lens]:
    return lambda _: lens


def body_pose(*values: float) -> Floats:
    """The pose of a frame that has the ego frame's axes when its three angles are 0."""
    return aimed(*values) @ BODY_FROM_CAMERA.T


def focal_and_centre(matrix: Floats) -> tuple[float, float, float, float]:
    """fx, fy, cx and cy."""
    (fx, skew, cx), (zero, fy, cy), last = matrix.tolist()
    if not fx and not fy:
        raise Error("the camera matrix is zero: the camera has not been calibrated")
    if zero or last != [0, 0, 1]:
        hint = ": it seems transposed, as MATLAB's is" if last[0] and not cx else ""
        raise Error(f"the camera matrix is not of the form fx 0 cx, 0 fy cy, 0 0 1{hint}")
    if abs(skew) > MAX_SKEW * abs(fx):
        raise Error(
            f"the camera matrix has a skew of {skew:g}, which no lens here has: "
            "calibrate with the skew fixed, or set it to 0"
        )
    return fx, fy, cx, cy


def pinhole(matrix: Floats, distortion: Floats) -> Pinhole:
    kept, others = np.split(distortion, [len(Pinhole.coefficients)])
    if others.any():
        raise Error("the distortion has thin-prism or tilt terms: calibrate without them")
    return Pinhole(*focal_and_centre(matrix), tuple(kept))
