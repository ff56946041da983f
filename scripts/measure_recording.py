"""Measures `fastbev view` from four 960 x 640 videos to one of 1024 x 1024, on two cores.

    python scripts/measure_recording.py

It prints the speed, each stage's time and the peak memory, for a recording and for one ten times
as long. It exits with status 1 under 30 frames a second, or if the memory grows by over 5%.
Time it on a quiet machine.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import fastbev
from fastbev.data.video import write_video

RATE, LEAST_SPEED, MOST_GROWTH = 30, 30, 1.05
REACH = 10.24  # metres on each side
MOUNTS = {"front": (2.4, 0, 0), "left": (0, 1, 90), "back": (-2.4, 0, 180), "right": (0, -1, -90)}


def fisheye_rig(shrink: int) -> fastbev.Rig:
    lens = fastbev.Fisheye(300, 300, 479.5, 319.5, fov_deg=190)
    cameras = (
        fastbev.Camera(name, 960, 640, lens, fastbev.pose((x, y, 1), yaw_deg=yaw, pitch_deg=30))
        for name, (x, y, yaw) in MOUNTS.items()
    )
    small = (camera.resize(960 // shrink, 640 // shrink) for camera in cameras)
    return fastbev.Rig(small, fastbev.Footprint((-2.3, 2.3), (-0.9, 0.9)))


def write_videos(folder: Path, rig: fastbev.Rig, frames: int) -> None:
    """Moving texture at every scale, since plain pictures would flatter the codecs."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for camera in rig:
        size = camera.width, camera.height
        noises = (random.normal(0, 20, (size[1] // n, size[0] // n, 3)) for n in (2, 8, 32))
        texture = (128 + sum(cv2.resize(n, size) for n in noises)).clip(0, 255).astype(np.uint8)
        pictures = (np.roll(texture, 3 * index, axis=0) for index in range(frames))
        write_video(folder / f"{camera.name}.mp4", pictures, RATE)


def measure(folder: Path, frames: int, shrink: int) -> dict[str, Any]:
    rig = fisheye_rig(shrink)
    write_videos(folder, rig, frames)
    rig.save(folder / "rig.yaml")
    grid = "--x", -REACH, REACH, "--y", -REACH, REACH, "--cell", 2 * REACH / 1024 * shrink
    words = "view", folder / "rig.yaml", folder, "-o", folder / "top.mp4", *grid, "--json"
    command = [sys.executable, "-m", "fastbev", *map(str, words)]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("fastbev view failed")
    whole = {"command_seconds": time.perf_counter() - started, "peak_mib": usage.ru_maxrss / 1024}
    return {**json.loads(printed), **whole}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--frames", type=int, default=150, help="of the shorter recording")
    parser.add_argument("--shrink", type=int, default=1, help="divides every side, for a trial")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as folder:
        runs = [measure(Path(folder, str(n)), n * given.frames, given.shrink) for n in (1, 10)]
    if given.json:
        print(json.dumps(runs, indent=2))
    else:
        stages = "decoding_ms", "stitching_ms", "encoding_ms"
        for key in ("frames", "frames_per_second", *stages, "command_seconds", "peak_mib"):
            print(f"{key:18}", *(f"{run[key]:9.1f}" for run in runs))
    slow = min(run["frames_per_second"] for run in runs) < LEAST_SPEED
    sys.exit(slow or runs[1]["peak_mib"] > MOST_GROWTH * runs[0]["peak_mib"])


if __name__ == "__main__":
    main()
