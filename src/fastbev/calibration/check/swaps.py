"""The mistakes that show in images: a wrong size, the wrong camera's, turned or mirrored.

Two images are compared on a bowl around their cameras: the ground nearby, and a distant wall.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastbev.calibration.check.extrinsics import RigFinding
from fastbev.calibration.correlation import MIN_CONTRAST, place_patches, support
from fastbev.calibration.mounts import mount, posed
from fastbev.calibration.overlaps import Pyramid, Sampler, pyramid
from fastbev.calibration.seams import measure_seams
from fastbev.data.images import Image
from fastbev.geometry import Camera, Rig
from fastbev.geometry.checks import Floats, Integers

WALL = 12.0  # camera heights away
PROBE = 3.0  # degrees
CELLS = 5000  # over the shared view, if their size stays within the limits below
FINEST, COARSEST = 0.3, 1.2  # degrees
HALF, REACH, MOST_PATCHES = 7, 8, 40
MIN_PATCHES = 4
SLACK = 5  # cells by which patches may differ from their common shift

MOST_CAMERAS = 12  # the work grows with the fourth power of this
BEAM = 3000
# In similarity, summed over pairs.
CHANGE_COST = 0.03
LEAST_GAIN, FAIR_GAIN, SURE_GAIN, LEAST_RATIO = 0.1, 0.25, 0.4, 1.25
CONFIRMED = 0.2
LEAST_PATCHES = 20
ALIGNED = 1.5  # degrees


def shared_view(first: Camera, second: Camera) -> Floats | None:
    """A lattice (A, B, 3) on the bowl over what both cameras see. They must have poses."""
    viewpoint = (mount(first)[:3, 3] + mount(second)[:3, 3]) / 2
    ahead = mount(first)[:2, 2] + mount(second)[:2, 2]
    around = math.degrees(math.atan2(ahead[1], ahead[0])) + np.arange(-180, 180, PROBE)
    up = np.arange(-87, 45, PROBE)
    probes = _bowl(viewpoint, up, around)
    rows, columns = np.nonzero(first.project(probes)[1] & second.project(probes)[1])
    if len(rows) < MIN_PATCHES:
        return None
    cell = min(max(PROBE * math.sqrt(len(rows) / CELLS), FINEST), COARSEST)
    margin = PROBE + REACH * cell
    up, around = (
        np.arange(a.min() - margin, a.max() + margin, cell) for a in (up[rows], around[columns])
    )
    return _bowl(viewpoint, up, around)


def similarity(
    first: Camera, second: Camera, first_images: list[Pyramid], second_images: list[Pyramid]
) -> Floats | None:
    """How well any two images would fit together, if they came from this pair of cameras.

    From 0 to 1 for each two pyramids, or None if the cameras share no view.
    """
    first, second = posed(first), posed(second)
    points = shared_view(first, second)
    if points is None:
        return None
    one, other = Sampler(first, points), Sampler(second, points)
    centres = place_patches(one.seen & other.seen, HALF, MOST_PATCHES)
    if len(centres) < MIN_PATCHES:
        return None
    margin, side = HALF + REACH, 2 * HALF + 1
    ours, theirs = (
        np.pad([view.seen, *map(view.detail, images)], ((0, 0), (margin,) * 2, (margin,) * 2))
        for view, images in ((one, first_images), (other, second_images))
    )
    total = np.zeros((2 * REACH + 1, 2 * REACH + 1, len(second_images) * len(first_images)))
    floor = (MIN_CONTRAST * side) ** 2
    for row, column in centres:
        patch = ours[:, row + REACH :, column + REACH :][:, :side, :side].reshape(len(ours), -1)
        window = theirs[:, row : row + 2 * margin + 1, column : column + 2 * margin + 1]
        shifted = sliding_window_view(window, (side, side), (1, 2)).reshape(
            len(theirs), -1, side**2
        )
        own, found = shifted[0] @ patch[1:].T ** 2, shifted[1:] ** 2 @ patch[0]
        energy = np.maximum(own, floor) * np.maximum(found, floor)[..., None]
        scores = shifted[1:] @ patch[1:].T / np.sqrt(energy)
        scores *= (shifted[0] @ patch[0] >= side**2 / 2)[:, None]
        scores = np.ascontiguousarray(scores.transpose(1, 2, 0)).reshape(total.shape)
        total += support(_spread(scores))
    return np.asarray(total.max(axis=(0, 1)).reshape(len(first_images), -1) / (len(centres) + 2))


def _spread(scores: Floats) -> Floats:
    for axis in (0, 1):
        growth = [(SLACK // 2,) * 2 if index == axis else (0, 0) for index in range(3)]
        scores = sliding_window_view(np.pad(scores, growth), SLACK, axis).max(axis=-1)
    return scores


def _bowl(viewpoint: Floats, up: Floats, around: Floats) -> Floats:
    up, around = np.meshgrid(np.radians(up), np.radians(around), indexing="ij")
    rays = np.stack([np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)], axis=-1)
    return np.asarray(viewpoint + rays * viewpoint[2] / np.maximum(-rays[..., 2:], 1 / WALL))


class Change(Enum):
    NONE = auto()
    TURNED = auto()  # about the image's middle, as a driver does
    ROLLED = auto()  # about the lens's centre, as a wrong roll does
    MIRRORED = auto()


class Assignment(NamedTuple):
    """The image given for camera `source`, perhaps changed."""

    source: str
    change: Change = Change.NONE

    def of(self, rig: Rig, images: Mapping[str, Image]) -> Image:
        image, lens = images[self.source], rig[self.source].lens
        if self.change is Change.NONE:
            return image
        if self.change is not Change.ROLLED:
            return np.asarray(cv2.flip(image, -1 if self.change is Change.TURNED else 1), np.uint8)
        turn, size = np.array([[-1, 0, 2 * lens.cx], [0, -1, 2 * lens.cy]]), image.shape[1::-1]
        return np.asarray(
            cv2.warpAffine(image, turn, size, borderMode=cv2.BORDER_REPLICATE), np.uint8
        )


def fits(camera: Camera, image: Image) -> bool:
    return image.shape[:2] == (camera.height, camera.width)


def size_findings(rig: Rig, images: Mapping[str, Image]) -> Iterator[RigFinding]:
    wrong = [c for c in rig if c.name in images and not fits(c, images[c.name])]
    for camera in wrong:
        image = images[camera.name]
        height, width = image.shape[:2]
        problem = f"its image is {width} x {height} pixels, but its calibration is for "
        problem += f"{camera.width} x {camera.height}"
        if owners := [other.name for other in wrong if fits(other, image)]:
            yield _swapped(camera.name, f"{problem}; that is the size of camera {owners[0]!r}")
            continue
        if (width, height) == (camera.height, camera.width):
            remedy = "Turn the image by a quarter, back to how it was when calibrated."
        elif abs(width * camera.height / (height * camera.width) - 1) < 0.01:
            remedy = "If the images were scaled, scale the rig too: camera.resize(width, height)."
        else:
            remedy = "Use images of the calibrated size, or follow their crop with camera.crop()."
        yield RigFinding("image_size", (camera.name,), problem, remedy)


def repeat_findings(images: Mapping[str, Image]) -> Iterator[RigFinding]:
    for one, other in itertools.combinations(images, 2):
        if np.array_equal(images[one], images[other]) and np.ptp(images[one], axis=(0, 1)).any():
            remedy = "Give each camera its own image, as NAME=PATH."
            yield RigFinding("same_image", (one, other), "they have the same image", remedy)


def swap_findings(rig: Rig, images: Mapping[str, Image]) -> tuple[list[RigFinding], set[str]]:
    """Tries every way to deal out the images. Also names the cameras whose own clearly fit."""
    choices = {
        camera.name: [
            *(Assignment(camera.name, change) for change in Change),
            *(Assignment(n) for n in rig.names if n != camera.name and fits(camera, images[n])),
        ]
        for camera in rig
    }
    tables = _tables(rig, images, choices)
    best = _best_deal(list(choices.values()), tables)
    dealt = {name: choices[name][index] for name, index in zip(rig.names, best, strict=True)}
    changed = [(pair, table) for pair, table in tables.items() if best[list(pair)].any()]
    before = sum(table[0, 0] for _, table in changed)
    gain = sum(table[best[i], best[j]] for (i, j), table in changed) - before
    is_better = gain >= max(LEAST_GAIN, (LEAST_RATIO - 1) * before)
    if is_better and gain < min(max(2 * before, FAIR_GAIN), SURE_GAIN):
        mended = {name: choice.of(rig, images) for name, choice in dealt.items()}
        is_better = _aligned(rig, mended) > LEAST_RATIO * _aligned(rig, images) + LEAST_PATCHES
    found = [
        _finding(n, choice) for n, choice in dealt.items() if is_better and choice != Assignment(n)
    ]
    good = {
        rig.names[i] for pair, table in tables.items() if table[0, 0] >= CONFIRMED for i in pair
    }
    return found, good


def _tables(
    rig: Rig, images: Mapping[str, Image], choices: Mapping[str, list[Assignment]]
) -> dict[tuple[int, int], Floats]:
    pyramids = {
        choice: pyramid(choice.of(rig, images)) for choice in set().union(*choices.values())
    }
    tables = {}
    for i, j in itertools.combinations(range(len(rig)), 2):
        ours, theirs = ([pyramids[c] for c in choices[rig.names[k]]] for k in (i, j))
        if (table := similarity(rig[i], rig[j], ours, theirs)) is not None:
            tables[i, j] = table
    return tables


def _best_deal(
    choices: list[list[Assignment]], tables: Mapping[tuple[int, int], Floats]
) -> Integers:
    """A beam search for each camera's choice, with no image used twice."""
    numbers = {own[0].source: number for number, own in enumerate(choices)}
    deals, used, merit = np.zeros((1, 0), np.int64), np.zeros(1, np.int64), np.zeros(1)
    for camera, own in enumerate(choices):
        bits = np.array([1 << numbers[choice.source] for choice in own])
        deal, choice = np.nonzero(used[:, None] & bits == 0)
        merit = merit[deal] - CHANGE_COST * (choice > 0)
        deals, used = np.column_stack([deals[deal], choice]), used[deal] | bits[choice]
        for (i, j), table in tables.items():
            if j == camera:
                merit += table[deals[:, i], choice]
        kept = np.argsort(-merit, kind="stable")[:BEAM]
        deals, used, merit = deals[kept], used[kept], merit[kept]
    return np.asarray(deals[0])


def _aligned(rig: Rig, images: Mapping[str, Image]) -> int:
    """The patches of ground that line up: a slower second opinion."""
    seams = measure_seams(rig, images)
    return sum(len(s.points) for s in seams if s.degrees is not None and s.degrees < ALIGNED)


def _finding(name: str, choice: Assignment) -> RigFinding:
    if choice.change is Change.NONE:
        return _swapped(name, f"the image that fits it is the one given for {choice.source!r}")
    problem = "its image fits the others only when"
    if choice.change is Change.MIRRORED:
        remedy = "Turn off the camera's mirroring, which rear cameras often have, or use "
        remedy += "camera.flip() on its calibration."
        return RigFinding("mirrored", (name,), f"{problem} mirrored", remedy)
    remedy = "Add 180 to roll_deg, or turn the images."
    return RigFinding("upside_down", (name,), f"{problem} turned upside down", remedy)


def _swapped(name: str, problem: str) -> RigFinding:
    remedy = "The images are swapped: rename the files, or give each as NAME=PATH."
    return RigFinding("swapped_images", (name,), problem, remedy)
