"""The tree of frames that /tf and /tf_static describe, and where the vehicle was."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastbev.data.bags import messages
from fastbev.data.bags.bag import Bag, open_bag
from fastbev.data.bags.container import Topic
from fastbev.data.stream import Poses
from fastbev.errors import Error
from fastbev.geometry import checks, poses
from fastbev.geometry.checks import Floats

MAX_FRAMES = 10_000
STILL = 1e-4  # metres, or of a quaternion: a link that changes by less is fixed

Values = tuple[float, ...]  # x, y, z and the quaternion's w, x, y, z

_BASES = ("base_link", "base_footprint")  # ROS's names for the vehicle itself


@dataclass
class TfLink:
    parent: str
    values: Values
    static: bool
    moves: bool = False
    rival: str | None = None  # another parent


class Tree:
    def __init__(self, bag: Bag) -> None:
        self._bag = bag
        self.links: dict[str, TfLink] = {}  # by child
        for static, _, parent, child, values in self._samples():
            link = self.links.setdefault(child, TfLink(parent, values, static))
            if static and link.static:  # the last one stands, as in tf2
                link.parent, link.values = parent, values
            elif parent != link.parent:
                link.rival = parent
            elif not link.moves and values != link.values:
                link.moves = not _alike(values, link.values)
            if len(self.links) > MAX_FRAMES:
                raise Error(f"{bag.path} has more than {MAX_FRAMES} tf frames")

    @property
    def frames(self) -> tuple[str, ...]:
        return tuple(sorted({*self.links, *(link.parent for link in self.links.values())}))

    def route(self, a: str, b: str) -> tuple[list[str], list[str]]:
        """The children of the links from each frame up to where the two meet."""
        if a == b:
            return [], []
        if not self.links:
            raise Error(f"{self._bag.path} has no /tf or /tf_static to place {b!r} in {a!r}")
        for frame in (a, b):
            if frame not in self.frames:
                raise Error(f"tf has no frame {frame!r}; it has {', '.join(self.frames[:40])}")
        above_a, above_b = self._ancestors(a), self._ancestors(b)
        if above_a[-1] != above_b[-1]:
            raise Error(
                f"tf does not join {b!r} to {a!r}: one hangs from {above_b[-1]!r} and the other "
                f"from {above_a[-1]!r}"
            )
        shared = set(above_a) & set(above_b)
        from_a, from_b = ([f for f in above if f not in shared] for above in (above_a, above_b))
        for child in (*from_a, *from_b):
            if (link := self.links[child]).rival is not None:
                raise Error(f"tf gives {child!r} two parents, {link.parent!r} and {link.rival!r}")
        return from_a, from_b

    def fixed(self, a: str, b: str) -> Floats:
        """`a_from_b`, of frames that never move against each other."""
        from_a, from_b = self.route(a, b)
        for child in (*from_a, *from_b):
            if (link := self.links[child]).moves:
                raise Error(
                    f"{b!r} is not fixed to {a!r}: in tf {child!r} moves in {link.parent!r}"
                )
        return self._along(from_a, from_b, {})

    def track(self, a: str, b: str) -> Iterator[tuple[int, Floats]]:
        """`a_from_b` whenever the moving link nearest `b` is published.

        Others that move, such as a localiser's corrections, keep their latest value.
        """
        from_a, from_b = self.route(a, b)
        moving = [child for child in (*from_b, *reversed(from_a)) if self.links[child].moves]
        leader = (moving or [c for c in (*from_b, *from_a) if not self.links[c].static])[:1]
        latest: dict[str, Values] = {}
        for _, stamp, _, child, values in self._samples():
            if child in moving:
                latest[child] = values
            if child in leader:
                yield stamp, self._along(from_a, from_b, latest)

    def _along(self, from_a: list[str], from_b: list[str], latest: dict[str, Values]) -> Floats:
        def top_from(children: list[str]) -> Floats:
            result = np.eye(4)
            for child in children:
                with checks.about(f"tf of {child!r}"):
                    result = matrix(latest.get(child, self.links[child].values)) @ result
            return result

        return poses.inverse(top_from(from_a)) @ top_from(from_b) if from_a else top_from(from_b)

    def _ancestors(self, frame: str) -> list[str]:
        chain = [frame]
        while chain[-1] in self.links:
            chain.append(self.links[chain[-1]].parent)
            if len(chain) > len(self.links) + 1:
                raise Error(f"tf has a loop through {chain[-1]!r}")
        return chain

    def _samples(self) -> Iterator[tuple[bool, int, str, str, Values]]:
        topics = self._bag.of_kind(*messages.TRANSFORMS)
        for topic, time, message in self._bag.small_messages(*topics):
            for one in message.transforms:
                yield (
                    topic.name.endswith("tf_static"),
                    messages.stamp_ns(one.header, time),
                    messages.frame_name(one.header.frame_id),
                    messages.frame_name(one.child_frame_id),
                    values_of(one.transform.translation, one.transform.rotation),
                )


def values_of(position: Any, turn: Any) -> Values:
    return position.x, position.y, position.z, turn.w, turn.x, turn.y, turn.z


def matrix(values: Values) -> Floats:
    """Launch files give quaternions to two digits, and tf2 takes them, so this does too."""
    quaternion = checks.finite("the quaternion", values[3:], (4,))
    length = np.linalg.norm(quaternion)
    scale = length if abs(length - 1) < 0.02 else 1.0
    return poses.pose(values[:3], quaternion_wxyz=quaternion / scale)


def _alike(one: Values, other: Values) -> bool:
    negated = (*other[:3], *(-value for value in other[3:]))  # the same rotation
    return any(
        all(abs(a - b) <= STILL for a, b in zip(one, form, strict=True))
        for form in (other, negated)
    )


def odometry(path: Path, topic: str | None = None) -> Callable[[], Poses] | None:
    """A source of `world_from_ego`, or None if the bag has none.

    `topic` is TOPIC, TOPIC:BASE_FRAME, or WORLD_FRAME:BASE_FRAME to use tf. It may be left out if
    there is one source, and that follows base_link or base_footprint.
    """
    bag = open_bag(path)
    topics = {found.name.lstrip("/"): found for found in bag.of_kind(messages.ODOMETRY)}
    if topic is None and (topic := _only_source(bag, list(topics.values()))) is None:
        return None
    source, _, base = (part.lstrip("/") for part in topic.partition(":"))
    if source in topics:
        chosen = topics[source]
        child_from_ego = Tree(bag).fixed(_child(bag, chosen), base) if base else np.eye(4)
        return lambda: _rising(_from_odometry(bag, chosen, child_from_ego))
    if not base:
        listed = ", ".join(found.name for found in topics.values()) or "none"
        raise Error(
            f"{path} has no odometry topic {topic!r} (it has {listed}): name one, or two tf "
            "frames as WORLD:BASE"
        )
    tree = Tree(bag)
    if next(tree.track(source, base), None) is None:
        raise Error(f"tf holds {base!r} fixed in {source!r}, so it says nothing of motion")
    return lambda: _rising(tree.track(source, base))


def _only_source(bag: Bag, topics: list[Topic]) -> str | None:
    sources = {topic.name: _child(bag, topic) for topic in topics}
    if not sources:
        links = Tree(bag).links
        sources = {
            f"{links[base].parent}:{base}": base
            for base in _BASES
            if base in links and not links[base].static and links[base].parent not in _BASES
        }
    if len(sources) > 1:
        raise Error(f"{bag.path} has the odometry {', '.join(sources)}: choose with --odometry")
    for name, child in sources.items():
        if child not in _BASES:
            raise Error(
                f"{name} follows the frame {child!r}: give --odometry {name}:FRAME with the frame "
                f"of the rig, or --odometry {name} if that is it"
            )
        return name
    return None


def _child(bag: Bag, topic: Topic) -> str:
    children = (message.child_frame_id for *_, message in bag.small_messages(topic))
    return messages.frame_name(next(children, ""))


def _from_odometry(bag: Bag, topic: Topic, child_from_ego: Floats) -> Poses:
    for _, time, message in bag.small_messages(topic):
        pose = message.pose.pose
        with checks.about(topic.name):
            world_from_child = matrix(values_of(pose.position, pose.orientation))
        yield messages.stamp_ns(message.header, time), world_from_child @ child_from_ego


def _rising(poses: Poses) -> Poses:
    """Without those that came late or twice."""
    last = None
    for stamp, pose in poses:
        if last is None or stamp > last:
            last = stamp
            yield stamp, pose
