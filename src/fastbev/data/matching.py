"""Finding each camera's image by name."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from fastbev.data.images import READ_SUFFIXES
from fastbev.errors import Error


def candidates(
    names: Sequence[str],
    wanted: Sequence[str],
    listed: Iterable[Path],
    found: Iterable[Path],
    ignored: Iterable[Path],
) -> dict[str, list[Path]]:
    """What is named after each wanted camera. A `listed` file must be named after some camera."""
    taken = set(map(os.path.realpath, ignored))
    fitting: dict[str, list[Path]] = {name: [] for name in wanted}
    for path, required in (*((p, True) for p in listed), *((p, False) for p in found)):
        if (real := os.path.realpath(path)) in taken:
            continue
        taken.add(real)
        fits = cameras_in(path.name if os.path.isdir(path) else path.stem, names)
        if required and not (fits := fits or cameras_in(path.parent.name, names)):
            raise Error(f"{path} names none of the cameras ({', '.join(names)}): give NAME={path}")
        for name in fitting.keys() & fits:
            if len(fits) > 1:
                raise Error(f"{path} names cameras {' and '.join(fits)}: give each as NAME=PATH")
            fitting[name].append(path)
    return fitting


def only(name: str, paths: Sequence[Path], kind: str = "images") -> Path:
    if len(paths) > 1:
        raise Error(
            f"{len(paths)} {kind} fit camera {name!r}, such as {paths[0]} and {paths[1]}: "
            f"choose one with {name}=PATH"
        )
    return paths[0]


def sort_arguments(
    names: Sequence[str], arguments: Sequence[str]
) -> tuple[dict[str, Path], list[Path]]:
    """What is given by camera name, and the other files and folders."""
    named: dict[str, Path] = {}
    given: list[Path] = []
    for argument in arguments:
        name, equals, rest = argument.partition("=")
        if os.path.exists(argument):
            given.append(Path(argument))
        elif not equals:
            raise Error(f"{argument}: no such file or folder")
        elif name not in names:
            raise Error(f"{argument}: no such file, nor a camera {name!r} among {', '.join(names)}")
        elif name in named:
            raise Error(f"camera {name!r} is given twice")
        else:
            named[name] = Path(os.path.expanduser(rest))  # a shell may leave this ~ alone
    return named, given


def entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def is_image(path: Path) -> bool:
    return path.suffix.lower() in READ_SUFFIXES and not path.name.startswith(".") and path.is_file()


def cameras_in(text: str, names: Sequence[str]) -> list[str]:
    """The names that occur in the text as whole words, other than inside a longer name."""
    if text in names:
        return [text]
    words = _words(text)
    places = [
        (name, set(range(start, start + len(wanted))))
        for name, wanted in zip(names, map(_words, names), strict=True)
        for start in range(len(words))
        if wanted and words[start : start + len(wanted)] == wanted
    ]
    longest = (name for name, place in places if not any(place < other for _, other in places))
    return list(dict.fromkeys(longest))


def _words(text: str) -> list[str]:
    """Runs of letters and runs of digits, whatever their case or the encoding of their accents."""
    return re.findall(r"[^\W\d_]+|\d+", unicodedata.normalize("NFC", text).casefold())
