"""ROS's calibrations: camera_info, a bag, and the links of an Autoware sensor kit or a URDF."""

import itertools
import math
import re
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from xml.parsers import expat

import numpy as np

from fastbev.calibration.importers import drafts
from fastbev.calibration.importers.documents import Item, as_size
from fastbev.calibration.importers.drafts import (
    EGO,
    Answers,
    Base,
    Contents,
    Draft,
    Kind,
    Link,
    Mount,
    body_pose,
    fixed,
    known,
    listed,
    named_base,
)
from fastbev.calibration.mounts import BODY_FROM_CAMERA, MOST_RADIANS, aim, is_upright
from fastbev.data.bags import read_calibration
from fastbev.data.bags.calibration import CameraInfo
from fastbev.errors import Error
from fastbev.geometry import checks, inverse, pose
from fastbev.geometry.checks import Floats

# Some drivers pad a fisheye's four with a zero.
_COUNTS = {"plumb_bob": (0, 4, 5, 8), "rational_polynomial": (8, 12, 14), "equidistant": (4, 5)}
_MATRIX = ("camera_matrix", "K")

_ON_THE_GROUND = "base_footprint"
_USUAL_BASES = (_ON_THE_GROUND, "base_link")
_MAX_LISTED = 40

_ANGLES = ("roll", "pitch", "yaw")
# Read with x forward, an optical frame is level, and rolled by 90 degrees plus its own pitch.
_LEVEL_DEGREES, _UPRIGHT_DEGREES, _UPSIDE_DOWN_DEGREES = 45, 45, 170
_AUTOWARE_CAMERA = re.compile(r"(?i).*(camera_link|optical(_link|_frame)?)")

MAX_DEPTH, MAX_ELEMENTS, MAX_JOINTS, MAX_CHAIN = 32, 200_000, 5_000, 256

_URDF_CAMERA = re.compile(r"(?i)camera|(?<![a-z])cam(?![a-z])|optical")
_OTHER_PART = re.compile(
    r"(?i)(?<![a-z])(imu|gyro|accel|mag|baro|temp|laser(scan)?|lidar|flow|projector|screw)(?![a-z])"
)
_SUPPORT = re.compile(r"(?i)(mount|bracket|holder|housing|plate|stand|pole|bar)(_link|_frame)?$")
_NOT_COLOUR = re.compile(r"(?i)(?<![a-z])(depth|infra|ir)(?![a-z]|.*(colou?r|rgb))")
_UNEXPANDED = re.compile(r"\$[{(]")
_MOST_LISTED = 12


def is_camera_info(document: Item) -> bool:
    return "distortion_model" in document and any(key in document for key in _MATRIX)


def read_camera_info(document: Item, path: Path, answers: Answers) -> Contents:
    """A calibrator's file, or a message as `rostopic` or `ros2 topic` echoes it."""
    header = document.get("header")
    name = camera_of_frame(header.text("frame_id")) if header else document.text("camera_name")
    draft = Draft(name, path, lone=True)
    if not document.need(*_MATRIX).numbers(9).any():
        draft.why_no_lens = f"{path} is all zeros, so the camera was not calibrated"
        return Contents([draft])
    info, rectified = _info(document), answers.take("images") == "rectified"
    draft.lens, draft.size = lambda _: info.lens(rectified), info.image_size
    if rectified:
        draft.turn = inverse(info.rectified_from_camera)
    return Contents([draft])


def camera_of_frame(frame: str) -> str:
    """`camera0` for `camera0/camera_optical_link`, and `front` for `front_optical_frame`."""
    return re.sub(r"(?i)(/camera)?(_optical)?(_link|_frame)?(_optical)?$", "", frame).strip("/")


def _info(document: Item) -> CameraInfo:
    def optional(count: int, *keys: str) -> tuple[float, ...]:
        given = document.get(*keys)
        return tuple(given.numbers(count)) if given else (0.0,) * count

    prefix = "image_" if "image_width" in document else ""
    size = document.size(f"{prefix}width", f"{prefix}height")
    matrix = document.need(*_MATRIX).matrix(3, 3)
    drafts.focal_and_centre(matrix)
    model = document.text("distortion_model")
    distortion = document.need("distortion_coefficients", "D")
    roi = document.get("roi") or Item({})
    left, top, *part = (
        round(roi.number(k, 0)) for k in ("x_offset", "y_offset", "width", "height")
    )
    return CameraInfo(
        frame="",
        size=size,
        model=model,
        d=tuple(distortion.numbers(*_COUNTS.get(model.lower(), ()))),
        k=tuple(matrix.ravel()),
        r=optional(9, "rectification_matrix", "R"),
        p=optional(12, "projection_matrix", "P"),
        binning=as_size("binning", *(document.number(f"binning_{a}", 0) or 1 for a in "xy")),
        roi=(left, top, *as_size("roi", part[0] or size[0], part[1] or size[1])),
    )


