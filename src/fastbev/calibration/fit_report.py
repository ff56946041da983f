"""What fitting a rig changed, as data and in words."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np

from fastbev.calibration.mounts import mount, separation
from fastbev.geometry import Camera, Rig

DOUBTFUL_TILT_DEG = 0.2


@dataclass(frozen=True)
class PointsFit:
    """The root mean square miss of a camera's points in pixels, or None if one was out of view."""

    camera: str
    count: int
    before: float | None
    after: float | None


@dataclass(frozen=True)
class SeamFit:
    """A pair's seam error in metres, or None where it could not be measured.

    `patches` agreed with the result. With none, the fit did not use this overlap.
    """

    cameras: tuple[str, str]
    before: float | None
    after: float | None
    patches: int


@dataclass(frozen=True)
class Move:
    """How far a camera turned and shifted, and a standard deviation of its roll and pitch."""

    camera: str
    degrees: float
    metres: float
    tilt_doubt_deg: float | None = None

    @staticmethod
    def between(old: Camera, new: Camera, tilt_doubt_deg: float | None = None) -> "Move":
        return Move(new.name, *separation(mount(old), mount(new)), tilt_doubt_deg)


@dataclass(frozen=True)
class RigFit:
    """The fitted rig. `left_alone` gives the reason for each camera that did not move."""

    rig: Rig
    points: list[PointsFit]
    seams: list[SeamFit]
    moves: list[Move]
    left_alone: dict[str, str]
    notes: list[str]

    def as_json(self) -> dict[str, object]:
        before, after = mean_errors(self.seams)
        return {
            "seam_error": {"before": before, "after": after},
            "seams": [asdict(seam) for seam in self.seams],
            "points": [asdict(points) for points in self.points],
            "moves": [asdict(move) for move in self.moves],
            "left_alone": self.left_alone,
            "notes": self.notes,
        }

    def __str__(self) -> str:
        lines = ["Error of the points, before and after:"] if self.points else []
        for each in self.points:
            change = " -> ".join(
                "out of view" if miss is None else f"{miss:.1f} px"
                for miss in (each.before, each.after)
            )
            lines.append(f"  {each.camera}: {change} ({each.count} points)")
        if self.seams:
            lines.append("Seam error, before and after:")
        for seam in self.seams:
            use = f"{seam.patches} patches" if seam.patches else "not used"
            change = seam_change(seam.before, seam.after)
            lines.append(f"  {' and '.join(seam.cameras)}: {change} ({use})")
        if (means := mean_errors(self.seams))[0] is not None:
            lines.append(f"  mean of the pairs measured both times: {seam_change(*means)}")
        lines.append("Moved:")
        for move in self.moves:
            line = f"  {move.camera}: {move.degrees:.2f} degrees and {100 * move.metres:.1f} cm"
            if move.tilt_doubt_deg is not None:
                line += f"; roll and pitch known to about {move.tilt_doubt_deg:.2f} degrees"
            lines.append(line)
        if self.left_alone:
            lines += ["Left alone:", *(f"  {name}: {why}" for name, why in self.left_alone.items())]
        return "\n".join([*lines, *self.notes])


def mean_errors(seams: Sequence[SeamFit]) -> tuple[float, float] | tuple[None, None]:
    """Before and after, over the pairs that were measured both times."""
    both = [(s.before, s.after) for s in seams if s.before is not None and s.after is not None]
    if not both:
        return None, None
    before, after = np.mean(both, axis=0).tolist()
    return before, after


def seam_change(before: float | None, after: float | None) -> str:
    return " -> ".join(
        "not measurable" if m is None else f"{100 * m:.1f} cm" for m in (before, after)
    )
