"""The pieces of a report's page."""

import re
from collections.abc import Sequence


def grid(rows: Sequence[Sequence[str]]) -> str:
    """A table of names and numbers, whose first row is the heading."""
    lines = [rows[0], ["---"] + ["---:"] * (len(rows[0]) - 1), *rows[1:]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def plain(text: str) -> str:
    """So that a name can never be markup."""
    return re.sub(r"([\\`*_\[\]<>|#&!~$@:])", r"\\\1", " ".join(text.split()))
