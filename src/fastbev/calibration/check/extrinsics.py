"""The mistakes that show in a rig's numbers alone.

A mistake of convention is found by undoing each and seeing whether sense comes of it.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import cv2
import numpy as np

from fastbev.calibration.mounts import BODY_FROM_CAMERA, MOST_RADIANS, aim, aimed, mount
from fastbev.calibration.overlaps import DIRECTIONS
from fastbev.geometry import Camera, Footprint, Rig, inverse, pose
from fastbev.geometry.camera import probe_ground
from fastbev.geometry.checks import Floats

# Oddness is in points. One unusual thing, such as a camera on its side, stays below CLEAR_GAIN.
CLEAR_GAIN = 3.6
SENSIBLE, ORDINARY = 2.0, 1.0
TILTED = 0.35  # the sine of 20 degrees
LOWEST = 0.01  # metres above the ground

_WORDS = {"front": (1, 0), "forward": (1, 0), "back": (-1, 0), "rear": (-1, 0)}
_WORDS |= {"left": (0, 1), "right": (0, -1)}

# In degrees.
LEAST_ANGLE, LEAST_TURN, BACKWARD = 0.02, 40, 150
WIDEST_STEREO = 0.8  # metres

# In metres.
HIGH, UNUSUALLY_HIGH, TOO_HIGH = 4.0, 8.0, 40.0
LONGEST_VEHICLE = 60.0
UNITS = {"millimetres": 1000, "centimetres": 100}
PROBES = 48  # along each side of an image

_NEGATE_PITCH = "Negate pitch_deg: a positive pitch looks down."
_USE_DEGREES = "Give roll_deg, pitch_deg and yaw_deg in degrees: multiply radians by 57.296."


@dataclass(frozen=True)
class Mistake:
    kind: str
    undo: Callable[[Floats], Floats]
    rarity: float  # points against it, where several would do
    cause: str
    remedy: str


def _reordered(given: Floats) -> Floats:
    """The quaternion's four numbers read as x, y, z, w."""
    turn = cv2.Rodrigues(np.ascontiguousarray(given[:3, :3]))[0].ravel()
    half = float(np.linalg.norm(turn)) / 2
    quaternion = (math.cos(half), *(turn * np.sinc(half / math.pi) / 2))
    return pose(given[:3, 3], quaternion_wxyz=np.roll(quaternion, 1))


def _pitch_negated(given: Floats) -> Floats:
    roll, pitch, yaw = aim(given)
    return pose(given[:3, 3], roll_deg=roll, pitch_deg=-pitch, yaw_deg=yaw)


MISTAKES = (
    Mistake(
        "inverted_pose",
        inverse,
        0.0,
        "its pose is inverted",
        "Invert the pose. ego_from_camera takes points from the camera to the vehicle, so its "
        "translation is the camera's position; OpenCV's rvec and tvec go the other way.",
    ),
    Mistake(
        "body_frame",
        lambda given: given @ BODY_FROM_CAMERA,
        0.0,
        "its pose is of a body frame (x forward, z up), not of the optical frame",
        "Give the pose of the optical frame (x right, y down, z forward; camera_optical_link in "
        "ROS), or give the body frame's angles as roll_deg, pitch_deg and yaw_deg.",
    ),
    Mistake(
        "pitch_sign",
        _pitch_negated,
        0.3,
        "its pitch has the wrong sign",
        _NEGATE_PITCH,
    ),
    Mistake(
        "inverted_rotation",
        lambda given: pose(given[:3, 3], given[:3, :3].T),
        0.6,
        "its rotation is inverted",
        "Transpose the rotation: its columns are the camera's axes in the vehicle's frame.",
    ),
    Mistake(
        "quaternion_order",
        _reordered,
        0.7,
        "its quaternion is in the order x, y, z, w",
        "Move the last number of quaternion_wxyz to the front. ROS and SciPy put w last.",
    ),
    Mistake(
        "inverted_body_frame",
        lambda given: inverse(given) @ BODY_FROM_CAMERA,
        0.8,
        "its pose is inverted, and is of a body frame (x forward, z up)",
        "Invert the pose, and give its angles as roll_deg, pitch_deg and yaw_deg.",
    ),
)


