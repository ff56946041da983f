"""A bag's camera_info and tf."""

from pathlib import Path

import numpy as np

from fastbev.calibration.importers.answers import Answers, listed
from fastbev.calibration.importers.drafts import (
    EGO,
    Base,
    Contents,
    Draft,
    Kind,
    Mount,
    fixed,
    known,
)
from fastbev.data.bags import read_calibration
from fastbev.errors import Error
from fastbev.geometry.checks import Floats

_ON_THE_GROUND = "base_footprint"
_USUAL_BASES = (_ON_THE_GROUND, "base_link")
_MAX_LISTED = 40


def read(path: Path, answers: Answers) -> Contents:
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
