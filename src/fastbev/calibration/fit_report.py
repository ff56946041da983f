"""What fitting a rig changed, as data and in words."""

from dataclasses import asdict, dataclass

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

    `patches` agreed with the result. With none, the fit did not use this overlap, for a `reason`.
    `doubt` is two standard deviations of the error that the fit may have left, in metres, or None
    if a camera was left out. `good` says that the seam is known to be closed.
    """

    cameras: tuple[str, str]
    before: float | None
    after: float | None
    patches: int
    doubt: float | None
    good: bool
    reason: str | None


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

    @property
    def ok(self) -> bool:
        """Whether every seam is known to be good. Otherwise the rig is better, but unfinished."""
        return all(seam.good for seam in self.seams)

    @property
    def worst(self) -> tuple[float | None, float | None]:
        """The largest seam error measured before, and after unless an open seam has no measure."""
        before = [seam.before for seam in self.seams if seam.before is not None]
        after = [seam.after for seam in self.seams if seam.after is not None]
        is_known = all(seam.good or seam.after is not None for seam in self.seams)
        return max(before, default=None), max(after, default=None) if is_known else None

    def as_json(self) -> dict[str, object]:
        before, after = self.worst
        return {
            "ok": self.ok,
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
            lines.append(f"Worst seam, before and after: {seam_change(*self.worst)}")
        for seam in self.seams:
            use = f"{seam.patches} patches" if seam.patches else f"not used: {seam.reason}"
            change = seam_change(seam.before, seam.after)
            lines.append(f"  {' and '.join(seam.cameras)}: {change} ({use})")
        lines.append("Moved:")
        for move in self.moves:
            line = f"  {move.camera}: {move.degrees:.2f} degrees and {100 * move.metres:.1f} cm"
            if move.tilt_doubt_deg is not None:
                line += f"; roll and pitch known to about {move.tilt_doubt_deg:.2f} degrees"
            lines.append(line)
        if self.left_alone:
            lines += ["Left alone:", *(f"  {name}: {why}" for name, why in self.left_alone.items())]
        return "\n".join([*lines, *self.notes])


def length(metres: float | None) -> str:
    return "not measurable" if metres is None else f"{100 * metres:.1f} cm"


def seam_change(before: float | None, after: float | None) -> str:
    return f"{length(before)} -> {length(after)}"
