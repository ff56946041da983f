"""Kalibr's camchains, with or without an IMU."""

import re
from functools import partial
from pathlib import Path

import numpy as np

from fastbev.calibration.importers.answers import Answers
from fastbev.calibration.importers.documents import Node, as_size
from fastbev.calibration.importers.drafts import Base, Contents, Draft, Kind, Mount, attempted
from fastbev.calibration.importers.intrinsics import one_of
from fastbev.calibration.mounts import separation
from fastbev.errors import Error
from fastbev.geometry import DoubleSphere, Fisheye, Lens, Pinhole, Unified, inverse, poses
from fastbev.geometry.checks import Floats

# Kalibr derives one kind of pose from the other, so they differ only by rounding.
MAX_DEGREES, MAX_METRES = 0.1, 0.002

_NAME = re.compile(r"(?i)cam\d+")
_DISTORTIONS = {
    "pinhole": ("radtan", "equidistant", "equi", "none"),
    "omni": ("radtan", "none"),
    "ds": ("none",),
    "eucm": ("none",),
}


def recognises(document: Node) -> bool:
    """Basalt and others have `intrinsics` too."""
    return any(
        ("intrinsics" in entry and "camera_model" in entry)
        or (_NAME.fullmatch(name) and ("intrinsics" in entry or "camera_model" in entry))
        for name, entry in document.entries()
    )


def read(document: Node, path: Path, answers: Answers) -> Contents:
    cameras = {
        name: entry
        for name, entry in document.entries()
        if "intrinsics" in entry or "camera_model" in entry or _NAME.fullmatch(name)
    }
    chain = _Chain(cameras, path, answers)
    mounts = chain.mounts()

    def draft(name: str) -> Draft:
        if name in chain.problems:
            raise chain.problems[name]
        resolution = cameras[name].need("resolution")
        size = as_size(resolution.place, *resolution.numbers(2))
        return Draft(name, path, partial(_lens, cameras[name]), size, mounts.get(name))

    return Contents([attempted(name, path, partial(draft, name)) for name in cameras])


def _lens(entry: Node, _: str) -> Lens:
    model = one_of(f"{entry.place}.camera_model", entry.text("camera_model"), list(_DISTORTIONS))
    distortion = one_of(
        f"{entry.place}.distortion_model", entry.text("distortion_model"), _DISTORTIONS[model]
    )
    coefficients: tuple[float, ...] = ()
    if distortion != "none":
        coefficients = tuple(entry.need("distortion_coeffs").numbers(4))
    elif (given := entry.get("distortion_coeffs")) and given.numbers().any():
        raise Error(f"{given.place} is not zero, but distortion_model is none")
    values = entry.need("intrinsics")
    if model == "pinhole":
        fx, fy, cx, cy = values.numbers(4)
        return (Fisheye if distortion.startswith("equi") else Pinhole)(fx, fy, cx, cy, coefficients)
    if model == "omni":
        xi, fx, fy, cx, cy = values.numbers(5)
        return Unified(fx, fy, cx, cy, coefficients, xi=xi)
    first, second, fx, fy, cx, cy = values.numbers(6)
    if model == "ds":
        return DoubleSphere(fx, fy, cx, cy, xi=first, alpha=second)
    if second != 1:
        raise Error(
            f"{entry.place} is an eucm lens with beta {second:g}, and only beta 1 converts "
            "exactly: calibrate it as ds-none or omni-radtan"
        )
    return DoubleSphere(fx, fy, cx, cy, xi=0.0, alpha=first)


class _Chain:
    """Poses may be given from the IMU, from the camera before, or both ways."""

    def __init__(self, cameras: dict[str, Node], path: Path, answers: Answers) -> None:
        self._path, self._answers = path, answers
        self._direct: dict[str, Floats] = {}  # imu_from_camera
        self._chained: dict[str, tuple[str, Floats]] = {}  # the chain's first, first_from_camera
        self.problems: dict[str, Error] = {}  # raised only if the camera is kept
        # By number, since a file that was saved again may list cam10 before cam2.
        names = sorted(cameras, key=lambda name: (len(name), name.lower()))
        for before, name in zip([None, *names], names, strict=False):
            self._chained[name] = name, np.eye(4)
            try:
                self._add(name, cameras[name], before)
            except Error as error:
                self.problems[name] = error

    def _add(self, name: str, entry: Node, before: str | None) -> None:
        if given := entry.get("T_cam_imu"):
            self._direct[name] = inverse(_transform(given))
        elif given := entry.get("T_imu_cam"):  # OpenVINS's spelling
            self._direct[name] = _transform(given)
        if before and _follows(before, name) and (step := entry.get("T_cn_cnm1")):
            first, first_from_before = self._chained[before]
            self._chained[name] = first, first_from_before @ inverse(_transform(step))

    def mounts(self) -> dict[str, Mount]:
        imu = Base("the IMU", Kind.SENSOR, self._path)
        firsts = [first for first, _ in self._chained.values()]
        mounts = {}
        for name, (first, first_from_camera) in self._chained.items():
            if name in self._direct or first in self._direct:
                mounts[name] = Mount(imu, partial(self._imu_from, name))
            elif firsts.count(first) > 1:
                mounts[name] = Mount(Base(first, Kind.CAMERA, self._path), first_from_camera.copy)
        return mounts

    def _along_chain(self, name: str) -> Floats | None:
        first, first_from_camera = self._chained[name]
        return self._direct[first] @ first_from_camera if first in self._direct else None

    def _imu_from(self, name: str) -> Floats:
        both = {n: chained for n in self._direct if (chained := self._along_chain(n)) is not None}
        gaps = {n: separation(self._direct[n], chained) for n, chained in both.items()}
        wrong = {
            n: f"{degrees:.1f} degrees and {metres:.3f} m for {n}"
            for n, (degrees, metres) in gaps.items()
            if degrees > MAX_DEGREES or metres > MAX_METRES
        }
        trusted = self._answers.take("trust") if wrong else "T_cam_imu"
        if trusted is None and (name in wrong or name not in self._direct):
            self._answers.ask(
                f"{self._path} contradicts itself: T_cam_imu and T_cn_cnm1 disagree by "
                f"{', '.join(wrong.values())}. If you know which is right, name that key",
                "--trust KEY",
            )
        chained = self._along_chain(name)
        if chained is not None and (trusted == "T_cn_cnm1" or name not in self._direct):
            return chained
        return self._direct[name]


def _follows(before: str, name: str) -> bool:
    """False where a camera was deleted from the file, which breaks the chain."""
    first, second = (re.search(r"\d{1,9}$", each) for each in (before, name))
    return bool(first and second and int(second[0]) == int(first[0]) + 1)


def _transform(node: Node) -> Floats:
    return poses.rigid(node.place, node.matrix(4, 4))
