"""Deciding which of the files' cameras are the same one, by their names."""

from collections.abc import Sequence

from fastbev.calibration.importers.answers import Answers, find_camera, listed
from fastbev.calibration.importers.drafts import Draft
from fastbev.errors import Error


def give_name(drafts: Sequence[Draft], name: str) -> None:
    """What NAME=FILE does: it names a file's only camera, and starts the names of several."""
    for draft in drafts:
        draft.name, draft.lone = name if len(drafts) == 1 else f"{name}_{draft.name}", False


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
