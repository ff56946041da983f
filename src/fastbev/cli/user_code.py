"""A user's function, which only the command line can name: no file makes code run."""

import importlib
import os
import re
import sys
from typing import Annotated, Any

import typer

from fastbev.errors import Error

BackboneOption = Annotated[
    str | None,
    typer.Option(metavar="MODULE:FUNCTION", help="A function of your own that makes the backbone."),
]
_NAME = re.compile(r"(.+\.py|\w+(?:\.\w+)*):(\w+)")


def is_function(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not os.path.exists(name)


def called(name: str | None) -> Any:
    """What `package.module:function` or `file.py:function` gives. None gives None."""
    if name is None:
        return None
    if not (parts := _NAME.fullmatch(name)):
        raise Error(f"{name} is not of the form package.module:function")
    source, function = parts.groups()
    is_file = source.endswith(".py") and os.path.isfile(source)
    folder, module = os.path.split(source.removesuffix(".py")) if is_file else (".", source)
    sys.path.insert(0, os.path.abspath(folder))
    try:
        names = vars(importlib.import_module(module))
        if not callable(names.get(function)):
            raise Error(f"{source} has no function {function}")
        return names[function]()
    except Error:
        raise
    except Exception as error:  # a stranger's code may raise anything
        raise Error(
            f"{name} raised {type(error).__name__}: {' '.join(str(error).split())}"
        ) from error
