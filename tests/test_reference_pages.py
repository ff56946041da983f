"""The reference pages are complete and true, and the messages that the manual quotes exist."""

import ast
import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest

import fastbev

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "fastbev"
INTERNAL = {"fastbev.nn.deploy", "fastbev.ops.compat"}  # the second is shown as fastbev.compat


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def quoted_in_first_column(text):
    cells = re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)
    return [words for cell in cells for words in re.findall(r"`([^`]+)`", cell)]


def python_sections():
    _, *parts = re.split(r"^## `(.+)`$", page("python-reference.md"), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def test_every_package_with_public_names_has_a_section():
    public = {
        ".".join(path.parent.relative_to(SOURCE.parent).parts)
        for path in SOURCE.rglob("__init__.py")
        if "__all__" in path.read_text(encoding="utf-8")
    }
    assert public - INTERNAL <= set(python_sections())


@pytest.mark.parametrize("name", python_sections())
def test_every_public_name_is_in_the_python_reference(name):
    module, listed = import_module(name), re.findall(r"`(\w+)[`(]", python_sections()[name])
    for each in getattr(module, "__all__", ()):
        at_the_top = module is not fastbev and getattr(fastbev, each, None) is getattr(module, each)
        assert each in listed or at_the_top, each


@pytest.mark.parametrize("name", python_sections())
def test_the_python_reference_has_the_real_names_and_arguments(name):
    for entry in quoted_in_first_column(python_sections()[name]):
        path, called, arguments = entry.rstrip(")").partition("(")
        found = pkgutil.resolve_name(f"{name}.{path}")
        if called:
            real, given = list(inspect.signature(found).parameters), re.findall(r"\w+", arguments)
            assert given == (real[: len(given)] if arguments.endswith("...") else real), entry


def test_the_c_reference_has_every_exported_function_under_its_header():
    _, *parts = re.split(r"^## \[`(.+?)`.*$", page("c-reference.md"), flags=re.MULTILINE)
    listed = dict(zip(parts[::2], map(quoted_in_first_column, parts[1::2]), strict=True))
    for header in (ROOT / "native" / "include").glob("*.h"):
        exported = re.findall(r"^FASTBEV_API [^(]*?(\w+)\(", header.read_text("utf-8"), re.M)
        assert sorted(listed[header.name]) == sorted(exported), header.name


def python_texts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""  # a docstring is no message
        elif isinstance(node, ast.JoinedStr):
            yield "".join(p.value if isinstance(p, ast.Constant) else "%" for p in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def native_texts(path):
    joined = re.sub(r'"[\s\\]*\n\s*"', "", path.read_text(encoding="utf-8"))
    return re.findall(r'"((?:[^"\\\n]|\\.)*)"', joined)


def test_every_message_in_troubleshooting_is_in_the_source():
    texts = [text for path in SOURCE.rglob("*.py") for text in python_texts(path)]
    for path in (*(ROOT / "native" / "src").rglob("*"), *(ROOT / "native" / "app").rglob("*")):
        if path.is_file():
            texts += native_texts(path)
    source = "\n".join(texts)
    messages = quoted_in_first_column(page("troubleshooting.md"))
    patterns = {words: ".*".join(map(re.escape, words.split("..."))) for words in messages}
    assert messages
    assert [words for words in messages if not re.search(patterns[words], source)] == []