def find_mistakes(poses: Mapping[str, Floats], footprint: Footprint | None) -> dict[str, Mistake]:
    """The mistake that explains each odd pose. One that explains several cameras is preferred."""
    given = {name: oddness(name, placed, footprint) for name, placed in poses.items()}
    gains: dict[str, dict[Mistake, float]] = {name: {} for name in poses}
    for name, placed in poses.items():
        for mistake in MISTAKES:
            if (left := oddness(name, mistake.undo(placed), footprint)) < SENSIBLE:
                gains[name][mistake] = given[name] - left
    clear = Counter(s for each in gains.values() for s, gain in each.items() if gain >= CLEAR_GAIN)
    # People convert all their cameras alike, and some poses hardly show a mistake that others do.
    common = {}
    for mistake in clear:
        shared = [each.get(mistake, -math.inf) for each in gains.values()]
        if sum(shared) > 2 * CLEAR_GAIN and min(shared) > -0.5:
            common[mistake] = sum(shared)
    found = {}
    for name, each in gains.items():
        merits = {
            mistake: common.get(mistake, gain) - mistake.rarity + clear[mistake] / len(poses)
            for mistake, gain in each.items()
            if gain >= CLEAR_GAIN or mistake in common
        }
        best = max(merits, key=merits.__getitem__, default=None)
        if best is not None and not np.allclose(best.undo(poses[name]), poses[name], 0, 1e-3):
            found[name] = best
    return found


def oddness(name: str, ego_from_camera: Floats, footprint: Footprint | None) -> float:
    """How unlike a camera on a vehicle this is: 0 for an upright one that looks outwards."""
    right, down, ahead, (x, y, z) = ego_from_camera[:3].T
    points = 6.0 * (z < LOWEST) + 1.9 * (LOWEST <= z < 0.15 * abs(y))
    points += np.clip((-aim(ego_from_camera)[1] - 5) / 6, 0, 5)
    points += 3 * min(max(abs(right[2]), down[2]) / TILTED, 1)
    points += 1.9 * (y * ahead[1] < -0.25 * abs(z))  # it looks across the vehicle
    agreement = name_agreement(name, ego_from_camera)
    if agreement is not None:
        points += 1.2 * (agreement < 0.35) + 1.8 * (agreement < -0.5)
    if footprint is not None:
        (back, front), (low, high) = footprint.x, footprint.y
        points += 1.0 * (max(back - x, x - front, low - y, y - high) > 0.15 * (high - low))
    return float(points)


def named_direction(name: str) -> Floats:
    """The x and y that a name such as CAM_FRONT_LEFT or rearCamera suggests, each -1, 0 or 1."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    steps = [_WORDS.get(word.lower(), (0, 0)) for word in words]
    return np.asarray(np.sign(np.sum([(0.0, 0.0), *steps], axis=0)))


def name_agreement(name: str, ego_from_camera: Floats) -> float | None:
    """The cosine between the heading and the name's direction, where there are both."""
    named, heading = named_direction(name), ego_from_camera[:2, 2]
    if not named.any() or np.hypot(*heading) < TILTED:
        return None
    return float(named @ heading / (np.hypot(*named) * np.hypot(*heading)))


