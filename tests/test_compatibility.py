"""What 0.1.0 stored still opens, and programs that follow its docs still run."""

import os
import re
import subprocess
import sys

import pytest

# Checks whose recorded value was a wrong result, each with the test of the right value.
REPLACED = {}

pytestmark = pytest.mark.skipif(
    "FASTBEV_TEST_COMPATIBILITY" not in os.environ,
    reason="trains and exports for minutes: run make test-compatibility",
)


@pytest.mark.parametrize("name", ["check.py", "programs.py"])
def test_release_0_1_0(shared, name):
    script = shared / "released" / name
    found = re.findall(r"(?m)^@(?:check|program)\ndef (\w+)", script.read_text(encoding="utf-8"))
    wanted = [each for each in found if each not in REPLACED]
    done = subprocess.run([sys.executable, script, *wanted], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert wanted
    assert re.findall(r"(?m)^ok +(\w+)", done.stdout) == wanted