def read_bag(path: Path, answers: Answers) -> Contents:
    bag = read_calibration(path, progress=answers.progress)
    frames = listed(bag.frames[:_MAX_LISTED] or ["none"], "or")
    frame = answers.take("base") if bag.frames else None
    if frame is None:
        frame = next((usual for usual in _USUAL_BASES if usual in bag.frames), None)
    elif (frame := frame.lstrip("/")) not in bag.frames:
        raise Error(f"--base is {frame!r}, but the frames of {path} are {frames}")
    base = EGO if frame == _ON_THE_GROUND else Base(frame or "the vehicle's frame", Kind.UPRIGHT)

    def ask_for_base() -> Floats:
        answers.ask(
            f"tf in {path} has no base_link, so name the frame on the vehicle that has x "
            f"forward and z up: {frames}",
            "--base FRAME",
        )
        return np.eye(4)

    drafts = []
    for camera in bag.cameras:
        draft = Draft(camera.name, path, why_no_lens=camera.problem or "")
        draft.lens = known(camera.lens) if camera.lens else None
        draft.size = (camera.width, camera.height) if camera.width else None
        if not bag.frames:
            draft.why_no_pose = f"{path} has no tf"
        elif frame is None:
            draft.mount = Mount(base, ask_for_base)
        else:
            try:
                draft.mount = fixed(base, bag.base_from_camera(camera, frame))
            except Error as error:
                draft.why_no_pose = str(error)
        drafts.append(draft)
    return Contents(drafts, damage=bag.damage)


def is_autoware(document: Item) -> bool:
    children = (child for _, parent in document.entries() for _, child in parent.entries())
    return any("x" in child and "yaw" in child for child in children)


def read_autoware(document: Item, path: Path, answers: Answers) -> Contents:
    """Links by parent and child, in metres and radians. A sensor kit holds no lenses."""
    contents, cameras = Contents(), {}
    for parent, children in document.entries():
        for child, entry in children.entries():
            contents.links[_base(child)] = _link(parent, entry, path, answers)
            name, optical = camera_of_frame(child), "optical" in child.lower()
            if _AUTOWARE_CAMERA.fullmatch(child) and (optical or name not in cameras):
                turn = partial(_link_from_camera, child, contents.links, answers)
                mount = fixed(_base(child), np.eye(4)) if optical else Mount(_base(child), turn)
                cameras[name] = Draft(name, path, mount=mount)
    contents.drafts = list(cameras.values())
    return contents


def _base(link: str) -> Base:
    if link.lower() == "base_link":  # Autoware has it on the ground under the rear axle
        return EGO
    return Base(link.lower(), Kind.SENSOR, hint="or instead add sensors_calibration.yaml")


def _link(parent: str, entry: Item, path: Path, answers: Answers) -> Link:
    try:
        angles = entry.pick(*_ANGLES)
        for key, angle in zip(_ANGLES, angles, strict=True):
            if abs(angle) > MOST_RADIANS:
                problem = f"{entry.place}.{key} is {angle:g}, but Autoware's angles are radians"
                answers.note(f"{problem}: that link is unused, and the others are read as radians")
                raise Error(problem)
        placed = body_pose(*entry.pick("x", "y", "z"), *map(math.degrees, angles))
    except Error as error:
        return Link(_base(parent), np.eye(4), f"{path}: {error}")
    return Link(_base(parent), placed)


def _link_from_camera(link: str, links: Mapping[Base, Link], answers: Answers) -> Floats:
    """A camera_link should have x along the optical axis, but some have the optical axes."""
    roll, axes = _roll(_base(link), links), answers.take("axes")
    if roll <= _UPRIGHT_DEGREES:
        return BODY_FROM_CAMERA
    # Optical axes that look straight down read as upside down, unless the kit shows its habit.
    upside_down = roll >= _UPSIDE_DOWN_DEGREES and any(
        base.name.endswith("camera_link") and _roll(base, links) <= _UPRIGHT_DEGREES
        for base, each in links.items()
        if not each.problem
    )
    if axes is None and not upside_down:
        answers.ask(
            f"its camera_link is rolled by {roll:.0f} degrees, so give that link's axes: optical "
            "if z is where the camera looks, or body if x is and the camera is rolled so",
            "--axes AXES",
            camera=camera_of_frame(link),
        )
    return np.eye(4) if axes == "optical" else BODY_FROM_CAMERA


