"""WoodScape's calibration: one camera a file, posed from the ground under the rear axle."""

from pathlib import Path

from fastbev.calibration.importers.answers import Answers
from fastbev.calibration.importers.documents import Node
from fastbev.calibration.importers.drafts import EGO, Contents, Draft, fixed, known
from fastbev.calibration.importers.intrinsics import one_of
from fastbev.geometry import Polynomial, checks, pose, poses


def recognises(document: Node) -> bool:
    return "cx_offset" in (document.get("intrinsic") or Node({}))


def read(document: Node, path: Path, answers: Answers) -> Contents:
    given = document.need("intrinsic")
    one_of(f"{given.place}.model", given.text("model"), ["radial_poly"])
    width, height = given.size("width", "height")
    aspect, across, down = given.pick("aspect_ratio", "cx_offset", "cy_offset")
    keys = Polynomial.coefficients
    order = checks.whole("poly_order", round(given.number("poly_order")), 1, len(keys))
    terms = tuple(given.pick(*keys[:order]))
    lens = Polynomial(1.0, aspect, (width - 1) / 2 + across, (height - 1) / 2 + down, terms)
    draft = Draft(document.text("name"), path, known(lens), (width, height), lone=True)
    if placed := document.get("extrinsic"):
        x, y, z, w = placed.need("quaternion").numbers(4)
        position = placed.need("translation").numbers(3)
        draft.mount = fixed(EGO, pose(position, quaternion_wxyz=poses.normalised((w, x, y, z))))
    return Contents([draft])
