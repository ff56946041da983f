"""YAML as dictionaries, lists and the text that was typed.

A schema then decides what is a number, so `1e-3` is one and a camera may be named `no`.
"""

import itertools

import yaml

from fastbev.errors import Error

MAX_DEPTH = 16
MAX_VALUES = 20_000  # with aliases expanded; the largest rig has about 5,000

_NULLS = ("", "~", "null", "Null", "NULL")


def parse(text: str) -> object:
    """One YAML document. A key given twice is an error; anchors and `<<` work."""
    count = itertools.count(1)

    def plain(node: yaml.Node, depth: int) -> object:
        if depth > MAX_DEPTH:
            raise RecursionError
        if next(count) > MAX_VALUES:
            raise Error(f"more than {MAX_VALUES} values, counting those repeated by aliases")
        if isinstance(node, yaml.ScalarNode):
            return None if node.style is None and node.value in _NULLS else node.value
        if isinstance(node, yaml.SequenceNode):
            return [plain(item, depth + 1) for item in node.value]
        entries: dict[str, object] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise Error(f"line {key.start_mark.line + 1}: a key must be a name")
            if key.value in entries:
                raise Error(f"line {key.start_mark.line + 1}: {key.value!r} is given twice")
            entries[key.value] = plain(value, depth + 1)
        return _merged(entries, node.start_mark.line + 1)

    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
        return None if root is None else plain(root, 0)
    except RecursionError:
        raise Error(f"nested more than {MAX_DEPTH} levels deep") from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        cause = ", ".join(part for part in (error.context, error.problem) if part)
        raise Error(f"{line}not valid YAML: {cause}{_invisible_cause(text, cause)}") from None
    except (yaml.YAMLError, OverflowError, ValueError) as error:
        if isinstance(error, Error):
            raise
        raise Error(f"not valid YAML: {str(error).splitlines()[0]}") from None


def _invisible_cause(text: str, cause: str) -> str:
    if repr("\t") in cause:
        return "; use spaces, not tabs"
    for number, line in enumerate(text.splitlines(), 1):
        if "\N{NO-BREAK SPACE}" in line.partition("#")[0]:
            return f"; line {number} has a no-break space, so retype its spaces"
    return ""


def _merged(entries: dict[str, object], line: int) -> dict[str, object]:
    bases = entries.pop("<<", [])
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, dict):
            raise Error(f"line {line}: << takes a mapping or a list of mappings")
        for key, value in base.items():
            entries.setdefault(key, value)
    return entries
