"""Checking a rig, and its images if there are any, in words and pictures."""

import colorsys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from fastbev.calibration.bodywork import without_vehicle
from fastbev.calibration.check import swaps
from fastbev.calibration.check.extrinsics import RigFinding, at_fault, geometry_findings
from fastbev.calibration.mounts import Motions, along_the_ground, as_fired, mount
from fastbev.calibration.overlaps import Coverage, Sampler, halvings, measure_coverage
from fastbev.calibration.seams import MOVING, Seam, measure_seams, require_images
from fastbev.data.images import Image
from fastbev.draw import mark_unseen
from fastbev.draw.canvas import BODY, HATCH, SIDE, WHITE, Chart, Color, draw_ground_grid
from fastbev.errors import Error
from fastbev.geometry import Grid, Rig

SEEN_BY = {
    "one camera": (84, 130, 170),
    "two cameras": (96, 178, 140),
    "three or more": (190, 214, 130),
}
MATCH: Color = (255, 214, 64)

FORMAT = 1


def seam_text(seam: Seam) -> str:
    if seam.error is None:
        return "cannot tell"
    decimals = 1 if seam.error < 0.1 else 0
    return f"{'at least ' * seam.lines_only}{100 * seam.error:.{decimals}f} cm"


def seam_detail(seam: Seam) -> str:
    if seam.reason:
        return seam.reason
    lines = ", with only lines to go by" * seam.lines_only
    return f"{seam.degrees:.1f} degrees at {seam.distance:.2g} m{lines}"


def blind_text(metres: float | None) -> str:
    return "nothing seen" if metres is None else f"{metres:.{1 if metres >= 1 else 2}f} m"


def _coverage_picture(rig: Rig, coverage: Coverage) -> Image:
    views = [
        cv2.resize(_upright(view).astype(np.float32), (SIDE, SIDE)) > 0.5 for view in coverage.views
    ]
    counts = np.sum(views, axis=0)
    colors = np.array([(0, 0, 0), *SEEN_BY.values()], np.uint8)[counts.clip(0, len(SEEN_BY))]
    grid = _drawn(coverage.grid)
    chart = Chart(mark_unseen(colors, counts > 0, grid, rig.footprint), grid)
    chart.heading("Ground that the cameras see")
    for text, color in (*SEEN_BY.items(), ("blind (hatched)", HATCH)):
        chart.key(color, text)
    if rig.footprint is not None:
        chart.key(BODY, "the vehicle")
    chart.row("seen", f"{coverage.seen:.0%}")
    chart.row("seen twice", f"{coverage.seen_twice:.0%}")
    chart.heading("Blind from the " + ("vehicle's edge" if rig.footprint else "cameras' middle"))
    for direction, metres in coverage.blind.items():
        chart.row(direction, blind_text(metres))
    chart.heading("Cameras")
    xy = _upright(coverage.grid.points()[0, ..., :2])
    for index, camera in enumerate(rig):
        color = _color(index, len(rig))
        chart.outline(views[index], color)
        chart.camera(mount(camera), color)
        chart.key(color, camera.name)
    for camera, view in zip(rig, map(_upright, coverage.views), strict=True):
        if view.any():
            placed, inside = mount(camera), xy[view]
            ahead = placed[:2, 3] + 0.3 * SIDE * grid.cell * placed[:2, 2]
            chart.label(camera.name, inside[np.hypot(*(inside - ahead).T).argmin()])
    return chart.picture()


def _seam_picture(rig: Rig, images: Mapping[str, Image], grid: Grid, seams: list[Seam]) -> Image:
    grid = _drawn(grid)
    points = _upright(grid.points()[0])
    total, counts = np.zeros((SIDE, SIDE, 3), np.float32), np.zeros((SIDE, SIDE))
    for name, image in images.items():
        camera = rig[name]
        sampler = Sampler(camera, points)
        sized = cv2.resize(image, (camera.width, camera.height), interpolation=cv2.INTER_AREA)
        total += sampler.read(halvings(sized))
        counts += sampler.seen
    # A plain mean, where a blend would hide the doubling that this picture is for.
    mean = (total / np.maximum(counts, 1)[..., None]).round().clip(0, 255).astype(np.uint8)
    chart = Chart(mark_unseen(mean, counts > 0, grid, rig.footprint), grid)
    chart.heading("Misalignment on the ground")
    chart.note(
        "Where two cameras overlap, both are shown. Marks on the ground should not double. "
        "Whatever stands up is smeared, even with a perfect rig."
    )
    chart.key(MATCH, "where it was measured")
    if not seams:
        chart.note("No two cameras share ground nearby.")
    for seam in seams:
        chart.dots(seam.points, MATCH)
    for number, seam in enumerate(seams, 1):
        centre = np.array(seam.centre)
        chart.label(f"{number}: {seam_text(seam)}", centre, WHITE if seam.reason else MATCH)
        chart.heading(f"{number}: {seam_text(seam)}")
        chart.note(" and ".join(seam.cameras) + f": {seam_detail(seam)}")
    return chart.picture()


def _upright(cells: NDArray[Any]) -> NDArray[Any]:
    """A grid's (Y, X, ...) as a picture, with forward up and left on the left."""
    return np.ascontiguousarray(cells.swapaxes(0, 1)[::-1, ::-1])


