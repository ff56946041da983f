"""What a check has to say about a rig."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """A mistake, or with `sure` false, something unusual that may be meant.

    `kind` is a fixed word for programs (docs/rig-check.md). `problem` is said of `cameras`.
    """

    kind: str
    cameras: tuple[str, ...]
    problem: str
    remedy: str
    sure: bool = True
