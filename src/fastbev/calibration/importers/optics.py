"""Finding each camera's lens and the size of its images."""

import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fastbev.calibration.importers.answers import Answers, listed, typed
from fastbev.calibration.importers.choosing import choose
from fastbev.calibration.importers.drafts import Draft, Size
from fastbev.errors import Error
from fastbev.geometry import Lens, checks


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
