"""The files that make up a bag."""

import re
import shutil
from pathlib import Path

from fastbev import files
from fastbev.data.bags import container, mcap_file, ros1_file
from fastbev.errors import Error
from fastbev.geometry import plain_yaml

METADATA = "metadata.yaml"
MAX_METADATA_BYTES = 16 << 20
MAX_UNPACKING = 1000  # times a compressed file's own size

_ROS1_ENDINGS = (".bag", ".bag.active")
_ENDINGS = (*_ROS1_ENDINGS, ".mcap", ".db3", ".mcap.zstd", ".db3.zstd")
_SPARE_BYTES = 256 << 20


def is_bag(path: Path) -> bool:
    """By names alone: a bag file, or a folder of them."""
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
    if start.startswith(ros1_file.MAGIC):
        return ros1_file.Ros1File(path)
    # A file that the recorder had only just begun reads as one that is cut short.
    if start.startswith(mcap_file.MAGIC) or len(start) < 16 or not any(start):
        return mcap_file.McapFile(path)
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
