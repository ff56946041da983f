"""The records of an MCAP file."""

import zlib
from collections.abc import Iterator
from pathlib import Path

from fastbev.data.bags import container
from fastbev.data.bags.container import MAX_RECORD_BYTES, Broken, Message, Reader, Topic

MAGIC = b"\x89MCAP0\r\n"
_FOOTER, _SCHEMA, _CHANNEL, _MESSAGE, _CHUNK = 2, 3, 4, 5, 6
_MESSAGE_HEADER_BYTES = 22


class McapFile(container.Chunked):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._kinds: dict[int, bytes] = {}
        self._topics: dict[int, Topic] = {}

    def scan(self) -> Iterator[Message]:
        with open(self.path, "rb") as file:
            reader = Reader(file)
            try:
                reader.take(len(MAGIC))
                yield from self._records(reader, 0)
            except Broken:
                self.damage = f"is cut short or damaged at byte {file.tell()}"

    def unpack_chunk(self, reader: Reader) -> bytes:
        reader.take(9)
        size, checksum, method, stored = _chunk_header(reader)
        cut = stored > reader.left
        if size > MAX_RECORD_BYTES and not cut:
            raise Broken
        records = reader.take(min(stored, reader.left), MAX_RECORD_BYTES)
        if method:
            records = container.unpack(method, records, MAX_RECORD_BYTES if cut else size)
        if not cut and (len(records) != size or checksum not in (0, zlib.crc32(records))):
            self.damage = self.damage or "has a damaged chunk"
            return b""
        return records

    def _records(self, reader: Reader, chunk: int) -> Iterator[Message]:
        while reader.left or not chunk:  # the file itself must end in a footer
            start = reader.file.tell()
            operation, size = reader.number(1), reader.number(8)
            if operation == _CHUNK and not chunk:
                yield from self._chunk(reader, start)
                continue
            reader.require(size)
            if not operation:
                raise Broken
            if operation == _FOOTER and not chunk:
                reader.take(size)
                if reader.take(len(MAGIC)) != MAGIC:
                    raise Broken
                return
            if operation == _SCHEMA:
                key = reader.number(2)
                self._kinds[key] = reader.sized()
            elif operation == _CHANNEL:
                key, kind = reader.number(2), self._kinds.get(reader.number(2), b"")
                self._topics[key] = container.topic(reader.sized(), kind, reader.sized())
            elif operation == _MESSAGE:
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
