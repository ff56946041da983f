"""Finding each camera's image by name."""

import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

from fastbev.data.images import SUFFIXES
from fastbev.errors import Error


def match_images(
    names: Sequence[str], arguments: Sequence[str], ignored: Collection[Path] = ()
) -> dict[str, Path]:
    """One image for each camera name. An argument is a file, a folder or NAME=PATH.

    NAME=PATH overrules the rest. `ignored` files count only when they are given that way.
    """
    named, listed, found = _sort_arguments(names, arguments)
    taken = {os.path.realpath(path) for path in (*ignored, *named.values())}
    candidates: dict[str, list[Path]] = {name: [] for name in names if name not in named}
    for path in (*listed, *found):
        if os.path.realpath(path) in taken:
            continue
        taken.add(os.path.realpath(path))
        fits = _cameras_in(path.stem, names)
        if path in listed and not (fits := fits or _cameras_in(path.parent.name, names)):
            raise Error(f"{path} names none of the cameras ({', '.join(names)}): give NAME={path}")
        for name in candidates.keys() & fits:
            if len(fits) > 1:
                raise Error(f"{path} names cameras {' and '.join(fits)}: give each as NAME=PATH")
            candidates[name].append(path)
    for name, paths in candidates.items():
        if not paths:
            raise Error(
                f"no image for camera {name!r}: put that in a file's name, or add {name}=PATH"
            )
        if len(paths) > 1:
            raise Error(
                f"{len(paths)} images fit camera {name!r}, such as {paths[0]} and {paths[1]}: "
                f"choose one with {name}=PATH"
            )
    return {name: named[name] if name in named else candidates[name][0] for name in names}


def _sort_arguments(
    names: Sequence[str], arguments: Sequence[str]
) -> tuple[dict[str, Path], list[Path], list[Path]]:
    """Images given by camera name, files given, and images found in the folders given."""
    named: dict[str, Path] = {}
    listed: list[Path] = []
    found: list[Path] = []
    for argument in arguments:
        name, equals, rest = argument.partition("=")
        if os.path.isdir(argument):
            found += sorted(filter(_is_image, Path(argument).iterdir()))
        elif os.path.exists(argument):
            listed.append(Path(argument))
        elif not equals:
            raise Error(f"{argument}: no such file or folder")
        elif name not in names:
            raise Error(f"{argument}: no such file, nor a camera {name!r} among {', '.join(names)}")
        elif name in named:
            raise Error(f"camera {name!r} is given twice")
        else:
            named[name] = Path(os.path.expanduser(rest))  # a shell may leave this ~ alone
    return named, listed, found


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and path.is_file()


def _cameras_in(text: str, names: Sequence[str]) -> list[str]:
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