def _drawn(grid: Grid) -> Grid:
    return Grid(grid.x, grid.y, (grid.x[1] - grid.x[0]) / SIDE)


def _color(index: int, count: int) -> Color:
    red, green, blue = (round(255 * c) for c in colorsys.hsv_to_rgb(index / count, 0.65, 1.0))
    return red, green, blue


@dataclass(frozen=True, eq=False)
class RigCheck:
    """A rig's mistakes, coverage and seams.

    `doubts` are unusual things that may be meant. They leave the rig `ok`.
    """

    rig: Rig = field(repr=False)
    images: Mapping[str, Image] = field(repr=False)
    mistakes: list[RigFinding]
    doubts: list[RigFinding]
    coverage: Coverage
    seams: list[Seam]
    motions: Motions = field(default_factory=dict, repr=False)

    @property
    def ok(self) -> bool:
        return not self.mistakes

    def without_seam_errors(self) -> "RigCheck":
        """For images between which the vehicle moved by an unknown amount."""
        seams = [
            Seam(s.cameras, s.area, s.centre, s.texture, reason=s.reason or MOVING)
            for s in self.seams
        ]
        return replace(self, seams=seams, doubts=[d for d in self.doubts if d.kind != "misaligned"])

    def grid_picture(self, name: str) -> Image:
        """A camera's image, or a blank one, with the ground's grid drawn in."""
        camera = self.rig[name]
        return draw_ground_grid(camera, mount(camera)[:3, 3], self.images.get(name))

    def coverage_picture(self) -> Image:
        return _coverage_picture(self.rig, self.coverage)

    def seam_picture(self) -> Image:
        """The view from above, with each pair's misalignment."""
        if not self.images:
            raise Error("the view from above needs images: pass them to check_rig")
        rig = as_fired(self.rig, self.motions)
        return _seam_picture(rig, self.images, self.coverage.grid, self.seams)

    def as_json(self) -> dict[str, object]:
        def picked(source: object, *keys: str) -> dict[str, object]:
            return {key: getattr(source, key) for key in keys}

        told: tuple[str, ...] = ("cameras", "error", "degrees", "distance", "lines_only", "reason")
        told += ("texture", "area", "centre")
        return {
            "format": FORMAT,
            "ok": self.ok,
            "mistakes": list(map(asdict, self.mistakes)),
            "doubts": list(map(asdict, self.doubts)),
            "coverage": picked(self.coverage.grid, "x", "y")
            | picked(self.coverage, "centre", "seen", "seen_twice", "blind"),
            "seams": [picked(seam, *told) for seam in self.seams],
        }


def check_rig(
    rig: Rig, images: Mapping[str, Image | None] | None = None, motions: Motions | None = None
) -> RigCheck:
    """Checks the geometry, and with an RGB image of one moment for each camera, the images too.

    `motions` give `ego_now_from_ego_then` for each camera that fired at another time.
    """
    if not isinstance(rig, Rig):
        raise Error(f"rig is a {type(rig).__name__}, expected a Rig: use Rig.load(path)")
    found, seams = geometry_findings(rig), []
    given, motions = {}, along_the_ground(rig, motions)
    if images is not None:
        require_images(rig, images)
        given = {name: image for name in rig.names if (image := images[name]) is not None}
        found += [*swaps.size_findings(rig, given), *swaps.repeat_findings(given)]
        found = _with_swaps(rig, given, found)
        usable = {n: image for n, image in given.items() if swaps.fits(rig[n], image)}
        clear = without_vehicle(rig, [usable], bool(motions))
        seams = measure_seams(clear, dict.fromkeys(rig.names) | usable, motions)
        found += _misaligned(seams, at_fault(found))
    mistakes, doubts = ([one for one in found if one.sure == sure] for sure in (True, False))
    return RigCheck(rig, given, mistakes, doubts, measure_coverage(rig), seams, motions)


def _with_swaps(rig: Rig, images: Mapping[str, Image], found: list[RigFinding]) -> list[RigFinding]:
    """Adds what the images show of the cameras not yet at fault, and drops doubts they settle."""
    sound = [rig[name] for name in images if name not in at_fault(found)]
    if len(sound) < 2:
        return found
    if len(sound) > swaps.MOST_CAMERAS:
        problem = f"swapped images are not looked for among over {swaps.MOST_CAMERAS} cameras"
        return [*found, RigFinding("unchecked", (), problem, "Check the rig in parts.", sure=False)]
    more, confirmed = swaps.swap_findings(Rig(sound), images)
    settled = confirmed | at_fault(more)
    leaning = ("upside_down", "on_its_side")
    return [f for f in found if not (f.kind in leaning and f.cameras[0] in settled)] + more


def _misaligned(seams: list[Seam], wrong: set[str]) -> list[RigFinding]:
    angles = {
        seam.cameras: seam.degrees
        for seam in seams
        if seam.degrees and seam.degrees > swaps.ALIGNED and wrong.isdisjoint(seam.cameras)
    }
    if not angles:
        return []
    names = tuple(dict.fromkeys(name for pair in angles for name in pair))
    problem = f"they disagree about the ground by up to {max(angles.values()):.1f} degrees"
    remedy = "Refine the poses with `fastbev rig fit`. Sloping ground also causes this."
    return [RigFinding("misaligned", names, problem, remedy, sure=False)]
