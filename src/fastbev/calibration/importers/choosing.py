"""Choosing where a camera's lens or pose comes from, when several files have one."""

import os
from collections.abc import Callable, Sequence

from fastbev.calibration.importers.answers import Answers, flag, listed
from fastbev.calibration.importers.drafts import Draft

_THINGS = {"lenses_from": "lenses", "poses_from": "poses"}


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
        answers.ask(
            f"{listed(draft.file for draft in drafts)} give different {_THINGS[option]}, so choose "
            "one (if they are different cameras, name them as NAME=FILE)",
            f"{flag(option)} FILE",
            camera=name,
        )
    return drafts[0]
