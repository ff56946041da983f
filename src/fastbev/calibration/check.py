"""Checking a rig, and its images if there are any."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace

from fastbev.calibration import check_pictures, swaps
from fastbev.calibration.bodywork import without_vehicle
from fastbev.calibration.coverage import Coverage, measure_coverage
from fastbev.calibration.findings import Finding
from fastbev.calibration.mistakes import geometry_findings
from fastbev.calibration.motions import Motions, along_the_ground, as_fired
from fastbev.calibration.seams import MOVING, Seam, measure_seams, require_images
from fastbev.data.images import Image
from fastbev.errors import Error
from fastbev.geometry import Rig

FORMAT = 1


@dataclass(frozen=True, eq=False)
class RigCheck:
    """`doubts` are unusual things that may be meant. They leave the rig `ok`."""

    rig: Rig = field(repr=False)
    images: Mapping[str, Image] = field(repr=False)
    mistakes: list[Finding]
    doubts: list[Finding]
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
        return check_pictures.grid_picture(self.rig[name], self.images.get(name))

    def coverage_picture(self) -> Image:
        return check_pictures.coverage_picture(self.rig, self.coverage)

    def seam_picture(self) -> Image:
        """The view from above, with each pair's misalignment."""
        if not self.images:
            raise Error("the view from above needs images: pass them to check_rig")
        rig = as_fired(self.rig, self.motions)
        return check_pictures.seam_picture(rig, self.images, self.coverage.grid, self.seams)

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
        found += _misaligned(seams, _at_fault(found))
    mistakes, doubts = ([one for one in found if one.sure == sure] for sure in (True, False))
    return RigCheck(rig, given, mistakes, doubts, measure_coverage(rig), seams, motions)


def _at_fault(found: list[Finding]) -> set[str]:
    return {name for finding in found if finding.sure for name in finding.cameras}


def _with_swaps(rig: Rig, images: Mapping[str, Image], found: list[Finding]) -> list[Finding]:
    """Adds what the images show of the cameras not yet at fault, and drops doubts they settle."""
    sound = [rig[name] for name in images if name not in _at_fault(found)]
    if len(sound) < 2:
        return found
    if len(sound) > swaps.MOST_CAMERAS:
        problem = f"swapped images are not looked for among over {swaps.MOST_CAMERAS} cameras"
        return [*found, Finding("unchecked", (), problem, "Check the rig in parts.", sure=False)]
    more, confirmed = swaps.swap_findings(Rig(sound), images)
    settled = confirmed | _at_fault(more)
    leaning = ("upside_down", "on_its_side")
    return [f for f in found if not (f.kind in leaning and f.cameras[0] in settled)] + more


def _misaligned(seams: list[Seam], at_fault: set[str]) -> list[Finding]:
    angles = {
        seam.cameras: seam.degrees
        for seam in seams
        if seam.degrees and seam.degrees > swaps.ALIGNED and at_fault.isdisjoint(seam.cameras)
    }
    if not angles:
        return []
    names = tuple(dict.fromkeys(name for pair in angles for name in pair))
    problem = f"they disagree about the ground by up to {max(angles.values()):.1f} degrees"
    remedy = "Refine the poses with `fastbev rig fit`. Sloping ground also causes this."
    return [Finding("misaligned", names, problem, remedy, sure=False)]
