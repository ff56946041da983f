"""Reading files of bounded size, and writing them whole or not at all."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from fastbev.errors import Error

PathLike = str | os.PathLike[str]


def read_bytes(path: PathLike, limit: int) -> bytes:
    """The contents of a file of at most `limit` bytes."""
    try:
        with open(os.fspath(path), "rb") as file:
            data = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {_reason(error)}") from None
    if len(data) > limit:
        raise Error(f"{path} is larger than the limit of {limit} bytes")
    return data


def read_text(path: PathLike, limit: int) -> str:
    """The text of a Unicode file of at most `limit` bytes."""
    try:
        return decoded(read_bytes(path, limit))
    except UnicodeDecodeError as error:
        raise Error(f"{path} is not UTF-8 text (at byte {error.start}): save it as UTF-8") from None


def decoded(data: bytes, errors: str = "strict") -> str:
    """UTF-8, or the UTF-16 that PowerShell and Excel write."""
    return data.decode(json.detect_encoding(data), errors)


def write_atomically(path: PathLike, data: bytes) -> None:
    """Writes to a temporary name and renames it, so that a failure leaves the old file intact.

    As with a plain write, a link is followed and an existing file keeps its permissions.
    """
    with replacing(path) as temporary:
        temporary.write_bytes(data)


@contextlib.contextmanager
def replacing(path: PathLike, suffix: str = "") -> Iterator[Path]:
    """An empty file to fill bit by bit, which becomes `path` unless the block raises."""
    try:
        target = Path(os.path.realpath(path))
    except (OSError, ValueError) as error:
        raise Error(f"cannot write {path}: {_reason(error)}") from None
    temporary = target.parent / f".{uuid.uuid4().hex}.tmp{suffix}"
    try:
        # A rename asks only the folder's permission, and would replace even a device.
        exists = os.path.lexists(target)
        if exists and not target.is_file():
            raise OSError("it is not a file")
        if exists and not os.access(target, os.W_OK):
            raise OSError("it is read-only")
        with open(temporary, "xb") as file:
            if exists:
                shutil.copymode(target, temporary)
            yield temporary
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise Error(f"cannot write {path}: {_reason(error)}") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