def in_radians(poses: Mapping[str, Floats]) -> dict[str, Floats]:
    """Angles typed in radians where degrees belong leave a camera facing almost forward.

    The poses that were meant, where names, positions or round angles speak for them.
    """
    meant = {}
    for name, given in poses.items():
        angles = np.array(aim(given))
        turned = aimed(*given[:3, 3], *np.degrees(angles))
        is_small = LEAST_ANGLE < np.abs(angles).max() < MOST_RADIANS
        if is_small and oddness(name, turned, None) < SENSIBLE:
            meant[name] = turned
    yaws = {name: yaw for name, turned in meant.items() if abs(yaw := aim(turned)[2]) >= LEAST_TURN}
    # A calibrated forward camera has small angles too, so the other reading must make more sense.
    outward = {
        name
        for name in yaws
        if _outwardness(meant[name], poses) > max(_outwardness(poses[name], poses), 0.5)
    }
    rounded = {name for name in outward if _is_round(meant[name])}
    fits = {name: name_agreement(name, poses[name]) or 0 for name in yaws}
    named = {n for n in yaws if (name_agreement(n, meant[n]) or 0) > max(fits[n], 0.2)}
    if len(named) == 1:  # a front left camera may well look ahead
        named = {name for name in named if fits[name] < 0.5 or name in rounded}
    # The cameras of a stereo pair are also called left and right, and are never quite parallel.
    telling = {
        name
        for name in named | {name for name in rounded if not named_direction(name).any()}
        if named_direction(name)[0] < 0 or len(rounded) > 1 or not _has_twin(name, poses)
    }
    telling |= {name for name in outward if _fills_a_gap(name, meant[name], poses)}
    ring = len(outward) >= 3 and any(abs(yaws[name]) > BACKWARD for name in outward)
    return meant if ring or len(telling) > 1 else {name: meant[name] for name in telling}


def maybe_in_radians(name: str, poses: Mapping[str, Floats]) -> Floats | None:
    """The pose that may be meant, where only the look of the numbers speaks for it.

    A roll of exactly 0 was typed, and people type 15 degrees or 0.26 radians, not 0.26 degrees.
    """
    angles = np.array(aim(poses[name]))
    if abs(angles[0]) > 1e-9 or _has_twin(name, poses):
        return None
    if any(np.abs(aim(other)).max() > MOST_RADIANS for other in poses.values()):
        return None  # the rig's other angles are degrees
    as_meant = np.degrees(angles)
    is_round = _off(as_meant, 5) < 0.3 or (abs(angles[2]) < 1e-9 and 0 < angles[1] < 1)
    if np.abs(as_meant).max() < 2.5 or _off(angles, 0.5) < 1e-6 or not is_round:
        return None
    turned = aimed(*poses[name][:3, 3], *as_meant)
    return turned if oddness(name, turned, None) < SENSIBLE else None


def _off(angles: Floats, step: float) -> float:
    """How far the worst is from a multiple of `step`."""
    return float(np.abs(angles - step * np.round(angles / step)).max())


def _is_round(turned: Floats) -> bool:
    angles = np.array(aim(turned))
    return _off(angles[2:], 5) < 0.2 and _off(angles[:2], 1) < 0.3


def _outwardness(placed: Floats, poses: Mapping[str, Floats]) -> float:
    """The cosine between a camera's heading and the way to it from the middle of the rig."""
    away = placed[:2, 3] - np.mean([given[:2, 3] for given in poses.values()], axis=0)
    heading = placed[:2, 2]
    return float(away @ heading / (np.hypot(*away) * np.hypot(*heading) + 1e-12))


def _fills_a_gap(name: str, turned: Floats, poses: Mapping[str, Floats]) -> bool:
    """Whether the other cameras look all round, except this way."""
    others = np.array([aim(given)[2] for other, given in poses.items() if other != name])
    apart = np.abs((others - aim(turned)[2] + 180) % 360 - 180)
    has_front = (np.abs(others) < LEAST_TURN).any()
    return bool(
        has_front and (np.abs(others) >= LEAST_TURN).sum() >= 2 and apart.min() >= LEAST_TURN
    )


def _has_twin(name: str, poses: Mapping[str, Floats]) -> bool:
    """Whether another camera is just beside this one, and looks the same way."""
    own = poses[name]
    return any(
        (np.abs(given[:3, 3] - own[:3, 3]) < (0.05, WIDEST_STEREO, 0.05)).all()
        and given[:3, 2] @ own[:3, 2] > 0.99
        for other, given in poses.items()
        if other != name
    )


@dataclass(frozen=True)
class RigFinding:
    """A mistake, or with `sure` false, something unusual that may be meant.

    `kind` is a fixed word for programs (docs/rigs.md). `problem` is said of `cameras`.
    """

    kind: str
    cameras: tuple[str, ...]
    problem: str
    remedy: str
    sure: bool = True


def at_fault(found: Iterable[RigFinding]) -> set[str]:
    return {name for finding in found if finding.sure for name in finding.cameras}


