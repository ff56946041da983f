"""The tutorial's commands as they are written, and its fit on a street.

`make test-tutorial` turns this on.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from calibration.yard import fisheye_car, knocked, tilt_errors, true_seam_errors

from fastbev import Rig, data
from fastbev.data.bags.sample_scene import true_rig

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"
NUMBER = re.compile(r"-?\d+(\.\d+)?")

pytestmark = pytest.mark.skipif(
    not os.environ.get("FASTBEV_TEST_TUTORIAL"), reason="run `make test-tutorial`"
)


def wording(text):
    return " ".join(NUMBER.sub("#", text).split())


def worst_tilt_deg(rig):
    cosines = [
        ours.ego_from_camera[2, :3] @ true.ego_from_camera[2, :3]
        for ours, true in zip(rig, true_rig(), strict=True)
    ]
    return np.degrees(np.arccos(min(cosines)))


def test_the_tutorial_goes_from_a_bag_to_a_video(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    blocks = re.findall(r"^```(sh|text)\n(.*?)^```$", PAGE.read_text("utf-8"), re.M | re.S)
    printed = ""
    for language, block in blocks:
        if language == "text":  # what the commands before it print, but for the numbers
            for line in block.splitlines():
                assert wording(line) in wording(printed), printed
        elif not block.startswith("pip install"):
            done = subprocess.run(
                ["sh", "-ec", block],
                cwd=tmp_path,
                env=os.environ | {"PATH": path},
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, f"{block}{done.stdout}{done.stderr}"
            printed = done.stdout
            assert "not aligned" not in printed  # though front and rear share an unused sliver
    assert worst_tilt_deg(Rig.load(tmp_path / "rig.yaml")) > 1.5
    assert worst_tilt_deg(Rig.load(tmp_path / "fitted.yaml")) < 0.2
    video = cv2.VideoCapture(str(tmp_path / "top.mp4"))
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (60, 15)


def test_the_fit_works_on_a_simulated_street(run):
    fisheye_car().save("true.yaml")
    rough = knocked(fisheye_car(), 200)
    rough.save("rough.yaml")
    run("simulate", "--rig", "true.yaml", "--seed", "200", "--frames", "1", "-o", "street")
    result = run("rig", "fit", "rough.yaml", "street", "-o", "fitted.yaml")
    assert not result.status, result.err
    truth, fitted = data.open_dataset("street")[0].rig, Rig.load("fitted.yaml")  # the body leans
    assert max(true_seam_errors(rough, truth).values()) > 0.5
    assert max(true_seam_errors(fitted, truth).values()) < 0.03
    assert tilt_errors(fitted, truth).max() < 0.2
