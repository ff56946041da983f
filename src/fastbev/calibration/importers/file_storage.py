"""What OpenCV's FileStorage wrote, read by OpenCV.

Its parser has no limit on nesting, and a damaged file can crash or hang it. So it runs in a process
of its own, with this file as the program, which therefore imports nothing of fastbev.
"""

import json
import re
import subprocess
import sys
from typing import Any

MAX_SECONDS = 20
MAX_ITEMS = 1024  # longer lists are a board's corners, which are slow to fetch and never needed

_SIGNATURE = re.compile(
    r"\A\s*%YAML|<opencv_storage>|\A\s*\{[\s\S]*(\"opencv-(nd-)?matrix\"|\n *//)"
)


def recognises(text: str) -> bool:
    return bool(_SIGNATURE.search(text))


def parse(text: str) -> str:
    """The file as plain JSON. Raises ValueError with the cause if OpenCV cannot read it."""
    program = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    # "-c" puts the current folder first, where a user's own cv2.py or json.py may be.
    command = [sys.executable, "-c", f"import sys; del sys.path[0]; {program}", __file__]
    try:
        done = subprocess.run(
            command, input=text.lstrip().encode(), capture_output=True, timeout=MAX_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"it took more than {MAX_SECONDS} seconds") from None
    if done.returncode:
        said = re.findall(r"\((\d+)\): ([^\n]*?)'?\n", done.stderr.decode(errors="replace"))
        line = f"line {said[0][0]}: {said[0][1]}" if said else ""
        raise ValueError(line or "it is damaged or nested too deeply")
    return done.stdout.decode()


def _json(node: Any) -> str:
    """Made as text, so that a key that is given twice stays so."""
    if node.isMap():
        return "{" + ",".join(_entries(node)) + "}"
    if node.isSeq() and node.size() > MAX_ITEMS:
        return json.dumps(f"[{node.size()}-values]")
    if node.isSeq():
        return "[" + ",".join(_json(node.at(index)) for index in range(node.size())) + "]"
    if node.isInt() or node.isReal():
        return json.dumps(repr(node.real()).removesuffix(".0"))
    # In YAML it takes a comment for part of the word before it.
    return json.dumps(node.string().partition(" #")[0].strip() if node.isString() else None)


def _entries(node: Any) -> list[str]:
    keys = node.keys()
    return [f"{json.dumps(key)}:{_json(node.getNode(key))}" for key in keys]


def _main() -> None:
    import cv2

    flags = cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY
    storage = cv2.FileStorage(sys.stdin.buffer.read().decode() + "\n", flags)
    entries, index = [], 0
    while not (root := storage.root(index)).empty():  # each append to YAML adds a document
        entries += _entries(root) if root.isMap() else []
        index += 1
    print("{" + ",".join(entries) + "}")


if __name__ == "__main__":
    _main()
