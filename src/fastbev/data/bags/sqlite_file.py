"""The rows of a ROS 2 bag's SQLite file."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from fastbev.data.bags import container
from fastbev.data.bags.container import MAX_RECORD_BYTES, Message, Place
from fastbev.errors import Error

_JOURNALS = ("-wal", "-journal")
_UNSOUND = "is cut short or damaged"

_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table'"
_TOPICS = """SELECT id, CAST(name AS BLOB), CAST(type AS BLOB), CAST(serialization_format AS BLOB)
    FROM topics WHERE typeof(name || type || serialization_format) = 'text'"""
_MESSAGES = f"""SELECT rowid, topic_id, timestamp, data FROM messages
    WHERE typeof(timestamp) = 'integer' AND typeof(data) = 'blob'
    AND length(data) <= {MAX_RECORD_BYTES}"""


class SqliteFile(container.Container):
    def scan(self) -> Iterator[Message]:
        if not _is_sound(self.path):
            self.damage = _UNSOUND
        # SQLite gives the rows up to the first page that it lacks.
        with suppress(*([Error] if self.damage else [])), _connect(self.path) as database:
            tables = {row[0] for row in database.execute(_TABLES)}
            if not {"topics", "messages"} <= tables:
                raise Error("it is a database, but has no tables of topics and messages")
            topics = {key: container.topic_of(*rest) for key, *rest in database.execute(_TOPICS)}
            for row, key, time, data in database.execute(_MESSAGES):
                if key in topics:
                    yield Message(topics[key], time, Place(0, row, len(data)), partial(_head, data))

    def load(self, place: Place) -> bytes:
        with _connect(self.path) as database:
            query = "SELECT data FROM messages WHERE rowid = ?"
            return bytes(database.execute(query, (place.offset,)).fetchone()[0])


def open_database(path: Path, scratch: Path) -> container.Container:
    """`scratch` is a free name, for a copy of a file that has a journal or ends within a page.

    SQLite would change the first, and read zeros for the rest of the second's page.
    """
    beside = {end: Path(f"{path}{end}") for end in _JOURNALS}
    journals = [end for end, file in beside.items() if os.path.isfile(file) and file.stat().st_size]
    with open(path, "rb") as file:
        page = int.from_bytes(file.read(18)[16:], "big")  # where 1 stands for 65536
    torn = path.stat().st_size % (page if page > 1 else 65536)
    if not (journals or torn):
        return SqliteFile(path)
    for end in ("", *journals) if path != scratch else ():
        shutil.copyfile(f"{path}{end}", f"{scratch}{end}")
    os.truncate(scratch, scratch.stat().st_size - torn)
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(scratch)) as database:
        database.execute("PRAGMA journal_mode = DELETE")
    copy = SqliteFile(scratch)
    copy.damage = "was never closed: its journal is left" if journals else _UNSOUND
    return copy


def _is_sound(path: Path) -> bool:
    try:
        with _connect(path) as database:
            return bool(database.execute("PRAGMA quick_check(1)").fetchone()[0] == "ok")
    except Error:
        return False


@contextmanager
def _connect(path: Path) -> Iterator[sqlite3.Connection]:
    address = f"{path.absolute().as_uri()}?immutable=1"  # no locks, and no files beside it
    try:
        with closing(sqlite3.connect(address, uri=True)) as database:
            database.execute("PRAGMA writable_schema = ON")  # or a cut file is refused whole
            yield database
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise Error(f"SQLite says {str(error)[:200]!r}") from None


def _head(data: bytes, most: int) -> bytes:
    return data[:most]
