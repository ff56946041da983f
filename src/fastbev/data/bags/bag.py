"""A bag after one pass over it, which finds every message that fastbev has a use for.

Images and point clouds stay where they are, and memory holds only where that is. Small messages are
copied to a temporary file, so that reading poses does not unpack every image again.
"""

import contextlib
import errno
import re
import shutil
import struct
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from fastbev import files
from fastbev.data.bags import container, messages
from fastbev.data.bags.container import Broken, Container, Message, Place, Reader, Topic
from fastbev.data.stream import Progress
from fastbev.errors import Error
from fastbev.geometry import plain_yaml

ROS1_MAGIC = b"#ROSBAG V2.0\n"
_ROS1_MESSAGE, _ROS1_CHUNK, _CHUNK_INFO, _CONNECTION = b"\2", b"\5", b"\6", b"\7"

MCAP_MAGIC = b"\x89MCAP0\r\n"
_FOOTER, _SCHEMA, _CHANNEL, _MCAP_MESSAGE, _MCAP_CHUNK = 2, 3, 4, 5, 6
_MESSAGE_HEADER_BYTES = 22

METADATA = "metadata.yaml"
MAX_METADATA_BYTES = 16 << 20
MAX_UNPACKING = 1000  # times a compressed file's own size

_ROS1_ENDINGS = (".bag", ".bag.active")
_ENDINGS = (*_ROS1_ENDINGS, ".mcap", ".db3", ".mcap.zstd", ".db3.zstd")
_SPARE_BYTES = 256 << 20

MAX_TOPICS = 10_000
MAX_SMALL_BYTES = 1 << 20  # of a camera_info, odometry or tf message

_LARGE = (*messages.PICTURES, messages.POINT_CLOUD)
_SMALL = (messages.CAMERA_INFO, messages.ODOMETRY, *messages.TRANSFORMS)
_INDEX_ENTRY = struct.Struct("=5q")  # stamp, part and place
_SMALL_HEADER = struct.Struct("=qII")  # recording time, topic and size


class Ros1File(container.Chunked):
    def scan_file(self, reader: Reader) -> Iterator[Message]:
        self._topics: dict[bytes, Topic] = {}
        self._indexed_chunks = 0
        reader.take(len(ROS1_MAGIC))
        header = _fields(reader.sized())
        if header.get(b"encryptor"):
            raise Error("it is encrypted: run `rosbag decrypt` on a copy")
        reader.sized()
        yield from self._records(reader, 0)
        chunks = _number(header[b"chunk_count"])
        if not _number(header[b"index_pos"]) or self._indexed_chunks < chunks:
            self.damage = "is cut short: it has no whole index"

    def unpack_chunk(self, reader: Reader) -> bytes:
        header = _fields(reader.sized())
        # A chunk's two sizes stay 0 until it is finished.
        stored, size = reader.number(4), _number(header[b"size"])
        cut = not 0 < stored <= reader.left
        if size > container.MAX_RECORD_BYTES:
            raise Broken
        method = header[b"compression"].decode(errors="replace")
        packed = reader.take(reader.left if cut else stored, container.MAX_RECORD_BYTES)
        records = container.unpack(method, packed, (size or container.MAX_RECORD_BYTES) + 1)
        if not cut and len(records) != size:
            self.damage = self.damage or "has a damaged chunk"
            return b""
        return records

    def _records(self, reader: Reader, chunk: int) -> Iterator[Message]:
        while reader.left:
            start = reader.file.tell()
            header = _fields(reader.sized())
            size, operation = reader.number(4), header[b"op"]
            end = reader.file.tell() + size
            if operation == _ROS1_CHUNK and not chunk:
                if header[b"compression"] != b"none":  # otherwise its records simply follow
                    reader.file.seek(start)
                    records = self.unpack_chunk(reader)
                    try:
                        yield from self._records(Reader(records), start)
                    except (Broken, KeyError):
                        self.damage = f"is cut short or damaged after byte {start}"
                continue
            reader.require(size)
            if operation == _CONNECTION:
                kind = _fields(reader.take(size))[b"type"]
                self._topics[header[b"conn"]] = container.topic_of(header[b"topic"], kind, b"ros1")
            elif operation == _ROS1_MESSAGE and header[b"conn"] in self._topics:
                time = _number(header[b"time"][:4]) * 10**9 + _number(header[b"time"][4:])
                yield reader.message(self._topics[header[b"conn"]], time, chunk, size)
            elif operation == _CHUNK_INFO:
                self._indexed_chunks += 1
            reader.file.seek(end)


