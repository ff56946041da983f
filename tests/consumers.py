"""The examples, built as another project would build them."""

import os
import re
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
SOURCES = {"C": CHECKOUT / "examples/project.c", "CXX": CHECKOUT / "examples/surround_view.cpp"}
RESULTS = {"C": "plan: 10 m ahead reads row 435.0", "CXX": "top 200, bottom 100;"}


def output_of(*command, cwd=None, **settings):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_with_cmake(folder, language, libraries, *options):
    """The programs, one for each of the CMake targets `libraries`."""
    choices = [f"-DLANGUAGE={language}", f"-DSOURCE={SOURCES[language]}"]
    choices.append(f"-DLIBRARIES={';'.join(libraries)}")
    output_of("cmake", "-S", CHECKOUT / "tests/consumer", "-B", folder, *choices, *options)
    output_of("cmake", "--build", folder)
    return [folder / f"with_{library.replace(':', '_')}" for library in libraries]


def needed_libraries(binary):
    return re.findall(r"\(NEEDED\).*\[(.*)\]", output_of("readelf", "--dynamic", binary))


def assert_runs(program, language, *, shared):
    assert RESULTS[language] in output_of(program, CUDA_VISIBLE_DEVICES="")
    assert any("fastbev" in name for name in needed_libraries(program)) == shared
