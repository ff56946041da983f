"""The rows of a ROS 2 bag's SQLite file."""

import contextlib
import os
import shutil
import sqlite3
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from fastbev.data.bags import container, sqlite_pages
from fastbev.data.bags.container import MAX_RECORD_BYTES, Message, Place
from fastbev.errors import Error

_JOURNALS = ("-wal", "-journal")

_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table'"
_TOPICS = """SELECT id, CAST(name AS BLOB), CAST(type AS BLOB), CAST(serialization_format AS BLOB)
    FROM topics WHERE name NOTNULL AND type NOTNULL AND serialization_format NOTNULL"""
_MESSAGES = f"""SELECT rowid, topic_id, timestamp, data FROM messages
    WHERE typeof(timestamp) = 'integer' AND typeof(data) = 'blob'
    AND length(data) <= {MAX_RECORD_BYTES}"""


class SqliteFile(container.Container):
    def scan(self) -> Iterator[Message]:
        with _connect(self.path) as database:
            tables = {row[0] for row in database.execute(_TABLES)}
            if not {"topics", "messages"} <= tables:
                raise Error("it is a database, but has no tables of topics and messages")
            topics = {key: container.topic(*rest) for key, *rest in database.execute(_TOPICS)}
            for row, key, time, data in database.execute(_MESSAGES):
                if key in topics:
                    yield Message(topics[key], time, Place(0, row, len(data)), partial(_head, data))

    def load(self, place: Place) -> bytes:
        with _connect(self.path) as database:
            query = "SELECT data FROM messages WHERE rowid = ?"
            return bytes(database.execute(query, (place.offset,)).fetchone()[0])


def open_database(path: Path, scratch: Path) -> container.Container:
    """`scratch` is a free name, for a copy: SQLite would change a file that has a journal."""
    journals = [end for end in _JOURNALS if _size(f"{path}{end}")]
    if journals:
        for end in ("", *journals):
            shutil.copyfile(f"{path}{end}", f"{scratch}{end}")
        path = scratch
        with (
            contextlib.suppress(sqlite3.DatabaseError),
            contextlib.closing(sqlite3.connect(path)) as database,
        ):
            database.execute("PRAGMA journal_mode = DELETE")
    result = SqliteFile(path) if _is_sound(path) else sqlite_pages.SalvagedPages(path)
    if journals:
        result.damage = "was never closed: its journal is left"
    return result


def _is_sound(path: Path) -> bool:
    if not sqlite_pages.ends_on_a_page(path):
        return False
    try:
        with _connect(path) as database:
            return bool(database.execute("PRAGMA quick_check(1)").fetchone()[0] == "ok")
    except Error:
        return False


@contextlib.contextmanager
def _connect(path: Path) -> Iterator[sqlite3.Connection]:
    address = f"{path.absolute().as_uri()}?immutable=1"  # no locks, and no files beside it
    try:
        with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
            yield database
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise Error(f"SQLite says {str(error)[:200]!r}") from None


def _size(path: str) -> int:
    return os.path.getsize(path) if os.path.isfile(path) else 0


def _head(data: bytes, most: int) -> bytes:
    return data[:most]
