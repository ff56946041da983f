"""What the readers of every layout share."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fastbev import files
from fastbev.errors import Error
from fastbev.geometry import checks

MAX_FILE_BYTES = 2 << 30  # of a table, a map, an info file or a list of frames

Record = dict[str, Any]


@contextlib.contextmanager
def reading(subject: str) -> Iterator[None]:
    """Turns whatever a malformed record raises into an Error that starts with `subject`."""
    with checks.about(subject):
        try:
            yield
        except Error:
            raise
        except KeyError as error:
            raise Error(f"{checks.shown(error.args[0])} is missing") from None
        except (AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
            raise Error(f"a value has the wrong type or shape: {error}") from None


def read_json(path: Path, change: Callable[[Record], object] | None = None) -> Any:
    """`change` replaces each object as it is parsed, so that unwanted ones take no memory."""
    text = files.read_text(path, MAX_FILE_BYTES)
    try:
        return json.loads(text, object_hook=change)
    except RecursionError:
        raise Error(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise Error(f"{path} is not valid JSON: {error}") from None


def frame_subject(source: Path, name: object) -> str:
    return f"{source}: frame {name!r}"
