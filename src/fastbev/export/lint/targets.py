"""What a graph can be exported for."""

import re
from typing import NamedTuple

from fastbev.errors import Error
from fastbev.geometry import checks


class Target(NamedTuple):
    name: str
    tensorrt: tuple[int, int]
    dla: bool = False

    @staticmethod
    def named(name: str) -> "Target":
        """`jetpack-6.2` may also be typed `JetPack 6.2` or `6.2`."""
        plain = str(name).strip().lower()
        plain = re.sub(r"^(jetpack|jp)?[-_ ]?(?=\d)", "jetpack-", plain)
        if plain not in TARGETS:
            raise Error(f"target is {checks.shown(name)}, expected one of {', '.join(TARGETS)}")
        return TARGETS[plain]

    @property
    def version(self) -> str:
        return "TensorRT {}.{}".format(*self.tensorrt)


TARGETS = {
    target.name: target
    for target in (
        Target("jetpack-5.1", (8, 5)),
        Target("jetpack-6.0", (8, 6)),
        Target("jetpack-6.2", (10, 3)),
        Target("jetpack-7.2", (10, 16)),
        Target("dla", (8, 5), dla=True),  # of JetPack 5.1 to 6.2, so of the oldest; 7.2 has none
    )
}
