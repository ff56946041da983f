"""Joining what the files say into a rig: which cameras are the same, their lenses and poses."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastbev.calibration.importers.drafts import (
    EGO,
    POSE,
    Answers,
    Base,
    Draft,
    Kind,
    Link,
    Size,
    body_pose,
    find_camera,
    flag,
    listed,
    typed,
)
from fastbev.calibration.mounts import BODY_FROM_CAMERA, aim, aimed, separation
from fastbev.errors import Error
from fastbev.geometry import Lens, checks, inverse, pose
from fastbev.geometry.checks import Floats

_UNITS = "metres forward, left and above the ground, and degrees with positive pitch down"
_NEARLY_SQUARE_DEGREES = 10


def choose(
    name: str,
    drafts: Sequence[Draft],
    option: str,
    answers: Answers,
    agree: Callable[[Draft, Draft], bool],
) -> Draft:
    """The draft from the earliest file that `option` names, or else the one that all agree on."""
    if len(drafts) == 1:
        return drafts[0]
    for wanted in answers.peek(option) or ():
        for draft in drafts:
            if os.path.realpath(draft.file) == os.path.realpath(wanted):
                answers.take(option)
                return draft
    if not all(agree(drafts[0], other) for other in drafts[1:]):
        files, things = listed(draft.file for draft in drafts), option.removesuffix("_from")
        question = f"{files} give different {things}, so choose one (if they are different "
        question += "cameras, name them as NAME=FILE)"
        answers.ask(question, f"{flag(option)} FILE", camera=name)
    return drafts[0]


def group(drafts: Sequence[Draft], answers: Answers) -> dict[str, list[Draft]]:
    """The drafts of each camera, in the order in which the cameras first appear."""
    _name_lone_cameras(drafts, answers)
    before = list(dict.fromkeys(draft.name for draft in drafts))
    renames = (answers.take("rename") or {}).items()
    new_names = {find_camera(old, before, "--rename"): new for old, new in renames}
    cameras: dict[str, list[Draft]] = {}
    spellings: dict[str, str] = {}
    for draft in drafts:
        name = new_names.get(draft.name, draft.name)
        same = cameras.setdefault(spellings.setdefault(name.casefold(), name), [])
        if any(other.file == draft.file for other in same):
            raise Error(f"{draft.file} has two cameras named {name!r}")
        same.append(draft)
    return cameras


def select(cameras: dict[str, list[Draft]], answers: Answers) -> dict[str, list[Draft]]:
    if wanted := answers.take("camera"):
        names = [find_camera(name, list(cameras), "--camera") for name in wanted]
        return {name: cameras[name] for name in names}
    usual = {name: same for name, same in cameras.items() if not all(d.optional for d in same)}
    if usual and (others := [name for name in cameras if name not in usual]):
        answers.note(f"not colour cameras, so left out unless --camera asks: {listed(others)}")
    return usual or cameras


def _name_lone_cameras(drafts: Sequence[Draft], answers: Answers) -> None:
    """Calibrators call every camera `camera`, so the file's or the folder's name may stand in."""
    others = {draft.name.casefold(): draft.name for draft in drafts if not draft.lone}
    strangers = []
    for draft in [draft for draft in drafts if draft.lone]:
        choices = draft.name or draft.file.stem, draft.file.stem, draft.file.absolute().parent.name
        fits = sorted({others[key] for key in map(str.casefold, choices) if key in others})
        if len(fits) > 1:
            raise Error(
                f"{draft.file} could be {listed(fits, 'or')}, by its camera's name and its path: "
                f"give it as NAME={draft.file}"
            )
        draft.name = fits[0] if fits else choices[0]
        if not fits:
            strangers.append((draft, choices))
        elif draft.name.casefold() != choices[0].casefold():
            answers.note(f"{draft.file} is taken to be {draft.name}, by its path")
    for level in (1, 2):
        names = [draft.name.casefold() for draft, _ in strangers]
        for draft, choices in strangers:
            if names.count(draft.name.casefold()) > 1:
                draft.name = choices[level]


class Optics(NamedTuple):
    draft: Draft
    lens: Lens
    size: Size | None  # None while it is a question


def find_optics(
    cameras: Mapping[str, Sequence[Draft]], images: Mapping[Path, Size], answers: Answers
) -> dict[str, Optics]:
    """Of the cameras that have a lens. The others raise a question."""
    found = {}
    for name, drafts in cameras.items():
        if having := [draft for draft in drafts if draft.lens]:
            draft = choose(name, having, "lenses_from", answers, partial(_agree, name))
            if len(having) > 1:  # comparing them asks for it, whichever is then chosen
                answers.take("lens", name)
            lens = _lens(name, draft)
            size = _stated_size(name, draft, drafts) or _given_size(name, lens, images, answers)
            found[name] = Optics(draft, lens, size)
    for name in (name for name in cameras if name not in found):
        why = next((f" ({d.why_no_lens})" for d in cameras[name] if d.why_no_lens), "")
        question = f"no lens{why}, so add a camera_info or other intrinsics as NAME=FILE"
        if found:
            kept = (typed("camera", other) for other in found)
            answers.ask(f"{question}, or keep just the others", *kept, camera=name)
        else:
            question += ", and keep only some with --camera NAME" if len(cameras) > 1 else ""
            answers.ask(question, f"{shlex.quote(name)}=FILE", camera=name)
    sizes = {optics.size for optics in found.values()}
    for path, (width, height) in images.items():
        if found and not sizes & {(width, height), None}:
            stated = listed(sorted("{} x {}".format(*size) for size in sizes if size), "or")
            raise Error(f"{path} is {width} x {height} pixels, but the calibration is for {stated}")
    return found


def _lens(name: str, draft: Draft) -> Lens:
    assert draft.lens
    with checks.about(str(draft.file)):
        return draft.lens(name)


def _agree(name: str, first: Draft, second: Draft) -> bool:
    return first.size == second.size and _lens(name, first) == _lens(name, second)


def _stated_size(name: str, chosen: Draft, drafts: Sequence[Draft]) -> Size | None:
    """A bag knows the size of its images even where it has no lens for them."""
    sizes = {d.size: d.file for d in drafts if d.size and (d is chosen or not d.lens)}
    if len(sizes) > 1:
        stated = (f"{width} x {height} in {file}" for (width, height), file in sizes.items())
        raise Error(f"the image size of {name} is {listed(stated, 'but')}")
    return next(iter(sizes), None)


def _given_size(
    name: str, lens: Lens, images: Mapping[Path, Size], answers: Answers
) -> Size | None:
    size: Size | None = answers.take("size", name)
    if size is None and len(set(images.values())) == 1:
        size = next(iter(images.values()))
    if size is None:
        remedy = "--size NAME WIDTH HEIGHT sets one" if images else "or add one of the images"
        answers.ask(f"no image size is stated ({remedy})", "--size WIDTH HEIGHT", camera=name)
    elif not (0 < lens.cx < size[0] and 0 < lens.cy < size[1]):
        raise Error(
            f"the centre of {name}'s lens is at ({lens.cx:g}, {lens.cy:g}), outside an image "
            f"{size[0]} wide and {size[1]} high: give the size that it was calibrated at"
        )
    return size


class Placer:
    """Puts every camera into the ego frame, from tape measures and from the files' own frames.

    After construction, each camera is in `poses` or `homographies`, or has raised a question.
    """

    def __init__(
        self, cameras: Mapping[str, Sequence[Draft]], links: Mapping[Base, Link], answers: Answers
    ) -> None:
        self._cameras, self._links, self._answers = cameras, links, answers
        self.poses: dict[str, Floats] = {}
        self.homographies: dict[str, Floats] = {}
        if answers.has("pose") and len(cameras) > 1:
            first = next(iter(cameras))
            raise Error(
                f"there are {len(cameras)} cameras ({listed(cameras)}), so say whose --pose it "
                f"is: {typed('pose', first)} {POSE}"
            )
        groups: dict[Base, dict[str, Draft]] = {}
        for name in cameras:
            if draft := self._unplaced(name):
                groups.setdefault(self._root(draft)[0], {})[name] = draft
        movable = [base for base in groups if base.kind is not Kind.CAMERA]
        for base, members in groups.items():
            ego_from_base = self._ego_from(base, members, movable == [base])
            for name, draft in members.items():
                base_from_camera = self._in_root(draft)  # which may raise questions of its own
                if ego_from_base is not None:
                    self.poses[name] = ego_from_base @ base_from_camera

    def _unplaced(self, name: str) -> Draft | None:
        """Places a camera if it can, and otherwise gives the draft whose frame must be placed."""
        drafts = self._cameras[name]
        placing = [draft for draft in drafts if draft.mount or draft.whole]
        if (measured := self._answers.take("pose", name)) is not None:
            self.poses[name] = aimed(*measured)
        elif not placing:
            why = next((f" ({d.why_no_pose})" for d in drafts if d.why_no_pose), "")
            option = "--pose" if len(self._cameras) == 1 else typed("pose", name)
            question = f"no pose{why}, so measure it in {_UNITS}"
            self._answers.ask(question, f"{option} {POSE}", camera=name)
        elif (draft := choose(name, placing, "poses_from", self._answers, self._agree)).mount:
            if self._root(draft)[0] != EGO:
                return draft
            self.poses[name] = self._in_root(draft)
        elif draft.whole:
            self.homographies[name] = draft.whole.ground_homography
        return None

    def _root(self, draft: Draft) -> tuple[Base, Floats]:
        """The topmost frame above a draft's base, and root_from_base."""
        assert draft.mount
        base, root_from_base = draft.mount.base, np.eye(4)
        for _ in range(len(self._links) + 1):
            if base not in self._links or base == EGO:
                return base, root_from_base
            base, parent_from_child, problem = self._links[base]
            if problem:
                raise Error(problem)
            root_from_base = parent_from_child @ root_from_base
        raise Error(f"{draft.file}: the links form a loop through {base.name}")

    def _in_root(self, draft: Draft) -> Floats:
        assert draft.mount
        with checks.about(str(draft.file)):
            base_from_camera = draft.mount.base_from_camera()
        return self._root(draft)[1] @ base_from_camera

    def _agree(self, first: Draft, second: Draft) -> bool:
        if not (first.mount and second.mount and self._root(first)[0] == self._root(second)[0]):
            return False
        return np.allclose(self._in_root(first), self._in_root(second), rtol=0, atol=1e-9)

    def _ego_from(self, base: Base, members: dict[str, Draft], movable: bool) -> Floats | None:
        """`movable` says that this is the one frame that --origin or --height could mean."""
        if movable and (origin := self._answers.take("origin")) is not None:
            return body_pose(*origin)
        if movable and base.kind is Kind.UPRIGHT and self._answers.has("height"):
            return pose((0, 0, self._answers.take("height")))
        anchors = {
            name: draft
            for name in self.poses
            for draft in self._cameras[name]
            if draft.mount and self._root(draft)[0] == base
        }
        if len(anchors) == 1:
            ((name, draft),) = anchors.items()
            self._answers.note(f"{listed(members)}: placed from {name} by {draft.file}")
            return self.poses[name] @ inverse(self._in_root(draft))
        if anchors:
            self._answers.ask(
                f"{listed(members)} could be placed from {listed(anchors, 'or')}: give a pose to "
                "just one camera, or to all",
                *(f"{typed('pose', name)} {POSE}" for name in members),
            )
        else:
            self._ask_for(base, members, movable)
        return None

    def _ask_for(self, base: Base, members: dict[str, Draft], movable: bool) -> None:
        name, draft = next(iter(members.items()))
        measure = f"{typed('pose', name)} {POSE}"
        if not movable:
            question, addition = f"measure {name} in {_UNITS}, and the others follow", measure
        elif base.kind is Kind.UPRIGHT:
            question, addition = "give its height above the ground in metres", "--height M"
        else:
            question, addition = (
                f"say where that is and which way it faces, in {_UNITS}{self._example(name, draft)}"
                f"; or instead measure one camera with {measure}",
                f"--origin {POSE}",
            )
        hint = f"; {base.hint}" if base.hint else ""
        self._answers.ask(
            f"the poses in {draft.file} are relative to {base.name}, so {question}{hint}", addition
        )

    def _example(self, name: str, draft: Draft) -> str:
        """Few people know their IMU's angles, but everyone knows where a camera looks."""
        exact = BODY_FROM_CAMERA @ inverse(self._in_root(draft)) @ BODY_FROM_CAMERA
        # Not the angles: with the IMU's x upright, roll and yaw are one turn, split at random.
        square = exact.round() + 0.0
        if separation(exact, square)[0] > _NEARLY_SQUARE_DEGREES:
            return ""
        shown = " ".join(str(round(angle)).replace("-180", "180") for angle in aim(square))
        return f" (if {name} is upright and looks forward, the angles are about {shown})"
