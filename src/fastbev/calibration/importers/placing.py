"""Putting every camera into the ego frame, from tape measures and from the files' own frames."""

from collections.abc import Mapping, Sequence

import numpy as np

from fastbev.calibration.importers.answers import POSE, Answers, listed, typed
from fastbev.calibration.importers.choosing import choose
from fastbev.calibration.importers.drafts import (
    EGO,
    Base,
    Draft,
    Kind,
    Link,
    aimed,
    body_pose,
)
from fastbev.calibration.mounts import aim, separation
from fastbev.errors import Error
from fastbev.geometry import checks, inverse, pose
from fastbev.geometry.checks import Floats

_UNITS = "metres forward, left and above the ground, and degrees with positive pitch down"
_NEARLY_SQUARE_DEGREES = 10


class Placer:
    """After construction, each camera is in `poses` or `homographies`, or has raised a question."""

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
        level = pose(yaw_deg=0)
        exact = level @ inverse(self._in_root(draft)) @ level
        # Not the angles: with the IMU's x upright, roll and yaw are one turn, split at random.
        square = exact.round() + 0.0
        if separation(exact, square)[0] > _NEARLY_SQUARE_DEGREES:
            return ""
        shown = " ".join(str(round(angle)).replace("-180", "180") for angle in aim(square))
        return f" (if {name} is upright and looks forward, the angles are about {shown})"
