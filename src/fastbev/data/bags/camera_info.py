"""The lens that a camera_info message gives a topic's images."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastbev.data.bags import messages
from fastbev.errors import Error
from fastbev.geometry import Fisheye, Lens, Pinhole, checks, poses
from fastbev.geometry.checks import Floats

_MODELS: dict[str, type[Pinhole] | type[Fisheye]] = {
    "plumb_bob": Pinhole,
    "rational_polynomial": Pinhole,
    "radtan": Pinhole,
    "equidistant": Fisheye,
    "fisheye": Fisheye,
    "kannala_brandt": Fisheye,
}


@dataclass(frozen=True)
class CameraInfo:
    frame: str
    size: tuple[int, int]  # as calibrated
    model: str
    d: tuple[float, ...]
    k: tuple[float, ...]
    r: tuple[float, ...]
    p: tuple[float, ...]
    binning: tuple[int, int]
    roi: tuple[int, int, int, int]  # left, top, width and height, before binning

    @classmethod
    def of(cls, message: Any) -> "CameraInfo":
        letters = "DKRP" if hasattr(message, "K") else "dkrp"  # ROS 1 has capitals
        # NaN would make equal messages differ.
        d, k, r, p = (
            tuple(np.nan_to_num(getattr(message, letter), nan=np.inf).tolist())
            for letter in letters
        )
        width, height, roi = message.width, message.height, message.roi
        return cls(
            messages.frame_name(message.header.frame_id),
            (width, height),
            message.distortion_model,
            d,
            k,
            r,
            p,
            (message.binning_x or 1, message.binning_y or 1),
            (roi.x_offset, roi.y_offset, roi.width or width, roi.height or height),
        )

    @property
    def calibrated(self) -> bool:
        return bool(self.k[0] or self.p[0])

    @property
    def image_size(self) -> tuple[int, int]:
        return self.roi[2] // self.binning[0], self.roi[3] // self.binning[1]

    @property
    def rectified_from_camera(self) -> Floats:
        with checks.about("R"):
            return poses.pose(rotation=np.reshape(self.r, (3, 3)) if any(self.r) else None)

    @property
    def baseline(self) -> tuple[float, float, float]:
        """Where the second camera of a stereo pair is, in the first one's rectified frame."""
        p = self.p
        return (-p[3] / p[0], -p[7] / p[5], 0.0) if p[0] and p[5] else (0.0, 0.0, 0.0)

    def lens(self, rectified: bool) -> Lens:
        if rectified:
            if not self.p[0]:
                raise Error("P is zero, and a rectified image needs it")
            if self.roi != (0, 0, *self.size) and any(self.d):
                raise Error(
                    "a rectified image of a region of interest is not read: use the raw one"
                )
            return Pinhole(*self._intrinsics(np.reshape(self.p, (3, 4))))
        if not self.k[0]:
            raise Error("K is zero, and an unrectified image needs it")
        distortion = tuple(np.trim_zeros(np.array(self.d), "b").tolist())
        model = _MODELS.get(self.model.lower()) if self.model or distortion else Pinhole
        if model is None:
            raise Error(
                f"the distortion model {checks.shown(self.model)} is not read, expected plumb_bob, "
                "rational_polynomial or equidistant"
            )
        return model(*self._intrinsics(np.reshape(self.k, (3, 3))), distortion)

    def _intrinsics(self, matrix: Floats) -> tuple[float, float, float, float]:
        (fx, skew, cx), (_, fy, cy) = matrix[:2, :3].tolist()
        if skew:
            raise Error(f"the camera matrix has a skew of {skew:g}, expected 0")
        (left, top), (across, down) = self.roi[:2], self.binning
        return (
            fx / across,
            fy / down,
            (cx - left - (across - 1) / 2) / across,
            (cy - top - (down - 1) / 2) / down,
        )
