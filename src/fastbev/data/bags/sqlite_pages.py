"""The rows that are left in a damaged SQLite file.

SQLite finds rows through pages that it wrote after them, so it may find none in a file that was
cut short. This looks at every page instead, and knows a topic or a message by its columns.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from fastbev.data.bags import container
from fastbev.data.bags.container import MAX_RECORD_BYTES, Broken, Message, Place, Reader

_TABLE_LEAF = 13
_INTEGER_BYTES = (0, 1, 2, 3, 4, 6, 8, 8, 0, 0)  # by column type; 8 and 9 are the numbers 0 and 1
_BLOB, _TEXT = 12, 13
_NAME_BYTES = 4096  # of a row, enough to hold a topic's name, type and format


class _Row(NamedTuple):
    start: int
    key: int
    types: list[int]
    body: bytes  # the start of the columns' values
    header_bytes: int


class SalvagedPages(container.Container):
    def scan(self) -> Iterator[Message]:
        self.damage = "is cut short or damaged"
        with open(self.path, "rb") as file, contextlib.suppress(Broken):
            pages, topics = _Pages(file), {}
            for row in pages.rows():
                if len(row.types) >= 4 and all(t >= _TEXT and t % 2 for t in row.types[1:4]):
                    name, kind, encoding = _values(row)[1:4]
                    if b"/msg/" in kind:
                        topics[row.key] = container.topic(name, kind, encoding)
            for row in pages.rows():
                match row.types:
                    case [0, one, other, data] if max(one, other) < 10 and data >= _BLOB:
                        key, time = map(_integer, (one, other), _values(row)[1:3])
                        skipped = row.header_bytes + _length(one) + _length(other)
                        place = Place(row.start, skipped, _length(data))
                        if key in topics and pages.is_whole(row.start):
                            yield Message(topics[key], time, place, partial(pages.read, place))

    def load(self, place: Place) -> bytes:
        with open(self.path, "rb") as file:
            return _Pages(file).read(place, place.size)


def ends_on_a_page(path: Path) -> bool:
    with open(path, "rb") as file, contextlib.suppress(Broken):
        pages = _Pages(file)
        return pages.reader.size % pages.size == 0
    return False


class _Pages:
    def __init__(self, file: BinaryIO) -> None:
        self.reader = Reader(file)
        size = self._number(16, 2)
        self.size = 65536 if size == 1 else size
        self.usable = self.size - self._number(20, 1)
        if self.usable < 480:
            raise Broken

    def rows(self) -> Iterator[_Row]:
        for page in range(self.size, self.reader.size - self.size + 1, self.size):
            if self._number(page, 1) != _TABLE_LEAF:
                continue
            for cell in range(min(self._number(page + 3, 2), self.size // 8)):
                with contextlib.suppress(Broken):
                    yield self._row(page + self._number(page + 8 + 2 * cell, 2))

    def is_whole(self, start: int) -> bool:
        with contextlib.suppress(Broken):
            return all(at + size <= self.reader.size for at, size in self._pieces(start))
        return False

    def read(self, place: Place, most: int) -> bytes:
        """Here a place is a row's start, and a part of its payload."""
        end = place.offset + min(most, place.size)
        payload = bytearray()
        for at, size in self._pieces(place.chunk):
            payload += self._bytes(at, size)
            if len(payload) >= end:
                break
        return bytes(payload[place.offset : end])

    def _row(self, start: int) -> _Row:
        cell = self._bytes(start, 18)
        key, _ = _varint(cell, _varint(cell, 0)[1])
        payload = self.read(Place(start, 0, _NAME_BYTES), _NAME_BYTES)
        header_bytes, at = _varint(payload, 0)
        types = []
        while at < header_bytes:
            kind, at = _varint(payload, at)
            types.append(kind)
        return _Row(start, key, types, payload[at:], at)

    def _pieces(self, start: int) -> Iterator[tuple[int, int]]:
        """Where a row's payload lies: some in its page, and the rest in a chain of others."""
        cell = self._bytes(start, 18)
        left, at = _varint(cell, 0)
        at = start + _varint(cell, at)[1]
        if left > min(MAX_RECORD_BYTES, self.reader.size):
            raise Broken
        size, most, least = left, self.usable - 35, (self.usable - 12) * 32 // 255 - 23
        if left > most:
            size = least + (left - least) % (self.usable - 4)
            size = size if size <= most else least
        yield at, size
        link = at + size
        while left := left - size:
            link = (self._number(link, 4) - 1) * self.size
            if link <= 0:
                raise Broken
            size = min(left, self.usable - 4)
            yield link + 4, size

    def _bytes(self, at: int, most: int) -> bytes:
        self.reader.file.seek(at)
        return self.reader.file.read(most)

    def _number(self, at: int, size: int) -> int:
        self.reader.file.seek(at)
        return int.from_bytes(self.reader.take(size), "big")


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends. The nine-byte form is for numbers that no bag has."""
    value = 0
    for end, byte in enumerate(data[at : at + 8], at + 1):
        value = value << 7 | byte & 127
        if byte < 128:
            return value, end
    raise Broken


def _length(kind: int) -> int:
    return _INTEGER_BYTES[kind] if kind < 10 else max(kind - _BLOB, 0) // 2


def _values(row: _Row) -> list[bytes]:
    values, at = [], 0
    for length in map(_length, row.types):
        values.append(row.body[at : at + length])
        at += length
    return values


def _integer(kind: int, value: bytes) -> int:
    return 1 if kind == 9 else int.from_bytes(value, "big", signed=True)