def _fields(header: bytes) -> dict[bytes, bytes]:
    fields, at = {}, 0
    while at < len(header):
        end = at + 4 + _number(header[at : at + 4])
        name, equals, value = header[at + 4 : end].partition(b"=")
        if end > len(header) or not equals:
            raise Broken
        fields[name], at = value, end
    return fields


def _number(field: bytes) -> int:
    return int.from_bytes(field[:8], "little")


class McapFile(container.Chunked):
    def scan_file(self, reader: Reader) -> Iterator[Message]:
        self._kinds: dict[int, bytes] = {}
        self._topics: dict[int, Topic] = {}
        reader.take(len(MCAP_MAGIC))
        yield from self._records(reader, 0)

    def unpack_chunk(self, reader: Reader) -> bytes:
        reader.take(9)
        size, checksum, method, stored = _chunk_header(reader)
        cut = stored > reader.left
        if size > container.MAX_RECORD_BYTES and not cut:
            raise Broken
        records = reader.take(min(stored, reader.left), container.MAX_RECORD_BYTES)
        if method:
            records = container.unpack(method, records, container.MAX_RECORD_BYTES if cut else size)
        if not cut and (len(records) != size or checksum not in (0, zlib.crc32(records))):
            self.damage = self.damage or "has a damaged chunk"
            return b""
        return records

    def _records(self, reader: Reader, chunk: int) -> Iterator[Message]:
        while reader.left or not chunk:  # the file itself must end in a footer
            start = reader.file.tell()
            operation, size = reader.number(1), reader.number(8)
            if operation == _MCAP_CHUNK and not chunk:
                yield from self._chunk(reader, start)
                continue
            reader.require(size)
            if not operation:
                raise Broken
            if operation == _FOOTER and not chunk:
                reader.take(size)
                if reader.take(len(MCAP_MAGIC)) != MCAP_MAGIC:
                    raise Broken
                return
            if operation == _SCHEMA:
                key = reader.number(2)
                self._kinds[key] = reader.sized()
            elif operation == _CHANNEL:
                key, kind = reader.number(2), self._kinds.get(reader.number(2), b"")
                self._topics[key] = container.topic_of(reader.sized(), kind, reader.sized())
            elif operation == _MCAP_MESSAGE:
                key, _, time, _ = map(reader.number, (2, 4, 8, 8))
                if key in self._topics:
                    content = size - _MESSAGE_HEADER_BYTES
                    yield reader.message(self._topics[key], time, chunk, content)
            reader.file.seek(start + 9 + size)

    def _chunk(self, reader: Reader, start: int) -> Iterator[Message]:
        _, checksum, method, _ = _chunk_header(reader)
        if not method and not checksum:  # its records simply follow
            return
        reader.file.seek(start)
        records = self.unpack_chunk(reader)
        try:
            yield from self._records(Reader(records), start)
        except Broken:
            self.damage = "has a damaged chunk"


def _chunk_header(reader: Reader) -> tuple[int, int, str, int]:
    """The unpacked size, the checksum, the method and the stored size."""
    _, _, size, checksum = map(reader.number, (8, 8, 8, 4))
    return size, checksum, reader.sized().decode(errors="replace"), reader.number(8)


def is_bag(path: Path) -> bool:
    """Whether a path names a bag. By names alone: a bag file, or a folder of them."""
    alone = (path / METADATA).is_file() and len(list(path.iterdir())) == 1  # its files were lost
    return alone or bool(list_parts(path))