def _roll(base: Base, links: Mapping[Base, Link]) -> float:
    """In degrees either way, with x forward. It is 0 for a link that points steeply."""
    kit_from_link = np.eye(4)
    for _ in links:
        if base in links and base != EGO:
            base, kit_from_link = links[base].parent, links[base].parent_from_child @ kit_from_link
    roll, pitch, _ = aim(kit_from_link @ BODY_FROM_CAMERA)
    return abs(roll) if abs(pitch) <= _LEVEL_DEGREES else 0.0


@dataclass
class _Joint:
    line: int
    name: str
    kind: str
    parent: str = ""
    child: str = ""
    origin: dict[str, str] | None = None

    def parent_from_child(self) -> Floats:
        with checks.about(f"line {self.line}: joint {checks.shown(self.name)}"):
            if self.kind != "fixed":
                raise Error(f"it is {self.kind or 'of no type'}, not fixed")
            origin = self.origin or {}
            if unknown := origin.keys() - {"xyz", "rpy", "quat_xyzw"}:
                raise Error(f"its origin has {listed(sorted(unknown))}, expected xyz and rpy")
            xyz, rpy = (Item(origin.get(key, "0 0 0"), key).numbers(3) for key in ("xyz", "rpy"))
            if "quat_xyzw" in origin:
                x, y, z, w = Item(origin["quat_xyzw"], "quat_xyzw").numbers(4)
                return pose(xyz, quaternion_wxyz=(w, x, y, z))
            if np.abs(rpy).max() > MOST_RADIANS:
                raise Error(f"rpy is {origin['rpy']}, but a URDF's angles are radians")
            return body_pose(*xyz, *np.degrees(rpy))


def is_urdf(text: str, path: Path) -> bool:
    markup = text.lstrip().startswith("<") and re.search(r"<robot[\s>]", text)
    return bool(markup) or path.suffix.lower() in (".urdf", ".xacro")


def read_urdf(text: str, path: Path, answers: Answers) -> Contents:
    """Cameras are links on chains of fixed joints, in metres and radians. It holds no lenses."""
    tree = _Tree(_joints(text, path))
    base = answers.take("base")
    if base is None:
        base = next((link for link in _USUAL_BASES if link in tree.links), None)
    elif base not in tree.links:
        raise Error(f"--base is {base!r}, but its links are {_some(tree.links)}")
    asked = [*(answers.peek("camera") or ()), *(answers.peek("rename") or ())]
    drafts = []
    for name, link in tree.cameras({each.casefold() for each in asked}).items():
        draft = Draft(name, path, optional=bool(_NOT_COLOUR.search(link)))
        top = base or tree.above(link)[-1]
        try:
            top_from_link = tree.transform(top, link)
        except Error as error:
            draft.why_no_pose = f"{path}: {error}"
        else:
            frame = named_base(top)
            if base and frame != EGO:
                frame = Base(top, Kind.UPRIGHT)
            draft.mount = Mount(frame, partial(_camera, name, link, top_from_link, answers))
        drafts.append(draft)
    if not drafts:
        raise Error(
            "no link of the URDF is named as a camera, so name yours with --camera LINK or "
            f"--rename LINK NAME: its joints connect {_some(tree.links)}"
        )
    return Contents(drafts)


def _some(links: list[str]) -> str:
    more = len(links) - _MOST_LISTED
    return listed([*links[:_MOST_LISTED], *[f"{more} more"] * (more > 0)] or ["none"])


def _camera(name: str, link: str, base_from_link: Floats, answers: Answers) -> Floats:
    """An optical frame has z where the camera looks, and another link x. Many files err."""
    readings = {"optical": base_from_link, "body": base_from_link @ BODY_FROM_CAMERA}
    usual, other = ("optical", "body") if "optical" in link.lower() else ("body", "optical")
    axes = answers.take("axes")
    if is_upright(readings[usual]) or not is_upright(readings[other]):
        return readings[usual]
    if axes is None:
        answers.ask(
            f"its link is named as one with {usual} axes, but is upright only with {other} ones, "
            "so give them: optical if z is where the camera looks, or body if x is",
            "--axes AXES",
            camera=name,
        )
    return readings[axes or usual]