def geometry_findings(rig: Rig) -> list[RigFinding]:
    """Each camera gets the likeliest cause of an odd pose, not every symptom of it."""
    found = [finding for camera in rig for finding in _lens_findings(camera)]
    poses = {camera.name: mount(camera).copy() for camera in rig}
    footprint = rig.footprint
    if footprint is not None and (length := _length(footprint)) > LONGEST_VEHICLE:
        found.append(
            RigFinding("units", (), f"the footprint is {length:g} m long", "Give it in metres.")
        )
        footprint, rig = None, Rig(replace(camera, footprint=None) for camera in rig)
    for name, (unit, sure) in _wrong_units(poses, footprint).items():
        height = poses[name][2, 3]
        problem = f"it is at a height of {height:.4g} m; if that is {unit}, it is at "
        problem += f"{height / UNITS[unit]:.3g} m"
        remedy = "Give every length in metres: divide millimetres by 1000, centimetres by 100."
        found.append(RigFinding("units", (name,), problem, remedy, sure))
        if sure:
            poses[name][:3, 3] /= UNITS[unit]
    typed = {c.name: poses[c.name] for c in rig if c.ego_from_camera is not None}
    mistakes, radians = find_mistakes(typed, footprint), in_radians(typed)
    found = [one for one in found if one.sure or one.cameras[0] not in mistakes]
    for camera in rig:
        name, placed = camera.name, poses[camera.name]
        if name in mistakes:
            mistake = mistakes[name]
            problem = f"{mistake.cause}. As given, it {describe(placed)}; "
            problem += f"put right, it {describe(mistake.undo(placed))}"
            if sum(other is mistake for other in mistakes.values()) == 1:
                problem += _or_else(name, placed, footprint, mistake.kind)
            found.append(RigFinding(mistake.kind, (name,), problem, mistake.remedy))
        elif name in radians:
            problem = "its angles are radians: read so, it " + describe(radians[name])
            found.append(RigFinding("radians", (name,), problem, _USE_DEGREES))
        elif symptom := _symptom(name, placed):
            more = _or_else(name, placed, footprint, symptom.kind) if name in typed else ""
            found.append(replace(symptom, problem=symptom.problem + more))
        elif name in typed and (meant := maybe_in_radians(name, typed)) is not None:
            problem = "its angles look like radians: read so, it " + describe(meant)
            found.append(RigFinding("radians", (name,), problem, _USE_DEGREES, sure=False))
        if name not in at_fault(found) and not probe_ground(camera, PROBES)[1].any():
            remedy = "Check its pitch (positive looks down), its mask and the rig's footprint."
            problem = f"it sees no ground. It {describe(placed)}"
            found.append(RigFinding("no_ground", (name,), problem, remedy))
    flagged = {name for one in found for name in one.cameras}
    for one, other in itertools.combinations(rig.names, 2):
        if not flagged & {one, other} and np.allclose(poses[one], poses[other], 0, 1e-9):
            remedy = "Unless they are parts of one image, give each its own pose."
            found.append(
                RigFinding("same_pose", (one, other), "they have the same pose", remedy, False)
            )
    return found


def describe(ego_from_camera: Floats) -> str:
    """Such as "is at (1.70, 0.00, 1.50) m and looks to the front, 10 degrees down"."""
    roll, pitch, yaw = aim(ego_from_camera)
    x, y, z = ego_from_camera[:3, 3].round(2) + 0.0
    place, way = f"is at ({x:.2f}, {y:.2f}, {z:.2f}) m", "down" if pitch > 0 else "up"
    if abs(pitch) > 80:
        return f"{place} and looks straight {way}"
    slope = f"{abs(pitch):.0f} degrees {way}" if abs(pitch) >= 1.5 else "level"
    heading = DIRECTIONS[round(yaw / 45) % 8]
    lean = ", upside down" if abs(roll) > 135 else ", on its side" if abs(roll) > 45 else ""
    return f"{place} and looks to the {heading}, {slope}{lean}"


