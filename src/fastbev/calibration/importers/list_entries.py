"""One camera of a plain list: its keys, and poses whose axes, direction and units may be unsaid."""

import itertools
import re
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from fastbev.calibration.importers.documents import Item, as_size
from fastbev.calibration.importers.drafts import (
    CHOICES,
    EGO,
    METRES,
    Answers,
    Base,
    Kind,
    Mount,
    body_pose,
    flag,
    listed,
    named_base,
)
from fastbev.calibration.mounts import BODY_FROM_CAMERA, MOST_RADIANS, is_upright
from fastbev.errors import Error
from fastbev.geometry import checks, inverse, pose, poses
from fastbev.geometry.checks import Floats
from fastbev.geometry.lenses import LENSES

PLACE, ANGLES, PIXELS = ("x", "y", "z"), ("roll", "pitch", "yaw"), ("fx", "fy", "cx", "cy")
QUATERNION = ("qw", "qx", "qy", "qz")
CELLS = tuple(f"r{row}{column}" for row in "123" for column in "123")
COEFFICIENTS = tuple(dict.fromkeys(k for lens in LENSES.values() for k in lens.coefficients))

# Our name for a value, and its spellings in small letters with nothing between words.
_SPELLINGS = {
    "name": "(camera|cam|sensor)?name|camera|cam|channel",
    "id": "(camera|cam|sensor|frame)?id|sensor",
    "width": "(image|img)?(width|w)",
    "height": "(image|img)?(height|h)",
    "size": "(image|img)?size|resolution",
    "model": "(camera|lens)?model|lens(type)?",
    "distortion_model": "distortion(model|type)",
    "fx": "f[xu]|focal(length)?x",
    "fy": "f[yv]|focal(length)?y",
    "cx": "c[xu]|u0|ppx|principal(point)?x",
    "cy": "c[yv]|v0|ppy|principal(point)?y",
    "K": "k|(camera|cam)?intrinsics?(matrix)?|cameramatrix|cam2img",
    "distortion": "d|dist(ortion)?(coeff?s?|coefficients|params|parameters)?|coeff(icient)?s",
    **{key: key for key in (*COEFFICIENTS, "xi", "alpha", *ANGLES, *CELLS)},
    **{key: f"(t|pos|position|translation)?{key}" for key in PLACE},
    **{key: f"(q|quat|quaternion|rotation|orientation){key[1]}" for key in QUATERNION},
    "position": "position|pos|location|xyz|translation(vector)?",
    "T": "t|tvec",
    "rotation": "rotation(matrix)?|orientation|r|q|quat|quaternion",
    "rvec": "rvec|rotvec|rotationvector",
    "wxyz": "(q|quat|quaternion|rotation)?wxyz",
    "xyzw": "(q|quat|quaternion|rotation)?xyzw",
    "rpy": "(rotation)?(rpy|rollpitchyaw)",
    "pose": "pose|mount",
    "extrinsics": "(camera|cam)?extrinsics?(matrix)?|transform(ation)?(matrix)?|matrix",
    "parent": "parent(frame|link)?(id)?",
    "type": "(camera)?type|projection(type|model)?",  # often a lens's model, but not always
    "units": "(length|position|translation|angle|rotation)?units?",
}
_KEYS = re.compile("|".join(f"(?P<{key}>{words})" for key, words in _SPELLINGS.items()))
ROTATIONS = ("rotation", "rvec", "wxyz", "xyzw", "rpy")
POSE_KEYS = {
    *PLACE,
    *ANGLES,
    *QUATERNION,
    *CELLS,
    *ROTATIONS,
    "position",
    "T",
    "pose",
    "extrinsics",
}

_QUESTIONS = {
    "axes": "optical if z is where a camera looks, or body if x is",
    "extrinsics": "ego_from_camera if the translation is where a camera is, or camera_from_ego",
    "quaternion": "wxyz or xyzw",
    "angles": "deg or rad",
}
_FARTHEST = 30  # metres from a vehicle's origin to any of its cameras
_ENOUGH_CAMERAS = 3  # so many are not all upright by chance

