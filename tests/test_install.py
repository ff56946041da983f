"""Each way to install, from nothing to a result outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import cv2
import pytest
from consumers import CHECKOUT, assert_runs, build_with_cmake

INHERITED_SETTINGS = ("PYTHONPATH", "CMAKE_ARGS", "SKBUILD_BUILD_DIR")

pytestmark = pytest.mark.skipif(
    "FASTBEV_TEST_INSTALL" not in os.environ,
    reason="builds and downloads for minutes: run make test-install",
)


@pytest.fixture
def run(tmp_path):
    environment = {k: v for k, v in os.environ.items() if k not in INHERITED_SETTINGS}

    def run(*command, **settings):
        return subprocess.run(
            command,
            cwd=tmp_path,
            env=environment | settings,
            check=True,
            stdout=subprocess.PIPE,
            text=True,
        ).stdout

    return run


@pytest.fixture
def venv(tmp_path, run):
    """The bin folder of a new, empty virtual environment."""
    run(sys.executable, "-m", "venv", "venv")
    return tmp_path / "venv" / "bin"


def assert_works(run, venv, folder):
    run(venv / "fastbev", "demo", "-o", "demo")
    pictures = [cv2.imread(str(path)) for path in (folder / "demo").rglob("*.png")]
    assert pictures
    assert all(picture.std() > 5 for picture in pictures)
    assert "every stage agrees" in run(venv / "fastbev", "verify", "demo")

    run(venv / "python", CHECKOUT / "examples" / "project_ctypes.py")
    headers = Path(run(venv / "python", "-c", "import fastbev; print(fastbev.include_path())")[:-1])
    assert headers.is_relative_to(folder)
    names = {path.name for path in headers.iterdir()}
    assert {"fastbev.h", "fastbev.hpp", "fastbev_operators.h", "fastbev_pipeline.h"} <= names
    assert "torch" not in run(venv / "pip", "list")


def test_wheel(tmp_path, run, venv):
    run(venv / "pip", "wheel", "--no-deps", "--wheel-dir", "dist", CHECKOUT)
    (wheel,) = (tmp_path / "dist").iterdir()
    run(venv / "pip", "install", wheel)
    assert_works(run, venv, tmp_path)


def test_git_url_without_cuda(tmp_path, run, venv):
    run(venv / "pip", "install", f"git+{CHECKOUT.as_uri()}", CMAKE_ARGS="-DFASTBEV_CUDA=OFF")
    assert_works(run, venv, tmp_path)


def test_cmake_alone(tmp_path, run):
    """As a subdirectory of another project, and then installed from there."""
    options = ["-DFASTBEV_CUDA=OFF", "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON"]
    options += [f"-DCHECKOUT={CHECKOUT}", "-DCMAKE_INSTALL_LIBDIR=lib", "-DCMAKE_BUILD_TYPE=Debug"]
    names = ["fastbev::fastbev", "fastbev::static", "fastbev", "fastbev_static"]
    programs = build_with_cmake(tmp_path / "build", "C", names, *options)

    prefix = tmp_path / "prefix"
    run("cmake", "--install", "build", "--prefix", prefix)
    programs += build_with_cmake(tmp_path / "user", "C", names[:2], f"-DCMAKE_PREFIX_PATH={prefix}")
    for program in programs:
        assert_runs(program, "C", shared="static" not in program.name)
