"""The records of a ROS 1 bag, format 2.0."""

from collections.abc import Iterator
from pathlib import Path

from fastbev.data.bags import container
from fastbev.data.bags.container import MAX_RECORD_BYTES, Broken, Message, Reader, Topic
from fastbev.errors import Error

MAGIC = b"#ROSBAG V2.0\n"
_MESSAGE, _CHUNK, _CHUNK_INFO, _CONNECTION = b"\2", b"\5", b"\6", b"\7"


class Ros1File(container.Chunked):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._topics: dict[bytes, Topic] = {}
        self._indexed_chunks = 0

    def scan(self) -> Iterator[Message]:
        with open(self.path, "rb") as file:
            reader = Reader(file)
            try:
                reader.take(len(MAGIC))
                header = _fields(reader.sized())
                if header.get(b"encryptor"):
                    raise Error("it is encrypted: run `rosbag decrypt` on a copy")
                reader.sized()
                yield from self._records(reader, 0)
                chunks = _number(header[b"chunk_count"])
                if not _number(header[b"index_pos"]) or self._indexed_chunks < chunks:
                    self.damage = "is cut short: it has no whole index"
            except (Broken, KeyError):
                self.damage = f"is cut short or damaged at byte {file.tell()}"

    def unpack_chunk(self, reader: Reader) -> bytes:
        header = _fields(reader.sized())
        # A chunk's two sizes stay 0 until it is finished.
        stored, size = reader.number(4), _number(header[b"size"])
        cut = not 0 < stored <= reader.left
        if size > MAX_RECORD_BYTES:
            raise Broken
        method = header[b"compression"].decode(errors="replace")
        packed = reader.take(reader.left if cut else stored, MAX_RECORD_BYTES)
        records = container.unpack(method, packed, (size or MAX_RECORD_BYTES) + 1)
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
            if operation == _CHUNK and not chunk:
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
                self._topics[header[b"conn"]] = container.topic(header[b"topic"], kind, b"ros1")
            elif operation == _MESSAGE and header[b"conn"] in self._topics:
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