Reading = dict[str, str]  # a value for each of _QUESTIONS
_WHOLES = {"K": PIXELS, "size": ("width", "height"), "distortion": COEFFICIENTS, "model": ("type",)}
_UNIT = re.compile(
    r"(.+?)(?:[(\[](.*)[)\]]|[ _/](mm|cm|m|px|deg|degrees|rad|radians)|(?-i:(?<=[a-z])(Deg|Rad)))",
    re.I,
)
_UNITS = {
    "m": "m|met(re|er)s?",
    "cm": "cm|centimet(re|er)s?",
    "mm": "mm|millimet(re|er)s?",
    "px": "px|pixels?",
    "deg": "deg|degrees?|°",
    "rad": "rad|radians?",
}
_TIMES = re.compile("[xX\N{MULTIPLICATION SIGN}]")
_CAMERA = "(?:camera|cam|sensor)"
_FRAME = "(ego|vehicle|car|basefootprint|baselink|base|body|rig|imu|lidar|world)"
_DIRECTIONS = {
    "ego_from_camera": f"(?:t?{_CAMERA}(?:2|to){_FRAME}|{_FRAME}from{_CAMERA}|t{_FRAME}{_CAMERA})",
    "camera_from_ego": f"(?:t?{_FRAME}(?:2|to){_CAMERA}|{_CAMERA}from{_FRAME}|t{_CAMERA}{_FRAME})",
}


