"""The points file: pixels and where they are on the ground. docs/rig-fit.md describes it."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastbev import files
from fastbev.errors import Error
from fastbev.geometry import checks

MAX_FILE_BYTES = 1 << 20
COLUMNS = ("camera", "u", "v", "x", "y")

_SEPARATORS = ",;\t "
_HEADER_LINES = 50
_TITLE = re.compile(r"(camera|[uvxyz])(?:\s*[(\[](.*)[)\]]|[\s_]+(mm|cm|m|px))?")
_UNITS = {"u": "px", "v": "px", "x": "m", "y": "m"}
_SPELLED = {"px": ("pixel", "pixels"), "m": ("metre", "metres", "meter", "meters")}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


class GroundPoints(NamedTuple):
    """One camera's `pixels` (N, 2), which show the ground at `points` (N, 2) in metres."""

    pixels: ArrayLike
    points: ArrayLike
    labels: Sequence[str] | None = None  # for messages


def read_points(path: files.PathLike, names: Sequence[str]) -> dict[str, GroundPoints]:
    """The points of each of the cameras `names` that has some."""
    # Excel's plain CSV has a local encoding, which shows only in notes and in names that then miss.
    text = files.decoded(files.read_bytes(path, MAX_FILE_BYTES), errors="replace")
    found: dict[str, dict[str, list[float]]] = {}
    with checks.about(str(path)):
        start, separator, titles = _header(text)
        for line, cells in _rows(text, separator):
            if line > start and cells[: len(titles)] != titles:
                with checks.about(f"line {line}"):
                    name, values = _point(cells, titles, separator, names)
                found.setdefault(name, {})[f"line {line}"] = values
        if not found:
            raise Error("there are no points below the header")
    tables = {name: np.array([*rows.values()]) for name, rows in found.items()}
    return {name: GroundPoints(t[:, :2], t[:, 2:], [*found[name]]) for name, t in tables.items()}


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is neither empty nor a comment, with the line that it ends on."""
    lines = ("\n" if re.match(r'\s*"?#', line) else line for line in io.StringIO(text, None))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise Error(f"line {reader.line_num}: {error}") from None


def _header(text: str) -> tuple[int, str, list[str]]:
    """Its line, the separator and its cells. A title may come before it."""
    for separator in _SEPARATORS:
        for line, cells in _rows(text, separator):
            if line > _HEADER_LINES:
                break
            columns = [_column(cell) for cell in cells]
            if not set(COLUMNS) <= {name for name, _ in columns}:
                continue
            for cell, (name, unit) in zip(cells, columns, strict=True):
                expected = _UNITS.get(name)
                if unit and expected and unit not in (expected, *_SPELLED[expected]):
                    raise Error(f"line {line}: column {checks.shown(cell)} must be in {expected}")
                if name and [other for other, _ in columns].count(name) > 1:
                    raise Error(f"line {line}: two columns are named {name}")
            return line, separator, cells
    raise Error(f"no line names the columns, expected a header such as {','.join(COLUMNS)}")


def _column(title: str) -> tuple[str, str]:
    """The name and the unit, or nothing for a column of the user's own."""
    match = _TITLE.fullmatch(title.lower())
    return (match[1], (match[2] or match[3] or "").strip()) if match else ("", "")


def _point(
    cells: list[str], titles: list[str], separator: str, names: Sequence[str]
) -> tuple[str, list[float]]:
    if len(cells) > len(titles):
        hint = ": write decimals with a point" * (separator == ",")
        raise Error(f"there are {len(cells)} values for {len(titles)} columns{hint}")
    row = {_column(title)[0]: cell for title, cell in zip(titles, cells, strict=False)}
    for name in COLUMNS:
        if not row.get(name):
            raise Error(f"{name} is missing")
    if row.get("z") and _number("z", row["z"]):
        raise Error(f"z is {row['z']}, but the points must lie on the ground")
    return _camera(row["camera"], names), [_number(name, row[name]) for name in COLUMNS[1:]]


def _camera(cell: str, names: Sequence[str]) -> str:
    alike = [cell] if cell in names else [n for n in names if n.casefold() == cell.casefold()]
    if len(alike) != 1:
        raise Error(f"the rig has no camera {checks.shown(cell)}; it has {', '.join(names)}")
    return alike[0]


def _number(name: str, cell: str) -> float:
    if name in "uv" and re.fullmatch(r"[1-9]\d?,\d{3}", cell):
        raise Error(f"{name} is {cell}, where the comma may mark thousands or decimals: drop it")
    plain = cell.replace("\N{MINUS SIGN}", "-").replace(",", ".")
    if not (_NUMBER.fullmatch(plain) and math.isfinite(float(plain))):
        raise Error(f"{name} is {checks.shown(cell)}, expected a plain number")
    return float(plain)