def list_parts(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.name.lower().endswith(_ENDINGS) else []
    found = {
        part
        for part in path.iterdir()
        if part.name.lower().endswith(_ENDINGS) and part.is_file() and part.name[0] != "."
    }
    # A file and its compressed copy are both there if the recorder stopped, or a player ran.
    copies = {part.with_name(f"{part.name}.zstd") for part in found}
    return sorted(found - copies)


def folder_damage(path: Path, parts: list[Path]) -> str | None:
    """What a ROS 2 folder's metadata.yaml shows to be missing. It is needed for nothing else."""
    if not path.is_dir() or all(part.name.lower().endswith(_ROS1_ENDINGS) for part in parts):
        return None
    if not (path / METADATA).exists():
        return f"{path} is cut short: it has no {METADATA}"
    try:
        text = "\n".join(files.read_text(path / METADATA, MAX_METADATA_BYTES).splitlines())
        # Only this list is parsed, as the rest grows with the number of topics.
        entry = re.search(r"^ *relative_file_paths:.*(\n *- .*)*", text, re.MULTILINE)
        listed = entry and plain_yaml.parse(entry[0])
    except Error:
        listed = None
    match listed:
        case {"relative_file_paths": [*names]} if names:
            present = {part.name.removesuffix(".zstd") for part in parts}
            for name in (Path(str(name)).name for name in names):
                if name.removesuffix(".zstd") not in present:
                    return f"{path} is incomplete: {name!r}, which {METADATA} lists, is missing"
            return None
    return f"{path / METADATA} is damaged: it lists no files"


def open_part(path: Path, scratch: Path) -> container.Container:
    """`scratch` is a free name, for a file that cannot be read where it is."""
    with open(path, "rb") as file:
        start = file.read(16)
    if start.startswith(container.ZSTD_MAGIC) and path != scratch:
        _unpack_file(path, scratch)
        return open_part(scratch, scratch)
    if start.startswith(container.SQLITE_MAGIC):
        from fastbev.data.bags import sqlite_file  # some builds of Python lack sqlite3

        return sqlite_file.open_database(path, scratch)
    if start.startswith(ROS1_MAGIC):
        return Ros1File(path)
    # A file that the recorder had only just begun reads as one that is cut short.
    if start.startswith(MCAP_MAGIC) or len(start) < 16 or not any(start):
        return McapFile(path)
    raise Error("it is not a ROS 1 bag of format 2.0, an MCAP file or an SQLite file")


def _unpack_file(path: Path, target: Path) -> None:
    zstd = container.zstd()
    room = shutil.disk_usage(target.parent).free - _SPARE_BYTES
    most = max(MAX_UNPACKING * path.stat().st_size, _SPARE_BYTES)
    with zstd.open(path) as source, open(target, "wb") as copy:
        try:
            while block := source.read1(1 << 20):
                copy.write(block)
                if copy.tell() > most:
                    raise Error(f"it unpacks to over {MAX_UNPACKING} times its size")
                if copy.tell() > room:
                    raise Error(f"{target.parents[1]} has no room to unpack it: set TMPDIR")
        except (EOFError, zstd.ZstdError):
            pass  # the copy is cut short, and says so


class Bag:
    def __init__(self, path: Path, progress: Progress | None = None) -> None:
        messages.require_rosbags()
        self.path = path
        self.topics: dict[Topic, int] = {}  # all that have a message, numbered
        self.lags: dict[Topic, int] = {}  # from an image's stamp to its recording, at the least
        self._containers: list[Container] = []
        self._indexes: dict[Topic, bytearray] = {}
        kept, place = contextlib.ExitStack(), Path(tempfile.gettempdir())
        self._scratch = kept.enter_context(files.scratch_folder(place))
        weakref.finalize(self, kept.close)
        found = list_parts(path) if path.is_dir() else [path]
        if not found:
            raise Error(f"{path} holds no .bag, .mcap or .db3 file")
        self._progress, self._part_count = progress, len(found)
        with files.writing(f"in {place} (TMPDIR)"), open(self._scratch / "small", "wb") as small:
            faults = [fault for part in found if (fault := self._scan(part, small))]
        fault = faults[0] if faults else folder_damage(path, found)
        if fault and not self.topics:
            raise Error(f"{fault}, and no message is readable")
        self.fault = fault
        self.damage = fault and f"{fault}; all that was readable has been used"

    def of_kind(self, *kinds: str) -> list[Topic]:
        return sorted(
            topic
            for topic in self.topics
            if topic.kind in kinds and topic.encoding in messages.ENCODINGS
        )

    def index(self, topic: Topic, as_recorded: bool = False) -> NDArray[np.int64]:
        """A row for each image or cloud, by default sorted by the first column, its stamp."""
        rows = np.frombuffer(self._indexes[topic], np.int64).reshape(-1, 5)
        in_order = as_recorded or (rows[1:, 0] >= rows[:-1, 0]).all()
        return rows if in_order else rows[np.argsort(rows[:, 0], kind="stable")]

    def load(self, topic: Topic, row: NDArray[np.int64]) -> Any:
        _, part, *place = row.tolist()
        try:
            return messages.decode(topic, self._containers[part].load(Place(*place)))
        except (OSError, Broken, KeyError):
            raise Error(f"{self.path} changed or went away while it was being read") from None

    def small_messages(self, *topics: Topic) -> Iterator[tuple[Topic, int, Any]]:
        """Each with its recording time, in the order of recording."""
        wanted = {self.topics[topic]: topic for topic in topics}
        with open(self._scratch / "small", "rb") as file:
            while header := file.read(_SMALL_HEADER.size):
                time, number, size = _SMALL_HEADER.unpack(header)
                data = file.read(size)
                if number in wanted:
                    # The last message before a cut may end in whatever the disk held.
                    with contextlib.suppress(*([Error] if self.damage else [])):
                        yield wanted[number], time, messages.decode(wanted[number], data)

    def _scan(self, part: Path, small: BinaryIO) -> str | None:
        try:
            self._passed(0)
            container = open_part(part, self._scratch / str(len(self._containers)))
            for message in container.scan():
                self._note(message, small)
                self._passed(container.share_before(message.place))
        except (Error, OSError) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            cause = getattr(error, "strerror", None) or error
            raise Error(f"cannot read {part}: {cause}") from None
        self._containers.append(container)
        return container.damage and f"{part} {container.damage}"

    def _passed(self, share_of_part: float) -> None:
        if self._progress is not None:
            self._progress((len(self._containers) + share_of_part) / self._part_count)

    def _note(self, message: Message, small: BinaryIO) -> None:
        topic = message.topic
        number = self.topics.setdefault(topic, len(self.topics))
        if number >= MAX_TOPICS:
            raise Error(f"it has more than {MAX_TOPICS} topics")
        if topic.encoding not in messages.ENCODINGS:
            return
        if topic.kind in _LARGE:
            stamp = messages.leading_stamp(message) or message.time_ns
            lag = message.time_ns - stamp
            self.lags[topic] = min(lag, self.lags.get(topic, lag))
            entry = (stamp, len(self._containers), *message.place)
            self._indexes.setdefault(topic, bytearray()).extend(_INDEX_ENTRY.pack(*entry))
        elif topic.kind in _SMALL:
            data = message.read(MAX_SMALL_BYTES)
            small.write(_SMALL_HEADER.pack(message.time_ns, number, len(data)) + data)


_latest: dict[object, Bag] = {}


def open_bag(path: Path, progress: Progress | None = None) -> Bag:
    """The last bag is kept, so asking it for images and then for poses costs one pass."""
    try:
        names = sorted(path.iterdir()) if path.is_dir() else [path]
        states = [(name, name.stat()) for name in names if name == path or name.is_file()]
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    version = tuple((name.absolute(), state.st_size, state.st_ctime_ns) for name, state in states)
    if (bag := _latest.get((path, version))) is None:
        _latest.clear()
        bag = _latest[path, version] = Bag(path, progress)
    return bag
