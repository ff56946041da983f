"""CSV as people and spreadsheets save it: any separator, a title above, and decimal commas."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fastbev.errors import Error
from fastbev.geometry import checks

_SEPARATORS = ",;\t "
_HEADER_LINES = 50
NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")


class CsvHeader(NamedTuple):
    line: int
    separator: str
    titles: list[str]


def find_header(text: str, fits: Callable[[list[str]], bool]) -> CsvHeader | None:
    for separator in _SEPARATORS:
        for line, cells in _rows(text, separator):
            if line > _HEADER_LINES:
                break
            if fits(cells):
                return CsvHeader(line, separator, cells)
    return None


def rows_below(text: str, header: CsvHeader) -> Iterator[tuple[int, list[str]]]:
    """Each with its line. A repeated header is passed over, and empty cells at the end are cut."""
    count = len(header.titles)
    for line, cells in _rows(text, header.separator):
        if line > header.line and cells[:count] != header.titles:
            if len(cells) > count:
                hint = ": write decimals with a point" * (header.separator == ",")
                raise Error(f"line {line}: there are {len(cells)} values for {count} columns{hint}")
            yield line, cells


def number(name: str, cell: str, pixels: bool = False) -> float:
    """Only `pixels` run into thousands."""
    if pixels and re.fullmatch(r"[1-9]\d?,\d{3}", cell):
        raise Error(f"{name} is {cell}, where the comma may mark thousands or decimals: drop it")
    plain = cell.replace("\N{MINUS SIGN}", "-").replace(",", ".")
    if not (NUMBER.fullmatch(plain) and math.isfinite(float(plain))):
        raise Error(f"{name} is {checks.shown(cell)}, expected a plain number")
    return float(plain)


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
