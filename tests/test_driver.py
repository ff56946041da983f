"""What the library says when the real CUDA runtime meets a mock driver."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fastbev

MOCK = Path(__file__).with_name("mock_libcuda.c")
COUNT_DEVICES = """
import ctypes, sys
library = ctypes.CDLL(sys.argv[1])
library.fastbev_last_error.restype = ctypes.c_char_p
status = library.fastbev_cuda_device_count(ctypes.byref(ctypes.c_int32()))
print(status, library.fastbev_last_error().decode())
"""
UNSUPPORTED = "2"
NEWEST = 13090
UNKNOWN_ERROR = 999


@pytest.fixture
def problem(tmp_path):
    def problem(version, result):
        options = ["-shared", "-fPIC", f"-DVERSION={version}", f"-DRESULT={result}"]
        subprocess.run(["cc", *options, MOCK, "-o", tmp_path / "libcuda.so.1"], check=True)
        status, message = subprocess.check_output(
            [sys.executable, "-S", "-c", COUNT_DEVICES, fastbev.library_path()],
            env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)},
            text=True,
        ).split(maxsplit=1)
        assert status == UNSUPPORTED
        assert re.search(r"this build uses (CUDA )?1\d\.\d\)", message)
        return message

    if not fastbev.backends().cuda_architectures:
        pytest.skip("this build has no CUDA")
    return problem


def test_an_old_driver_is_named_with_its_version_and_the_remedy(problem):
    message = problem(10020, UNKNOWN_ERROR)
    assert "the NVIDIA driver is too old (the driver supports CUDA 10.2," in message
    assert "upgrade the host's driver" in message


def test_no_driver_is_not_taken_for_an_old_one(problem):
    message = problem(0, UNKNOWN_ERROR)
    assert "no NVIDIA driver was found" in message
    assert "--runtime nvidia" in message


@pytest.mark.parametrize(
    ("result", "cause", "remedy"),
    [
        (100, "the driver sees no GPU", "group video"),
        (209, "no kernel suits this GPU", "CMAKE_CUDA_ARCHITECTURES"),
        (222, "cannot compile the kernels", "CMAKE_CUDA_ARCHITECTURES"),
        (803, "does not match the host's kernel module", "restart the host"),
        (UNKNOWN_ERROR, "unknown error", ""),
    ],
)
def test_other_refusals_do_not_blame_the_drivers_age(problem, result, cause, remedy):
    said, _, advice = problem(NEWEST, result).partition("(the driver supports CUDA 13.9,")
    assert cause in said
    assert remedy in advice
