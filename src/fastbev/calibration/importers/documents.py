"""YAML, JSON and OpenCV's files as one tree of text, whose keys are found in any letter case."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from fastbev.calibration.importers import file_storage
from fastbev.calibration.spreadsheets import NUMBER
from fastbev.errors import Error
from fastbev.geometry import checks, plain_yaml
from fastbev.geometry.checks import MAX_SIDE, Floats

MAX_DOCUMENT_CHARACTERS = 256 << 10


class Item:
    """A value, and the keys that lead to it."""

    def __init__(self, value: object, place: str = "") -> None:
        self.value, self.place = value, place

    def entries(self) -> Iterator[tuple[str, "Item"]]:
        for key, value in self.value.items() if isinstance(self.value, dict) else ():
            yield key, Item(value, self._place_of(key))

    def items(self) -> list["Item"]:
        values = self.value if isinstance(self.value, list) else []
        return [Item(value, f"{self.place}[{index}]") for index, value in enumerate(values)]

    def get(self, *keys: str) -> "Item | None":
        """The entry under any of these spellings of one key."""
        wanted = [key.lower() for key in keys]
        found = [node for key, node in self.entries() if key.lower() in wanted]
        for other in found[1:]:
            if other.value != found[0].value:
                raise Error(f"{found[0].place} and {other.place} differ: keep one")
        return found[0] if found else None

    def need(self, *keys: str) -> "Item":
        if node := self.get(*keys):
            return node
        raise Error(f"missing key {self._place_of(keys[0])!r}")

    def __contains__(self, key: str) -> bool:
        return any(each.lower() == key.lower() for each, _ in self.entries())

    def keys_like(self, pattern: str) -> list[str]:
        return [key for key, _ in self.entries() if re.fullmatch(pattern, key, re.IGNORECASE)]

    def text(self, *keys: str) -> str:
        """Empty where there is none."""
        node = self.get(*keys)
        return node.value.strip() if node and isinstance(node.value, str) else ""

    def one_of(self, key: str, choices: Collection[str]) -> str:
        """The choice that its text is, in any letter case."""
        value = self.text(key)
        for choice in choices:
            if choice.lower() == value.lower():
                return choice
        found = checks.shown(value) if value else "missing"
        raise Error(f"{self._place_of(key)} is {found}, expected one of {', '.join(choices)}")

    def number(self, key: str, default: float | None = None) -> float:
        if default is not None and key not in self:
            return default
        return float(self.need(key).numbers(1)[0])

    def pick(self, *keys: str) -> list[float]:
        return [self.number(key) for key in keys]

    def numbers(self, *counts: int) -> Floats:
        """A number, a list, rows, or a matrix of `rows`, `cols` and `data`, made flat."""
        if isinstance(self.value, dict):
            values = self.need("data").numbers()
            if "rows" in self and "cols" in self and self.text("dt")[:1] in "dfi":
                rows, columns = self.pick("rows", "cols")
                if len(values) != rows * columns:
                    shape = f"{rows:g} x {columns:g}"
                    raise Error(f"{self.place} is {shape}, but has {len(values)} values")
        else:
            values = np.array([self._float(word) for word in _words(self.value)])
        if counts and len(values) not in counts:
            expected = " or ".join(map(str, counts))
            raise Error(f"{self.place} has {len(values)} values, expected {expected}")
        return checks.finite(self.place, values, values.shape)

    def matrix(self, rows: int, columns: int) -> Floats:
        return self.numbers(rows * columns).reshape(rows, columns)

    def size(self, width: str, height: str) -> tuple[int, int]:
        return as_size(f"{width} and {height}", self.number(width), self.number(height))

    def as_size(self) -> tuple[int, int]:
        return as_size(self.place, *self.numbers(2))

    def _place_of(self, key: str) -> str:
        return f"{self.place}.{key}" if self.place else key

    def _float(self, word: object) -> float:
        if not (isinstance(word, str) and NUMBER.fullmatch(word)):
            value = "an empty value" if word is None else checks.shown(word)
            raise Error(f"{self.place} holds {value}, expected a number")
        return float(word)


def as_size(name: str, width: float, height: float) -> tuple[int, int]:
    if not all(side == round(side) and 1 <= side <= MAX_SIDE for side in (width, height)):
        raise Error(f"{name}: {width:g} x {height:g}, expected whole numbers from 1 to {MAX_SIDE}")
    return round(width), round(height)


def parse(text: str, path: Path) -> Item:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if file_storage.recognises(text):
        try:
            tree = file_storage.parse(text)
        except ValueError as error:
            if text.lstrip().startswith("<") or len(text) > MAX_DOCUMENT_CHARACTERS:
                raise Error(f"OpenCV cannot read it: {error}") from None
            # Typed by hand, or by another program: YAML and JSON allow much that OpenCV does not.
            text = text.replace("%YAML", "#", 1)
        else:
            return Item(_json(tree))
    if re.match(r"\s*(#.*\s*)?\[image\]", text):
        raise Error("it is ROS's older text form: give the ost.yaml that is written beside it")
    text = re.sub(r"A message was lost!!!(\n\ttotal count.*)*", "", text)  # `ros2 topic echo`
    if header := re.search(r"(?mi)^header:", text):  # a topic's messages, with --- after each
        text = text[: header.end()] + text[header.end() :].partition("\n---")[0]
    require_short(text)
    start, suffix = text.lstrip()[:1], path.suffix.lower()
    if not start:
        raise Error("it is empty")
    if suffix == ".json" or (start in "{[" and suffix not in (".yaml", ".yml")):
        return Item(_json(text))
    return Item(plain_yaml.parse(text))


def require_short(text: str) -> None:
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise Error(f"it is longer than the limit of {MAX_DOCUMENT_CHARACTERS} characters")


def _words(value: object) -> Iterator[object]:
    if isinstance(value, list):
        for item in value:
            yield from _words(item)
    else:
        yield from value.split() if isinstance(value, str) else [value]


def unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    entries: dict[str, object] = {}
    for key, value in pairs:
        if key in entries:
            raise Error(f"{checks.shown(key)} is given twice")
        entries[key] = value
    return entries


def _json(text: str) -> object:
    def require_shallow(value: object, depth: int) -> None:
        if depth > plain_yaml.MAX_DEPTH:
            raise RecursionError
        children = list(value.values()) if isinstance(value, dict) else value
        for child in children if isinstance(children, list) else ():
            require_shallow(child, depth + 1)

    try:
        tree = json.loads(text, parse_float=str, parse_int=str, object_pairs_hook=unique)
        require_shallow(tree, 0)
        return tree
    except RecursionError:
        raise Error(f"nested more than {plain_yaml.MAX_DEPTH} levels deep") from None
    except json.JSONDecodeError as error:
        raise Error(f"line {error.lineno}: not valid JSON: {error.msg}") from None