def squashed(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def among(patterns: dict[str, str], word: str) -> str | None:
    return next((name for name, words in patterns.items() if re.fullmatch(words, word)), None)


class _Key(NamedTuple):
    name: str = ""  # empty for a key of the user's own
    unit: str = ""
    way: str = ""  # which a key such as cam2ego states
    frame: str = ""


@lru_cache(1024)
def key_of(title: str) -> _Key:
    stated = _UNIT.fullmatch(title[:80].strip())
    word, unit = squashed(stated[1] if stated else title[:80]), ""
    if stated:
        unit = "".join(filter(None, stated.groups()[1:])).strip().lower()
        if unit in CHOICES["quaternion"]:
            word, unit = unit, ""
    way, frame = "", ""
    for direction, pattern in _DIRECTIONS.items():
        if both := re.fullmatch(f"{pattern}(.*)", word):
            *frames, rest = both.groups()
            word, way, frame = rest or "extrinsics", direction, next(filter(None, frames))
            break
    known = _KEYS.fullmatch(word)
    return _Key((known.lastgroup if known else "") or "", among(_UNITS, unit) or unit, way, frame)


class Entry:
    """One camera's values under our names, out of whatever groups they were in."""

    def __init__(self, node: Item, shared: Item) -> None:
        """`shared` has what the file says once for all, which a camera's own keys overrule."""
        self.values: dict[str, Item] = {}
        self.units: dict[str, str] = {}
        self.unread: list[str] = []
        self.empty: set[str] = set()
        self.way, self.frame = "", ""
        self.unread_shared: list[str] = []
        self._usual_units: set[str] = set()
        leaves = list(self._leaves(Item(node.value), _Key()))
        own = {name for key, _ in leaves for name in (key.name, *_WHOLES.get(key.name, ()))}
        for key, leaf in self._leaves(shared, _Key()):
            if key.name in {"", *POSE_KEYS}:
                self.unread_shared.append(leaf.place)
            elif key.name not in own:
                leaves.append((key, leaf))
        # Of several poses, the one on the vehicle is taken.
        stated = {(key.frame, key.way) for key, _ in leaves if key.way and key.name}
        order = _FRAME.strip("()").split("|")
        if stated:
            self.frame, self.way = max(stated, key=lambda s: (-order.index(s[0]), s[1]))
        for key, leaf in leaves:
            if not key.name or (key.way and (key.frame, key.way) != (self.frame, self.way)):
                self.unread.append(leaf.place)
            elif leaf.value in (None, "", []):
                self.empty.add(key.name)
            elif key.name == "units":
                self._add_units(leaf)
            elif key.name != "id":
                if (first := self.values.setdefault(key.name, leaf)).value != leaf.value:
                    raise Error(f"{first.place} and {leaf.place} differ: keep one")
                self.units[key.name] = key.unit

    def _add_units(self, leaf: Item) -> None:
        for word in re.findall(r"[^\s,;/\[\]']+", str(leaf.value).lower()):
            if unit := among(_UNITS, word):
                self._usual_units.add(unit)
            elif word not in ("and", "si"):
                expected = listed(list(_UNITS), "or")
                raise Error(f"{leaf.place} is {checks.shown(leaf.value)}, expected {expected}")

    @classmethod
    def keys_of(cls, node: Item) -> set[str]:
        return {key.name for key, _ in cls._leaves(node, _Key())} - {""}

    @classmethod
    def _leaves(cls, node: Item, group: _Key) -> Iterator[tuple[_Key, Item]]:
        for title, child in node.entries():
            key = key_of(title)
            if group.name in ROTATIONS and title.lower() in ("w", *PLACE):
                key = _Key(f"q{title.lower()}")
            elif group.name == "units":
                key = group
            elif group.name == "distortion" and title.lower() in ("model", "type"):
                key = _Key("distortion_model")
            key = _Key(key.name, *(own or its for own, its in zip(key[1:], group[1:], strict=True)))
            if any(isinstance(item.value, dict) for item in child.items()[:1]):
                yield _Key(), child  # Basalt's, with one for each camera
            elif key.name and isinstance(child.value, dict) and "data" not in child:
                yield from cls._leaves(child, key)
            else:
                yield key, child

    def numbers(self, key: str, *counts: int) -> Floats:
        if key not in self.values:
            unread = f" (not read: {listed(self.unread)})" if self.unread else ""
            raise Error(f"{key} is missing{unread}")
        return self.values[key].numbers(*counts)

    def pick(self, keys: Sequence[str]) -> Floats:
        return np.concatenate([self.numbers(key, 1) for key in keys])

    def first(self, *keys: str) -> str | None:
        return next((key for key in keys if key in self.values), None)

    def unit(self, key: str, *choices: str) -> str:
        if (unit := self.units.get(key, "")) not in ("", *choices):
            raise Error(f"{self.values[key].place} must be in {listed(choices, 'or')}")
        usual = [unit] if unit else sorted(self._usual_units.intersection(choices))
        if len(usual) > 1:
            raise Error(f"its units are both {listed(usual)}")
        return "".join(usual)

    def size(self) -> tuple[int, int] | None:
        if self.first("width", "height"):
            for key in ("width", "height"):
                self.unit(key, "px")
            return as_size("width and height", *self.pick(("width", "height")))
        if node := self.values.get("size"):
            value = _TIMES.sub(" ", node.value) if isinstance(node.value, str) else node.value
            return Item(value, node.place).as_size()
        return None


class _Pose:
    """An entry's pose as written. `usual` has None for what only the user can say."""

    def __init__(self, entry: Entry) -> None:
        self.usual: dict[str, str | None] = {"axes": "optical", "extrinsics": "ego_from_camera"}
        self._form, self._turn = "matrix", np.eye(3)
        self.units, whole = [""] * 3, entry.first("pose", "extrinsics")
        shift = entry.first("x", "position") or whole or "T"
        if shift not in entry.values:
            shift = "x"
        if shift == "x":
            self.shift = entry.pick(PLACE)
            self.units = [entry.unit(key, *METRES) for key in PLACE]
        else:
            self.shift = entry.numbers(shift, *((12, 16) if shift == whole else (3, 12, 16)))
            self.units = [entry.unit(shift, *METRES)] * 3
        if len(self.shift) == 3:
            self._read_rotation(entry)
        else:
            matrix = np.r_[self.shift, 0, 0, 0, 1][:16].reshape(4, 4)
            matrix = poses.rigid(entry.values[shift].place, matrix)
            self.shift, self._turn = matrix[:3, 3], matrix[:3, :3]
        # OpenCV and COLMAP mean the other direction by these, and many others do not.
        titles = entry.values[shift].place.lower()
        doubtful = shift in ("T", "extrinsics") or self._form == "rvec" or "extrinsic" in titles
        if entry.way or (doubtful and self._form != "angles" and "pos" not in titles):
            self.usual["extrinsics"] = entry.way or None

    def _read_rotation(self, entry: Entry) -> None:
        key = entry.first(*QUATERNION, *ROTATIONS, *CELLS, *ANGLES) or "rotation"
        if key in QUATERNION:
            self._form, self._turn = "wxyz", entry.pick(QUATERNION)
        elif key in CELLS:
            self._turn = entry.pick(CELLS).reshape(3, 3)
        elif key in ("wxyz", "xyzw", "rvec"):
            self._form, self._turn = key, entry.numbers(key, 3 if key == "rvec" else 4)
        elif key == "rotation":
            values = entry.numbers(key, 3, 4, 9)
            if len(values) == 3:
                raise Error(f"{entry.values[key].place} has three values: name it rpy or rvec")
            if len(values) == 4:
                self._form, self._turn, self.usual["quaternion"] = "quaternion", values, None
            else:
                self._turn = values.reshape(3, 3)
        else:
            self._read_angles(entry, key)

    def _read_angles(self, entry: Entry, first: str) -> None:
        keys = ["rpy"] if first == "rpy" else list(ANGLES)
        # One that is left out is 0, unless it may be there under another name.
        keys = [k for k in keys if k in entry.values or k in entry.empty or entry.unread]
        angles = {key: entry.numbers(key, 3 if key == "rpy" else 1) for key in keys}
        units = {entry.unit(key, "deg", "rad") for key in keys} - {""}
        if len(units) > 1:
            raise Error("its angles are in both degrees and radians")
        self._form = "angles"
        self.usual |= {"axes": "body", "angles": min(units, default=None)}
        self._turn = angles.get("rpy", np.concatenate([angles.get(k, [0.0]) for k in ANGLES]))
        if np.abs(self._turn).max() > MOST_RADIANS:
            if units == {"rad"}:
                raise Error(f"{np.abs(self._turn).max():g} is too large an angle for radians")
            self.usual["angles"] = "deg"

    def read_as(self, reading: Reading, metres: float) -> Floats:
        shift = self.shift * [METRES.get(unit, metres) for unit in self.units]
        form = reading["quaternion"] if self._form == "quaternion" else self._form
        if form == "angles":
            degrees = self._turn if reading["angles"] == "deg" else np.degrees(self._turn)
            placed = body_pose(*shift, *degrees)
        elif form in ("wxyz", "xyzw"):
            wxyz = np.roll(self._turn, form == "xyzw")
            # One typed with two decimals is still meant.
            near = abs((length := np.linalg.norm(wxyz)) - 1) < 0.02
            placed = pose(shift, quaternion_wxyz=wxyz / length if near else wxyz)
        else:
            placed = pose(shift, cv2.Rodrigues(self._turn)[0] if form == "rvec" else self._turn)
        placed = placed if reading["extrinsics"] == "ego_from_camera" else inverse(placed)
        return placed if reading["axes"] == "optical" else placed @ BODY_FROM_CAMERA


class Poses:
    """One file has one set of conventions, which all its cameras help to tell."""

    def __init__(self, path: Path, answers: Answers) -> None:
        self._path, self._answers = path, answers
        self._poses: list[_Pose] = []

    def add(self, entry: Entry) -> Mount:
        given = _Pose(entry)
        given.read_as({key: CHOICES[key][0] for key in _QUESTIONS}, 1.0)  # which checks it
        self._poses.append(given)
        parent = entry.values.get("parent")
        return Mount(
            self._base(str(parent.value) if parent else entry.frame), partial(self._placed, given)
        )

    def _base(self, frame: str) -> Base:
        word = squashed(frame)
        if word in ("", "ego", "vehicle", "car", "basefootprint"):
            raised = self._answers.has("height") or self._answers.has("origin")
            return Base("the list's origin", Kind.UPRIGHT) if raised else EGO
        return named_base("base_link" if word in ("base", "baselink") else frame)

    def _placed(self, given: _Pose) -> Floats:
        return given.read_as(self._with(given, self._settled), self._metres)

    @staticmethod
    def _with(given: _Pose, chosen: Reading) -> Reading:
        usual = {key: value for key, value in given.usual.items() if value}
        # A unit that is stated holds, whatever is chosen for the others.
        return usual | chosen | {key: usual[key] for key in usual.keys() & {"angles"}}

    @cached_property
    def _metres(self) -> float:
        bare = [
            x for p in self._poses for x, unit in zip(p.shift, p.units, strict=True) if not unit
        ]
        unit: float | None = self._answers.take("unit") if bare else None
        if unit is None and (farthest := np.abs(bare).max(initial=0)) > _FARTHEST:
            question = f"{self._path} has a length of {farthest:g}, so give its unit: m, cm or mm"
            self._answers.ask(question, "--unit UNIT")
        return unit or 1.0

    @cached_property
    def _settled(self) -> Reading:
        """What the options say, and for the rest a stand-in, with a question if it matters."""
        usual = {k: {p.usual[k] for p in self._poses if k in p.usual} for k in _QUESTIONS}
        if usual["angles"] == {"deg", None}:  # one large angle tells for all
            for each in self._poses:
                each.usual |= {"angles": "deg"} if "angles" in each.usual else {}
            usual["angles"] = {"deg"}
        keys = [key for key in _QUESTIONS if usual[key]]
        given = {key: value for key in keys if (value := self._answers.take(key))}
        if "angles" in given and usual["angles"] - {None, given["angles"]}:
            raise Error(f"its angles cannot be in {given['angles']}")
        unknown = [key for key in keys if key not in given and None in usual[key]]
        doubted = [key for key in ("axes", "extrinsics") if key not in (*given, *unknown)]

        def readings(open_keys: list[str]) -> list[Reading]:
            ways = itertools.product(*(CHOICES[key] for key in open_keys))
            return [given | dict(zip(open_keys, way, strict=True)) for way in ways]

        def placed(reading: Reading) -> Floats:
            return np.array([p.read_as(self._with(p, reading), self._metres) for p in self._poses])

        def upright(reading: Reading) -> int:
            return sum(map(is_upright, placed(reading)))

        plain = readings(unknown)
        first, best = max(plain, key=upright), max(readings(unknown + doubted), key=upright)
        asked = [
            key
            for key in unknown
            if not all(np.allclose(placed(first), placed(first | {key: v})) for v in CHOICES[key])
        ]
        if upright(best) > upright(first):
            asked += [key for key in doubted if {best[key]} != usual[key]]
        else:
            best = first
        rivals = [each for each in plain if upright(each) == upright(best)]
        clear = all(np.allclose(placed(each), placed(best)) for each in rivals)
        clear &= "angles" not in asked  # radians that are taken for degrees are always upright
        options = " ".join(f"{flag(key)} {best[key]}" for key in asked)
        sure = clear and best is first and upright(best) == len(self._poses) >= _ENOUGH_CAMERAS
        if asked and sure:
            self._answers.note(f"{self._path} is read with {options}: no other way is upright")
        elif asked:
            wanted = "; ".join(f"{flag(key)} is {_QUESTIONS[key]}" for key in asked)
            hint = f" (most cameras are upright with {options})" * bool(clear and upright(best))
            self._answers.ask(
                f"the poses in {self._path} can be read in several ways: {wanted}{hint}",
                *(f"{flag(key)} {'|'.join(CHOICES[key])}" for key in asked),
            )
        return best
