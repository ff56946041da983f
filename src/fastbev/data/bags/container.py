"""What the three kinds of bag file have in common.

Files are read from the front and their indexes ignored, so one cut short reads like a whole one.
"""

import functools
import io
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from fastbev.errors import Error

MAX_RECORD_BYTES = 512 << 20  # of a message, or a chunk of them, once unpacked
MAX_HEADER_BYTES = 16 << 20
SQLITE_MAGIC = b"SQLite format 3\0"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"

_CACHED_CHUNKS = 8
_STEP = 16 << 10  # of packed bytes fed at once: a fault loses no more than these


class Topic(NamedTuple):
    name: str
    kind: str  # the message type, such as sensor_msgs/Image
    encoding: str  # ros1, cdr, or one that is not read


class Place(NamedTuple):
    chunk: int  # where its packed chunk starts in the file, or 0 if it is in none
    offset: int
    size: int


class Message(NamedTuple):
    topic: Topic
    time_ns: int  # of recording
    place: Place
    read: Callable[[int], bytes]  # its first bytes, until the scan goes on


class Broken(Exception):
    """No more records can be found."""


class Container(ABC):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.damage: str | None = None  # known once `scan` has ended
        self._bytes, self._passed = max(path.stat().st_size, 1), 0

    def share_before(self, place: Place) -> float:
        """How far the scan has come, if it is asked at each message."""
        self._passed += place.size
        return min(self._passed / self._bytes, 1)

    @abstractmethod
    def scan(self) -> Iterator[Message]: ...

    @abstractmethod
    def load(self, place: Place) -> bytes: ...


class Chunked(Container):
    """A file of records, some of which are packed runs of other records."""

    def share_before(self, place: Place) -> float:
        return (place.chunk or place.offset) / self._bytes

    def scan(self) -> Iterator[Message]:
        with open(self.path, "rb") as file:
            try:
                yield from self.scan_file(Reader(file))
            except (Broken, KeyError):  # the latter for a header that lacks a field
                self.damage = f"is cut short or damaged at byte {file.tell()}"

    def load(self, place: Place) -> bytes:
        if place.chunk:
            return _cached_chunk(self, place.chunk)[place.offset : place.offset + place.size]
        with open(self.path, "rb") as file:
            file.seek(place.offset)
            return file.read(place.size)

    @abstractmethod
    def scan_file(self, reader: "Reader") -> Iterator[Message]: ...

    @abstractmethod
    def unpack_chunk(self, reader: "Reader") -> bytes:
        """What can be unpacked of the chunk that starts here. The reader ends up after it."""


class Reader:
    """Reads that raise Broken, and never allocate what a damaged length asks for."""

    def __init__(self, source: BinaryIO | bytes) -> None:
        self.file = io.BytesIO(source) if isinstance(source, bytes) else source
        self.size = self.file.seek(0, io.SEEK_END)
        self.file.seek(0)

    @property
    def left(self) -> int:
        return self.size - self.file.tell()

    def require(self, size: int, limit: int = sys.maxsize) -> None:
        if not 0 <= size <= min(self.left, limit):
            raise Broken

    def take(self, size: int, limit: int = MAX_HEADER_BYTES) -> bytes:
        self.require(size, limit)
        return self.file.read(size)

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def sized(self) -> bytes:
        return self.take(self.number(4))

    def message(self, topic: Topic, time_ns: int, chunk: int, size: int) -> Message:
        """The message whose bytes start here."""
        self.require(size, MAX_RECORD_BYTES)
        if time_ns >> 63:
            raise Broken
        place = Place(chunk, self.file.tell(), size)

        def read(most: int) -> bytes:
            self.file.seek(place.offset)
            return self.file.read(min(most, size))

        return Message(topic, time_ns, place, read)


def topic_of(name: bytes, kind: bytes, encoding: bytes) -> Topic:
    texts = (text.decode(errors="replace") for text in (name, kind, encoding))
    shown = ["".join(c if c.isprintable() else "?" for c in text[:256]) for text in texts]
    return Topic(shown[0], shown[1].replace("/msg/", "/"), shown[2])


def zstd() -> Any:
    """The module that rosbags installs until Python has its own."""
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd


def unpack(method: str, packed: bytes, most: int) -> bytes:
    """Up to `most` bytes of as much as can be unpacked."""
    import bz2

    import lz4.frame  # type: ignore[import-untyped]

    makers = {
        "bz2": bz2.BZ2Decompressor,
        "lz4": lz4.frame.LZ4FrameDecompressor,
        "zstd": zstd().ZstdDecompressor,
    }
    if method not in makers:
        raise Error(f"it is compressed with {method[:32]!r}, expected bz2, lz4 or zstd")
    unpacker, result = makers[method](), bytearray()
    try:
        for start in range(0, len(packed), _STEP):
            piece = packed[start : start + _STEP]
            while len(result) < most and not unpacker.eof:
                wanted = min(most - len(result), 1 << 20)  # lz4 allocates all that it is allowed
                result += (got := unpacker.decompress(piece, wanted))
                piece = b""
                if len(got) < wanted:
                    break
    except (OSError, RuntimeError, zstd().ZstdError):
        pass  # the caller finds it short
    return bytes(result)


@functools.lru_cache(_CACHED_CHUNKS)
def _cached_chunk(container: Chunked, start: int) -> bytes:
    with open(container.path, "rb") as file:
        reader = Reader(file)
        file.seek(start)
        return container.unpack_chunk(reader)