def _or_else(name: str, placed: Floats, footprint: Footprint | None, kind: str) -> str:
    """One camera's numbers often fit several mistakes, and only its owner can tell which it is."""
    seen = [placed, *(mistake.undo(placed) for mistake in MISTAKES if mistake.kind == kind)]
    text = ""
    for mistake in MISTAKES:
        meant = mistake.undo(placed)
        is_new = not any(np.allclose(meant, other, 0, 0.02) for other in seen)
        if is_new and oddness(name, meant, footprint) < ORDINARY:
            seen.append(meant)
            text += f". Or else {mistake.cause}, and it {describe(meant)}"
    return text


def _symptom(name: str, placed: Floats) -> RigFinding | None:
    right, down, ahead, position = placed[:3].T
    roll, pitch, _ = aim(placed)

    def finding(kind: str, what: str, remedy: str, sure: bool = True) -> RigFinding:
        return RigFinding(kind, (name,), f"{what}. It {describe(placed)}", remedy, sure)

    if position[2] < LOWEST:
        remedy = "Measure heights up from the ground, not from a lidar, an IMU or an axle: add "
        remedy += "that origin's height to every camera's z."
        return finding("under_ground", "it is not above the ground", remedy)
    if pitch < -20 and abs(roll) < 45:
        return finding("pitch_sign", "it looks up", _NEGATE_PITCH)
    if name_agreement(name, placed) is not None:
        x, y = named_direction(name)
        against = (y * ahead[1] if y else x * ahead[0]) / np.hypot(*ahead[:2])
        if against < -0.5:
            remedy = "Check that the pose is this camera's, and that x is forward, y is left and "
            remedy += "a positive yaw turns left (in CARLA and Unreal, y and yaw go right)."
            return finding("wrong_way", "it faces away from where its name says", remedy)
    if down[2] > TILTED and abs(roll) > 135:
        remedy = "Unless its images are upside down too, add 180 to roll_deg."
        return finding("upside_down", "it is upside down", remedy, sure=False)
    if abs(right[2]) > 2 * TILTED:
        remedy = "Unless its images lie on their side too, check that the pose is of the optical "
        remedy += "frame (x right, y down, z forward), and is not inverted."
        return finding("on_its_side", "it lies on its side", remedy, sure=False)
    return None


def _length(footprint: Footprint) -> float:
    return float(np.ptp([footprint.x, footprint.y], axis=1).max())


def _wrong_units(
    poses: Mapping[str, Floats], footprint: Footprint | None
) -> dict[str, tuple[str, bool]]:
    """The unit of each camera that is too high, and whether a mast or a drone is ruled out."""
    heights = {name: abs(float(placed[2, 3])) for name, placed in poses.items()}
    ordinary = [height for height in heights.values() if 5 * LOWEST <= height <= HIGH]
    usual, limit = 1.0, TOO_HIGH
    if sizes := ordinary or (footprint and [_length(footprint) / 3]):
        usual = float(np.median(sizes))
        limit = max(min(limit, 25 * usual), HIGH)
    return {
        name: (min(UNITS, key=lambda u: abs(math.log(height / UNITS[u] / usual))), height > limit)
        for name, height in heights.items()
        if height > min(limit, UNUSUALLY_HIGH)
    }


def _lens_findings(camera: Camera) -> Iterator[RigFinding]:
    lens, name = camera.lens, (camera.name,)
    across, down = (2 * lens.cx + 1) / camera.width, (2 * lens.cy + 1) / camera.height
    # A crop moves the centre too, but seldom by the same factor both ways.
    if across > 0 and not 0.78 < across < 1.22 and abs(down / across - 1) < 0.15:
        size = f"{camera.width} x {camera.height}"
        problem = f"its lens is centred at ({lens.cx:.0f}, {lens.cy:.0f}), as for an image "
        problem += f"{across:.2g} times the size of its {size}"
        remedy = "Scale fx, fy, cx and cy with the image, or give the size it was calibrated at."
        yield RigFinding("lens_size", name, problem, remedy)
    elif (focal := max(lens.pixels_per_radian)) < max(camera.width, camera.height) / 20:
        problem = f"its focal length is {focal:.3g} pixels, in an image {camera.width} wide"
        remedy = "Give fx and fy in pixels: millimetres times image width over sensor width."
        yield RigFinding("focal_length", name, problem, remedy)