class _Tree:
    def __init__(self, joints: list[_Joint]) -> None:
        self._joints: dict[str, _Joint] = {}  # by child
        for joint in joints:
            if not (joint.parent and joint.child):
                raise Error(f"line {joint.line}: a joint needs a parent link and a child link")
            if (first := self._joints.setdefault(joint.child, joint)) is not joint:
                raise Error(f"lines {first.line} and {joint.line} both place {joint.child}")
        self.links = list(dict.fromkeys(link for j in joints for link in (j.parent, j.child)))

    def above(self, link: str) -> list[str]:
        """The link, its parent, and so on up to the root."""
        chain = [link]
        while chain[-1] in self._joints:
            chain.append(self._joints[chain[-1]].parent)
            if len(chain) > MAX_CHAIN + 1:
                raise Error(f"the joints above {link} form a loop, or number over {MAX_CHAIN}")
        return chain

    def transform(self, base: str, link: str) -> Floats:
        """Through their nearest common link, since base_footprint is as often a child as a root."""
        chains = self.above(base), self.above(link)
        if not (shared := set(chains[0]) & set(chains[1])):
            raise Error(f"no joints lead from {base} to {link}")
        placed = [np.eye(4), np.eye(4)]
        for side, chain in enumerate(chains):
            for each in chain[: -len(shared)]:
                placed[side] = self._joints[each].parent_from_child() @ placed[side]
        return inverse(placed[0]) @ placed[1]

    def cameras(self, asked: set[str]) -> dict[str, str]:
        """Links by their cameras' names: those asked for, and the last camera link of a chain."""
        like = [n for n in self._joints if _URDF_CAMERA.search(n) and not _OTHER_PART.search(n)]
        like = [link for link in like if not _SUPPORT.search(link)]
        carriers = {parent for link in like for parent in self.above(link)[1:]}
        optical = [link for link in like if "optical" in link.lower()]
        taken = set(map(camera_of_frame, optical))
        links = [
            link
            for link in like
            if link in optical or not (link in carriers or camera_of_frame(link) in taken)
        ]
        counts = Counter(map(camera_of_frame, links))
        found = {camera_of_frame(n) if counts[camera_of_frame(n)] == 1 else n: n for n in links}
        known = {name.casefold() for name in found}
        return found | {link: link for link in self._joints if link.casefold() in asked - known}


def _joints(text: str, path: Path) -> list[_Joint]:
    """By Expat alone, since real files use prefixes that they never declare."""
    parser, count = expat.ParserCreate(), itertools.count(1)
    joints, tags = list[_Joint](), list[str]()

    def refuse_entity(*_: object) -> None:
        raise Error("it declares an XML entity, which is not read: write its text in place")

    def start(tag: str, attributes: dict[str, str]) -> None:
        tags.append(tag)
        line = parser.CurrentLineNumber
        if len(tags) > MAX_DEPTH:
            raise Error(f"nested more than {MAX_DEPTH} levels deep")
        if next(count) > MAX_ELEMENTS or len(joints) > MAX_JOINTS:
            raise Error(f"it has more than {MAX_ELEMENTS} elements or {MAX_JOINTS} joints")
        if tags[0] != "robot":
            raise Error(f"it starts with <{tag}>, where a URDF has <robot>")
        unexpanded = tags[1:2] == ["joint"] and _UNEXPANDED.search(" ".join(attributes.values()))
        if unexpanded or tag.startswith("xacro:"):
            command = shlex.join(["xacro", str(path), "-o", "expanded.urdf"])
            raise Error(f"line {line} is xacro, not yet URDF: import the result of `{command}`")
        match tags[1:]:
            case ["joint"]:
                name, kind = attributes.get("name", ""), attributes.get("type", "")
                joints.append(_Joint(line, name, kind.strip().lower()))
            case ["joint", "parent" | "child"]:
                setattr(joints[-1], tag, attributes.get("link", "").strip().lstrip("/"))
            case ["joint", "origin"]:
                if joints[-1].origin not in (None, attributes):
                    raise Error(f"line {line}: a joint has two origins")
                joints[-1].origin = attributes

    parser.StartElementHandler, parser.EndElementHandler = start, lambda _: tags.pop()
    parser.EntityDeclHandler = refuse_entity
    try:
        # Expat wants the XML declaration first, and the lines keep their numbers without it.
        parser.Parse(re.sub(r"\A(\s*)<\?xml[^>\n]*\?>", r"\1", text), True)
    except expat.ExpatError as error:
        cause = expat.ErrorString(error.code)
        raise Error(f"line {error.lineno}: not valid XML: {cause}") from None
    return joints
