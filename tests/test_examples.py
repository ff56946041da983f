"""The examples, built against the installed library as a user would build them."""

import subprocess
import sys
from pathlib import Path

import pytest

import fastbev

EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def build(source, folder, *compiler):
    library = Path(fastbev.library_path())
    program = folder / "example"
    strict = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    linking = [f"-I{fastbev.include_path()}", library, f"-Wl,-rpath,{library.parent}"]
    output_of(*compiler, *strict, EXAMPLES / source, *linking, "-o", program)
    return program


def test_c(tmp_path):
    output = output_of(build("project.c", tmp_path, "cc", "-std=c99"))
    assert output.splitlines() == [
        "matrix: 10 m ahead reads row 435.0, 10 m behind is 0.0",
        "plan: 10 m ahead reads row 435.0, 10 m behind is 0.0",
    ]


@pytest.mark.parametrize("arguments", [[], pytest.param(["0"], marks=pytest.mark.gpu)])
def test_cpp(tmp_path, arguments):
    program = build("surround_view.cpp", tmp_path, "c++", "-std=c++17")
    assert output_of(program, *arguments).startswith("top 200, bottom 100;")


def test_ctypes():
    assert "row 435.0, column 540.0" in output_of(sys.executable, EXAMPLES / "project_ctypes.py")
